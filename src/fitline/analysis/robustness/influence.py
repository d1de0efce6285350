"""Rank rows and groups by their influence on one effect. The reported numbers come from refits, not from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fitline.models.fit import RegressionResult
from fitline.numerics.batches import BatchStream, DesignBatch, concatenate_batches
from fitline.numerics.least_squares import VarianceSource

_MAX_CANDIDATES = 2000
_WIDE_MODEL_RANK = 100  # From this rank, fewer candidates keep the search fast.
_MAX_WIDE_MODEL_CANDIDATES = 500
MIN_SEARCH_STEPS = 10  # The search never stops early before this many removals.
TARGET_T_TOLERANCE = 1.5  # The classical t that the search follows can differ from a refit's t by this much.
_RATE_WINDOW_STEPS = 4  # The rate of change of t is averaged over this many steps.
_UNIT_LEVERAGE_TOLERANCE = 1e-8  # Downdates lose precision, so a leverage this close to 1 counts as 1.
_MIN_RESIDUAL_SQUARES_FRACTION = 1e-12  # Relative to the full fit's residual sum of squares. Keeps t finite.


@dataclass(frozen=True)
class Influence:
    """The candidate observations for removal, and the influence of each group."""

    positions: np.ndarray  # Positions of the observations with the largest influence or weight.
    rows: DesignBatch  # One row per candidate observation.
    group_sums: np.ndarray  # Shape (2, groups): each group's score sum, and its share of the effect's weight.


def measure_influence(
    fit: RegressionResult,
    batches: BatchStream,
    loading: np.ndarray,
    get_group_codes: Callable[[DesignBatch], np.ndarray] | None,
    group_count: int,
) -> Influence:
    """Find the observations with the most influence on an effect, and sum the influence by group, in one pass.

    `loading`, of shape (rank,), expresses the effect in the orthonormal columns. A row's weight in the effect is
    the dot product of its orthonormalized values with `loading`.
    """
    max_candidates = _MAX_CANDIDATES if fit.solution.rank < _WIDE_MODEL_RANK else _MAX_WIDE_MODEL_CANDIDATES
    direction = loading / np.linalg.norm(loading)

    def measure_batch(batch: DesignBatch) -> tuple[np.ndarray, Influence]:
        """Return the priorities of the batch's candidates, and the influence within the batch."""
        scores = fit.fitted_model.compute_scores(batch)
        weights = scores.multiply_orthonormal_columns(direction)
        residuals = scores.weighted_residual
        group_sums = np.zeros((2, group_count))
        if get_group_codes:
            codes = get_group_codes(batch)
            summands = (weights * residuals, weights**2)
            group_sums = np.array(
                [np.bincount(codes, batch.apply_frequencies(values), group_count) for values in summands]
            )
        # A high-weight row is fitted closely and has a small residual, so its weight also counts by itself.
        priorities = np.abs(weights) * (np.abs(residuals) + np.abs(weights) * fit.solution.sigma)
        top_rows = _find_largest_indices(priorities, max_candidates)
        row_indices, positions = _expand_to_observations(batch, top_rows, priorities, max_candidates)
        candidates = batch.select_rows(row_indices).drop_frequency_weights()
        return priorities[row_indices], Influence(positions, candidates, group_sums)

    batch_results = batches.evaluate_batches("weighing the rows", measure_batch)
    priorities, influence = next(batch_results)
    for batch_priorities, batch_influence in batch_results:
        priorities = np.append(priorities, batch_priorities)
        kept_indices = _find_largest_indices(priorities, max_candidates)
        priorities = priorities[kept_indices]
        influence = _merge_influence(influence, batch_influence, kept_indices)
    return influence


def _find_largest_indices(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` largest values, in ascending index order."""
    if len(values) <= max_count:
        return np.arange(len(values))
    return np.sort(np.argpartition(-values, max_count)[:max_count])


def _merge_influence(first: Influence, second: Influence, kept_indices: np.ndarray) -> Influence:
    """Add the group sums, concatenate the candidates, and keep the candidates at `kept_indices`."""
    return Influence(
        np.append(first.positions, second.positions)[kept_indices],
        concatenate_batches([first.rows, second.rows]).select_rows(kept_indices),
        first.group_sums + second.group_sums,
    )


def _expand_to_observations(
    batch: DesignBatch, row_indices: np.ndarray, priorities: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Expand the rows at `row_indices` by their frequencies, keeping the `max_count` top-priority observations.

    Return the row index and the position of each kept observation.
    """
    edges = batch.position_boundaries
    counts = edges[row_indices + 1] - edges[row_indices]
    priority_order = np.argsort(-priorities[row_indices], kind="stable")
    capped_cumulative_counts = np.minimum(np.cumsum(counts[priority_order]), max_count)
    counts[priority_order] = np.diff(capped_cumulative_counts, prepend=0)
    repeated_indices = np.repeat(row_indices, counts)
    offsets_within_row = np.arange(len(repeated_indices)) - np.repeat(np.cumsum(counts) - counts, counts)
    return repeated_indices, edges[repeated_indices] + offsets_within_row


class _LeaveOneOut(NamedTuple):
    """The statistics after removing each candidate alone. Each array has shape (candidates,)."""

    estimates: np.ndarray
    unscaled_variances: np.ndarray
    residual_squares: np.ndarray
    t_values: np.ndarray


class _DowndatedFit:
    """The least-squares statistics of one effect, downdated as candidate rows are removed."""

    def __init__(self, fit: RegressionResult, candidates: DesignBatch, loading: np.ndarray, estimate: float) -> None:
        scores = fit.fitted_model.compute_scores(candidates)
        self.solution = fit.solution
        self.orthonormal_rows = scores.orthonormal_columns.to_dense()
        self.residuals = scores.weighted_residual.copy()
        self.one_minus_leverage = 1 - scores.leverage
        self.weights = self.orthonormal_rows @ loading
        self.estimate = estimate
        self.unscaled_variance = loading @ loading
        self.residual_squares = fit.solution.residual_squares
        self.inverse_gram = np.eye(fit.solution.rank)
        self.removed_indices: list[int] = []

    def compute_leave_one_out(self) -> _LeaveOneOut:
        """Return the statistics that would result from removing each candidate next."""
        estimates = self.estimate - self.weights * self.residuals / self.one_minus_leverage
        unscaled_variances = self.unscaled_variance + self.weights**2 / self.one_minus_leverage
        residual_squares = np.maximum(
            self.residual_squares - self.residuals**2 / self.one_minus_leverage,
            _MIN_RESIDUAL_SQUARES_FRACTION * self.solution.residual_squares,
        )
        residual_df = self.solution.residual_df - len(self.removed_indices) - 1
        dispersion = 1 if self.solution.variance is VarianceSource.KNOWN else residual_squares / residual_df
        t_values = estimates / np.sqrt(unscaled_variances * dispersion)
        return _LeaveOneOut(estimates, unscaled_variances, residual_squares, t_values)

    def select_next_row(self, t_values: np.ndarray, direction: int) -> int | None:
        """Return the index of the removable candidate that maximizes `direction * t_values`, or None if none can."""
        is_removable = self.one_minus_leverage > _UNIT_LEVERAGE_TOLERANCE
        gains = np.where(is_removable, direction * t_values, -np.inf)
        index = int(np.argmax(gains))
        return index if np.isfinite(gains[index]) else None

    def remove_row(self, index: int, leave_one_out: _LeaveOneOut) -> None:
        """Remove the candidate at `index` with a rank-one (Sherman-Morrison) downdate."""
        self.removed_indices.append(index)
        self.estimate = leave_one_out.estimates[index]
        self.unscaled_variance = leave_one_out.unscaled_variances[index]
        self.residual_squares = leave_one_out.residual_squares[index]
        pivot = self.one_minus_leverage[index]
        solved_row = self.inverse_gram @ self.orthonormal_rows[index]
        scaled_hat_column = self.orthonormal_rows @ solved_row / pivot
        self.inverse_gram += np.outer(solved_row, solved_row / pivot)
        self.residuals = self.residuals + scaled_hat_column * self.residuals[index]
        self.weights = self.weights + scaled_hat_column * self.weights[index]
        self.one_minus_leverage = self.one_minus_leverage - scaled_hat_column**2 * pivot
        self.one_minus_leverage[self.removed_indices] = 0


@np.errstate(all="ignore")
def find_removal_order(
    fit: RegressionResult,
    influence: Influence,
    loading: np.ndarray,
    estimate: float,
    direction: int,
    target_t: float,
    max_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Greedily remove the observations that move the classical t furthest in `direction` (1 or -1).

    Return their positions in order of removal, and t after each removal. The fit is downdated at each step, so rows
    that mask each other are found too. The search stops once t is well past `target_t`, or cannot approach
    `target_t` within `max_steps`.
    """
    downdated = _DowndatedFit(fit, influence.rows, loading, estimate)
    t_values: list[float] = []
    for _ in range(min(max_steps, len(influence.rows))):
        leave_one_out = downdated.compute_leave_one_out()
        index = downdated.select_next_row(leave_one_out.t_values, direction)
        if index is None:
            break
        downdated.remove_row(index, leave_one_out)
        t_values.append(leave_one_out.t_values[index])
        if _should_stop_search(t_values, direction, target_t, max_steps):
            break
    return influence.positions[downdated.removed_indices], np.array(t_values)


def _should_stop_search(t_values: list[float], direction: int, target_t: float, max_steps: int) -> bool:
    """Return whether t is well past `target_t`, or could not approach it even at twice its recent rate of change."""
    step_count = len(t_values)
    if step_count < MIN_SEARCH_STEPS:
        return False
    distance = direction * (target_t - t_values[-1])
    rate = direction * (t_values[-1] - t_values[-1 - _RATE_WINDOW_STEPS]) / _RATE_WINDOW_STEPS
    is_past_target = distance < -TARGET_T_TOLERANCE
    is_unreachable = distance > TARGET_T_TOLERANCE + 2 * rate * (max_steps - step_count)
    return is_past_target or is_unreachable
