"""Refit a regression with statsmodels and scikit-learn.

Every family reduces to weighted least squares, so statsmodels first converges on the IRLS weights, and then fits that
least-squares problem.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property, partial, singledispatch
from typing import Any

import numpy as np
lazy from sklearn.linear_model import LinearRegression
lazy from statsmodels.genmod.generalized_linear_model import GLM
lazy from statsmodels.regression.linear_model import OLS, WLS
lazy from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

from fitline.config.specification import Role
from fitline.models.covariance.base import ClassicalCovariance, CovarianceEstimator
from fitline.models.covariance.clustered import ClusterCovariance, TwoWayClusterCovariance
from fitline.models.covariance.robust import HCCovariance
from fitline.models.estimation.fitted import MAX_WORKING_RESPONSE, FittedModel, Scores, make_working_rows
from fitline.numerics.batches import DesignBatch
from fitline.numerics.least_squares import Solution, VarianceSource
from fitline.numerics.matrix import Matrix
from fitline.results.estimates import NORMAL_DF
from fitline.verification.covariance import RecomputedCovariance, WhitenedBatch, recompute_covariance
from fitline.verification.statsmodels_families import make_statsmodels_family

# The covariances of statsmodels square the condition number, so above this value they lose half their digits.
_MAX_SAFE_CONDITION = 1e4
_SUMMARY_WARNING_CONDITION = 1e6  # Above this value, the loss may be visible in the statsmodels summary.
# statsmodels divides by the variance of y, which underflows in a row predicted this exactly. Such a row contributes
# nothing.
_MIN_ROW_VARIANCE = 1e-100
_MIN_ACCURATE_VARIANCE = (
    1e-8  # statsmodels clips the variance at ε, so a smaller one than this has lost half its digits.
)
_DUMMY_LABEL = "(level {})"


def build_reference_matrix(rows: DesignBatch, columns: np.ndarray, dummies: np.ndarray) -> np.ndarray:
    """Return the selected `columns` of `rows`, with any `dummies` inserted after the intercept."""
    x = rows.x[:, columns]
    return np.column_stack([x[:, :1], dummies, x[:, 1:]]) if dummies.size else x


def _make_glm(fitted: FittedModel, scores: Scores, x: np.ndarray, is_used: np.ndarray) -> Any:
    """Return an unfitted statsmodels GLM of the rows where `is_used` is true. `x` holds only those rows."""
    rows = scores.rows
    # The statsmodels weight overflows in a row that is wrongly predicted to be zero with certainty. Raising the row's
    # offset avoids that and leaves its score unchanged.
    min_linear_predictor = np.log(np.maximum(scores.residual, _MIN_ROW_VARIANCE) / MAX_WORKING_RESPONSE)
    offset_adjustment = np.where(scores.residual > 0, np.maximum(min_linear_predictor - scores.linear_predictor, 0), 0)
    offset = rows.add_offset(offset_adjustment)[is_used]
    weights = rows.sqrt_weights[is_used] ** 2
    return GLM(rows.y[is_used], x, family=make_statsmodels_family(fitted.family), offset=offset, var_weights=weights)


def _find_informative_rows(fitted: FittedModel, scores: Scores) -> np.ndarray:
    """Return a mask of the rows whose residual or variance is large enough not to underflow in statsmodels."""
    return np.abs(scores.residual) + fitted.family.inverse_link_derivative(scores.linear_predictor) > _MIN_ROW_VARIANCE


def compute_reference_working_rows(fitted: FittedModel, rows: DesignBatch, x: np.ndarray) -> DesignBatch:
    """Return `rows` with the working response and weights of the last IRLS iteration of statsmodels on `x`.

    For a linear family, only the offset is subtracted. Rows whose variance statsmodels clips use fitline's formulas.
    """
    family = fitted.family
    if family.is_linear:
        return replace(rows, y=rows.subtract_offset(rows.y), offset=None)
    scores = fitted.compute_scores(rows)
    is_used = _find_informative_rows(fitted, scores)
    centered = x - x[is_used].mean(axis=0) * (np.arange(x.shape[1]) > 0) if fitted.solution.centering.intercept else x
    q, r = np.linalg.qr(centered[is_used])
    model = _make_glm(fitted, scores, q, is_used)
    params = model.fit(tol=1e-13, tol_criterion="params", rtol=1e-11).params
    explained = centered @ np.linalg.solve(r, params)
    explained[is_used] = q @ params
    linear_predictor = rows.add_offset(explained)
    fitline_working_rows = make_working_rows(
        family, rows, linear_predictor, rows.y - family.inverse_link(linear_predictor)
    )
    mean = model.family.link.inverse(linear_predictor)
    is_accurate = model.family.variance(mean) > _MIN_ACCURATE_VARIANCE
    weights = np.where(
        is_accurate, model.family.weights(mean) * rows.sqrt_weights**2, fitline_working_rows.sqrt_weights**2
    )
    residual = np.where(is_accurate, (rows.y - mean) * model.family.link.deriv(mean), fitline_working_rows.y)
    return replace(rows, y=explained + residual, weights=weights, offset=None)


@dataclass(frozen=True)
class ReferenceDesign:
    """The linearly independent columns that the reference libraries receive, possibly after a change of basis.

    Their coefficients c map to those of the original columns as `to_original @ c + coefficient_offset`.
    """

    x: np.ndarray
    y: np.ndarray
    rows: DesignBatch
    has_intercept: bool
    to_original: np.ndarray
    coefficient_offset: np.ndarray
    condition_number: float
    means: np.ndarray  # the column means that were subtracted
    norms: np.ndarray  # of the columns, after centering

    @classmethod
    def from_original(cls, rows: DesignBatch, x: np.ndarray, intercept: bool) -> ReferenceDesign:
        """Return the design of `x` without centering or change of basis."""
        zeros = np.zeros(x.shape[1])
        weighted = x * rows.sqrt_weights[:, None]
        products = weighted.T @ weighted
        eigenvalues = np.linalg.eigvalsh(products)
        condition = float(np.sqrt(eigenvalues[-1] / eigenvalues[0])) if eigenvalues[0] > 0 else np.inf
        return cls(x, rows.y, rows, intercept, np.eye(len(zeros)), zeros, condition, zeros, np.sqrt(np.diag(products)))

    def improve_conditioning(self) -> ReferenceDesign:
        """Return a centered design, orthonormalized by NumPy's QR, or `self` if the libraries would lose no
        precision.
        """
        weights = self.rows.weights
        y_mean = np.average(self.y, weights=weights) if self.has_intercept else 0.0
        if self.condition_number < _MAX_SAFE_CONDITION and abs(y_mean) <= _MAX_SAFE_CONDITION * self.y.std():
            return self
        root_weights = self.rows.sqrt_weights[:, None]
        means = np.average(self.x, 0, weights) if self.has_intercept else np.zeros(len(self.norms))
        means[0] = 0
        norms = np.linalg.norm((self.x - means) * root_weights, axis=0)
        q, r = np.linalg.qr((self.x - means) * root_weights / norms)
        x = q / root_weights
        to_original = np.linalg.inv(r) / norms[:, None]
        if self.has_intercept:
            x[:, 0] = to_original[0, 0]
        to_original[0] -= means @ to_original
        constant = np.append(y_mean, np.zeros(len(means) - 1))
        condition = float(np.linalg.cond(r))
        return ReferenceDesign(
            x, self.y - y_mean, self.rows, self.has_intercept, to_original, constant, condition, means, norms
        )


@dataclass(frozen=True)
class StatsmodelsFit:
    """A statsmodels least-squares fit, whose statistics are reported for fitline's kept columns.

    With fixed-effect dummies, fitline's intercept has no counterpart and is reported as NaN.
    """

    columns: ReferenceDesign
    covariance: CovarianceEstimator
    actual_solution: Solution
    unit_leverage_count: int

    @cached_property
    def results(self) -> Any:
        """The statsmodels results of OLS or WLS, with the matching covariance type where statsmodels has it."""
        columns = self.columns
        make_model = OLS if columns.rows.weights is None else partial(WLS, weights=columns.rows.weights)
        model = make_model(columns.y, columns.x, hasconst=columns.has_intercept)
        return model.fit(use_t=True, **get_statsmodels_options(self.covariance, columns.rows))

    @property
    def dummy_count(self) -> int:
        return self.columns.x.shape[1] - self.actual_solution.rank

    def select_kept_columns(self, values: np.ndarray) -> np.ndarray:
        """Return per-column `values` without the dummies' entries. With dummies, the intercept's becomes NaN."""
        return np.append(np.nan, values[1 + self.dummy_count :]) if self.dummy_count else values

    @property
    def coefficients(self) -> np.ndarray:
        return self.select_kept_columns(
            self.columns.to_original @ self.results.params + self.columns.coefficient_offset
        )

    @cached_property
    def _recomputed_covariance(self) -> RecomputedCovariance:
        return compute_reference_covariance(
            self.covariance, self.results, self.columns.rows, self.actual_solution, self.unit_leverage_count
        )

    @property
    def dfs(self) -> np.ndarray:
        """The degrees of freedom of each kept column's coefficient."""
        default_df = NORMAL_DF if self.actual_solution.variance is VarianceSource.KNOWN else int(self.results.df_resid)
        return self._recomputed_covariance.compute_dfs(
            np.delete(self.columns.to_original, np.s_[1 : 1 + self.dummy_count], 0), default_df
        )

    @property
    def standard_errors(self) -> np.ndarray:
        to_original = self.columns.to_original
        variances = np.einsum("ij,ij->i", np.dot(to_original, self._recomputed_covariance.covariance), to_original)
        return self.select_kept_columns(np.sqrt(np.maximum(variances, 0)))

    def compute_overall_f(self) -> tuple[float, float]:
        """Return the Wald F statistic of all slopes, and the condition number of their correlation matrix."""
        slopes = slice(int(self.columns.has_intercept) + self.dummy_count, None)
        covariance = np.asarray(self._recomputed_covariance.covariance)[slopes, slopes]
        errors = np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(errors, errors)
        if not np.isfinite(correlation).all():
            return np.nan, np.inf
        t_values = self.results.params[slopes] / errors
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        return float(np.mean((t_values @ eigenvectors) ** 2 / eigenvalues)), float(
            abs(eigenvalues[-1] / eigenvalues[0])
        )


def format_statsmodels_summary(
    fitted: FittedModel, rows: DesignBatch, original_fit: StatsmodelsFit, y_name: str, column_names: list[str]
) -> str:
    """Return the statsmodels summary text for the original columns. A linear fit also shows the aliased ones."""
    solution = fitted.solution
    dummies = original_fit.columns.x[:, 1 : 1 + original_fit.dummy_count]
    shown_columns = (
        np.arange(len(column_names))
        if fitted.family.is_linear and not original_fit.dummy_count
        else solution.kept_columns
    )
    x = build_reference_matrix(rows, shown_columns, dummies)
    labels = [column_names[column] for column in shown_columns]
    labels[1:1] = map(_DUMMY_LABEL.format, range(original_fit.dummy_count))
    if len(rows) <= len(labels):
        return "statsmodels has no summary for a fit with as many coefficients as rows.\n"
    if fitted.family.is_linear:
        results = (
            replace(original_fit, columns=replace(original_fit.columns, x=x)).results
            if len(shown_columns) > solution.rank
            else original_fit.results
        )
    else:
        scores = fitted.compute_scores(rows)
        is_used = _find_informative_rows(fitted, scores)
        results = _make_glm(fitted, scores, x[is_used], is_used).fit()
    lines = _blank_timestamp(str(results.summary(yname=y_name, xname=labels))).splitlines()
    notes = []
    if original_fit.dummy_count:
        notes.append("With a dummy for each absorbed level, which are not shown.")
        lines = [line for line in lines if not line.startswith((_DUMMY_LABEL.partition("{")[0], f"{column_names[0]} "))]
    if original_fit.columns.condition_number > _SUMMARY_WARNING_CONDITION:
        notes.append("On these columns statsmodels may lose digits. For the cross-check it was given rescaled ones.")
    return "\n\n".join([*notes, "\n".join(lines)]) + "\n"


def _blank_timestamp(text: str) -> str:
    """Replace the date and time in a statsmodels summary with spaces, so that builds are reproducible."""
    return re.sub(r"(?m)^(Date: +\w+, \d+ \w+ \d{4}|Time: +[\d:]+)", lambda match: " " * len(match[0]), text)


def fit_with_sklearn(columns: ReferenceDesign) -> np.ndarray:
    """Return scikit-learn's least-squares coefficients, mapped to the original columns."""
    # The intercept is already a column. The default `tol` discards directions below 1e-6 of the largest.
    model = LinearRegression(fit_intercept=False, tol=1e-15).fit(columns.x, columns.y, columns.rows.weights)
    return columns.to_original @ model.coef_ + columns.coefficient_offset


def get_reference_dispersion(results: Any, solution: Solution) -> float:
    """Return the residual variance of the statsmodels `results`, or 1 if the family fixes the dispersion."""
    return 1.0 if solution.variance is VarianceSource.KNOWN else float(results.scale)


@singledispatch
def get_statsmodels_options(estimator: CovarianceEstimator, rows: DesignBatch) -> dict[str, Any]:
    """Return the arguments of statsmodels' `fit` that select the covariance type of `estimator`, if supported."""
    return {"cov_type": "nonrobust"}


@get_statsmodels_options.register
def _get_statsmodels_options_hc(estimator: HCCovariance, rows: DesignBatch) -> dict[str, Any]:
    return {"cov_type": estimator.name}


@get_statsmodels_options.register
def _get_statsmodels_options_clustered(estimator: ClusterCovariance, rows: DesignBatch) -> dict[str, Any]:
    return {"cov_type": "cluster", "cov_kwds": {"groups": rows.roles[Role.CLUSTER]}}


@singledispatch
def compute_reference_covariance(
    estimator: CovarianceEstimator, results: Any, rows: DesignBatch, solution: Solution, unit_leverage_count: int
) -> RecomputedCovariance:
    """Return the covariance of the coefficients in `results`. A type that statsmodels lacks is recomputed."""
    orthonormal, r_factor = np.linalg.qr(results.model.wexog)
    kept_indices = [0, *range(len(r_factor) - solution.rank + 1, len(r_factor))]  # Any dummies follow the intercept.
    r_inverse = np.linalg.inv(r_factor)[:, kept_indices]
    whitened = WhitenedBatch(rows, Matrix(orthonormal[:, kept_indices]), results.wresid, np.ones(len(rows)))
    matrix, df = recompute_covariance(
        estimator, iter([whitened]), get_reference_dispersion(results, solution), solution
    )
    transformed_df = (lambda loadings: df(loadings @ r_inverse)) if callable(df) else df
    return RecomputedCovariance(np.dot(r_inverse, matrix) @ r_inverse.T, transformed_df)


@compute_reference_covariance.register
def _compute_reference_classical(
    estimator: ClassicalCovariance, results: Any, rows: DesignBatch, solution: Solution, unit_leverage_count: int
) -> RecomputedCovariance:
    return RecomputedCovariance(results.normalized_cov_params * get_reference_dispersion(results, solution))


@compute_reference_covariance.register
def _compute_reference_hc(
    estimator: HCCovariance, results: Any, rows: DesignBatch, solution: Solution, unit_leverage_count: int
) -> RecomputedCovariance:
    """Return the HC covariance of statsmodels, recomputed where a row of leverage 1 leaves HC2 or HC3 undefined."""
    power = {"HC2": 1, "HC3": 2}.get(estimator.name)
    if not (unit_leverage_count and power):
        return RecomputedCovariance(results.cov_params())
    pseudoinverse = results.model.pinv_wexog
    one_minus_leverage = 1 - np.einsum("ij,ji->i", results.model.wexog, pseudoinverse)
    variances = results.wresid**2 / one_minus_leverage**power
    variances[np.argsort(one_minus_leverage)[:unit_leverage_count]] = get_reference_dispersion(results, solution)
    return RecomputedCovariance((pseudoinverse * variances) @ pseudoinverse.T)


@compute_reference_covariance.register
def _compute_reference_clustered(
    estimator: ClusterCovariance, results: Any, rows: DesignBatch, solution: Solution, unit_leverage_count: int
) -> RecomputedCovariance:
    """Return the cluster covariance of statsmodels, rescaled because its small-sample factor counts every dummy."""
    matrix = results.cov_params() * max(solution.residual_df, 1) / estimator.get_residual_df(solution)
    return RecomputedCovariance(matrix, int(results.df_resid_inference))


@compute_reference_covariance.register
def _compute_reference_two_way(
    estimator: TwoWayClusterCovariance, results: Any, rows: DesignBatch, solution: Solution, unit_leverage_count: int
) -> RecomputedCovariance:
    """Return the two-way cluster covariance of statsmodels, with fitline's small-sample factor."""
    roles = Role.CLUSTER, Role.SECOND_CLUSTER
    min_cluster_count = min(estimator.group_counts[role] for role in roles)
    matrix = cov_cluster_2groups(results, *(rows.roles[role] for role in roles), use_correction=False)[0]
    return RecomputedCovariance(
        matrix * min_cluster_count / (min_cluster_count - 1) * (len(rows) - 1) / estimator.get_residual_df(solution),
        min_cluster_count - 1,
    )
