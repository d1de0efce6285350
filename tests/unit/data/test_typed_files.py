import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlwt
from openpyxl.chart import BarChart, Reference
from support.tables import format_columns, make_sample_frame, read_table

from fitline import fit
from fitline.errors import ConfigError, DataError

ROWS = [["day", "x", "ok", "name"], [date(2024, 1, 2), 1.234, True, "a"], [datetime(2024, 3, 4, 6), 2, False, "b"]]
EXPECTED = {
    "day": ["2024-01-02", "2024-03-04 06:00:00"],
    "x": ["1.234", "2"],
    "ok": ["TRUE", "FALSE"],
    "name": ["a", "b"],
}


def save_workbook(directory, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(directory / "t.xlsx")


def test_workbook_title_margin_and_notes_sheet_are_ignored(tmp_path):
    save_workbook(tmp_path, Notes=[["Read me"]], Data=[["Sales"], [], *([None, *row] for row in ROWS)])
    assert format_columns(read_table(tmp_path, "t.xlsx"), *EXPECTED) == EXPECTED


def test_two_data_sheets_require_the_sheet_setting(tmp_path):
    save_workbook(tmp_path, Old=[["a", "b"], [1, 2], [3, 4]], Recent=ROWS)
    with pytest.raises(DataError, match="Old, Recent. Choose one with `sheet`"):
        read_table(tmp_path, "t.xlsx")
    with pytest.raises(ConfigError, match="Did you mean 'Recent'"):
        read_table(tmp_path, "t.xlsx", sheet="Recnt")
    assert format_columns(read_table(tmp_path, "t.xlsx", sheet="recent")) == EXPECTED


def test_error_cell_is_not_a_missing_value(tmp_path):
    save_workbook(tmp_path, Data=[["x", "y"], [1, 2], [2, "#DIV/0!"], [3, "4"]])
    with pytest.raises(DataError, match="t.xlsx, row 3, column 'y': '#DIV/0!'"):
        format_columns(read_table(tmp_path, "t.xlsx"))


def test_parquet_keeps_its_types(tmp_path):
    days = [datetime(2024, 1, 2), datetime(2024, 3, 4, 6)]
    codes = pl.Series(["01", "02"], dtype=pl.Categorical)
    frame = pl.DataFrame(
        {"day": days, "x": [1.234, 2], "ok": [True, False], "name": ["a", "b"], "code": codes, "n": [None, 3]}
    )
    frame.write_parquet(tmp_path / "t.parquet")
    assert format_columns(read_table(tmp_path, "t.parquet")) == EXPECTED | {"code": ["01", "02"], "n": ["", "3"]}


def test_numbers_stored_as_text_use_the_decimal_mark_of_the_sheet(tmp_path):
    save_workbook(tmp_path, Data=[["price", "qty"], ["1.234,5", "3"], ["22,25", "1.200"], ["4", "7"]])
    assert format_columns(read_table(tmp_path, "t.xlsx"), "qty") == {"qty": ["3", "1200", "7"]}


def test_workbook_durations_and_merged_cells_are_read(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ["site", "t", "x"],
        ["A", time(1, 30), 1],
        [None, timedelta(hours=26), 2],
        ["A note"],
        ["B", time(2), 3],
    ]:
        workbook.active.append(row)
    for merged_range in ("A2:A3", "A4:C4"):
        workbook.active.merge_cells(merged_range)
    workbook.save(tmp_path / "t.xlsx")
    assert format_columns(read_table(tmp_path, "t.xlsx")) == {
        "site": ["A", "A", "A note", "B"],
        "t": ["1.5", "26", "", "2"],
        "x": ["1", "2", "", "3"],
    }


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_value_labels_name_and_order_the_levels(tmp_path, write):
    frame = pd.DataFrame({"size": [2, 1, 3, 1], "scale": [1, 4, 7, 2], "y": [1.5, None, 2, 7]})
    labels = {"size": {1: "small", 2: "medium", 3: "large"}, "scale": {1: "never", 7: "always"}}
    write(frame, tmp_path / "t.bin", variable_value_labels=labels)
    table = read_table(tmp_path, "t.bin")
    assert format_columns(table) == {
        "size": ["medium", "small", "large", "small"],
        "scale": ["1", "4", "7", "2"],
        "y": ["1.5", "", "2", "7"],
    }
    assert table.get_column("size").level_order == ["small", "medium", "large"]
    assert format_columns(read_table(tmp_path, "t.bin", types={"size": "number"}))["size"] == ["2", "1", "3", "1"]
    (tmp_path / "t.bin").write_bytes((tmp_path / "t.bin").read_bytes()[:200])
    with pytest.raises(DataError, match="cannot be read"):
        read_table(tmp_path, "t.bin")


def test_zip_with_several_tables_requires_the_sheet_setting(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in ("in/a.csv", "b.csv", "__MACOSX/._b.csv"):
            archive.writestr(name, f"x,n\n1,{name}\n")
    with pytest.raises(DataError, match="in/a.csv, b.csv. Choose one with `sheet`"):
        read_table(tmp_path, "t.zip")
    assert format_columns(read_table(tmp_path, "t.zip", sheet="b.csv"))["n"] == ["b.csv"]


def test_html_cells_use_the_same_type_inference(tmp_path):
    rows = "<tr><th>zip<th>price<tr><td>02134<td>1.234,5<tr><td>10001<td>2,5"
    (tmp_path / "t.xls").write_text(f"<html><table><tr><td>Menu</table><table>{rows}</table>")
    assert format_columns(read_table(tmp_path, "t.xls")) == {"zip": ["02134", "10001"], "price": ["1234.5", "2.5"]}


def test_a_data_frame_keeps_its_types():
    frame = make_sample_frame().assign(
        g=lambda f: pd.Categorical(f.g, ["c", "a", "b"]),
        id=lambda f: 2**60 + f.site,
        dose=np.resize(np.float32([0.1, 0.2]), 60),
        wait=lambda f: pd.to_timedelta(f.x, "h"),
        at=pd.Timestamp("2024-01-31 22:30", tz="Etc/GMT+5"),
    )
    result = fit(frame, x=["wait", "g"], y="y", errors={"cluster": "id"}, filter="dose <= 0.1 and month(at) == 1")
    assert list(result.coefficients.term) == ["Intercept", "wait", "g[a]", "g[b]"]
    assert (result.details.n, result.details.clusters) == (30, 5)
    assert result.coefficients.estimate[1] == pytest.approx(
        fit(frame[::2], x=["x", "g"], y="y").coefficients.estimate[1]
    )


@pytest.mark.parametrize(
    ("irregular_row", "message"),
    [("<td>3</td><td>35</td>", "row 4: 2 of 3 cells"), ("<td>3</td><td>34<sup>1</sup></td><td>35</td>", "'34\\^1'")],
)
def test_html_short_row_or_footnote_mark_raises(tmp_path, irregular_row, message):
    rows = [irregular_row if i == 3 else f"<td>{i}</td><td>{30 + i}</td><td>{40 - i}</td>" for i in range(1, 7)]
    (tmp_path / "t.xls").write_text("<table><tr><th>i</th><th>x</th><th>y</th><tr>" + "<tr>".join(rows) + "</table>")
    with pytest.raises(DataError, match=message):
        format_columns(read_table(tmp_path, "t.xls"))


def test_a_year_merged_across_the_table_is_a_heading(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["name", "x", "y"], ["a", 1, 5], ["b", 2, 9], [2020], ["c", 4, 3]):
        workbook.active.append(row)
    workbook.active.merge_cells("A4:C4")
    workbook.save(tmp_path / "t.xlsx")
    assert format_columns(read_table(tmp_path, "t.xlsx"), "x")["x"] == ["1", "2", "", "4"]


def test_labeled_code_outside_its_scale_requires_the_missing_setting(tmp_path):
    frame = pd.DataFrame({"trust": [1.0, 2, 3, 4, 5, 8], "age": [20.0, 31, 45, 52, 60, 89]})
    labels = {"trust": {1: "none", 5: "full", 8: "Don't know"}, "age": {89: "89 or older"}}
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels=labels)
    with pytest.raises(DataError, match=r"on 8, .*`missing: \{trust: \[8\]\}`"):
        format_columns(read_table(tmp_path, "t.sav"))
    actual = format_columns(read_table(tmp_path, "t.sav", missing={"trust": [8]}))
    assert (actual["trust"], actual["age"][-1]) == (["1", "2", "3", "4", "5", ""], "89")


PROPORTIONS = [0.07, 0.125, -1.5]
PERCENTAGES = ["7", "12.5", "-150"]
FORMATS = {"a": "0%", "b": "0.0%;[Red]-0.0%", "c": '0.00"%"', "d": "0.0_%"}


def save_percentage_workbook(directory, extension):
    """Write PROPORTIONS to t.xls or t.xlsx, once for each number format in FORMATS, starting at cell AA2."""
    if extension == "xls":
        workbook = xlwt.Workbook()
        workbook.add_sheet("Notes")
        sheet = workbook.add_sheet("Data")
        for column, (name, code) in enumerate(FORMATS.items(), 26):
            for row, value in enumerate([name, *PROPORTIONS], 1):
                sheet.write(row, column, value, xlwt.easyxf(num_format_str=code))
    else:
        workbook = openpyxl.Workbook()
        sheet = workbook.create_sheet("Data")
        for column, (name, code) in enumerate(FORMATS.items(), 27):
            for row, value in enumerate([name, *PROPORTIONS, None], 2):
                sheet.cell(row, column, value).number_format = code
    workbook.save(directory / f"t.{extension}")


@pytest.mark.parametrize("extension", ["xlsx", "xls"])
def test_excel_percentage_is_read_as_displayed(tmp_path, extension):
    save_percentage_workbook(tmp_path, extension)
    proportions = list(map(str, PROPORTIONS))
    expected = {"a": PERCENTAGES, "b": PERCENTAGES, "c": proportions, "d": proportions}
    assert format_columns(read_table(tmp_path, f"t.{extension}"), *FORMATS) == expected


def test_workbook_percentages_combine_with_csv_percentages_but_not_proportions(tmp_path):
    save_percentage_workbook(tmp_path, "xlsx")
    (tmp_path / "t.csv").write_text("a;b\n2,5%;0,5\n")
    table = read_table(tmp_path, "t.*")
    assert format_columns(table, "a") == {"a": ["2.5", *PERCENTAGES]}
    with pytest.raises(DataError, match="'b'"):
        format_columns(table, "b")


def test_unformatted_number_among_percentages_raises(tmp_path):
    save_percentage_workbook(tmp_path, "xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
    for row, value in ((7, 0), (8, -999)):
        workbook["Data"].cell(row, 27, value)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="row 8, column 'a': '-999' is not a number in %"):
        format_columns(read_table(tmp_path, "t.xlsx", footer=0), "a")
    assert format_columns(read_table(tmp_path, "t.xlsx", footer=0, missing=[-999]), "a") == {
        "a": [*PERCENTAGES, "0", ""]
    }


def test_opendocument_percentage_is_read_as_displayed(tmp_path):
    def format_row(*cells, repeats=1):
        return f'<table:table-row table:number-rows-repeated="{repeats}">{"".join(cells)}</table:table-row>'

    def format_cell(value_type, value, repeats=1):
        attribute = "string-value" if value_type == "string" else "value"
        return (
            f'<table:table-cell office:value-type="{value_type}" office:{attribute}="{value}" '
            f'table:number-columns-repeated="{repeats}"></table:table-cell>'
        )

    rows = format_row(*(format_cell("string", name) for name in "abc"))
    rows += format_row(format_cell("float", 0.5, 2), format_cell("percentage", 0.07), repeats=2)
    rows += format_row(format_cell("float", 1), format_cell("float", 2), format_cell("percentage", 0.125))
    namespaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table"))
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="Data">{rows}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {namespaces}>{table}</office:document-content>")
    assert format_columns(read_table(tmp_path, "t.ods", footer=0), "b", "c") == {
        "b": ["0.5", "0.5", "2"],
        "c": ["7", "7", "12.5"],
    }


def test_chart_sheet_is_ignored(tmp_path):
    save_workbook(tmp_path, Data=ROWS[:2])
    workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
    chart = BarChart()
    chart.add_data(Reference(workbook["Data"], 2, 2, 2, 3))
    workbook.create_chartsheet("Chart", 0).add_chart(chart)
    workbook.save(tmp_path / "t.xlsx")
    assert format_columns(read_table(tmp_path, "t.xlsx"))["x"] == ["1.234"]


@pytest.mark.parametrize("empty_cell", ["<td/>", '<TD class="a>b" />', "<th/>"])
def test_self_closing_html_cell_is_a_missing_value(tmp_path, empty_cell):
    rows = (
        f"<tr><th>a<th>b<th>c<tr><td>1</td>{empty_cell}<td>3</td>"
        f"<tr>{empty_cell}<td>5</td><td>6</td><tr><td>7<td>8</td>{empty_cell}"
    )
    (tmp_path / "t.xls").write_text(f'<?xml version="1.0" encoding="utf-8"?><table>{rows}</table>')
    assert format_columns(read_table(tmp_path, "t.xls")) == {
        "a": ["1", "", "7"],
        "b": ["", "5", "8"],
        "c": ["3", "6", ""],
    }


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_damaged_zip_member_is_reported(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "t.zip", "w", method) as archive:
        archive.writestr("t.csv", make_sample_frame().to_csv())
    assert read_table(tmp_path, "t.zip").row_count == 60
    content = (tmp_path / "t.zip").read_bytes()
    (tmp_path / "t.zip").write_bytes(content[:39] + b"\xff" * 40 + content[79:])
    with pytest.raises(DataError, match="t.zip is damaged"):
        read_table(tmp_path, "t.zip")


def test_merged_cells_are_equal_in_opendocument_and_xlsx(tmp_path):
    def format_cell(value, row_span=1, column_span=1):
        value_type, attribute = ("string", "string-value") if isinstance(value, str) else ("float", "value")
        spans = f'table:number-rows-spanned="{row_span}" table:number-columns-spanned="{column_span}"'
        return f'<table:table-cell office:value-type="{value_type}" office:{attribute}="{value}" {spans}/>'

    covered = "<table:covered-table-cell/>"
    rows = [
        (1, "".join(map(format_cell, "gxy"))),
        (1, format_cell("a", row_span=3) + format_cell(1) + format_cell(2)),
        (2, covered + format_cell(3, column_span=2) + covered),
        (1, format_cell("b") + format_cell(4, row_span=2) + format_cell(5)),
        (1, format_cell("c") + covered + format_cell(6)),
    ]
    body = "".join(f'<table:table-row table:number-rows-repeated="{n}">{row}</table:table-row>' for n, row in rows)
    namespaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table"))
    with zipfile.ZipFile(tmp_path / "t.ods", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="Data">{body}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {namespaces}>{table}</office:document-content>")
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
    workbook = openpyxl.Workbook()
    for row in [list("gxy"), ["a", 1, 2], [None, 3], [None, 3], ["b", 4, 5], ["c", None, 6]]:
        workbook.active.append(row)
    for merged_range in ("A2:A4", "B3:C3", "B4:C4", "B5:B6"):
        workbook.active.merge_cells(merged_range)
    workbook.save(tmp_path / "t.xlsx")
    expected = {"g": list("aaabc"), "x": list("13344"), "y": list("23356")}
    assert (
        format_columns(read_table(tmp_path, "t.ods", footer=0))
        == format_columns(read_table(tmp_path, "t.xlsx", footer=0))
        == expected
    )
