"""Detect spurious regression. Series with unit roots correlate by chance, but their first differences do not."""

from dataclasses import replace

import numpy as np
lazy from statsmodels.tsa.adfvalues import mackinnoncrit

from fitline.analysis.effects.estimands import Estimands
from fitline.config.specification import Role
from fitline.data.store import concatenate_column_batches
from fitline.models.covariance.base import CLASSICAL, CovarianceCriteria
from fitline.models.covariance.robust import HC3
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.covariance.serial import MIN_EWC_PERIODS, is_autocorrelated
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.solvers import LeastSquares
from fitline.models.families import make_family
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.matrix import Matrix
from fitline.results.estimates import Estimate

_MAX_SERIES_COUNT = 12  # The limit of MacKinnon's tables.
_ROUNDING_TOLERANCE = 1e-6


def estimate_if_spurious_regression(fit: RegressionResult, design: Design, estimand: Estimands) -> Estimate | None:
    """Return the effect in first differences if y and the predictor have unit roots and are not cointegrated, else
    None.
    """
    order = _find_time_order(fit, design)
    if order is None:
        return None
    sample = fit.residual_sums.sample.select_rows(order)
    scores = fit.fitted_model.compute_scores(sample)
    residuals = scores.weighted_residual
    if not is_autocorrelated(residuals):
        return None
    rows = fit.fitted_model.to_least_squares_rows(sample)
    y = rows.subtract_offset(rows.y)
    x = rows.x
    effect_columns = np.flatnonzero(estimand.weights[0])
    if _is_stationary(y) or all(_is_stationary(x[:, column]) for column in effect_columns):
        return None
    unit_root_count = sum(
        not _is_stationary(x[:, column]) for column in fit.solution.kept_columns if np.ptp(x[:, column])
    )
    if _is_stationary(residuals, min(1 + unit_root_count, _MAX_SERIES_COUNT)):
        return None
    weights = None if rows.weights is None else rows.weights[1:]
    mean_derivative = np.average(
        fit.fitted_model.family.inverse_link_derivative(scores.linear_predictor), weights=sample.weights
    )
    return _estimate_from_differences(
        DesignBatch(Matrix(np.diff(x, axis=0)), np.diff(y), weights), estimand.weights * mean_derivative
    )


def _find_time_order(fit: RegressionResult, design: Design) -> np.ndarray | None:
    """Return the indices that sort the sample by time, or None unless the sample is one sufficiently long series."""
    time = design.model.time
    if (
        not time
        or not design.sample_statistics.periods
        or design.sample_statistics.group_counts.get(Role.ENTITY, 1) > 1
    ):
        return None
    times = concatenate_column_batches(
        [batch for _, batch in design.iter_values_at(fit.residual_sums.sample_positions, [time])]
    )[time.key]
    order = np.argsort(times)[: np.count_nonzero(~np.isnan(times))]
    return order if len(order) >= MIN_EWC_PERIODS and np.all(np.diff(times[order]) > 0) else None


def _is_stationary(values: np.ndarray, series_count: int = 1) -> bool:
    """Return whether an augmented Dickey-Fuller test with one lag rejects a unit root at 1%.

    For the residuals of a regression on `series_count` > 1 series, this is the Engle-Granger test.
    """
    values = (values - values.mean()) / (values.std() or 1)
    differences = np.diff(values)
    controls = np.column_stack([np.ones(len(differences) - 1), differences[:-1]])
    level_and_difference = np.column_stack([values[1:-1], differences[1:]])
    level, difference = (level_and_difference - controls @ np.linalg.lstsq(controls, level_and_difference)[0]).T
    with np.errstate(all="ignore"):
        correlation = level @ difference / np.sqrt((level @ level) * (difference @ difference))
        t_value = correlation * np.sqrt((len(level) - 3) / (1 - correlation**2))
    # For an exact linear trend, the statistic is only rounding error.
    is_linear_trend = np.ptp(differences) <= _ROUNDING_TOLERANCE * np.abs(differences).max()
    return not is_linear_trend and bool(t_value < mackinnoncrit(series_count, "c", len(level))[0])


def _estimate_from_differences(differences: DesignBatch, weights: np.ndarray) -> Estimate:
    """Fit differenced rows by least squares and estimate the combination `weights` of the coefficients.

    A drift term is included, unless the predictor is time itself, whose effect is the drift.
    """
    estimator = Estimator(make_family("linear"), Projection(), LeastSquares())
    for drift in ([np.ones(len(differences))], []):
        rows = replace(differences, columns=Matrix(np.column_stack([*drift, differences.x])))
        estimand = Estimands(np.pad(weights, [(0, 0), (len(drift), 0)]))
        refit = estimator.refit(BatchStream.from_batches(rows), Centering.from_batch(rows, intercept=bool(drift)))
        if estimand.is_estimable(refit.fitted_model)[0]:
            evidence = CovarianceCriteria(False, False, np.flatnonzero(estimand.weights[0]).tolist())
            covariance_estimate = (
                CovarianceSelector((HC3, CLASSICAL), evidence)
                .estimate_covariance(refit.fitted_model, refit.batches)
                .estimate
            )
            return estimand.compute_estimates(refit.fitted_model, covariance_estimate)[0]
    return Estimate()
