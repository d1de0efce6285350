"""The design matrix of one regression, built one batch at a time from the table's blocks."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from fitline.config.column_names import make_column_key
from fitline.config.specification import Role, Specification
from fitline.data.column_usage import YEAR_KEYS
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch, concatenate_column_batches, select_batch_rows
from fitline.data.table import Column, Table, format_column_value
from fitline.data.transforms.recipes import DerivationRecipes, repeat_derivations
from fitline.errors import DataError, prefix_config_path
from fitline.models.design.coding import Coding, encode_levels, make_coding
from fitline.models.design.cohorts import find_event_timing
from fitline.models.design.event_time import add_event_time_term
from fitline.models.design.instruments import (
    check_instruments_exogenous,
    check_undeclared_products,
    find_endogenous_columns,
)
from fitline.models.design.knots import compute_spline_knots
from fitline.models.design.model import BoundModel, bind_model
from fitline.models.design.periods import PERIOD_ROLE
from fitline.models.design.response import (
    check_response,
    find_separated_levels,
    recode_binary_response,
    require_integer_counts,
    require_large_levels,
)
from fitline.models.design.sample_statistics import SampleStatistics, compute_sample_statistics
from fitline.models.design.selection import RowSelection
from fitline.models.design.strata import Strata
from fitline.numerics.batches import BatchStream, Centering, DesignBatch

BATCH_ELEMENT_COUNT = 1 << 19  # Fits the CPU cache, yet is large enough that threads seldom wait for the GIL.
_MAX_BATCHES_PER_PARTITION = 32
_MAX_PARTITION_ELEMENTS = 1 << 23
_WIDE_COLUMN_COUNT = 2000  # At this many columns, each square matrix of a batch takes 32 MB.
_GROUP_SUM_ROLES = (Role.CLUSTER, Role.SECOND_CLUSTER, Role.ENTITY, Role.TIME)
_MAX_CACHED_CODES = 50_000_000  # Each takes up to four bytes.

type LevelCodes = dict[int | str, np.ndarray]  # each row's level, by variable index or by role
_TIME_KEYS = YEAR_KEYS | set(
    map(make_column_key, ("time", "t", "period", "wave", "quarter", "month", "week", "day", "date"))
)
_MIN_ENTITY_LEVELS = 5  # A factor with fewer, such as sex or region, gives too few clusters for a usable interval.


@dataclass(frozen=True)
class _BlockSpan:
    """A consecutive range of the selected rows of one block."""

    block_index: int
    offset_in_block: int  # among the block's selected rows
    row_count: int
    start: int  # among all rows of the fit
    block_start: int  # the position of the block's first observation

    def slice_batch(self, batch: ColumnBatch) -> ColumnBatch:
        """Return this span's part of `batch`, which holds all selected rows of the block."""
        return {
            key: values[self.offset_in_block : self.offset_in_block + self.row_count] for key, values in batch.items()
        }


@dataclass(frozen=True)
class Design:
    """A regression's selected rows and coded columns, which can be read repeatedly as batches."""

    spec: Specification
    selection: RowSelection
    sample_statistics: SampleStatistics
    strata: Strata
    stored_centering: Centering | None = None
    code_cache: dict[int, LevelCodes] = field(default_factory=dict)  # by the first row of each partition already read

    @property
    def model(self) -> BoundModel:
        return self.selection.model

    @property
    def table(self) -> Table:
        return self.selection.table

    @property
    def coding(self) -> Coding:
        return self.strata.coding

    @cached_property
    def recipes(self) -> DerivationRecipes:
        return DerivationRecipes(self.table)

    @cached_property
    def endogenous_columns(self) -> list[int]:
        """The indices of the design columns whose terms depend on an instrumented column."""
        model = self.model
        if not model.instruments.instrumented:
            return []
        keys = find_endogenous_columns(model.instruments.instrumented, model.predictor_columns, self.recipes)
        variables = {
            index
            for index, variable in enumerate(model.variables)
            if any(column.key in keys for column in variable.expression.columns)
        }
        return [
            column for term in self.coding.terms if variables.intersection(term.variables) for column in term.columns
        ]

    @property
    def dense_batch_size(self) -> int:
        """The number of rows in a batch whose columns are all stored densely."""
        return max(BATCH_ELEMENT_COUNT // (self.coding.column_count + 1), 4 * self.coding.column_count)

    @cached_property
    def batch_size(self) -> int:
        """The number of rows per batch.

        Stratified batches are larger, since each batch costs the cube of the column count whatever its size. They are
        not if the sums by cluster, which have an entry per column, would be too large.
        """
        column_count = self.coding.column_count
        stored_column_count = self.strata.stored_column_count
        group_count = math.prod(
            count for role, count in self.sample_statistics.group_counts.items() if role in _GROUP_SUM_ROLES
        )
        if stored_column_count == column_count or group_count * column_count > _MAX_PARTITION_ELEMENTS:
            return self.dense_batch_size
        return max(
            self.dense_batch_size,
            min(max(BATCH_ELEMENT_COUNT, column_count**3 // 64), _MAX_PARTITION_ELEMENTS // 2)
            // (stored_column_count + 4),
        )

    @cached_property
    def batches(self) -> BatchStream:
        batches = BatchStream(
            [partial(self._iter_partition_batches, partition) for partition in self._partitions],
            self.coding.column_count > _WIDE_COLUMN_COUNT,
        )
        return BatchStream.from_batches(*batches.loaders[0]()) if len(batches.loaders) == 1 else batches

    def get_batches_from_files(self, files: Collection[str]) -> BatchStream:
        """Return the batches of the partitions whose first block starts in one of `files`."""
        partitions = (
            partition
            for partition in self._partitions
            if self.table.blocks[partition[0].block_index].first_file in files
        )
        return BatchStream([partial(self._iter_partition_batches, partition) for partition in partitions])

    @cached_property
    def _partitions(self) -> list[list[_BlockSpan]]:
        """The spans that each parallel task reads. Adjacent small blocks, as from many small files, share one batch."""
        starts = accumulate(self.sample_statistics.block_row_counts, initial=0)
        block_starts = accumulate(self.sample_statistics.block_observation_counts, initial=0)
        batches_per_partition = min(
            _MAX_BATCHES_PER_PARTITION,
            max(_MAX_PARTITION_ELEMENTS // (self.batch_size * self.strata.stored_column_count), 1),
        )
        step = self.batch_size * batches_per_partition
        partitions: list[list[_BlockSpan]] = []
        for index, (count, start, block_start) in enumerate(
            zip(self.sample_statistics.block_row_counts, starts, block_starts, strict=False)
        ):
            for first in range(0, count, step):
                span = _BlockSpan(index, first, min(step, count - first), start + first, block_start)
                if partitions and span.start + span.row_count - partitions[-1][0].start <= self.batch_size:
                    partitions[-1].append(span)
                else:
                    partitions.append([span])
        return partitions

    @cached_property
    def centering(self) -> Centering:
        """The stored centering, or else one estimated from the first batch."""
        return self.stored_centering or self.estimate_centering(next(iter(self.batches.loaders[0]())))

    def estimate_centering(self, rows: DesignBatch) -> Centering:
        """Return centering constants near the means of `rows`. y is centered only for a linear family."""
        return Centering.from_batch(rows, self.coding.intercept, self.spec.family_traits.is_linear)

    def _iter_partition_batches(self, partition: list[_BlockSpan]) -> Iterator[DesignBatch]:
        """Load the rows of `partition` and yield them as design batches."""
        model = self.model
        codes = self.code_cache.get(partition[0].start)
        columns = model.columns if codes is None else model.number_columns
        blocks = [self.load_fitted_values(span.block_index, columns) for span in partition]
        batch = concatenate_column_batches(
            [span.slice_batch(block_values) for span, block_values in zip(partition, blocks, strict=True)]
        )
        codes = self._encode_partition_levels(partition, batch) if codes is None else _convert_codes(codes, np.intp)
        encoded = [
            codes[index] if index in codes else variable.expression(batch)
            for index, variable in enumerate(model.variables)
        ]
        roles = {role: values for role, values in codes.items() if isinstance(role, str)}
        start = partition[0].block_start + int(
            model.weighting.count_observations(blocks[0])[: partition[0].offset_in_block].sum()
        )
        # The encoded variables stand in for x, which is only expanded a batch at a time.
        partition_rows = model.weighting.make_design_batch(
            batch, model.response(batch), self.sample_statistics.mean_sampling_weight
        )
        if model.instruments.columns:
            partition_rows = replace(
                partition_rows, instruments=np.array([column(batch) for column in model.instruments.columns]).T
            )
        for span, rows in replace(partition_rows, start=start, roles=roles).iter_slices(self.batch_size):
            yield replace(rows, columns=self.strata.build_matrix([values[span] for values in encoded]))

    def _encode_partition_levels(self, partition: list[_BlockSpan], batch: ColumnBatch) -> LevelCodes:
        """Return the level codes of every category and role in `batch`, and cache them if the table is small enough.

        Looking up levels costs more than the rest of a pass.
        """
        model = self.model
        codes: LevelCodes = {
            index: encode_levels(model.variables[index].expression(batch), levels.values)
            for index, levels in self.coding.levels.items()
        }
        for role, expression in model.roles.items():
            groups = self.sample_statistics.groups[role]
            equivalent_role = next(
                (other for other in model.roles if other in codes and self.sample_statistics.groups[other] is groups),
                None,
            )
            codes[role] = codes[equivalent_role] if equivalent_role else encode_levels(expression(batch), groups)
        if model.time and self.sample_statistics.periods:
            codes[PERIOD_ROLE] = self.sample_statistics.periods.encode_times(batch[model.time.key])
        if 0 < self.sample_statistics.row_count * len(codes) <= _MAX_CACHED_CODES:
            self.code_cache[partition[0].start] = _convert_codes(codes, _downcast_codes)
        return codes

    def encode_variables(self, batch: ColumnBatch) -> list[np.ndarray]:
        """Evaluate the model's variables on `batch`, with each category as level indices."""
        return self.coding.encode_variables([variable.expression(batch) for variable in self.model.variables])

    def iter_fitted_values(self, columns: list[Column]) -> Iterator[ColumnBatch]:
        """Yield the table's values of `columns` in the fitted rows, one block at a time."""
        return (self.load_fitted_values(index, columns) for index in self.fitted_block_indices)

    @property
    def fitted_block_indices(self) -> list[int]:
        """The indices of the blocks that contain at least one fitted row."""
        return [index for index, count in enumerate(self.sample_statistics.block_row_counts) if count]

    def load_fitted_values(self, block_index: int, columns: list[Column]) -> ColumnBatch:
        """Return the table's values of `columns` in the fitted rows of one block."""
        block = self.table.blocks[block_index]
        values = self.table.load_block(block, columns)
        return (
            values
            if self.sample_statistics.block_row_counts[block_index] == block.row_count
            else select_batch_rows(values, self.selection.find_used_indices(block))
        )

    def add_derived_columns(self, table: Table, for_testing: bool = False) -> Table:
        """Return `table` with the derived columns needed to predict its rows, or with `for_testing` to score them."""
        return repeat_derivations(
            self.table, table, self.model.test_columns if for_testing else self.model.input_columns
        )

    def apply_to_selection(self, selection: RowSelection) -> Design:
        """Return a design with the same coding and absorbed levels for `selection`, whose rows were not fitted."""
        statistics = compute_sample_statistics(selection)
        absorbed = {role: self.sample_statistics.groups[role] for role in self.model.absorbed}
        return Design(self.spec, selection, replace(statistics, groups=statistics.groups | absorbed), self.strata)

    def iter_values_at(self, positions: np.ndarray, columns: list[Column]) -> Iterator[tuple[Block, ColumnBatch]]:
        """Yield each block with its values of `columns` at the ascending observation `positions` of the fit."""
        starts = np.cumsum([0, *self.sample_statistics.block_observation_counts])
        block_indices = np.searchsorted(starts, positions, side="right") - 1
        for block_index in np.unique(block_indices):
            block = self.table.blocks[block_index]
            used = (
                np.arange(block.row_count)
                if self.sample_statistics.block_row_counts[block_index] == block.row_count
                else self.selection.find_used_indices(block)
            )
            rows = positions[block_indices == block_index] - starts[block_index]
            if frequency := self.model.weighting.frequency:
                ends = np.cumsum(frequency(self.table.load_block(block, frequency.columns))[used])
                rows = np.searchsorted(ends, rows, side="right")
            yield block, select_batch_rows(self.table.load_block(block, columns), used[rows])

    def get_row_labels(self, positions: np.ndarray) -> list[str]:
        """Return a label for each observation in `positions`: its `label` values, or else its file and row number."""
        columns = [self.table.get_column(name) for name in self.table.settings.label]
        several_files = any(block.files != [self.table.blocks[0].first_file] for block in self.table.blocks)
        ascending, order = np.unique(positions, return_inverse=True)
        names = []
        for block, batch in self.iter_values_at(ascending, columns):
            locations = [
                f"{file} row {row}" if several_files else f"row {row}"
                for file, row in map(block.locate_row, batch[ROW_NUMBER_KEY].tolist())
            ]
            label_values = [[format_column_value(value, c.dtype) for value in batch[c.key]] for c in columns]
            names += [
                " ".join(filter(None, parts)) or location
                for location, *parts in zip(locations, *label_values, strict=True)
            ]
        return [names[index] for index in order]


def _convert_codes(codes: LevelCodes, convert: Callable[[np.ndarray], Any]) -> LevelCodes:
    """Return `codes` with `convert` applied to each array. Keys that shared an array still share one."""
    distinct = {id(values): values for values in codes.values()}
    converted = {identity: convert(values) for identity, values in distinct.items()}
    return {key: converted[id(values)] for key, values in codes.items()}


def _downcast_codes(codes: np.ndarray) -> np.ndarray:
    """Return `codes` in the smallest signed integer dtype. An unknown level has the code -1."""
    return codes.astype(np.min_scalar_type(-int(codes.max()) - 2))


def make_design(spec: Specification, table: Table) -> Design:
    """Bind `spec` to `table`, select and validate the rows, and return the design."""
    selection = RowSelection(table, bind_model(spec, table))
    selection = RowSelection(table, add_event_time_term(selection.model, find_event_timing(selection), table))
    design = _build_design(spec, selection, _compute_statistics_with_knots(selection))
    response = selection.model.response
    with prefix_config_path("family"):
        values = map(response, design.iter_fitted_values(response.columns))
        check_response(spec.family_traits, selection.model, design.sample_statistics, values)
    if spec.exposure:
        require_integer_counts(selection.model, map(response, design.iter_fitted_values(response.columns)))
    design = _drop_separated_levels(design)
    require_large_levels(spec.family_traits, design.model, design.sample_statistics, design.batches)
    if design.endogenous_columns:
        check_instruments_exogenous(design.model.instruments, design.recipes)
        check_undeclared_products(design.batches, design.endogenous_columns, design.coding.column_names)
    return design


def restore_design(
    spec: Specification, table: Table, statistics: SampleStatistics, centering: Centering, codes: dict[int, LevelCodes]
) -> Design:
    """Rebuild a design from the results that an earlier step saved, without reading the rows."""
    model = add_event_time_term(bind_model(spec, table), statistics.timing, table)
    selection = RowSelection(table, model, excluded_levels=statistics.excluded_levels)
    return replace(_build_design(spec, selection, statistics), stored_centering=centering, code_cache=codes)


def _compute_statistics_with_knots(selection: RowSelection) -> SampleStatistics:
    """Return the sample statistics of `selection`, including the knots of its splines."""
    statistics = compute_sample_statistics(selection)
    return replace(statistics, knots=compute_spline_knots(selection)) if statistics.row_count else statistics


def _build_design(spec: Specification, selection: RowSelection, statistics: SampleStatistics) -> Design:
    """Return the design for `selection`, with its terms coded. Raise DataError if no row is selected."""
    if not statistics.row_count:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in statistics.dropped_counts.items())
        raise DataError(f"no row is left to fit: {reasons or 'every frequency is zero'}.")
    model = recode_binary_response(spec.family_traits, selection.model, statistics, selection.table)
    model, statistics = infer_absorbed_entity(model, statistics)
    coding = make_coding(model, statistics, spec.reference)
    # Projecting out absorbed effects makes dummies dense, and a single dense batch is cheaper than strata.
    is_dense = model.absorbed or spec.instruments or statistics.row_count * coding.column_count <= BATCH_ELEMENT_COUNT
    strata = Strata(coding) if is_dense else Strata.choose_for_coding(coding)
    return Design(spec, replace(selection, model=model), statistics, strata)


def _drop_separated_levels(design: Design) -> Design:
    """Return `design` without the absorbed levels in which y is always on one bound of the family."""
    roles = list(design.model.absorbed)
    codes = find_separated_levels(design.batches, roles, design.spec.family_traits.bounds)
    if not codes:
        return design
    excluded_levels = {role: design.sample_statistics.groups[role][levels] for role, levels in codes.items()}
    selection = RowSelection(design.table, bind_model(design.spec, design.table), excluded_levels=excluded_levels)
    return _build_design(design.spec, selection, _compute_statistics_with_knots(selection))


def is_time_column(column: Column, model: BoundModel) -> bool:
    """Return whether `column` is a date, is the model's time column, or has a name such as `year` or `wave`."""
    return column.dtype == "date" or column.key in _TIME_KEYS or column == model.time


def infer_absorbed_entity(model: BoundModel, statistics: SampleStatistics) -> tuple[BoundModel, SampleStatistics]:
    """Return both arguments with the non-time absorbed factor that has the most levels as the entity.

    They are unchanged if the model has an entity or a time role, or if no factor has enough levels.
    """
    counts = statistics.group_counts
    roles = [
        role
        for role, expression in model.absorbed.items()
        if counts[role] >= _MIN_ENTITY_LEVELS
        and not any(is_time_column(column, model) for column in expression.columns)
    ]
    if not roles or Role.ENTITY in model.roles or Role.TIME in model.roles:
        return model, statistics
    role = max(roles, key=lambda role: (counts[role], model.roles[role].source))
    return (
        replace(model, roles=model.roles | {Role.ENTITY: model.roles[role]}),
        replace(statistics, groups=statistics.groups | {Role.ENTITY: statistics.groups[role]}),
    )
