"""Read Stata and SPSS files, and apply their value labels and date formats."""

import re
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import polars as pl
lazy import pyreadstat

from fitline import limits
from fitline.config.column_names import get_column_setting
from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.type_inference import format_missing_setting
from fitline.data.readers.frames import open_polars_columns
from fitline.data.readers.sheet import Sheet
from fitline.data.sources.files import SourceFile
from fitline.errors import DataError, format_list, quote_value

_COMMON_SCALE_MAXIMA = frozenset({5, 6, 7, 10, 100})  # The usual upper ends of rating scales.
_DAY_MS = 86_400_000  # All timestamps in this module are in milliseconds.
_UNIX_EPOCH = date(1970, 1, 1)
_STATA_EPOCH = (date(1960, 1, 1) - _UNIX_EPOCH).days * _DAY_MS
_SPSS_EPOCH = (date(1582, 10, 14) - _UNIX_EPOCH).days * _DAY_MS
_EXCEL_EPOCH = (date(1899, 12, 31) - _UNIX_EPOCH).days * _DAY_MS  # The date that Stata gives to imported times.
_DATE_RANGE_MS = (date.min - _UNIX_EPOCH).days * _DAY_MS, ((date.max - _UNIX_EPOCH).days + 1) * _DAY_MS - 1
_MAX_DURATION_MS = 3650 * _DAY_MS  # A time further from an epoch is a datetime, not a duration.
# %d is the old %td, and a minus only aligns. %ty holds the year itself, and %tg and %tb hold counts with no epoch.
_STATA_FORMAT = re.compile(r"%-?(?:t(?=[cCdwmqh])|(?=d))(.)(.*)")
_TIME_ONLY_FORMAT = re.compile(r"(?:[Hh]{2}|MM|mm|SS|ss|\.s+|[ap]\.?m\.?|[AP]\.?M\.?|[-:._,+ ]|!.)+")
_PERIODS_PER_YEAR = frozendict({"w": 52, "m": 12, "q": 4, "h": 2})
# A leap second preceded each of these days. %tC counts leap seconds, and %tc does not.
_DAYS_AFTER_LEAP_SECONDS = sorted(
    [date(year, 1, 1) for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017)]
    + [date(year, 7, 1) for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015)]
)
_LEAP_SECONDS = [
    (day - _UNIX_EPOCH).days * _DAY_MS + 1000 * earlier for earlier, day in enumerate(_DAYS_AFTER_LEAP_SECONDS)
]
_SPSS_DATE_FORMATS = frozenset({"DATE", "ADATE", "EDATE", "JDATE", "SDATE", "QYR", "MOYR", "WKYR"})
_SPSS_DATETIME_FORMATS = frozenset({"DATETIME", "YMDHMS"})
_SPSS_DURATION_FORMATS = frozenset({"TIME", "DTIME", "MTIME"})


def read_stata_or_spss(file: SourceFile, dataset: DatasetConfig, is_stata: bool) -> Sheet:
    """Read a whole Stata or SPSS file into a `Sheet`.

    Fully labeled columns become categorical, and columns with a date or time format become dates or durations.
    Out-of-range dates and suspected non-response codes are recorded in `Sheet.problems`.
    """
    read_file = partial(
        pyreadstat.read_dta if is_stata else pyreadstat.read_sav,
        file.path,
        encoding=dataset.encoding and dataset.encoding.replace("_", "-"),  # iconv's spelling.
        disable_datetime_conversion=True,  # pyreadstat converts only some formats, and wraps durations at 24 hours.
        output_format="polars",
    )
    try:
        dimensions = read_file(metadataonly=True)[1]
        if (dimensions.number_rows or 0) * dimensions.number_columns > limits.MAX_STATISTICS_FILE_VALUES:
            raise DataError(f"{file.name} has over {limits.MAX_STATISTICS_FILE_VALUES:,} cells. Save it as Parquet.")
        frame, metadata = read_file()
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise DataError(f"{file.name} cannot be read ({error}). Save it again, or set `encoding`.") from None
    columns = []
    problems = {}
    for column in frame:
        labels = {
            code: str(label).strip() for code, label in metadata.variable_value_labels.get(column.name, {}).items()
        }
        observed_values = sorted(column.drop_nulls().unique().to_list()) if labels else []
        keeps_numbers = get_column_setting(dataset.types, column.name) == "number"
        display_format = (metadata.original_variable_types[column.name] or "") if column.dtype.is_numeric() else ""
        try:
            temporal_column = (
                convert_stata_times(column, display_format) if is_stata else convert_spss_times(column, display_format)
            )
        except OverflowError:
            temporal_column = None
            if not keeps_numbers:
                problems[column.name] = (
                    f"{file.name}: column {quote_value(column.name)} has the format {display_format}, "
                    "but its numbers are out of range for dates. "
                    "Correct the format, or give it the type `number` under `types`."
                )
        # A scale that has labels only at its ends stays a number.
        if observed_values and set(observed_values) <= labels.keys() and not keeps_numbers:
            names = [labels[code] for code in observed_values]
            column = column.replace_strict(observed_values, names, default=None).cast(
                pl.Enum(list(dict.fromkeys(names)))
            )
        elif temporal_column is not None and (temporal_column.dtype == pl.Duration or not keeps_numbers):
            column = temporal_column
        elif metadata.readstat_variable_types[column.name] == "float" and column.dtype.is_float():
            column = column.cast(pl.Float32)
        if column.dtype.is_numeric() and (
            codes := _find_nonresponse_codes(observed_values, labels, dataset, column.name)
        ):
            as_missing_setting, as_value_setting = (
                format_missing_setting(dataset, {column.name: missing_codes}) for missing_codes in (list(codes), [])
            )
            problems[column.name] = (
                f"{file.name}: column {quote_value(column.name)} has the label "
                f"{format_list(map(quote_value, codes.values()))} on "
                f"{format_list(codes)}, apart from its other values. "
                f"Set {as_missing_setting} for a missing value, or {as_value_setting} for an amount."
            )
        columns.append(column)
    sheet = open_polars_columns(file.name, columns)
    return replace(
        sheet, problems={key: problems[name] for key, name in sheet.header.names.items() if name in problems}
    )


def _find_nonresponse_codes(
    observed_values: list[float], labels: dict[float, str], dataset: DatasetConfig, column_name: str
) -> dict[str, str]:
    """Return the labels, by code, of observed codes that lie outside the column's scale, such as 98 for Refused.

    `observed_values` are sorted and distinct. The result is empty if `missing` or `types` has an entry for the
    column.
    """
    unlabeled_values = [value for value in observed_values if value not in labels]
    settings = (
        get_column_setting(dataset.missing_values_by_column, column_name),
        get_column_setting(dataset.types, column_name),
    )
    if not unlabeled_values or settings != (None, None):
        return {}
    scale_min = unlabeled_values[0] - 1
    scale_max = unlabeled_values[-1] + 1
    if labels.keys() & {0, 1}:  # The scale is labeled at its ends, which the answers need not reach.
        scale_min = min(scale_min, 0)
        scale_max = max([scale_max, *(labels.keys() & _COMMON_SCALE_MAXIMA)])
    while scale_max + 1 in labels and scale_max in labels:
        scale_max += 1
    while scale_min - 1 in labels and scale_min in labels:
        scale_min -= 1
    out_of_scale_codes = [
        code for code in observed_values if not scale_min <= code <= scale_max or code < 0 <= unlabeled_values[0]
    ]
    # "89 or older" is an amount.
    codes = {f"{code:g}": labels[code] for code in out_of_scale_codes if code and not re.search(r"\d", labels[code])}
    return {code: label for code, label in codes.items() if code not in (dataset.global_missing_values or [])}


def convert_stata_times(column: pl.Series, display_format: str) -> pl.Series | None:
    """Convert `column` to dates or durations according to its Stata format, or return None for any other format.

    Raise OverflowError if a date is outside the years 1 to 9999.
    """
    match = _STATA_FORMAT.fullmatch(display_format)
    if not match:
        return None
    unit, details = match.groups()
    counts = column.cast(pl.Float64)
    if unit == "d":
        return _convert_to_dates(_STATA_EPOCH + counts.floor() * _DAY_MS)
    if unit in _PERIODS_PER_YEAR:
        return _convert_to_dates(_compute_period_starts(counts.floor(), unit))
    timestamps_ms = _STATA_EPOCH + counts
    if unit == "C":
        timestamps_ms -= 1000 * np.searchsorted(_LEAP_SECONDS, timestamps_ms.to_numpy(), side="right")
    if _TIME_ONLY_FORMAT.fullmatch(details):
        for epoch in (_STATA_EPOCH, _EXCEL_EPOCH):
            if ((timestamps_ms - epoch).abs() < _MAX_DURATION_MS).all():
                return _convert_to_durations(timestamps_ms - epoch)
    return _convert_to_dates(timestamps_ms)


def convert_spss_times(column: pl.Series, display_format: str) -> pl.Series | None:
    """Convert `column` to dates or durations according to its SPSS format, or return None for any other format.

    SPSS stores seconds in every format. Raise OverflowError if a date is outside the years 1 to 9999.
    """
    format_name = display_format.rstrip("0123456789.")
    if format_name in _SPSS_DATE_FORMATS:
        return _convert_to_dates(_SPSS_EPOCH + column * 1000 // _DAY_MS * _DAY_MS)
    if format_name in _SPSS_DATETIME_FORMATS:
        return _convert_to_dates(_SPSS_EPOCH + column * 1000)
    return _convert_to_durations(column * 1000) if format_name in _SPSS_DURATION_FORMATS else None


def _convert_to_dates(timestamps_ms: pl.Series) -> pl.Series:
    """Convert milliseconds since 1970 to datetimes, or to dates if all are at midnight. May raise OverflowError."""
    if not timestamps_ms.is_between(*_DATE_RANGE_MS).all():
        raise OverflowError
    dates = timestamps_ms.round().cast(pl.Int64).cast(pl.Datetime("ms"))
    return dates.dt.date() if (timestamps_ms % _DAY_MS == 0).all() else dates


def _convert_to_durations(milliseconds: pl.Series) -> pl.Series:
    return (milliseconds * 1000).round().cast(pl.Int64, strict=False).cast(pl.Duration("us"))


def _compute_period_starts(periods_since_1960: pl.Series, unit: str) -> pl.Series:
    """Return the start of each Stata period in milliseconds since 1970. `unit` is w, m, q or h (half-year)."""
    year = 1960 + periods_since_1960 // _PERIODS_PER_YEAR[unit]
    period = periods_since_1960 % _PERIODS_PER_YEAR[unit]
    if not year.is_between(date.min.year, date.max.year).all():
        raise OverflowError
    # Stata's weeks restart on 1 January, and week 52 includes the remaining days.
    month = 1 if unit == "w" else 1 + period * (12 // _PERIODS_PER_YEAR[unit])
    starts = pl.select(
        pl.date(pl.lit(year), pl.lit(month), 1).dt.epoch("ms").alias(periods_since_1960.name)
    ).to_series()
    return starts + period * 7 * _DAY_MS if unit == "w" else starts
