"""Read delimited text files: CSV, TSV and whitespace-separated tables."""

import csv
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import polars as pl

from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.column_statistics import QUOTED_NA
from fitline.data.parsing.numbers import is_point_decimal_mark
from fitline.data.readers.layout import LAYOUT_SAMPLE_ROWS, detect_header_layout, find_header_index
from fitline.data.readers.sheet import CELL_COUNT_KEY, Sheet, add_row_numbers, make_header
from fitline.data.readers.text_stream import (
    count_byte,
    detect_encoding,
    make_encoding_error,
    make_unsupported_format_error,
    read_text_chunks,
)
from fitline.data.readers.workbook import read_html_table
from fitline.data.sources.files import SourceFile
from fitline.errors import DataError

_SEPARATORS = "\t;|, "  # The earlier wins a tie, since commas and spaces are also common inside cells.
_XML_OR_JSON_START = re.compile(r'(?i)\s*(<\?xml|\[?\s*\{\s*")')
_HTML_START = re.compile(r"(?is)\s*(<\?xml.*?>\s*)?<(!doctype|!--|html|head|meta|body|table|style|div)\b")
_QUOTED_CELL_MARKER = "\ue001"
_SEPARATOR_SAMPLE_ROWS = 80  # Exceeds the number of rows that are searched for the header.
_HEADERLESS_SCORE = 0.01  # Just enough to outscore a separator that splits no row.

csv.field_size_limit(sys.maxsize)  # `read_text_chunks` bounds the size of a record.


def read_delimited(file: SourceFile, dataset: DatasetConfig) -> Sheet:
    """Detect the encoding, separator and header of a text file, and return a `Sheet` that streams its cells.

    A file that contains HTML is read as an HTML table.
    """
    encoding = dataset.encoding or detect_encoding(file)
    notes = (
        [] if encoding == "utf-8" else [f"{file.name} was read as {encoding}. If letters look wrong, set `encoding`."]
    )
    with closing(read_text_chunks(file, encoding)) as stream:
        sample = _decode_utf8(file, next(stream, b""))
        if _HTML_START.match(sample):
            return read_html_table(
                file, itertools.chain([sample], map(partial(_decode_utf8, file), stream)), dataset, notes
            )
    if _XML_OR_JSON_START.match(sample):
        raise make_unsupported_format_error(file)
    separator = dataset.separator or _detect_separator(sample, dataset)
    rows = list(islice(_parse_records(sample, separator), LAYOUT_SAMPLE_ROWS))
    layout = detect_header_layout(file.name, rows, dataset, maybe_from_r=separator in " \t" or sample.startswith('"'))
    header = make_header(file.name, layout.names)
    quoted_keys = _find_quoted_columns(sample, separator, layout.rows_above_data, list(header.names))
    # A writer that quotes every cell also quotes a missing value, so its quotes do not mark "NA" as text.
    quotes_mark_text = len(quoted_keys) < len(header.names)
    tokenizer = _Tokenizer(file, separator, list(header.names), encoding, dataset.missing is None, quotes_mark_text)
    return Sheet(
        file.name,
        header,
        lambda numeric_keys, _: tokenizer.iterate_blocks(layout.rows_above_data, numeric_keys),
        point_is_decimal=is_point_decimal_mark(
            rows[layout.rows_above_data :], dataset.decimal, semicolons=separator == ";"
        ),
        quoted_keys=quoted_keys if quotes_mark_text else frozenset(),
        separator=separator,
        notes=[*notes, *layout.notes],
    )


def _decode_utf8(file: SourceFile, chunk: bytes) -> str:
    """Return `chunk` as text, or raise an encoding error that names `file`."""
    try:
        return chunk.decode()
    except UnicodeDecodeError:
        raise make_encoding_error(file) from None


def _parse_records(text: str, separator: str, strict_from: int | None = None) -> Iterator[list[str]]:
    """Yield each record of `text` as a list of cells.

    From the record at index `strict_from` on, an unclosed quote raises csv.Error.
    """
    lines: Iterator[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif '" ' in text:
        padding = re.compile(rf'" +(?={re.escape(separator)}|$)')
        lines = (padding.sub('"', line) for line in lines)
    yield from islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), strict_from)
    yield from csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _detect_separator(sample: str, dataset: DatasetConfig) -> str:
    """Return the separator that a `sep=` line declares, or else the one with the best score. Default to a comma."""
    if declaration := re.match(r'"?sep=([,;|\t])', sample):
        return declaration[1]

    sample = re.sub(r"\A(\s*#.*\n)+(?=\s*#)", "", sample)

    def score_separator(separator: str) -> float:
        """Return a score from 0 to 1 for how consistently `separator` splits the sample into columns."""
        rows = [
            [cell.strip() for cell in row] for row in islice(_parse_records(sample, separator), _SEPARATOR_SAMPLE_ROWS)
        ]
        row_lengths = [len(row) for row in rows if any(row)]
        header_row_index = find_header_index(rows)
        if not row_lengths:
            return 0
        if dataset.columns:
            return row_lengths.count(len(dataset.columns)) / len(row_lengths)
        if header_row_index is None:
            # A file without a header is rejected later. The correct separator gives the correct error.
            modal_length, row_count = Counter(row_lengths).most_common(1)[0]
            if modal_length > 1 and row_count == len(row_lengths) and separator != " ":
                return 1
            return _HEADERLESS_SCORE if modal_length > 1 else 0
        column_count = len(rows[header_row_index])
        table_row_lengths = [len(row) for row in rows[header_row_index:] if any(row)]
        split_row_lengths = [length for length in table_row_lengths if length > 1]
        if (
            column_count < 2
            or 2 * len(split_row_lengths) < len(table_row_lengths)
            or (2 * len(split_row_lengths) == len(table_row_lengths) and len(table_row_lengths) > 2)
        ):
            return 0
        # Ragged rows have half weight. The score of a space is halved, since any text may contain one.
        weighted_row_count = sum(1 if length == column_count else 0.5 for length in split_row_lengths)
        return weighted_row_count / len(row_lengths) / (2 if separator == " " else 1)

    candidates = [separator for separator in _SEPARATORS if separator in sample]
    if candidates in ([], [","]):
        return ","
    scores = {separator: score_separator(separator) for separator in candidates}
    return max(candidates, key=scores.__getitem__) if any(scores.values()) else ","


def _find_quoted_columns(sample: str, separator: str, rows_above_data: int, keys: list[str]) -> frozenset[str]:
    """Return the keys of the columns whose non-missing cells are all quoted in `sample`."""
    if '"' not in sample:
        return frozenset()
    marked_sample = re.sub(r'"((?:[^"]|"")*)"', rf'"{_QUOTED_CELL_MARKER}\1"', sample)
    rows = list(islice(_parse_records(marked_sample, separator), rows_above_data, LAYOUT_SAMPLE_ROWS))
    quoted_keys = set()
    for column_index, key in enumerate(keys):
        cells = [
            row[column_index] for row in rows if row[column_index:] and row[column_index].strip() not in ("", "NA")
        ]
        if cells and all(cell.startswith(_QUOTED_CELL_MARKER) for cell in cells):
            quoted_keys.add(key)
    return frozenset(quoted_keys)


def _may_contain_na(chunk: bytes) -> bool:
    """Return False if `chunk` cannot contain NA. A search for one byte is ten times as fast as one for two."""
    return b"N" in chunk


@dataclass(frozen=True)
class _Tokenizer:
    """Splits a text file into cells.

    Polars parses well-formed chunks. The csv module parses the others, and can report which row is malformed.
    """

    file: SourceFile
    separator: str
    keys: list[str]
    encoding: str
    na_is_missing: bool
    quotes_mark_text: bool

    def iterate_blocks(self, rows_above_data: int, numeric_keys: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield one frame per chunk, with row numbers. Columns in `numeric_keys` are parsed as floats if possible."""
        row_number = 1
        for chunk in read_text_chunks(self.file, self.encoding):
            has_standard_quoting = True
            if b'"' in chunk:
                chunk = self.mark_quoted_na(chunk) if self.quotes_mark_text else chunk
                has_standard_quoting = b' "' not in chunk or f'{self.separator} "'.encode() not in chunk
            skipped_row_count = rows_above_data if row_number == 1 else 0
            frame = None
            if has_standard_quoting and not skipped_row_count and self.separator != " ":
                # The first chunk is read as text, since any column may contain identifier codes.
                frame = self.parse_with_polars(chunk, numeric_keys if row_number > 1 else ())
            if frame is None:
                frame = self.parse_with_csv_module(chunk, row_number, skipped_row_count)
            yield add_row_numbers(frame, row_number + skipped_row_count)
            row_number += skipped_row_count + frame.height

    def mark_quoted_na(self, chunk: bytes) -> bytes:
        """Replace each quoted "NA" with QUOTED_NA, so that it stays distinct from an unquoted NA."""
        return re.sub(rb'"NA"(?!")(?<!""NA")', f'"{QUOTED_NA}"'.encode(), chunk) if _may_contain_na(chunk) else chunk

    def parse_with_polars(self, chunk: bytes, numeric_keys: Collection[str]) -> pl.DataFrame | None:
        """Return the cells of `chunk`, or None if it is malformed. Retry as text if `numeric_keys` are not numeric."""
        has_quotes = b'"' in chunk
        has_na = self.na_is_missing and _may_contain_na(chunk)
        for float_keys in [numeric_keys, ()] if numeric_keys else [()]:
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(
                    chunk,
                    has_header=False,
                    separator=self.separator,
                    quote_char='"' if has_quotes else None,  # Parsing is a third faster without quoting.
                    schema={key: pl.Float64 if key in float_keys else pl.String for key in self.keys},
                    null_values=dict.fromkeys(float_keys, "NA") if float_keys and has_na else None,
                )
                # Two stray quotes would join the rows between them.
                has_merged_rows = has_quotes and frame.height != count_byte(b"\n", chunk) + (chunk[-1:] != b"\n")
                return None if has_merged_rows else self.add_cell_counts(frame, chunk, has_quotes)
        return None

    def add_cell_counts(self, frame: pl.DataFrame, chunk: bytes, has_quotes: bool) -> pl.DataFrame:
        """Return `frame` with a column of each row's cell count if any row is short, and otherwise unchanged.

        Polars pads short rows with nulls, so the separators are counted if the last column has any null.
        """
        if not frame[self.keys[-1]].has_nulls():
            return frame
        content = np.frombuffer(chunk, np.uint8)
        is_separator = content == ord(self.separator)
        separators_in_cells = pl.sum_horizontal(
            pl.lit(0), pl.col(pl.String).str.count_matches(self.separator, literal=True)
        )
        quoted_separator_counts = (
            frame.with_columns(separators_in_cells.alias(CELL_COUNT_KEY))[CELL_COUNT_KEY].to_numpy()
            if has_quotes
            else np.zeros(frame.height, int)
        )
        if np.count_nonzero(is_separator) - quoted_separator_counts.sum() == frame.height * (len(self.keys) - 1):
            return frame
        line_ends = np.append(np.flatnonzero(content == ord("\n")), len(content))[: frame.height]
        separator_counts = np.diff(np.searchsorted(np.flatnonzero(is_separator), line_ends), prepend=0)
        return frame.with_columns(pl.Series(CELL_COUNT_KEY, separator_counts - quoted_separator_counts + 1))

    def parse_with_csv_module(self, chunk: bytes, first_row_number: int, skipped_row_count: int) -> pl.DataFrame:
        """Return the cells of `chunk` as strings, without its first `skipped_row_count` rows.

        Ragged rows are padded or truncated, and a column of cell counts is then added. An unclosed quote raises
        DataError.
        """
        column_count = len(self.keys)
        rows: list[list[str]] = []
        cell_counts: list[int] = []
        try:
            for record in _parse_records(_decode_utf8(self.file, chunk), self.separator, skipped_row_count):
                cell_counts.append(
                    column_count
                    if len(record) > column_count and not "".join(record[column_count:]).strip()
                    else len(record)
                )
                rows.append(record if len(record) == column_count else (record + [""] * column_count)[:column_count])
        except csv.Error:
            raise DataError(
                f"{self.file.name}, row {first_row_number + len(rows)}: a quote opens and does not close at the end "
                'of its cell. Close it, and write a quote inside a cell as "".'
            ) from None
        columns = zip(*rows[skipped_row_count:], strict=True) if rows[skipped_row_count:] else [()] * column_count
        frame = pl.DataFrame([pl.Series(key, cells, pl.String) for key, cells in zip(self.keys, columns, strict=True)])
        is_rectangular = set(cell_counts[skipped_row_count:]) <= {0, column_count}
        return (
            frame if is_rectangular else frame.with_columns(pl.Series(CELL_COUNT_KEY, cell_counts[skipped_row_count:]))
        )
