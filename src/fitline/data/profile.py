"""A summary of a dataset, for the report and for `fitline check`."""

import math

import numpy as np

from fitline.data.store import Block, is_missing_value
from fitline.data.table import Column, Table
from fitline.parallel import map_in_order
from fitline.results.dataset import ColumnProfile, DatasetProfile


def profile_table(table: Table, columns: list[Column]) -> DatasetProfile:
    """Return the row counts and notes of `table`, with descriptive statistics for `columns`."""

    def summarize_block(block: Block) -> list[tuple[float, ...]]:
        batch = table.load_block(block, columns)
        return [_compute_block_statistics(batch[column.key]) for column in columns]

    block_statistics = np.array(list(map_in_order("summarising", summarize_block, table.blocks)))
    column_profiles = [
        _build_column_profile(column, block_statistics[:, index], table.row_count)
        for index, column in enumerate(columns)
    ]
    return DatasetProfile(
        table.rows_read,
        table.row_count,
        table.dropped_counts,
        table.notes,
        table.alerts,
        table.checksums,
        column_profiles,
        table.stages,
        table.console_notes,
    )


def _compute_block_statistics(values: np.ndarray) -> tuple[float, ...]:
    """Return the count, mean, sum of squared deviations, minimum and maximum of the non-missing `values`."""
    if not isinstance(values, np.ndarray):
        return (len(values) - values.null_count(), 0, 0, 0, 0)
    minimum = values.min()
    if np.isnan(minimum):
        values = values[~is_missing_value(values)]
        return _compute_block_statistics(values) if len(values) else (0, 0, 0, np.inf, -np.inf)
    with np.errstate(all="ignore"):
        mean = values.mean()
        deviations = values - mean
        return (len(values), mean, deviations @ deviations, minimum, values.max())


def _build_column_profile(column: Column, block_statistics: np.ndarray, row_count: int) -> ColumnProfile:
    """Combine the (blocks, 5) results of `_compute_block_statistics` into the profile of `column`."""
    counts, means, squares, minima, maxima = block_statistics.T
    count = int(counts.sum())
    if column.dtype == "text" or not count:
        level_count = len(column.levels) if column.levels else None
        return ColumnProfile(column.name, column.dtype, row_count - count, level_count)
    with np.errstate(all="ignore"):
        mean = float(counts @ means / count)
        sd = math.sqrt((squares.sum() + counts @ (means - mean) ** 2) / (count - 1)) if count > 1 else None
    return ColumnProfile(column.name, column.dtype, row_count - count, None, mean, sd, minima.min(), maxima.max())
