"""Fixed-step gradient descent on a quadratic, accelerated by step doubling.

One step is θ ← θ − Eθ + c. Two steps compose to a step of the same form, with E' = 2E − E² and c' = 2c − Ec.
Iterate 1,000,000 therefore takes about 20 matrix products, and equals the iterate of a plain loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fitline.numerics.optimizers import MAX_STEP_NORM, PointPredicate, StopReason, Trajectory

_MAX_DIAGONAL_RATIO = 2  # Largest over smallest diagonal entry of the Hessian; 1 for standardized columns.
_DIVERGENCE_RATIO = 1e6  # A step this many times longer than the first step indicates divergence.


@dataclass(frozen=True)
class QuadraticObjective:
    """The objective ½ θᵀ H θ − bᵀ θ + `scale`, where H is `hessian` and b is `linear`."""

    hessian: np.ndarray
    linear: np.ndarray
    scale: float

    @cached_property
    def eigendecomposition(self) -> tuple[np.ndarray, np.ndarray]:
        """The ascending eigenvalues of the Hessian, and the eigenvectors as columns."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.hessian)
        return eigenvalues, eigenvectors

    def compute_value(self, point: np.ndarray) -> float:
        return float(point @ (self.hessian @ point / 2 - self.linear)) + self.scale

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        return self.hessian @ point - self.linear

    def compute_hessian(self, point: np.ndarray) -> np.ndarray:
        return self.hessian


@np.errstate(all="ignore")
def descend_by_doubling(
    objective: QuadraticObjective,
    start: np.ndarray,
    rate: float,
    tolerance: float,
    max_iterations: int,
    stop_when: PointPredicate | None = None,
) -> Trajectory:
    """Return the trajectory of fixed-step descent, as `minimize_objective` would, in logarithmic time.

    Iterations 1, 2, 4, 8, ... and the last are recorded.
    """
    # In the eigenbasis E is diagonal, so products are cheap. However, the eigenvectors are accurate only relative to
    # the largest eigenvalue, whereas full matrix products preserve the precision of columns of any scale.
    diagonal = objective.hessian.diagonal()[objective.hessian.diagonal() > 0]
    use_eigenbasis = diagonal.max(initial=0) <= _MAX_DIAGONAL_RATIO * diagonal.min(initial=np.inf)
    hessian, basis = objective.eigendecomposition if use_eigenbasis else (objective.hessian, np.eye(len(start)))
    multiply: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.multiply if use_eigenbasis else np.matmul
    doubled_maps = [(rate * hessian, rate * objective.linear @ basis)]
    iteration = 0
    point = start @ basis
    # The next step is transformed by the same map. Propagating it avoids cancellation in the gradient.
    next_step = rate * objective.compute_gradient(start) @ basis
    max_step_norm = _DIVERGENCE_RATIO * np.linalg.norm(next_step)
    recorded = {0: start}

    def try_advance(power: int, force: bool = False) -> bool:
        """Take 2**power steps and return True, unless they would pass a stopping condition.

        `force` ignores all conditions except `max_iterations`.
        """
        nonlocal iteration, point, next_step
        step_matrix, step_offset = doubled_maps[power]
        step_after = next_step - multiply(step_matrix, next_step)
        if iteration + 2**power > max_iterations or not (
            force or tolerance <= np.linalg.norm(step_after) <= max_step_norm
        ):
            return False
        next_point = point - multiply(step_matrix, point) + step_offset
        if stop_when and not force and stop_when(basis @ next_point):
            return False
        iteration += 2**power
        point = next_point
        next_step = step_after
        return True

    while np.linalg.norm(next_step) >= tolerance and try_advance(len(doubled_maps) - 1):
        recorded[iteration] = basis @ point
        if iteration > 1:
            step_matrix, step_offset = doubled_maps[-1]
            doubled_maps.append(
                (
                    2 * step_matrix - multiply(step_matrix, step_matrix),
                    2 * step_offset - multiply(step_matrix, step_offset),
                )
            )
    for power in reversed(range(len(doubled_maps) - 1)):
        try_advance(power)
    # Unless the iteration limit was reached, the doubled steps stopped one step before a stopping condition.
    if tolerance <= np.linalg.norm(next_step) < MAX_STEP_NORM:
        try_advance(0, force=True)
    step_norm = np.linalg.norm(next_step)
    stop_reason = StopReason.MAX_ITERATIONS
    if not step_norm <= min(max_step_norm, MAX_STEP_NORM):
        stop_reason = StopReason.DIVERGED
    elif step_norm < tolerance or iteration < max_iterations:
        stop_reason = StopReason.TOLERANCE
    return Trajectory.from_points(recorded | {iteration: basis @ point if iteration else start}, stop_reason)
