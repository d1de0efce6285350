"""Periods: calendar intervals such as weeks, months and quarters.

A period is stored as the date of its first day, in days since 1970-01-01, and its `Resolution` gives its length. The
keys `time`, `join`, `longer` and `event` all parse periods through this module.
"""

import re
from datetime import date
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.data.parsing.dates import ISO_WEEK_PATTERN, QUARTER_PATTERN

MIN_YEAR = 1500  # A number outside this range is not read as a year.
MAX_YEAR = 2200
_MIN_VALUES_TO_INFER = 3  # Fewer distinct dates can all fall on the first of a month by chance.
_DECIMAL_TOLERANCE = 0.05  # In hundredths: the rounding error allowed in a code such as 2018.01.
_FIRST_MONDAY = 4  # 1970-01-05
_EPOCH = date(1970, 1, 1)
_MONTH = r"(?i)\d{4}[-/. ]?M?\d\d?|\d\d[-/.]\d{4}|[a-z]{3,9}[-/., ]+(\d\d|\d{4})|\d{4}[-/., ]*[a-z]{3,9}"


class Resolution(IntEnum):
    """The length of the interval that one value stands for, from the shortest to the longest."""

    INSTANT = auto()
    DAY = auto()
    WEEK = auto()
    MONTH = auto()
    QUARTER = auto()
    YEAR = auto()

    @property
    def noun(self) -> str:
        return self.name.lower()


_MONTHS_PER_PERIOD = frozendict({Resolution.MONTH: 1, Resolution.QUARTER: 3, Resolution.YEAR: 12})


class ParsedPeriods(NamedTuple):
    start_days: np.ndarray
    resolution: Resolution


def get_period_starts(days: np.ndarray, resolution: Resolution, shift: int = 0) -> np.ndarray:
    """Return the first day of the period that contains each of `days`, or of the one `shift` periods later."""
    if resolution is Resolution.INSTANT:
        return days
    if resolution is Resolution.DAY:
        return np.floor(days) + shift
    if resolution is Resolution.WEEK:
        return (np.floor((days - _FIRST_MONDAY) / 7) + shift) * 7 + _FIRST_MONDAY
    month_count = _MONTHS_PER_PERIOD[resolution]
    first_months = (_to_month_numbers(np.nan_to_num(days)) // month_count + shift) * month_count
    return np.where(np.isnan(days), np.nan, _to_days(first_months))


def _to_month_numbers(days: np.ndarray) -> np.ndarray:
    """Convert days since 1970 to month numbers, where month 0 is January 1970."""
    return np.floor(days).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64)


def _to_days(month_numbers: np.ndarray) -> np.ndarray:
    """Return the first day of each month, where month 0 is January 1970."""
    return month_numbers.astype(np.int64).astype("M8[M]").astype("M8[D]").astype(float)


def detect_spelled_resolution(date_text: str) -> Resolution | None:
    """Return the resolution that the spelling of a valid date declares, or None if it names a day or a time."""
    spellings = ((ISO_WEEK_PATTERN, Resolution.WEEK), (QUARTER_PATTERN, Resolution.QUARTER), (_MONTH, Resolution.MONTH))
    return next((resolution for pattern, resolution in spellings if re.fullmatch(pattern, date_text)), None)


def infer_resolution(distinct_days: np.ndarray, spelled_resolution: Resolution | None) -> Resolution:
    """Return the resolution of a date column from its sorted, distinct values in local time.

    Spreadsheets and statistics packages store a period as its first day. So a regular series of first days has the
    same resolution as periods that are spelled as such.
    """

    def are_period_starts(resolution: Resolution) -> bool:
        return np.array_equal(get_period_starts(distinct_days, resolution), distinct_days)

    if spelled_resolution and are_period_starts(spelled_resolution):
        return spelled_resolution
    if not are_period_starts(Resolution.DAY):
        return Resolution.INSTANT
    if len(distinct_days) < _MIN_VALUES_TO_INFER:
        return Resolution.DAY
    for resolution in (Resolution.YEAR, Resolution.QUARTER, Resolution.MONTH, Resolution.WEEK):
        is_followed_by_next = get_period_starts(distinct_days[:-1], resolution, shift=1) == distinct_days[1:]
        if are_period_starts(resolution) and is_followed_by_next.mean() >= 0.5:
            return resolution
    return Resolution.DAY


def parse_period_numbers(numbers: np.ndarray) -> ParsedPeriods | None:
    """Return the periods that `numbers` encode, or None unless all of them follow one convention.

    The conventions are 2018 (years), 2018.1 and 20181 (quarters), 2018.01 and 201801 (months), 201852 (weeks) and
    20180131 (days). `numbers` is not empty and has no NaN.
    """
    if (numbers % 1).any():
        return _parse_decimal_codes(numbers)
    for divisor, parse in ((1, _parse_years), (10, _parse_quarters), (100, _parse_months), (100, _parse_weeks)):
        years, parts = np.divmod(numbers, divisor)
        if _are_years(years) and (periods := parse(years, parts)):
            return periods
    if not _are_years(numbers // 10_000):
        return None
    dates = pl.Series(numbers).cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
    if dates.null_count():
        return None
    days = dates.cast(pl.Float64).to_numpy()
    return ParsedPeriods(days, infer_resolution(np.unique(days), None))


def _are_years(years: np.ndarray) -> bool:
    """Return whether all `years` are between MIN_YEAR and MAX_YEAR."""
    return bool(years.min() >= MIN_YEAR and years.max() <= MAX_YEAR)


def _parse_decimal_codes(numbers: np.ndarray) -> ParsedPeriods | None:
    """Parse `numbers` as quarters (2018.1) or else months (2018.01). Return None if they are neither."""
    hundredths = np.round(numbers * 100)
    years, parts = np.divmod(hundredths, 100)
    if np.abs(numbers * 100 - hundredths).max() > _DECIMAL_TOLERANCE or not _are_years(years):
        return None
    return _parse_quarters(years, parts / 10) or _parse_months(years, parts)


def _parse_years(years: np.ndarray, _: np.ndarray) -> ParsedPeriods:
    """Return annual periods that start on 1 January of `years`."""
    return ParsedPeriods(_to_days((years - _EPOCH.year) * 12), Resolution.YEAR)


def _parse_quarters(years: np.ndarray, parts: np.ndarray) -> ParsedPeriods | None:
    """Return the periods for `years` and quarter numbers `parts`, or None unless `parts` vary within 1 to 4.

    The largest part is the number of periods per year, so that 20181 and 20182 alone are semesters.
    """
    if not np.isin(parts, (1, 2, 3, 4)).all() or parts.min() == parts.max():
        return None
    start_days = _to_days((years - _EPOCH.year) * 12 + (parts - 1) * 12 // parts.max())
    return ParsedPeriods(start_days, Resolution.QUARTER if parts.max() == 4 else Resolution.MONTH)


def _parse_months(years: np.ndarray, parts: np.ndarray) -> ParsedPeriods | None:
    """Return the periods for `years` and month numbers `parts`, or None if a part is outside 1 to 12."""
    if parts.min() < 1 or parts.max() > 12:
        return None
    return ParsedPeriods(_to_days((years - _EPOCH.year) * 12 + parts - 1), Resolution.MONTH)


def _parse_weeks(years: np.ndarray, parts: np.ndarray) -> ParsedPeriods | None:
    """Return the periods for `years` and week numbers `parts`, or None if a part is outside 1 to 53.

    Weeks are ISO weeks, unless a year has a week 53 that ISO lacks, as epidemiological weeks do.
    """
    if parts.min() < 1 or parts.max() > 53:
        return None
    first_year = int(years.min())
    all_years = range(first_year, int(years.max()) + 1)
    iso_long_years = {year for year in all_years if date(year, 12, 28).isocalendar().week == 53}
    observed_long_years = set(years[parts == 53].astype(int).tolist())
    long_years = iso_long_years if observed_long_years <= iso_long_years else observed_long_years
    weeks_before_year = np.cumsum([0, *(53 if year in long_years else 52 for year in all_years)])
    week_indices = weeks_before_year[years.astype(int) - first_year] + parts - 1
    first_monday = (date.fromisocalendar(first_year, 1, 1) - _EPOCH).days
    return ParsedPeriods(first_monday + 7 * week_indices, Resolution.WEEK)
