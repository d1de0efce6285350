"""Find the header among the first rows of a file, below any titles and notes.

A wrong guess is always noticed: it gives wrong column names, and the resulting error mentions `header_row`.
"""

import itertools
import re
from dataclasses import dataclass, field

from fitline.config.dataset import DatasetConfig
from fitline.data.readers.header_rows import (
    build_surveymonkey_names,
    count_qualtrics_header_rows,
    reject_attribute_rows,
)
from fitline.errors import AmbiguousDataError, DataError

LAYOUT_SAMPLE_ROWS = 1100  # Exceeds the maximum of `header_row`.
_HEADER_SEARCH_ROWS = 60
_NUMBER_LIKE = re.compile(r"[-+−($€£]*[.,]?\d[\d.,:/'\s+eETZ-]*[%)€]?")
_SHORT_PERIOD = re.compile(r"(19|20)\d\d([-/.]?\d\d?){1,2}|(\d\d?[-/.]){1,2}(19|20)\d\d|(\d\d?/){2}\d\d")
_BODY_SAMPLE_ROWS = 20  # Rows from the middle of the sample, which represent the data rows.


@dataclass(frozen=True)
class HeaderLayout:
    """The column names of a file, the number of rows above its data, and notes on how they were detected."""

    names: list[str]
    rows_above_data: int
    notes: list[str] = field(default_factory=list)


def detect_header_layout(
    file_name: str, rows: list[list[str]], dataset: DatasetConfig, maybe_from_r: bool = False
) -> HeaderLayout:
    """Return the column names and the start of the data, from the first `rows` of a file and the dataset's settings.

    `maybe_from_r` allows an unnamed first column of R row names. Raise AmbiguousDataError if no header is found.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    if not any(map(any, rows)):
        raise DataError(f"{file_name} is empty.")
    if dataset.header_row and dataset.header_row > len(rows):
        raise DataError(f"{file_name} has only {len(rows)} rows, so the header cannot be in row {dataset.header_row}.")
    if dataset.columns and not dataset.header_row:
        row_lengths = {len(row) for row in rows if any(row)}
        if max(row_lengths) < len(dataset.columns):
            raise DataError(
                f"`columns` has {len(dataset.columns)} names, but {file_name} has {max(row_lengths)} columns."
            )
        return HeaderLayout(dataset.columns, 0)
    header_row_index = dataset.header_row - 1 if dataset.header_row else _find_header_after_comments(rows)
    # The lower rows of a survey's header may look more like names than its first does.
    for top_index in [dataset.header_row - 1] if dataset.header_row else range((header_row_index or 0) + 1):
        if survey_layout := _detect_survey_layout(file_name, rows, top_index, dataset):
            return survey_layout
    if header_row_index is None:
        raise AmbiguousDataError(
            f"{file_name} does not seem to have a header. List the names under `columns`, "
            "or set `header_row` (and `separator`, if the columns are split wrongly).",
            "columns: [first, second]",
            "header_row: 1",
        )
    names = dataset.columns or rows[header_row_index]
    body_rows = [row for row in rows[header_row_index + 1 :] if any(row) and not _is_comment(row)]
    row_lengths = {len(row) for row in body_rows}
    if names[0] == "#" and row_lengths == {len(names) - 1}:
        names = names[1:]  # numpy.savetxt starts its header with "#".
    elif maybe_from_r and row_lengths == {len(names) + 1} and _has_row_names(body_rows):
        names = ["row name", *names]
    numbered_rows = enumerate(rows[header_row_index + 1 :], header_row_index + 2)
    rows_by_number = {number: row for number, row in numbered_rows if any(row) and not _is_comment(row)}
    reject_attribute_rows(file_name, names, rows_by_number, dataset)
    notes = []
    if not dataset.header_row and any(map(any, rows[:header_row_index])):
        notes.append(
            f"The header of {file_name} was found in row {header_row_index + 1}. If that is wrong, set `header_row`."
        )
    return HeaderLayout(names, header_row_index + 1, notes)


def _detect_survey_layout(
    file_name: str, rows: list[list[str]], top_index: int, dataset: DatasetConfig
) -> HeaderLayout | None:
    """Return the layout if a Qualtrics or SurveyMonkey header starts at `rows[top_index]`, or else None."""
    row_numbers = [number for number in range(top_index + 2, len(rows) + 1) if any(rows[number - 1])]
    if not (row_numbers and any(rows[top_index])):
        return None
    rows_below = [rows[number - 1] for number in row_numbers]
    # If `skip_rows` lists the row of question parts, the names of the first row are used.
    joined_names = (
        None if row_numbers[0] in dataset.skip_rows else build_surveymonkey_names(rows[top_index], rows_below)
    )
    extra_row_count = 1 if joined_names else count_qualtrics_header_rows(rows[top_index], rows_below)
    if not extra_row_count:
        return None
    last_row_number = row_numbers[extra_row_count - 1]
    note = f"Rows {top_index + 1} to {last_row_number} of {file_name} were read as the header of a survey export."
    return HeaderLayout(dataset.columns or joined_names or rows[top_index], last_row_number, [note])


def _find_header_after_comments(rows: list[list[str]]) -> int | None:
    """Return the index of the header row, or None. Of the leading `#` comments, only the last is a candidate."""
    nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
    comment_indices = list(itertools.takewhile(lambda index: rows[index][0].startswith("#"), nonempty_indices))
    start = comment_indices[-1] if 0 < len(comment_indices) < len(nonempty_indices) - 1 else 0
    index = find_header_index(rows[start:])
    return None if index is None else start + index


def _has_row_names(body_rows: list[list[str]]) -> bool:
    """Return whether the first column looks like the unique row names that R's write.table writes without a header."""
    return len({row[0] for row in body_rows}) == len(body_rows) and any(row[-1] for row in body_rows)


def find_header_index(rows: list[list[str]]) -> int | None:
    """Return the index of the most likely header row, or None.

    The header is the row with the most distinct names that has no number in the numeric columns.
    """
    nonempty_indices = [index for index, row in enumerate(rows[: 3 * _HEADER_SEARCH_ROWS]) if any(row)]
    body_rows = [rows[index] for index in nonempty_indices[len(nonempty_indices) // 2 :][:_BODY_SAMPLE_ROWS]]
    body_rows = [row for row in body_rows if not _is_comment(row)] or body_rows
    if not body_rows:
        return None
    median_cell_count = sorted(sum(map(bool, row)) for row in body_rows)[len(body_rows) // 2]
    numeric_columns = {
        column_index
        for column_index in range(max(map(len, body_rows)))
        if 2 * sum(_is_numeric_cell(row, column_index) for row in body_rows) >= len(body_rows)
    }
    well_filled_indices = [
        index for index in nonempty_indices[:_HEADER_SEARCH_ROWS] if 2 * sum(map(bool, rows[index])) > median_cell_count
    ]

    def count_filled_cells(index: int) -> int:
        """Return how many of the numeric columns are non-empty in the row at `index`."""
        return sum(
            column_index < len(rows[index]) and bool(rows[index][column_index]) for column_index in numeric_columns
        )

    def count_numeric_cells(index: int) -> int:
        """Return how many of the numeric columns have a number or NA in the row at `index`."""
        return sum(
            _is_numeric_cell(rows[index], column_index) or rows[index][column_index:][:1] == ["NA"]
            for column_index in numeric_columns
        )

    def score_candidate(index: int) -> tuple[bool, int, bool, int]:
        """Return a sort key that is largest for the row that is most likely to be the header."""
        # The corner above a column of row names is often blank. A row of units may follow the header.
        name_count = len({*rows[index][1:]} - {"", rows[index][0]}) + 1
        is_above_data = index + 1 in data_indices or (index + 1 in well_filled_indices and index + 2 in data_indices)
        # Several attribute rows may too. With two columns, a key-value preamble has the same shape.
        first_data_index = min((other for other in data_indices if other > index), default=index + 1)
        is_above_data |= name_count > 2 and all(other in nonempty_indices for other in range(index, first_data_index))
        fits_body_width = not any(rows[index][max(map(len, body_rows)) :])
        return fits_body_width, name_count, is_above_data, -index

    # No header can follow three consecutive data rows.
    data_indices = set()
    search_end = len(rows)
    for index in filter(count_numeric_cells, well_filled_indices):
        data_indices.add(index)
        if {index - 1, index - 2} <= data_indices:
            search_end = index - 2
            break
    candidates = [index for index in well_filled_indices if index < search_end and index not in data_indices]
    candidates = [index for index in candidates if not _is_comment(rows[index])] or candidates
    if candidates:
        return max(candidates, key=score_candidate)
    # A wide table may have periods as column names, beside one or two text names.
    first_index = well_filled_indices[0] if well_filled_indices else None
    if first_index is not None and (
        count_numeric_cells(first_index) < count_filled_cells(first_index)
        or _has_period_names(rows[first_index], body_rows[-1])
    ):
        return first_index
    return None


def _is_numeric_cell(row: list[str], column_index: int) -> bool:
    """Return whether `row` has a cell at `column_index` that looks like a number or a numeric date."""
    return column_index < len(row) and bool(_NUMBER_LIKE.fullmatch(row[column_index]))


def _has_period_names(row: list[str], data_row: list[str]) -> bool:
    """Return whether the numbers in `row` are years, or are shorter periods above cells that are not."""
    numbers = [cell for cell in row if _NUMBER_LIKE.fullmatch(cell)]
    if len(numbers) == len(row):
        return False
    if all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers):
        return True
    return all(map(_SHORT_PERIOD.fullmatch, numbers)) and not any(
        map(_SHORT_PERIOD.fullmatch, data_row[-len(numbers) :])
    )


def _is_comment(row: list[str]) -> bool:
    return row[0] == "#" or row[0].startswith("# ")
