"""The registry of covariance estimators, and the choice of one for a regression."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitline.config.questions import ErrorsSetting
from fitline.errors import prefix_config_path
from fitline.models.covariance.base import (
    CLASSICAL,
    ClassicalCovariance,
    CovarianceCriteria,
    CovarianceEstimator,
    Dispersion,
)
from fitline.models.covariance.by_cohort import CohortCovariance
from fitline.models.covariance.by_entity import CR2Covariance
from fitline.models.covariance.clustered import ClusterCovariance, TwoWayClusterCovariance
from fitline.models.covariance.robust import HCCovariance
from fitline.models.covariance.serial import EWCCovariance, NeweyWestCovariance
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.design.periods import PERIOD_ROLE
from fitline.models.estimation.fitted import FittedModel, Scores
from fitline.numerics.batches import BatchStream, DesignBatch
from fitline.numerics.least_squares import Solution
from fitline.results.regression import CovarianceReason

# `errors: auto` takes the first candidate that the data call for.
COVARIANCES: list[type[CovarianceEstimator]] = [
    CohortCovariance,
    CR2Covariance,
    EWCCovariance,
    HCCovariance,
    ClassicalCovariance,
    ClusterCovariance,
    TwoWayClusterCovariance,
    NeweyWestCovariance,
]
_MIN_OBSERVATIONS_PER_LEVEL = 5


def make_covariance_selector(errors: ErrorsSetting, design: Design) -> CovarianceSelector:
    """Return a selector with the estimator that `errors` names, or with every candidate for `errors: auto`."""
    counts = design.sample_statistics.group_counts
    if not design.spec.capabilities.has_standard_errors:
        return CovarianceSelector.from_estimator(CLASSICAL)
    if errors != "auto":
        configured = next(
            estimator_class for estimator_class in COVARIANCES if estimator_class.matches_setting(errors)
        )(errors, counts)
        with prefix_config_path("errors"):
            configured.check_design(design.coding.column_count, design.sample_statistics.row_count)
        return CovarianceSelector.from_estimator(configured)
    estimators = [candidate for estimator_class in COVARIANCES if (candidate := estimator_class.make_candidate(design))]
    weighting = design.model.weighting
    criteria = CovarianceCriteria(
        bool(weighting.sampling),
        weighting.has_count_response(design.spec.family_traits),
        _select_compared_columns(design),
    )
    return CovarianceSelector(tuple(estimators), criteria)


def _select_compared_columns(design: Design) -> list[int]:
    """Return the columns whose robust standard errors can indicate heteroskedasticity.

    Terms with few observations per level are omitted, unless all are so, because their robust errors are noise.
    """
    terms = design.coding.terms
    well_sampled_terms = [
        term
        for term in terms
        if design.sample_statistics.observation_count >= _MIN_OBSERVATIONS_PER_LEVEL * (len(term.columns) + 1)
    ]
    return [column for term in well_sampled_terms or terms for column in term.columns]


@dataclass(frozen=True)
class SelectedCovariance:
    """The selected covariance estimator, the reason for selecting it, and its estimate."""

    estimator: CovarianceEstimator
    reason: CovarianceReason
    estimate: CovarianceEstimate


@dataclass(frozen=True)
class CovarianceSelector:
    """Candidate covariance estimators, which are computed in one pass before one is selected.

    A list of `totals` or `parts` has one entry per candidate, followed by the sum of squared Pearson residuals.
    """

    candidates: tuple[CovarianceEstimator, ...]
    criteria: CovarianceCriteria | None = None  # None if the config names the estimator

    @classmethod
    def from_estimator(cls, estimator: CovarianceEstimator) -> CovarianceSelector:
        return cls((estimator,))

    def restrict_to_rows(self, rows: DesignBatch) -> tuple[CovarianceSelector, DesignBatch]:
        """Return a selector for `rows` alone, and `rows` with their group codes renumbered consecutively."""
        groups = {
            role: np.unique(codes, return_inverse=True) for role, codes in rows.roles.items() if role != PERIOD_ROLE
        }
        counts = {role: len(present) for role, (present, _) in groups.items()}
        recoded_rows = replace(rows, roles={**rows.roles, **{role: codes for role, (_, codes) in groups.items()}})
        estimators = tuple(
            replace(estimator, group_counts={**estimator.group_counts, **counts}) for estimator in self.candidates
        )
        return replace(self, candidates=estimators), recoded_rows

    @property
    def has_one_cluster(self) -> bool:
        """Whether a clustering dimension of the last candidate has only one group."""
        estimator = self.candidates[-1]
        return 1 in map(estimator.group_counts.get, estimator.cluster_roles)

    def compute_batch_sums(self, scores: Scores) -> list[Any]:
        """Return each candidate's sums for one batch, followed by the sum of squared Pearson residuals."""
        return [
            *(estimator.compute_batch_sums(scores) for estimator in self.candidates),
            scores.rows.apply_frequencies(scores.weighted_residual**2).sum(),
        ]

    def merge_sums(self, totals: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
        """Return `totals` plus one batch's `parts`. `totals` is empty for the first batch."""
        *earlier, pearson = totals or [*[None] * len(self.candidates), 0.0]
        merged = (
            estimator.merge_sums(total, part)
            for estimator, total, part in zip(self.candidates, earlier, parts[:-1], strict=True)
        )
        return [*merged, pearson + parts[-1]]

    def select_covariance(self, totals: Sequence[Any], solution: Solution) -> SelectedCovariance:
        """Return the first candidate that the data require, with its estimate from the merged `totals`."""
        if solution.is_perfect_fit:
            reason = CovarianceReason.NO_NEED if self.criteria else CovarianceReason.NAMED
            return SelectedCovariance(
                self.candidates[-1], reason, CovarianceEstimate(solution, None, solution.residual_df)
            )
        dispersion = Dispersion(float(totals[-1]), solution.residual_df)
        reasons = (
            (estimator, total, self._get_reason(estimator, total, dispersion, solution))
            for estimator, total in zip(self.candidates, totals, strict=False)
        )
        return next(
            SelectedCovariance(estimator, reason, estimator.estimate_covariance(total, solution))
            for estimator, total, reason in reasons
            if reason
        )

    def _get_reason(
        self, estimator: CovarianceEstimator, total: Any, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        """Return why `estimator` should be used, or None if the data do not require it."""
        if self.criteria is None:
            return CovarianceReason.NAMED
        return estimator.get_reason(total, self.criteria, dispersion, solution)

    def estimate_covariance(self, fitted: FittedModel, batches: BatchStream) -> SelectedCovariance:
        """Select and estimate the covariance of `fitted`, with one pass over `batches` unless it is classical."""
        if isinstance(self.candidates[0], ClassicalCovariance):
            return self.select_covariance([None, 0.0], fitted.solution)
        totals: list[Any] = []
        for parts in batches.evaluate_batches(
            "residuals", lambda rows: self.compute_batch_sums(fitted.compute_scores(rows))
        ):
            totals = self.merge_sums(totals, parts)
        return self.select_covariance(totals, fitted.solution)
