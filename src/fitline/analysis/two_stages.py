"""Instrumental-variable diagnostics: first-stage strength, overidentification and the OLS comparison."""

import numpy as np

from fitline.analysis.effects.estimands import Estimands
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.covariance.uncertainty import compute_row_space_basis
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import FitWithData
from fitline.models.estimation.fitted import FittedModel
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.two_stage import FirstStageProjection, InstrumentRegressions
from fitline.models.fit import RegressionResult
from fitline.numerics.least_squares import solve_least_squares
from fitline.results.designs import FirstStage, InstrumentReliance, TwoStageRecord
from fitline.results.estimates import Estimate

_MAX_DISPLAYED_INSTRUMENTS = 10  # Per first stage.
_RELIANCE_THRESHOLD = 0.1  # The share of an estimate's variance that is due to the instrumented coefficients.


def diagnose_instruments(fit: RegressionResult, design: Design) -> TwoStageRecord:
    """Return the first-stage regressions, the smallest first-stage F, and the overidentification test."""
    auxiliary = InstrumentRegressions(
        FitWithData(fit.estimator, design.batches, fit.sufficient_statistics, fit.fitted_model),
        fit.covariance_estimator,
    )
    projection = auxiliary.projection
    names = [column.source for column in design.model.instruments.columns]
    first_instrument = design.coding.column_count - len(projection.endogenous_columns)
    stages = []
    for column, stage in zip(
        projection.endogenous_columns,
        auxiliary.estimate_covariances(list(auxiliary.unit_combinations[projection.endogenous_columns])),
        strict=True,
    ):
        solution = stage.solution
        displayed = np.flatnonzero(solution.kept_columns >= first_instrument)[:_MAX_DISPLAYED_INSTRUMENTS]
        estimates = stage.make_estimates(solution.centered_coefficients[displayed], solution.r_inverse[displayed])
        coefficients = {
            names[index - first_instrument]: estimate
            for index, estimate in zip(solution.kept_columns[displayed], estimates, strict=True)
        }
        stages.append(
            FirstStage(design.coding.column_names[column], auxiliary.compute_instrument_f_test(stage), coefficients)
        )
    f_values = (
        auxiliary.compute_conditional_f_values()
        if len(stages) > 1
        else [stage.test.f_value for stage in stages if stage.test]
    )
    min_f_value = min(f_values, default=None)
    return TwoStageRecord(
        design.model.instruments.names,
        stages,
        auxiliary.compute_overidentification_test(),
        min_f_value,
        bool(fit.covariance_estimate.anderson_rubin),
    )


def classify_instrument_reliance(fit: RegressionResult, design: Design, loading: np.ndarray) -> InstrumentReliance:
    """Return whether the estimate with this `loading` depends on the instruments, and which interval it then has.

    A control's estimate also depends on them if the control is correlated with an instrumented column.
    """
    if (
        fit.covariance_estimate.anderson_rubin
        and fit.covariance_estimate.anderson_rubin.is_applicable_to(loading[None])[0]
    ):
        return InstrumentReliance.ANDERSON_RUBIN
    instrumented = fit.solution.r_inverse[np.isin(fit.solution.kept_columns, design.endogenous_columns)]
    if (
        len(instrumented)
        and np.sum((loading @ compute_row_space_basis(instrumented)) ** 2) > _RELIANCE_THRESHOLD * loading @ loading
    ):
        return InstrumentReliance.USUAL_INTERVAL
    return InstrumentReliance.NONE


def estimate_without_instruments(fit: RegressionResult, design: Design, estimand: Estimands) -> Estimate:
    """Estimate `estimand` by ordinary least squares, with the same covariance estimator as `fit`."""
    projection = fit.fitted_model.projection
    assert isinstance(projection, FirstStageProjection)
    column_count = design.coding.column_count
    within = design.batches.map_batches(
        lambda rows: projection.project_augmented_rows(rows).select_columns(slice(column_count))
    )
    statistics = projection.fitted_stages.augmented_statistics.select_columns(list(range(column_count)))
    solution = projection.add_absorbed_statistics(
        solve_least_squares(statistics.factor, statistics.centering, projection.numerical_error)
    )
    fitted = FittedModel(fit.fitted_model.family, Projection(), solution)
    covariance_estimate = (
        CovarianceSelector.from_estimator(fit.covariance_estimator).estimate_covariance(fitted, within).estimate
    )
    return estimand.compute_estimates(fitted, covariance_estimate)[0]
