"""The second pass over the rows: residuals, leverage, and the sums that the diagnostics need."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.estimation.estimator import FitWithData
from fitline.models.estimation.fitted import Scores
from fitline.numerics.batches import DesignBatch, concatenate_batches
from fitline.numerics.sufficient_statistics import CrossProducts
from fitline.results.checks import Assumption
from fitline.results.regression import SAMPLE_SEED

MAX_INFLUENTIAL_ROWS = 5  # The report names at most this many.
_MAX_PLOTTED_OUTLIERS = 200  # Figures draw these rows even if they are not in the sample.
MAX_EXTREME_RESIDUALS = 3
_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_ELEMENTS = 1_000_000  # statsmodels fits a matrix of this size quickly.
_MIN_ROWS_PER_COEFFICIENT = 4  # Ensures that the sample can be fitted on its own.
_TINY = np.finfo(float).tiny


def compute_sample_size(column_count: int) -> int:
    """Return the number of observations above which figures and the cross-check use a seeded sample."""
    return max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // column_count), _MIN_ROWS_PER_COEFFICIENT * column_count)


@dataclass(frozen=True)
class TopRows:
    """The rows with the largest positive values of a statistic, in descending order."""

    values: np.ndarray
    positions: np.ndarray
    rows: DesignBatch
    max_count: int

    @classmethod
    def select_largest(cls, values: np.ndarray, positions: np.ndarray, rows: DesignBatch, max_count: int) -> TopRows:
        """Return at most `max_count` of `rows`, those with the largest positive `values`. Ties keep their order."""
        threshold_index = max(len(values) - max_count, 0)
        candidates = np.flatnonzero(values >= max(np.partition(values, threshold_index)[threshold_index], _TINY))
        top = candidates[np.argsort(-values[candidates], kind="stable")[:max_count]]
        return cls(values[top], positions[top], rows.select_rows(top), max_count)

    def __add__(self, other: TopRows) -> TopRows:
        if not len(other.values):
            return self
        values = np.append(self.values, other.values)
        positions = np.append(self.positions, other.positions)
        return self.select_largest(values, positions, concatenate_batches([self.rows, other.rows]), self.max_count)


@dataclass(frozen=True)
class ResidualSums:
    """Summaries of the residuals, summed over observations.

    Below, e is the weighted residual divided by sigma, w is the weight, and Q is the orthonormalized design matrix.
    """

    power_sums: np.ndarray  # Σe, Σe², Σe³, Σe⁴
    absolute_sum: float  # Σ w |residual|
    squared_sum: float  # Σ w residual²
    successive_difference_squares: float  # Σ of squared differences between consecutive e
    boundary_residuals: tuple[float, float]  # the first e and the last
    leave_one_out_sums: np.ndarray  # Σ w (residual / (1 − leverage))² and Σ w, where the leverage is below 1
    unit_leverage_count: int
    first_unit_leverage_positions: list[int]
    max_leverage: float  # per unit of weight: the largest distance of a row from the centroid
    heteroskedasticity_products: np.ndarray  # Zᵀ[Z, e²], with Z a constant and the unweighted columns
    curvature_products: np.ndarray  # [Q, C, e]ᵀC, with C the squared and cubed fitted values
    influential_rows: TopRows  # by Cook's distance
    top_positive_residuals: TopRows
    top_negative_residuals: TopRows
    sample: DesignBatch  # one row per observation
    sample_positions: np.ndarray


def sum_residuals(fit_with_data: FitWithData, selector: CovarianceSelector) -> tuple[ResidualSums, list[Any]]:
    """Return the residual sums and the totals of the candidate covariance estimators, from one shared pass."""
    solution = fit_with_data.fitted_model.solution
    max_sample_size = compute_sample_size(len(solution.centering.x))
    positions = np.arange(min(solution.observation_count, max_sample_size))
    if solution.observation_count > max_sample_size:
        positions = np.sort(
            np.random.default_rng(SAMPLE_SEED).choice(solution.observation_count, max_sample_size, replace=False)
        )

    def sum_batch(rows: DesignBatch) -> tuple[ResidualSums, Any]:
        scores = fit_with_data.fitted_model.compute_scores(rows)
        return _sum_batch_residuals(scores, fit_with_data, positions), selector.compute_batch_sums(scores)

    sums = None
    samples = []
    totals: list[Any] = []
    for batch_sums, part in fit_with_data.batches.evaluate_batches("residuals", sum_batch):
        sums = batch_sums if sums is None else _merge_residual_sums(sums, batch_sums)
        totals = selector.merge_sums(totals, part)
        samples.append(batch_sums.sample)
    assert sums
    return replace(sums, sample=concatenate_batches(samples)), totals


def _sum_batch_residuals(scores: Scores, fit_with_data: FitWithData, sample_positions: np.ndarray) -> ResidualSums:
    """Return the residual sums of one batch, with its observations that are at `sample_positions`."""
    rows = scores.rows
    positions = rows.positions
    e = scores.weighted_residual / (scores.solution.sigma or 1.0)
    squares = e * e
    total_e = rows.apply_frequencies(e)
    total_squares = rows.apply_frequencies(squares)
    differences = np.diff(e)
    below_one = ~np.isnan(scores.one_minus_leverage)
    deleted_residuals = np.where(below_one, scores.residual / scores.one_minus_leverage, 0)
    weighted_residual = rows.apply_weights(scores.residual)
    first, stop = np.searchsorted(sample_positions, [rows.start, rows.start + rows.observation_count])
    distances = np.where(np.isnan(scores.cooks_distance), 0, scores.cooks_distance)
    assumptions = fit_with_data.estimator.testable_assumptions
    return ResidualSums(
        power_sums=np.array([total_e.sum(), total_e @ e, total_squares @ e, total_squares @ squares]),
        absolute_sum=float(np.abs(weighted_residual).sum()),
        squared_sum=float(weighted_residual @ scores.residual),
        successive_difference_squares=float(differences @ differences),
        boundary_residuals=(e[0], e[-1]),
        leave_one_out_sums=np.array(
            [rows.apply_weights(deleted_residuals) @ deleted_residuals, rows.apply_weights(below_one).sum()]
        ),
        unit_leverage_count=int(np.count_nonzero(~below_one)),
        first_unit_leverage_positions=positions[~below_one][:MAX_INFLUENTIAL_ROWS].tolist(),
        max_leverage=float(np.max(scores.leverage if rows.weights is None else scores.leverage / rows.weights)),
        heteroskedasticity_products=_compute_heteroskedasticity_products(scores, squares)
        if Assumption.SPREAD in assumptions
        else np.zeros(0),
        curvature_products=_compute_curvature_products(scores, e, fit_with_data.sufficient_statistics.cross_products)
        if Assumption.CURVATURE in assumptions
        else np.zeros(0),
        influential_rows=TopRows.select_largest(distances, positions, rows, _MAX_PLOTTED_OUTLIERS),
        top_positive_residuals=TopRows.select_largest(scores.residual, positions, rows, MAX_EXTREME_RESIDUALS),
        top_negative_residuals=TopRows.select_largest(-scores.residual, positions, rows, MAX_EXTREME_RESIDUALS),
        sample=rows.select_observations(sample_positions[first:stop]),
        sample_positions=sample_positions,
    )


def _merge_residual_sums(earlier: ResidualSums, later: ResidualSums) -> ResidualSums:
    """Return the sums of two consecutive batches. Samples are not merged: the caller concatenates them once."""
    return replace(
        earlier,
        power_sums=earlier.power_sums + later.power_sums,
        absolute_sum=earlier.absolute_sum + later.absolute_sum,
        squared_sum=earlier.squared_sum + later.squared_sum,
        leave_one_out_sums=earlier.leave_one_out_sums + later.leave_one_out_sums,
        unit_leverage_count=earlier.unit_leverage_count + later.unit_leverage_count,
        heteroskedasticity_products=earlier.heteroskedasticity_products + later.heteroskedasticity_products,
        curvature_products=earlier.curvature_products + later.curvature_products,
        influential_rows=earlier.influential_rows + later.influential_rows,
        top_positive_residuals=earlier.top_positive_residuals + later.top_positive_residuals,
        top_negative_residuals=earlier.top_negative_residuals + later.top_negative_residuals,
        successive_difference_squares=earlier.successive_difference_squares
        + later.successive_difference_squares
        + float(later.boundary_residuals[0] - earlier.boundary_residuals[1]) ** 2,
        boundary_residuals=(earlier.boundary_residuals[0], later.boundary_residuals[1]),
        first_unit_leverage_positions=[*earlier.first_unit_leverage_positions, *later.first_unit_leverage_positions][
            :MAX_INFLUENTIAL_ROWS
        ],
        max_leverage=max(earlier.max_leverage, later.max_leverage),
    )


def _compute_heteroskedasticity_products(scores: Scores, squares: np.ndarray) -> np.ndarray:
    """Return Zᵀ[Z, e²] for the regression of the squared residuals `squares` on the unweighted columns Z.

    If Z is Q, and therefore orthonormal, return only the last column, Zᵀe².
    """
    rows = scores.rows
    if scores.solution.centering.intercept and rows.weights is None:
        return scores.orthonormal_columns.compute_weighted_sums(rows.apply_frequencies(squares))[:, None]
    unweighted = scores.orthonormal_columns.scale_rows(1 / rows.sqrt_weights)
    counts = rows.apply_frequencies(np.ones(len(rows)))
    sums, with_squares = unweighted.compute_weighted_sums(np.array([counts, counts * squares]))
    constant_row = np.concatenate([[rows.observation_count], sums, [counts @ squares]])
    return np.vstack(
        [
            constant_row,
            np.column_stack([sums, unweighted.scale_rows(np.sqrt(counts)).compute_gram_matrix(), with_squares]),
        ]
    )


def _compute_curvature_products(scores: Scores, e: np.ndarray, cross_products: CrossProducts) -> np.ndarray:
    """Return [Q, C, e]ᵀC for the RESET test, where C is the squared and cubed standardized fitted values."""
    solution = scores.solution
    rows = scores.rows
    center = cross_products.means[-1] if solution.centering.intercept else 0.0
    standard_deviation = np.sqrt(solution.explained_squares / cross_products.total_weight) or 1.0
    fitted = (rows.subtract_offset(scores.linear_predictor) - center) / standard_deviation
    squared = fitted * fitted * rows.sqrt_weights
    powers = np.array([squared, squared * fitted])
    total_powers = rows.apply_frequencies(powers)
    return np.vstack(
        [scores.orthonormal_columns.compute_weighted_sums(total_powers).T, total_powers @ powers.T, total_powers @ e]
    )
