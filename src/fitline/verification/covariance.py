"""Independent textbook implementations of the covariance estimators, and their amplification of rounding error."""

from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
lazy from statsmodels.stats.sandwich_covariance import S_hac_simple

from fitline.config.specification import Role
from fitline.models.covariance.base import ClassicalCovariance, CovarianceEstimator
from fitline.models.covariance.by_cohort import CohortCovariance
from fitline.models.covariance.by_entity import CR2Covariance
from fitline.models.covariance.clustered import ClusterCovariance, TwoWayClusterCovariance
from fitline.models.covariance.robust import HCCovariance
from fitline.models.covariance.serial import EWCCovariance, NeweyWestCovariance
from fitline.models.design.periods import PERIOD_ROLE
from fitline.numerics.batches import DesignBatch, concatenate_batches
from fitline.numerics.least_squares import Solution
from fitline.numerics.matrix import Matrix, factorize_codes, make_indicator_matrix

_CR2_ROUNDING_AMPLIFICATION = 100  # The loss of precision where a cluster has leverage 0.99 in some direction.
_COSINE_FACTOR = 0.4  # The number of cosines is this factor times T^(2/3) (Lazarus, Lewis, Stock and Watson).
_UNIT_LEVERAGE_TOLERANCE = 1e-6  # A cluster has no residual in a direction whose leverage is this close to 1.


class WhitenedBatch(NamedTuple):
    """A batch with the orthonormalized columns, residuals and leverages that the cross-check computes independently."""

    rows: DesignBatch
    columns: Matrix  # weighted and orthonormal
    residual: np.ndarray  # weighted
    one_minus_leverage: np.ndarray  # NaN at leverage 1


class RecomputedCovariance(NamedTuple):
    covariance: np.ndarray | float  # A scalar stands for that multiple of the identity matrix.
    # None means the fit's own df. A function maps loadings to the df of each estimate.
    df: int | Callable[[np.ndarray], np.ndarray] | None = None

    def compute_dfs(self, loadings: np.ndarray, default_df: int) -> np.ndarray:
        """Return the degrees of freedom for each row of `loadings`, which are `default_df` if `df` is None."""
        return self.df(loadings) if callable(self.df) else np.full(len(loadings), self.df or default_df)


def collect_scores(batches: Iterator[WhitenedBatch]) -> tuple[np.ndarray, DesignBatch]:
    """Return the (row_count, rank) scores, multiplied by the frequencies, and the rows' roles without their columns."""
    scores = []
    roles = []
    for batch in batches:
        scores.append(batch.columns.scale_rows(batch.rows.apply_frequencies(batch.residual)).to_dense())
        roles.append(batch.rows.drop_all_columns())
    return np.concatenate(scores), concatenate_batches(roles)


def _compute_cr2_dfs(adjustments: np.ndarray, cluster_products: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the Satterthwaite degrees of freedom of CR2 for each row of `loadings`.

    They come from the covariance of the clusters' terms, one estimate at a time. `adjustments` and `cluster_products`
    have shape (cluster_count, rank, rank).
    """
    dfs = []
    for loading in loadings:
        adjusted = adjustments @ (loading / np.linalg.norm(loading))
        projected = np.einsum("gij,gj->gi", cluster_products, adjusted)
        own_terms = np.sum(adjusted * projected, axis=1)
        sum_of_squares = (
            own_terms @ own_terms
            - 2 * own_terms @ np.sum(projected**2, axis=1)
            + np.sum((projected.T @ projected) ** 2)
        )
        dfs.append(1 / sum_of_squares if sum_of_squares > 0 else np.inf)
    return np.clip(dfs, 1, len(adjustments) - 1)


@singledispatch
def recompute_covariance(
    estimator: CovarianceEstimator, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the covariance of the orthonormal columns' coefficients, which the result of `estimator` must match.

    `variance` is the residual variance.
    """
    raise NotImplementedError(f"{type(estimator).__name__} has no independent recomputation.")


@recompute_covariance.register
def _recompute_covariance_classical(
    estimator: ClassicalCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    return RecomputedCovariance(variance)


@recompute_covariance.register
def _recompute_covariance_hc(
    estimator: HCCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the HC0 to HC3 covariance. In HC2 and HC3, a row of leverage 1 contributes `variance`."""
    meat: Any = 0
    observation_count = 0
    for batch in batches:
        squared_residuals = batch.residual**2
        if estimator.name in ("HC2", "HC3"):
            one_minus_leverage = batch.one_minus_leverage
            squared_residuals = np.nan_to_num(
                squared_residuals
                / (one_minus_leverage if estimator.name == "HC2" else one_minus_leverage * one_minus_leverage),
                nan=variance,
            )
        observation_count += batch.rows.observation_count
        meat += batch.columns.scale_rows(np.sqrt(batch.rows.apply_frequencies(squared_residuals))).compute_gram_matrix()
    return RecomputedCovariance(
        meat * observation_count / estimator.get_residual_df(solution) if estimator.name == "HC1" else meat
    )


@recompute_covariance.register
def _recompute_covariance_clustered(
    estimator: ClusterCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the one-way cluster-robust (CR1) covariance, with cluster_count - 1 degrees of freedom."""
    cluster_count = estimator.group_counts[Role.CLUSTER]
    cluster_scores = None
    observation_count = 0
    for batch in batches:
        cluster_scores = (
            np.zeros((cluster_count, batch.columns.column_count)) if cluster_scores is None else cluster_scores
        )
        coordinates = batch.rows.roles[Role.CLUSTER], np.arange(len(batch.rows))
        residuals_by_cluster = sparse.coo_array((batch.rows.apply_frequencies(batch.residual), coordinates)).tocsr()
        present_codes = np.flatnonzero(np.diff(residuals_by_cluster.indptr))
        cluster_scores[present_codes] += batch.columns.compute_weighted_sums(residuals_by_cluster[present_codes])
        observation_count += batch.rows.observation_count
    assert cluster_scores is not None
    return RecomputedCovariance(
        cluster_count
        * (observation_count - 1)
        / ((cluster_count - 1) * estimator.get_residual_df(solution))
        * (cluster_scores.T @ cluster_scores),
        cluster_count - 1,
    )


@recompute_covariance.register
def _recompute_covariance_two_way(
    estimator: TwoWayClusterCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the sum of the two one-way cluster covariances, minus the covariance clustered by their intersection."""
    scores, rows = collect_scores(batches)
    first_codes, second_codes = (rows.roles[role].astype(np.int64) for role in (Role.CLUSTER, Role.SECOND_CLUSTER))
    meats = []
    cluster_counts = []
    for groups in (first_codes, second_codes, first_codes * (second_codes.max() + 1) + second_codes):
        codes = np.unique(groups, return_inverse=True)[1]
        cluster_scores = np.array([np.bincount(codes, column) for column in scores.T])
        meats.append(cluster_scores @ cluster_scores.T)
        cluster_counts.append(cluster_scores.shape[1])
    min_cluster_count = min(cluster_counts)
    scale = (
        min_cluster_count
        * (rows.observation_count - 1)
        / ((min_cluster_count - 1) * estimator.get_residual_df(solution))
    )
    return RecomputedCovariance((meats[0] + meats[1] - meats[2]) * scale, min_cluster_count - 1)


@recompute_covariance.register
def _recompute_covariance_newey_west(
    estimator: NeweyWestCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the Newey-West covariance, with no correlation between entities."""
    scores, rows = collect_scores(batches)
    period_count = estimator.group_counts[Role.TIME]
    entity_starts = np.int64(period_count + estimator.lag) * rows.roles.get(Role.ENTITY, 0)
    time_indices, codes = np.unique(entity_starts + rows.roles[Role.TIME], return_inverse=True)
    panel_df = period_count - 1 if estimator.group_counts.get(Role.ENTITY, 1) > 1 else None
    # statsmodels treats adjacent rows as adjacent periods, so each absent period becomes a row of zeros.
    padded_indices = np.append(0, np.cumsum(np.diff(time_indices).clip(max=estimator.lag + 1)))[codes]
    padded_scores = np.column_stack([np.bincount(padded_indices, column, estimator.lag + 1) for column in scores.T])
    return RecomputedCovariance(
        S_hac_simple(padded_scores, estimator.lag) * rows.observation_count / estimator.get_residual_df(solution),
        panel_df,
    )


@recompute_covariance.register
def _recompute_covariance_ewc(
    estimator: EWCCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the equal-weighted cosine (EWC) covariance of the scores summed by period."""
    period_scores = np.zeros((estimator.group_counts[PERIOD_ROLE], solution.rank))
    is_observed = np.zeros(len(period_scores), bool)
    for batch in batches:
        periods = batch.rows.roles[PERIOD_ROLE]
        is_observed[periods] = True
        period_scores += batch.columns.compute_weighted_sums(
            make_indicator_matrix(periods, len(period_scores), batch.rows.apply_frequencies(batch.residual))
        )
    period_count = int(is_observed.sum())
    cosine_count = max(int(_COSINE_FACTOR * period_count ** (2 / 3)), 1)
    cosine_projections = (
        np.cos(np.pi * np.outer(np.arange(1, cosine_count + 1), np.arange(period_count) + 0.5) / period_count)
        @ period_scores[is_observed]
    )
    return RecomputedCovariance(2 * cosine_projections.T @ cosine_projections / cosine_count, cosine_count)


@recompute_covariance.register
def _recompute_covariance_cr2(
    estimator: CR2Covariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the CR2 covariance clustered by entity, or the unadjusted one where the estimator skips the adjustment."""
    entity_count = estimator.group_counts[Role.ENTITY]
    rank = solution.rank
    is_adjusted = bool(estimator.estimate_cost(rank))
    scores = np.zeros((entity_count, rank))
    products = np.zeros((entity_count if is_adjusted else 0, rank, rank))
    is_observed = np.zeros(entity_count, bool)
    for batch in batches:
        present_codes, local_codes = factorize_codes(batch.rows.roles[Role.ENTITY])
        is_observed[present_codes] = True
        make_entity_indicators = partial(make_indicator_matrix, local_codes, len(present_codes))
        scores[present_codes] += batch.columns.compute_weighted_sums(
            make_entity_indicators(batch.rows.apply_frequencies(batch.residual))
        )
        for column, unit_vector in enumerate(np.eye(rank) if is_adjusted else []):
            products[present_codes, column] += batch.columns.compute_weighted_sums(
                make_entity_indicators(batch.rows.apply_frequencies(batch.columns @ unit_vector))
            )
    cluster_count = int(is_observed.sum())
    within_df = solution.observation_count - 1 - solution.nested_df
    scale = within_df / max(within_df - (solution.extra_df - solution.nested_df), 1)
    if not is_adjusted:
        return RecomputedCovariance(scores.T @ scores * scale * cluster_count / (cluster_count - 1), cluster_count - 1)
    products = products[is_observed] * scale
    _, leverages, eigenvectors = np.linalg.svd(products)
    one_minus_leverage = 1 - leverages
    has_unit_leverage = one_minus_leverage <= _UNIT_LEVERAGE_TOLERANCE
    inflations = np.where(has_unit_leverage, 0, np.maximum(one_minus_leverage, _UNIT_LEVERAGE_TOLERANCE) ** -0.5)
    adjustments = (eigenvectors.transpose(0, 2, 1) * inflations[:, None]) @ eigenvectors
    adjusted_scores = (adjustments @ scores[is_observed, :, None])[..., 0]
    covariance = (
        adjusted_scores.T @ adjusted_scores * scale
        + eigenvectors[has_unit_leverage].T @ eigenvectors[has_unit_leverage] * variance
    )
    return RecomputedCovariance(covariance, partial(_compute_cr2_dfs, adjustments, products))


@recompute_covariance.register
def _recompute_covariance_cohort(
    estimator: CohortCovariance, batches: Iterator[WhitenedBatch], variance: float, solution: Solution
) -> RecomputedCovariance:
    """Return the covariance clustered by entity within each cohort. A cohort of one entity uses the pooled
    `variance`.
    """
    entity_count = estimator.group_counts[Role.ENTITY]
    sums = np.zeros((entity_count, solution.rank + 1))  # The last column counts the observations.
    weights = np.zeros(entity_count)
    cohorts = np.zeros(entity_count, int)
    cohort_products = np.zeros((estimator.group_counts[Role.COHORT], solution.rank, solution.rank))
    for rows, columns, residual, _ in batches:
        present_codes, local_codes = factorize_codes(rows.roles[Role.ENTITY])
        sums[present_codes, :-1] += columns.compute_weighted_sums(
            make_indicator_matrix(local_codes, len(present_codes), rows.apply_frequencies(residual))
        )
        sums[present_codes, -1] += np.bincount(local_codes, rows.frequency)
        weights[present_codes] += np.bincount(local_codes, rows.row_weights)
        cohorts[rows.roles[Role.ENTITY]] = rows.roles[Role.COHORT]
        frequency_weighted = columns.scale_rows(np.sqrt(rows.apply_frequencies(np.ones(len(rows)))))
        for cohort in np.unique(rows.roles[Role.COHORT]):
            cohort_products[cohort] += frequency_weighted.select_rows(
                rows.roles[Role.COHORT] == cohort
            ).compute_gram_matrix()
    pooled_df = max(int(np.count_nonzero(weights)) - len(cohort_products), 1)
    sandwich = np.zeros((solution.rank,) * 2)
    pooled_products = np.zeros_like(sandwich)
    expected_df = 0.0
    dfs = np.full(len(cohort_products), float(pooled_df))
    for cohort, products in enumerate(cohort_products):
        is_member = (cohorts == cohort) & (weights > 0)
        if is_member.sum() == 1:
            pooled_products += products
            continue
        shares = weights[is_member] / weights[is_member].sum()
        scores = sums[is_member, :-1]
        sandwich += scores.T / (1 - shares) @ scores
        expected_df += np.sum((sums[is_member, -1] - 1) * (1 - shares))
        dfs[cohort] = max(1 / np.sum(shares**2) - 1, 1)

    def compute_satterthwaite_dfs(loadings: np.ndarray) -> np.ndarray:
        cohort_variances = np.array([np.sum(loadings @ products * loadings, axis=1) for products in cohort_products])
        return np.clip(cohort_variances.sum(axis=0) ** 2 / (cohort_variances.T**2 @ (1 / dfs)), 1, pooled_df)

    return RecomputedCovariance(
        sandwich * expected_df / estimator.get_residual_df(solution) + pooled_products * variance,
        compute_satterthwaite_dfs,
    )


@singledispatch
def get_rounding_amplification(
    estimator: CovarianceEstimator, condition_number: float, min_one_minus_leverage: float
) -> float:
    """Return the ratio of the rounding error of `estimator` to that of the classical covariance.

    The default is `condition_number`, because a sandwich applies the inverse twice.
    """
    return condition_number


@get_rounding_amplification.register
def _get_rounding_amplification_classical(
    estimator: ClassicalCovariance, condition_number: float, min_one_minus_leverage: float
) -> float:
    return 1.0


@get_rounding_amplification.register
def _get_rounding_amplification_hc(
    estimator: HCCovariance, condition_number: float, min_one_minus_leverage: float
) -> float:
    return condition_number / min_one_minus_leverage if estimator.name in ("HC2", "HC3") else condition_number


@get_rounding_amplification.register
def _get_rounding_amplification_cr2(
    estimator: CR2Covariance, condition_number: float, min_one_minus_leverage: float
) -> float:
    return condition_number * _CR2_ROUNDING_AMPLIFICATION
