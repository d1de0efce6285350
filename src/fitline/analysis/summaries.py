"""Descriptive statistics of each column in each group of a sample. docs/methods.md gives their definitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.specification import Role
from fitline.config.summary import SummaryOptions
from fitline.data.expressions import Expression
from fitline.data.store import ColumnBatch, concatenate_column_batches, is_missing_value, select_batch_rows
from fitline.data.table import Column, Table, format_column_value
from fitline.errors import DataError, prefix_config_path, quote_value
from fitline.models.design.coding import encode_levels, sort_levels
from fitline.models.design.model import Variable, bind_summary
from fitline.models.design.sample_statistics import compute_sample_statistics
from fitline.models.design.selection import RowSelection
from fitline.results.sample import Characteristic, LevelFrequency, NumericStatistics, SampleSummaryRecord, SummaryRow

_SKEWNESS_THRESHOLD = 1  # Above this skewness, a mean and an SD are misleading.
_SKEWNESS_Z_THRESHOLD = 2  # The skewness must also exceed this many standard errors.
_QUARTILES = np.array([0.25, 0.5, 0.75])


@dataclass(frozen=True)
class ObservedValues:
    """The non-missing values of one column in one group."""

    values: np.ndarray  # Numbers, or level codes.
    counts: np.ndarray  # Observations per row.
    weights: np.ndarray  # Includes the counts.

    @property
    def observation_count(self) -> int:
        return int(self.counts.sum())


def compute_measures(observed: ObservedValues) -> NumericStatistics | None:
    """Return the weighted mean, standard deviation and quartiles, or None if there are no observations."""
    n = observed.observation_count
    if not n:
        return None
    mean, deviations = _center_values(observed)
    variance = np.average(deviations**2, weights=observed.weights)
    return NumericStatistics(mean, math.sqrt(variance * n / (n - 1)) if n > 1 else None, _compute_quartiles(observed))


def _center_values(observed: ObservedValues) -> tuple[float, np.ndarray]:
    """Return the weighted mean and the deviations.

    Subtracting the first value first makes a constant's deviations exactly 0.
    """
    shifted = observed.values - observed.values[0]
    offset = np.average(shifted, weights=observed.weights)
    return float(observed.values[0] + offset), shifted - offset


def _compute_quartiles(observed: ObservedValues) -> list[float]:
    """Return weighted quartiles by R's default method, with each value occupying its weight's share of the n ranks."""
    order = np.argsort(observed.values)
    cumulative_weights = np.cumsum(observed.weights[order])
    cumulative_weights *= observed.observation_count / cumulative_weights[-1]
    ranks = (observed.observation_count - 1) * _QUARTILES
    below = observed.values[order[cumulative_weights.searchsorted(np.floor(ranks) + 0.5)]]
    above = observed.values[order[cumulative_weights.searchsorted(np.ceil(ranks) + 0.5)]]
    return [float(value) for value in below + ranks % 1 * (above - below)]


def is_skewed(observed: ObservedValues) -> bool:
    """Return whether the skewness is both large and statistically significant."""
    if not observed.observation_count:
        return False
    deviations = _center_values(observed)[1]
    squares = deviations**2
    second_moment, third_moment = (
        np.average(power, weights=observed.weights) for power in (squares, squares * deviations)
    )
    return bool(
        abs(third_moment)
        > max(_SKEWNESS_THRESHOLD, _SKEWNESS_Z_THRESHOLD * math.sqrt(6 / observed.observation_count))
        * second_moment**1.5
    )


def compute_level_shares(observed: ObservedValues, level_count: int) -> list[LevelFrequency | None]:
    """Return the count and weighted share of each level, or None for each if there are no observations."""
    if not observed.observation_count:
        return [None] * level_count
    counts, weights = (
        np.bincount(observed.values, summands, level_count) for summands in (observed.counts, observed.weights)
    )
    return [
        LevelFrequency(int(count), float(share)) for count, share in zip(counts, weights / weights.sum(), strict=True)
    ]


def compute_standardized_difference(
    first: NumericStatistics | LevelFrequency | None, second: NumericStatistics | LevelFrequency | None
) -> float | None:
    """Return `second` minus `first`, divided by the square root of their mean variance, or None if undefined."""
    if not first or not second:
        return None
    (first_mean, first_variance), (second_mean, second_variance) = map(_get_mean_and_variance, (first, second))
    variance = (first_variance + second_variance) / 2
    if first_mean == second_mean:
        return 0.0
    return (second_mean - first_mean) / math.sqrt(variance) if variance > 0 else None


def _get_mean_and_variance(statistic: NumericStatistics | LevelFrequency) -> tuple[float, float]:
    if isinstance(statistic, LevelFrequency):
        return statistic.share, statistic.share * (1 - statistic.share)
    return statistic.mean, math.nan if statistic.sd is None else statistic.sd**2


def describe_sample(spec: SummaryOptions, table: Table) -> SampleSummaryRecord:
    """Compute the descriptive statistics that `spec` requests, for each group and for all rows."""
    model = bind_summary(spec, table)
    selection = RowSelection(table, replace(model, variables=[]))
    sample_statistics = compute_sample_statistics(selection)
    if not sample_statistics.observation_count:
        reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in sample_statistics.dropped_counts.items())
        raise DataError(f"no row is left to summarise: {reasons or 'each has a frequency of zero'}.")
    by = model.roles.get(Role.GROUP)
    with prefix_config_path("by"):
        groups = (
            _sort_and_limit_levels(by, sample_statistics.groups[Role.GROUP], limits.MAX_SUMMARY_GROUPS) if by else []
        )
    rows = _SummaryRows.from_selection(selection, groups)
    with prefix_config_path("columns"):
        characteristics = [_describe_variable(rows, variable) for variable in model.variables]
    return SampleSummaryRecord(
        by=by.source if by else None,
        by_is_text=bool(by and by.dtype == "text"),
        groups=[format_column_value(group, by.dtype) for group in groups] if by else [],
        sizes=rows.observation_counts,
        dropped=sample_statistics.dropped_counts,
        weighted=bool(spec.sampling_weights),
        entities=sample_statistics.group_counts.get(Role.ENTITY),
        characteristics=characteristics,
    )


def _sort_and_limit_levels(expression: Expression, distinct: pl.Series, max_count: int) -> list[Any]:
    """Return the `distinct` values in level order, or raise DataError if there are more than `max_count`."""
    if len(distinct) > max_count:
        raise DataError(
            f"{quote_value(expression.source)} has {len(distinct):,} different values, "
            f"and a summary shows at most {max_count}. "
            "Leave it out, or derive a column with fewer."
        )
    return sort_levels(distinct, expression)


@dataclass(frozen=True)
class _SummaryRows:
    """The rows that a summary describes, with their weights and groups."""

    selection: RowSelection
    positions: list[np.ndarray]  # Row indices within each block.
    counts: np.ndarray
    weights: np.ndarray
    members: list[np.ndarray]  # Row indices of each group, followed by those of all rows.

    @classmethod
    def from_selection(cls, selection: RowSelection, groups: list[Any]) -> _SummaryRows:
        model = selection.model
        positions = list(map(selection.find_used_indices, selection.table.blocks))
        batch = _load_rows(selection.table, positions, model.value_columns)
        counts = model.weighting.count_observations(batch)
        weights = model.weighting.compute_averaging_weights(batch)
        codes = encode_levels(model.roles[Role.GROUP](batch), groups) if groups else np.zeros(0)
        members = [*(np.flatnonzero(codes == code) for code in range(len(groups))), np.arange(len(counts))]
        return cls(selection, positions, counts, counts.astype(float) if weights is None else weights, members)

    @cached_property
    def observation_counts(self) -> list[int]:
        """The number of observations in each group, followed by the total."""
        return [int(self.counts[members].sum()) for members in self.members]

    def split_by_group(self, values: np.ndarray, is_present: np.ndarray) -> list[ObservedValues]:
        """Return the non-missing `values` of each group, followed by those of all rows."""
        group_indices = (members[is_present[members]] for members in self.members)
        return [
            ObservedValues(values[indices], self.counts[indices], self.weights[indices]) for indices in group_indices
        ]


def _load_rows(table: Table, positions: list[np.ndarray], columns: list[Column]) -> ColumnBatch:
    """Load `columns` at the given row indices of each block, as one batch."""
    return concatenate_column_batches(
        [
            select_batch_rows(table.load_block(block, columns), used)
            for block, used in zip(table.blocks, positions, strict=True)
        ]
    )


def _describe_variable(rows: _SummaryRows, variable: Variable) -> Characteristic:
    """Summarize one variable in each group. A missing value excludes its row from this variable only."""
    expression = variable.expression
    selection = rows.selection
    if expression.dtype != "text":  # Reject the numbers that a fit would reject, such as sentinel values.
        compute_sample_statistics(replace(selection, model=replace(selection.model, variables=[variable])))
    batch = _load_rows(selection.table, rows.positions, expression.columns)
    values = expression(batch)
    is_present = ~is_missing_value(values)
    levels = []
    if variable.is_categorical:
        levels = _sort_and_limit_levels(
            expression, pl.Series(values).filter(is_present).unique(), limits.MAX_SUMMARY_LEVELS
        )
    groups = rows.split_by_group(encode_levels(values, levels) if levels else np.asarray(values), is_present)
    missing_counts = [
        size - group.observation_count for size, group in zip(rows.observation_counts, groups, strict=True)
    ]

    def make_line(level: str | None, statistics: Sequence[NumericStatistics | LevelFrequency | None]) -> SummaryRow:
        """Return one line of the table, with a standardized difference if there are exactly two groups."""
        # Three entries are two groups and the total.
        return SummaryRow(
            level, statistics, compute_standardized_difference(*statistics[:2]) if len(statistics) == 3 else None
        )

    if levels:
        by_level = zip(*(compute_level_shares(group, len(levels)) for group in groups), strict=True)
        lines = [
            make_line(format_column_value(level, expression.dtype), level_shares)
            for level, level_shares in zip(levels, by_level, strict=True)
        ]
        return Characteristic(expression.source, "category", lines, missing_counts)
    if groups[-1].observation_count and np.isin(groups[-1].values, (0, 1)).all():
        shares_of_ones = [
            compute_level_shares(replace(group, values=group.values.astype(int)), 2)[1] for group in groups
        ]
        return Characteristic(expression.source, "category", [make_line("1", shares_of_ones)], missing_counts)
    lines = [make_line(None, [compute_measures(group) for group in groups])]
    if expression.dtype == "date":
        return Characteristic(expression.source, "date", lines, missing_counts)
    return Characteristic(expression.source, "skewed" if is_skewed(groups[-1]) else "symmetric", lines, missing_counts)
