"""Read the workbook formatting that calamine does not report: percentage cells, and OpenDocument's merged ranges."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, product
from pathlib import Path
from typing import Any

lazy import xlrd
lazy from lxml import etree

_CONTENT_MEMBER = "content.xml"
_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
type CellIndex = tuple[int, int]  # Zero-based row and column.
type CellRange = tuple[CellIndex, CellIndex]  # Top left and bottom right, inclusive.
_BUILT_IN_PERCENT_FORMATS = frozendict({"9": "0%", "10": "0.00%"})  # By number format ID.
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')  # A % in a literal is displayed, but scales nothing.
_CellIndices = Iterator[tuple[int, int]]


def is_opendocument(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _CONTENT_MEMBER in archive.namelist()


def read_opendocument_formats(path: Path, sheet_name: str) -> tuple[list[CellRange], Iterable[CellIndex]]:
    """Return an OpenDocument sheet's non-empty merged ranges, and the indices of its percentage cells."""
    merged_ranges: list[CellRange] = []
    percentages = []
    for cell, rows, columns in _iterate_nonempty_cells(path, sheet_name):
        row_span = int(cell.get(f"{_TABLE_NAMESPACE}number-rows-spanned", 1))
        column_span = int(cell.get(f"{_TABLE_NAMESPACE}number-columns-spanned", 1))
        if row_span > 1 or column_span > 1:
            merged_ranges += (
                ((row, column), (row + row_span - 1, column + column_span - 1))
                for row, column in product(rows, columns)
            )
        if cell.get(f"{_OFFICE_NAMESPACE}value-type") == "percentage" and cell.get(f"{_OFFICE_NAMESPACE}value"):
            percentages.append((rows, columns))
    return merged_ranges, chain.from_iterable(product(rows, columns) for rows, columns in percentages)


def _iterate_nonempty_cells(path: Path, sheet_name: str) -> Iterator[tuple[Any, range, range]]:
    """Yield each cell element that has a value, with the row and column indices over which it is repeated."""
    rows = range(0)
    with zipfile.ZipFile(path) as archive, archive.open(_CONTENT_MEMBER) as stream:
        for _, row in etree.iterparse(stream, tag=f"{_TABLE_NAMESPACE}table-row", remove_comments=True):
            if next(row.iterancestors(f"{_TABLE_NAMESPACE}table")).get(f"{_TABLE_NAMESPACE}name") == sheet_name:
                rows = range(rows.stop, rows.stop + int(row.get(f"{_TABLE_NAMESPACE}number-rows-repeated", 1)))
                columns = range(0)
                for cell in row:
                    columns = range(
                        columns.stop, columns.stop + int(cell.get(f"{_TABLE_NAMESPACE}number-columns-repeated", 1))
                    )
                    if cell.get(f"{_OFFICE_NAMESPACE}value-type"):
                        yield cell, rows, columns
            row.clear()


def find_excel_percent_cells(path: Path, sheet_name: str) -> _CellIndices:
    """Yield the zero-based row and column index of each cell that has a percentage format, in an xls or xlsx sheet."""
    with path.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if not is_zip:
        yield from _find_xls_percent_cells(path, sheet_name)
        return
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" in archive.namelist():
            yield from _find_xlsx_percent_cells(archive, sheet_name)


def _is_percent_format(format_code: str) -> bool:
    """Return whether an Excel number format displays its value multiplied by 100."""
    return "%" in _FORMAT_LITERAL.sub("", format_code)


def _find_xls_percent_cells(path: Path, sheet_name: str) -> _CellIndices:
    settings = {"formatting_info": True, "on_demand": True, "ragged_rows": True, "ignore_workbook_corruption": True}
    with xlrd.open_workbook(path, logfile=io.StringIO(), **settings) as book:
        percent_format_keys = {
            key for key, entry in book.format_map.items() if _is_percent_format(entry.format_str or "")
        }
        percent_styles = {style.xf_index for style in book.xf_list if style.format_key in percent_format_keys}
        if not percent_styles:
            return
        sheet = book.sheet_by_name(sheet_name)
        for row in range(sheet.nrows):
            yield from ((row, column) for column, cell in enumerate(sheet.row(row)) if cell.xf_index in percent_styles)


def _find_xlsx_percent_cells(archive: zipfile.ZipFile, sheet_name: str) -> _CellIndices:
    def find_elements(member: str, path: str) -> list[Any]:
        """Return the elements that match the ElementPath `path` in the archive's XML file `member`."""
        return etree.fromstring(archive.read(member)).findall(path)

    custom_formats = find_elements("xl/styles.xml", "{*}numFmts/{*}numFmt")
    format_codes_by_id = _BUILT_IN_PERCENT_FORMATS | {
        entry.get("numFmtId"): entry.get("formatCode", "") for entry in custom_formats
    }
    style_formats = [
        format_codes_by_id.get(style.get("numFmtId"), "")
        for style in find_elements("xl/styles.xml", "{*}cellXfs/{*}xf")
    ]
    percent_styles = {str(index) for index, code in enumerate(style_formats) if _is_percent_format(code)}
    if not percent_styles:
        return
    entry = next(
        sheet for sheet in find_elements("xl/workbook.xml", "{*}sheets/{*}sheet") if sheet.get("name") == sheet_name
    )
    relationship_id = next(value for key, value in entry.items() if key.endswith("}id"))
    target = next(
        relationship
        for relationship in find_elements("xl/_rels/workbook.xml.rels", "*")
        if relationship.get("Id") == relationship_id
    ).get("Target")
    row = -1
    with archive.open("xl/" + target.removeprefix("/").removeprefix("xl/")) as stream:
        for _, element in etree.iterparse(stream, tag="{*}row", remove_comments=True):
            # A row or cell without an `r` attribute follows the previous one.
            row = int(element.get("r", row + 2)) - 1
            column = -1
            for cell in element:
                cell_reference = cell.get("r")
                column = _parse_column_letters(cell_reference.rstrip("0123456789")) if cell_reference else column + 1
                if cell.get("s", "0") in percent_styles:
                    yield row, column
            element.clear()


@cache
def _parse_column_letters(letters: str) -> int:
    """Return the zero-based index of a spreadsheet column: 0 for A, 26 for AA."""
    return (
        sum((ord(letter) - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(letters.upper())))
        - 1
    )
