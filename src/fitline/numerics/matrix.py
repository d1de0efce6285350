"""The matrix of a batch, in dense, column-list or stratified form. Dummies of a wide category stay implicit.

NumPy's `@` and `linalg` hold the GIL unless their result has over 500 elements, whatever the input. `dot` does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from scipy import sparse

_GIL_RELEASE_THRESHOLD = 500
_MIN_ROWS_PER_COLUMN_TO_SPLIT = 4  # Above this ratio, row blocks of a matrix are factorized separately.
_MAX_CODE_RANGE_PER_ROW = 100  # For sparser codes, sorting is faster than a lookup table.


@dataclass(frozen=True)
class Matrix:
    """A dense matrix, with the operations that a pass over the rows needs."""

    values: np.ndarray  # (rows, columns)

    def __len__(self) -> int:
        return len(self.values)

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        return self.values @ right

    def _replace_values(self, values: np.ndarray) -> Any:
        return replace(self, values=values)

    @property
    def column_count(self) -> int:
        return self.values.shape[1]

    def to_dense(self) -> np.ndarray:
        return self.values

    def select_rows(self, indices: np.ndarray | slice) -> Self:
        return self._replace_values(self.values[indices])

    def append_rows(self, others: Sequence[Self]) -> Self:
        """Return this matrix with the rows of `others` appended."""
        return self._replace_values(np.concatenate([part.values for part in (self, *others)]))

    def select_columns(self, columns: list[int] | slice) -> Self:
        return self._replace_values(self.values[:, columns])

    def compute_column_means(self, weights: np.ndarray | None) -> np.ndarray:
        """Return the weighted mean of each column, for use in `center_columns`."""
        # Clipping makes a constant column exactly zero, whatever the rounding of its mean.
        return np.clip(np.average(self.values, 0, weights), self.values.min(0), self.values.max(0))

    def center_columns(self, centers: np.ndarray, extra_column: np.ndarray | None = None) -> Self:
        """Return the matrix minus `centers` (one per column or per element), with `extra_column` appended."""
        values = np.empty((len(self), self.column_count + (extra_column is not None)), order="F")
        self._subtract_into(centers, values[:, : self.column_count])
        if extra_column is not None:
            values[:, -1] = extra_column
        return self._replace_values(values)

    def _subtract_into(self, centers: np.ndarray, out: np.ndarray) -> None:
        """Write the matrix minus `centers` to `out`."""
        np.subtract(self.values, centers, out=out)

    def scale_rows(self, row_factors: np.ndarray) -> Self:
        return self._replace_values(self.values * row_factors[:, None])

    def compute_weighted_sums(self, weights: Any) -> np.ndarray:
        """Return `weights @ matrix`. `weights` may be sparse."""
        return weights @ self.values if sparse.issparse(weights) else np.dot(weights, self.values)

    def compute_gram_matrix(self) -> np.ndarray:
        """Return XᵀX."""
        return np.dot(self.values.T, self.values)

    def compute_squared_row_norms(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self.values, self.values)

    def transform_columns(self, rotation: np.ndarray) -> Self:
        """Return `matrix @ rotation` as a matrix of the same representation."""
        return self._replace_values((rotation.T @ self.values.T).T)

    def compute_r_factor(self) -> np.ndarray:
        """Return R of the QR factorization, of shape (min(rows, columns), columns)."""
        values = self.values
        block_count = _GIL_RELEASE_THRESHOLD // max(self.column_count, 1) + 1
        block_length = len(self) // block_count
        if block_count > 1 and block_length > _MIN_ROWS_PER_COLUMN_TO_SPLIT * self.column_count:
            # SciPy's wrappers of LAPACK hold the GIL at any size.
            stack = (
                values[: block_count * block_length]
                .T.reshape(self.column_count, block_count, block_length)
                .transpose(1, 2, 0)
            )
            values = np.vstack([*np.linalg.qr(stack, mode="r"), values[block_count * block_length :]])
        return cast(np.ndarray, np.linalg.qr(values, mode="r"))


class ColumnListMatrix(Matrix):
    """A matrix that references the table's column arrays, so that `center_columns` makes the only copy in a pass."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns = columns

    @cached_property
    def values(self) -> np.ndarray:
        return np.array(self.columns).T

    def __len__(self) -> int:
        return len(self.columns[0])

    def _replace_values(self, values: np.ndarray) -> Matrix:
        return Matrix(values)

    @property
    def column_count(self) -> int:
        return len(self.columns)

    def select_rows(self, indices: np.ndarray | slice) -> Any:
        return Matrix(np.array([column[indices] for column in self.columns]).T)

    def _subtract_into(self, centers: np.ndarray, out: np.ndarray) -> None:
        for column, center, output_column in zip(self.columns, centers.T, out.T, strict=True):
            np.subtract(column, center, out=output_column)


@dataclass(frozen=True)
class StratifiedMatrix(Matrix):
    """The matrix [values, expanded local] @ mixing, which represents dummies and their interactions implicitly.

    Each column of `local` expands to one column per stratum, holding the row's value in the row's own stratum and
    zero elsewhere. The dummies of a category are therefore a single local column of ones.
    """

    local: np.ndarray  # Shape (rows, stratum-specific columns).
    strata: np.ndarray  # The zero-based stratum of each row.
    mixing: Any  # Shape (shared columns + strata × local columns, columns); sparse or dense.

    @property
    def _shared_columns(self) -> Matrix:
        return Matrix(self.values)

    @cached_property
    def _expanded_local(self) -> Any:
        """The sparse expansion of `local`, with each entry in the column of its row's stratum."""
        local_count = self.local.shape[1]
        column_indices = self.strata[:, None] * local_count + np.arange(local_count)
        entries = self.local.ravel(), column_indices.ravel(), np.arange(len(self) + 1) * local_count
        return sparse.csr_array(entries, shape=(len(self), self.mixing.shape[0] - self._shared_columns.column_count))

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        shared_coefficients, local_coefficients = np.split(self.mixing @ right, [self._shared_columns.column_count])
        return self.values @ shared_coefficients + self._expanded_local @ local_coefficients

    @property
    def column_count(self) -> int:
        return self.mixing.shape[1]

    def to_dense(self) -> np.ndarray:
        return _to_dense_array(
            sparse.hstack([sparse.csr_array(self.values), self._expanded_local], format="csr") @ self.mixing
        )

    def select_rows(self, indices: np.ndarray | slice) -> Self:
        return replace(self, values=self.values[indices], local=self.local[indices], strata=self.strata[indices])

    def append_rows(self, others: Sequence[Self]) -> Self:
        local = np.concatenate([part.local for part in (self, *others)])
        strata = np.concatenate([part.strata for part in (self, *others)])
        return replace(super().append_rows(others), local=local, strata=strata)

    def select_columns(self, columns: list[int] | slice) -> Self:
        return replace(self, mixing=self.mixing[:, columns])

    def compute_column_means(self, weights: np.ndarray | None) -> np.ndarray:
        """Return the column means, but 0 for stratum-specific columns, which centering would make dense."""
        return super().compute_column_means(weights) @ self.mixing[: self._shared_columns.column_count]

    def center_columns(self, centers: np.ndarray, extra_column: np.ndarray | None = None) -> Self:
        shared_count = self._shared_columns.column_count
        shared_mixing = self.mixing[:shared_count]
        local_mixing = self.mixing[shared_count:]
        values = self._shared_columns.center_columns(shared_mixing @ centers, extra_column).values
        if extra_column is None:
            return replace(self, values=values)
        mixing = sparse.block_array(
            [[shared_mixing, None], [None, np.ones((1, 1))], [local_mixing, None]], format="csr"
        )
        return replace(self, values=values, mixing=mixing)

    def scale_rows(self, row_factors: np.ndarray) -> Self:
        return replace(super().scale_rows(row_factors), local=self.local * row_factors[:, None])

    def compute_weighted_sums(self, weights: Any) -> np.ndarray:
        shared_count = self._shared_columns.column_count
        shared_sums = super().compute_weighted_sums(weights) @ self.mixing[:shared_count]
        local_sums = _to_dense_array(weights @ self._expanded_local @ self.mixing[shared_count:])
        return shared_sums + local_sums

    def compute_gram_matrix(self) -> np.ndarray:
        local_by_shared = self._expanded_local.T @ self.values
        unmixed_gram = sparse.block_array(
            [
                [super().compute_gram_matrix(), sparse.csr_array(local_by_shared.T)],
                [local_by_shared, self._expanded_local.T @ self._expanded_local],
            ],
            format="csr",
        )
        return _to_dense_array(self.mixing.T @ (unmixed_gram @ self.mixing))

    def compute_squared_row_norms(self) -> np.ndarray:
        shared_count = self._shared_columns.column_count
        local_count = self.local.shape[1]
        shared_mixing, local_mixing = np.split(_to_dense_array(self.mixing), [shared_count])
        squares = np.einsum(
            "ij,ij->i",
            self.values @ (shared_mixing @ shared_mixing.T)
            + self._expanded_local @ (local_mixing @ shared_mixing.T * 2),
            self.values,
        )
        stratum_mixing = local_mixing.reshape(-1, local_count, self.column_count)
        stratum_grams = stratum_mixing @ stratum_mixing.transpose(0, 2, 1)
        for index in range(local_count):
            squares += self.local[:, index] * np.einsum("ij,ij->i", stratum_grams[self.strata, index], self.local)
        return squares

    def transform_columns(self, rotation: np.ndarray) -> Self:
        """Return `matrix @ rotation`, with both factors scaled like the result so that Gram matrices stay precise."""
        orthogonal = self._orthogonalize()
        shared_mixing, local_mixing = np.split(orthogonal.mixing @ rotation, [self._shared_columns.column_count])
        q_factor, r_factor = np.linalg.qr(shared_mixing.T)
        values = orthogonal._shared_columns.transform_columns(r_factor.T).values
        return replace(orthogonal, values=values, mixing=np.vstack([q_factor.T, local_mixing]))

    def compute_r_factor(self) -> np.ndarray:
        orthogonal = self._orthogonalize()
        shared_count = self._shared_columns.column_count
        row_blocks = [
            _to_dense_array(orthogonal.mixing[shared_count:]),
            orthogonal._shared_columns.compute_r_factor() @ orthogonal.mixing[:shared_count],
        ]
        return Matrix(np.vstack(row_blocks)).compute_r_factor()

    def _orthogonalize(self) -> Self:
        """Return an equal matrix in which `local` is orthonormal and `values` is orthogonal to it, in each stratum.

        This is modified Gram-Schmidt in all present strata at once, whose R is as accurate as Householder's.
        """
        shared_count = self._shared_columns.column_count
        local_count = self.local.shape[1]
        distinct_strata, strata = factorize_codes(self.strata)
        columns = np.asfortranarray(np.hstack([self.values, self.local]))
        r_entries = np.zeros((len(distinct_strata), local_count, shared_count + local_count))
        for index, position in enumerate(range(shared_count, shared_count + local_count)):
            unit_column = columns[:, position]
            norms = np.sqrt(np.bincount(strata, unit_column * unit_column, len(distinct_strata)))
            r_entries[:, index, position] = norms
            unit_column /= np.where(norms > 0, norms, 1)[strata]
            for other in (*range(shared_count), *range(position + 1, shared_count + local_count)):
                projection = np.bincount(strata, unit_column * columns[:, other], len(distinct_strata))
                r_entries[:, index, other] = projection
                columns[:, other] -= unit_column * projection[strata]
        shared_rows = np.broadcast_to(np.arange(shared_count), (len(distinct_strata), local_count, shared_count))
        local_rows = np.broadcast_to(
            shared_count + distinct_strata[:, None, None] * local_count + np.arange(local_count),
            (len(distinct_strata), local_count, local_count),
        )
        column_indices = np.concatenate([shared_rows, local_rows], axis=2)
        row_starts = np.arange(len(distinct_strata) * local_count + 1) * (shared_count + local_count)
        r_factor = sparse.csr_array(
            (r_entries.ravel(), column_indices.ravel(), row_starts), shape=(len(row_starts) - 1, self.mixing.shape[0])
        )
        mixing = sparse.vstack([self.mixing[:shared_count], r_factor @ self.mixing], format="csr")
        return replace(
            self, values=columns[:, :shared_count], local=columns[:, shared_count:], strata=strata, mixing=mixing
        )


def make_indicator_matrix(groups: np.ndarray, group_count: int, weights: np.ndarray | None = None) -> sparse.csc_array:
    """Return the sparse (groups, rows) matrix whose product with a matrix gives the weighted row sums by group."""
    entries = np.ones(len(groups)) if weights is None else weights
    starts = np.arange(len(groups) + 1)
    return sparse.csc_array((entries, groups, starts), shape=(group_count, len(groups)))


def factorize_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct codes and each row's index among them. A lookup table avoids sorting if possible."""
    if not len(codes) or np.ptp(codes) > _MAX_CODE_RANGE_PER_ROW * len(codes):
        return np.unique(codes, return_inverse=True)
    min_code = codes.min()
    codes = codes - min_code
    is_present = np.zeros(codes.max() + 1, bool)
    is_present[codes] = True
    distinct_codes = np.flatnonzero(is_present)
    indices = np.empty(len(is_present), np.intp)
    indices[distinct_codes] = np.arange(len(distinct_codes))
    return distinct_codes + min_code, indices[codes]


def _to_dense_array(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
