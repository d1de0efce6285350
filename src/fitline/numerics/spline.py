"""The basis of a natural cubic spline, as R's ns() makes it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.interpolate import BSpline

DEGREE = 3


@dataclass(frozen=True)
class Spline:
    knots: list[float]  # Ascending. The spline is linear outside the first and last knot.

    @property
    def df(self) -> int:
        return len(self.knots) - 1

    @cached_property
    def _segment_origins(self) -> np.ndarray:
        """The origin of each segment: the line below the first knot, each cubic, and the line from the last knot."""
        return np.append(self.knots[0], np.unique(self.knots))

    @cached_property
    def _taylor_coefficients(self) -> np.ndarray:
        """Shape (df, powers, segments): the Taylor coefficients about each segment's origin, highest power first."""
        padded = np.pad(self.knots, DEGREE, "edge")
        # Without the first B-spline, every column is zero at the first knot, so the intercept stays separate.
        b_splines = np.eye(len(padded) - DEGREE - 1)[:, 1:]
        curvature_at_ends = BSpline(padded, b_splines, DEGREE)(padded[[0, -1]], 2)
        without_curvature = np.linalg.qr(curvature_at_ends.T, "complete").Q[:, 2:]
        natural = BSpline(padded, b_splines @ without_curvature, DEGREE)
        taylor = np.array(
            [natural(self._segment_origins, power) / math.factorial(power) for power in range(DEGREE + 1)]
        )
        taylor[2:, [0, -1]] = 0
        return np.ascontiguousarray(taylor[::-1].transpose(2, 0, 1))

    @np.errstate(invalid="ignore", over="ignore")
    def evaluate_basis(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the `df` basis columns at `x`, by Horner's rule. They are not finite where `x` is not."""
        # With few knots, counting is faster than a binary search. Mode "clip" skips the bounds check of `take`.
        segments = (x >= self._segment_origins[1:, None]).sum(axis=0, dtype=np.int16).astype(np.intp)
        distance = x - self._segment_origins[segments]
        columns = []
        for highest, *lower in self._taylor_coefficients:
            column = highest.take(segments, mode="clip")
            for coefficients in lower:
                column *= distance
                column += coefficients.take(segments, mode="clip")
            columns.append(column)
        return columns
