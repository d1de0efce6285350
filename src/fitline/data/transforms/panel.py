"""Index rows by entity and time, for lags and leads. Periods are determined by time values, never by row order."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.data.parsing.periods import MAX_YEAR, parse_period_numbers
from fitline.data.table import Column, Table, format_column_value
from fitline.data.transforms.columns import format_key, group_rows
from fitline.errors import ConfigError, DataError, prefix_config_path, quote_value

MAX_SHIFT_PERIODS = 100_000  # A longer lag or lead is treated as a config error.
UNREACHABLE_PERIOD_COUNT = MAX_SHIFT_PERIODS + 1
_DAYS_PER_MONTH = 365.25 / 12
_MONTH_TOLERANCE_DAYS = 1.5  # A period this close to whole months is monthly, which four weeks are not.
_MIN_DAY_LENGTH = 0.95  # In days. The day on which daylight saving time starts has 23 hours.
_LONG_WEEKEND_DAYS = 4  # A shorter typical interval may be one business day.
_REGULARITY_TOLERANCE = 0.18  # In periods. An interval this close to a whole number of periods is regular.
_MIN_REGULAR_FRACTION = 0.6  # Of the intervals. At most half are regular for random times.
# In periods. An interval further from a whole number, such as half a year, links no rows.
_MAX_PERIOD_DEVIATION = 0.45
# If all intervals exceed this multiple of their common divisor, the divisor is the clock's resolution.
_MIN_TICKS_PER_PERIOD = 10
_MIN_WEEKS_FOR_WEEKMASK = 3  # Needed to conclude that a weekday which never occurs is not a business day.
_ROUNDING_TOLERANCE = 0.05  # In periods. The rounding error allowed in a time such as 2018.083.


@dataclass(frozen=True)
class PanelIndex:
    row_indices: np.ndarray  # The rows that have an entity and a time, sorted by both.
    period_positions: np.ndarray  # Ascending, one per row index. Consecutive periods of an entity differ by 1.
    row_count: int  # The number of rows in the table.
    period_label: str  # The period length as text, such as "3 months".

    def find_shifted_rows(self, periods: int) -> pl.Series:
        """Return, for each row, the index of the same entity's row `periods` later, or null if there is none."""
        target_positions = self.period_positions + periods
        indices = np.minimum(np.searchsorted(self.period_positions, target_positions), len(target_positions) - 1)
        shifted_rows = np.full(self.row_count, -1, np.int32)
        shifted_rows[self.row_indices] = np.where(
            self.period_positions[indices] == target_positions, self.row_indices[indices], -1
        )
        return pl.Series(shifted_rows).replace(-1, None)


def get_time_column(table: Table) -> Column:
    """Return the column that `time` names. Raise ConfigError unless it holds numbers or dates."""
    with prefix_config_path("time"):
        column = table.get_column(str(table.settings.time)).require_usable()
        if column.dtype not in ("number", "date"):
            raise ConfigError(
                f"{quote_value(column.name)} holds text, which has no order. Name a column of dates or numbers."
            )
    return column


def build_panel_index(table: Table) -> PanelIndex:
    """Index the rows of `table` by its `entity` and `time`, inferring the period length."""
    if table.settings.time is None:
        raise ConfigError("lag(), lead() and diff() need the dataset's `time`, and its `entity` if it has several.")
    row_indices, sorted_entity_codes, sorted_time_codes, times = _sort_by_entity_and_time(table)
    is_same_entity = sorted_entity_codes[1:] == sorted_entity_codes[:-1]
    period_counts, period_label = count_periods_between(
        times, sorted_time_codes[:-1][is_same_entity], sorted_time_codes[1:][is_same_entity], get_time_column(table)
    )
    position_increments = np.full(len(is_same_entity), UNREACHABLE_PERIOD_COUNT)
    position_increments[is_same_entity] = period_counts
    return PanelIndex(row_indices, np.append(0, np.cumsum(position_increments)), table.row_count, period_label)


def check_unique_entity_times(table: Table) -> None:
    """Raise DataError if two rows have the same entity and time, or if no row has both."""
    _sort_by_entity_and_time(table)


def _sort_by_entity_and_time(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted indices of the rows with an entity and a time, their entity and time codes, and distinct times.

    Raise DataError if two rows have the same entity and time.
    """
    time_key = get_time_column(table)
    with prefix_config_path("entity"):
        entity_columns = [table.get_column(name).require_usable() for name in table.settings.entity]
    distinct_entities, entity_codes = group_rows(table, entity_columns)
    distinct_times, time_codes = group_rows(table, [time_key])
    row_indices = np.flatnonzero((entity_codes.is_not_null() & time_codes.is_not_null()).to_numpy()).astype(np.int32)
    if not len(row_indices):
        raise DataError("no row has both an `entity` and a `time`.")
    sorted_entity_codes = entity_codes.gather(row_indices).to_numpy()
    sorted_time_codes = time_codes.gather(row_indices).to_numpy()
    order = np.argsort(sorted_entity_codes.astype(np.int64) * distinct_times.height + sorted_time_codes)
    row_indices = row_indices[order]
    sorted_entity_codes = sorted_entity_codes[order]
    sorted_time_codes = sorted_time_codes[order]
    duplicate_indices = np.flatnonzero(
        (sorted_entity_codes[1:] == sorted_entity_codes[:-1]) & (sorted_time_codes[1:] == sorted_time_codes[:-1])
    )
    if len(duplicate_indices):
        entity_code = int(sorted_entity_codes[duplicate_indices[0]])
        time_code = int(sorted_time_codes[duplicate_indices[0]])
        first, second, *_ = np.sort(
            row_indices[(sorted_entity_codes == entity_code) & (sorted_time_codes == time_code)]
        ).tolist()
        subject = f"{format_key(distinct_entities.row(entity_code), entity_columns)} in " if entity_columns else ""
        advice = (
            "Remove one, or add to `entity`"
            if entity_columns
            else "If rows follow several things, name those as `entity`"
        )
        if time_key.dtype == "number" and round(distinct_times.item(time_code, 0) * 100) % 100 == 10:
            advice += ". If they are January and October, write the months as 2018-01 and 2018-10"
        raise DataError(
            f"{table.format_row_location(first)} and {table.format_row_location(second)} are both "
            f"{subject}{time_key.name} "
            f"{format_column_value(distinct_times.item(time_code, 0), time_key.dtype)}. {advice}."
        )
    return row_indices, sorted_entity_codes, sorted_time_codes, distinct_times.to_series().to_numpy()


def count_periods_between(
    times: np.ndarray, earlier_indices: np.ndarray, later_indices: np.ndarray, column: Column
) -> tuple[np.ndarray, str]:
    """Return the number of periods between each pair of indices into the sorted `times`, and the period as text."""
    if not len(earlier_indices):
        return np.zeros(0, np.int64), "1"
    days = times if column.dtype == "date" else _parse_days(times)
    if days is None:
        intervals = times[later_indices] - times[earlier_indices]
        period = _find_common_divisor(intervals, column)
        if intervals.min() > _MIN_TICKS_PER_PERIOD * period:  # As for timestamps in seconds with jitter.
            period = _infer_regular_period(intervals, "") or period
        return _count_periods(intervals, period), f"{period:g}"
    calendar_times, unit = _convert_to_calendar_units(
        days, _compute_lower_quartile(days[later_indices] - days[earlier_indices]), column
    )
    intervals = calendar_times[later_indices] - calendar_times[earlier_indices]
    period = _infer_regular_period(intervals, unit) or _find_common_divisor(intervals, column)
    return _count_periods(intervals, period), _format_period(period, unit)


def _count_periods(intervals: np.ndarray, period: float) -> np.ndarray:
    """Return each interval as a whole number of periods, or UNREACHABLE_PERIOD_COUNT if it is not near a valid one."""
    counts = np.round(intervals / period)
    is_linked = (
        (counts > 0)
        & (counts < UNREACHABLE_PERIOD_COUNT)
        & (np.abs(intervals / period - counts) <= _MAX_PERIOD_DEVIATION)
    )
    return np.where(is_linked, counts, UNREACHABLE_PERIOD_COUNT).astype(np.int64)


def _find_common_divisor(intervals: np.ndarray, column: Column) -> float:
    """Return a period of which all `intervals` are multiples. Raise DataError if they are unevenly spaced."""
    if np.all(intervals % 1 == 0):
        return float(np.gcd.reduce(intervals.astype(np.int64))) or 1.0
    period = float(intervals.min())
    if np.abs(intervals / period - np.round(intervals / period)).max() > _ROUNDING_TOLERANCE:
        raise DataError(
            f"the values of {quote_value(column.name)} are not evenly spaced, so a row has no period before it. "
            f"To go by their order, derive rank({column.name}) as the `time`."
        )
    return period


def _compute_lower_quartile(intervals: np.ndarray) -> float:
    """Return a robust period estimate: absent periods lengthen many intervals, and moved dates shorten few."""
    return float(np.quantile(intervals, 0.25, method="nearest"))


def _infer_regular_period(intervals: np.ndarray, unit: str) -> float | None:
    """Return the period that most `intervals` are near multiples of, or None if they are irregular."""
    rough_period = _compute_lower_quartile(intervals)
    if not rough_period:
        return None
    single_period_intervals = intervals[_count_periods(intervals, rough_period) == 1]
    period = float(np.quantile(single_period_intervals, 0.5, method="nearest"))
    months = round(period / _DAYS_PER_MONTH)
    if (
        unit == "day"
        and months
        and abs(single_period_intervals.mean() - months * _DAYS_PER_MONTH) < _MONTH_TOLERANCE_DAYS * months**0.5
    ):
        period = months * _DAYS_PER_MONTH
    is_regular = np.abs(intervals / period - np.maximum(np.round(intervals / period), 1)) <= _REGULARITY_TOLERANCE
    return period if is_regular.mean() >= _MIN_REGULAR_FRACTION else None


def _convert_to_calendar_units(days: np.ndarray, typical_interval: float, column: Column) -> tuple[np.ndarray, str]:
    """Return `days` as whole seconds, business days or days, depending on `typical_interval`, and the unit's name.

    This accounts for daylight saving time, and for markets that close at weekends.
    """
    if typical_interval < _MIN_DAY_LENGTH:
        return np.round(days * 86_400), "second"
    # Counting from the first time keeps each date the same in any time zone.
    whole_days = np.floor(days[0] + 0.5 * column.has_offsets) + np.round(days - days[0])
    dates = whole_days.astype(np.int64).astype("M8[D]")
    if typical_interval < _LONG_WEEKEND_DAYS and (weekmask := _infer_weekmask(dates)):
        return np.busday_count(dates[0], dates, weekmask=weekmask), "weekday"
    return whole_days, "day"


def _infer_weekmask(dates: np.ndarray) -> list[bool] | None:
    """Return seven flags, from Monday, for the business days of `dates`, or None if no weekend can be inferred."""
    if np.is_busday(dates).all():
        return [True] * 5 + [False] * 2
    occurs = np.bincount((dates - np.datetime64("2024-01-01")).astype(np.int64) % 7, minlength=7) > 0  # a Monday
    return occurs.tolist() if 5 <= occurs.sum() < 7 and len(dates) >= _MIN_WEEKS_FOR_WEEKMASK * 5 else None


def _parse_days(numbers: np.ndarray) -> np.ndarray | None:
    """Return the start days of numbers that encode periods shorter than a year. Years are evenly spaced as they are."""
    periods = parse_period_numbers(numbers)
    return None if periods is None or (numbers.max() <= MAX_YEAR and not (numbers % 1).any()) else periods.start_days


def _format_period(period: float, unit: str) -> str:
    """Return a period as text, such as "7 days", using months or years where they are exact."""
    if unit == "day" and period % _DAYS_PER_MONTH == 0:
        period = round(period / _DAYS_PER_MONTH)
        unit = "month"
        if period % 12 == 0:
            period //= 12
            unit = "year"
    return f"{period:g} {unit}{'s' * (period != 1)}"
