"""Read Excel and OpenDocument workbooks, and HTML tables."""

import io
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum
lazy import pandas as pd
lazy import xlrd
lazy from lxml import etree

from fitline import limits
from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.numbers import NUMERIC_CELL_MARKER, is_point_decimal_mark
from fitline.data.readers.cell_formats import (
    CellRange,
    find_excel_percent_cells,
    is_opendocument,
    read_opendocument_formats,
)
from fitline.data.readers.layout import LAYOUT_SAMPLE_ROWS, detect_header_layout
from fitline.data.readers.sheet import CELL_COUNT_KEY, Sheet, add_row_numbers, make_header
from fitline.data.readers.text_stream import make_unsupported_format_error
from fitline.data.sources.files import SourceFile
from fitline.errors import ConfigError, DataError, format_list, format_unknown_name, make_sheet_choice_error

_HTML_CELL_MARKER = "\ue002"


def read_workbook(file: SourceFile, dataset: DatasetConfig) -> Sheet:
    """Load one worksheet of an Excel or OpenDocument file into a `Sheet`, with its percentages and merged cells."""
    try:
        check_uncompressed_size(file, limits.MAX_WORKBOOK_BYTES)
        is_excel = not is_opendocument(file.path)
        with file.path.open("rb") as stream:
            sheet = _choose_sheet(file, CalamineWorkbook.from_filelike(stream), dataset, load_merges=is_excel)
        last_row, last_column = sheet.end or (0, 0)
        if (last_row + 1) * (last_column + 1) > limits.MAX_WORKBOOK_CELLS:
            raise DataError(f"{file.name} spans more than {limits.MAX_WORKBOOK_CELLS:,} cells. Save it as CSV.")
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        merged_ranges, percentages = (
            (sheet.merged_cell_ranges, find_excel_percent_cells(file.path, sheet.name))
            if is_excel
            else read_opendocument_formats(file.path, sheet.name)
        )
        _format_percent_cells(rows, percentages)
    except (CalamineError, zipfile.BadZipFile, SyntaxError, xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise DataError(f"{file.name} cannot be opened as a workbook ({error}). Save it again, or unzip it.") from None
    return make_sheet_from_grid(file.name, rows, merged_ranges, dataset, [])


def make_sheet_from_grid(
    file_name: str, rows: list[list[Any]], merged_ranges: list[CellRange], dataset: DatasetConfig, notes: list[str]
) -> Sheet:
    """Detect the header of in-memory `rows`, and return them as a `Sheet` of one block.

    `rows` is modified in place: short rows are padded, and the value of each merged range is copied to its cells.
    """
    sample = [
        [(_format_cell(cell) or "").removeprefix(NUMERIC_CELL_MARKER) for cell in row]
        for row in rows[:LAYOUT_SAMPLE_ROWS]
    ]
    layout = detect_header_layout(file_name, sample, dataset)
    header = make_header(file_name, layout.names)
    row_lengths = [len(row) for row in rows]
    column_count = max(row_lengths)
    if len(layout.names) > column_count:
        raise DataError(f"`columns` has {len(layout.names)} names, but {file_name} has {column_count} columns.")
    for row in rows if min(row_lengths) < column_count else []:
        row += [None] * (column_count - len(row))
    for (top, left), (bottom, right) in merged_ranges:
        value = rows[top][left] if layout.rows_above_data <= top < len(rows) and left < len(rows[top]) else None
        # Text merged within one row, or any value merged across a whole row, is a heading or a note, not data.
        if value is not None and not (top == bottom and (isinstance(value, str) or right - left + 1 >= column_count)):
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])
    data_rows = rows[layout.rows_above_data :]
    columns = [
        _make_column(key, [row[column_index] for row in data_rows]) for column_index, key in enumerate(header.names)
    ]
    frame = add_row_numbers(pl.DataFrame(columns), layout.rows_above_data + 1)
    if min(row_lengths) < column_count:
        frame = frame.with_columns(
            pl.Series(CELL_COUNT_KEY, row_lengths[layout.rows_above_data :]).clip(0, len(header.names))
        )
    text_cells = [[cell for cell in row if isinstance(cell, str)] for row in data_rows[:LAYOUT_SAMPLE_ROWS]]
    return Sheet(
        file_name,
        header,
        lambda *_: iter([frame]),
        is_point_decimal_mark(text_cells, dataset.decimal),
        notes=[*notes, *layout.notes],
    )


def check_uncompressed_size(file: SourceFile, max_bytes: int) -> None:
    """Raise DataError if `file` is a zip archive that expands beyond `max_bytes` or the expansion ratio limit."""
    if zipfile.is_zipfile(file.path):
        with zipfile.ZipFile(file.path) as archive:
            uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        expansion_limit = max(
            limits.COMPRESSION_CHECK_MIN_BYTES, limits.MAX_COMPRESSION_RATIO * file.path.stat().st_size
        )
        if uncompressed_bytes > min(expansion_limit, max_bytes):
            raise DataError(
                f"{file.name} expands to {uncompressed_bytes / 1e6:,.0f} MB, past the limit. Save it as CSV."
            )


def _choose_sheet(
    file: SourceFile, workbook: CalamineWorkbook, dataset: DatasetConfig, load_merges: bool
) -> CalamineSheet:
    """Return the worksheet that `dataset.sheet` names, or else the only one with a table. Raise if several have one."""
    if dataset.sheet is not None:
        for name in workbook.sheet_names:
            if name.strip().casefold() == dataset.sheet.strip().casefold():
                return workbook.get_sheet_by_name(name, load_merged_cells=load_merges)
        raise ConfigError(format_unknown_name("sheet", dataset.sheet, workbook.sheet_names), ("sheet",))
    # A chart sheet contains a copy of the plotted numbers, so it is excluded.
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if not worksheets:
        raise DataError(f"{file.name} has no sheet of cells. Give the workbook that holds the data.")
    visible = [sheet for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    sheets = [workbook.get_sheet_by_name(sheet.name, load_merged_cells=load_merges) for sheet in visible or worksheets]
    tables = [sheet for sheet in sheets if sheet.height > 2 and sheet.width > 1]
    if len(tables) > 1:
        names = [sheet.name for sheet in tables]
        raise make_sheet_choice_error(
            f"{file.name} has several sheets with data: {format_list(names)}. Choose one with `sheet`.", names
        )
    return (tables or sheets)[0]


def _make_column(key: str, cells: Sequence[Any]) -> pl.Series:
    """Return `cells` as a Float64 series if all are numbers or empty, and otherwise as a String series."""
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types <= {float, int}:
        return pl.Series(key, cells, pl.Float64)
    return pl.Series(key, cells if cell_types == {str} else [_format_cell(cell) for cell in cells], pl.String)


def _format_percent_cells(rows: list[list[Any]], cell_indices: Iterable[tuple[int, int]]) -> None:
    """Replace the numbers at `cell_indices` in place with text such as 7%, as a CSV export would write them.

    Excel keeps 15 significant digits, and rounding to those turns 0.07 into exactly 7%.
    """
    for row, column in cell_indices:
        # An empty cell may have a format too, also beyond the last value.
        if row < len(rows) and column < len(rows[row]) and type(rows[row][column]) in (float, int):
            rows[row][column] = f"{NUMERIC_CELL_MARKER}{100 * rows[row][column]:.15g}%"


def _format_cell(cell: Any) -> str | None:
    """Return a cell as text, or None if it is empty. Numbers are prefixed with NUMERIC_CELL_MARKER."""
    if isinstance(cell, CellError):
        return cell.value
    if type(cell) in (float, int):
        return NUMERIC_CELL_MARKER + repr(cell).removesuffix(".0")
    return None if cell is None else str(cell)


def read_html_table(file: SourceFile, text_chunks: Iterable[str], dataset: DatasetConfig, notes: list[str]) -> Sheet:
    """Return the HTML table whose number is `dataset.sheet`, or else the only table with data, as a `Sheet`."""
    page = io.StringIO()
    for chunk in text_chunks:
        if page.write(chunk) and page.tell() > limits.MAX_WEB_PAGE_BYTES:
            raise DataError(f"{file.name} is a web page of over {limits.MAX_WEB_PAGE_BYTES:,} bytes. Save it as CSV.")
    try:
        tables = pd.read_html(_preprocess_html(page.getvalue()), flavor="lxml", thousands=None, keep_default_na=False)
    except ValueError, SyntaxError:
        raise make_unsupported_format_error(file) from None
    tables_by_number = {str(number): table for number, table in enumerate(tables, 1)}
    if dataset.sheet is not None and dataset.sheet not in tables_by_number:
        raise ConfigError(format_unknown_name("table", dataset.sheet, tables_by_number), ("sheet",))
    candidates = (
        [dataset.sheet]
        if dataset.sheet
        else [
            table_number for table_number, table in tables_by_number.items() if min(len(table) - 1, table.shape[1]) > 1
        ]
    )
    if len(candidates) > 1:
        raise make_sheet_choice_error(
            f"{file.name} has several tables: {format_list(candidates)}. Choose one by its number, with `sheet`.",
            candidates,
        )
    grid = tables_by_number[candidates[0] if candidates else "1"].fillna("").to_numpy().tolist()
    rows = [[cell.replace(_HTML_CELL_MARKER, "").strip() for cell in row if cell] for row in grid]
    return make_sheet_from_grid(file.name, rows, [], dataset, notes)


def _preprocess_html(page: str) -> io.StringIO:
    """Rewrite `page` for pandas.read_html: make header cells ordinary, and mark each cell and superscript."""
    root = etree.fromstring(page.encode(), etree.HTMLParser(encoding="utf-8"))
    if root is None:
        raise ValueError
    # Without header tags, pandas leaves every cell as text, so types are inferred as in any other file.
    for head in root.iter("thead"):
        head.tag = "tbody"
    # pandas pads short rows with blanks, so mark the cells that exist. It would also read 86¹ as 861.
    for cell in root.iter("td", "th"):
        cell.tag = "td"
        cell.text = _HTML_CELL_MARKER + (cell.text or "")
    for superscript in root.iter("sup"):
        superscript.text = "^" + (superscript.text or "")
    return io.StringIO(etree.tostring(root, encoding="unicode", method="html"))
