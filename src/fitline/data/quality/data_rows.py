"""Separate a sheet's data from its empty rows, comments, repeated headers, skipped rows and footer."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fitline.config.column_names import get_column_setting
from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.column_statistics import DEFAULT_MISSING_TOKENS
from fitline.data.parsing.numbers import NUMERIC_CELL_MARKER
from fitline.data.readers.sheet import CELL_COUNT_KEY, Sheet
from fitline.data.store import ROW_NUMBER_KEY
from fitline.errors import AmbiguousDataError, quote_value

SKIP_ROWS_REASON = "listed under `skip_rows`"
_WHITESPACE = " \t\r\n\0\xa0\u200b\ufeff\u3000\x1a"
_COMMENT_REASON = "put out of use with #"
_NUMBER_LIKE = rf"^{NUMERIC_CELL_MARKER}?[-+]?\.?\d[\d.,:/ eE+-]*$"
_MAX_COMPARED_NAMES = 8  # enough to tell a repeated header from data
_MAX_NUMBERED_COLUMNS = 4  # enough to tell (1), (2), … from data
# An unnamed last column that is filled in over a tenth of the rows is a real column.
_MIN_ROWS_PER_OVERFLOW = 10
_MAX_SUGGESTED_ROWS = 200  # Keeps the suggested setting short enough to paste.
_MAX_EXAMINED_ROWS = 200  # Short rows per block.
# If this fraction of rows is short, the file's writer omits trailing cells by design.
_MIN_HABITUAL_SHORT_FRACTION = 0.25


class DataRowFilter:
    """Filters a sheet down to its data rows in one pass, counting the dropped rows by reason.

    `excluded_rows` maps a reason to row numbers that are known not to be data. The columns in `unread_keys` are
    used only to check the shape of a row.
    """

    def __init__(
        self,
        sheet: Sheet,
        dataset: DatasetConfig,
        excluded_rows: Mapping[str, Collection[int]],
        unread_keys: Collection[str] = (),
    ) -> None:
        self.unread_keys = unread_keys
        self.sheet = sheet
        self.dataset = dataset
        self.excluded_rows = {SKIP_ROWS_REASON: dataset.skip_rows, **excluded_rows}
        self.keys = list(sheet.header.names)
        self.dropped_counts: Counter[str] = Counter()
        self.short_rows = ShortRowDetector(sheet.file_name, self.keys)
        self.first_row = self.last_row = 0  # The first and last data row numbers seen so far.

    def iter_blocks(self, numeric_keys: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield the blocks of data rows, with trimmed text and nulls for empty cells."""
        blocks = self._drop_footer(self._iter_nonempty_blocks(numeric_keys))
        for block in blocks:
            if self.sheet.may_be_hand_edited:
                block = self._drop_repeated_headers(self._drop_comments(block), blocks)
                block = self._drop_column_numbers(block)
            # A league's rows may have more odds than column names. The odds come last, and a shifted score would not
            # parse.
            if not self.dataset.league:
                self._check_overflow_column(block)
                self._check_row_lengths(block)
            block = block.drop(CELL_COUNT_KEY, strict=False)
            if block.height:
                self.first_row = self.first_row or block[ROW_NUMBER_KEY][0]
                self.last_row = block[ROW_NUMBER_KEY][-1]
                yield block

    def _drop_rows(self, block: pl.DataFrame, mask: pl.Series, reason: str) -> pl.DataFrame:
        """Return `block` without the rows in `mask`, and count them under `reason`."""
        self.dropped_counts[reason] += int(mask.sum())
        return block.filter(~mask.fill_null(False))

    def _iter_nonempty_blocks(self, numeric_keys: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield the sheet's blocks with trimmed text, without empty rows and `excluded_rows`."""
        for block in self.sheet.iterate_blocks(numeric_keys, self.unread_keys):
            block = _trim_text(block, [key for key in self.keys if key not in self.unread_keys])
            may_have_empty_rows = all(block[key].has_nulls() for key in self.keys if key not in self.unread_keys)
            if may_have_empty_rows or CELL_COUNT_KEY in block.columns:
                block = _trim_text(block, [key for key in self.keys if key in self.unread_keys])
            if self.sheet.may_be_hand_edited and may_have_empty_rows:
                too_long = pl.col(CELL_COUNT_KEY) > len(self.keys) if CELL_COUNT_KEY in block.columns else False
                block = block.filter(
                    pl.any_horizontal(pl.exclude(ROW_NUMBER_KEY, CELL_COUNT_KEY).is_not_null()) | too_long
                )
            if block.height and block.row(-1)[1] == "```":  # closes a table that was copied from Markdown
                block = block.head(-1)
            for reason, row_numbers in self.excluded_rows.items():
                if row_numbers:
                    block = self._drop_rows(
                        block, block[ROW_NUMBER_KEY].cast(pl.Int64).is_in(list(row_numbers)), reason
                    )
            if block.height:
                yield block

    def _drop_footer(self, blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield `blocks` without the last `dataset.footer` rows."""
        footer_row_count = self.dataset.footer or 0
        pending_blocks: list[pl.DataFrame] = []  # The most recent blocks, which may contain the footer.
        for block in blocks:
            pending_blocks.append(block)
            while pending_blocks and sum(later.height for later in pending_blocks[1:]) >= footer_row_count:
                yield pending_blocks.pop(0)
        pending_row_count = sum(block.height for block in pending_blocks)
        self.dropped_counts["in the `footer`"] += min(footer_row_count, pending_row_count)
        if pending_row_count > footer_row_count:
            yield pending_blocks[0].head(pending_row_count - footer_row_count)

    def _drop_comments(self, block: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows that are commented out with #. Raise AmbiguousDataError if such a row may be data."""
        first_column = block[self.keys[0]]
        if first_column.dtype != pl.String:
            return block
        starts_with_hash = first_column.str.starts_with("#")
        if not starts_with_hash.any():
            return block
        starts_with_hash = (starts_with_hash & ~first_column.str.contains(r"^#(N/A|[A-Z/0]+[!?])$")).fill_null(False)
        other_cells = pl.exclude(ROW_NUMBER_KEY, CELL_COUNT_KEY, self.keys[0]).cast(pl.String)
        has_no_number = ~pl.any_horizontal(pl.lit(False), other_cells.str.contains(_NUMBER_LIKE).fill_null(False))
        too_long = pl.col(CELL_COUNT_KEY) > len(self.keys) if CELL_COUNT_KEY in block.columns else pl.lit(False)
        unlike_data = block.with_columns((has_no_number | too_long).alias(ROW_NUMBER_KEY))[ROW_NUMBER_KEY]
        unmarked_values = first_column.filter(~starts_with_hash).drop_nulls()
        if len(unmarked_values) and unmarked_values.str.contains(_NUMBER_LIKE).all():
            return self._drop_rows(block, starts_with_hash, _COMMENT_REASON)
        is_ambiguous = starts_with_hash & ~unlike_data
        name = self.sheet.header.names[self.keys[0]]
        if (
            get_column_setting(self.dataset.types, name)
            or 2 * starts_with_hash.sum() > block.height > 2 * (starts_with_hash & unlike_data).sum()
        ):
            return self._drop_rows(
                block, starts_with_hash & unlike_data & first_column.str.contains(r"^#(\s|$)"), _COMMENT_REASON
            )
        if row_numbers := block[ROW_NUMBER_KEY].filter(is_ambiguous).to_list():
            raise AmbiguousDataError(
                f"{self.sheet.file_name}, row {row_numbers[0]} starts with #. "
                f"Set {format_skip_rows_setting(row_numbers, self.dataset)} to leave such "
                f"rows out or, if they are data, give the column {quote_value(name)} the type `text` under `types`.",
                format_skip_rows_setting(row_numbers, self.dataset),
            )
        return self._drop_rows(block, starts_with_hash, _COMMENT_REASON)

    def _drop_repeated_headers(self, block: pl.DataFrame, remaining_blocks: Iterator[pl.DataFrame]) -> pl.DataFrame:
        """Drop repeated headers that directly follow data, as in concatenated files.

        Raise AmbiguousDataError for one after an empty row or a title, since that starts a second table.
        """
        names = self.sheet.header.raw_names
        if not any(names.values()) or any(block[key].dtype != pl.String for key, name in names.items() if name):
            return block
        is_header = block[ROW_NUMBER_KEY] > 0
        for key, name in itertools.islice(((key, name) for key, name in names.items() if name), _MAX_COMPARED_NAMES):
            is_header &= block[key].str.strip_chars(_WHITESPACE).str.to_lowercase() == name.lower()
            if not is_header.any():
                return block
        for index in is_header.arg_true():
            previous_row = (
                block.row(index - 1, named=True)
                if index
                else {ROW_NUMBER_KEY: self.last_row or block[ROW_NUMBER_KEY][0] - 1}
            )
            is_title = index and len(self.keys) > 1 and sum(previous_row[key] is not None for key in self.keys) == 1
            is_adjacent = all(
                row in self.dataset.skip_rows
                for row in range(previous_row[ROW_NUMBER_KEY] + 1, block[ROW_NUMBER_KEY][index])
            )
            if is_title or not is_adjacent:
                start = index - 1 if is_title else index
                footer_row_count = (
                    block.height - start + sum(later.height for later in remaining_blocks) + (self.dataset.footer or 0)
                )
                heading_rows = block[ROW_NUMBER_KEY][start : index + 1].to_list()
                raise AmbiguousDataError(
                    f"{self.sheet.file_name}, row {heading_rows[0]}: a second table starts here. "
                    f"Set `footer: {footer_row_count}` to leave "
                    f"it out. If it continues the first, set {format_skip_rows_setting(heading_rows, self.dataset)}.",
                    f"footer: {footer_row_count}",
                    format_skip_rows_setting(heading_rows, self.dataset),
                )
        return self._drop_rows(block, is_header, "repeating the header")

    def _drop_column_numbers(self, block: pl.DataFrame) -> pl.DataFrame:
        """Drop a first row of (1), (2), ..., which official tables have. (2) would otherwise be read as −2."""
        if self.last_row or not block.height:
            return block
        cells = [cell for key in self.keys[:_MAX_NUMBERED_COLUMNS] if (cell := block[key][0])]
        if len(cells) < 2 or cells != [f"({number})" for number in range(1, len(cells) + 1)]:
            return block
        return self._drop_rows(block, block[ROW_NUMBER_KEY] == block[ROW_NUMBER_KEY][0], "numbering the columns")

    def _check_overflow_column(self, block: pl.DataFrame) -> None:
        """Raise AmbiguousDataError if a mostly empty, unnamed last column contains a number.

        Where lines end in a separator, a row with an extra cell overflows into that column.
        """
        last_key = self.keys[-1]
        if self.sheet.separator is None or self.sheet.header.raw_names[last_key] or self.dataset.ragged:
            return
        row_numbers = block[ROW_NUMBER_KEY].filter(block[last_key].cast(pl.String).str.contains(_NUMBER_LIKE)).to_list()
        if row_numbers and _MIN_ROWS_PER_OVERFLOW * block[last_key].count() <= block.height:
            raise AmbiguousDataError(
                f"{self.sheet.file_name}, row {row_numbers[0]} has a number past the last name, "
                "so its cells may have moved. Quote "
                f"any cell that holds {self.sheet.separator!r}, or set `ragged: true` if they have not.",
                "ragged: true",
            )

    def _check_row_lengths(self, block: pl.DataFrame) -> None:
        """Raise AmbiguousDataError for a row with too many cells, or too few if space-separated.

        Examine other short rows.
        """
        if CELL_COUNT_KEY not in block.columns:
            return
        column_count = len(self.keys)
        cell_counts = block[CELL_COUNT_KEY]
        is_invalid = cell_counts != column_count if self.sheet.separator == " " else cell_counts > column_count
        if is_invalid.any():
            row = block[ROW_NUMBER_KEY].filter(is_invalid)[0]
            cell_count = cell_counts.filter(is_invalid)[0]
            problem = (
                f"{cell_count} cells, but the header has {column_count}. "
                f"Quote any cell that holds {self.sheet.separator!r}"
            )
            if cell_count < column_count:
                problem = (
                    f"{cell_count} of {column_count} cells, and spaces cannot show which are missing. "
                    "Write NA in each empty cell"
                )
            raise AmbiguousDataError(
                f"{self.sheet.file_name}, row {row}: {problem}. If the row is not data, set "
                f"{format_skip_rows_setting([row], self.dataset)}.",
                format_skip_rows_setting([row], self.dataset),
            )
        if not self.dataset.ragged:
            self.short_rows.examine_block(block)


def _trim_text(block: pl.DataFrame, keys: Collection[str]) -> pl.DataFrame:
    """Strip whitespace from the text columns among `keys`, and replace empty strings with null."""
    schema = block.schema
    text_keys = [key for key in keys if schema[key] == pl.String]
    if not text_keys:
        return block
    trimmed = pl.selectors.by_name(text_keys).as_expr().str.strip_chars(_WHITESPACE)
    return block.with_columns(pl.when(trimmed != "").then(trimmed))


def format_skip_rows_setting(row_numbers: list[int], dataset: DatasetConfig) -> str:
    """Return a `skip_rows` setting to suggest, with `row_numbers` added to those already configured."""
    return f"`skip_rows: {sorted({*dataset.skip_rows, *row_numbers[:_MAX_SUGGESTED_ROWS]})}`"


@dataclass
class ShortRowDetector:
    file: str
    keys: list[str]
    # An error message for each column whose cells may be misaligned.
    problems_by_key: dict[str, str] = field(default_factory=dict)
    omits_last_cells: bool = False  # Whether the file's writer omits empty trailing cells.

    def examine_block(self, block: pl.DataFrame) -> None:
        """Record a problem for each column whose values may be misaligned by a row with too few cells."""
        column_count = len(self.keys)
        full_rows = block.filter(pl.col(CELL_COUNT_KEY) == column_count)
        short_rows = block.filter(pl.col(CELL_COUNT_KEY).is_between(2, column_count - 1))
        if not (full_rows.height and short_rows.height):
            return
        if not full_rows[self.keys[-1]].has_nulls():
            has_inner_empty_cells = any(full_rows[key].has_nulls() for key in self.keys)
            self.omits_last_cells |= short_rows.height > 1 and (
                has_inner_empty_cells or short_rows.height >= _MIN_HABITUAL_SHORT_FRACTION * block.height
            )
        ranges = [_compute_plausible_range(full_rows[key]) for key in self.keys]
        for row, *cells, cell_count in (
            short_rows.head(_MAX_EXAMINED_ROWS)
            .select(ROW_NUMBER_KEY, *map(pl.selectors.by_name, self.keys), CELL_COUNT_KEY)
            .rows()
        ):
            # Scan back from the last cell while each is plausible in the column that it would have if right-aligned.
            first_shifted = cell_count
            while first_shifted and _is_plausible_cell(
                cells[first_shifted - 1], ranges[first_shifted - 1 + column_count - cell_count]
            ):
                first_shifted -= 1
            if self.omits_last_cells and all(
                _is_plausible_cell(cells[index], ranges[index]) for index in range(first_shifted, cell_count)
            ):
                continue
            for key in self.keys[first_shifted:] if first_shifted < cell_count else []:
                self.problems_by_key.setdefault(
                    key,
                    f"{self.file}, row {row}: {cell_count} of {column_count} cells, "
                    "so some may stand under the wrong names. Add "
                    "the empty cell, list the row under `skip_rows`, or set `ragged: true` if only last cells are "
                    "left off.",
                )


def _compute_plausible_range(column: pl.Series) -> tuple[float, float] | None:
    """Return the range of a numeric column, extended by its width on each side, or None for a column of text."""
    numbers = column.cast(pl.String).str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls().drop_nans()
    if 2 * len(numbers) <= column.count():
        return None
    low = numbers.to_numpy().min()
    high = numbers.to_numpy().max()
    margin = high - low or np.inf
    return low - margin, high + margin


def _is_plausible_cell(cell: str | float | None, plausible_range: tuple[float, float] | None) -> bool:
    """Return whether `cell` is missing, a number in `plausible_range`, or text where `plausible_range` is None."""
    if cell is None or cell in DEFAULT_MISSING_TOKENS:
        return True
    try:
        number = float(str(cell).replace(",", "."))
    except ValueError:
        return plausible_range is None
    return plausible_range is not None and plausible_range[0] <= number <= plausible_range[1]
