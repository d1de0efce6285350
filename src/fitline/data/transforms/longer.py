"""The `longer` transform, which reshapes one column per period into one row per period."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.config.column_names import get_column_setting
from fitline.config.dataset import Longer
from fitline.data.lineage import Lineage
from fitline.data.parsing.dates import DATE_ORDERS, parse_dates
from fitline.data.parsing.periods import Resolution, detect_spelled_resolution, parse_period_numbers
from fitline.data.readers.sheet import CELLS_PER_BLOCK
from fitline.data.store import Block, Store, select_batch_rows
from fitline.data.table import Column, Table
from fitline.data.transforms.columns import make_new_column, recompute_levels
from fitline.errors import ConfigError, DataError, format_list, prefix_config_path, quote_value
from fitline.results.dataset import ColumnDtype

# A measure and a number. The suffixes are a year that was stored as a float, and the World Bank's "1990 [YR1990]".
_NUMBERED_NAME = re.compile(r"(\D*)(\d{4,8}(?:\.(?!0$)\d\d?)?)(?:\.0| \[YR\2\])?")
# A measure name ends at a separator, or is the X that R puts before a digit.
_MEASURE_END = re.compile(r"^|[\W_]+|(?<=^X)(?=\d)")


def pivot_longer(table: Table, spec: Longer, store: Store) -> Table:
    """Stack the selected columns into one column of names and one of values, repeating the other columns."""
    with prefix_config_path("columns"):
        stacked_columns = _get_stacked_columns(table, spec)
    id_table = replace(
        table, columns=[column for column in table.columns if column not in stacked_columns], derived={}, lookups={}
    )
    with prefix_config_path("names_to"):
        names_column, labels = _make_names_column(id_table, stacked_columns, spec)
    with prefix_config_path("values_to"):
        dtype: ColumnDtype = next((column.dtype for column in stacked_columns if not column.is_empty), "number")
        values_column = make_new_column(
            replace(id_table, columns=[*id_table.columns, names_column]), spec.values_to, dtype
        )
    missing_codes = get_column_setting(table.settings.missing_values_by_column, values_column.name)
    skip_sentinel_check = missing_codes is not None or all(column.skip_sentinel_check for column in stacked_columns)
    discrepancies = [column.discrepancy for column in stacked_columns if column.discrepancy is not None]
    values_column = replace(
        values_column,
        skip_sentinel_check=skip_sentinel_check,
        lineage=Lineage.combine(column.lineage for column in stacked_columns),
        discrepancy=max(discrepancies, default=None),
    )
    missing_numbers = pl.Series(missing_codes or [], dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
    blocks = []
    stacked_count = len(stacked_columns)
    rows_per_block = max(CELLS_PER_BLOCK // (stacked_count * (len(id_table.columns) + 2)), 1)
    for block in table.blocks:
        id_batch = table.load_block(block, id_table.columns)
        wide_batch = table.load_block(
            block, [replace(stacked_column, dtype=dtype) for stacked_column in stacked_columns]
        )
        for start in range(0, block.row_count, rows_per_block):
            row_indices = np.arange(start, min(start + rows_per_block, block.row_count))
            batch = select_batch_rows(id_batch, row_indices.repeat(stacked_count))
            column_indices = np.tile(np.arange(stacked_count), len(row_indices))
            parts = [wide_batch[column.key][row_indices] for column in stacked_columns]
            values = pl.concat(parts) if dtype == "text" else np.concatenate(parts)
            values = np.where(np.isin(values, missing_numbers), np.nan, values) if dtype == "number" else values
            batch[names_column.key] = (
                labels[column_indices] if names_column.dtype == "text" else labels.to_numpy()[column_indices]
            )
            # `values` is in column-major order, and the output is in row-major order.
            row_offsets = np.arange(len(row_indices)).repeat(stacked_count)
            batch[values_column.key] = values[column_indices * len(row_indices) + row_offsets]
            blocks.append(Block(block.files, len(column_indices), store.write_batch(store.generate_name(), batch)))
    result = replace(id_table, blocks=blocks)
    return replace(
        result,
        columns=[*id_table.columns, recompute_levels(names_column, result), recompute_levels(values_column, result)],
    )


def _make_names_column(id_table: Table, stacked_columns: list[Column], spec: Longer) -> tuple[Column, pl.Series]:
    """Return the column that tells the stacked columns apart, and its value for each of them."""
    names = [column.name for column in stacked_columns]
    periods = list(parse_period_names(names, id_table.settings.dates).values())
    resolutions = {period.resolution for period in periods}
    if len({period.start_day for period in periods}) < len(names) or len(resolutions) > 1:
        return replace(make_new_column(id_table, spec.names_to or "year", "text"), level_order=names), pl.Series(names)
    start_days = pl.Series([period.start_day for period in periods])
    if resolutions == {Resolution.YEAR}:
        years = start_days.cast(pl.Int32).cast(pl.Date).dt.year().cast(pl.Float64)
        return make_new_column(id_table, spec.names_to or "year", "number"), years
    column = make_new_column(id_table, spec.names_to or "period", "date")
    resolution = resolutions.pop()
    return replace(column, spelled_resolution=resolution if resolution > Resolution.DAY else None), start_days


def _find_period_columns(table: Table) -> list[Column]:
    """Return the columns that are named for periods, which must be of one measure and one resolution."""
    periods = parse_period_names([column.name for column in table.columns], table.settings.dates)
    if len(periods) < 2:
        raise ConfigError(
            "no columns are named for years or other periods, so list them under `columns`. "
            f"There are: {format_list(column.name for column in table.columns)}."
        )
    measures = dict.fromkeys(period.measure for period in periods.values())
    if len(measures) > 1:
        raise ConfigError(f"the periods belong to several measures ({format_list(measures)}). List the columns of one.")
    resolutions = dict.fromkeys(f"{period.resolution.noun}s" for period in periods.values())
    if len(resolutions) > 1:
        raise ConfigError(f"the columns are named for {' and '.join(resolutions)}. List the columns of one of them.")
    return [column for column in table.columns if column.name in periods]


def _get_stacked_columns(table: Table, spec: Longer) -> list[Column]:
    """Return the columns to stack: `spec.columns`, or those named for periods. Raise DataError if dtypes differ."""
    if spec.columns:
        columns = list({column.key: column for column in map(table.get_column, spec.columns)}.values())
    else:
        columns = _find_period_columns(table)
    nonempty_columns = [column.require_usable() for column in columns if not column.is_empty]
    for column in nonempty_columns:
        if column.dtype != nonempty_columns[0].dtype:
            raise DataError(
                f"{quote_value(nonempty_columns[0].name)} has the type {nonempty_columns[0].dtype}, "
                f"but {quote_value(column.name)} has {column.dtype}. "
                "Give both the same type under `types`, or list its missing value marker under `missing`."
            )
    return columns


class NamedPeriod(NamedTuple):
    measure: str  # The rest of the column name, in lower case.
    start_day: float
    resolution: Resolution


def parse_period_names(names: Sequence[str], date_order: str | None) -> dict[str, NamedPeriod]:
    """Return the period of each name that has one, in the order of `names`."""
    periods = _parse_date_names(names, date_order)
    periods |= _parse_numbered_names([name for name in names if name not in periods])
    return {name: periods[name] for name in names if name in periods}


def _parse_date_names(names: Sequence[str], date_order: str | None) -> dict[str, NamedPeriod]:
    """Return the period of each name that ends in a date. Raise ConfigError if the date order is ambiguous."""
    splits = [
        (name, name[: match.end()].lower(), name[match.end() :].replace("_", "-"))
        for name in names
        for match in _MEASURE_END.finditer(name)
        if not re.search(r"\d", name[: match.end()])
    ]
    texts = pl.Series([text for _, _, text in splits], dtype=pl.String)
    candidates = [parse_dates(texts, order) for order in ([date_order] if date_order else DATE_ORDERS[:2])]
    start_days = max(candidates, key=pl.Series.count)
    for other_days in candidates:
        if other_days.count() == start_days.count() and not other_days.equals(start_days):
            example = texts.filter(other_days.ne_missing(start_days))[0]
            raise ConfigError(
                f"the column name {quote_value(example)} could be more than one date. "
                "Set `dates: day-first` or `dates: month-first`."
            )
    periods: dict[str, NamedPeriod] = {}
    for (name, measure, text), start_day in zip(splits, start_days, strict=True):
        if start_day is not None:
            periods.setdefault(name, NamedPeriod(measure, start_day, detect_spelled_resolution(text) or Resolution.DAY))
    return periods


def _parse_numbered_names(names: Sequence[str]) -> dict[str, NamedPeriod]:
    """Return the period of each name that ends in a numeric code, such as 2021 or 202101.

    Codes of one format are parsed together, since only the whole set shows whether 202101 is a month or a week.
    """
    by_format = defaultdict(list)
    for match in filter(None, map(_NUMBERED_NAME.fullmatch, names)):
        whole_digits, point, _ = match[2].partition(".")
        is_year = parse_period_numbers(np.array([float(whole_digits[:4])])) is not None
        if is_year:
            by_format[len(whole_digits), point].append(match)
    periods = {}
    for matches in by_format.values():
        if parsed := parse_period_numbers(np.array([float(match[2]) for match in matches])):
            for match, start_day in zip(matches, parsed.start_days.tolist(), strict=True):
                periods[match.string] = NamedPeriod(match[1].lower(), start_day, parsed.resolution)
    return periods
