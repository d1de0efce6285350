"""The schema of summary.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NumericStatistics:
    mean: float
    sd: float | None
    quartiles: list[float]


@dataclass(frozen=True)
class LevelFrequency:
    count: int
    share: float


@dataclass(frozen=True)
class SummaryRow:
    """The statistics of a numeric column, or of one level of a category."""

    level: str | None
    figures: Sequence[
        NumericStatistics | LevelFrequency | None
    ]  # One entry for each group, and a last one for all rows.
    standardised_difference: float | None


@dataclass(frozen=True)
class Characteristic:
    name: str
    kind: Literal["symmetric", "skewed", "date", "category"]
    lines: list[SummaryRow]
    gaps: list[int]  # The numbers of missing values.


@dataclass(frozen=True)
class SampleSummaryRecord:
    by: str | None
    by_is_text: bool
    groups: list[str]
    sizes: list[int]  # The size of each group, and last the total.
    dropped: dict[str, int]  # by reason
    weighted: bool
    entities: int | None  # The number of entities, if the rows are repeated observations.
    characteristics: list[Characteristic]
