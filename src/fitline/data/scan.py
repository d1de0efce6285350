"""Read one sheet, or a group of small sheets with the same layout, into the cache.

The first pass collects statistics on each block, and stores each column in the format that its first block suggests.
Only the whole column can decide what `1,234` or `01/02/2024` means, so a second pass converts any column whose format
proves wrong.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, starmap
from operator import attrgetter

import numpy as np
import polars as pl

from fitline.config.column_names import ReferencedColumns, make_column_key
from fitline.config.dataset import DatasetConfig
from fitline.data.column_usage import (
    ColumnUse,
    find_unneeded_columns,
    get_current_column_uses,
    get_potential_column_uses,
)
from fitline.data.parsing.column_statistics import (
    DECIMAL_COMMA_FORMAT,
    DECIMAL_POINT_FORMAT,
    TEXT_FORMAT,
    CellFormat,
    ColumnStatistics,
    compute_number_statistics,
    compute_text_statistics,
    compute_timestamp_statistics,
)
from fitline.data.parsing.conversion import ColumnConverter, MissingValueMarkers, parse_plain_numbers
from fitline.data.parsing.dates import are_dotted_months, are_serial_dates, parse_timestamps
from fitline.data.parsing.type_inference import InferenceContext, InferredType, infer_column_type
from fitline.data.quality.data_rows import DataRowFilter
from fitline.data.quality.summary_rows import SUMMARY_ROW_REASON, SummaryRowDetector
from fitline.data.readers.sheet import CELLS_PER_BLOCK, Sheet
from fitline.data.store import ROW_NUMBER_KEY, ROW_NUMBERS_PER_FILE, Block, ColumnBatch, ColumnChunk, RowLocation, Store
from fitline.parallel import map_in_order, report_progress, run_in_background

SMALL_FILE_BYTES = 250_000  # Grouped files parse numbers from text, which is slower from about 750 kB.
_MAX_CONCATENATED_CELLS = CELLS_PER_BLOCK // 4  # A concatenated block takes no further frame beyond this.


class SheetScan:
    """The statistics, formats and cached blocks of one sheet, or of a group of small sheets with the same layout."""

    def __init__(
        self,
        sheets: list[Sheet],
        dataset: DatasetConfig,
        selected_keys: Collection[str] | None,
        referenced_columns: ReferencedColumns,
        summary_rows: Mapping[str, list[int]],
    ) -> None:
        """Prepare to read the columns in `selected_keys`, or all if None, without each file's `summary_rows`."""
        self.sheets = sheets
        self.first_sheet = sheets[0]  # All sheets have the same layout.
        self.dataset = dataset
        self.file_names = [sheet.file_name for sheet in sheets]
        self.skipped_keys: set[str] = set()  # Shared with the reader, which skips these columns as they are added.
        self.create_reader = partial(SheetGroupReader, sheets, dataset, summary_rows, self.skipped_keys)
        self.referenced_columns = referenced_columns
        self.names = {
            key: name
            for key, name in self.first_sheet.header.names.items()
            if selected_keys is None or key in selected_keys
        }
        self.statistics = {key: ColumnStatistics() for key in self.names}
        self.on_demand_uses: dict[str, ColumnUse] = {}  # The columns that no check needs, with their potential uses.
        self.missing_markers = {
            key: MissingValueMarkers.from_settings(dataset, self.names[key]) for key in self.statistics
        }
        types = dataset.types.items()
        self.declared_dtypes: dict[str, str] = {
            key: dtype for name, dtype in types for key in (make_column_key(name), f"={name}")
        }
        # The columns stored as plain numbers in every block, and the converters of those stored in one other format.
        self.plain_number_keys = {key for key in self.statistics if self.declared_dtypes.get(key, "number") == "number"}
        self.converters: dict[str, ColumnConverter] = {}
        self.blocks: list[Block] = []
        self.row_ranges: dict[str, tuple[int, int]] = {}  # The first and last data row number, by file name.
        self.dropped_row_counts: Counter[str] = Counter()
        self.problems: dict[str, str] = {}  # Errors other than unparsable cells, by column key.
        self.decimal_mark: str | None = None  # The decimal mark of these sheets, or else the shared one.
        self.shared_decimal_mark: str | None = None  # The mark on which all files with this separator agree.
        self.cell_formats: dict[str, CellFormat] = {}  # Set once all sheets are scanned.

    def run_first_pass(self, store: Store) -> SheetScan:
        """Collect column statistics, write each block to `store` in provisional formats, and return self."""
        # Shared with the reader, which stops parsing a column as numbers once it proves non-numeric or may be codes.
        parse_as_numbers = set(self.plain_number_keys) if self.first_sheet.point_is_decimal else set()
        reader = self.create_reader()
        parse_next = partial(next, reader.iterate_blocks(parse_as_numbers), None)
        block_writes: list[tuple[int, Callable[[], list[ColumnChunk]]]] = []
        frame = parse_next()
        while frame is not None:
            # The first block's statistics are needed to parse the second. Later blocks are prefetched.
            wait_for_prefetch = run_in_background(parse_next) if block_writes else None
            if block_writes:
                self._skip_unneeded_columns()
            batch = self._process_block(frame, is_first=not block_writes)
            if block_writes:
                _, wait_for_previous_write = block_writes[-1]
                wait_for_previous_write()  # At most one block is queued in memory.
                file_name, row_number = RowLocation.from_row_number(self.file_names, frame[ROW_NUMBER_KEY][-1])
                report_progress(f"reading {file_name}, row {row_number:,}")
            block_writes.append(
                (frame.height, run_in_background(partial(store.write_batch, store.generate_name(), batch)))
            )
            frame = wait_for_prefetch() if wait_for_prefetch else None
            parse_as_numbers &= {key for key in self.plain_number_keys if not self.statistics[key].may_be_codes}
            frame = frame if wait_for_prefetch else parse_next()
        self.blocks = [
            Block(self.file_names, row_count, wait_for_pieces()) for row_count, wait_for_pieces in block_writes
        ]
        self.row_ranges = reader.row_ranges
        self.problems = reader.problems
        self.dropped_row_counts = reader.dropped_row_counts
        return self

    def _process_block(self, frame: pl.DataFrame, is_first: bool) -> ColumnBatch:
        """Add the cells of `frame` to the column statistics, and return the converted columns to store."""
        columns = frame.to_dict()
        sheet = self.first_sheet
        batch: ColumnBatch = {ROW_NUMBER_KEY: columns[ROW_NUMBER_KEY].to_numpy().astype("f8")}
        text_columns: list[pl.Series] = []
        for key, previous_statistics in self.statistics.items():
            if key in self.skipped_keys:
                continue
            cells = columns[key]
            if cells.dtype == pl.Categorical and self.declared_dtypes.setdefault(key, "category") != "category":
                cells = cells.cast(pl.String)
            if not previous_statistics.value_count and self._are_numeric_dates(cells):
                self.declared_dtypes.setdefault(key, "date")
            is_text = (
                previous_statistics.is_conclusively_text
                or previous_statistics.is_conclusively_date
                or previous_statistics.levels
                or cells.dtype == pl.Categorical
            )
            may_be_plain = not is_text and self.declared_dtypes.get(key) != "date"
            numbers = (
                parse_plain_numbers(cells, self.missing_markers[key], sheet.point_is_decimal) if may_be_plain else None
            )
            if numbers is None:
                self.plain_number_keys.discard(key)
                text_columns.append(cells)
                continue
            as_text = sheet.separator is not None or cells.dtype == pl.String
            self.statistics[key] += compute_number_statistics(
                self.file_names, batch[ROW_NUMBER_KEY], numbers, cells, as_text
            )
            self.converters.pop(key, None)
            if key in self.plain_number_keys:
                batch[key] = numbers
        process_column = partial(self._process_text_column, columns[ROW_NUMBER_KEY], is_first)
        for column_batch in map_in_order(None, process_column, text_columns):
            batch |= column_batch
        return batch

    def _get_levels(self, key: str) -> Collection[str]:
        """Return the text levels seen so far in the column `key`."""
        return self.converters[key].levels if key in self.converters else ()

    def _find_unneeded_keys(self, potential_uses: Mapping[str, ColumnUse]) -> set[str]:
        """Return the keys of `potential_uses` that no check needs, because earlier columns supply all their uses."""

        def get_current_uses(key: str) -> ColumnUse:
            if key in self.on_demand_uses or key in self.problems or key in self.first_sheet.header.duplicate_keys:
                return ColumnUse.NONE
            return get_current_column_uses(
                self.statistics[key], infer_type_from_scans([self], key, self.names[key]), self._get_levels(key)
            )

        return find_unneeded_columns({key: get_current_uses(key) for key in self.names}, potential_uses)

    def _skip_unneeded_columns(self) -> None:
        """Mark the columns that no check needs as on-demand, and skip them unless the config references them.

        Plain numbers are always read, since they are cheap and the most likely to be referenced next.
        """
        undecided_keys = (
            key for key in self.names if key not in self.plain_number_keys and key not in self.on_demand_uses
        )
        potential_uses = {
            key: get_potential_column_uses(key, self.statistics[key], self._get_levels(key)) for key in undecided_keys
        }
        for key in self._find_unneeded_keys(potential_uses) if potential_uses else ():
            self.on_demand_uses[key] = potential_uses[key]
            if self.names[key] not in self.referenced_columns:
                self.skipped_keys.add(key)
                self.converters.pop(key, None)

    def has_skipped_needed_column(self) -> bool:
        """Return whether a skipped column is needed after all, as when an earlier column proved not to be a date."""
        return bool(self.skipped_keys) and not self.skipped_keys <= self._find_unneeded_keys(self.on_demand_uses)

    def _are_numeric_dates(self, cells: pl.Series) -> bool:
        """Return whether `cells` look like numbers but are serial dates, or months such as 10.2023."""
        name = self.names[cells.name]
        missing_markers = self.missing_markers[cells.name]
        return cells.dtype != pl.Categorical and (
            are_serial_dates(name, cells, missing_markers.numbers) or are_dotted_months(cells, missing_markers.tokens)
        )

    def _process_text_column(self, row_numbers: pl.Series, is_first: bool, cells: pl.Series) -> ColumnBatch:
        """Update the statistics of a column that is not plain numbers, and return its converted values, if any.

        The converter is chosen if `is_first` marks the first block. Without a converter, the result is empty.
        """
        key = cells.name
        if (days := self._parse_if_timestamps(cells)) is not None:
            self.statistics[key] += compute_timestamp_statistics(cells, self.statistics[key])
            return {key: days.to_numpy()}
        if cells.dtype != pl.Categorical:
            text = cells.cast(pl.String)
            is_declared_date = self.declared_dtypes.get(key) == "date"
            self.statistics[key] += compute_text_statistics(
                self.file_names,
                row_numbers,
                text,
                self.missing_markers[key].tokens,
                is_declared_date,
                self.statistics[key],
            )
        if is_first:
            self.converters[key] = self._make_converter(
                key, infer_type_from_scans([self], key, self.names[key]).cell_format
            )
        return self.converters[key](cells) if key in self.converters else {}

    def _parse_if_timestamps(self, cells: pl.Series) -> pl.Series | None:
        """Return days since 1970 if a known date column has only ISO timestamps in `cells`, or else None.

        This fast path avoids trying each format.
        """
        key = cells.name
        is_known_date = (
            self.statistics[key].is_conclusively_text_date and not self.missing_markers[key].configured_tokens
        )
        is_stored_as_date = key in self.converters and self.converters[key].cell_format.dtype == "date"
        return parse_timestamps(cells) if is_known_date and is_stored_as_date and cells.dtype == pl.String else None

    def _make_converter(self, key: str, cell_format: CellFormat) -> ColumnConverter:
        return ColumnConverter(cell_format, self.missing_markers[key], key in self.first_sheet.quoted_keys)

    def may_have_per_file_formats(self) -> bool:
        """Return whether the grouped files may use different number or date formats, and so need separate scans."""
        expected_mark = "." if self.first_sheet.point_is_decimal else ","
        is_mark_confirmed = expected_mark == (self.dataset.decimal or self.shared_decimal_mark)

        def may_differ_in_column(key: str, cell_format: CellFormat) -> bool:
            statistics = self.statistics[key]
            if statistics.has_digitless_cell or self.declared_dtypes.get(key) in ("text", "category"):
                return False
            if "number" in statistics.ambiguous_cells:
                return not (is_mark_confirmed and cell_format.notation == expected_mark)
            return cell_format == TEXT_FORMAT and statistics.has_mixed_formats

        return len(self.sheets) > 1 and any(starmap(may_differ_in_column, self.cell_formats.items()))

    def convert_remaining_columns(self, store: Store) -> None:
        """Read the sheets again to convert and store each column that is not yet stored in its final format."""
        stored_formats = {key: [DECIMAL_POINT_FORMAT, DECIMAL_COMMA_FORMAT] for key in self.plain_number_keys}
        stored_formats |= {key: [converter.cell_format] for key, converter in self.converters.items()}
        new_converters = {
            key: self._make_converter(key, cell_format)
            for key, cell_format in self.cell_formats.items()
            if cell_format not in stored_formats.get(key, [])
        }
        self.converters |= new_converters
        if not new_converters:
            return
        for index, frame in enumerate(self.create_reader().iterate_blocks(())):
            if index:
                report_progress(f"converting {self.first_sheet.file_name}, {index / len(self.blocks):.0%}")
            column_batches = map_in_order(
                None, lambda cells: new_converters[cells.name](cells), [frame[key] for key in new_converters]
            )
            batch = {key: values for column_batch in column_batches for key, values in column_batch.items()}
            self.blocks[index].chunks.extend(store.write_batch(store.generate_name(), batch))

    def find_summary_rows(self) -> dict[str, list[int]]:
        """Return the numbers of the rows that hold totals or other summaries, by file name."""
        if not (self.blocks and self.first_sheet.may_be_hand_edited) or self.dataset.footer == 0:
            return {}
        numeric_keys = [
            key
            for key, cell_format in self.cell_formats.items()
            if cell_format.dtype == "number" and self.statistics[key].value_count
        ]
        text_names = {
            key: self.names[key] for key, cell_format in self.cell_formats.items() if cell_format == TEXT_FORMAT
        }
        rows_by_file = {}
        for file_blocks in group_blocks_by_file(self.blocks, [*numeric_keys, *text_names]):
            if row_numbers := SummaryRowDetector(
                file_blocks, numeric_keys, text_names, self.dataset
            ).find_summary_rows():
                rows_by_file[file_blocks[0].first_file] = row_numbers
        return rows_by_file


def merge_column_statistics(scans: Sequence[SheetScan], key: str) -> ColumnStatistics:
    """Return the statistics of the column `key`, summed over the `scans` that have it."""
    return sum((scan.statistics[key] for scan in scans if key in scan.statistics), ColumnStatistics())


def infer_type_from_scans(scans: Sequence[SheetScan], key: str, name: str) -> InferredType:
    """Infer the type of the column `key` from the merged statistics of `scans`, all of which must have it."""
    first_scan = scans[0]
    point_may_group_thousands = not all(scan.first_sheet.point_is_decimal for scan in scans)
    is_quoted = any(key in scan.first_sheet.quoted_keys for scan in scans)
    declared_dtype = next((scan.declared_dtypes[key] for scan in scans if key in scan.declared_dtypes), None)
    row_ranges = ChainMap(*(scan.row_ranges for scan in scans))
    context = InferenceContext(
        name,
        first_scan.dataset,
        declared_dtype,
        first_scan.decimal_mark,
        point_may_group_thousands,
        is_quoted,
        row_ranges,
    )
    return infer_column_type(merge_column_statistics(scans, key), context)


def group_small_sheets(sheets: Sequence[Sheet]) -> list[list[Sheet]]:
    """Group consecutive small sheets that have the same layout. Every other sheet forms a group of its own."""
    groups: list[list[Sheet]] = []
    for sheet in sheets:
        if groups and sheet.is_small and sheet == groups[-1][0]:
            groups[-1].append(sheet)
        else:
            groups.append([sheet])
    return groups


class SheetGroupReader:
    """One pass over the data rows of a group of sheets, without each file's summary rows."""

    def __init__(
        self,
        sheets: Sequence[Sheet],
        dataset: DatasetConfig,
        summary_rows: Mapping[str, list[int]],
        skipped_keys: Collection[str],
    ) -> None:
        self.row_readers = [
            DataRowFilter(sheet, dataset, {SUMMARY_ROW_REASON: summary_rows.get(sheet.file_name, [])}, skipped_keys)
            for sheet in sheets
        ]

    def iterate_blocks(self, numeric_keys: Collection[str]) -> Iterator[pl.DataFrame]:
        """Return an iterator of blocks. Several sheets are concatenated, and `numeric_keys` is then ignored."""
        if len(self.row_readers) == 1:
            return self.row_readers[0].iter_blocks(numeric_keys)
        frames = (
            (index, frame) for index, row_reader in enumerate(self.row_readers) for frame in row_reader.iter_blocks(())
        )
        return map(_concatenate_frames, _batch_frames(frames))

    @property
    def row_ranges(self) -> dict[str, tuple[int, int]]:
        """The numbers of the first and last data row, by file name."""
        return {
            row_reader.sheet.file_name: (row_reader.first_row, row_reader.last_row) for row_reader in self.row_readers
        }

    @property
    def dropped_row_counts(self) -> Counter[str]:
        """The number of dropped rows in all sheets, by reason."""
        return sum((row_reader.dropped_counts for row_reader in self.row_readers), Counter())

    @property
    def problems(self) -> dict[str, str]:
        """The error messages from the readers and from short rows, by column key."""
        return {
            key: message
            for row_reader in self.row_readers
            for key, message in (row_reader.sheet.problems | row_reader.short_rows.problems_by_key).items()
        }


def _batch_frames(frames: Iterable[tuple[int, pl.DataFrame]]) -> Iterator[list[tuple[int, pl.DataFrame]]]:
    """Group consecutive (file index, frame) pairs that have the same schema into batches of bounded size."""
    for _, same_schema_frames in groupby(frames, lambda pair: (pair[1].columns, pair[1].dtypes)):
        indexed_frames: list[tuple[int, pl.DataFrame]] = []
        cell_count = 0
        for index, frame in same_schema_frames:
            if cell_count > _MAX_CONCATENATED_CELLS:
                yield indexed_frames
                indexed_frames = []
                cell_count = 0
            indexed_frames.append((index, frame))
            cell_count += frame.height * frame.width
        yield indexed_frames


def _concatenate_frames(indexed_frames: list[tuple[int, pl.DataFrame]]) -> pl.DataFrame:
    """Concatenate (file index, frame) pairs, and encode each file index in the row numbers."""
    file_indices, frames = zip(*indexed_frames, strict=True)
    row_offsets = ROW_NUMBERS_PER_FILE * np.repeat(file_indices, [frame.height for frame in frames])
    return pl.concat(frames, rechunk=True).with_columns(pl.col(ROW_NUMBER_KEY) + row_offsets)


def group_blocks_by_file(blocks: list[Block], keys: Collection[str]) -> Iterator[list[Block]]:
    """Return an iterator of each file's blocks, splitting concatenated ones. The blocks have at least `keys`."""
    if len(blocks[0].files) == 1:
        return iter([blocks])
    parts = (part for block in blocks for part in _split_block_by_file(block, keys))
    return (list(file_blocks) for _, file_blocks in groupby(parts, attrgetter("files")))


def _split_block_by_file(block: Block, keys: Collection[str]) -> Iterator[Block]:
    """Yield one in-memory block for each file in a concatenated `block`, with the columns `keys`."""
    batch = block.load({ROW_NUMBER_KEY, *keys})
    file_indices, batch[ROW_NUMBER_KEY] = np.divmod(batch[ROW_NUMBER_KEY], ROW_NUMBERS_PER_FILE)
    distinct_indices, starts, row_counts = np.unique(file_indices.astype(int), return_index=True, return_counts=True)
    for file_index, start, row_count in zip(distinct_indices, starts, row_counts, strict=True):
        file_batch = {key: values[start : start + row_count] for key, values in batch.items()}
        yield Block(
            [block.files[file_index]], int(row_count), [ColumnChunk(list(file_batch), in_memory_batch=file_batch)]
        )
