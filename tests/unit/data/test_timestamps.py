import numpy as np
import pandas as pd
import polars as pl
from support.tables import read_table

from fitline.data.parsing.dates import parse_dates

TIMESTAMPS = pd.Timestamp("1950-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(3 * 10**9, size=6000), "s")


def test_iso_timestamp_fast_path_matches_the_general_parser():
    iso_texts = pl.Series([*TIMESTAMPS.strftime("%Y-%m-%dT%H:%M:%S"), "2023-02-29 10:00:00", None])
    assert parse_dates(iso_texts, "day-first").equals(parse_dates(iso_texts + "Z", "day-first"))


def test_late_invalid_date_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("fitline.data.readers.text_stream.CHUNK_BYTES", 1 << 16)
    lines = [f"{timestamp},{index}" for index, timestamp in enumerate([*TIMESTAMPS] * 4)]
    lines[-50] = "2023-02-29 10:00:00,7"
    (tmp_path / "t.csv").write_text("\n".join(["seen,x", *lines]))
    assert f"row {len(lines) - 48}" in read_table(tmp_path, path="t.csv").get_column("seen").problem
