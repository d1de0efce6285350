"""Iterative optimizers for any smooth objective, shared by regressions and landscapes."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

MOMENTUM = 0.9
MAX_STEP_NORM = 1e100  # A run whose step reaches this norm has diverged.
# Relative to the largest eigenvalue, so that Newton's method never divides by zero.
_MIN_EIGENVALUE_RATIO = 1e-15

# An adaptive step is halved until the objective is no higher than the maximum of this many recent values.
_NONMONOTONE_WINDOW = 10
_MAX_ADAPTIVE_HALVINGS = 60
_INCREASE_TOLERANCE = 1e-13  # Rounding error, relative to the objective's scale.

# Backtracking halves a step until it achieves this fraction of the decrease that the slope predicts (Armijo).
_ARMIJO_FRACTION = 0.3
_MAX_BACKTRACKING_HALVINGS = 200
_DECREASE_TOLERANCE = 1e-12  # Rounding error, relative to the objective's magnitude.
# Armijo's condition on a quadratic, in terms of the slope at the end of the step: 1 − 2 × 0.3.
_MAX_REVERSED_SLOPE = 0.4

# Each of the first iterations is recorded; later ones are recorded at geometrically growing intervals.
_DENSELY_RECORDED_ITERATIONS = 40
_RECORDING_RATIO = 1.1


class StopReason(Enum):
    """The reason why an optimizer stopped."""

    TOLERANCE = auto()
    MAX_ITERATIONS = auto()
    DIVERGED = auto()


class Objective(Protocol):
    @property
    def scale(self) -> float:
        """The magnitude of the terms that `compute_value` sums, which determines its rounding error."""

    def compute_value(self, point: np.ndarray) -> float: ...
    def compute_gradient(self, point: np.ndarray) -> np.ndarray: ...
    def compute_hessian(self, point: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class L1PenalizedObjective:
    """A smooth objective plus the L1 penalty `thresholds @ |point|`. Derivatives are those of the smooth part."""

    smooth: Objective
    thresholds: np.ndarray
    scale: float = 0.0

    def compute_value(self, point: np.ndarray) -> float:
        return self.smooth.compute_value(point) + float(self.thresholds @ np.abs(point))

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        return self.smooth.compute_gradient(point)

    def compute_hessian(self, point: np.ndarray) -> np.ndarray:
        return self.smooth.compute_hessian(point)


@dataclass(frozen=True)
class Trajectory:
    iterations: np.ndarray  # The recorded iteration numbers, from 0 to the last.
    points: np.ndarray  # (recorded, variables)
    stop_reason: StopReason

    @classmethod
    def from_points(cls, points: dict[int, np.ndarray], stop_reason: StopReason) -> Trajectory:
        """Build a trajectory from a mapping of iteration numbers to points."""
        return cls(np.array(list(points)), np.array(list(points.values())), stop_reason)


# An optimizer yields each new point, with the norm that is compared with the tolerance.
Iterates = Iterator[tuple[np.ndarray, float]]
PointPredicate = Callable[[np.ndarray], bool]


def _compute_norm(vector: np.ndarray) -> float:
    return math.sqrt(vector @ vector)


def _iterate_fixed_rate(objective: Objective, point: np.ndarray, rate: float) -> Iterates:
    """Yield gradient descent iterates with a constant learning rate."""
    while True:
        step = rate * objective.compute_gradient(point)
        point = point - step
        yield point, _compute_norm(step)


def _iterate_momentum(objective: Objective, point: np.ndarray, rate: float) -> Iterates:
    """Yield gradient descent iterates with heavy-ball momentum."""
    velocity = np.zeros_like(point)
    while True:
        gradient_step = rate * objective.compute_gradient(point)
        velocity = MOMENTUM * velocity + gradient_step
        point = point - velocity
        # The velocity alone is briefly small at each turning point of an oscillation.
        yield point, max(_compute_norm(velocity), _compute_norm(gradient_step))


def _iterate_line_search(objective: Objective, point: np.ndarray, rate: float) -> Iterates:
    """Yield gradient descent iterates, doubling the rate and then backtracking in each iteration."""
    while True:
        gradient = objective.compute_gradient(point)
        rate *= 2 * _find_step_fraction(objective, point, gradient, 2 * rate * gradient)
        point = point - rate * gradient
        yield point, rate * _compute_norm(gradient)


def _iterate_newton(objective: Objective, point: np.ndarray, _: float) -> Iterates:
    """Yield the iterates of Newton's method with backtracking. The learning rate is ignored."""
    while True:
        gradient = objective.compute_gradient(point)
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(objective.compute_hessian(point)))
        # Absolute eigenvalues ensure that a step never moves towards a maximum.
        magnitudes = np.abs(eigenvalues)
        step = eigenvectors @ (
            gradient @ eigenvectors / np.maximum(magnitudes, _MIN_EIGENVALUE_RATIO * magnitudes.max() or 1.0)
        )
        step *= _find_step_fraction(objective, point, gradient, step)
        point = point - step
        yield point, _compute_norm(step)


def _iterate_barzilai_borwein(objective: Objective, point: np.ndarray, rate: float) -> Iterates:
    """Yield iterates with the Barzilai-Borwein rate: the last step divided by the resulting change in gradient."""
    recent_values = deque([objective.compute_value(point)], maxlen=_NONMONOTONE_WINDOW)
    gradient = objective.compute_gradient(point)
    while True:
        step = rate * gradient
        for _ in range(_MAX_ADAPTIVE_HALVINGS):
            if objective.compute_value(point - step) <= max(recent_values) + _INCREASE_TOLERANCE * objective.scale:
                break
            step = step / 2
        point = point - step
        recent_values.append(objective.compute_value(point))
        previous_gradient = gradient
        gradient = objective.compute_gradient(point)
        curvature = step @ (previous_gradient - gradient)
        rate = step @ step / curvature if curvature > 0 else rate
        yield point, _compute_norm(previous_gradient)


def _iterate_proximal_gradient(objective: Objective, point: np.ndarray, rate: float) -> Iterates:
    """Yield proximal gradient iterates: a step on the smooth part, followed by soft thresholding.

    Nesterov's momentum is used, and is restarted whenever it points uphill.
    """
    assert isinstance(objective, L1PenalizedObjective)
    lookahead = point
    steps_since_restart = 0
    while True:
        trial = lookahead - rate * objective.compute_gradient(lookahead)
        next_point = np.sign(trial) * np.maximum(np.abs(trial) - rate * objective.thresholds, 0)
        steps_since_restart = 0 if (lookahead - next_point) @ (next_point - point) > 0 else steps_since_restart + 1
        step_norm = max(_compute_norm(next_point - point), _compute_norm(next_point - lookahead))
        lookahead = next_point + steps_since_restart / (steps_since_restart + 3) * (next_point - point)
        point = next_point
        yield point, step_norm


def _find_step_fraction(objective: Objective, point: np.ndarray, gradient: np.ndarray, step: np.ndarray) -> float:
    """Return the largest of 1, 1/2, 1/4, ... for which that fraction of `step` satisfies Armijo's condition."""
    value = objective.compute_value(point)
    slope = gradient @ step
    fraction = 1.0
    for _ in range(_MAX_BACKTRACKING_HALVINGS):
        trial = point - fraction * step
        decrease = value - objective.compute_value(trial)
        if abs(decrease) <= _DECREASE_TOLERANCE * (abs(value) + objective.scale):
            # The decrease is within rounding error, so test the slope at the trial point instead.
            if objective.compute_gradient(trial) @ step >= -_MAX_REVERSED_SLOPE * slope:
                break
        elif decrease >= _ARMIJO_FRACTION * fraction * slope:
            break
        fraction /= 2
    return fraction


OPTIMIZERS: frozendict[str, Callable[[Objective, np.ndarray, float], Iterates]] = frozendict(
    fixed=_iterate_fixed_rate,
    line_search=_iterate_line_search,
    momentum=_iterate_momentum,
    newton=_iterate_newton,
    adaptive=_iterate_barzilai_borwein,
    proximal=_iterate_proximal_gradient,
)


def minimize_objective(
    objective: Objective,
    start: np.ndarray,
    method: str,
    rate: float,
    tolerance: float,
    max_iterations: int,
    stop_when: PointPredicate | None = None,
) -> Trajectory:
    """Run the optimizer `method` from `start`, and return its trajectory.

    The run stops when the next step is shorter than `tolerance` or diverges, after `max_iterations`, or at an
    iterate that satisfies `stop_when`.
    """
    recorded = {0: start}
    last_recorded = 0
    iteration = 0
    point = start
    stop_reason = StopReason.MAX_ITERATIONS
    with np.errstate(all="ignore"):
        for next_point, step_norm in OPTIMIZERS[method](objective, start, rate):
            if not tolerance <= step_norm < MAX_STEP_NORM:
                stop_reason = StopReason.TOLERANCE if step_norm < tolerance else StopReason.DIVERGED
            if (
                stop_reason is not StopReason.MAX_ITERATIONS
                or iteration == max_iterations
                or (stop_when and stop_when(point))
            ):
                break
            iteration += 1
            point = next_point
            if iteration <= _DENSELY_RECORDED_ITERATIONS or iteration > _RECORDING_RATIO * last_recorded:
                recorded[iteration] = point
                last_recorded = iteration
    return Trajectory.from_points(recorded | {iteration: point}, stop_reason)
