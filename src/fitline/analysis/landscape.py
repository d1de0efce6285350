"""Run each optimizer from each starting point on a function of one variable, and classify the outcome."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from fitline.config.formula.arithmetic import CompiledExpression, compile_function_of_x
from fitline.config.formula.syntax import parse_expression
from fitline.config.landscape import LandscapeConfig
from fitline.errors import DataError
from fitline.models.covariance.uncertainty import to_finite_or_none
from fitline.numerics.optimizers import StopReason, Trajectory, minimize_objective
from fitline.results.landscape import LandscapePlotData, LandscapeRecord, OptimizerOutcome, OptimizerRun, Optimum

_GRID_POINT_COUNT = 4001
_COMPLEX_STEP = 1e-30
_MAX_IMAGINARY_PART = 1e-20  # A larger imaginary part may mean that the function has no real value.
_MAX_OPTIMA = 200  # Only the best grid minima are refined, since each takes a search.
# The next three are fractions of the range's width.
_CURVATURE_STEP = 1e-6  # The step of the central difference.
_OPTIMUM_TOLERANCE = 1e-10  # The precision with which an optimum is located.
_PROBE_DISTANCE = 1e-3  # The objective must be higher at this distance on both sides of an optimum.
_TIE_TOLERANCE = 1e-5  # An optimum within this fraction of the function's range of values ties with the best.


@dataclass(frozen=True)
class _Objective:
    """The function to minimize, in the interface that the optimizers expect."""

    function: CompiledExpression
    sign: float  # −1 to maximize.
    width: float
    scale: float = 0.0

    def evaluate_function(self, x: np.ndarray) -> np.ndarray:
        """Return the original function, without `sign`, at each element of `x`."""
        return np.broadcast_to(self.function(x), x.shape)

    def compute_value(self, point: np.ndarray) -> float:
        return self.sign * float(self.function(point[0]))

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        # Complex-step differentiation gives the derivative to full precision. Where the function
        # has no real value, the imaginary part is large.
        result = self.function(point[0] + _COMPLEX_STEP * 1j)
        is_undefined = abs(result.imag) > _MAX_IMAGINARY_PART and not np.isfinite(self.compute_value(point))
        return np.array([np.nan if is_undefined else self.sign * result.imag / _COMPLEX_STEP])

    def compute_hessian(self, point: np.ndarray) -> np.ndarray:
        step = _CURVATURE_STEP * self.width
        return ((self.compute_gradient(point + step) - self.compute_gradient(point - step)) / (2 * step))[None]


@np.errstate(all="ignore")
def explore_landscape(spec: LandscapeConfig) -> tuple[LandscapeRecord, LandscapePlotData]:
    """Locate the function's optima and run every configured optimizer. Return the outcomes and the data to plot."""
    sign = -1.0 if spec.goal == "maximise" else 1.0
    objective = _Objective(compile_function_of_x(parse_expression(spec.function)), sign, spec.span[1] - spec.span[0])
    grid = np.linspace(*spec.span, _GRID_POINT_COUNT)
    values = objective.evaluate_function(grid)
    values = np.where(np.isfinite(values), values, np.nan)
    if np.isnan(values).all():
        raise DataError(
            f"the function has no finite value in its range, {spec.span[0]:g} to {spec.span[1]:g}.", ("function",)
        )
    optima = _find_optima(objective, grid, sign * values)
    value_range = float(np.nanmax(values) - np.nanmin(values))
    runs = []
    trajectories = []
    for method, start, learning_rate in spec.runs:
        trajectory = minimize_objective(
            objective, np.array([start]), method, learning_rate or 1.0, spec.tolerance, spec.iterations
        )
        x = trajectory.points[:, 0]
        function_values = objective.evaluate_function(x)
        outcome = _classify_outcome(objective, trajectory, optima, value_range)
        iteration_count = int(trajectory.iterations[-1])
        diverged = trajectory.stop_reason is StopReason.DIVERGED
        runs.append(
            OptimizerRun(
                method,
                start,
                learning_rate,
                iteration_count,
                to_finite_or_none(x[-1]),
                to_finite_or_none(function_values[-1]),
                outcome,
                diverged,
            )
        )
        trajectories.append((x, function_values))
    return LandscapeRecord(optima, runs), LandscapePlotData(grid, values, trajectories)


def _find_optima(objective: _Objective, grid: np.ndarray, costs: np.ndarray) -> list[Optimum]:
    """Refine the local minima of `costs` on `grid`, and return the optima, best first."""
    optima = []
    minimum_indices = np.flatnonzero((costs[1:-1] < costs[:-2]) & (costs[1:-1] <= costs[2:])) + 1
    for index in sorted(minimum_indices, key=costs.__getitem__)[:_MAX_OPTIMA]:
        bounds = (grid[index - 1], grid[index + 1])
        options = {"xatol": _OPTIMUM_TOLERANCE * objective.width}
        result = minimize_scalar(lambda x: objective.compute_value(np.array([x])), bounds=bounds, options=options)
        if np.isfinite(result.fun):
            optima.append(Optimum(float(result.x), objective.sign * float(result.fun)))
    return sorted(optima, key=lambda optimum: objective.sign * optimum.value)


def _classify_outcome(
    objective: _Objective, trajectory: Trajectory, optima: list[Optimum], value_range: float
) -> OptimizerOutcome:
    """Return whether a run reached the global optimum, a local optimum or a plateau, or did not converge."""
    if trajectory.stop_reason is not StopReason.TOLERANCE:
        return "not_settled"
    final_point = trajectory.points[-1]
    cost = objective.compute_value(final_point)
    probe_distance = _PROBE_DISTANCE * objective.width
    # An optimum may lie outside the range, so probe the objective on both sides instead of using `optima`.
    if (
        not objective.compute_value(final_point - probe_distance)
        > cost
        < objective.compute_value(final_point + probe_distance)
    ):
        return "flat"
    is_global = not optima or cost <= objective.sign * optima[0].value + _TIE_TOLERANCE * value_range
    return "best_optimum" if is_global else "lesser_optimum"
