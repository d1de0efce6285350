import random

import pytest
from support.tables import format_columns, read_table

from fitline.data import read as read_module
from fitline.errors import DataError

SPELLINGS = {
    "number": [
        ["1.5", "2.25", "7"],
        ["4.125", "8.250"],
        ["1,5", "2,25"],
        ["4,125", "8,250"],
        ["1,234.5", "12"],
        ["$5", "$7.50"],
        ["€5", "€6"],
        ["12%", "3%"],
        ["3", "NA", "4"],
        [""],
        ["3", "many"],
    ],
    "date": [
        ["13/01/2024", "02/03/2024"],
        ["01/13/2024", "02/03/2024"],
        ["02/03/2024"],
        ["2024-01-31"],
        ["31 Jan 2024", "2024-02-01 10:30"],
        ["45322", "45400"],
        [""],
    ],
    "other": [["North", "South"], ["F", "M"], ["TRUE", "FALSE"], ["1", "0"], ["01234", "98765"], ["12345", "23456"]],
}


def read_column_values(directory):
    """Return the values of each column in the CSV files of `directory`, or False for a column that has a problem."""
    table = read_table(directory, "*.csv")
    return {column.name: column.problem is None and format_columns(table, column.name) for column in table.columns}


@pytest.mark.parametrize("seed", range(30))
def test_grouped_and_separate_reads_of_small_files_are_equal(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    separator = generator.choice(",;\t")
    selected_spellings = {
        name: generator.sample(options, 1 if name == "other" else 2) for name, options in SPELLINGS.items()
    }
    for number in range(4):
        columns = [generator.choice(options) for options in selected_spellings.values()]
        rows = [list(selected_spellings), *([values[row % len(values)] for values in columns] for row in range(6))]
        lines = (separator.join(f'"{cell}"' if separator in cell else cell for cell in row) for row in rows)
        (tmp_path / f"{number}.csv").write_text("\n".join(lines) + "\n")
    grouped_values = read_column_values(tmp_path)
    monkeypatch.setattr(read_module, "SMALL_FILE_BYTES", 0)
    assert grouped_values == read_column_values(tmp_path)


def write_daily_files(directory, **appended_text):
    """Write day01.csv to day20.csv with four rows each. `appended_text` has extra text by file stem."""
    for day in range(1, 21):
        rows = "".join(
            f"{day:02}/01/2024,{shop},{day + amount}.5,{amount}\n"
            for shop, amount in zip("abcd", (3, 1, 7, 2), strict=True)
        )
        (directory / f"day{day:02}.csv").write_text("day,shop,x,y\n" + rows + appended_text.get(f"day{day:02}", ""))


def test_small_files_share_a_block_and_type_inference(tmp_path):
    write_daily_files(tmp_path)
    table = read_table(tmp_path, "*.csv")
    assert len(table.blocks) == 1
    assert format_columns(table)["day"][4] == "2024-01-02"
    assert table.format_row_location(4 * 16 + 2) == "day17.csv, row 4"


def test_invalid_cell_in_a_later_file_reports_its_file_and_row(tmp_path):
    write_daily_files(tmp_path, day17="17/01/2024,e,lots,1\n")
    with pytest.raises(DataError, match=r"day17\.csv, row 6, column 'x': 'lots'"):
        format_columns(read_table(tmp_path, "*.csv"))


def test_totals_and_footers_are_removed_per_file(tmp_path):
    write_daily_files(tmp_path, day05="Total,,35,13\n")
    table = read_table(tmp_path, "*.csv")
    assert (table.row_count, table.notes) == (80, ["Left out of day05.csv as totals or other summaries: row 6."])
    write_daily_files(tmp_path)
    assert read_table(tmp_path, "*.csv", footer=1).row_count == 60


def test_one_month_per_file_is_not_parsed_as_a_season(tmp_path):
    for month in range(1, 13):
        (tmp_path / f"{month:02}.csv").write_text(f"month,x\n2011-{month:02},1\n2011-{month:02},2\n")
    assert format_columns(read_table(tmp_path, "*.csv"))["month"][-1] == "2011-12-01"


def test_codes_keep_their_zeros_in_a_file_without_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("01234,1\n98765,2\n")
    assert format_columns(read_table(tmp_path, "t.csv", columns=["zip", "x"]))["zip"] == ["01234", "98765"]


def test_serial_dates_are_detected_after_a_file_without_dates(tmp_path):
    (tmp_path / "a.csv").write_text("date,x\n,1\n,2\n")
    (tmp_path / "b.csv").write_text("date;x\n45322;1\n45323;2\n")
    assert format_columns(read_table(tmp_path, "*.csv"))["date"] == ["", "", "2024-01-31", "2024-02-01"]


def write_csv_files(directory, *texts):
    """Write each of `texts` to a numbered CSV file, with " / " as the line separator."""
    for number, text in enumerate(texts):
        (directory / f"{number}.csv").write_text(text.replace(" / ", "\n") + "\n")


def test_decimal_mark_is_not_shared_if_files_use_both_marks(tmp_path):
    write_csv_files(tmp_path, "a;b / 1.5;1.250 / 2.5;2.500", "a;b / 1;1.250 / 2;2.500", "a;b / 1,5;1.250 / 2,5;2.500")
    with pytest.raises(DataError, match=r"1\.csv, row 2, column 'b': '1.250' could have a thousands mark"):
        format_columns(read_table(tmp_path, "*.csv"), "b")


@pytest.mark.parametrize(
    ("dates", "expected_date"),
    [("NA / 01.2024 / 02.2024 / 03.2024", "2024-01-01"), ("-999 / 45322 / 45323 / 45324", "2024-01-31")],
)
def test_missing_value_does_not_prevent_date_detection(tmp_path, dates, expected_date):
    write_csv_files(tmp_path, f"date / {dates}".replace(" /", ",x /") + ",x")
    assert format_columns(read_table(tmp_path, "*.csv", missing={"date": [-999]}))["date"][:2] == ["", expected_date]


def test_dotted_months_are_detected_after_many_missing_values(tmp_path):
    write_csv_files(tmp_path, "x,month / " + "1, / " * 80 + "2,01.2024 / 3,02.2024 / 5,03.2024")
    assert format_columns(read_table(tmp_path, "*.csv"))["month"][-1] == "2024-03-01"


@pytest.mark.parametrize("levels", [("1", "2", "3", "4+"), ("<18", "18-34", "65+", "35-64"), ("A1", "B2", "C3", "12")])
def test_levels_with_digits_do_not_force_separate_scans(tmp_path, levels):
    write_csv_files(tmp_path, *["g,x / " + " / ".join(f"{level},1" for level in levels)] * 3)
    assert len(read_table(tmp_path, "*.csv").blocks) == 1


def test_footer_advice_uses_the_row_range_of_the_affected_file(tmp_path):
    write_csv_files(tmp_path, "x,y / " + " / ".join(["1.5,2"] * 30), "x,y / 1.5,2 / 2.5,1 / 4.5,8 / provisional,")
    with pytest.raises(DataError, match="set `footer`"):
        format_columns(read_table(tmp_path, "*.csv"))
