"""The stage from a regression's fits to its published record."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from fitline.analysis.analysis import Analysis, AnalysisOptions
from fitline.analysis.prediction.validation import validate_fit
from fitline.analysis.record import build_regression_record
from fitline.config.dataset import Simulate
from fitline.data.table import Table
from fitline.models.design.design import Design
from fitline.models.estimation.gradient_descent import DescentResults
from fitline.models.fit import RegressionResult
from fitline.results.regression import RegressionRecord
from fitline.verification.crosscheck import CrossCheck

type PredictionFrames = Iterable[pl.DataFrame]


@dataclass(frozen=True)
class InterpretedRegression:
    analysis: Analysis
    record: RegressionRecord


def interpret_fits(
    design: Design,
    fit: RegressionResult,
    descents: DescentResults,
    cross_check: CrossCheck,
    options: AnalysisOptions,
    tables: Mapping[str, Table],
    simulation: Simulate | None = None,
    save_predictions: Callable[[PredictionFrames], PredictionFrames] = iter,
) -> InterpretedRegression:
    """Return the validation, predictions, effects and diagnostics of a regression, with its record.

    `tables` holds the datasets to predict for or to test on. The predictions are computed once, a block at a time,
    and pass through `save_predictions`.
    """
    validated = validate_fit(fit, design, options.validation, tables)
    analysis = Analysis(design, fit, descents, cross_check, validated, simulation)
    predictions = None
    if options.predict:
        predictions = save_predictions(analysis.iter_prediction_frames(options.predict, tables, options.family))
    prediction_table = tables[options.predict] if isinstance(options.predict, str) else None
    return InterpretedRegression(analysis, build_regression_record(analysis, options, predictions, prediction_table))
