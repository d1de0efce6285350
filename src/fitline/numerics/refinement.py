"""Iterative refinement of a least-squares solution, with residuals in twice the working precision.

A pair (high, low) stands for the exact sum of its two floats.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from fitline.numerics.batches import BatchStream, DesignBatch
from fitline.numerics.least_squares import EPS, Solution

DoubleDouble = tuple[np.ndarray, np.ndarray]
_MAX_ITERATIONS = 5
_TOLERANCE_IN_EPS = 1e-3
# Up to this size, refinement is nearly free. Above it, only nearly collinear columns benefit.
_MAX_ELEMENTS_ALWAYS_REFINED = 100_000
_MIN_VIF_TO_REFINE = 1e7
_VELTKAMP_SPLITTER = 2.0**27 + 1  # Splits a float into halves whose products are exact.


def refine_solution(solution: Solution, batches: BatchStream) -> Solution:
    """Return `solution` with iteratively refined coefficients, or unchanged if it is large and well-conditioned."""
    if (
        solution.observation_count * solution.rank > _MAX_ELEMENTS_ALWAYS_REFINED
        and solution.variance_inflation_factors.max() < _MIN_VIF_TO_REFINE
    ):
        return solution
    high = solution.centered_coefficients
    low = np.zeros(solution.rank)
    scales = solution.column_norms[solution.kept_columns]
    for _ in range(_MAX_ITERATIONS):
        batch_results = list(
            batches.split_into_small_batches().evaluate_batches(
                "refining", partial(_compute_gradient, solution, (high, low))
            )
        )
        gradient = np.add(
            *_sum_pairwise(
                (np.array([result[0] for result in batch_results]), np.array([result[1] for result in batch_results]))
            )
        )
        orthonormal_gradient = gradient @ solution.r_inverse
        correction = solution.r_inverse @ orthonormal_gradient
        high, low = _add_exactly(high, low + correction)
        residual_squares = max(
            math.fsum(batch_result[2] for batch_result in batch_results)
            - float(orthonormal_gradient @ orthonormal_gradient),
            0.0,
        )
        # The error after an iteration is about the correction times the condition number times EPS.
        remaining_error = np.abs(correction * scales).max() * EPS * solution.variance_inflation_factors.max()
        if remaining_error <= _TOLERANCE_IN_EPS * EPS * np.abs(high * scales).max():
            break
    coefficients = high.copy()
    if solution.centering.intercept:
        centers = solution.centering.x[solution.kept_columns]
        terms = np.concatenate([*_multiply_exactly(-centers, high), -centers * low])
        coefficients[0] = math.fsum([solution.centering.y, high[0], low[0], *terms])
    return replace(solution, centered_coefficients=high, coefficients=coefficients, residual_squares=residual_squares)


def _compute_gradient(
    solution: Solution, coefficients: DoubleDouble, batch: DesignBatch
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the high and low parts of Xᵀ W r, and rᵀ W r, where r is the batch's residuals at `coefficients`."""
    centering = solution.centering
    high, low = coefficients
    x, x_low = _add_exactly(batch.x[:, solution.kept_columns], -centering.x[solution.kept_columns])
    y, y_low = _add_exactly(batch.subtract_offset(batch.y), np.float64(-centering.y))
    fitted, fitted_low = _sum_pairwise(tuple(part.T for part in _multiply_exactly(x, high)))
    residual, error = _add_exactly(y, -fitted)
    residual, residual_low = _add_exactly(residual, error + y_low - fitted_low - x_low @ high - x @ low)
    weighted = residual
    weighted_low = residual_low
    if batch.row_weights is not None:
        weighted, error = _multiply_exactly(residual, batch.row_weights)
        weighted_low = error + residual_low * batch.row_weights
    gradient, gradient_low = _sum_pairwise(_multiply_exactly(x, weighted[:, None]))
    return gradient, gradient_low + weighted_low @ x + weighted @ x_low, float(weighted @ residual)


def _add_exactly(a: np.ndarray, b: np.ndarray | np.float64) -> DoubleDouble:
    """Return a + b and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _multiply_exactly(a: np.ndarray, b: np.ndarray) -> DoubleDouble:
    """Return a * b and its rounding error (Dekker's TwoProduct)."""
    a_high, a_low = _split_significand(a)
    b_high, b_low = _split_significand(b)
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _split_significand(a: np.ndarray) -> DoubleDouble:
    """Return high and low parts that sum to `a`, each with half of the significand bits."""
    scaled = a * _VELTKAMP_SPLITTER
    high = scaled - (scaled - a)
    return high, a - high


def _sum_pairwise(pairs: tuple[np.ndarray, ...]) -> DoubleDouble:
    """Return the compensated sum of the (high, low) arrays along the first axis, as a (high, low) pair."""
    high = pairs[0]
    low = pairs[1].sum(axis=0)
    while len(high) > 1:
        half = len(high) // 2
        summed, error = _add_exactly(high[:half], high[half : 2 * half])
        low = low + error.sum(axis=0)
        high = np.concatenate([summed, high[2 * half :]])
    return high[0], low
