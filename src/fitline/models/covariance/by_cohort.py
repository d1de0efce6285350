"""The default of an event study: errors clustered by entity, for cohorts that may be small.

A cohort has its own mean in each period, so an entity's leverage is its share of the cohort. That makes CR2 Welch's
variance of a contrast of means. A cohort of one has no residual, and gets the pooled variance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.config.specification import Role
from fitline.models.covariance.base import (
    CovarianceCriteria,
    CovarianceEstimator,
    Dispersion,
    GroupSums,
    has_repeated_entities,
)
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.estimation.fitted import Scores
from fitline.numerics.least_squares import Solution
from fitline.results.regression import CovarianceReason


class _BatchSums(NamedTuple):
    sums: GroupSums  # by entity
    weights: np.ndarray  # of the entities in `sums`
    cohorts: np.ndarray  # of the entities in `sums`
    products: dict[int, np.ndarray]  # cross-products of the orthonormal columns, by cohort


@dataclass
class _CohortTotals:
    sums: np.ndarray  # (entities, rank + 1): the scores, and then the number of observations
    weights: np.ndarray  # (entities,)
    cohorts: np.ndarray  # (entities,)
    products: np.ndarray  # (cohorts, rank, rank)

    @property
    def has_multi_entity_cohort(self) -> bool:
        """Whether any cohort has several entities. Otherwise no entity has a residual."""
        return bool(np.count_nonzero(self.weights) > len(self.products))


class CohortCovariance(CovarianceEstimator):
    """CR2 standard errors clustered by entity in an event study, with Welch's degrees of freedom."""

    name = "entity"

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator | None:
        counts = design.sample_statistics.group_counts
        return cls("auto", counts) if Role.COHORT in counts and has_repeated_entities(design) else None

    def get_reason(
        self, total: _CohortTotals, evidence: CovarianceCriteria, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        return CovarianceReason.REPEATS if total.has_multi_entity_cohort else None

    def _make_zero_totals(self, rank: int) -> _CohortTotals:
        entity_count = self.group_counts[Role.ENTITY]
        products = np.zeros((self.group_counts[Role.COHORT], rank, rank))
        return _CohortTotals(
            np.zeros((entity_count, rank + 1)), np.zeros(entity_count), np.zeros(entity_count, int), products
        )

    def compute_batch_sums(self, scores: Scores) -> _BatchSums:
        rows = scores.rows
        cohorts = rows.roles[Role.COHORT]
        _, first_rows, local_codes = np.unique(rows.roles[Role.ENTITY], return_index=True, return_inverse=True)
        columns = (
            scores.orthonormal_columns
            if rows.frequency is None
            else scores.orthonormal_columns.scale_rows(np.sqrt(rows.frequency))
        )
        products = {
            cohort: columns.select_rows(cohorts == cohort).compute_gram_matrix()
            for cohort in np.unique(cohorts).tolist()
        }
        sums = GroupSums.from_scores(scores, rows.roles[Role.ENTITY])
        return _BatchSums(sums, np.bincount(local_codes, rows.row_weights), cohorts[first_rows], products)

    def merge_sums(self, total: _CohortTotals | None, part: _BatchSums) -> _CohortTotals:
        total = total or self._make_zero_totals(part.sums.sums.shape[1] - 1)
        present = part.sums.group_codes
        total.sums[present] += part.sums.sums
        total.weights[present] += part.weights
        total.cohorts[present] = part.cohorts
        for cohort, products in part.products.items():
            total.products[cohort] += products
        return total

    def estimate_covariance(self, total: _CohortTotals, solution: Solution) -> CovarianceEstimate:
        is_present = total.weights > 0  # A refit can omit entities.
        cohort_codes, cohorts, cohort_sizes = np.unique(
            total.cohorts[is_present], return_inverse=True, return_counts=True
        )
        weights = total.weights[is_present]
        shares = weights / np.bincount(cohorts, weights)[cohorts]
        has_residual = cohort_sizes[cohorts] > 1
        scores = total.sums[is_present, :-1][has_residual] / np.sqrt(1 - shares[has_residual, None])
        # Other predictors and missing observations are assumed to shrink all residuals equally.
        scale = (total.sums[is_present, -1] - 1) @ (1 - shares) / self.get_residual_df(solution)
        products = total.products[cohort_codes]
        covariance = scores.T @ scores * scale + products[cohort_sizes == 1].sum(axis=0) * solution.sigma**2
        df = len(weights) - len(cohort_codes)
        effective_sizes = 1 / np.bincount(cohorts, shares**2)
        dfs = np.where(cohort_sizes > 1, np.maximum(effective_sizes - 1, 1), df)
        return CovarianceEstimate(solution, covariance, df, WelchCorrection(products, dfs, df) if df else None)


@dataclass(frozen=True)
class WelchCorrection:
    """Welch-Satterthwaite degrees of freedom, from the variance that each group contributes."""

    # (groups, rank, rank): cross-products of the orthonormal columns, which sum to the identity
    products: np.ndarray
    dfs: np.ndarray  # (groups,)
    max_df: int

    def compute_dfs(self, loadings: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of each row of `loadings`, of shape (estimates, rank)."""
        variances = np.array([np.einsum("ij,ij->i", loadings @ products, loadings) for products in self.products])
        denominators = 1 / self.dfs @ variances**2
        return np.clip(variances.sum(axis=0) ** 2 / np.where(denominators > 0, denominators, 1), 1, self.max_df)

    def compute_joint_df(self, basis: np.ndarray) -> float:
        """Return Hotelling's degrees of freedom for a joint test along `basis`, of shape (rank, restrictions)."""
        restriction_count = basis.shape[1]
        shares = basis.T @ self.products @ basis
        variances = np.sum(shares**2, axis=(1, 2)) + np.trace(shares, axis1=1, axis2=2) ** 2
        return float(
            np.clip(restriction_count * (restriction_count + 1) / np.sum(variances / self.dfs), 1, self.max_df)
        )
