"""A fitted model: its predictions, residuals, scores and influence measures."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fitline.models.estimation.projection import Projection
from fitline.models.families import Family
from fitline.numerics.batches import DesignBatch
from fitline.numerics.least_squares import EPS, Solution, VarianceSource
from fitline.numerics.matrix import Matrix

_MIN_DERIVATIVE = 1e-300  # The inverse link's derivative is a divisor, and underflows for a certain prediction.
# A confidently wrong row's rounding error would swamp the other rows. Capping preserves its weight times y.
MAX_WORKING_RESPONSE = 1e12
_UNIT_LEVERAGE_TOLERANCE = 1e-11  # A leverage this close to 1 counts as 1.
_PENALIZED_LEVERAGE_TOLERANCE = 1e-7  # Wider, because a lasso's leverages are damped.
_LEVERAGE_ROUNDING_ERROR = 100 * EPS  # Per unit of the design's condition number.
_MIN_DELETED_SQUARES = 1e-9  # In units of sigma². Below this, the other rows fit exactly.


@dataclass(frozen=True)
class FittedModel:
    """A solution with its family and projection.

    Jacobians and scores are with respect to the coefficients of the orthonormal columns, whose classical covariance
    is sigma² times the identity.
    """

    family: Family
    projection: Projection  # under the final weights
    solution: Solution  # the coefficients, the rank and the orthonormal basis
    log_likelihood: float | None = None

    def project_rows(self, rows: DesignBatch) -> DesignBatch:
        """Return `rows` with any absorbed effects removed from the columns and added to the offset."""
        return self.projection.transform(rows)

    def center_design_columns(self, projected_rows: DesignBatch) -> Matrix:
        """Return the columns of `projected_rows` minus the fit's centering constants."""
        return projected_rows.columns.center_columns(self.solution.centering.x)

    def compute_linear_predictor(
        self,
        projected_rows: DesignBatch,
        centered_coefficients: np.ndarray | None = None,
        centered: Matrix | None = None,
    ) -> np.ndarray:
        """Return the linear predictor of `projected_rows`, including the offset and minus the centering of y.

        Only a linear family centers y, to preserve precision. `centered_coefficients` overrides the fit's own, and
        has an entry for every column. Pass `centered` to reuse the result of `center_design_columns`.
        """
        if centered_coefficients is None:
            centered_coefficients = self.solution.expand_to_all_columns(self.solution.centered_coefficients)
        return projected_rows.add_offset(
            (self.center_design_columns(projected_rows) if centered is None else centered) @ centered_coefficients
        )

    def predict(self, projected_rows: DesignBatch, centered_coefficients: np.ndarray | None = None) -> np.ndarray:
        """Return the predicted mean of y for each row, optionally under other `centered_coefficients`."""
        return (
            self.family.inverse_link(self.compute_linear_predictor(projected_rows, centered_coefficients))
            + self.solution.centering.y
        )

    def evaluate_contrasts(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the change in the linear predictor, and its loadings, for each row of `contrasts`.

        `contrasts` holds differences between design rows, and has shape (contrasts, columns).
        """
        kept = contrasts[:, self.solution.kept_columns]
        return kept @ self.solution.centered_coefficients, kept @ self.solution.r_inverse

    def is_predictable(self, rows: DesignBatch) -> np.ndarray:
        """Return whether each row is complete and has a prediction that the fitted data identify."""
        x = self.project_rows(rows).x
        is_complete = ~np.isnan(x).any(axis=1)
        return (
            is_complete
            & self.projection.has_identified_effects(rows)
            & self.solution.find_estimable_rows(x - self.solution.centering.x)
        )

    def compute_scores(self, rows: DesignBatch) -> Scores:
        """Return the residuals and score components of `rows`."""
        projected_rows = self.project_rows(rows)
        centered = self.center_design_columns(projected_rows)
        linear_predictor = self.compute_linear_predictor(projected_rows, centered=centered)
        residual = rows.y - self.solution.centering.y - self.family.inverse_link(linear_predictor)
        working = make_working_rows(self.family, projected_rows, linear_predictor, residual)
        return Scores(self.solution, rows, centered, linear_predictor, residual, working, self.projection)

    def compute_deviance_residuals(self, scores: Scores) -> np.ndarray:
        """Return the signed, weighted square root of each row's deviance."""
        deviance = self.family.compute_deviance(scores.rows.y - self.solution.centering.y, scores.linear_predictor)
        return np.sign(scores.residual) * np.sqrt(deviance) * scores.rows.sqrt_weights

    def to_least_squares_rows(self, rows: DesignBatch) -> DesignBatch:
        """Return the projected rows, with the working response and weights, whose least-squares fit is this model."""
        if self.family.is_linear:
            return self.project_rows(rows)
        scores = self.compute_scores(rows)
        explained = scores.centered_columns @ self.solution.expand_to_all_columns(self.solution.centered_coefficients)
        return replace(scores.working_batch, y=scores.working_batch.y + explained)


def make_working_rows(
    family: Family, rows: DesignBatch, linear_predictor: np.ndarray, residual: np.ndarray
) -> DesignBatch:
    """Return `rows` with the IRLS working residual as y, the working weights, and no offset.

    `residual` is y minus its fitted mean.
    """
    if family.is_linear:
        return replace(rows, y=residual, offset=None)
    derivative = np.maximum(
        family.inverse_link_derivative(linear_predictor), np.abs(residual) / MAX_WORKING_RESPONSE + _MIN_DERIVATIVE
    )
    information = derivative * family.compute_score_factor(linear_predictor)
    weights = information if rows.weights is None else information * rows.weights
    return replace(rows, y=residual / derivative, weights=np.maximum(weights, _MIN_DERIVATIVE), offset=None)


@dataclass(frozen=True)
class Scores:
    """The residuals and influence measures of a batch. Each array has one entry per row, for one observation.

    An observation's score is its row of `orthonormal_columns` times its `weighted_residual`.
    """

    solution: Solution
    rows: DesignBatch
    centered_columns: Matrix  # the projected columns, centered
    linear_predictor: np.ndarray  # minus the centering of y
    residual: np.ndarray  # y minus its fitted mean
    working_batch: DesignBatch  # the result of `make_working_rows`
    projection: Projection

    @property
    def _weighted_columns(self) -> Matrix:
        return (
            self.centered_columns
            if self.working_batch.weights is None
            else self.centered_columns.scale_rows(self.working_batch.sqrt_weights)
        )

    @cached_property
    def orthonormal_columns(self) -> Matrix:
        """The weighted columns in the fit's orthonormal basis, of shape (rows, rank)."""
        return self._weighted_columns.transform_columns(self.solution.expand_to_all_columns(self.solution.r_inverse))

    def multiply_orthonormal_columns(self, direction: np.ndarray) -> np.ndarray:
        """Return `orthonormal_columns @ direction` without forming the matrix. `direction` has shape (rank,)."""
        column = self.centered_columns @ self.solution.expand_to_all_columns(self.solution.r_inverse @ direction)
        return column * self.working_batch.sqrt_weights

    @cached_property
    def weighted_residual(self) -> np.ndarray:
        """The Pearson residual."""
        return self.working_batch.y * self.working_batch.sqrt_weights

    @property
    def fitted_values(self) -> np.ndarray:
        return self.rows.y - self.residual

    @cached_property
    def leverage(self) -> np.ndarray:
        return (
            self.orthonormal_columns.compute_squared_row_norms()
            + self.projection.compute_leverage(self.rows) * self.working_batch.sqrt_weights**2
        )

    @cached_property
    def one_minus_leverage(self) -> np.ndarray:
        """1 − leverage, or NaN for a row of leverage 1, which is fitted exactly whatever its y."""
        complement = 1 - self.leverage
        tolerance = (
            _PENALIZED_LEVERAGE_TOLERANCE
            if self.solution.variance is VarianceSource.PENALIZED
            else _UNIT_LEVERAGE_TOLERANCE
        )
        complement[
            complement < tolerance + _LEVERAGE_ROUNDING_ERROR * np.sqrt(self.solution.variance_inflation_factors.max())
        ] = np.nan
        return complement

    @cached_property
    def standardized_residual(self) -> np.ndarray:
        """The internally studentized residual."""
        return self.weighted_residual / (np.sqrt(self.one_minus_leverage) * (self.solution.sigma or np.nan))

    @property
    def studentized_residual(self) -> np.ndarray:
        """The externally studentized residual, which uses the sigma of a fit without the observation, unless known."""
        if self.solution.variance is VarianceSource.KNOWN:
            return self.standardized_residual
        df = self.solution.residual_df
        deleted_squares = df - self.standardized_residual**2
        return self.standardized_residual * np.sqrt(
            (df - 1) / np.where((deleted_squares > _MIN_DELETED_SQUARES) & (df > 1), deleted_squares, np.nan)
        )

    @cached_property
    def cooks_distance(self) -> np.ndarray:
        parameter_count = self.solution.rank + self.solution.extra_df
        return self.standardized_residual**2 * self.leverage / (self.one_minus_leverage * parameter_count)
