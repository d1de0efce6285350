"""The first pass over a regression's rows, which computes their counts, ranges and levels."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.formula.syntax import Node, make_column_node
from fitline.data.expressions import Expression, bind_expression
from fitline.data.quality.regional_aggregates import check_regional_aggregates
from fitline.data.quality.sentinel_values import (
    check_sentinel_values,
    find_range_filtered_columns,
    has_suspicious_zero_minimum,
    may_be_sentinel,
)
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch
from fitline.errors import DataError, quote_value
from fitline.models.design.periods import Periods, find_periods
from fitline.models.design.selection import MAX_ABSOLUTE_VALUE, RowSelection, compute_finite_range, reject_invalid_rows
from fitline.models.design.timing import EventTiming
from fitline.parallel import map_in_order

_MAX_EXACT_INTEGER = 2.0**53
_MAX_UNMERGED_BLOCKS = 16  # The distinct levels of this many blocks are buffered before merging.

type _Key = int | str  # a variable index or a role
type _Range = tuple[float, float]


@dataclass(frozen=True)
class SampleStatistics:
    """The counts, ranges and levels of the rows that a regression uses."""

    block_row_counts: list[int]  # selected rows, by block
    block_observation_counts: list[int]  # the observations that those rows represent
    mean_sampling_weight: float
    dropped_counts: dict[str, int]  # by reason
    ranges: dict[int, _Range]  # by the index of each numeric variable
    levels: dict[int, pl.Series]  # by the index of each categorical variable; sorted
    response_range: _Range
    groups: dict[str, pl.Series]  # the sorted levels of each role; roles of the same column share one Series
    excluded_levels: dict[str, pl.Series]  # absorbed levels, by role
    periods: Periods | None
    timing: EventTiming | None
    fingerprint: str  # equal for two regressions that use the same rows of a table
    knots: dict[int, list[float]] = field(default_factory=dict)  # by variable index; only for fitted rows

    @property
    def row_count(self) -> int:
        return sum(self.block_row_counts)

    @property
    def observation_count(self) -> int:
        return sum(self.block_observation_counts)

    @property
    def group_counts(self) -> dict[str, int]:
        return {role: len(groups) for role, groups in self.groups.items()}


@dataclass(frozen=True)
class _BlockStatistics:
    dropped: Counter[str]
    row_numbers: np.ndarray
    observation_count: int = 0
    sampling_weight: float = 0.0
    ranges: dict[_Key, _Range] = field(default_factory=dict)
    levels: dict[Node, pl.Series] = field(default_factory=dict)


def compute_sample_statistics(selection: RowSelection) -> SampleStatistics:
    """Return the counts, ranges and levels of the selected rows, from one pass.

    Raise DataError for unusable values, suspected missing-value codes, or regional aggregates among the rows.
    """
    model = selection.model
    categories: dict[_Key, Expression] = {
        position: variable.expression for position, variable in enumerate(model.variables) if variable.is_categorical
    }
    categories.update(model.roles.items())
    numbers: dict[_Key, Expression] = {
        position: variable.expression for position, variable in enumerate(model.variables) if position not in categories
    }
    numbers["y"] = model.response
    numbers.update((f"instrument {index}", column) for index, column in enumerate(model.instruments.columns))
    numbers.update(model.weighting.by_role.items())
    # A sentinel for a missing value shows in a column's raw values, however the model transforms them.
    measured_columns = {
        c.key: c for number in numbers.values() for c in number.required_columns if c.dtype in ("number", "date")
    }
    untransformed_keys = {number.columns[0].key: key for key, number in numbers.items() if number.tree.kind == "name"}
    transformed = {
        key: bind_expression(make_column_node(c.name), selection.table)
        for key, c in measured_columns.items()
        if key not in untransformed_keys
    }
    summarize_block = partial(_summarize_block, selection, {**transformed, **numbers}, categories)

    counts = []
    observations = []
    sampling_weight = 0.0
    dropped = Counter[str]()
    digest = hashlib.sha256()
    ranges: dict[_Key, _Range] = {}
    buffered_levels: dict[Node, list[pl.Series]] = defaultdict(list)
    for block in map_in_order("checking rows", summarize_block, selection.table.blocks):
        counts.append(len(block.row_numbers))
        observations.append(block.observation_count)
        sampling_weight += block.sampling_weight
        dropped += block.dropped
        digest.update(block.row_numbers.tobytes() + b"|")
        for key, (low, high) in block.ranges.items():
            previous_low, previous_high = ranges.get(key, (low, high))
            ranges[key] = min(low, previous_low), max(high, previous_high)
        for tree, distinct in block.levels.items():
            buffered_levels[tree].append(distinct)
            if len(buffered_levels[tree]) > _MAX_UNMERGED_BLOCKS:
                buffered_levels[tree] = [pl.concat(buffered_levels[tree]).unique()]
    sorted_levels = {tree: pl.concat(parts).unique().sort() for tree, parts in buffered_levels.items()}
    levels = {
        key: sorted_levels[category.tree] for key, category in categories.items() if category.tree in sorted_levels
    }

    model_filter = model.filter.tree if model.filter else None
    check_regional_aggregates(selection.table, selection.find_used_indices, model_filter)
    column_ranges = [
        (column, ranges[untransformed_keys.get(key, key)]) for key, column in measured_columns.items() if ranges
    ]
    suspects = [
        column
        for column, value_range in column_ranges
        if any(may_be_sentinel(end, column.dtype) for end in value_range)
    ]
    suspects += find_range_filtered_columns(selection.table, model_filter)
    from_zero = [column for column, value_range in column_ranges if has_suspicious_zero_minimum(*value_range)]
    check_sentinel_values(selection.table, suspects, from_zero, selection.find_used_indices, model.response)
    for key, (low, high) in ranges.items():
        if key in numbers and 0 < max(-low, high) < 1 / MAX_ABSOLUTE_VALUE:
            raise DataError(
                f"{quote_value(numbers[key].source)} is never above 1e-100 in size. Multiply it by a constant."
            )
    if sum(observations) > limits.MAX_OBSERVATIONS:
        raise DataError(
            f"the frequencies may add up to at most {limits.MAX_OBSERVATIONS:,}, got {sum(observations):,}.",
            ("frequency",),
        )
    return SampleStatistics(
        block_row_counts=counts,
        block_observation_counts=observations,
        mean_sampling_weight=sampling_weight / sum(observations) if sampling_weight else 1.0,
        dropped_counts=dict(dropped),
        ranges={key: value_range for key, value_range in ranges.items() if isinstance(key, int)},
        levels={key: values for key, values in levels.items() if isinstance(key, int)},
        response_range=ranges.get("y", (0.0, 0.0)),
        groups={key: values for key, values in levels.items() if isinstance(key, str)},
        excluded_levels=dict(selection.excluded_levels),
        periods=find_periods(selection),
        timing=model.timing,
        fingerprint=digest.hexdigest()[:16],
    )


def _summarize_block(
    selection: RowSelection, numbers: Mapping[Any, Expression], categories: Mapping[_Key, Expression], block: Block
) -> _BlockStatistics:
    """Return one block's row counts, the ranges of `numbers` and the distinct values of `categories`."""
    dropped = Counter[str]()
    batch = selection.load_rows(block, dropped)
    if not len(batch[ROW_NUMBER_KEY]):
        return _BlockStatistics(dropped, batch[ROW_NUMBER_KEY])
    ranges = {key: compute_finite_range(number, number(batch), block, batch) for key, number in numbers.items()}
    by_tree = {category.tree: category for category in categories.values()}  # one may have several roles
    levels = {tree: _find_distinct_values(category, block, batch) for tree, category in by_tree.items()}
    weighting = selection.model.weighting
    counts = weighting.frequency(batch) if weighting.frequency else np.broadcast_to(1.0, len(batch[ROW_NUMBER_KEY]))
    sampling_weight = float(np.sum(weighting.sampling(batch) * counts)) if weighting.sampling else 0.0
    return _BlockStatistics(dropped, batch[ROW_NUMBER_KEY], int(counts.sum()), sampling_weight, ranges, levels)


def _find_distinct_values(expression: Expression, block: Block, batch: ColumnBatch) -> pl.Series:
    """Return the distinct values of a category in `batch`. Raise DataError for a non-finite or inexact numeric code."""
    values = expression(batch)
    if isinstance(values, pl.Series):
        return values.unique()
    compute_finite_range(expression, values, block, batch)
    advice = "codes this long lose digits as numbers, so give the column the type `text` under `types`"
    reject_invalid_rows(expression, block, batch, np.abs(values) >= _MAX_EXACT_INTEGER, advice)
    return pl.Series(np.unique(values + 0.0))
