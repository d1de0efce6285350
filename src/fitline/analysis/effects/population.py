"""The observations over which an effect is averaged."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, select_batch_rows
from fitline.data.table import Column
from fitline.models.design.coding import encode_levels
from fitline.models.design.design import Design
from fitline.parallel import map_in_order


@dataclass(frozen=True)
class ColumnBounds:
    """An inclusive range of one column."""

    column: Column
    low: float
    high: float


@dataclass(frozen=True)
class Population:
    """A weighted subset of a design's fitted observations."""

    design: Design
    positions: np.ndarray | None = None  # Ascending. None selects all observations.
    uses_frequency_weights: bool = True  # If true, a position represents all observations of its row.
    # By role: the design's level code for each level code of a group's fit.
    original_codes: Mapping[str, np.ndarray] = field(default_factory=dict)
    bounds: tuple[ColumnBounds, ...] = ()  # Rows outside any of the bounds are skipped.

    def iter_batches(self, columns: list[Column]) -> Iterator[tuple[ColumnBatch, np.ndarray]]:
        """Yield the values of `columns` and the row weights for each nonempty block."""
        return self.evaluate_batches(columns, lambda batch, weights: (batch, weights))

    def evaluate_batches[T](
        self, columns: list[Column], function: Callable[[ColumnBatch, np.ndarray], T]
    ) -> Iterator[T]:
        """Yield `function(batch, weights)` for each nonempty block, where `batch` holds `columns`."""
        design = self.design
        columns = [*columns, *design.model.weighting_columns, *(bounds.column for bounds in self.bounds)]
        unique_columns = list({column.key: column for column in columns}.values())

        def evaluate_block(batch: ColumnBatch) -> list[T]:
            """Return the block's result in a list, which is empty if no row is within the bounds."""
            batch = self._filter_by_bounds(batch)
            if not len(batch[ROW_NUMBER_KEY]):
                return []
            weights = design.model.weighting.compute_averaging_weights(batch, self.uses_frequency_weights)
            return [function(batch, np.ones(len(batch[ROW_NUMBER_KEY])) if weights is None else weights)]

        if self.positions is not None:
            return chain.from_iterable(
                evaluate_block(batch) for _, batch in design.iter_values_at(self.positions, unique_columns)
            )
        block_results = map_in_order(
            None,
            lambda block_index: evaluate_block(design.load_fitted_values(block_index, unique_columns)),
            design.fitted_block_indices,
        )
        return chain.from_iterable(block_results)

    def _filter_by_bounds(self, batch: ColumnBatch) -> ColumnBatch:
        for bounds in self.bounds:
            values = batch[bounds.column.key]
            batch = select_batch_rows(batch, np.flatnonzero((bounds.low <= values) & (values <= bounds.high)))
        return batch

    def compute_absorbed_codes(self, batch: ColumnBatch) -> dict[str, np.ndarray]:
        """Return, by role, the level code of each row for every absorbed effect."""
        codes = {}
        for role, expression in self.design.model.absorbed.items():
            codes[role] = encode_levels(expression(batch), self.design.sample_statistics.groups[role])
            if role in self.original_codes:
                codes[role] = np.searchsorted(self.original_codes[role], codes[role])
        return codes
