"""Write CSV files at full precision, escaped against spreadsheet formula injection."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(frames: pl.DataFrame | Iterable[pl.DataFrame], path: Path) -> None:
    """Write one frame, or consecutive frames under one header, to `path`."""
    for _ in stream_to_csv(path, [frames] if isinstance(frames, pl.DataFrame) else frames):
        pass


def stream_to_csv(path: Path, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Append each of `frames` to a new CSV file at `path`, and then yield that frame unchanged."""
    with path.open("wb") as stream:
        for index, frame in enumerate(frames):
            escaped_frame = pl.DataFrame([_escape_formulas(column) for column in frame])
            stream.write(escaped_frame.write_csv(include_header=index == 0).encode())
            yield frame


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to the name and to each text value that a spreadsheet would run as a formula."""
    name = f"'{column.name}" if column.name.startswith(_FORMULA_PREFIXES) else column.name
    return (column.str.replace(r"^([=+\-@\t\r])", "'${1}") if column.dtype == pl.String else column).alias(name)
