"""Read tables whose columns already have dtypes: Parquet files, Polars columns and pandas data frames."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import polars as pl
lazy import pandas as pd
lazy from arro3.core import DataType, dictionary_dictionary
lazy from arro3.io import read_parquet as read_arrow_batches

from fitline.data.readers.sheet import CELLS_PER_BLOCK, Sheet, add_row_numbers, make_header
from fitline.data.sources.files import SourceFile
from fitline.errors import DataError

_MIN_BLOCK_ROWS = 1000  # Applies at any column count, since each block has a fixed cost.
# pandas accepts only the current name of a frequency, but older files contain the former name.
_RENAMED_FREQUENCIES = frozendict({"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"})
_UTC_OFFSET = re.compile(r"([-+])(\d\d):(\d\d)")


def read_parquet(file: SourceFile) -> Sheet:
    """Return a `Sheet` that reads a Parquet file lazily, one block of rows at a time."""

    def translate_errors(read: Callable[[], Any]) -> Any:
        """Return the result of `read`, and convert Polars errors to a DataError about a damaged file."""
        try:
            return read()
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            raise DataError(f"{file.name} is a damaged or incomplete Parquet file. Fetch it again.") from None

    # Polars otherwise refuses the whole file for one zone such as +05:30.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    scan = pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
    schema, row_count = translate_errors(lambda: (scan.collect_schema(), scan.select(pl.len()).collect().item()))
    level_orders = _read_level_orders(file) if row_count and pl.Categorical in schema.dtypes() else {}
    return make_typed_sheet(
        file.name,
        schema.items(),
        row_count,
        lambda start, length, _: translate_errors(scan.slice(start, length).collect).get_columns(),
        level_orders,
    )


def _read_level_orders(file: SourceFile) -> dict[str, list[str]]:
    """Return the levels of each categorical Parquet column in dictionary order, by column name.

    pandas and R store the level order in the dictionary, and Polars does not preserve it.
    """

    batch = next(iter(read_arrow_batches(file.path, batch_size=1)))
    # Polars adds metadata to its own categoricals, whose dictionary order is arbitrary.
    return {
        field.name: list(map(str, dictionary_dictionary(batch[field.name]).to_pylist()))
        for field in map(batch.schema.field, batch.schema.names)
        if DataType.is_dictionary(field.type) and not field.metadata
    }


def open_polars_columns(name: str, columns: list[pl.Series]) -> Sheet:
    """Wrap in-memory Polars `columns` in a `Sheet`. Messages refer to the sheet by `name`."""
    row_count = len(columns[0]) if columns else 0
    schema = [(column.name, column.dtype) for column in columns]
    return make_typed_sheet(
        name, schema, row_count, lambda start, length, _: [column.slice(start, length) for column in columns], {}
    )


def make_typed_sheet(
    file_name: str,
    schema: Iterable[tuple[str, pl.DataType]],
    row_count: int,
    read_rows: Callable[[int, int, list[bool]], list[pl.Series]],
    level_orders: Mapping[str, list[str]],
) -> Sheet:
    """Return a `Sheet` that reads typed columns in blocks through `read_rows`.

    `read_rows` takes the index of the first row, the row count, and for each column whether its values are still
    needed. `level_orders` has the declared levels of categorical columns, by column name.
    """
    fields = list(schema)
    names = [name for name, _ in fields]
    header = make_header(file_name, names)
    fields_by_key = dict(zip(header.names, fields, strict=True))
    levels_by_key = {
        key: dtype.categories.to_list() if isinstance(dtype, pl.Enum) else level_orders.get(name)
        for key, (name, dtype) in fields_by_key.items()
    }
    float32_keys = frozenset(key for key, (_, dtype) in fields_by_key.items() if dtype == pl.Float32)
    block_row_count = max(CELLS_PER_BLOCK // max(len(names), 1), _MIN_BLOCK_ROWS)

    def iterate_blocks(_: Collection[str], skipped_keys: Collection[str]) -> Iterator[pl.DataFrame]:
        for start in range(0, row_count, block_row_count):
            are_needed = [key not in skipped_keys for key in header.names]
            keyed_columns = zip(header.names, read_rows(start, block_row_count, are_needed), strict=True)
            yield add_row_numbers(
                pl.DataFrame([_normalize_dtype(column).alias(key) for key, column in keyed_columns]), start + 1
            )

    return Sheet(
        file_name,
        header,
        iterate_blocks,
        may_be_hand_edited=False,
        level_orders={key: order for key, order in levels_by_key.items() if order},
        float32_keys=float32_keys,
    )


def _normalize_dtype(column: pl.Series) -> pl.Series:
    """Cast `column` to a 64-bit integer, Float64, Categorical or String. Durations become hours, and dates text."""
    dtype = column.dtype
    if isinstance(dtype, pl.Extension):
        return _normalize_dtype(_convert_extension(column.ext.storage(), dtype))
    if isinstance(dtype, pl.Datetime) and (offset := _UTC_OFFSET.fullmatch(dtype.time_zone or "")):
        in_utc = column.to_physical().cast(pl.Datetime(dtype.time_unit))
        return in_utc.dt.offset_by(offset.expand(r"\1\2h\3m")).cast(pl.String) + offset[0]
    if column.dtype in (pl.Int64, pl.UInt64):
        return column
    if column.dtype.is_numeric():
        return column.cast(pl.Float64)
    if column.dtype in (pl.Categorical, pl.Enum):
        return column.cast(pl.Categorical)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 3600e6
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        return pl.Series([None if cell is None else str(cell) for cell in column.to_list()], dtype=pl.String)
    return column.cast(pl.String)


def _convert_extension(storage: pl.Series, dtype: pl.Extension) -> pl.Series:
    """Convert the `storage` of an Arrow extension type (period, interval or bool8). Return any other unchanged."""
    if dtype.ext_name() == "pandas.period":
        stored_frequency = json.loads(dtype.ext_metadata() or "")["freq"]
        frequency = re.sub(
            r"^\d*([A-Z])\b", lambda match: _RENAMED_FREQUENCIES.get(match[1], match[1]), stored_frequency
        )
        return convert_periods(pd.PeriodIndex.from_ordinals(storage.fill_null(pd.NaT.value).to_numpy(), freq=frequency))
    if dtype.ext_name() == "pandas.interval":
        closed = json.loads(dtype.ext_metadata() or "")["closed"]
        left_bracket = "[" if closed in ("left", "both") else "("
        right_bracket = "]" if closed in ("right", "both") else ")"
        left, right = (_normalize_dtype(end).cast(pl.String).str.strip_suffix(".0") for end in storage.struct.unnest())
        return (left_bracket + left + ", " + right + right_bracket).cast(pl.Categorical)
    return storage.cast(pl.Boolean) if dtype.ext_name() == "arrow.bool8" else storage


def convert_periods(periods: Any) -> pl.Series:
    """Convert a pandas PeriodIndex: annual periods to year numbers, and shorter periods to their start dates."""
    if isinstance(periods.freq, pd.offsets.YearEnd):
        return pl.Series(periods.year.to_numpy()).set(pl.Series(periods.isna()), None)
    starts = pl.Series(periods.start_time.to_numpy("datetime64[us]"))
    return starts.dt.date() if (starts.dt.truncate("1d") == starts).all() else starts


def list_index_columns(frame: pd.DataFrame, include_unnamed: bool) -> dict[str, pd.Series]:
    """Return the levels of the frame's index as columns, by name. An unnamed level is called (index)."""
    columns = {}
    for level, name in enumerate(frame.index.names):
        if name is not None or include_unnamed:
            default_name = f"(index {level + 1})" if level else "(index)"
            columns[default_name if name is None else str(name)] = frame.index.get_level_values(level).to_series()
    return columns


def open_dataframe(name: str, frame: pd.DataFrame, added_columns: Mapping[str, pd.Series]) -> Sheet:
    """Wrap a pandas `frame`, followed by `added_columns`, in a `Sheet` that converts one block of rows at a time."""
    columns = [*((str(key), values) for key, values in frame.items()), *added_columns.items()]

    def read_rows(start: int, length: int, are_needed: list[bool]) -> list[pl.Series]:
        """Return up to `length` rows from `start` as Polars columns. Columns that are not needed are all null."""
        row_count = min(length, len(frame) - start)
        return [
            _convert_series(values if row_count == len(frame) else values.iloc[start : start + length])
            if is_needed
            else pl.repeat(None, row_count, eager=True)
            for (_, values), is_needed in zip(columns, are_needed, strict=True)
        ]

    schema = [(key, _get_declared_dtype(values)) for key, values in columns]
    return make_typed_sheet(name, schema, len(frame), read_rows, {})


def _get_declared_dtype(values: pd.Series) -> pl.DataType:
    """Return the type of a category or of single-precision numbers, and otherwise Unknown."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pl.Enum(values.cat.categories.astype(str).unique().tolist())
    return pl.Float32() if values.dtype.kind == "f" and values.dtype.itemsize == 4 else pl.Unknown()


def _convert_series(values: pd.Series) -> pl.Series:
    """Convert a pandas series to Polars. Values other than numbers, naive datetimes and periods become strings."""
    dtype_code = values.dtype.kind
    if dtype_code in "iu":
        series = pl.Series(values.to_numpy(f"{dtype_code}8", na_value=0))
        return series.set(pl.Series(values.isna().to_numpy()), None) if values.hasnans else series
    if dtype_code == "f":
        return pl.Series(values.to_numpy("f8", na_value=float("nan")))
    if dtype_code == "M" and values.dt.tz is None:
        return pl.Series(values.to_numpy("datetime64[us]"))
    if isinstance(values.dtype, pd.PeriodDtype):
        return convert_periods(pd.PeriodIndex(values))
    texts = values.astype(str).to_numpy(object, na_value=None).tolist()
    return pl.Series(texts, dtype=pl.Categorical if isinstance(values.dtype, pd.CategoricalDtype) else pl.String)
