"""Result records that describe a dataset and its columns."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

ColumnDtype = Literal["number", "date", "truth", "text"]  # "truth" is boolean.
_MIN_EPOCH_DAY = -719_162  # 0001-01-01, the earliest datetime
_MAX_EPOCH_DAY = 2_932_896.9999  # the end of 9999-12-31, with a margin for rounding


@dataclass(frozen=True)
class PreparationStage:
    """The row counts before and after one step of data preparation."""

    name: str
    rows_in: int
    rows_out: int


@dataclass(frozen=True)
class ColumnProfile:
    """Descriptive statistics of one column."""

    name: str
    kind: ColumnDtype
    gaps: int  # The number of missing values.
    levels: int | None = None
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class DatasetProfile:
    """The row counts, notes and column statistics of a prepared dataset."""

    rows_read: int
    rows: int
    dropped: dict[str, int]
    notes: list[str]
    alerts: list[str]
    checksums: dict[str, str]
    columns: list[ColumnProfile]
    stages: list[PreparationStage]
    console_notes: list[str]


def format_date(days: float) -> str:
    """Format `days` since 1970-01-01 as an ISO date, with the time unless midnight. Out of range, return "day N"."""
    if not _MIN_EPOCH_DAY <= days < _MAX_EPOCH_DAY:
        return f"day {days:g}"
    timestamp = datetime(1970, 1, 1) + timedelta(milliseconds=round(days * 86_400_000))
    return timestamp.isoformat(" ").removesuffix(" 00:00:00")
