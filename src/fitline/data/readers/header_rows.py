"""Detect headers of several rows: attribute rows below the column names, and the headers of survey exports."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest

from fitline.config.column_names import get_column_setting
from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.column_statistics import DEFAULT_MISSING_TOKENS
from fitline.data.parsing.dates import DATE_LIKE_PATTERN
from fitline.errors import AmbiguousDataError, format_list, quote_value

_PERIOD = re.compile(rf"{DATE_LIKE_PATTERN}|^(1[5-9]|2[01])\d\d(\d\d){{0,2}}$")
_NUMBER = re.compile(r"[-+−(<>$€£ ]*[.,]?\d[\d.,'\s+eE-]*[%)€]?")
_PERIOD_OR_NUMBER = re.compile(f"{_PERIOD.pattern}|{_NUMBER.pattern}$")
_MAX_ATTRIBUTE_ROWS = 40
_EXAMINED_ROW_COUNT = 100
_IMPORT_ID = re.compile(r"""\{\s*["']ImportId["']\s*:""")
_QUALTRICS_NAME = re.compile(r"(?i)(Q|QID|V)\d+([._#].*)?|(Start|End|Recorded)Date|ResponseId|Duration \(in seconds\)")
# A letter comes first, unless a question is numbered. So 12 kg, 18-24 and a date are answers.
_QUESTION_TEXT = re.compile(r"(?s)\W*[^\W\d].*|\d.*\?.*|\d[\w.]*[.):] .*")
_RESPONDENT_ID_NAME = re.compile(r"(?i)(respondent|collector)[ _]?id")
_OPEN_ENDED = "Open-Ended Response"
_SINGLE_PART_LABELS = ("Response", _OPEN_ENDED)  # The second-row labels of a question without parts.
_MIN_SURVEY_INDICATORS = 2  # A first data row may match one indicator by chance.


def reject_attribute_rows(
    file_name: str, names: list[str], rows: Mapping[int, list[str]], dataset: DatasetConfig
) -> None:
    """Raise AmbiguousDataError if rows below the header describe the columns (units, for example) and are not
    skipped.

    `rows` are the first non-empty rows below the header, by their row number in the file. One error lists all
    attribute rows that are not in `skip_rows`.
    """
    if dataset.footer == 0 or get_column_setting(dataset.types, names[0]) == "text":
        return
    missing_values = {"", *DEFAULT_MISSING_TOKENS, *(dataset.global_missing_values or [])}.union(
        *dataset.missing_values_by_column.values()
    )
    row_numbers = [number for number in rows if number not in dataset.skip_rows][:_EXAMINED_ROW_COUNT]
    cells = [["" if cell in missing_values else cell for cell in rows[number]] for number in row_numbers]
    text_row_count = _count_leading_text_rows(cells)
    first_cells = [row[0] for row in cells]
    # Labels above plain numbers may be data, such as a control dose, unless a row of words opens the block.
    label_count = _count_leading_labels(first_cells, _PERIOD_OR_NUMBER if text_row_count else _PERIOD)
    row_count = max(text_row_count, label_count)
    # A single row of words may be missing-value codes, so it is reported with the column that a regression uses.
    if not 0 < row_count <= _MAX_ATTRIBUTE_ROWS or row_count == text_row_count == 1:
        return
    if row_count == 1 and _has_typical_numbers(cells[0], cells[1:]):
        return  # an observation with an irregular date
    attribute_rows = row_numbers[:row_count]
    labels = format_list((quote_value(row[0]) for row in cells[:row_count] if row[0]), 5)
    skip_setting = f"`skip_rows: {sorted({*dataset.skip_rows, *attribute_rows})}`"
    raise AmbiguousDataError(
        f"{file_name}, row {format_list(attribute_rows, _MAX_ATTRIBUTE_ROWS)}: the cells seem to describe the columns"
        f"{f' ({labels})' if labels else ''}. Set {skip_setting} to leave them out, or `footer: 0` if they are data.",
        skip_setting,
        "footer: 0",
    )


def _has_typical_numbers(row: list[str], other_rows: list[list[str]]) -> bool:
    """Return whether the numbers of `row` vary, and each is within one range's width of its column's range."""
    numbers = {column: number for column, cell in enumerate(row) if (number := _parse_number(cell)) is not None}
    if len(numbers) > 1 and len(set(numbers.values())) == 1:
        return False
    for column, number in numbers.items():
        others = [
            value for other in other_rows if other[column:] and (value := _parse_number(other[column])) is not None
        ]
        if others and not 2 * min(others) - max(others) <= number <= 2 * max(others) - min(others):
            return False
    return True


def _parse_number(cell: str) -> float | None:
    """Return a plain number with a decimal point or comma as a float, or None for any other text."""
    return float(cell.replace(",", ".")) if re.fullmatch(r"-?[0-9]+([.,][0-9]+)?", cell) else None


def _count_leading_labels(first_cells: list[str], value_pattern: re.Pattern[str]) -> int:
    """Return how many leading cells are distinct labels, in a column that otherwise matches `value_pattern`."""
    start = next((index for index, cell in enumerate(first_cells) if value_pattern.match(cell)), 0)
    labels = [cell for cell in first_cells[:start] if cell]
    later_cells = [cell for cell in first_cells[start:] if cell]
    value_count = sum(bool(value_pattern.match(cell)) for cell in later_cells)
    counts = Counter(first_cells)
    are_labels = labels and all(counts[label] == 1 and not _NUMBER.fullmatch(label) for label in labels)
    # The last rows of a short file may be notes.
    return start if are_labels and value_count > max(start, 0.75 * len(later_cells)) else 0


def _count_leading_text_rows(rows: list[list[str]]) -> int:
    """Return how many leading rows have mostly words in the columns that otherwise hold numbers."""
    later_rows = rows[len(rows) // 2 :]
    column_count = min(map(len, later_rows), default=0)
    numeric_columns = [
        column
        for column in range(column_count)
        if 2 * sum(bool(_NUMBER.fullmatch(row[column])) for row in later_rows) > len(later_rows)
    ]
    row_count = 0
    for row in rows[: len(rows) // 2]:
        values = [row[column] for column in numeric_columns if row[column:] and row[column]]
        word_count = sum(not _NUMBER.fullmatch(value) for value in values)
        if 2 * word_count <= len(values):
            break
        row_count += 1
    return row_count


def count_qualtrics_header_rows(names: list[str], rows_below: list[list[str]]) -> int:
    """Return how many of `rows_below` (0, 1 or 2) hold the question text or import IDs of a Qualtrics header."""
    for row_count, row in enumerate(rows_below[:2], 1):
        if 2 * sum(bool(_IMPORT_ID.match(cell)) for cell in row) > sum(map(bool, row)):
            return row_count
    return 1 if _is_question_text_row(names, rows_below[0], rows_below[1:]) else 0


def _is_question_text_row(names: list[str], row: list[str], answer_rows: list[list[str]]) -> bool:
    """Return whether `row` holds survey question text: only words, none repeated in its column of `answer_rows`.

    A cell may be blank, as in a column that was added after the export.
    """
    cells = {
        column_index: cell for column_index, (name, cell) in enumerate(zip(names, row, strict=False)) if name and cell
    }
    if 2 * len(cells) <= sum(map(bool, names)):
        return False
    questions = {
        cell for column_index, cell in cells.items() if "?" in cell or _QUALTRICS_NAME.fullmatch(names[column_index])
    }
    return len(questions) >= _MIN_SURVEY_INDICATORS and all(
        _QUESTION_TEXT.fullmatch(cell)
        and cell not in DEFAULT_MISSING_TOKENS
        and not _occurs_in_column(cell, column_index, answer_rows)
        for column_index, cell in cells.items()
    )


def build_surveymonkey_names(questions: list[str], rows_below: list[list[str]]) -> list[str] | None:
    """Return column names as "question - part" if `rows_below[0]` is a SurveyMonkey row of parts, or else None."""
    pairs = list(zip_longest(questions, rows_below[0], fillvalue=""))
    indicators = [
        part
        for column_index, (question, part) in enumerate(pairs)
        if question
        and (
            part in _SINGLE_PART_LABELS or (not part and (column_index == 0 or _RESPONDENT_ID_NAME.fullmatch(question)))
        )
        and not _occurs_in_column(part, column_index, rows_below[1:])
    ]
    if len(indicators) < _MIN_SURVEY_INDICATORS and _OPEN_ENDED not in indicators:
        return None
    names = []
    current_question = ""
    for question, part in pairs:
        current_question = question or current_question
        names.append(f"{current_question} - {part}" if part and part not in _SINGLE_PART_LABELS else question)
    return names


def _occurs_in_column(cell: str, column_index: int, rows: list[list[str]]) -> bool:
    return any(row[column_index : column_index + 1] == [cell] for row in rows)
