"""Compare gradient descent with the direct fit, to assess whether descent converged."""

import numpy as np

from fitline.models.covariance.uncertainty import to_finite_or_none
from fitline.models.fit import RegressionResult
from fitline.numerics.descent import CONVERGENCE_FLOOR, CONVERGENCE_TOLERANCE, DescentResult
from fitline.numerics.optimizers import StopReason
from fitline.numerics.sufficient_statistics import CrossProducts
from fitline.results.checks import Convergence, ConvergenceStatus


@np.errstate(all="ignore")
def compute_coefficient_differences(fit: RegressionResult, descent: DescentResult) -> np.ndarray:
    """Return descent's centered coefficients minus the direct fit's, with shape (recorded_step_count, rank).

    The coefficient of an aliased column is distributed over the kept columns that it depends on.
    """
    solution = fit.solution
    trajectory = descent.centered_trajectory
    return (
        trajectory[:, solution.kept_columns]
        + trajectory[:, solution.aliased_columns] @ solution.aliases.T
        - solution.centered_coefficients
    )


@np.errstate(all="ignore")
def compute_descent_distances(
    fit: RegressionResult, descent: DescentResult, cross_products: CrossProducts
) -> np.ndarray:
    """Return the RMS difference between the fitted values of descent and of the direct fit, at each recorded step."""
    kept_columns = fit.solution.kept_columns
    differences = compute_coefficient_differences(fit, descent)
    squares = np.einsum(
        "ij,ij->i", differences @ cross_products.products[np.ix_(kept_columns, kept_columns)], differences
    )
    return np.sqrt(np.abs(squares) / cross_products.total_weight)


def compare_descent_with_direct_fit(
    fit: RegressionResult, descent: DescentResult, column_names: list[str]
) -> Convergence:
    """Return whether `descent` reached the coefficients of `fit`, diverged or stopped early, and by what difference."""
    solution = fit.solution
    settings = descent.settings
    status = ConvergenceStatus.DIVERGED
    distance = max_difference = worst_term = None
    if not descent.diverged:
        differences = compute_coefficient_differences(fit, descent)[-1]
        y_norm = np.sqrt(solution.explained_squares + solution.residual_squares) or abs(solution.centering.y)
        if not fit.fitted_model.family.is_linear:  # The linear predictor has its own scale, independent of y.
            y_norm = max(y_norm, 1 / abs(solution.r_inverse[0, 0]))
        scales = y_norm / solution.column_norms[solution.kept_columns]
        if solution.centering.intercept:
            differences[0] -= differences @ solution.centering.x[solution.kept_columns]
            scales[0] += scales @ np.abs(solution.centering.x[solution.kept_columns])
        tolerances = CONVERGENCE_TOLERANCE * np.abs(solution.coefficients) + CONVERGENCE_FLOOR * scales
        exceeds_tolerance = ~(np.abs(differences) <= tolerances)
        status = ConvergenceStatus.STOPPED_SHORT if exceeds_tolerance.any() else ConvergenceStatus.CONVERGED
        worst_index = int(
            np.argmax(
                np.where(exceeds_tolerance, np.abs(differences), 0) if exceeds_tolerance.any() else np.abs(differences)
            )
        )
        distance = to_finite_or_none(compute_descent_distances(fit, descent, fit.cross_products)[-1])
        max_difference = to_finite_or_none(abs(differences[worst_index]))
        worst_term = column_names[solution.kept_columns[worst_index]]
    return Convergence(
        status=status,
        iterations=descent.convergence_iteration
        if status is ConvergenceStatus.CONVERGED
        else int(descent.trajectory.iterations[-1]),
        method=settings.method,
        loss=settings.loss,
        self_tuned=settings.learning_rate is None,
        follows_a_sample=descent.is_warm_started,
        learning_rate=descent.learning_rate,
        met_tolerance=descent.trajectory.stop_reason is StopReason.TOLERANCE,
        capped=descent.is_capped,
        largest_stable_rate=descent.max_stable_rate,
        distance=distance,
        largest_gap=max_difference,
        largest_gap_term=worst_term,
    )
