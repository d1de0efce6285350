"""Batch gradient descent: its coordinates, learning rate and stopping rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from fitline import limits
from fitline.numerics.batches import Centering
from fitline.numerics.doubling import QuadraticObjective, descend_by_doubling
from fitline.numerics.least_squares import EPS
from fitline.numerics.optimizers import MOMENTUM, Objective, PointPredicate, StopReason, Trajectory, minimize_objective
from fitline.numerics.sufficient_statistics import CrossProducts

CONVERGENCE_TOLERANCE = 1e-6  # Relative error of each coefficient at which a run counts as converged.
CONVERGENCE_FLOOR = 1e-11  # Absolute error allowed besides, as a fraction of a coefficient that would explain all of y.
# A method diverges once its rate times the largest curvature passes this.
_STABILITY_LIMITS = frozendict(fixed=2.0, momentum=2 * (1 + MOMENTUM))
# About the rounding error of a gradient summed over rows, or computed on unscaled columns.
_DEFAULT_TOLERANCE = 1e-12
_STANDARDIZED_TOLERANCE = 1e-13  # A gradient from standardized cross-products has less rounding error.
_DOUBLING_TOLERANCE = 20 * EPS  # Step doubling propagates the step without cancellation.
_MAX_NEWTON_ITERATIONS = 100
_MAX_LOOP_ITERATIONS = 100_000
_MAX_DOUBLING_ITERATIONS = 10**12  # This many iterations take 40 matrix products.
_DEFAULT_FIXED_RATE_ITERATIONS = 10**6  # Applies if only `learning_rate` is set.
_MIN_ITERATION_CAP = 5  # Allowed regardless of the cost of one iteration.


@dataclass(frozen=True)
class DescentSettings:
    method: str = "fixed"
    learning_rate: float | None = None
    iterations: int | None = None
    tolerance: float | None = None
    loss: str = "half_mse"


@dataclass(frozen=True)
class Coordinates:
    """An affine map from optimization variables u to the centered coefficients `basis @ u + origin`."""

    basis: np.ndarray
    origin: np.ndarray
    y_scale: float
    centering: Centering
    is_warm_started: bool = False

    @classmethod
    def from_original_columns(cls, centering: Centering) -> Coordinates:
        """Return coordinates whose variables are the coefficients of the uncentered, unscaled columns."""
        basis = np.eye(len(centering.x))
        basis[0] += centering.x
        origin = np.zeros(len(centering.x))
        origin[0] = -centering.y
        return cls(basis, origin, 1.0, centering)

    @classmethod
    def from_standardized_columns(cls, cross_products: CrossProducts, centering: Centering) -> Coordinates:
        """Return coordinates whose variables are the coefficients after standardizing the columns and y."""
        y_scale = float(_compute_column_scales(cross_products, centering)[-1]) or 1.0
        return cls.from_scaled_columns(cross_products, centering, y_scale, float(cross_products.means[-1]), y_scale)

    @classmethod
    def from_scaled_columns(
        cls,
        cross_products: CrossProducts,
        centering: Centering,
        predictor_scale: float,
        initial_predictor: float,
        y_scale: float,
    ) -> Coordinates:
        """Return coordinates in which a variable changes the linear predictor by `predictor_scale` per column SD.

        With an intercept, the linear predictor equals `initial_predictor` where all variables are 0.
        """
        column_scales = _compute_column_scales(cross_products, centering)[:-1]
        is_varying = column_scales > EPS * np.abs(centering.x)
        scales = np.divide(predictor_scale, column_scales, out=np.zeros(len(centering.x)), where=is_varying)
        basis = np.diag(scales)
        origin = np.zeros(len(centering.x))
        if centering.intercept:
            basis[0] = -cross_products.means[:-1] * scales
            basis[0, 0] = predictor_scale
            origin[0] = initial_predictor
        return cls(basis, origin, y_scale, centering)


def _compute_column_scales(cross_products: CrossProducts, centering: Centering) -> np.ndarray:
    """Return the standard deviation of each column of [X, y], or its root mean square without an intercept."""
    return (
        cross_products.standard_deviations
        if centering.intercept
        else np.sqrt(np.diag(cross_products.products) / cross_products.total_weight)
    )


@dataclass(frozen=True)
class DescentResult:
    settings: DescentSettings
    initial_hessian: np.ndarray  # Hessian of the cost at the start point, in the optimization variables.
    initial_gradient: np.ndarray  # Gradient at the start point, in the optimization variables.
    trajectory: Trajectory  # In the optimization variables.
    centered_trajectory: np.ndarray  # Shape (recorded iterations, coefficients), for the centered columns.
    coefficients: np.ndarray
    learning_rate: float
    max_stable_rate: float | None  # The learning rate above which the method diverges.
    is_capped: bool  # Whether a work limit stopped the run before the requested iteration count.
    # Cost at each recorded iteration, in the units of y. None for a quadratic cost.
    costs: np.ndarray | None
    is_warm_started: bool  # Whether the run started from the result of a run on a subsample.
    convergence_iteration: int  # Meaningful only if the run converged. The run may have continued past it.

    @property
    def diverged(self) -> bool:
        return self.trajectory.stop_reason is StopReason.DIVERGED or self.learning_rate > (
            self.max_stable_rate or np.inf
        )


def run_descent(
    make_objective: Callable[[Coordinates], Objective],
    standardized: Coordinates,
    settings: DescentSettings,
    initial_coefficients: Mapping[int, float],
    operations_per_step: int = 0,
    is_configured: bool = False,
) -> DescentResult:
    """Minimize the objective by the method in `settings`, and return the trajectory and the final coefficients.

    Without a learning rate, the run uses the `standardized` coordinates and chooses its own rate.
    `initial_coefficients` maps column indices to start values. `operations_per_step` is the cost of an iteration
    that passes over the rows. Runs that the user configured (`is_configured`) are compared with each other, so they
    all count iterations by the same convergence criterion.
    """
    centering = standardized.centering
    is_auto_tuned = settings.learning_rate is None
    coordinates = standardized if is_auto_tuned else Coordinates.from_original_columns(centering)
    objective = make_objective(coordinates)
    initial_point = np.zeros(len(centering.x))
    initial_point[list(initial_coefficients)] = list(initial_coefficients.values())
    if is_auto_tuned and initial_coefficients:
        initial_point = _convert_to_coordinates(initial_point, coordinates)

    hessian = objective.compute_hessian(initial_point)
    eigenvalues = (
        objective.eigendecomposition[0]
        if isinstance(objective, QuadraticObjective) and is_auto_tuned
        else np.linalg.eigvalsh(hessian)
    )
    max_eigenvalue = float(eigenvalues[-1]) or 1.0
    rate = settings.learning_rate or 1 / max_eigenvalue
    stability_limit = _STABILITY_LIMITS.get(settings.method) if isinstance(objective, QuadraticObjective) else None
    tolerance, requested_iterations = _get_stopping_rule(settings)
    optimize: Callable[..., Trajectory]
    if settings.method == "fixed" and isinstance(objective, QuadraticObjective):
        max_iterations = requested_iterations
        optimize = partial(descend_by_doubling, objective, initial_point, rate, tolerance)
        trajectory = optimize(max_iterations)
        # Twice the iterations square the error, so that the last iterate can stand in for the minimum.
        reference_run = (
            optimize(2 * max_iterations) if trajectory.stop_reason is StopReason.MAX_ITERATIONS else trajectory
        )
    else:
        operations_per_step += len(initial_point) ** (3 if settings.method == "newton" else 2)
        max_iterations = min(
            requested_iterations,
            limits.MAX_ITERATIVE_STEPS,
            max(limits.MAX_ITERATIVE_OPERATIONS // operations_per_step, _MIN_ITERATION_CAP),
        )
        optimize = partial(minimize_objective, objective, initial_point, settings.method, rate, tolerance)
        trajectory = optimize(max_iterations)
        reference_run = trajectory

    def to_coefficients(point: np.ndarray) -> np.ndarray:
        return (
            centering.uncenter_coefficients(coordinates.basis @ point + coordinates.origin) if is_auto_tuned else point
        )

    costs = None
    convergence_iteration = int(trajectory.iterations[-1])
    with np.errstate(all="ignore"):
        if (is_configured and settings.tolerance is None) or trajectory.stop_reason is StopReason.MAX_ITERATIONS:
            is_converged = _make_convergence_test(reference_run.points[-1], to_coefficients, standardized)
            rerun = partial(optimize, convergence_iteration)
            convergence_iteration = min(
                convergence_iteration, _find_first_iteration(reference_run, is_converged, rerun)
            )
        centered_trajectory = trajectory.points @ coordinates.basis.T + coordinates.origin
        gradient = objective.compute_gradient(initial_point)
        coefficients = to_coefficients(trajectory.points[-1])
        if not isinstance(objective, QuadraticObjective):
            costs = np.array([objective.compute_value(point) for point in trajectory.points]) * coordinates.y_scale**2
    is_capped = max_iterations < requested_iterations and trajectory.stop_reason is StopReason.MAX_ITERATIONS
    max_stable_rate = stability_limit and stability_limit / max_eigenvalue
    return DescentResult(
        settings,
        hessian,
        gradient,
        trajectory,
        centered_trajectory,
        coefficients,
        rate,
        max_stable_rate,
        is_capped,
        costs,
        coordinates.is_warm_started,
        convergence_iteration,
    )


def _convert_to_coordinates(coefficients: np.ndarray, coordinates: Coordinates) -> np.ndarray:
    """Return the point in `coordinates` that corresponds to `coefficients` of the original columns."""
    original = Coordinates.from_original_columns(coordinates.centering)
    centered_coefficients = original.basis @ coefficients + original.origin
    return np.linalg.lstsq(coordinates.basis, centered_coefficients - coordinates.origin)[0]


def _make_convergence_test(
    minimum: np.ndarray, to_coefficients: Callable[[np.ndarray], np.ndarray], standardized: Coordinates
) -> PointPredicate:
    """Return a predicate: whether every coefficient of a point is within the tolerance of those at `minimum`."""
    expected = to_coefficients(minimum)
    scales = np.abs(standardized.basis).sum(axis=1)
    if standardized.centering.intercept:
        scales[0] += scales @ np.abs(standardized.centering.x)
    allowed_errors = CONVERGENCE_TOLERANCE * np.abs(expected) + CONVERGENCE_FLOOR * scales
    return lambda point: bool((np.abs(to_coefficients(point) - expected) <= allowed_errors).all())


def _find_first_iteration(
    trajectory: Trajectory, predicate: PointPredicate, rerun: Callable[[PointPredicate], Trajectory]
) -> int:
    """Return the first iteration that satisfies `predicate`, or the last if no earlier recorded iterate does.

    Late iterates are recorded sparsely, so `rerun` repeats the run and stops at the predicate.
    """
    for index, point in enumerate(trajectory.points[:-1]):
        if predicate(point):
            is_densely_recorded = trajectory.iterations[index] == index
            return index if is_densely_recorded else int(rerun(predicate).iterations[-1])
    return int(trajectory.iterations[-1])


def _get_stopping_rule(settings: DescentSettings) -> tuple[float, int]:
    """Return (tolerance, maximum iterations). By default a run continues until its steps are near rounding error."""
    if settings.method != "fixed":
        max_iterations = _MAX_NEWTON_ITERATIONS if settings.method == "newton" else _MAX_LOOP_ITERATIONS
        is_standardized = settings.learning_rate is None and settings.method != "adaptive"
        tolerance = _STANDARDIZED_TOLERANCE if is_standardized else _DEFAULT_TOLERANCE
        return settings.tolerance or tolerance, settings.iterations or max_iterations
    if settings.learning_rate is None:
        return settings.tolerance or _DOUBLING_TOLERANCE, settings.iterations or _MAX_DOUBLING_ITERATIONS
    if settings.tolerance:
        return settings.tolerance, settings.iterations or _MAX_DOUBLING_ITERATIONS
    return 0.0, settings.iterations or _DEFAULT_FIXED_RATE_ITERATIONS
