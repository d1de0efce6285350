import csv

import numpy as np
import openpyxl
import pytest
from support.tables import format_columns, read_table

from fitline.errors import DataError

AGES = [str(age) for age in np.random.default_rng(0).integers(18, 70, 12)]
ANSWERS = [[f"2024-03-{day:02} 10:00:00", age, "Agree" if day % 3 else "Disagree"] for day, age in enumerate(AGES, 1)]
COLUMN_NAMES = ["StartDate", "Q1", "Q2_1"]
QUESTION_TEXTS = ["Start Date", "1. Your age,\nin years", 'Do you agree? - "Work is fun"']
IMPORT_IDS = ['{"ImportId":"startDate","timeZone":"Z"}', '{"ImportId":"QID1_TEXT"}', '{"ImportId":"QID2_1"}']


@pytest.fixture(params=["csv", "tsv", "xlsx"])
def read_export(request, tmp_path):
    """Return a function that writes rows in the parametrized file format, and reads them as a table."""

    def read_export(rows, **settings):
        path = tmp_path / f"t.{request.param}"
        if request.param == "xlsx":
            workbook = openpyxl.Workbook()
            for row in rows:
                workbook.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
            workbook.save(path)
        else:
            with path.open("w", encoding="utf-16" if request.param == "tsv" else "utf-8", newline="") as stream:
                csv.writer(stream, "excel-tab" if request.param == "tsv" else "excel").writerows(rows)
        return read_table(tmp_path, path.name, **settings)

    return read_export


@pytest.mark.parametrize(
    "extra_header_rows",
    [
        [QUESTION_TEXTS],
        [QUESTION_TEXTS, IMPORT_IDS],
        [QUESTION_TEXTS, [cell.replace('"', "'") for cell in IMPORT_IDS]],
        [IMPORT_IDS],
    ],
)
@pytest.mark.parametrize("settings", [{}, {"header_row": 1, "skip_rows": [2]}])
def test_qualtrics_column_names_come_from_the_first_row(read_export, extra_header_rows, settings):
    table = read_export([COLUMN_NAMES, *extra_header_rows, *ANSWERS], **settings)
    assert list(format_columns(table).values()) == [list(column) for column in zip(*ANSWERS, strict=True)]
    assert [column.name for column in table.columns] == COLUMN_NAMES
    assert f"Rows 1 to {1 + len(extra_header_rows)} of" in table.notes[-1]


@pytest.mark.parametrize("extra_header_rows", [[QUESTION_TEXTS], [QUESTION_TEXTS, [], IMPORT_IDS]])
def test_export_with_added_title_and_column_is_detected(read_export, extra_header_rows):
    answers = [[*row, "1"] for row in ANSWERS]
    assert (
        format_columns(read_export([["Wave 2"], [*COLUMN_NAMES, "checked"], [], *extra_header_rows, *answers]))["q1"]
        == AGES
    )


def test_question_text_is_not_a_level_when_all_answers_are_text(read_export):
    answers = [["yes", "day"], ["no", "night"], ["no", "day"], ["yes", "night"]]
    table = read_export([["smokes", "shift"], ["Do you smoke?", "Which shift?"], *answers])
    assert format_columns(table)["shift"] == ["day", "night", "day", "night"]


def test_surveymonkey_parts_are_named_after_their_question(read_export):
    questions = ["Respondent ID", "Collector ID", "Age?", "Rate us", "", "Rooms", "", "", "Again?"]
    parts = ["", "", "Open-Ended Response", "Price", "Speed", "1", "2", "3", "Response"]
    answers = [[str(900 + row), "77", age, str(row % 5), "4", "1", "", "", "Yes"] for row, age in enumerate(AGES)]
    columns = format_columns(read_export([questions, parts, *answers]))
    assert list(columns)[2:] == [
        *("age?", "rate us - price", "rate us - speed"),
        *("rooms - 1", "rooms - 2", "rooms - 3", "again?"),
    ]
    assert columns["age?"] == AGES
    assert format_columns(read_export([questions, parts, *answers], skip_rows=[2], header_row=1))["rate us"][:2] == [
        "0",
        "1",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [["Q1", "Q2"], ["Agree", "Never"], ["Agree", "Often"], ["Disagree", "Never"]],
        [["id", "Q1", "Q2"], ["first", "NA", "N/A"], ["second", "1", "2"], ["third", "3", "5"]],
        [["id", "early", "late"], ["", "Response", "Response"], ["2", "Response", "None"], ["3", "None", "Response"]],
        [["title", "tagline", "year"], ["Who?", "Why not?", "1988"], ["Up", "Fly", "2009"], ["It", "Run", "2017"]],
    ],
)
def test_a_first_row_of_answers_is_data(read_export, rows):
    assert read_export(rows).row_count == 3


def test_a_title_does_not_make_the_header_a_row_of_parts(read_export):
    table = read_export(
        [["Assay", "", ""], ["", "Dose", "Response"], ["a", "1", "5"], ["b", "2", "9"], ["c", "4", "3"]]
    )
    assert format_columns(table)["response"] == ["5", "9", "3"]


def test_units_row_under_quarter_names_suggests_skip_rows(read_export):
    with pytest.raises(DataError, match=r"skip_rows: \[2\]"):
        format_columns(read_export([["Q1", "Q2"], ["USD", "USD"], ["1", "5"], ["2", "9"], ["4", "3"]]))
