"""Checks that cover all rows of a table of any size: gradient descent and the normal equations.

They read the same batches as the fit, but use neither its QR factor nor its residual sums.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import linalg

from fitline.models.fit import RegressionResult
from fitline.numerics.batches import BatchStream, DesignBatch
from fitline.numerics.descent import DescentResult
from fitline.numerics.least_squares import EPS, VarianceSource
from fitline.numerics.optimizers import StopReason
from fitline.numerics.sufficient_statistics import BatchLevelSums, CrossProducts, LevelSumAccumulator
from fitline.results.checks import Agreement, Quantity, ReferenceSource
from fitline.verification.agreement import (
    MAX_AGREEMENT_TOLERANCE,
    ROUNDING_SAFETY_FACTOR,
    compare_inference,
    compute_min_tolerance,
    make_agreement,
)
from fitline.verification.convergence import compute_descent_distances
from fitline.verification.covariance import WhitenedBatch, get_rounding_amplification, recompute_covariance
from fitline.verification.fixed_effects import measure_imbalance, sum_projected_by_level
from fitline.verification.penalties import compute_penalty_gradient

# Relative to the summed terms. The gradient is one product with the cross-products, so their condition number does
# not matter.
_GRADIENT_TOLERANCE = 1e-11
_DESCENT_TOLERANCE = 1e-9
# Descent also moves along an aliased column that differs from the others by rounding error.
_ALIASED_DESCENT_TOLERANCE = 1e-6
_NORMAL_EQUATIONS_TOLERANCE = 1e-10
_UNIT_LEVERAGE_MARGIN = 10  # A leverage within this many tolerances of 1 counts as 1.


class _WorkingRowPasses:
    """Runs passes over the fit's working least-squares rows. The first pass also sums them by fixed-effect level."""

    def __init__(self, fit: RegressionResult, batches: BatchStream) -> None:
        self.fitted = fit.fitted_model
        self.batches = batches
        self.totals: LevelSumAccumulator | None = None

    def map_batches[T](self, progress_label: str, function: Callable[[DesignBatch, DesignBatch], T]) -> Iterator[T]:
        """Yield `function(original_batch, working_batch)` for each batch."""
        fitted = self.fitted
        needs_level_sums = self.totals is None and fitted.projection.roles

        def process_batch(rows: DesignBatch) -> tuple[BatchLevelSums, T]:
            working_batch = fitted.to_least_squares_rows(rows)
            if not needs_level_sums:
                return [], function(rows, working_batch)
            residual = working_batch.y - fitted.solution.centering.y - fitted.compute_linear_predictor(working_batch)
            return sum_projected_by_level(fitted.projection, replace(working_batch, y=residual)), function(
                rows, working_batch
            )

        self.totals = self.totals or LevelSumAccumulator()
        for sums, result in self.batches.evaluate_batches(progress_label, process_batch):
            self.totals.add_batch(sums)
            yield result

    def get_level_totals(self) -> LevelSumAccumulator:
        """Return the sums by fixed-effect level, after running a pass if none has run yet."""
        if self.totals is None:
            list(self.map_batches("checking the levels", lambda *_: None))
        assert self.totals
        return self.totals


def verify_on_all_rows(
    fit: RegressionResult, batches: BatchStream, tuned_descent: DescentResult, include_errors: bool
) -> Iterator[Agreement]:
    """Yield comparisons of `fit` with descent and the normal equations, over all rows.

    Every fit is the least-squares solution of its working rows, so these checks need only their cross-products. The
    standard errors are verified only if `include_errors` is true.
    """
    passes = _WorkingRowPasses(fit, batches)
    cross_products = _compute_working_cross_products(fit, passes)
    yield from _verify_with_descent(fit, cross_products, tuned_descent)
    has_errors = include_errors and fit.solution.inference_df and not fit.solution.is_perfect_fit
    error_agreements = list(_verify_with_normal_equations(fit, cross_products, passes)) if has_errors else []
    if fit.fitted_model.projection.roles:
        # The residuals are on the scale of the linear predictor, and have the rounding error of y.
        imbalance = measure_imbalance(
            fit.fitted_model.projection, passes.get_level_totals(), float(np.sqrt(cross_products.products[-1, -1]))
        )
        yield make_agreement(
            ReferenceSource.NORMAL_EQUATIONS, Quantity.LEVEL_SUMS, imbalance, 1.0, compute_min_tolerance(fit)
        )
    yield from error_agreements


def _compute_working_cross_products(fit: RegressionResult, passes: _WorkingRowPasses) -> CrossProducts:
    """Return the cross-products of the working rows at the solution. A linear fit already has them."""
    if fit.fitted_model.family.is_linear:
        return fit.cross_products
    batch_products = passes.map_batches(
        "checking the gradient",
        lambda _, rows: CrossProducts.from_matrix(fit.solution.centering.center_and_weight(rows), rows),
    )
    return reduce(operator.add, batch_products)


def _verify_with_descent(
    fit: RegressionResult, cross_products: CrossProducts, tuned_descent: DescentResult
) -> Iterator[Agreement]:
    """Yield checks that the gradient at the solution is optimal, and that descent reaches the same fitted values."""
    solution = fit.solution
    columns_with_y = [*solution.kept_columns, -1]
    products = cross_products.products[np.ix_(columns_with_y, columns_with_y)]
    norms = np.sqrt(np.diag(products))
    residual_coefficients = np.append(-solution.centered_coefficients, 1.0)
    magnitude = max(np.abs(residual_coefficients) @ norms, solution.sigma)
    gradient = products[:-1] @ residual_coefficients
    difference = gradient - compute_penalty_gradient(fit.estimator.solver, solution, cross_products, gradient)
    tolerance = max(_GRADIENT_TOLERANCE, compute_min_tolerance(fit))
    rounding_error = solution.rounding_squares**0.5  # All that remains of a y that the fixed effects explain fully.
    yield make_agreement(
        ReferenceSource.DESCENT,
        Quantity.GRADIENT,
        difference,
        norms[:-1] * (magnitude + rounding_error / tolerance),
        tolerance,
    )
    min_tolerance = _ALIASED_DESCENT_TOLERANCE if len(solution.aliased_columns) else _DESCENT_TOLERANCE
    tolerance = max(
        ROUNDING_SAFETY_FACTOR * EPS * solution.rank * solution.variance_inflation_factors.max(),
        min_tolerance,
        compute_min_tolerance(fit),
    )
    reached_iteration_limit = (
        tuned_descent.costs is not None and tuned_descent.trajectory.stop_reason is StopReason.MAX_ITERATIONS
    )
    if tolerance <= MAX_AGREEMENT_TOLERANCE and not reached_iteration_limit:
        distance = compute_descent_distances(fit, tuned_descent, cross_products)[-1] * cross_products.total_weight**0.5
        scale = magnitude + rounding_error / tolerance
        yield make_agreement(ReferenceSource.DESCENT, Quantity.FITTED_VALUES, distance, scale, tolerance)


def _verify_with_normal_equations(
    fit: RegressionResult, cross_products: CrossProducts, passes: _WorkingRowPasses
) -> Iterator[Agreement]:
    """Yield comparisons of the inference, R² and aliased columns with values from a Cholesky factorization.

    Comparisons are skipped where the rounding error of this method would exceed the maximum tolerance.
    """
    solution = fit.solution
    kept_columns = solution.kept_columns
    products = cross_products.products[np.ix_([*kept_columns, -1], [*kept_columns, -1])]
    norms = np.sqrt(np.diag(products))
    scaled_products = products[:-1, :-1] / np.outer(norms[:-1], norms[:-1])
    min_eigenvalue, max_eigenvalue = np.linalg.eigvalsh(scaled_products)[[0, -1]]
    rounding_error = max(ROUNDING_SAFETY_FACTOR * EPS * max_eigenvalue / min_eigenvalue, _NORMAL_EQUATIONS_TOLERANCE)
    if not 0 < min_eigenvalue < np.inf or rounding_error > MAX_AGREEMENT_TOLERANCE:
        return
    whitening = (
        linalg.solve_triangular(np.linalg.cholesky(scaled_products), np.eye(len(kept_columns)), lower=True).T
        / norms[:-1, None]
    )
    if len(solution.aliased_columns):
        yield _verify_aliased_columns(fit, cross_products, whitening, rounding_error)
    rotation = solution.expand_to_all_columns(whitening, with_y=True)
    all_residual_coefficients = solution.expand_to_all_columns(-solution.centered_coefficients, with_y=True)
    all_residual_coefficients[-1] = 1
    residual_coefficients = np.append(-solution.centered_coefficients, 1.0)
    residual_squares = float(residual_coefficients @ products @ residual_coefficients)
    min_leverage_complements: list[float] = []
    unit_leverage_counts: list[int] = []

    def whiten_batch(rows: DesignBatch, working_batch: DesignBatch) -> WhitenedBatch:
        matrix = solution.centering.center_and_weight(working_batch.drop_frequency_weights())
        rotated = matrix.transform_columns(rotation)
        one_minus_leverage = (
            1
            - rotated.compute_squared_row_norms()
            - fit.fitted_model.projection.compute_leverage(rows) * working_batch.sqrt_weights**2
        )
        one_minus_leverage[one_minus_leverage < _UNIT_LEVERAGE_MARGIN * rounding_error] = np.nan
        min_leverage_complements.append(np.fmin.reduce(one_minus_leverage, initial=1))
        unit_leverage_counts.append(int(np.isnan(one_minus_leverage).sum()))
        # The columns are dropped to save memory, since many batches may be queued.
        return WhitenedBatch(rows.drop_all_columns(), rotated, matrix @ all_residual_coefficients, one_minus_leverage)

    is_variance_estimated = solution.variance is VarianceSource.ESTIMATED
    variance = (
        residual_squares / (solution.observation_count - len(kept_columns) - solution.extra_df)
        if is_variance_estimated
        else 1.0
    )
    recomputed = recompute_covariance(
        fit.covariance_estimator, passes.map_batches("checking the errors", whiten_batch), variance, solution
    )
    if (
        unit_leverage_counts
        and sum(unit_leverage_counts) != fit.residual_sums.unit_leverage_count
        and fit.estimator.capabilities.has_exact_leverage
    ):
        return  # This method cannot distinguish some leverage from 1.
    # A residual is a small difference of large terms, and the pooled variance is one of their squares.
    cancellation = float(np.abs(residual_coefficients) @ norms) / (solution.sigma * max(solution.residual_df, 1) ** 0.5)
    if is_variance_estimated and (not unit_leverage_counts or any(unit_leverage_counts)):
        cancellation **= 2
    tolerance = (
        get_rounding_amplification(fit.covariance_estimator, 1.0, min(min_leverage_complements, default=1))
        * rounding_error
        + ROUNDING_SAFETY_FACTOR * EPS * cancellation
    )
    tolerance = max(tolerance, compute_min_tolerance(fit))
    if tolerance > MAX_AGREEMENT_TOLERANCE:
        return
    loadings = whitening.copy()
    if solution.centering.intercept:
        loadings[0] -= solution.centering.x[kept_columns] @ whitening
    variances = np.sum(np.dot(loadings, recomputed.covariance) * loadings, axis=1)
    expected_errors = np.sqrt(np.maximum(variances, 0))
    yield from compare_inference(
        ReferenceSource.NORMAL_EQUATIONS,
        fit,
        solution.coefficients,
        expected_errors,
        recomputed.compute_dfs(loadings, solution.inference_df),
        np.zeros(len(kept_columns)),
        tolerance,
    )
    if fit.r_squared is not None and is_variance_estimated:
        mean_correction = (
            cross_products.sums[-1] ** 2 / cross_products.total_weight if solution.centering.intercept else 0
        )
        difference = fit.r_squared - (1 - residual_squares / (products[-1, -1] - mean_correction))
        yield make_agreement(ReferenceSource.NORMAL_EQUATIONS, Quantity.R_SQUARED, difference, 1.0, tolerance)


def _verify_aliased_columns(
    fit: RegressionResult, cross_products: CrossProducts, whitening: np.ndarray, tolerance: float
) -> Agreement:
    """Check that the kept columns explain each aliased column over all rows, since the sample may omit its rows."""
    solution = fit.solution
    products = cross_products.products
    total_squares = np.diag(products)[solution.aliased_columns]
    explained_squares = np.sum(
        (whitening.T @ products[np.ix_(solution.kept_columns, solution.aliased_columns)]) ** 2, axis=0
    )
    uncentered_norms = np.sqrt(np.diag(products))[:-1] + np.abs(solution.centering.x) * cross_products.total_weight**0.5
    rounding_error = (
        ROUNDING_SAFETY_FACTOR
        * EPS
        * (
            uncentered_norms[solution.aliased_columns]
            + uncentered_norms[solution.kept_columns] @ np.abs(solution.aliases)
        )
    )
    scale = total_squares + rounding_error**2 / tolerance
    return make_agreement(
        ReferenceSource.NORMAL_EQUATIONS,
        Quantity.DEPENDENT_COLUMNS,
        total_squares - explained_squares,
        scale,
        tolerance,
    )
