"""The values of a time column as intervals, so that two time columns can be compared."""

from dataclasses import dataclass

import numpy as np

from fitline.data.parsing.periods import Resolution, infer_resolution, parse_period_numbers
from fitline.data.table import Column

_MILLISECONDS_PER_DAY = 86_400_000


@dataclass(frozen=True)
class Times:
    """Both arrays have the shape (rows,), and count days since 1970-01-01, with NaN for a missing value."""

    local_days: np.ndarray  # Local times, as written in the file.
    utc_days: np.ndarray | None  # None without a time zone
    resolution: Resolution


def parse_times(column: Column, values: np.ndarray, local_values: np.ndarray) -> Times | None:
    """Return the intervals that a column's `values` stand for, or None unless they are dates or period codes."""
    if column.dtype not in ("date", "number"):
        return None
    distinct_values = np.unique(local_values[~np.isnan(local_values)])
    if column.dtype == "date":
        resolution = infer_resolution(distinct_values, column.spelled_resolution)
        return Times(local_values, values if column.has_time_zone else None, resolution)
    periods = parse_period_numbers(distinct_values) if len(distinct_values) else None
    # A code such as 202037 does not say on which day its week starts: Monday in ISO, Sunday in epidemiology.
    if periods is None or periods.resolution is Resolution.WEEK:
        return None
    # NaN sorts last, and so selects the appended NaN.
    start_days = np.append(periods.start_days, np.nan)[np.searchsorted(distinct_values, values)]
    return Times(start_days, None, periods.resolution)


def convert_to_common_clock(first: Times, second: Times) -> tuple[np.ndarray, np.ndarray]:
    """Return both columns as days on one clock.

    Times are compared as written, unless both columns have a time zone and one holds instants. The instants are then
    converted to the zone of the other column's periods, or to UTC if that column holds instants too.
    """
    if (
        first.utc_days is None
        or second.utc_days is None
        or Resolution.INSTANT not in (first.resolution, second.resolution)
    ):
        return first.local_days, second.local_days
    if first.resolution is second.resolution:
        return first.utc_days, second.utc_days
    if first.resolution is Resolution.INSTANT:
        return _convert_to_zone(first.utc_days, second.utc_days, second.local_days), second.local_days
    return first.local_days, _convert_to_zone(second.utc_days, first.utc_days, first.local_days)


def _convert_to_zone(utc_days: np.ndarray, zone_utc_days: np.ndarray, zone_local_days: np.ndarray) -> np.ndarray:
    """Return `utc_days` plus the UTC offset of the latest earlier time among `zone_utc_days`."""
    known_days, indices = np.unique(zone_utc_days, return_index=True)
    offsets = zone_local_days[indices] - known_days
    known_count = np.count_nonzero(~np.isnan(known_days))
    latest_indices = np.clip(np.searchsorted(known_days, utc_days, side="right") - 1, 0, known_count - 1)
    return np.round((utc_days + offsets[latest_indices]) * _MILLISECONDS_PER_DAY) / _MILLISECONDS_PER_DAY
