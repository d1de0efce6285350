"""Comparisons and tolerances shared by all parts of the cross-check. docs/methods.md derives the tolerances."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from scipy import stats

from fitline.models.covariance.uncertainty import to_finite_or_none
from fitline.models.fit import RegressionResult
from fitline.numerics.least_squares import EPS
from fitline.results.checks import Agreement, Quantity, ReferenceSource

ROUNDING_SAFETY_FACTOR = 200  # Multiplies the first-order bound on rounding error.
MAX_AGREEMENT_TOLERANCE = 1e-3  # Caps every tolerance, so that each comparison can fail.
MIN_ITERATIVE_TOLERANCE = 1e-7  # The minimum for an iterative fit: 100 times the last step that the fit may omit.
# Where fitline reports no standard error, the reference may report this fraction of the classical one, as rounding
# error.
_NEGLIGIBLE_ERROR_RATIO = 1e-3
_MIN_P_VALUE = 1e-300  # Smaller p-values underflow in both implementations.


@np.errstate(all="ignore")
def make_agreement(
    reference: ReferenceSource, quantity: Quantity, difference: Any, scale: Any, tolerance: float
) -> Agreement:
    """Return the Agreement of the largest `abs(difference) / scale`, with `tolerance` capped at the global maximum."""
    relative_differences = np.where(difference == 0, 0, np.abs(difference) / scale)
    return Agreement(
        reference,
        quantity,
        to_finite_or_none(np.max(relative_differences, initial=0)),
        min(tolerance, MAX_AGREEMENT_TOLERANCE),
    )


def get_published_estimates(fit: RegressionResult) -> np.ndarray:
    """Return a (6, rank) array of estimates, standard errors, t-values, p-values, lower and upper bounds.

    The values are read as published, so that an error in a late stage is caught too. The Anderson-Rubin interval has
    its own check, so the Wald interval replaces it here.
    """
    estimates = fit.estimates
    if fit.covariance_estimate.anderson_rubin:
        estimates = replace(
            fit,
            selected_covariance=replace(
                fit.selected_covariance, estimate=replace(fit.covariance_estimate, anderson_rubin=None)
            ),
        ).estimates
    return np.array([astuple(estimates[column]) for column in fit.solution.kept_columns], dtype=float).T


def compute_min_tolerance(fit: RegressionResult) -> float:
    """Return the minimum tolerance that allows for the convergence error of an iterative fit, or 0 for OLS."""
    if fit.estimator.capabilities.is_ordinary_least_squares:
        return 0.0
    return min(max(MIN_ITERATIVE_TOLERANCE, estimate_uncentered_rounding(fit)), MAX_AGREEMENT_TOLERANCE)


def estimate_uncentered_rounding(fit: RegressionResult) -> float:
    """Return a bound on the relative rounding error of iterating on uncentered columns, or 0 for OLS.

    A column loses precision if its mean is large relative to its standard deviation.
    """
    if fit.estimator.capabilities.is_ordinary_least_squares:
        return 0.0
    slope_columns = fit.solution.kept_columns[int(fit.solution.centering.intercept) :]
    standard_deviations = fit.solution.column_norms[slope_columns] / fit.cross_products.total_weight**0.5
    max_mean_to_sd_ratio = np.max(np.abs(fit.solution.centering.x[slope_columns]) / standard_deviations, initial=1)
    return (
        ROUNDING_SAFETY_FACTOR
        * EPS
        * float(np.sqrt(fit.solution.variance_inflation_factors.max()) * max_mean_to_sd_ratio)
    )


def compare_inference(
    reference: ReferenceSource,
    fit: RegressionResult,
    expected_coefficients: np.ndarray,
    expected_errors: np.ndarray,
    dfs: np.ndarray,
    coefficient_scales: np.ndarray,
    tolerance: float,
) -> Iterator[Agreement]:
    """Yield comparisons of the standard errors, t-values, p-values and intervals of `fit` with those of `reference`.

    Each array has shape (rank,). `expected_coefficients` is NaN where the reference has no counterpart. The rounding
    error of the estimates is relative to `coefficient_scales`.
    """
    estimates, errors, t_values, p_values, lower_bounds, upper_bounds = get_published_estimates(fit)
    expected_p_values = 2 * stats.t.sf(np.abs(expected_coefficients) / expected_errors, dfs)
    expected_margins = stats.t.ppf(0.975, dfs) * expected_errors
    classical_errors = fit.solution.sigma * np.linalg.norm(fit.solution.loadings, axis=1)
    # fitline omits a standard error where the sandwich gives zero, so the reference must give zero too.
    is_compared = ~np.isnan(expected_coefficients) & (
        ~np.isnan(errors) | (expected_errors > _NEGLIGIBLE_ERROR_RATIO * classical_errors)
    )
    # A robust variance far below the classical one is a small difference of large terms.
    error_scales = np.fmax(errors, classical_errors**2 / errors)
    absolute_t = np.abs(estimates) / errors
    log_ratio = np.log(np.maximum(p_values, _MIN_P_VALUE) / np.maximum(expected_p_values, _MIN_P_VALUE))
    margin_scale = error_scales * expected_margins / expected_errors + np.abs(estimates) * 4 * EPS / tolerance
    comparisons = {
        Quantity.STANDARD_ERRORS: (expected_errors - errors, error_scales),
        Quantity.T_VALUES: (t_values - estimates / expected_errors, absolute_t * error_scales / errors),
        Quantity.P_VALUES: (
            log_ratio,
            (1 + absolute_t) * (coefficient_scales + (1 + absolute_t) * error_scales) / errors,
        ),
        Quantity.INTERVALS: (
            np.hypot(upper_bounds - estimates - expected_margins, estimates - lower_bounds - expected_margins),
            margin_scale,
        ),
    }
    for quantity, (difference, scale) in comparisons.items():
        yield make_agreement(reference, quantity, difference[is_compared], scale[is_compared], tolerance)
