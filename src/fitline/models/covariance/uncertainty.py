"""Standard errors, intervals and tests, from the covariance of a fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import linalg, optimize, special

from fitline.models.families import Family
from fitline.numerics.least_squares import EPS, Solution
from fitline.results.estimates import CONFIDENCE_LEVEL, NORMAL_DF, Estimate, FTest

_MIN_STANDARD_ERROR_RATIO = 1e-6  # A robust error below this fraction of the classical one is numerically zero.
_MIN_VARIANCE_RATIO = 1e-11  # The corresponding threshold for a joint test.
_RANK_TOLERANCE = 1e-13  # A unit vector with a smaller residual is linearly dependent on the others.
_ALPHA = 0.05
_GRID_ANGLE_COUNT = 60  # The grid runs from the estimate to an infinite slope.
_MIN_PARALLEL_COSINE = 1 - 1e-12


def compute_f_test(f_value: float, df: int, residual_df: float) -> FTest:
    """Return the test of `f_value`, using the chi-squared distribution if `residual_df` is NORMAL_DF."""
    f_value = max(float(f_value), 0.0)
    p_value = special.chdtrc(df, df * f_value) if residual_df == NORMAL_DF else special.fdtrc(df, residual_df, f_value)
    return FTest(f_value, int(df), residual_df, float(p_value))


class DegreesOfFreedomCorrection(Protocol):
    """Small-sample degrees of freedom that differ from one estimate to another."""

    def compute_dfs(self, loadings: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of each row of `loadings`, of shape (estimates, rank)."""

    def compute_joint_df(self, basis: np.ndarray) -> float:
        """Return Hotelling's degrees of freedom for a joint test along `basis`, of shape (rank, restrictions)."""


@dataclass(frozen=True)
class CovarianceEstimate:
    """An estimated covariance, and the standard errors, intervals and tests that follow from it.

    `loadings` has shape (estimates, rank). Each row expresses one estimate as a linear combination of the
    coefficients of the orthonormal columns.
    """

    solution: Solution
    covariance: np.ndarray | None  # of the orthonormal columns' coefficients; None if classical
    df: int  # the maximum degrees of freedom of any estimate
    df_correction: DegreesOfFreedomCorrection | None = None
    anderson_rubin: AndersonRubin | None = None  # set if the instruments are too weak for a Wald interval

    def compute_dfs(self, loadings: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of each row of `loadings`, or NaN if there are none."""
        return (
            self.df_correction.compute_dfs(loadings)
            if self.df_correction
            else np.full(len(loadings), self.df or np.nan)
        )

    def compute_critical_values(self, loadings: np.ndarray) -> np.ndarray:
        """Return each confidence interval's half-width in standard errors.

        The values are NaN if weak instruments leave the slope unbounded, since predictions are then unbounded too.
        """
        if self.anderson_rubin and np.isnan(self.anderson_rubin.bounds).any():
            return np.full(len(loadings), np.nan)
        dfs = self.compute_dfs(loadings if self.df_correction else loadings[:1])
        return np.broadcast_to(special.stdtrit(dfs, (1 + CONFIDENCE_LEVEL) / 2), len(loadings))

    def compute_standard_errors(self, loadings: np.ndarray) -> np.ndarray:
        """Return the standard error of each row of `loadings`, or NaN where a robust one is numerically zero."""
        classical = np.linalg.norm(loadings, axis=1) * self.solution.sigma
        if self.covariance is None:
            return classical
        robust = np.sqrt(np.maximum(np.einsum("ij,ij->i", loadings @ self.covariance, loadings), 0))
        # A sandwich estimate is zero where the residuals are uninformative, as for a cluster's own dummy.
        return np.where(robust > _MIN_STANDARD_ERROR_RATIO * classical, robust, np.nan)

    def compute_covariance(self, loadings: np.ndarray) -> np.ndarray:
        """Return the covariance matrix of the rows of `loadings`, of shape (estimates, estimates)."""
        if self.covariance is None:
            return loadings @ loadings.T * self.solution.sigma**2
        return loadings @ self.covariance @ loadings.T

    def make_estimates(self, values: np.ndarray, loadings: np.ndarray) -> list[Estimate]:
        """Return each point estimate in `values` with its standard error, t test and confidence interval."""
        standard_errors = self.compute_standard_errors(loadings) if self.df else np.full(len(values), np.nan)
        t_values = values / np.where(standard_errors > 0, standard_errors, np.nan)
        dfs = self.compute_dfs(loadings)
        p_values = 2 * special.stdtr(dfs, -np.abs(t_values))
        margins = special.stdtrit(dfs, (1 + CONFIDENCE_LEVEL) / 2) * standard_errors
        table = np.column_stack([values, standard_errors, t_values, p_values, values - margins, values + margins])
        if self.anderson_rubin:
            table = self.anderson_rubin.adjust_estimates(table, loadings)
        return [Estimate(*map(to_finite_or_none, row)) for row in table.tolist()]

    def compute_joint_test(self, loadings: np.ndarray) -> FTest | None:
        """Return the Wald test that all rows of `loadings` are zero, or None if it is undefined."""
        return self.compute_wald_test(compute_row_space_basis(loadings))

    def compute_restriction_test(self, differences: np.ndarray, loadings: np.ndarray) -> FTest | None:
        """Return the Wald test that linear restrictions hold, some of which may be redundant.

        `differences` has each row's estimate minus its hypothesized value.
        """
        basis = compute_row_space_basis(loadings)
        lengths = np.linalg.norm(loadings, axis=1)
        return self.compute_wald_test(
            basis, linalg.lstsq(loadings @ basis / lengths[:, None], differences / lengths)[0]
        )

    def compute_wald_test(self, basis: np.ndarray, values: np.ndarray | None = None) -> FTest | None:
        """Return the Wald F test along the orthonormal `basis` (rank, restrictions), or None if it is undefined.

        `values` are the distances from the null hypothesis along `basis`. By default the hypothesis is zero.
        """
        if self.solution.is_perfect_fit or not self.df or not basis.size:
            return None
        values = self.solution.orthonormal_coefficients @ basis if values is None else values
        df = basis.shape[1]
        if self.covariance is None:
            return compute_f_test(values @ values / self.solution.sigma**2 / df, df, self.df)
        variances = basis.T @ self.covariance @ basis
        try:
            np.linalg.cholesky(variances - _MIN_VARIANCE_RATIO * self.solution.sigma**2 * np.eye(df))
        except np.linalg.LinAlgError:  # The residuals are uninformative about some combination.
            return None
        wald = values @ linalg.cho_solve(linalg.cho_factor(variances), values)
        if not self.df_correction:
            return compute_f_test(wald / df, df, self.df)
        hotelling_df = self.df_correction.compute_joint_df(basis)
        denominator_df = hotelling_df - df + 1
        return (
            compute_f_test(wald / df * denominator_df / hotelling_df, df, denominator_df)
            if denominator_df > 0
            else None
        )


def compute_row_space_basis(loadings: np.ndarray) -> np.ndarray:
    """Return a matrix whose orthonormal columns span the rows of `loadings`."""
    lengths = np.linalg.norm(loadings, axis=1)
    rows = loadings[lengths > 0]
    rows /= lengths[lengths > 0, None]
    basis, r_factor, _ = linalg.qr(rows.T, overwrite_a=True, mode="economic", pivoting=True)
    return basis[:, : np.count_nonzero(np.abs(np.diag(r_factor)) > _RANK_TOLERANCE)]


def to_finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class AndersonRubin:
    """The Anderson-Rubin test and interval of one instrumented coefficient, which are robust to weak instruments.

    A slope is rejected if the instruments predict the residuals under that slope. An `angle` stands for the slope at
    a distance of tan(angle) × `unit` from the estimate.
    """

    loading: np.ndarray  # of the instrumented coefficient
    unit: float  # the scale of the coefficient
    coefficients: np.ndarray  # (2, instruments): of the residual, and of the instrumented column times `unit`
    # (3, instruments, instruments): the covariance of `coefficients[0]`, the sum of both cross-covariances, and the
    # covariance of `coefficients[1]`
    covariances: np.ndarray
    residual_df: float
    wald_to_f_factor: float

    def compute_p_value(self, angle: float) -> float:
        """Return the p-value of the slope that `angle` stands for. At π/2, this is the first stage's p-value."""
        cosine = np.cos(angle)
        sine = np.sin(angle)
        differences = np.array([cosine, -sine]) @ self.coefficients
        covariance = np.tensordot([cosine**2, -cosine * sine, sine**2], self.covariances, 1)
        wald = differences @ np.linalg.lstsq(covariance, differences)[0]
        return float(special.fdtrc(len(differences), self.residual_df, max(wald * self.wald_to_f_factor, 0)))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lower and upper confidence limits, as offsets from the estimate. Both are NaN if unbounded."""
        if self.compute_p_value(np.pi / 2) >= _ALPHA:
            return np.nan, np.nan
        return self._find_confidence_limit(-1) * self.unit, self._find_confidence_limit(1) * self.unit

    def _find_confidence_limit(self, side: int) -> float:
        """Return the farthest offset that is not rejected, in units of `unit`, or 0 if all are rejected.

        `side` is -1 for the lower limit and 1 for the upper. The search runs from infinity towards the estimate.
        """
        outer = side * np.pi / 2
        for angle in np.linspace(outer, 0, _GRID_ANGLE_COUNT)[1:]:
            if self.compute_p_value(angle) >= _ALPHA:
                return float(
                    np.tan(
                        optimize.brentq(
                            lambda trial_angle: self.compute_p_value(trial_angle) - _ALPHA, angle, outer, xtol=EPS
                        )
                    )
                )
            outer = angle
        return 0.0

    def is_applicable_to(self, loadings: np.ndarray) -> np.ndarray:
        """Return whether each row of `loadings` is a multiple of the instrumented coefficient."""
        lengths = np.linalg.norm(loadings, axis=1) * np.linalg.norm(self.loading)
        return np.abs(loadings @ self.loading) > _MIN_PARALLEL_COSINE * lengths

    def adjust_estimates(self, table: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """Return a copy of `table` with this test's p-value and limits for each multiple of the coefficient.

        The columns of `table` are the estimate, standard error, t, p, lower limit and upper limit.
        """
        table = table.copy()
        products = loadings @ self.loading
        for row in np.flatnonzero(self.is_applicable_to(loadings)):
            multiple = products[row] / (self.loading @ self.loading)
            value, _, _, p_value, low, high = table[row]
            limits = value + np.sort(multiple * np.array(self.bounds))
            robust_p_value = self.compute_p_value(np.arctan(-value / multiple / self.unit))
            if self.coefficients.shape[1] > 1:  # Conflicting instruments narrow the interval spuriously.
                limits = np.array([np.minimum(limits[0], low), np.maximum(limits[1], high)])
                robust_p_value = max(robust_p_value, p_value)
            table[row, 3:] = robust_p_value, *limits
        return table


_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)


_MIN_CONTRAST_T = 1e-6  # Below this t value, an effect divided by its contrast is mostly rounding error.


def make_nonlinear_estimates(
    covariance_estimate: CovarianceEstimate,
    family: Family,
    values: np.ndarray,
    jacobian: np.ndarray,
    contrasts: tuple[np.ndarray, np.ndarray] | None,
) -> list[Estimate]:
    """Return estimates of the response-scale effects `values`, with standard errors from their `jacobian`.

    `contrasts` has the same effects on the linear predictor and their loadings, if each pair is zero together. The
    tests and intervals are then based on the contrasts. Otherwise they use the delta method.
    """
    delta_estimates = covariance_estimate.make_estimates(values, jacobian)
    if contrasts is None:
        return delta_estimates
    tests = covariance_estimate.make_estimates(*contrasts)
    max_effect = family.bounds[1] - family.bounds[0]
    return [
        _adjust_to_contrast(covariance_estimate, max_effect, *arguments)
        for arguments in zip(delta_estimates, jacobian, tests, contrasts[1], strict=True)
    ]


def _adjust_to_contrast(
    covariance_estimate: CovarianceEstimate,
    max_effect: float,
    effect: Estimate,
    gradient: np.ndarray,
    contrast: Estimate,
    loading: np.ndarray,
) -> Estimate:
    """Return `effect` with the test of `contrast`, and an interval that contains zero if the contrast's does.

    The effect is its contrast times a positive factor. The contrast and the log of the factor are nearly normal, so
    the interval is the range of the effect over their joint confidence ellipse, clipped to ±`max_effect`.
    """
    if not (
        effect.estimate and contrast.estimate and contrast.std_error and abs(contrast.t_value or 0) > _MIN_CONTRAST_T
    ):
        return effect
    factor = effect.estimate / contrast.estimate
    if factor < 0:
        return effect
    log_factor_loading = gradient / effect.estimate - loading / contrast.estimate
    covariance = covariance_estimate.compute_covariance(np.array([loading, log_factor_loading]))
    along = covariance[0, 1] / contrast.std_error
    across = np.sqrt(max(covariance[1, 1] - along**2, 0))
    radius = contrast.interval_width / 2 / contrast.std_error
    first = radius * np.cos(_ELLIPSE_ANGLES)
    second = radius * np.sin(_ELLIPSE_ANGLES)
    with np.errstate(over="ignore"):
        effects = (contrast.estimate + first * contrast.std_error) * factor * np.exp(first * along + second * across)
    low, high = np.clip([effects.min(), effects.max()], -max_effect, max_effect).tolist()
    if not np.isfinite(high - low):
        return replace(effect, t_value=contrast.t_value, p_value=contrast.p_value, ci_low=None, ci_high=None)
    return replace(effect, t_value=contrast.t_value, p_value=contrast.p_value, ci_low=low, ci_high=high)
