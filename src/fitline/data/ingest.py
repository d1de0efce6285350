"""Read sheets into the cache as one table, with one inferred type for each column."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import cast

from fitline import limits
from fitline.config.column_names import ALL_COLUMNS_REFERENCED, ReferencedColumns
from fitline.config.dataset import DatasetConfig
from fitline.data.parsing.column_statistics import (
    DIGIT_CODE_FORMAT,
    HOURS_MINUTES_FORMAT,
    MINUTES_SECONDS_FORMAT,
    SERIAL_DATE_FORMAT,
    TEXT_FORMAT,
    CellFormat,
    ColumnStatistics,
)
from fitline.data.parsing.dates import DEFAULT_FIRST_YEAR, has_time_zone
from fitline.data.parsing.numbers import describe_unit_conflict
from fitline.data.parsing.periods import detect_spelled_resolution
from fitline.data.parsing.type_inference import infer_decimal_mark
from fitline.data.readers.sheet import Sheet
from fitline.data.scan import SheetScan, group_small_sheets, infer_type_from_scans, merge_column_statistics
from fitline.data.store import Store
from fitline.data.table import Column, Table
from fitline.errors import DataError, format_list, quote_value
from fitline.results.dataset import ColumnDtype


def ingest_sheets(
    sheets: Sequence[Sheet],
    dataset: DatasetConfig,
    store: Store,
    selected_keys: Collection[str] | None = None,
    referenced_columns: ReferencedColumns = ALL_COLUMNS_REFERENCED,
) -> Table:
    """Concatenate `sheets` by column name, infer the column types, write the values to `store`, and return the table.

    `selected_keys` limits the table to those columns. Columns outside `referenced_columns` may be left unparsed if no
    check needs them. Totals rows are excluded.
    """
    summary_rows: dict[str, list[int]] = {}  # Row numbers, by file name.

    def scan_groups(sheet_groups: Iterable[list[Sheet]]) -> list[SheetScan]:
        """Scan each group of sheets. Repeat a scan with all columns if it skipped one that is needed."""
        scans = (
            SheetScan(group, dataset, selected_keys, referenced_columns, summary_rows).run_first_pass(store)
            for group in sheet_groups
        )
        return [
            SheetScan(scan.sheets, dataset, selected_keys, ALL_COLUMNS_REFERENCED, summary_rows).run_first_pass(store)
            if scan.has_skipped_needed_column()
            else scan
            for scan in scans
        ]

    scans = scan_groups(group_small_sheets(sheets))
    while True:
        columns = _infer_columns(scans)
        per_file_scans = {
            scan: scan_groups([sheet] for sheet in scan.sheets) for scan in scans if scan.may_have_per_file_formats()
        }
        if per_file_scans:
            scans = [part for scan in scans for part in per_file_scans.get(scan, [scan])]
            continue
        for scan in scans:
            scan.convert_remaining_columns(store)
        new_summary_rows = {
            file_name: row_numbers for scan in scans for file_name, row_numbers in scan.find_summary_rows().items()
        }
        if not new_summary_rows:
            return _build_table(sheets, scans, columns, summary_rows, dataset)
        # Read again without the summary rows, whose labels may have made a numeric column look like text.
        summary_rows |= {
            file_name: sorted([*summary_rows.get(file_name, []), *row_numbers])
            for file_name, row_numbers in new_summary_rows.items()
        }
        scans = scan_groups(group_small_sheets(sheets))


def _infer_columns(scans: list[SheetScan]) -> list[Column]:
    """Set the decimal mark and column formats of each scan, and return the metadata of every column."""
    if not any(scan.blocks for scan in scans):
        raise DataError(f"{scans[0].first_sheet.file_name} has a header, but no rows of data.")
    names = {key: name for scan in reversed(scans) for key, name in scan.names.items()}
    keys = dict.fromkeys(key for scan in scans for key in scan.names)
    for separator in {scan.first_sheet.separator for scan in scans}:
        same_separator_scans = [scan for scan in scans if scan.first_sheet.separator == separator]
        marks = [infer_decimal_mark(list(scan.statistics.values())) for scan in same_separator_scans]
        shared_mark = (
            infer_decimal_mark([merge_column_statistics(same_separator_scans, key) for key in keys])
            if len(set(marks) - {None}) < 2
            else None
        )
        for scan, mark in zip(same_separator_scans, marks, strict=True):
            scan.decimal_mark = mark or shared_mark
            scan.shared_decimal_mark = shared_mark
    return [_infer_column(key, names[key], scans) for key in keys]


def _build_table(
    sheets: Sequence[Sheet],
    scans: list[SheetScan],
    columns: list[Column],
    summary_rows: dict[str, list[int]],
    dataset: DatasetConfig,
) -> Table:
    """Assemble the table from the blocks of `scans`, with its row counts and its notes on how the files were read."""
    blocks = [block for scan in scans for block in scan.blocks]
    notes = [note for sheet in sheets for note in sheet.notes]
    notes += [
        f"Left out of {file_name} as totals or other summaries: row {format_list(row_numbers)}."
        for file_name, row_numbers in summary_rows.items()
    ]
    for column in columns:
        cell_formats = sorted({scan.cell_formats[column.key] for scan in scans if column.key in scan.cell_formats})
        notes += dict.fromkeys(
            filter(None, (_format_parsing_note(cell_format, column.name) for cell_format in cell_formats))
        )
    dropped_row_counts = sum((scan.dropped_row_counts for scan in scans), Counter[str]())
    rows_read = sum(block.row_count for block in blocks) + dropped_row_counts.total()
    final_columns = [_add_conversion_metadata(column, scans) for column in columns]
    return Table(final_columns, blocks, dataset.read_options, rows_read, dict(dropped_row_counts), notes)


def _add_conversion_metadata(column: Column, scans: list[SheetScan]) -> Column:
    """Return `column` with the levels, UTC offset flags and on-demand flag that the scans recorded."""
    converters = [scan.converters[column.key] for scan in scans if column.key in scan.converters]
    levels = set().union(*(converter.levels for converter in converters))
    has_level_list = (
        any(converter.cell_format.dtype == "text" for converter in converters)
        and len(levels) <= limits.MAX_COEFFICIENTS
    )
    has_offsets = any(converter.has_offsets for converter in converters)
    on_demand = any(column.key in scan.on_demand_uses for scan in scans)
    column = replace(column, has_time_zone=column.has_time_zone or has_offsets)
    return replace(
        column, levels=sorted(levels) if has_level_list else None, has_offsets=has_offsets, is_typed_on_demand=on_demand
    )


def _format_parsing_note(cell_format: CellFormat, name: str) -> str | None:
    """Return the report's note on how the column `name` was interpreted, or None if its format needs no note."""
    if cell_format == DIGIT_CODE_FORMAT:
        return (
            f"The digits in {quote_value(name)} were kept as names. "
            "For amounts, give it the type `number` under `types`."
        )
    if cell_format == SERIAL_DATE_FORMAT:
        return f"The numbers in {quote_value(name)} were read as dates."
    if cell_format.first_year != DEFAULT_FIRST_YEAR:
        return f"The two-digit years in {quote_value(name)} were read as the century from {cell_format.first_year}."
    if cell_format == HOURS_MINUTES_FORMAT:
        return f"{quote_value(name)} was read as a quantity, so that 1:30, 1:30:00 and 1h 30m are 1.5."
    if cell_format == MINUTES_SECONDS_FORMAT:
        return f"{quote_value(name)} was read as hours, so that 30:00 is 0.5 and 1:30:00 is 1.5."
    return (
        f"{quote_value(cell_format.affix)} was dropped from the numbers in {quote_value(name)}."
        if cell_format.affix
        else None
    )


def _infer_column(key: str, name: str, scans: list[SheetScan]) -> Column:
    """Choose the format of the column `key` in each scan, and return the column's metadata, including any problem."""
    column_scans = [scan for scan in scans if key in scan.names]
    if any(key in scan.skipped_keys for scan in column_scans):
        return Column.make_unread(key, name)
    inferred_types = [infer_type_from_scans(column_scans, key, name)] * len(column_scans)
    if inferred_types[0].cell_format == TEXT_FORMAT and len(column_scans) > 1:
        # Each file may have its own way to write numbers or dates.
        per_scan_types = [infer_type_from_scans([scan], key, name) for scan in column_scans]
        if (
            len({inferred_type.cell_format.dtype for inferred_type in per_scan_types}) == 1
            and per_scan_types[0].cell_format.dtype != "text"
        ):
            inferred_types = per_scan_types
    elif inferred_types[0].cell_format.dtype == "number":
        # A value such as 1.5 in one file does not decide what 4,125 means in another.
        inferred_types = [
            infer_type_from_scans([scan], key, name)
            if "number" in scan.statistics[key].ambiguous_cells
            else inferred_types[0]
            for scan in column_scans
        ]
    for scan, inferred_type in zip(column_scans, inferred_types, strict=True):
        scan.cell_formats[key] = inferred_type.cell_format
    files_by_unit = {
        scan.cell_formats[key].affix: scan.first_sheet.file_name
        for scan in reversed(column_scans)
        if scan.statistics[key].value_count
    }
    problem = next(
        filter(None, (inferred_type.problem for inferred_type in inferred_types)),
        describe_unit_conflict(name, files_by_unit),
    )
    for scan in column_scans:
        problem = scan.problems.get(key, problem)
        if key in scan.first_sheet.header.duplicate_keys:
            problem = f"{scan.first_sheet.file_name} has more than one column named {quote_value(name)}. Rename one."
    statistics = merge_column_statistics(column_scans, key)
    is_empty = not statistics.value_count and inferred_types[0].cell_format != TEXT_FORMAT
    level_order = list(
        dict.fromkeys(level for scan in column_scans for level in scan.first_sheet.level_orders.get(key, []))
    )
    is_float32 = any(key in scan.first_sheet.float32_keys for scan in column_scans)
    dtype = cast(ColumnDtype, inferred_types[0].cell_format.dtype)
    unit = next(iter(files_by_unit), "")
    column = Column(
        key,
        name,
        dtype,
        problem,
        is_empty=is_empty,
        level_order=level_order or None,
        unit=unit,
        is_single_precision=is_float32,
    )
    column = replace(column, bare_na_problem=inferred_types[0].bare_na_problem)
    return _add_date_spelling(column, statistics) if dtype == "date" else column


def _add_date_spelling(column: Column, statistics: ColumnStatistics) -> Column:
    """Return a date `column` with the time zone flag and the resolution that the text of its first value shows."""
    first_text = statistics.first_cell.text if statistics.first_cell else ""
    return replace(
        column, has_time_zone=has_time_zone(first_text), spelled_resolution=detect_spelled_resolution(first_text)
    )
