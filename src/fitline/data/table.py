"""A typed table: its columns, its blocks, and a record of how it was cleaned."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import polars as pl

from fitline.config.column_names import make_column_key
from fitline.config.dataset import ReadOptions
from fitline.config.formula.syntax import Node
from fitline.data.lineage import Lineage
from fitline.data.parsing.periods import Resolution
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch, Values
from fitline.errors import ConfigError, DataError, find_closest_name, format_unknown_name, quote_value
from fitline.results.dataset import ColumnDtype, PreparationStage, format_date

LOCAL_TIME_SUFFIX = "\0as written"  # Key suffix for a column's local times, before UTC offsets are subtracted.


@dataclass(frozen=True)
class Column:
    key: str
    name: str
    dtype: ColumnDtype
    # An error message, raised only if the column is used. The values are kept as text.
    problem: str | None = None
    # The distinct values of a text column, or None if there are too many.
    levels: list[str] | None = None
    is_empty: bool = False
    level_order: list[str] | None = None  # The order of the levels, if the file declares one.
    unit: str = ""  # The unit that was stripped from the numbers.
    is_single_precision: bool = False
    # Set if the column has its own `missing` list or was computed, and so has no sentinel values.
    skip_sentinel_check: bool = False
    source_file: str = ""  # The file that the column was joined from.
    is_index: bool = False  # Whether it is a DataFrame index, which `.` in a formula excludes.
    is_typed_on_demand: bool = False  # No check needs the column, so it is typed only if the config names it.
    has_offsets: bool = False  # Whether the times have UTC offsets. The local times are then stored too.
    has_time_zone: bool = False  # Whether the times have an offset, or a Z for UTC.
    # Set for dates that are written as weeks, months or quarters.
    spelled_resolution: Resolution | None = None
    # Becomes `problem` if the levels do not show whether NA is a missing value or a code.
    bare_na_problem: str | None = None
    lineage: Lineage = field(default_factory=Lineage, compare=False)
    # The largest relative error that verification found in the column or its sources. None unless it is derived.
    discrepancy: float | None = None

    @classmethod
    def make_unread(cls, key: str, name: str) -> Column:
        """Return a placeholder for a column that was not read, so that its name can be suggested for a misspelling."""
        problem = f"column {quote_value(name)} was not read, as the config does not name it."
        return cls(key, name, "text", problem, is_empty=True, is_typed_on_demand=True)

    def require_usable(self) -> Column:
        """Return the column itself, or raise DataError with its `problem`."""
        if self.problem:
            raise DataError(self.problem)
        return self


@dataclass(frozen=True)
class SummaryLookup:
    """The value of a summary, such as a mean, in each group of the fitted rows, for reuse on new rows."""

    keys: list[Column]
    value: Column
    block: Block


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    blocks: list[Block]
    settings: ReadOptions
    rows_read: int
    dropped_counts: dict[str, int] = field(default_factory=dict)  # The number of dropped rows, by reason.
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)  # Notes that the report shows first.
    checksums: dict[str, str] = field(default_factory=dict)  # by file
    # These quote the table's values, so no report page shows them.
    console_notes: list[str] = field(default_factory=list)
    has_default_label: bool = False  # Whether `settings.label` defaults to the keys of `aggregate`.
    stages: list[PreparationStage] = field(default_factory=list)
    # The expression of each derived column, by key, in order.
    derived: dict[str, Node] = field(default_factory=dict)
    # Keyed by derived column, since mean(x) differs before and after a parent dataset's filter.
    lookups: dict[str, dict[Node, SummaryLookup]] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return sum(block.row_count for block in self.blocks)

    @property
    def public_label_columns(self) -> list[Column]:
        """The columns by which a report may identify a row: only those of an explicitly configured `label`."""
        return [] if self.has_default_label else [self.get_column(name) for name in self.settings.label]

    @cached_property
    def _column_index(self) -> dict[str, Column]:
        """The columns by key, and by exact name prefixed with "="."""
        by_key = {column.key: column for column in self.columns}
        by_exact_name = {"=" + column.name: column for column in self.columns}
        return by_key | by_exact_name

    def find_column(self, name: str) -> Column | None:
        """Return the column called `name`, or None. Without an exact match, ignore case, spacing and a leading #."""
        keys = (make_column_key(prefix + name) for prefix in ("", "# ", "#"))
        return self._column_index.get("=" + name) or next(filter(None, map(self._column_index.get, keys)), None)

    def get_column(self, name: str) -> Column:
        """Return the column called `name`. Raise ConfigError, suggesting similar names, if there is none."""
        if column := self.find_column(name):
            return column
        names = [column.name for column in self.columns]
        message = format_unknown_name("column", name, names)
        if self.checksums and not find_closest_name(name, names):
            message += " If those are not the file's names, set `header_row`."
        raise ConfigError(message)

    def shares_summaries(self, earlier_key: str, later_key: str) -> bool:
        """Return whether the derived column `later_key` uses the same lookup for each summary of `earlier_key`."""
        return all(self.lookups[later_key].get(call) is lookup for call, lookup in self.lookups[earlier_key].items())

    def load_column(self, column: Column) -> Values:
        """Return the values of `column` in all rows."""
        parts = [self.load_block(block, [column])[column.key] for block in self.blocks]
        return pl.concat(parts) if column.dtype == "text" else np.concatenate(parts)

    def load_local_times(self, column: Column) -> np.ndarray:
        """Return all values of a date column as written, without subtracting their UTC offsets."""
        key = column.key + LOCAL_TIME_SUFFIX if column.has_offsets else column.key
        return np.concatenate([self.load_block(block, [column])[key] for block in self.blocks])

    def get_block_slices(self) -> list[slice]:
        """Return, for each block, the slice of the table's rows that it holds."""
        return [
            slice(*bounds) for bounds in pairwise(accumulate((block.row_count for block in self.blocks), initial=0))
        ]

    def format_row_location(self, row_index: int) -> str:
        """Return "file, row N" for the zero-based `row_index` of the table."""
        block, row_slice = next(
            pair for pair in zip(self.blocks, self.get_block_slices(), strict=True) if row_index < pair[1].stop
        )
        return str(block.locate_row(block.load([ROW_NUMBER_KEY])[ROW_NUMBER_KEY][row_index - row_slice.start]))

    def load_block(self, block: Block, columns: Iterable[Column]) -> ColumnBatch:
        """Return the row numbers and `columns` of `block`. A column that the block's file lacks is entirely missing."""
        by_key = {column.key: column for column in columns}
        local_time_keys = (key + LOCAL_TIME_SUFFIX for key, column in by_key.items() if column.has_offsets)
        batch = block.load({ROW_NUMBER_KEY, *by_key, *local_time_keys})
        for key, column in by_key.items():
            dtype = column.dtype
            if dtype == "text" and not isinstance(batch.get(key), pl.Series):
                batch[key] = pl.Series(dtype=pl.String).extend_constant(None, block.row_count)
            elif dtype != "text" and not isinstance(batch.get(key), np.ndarray):
                batch[key] = np.full(block.row_count, np.nan)
            if column.has_offsets:
                batch.setdefault(key + LOCAL_TIME_SUFFIX, batch[key])  # This block's file may have no offsets.
        return batch


def normalize_spelling(text: str) -> str:
    """Return `text` without differences in case, spacing, Unicode form or a final period."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text)).casefold().rstrip(". ")


def format_column_value(value: object, dtype: ColumnDtype) -> str:
    """Return `value` as display text for its `dtype`, or "" if it is missing."""
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if not isinstance(value, float):
        return str(value)
    if dtype == "truth":
        return "TRUE" if value else "FALSE"
    return format_date(value) if dtype == "date" else repr(float(value) + 0.0).removesuffix(".0")


def to_export_series(values: Values, column: Column) -> pl.Series:
    """Return `values` for export: dates and booleans as text, and missing values as nulls."""
    if column.dtype in ("date", "truth"):
        distinct_values, indices = np.unique(values, return_inverse=True)
        texts = [format_column_value(value, column.dtype) or None for value in distinct_values.tolist()]
        return pl.Series(texts, dtype=pl.String)[indices]
    return pl.Series(values, nan_to_null=True)
