import gzip

import pandas as pd
import pytest
from support.paths import DATA, needs_shared
from support.tables import format_columns, read_table

from fitline import limits
from fitline.data.quality.data_rows import DataRowFilter
from fitline.data.quality.sentinel_values import count_extreme_values, find_numeric_sentinels
from fitline.data.readers import text_stream
from fitline.errors import DataError, FitlineError
from fitline.parallel import configure_parallelism

ROWS = [
    ["name", "region", "day", "price", "qty"],
    ["Ann Lée", "North", "2021-03-14", "1234.5", "3"],
    ["Bob", "South", "2021-04-02", "22.25", "4"],
    ["Cy, Jr", "North", "2021-12-25", "-3100.75", "7"],
    ["Di", "South", "2022-01-05", "410.5", "1200"],
]
EXPECTED = {name: list(values) for name, *values in zip(*ROWS, strict=True)}


def make_csv_text(separator=",", quote_all=False, **columns):
    """Return ROWS as delimited text, with the values of any column replaced by those in `columns`."""
    rows = [
        [
            columns[name][row_index - 1] if row_index and name in columns else row[column_index]
            for column_index, name in enumerate(ROWS[0])
        ]
        for row_index, row in enumerate(ROWS)
    ]
    return "".join(
        separator.join(f'"{cell}"' if quote_all or separator[0] in cell else cell for cell in row) + "\n"
        for row in rows
    )


CLEAN_CSV = make_csv_text()
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    **{
        f"separator {name}": make_csv_text(separator)
        for name, separator in {"semicolon": ";", "tab": "\t", "bar": "|", "padded": ", ", "spaces": "   "}.items()
    },
    "quoted": make_csv_text(quote_all=True),
    "quoted and padded": make_csv_text(", ", quote_all=True).replace('",', '" ,'),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.rstrip(),
    **{encoding: CLEAN_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "decomposed accent": CLEAN_CSV.replace("é", "e\u0301"),
    "no-break space": CLEAN_CSV.replace("Ann L", "Ann\xa0L"),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "title": "Sales, by person\n\n" + CLEAN_CSV,
    "metadata": "Exported,2024-01-31\nBy,Accounts\n,,,,\n" + CLEAN_CSV,
    "group names": "Who,,Sale,,\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + make_csv_text(";"),
    "fence": f"```csv\n{CLEAN_CSV}```\n",
    "empty rows": CLEAN_CSV.replace("Bob", "\n   \n,,,,\nBob") + ",,,,\n\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separators in rows only": CLEAN_CSV.replace("\n", ",\n").replace("qty,", "qty"),
    "header case and spaces": CLEAN_CSV.replace("name,region,day", " NAME , Region,Day\xa0"),
    "r row names": "".join(
        f"{i} " * bool(i) + line for i, line in enumerate(make_csv_text(" ").splitlines(keepends=True))
    ),
    "decimal commas": make_csv_text(";", price=["1234,5", "22,25", "-3100,75", "410,5"]),
    "thousands points": make_csv_text(
        ";", price=["1.234,5", "22,25", "-3.100,75", "410,5"], qty=["3", "4", "7", "1.200"]
    ),
    "thousands commas": make_csv_text(price=["1,234.5", "22.25", "(3,100.75)", "410.5"], qty=["3", "4", "7", "1,200"]),
    "thousands spaces": make_csv_text(
        ";", price=["1\xa0234,5", "22,25", "−3\u202f100,75", "410,5"], qty=["3", "4", "7", "1 200"]
    ),
    "currency": make_csv_text(price=["$1,234.50", "$22.25", "-$3,100.75", "$410.50"]),
    "exponents and wide digits": make_csv_text(price=["1.2345E+3", "２２.２５", "-3.10075e3", "+410.5"]),
    "day first": make_csv_text(day=["14/03/2021", "2/4/2021", "25/12/21", "05/01/2022"]),
    "month first": make_csv_text(day=["3/14/2021", "4/2/2021", "12/25/2021", "1/5/2022 12:00 AM"]),
    "dotted dates": make_csv_text(day=["14.03.2021", "02.04.2021", "25.12.2021", "05.01.2022"]),
    "month names": make_csv_text(day=["14 Mar 2021", "April 2nd, 2021", "25-DEC-21", "Wed, 5 January 2022"]),
    "serial dates": make_csv_text(day=["44269", "44288", "44555", "44566"]),
    "zones": make_csv_text(day=["2021/03/14", "2021-04-02T02:00:00+02:00", "2021-12-25 00:00", "2022-01-05T00:00:00Z"]),
}


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to t.csv, and reads that file as a table."""

    def read_content(content, **settings):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path, "t.csv", **settings)

    return read_content


@pytest.mark.parametrize("variant_name", CSV_VARIANTS)
def test_each_csv_variant_gives_the_same_table(read_content, variant_name):
    assert format_columns(read_content(CSV_VARIANTS[variant_name]), *EXPECTED) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "setting", "column", "values"),
    [
        (
            "d,y\n01/02/2024,1\n03/04/2024,2\n",
            "row 2, column 'd'.*`dates: day-first`",
            {"dates": "month-first"},
            "d",
            ["2024-01-02", "2024-03-04"],
        ),
        ('n,y\n"1,234",1\n12,2\n', "'1,234'.*`decimal", {"decimal": "."}, "n", ["1234", "12"]),
        ("n;y\n1.234;1\n12;2\n", "'1.234'.*`decimal", {"decimal": ","}, "n", ["1234", "12"]),
        ("a,y\nu,1\nv,2\nTotal,3\n", "row 4.*totals row.*`footer: 1`", {"footer": 1}, "y", ["1", "2"]),
        ("a,y\nu,1\nv,2\nTotal,3\n", "`footer: 0`", {"footer": 0}, "y", ["1", "2", "3"]),
        ("x,y\n1,5\n2,7\n4,1\n8,2\n15,15\n", "row 6 holds the sums", {"footer": 1}, "x", ["1", "2", "4", "8"]),
        ("x,y\nkg,cm\n1,5\n2,7\n", r"row 2.*`skip_rows: \[2\]`", {"skip_rows": [2]}, "x", ["1", "2"]),
        ("r,y\nEMEA,1\nNA,2\n", "row 3.*`missing", {"missing": []}, "r", ["EMEA", "NA"]),
        ("r,y\nEMEA,1\nNA,2\n", "missing value or a level", {"missing": ["NA"]}, "r", ["EMEA", ""]),
        ("x,y\n12 kg,1\n3 kg,2\n", "number with a unit", {"types": {"x": "number"}}, "x", ["12", "3"]),
        ("r,y\nAa,1\naa,2\n", "both 'Aa' and 'aa'", {"types": {"r": "text"}}, "r", ["Aa", "aa"]),
        ("x,y\n1,1\n?,2\n3,3\n", r"row 3, column 'x': '\?'.*`missing`", {"missing": "?"}, "x", ["1", "", "3"]),
        ("1,2\n3,4\n5,6\n", "`columns`", {"columns": ["x", "y"]}, "x", ["1", "3", "5"]),
        ("z,y\n007,1\n12,2\n", "'007' starts with a zero", {"types": {"z": "number"}}, "z", ["7", "12"]),
        ("r,y\nEMEA,NA\nNA,2\n", r"`missing: \{r: \[\]\}`", {"missing": {"r": []}}, "y", ["", "2"]),
        ("x,y,z\n1,2,3\n4,5\n7,8,9\n", "row 3: 2 of 3 cells.*`ragged: true`", {"ragged": True}, "z", ["3", "", "9"]),
        (
            "m,y\nJan-24,1\nFeb-24,2\nnone,3\n",
            "'none' is not a date",
            {"missing": "none"},
            "m",
            ["2024-01-01", "2024-02-01", ""],
        ),
    ],
    ids=lambda value: "",
)
def test_an_ambiguous_file_names_the_setting_that_resolves_it(read_content, content, message, setting, column, values):
    with pytest.raises(DataError, match=message):
        format_columns(read_content(content))
    assert format_columns(read_content(content, **setting))[column] == values


@pytest.mark.parametrize("cell", ["about 3", "#DIV/0!", "inf", "<0.5", "3 apples"])
def test_invalid_cell_raises_only_for_its_own_column(read_content, cell):
    actual = read_content(f"x,y\n1,1\n\n{cell},2\n3,3\n")
    with pytest.raises(DataError, match=f"t.csv, row 4, column 'x': '{cell}' is not a number"):
        format_columns(actual, "x")
    assert format_columns(actual, "y") == {"y": ["1", "2", "3"]}


def test_unquoted_na_is_missing_and_quoted_na_is_text(read_content):
    assert format_columns(read_content('"r","y"\n"EU",NA\nNA,2\n"NA",3\n')) == {
        "r": ["EU", "", "NA"],
        "y": ["", "2", "3"],
    }


def test_sentinel_values_serial_dates_and_special_column_names(read_content):
    actual = read_content("^a$,*,t,T\n-999,45322,1,2\n7,20240201,3,4\n", missing=[-999], types={"*": "date"})
    assert format_columns(actual, "^a$", "*", "T") == {
        "^a$": ["", "7"],
        "*": ["2024-01-31", "2024-02-01"],
        "t": ["2", "4"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "row 3: 3 cells"),
        ('x,n\n1,a\n2,"b\n3,c\n', "row 3: a quote opens"),
        ("x,x,y\n1,2,3\n", "more than one column named 'x'"),
        ("<!DOCTYPE html>\n<p>Not found", "not a table"),
        (gzip.compress(CLEAN_CSV.encode())[:-20], "incomplete gzip"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "workbook"),
    ],
    ids=lambda value: "",
)
def test_malformed_file_raises_a_specific_error(read_content, content, message):
    with pytest.raises(FitlineError, match=message):
        format_columns(read_content(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("rows_before", [1, 100_000])
def test_the_line_limit_is_exact_at_any_offset(read_content, rows_before, encoding):
    def read_line(byte_count):
        content = "x,y\n" + "1,a\n" * rows_before + "2," + "b" * (byte_count - 2) + "\n3,c\n"
        return read_content(content.encode(encoding))

    assert read_line(limits.MAX_LINE_BYTES).row_count == rows_before + 2
    for excess_bytes in (1, 100):
        with pytest.raises(DataError, match="a line of over 4,000,000 bytes"):
            read_line(limits.MAX_LINE_BYTES + excess_bytes)


def test_an_unclosed_quote_longer_than_the_line_limit_names_its_row(read_content):
    with pytest.raises(DataError, match="row 3: a quote opens"):
        read_content(b'x,y\n1,a\n2,"b\n' + (b"3," + b"c" * 1000 + b"\n") * 5000)


@pytest.mark.parametrize("repeated_bytes", [b"0", b"1,2\n"])
def test_gzip_bomb_is_rejected(read_content, monkeypatch, repeated_bytes):
    monkeypatch.setattr(limits, "COMPRESSION_CHECK_MIN_BYTES", 1_000_000)
    with pytest.raises(DataError, match="expands to more than|a line of over"):
        read_content(gzip.compress(b"x,y\n1,2\n" + repeated_bytes * (20_000_000 // len(repeated_bytes))))


@pytest.mark.parametrize(
    ("late_text", "expected"),
    [
        ('7,"two\nlines"', "two\nlines"),
        ("7,5'10\" tall\n8,6'1\" tall", "6'1\" tall"),
        ('NA, "a, b"', "a, b"),
        ("7,b,,", "b"),
        ("7", ""),
    ],
)
def test_irregular_row_in_a_later_chunk_is_parsed(read_content, monkeypatch, late_text, expected):
    monkeypatch.setattr(text_stream, "CHUNK_BYTES", 100_000)
    line_count = 100_000
    actual = format_columns(read_content("x,n\n" + "1.5,a\n" * line_count + late_text + "\n2,z\n"))
    assert (actual["n"][-2:], actual["x"][0], actual["x"][-1]) == ([expected, "z"], "1.5", "2")
    assert len(actual["x"]) == line_count + 1 + late_text.count(",") // 2 * ("tall" in late_text) + 1


DAYS = pd.date_range("1990-01-01", periods=5000)
EARLY_DAYS = DAYS[DAYS.day <= 12]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("early_values", "late_text", "expected_first", "expected_last"),
    [
        (EARLY_DAYS.strftime("%m/%d/%Y 10:30")[1:], "12/31/2024 08:00", "1990-01-02 10:30:00", "2024-12-31 08:00:00"),
        (DAYS.strftime("%Y-%m-%d"), "31 Dec 2024", "1990-01-01", "2024-12-31"),
        (["1,234"], "5,5", "1.234", "5.5"),
        (["1,234"], "1,234,567", "1234", "1234567"),
        ([f"id{number}" for number in range(9000)], "007", "id0", "007"),
        (["TRUE", "FALSE"], "1", "TRUE", "TRUE"),
    ],
    ids=["month first", "another spelling", "decimal comma", "thousands", "ids", "booleans"],
)
def test_last_block_can_change_the_column_format(
    read_content, monkeypatch, threads, early_values, late_text, expected_first, expected_last
):
    monkeypatch.setattr(text_stream, "CHUNK_BYTES", 100_000)
    lines = "".join(f"{row}\t{early_values[row % len(early_values)]}\n" for row in range(60_000))
    with configure_parallelism(threads):
        actual = format_columns(read_content(f"n\tv\n{lines}1\t{late_text}\n"))["v"]
    assert (actual[0], actual[-1], len(actual), "" in actual) == (expected_first, expected_last, 60_001, False)


@pytest.mark.parametrize(
    ("early_template", "late_text", "message"),
    [("id{}", "N/A", "'N/A' could be a missing value"), ("2020-01-01 10:00:00.{:05}", "soon", "'soon' is not a date")],
)
def test_late_invalid_cell_among_ids_or_timestamps_is_reported(
    read_content, monkeypatch, early_template, late_text, message
):
    monkeypatch.setattr(text_stream, "CHUNK_BYTES", 100_000)
    with pytest.raises(DataError, match=f"row 60002, column 'v': {message}"):
        format_columns(
            read_content(
                "n,v\n" + "".join(f"1,{early_template.format(row)}\n" for row in range(60_000)) + f"1,{late_text}\n"
            )
        )


def test_text_and_date_columns_are_read_in_one_pass(read_content, monkeypatch):
    passes, original_method = [], DataRowFilter.iter_blocks
    monkeypatch.setattr(DataRowFilter, "iter_blocks", lambda *args: passes.append(1) or original_method(*args))
    assert format_columns(read_content(make_csv_text())) == EXPECTED
    assert len(passes) == 1


def test_late_invalid_cell_reports_its_row(read_content):
    with pytest.raises(DataError, match="row 100002, column 'x': 'about 3'"):
        format_columns(read_content("x,y\n" + "1.5,2\n" * 100_000 + "about 3,1\n"))


def test_glob_files_are_concatenated_by_column_name(tmp_path):
    (tmp_path / "a.csv").write_text("x,day\n1.5,01/02/2024\n")
    (tmp_path / "b.csv").write_text("Day;note;X\n13/02/2024;late;2,5\n")
    assert format_columns(read_table(tmp_path, "*.csv")) == {
        "x": ["1.5", "2.5"],
        "day": ["2024-02-01", "2024-02-13"],
        "note": ["", "late"],
    }


@needs_shared
def test_fixed_width_baseball_file_matches_the_file_with_a_header():
    with_header = read_table(DATA, "baseball.dat.txt")
    names = [column.name for column in with_header.columns]
    assert format_columns(read_table(DATA, "baseball-fixed-width.dat", columns=names)) == format_columns(with_header)
    assert with_header.row_count == 337


@pytest.mark.parametrize(
    ("content", "column", "values"),
    [
        ("# x y\n1 2\n2 4\n", "x", ["1", "2"]),
        ("x\tshare\n20.500\t0,5%\n1.000\t1,5%\n", "x", ["20500", "1000"]),
        ("x,city\n−3,Köln\n−1,Oslo\n", "city", ["Köln", "Oslo"]),
        (("x,price\n" + "1,£3.50\n" * 100).encode("cp1252"), "price", ["3.5"] * 100),
        ("n,y\nЖизнь прекрасна,1\n".encode("cp1251"), "n", ["Жизнь прекрасна"]),
        ("# x,y\n1,2\n2,4\n", "# x", ["1", "2"]),
        ("# a note, with commas, four, of them\n" * 90 + "x,y\n1,2\n#2,9\n# later\n2,4\n", "x", ["1", "2"]),
        ("x,y\n1,2\nx,y\n2,4\nX,Y\n3,5\n", "x", ["1", "2", "3"]),
        (
            "q,y\n2015Q1,1\n2015-Q2,2\nQ4 2016,3\n2017M03,4\n",
            "q",
            ["2015-01-01", "2015-04-01", "2016-10-01", "2017-03-01"],
        ),
        ("d,y\nJan-05,1\nJan-06,2\nJan-07,3\nFeb-01,3\n", "d", ["Jan-05", "Jan-06", "Jan-07", "Feb-01"]),
        ("t,y\n9:30,1\n2:15 PM,2\n12:00 AM,5\n", "t", ["9.5", "14.25", "0"]),
        ("t,y\n45:00,1\n1:30:00,2\n", "t", ["0.75", "1.5"]),
        ("t,y\n0 days 01:30:00,1\n2 days 00:00:00,2\n-1 days +23:00:00,7\n", "t", ["1.5", "48", "-1"]),
        ("id,y\n9007199254740993,1\n9007199254740992,2\n", "id", ["9007199254740993", "9007199254740992"]),
        ("z,y\n02134,1\nNA,2\n10001,4\n", "z", ["02134", "", "10001"]),
        ("ok,y\nYes,1\nno,2\nY,4\n1,9\n", "ok", ["TRUE", "FALSE", "TRUE", "TRUE"]),
        ("ok,y\nyes,1\nno,2\n", "ok", ["yes", "no"]),
        ("kids,y\n0,1\n1,2\n2,5\n3+,9\n", "kids", ["0", "1", "2", "3+"]),
        (",g,y\nAnn,a,NA\nBob,b,4\nCy,a,5\n", "y", ["", "4", "5"]),
        ('"Best" sellers\nx,y\n1,2\n3,4\n', "x", ["1", "3"]),
        ("m,y\n2000-01,1\n2000-02,2\n", "m", ["2000-01-01", "2000-02-01"]),
        ("season,y\n2000-01,1\n2001-02,2\n", "season", ["2000-01", "2001-02"]),
        ("born,y\n15/03/55,1\n17/05/02,2\n", "born", ["1955-03-15", "2002-05-17"]),
    ],
    ids=lambda value: "",
)
def test_other_file_conventions_are_parsed(read_content, content, column, values):
    assert format_columns(read_content(content), column)[column] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("year,income\n2019,41,200\n2020,42,900\n", "row 2: 3 cells"),
        ("x z y\n1 2 3\n2   4\n3 5 9\n", "row 3: 2 of 3 cells"),
        ("g,y\na,1\nSubtotal,1\nb,2\nc,5\n", r"`skip_rows: \[3\]`"),
        ("t,y\n14:30,1\n14:30:15,2\n", "hours and minutes, or minutes and seconds"),
        ("x,y\n1,2\n2,4\n\nx,y\n7,9\n", "row 5: a second table.*`footer: 2`"),
        ("d,y\n24-01-15,1\n24-02-16,2\n", "year-first"),
        ("x,y\n<0.5,1\n<0.1,2\n#REF!,4\n1.2,5\n", "'<0.5' is not a number"),
    ],
    ids=lambda value: "",
)
def test_ambiguous_or_malformed_content_is_rejected(read_content, content, message):
    with pytest.raises(DataError, match=message):
        format_columns(read_content(content))


def test_non_utf8_encoding_is_reported_in_a_note(read_content):
    assert read_content(CLEAN_CSV).notes == []
    assert "t.csv was read as cp1252" in read_content(CLEAN_CSV.encode("cp1252")).notes[0]


@pytest.mark.parametrize("quote", ["", '"'])
def test_late_short_row_raises_only_for_columns_that_may_have_shifted(read_content, quote):
    row = f"1,{quote}a{quote},2,3\n" if not quote else '1,"a,b",2,3\n'
    actual = read_content("x,n,y,z\n" + (row + "2,c,3,\n") * 30_000 + "1,c,3\n" + row)
    assert format_columns(actual, "x", "n")["n"][-2] == "c"
    with pytest.raises(DataError, match="row 60002: 3 of 4 cells"):
        format_columns(actual, "y")


def test_late_leading_zero_makes_the_column_text(read_content):
    assert format_columns(read_content("zip,y\n" + "90210,1.5\n" * 60_000 + "02134,2\n"))["zip"][-2:] == [
        "90210",
        "02134",
    ]


@pytest.mark.parametrize(
    ("first", "second", "values"), [("true", "0", ["TRUE", "FALSE"]), ("$5", "6", ["5", "6"]), ("$5", "€6", None)]
)
def test_the_files_of_a_glob_may_differ_in_spelling_but_not_in_unit(tmp_path, first, second, values):
    for name, cell in (("a.csv", first), ("b.csv", second)):
        (tmp_path / name).write_text(f"y,x\n7,{cell}\n", "utf-8")
    column = read_table(tmp_path, "*.csv").get_column("x")
    assert format_columns(read_table(tmp_path, "*.csv"))["x"] == values if values else "in € in b.csv" in column.problem


@needs_shared
def test_every_reference_file_is_read_without_settings():
    for path in sorted(DATA.rglob("*.csv")):
        table = read_table(DATA, path)
        assert table.row_count == len(pd.read_csv(path, encoding="latin1", usecols=[0]).dropna()), path
        numeric_columns = [column for column in table.columns if column.dtype == "number" and not column.is_empty]
        assert not [column.problem for column in table.columns if column.problem and column.dtype == "number"], path
        for column in numeric_columns:
            assert not find_numeric_sentinels(
                count_extreme_values(table.load_block(table.blocks[0], [column])[column.key])
            ), (path, column)


def test_each_file_of_a_glob_has_its_own_decimal_mark(tmp_path):
    (tmp_path / "1.csv").write_text("x,y\n1.5,3\n2.25,5\n")
    (tmp_path / "2.csv").write_text("x;y\n4,125;8,5\n5,250;11\n")
    assert format_columns(read_table(tmp_path, "*.csv"))["x"] == ["1.5", "2.25", "4.125", "5.25"]
    (tmp_path / "2.csv").write_text("x;y\n4,125;8\n5,250;11\n")
    with pytest.raises(DataError, match="2.csv, row 2.*thousands mark or a decimal mark"):
        format_columns(read_table(tmp_path, "*.csv"))
    assert format_columns(read_table(tmp_path, "*.csv", decimal=","))["x"] == ["1.5", "2.25", "4.125", "5.25"]


def test_row_of_column_numbers_is_excluded(tmp_path):
    (tmp_path / "t.csv").write_text("name,x,y\n(1),(2),(3)\na,5,6\nb,7,9\nc,1,4\n")
    assert format_columns(read_table(tmp_path, "t.csv"))["x"] == ["5", "7", "1"]


def test_extra_cell_is_detected_despite_trailing_separators(tmp_path):
    rows = [f"{x},{x * 7 % 11}," for x in range(12)]
    (tmp_path / "t.csv").write_text("\n".join(["x,y,", *rows, "1,200,5", *rows]))
    with pytest.raises(DataError, match="row 14 has a number past the last name"):
        read_table(tmp_path, "t.csv")
    assert read_table(tmp_path, "t.csv", ragged=True).row_count == 25


@pytest.mark.parametrize(
    ("cell_texts", "expected"),
    [
        ("11.2023|12.2023|01.2024", "2023-11-01|2023-12-01|2024-01-01"),
        ("11.2023|12.7023|1.2024", "11.2023|12.7023|1.2024"),
        ("4Q99|1Q15|Q2 2015", "1999-10-01|2015-01-01|2015-04-01"),
        ("1h 30m|45m|2h", "1.5|0.75|2"),
        ("PT1H30M|PT45M|PT900S", "1.5|0.75|0.25"),
    ],
)
def test_periods_and_durations_are_parsed(tmp_path, cell_texts, expected):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{cell},7\n" for cell in cell_texts.split("|")))
    assert format_columns(read_table(tmp_path, "t.csv"))["x"] == expected.split("|")
