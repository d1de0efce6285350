"""Compare a fit whose sample holds all its rows with the reference libraries' fits of those rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fitline.config.regression import ReferenceLibrary
from fitline.models.covariance.base import CLASSICAL
from fitline.models.fit import RegressionResult, compute_goodness_of_fit
from fitline.numerics.least_squares import EPS, RANK_TOLERANCE, VarianceSource
from fitline.results.checks import Agreement, Quantity, ReferenceSource
from fitline.results.regression import CovarianceReason
from fitline.verification import reference_fits
from fitline.verification.agreement import (
    MAX_AGREEMENT_TOLERANCE,
    ROUNDING_SAFETY_FACTOR,
    compare_inference,
    compute_min_tolerance,
    estimate_uncentered_rounding,
    get_published_estimates,
    make_agreement,
)
from fitline.verification.covariance import get_rounding_amplification
from fitline.verification.fixed_effects import make_dummies
from fitline.verification.penalties import fit_penalized_reference
from fitline.verification.reference_fits import ReferenceDesign, StatsmodelsFit

_MIN_TOLERANCE = 1e-11  # Sums over many rows have this rounding error, however well conditioned.
_MAX_ROUNDING_BOUND = 0.1  # Standard errors are not compared if their rounding bound exceeds this value.
_MIN_COEFFICIENT_SCALE = (
    1e-3  # The minimum scale of a penalized coefficient, relative to one that would explain all of y.
)
_PENALIZED_TOLERANCE = 1e-6  # The coordinate descent of statsmodels is no more precise.


@dataclass(frozen=True)
class ReferenceComparison:
    """The outcome of refitting a model with the reference libraries."""

    agreements: list[Agreement]
    coefficients: dict[ReferenceSource, np.ndarray]  # One per kept column, or NaN without a counterpart.
    rescaled: bool
    format_summary: Callable[[str, list[str]], str]  # Takes the names of y and of the columns.


def verify_with_statsmodels(
    fit: RegressionResult, reference_libraries: Sequence[ReferenceLibrary]
) -> ReferenceComparison:
    """Refit the sample of `fit` with statsmodels, and scikit-learn if in `reference_libraries`, and compare."""
    rows = fit.residual_sums.sample
    solution = fit.solution
    if penalized_fit := fit_penalized_reference(fit.estimator.solver, solution, rows):
        return _compare_penalized_coefficients(fit, *penalized_fit)
    x = reference_fits.build_reference_matrix(
        rows, solution.kept_columns, make_dummies(fit.fitted_model.projection, rows)
    )
    reweighted = reference_fits.compute_reference_working_rows(fit.fitted_model, rows, x)
    columns = ReferenceDesign.from_original(reweighted, x, solution.centering.intercept)
    covariance = fit.covariance_estimator if _has_residuals(fit) else CLASSICAL
    original_fit = StatsmodelsFit(columns, covariance, solution, fit.residual_sums.unit_leverage_count)
    conditioned_columns = columns.improve_conditioning()
    reference_fit = (
        original_fit if conditioned_columns is columns else replace(original_fit, columns=conditioned_columns)
    )
    coefficients = {ReferenceSource.STATSMODELS: reference_fit.coefficients}
    if "sklearn" in reference_libraries:
        coefficients[ReferenceSource.SKLEARN] = reference_fits.fit_with_sklearn(conditioned_columns)
    agreements = list(_compare_with_reference_fit(fit, reference_fit, coefficients))
    # The statsmodels summary shows classical standard errors, unless the config names another type.
    summary_fit = (
        original_fit
        if fit.selected_covariance.reason is CovarianceReason.NAMED or covariance is CLASSICAL
        else replace(original_fit, covariance=CLASSICAL)
    )
    return ReferenceComparison(
        agreements,
        coefficients,
        reference_fit is not original_fit,
        partial(reference_fits.format_statsmodels_summary, fit.fitted_model, rows, summary_fit),
    )


def _has_residuals(fit: RegressionResult) -> bool:
    """Return whether `fit` has residual degrees of freedom and is not a perfect fit."""
    return bool(fit.solution.residual_df) and not fit.solution.is_perfect_fit


def _compare_penalized_coefficients(fit: RegressionResult, expected: np.ndarray, method: str) -> ReferenceComparison:
    """Compare only the coefficients, since a penalized fit has no standard errors and may have more columns than
    rows.
    """
    solution = fit.solution
    actual = get_published_estimates(fit)[0]
    y_norm = (solution.explained_squares + solution.residual_squares) ** 0.5
    scales = np.abs(actual) + _MIN_COEFFICIENT_SCALE * y_norm / solution.column_norms[solution.kept_columns]
    scales[0] += scales @ np.abs(solution.centering.x[solution.kept_columns])

    def format_summary(y_name: str, names: list[str]) -> str:
        lines = (
            f"{names[column]:30} {value:.10g}\n" for column, value in zip(solution.kept_columns, expected, strict=True)
        )
        return "".join([f"{y_name}, by {method}\n\n", *lines])

    coefficient_agreement = make_agreement(
        ReferenceSource.STATSMODELS, Quantity.COEFFICIENTS, expected - actual, scales, _PENALIZED_TOLERANCE
    )
    return ReferenceComparison([coefficient_agreement], {ReferenceSource.STATSMODELS: expected}, False, format_summary)


def _compare_with_reference_fit(
    fit: RegressionResult, reference_fit: StatsmodelsFit, coefficients: dict[ReferenceSource, np.ndarray]
) -> Iterator[Agreement]:
    """Yield comparisons of the coefficients, fitted values, rank, R² and inference of `fit` with `reference_fit`."""
    solution = fit.solution
    columns = reference_fit.columns
    results = reference_fit.results
    rounding_error = max(ROUNDING_SAFETY_FACTOR * EPS * columns.condition_number, _MIN_TOLERANCE)
    tolerance = max(rounding_error, compute_min_tolerance(fit))
    scores = fit.fitted_model.compute_scores(fit.residual_sums.sample)
    residual_norm = solution.sigma * max(solution.residual_df, 1) ** 0.5
    # These may cancel against y.
    offsets = scores.rows.add_offset(np.zeros(len(scores.rows))) * scores.working_batch.sqrt_weights
    y_norm = max(float(np.linalg.norm(results.model.wendog)), float(np.linalg.norm(offsets)), residual_norm)
    # The least-squares error is EPS × condition number × (solution magnitude + residual norm × norm of the loadings).
    magnitudes = np.abs((columns.to_original @ results.params + columns.coefficient_offset) * columns.norms)
    scales = max(magnitudes[int(columns.means.any()) :].max(), y_norm) / columns.norms
    scales[0] += np.abs(columns.means) @ scales + abs(columns.coefficient_offset[0])
    scales = reference_fit.select_kept_columns(scales) + residual_norm * np.linalg.norm(solution.loadings, axis=1)
    comparable_columns = slice(1 if reference_fit.dummy_count else 0, None)
    for library, estimates in coefficients.items():
        differences = estimates - get_published_estimates(fit)[0]
        yield make_agreement(
            library, Quantity.COEFFICIENTS, differences[comparable_columns], scales[comparable_columns], tolerance
        )

    difference = np.linalg.norm(scores.weighted_residual - results.wresid)
    y_scale = max(y_norm, solution.rounding_squares**0.5 / tolerance)
    yield make_agreement(ReferenceSource.STATSMODELS, Quantity.FITTED_VALUES, difference, y_scale, tolerance)
    if fit.fitted_model.projection.roles:
        yield make_agreement(
            ReferenceSource.STATSMODELS,
            Quantity.DEGREES_OF_FREEDOM,
            reference_fit.dummy_count - solution.extra_df,
            1,
            0,
        )
    if len(solution.aliased_columns):
        yield _verify_aliased_columns(fit, reference_fit, tolerance)
    if fit.r_squared is not None and solution.variance is VarianceSource.ESTIMATED:
        total_norm = (solution.explained_squares + solution.residual_squares + solution.absorbed_squares) ** 0.5
        difference = 1 - solution.residual_squares / total_norm**2 - results.rsquared
        yield make_agreement(
            ReferenceSource.STATSMODELS, Quantity.R_SQUARED, difference, 1.0, tolerance * y_norm / total_norm
        )
    if solution.is_perfect_fit:
        return

    actual_fit = fit if _has_residuals(fit) else fit.classical_result
    # Precision is lost to residuals much smaller than y, a sandwich, leverage near 1 and unequal weights.
    singular_values = results.model.wexog_singular_values
    min_one_minus_leverage = np.fmin.reduce(scores.one_minus_leverage, initial=1)
    amplification = y_norm / residual_norm
    amplification *= get_rounding_amplification(
        actual_fit.covariance_estimator, singular_values[0] / singular_values[-1], min_one_minus_leverage
    )
    amplification *= scores.rows.sqrt_weights.max() / scores.rows.sqrt_weights.min()
    rounding_bound = max(
        rounding_error * amplification, estimate_uncentered_rounding(fit) * y_norm / residual_norm, tolerance
    )
    if rounding_bound <= _MAX_ROUNDING_BOUND:
        coefficient_scales = scales * tolerance / rounding_bound
        yield from compare_inference(
            ReferenceSource.STATSMODELS,
            actual_fit,
            reference_fit.coefficients,
            reference_fit.standard_errors,
            reference_fit.dfs,
            coefficient_scales,
            rounding_bound,
        )
        yield from _compare_overall_f(actual_fit, reference_fit, rounding_bound)


def _compare_overall_f(fit: RegressionResult, reference_fit: StatsmodelsFit, tolerance: float) -> Iterator[Agreement]:
    """Yield a comparison of the overall F statistic, unless it is absent or too ill-conditioned to compare."""
    if test := compute_goodness_of_fit(fit).f_test:
        expected_f, condition_number = reference_fit.compute_overall_f()
        if fit.covariance_estimate.df_correction:  # This covariance uses Hotelling's T² test.
            expected_f *= test.residual_df / (test.residual_df + test.df - 1)
        if tolerance * condition_number <= MAX_AGREEMENT_TOLERANCE:
            difference = test.f_value - expected_f
            yield make_agreement(
                ReferenceSource.STATSMODELS, Quantity.F_TEST, difference, 1 + test.f_value, tolerance * condition_number
            )


def _verify_aliased_columns(fit: RegressionResult, reference_fit: StatsmodelsFit, tolerance: float) -> Agreement:
    """Check that the kept columns span the aliased ones, which statsmodels does not receive."""
    solution = fit.solution
    rows = reference_fit.columns.rows
    model = reference_fit.results.model
    uncentered = rows.x[:, solution.aliased_columns] * rows.sqrt_weights[:, None]
    centered = (rows.x - solution.centering.x)[:, solution.aliased_columns] * rows.sqrt_weights[:, None]
    residual_norms = np.linalg.norm(centered - model.wexog @ (model.pinv_wexog @ centered), axis=0)
    tolerance = max(tolerance, 10 * RANK_TOLERANCE)
    kept_x = rows.x[:, solution.kept_columns] * rows.sqrt_weights[:, None]
    combination_norms = np.linalg.norm(kept_x, axis=0) @ np.abs(solution.aliases)
    scale = (
        np.linalg.norm(centered, axis=0)
        + 10 * EPS * (np.linalg.norm(uncentered, axis=0) + combination_norms) / tolerance
    )
    return make_agreement(ReferenceSource.STATSMODELS, Quantity.DEPENDENT_COLUMNS, residual_norms, scale, tolerance)
