"""The default for repeated entities: standard errors clustered by entity, with CR2 unless clusters are many."""

from dataclasses import dataclass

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

_MAX_CR2_CLUSTERS = 2000  # With more clusters, each has negligible leverage.
_MAX_CR2_COST = 3 * 10**8  # In clusters × rank³. This takes about a second.
# A direction with a leverage this close to 1, such as a cluster's own dummy, has no residual.
_UNIT_LEVERAGE_TOLERANCE = 1e-6
# In estimates × clusters × rank². Above this, all estimates use the minimum df of a sample of them.
_MAX_DF_COST = 3 * 10**8
_MAX_CHUNK_ELEMENTS = 1 << 21
# A floor on the squared variance of a unit estimate, reached if the residuals are uninformative.
_MIN_VARIANCE = 1e-20


@dataclass
class EntitySums:
    sums: np.ndarray  # (entities, rank + 1): the scores, and then the number of observations
    # (entities, rank, rank): cross-products of the orthonormal columns; None without CR2
    products: np.ndarray | None

    @property
    def has_repeats(self) -> bool:
        """Whether there are several entities, and at least one has several observations."""
        return bool(np.count_nonzero(self.sums[:, -1]) > 1 and self.sums[:, -1].max() > 1)


class CR2Covariance(CovarianceEstimator):
    """Standard errors clustered by entity, with Bell and McCaffrey's CR2 adjustment if it is affordable."""

    name = "entity"
    cluster_roles = (Role.ENTITY,)

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator | None:
        counts = design.sample_statistics.group_counts
        return cls("auto", counts) if Role.COHORT not in counts and has_repeated_entities(design) else None

    def get_reason(
        self, total: EntitySums, evidence: CovarianceCriteria, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        return CovarianceReason.REPEATS if total.has_repeats else None

    def estimate_cost(self, rank: int) -> int:
        """Return the cost of the CR2 adjustment, or 0 if it exceeds the limits and is skipped."""
        cost = self.group_counts[Role.ENTITY] * rank**3
        return cost if self.group_counts[Role.ENTITY] <= _MAX_CR2_CLUSTERS and cost <= _MAX_CR2_COST else 0

    def compute_batch_sums(self, scores: Scores) -> tuple[GroupSums, np.ndarray | None]:
        entities = scores.rows.roles[Role.ENTITY]
        sums = GroupSums.from_scores(scores, entities)
        if not self.estimate_cost(scores.solution.rank):
            return sums, None
        columns = scores.orthonormal_columns.scale_rows(np.sqrt(scores.rows.apply_frequencies(np.ones(len(entities)))))
        order = np.argsort(entities, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(entities[order])) + 1)
        return sums, np.array([columns.select_rows(rows).compute_gram_matrix() for rows in members])

    def merge_sums(self, total: EntitySums | None, part: tuple[GroupSums, np.ndarray | None]) -> EntitySums:
        sums, products = part
        entity_count = self.group_counts[Role.ENTITY]
        if total is None:
            total = EntitySums(
                np.zeros((entity_count, sums.sums.shape[1])),
                None if products is None else np.zeros((entity_count, *products.shape[1:])),
            )
        sums.add_to_total(total.sums, entity_count)
        if total.products is not None:
            total.products[sums.group_codes] += products
        return total

    def estimate_covariance(self, total: EntitySums, solution: Solution) -> CovarianceEstimate:
        is_present = total.sums[:, -1] > 0  # A refit can omit entities.
        scores = total.sums[is_present, :-1]
        df = len(scores) - 1
        if total.products is None:
            covariance = scores.T @ scores * (len(scores) / max(df, 1) * _compute_crossed_effects_factor(solution))
            return CovarianceEstimate(solution, covariance, df)
        leverages, eigenvectors = np.linalg.eigh(total.products[is_present] * _compute_crossed_effects_factor(solution))
        has_residual = 1 - leverages > _UNIT_LEVERAGE_TOLERANCE
        inflations = has_residual / np.sqrt(np.where(has_residual, 1 - leverages, 1))
        adjusted = np.einsum("gij,gj->gi", eigenvectors, np.einsum("gi,gij->gj", scores, eigenvectors) * inflations)
        # A direction without a residual gets the pooled variance, like a row of leverage 1.
        residual_free_directions = eigenvectors.transpose(0, 2, 1)[~has_residual]
        covariance = (
            adjusted.T @ adjusted * _compute_crossed_effects_factor(solution)
            + residual_free_directions.T @ residual_free_directions * solution.sigma**2
        )
        return CovarianceEstimate(
            solution, covariance, df, BellMcCaffreyCorrection(leverages, eigenvectors, inflations) if df else None
        )


def _compute_crossed_effects_factor(solution: Solution) -> float:
    """Return the variance inflation for absorbed effects that cross the clusters, such as years.

    Such effects are assumed to shrink all residuals equally, which is exact in a balanced panel.
    """
    within_df = solution.observation_count - 1 - solution.nested_df
    return within_df / max(within_df - (solution.extra_df - solution.nested_df), 1)


@dataclass(frozen=True)
class BellMcCaffreyCorrection:
    """Bell and McCaffrey's degrees of freedom for CR2 standard errors.

    M is a cluster's cross-products of the orthonormal columns, and A is the inverse square root of I − M.
    """

    leverages: np.ndarray  # (clusters, rank): the eigenvalues of M
    eigenvectors: np.ndarray  # (clusters, rank, rank): the eigenvectors of M
    inflations: np.ndarray  # (clusters, rank): the eigenvalues of A, or zero where there is no residual

    @property
    def _max_df(self) -> int:
        return len(self.eigenvectors) - 1

    def compute_dfs(self, loadings: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of each row of `loadings`, of shape (estimates, rank)."""
        stride = len(loadings) * self.eigenvectors.size // _MAX_DF_COST + 1
        lengths = np.linalg.norm(loadings[::stride], axis=1, keepdims=True)
        unit_loadings = np.nan_to_num(loadings[::stride] / np.where(lengths > 0, lengths, 1))
        chunks = np.array_split(unit_loadings, len(unit_loadings) * self.leverages.size // _MAX_CHUNK_ELEMENTS + 1)
        dfs = np.concatenate([self._compute_unit_dfs(chunk) for chunk in chunks])
        return dfs if stride == 1 else np.full(len(loadings), dfs.min())

    def _adjust_loadings(self, unit_loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return A times `unit_loadings` in each cluster's eigenbasis, and M times that in the original basis.

        Both have shape (clusters, estimates, rank).
        """
        adjusted_loadings = (unit_loadings @ self.eigenvectors) * self.inflations[:, None]
        return adjusted_loadings, (adjusted_loadings * self.leverages[:, None]) @ self.eigenvectors.transpose(0, 2, 1)

    def _compute_unit_dfs(self, unit_loadings: np.ndarray) -> np.ndarray:
        """Return the Satterthwaite degrees of freedom of each row of `unit_loadings`, whose rows have length 1."""
        adjusted_loadings, hat_loadings = self._adjust_loadings(unit_loadings)
        overlaps = np.sum(hat_loadings**2, axis=2)
        diagonal = np.sum(adjusted_loadings**2 * self.leverages[:, None], axis=2) - overlaps
        by_estimate = hat_loadings.transpose(1, 0, 2)
        between = np.sum((by_estimate.transpose(0, 2, 1) @ by_estimate) ** 2, axis=(1, 2)) - np.sum(overlaps**2, axis=0)
        return np.clip(1 / np.maximum(np.sum(diagonal**2, axis=0) + between, _MIN_VARIANCE), 1, self._max_df)

    def compute_joint_df(self, basis: np.ndarray) -> float:
        """Return the degrees of freedom of Hotelling's T² along `basis`, of shape (rank, restrictions).

        The covariance between two clusters is assumed to be equal in all directions.
        """
        restriction_count = basis.shape[1]
        adjusted_loadings, hat_loadings = self._adjust_loadings(basis.T)
        overlaps = hat_loadings @ hat_loadings.transpose(0, 2, 1)
        diagonal = (adjusted_loadings * self.leverages[:, None]) @ adjusted_loadings.transpose(0, 2, 1) - overlaps
        flat = hat_loadings.reshape(len(hat_loadings), -1)
        traces = flat @ flat.T
        between = np.sum(traces**2) - np.sum(np.diag(traces) ** 2)
        within = np.sum(diagonal**2) + np.sum(np.trace(diagonal, axis1=1, axis2=2) ** 2)
        variance = max(within + (1 + 1 / restriction_count) * between, _MIN_VARIANCE)
        return float(np.clip(restriction_count * (restriction_count + 1) / variance, 1, self._max_df))
