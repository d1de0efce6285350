"""Define `Sheet`, the result of every reader: named columns, and blocks of unparsed cells."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from fitline import limits
from fitline.config.column_names import make_column_key, normalize_name
from fitline.data.store import ROW_NUMBER_KEY
from fitline.errors import DataError

CELL_COUNT_KEY = "cells"  # The column of each row's cell count, present only in blocks with ragged rows.
CELLS_PER_BLOCK = 2_000_000


@dataclass(frozen=True)
class Header:
    names: dict[str, str]  # By column key, in file order.
    duplicate_keys: frozenset[str]  # The keys whose name occurs more than once.
    raw_names: dict[str, str]  # The header cells as written, which may be blank.


@dataclass(frozen=True)
class Sheet:
    """An opened table whose cells are read in blocks.

    `iterate_blocks` may be called repeatedly. Its arguments are the keys that have held plain numbers so far, and the
    keys whose values are no longer needed. Both collections can change between blocks.

    A block has a column of row numbers and a column for each key. Cells that the format does not type are strings.
    Sheets are equal if their cells are read in the same way.
    """

    file_name: str = field(compare=False)
    header: Header
    iterate_blocks: Callable[[Collection[str], Collection[str]], Iterator[pl.DataFrame]] = field(compare=False)
    point_is_decimal: bool = True  # Whether the point in 1.234 is a decimal mark.
    quoted_keys: frozenset[str] = frozenset()  # The columns whose text values are quoted.
    may_be_hand_edited: bool = True  # If so, the sheet may end in a totals row.
    separator: str | None = None  # None unless the file is delimited text.
    level_orders: dict[str, list[str]] = field(default_factory=dict)  # Declared levels, by column key.
    float32_keys: frozenset[str] = frozenset()
    problems: dict[str, str] = field(default_factory=dict)  # Errors that the reader found, by column key.
    temporary_directory: object = field(default=None, compare=False)  # Kept alive as long as the sheet.
    notes: list[str] = field(default_factory=list, compare=False)
    is_small: bool = False


def make_header(file_name: str, cells: Sequence[str]) -> Header:
    """Assign a unique key and a name to each header cell. Blank and duplicate names get their column number."""
    if len(cells) > limits.MAX_TABLE_COLUMNS:
        raise DataError(f"{file_name} has {len(cells):,} columns. The limit is {limits.MAX_TABLE_COLUMNS:,}.")
    names = [normalize_name(cell) or f"column {number}" for number, cell in enumerate(cells, 1)]
    spelling_counts = Counter(make_column_key(name) for name in set(names))
    names_by_key: dict[str, str] = {}
    duplicate_keys = set()
    for column_index, name in enumerate(names):
        # Both `t` and `T` stay reachable, each by its exact name.
        key = make_column_key(name) if spelling_counts[make_column_key(name)] == 1 else f"={name}"
        if key in names_by_key:
            duplicate_keys.add(key)
            key = f"#{column_index}"
            name = f"{name} (column {column_index + 1})"
        names_by_key[key] = name
    return Header(
        names_by_key, frozenset(duplicate_keys), dict(zip(names_by_key, map(normalize_name, cells), strict=True))
    )


def add_row_numbers(frame: pl.DataFrame, first_row_number: int) -> pl.DataFrame:
    return frame.with_row_index(ROW_NUMBER_KEY, first_row_number)
