import io
import json
from datetime import datetime

import pandas as pd
import polars as pl
import pyreadstat
import pytest
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet
from support.tables import format_columns, read_table

from fitline import fit
from fitline.errors import DataError

HOUR_MS = 3_600_000


def round_trip_stata(directory, display_format, value, **settings):
    """Write `value` and a missing value to a Stata file with `display_format`, and return both as read back."""
    pyreadstat.write_dta(pd.DataFrame({"t": [value, None]}), directory / "t.dta", variable_format={"t": display_format})
    return format_columns(read_table(directory, "t.dta", **settings))["t"]


@pytest.mark.parametrize(
    ("display_format", "value", "expected"),
    [
        *((code, 21915, "2020-01-01") for code in ("%td", "%tdnn/dd/CCYY", "%-tdMonth_dd", "%d", "%-dD_m_Y")),
        ("%td", -0.5, "1959-12-31"),
        ("%tcDDmonCCYY_HH:MM", 1_479_735_722_000, "2006-11-21 13:42:02"),
        ("%tCDDmonCCYY_HH:MM", 1_479_735_745_000, "2006-11-21 13:42:02"),
        ("%tcHH:MM", 1_479_735_722_000, "2006-11-21 13:42:02"),
        ("%tcHH:MM:SS.sss", 26.5 * HOUR_MS, "26.5"),
        ("%tchh:MM_AM", (13.5 - 21915 * 24) * HOUR_MS, "13.5"),
        ("%tw", 52 * 60 + 51, "2020-12-23"),
        ("%twCCYY!www", -52, "1959-01-01"),
        ("%-tmMon_CCYY", -6, "1959-07-01"),
        ("%tqCCYY!qq", 241, "2020-04-01"),
        ("%th", 121, "2020-07-01"),
        *((code, 2020, "2020") for code in ("%ty", "%tg", "%tbsp500", "%9.0g")),
    ],
)
def test_stata_formats_are_converted_to_dates_and_durations(tmp_path, display_format, value, expected):
    assert round_trip_stata(tmp_path, display_format, value) == [expected, ""]


@pytest.mark.parametrize("display_format", ["%td", "%tm"])
def test_out_of_range_stata_date_raises_unless_declared_a_number(tmp_path, display_format):
    with pytest.raises(DataError, match=f"column 't' has the format {display_format}, but"):
        round_trip_stata(tmp_path, display_format, 1e12)
    assert float(round_trip_stata(tmp_path, display_format, 1e12, types={"t": "number"})[0]) == 1e12


def test_spss_formats_are_converted_to_dates_and_durations(tmp_path):
    date_formats = ["DATE11", "ADATE10", "EDATE8", "JDATE7", "SDATE10", "QYR8", "MOYR8", "WKYR10"]
    october_seconds = 12_495_427_200  # 1 October 1978
    expected = {
        **dict.fromkeys(date_formats, (october_seconds, "1978-10-01")),
        **dict.fromkeys(["DATETIME23.2", "YMDHMS19"], (october_seconds + 5400, "1978-10-01 01:30:00")),
        **dict.fromkeys(["TIME8", "DTIME14.2", "MTIME8"], (95_400, "26.5")),
        "TIME5": (-1800, "-0.5"),
        **dict.fromkeys(["WKDAY3", "MONTH3", "PCT8.1"], (7, "7")),
    }
    formats = {f"t{index}": display_format for index, display_format in enumerate(expected)}
    frame = pd.DataFrame({name: [expected[display_format][0], None] for name, display_format in formats.items()})
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_format=formats)
    assert format_columns(read_table(tmp_path, "t.sav")) == {
        name: [expected[display_format][1], ""] for name, display_format in formats.items()
    }


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Ќиев"), ("euc_kr", "서울"), ("shift_jis", "東京")])
def test_stata_labels_are_decoded_with_the_configured_encoding(tmp_path, encoding, word):
    stream = io.BytesIO()
    frame = pd.DataFrame({"text": ["XXXX"], "label": [1]})
    frame.to_stata(stream, version=114, write_index=False, value_labels={"label": {1: "XXXX"}})
    (tmp_path / "t.dta").write_bytes(stream.getvalue().replace(b"XXXX", word.encode(encoding)))
    assert format_columns(read_table(tmp_path, "t.dta", encoding=encoding)) == {"text": [word], "label": [word]}


@pytest.mark.parametrize(
    ("name", "metadata", "stored", "expected"),
    [
        ("pandas.period", {"freq": "M"}, 601, "2020-02-01"),
        ("pandas.period", {"freq": "Q-MAR"}, 200, "2019-04-01"),
        ("pandas.period", {"freq": "W-SUN"}, 2612, "2020-01-13"),
        ("pandas.period", {"freq": "A-DEC"}, 50, "2020"),
        ("pandas.period", {"freq": "30T"}, 90, "1970-01-01 01:30:00"),
        ("pandas.interval", {"closed": "left"}, {"left": 0.5, "right": 5.0}, "[0.5, 5)"),
        ("somebody.money", {}, 2.5, "2.5"),
    ],
)
def test_parquet_extension_types_are_converted(tmp_path, name, metadata, stored, expected):
    column = pl.Series("t", [stored, None])
    column.ext.to(pl.Extension(name, column.dtype, json.dumps(metadata))).to_frame().write_parquet(
        tmp_path / "t.parquet"
    )
    assert format_columns(read_table(tmp_path, "t.parquet")) == {"t": [expected, ""]}


def test_parquet_timestamp_accepts_a_fixed_utc_offset(tmp_path):

    timestamps = Array([0], DataType.int64()).cast(DataType.timestamp("us", tz="-03:30"))
    write_parquet(Table.from_pydict({"t": timestamps}), tmp_path / "t.parquet")
    table = read_table(tmp_path, "t.parquet")
    assert format_columns(table, "t") == {"t": ["1970-01-01"]}
    assert table.get_column("t").has_offsets


def test_weekly_periods_in_a_data_frame_are_dates():
    frame = pd.DataFrame({"week": pd.period_range(datetime(2020, 1, 1), periods=4, freq="W"), "y": [0, 8, 15, 21]})
    assert fit(frame, x="week", y="y").coefficients.estimate[1] == pytest.approx(1)
