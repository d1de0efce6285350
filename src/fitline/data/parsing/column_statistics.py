"""Accumulate statistics, block by block, on which cell formats parse the cells of a column."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.data.parsing.dates import (
    DATE_LIKE_PATTERN,
    DATE_ORDERS,
    DEFAULT_FIRST_YEAR,
    DURATION_LIKE_PATTERN,
    convert_numeric_dates,
    find_two_digit_years,
    parse_dates,
    parse_days,
    parse_durations,
    strip_time_of_day,
)
from fitline.data.parsing.level_names import NUMERIC_RANGE_PATTERN
from fitline.data.parsing.numbers import NUMERIC_CELL_MARKER, find_most_common_affix, parse_numbers
from fitline.data.store import RowLocation

# Tokens that mean a missing value among numbers and dates, unless the dataset has its own `missing` list.
DEFAULT_MISSING_TOKENS = [
    *("NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null"),
    *(".", "..", "...", "…", "--", "---"),
]
BOOLEAN_VALUES = frozendict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), 1.0) | frozendict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), 0.0
)
LONG_CODE_PATTERN = r"^\d{16,}$"  # These would lose digits as floats.
CODE_PATTERN = rf"^0\d+$|{LONG_CODE_PATTERN}"
QUOTED_NA = "NA\ue000"  # Readers replace a quoted "NA", which is text, with this.
_FORMAT_PROBES = [
    pl.first().str.contains(pattern).any().alias(name)
    for name, pattern in {
        "truths": "(?i)^(true|false|t|f|yes|no|y|n|0|1)$",
        "numbers": r"^([A-Z]{0,2}\$|[A-Z]{3})?[-+−–(.,$€£¥₹ŁЈ ]*\d",
        "durations": DURATION_LIKE_PATTERN,
        "dates": DATE_LIKE_PATTERN,
        "short years": r"^\d\d[-/.]\d\d?[-/.]\d\d?\b",
    }.items()
]
_MAX_TRACKED_LEVELS = 100
_CONCLUSIVE_DISTINCT_COUNT = 2000  # Beyond this, formats that matched no cell are not tried again.
_YEAR_DIGITS = 4
_MIN_COMMON_FORMAT_FRACTION = 1 / 3  # A format that matches this many cells does not match by chance.
_FRACTION_SAMPLE_SIZE = 200  # A fraction nearly always occurs this early, which saves a pass over the rest.
_MIN_LONG_CODE = 1e15  # The smallest number that LONG_CODE_PATTERN matches.


class CellFormat(NamedTuple):
    """One way to parse cells: a dtype, a notation, and any unit or currency sign."""

    dtype: str
    notation: str = ""  # The decimal mark, the time notation, or the order of day and month.
    affix: str = ""
    first_year: int = DEFAULT_FIRST_YEAR  # The start of the century in which two-digit years fall.

    def parse(self, cells: pl.Series) -> pl.Series:
        """Return `cells` as floats, with null where a cell does not match this format.

        Dates become days since 1970, durations become hours, and booleans become 0 or 1.
        """
        if self in (HOURS_MINUTES_FORMAT, MINUTES_SECONDS_FORMAT):
            return parse_durations(cells, short_is_minutes=self == MINUTES_SECONDS_FORMAT)
        if self.dtype == "number":
            return parse_numbers(cells, self.notation, self.affix)
        if self.dtype == "truth":
            return (
                cells.str.strip_prefix(NUMERIC_CELL_MARKER)
                .str.to_lowercase()
                .replace_strict(BOOLEAN_VALUES, default=None, return_dtype=pl.Float64)
            )
        if self.notation == "serial":
            return convert_numeric_dates(parse_numbers(cells, "."))
        return parse_dates(cells, self.notation, first_year=self.first_year)


DECIMAL_POINT_FORMAT = CellFormat("number", ".")
DECIMAL_COMMA_FORMAT = CellFormat("number", ",")
HOURS_MINUTES_FORMAT = CellFormat("number", "h:mm")
MINUTES_SECONDS_FORMAT = CellFormat("number", "m:ss")
DAY_FIRST_FORMAT, MONTH_FIRST_FORMAT, YEAR_FIRST_FORMAT = (CellFormat("date", order) for order in DATE_ORDERS)
BOOLEAN_FORMAT = CellFormat("truth")
SERIAL_DATE_FORMAT = CellFormat("date", "serial")
TEXT_FORMAT = CellFormat("text")
DIGIT_CODE_FORMAT = CellFormat("text", "codes")  # Digit strings that are identifiers, such as postal codes.


class CellPattern(Enum):
    """A regular expression whose occurrence in any cell of a column affects type inference."""

    RANGE = f"{NUMERIC_RANGE_PATTERN}$"
    THREE_PARTS = r":\d\d:"
    TWO_PARTS = r"^[^:]*:[^:]*$"
    INVALID_TIME_OF_DAY = r"^(2[4-9]|[3-9]\d|\d{3,}):\d\d$|^\d+:\d\d\.\d+$"


class SourceCell(NamedTuple):
    """The text of a cell and its location, for error messages."""

    file: str
    row: int
    text: str


@dataclass
class ColumnStatistics:
    """The evidence from which a column's format is inferred. Adding two instances merges consecutive blocks."""

    value_count: int = 0  # Excludes missing values.
    distinct_count: int = 0
    match_counts: Counter[CellFormat] = field(default_factory=Counter)
    distinct_match_counts: Counter[CellFormat] = field(default_factory=Counter)
    first_cell: SourceCell | None = None
    first_mismatches: dict[CellFormat, SourceCell] = field(
        default_factory=dict
    )  # The first cell that each format fails to parse.
    ambiguous_cells: dict[str, SourceCell] = field(
        default_factory=dict
    )  # By dtype, the first cell on which formats disagree.
    missing_token_cells: dict[str, SourceCell] = field(
        default_factory=dict
    )  # The first cell with each missing-value token.
    number_like_count: int = 0  # Counts numbers, and cells such as <0.5 or #DIV/0!.
    has_decimal_mark: bool = False  # Whether any cell has a point or a comma.
    has_digitless_cell: bool = False  # Whether any cell has no digit.
    observed_patterns: frozenset[CellPattern] = frozenset()
    boolean_spellings: frozenset[str] = frozenset()  # The observed spellings of true and false.
    first_code_cell: SourceCell | None = None  # The first cell that matches CODE_PATTERN.
    extreme_lengths: frozenset[int] = frozenset()  # Minimum and maximum cell lengths, if all are integers.
    levels: frozenset[str] = frozenset()  # Values of blocks with few distinct values and no matching format.
    two_digit_years: dict[CellFormat, frozenset[int]] = field(default_factory=dict)

    def __add__(self, later: ColumnStatistics) -> ColumnStatistics:
        cell_formats = {*self.match_counts, *later.match_counts}
        mismatches = {
            cell_format: self.get_first_mismatch(cell_format) or later.get_first_mismatch(cell_format)
            for cell_format in cell_formats
        }
        return ColumnStatistics(
            self.value_count + later.value_count,
            self.distinct_count + later.distinct_count,
            self.match_counts + later.match_counts,
            self.distinct_match_counts + later.distinct_match_counts,
            self.first_cell or later.first_cell,
            {cell_format: cell for cell_format, cell in mismatches.items() if cell},
            later.ambiguous_cells | self.ambiguous_cells,
            later.missing_token_cells | self.missing_token_cells,
            self.number_like_count + later.number_like_count,
            self.has_decimal_mark or later.has_decimal_mark,
            self.has_digitless_cell or later.has_digitless_cell,
            self.observed_patterns | later.observed_patterns,
            self.boolean_spellings | later.boolean_spellings,
            self.first_code_cell or later.first_code_cell,
            self.extreme_lengths | later.extreme_lengths,
            self.levels | later.levels,
            {
                cell_format: self.two_digit_years.get(cell_format, frozenset())
                | later.two_digit_years.get(cell_format, frozenset())
                for cell_format in {*self.two_digit_years, *later.two_digit_years}
            },
        )

    @property
    def may_be_codes(self) -> bool:
        """Whether a code was seen, or all cells are integers of one length above 4, so that one may yet follow."""
        return self.first_code_cell is not None or (
            len(self.extreme_lengths) == 1 and min(self.extreme_lengths) > _YEAR_DIGITS
        )

    @property
    def is_conclusively_text(self) -> bool:
        """Whether so many distinct cells matched no format that none is tried again. This makes IDs cheap to read."""
        return self.distinct_count > _CONCLUSIVE_DISTINCT_COUNT and not self.match_counts

    @property
    def is_conclusively_date(self) -> bool:
        """Whether so many distinct cells matched only date formats that no other format is tried again."""
        return self.distinct_count > _CONCLUSIVE_DISTINCT_COUNT and {
            cell_format.dtype for cell_format in self.match_counts
        } == {"date"}

    @property
    def is_conclusively_text_date(self) -> bool:
        """Whether the column conclusively holds dates that are written as text, not as serial numbers."""
        return self.is_conclusively_date and SERIAL_DATE_FORMAT not in self.match_counts

    @property
    def has_mixed_formats(self) -> bool:
        """Whether some format matches a third of the cells, none matches all, and no cell is a range such as 3+."""
        is_common = any(
            self.compute_match_fraction(cell_format) >= _MIN_COMMON_FORMAT_FRACTION for cell_format in self.match_counts
        )
        return (
            is_common
            and all(map(self.get_first_mismatch, self.match_counts))
            and CellPattern.RANGE not in self.observed_patterns
        )

    def compute_match_fraction(self, cell_format: CellFormat) -> float:
        """Return the fraction that `cell_format` parses: of all values or of the distinct ones, whichever is larger."""
        return max(
            self.match_counts[cell_format] / self.value_count,
            self.distinct_match_counts[cell_format] / self.distinct_count,
        )

    def get_first_mismatch(self, cell_format: CellFormat) -> SourceCell | None:
        """Return the first cell that `cell_format` fails to parse, or None if it parses every cell."""
        return (
            None
            if self.match_counts[cell_format] == self.value_count
            else self.first_mismatches.get(cell_format, self.first_cell)
        )


def compute_number_statistics(
    file_names: list[str], row_numbers: np.ndarray, numbers: np.ndarray, cells: pl.Series, as_text: bool
) -> ColumnStatistics:
    """Return the statistics of one block of `cells` that were already parsed as the plain `numbers`.

    The cells are evidence for a decimal mark only if `as_text` says that the file stores them as text.
    """
    is_present = ~np.isnan(numbers)
    value_count = int(np.count_nonzero(is_present))
    index = is_present.argmax()
    first_cell = (
        SourceCell(*RowLocation.from_row_number(file_names, row_numbers[index]), f"{numbers[index]:g}")
        if value_count
        else None
    )
    match_counts = Counter({DECIMAL_POINT_FORMAT: value_count})
    leading_numbers = numbers[index : index + _FRACTION_SAMPLE_SIZE]
    has_fractions = bool((leading_numbers % 1 > 0).any())
    if not has_fractions:
        match_counts[DECIMAL_COMMA_FORMAT] = 0 if (numbers % 1 > 0).any() else value_count
        match_counts[BOOLEAN_FORMAT] = (
            int(np.count_nonzero((numbers == 0) | (numbers == 1))) if leading_numbers[0] in (0, 1) else 0
        )
    statistics = ColumnStatistics(
        value_count,
        value_count,
        +match_counts,
        +match_counts,
        first_cell,
        number_like_count=value_count,
        has_decimal_mark=has_fractions and as_text,
    )
    if (
        match_counts[DECIMAL_COMMA_FORMAT]
        and not cells.dtype.is_float()
        and (cells.dtype == pl.String or np.nanmax(numbers) >= _MIN_LONG_CODE)
    ):
        _record_code_evidence(
            statistics, file_names, row_numbers, cells.cast(pl.String).set(pl.Series(~is_present), None)
        )
    return statistics


def _record_code_evidence(
    statistics: ColumnStatistics, file_names: list[str], row_numbers: np.ndarray | pl.Series, cells: pl.Series
) -> None:
    """Store in `statistics` the extreme cell lengths, and the first cell with a leading zero or over 15 digits."""
    lengths = cells.str.len_bytes().drop_nulls().to_numpy()
    statistics.extreme_lengths = frozenset({int(lengths.min()), int(lengths.max())})
    if lengths.max() <= 1:
        return
    code_indices = cells.str.contains(CODE_PATTERN).arg_true()
    if len(code_indices):
        statistics.first_code_cell = SourceCell(
            *RowLocation.from_row_number(file_names, row_numbers[code_indices[0]]), cells[code_indices[0]]
        )


def compute_timestamp_statistics(cells: pl.Series, previous_statistics: ColumnStatistics) -> ColumnStatistics:
    """Return the statistics of a block of ISO timestamps, which match every format that earlier blocks matched."""
    match_counts = Counter(dict.fromkeys(previous_statistics.match_counts, cells.count()))
    return ColumnStatistics(cells.count(), cells.count(), match_counts, match_counts)


def compute_text_statistics(
    file_names: list[str],
    row_numbers: pl.Series,
    cells: pl.Series,
    missing_tokens: list[str],
    is_declared_date: bool,
    previous_statistics: ColumnStatistics,
) -> ColumnStatistics:
    """Try each plausible format on one block of text `cells`, and return the statistics of that block.

    `previous_statistics` covers the earlier blocks, and is used to skip formats that are ruled out.
    `is_declared_date` also tries serial numbers as dates.
    """

    def locate_cell(text: str) -> SourceCell:
        """Return the first cell of the block that equals `text`, with its file and row."""
        index = 0 if cells[0] == text else int(cells.index_of(text) or 0)
        return SourceCell(
            *RowLocation.from_row_number(file_names, row_numbers[index]), text.removeprefix(NUMERIC_CELL_MARKER)
        )

    if previous_statistics.levels and previous_statistics.levels.issuperset(cells.unique().drop_nulls()):
        return ColumnStatistics(cells.count())
    statistics = ColumnStatistics()
    present_cells = cells.drop_nulls()
    is_missing = present_cells.is_in([*missing_tokens, *(NUMERIC_CELL_MARKER + token for token in missing_tokens)])
    if is_missing.any():
        unquoted = present_cells.filter(is_missing & (present_cells != QUOTED_NA))
        statistics.missing_token_cells = {token: locate_cell(token) for token in unquoted.unique(maintain_order=True)}
        present_cells = present_cells.filter(~is_missing)
    if present_cells.is_empty():
        return statistics
    statistics.value_count = len(present_cells)
    statistics.distinct_count = len(present_cells)
    statistics.first_cell = locate_cell(present_cells[0])
    if previous_statistics.is_conclusively_text:
        return statistics
    # Timestamps rarely repeat, but those of one day match the same formats, so only each day's first is parsed.
    keyed_cells = pl.DataFrame(
        {
            "cell": present_cells,
            "kind": strip_time_of_day(present_cells)
            if previous_statistics.is_conclusively_text_date
            else present_cells,
        }
    )
    _, values, value_counts = (
        keyed_cells.group_by("kind", maintain_order=True).agg(pl.first("cell"), pl.len()).get_columns()
    )
    statistics.distinct_count = len(values)
    levels = frozenset(values.to_list() if len(values) <= _MAX_TRACKED_LEVELS else [])
    if levels and levels <= previous_statistics.levels:
        return statistics
    unmarked_values = values.str.strip_prefix(NUMERIC_CELL_MARKER)
    cell_formats = list(previous_statistics.match_counts)
    if not previous_statistics.is_conclusively_date:
        cell_formats = [*_list_candidate_formats(unmarked_values), *([SERIAL_DATE_FORMAT] if is_declared_date else [])]
        _record_spelling_evidence(statistics, values, unmarked_values, value_counts, BOOLEAN_FORMAT in cell_formats)
        if statistics.number_like_count and not statistics.has_decimal_mark:
            _record_code_evidence(statistics, file_names, row_numbers, cells.set(cells.is_in(missing_tokens), None))
    first_parses: dict[tuple[str, str], pl.Series] = {}
    # The time of day is slow to parse, and does not depend on the date order.
    days = (
        strip_time_of_day(values)
        if any(cell_format.notation in DATE_ORDERS for cell_format in cell_formats)
        else values
    )
    for cell_format in cell_formats:
        parsed = (
            parse_days(days, cell_format.notation) if cell_format.notation in DATE_ORDERS else cell_format.parse(values)
        )
        if cell_format.notation in DATE_ORDERS:
            statistics.two_digit_years[cell_format] = find_two_digit_years(days, parsed)
        is_match = parsed.is_not_null()
        statistics.match_counts[cell_format] = int(value_counts.filter(is_match).sum())
        statistics.distinct_match_counts[cell_format] = int(is_match.sum())
        if not is_match.all():
            statistics.first_mismatches[cell_format] = locate_cell(values.filter(~is_match)[0])
        ambiguous_values = values.filter(
            parsed != first_parses.setdefault((cell_format.dtype, cell_format.affix), parsed)
        )
        if len(ambiguous_values):
            statistics.ambiguous_cells.setdefault(cell_format.dtype, locate_cell(ambiguous_values[0]))
    statistics.levels = frozenset() if +statistics.match_counts or statistics.number_like_count else levels
    return statistics


def _record_spelling_evidence(
    statistics: ColumnStatistics,
    values: pl.Series,
    unmarked_values: pl.Series,
    value_counts: pl.Series,
    has_booleans: bool,
) -> None:
    """Store in `statistics` the number-like count, decimal marks, boolean spellings and patterns of `values`."""
    statistics.number_like_count = int(
        value_counts.filter(unmarked_values.str.contains(r"^([<>≤≥~≈=] ?)*[-+]?\.?\d|^#[A-Z/0]+[!?]$")).sum()
    )
    statistics.has_decimal_mark = values.str.contains(f"^[^{NUMERIC_CELL_MARKER}]*[.,]").any()
    statistics.has_digitless_cell = (
        statistics.number_like_count < statistics.value_count and not unmarked_values.str.contains(r"\d").all()
    )
    if has_booleans:
        statistics.boolean_spellings = frozenset(
            unmarked_values.filter(BOOLEAN_FORMAT.parse(unmarked_values).is_not_null())
        )
    if statistics.number_like_count == statistics.value_count:
        statistics.observed_patterns = frozenset(
            pattern for pattern in CellPattern if unmarked_values.str.contains(pattern.value).any()
        )


def _list_candidate_formats(values: pl.Series) -> list[CellFormat]:
    """Return the formats that are worth trying, because at least one of `values` resembles them."""
    has_booleans, has_numbers, has_durations, has_dates, has_short_years = (
        values.to_frame().select(_FORMAT_PROBES).row(0)
    )
    cell_formats = [BOOLEAN_FORMAT] if has_booleans else []
    if has_numbers:
        cell_formats += [DECIMAL_POINT_FORMAT, DECIMAL_COMMA_FORMAT]
        if affix := find_most_common_affix(values):
            cell_formats += [DECIMAL_POINT_FORMAT._replace(affix=affix), DECIMAL_COMMA_FORMAT._replace(affix=affix)]
    if has_durations:
        cell_formats += [HOURS_MINUTES_FORMAT, MINUTES_SECONDS_FORMAT]
    if has_dates:
        cell_formats += [DAY_FIRST_FORMAT, MONTH_FIRST_FORMAT, *([YEAR_FIRST_FORMAT] if has_short_years else [])]
    return cell_formats
