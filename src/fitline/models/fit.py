"""A fitted regression with its covariance estimate, which is the input of every later step."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fitline.errors import DataError
from fitline.models.covariance.base import CLASSICAL, CovarianceEstimator
from fitline.models.covariance.selection import CovarianceSelector, SelectedCovariance
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.estimation.estimator import Estimator, FitWithData
from fitline.models.estimation.fitted import FittedModel
from fitline.models.residuals import ResidualSums, sum_residuals
from fitline.numerics.batches import BatchStream
from fitline.numerics.least_squares import Solution, VarianceSource
from fitline.numerics.sufficient_statistics import CrossProducts, SufficientStatistics
from fitline.results.estimates import Estimate
from fitline.results.regression import GoodnessOfFit

_MIN_ALIAS_SHARE = 1e-6  # A kept column's share of an aliased column's norm is rounding error below this.


@dataclass(frozen=True)
class RegressionResult:
    """A fitted model with its covariance estimate and residual sums."""

    estimator: Estimator
    covariance_selector: CovarianceSelector
    fitted_model: FittedModel
    sufficient_statistics: SufficientStatistics
    residual_sums: ResidualSums
    selected_covariance: SelectedCovariance

    @property
    def covariance_estimator(self) -> CovarianceEstimator:
        return self.selected_covariance.estimator

    @property
    def covariance_estimate(self) -> CovarianceEstimate:
        return self.selected_covariance.estimate

    @property
    def classical_result(self) -> RegressionResult:
        """The same result with classical standard errors."""
        return replace(
            self,
            selected_covariance=CovarianceSelector.from_estimator(CLASSICAL).estimate_covariance(
                self.fitted_model, BatchStream([])
            ),
        )

    @property
    def converged_estimator(self) -> Estimator:
        """The estimator with its projection under the final IRLS weights."""
        return replace(self.estimator, projection=self.fitted_model.projection)

    @property
    def cross_products(self) -> CrossProducts:
        return self.sufficient_statistics.cross_products

    @property
    def solution(self) -> Solution:
        return self.fitted_model.solution

    @cached_property
    def estimates(self) -> list[Estimate]:
        """The coefficient estimate of every design column. That of an aliased column is empty."""
        estimates = self.covariance_estimate.make_estimates(self.solution.coefficients, self.solution.loadings)
        by_column = dict(zip(self.solution.kept_columns.tolist(), estimates, strict=True))
        return [by_column.get(column, Estimate()) for column in range(len(self.solution.centering.x))]

    @property
    def r_squared(self) -> float | None:
        """The R² net of any absorbed effects, or None if it is undefined."""
        solution = self.solution
        if not self.estimator.capabilities.has_r_squared:
            return None
        total = solution.explained_squares + solution.residual_squares
        return None if solution.is_y_constant or not total else solution.explained_squares / total

    @cached_property
    def alias_dependencies(self) -> dict[int, list[int]]:
        """For each aliased column, the kept columns that it is a combination of, excluding the intercept."""
        solution = self.solution
        shares = np.abs(solution.aliases) * solution.column_norms[solution.kept_columns, None]
        shares[: int(solution.centering.intercept)] = 0
        return {
            int(column): solution.kept_columns[share > _MIN_ALIAS_SHARE * solution.column_norms[column]].tolist()
            for column, share in zip(solution.aliased_columns, shares.T, strict=True)
        }

    @cached_property
    def unidentified_columns(self) -> set[int]:
        """The columns whose coefficients depend on the order of the terms, because of collinearity."""
        columns = {column for aliased, kept in self.alias_dependencies.items() for column in (aliased, *kept)}
        centering = self.solution.centering
        centered_origin = np.eye(1, len(centering.x)) - centering.x
        return (
            columns | {0}
            if centering.intercept and not self.solution.find_estimable_rows(centered_origin)[0]
            else columns
        )


def add_covariance_estimate(fit_with_data: FitWithData, selector: CovarianceSelector) -> RegressionResult:
    """Return the full result of a fit, after one pass that computes its residual sums and its covariance."""
    solution = fit_with_data.fitted_model.solution
    if not solution.rank:
        raise DataError("every predictor is zero in every row, and there is no intercept.")
    sums, totals = sum_residuals(fit_with_data, selector)
    selected = fit_with_data.estimator.adjust_inference(selector.select_covariance(totals, solution), fit_with_data)
    return RegressionResult(
        fit_with_data.estimator,
        selector,
        fit_with_data.fitted_model,
        fit_with_data.sufficient_statistics,
        sums,
        selected,
    )


def estimate_refit_covariance(fit_with_data: FitWithData, selector: CovarianceSelector) -> SelectedCovariance:
    """Return the covariance that `selector` chooses for a refit, without computing the residual sums."""
    return fit_with_data.estimator.adjust_inference(
        selector.estimate_covariance(fit_with_data.fitted_model, fit_with_data.batches), fit_with_data
    )


def compute_goodness_of_fit(fit: RegressionResult, has_likelihood: bool = True) -> GoodnessOfFit:
    """Return R², the information criteria, the RMSE and the overall F test of `fit`.

    Pass `has_likelihood=False` under sampling weights, which are not part of the model.
    """
    solution = fit.solution
    r_squared = fit.r_squared
    if solution.absorbed_squares > solution.rounding_squares and fit.estimator.capabilities.has_r_squared:
        residual_squares = solution.residual_squares
        r_squared = 1 - residual_squares / (residual_squares + solution.explained_squares + solution.absorbed_squares)
    n = solution.observation_count
    df = solution.residual_df
    intercept = int(solution.centering.intercept)
    estimates_sigma = solution.variance is not VarianceSource.KNOWN
    parameter_count = solution.rank + solution.extra_df + int(estimates_sigma)
    log_likelihood = fit.fitted_model.log_likelihood if has_likelihood else None
    deleted_squares, deleted_weight = fit.residual_sums.leave_one_out_sums
    loo_rmse = None
    if deleted_weight and fit.estimator.capabilities.has_exact_leverage:
        loo_rmse = 0.0 if solution.is_perfect_fit else math.sqrt(deleted_squares / deleted_weight)
    return GoodnessOfFit(
        n=n,
        rank=solution.rank,
        residual_df=df,
        r_squared=r_squared,
        within_r_squared=fit.r_squared if solution.extra_df > 0 and estimates_sigma else None,
        adj_r_squared=1 - (1 - r_squared) * (n - intercept) / df if df and r_squared is not None else None,
        r_squared_centred=bool(intercept),
        sigma=solution.sigma if df and estimates_sigma else None,
        residual_squares=0.0 if solution.is_perfect_fit else solution.residual_squares,
        aic=None if log_likelihood is None else 2 * parameter_count - 2 * log_likelihood,
        bic=None if log_likelihood is None else math.log(n) * parameter_count - 2 * log_likelihood,
        loo_rmse=loo_rmse,
        rmse=0.0
        if solution.is_perfect_fit
        else math.sqrt(fit.residual_sums.squared_sum / fit.cross_products.total_weight),
        f_test=fit.covariance_estimate.compute_wald_test(np.eye(solution.rank)[:, intercept:]),
        perfect=solution.is_perfect_fit,
        constant_y=solution.is_y_constant,
    )
