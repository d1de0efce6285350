"""Least squares from a QR factor. XᵀX is never formed."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from fitline.numerics.batches import Centering
from fitline.numerics.matrix import Matrix
from fitline.numerics.sufficient_statistics import QRFactor
from fitline.results.estimates import NORMAL_DF

EPS = float(np.finfo(float).eps)
# A column is linearly dependent if its residual on the earlier columns is below this fraction of its norm. R's 1e-7
# would discard a real term of NIST's Filip problem.
RANK_TOLERANCE = 1e-10
# Below this fraction of a column's norm, rounding errors of earlier columns can matter.
_NEAR_DEPENDENCE_RATIO = 1e-2
_ESTIMABILITY_TOLERANCE = 1e-7  # How far a row may violate a linear dependency, relative to its magnitude, as in R.
# The residual that QR of many rows leaves in an exact fit, relative to the norm of y.
_QR_ROUNDING_ERROR = 1e-14
# The error that centering may leave in a row, relative to the subtracted constant.
_CENTERING_ROUNDING_ERROR = 8 * EPS


class VarianceSource(Enum):
    """Where the variance of a weighted residual comes from."""

    ESTIMATED = auto()
    KNOWN = auto()  # The variance is 1, as in a logit.
    # Estimated, but the coefficients are deliberately biased, so there is no inference.
    PENALIZED = auto()


@dataclass(frozen=True)
class Solution:
    """The coefficients, rank and sums of squares of a least-squares fit."""

    centering: Centering
    observation_count: int
    kept_columns: np.ndarray  # Indices of the columns that are linearly independent of earlier columns.
    aliased_columns: np.ndarray  # Indices of the other columns.
    # Shape (kept, aliased): each centered aliased column as a combination of kept columns.
    aliases: np.ndarray
    column_norms: np.ndarray  # Norm of each column, about its mean if there is an intercept.
    r_inverse: np.ndarray  # Shape (kept, kept). The centered columns times this matrix are orthonormal.
    orthonormal_coefficients: np.ndarray  # (kept,) coefficients of the orthonormal columns
    centered_coefficients: np.ndarray  # (kept,) coefficients of the centered columns
    coefficients: np.ndarray  # (kept,)
    residual_squares: float  # the deviance
    explained_squares: float
    rounding_squares: float  # A residual sum of squares up to this value is only rounding error in y.
    # Degrees of freedom used besides the rank: absorbed levels, or negative for a penalty.
    extra_df: int = 0
    nested_df: int = 0  # The part of `extra_df` that is nested within clusters.
    absorbed_squares: float = 0.0
    variance: VarianceSource = VarianceSource.ESTIMATED

    @property
    def rank(self) -> int:
        return len(self.kept_columns)

    @property
    def residual_df(self) -> int:
        return max(self.observation_count - self.rank - self.extra_df, 0)

    @property
    def inference_df(self) -> int:
        """The degrees of freedom for tests: `residual_df`, NORMAL_DF if the variance is known, or 0 if penalized."""
        return {
            VarianceSource.ESTIMATED: self.residual_df,
            VarianceSource.KNOWN: NORMAL_DF,
            VarianceSource.PENALIZED: 0,
        }[self.variance]

    @property
    def is_y_constant(self) -> bool:
        """Whether y varies by no more than rounding error. Always False if the variance is known."""
        total = self.residual_squares + self.explained_squares
        return self.variance is not VarianceSource.KNOWN and total <= self.rounding_squares

    @property
    def is_perfect_fit(self) -> bool:
        """Whether the variance must be estimated, but the residuals or their degrees of freedom are zero."""
        if self.variance is VarianceSource.KNOWN:
            return False
        return self.residual_df == 0 or self.residual_squares <= self.rounding_squares

    @property
    def sigma(self) -> float:
        """The residual standard deviation: 1 if the variance is known, and 0 for a perfect fit."""
        if self.variance is VarianceSource.KNOWN:
            return 1.0
        return 0.0 if self.is_perfect_fit else float(np.sqrt(self.residual_squares / self.residual_df))

    @cached_property
    def variance_inflation_factors(self) -> np.ndarray:
        """The variance inflation factor of each kept column, of shape (kept,)."""
        return np.sum((self.r_inverse * self.column_norms[self.kept_columns, None]) ** 2, axis=1)

    @cached_property
    def loadings(self) -> np.ndarray:
        """The (kept, kept) matrix that maps coefficients of orthonormal columns to those of the original columns."""
        loadings = self.r_inverse.copy()
        if self.centering.intercept:
            loadings[0] -= self.centering.x[self.kept_columns] @ self.r_inverse
        return loadings

    def expand_to_all_columns(self, kept_values: np.ndarray, with_y: bool = False) -> np.ndarray:
        """Return `kept_values` with a zero row inserted for each aliased column, and one for y if `with_y`."""
        padded = np.zeros((len(self.centering.x) + with_y, *kept_values.shape[1:]))
        padded[self.kept_columns] = kept_values
        return padded

    @property
    def _inverse_sqrt_total_weight(self) -> float:
        """The factor that converts the norm of a column to its standard deviation."""
        return float(abs(self.r_inverse[0, 0]) if self.centering.intercept else self.observation_count**-0.5)

    def find_estimable_rows(self, centered_x: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that satisfy the data's linear dependencies, and so have a unique prediction."""
        if not len(self.aliased_columns):
            return np.ones(len(centered_x), bool)
        kept = centered_x[:, self.kept_columns]
        aliased = centered_x[:, self.aliased_columns]
        column_scales = self.column_norms[self.kept_columns] * self._inverse_sqrt_total_weight
        magnitude = np.abs(aliased) + (np.abs(kept) + column_scales) @ np.abs(self.aliases)
        rounding = np.abs(self.centering.x[self.aliased_columns]) + np.abs(
            self.centering.x[self.kept_columns]
        ) @ np.abs(self.aliases)
        return np.all(
            np.abs(aliased - kept @ self.aliases)
            <= _ESTIMABILITY_TOLERANCE * magnitude + _CENTERING_ROUNDING_ERROR * rounding,
            axis=1,
        )

    def find_estimable_contrasts(self, contrasts: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `contrasts` that are estimable combinations of the centered coefficients.

        The contrasts may have any scale: each is first rescaled to the magnitude of a data row.
        """
        column_scales = self.column_norms * self._inverse_sqrt_total_weight
        is_varying = column_scales > RANK_TOLERANCE * np.abs(self.centering.x)
        magnitudes = np.abs(contrasts[:, is_varying]) / column_scales[is_varying]
        max_magnitudes = magnitudes.max(axis=1, initial=0, keepdims=True)
        return self.find_estimable_rows(contrasts / np.where(max_magnitudes > 0, max_magnitudes, 1))


def solve_least_squares(
    factor: QRFactor,
    centering: Centering,
    column_errors: np.ndarray | float = 0.0,
    kept_columns: np.ndarray | None = None,
) -> Solution:
    """Return the least-squares solution from the R factor of the centered [X, y], omitting aliased columns.

    `column_errors` is the error that each column and y already have beyond rounding. `kept_columns` gives the
    linearly independent columns, if they are known.
    """
    r = factor.r
    column_count = len(centering.x)
    norms = np.linalg.norm(r[int(centering.intercept) :], axis=0)
    uncentered_norms = _compute_uncentered_norms(r, centering)
    if centering.intercept:
        norms[0] = abs(r[0, 0])
        uncentered_norms[0] = 0
    # In a fold or a sample, a column can be constant but nonzero, so its magnitude is measured before mean removal.
    magnitudes = np.linalg.norm(r, axis=0)
    rounding_errors = EPS * uncentered_norms + column_errors
    if kept_columns is None:
        kept_columns = _find_independent_columns(r[:, :-1], magnitudes, rounding_errors, factor.observation_count)
    aliased_columns = np.setdiff1d(np.arange(column_count), kept_columns, assume_unique=True)
    rank = len(kept_columns)
    if len(aliased_columns):
        r = QRFactor.from_matrix(
            Matrix(r[:, [*kept_columns, column_count, *aliased_columns]]), factor.observation_count
        ).r
    solved = solve_triangular(r[:rank, :rank], np.column_stack([r[:rank, rank:], np.eye(rank)]), check_finite=False)
    centered_coefficients = np.zeros(column_count)
    centered_coefficients[kept_columns] = solved[:, 0]
    return Solution(
        centering=centering,
        observation_count=factor.observation_count,
        kept_columns=kept_columns,
        aliased_columns=aliased_columns,
        aliases=solved[:, 1 : 1 + len(aliased_columns)].copy(),
        column_norms=norms[:-1],
        r_inverse=np.ascontiguousarray(solved[:, 1 + len(aliased_columns) :]),
        orthonormal_coefficients=r[:rank, rank],
        centered_coefficients=centered_coefficients[kept_columns],
        coefficients=centering.uncenter_coefficients(centered_coefficients)[kept_columns],
        residual_squares=float(r[rank, rank] ** 2),
        explained_squares=float(np.sum(r[int(centering.intercept) : rank, rank] ** 2)),
        rounding_squares=float((_QR_ROUNDING_ERROR * magnitudes[-1] + rounding_errors[-1]) ** 2),
    )


def _compute_uncentered_norms(r: np.ndarray, centering: Centering) -> np.ndarray:
    """Return the norm of each column of [X, y] before centering, from the centered factor `r`."""
    uncentered_r = r + np.outer(r[:, 0], np.append(centering.x, centering.y))
    return np.linalg.norm(uncentered_r, axis=0)


def _find_independent_columns(
    r: np.ndarray, norms: np.ndarray, rounding_errors: np.ndarray, observation_count: int
) -> np.ndarray:
    """Return the indices of the linearly independent columns. As in R, the later of two dependent ones is dropped."""
    kept_columns: list[int] = []
    for column in range(r.shape[1]):
        rank = len(kept_columns)
        residual_norm = abs(r[rank, rank])
        threshold = RANK_TOLERANCE * norms[column] + rounding_errors[column]
        if rank and threshold < residual_norm < _NEAR_DEPENDENCE_RATIO * norms[column]:
            # Add the rounding errors of the earlier columns that nearly explain this column.
            threshold += (
                np.abs(solve_triangular(r[:rank, :rank], r[:rank, rank], check_finite=False))
                @ rounding_errors[kept_columns]
            )
        if residual_norm > threshold and rank < observation_count:
            kept_columns.append(column)
        elif rank + 1 < r.shape[1]:
            r = qr_delete(np.eye(len(r)), r, rank, which="col", check_finite=False)[1]
    return np.array(kept_columns, dtype=int)
