"""Batches of design matrix rows, and streams of such batches. A small table is a single batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from fitline.numerics.matrix import Matrix
from fitline.parallel import map_in_order

_MAX_DENSE_BATCH_ELEMENTS = 1 << 21
# A fit on this many matrix elements is close enough to the full fit to save half the passes.
_SUBSAMPLE_ELEMENT_COUNT = 1_000_000
_MIN_SUBSAMPLE_STRIDE = 4  # With a smaller stride, the subsample fit costs as much as it saves.
_MAX_SUBSAMPLE_COLUMNS = 100  # Leaves at least 100 subsample rows per column.
_OPTIONAL_FIELDS = ("weights", "frequency", "offset", "denominator", "instruments")


@dataclass(frozen=True)
class DesignBatch:
    """Consecutive rows of a design matrix, with the response and the weights.

    A row represents `frequency` identical observations. A position counts observations, not rows.
    """

    columns: Matrix  # The first column is all ones if there is an intercept.
    y: np.ndarray  # Divided by `denominator`, if there is one.
    # Per observation: the precision or sampling weight, times the denominator.
    weights: np.ndarray | None = None
    start: int = 0  # Position of the first observation among all observations of the fit.
    # For each grouping role, the zero-based group code of each row.
    roles: Mapping[str, np.ndarray] = field(default_factory=dict)
    frequency: np.ndarray | None = None
    offset: np.ndarray | None = None  # the part of the linear predictor that has no coefficient
    denominator: np.ndarray | None = None  # the trials or the exposure
    instruments: np.ndarray | None = None  # Shape (rows, instruments). None for rows to predict.

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def x(self) -> np.ndarray:
        """The dense matrix, of shape (rows, coefficients). Use only on a sample or after `split_into_small_batches`."""
        return self.columns.to_dense()

    @property
    def observation_count(self) -> int:
        return len(self) if self.frequency is None else int(self.frequency.sum())

    @property
    def position_boundaries(self) -> np.ndarray:
        """Shape (rows + 1,): the position of each row's first observation, followed by the start of the next batch."""
        if self.frequency is None:
            return np.arange(self.start, self.start + len(self) + 1)
        return self.start + np.append(0, np.cumsum(self.frequency)).astype(np.int64)

    @property
    def positions(self) -> np.ndarray:
        """The position of each row's first observation."""
        return self.position_boundaries[:-1]

    @cached_property
    def sqrt_weights(self) -> np.ndarray:
        """The square roots of the per-observation weights, or ones if the batch is unweighted."""
        return np.ones(len(self)) if self.weights is None else np.sqrt(self.weights)

    @cached_property
    def row_weights(self) -> np.ndarray | None:
        """The total weight of each row (weight times frequency), or None if the batch has neither."""
        return self.frequency if self.weights is None else self.apply_frequencies(self.weights)

    def apply_frequencies(self, values: np.ndarray) -> np.ndarray:
        """Return the per-row `values` multiplied by the frequency weights, if there are any."""
        return values if self.frequency is None else values * self.frequency

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        """Return the per-row `values` multiplied by `row_weights`, if there are any."""
        return values if self.row_weights is None else values * self.row_weights

    def add_offset(self, values: np.ndarray) -> np.ndarray:
        return values if self.offset is None else values + self.offset

    def subtract_offset(self, values: np.ndarray) -> np.ndarray:
        return values if self.offset is None else values - self.offset

    def select_rows(self, indices: np.ndarray | slice) -> DesignBatch:
        """Return a batch of the rows at `indices`. `start` is left unchanged."""
        optional = {name: values[indices] for name in _OPTIONAL_FIELDS if (values := getattr(self, name)) is not None}
        roles = {role: codes[indices] for role, codes in self.roles.items()}
        return DesignBatch(
            self.columns.select_rows(indices), self.y[indices], start=self.start, roles=roles, **optional
        )

    def drop_frequency_weights(self) -> DesignBatch:
        """Return the batch with each row counted as a single observation."""
        return self if self.frequency is None else replace(self, frequency=None)

    def select_observations(self, positions: np.ndarray) -> DesignBatch:
        """Return a batch with one row for each observation at `positions`."""
        if self.frequency is None:
            return self.select_rows(positions - self.start)
        return self.select_rows(
            np.searchsorted(self.position_boundaries, positions, side="right") - 1
        ).drop_frequency_weights()

    def subsample_observations(self, stride: int) -> DesignBatch:
        """Return a batch of every `stride`-th observation."""
        return self.select_observations(np.arange(self.start, self.start + self.observation_count, stride))

    def count_observations_at(self, positions: np.ndarray) -> np.ndarray:
        """Return, for each row, how many of its observations are at the ascending `positions`."""
        return np.diff(np.searchsorted(positions, self.position_boundaries))

    def keep_observations(self, counts: np.ndarray) -> DesignBatch:
        """Return a batch with `counts[i]` observations of row i. Rows with a count of 0 are dropped."""
        kept_indices = np.flatnonzero(counts)
        batch = self.select_rows(kept_indices)
        return batch if self.frequency is None else replace(batch, frequency=counts[kept_indices].astype(float))

    def drop_observations(self, positions: np.ndarray) -> DesignBatch:
        """Return the batch without the observations at the ascending `positions`."""
        return self.keep_observations(np.diff(self.position_boundaries) - self.count_observations_at(positions))

    def filter_rows(self, mask: np.ndarray) -> DesignBatch:
        return self if mask.all() else self.select_rows(np.flatnonzero(mask))

    def select_columns(self, columns: list[int] | slice) -> DesignBatch:
        return replace(self, columns=self.columns.select_columns(columns))

    def drop_all_columns(self) -> DesignBatch:
        return replace(self, columns=Matrix(np.empty((len(self), 0))))

    def split_by_code(self, codes: np.ndarray) -> list[tuple[int, DesignBatch]]:
        """Return (code, batch of its rows) for each distinct value of the per-row `codes`."""
        order = np.argsort(codes, kind="stable")
        distinct_codes, starts = np.unique(codes[order], return_index=True)
        return list(zip(distinct_codes.tolist(), map(self.select_rows, np.split(order, starts[1:])), strict=True))

    def iter_slices(self, rows_per_slice: int) -> Iterator[tuple[slice, DesignBatch]]:
        """Yield (row slice, batch) for consecutive runs of rows. Each batch has its own `start` position."""
        start = self.start
        for first_row in range(0, len(self), rows_per_slice):
            row_slice = slice(first_row, first_row + rows_per_slice)
            batch = replace(self.select_rows(row_slice), start=start)
            yield row_slice, batch
            start += batch.observation_count


def choose_subsample_stride(observation_count: int, column_count: int) -> int | None:
    """Return the stride of a subsample whose fit warm-starts the full fit, or None if that would save no time."""
    stride = observation_count * column_count // _SUBSAMPLE_ELEMENT_COUNT
    return stride if stride >= _MIN_SUBSAMPLE_STRIDE and column_count <= _MAX_SUBSAMPLE_COLUMNS else None


def concatenate_batches(batches: Sequence[DesignBatch]) -> DesignBatch:
    first, *remaining = batches
    columns = first.columns.append_rows([batch.columns for batch in remaining])
    y = np.concatenate([batch.y for batch in batches])
    roles = {role: np.concatenate([batch.roles[role] for batch in batches]) for role in first.roles}
    present_fields = [name for name in _OPTIONAL_FIELDS if getattr(first, name) is not None]
    optional = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in present_fields}
    return DesignBatch(columns, y, start=0, roles=roles, **optional)


@dataclass(frozen=True)
class BatchStream:
    """A re-iterable sequence of batches. Each loader yields a few batches on demand, which bounds memory use."""

    loaders: Sequence[Callable[[], Iterable[DesignBatch]]]
    is_wide: bool = False  # Whether processing one batch takes a large share of the memory.

    @classmethod
    def from_batches(cls, *batches: DesignBatch) -> BatchStream:
        return cls([lambda: batches])

    def map_batches(self, transform: Callable[[DesignBatch], DesignBatch]) -> BatchStream:
        """Return a stream that lazily applies `transform` to each batch and skips empty results."""

        def load_transformed(loader: Callable[[], Iterable[DesignBatch]]) -> Iterator[DesignBatch]:
            return filter(len, map(transform, loader()))

        return replace(self, loaders=[partial(load_transformed, loader) for loader in self.loaders])

    def split_into_small_batches(self) -> BatchStream:
        """Return a stream of the same rows in batches small enough to convert to dense arrays."""

        def load_small_batches(loader: Callable[[], Iterable[DesignBatch]]) -> Iterator[DesignBatch]:
            for batch in loader():
                for _, small_batch in batch.iter_slices(
                    max(_MAX_DENSE_BATCH_ELEMENTS // batch.columns.column_count, 1)
                ):
                    yield small_batch

        return replace(self, loaders=[partial(load_small_batches, loader) for loader in self.loaders])

    def get_first_batch(self) -> DesignBatch | None:
        return next((batch for loader in self.loaders for batch in loader()), None)

    def evaluate_batches[T](self, progress_label: str, function: Callable[[DesignBatch], T]) -> Iterator[T]:
        """Yield `function(batch)` for each batch, in order. The batches are processed in parallel."""
        for results in map_in_order(
            progress_label, lambda loader: [function(batch) for batch in loader()], self.loaders, self.is_wide
        ):
            yield from results


@dataclass(frozen=True)
class Centering:
    """The constants subtracted from each column and from y, so that values near 1e14 keep their precision."""

    x: np.ndarray
    y: float
    intercept: bool

    @classmethod
    def from_batch(cls, batch: DesignBatch, intercept: bool, center_y: bool = True) -> Centering:
        """Return a centering at the weighted means of `batch`, or at zero without an intercept.

        Set `center_y` only if y is on the scale of the linear predictor.
        """
        if not intercept:
            return cls(np.zeros(batch.columns.column_count), 0.0, False)
        x = batch.columns.compute_column_means(batch.row_weights)
        y = Matrix(batch.subtract_offset(batch.y)[:, None]).compute_column_means(batch.row_weights)
        return cls(np.append(0.0, x[1:]), float(y[0]) if center_y else 0.0, True)

    def center_and_weight(self, batch: DesignBatch) -> Matrix:
        """Return the centered matrix [X, y − offset], with each row multiplied by the square root of its weight."""
        matrix = batch.columns.center_columns(self.x, batch.subtract_offset(batch.y - self.y))
        return matrix if batch.row_weights is None else matrix.scale_rows(np.sqrt(batch.row_weights))

    def uncenter_coefficients(self, centered_coefficients: np.ndarray) -> np.ndarray:
        """Convert coefficients of the centered columns to those of the original columns, by adjusting the intercept."""
        coefficients = centered_coefficients.copy()
        if self.intercept:
            coefficients[..., 0] += self.y - centered_coefficients @ self.x
        return coefficients
