"""Select the rows that a regression uses, and count the reasons for dropping the others."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fitline import limits
from fitline.data.clean import evaluate_filter
from fitline.data.expressions import Expression
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch, is_missing_value, select_batch_rows
from fitline.data.table import Column, Table, format_column_value
from fitline.errors import DataError, quote_value
from fitline.models.design.model import BoundModel
from fitline.models.design.timing import COHORT_PERIOD_ROLE

HELD_OUT_REASON = "held out to test the fit"
MAX_ABSOLUTE_VALUE = 1e100  # Keeps sums of squares from overflowing.
_INTEGER_TOLERANCE = 1e-9  # Relative. A proportion times its total is an integer only up to rounding error.


@dataclass(frozen=True)
class RowSelection:
    """The rows of `table` that `model` uses. With `held_out`, these are the test rows instead of the fitted rows."""

    table: Table
    model: BoundModel
    held_out: bool = False
    excluded_levels: Mapping[str, pl.Series] = field(default_factory=dict)  # absorbed levels, by role

    def select_row_indices(self, block: Block, batch: ColumnBatch, dropped: Counter[str]) -> np.ndarray:
        """Return the indices of the rows to use in `batch`, and add the others to `dropped` under their first reason.

        Raise DataError if a row that would be used has an invalid weight or count.
        """
        model = self.model
        frequency = model.weighting.frequency

        def count_observations(mask: np.ndarray) -> int:
            """Return the number of observations in `mask`. A row with an invalid frequency counts as one."""
            if not frequency:
                return int(np.count_nonzero(mask))
            counts = frequency(batch)[mask]
            return int(np.where((counts >= 0) & (counts <= limits.MAX_OBSERVATIONS), counts, 1).sum())

        def drop_rows(mask: np.ndarray, reason: str) -> None:
            if mask.any():
                dropped[reason] += count_observations(keep & mask)
                keep[mask] = False

        keep = (
            evaluate_filter(model.filter, self.table, batch, dropped, count_observations)
            if model.filter
            else np.ones(len(batch[ROW_NUMBER_KEY]), bool)
        )
        if frequency:
            keep &= frequency(batch) != 0
        for column in model.required_columns:
            drop_rows(is_missing_value(batch[column.key]), format_missing_reason(column))
        for expression, is_invalid, advice in _iter_weight_checks(model, batch):
            reject_invalid_rows(expression, block, batch, keep & is_invalid, advice)
        weighting = model.weighting
        for weights, reason in (
            (weighting.precision or weighting.sampling, "with a weight of zero"),
            (weighting.trials, "with no trials"),
            (weighting.exposure, "with no exposure"),
        ):
            if weights:
                drop_rows(weights(batch) == 0, reason)
        if model.holdout:
            is_held_out = model.holdout(batch)
            drop_rows(np.isnan(is_held_out), f"with a gap in `{model.holdout.source}`")
            drop_rows(is_held_out != self.held_out, HELD_OUT_REASON)
        for role, levels in self.excluded_levels.items():
            absorbed = model.roles[role]
            is_excluded = pl.Series(absorbed(batch)).is_in(levels.implode()).fill_null(False).to_numpy()
            drop_rows(is_excluded, f"in levels of {absorbed.source} that were set aside")
        for reason, cells in model.timing.excluded_cells.items() if model.timing else ():
            drop_rows(np.isin(model.roles[COHORT_PERIOD_ROLE](batch), cells), reason)
        return np.flatnonzero(keep)

    def find_used_indices(self, block: Block) -> np.ndarray:
        """Return the indices of the rows to use in `block`."""
        return self.select_row_indices(block, self.table.load_block(block, self.model.columns), Counter())

    def load_rows(self, block: Block, dropped: Counter[str]) -> ColumnBatch:
        """Return the model's columns in the selected rows of `block`, and add the other rows to `dropped` by reason."""
        batch = self.table.load_block(block, self.model.columns)
        positions = self.select_row_indices(block, batch, dropped)
        return batch if len(positions) == block.row_count else select_batch_rows(batch, positions)


def _iter_weight_checks(model: BoundModel, batch: ColumnBatch) -> Iterator[tuple[Expression, np.ndarray, str]]:
    """Yield each check of the weights and counts: the expression, a mask of its invalid rows, and the advice."""
    weighting = model.weighting
    if weights := weighting.precision or weighting.sampling:
        yield weights, weights(batch) < 0, "a weight cannot be negative"
    if frequency := weighting.frequency:
        counts = frequency(batch)
        yield frequency, counts < 0, "a frequency cannot be negative"
        advice = "a frequency is a whole number of observations. For a survey's weights, use `sampling_weights`"
        yield frequency, counts != np.floor(counts), advice
    if exposure := weighting.exposure:
        yield exposure, exposure(batch) < 0, "an exposure cannot be negative"
        if exposure.tree.is_call("exp"):
            yield (
                exposure,
                exposure(batch) > MAX_ABSOLUTE_VALUE,
                "an offset is the logarithm of the exposure: write offset(log(…))",
            )
        advice = f"{model.response.source} cannot be above zero with no exposure. Correct the row, or `filter` it out"
        yield exposure, (exposure(batch) == 0) & (model.response(batch) > 0), advice
    if trials := weighting.trials:
        successes = model.response(batch)
        yield trials, ~_is_count(trials(batch)), "the trials are a whole number, and not negative"
        yield model.response, successes < 0, "a count cannot be negative"
        yield model.response, ~_is_count(successes), "with `trials`, y is the number of successes, not their share"
        yield model.response, successes > trials(batch), f"that is more successes than trials ({trials.source})"


@np.errstate(invalid="ignore")
def _is_count(values: np.ndarray) -> np.ndarray:
    """Return whether each of `values` is a non-negative integer, up to rounding error."""
    return np.abs(values - np.round(values)) <= _INTEGER_TOLERANCE * values


def format_missing_reason(column: Column) -> str:
    """Return the drop reason for rows with a missing value in `column`."""
    return f"with no value for {column.name}"


def compute_finite_range(
    expression: Expression, values: np.ndarray, block: Block, batch: ColumnBatch
) -> tuple[float, float]:
    """Return the minimum and maximum of `values`. Raise DataError, naming the row, if one is NaN or too large."""
    low = float(values.min())
    high = float(values.max())
    if not -MAX_ABSOLUTE_VALUE < low <= high < MAX_ABSOLUTE_VALUE:
        advice = "correct the value, leave such rows out with `filter`, or use another transformation"
        reject_invalid_rows(expression, block, batch, ~(np.abs(values) < MAX_ABSOLUTE_VALUE), advice)
    return low, high


def reject_invalid_rows(
    expression: Expression, block: Block, batch: ColumnBatch, is_invalid: np.ndarray, advice: str
) -> None:
    """Raise DataError for the first row in `is_invalid`, if any, with its location, its values and `advice`."""
    if not is_invalid.any():
        return
    index = int(is_invalid.argmax())
    result = expression(batch)[index]
    inputs = ", ".join(f"{c.name} is {format_column_value(batch[c.key][index], c.dtype)}" for c in expression.columns)
    outcome = (
        f"{quote_value(expression.source)} is {result:g}"
        if np.isfinite(result)
        else f"{quote_value(expression.source)} is undefined"
    )
    finding = inputs if expression.tree.kind == "name" else ", so ".join(filter(None, [inputs, outcome]))
    raise DataError(f"{block.locate_row(batch[ROW_NUMBER_KEY][index])}: {finding}: {advice}.")
