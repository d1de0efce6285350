"""Infer the format of a column from its statistics, or describe the ambiguity or invalid cell that prevents this."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fitline.config.column_names import get_column_setting
from fitline.config.dataset import ALL_COLUMNS_WILDCARD, ReadOptions
from fitline.data.parsing.column_statistics import (
    BOOLEAN_FORMAT,
    DAY_FIRST_FORMAT,
    DECIMAL_POINT_FORMAT,
    DIGIT_CODE_FORMAT,
    HOURS_MINUTES_FORMAT,
    LONG_CODE_PATTERN,
    MINUTES_SECONDS_FORMAT,
    SERIAL_DATE_FORMAT,
    TEXT_FORMAT,
    YEAR_FIRST_FORMAT,
    CellFormat,
    CellPattern,
    ColumnStatistics,
    SourceCell,
)
from fitline.data.parsing.dates import find_first_year
from fitline.data.parsing.numbers import SAFE_AFFIXES
from fitline.errors import quote_value

_MAX_AFFIXED_LEVELS = 5  # More distinct numbers with one unit are measurements, not levels.
_MAX_BAND_COUNT = 20  # More distinct values in a column with a range are counts, not bands.


@dataclass(frozen=True)
class InferenceContext:
    """The information about a column that does not come from its own cells."""

    column_name: str
    settings: ReadOptions
    declared_dtype: str | None  # The entry under `types`, or "category" if the file format declares that.
    decimal_mark: str | None  # The decimal mark of the other columns.
    point_may_group_thousands: bool  # Whether the file suggests that a point may be a thousands separator.
    is_quoted: bool
    row_ranges: Mapping[str, tuple[int, int]]  # The numbers of the first and last data row, by file name.


@dataclass(frozen=True)
class InferredType:
    """The format chosen for a column. `problem` is the error message to raise if the column is used."""

    cell_format: CellFormat
    problem: str | None = None
    bare_na_problem: str | None = None  # Reported if the other levels do not show what NA means.


def infer_decimal_mark(column_statistics: list[ColumnStatistics]) -> str | None:
    """Return the decimal mark on which all unambiguous columns agree, or None."""
    marks = set()
    for statistics in column_statistics:
        matching_marks = {
            cell_format.notation
            for cell_format in statistics.match_counts
            if cell_format.notation in (".", ",") and not statistics.get_first_mismatch(cell_format)
        }
        if len(matching_marks) == 1 and statistics.value_count and statistics.has_decimal_mark:
            marks |= matching_marks
    return marks.pop() if len(marks) == 1 else None


def infer_column_type(statistics: ColumnStatistics, context: InferenceContext) -> InferredType:
    """Choose the format that parses every cell of a column, or else text.

    The result has a `problem` if the choice is ambiguous, or if a mostly numeric or date column has an invalid cell.
    """
    if context.declared_dtype == "category":
        return InferredType(TEXT_FORMAT)
    if statistics.first_code_cell and context.declared_dtype is None and not statistics.has_decimal_mark:
        if len(statistics.extreme_lengths) == 1 or re.match(LONG_CODE_PATTERN, statistics.first_code_cell.text):
            return InferredType(DIGIT_CODE_FORMAT)
        types_setting = _format_types_setting(context, "text")
        advice = f"Set {types_setting} if the values are names, or `number` there if they are amounts."
        return _make_problem_type(statistics.first_code_cell, context, f"starts with a zero, as a code does. {advice}")
    if context.declared_dtype == "text":
        return _infer_text_type(statistics, context)
    if statistics.first_cell is None:
        return InferredType(SERIAL_DATE_FORMAT if context.declared_dtype == "date" else DECIMAL_POINT_FORMAT)
    cell_formats = sorted(
        cell_format for cell_format in statistics.match_counts if _is_format_allowed(cell_format, statistics, context)
    )
    matching_formats = [cell_format for cell_format in cell_formats if not statistics.get_first_mismatch(cell_format)]
    if matching_formats:
        return _choose_century(_choose_format(matching_formats, statistics, context), statistics, context)
    best_format = max(
        cell_formats,
        key=lambda cell_format: (statistics.match_counts[cell_format], cell_format == DECIMAL_POINT_FORMAT),
        default=None,
    )
    if context.declared_dtype or (
        best_format
        and _matches_most_cells(best_format, statistics)
        and not _are_category_levels(best_format, statistics)
    ):
        return _report_invalid_cell(best_format or CellFormat(str(context.declared_dtype)), statistics, context)
    return _infer_text_type(statistics, context)


def _is_format_allowed(cell_format: CellFormat, statistics: ColumnStatistics, context: InferenceContext) -> bool:
    """Return whether `cell_format` is a candidate under the declared dtype and the `decimal` and `dates` settings."""
    configured_notation = {"number": context.settings.decimal, "date": context.settings.dates}.get(cell_format.dtype)
    if context.declared_dtype not in (None, cell_format.dtype):
        return False
    if cell_format in (SERIAL_DATE_FORMAT, HOURS_MINUTES_FORMAT, MINUTES_SECONDS_FORMAT):
        return True
    if cell_format == BOOLEAN_FORMAT:
        # A column of just yes and no keeps those names for its levels.
        words = {spelling.lower() for spelling in statistics.boolean_spellings}
        has_mixed_spellings = (
            words & {"yes", "no"}
            and len(statistics.boolean_spellings) > 2
            and not statistics.get_first_mismatch(BOOLEAN_FORMAT)
        )
        return bool(words & {"true", "false"} or has_mixed_spellings)
    if (
        cell_format == YEAR_FIRST_FORMAT
        and configured_notation is None
        and statistics.first_cell
        and not re.match(r"\d\d-", statistics.first_cell.text)
    ):
        # With slashes the year rarely comes first, so that order requires the `dates` setting.
        return False
    # A setting resolves only ambiguous columns. It is ignored if its format does not parse every cell.
    return configured_notation in (None, cell_format.notation) or bool(
        statistics.get_first_mismatch(cell_format._replace(notation=str(configured_notation)))
    )


def _matches_most_cells(cell_format: CellFormat, statistics: ColumnStatistics) -> bool:
    """Return whether `cell_format` parses at least half of the column. Cells such as <0.5 count as plain numbers."""
    match_fraction = statistics.compute_match_fraction(cell_format)
    if cell_format.dtype == "number" and not cell_format.affix and statistics.match_counts[cell_format]:
        match_fraction = max(match_fraction, statistics.number_like_count / statistics.value_count)
    return match_fraction > 0.5 if cell_format.affix else match_fraction >= 0.5


def _are_category_levels(cell_format: CellFormat, statistics: ColumnStatistics) -> bool:
    """Return whether number-like cells are really categories, as in 2WD, 4WD and AWD, or in 1, 2 and 3+."""
    if cell_format.affix and cell_format.affix not in SAFE_AFFIXES:
        return statistics.distinct_match_counts[cell_format] <= _MAX_AFFIXED_LEVELS and not statistics.has_decimal_mark
    return (
        CellPattern.RANGE in statistics.observed_patterns
        and statistics.distinct_count <= _MAX_BAND_COUNT
        and not statistics.has_decimal_mark
    )


def _choose_format(
    matching_formats: list[CellFormat], statistics: ColumnStatistics, context: InferenceContext
) -> InferredType:
    """Choose among formats that each parse every cell, or report a problem if the values or unit are ambiguous."""
    matching_formats = [cell_format for cell_format in matching_formats if not cell_format.affix] or matching_formats
    cell_format = matching_formats[-1]
    if cell_format.affix and cell_format.affix not in SAFE_AFFIXES and context.declared_dtype is None:
        assert statistics.first_cell
        return _make_problem_type(
            statistics.first_cell,
            context,
            f"is a number with a unit. Set {_format_types_setting(context, 'number')} "
            f"to drop {quote_value(cell_format.affix)}, "
            "or `text` there to use the values as categories.",
        )
    ambiguous_cell = statistics.ambiguous_cells.get(cell_format.dtype)
    if cell_format == MINUTES_SECONDS_FORMAT:
        if not {CellPattern.TWO_PARTS, CellPattern.THREE_PARTS} <= statistics.observed_patterns:
            return InferredType(HOURS_MINUTES_FORMAT)
        if CellPattern.INVALID_TIME_OF_DAY in statistics.observed_patterns:
            return InferredType(MINUTES_SECONDS_FORMAT)
        assert statistics.first_cell
        description = "is among times that could be hours and minutes, or minutes and seconds. Write all as h:mm:ss."
        return _make_problem_type(statistics.first_cell, context, description)
    if len(matching_formats) == 1 or ambiguous_cell is None:
        return InferredType(cell_format)
    if cell_format.dtype == "date":
        if "." in ambiguous_cell.text[:3] and DAY_FIRST_FORMAT in matching_formats:
            return InferredType(DAY_FIRST_FORMAT)  # No locale writes the month first with dots.
        settings = " or ".join(f"`dates: {option.notation}`" for option in matching_formats)
        return _make_problem_type(ambiguous_cell, context, f"could be more than one date. Set {settings}.")
    if (
        context.decimal_mark
        or cell_format.affix in ("$", "£")
        or ("," not in ambiguous_cell.text and not context.point_may_group_thousands)
    ):
        return InferredType(cell_format._replace(notation=context.decimal_mark or "."))
    advice = 'Set `decimal: "."` or `decimal: ","`.'
    return _make_problem_type(ambiguous_cell, context, f"could have a thousands mark or a decimal mark. {advice}")


def _choose_century(
    inferred_type: InferredType, statistics: ColumnStatistics, context: InferenceContext
) -> InferredType:
    """Return `inferred_type` with the century for its two-digit years, or a problem if they span a whole century."""
    two_digit_years = statistics.two_digit_years.get(inferred_type.cell_format)
    if not two_digit_years:
        return inferred_type
    if first_year := find_first_year(two_digit_years):
        return InferredType(inferred_type.cell_format._replace(first_year=first_year))
    assert statistics.first_cell
    description = "is among two-digit years that span a century, so no century can be chosen. Write four-digit years."
    return _make_problem_type(statistics.first_cell, context, description)


def _report_invalid_cell(
    cell_format: CellFormat, statistics: ColumnStatistics, context: InferenceContext
) -> InferredType:
    """Return a text type whose problem names the first cell that `cell_format` cannot parse, with advice."""
    cell = statistics.get_first_mismatch(cell_format)
    assert cell
    expected = "TRUE or FALSE" if cell_format.dtype == "truth" else f"a {cell_format.dtype}"
    unit_suffix = f" in {cell_format.affix}" if cell_format.affix else ""
    advice = (
        "Correct it, list it under `missing` if it means a missing value, "
        f"or set {_format_types_setting(context, 'text')} for categories."
    )
    if not statistics.match_counts[cell_format]:
        return _make_problem_type(cell, context, f"is not {expected} in any supported format.")
    first_row, last_row = context.row_ranges.get(cell.file, (0, 0))  # Unknown until the whole file is read.
    if cell.row == first_row:
        advice += f" If the whole row holds units, set `skip_rows: [{cell.row}]`."
    elif last_row - cell.row < statistics.value_count - statistics.match_counts[cell_format]:
        advice += " If the last rows are notes, set `footer` to their number."
    return _make_problem_type(
        cell, context, f"is not {expected}{unit_suffix}, unlike other cells of the column. {advice}"
    )


def _infer_text_type(statistics: ColumnStatistics, context: InferenceContext) -> InferredType:
    """Return the text type, with a problem if a token such as N/A could be either a missing value or a level."""
    # The meaning of NA is decided later, from the levels. Any other word for a missing value is ambiguous in text.
    cell = min(statistics.missing_token_cells.values(), key=lambda cell: (cell.text == "NA", cell.row), default=None)
    settings = context.settings
    is_missing_configured = (
        settings.global_missing_values is not None
        or get_column_setting(settings.missing_values_by_column, context.column_name) is not None
    )
    if cell is None or is_missing_configured or (context.is_quoted and cell.text == "NA"):
        return InferredType(TEXT_FORMAT)
    as_missing_setting = format_missing_setting(settings, {context.column_name: [cell.text]})
    as_level_setting = format_missing_setting(settings, {context.column_name: []})
    ambiguous_type = _make_problem_type(
        cell,
        context,
        f"could be a missing value or a level. Set {as_missing_setting} if it is missing, "
        f"or {as_level_setting} if it is not.",
    )
    return InferredType(TEXT_FORMAT, bare_na_problem=ambiguous_type.problem) if cell.text == "NA" else ambiguous_type


def format_missing_setting(settings: ReadOptions, added_tokens: Mapping[str, Sequence[str]]) -> str:
    """Return the dataset's `missing` setting as YAML to paste, with the per-column lists `added_tokens` merged in."""

    def format_yaml_scalar(text: str) -> str:
        """Return `text` unchanged if it is a simple word or number, and otherwise quoted."""
        return (
            text
            if re.fullmatch(r"0|-?[1-9][\d.]*(e\+\d+)?|(?!(?i:true|false|null)$)[^\W\d]\w*", text)
            else json.dumps(text, ensure_ascii=False)
        )

    dataset_tokens = (
        {} if settings.global_missing_values is None else {ALL_COLUMNS_WILDCARD: settings.global_missing_values}
    )
    tokens_by_column = {**dataset_tokens, **settings.missing_values_by_column, **added_tokens}
    entries = (
        f"{format_yaml_scalar(name)}: [{', '.join(map(format_yaml_scalar, values))}]"
        for name, values in tokens_by_column.items()
    )
    return f"`missing: {{{', '.join(entries)}}}`"


def _format_types_setting(context: InferenceContext, dtype: str) -> str:
    """Return the `types` setting that declares this column as `dtype`, for an error message."""
    return f"`types: {{{json.dumps(context.column_name, ensure_ascii=False)}: {dtype}}}`"


def _make_problem_type(cell: SourceCell, context: InferenceContext, description: str) -> InferredType:
    """Return a text type whose problem is the location and text of `cell`, followed by `description`."""
    location = f"{cell.file}, row {cell.row}, column {quote_value(context.column_name)}"
    return InferredType(TEXT_FORMAT, f"{location}: {quote_value(cell.text)} {description}")
