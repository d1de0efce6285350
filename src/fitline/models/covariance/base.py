"""The interface of covariance estimators, which works for every model and accumulates batch by batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from fitline import limits
from fitline.config.questions import ErrorsSetting
from fitline.config.specification import Role
from fitline.errors import DataError
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.estimation.fitted import Scores
from fitline.numerics.least_squares import Solution
from fitline.numerics.matrix import factorize_codes, make_indicator_matrix
from fitline.results.regression import CovarianceReason

_DISPERSION_ALPHA = 0.01
_MIN_OVERDISPERSION_RATIO = 1.2  # At this ratio, classical standard errors are a tenth too small.


@dataclass(frozen=True)
class CovarianceEstimator(ABC):
    """One type of standard error.

    `compute_batch_sums` processes a batch, `merge_sums` accumulates the results in row order, and
    `estimate_covariance` scales the total.
    """

    errors: ErrorsSetting
    group_counts: Mapping[str, int]
    cluster_roles: ClassVar[tuple[Role, ...]] = (Role.CLUSTER, Role.SECOND_CLUSTER)

    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        """Return whether the config's `errors` value names this estimator."""
        return False

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator | None:
        """Return the instance that `errors: auto` should consider for `design`, if there is one."""
        return None

    def get_reason(
        self, total: Any, evidence: CovarianceCriteria, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        """Return why the data require this candidate of `errors: auto`, or None if they do not."""
        return CovarianceReason.NO_NEED

    @property
    def name(self) -> str:
        return str(self.errors)

    @property
    def lag(self) -> int | None:
        """The maximum lag, for an estimator that has one."""
        return None

    def check_design(self, coefficient_count: int, row_count: int) -> None:
        """Raise DataError if this estimator cannot handle a design of this size."""
        return

    def estimate_cost(self, rank: int) -> int:
        """Return the approximate number of multiplications needed in addition to one pass over the rows."""
        return 0

    @abstractmethod
    def compute_batch_sums(self, scores: Scores) -> Any:
        """Return one batch's contribution to the total that `estimate_covariance` needs."""

    def merge_sums(self, total: Any, part: Any) -> Any:
        """Return `total` plus one batch's `part`. `total` is None for the first batch, and may be modified."""
        return part if total is None else total + part

    @abstractmethod
    def estimate_covariance(self, total: Any, solution: Solution) -> CovarianceEstimate:
        """Return the covariance estimate from `total`, the merged sums of all batches."""

    def get_residual_df(self, solution: Solution) -> int:
        """Return the degrees of freedom for the small-sample factor.

        The minimum is 1: a saturated fit has none, but also no residual to scale.
        """
        return max(solution.residual_df, 1)


class ClassicalCovariance(CovarianceEstimator):
    name = "classical"

    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        return errors == "classical"

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator:
        return CLASSICAL

    def compute_batch_sums(self, scores: Scores) -> None:
        return None

    def estimate_covariance(self, total: None, solution: Solution) -> CovarianceEstimate:
        return CovarianceEstimate(solution, None, solution.inference_df)


CLASSICAL = ClassicalCovariance("classical", {})


@dataclass(frozen=True)
class GroupSums:
    """The sums of the scores within each group, such as a cluster or a period."""

    group_codes: np.ndarray  # the groups that occur in the rows
    sums: np.ndarray  # (groups, rank + 1): each group's summed scores, then its observation count

    @classmethod
    def from_scores(cls, scores: Scores, groups: np.ndarray) -> GroupSums:
        """Return the sums of a batch's `scores`. `groups` has the group code of each row."""
        rows = scores.rows
        group_codes, local_codes = factorize_codes(groups)
        sums = scores.orthonormal_columns.compute_weighted_sums(
            make_indicator_matrix(local_codes, len(group_codes), rows.apply_frequencies(scores.weighted_residual))
        )
        return cls(group_codes, np.column_stack([sums, np.bincount(local_codes, rows.frequency)]))

    def add_to_total(self, total: np.ndarray | None, group_count: int) -> np.ndarray:
        """Add these sums in place to `total`, of shape (group_count, rank + 1), and return it. None means zeros."""
        total = np.zeros((group_count, self.sums.shape[1])) if total is None else total
        total[self.group_codes] += self.sums
        return total

    @classmethod
    def merge_parts(cls, parts: Sequence[GroupSums]) -> GroupSums:
        """Return `parts` summed by group code, for groups that are too many to enumerate in advance."""
        group_codes = np.concatenate([part.group_codes for part in parts])
        return cls(group_codes, np.concatenate([part.sums for part in parts])).aggregate_groups(lambda groups: groups)

    def aggregate_groups(self, to_coarser_code: Callable[[np.ndarray], np.ndarray]) -> GroupSums:
        """Return the sums of the coarser groups to which `to_coarser_code` maps the group codes."""
        group_codes, local_codes = np.unique(to_coarser_code(self.group_codes), return_inverse=True)
        return GroupSums(group_codes, make_indicator_matrix(local_codes, len(group_codes)) @ self.sums)


def check_row_scores_limit(coefficient_count: int, row_count: int) -> None:
    """Raise DataError if holding the scores of every row in memory would exceed the limit."""
    if row_count * coefficient_count > limits.MAX_SCORE_ELEMENTS:
        raise DataError(
            f"for these errors, rows times coefficients may be at most {limits.MAX_SCORE_ELEMENTS:,}. "
            f"Got {row_count:,} rows and {coefficient_count:,} coefficients."
        )


@dataclass(frozen=True)
class CovarianceCriteria:
    """The properties of the design that `errors: auto` considers in addition to the residuals."""

    has_sampling_weights: bool
    is_count: bool
    compared_columns: list[int]  # the columns whose robust and classical standard errors are compared


@dataclass(frozen=True)
class Dispersion:
    """Pearson's chi-squared test of overdispersion."""

    pearson_chi2: float  # the sum of the squared Pearson residuals
    df: int

    @property
    def ratio(self) -> float:
        return self.pearson_chi2 / self.df

    @property
    def p_value(self) -> float:
        return float(special.chdtrc(self.df, self.pearson_chi2))

    @property
    def is_overdispersed(self) -> bool:
        """Whether the overdispersion is both statistically significant and large enough to matter."""
        return self.df > 0 and self.p_value < _DISPERSION_ALPHA and self.ratio > _MIN_OVERDISPERSION_RATIO


def has_repeated_entities(design: Design) -> bool:
    """Return whether `errors: auto` can cluster by entity. Raise DataError if the sums would exceed the limit."""
    entity_count = design.sample_statistics.group_counts.get(Role.ENTITY, 0)
    if not 1 < entity_count < design.sample_statistics.observation_count:
        return False
    if entity_count * design.coding.column_count > limits.MAX_GROUP_ELEMENTS:
        raise DataError(
            f"entities times coefficients may be at most {limits.MAX_GROUP_ELEMENTS:,}. Set `errors`. "
            f"Got {entity_count:,} entities and {design.coding.column_count:,} coefficients."
        )
    return True
