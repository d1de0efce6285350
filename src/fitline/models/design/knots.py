"""Place the knots of a spline at quantiles of the fitted rows, as R's ns() does."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fitline.data.expressions import Expression
from fitline.data.store import Block
from fitline.data.table import format_column_value
from fitline.errors import DataError, format_count, quote_value
from fitline.models.design.model import Variable
from fitline.models.design.selection import RowSelection
from fitline.numerics.spline import DEGREE
from fitline.parallel import map_in_order

# R moves an interior knot off a boundary by this fraction of the way to the next knot.
_BOUNDARY_KNOT_SHIFT = 1 / 8


@dataclass(frozen=True)
class _SortedValues:
    """A variable's values in ascending order, with any frequency weights."""

    values: np.ndarray
    cumulative_counts: np.ndarray | None  # of observations; None without frequency weights

    def compute_quantiles(self, interval_count: int) -> np.ndarray:
        """Return `interval_count + 1` evenly spaced quantiles (R's type 7), from the minimum to the maximum."""
        last = len(self.values) - 1 if self.cumulative_counts is None else int(self.cumulative_counts[-1]) - 1
        ranks, remainders = np.divmod(last * np.arange(interval_count + 1), interval_count)
        below = self._get_order_statistics(ranks)
        above = self._get_order_statistics(np.minimum(ranks + 1, last))
        return below + (above - below) * (remainders / interval_count)

    def _get_order_statistics(self, ranks: np.ndarray) -> np.ndarray:
        """Return the values at the zero-based `ranks` among the observations."""
        return self.values[
            ranks if self.cumulative_counts is None else np.searchsorted(self.cumulative_counts, ranks, side="right")
        ]


def compute_spline_knots(selection: RowSelection) -> dict[int, list[float]]:
    """Return the knots of each spline, keyed by its variable index."""
    return {
        index: _compute_knots(variable, _collect_sorted_values(selection, variable.expression))
        for index, variable in enumerate(selection.model.variables)
        if variable.spline_df
    }


def _collect_sorted_values(selection: RowSelection, expression: Expression) -> _SortedValues:
    """Evaluate `expression` on the selected rows, and return its values sorted."""

    def evaluate_selected_rows(number: Expression) -> np.ndarray:
        def evaluate_block(block: Block) -> np.ndarray:
            return number(selection.load_rows(block, Counter()))

        return np.concatenate(list(map_in_order("placing knots", evaluate_block, selection.table.blocks)))

    values = evaluate_selected_rows(expression)
    if frequency := selection.model.weighting.frequency:
        order = np.argsort(values)
        return _SortedValues(values[order], np.cumsum(evaluate_selected_rows(frequency)[order]))
    values.sort()
    return _SortedValues(values, None)


def _compute_knots(variable: Variable, sorted_values: _SortedValues) -> list[float]:
    """Return the knots of a spline `variable`. Raise DataError, with advice, if its values have too many ties."""
    df = variable.spline_df
    x = variable.expression
    distinct_count = 1 + int(np.count_nonzero(sorted_values.values[1:] != sorted_values.values[:-1]))
    if distinct_count > df and (knots := _adjust_boundary_knots(sorted_values.compute_quantiles(df))):
        return knots
    if distinct_count <= df:
        problem = f"needs {df + 1} different values of {x.source}, and the rows used have {distinct_count}"
    else:
        values, repeats = np.unique(sorted_values.compute_quantiles(df), return_counts=True)
        modal_value = format_column_value(values[repeats.argmax()], x.dtype)
        problem = f"has {format_count(int(repeats.max()), 'knot')} at {modal_value}, since so many rows have that value"
    feasible_df = next(
        (
            candidate_df
            for candidate_df in range(min(df, distinct_count) - 1, 1, -1)
            if _adjust_boundary_knots(sorted_values.compute_quantiles(candidate_df))
        ),
        None,
    )
    advice = f"Write spline({x.source}, {feasible_df})" if feasible_df else f"Write {x.source} without a spline"
    if distinct_count <= df:
        advice += f", or C({x.source}) for a level each"
    if distinct_count == 1:
        advice = "Leave it out"
    raise DataError(f"{quote_value(variable.name)} {problem}. {advice}.")


def _adjust_boundary_knots(quantiles: np.ndarray) -> list[float] | None:
    """Return `quantiles` as knots, with interior knots that equal a boundary moved inward in place.

    Return None if all interior knots equal a boundary, or if so many coincide that the spline would be discontinuous.
    """
    low, high = quantiles[[0, -1]]
    inner = quantiles[1:-1]
    for boundary in (low, high):
        is_on_boundary = inner == boundary
        if is_on_boundary.any():
            others = inner[~is_on_boundary]
            if not len(others):
                return None
            inner[is_on_boundary] += _BOUNDARY_KNOT_SHIFT * (others[np.abs(others - boundary).argmin()] - boundary)
    if np.unique(inner, return_counts=True)[1].max(initial=0) > DEGREE:
        return None
    return quantiles.tolist()
