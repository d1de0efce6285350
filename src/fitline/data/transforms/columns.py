"""Add columns to a table, and group its rows by key columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.column_names import make_column_key, normalize_name
from fitline.data.store import Block, ColumnBatch, Store, Values
from fitline.data.table import Column, Table, format_column_value
from fitline.errors import ConfigError, quote_value
from fitline.parallel import map_in_order
from fitline.results.dataset import ColumnDtype

_INDEX_COLUMN = "position"  # No column key can equal this name.


def make_new_column(table: Table, name: str, dtype: ColumnDtype) -> Column:
    """Return metadata for a column to add to `table`. Raise ConfigError if `name` is blank or already used."""
    if not normalize_name(name):
        raise ConfigError("a column needs a name.")
    if table.find_column(name):
        raise ConfigError(f"there is a column {quote_value(name)} already. Give the new one another name.")
    return Column(make_column_key(name), normalize_name(name), dtype)


def append_columns(
    table: Table, columns: list[Column], compute_values: Callable[[Block, slice], ColumnBatch], store: Store
) -> Table:
    """Return `table` with `columns` appended, writing their values to `store`.

    `compute_values` receives each block and its slice of the table's rows, and returns the new values of that
    block.
    """
    prefix = store.generate_name()

    def extend_block(indexed_block: tuple[int, tuple[Block, slice]]) -> Block:
        block_index, (block, row_slice) = indexed_block
        return replace(
            block,
            chunks=[*block.chunks, *store.write_batch(f"{prefix}-{block_index}", compute_values(block, row_slice))],
        )

    blocks = list(
        map_in_order(
            "adding columns", extend_block, list(enumerate(zip(table.blocks, table.get_block_slices(), strict=True)))
        )
    )
    extended_table = replace(table, blocks=blocks)
    return replace(
        extended_table, columns=[*table.columns, *(recompute_levels(column, extended_table) for column in columns)]
    )


def append_column_values(table: Table, column: Column, values: Values, store: Store) -> Table:
    """Return `table` with `column` appended, given its `values` for all rows."""
    return append_columns(table, [column], lambda _, row_slice: {column.key: values[row_slice]}, store)


def recompute_levels(column: Column, table: Table) -> Column:
    """Return `column` with the levels that occur in `table` (None if too many). A non-text column is unchanged."""
    if column.dtype != "text":
        return column
    levels: set[str] = set()
    for block in table.blocks:
        levels.update(
            table.load_block(block, [column])[column.key].drop_nulls().unique().head(limits.MAX_COEFFICIENTS + 1)
        )
        if len(levels) > limits.MAX_COEFFICIENTS:
            return replace(column, levels=None)
    return replace(column, levels=sorted(levels))


def gather_values(values: Values, indices: pl.Series) -> Values:
    """Return `values[indices]`, with a missing value where an index is null."""
    return values.gather(indices) if isinstance(values, pl.Series) else pl.Series(values).gather(indices).to_numpy()


def build_key_frame(batch: ColumnBatch, keys: Sequence[Column]) -> pl.DataFrame:
    """Return the `keys` columns of `batch` as a DataFrame, with nulls for missing values."""
    return pl.DataFrame([pl.Series(column.key, batch[column.key], nan_to_null=True) for column in keys])


def get_key_values(frame: pl.DataFrame, column: Column) -> Values:
    """Return `column` of `frame` in batch format: a Series for text, and otherwise an array."""
    return frame[column.key] if column.dtype == "text" else frame[column.key].to_numpy()


def match_key_rows(keys: pl.DataFrame, distinct_keys: pl.DataFrame) -> pl.Series:
    """Return the index in `distinct_keys` of each row of `keys`, or null if absent. Columns pair by position."""
    indexed_keys = distinct_keys.lazy().with_row_index(_INDEX_COLUMN)
    joined = keys.lazy().join(
        indexed_keys, left_on=keys.columns, right_on=distinct_keys.columns, how="left", maintain_order="left"
    )
    return joined.select(_INDEX_COLUMN).collect(engine="streaming").to_series()


def group_rows(table: Table, keys: Sequence[Column]) -> tuple[pl.DataFrame, pl.Series]:
    """Return the sorted distinct combinations of `keys`, and each row's index among them (null if a key is missing)."""
    if not keys:
        return pl.DataFrame(height=1), pl.Series(np.zeros(table.row_count, np.uint32))
    frame = pl.concat([build_key_frame(table.load_block(block, keys), keys) for block in table.blocks])
    distinct_keys = frame.lazy().drop_nulls().unique().sort(frame.columns).collect(engine="streaming")
    return distinct_keys, match_key_rows(frame, distinct_keys)


def format_key(values: Sequence[object], keys: Sequence[Column]) -> str:
    """Return one row's `values` of the `keys` columns as comma-separated text."""
    return ", ".join(format_column_value(value, column.dtype) for value, column in zip(values, keys, strict=True))
