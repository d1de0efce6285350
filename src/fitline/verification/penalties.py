"""The optimality condition of each penalty, and the penalized fit by statsmodels."""

from functools import singledispatch
from typing import Any

import numpy as np
lazy from statsmodels.regression.linear_model import OLS

from fitline.models.estimation.penalized import Lasso, PenalizedSolver, Ridge
from fitline.models.estimation.solvers import Solver
from fitline.numerics.batches import DesignBatch
from fitline.numerics.least_squares import Solution
from fitline.numerics.sufficient_statistics import CrossProducts

# statsmodels sets coefficients below 1e-8 to zero, so y is scaled to give the largest about this value.
_TARGET_COEFFICIENT_SCALE = 1e4


@singledispatch
def compute_penalty_gradient(
    solver: Solver, solution: Solution, cross_products: CrossProducts, gradient: np.ndarray
) -> np.ndarray:
    """Return the (rank,) value that X'W(y - Xb) must have at the optimum, which is zero without a penalty.

    `gradient` is its actual value, which selects the subgradient where the penalty is not differentiable.
    """
    return np.zeros_like(gradient)


@compute_penalty_gradient.register
def _compute_penalty_gradient_ridge(
    solver: Ridge, solution: Solution, cross_products: CrossProducts, gradient: np.ndarray
) -> np.ndarray:
    return (
        cross_products.total_weight
        * solver.strength
        * np.append(0, cross_products.standard_deviations[1:-1])[solution.kept_columns] ** 2
        * solution.centered_coefficients
    )


@compute_penalty_gradient.register
def _compute_penalty_gradient_lasso(
    solver: Lasso, solution: Solution, cross_products: CrossProducts, gradient: np.ndarray
) -> np.ndarray:
    """Return the L1 subgradient. At a zero coefficient, any value up to the penalty's strength is optimal."""
    max_subgradient = (
        cross_products.total_weight
        * solver.strength
        * np.append(0, cross_products.standard_deviations[1:-1])[solution.kept_columns]
    )
    return np.where(
        solution.centered_coefficients == 0,
        np.clip(gradient, -max_subgradient, max_subgradient),
        max_subgradient * np.sign(solution.centered_coefficients),
    )


@singledispatch
def fit_penalized_reference(solver: Solver, solution: Solution, rows: DesignBatch) -> tuple[np.ndarray, str] | None:
    """Return statsmodels' coefficients of the kept columns and a description of its method, or None if unpenalized."""
    return None


@fit_penalized_reference.register
def _fit_penalized_reference_penalized(
    solver: PenalizedSolver, solution: Solution, rows: DesignBatch
) -> tuple[np.ndarray, str]:
    weights = rows.sqrt_weights**2
    x = rows.x[:, solution.kept_columns[1:]]
    y = rows.subtract_offset(rows.y)
    y_mean = np.average(y, weights=weights)
    method = f"OLS.fit_regularized, with alpha={solver.strength:g} and L1_wt={solver.lasso_share:g}"
    if not x.size:
        return np.array([y_mean]), method
    means = np.average(x, 0, weights)
    standard_deviations = np.sqrt(np.average((x - means) ** 2, 0, weights))
    root_weights = np.sqrt(weights / weights.mean())
    standardized_slopes = solution.coefficients[1:] * standard_deviations
    y_scale = (np.abs(standardized_slopes).max() or solver.strength) / _TARGET_COEFFICIENT_SCALE
    model = OLS((y - y_mean) * root_weights / y_scale, (x - means) / standard_deviations * root_weights[:, None])
    # The coordinate descent of statsmodels is too slow from zero. The cost is convex, so a starting point that it
    # keeps is the optimum.
    start_options: dict[str, Any] = (
        {"start_params": standardized_slopes / y_scale, "maxiter": 2} if solver.lasso_share else {}
    )
    results = model.fit_regularized(
        alpha=solver.strength / y_scale**solver.lasso_share, L1_wt=solver.lasso_share, **start_options
    )
    slopes = results.params * y_scale / standard_deviations
    return np.append(y_mean - means @ slopes, slopes), method
