"""All stages of one regression, in memory and in the order of the rules."""

from collections.abc import Callable, Mapping

from fitline.analysis.analysis import AnalysisOptions
from fitline.config.dataset import Simulate
from fitline.config.regression import ModelConfig
from fitline.data.table import Table
from fitline.errors import FitlineError
from fitline.models.design.design import make_design
from fitline.pipeline.estimation import compute_design_statistics, fit_by_descent, fit_design
from fitline.pipeline.interpretation import InterpretedRegression, PredictionFrames, interpret_fits
from fitline.reporting.text.descent import format_verification_result
from fitline.verification.crosscheck import run_cross_check


def run_regression(
    spec: ModelConfig,
    table: Table,
    tables: Mapping[str, Table] = frozendict(),
    simulation: Simulate | None = None,
    save_predictions: Callable[[PredictionFrames], PredictionFrames] = iter,
) -> InterpretedRegression:
    """Fit, verify and interpret `spec` on `table`. Raise FitlineError if the cross-check fails.

    The other parameters are those of `interpret_fits`.
    """
    design = make_design(spec.specification, table)
    estimator, statistics = compute_design_statistics(design)
    fit = fit_design(estimator, design, spec.errors, statistics)
    direct_fit = fit if spec.capabilities.descent_needs_direct_fit else None
    descents = fit_by_descent(estimator, design, statistics.cross_products, spec.descent, direct_fit)
    verification, _ = run_cross_check(fit, design, descents.self_tuned, spec.check)
    options = AnalysisOptions.from_model(spec)
    result = interpret_fits(design, fit, descents, verification, options, tables, simulation, save_predictions)
    if not result.record.check.passed:
        raise FitlineError(format_verification_result(result.record))
    return result
