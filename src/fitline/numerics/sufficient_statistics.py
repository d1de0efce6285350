"""Sufficient statistics for both solvers, from one pass over the rows. Batches and partitions merge alike.

OLS uses a QR factor and gradient descent uses cross-products. Neither is derived from the other, so that their
agreement is an independent check.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy.linalg import lapack

from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.matrix import Matrix, factorize_codes, make_indicator_matrix

_LAPACK_BLOCK = 32  # columns: LAPACK's customary block size for QR
type BatchLevelSums = list[tuple[np.ndarray | slice, np.ndarray]]  # for each factor: ascending levels, and their sums


@dataclass(frozen=True)
class QRFactor:
    r: np.ndarray  # The square, upper triangular R of the centered [X, y].
    observation_count: int

    @classmethod
    def from_matrix(cls, matrix: Matrix, observation_count: int) -> QRFactor:
        """Factorize `matrix`, padding R with zero rows to make it square."""
        r = np.zeros((matrix.column_count,) * 2, order="F")
        if len(matrix):
            r_factor = matrix.compute_r_factor()
            r[: len(r_factor)] = r_factor
        return cls(r, observation_count)

    def add_fitted_values(self, coefficients: np.ndarray) -> QRFactor:
        """Return the factor of [X, y + X @ coefficients]."""
        r = self.r.copy()
        r[:, -1] += r[:, :-1] @ coefficients
        return QRFactor(r, self.observation_count)

    def __add__(self, other: QRFactor) -> QRFactor:
        """Return the factor of the rows of both operands together."""
        size = len(self.r)
        return QRFactor(
            lapack.dtpqrt(size, min(size, _LAPACK_BLOCK), self.r, other.r)[0],
            self.observation_count + other.observation_count,
        )


@dataclass(frozen=True)
class CrossProducts:
    products: np.ndarray  # [X, y]ᵀ W [X, y], centered.
    sums: np.ndarray  # The weighted sum of each centered column.
    total_weight: float
    log_weight_sum: float

    @classmethod
    def from_matrix(cls, matrix: Matrix, batch: DesignBatch) -> CrossProducts:
        """Compute the cross-products of `matrix`, which is the centered and weighted [X, y] of `batch`."""
        sqrt_weights = np.ones(len(batch)) if batch.row_weights is None else np.sqrt(batch.row_weights)
        log_weight = 0.0 if batch.weights is None else float(batch.apply_frequencies(np.log(batch.weights)).sum())
        return cls(
            matrix.compute_gram_matrix(),
            matrix.compute_weighted_sums(sqrt_weights),
            float(sqrt_weights @ sqrt_weights),
            log_weight,
        )

    def __add__(self, other: CrossProducts) -> CrossProducts:
        return CrossProducts(
            self.products + other.products,
            self.sums + other.sums,
            self.total_weight + other.total_weight,
            self.log_weight_sum + other.log_weight_sum,
        )

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.total_weight

    @property
    def standard_deviations(self) -> np.ndarray:
        """The root mean square deviation of each column."""
        return np.sqrt(np.maximum(np.diag(self.products) / self.total_weight - self.means**2, 0))


@dataclass(frozen=True)
class SufficientStatistics:
    centering: Centering
    factor: QRFactor
    cross_products: CrossProducts

    def select_columns(self, columns: list[int]) -> SufficientStatistics:
        """Return the statistics of the same rows with only these `columns` of X."""
        with_y = [*columns, -1]
        cross_products = self.cross_products
        return SufficientStatistics(
            replace(self.centering, x=self.centering.x[columns]),
            QRFactor.from_matrix(Matrix(self.factor.r[:, with_y]), self.factor.observation_count),
            replace(
                cross_products,
                products=cross_products.products[np.ix_(with_y, with_y)],
                sums=cross_products.sums[with_y],
            ),
        )


def compute_sufficient_statistics(batches: BatchStream, centering: Centering) -> SufficientStatistics:
    """Return the QR factor and the cross-products of all centered rows, in one pass."""

    def reduce_batch(batch: DesignBatch) -> SufficientStatistics:
        matrix = centering.center_and_weight(batch)
        return SufficientStatistics(
            centering, QRFactor.from_matrix(matrix, batch.observation_count), CrossProducts.from_matrix(matrix, batch)
        )

    return merge_sufficient_statistics(batches.evaluate_batches("fitting", reduce_batch))


def merge_sufficient_statistics(parts: Iterable[SufficientStatistics]) -> SufficientStatistics:
    """Combine the statistics of disjoint sets of rows that share one centering."""
    return reduce(
        lambda a, b: SufficientStatistics(a.centering, a.factor + b.factor, a.cross_products + b.cross_products), parts
    )


def sum_by_level(factors: list[np.ndarray], columns: np.ndarray, weights: np.ndarray | None) -> BatchLevelSums:
    """Return (levels, weighted sums of `columns` by level) for each factor's per-row codes in `factors`.

    The levels are a slice if their range is short, as in a sorted file. Otherwise only those present are listed.
    """
    contiguous_columns = np.ascontiguousarray(columns)
    sums: BatchLevelSums = []
    for codes in factors:
        level_range = slice(int(codes.min()), int(codes.max()) + 1)
        if level_range.stop - level_range.start <= len(codes):
            sums.append(
                (
                    level_range,
                    make_indicator_matrix(codes - level_range.start, level_range.stop - level_range.start, weights)
                    @ contiguous_columns,
                )
            )
        else:
            levels, local_codes = factorize_codes(codes)
            sums.append((levels, make_indicator_matrix(local_codes, len(levels), weights) @ contiguous_columns))
    return sums


class LevelSumAccumulator:
    """Running column sums by factor and level. The arrays grow as higher level codes appear."""

    def __init__(self) -> None:
        self.sums: dict[int, np.ndarray] = {}  # by factor
        self.level_counts: dict[int, int] = {}

    def add_batch(self, batch_sums: BatchLevelSums) -> None:
        for factor, (levels, sums) in enumerate(batch_sums):
            level_count = levels.stop if isinstance(levels, slice) else int(levels[-1]) + 1
            self.level_counts[factor] = max(self.level_counts.get(factor, 0), level_count)
            current_sums = self.sums.get(factor, sums[:0])
            if level_count > len(current_sums):
                self.sums[factor] = np.pad(current_sums, [(0, 2 * level_count - len(current_sums)), (0, 0)])
            self.sums[factor][levels] += sums

    def get_sums_by_factor(self) -> list[np.ndarray]:
        """Return the accumulated sums of each factor, of shape (levels, columns)."""
        return [self.sums[factor][:level_count] for factor, level_count in self.level_counts.items()]
