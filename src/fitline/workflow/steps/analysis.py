"""The steps that describe a dataset, and that verify and interpret a fit.

Imports are lazy, so that a worker loads only the libraries of the steps that it runs.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from fitline.config.dataset import ReadOptions, Simulate
from fitline.config.questions import Explain, FocusSetting, PredictSetting, Validate
from fitline.config.regression import ReferenceLibrary
from fitline.config.specification import Specification
from fitline.config.summary import SummaryOptions
from fitline.data.clean import check_config_columns_exist
from fitline.data.expressions import bind_condition
from fitline.data.profile import profile_table
from fitline.data.table import Table, to_export_series
from fitline.errors import FitlineError
from fitline.models.design.model import bind_model, bind_summary, find_referenced_columns
from fitline.results.csv_files import stream_to_csv, write_csv
from fitline.workflow.serialization import load_record, save_json, save_record
from fitline.workflow.steps.datasets import GENERATED_CSV, MAX_CSV_ROWS, load_table
lazy from fitline.analysis.analysis import AnalysisOptions
lazy from fitline.analysis.prediction.validation import ValidationResult
lazy from fitline.models.estimation.gradient_descent import DescentResults
lazy from fitline.models.fit import RegressionResult
lazy from fitline.pipeline.interpretation import interpret_fits
lazy from fitline.results.tables import build_answer_tables, build_coefficient_table
lazy from fitline.verification.crosscheck import CrossCheck, run_cross_check
lazy from fitline.workflow.steps.fitting import load_design


def run_describe(
    *,
    parts: list[Path],
    table: Path,
    dataset_profile: Path,
    tables: Path,
    name: str,
    names: dict[str, str],
    units: dict[str, str],
    specifications: list[Specification],
    summaries: list[SummaryOptions],
    explain_columns: list[str],
) -> None:
    """Write statistics of the dataset's used columns to `dataset_profile`, and its CSV exports to `tables`.

    `specifications` are the regressions that read the dataset, and `explain_columns` the columns in their `explain`
    keys.
    """
    cleaned_table = load_table(table)
    check_config_columns_exist(cleaned_table, ReadOptions(names=names, units=units), "names", "units")
    value_keys, condition_keys = _find_used_columns(cleaned_table, specifications, summaries)
    if any(stage.name != "filter" for stage in cleaned_table.stages):
        generated_names = [
            *cleaned_table.settings.derive,
            *(
                column.name
                for column in cleaned_table.columns
                if cleaned_table.settings.aggregate or not specifications
            ),
        ]
        value_keys.update(
            column.key for column in map(cleaned_table.find_column, generated_names) if column and not column.problem
        )
    save_record(
        profile_table(cleaned_table, [column for column in cleaned_table.columns if column.key in value_keys]),
        dataset_profile,
    )
    if parts and (parts[0] / GENERATED_CSV).exists():
        shutil.copyfile(parts[0] / GENERATED_CSV, tables / f"{name}.csv")
    if value_keys and cleaned_table.row_count <= MAX_CSV_ROWS:
        referenced_keys = {
            column.key
            for column in map(cleaned_table.find_column, [*cleaned_table.settings.label, *explain_columns])
            if column
        }
        exported_columns = [
            column
            for column in cleaned_table.columns
            if column.key in value_keys or column.key in condition_keys or column.key in referenced_keys
        ]
        batches = (cleaned_table.load_block(block, exported_columns) for block in cleaned_table.blocks)
        frames = (
            pl.DataFrame({column.name: to_export_series(batch[column.key], column) for column in exported_columns})
            for batch in batches
        )
        write_csv(frames, tables / f"{name}.clean.csv")


def _find_used_columns(
    table: Table, specifications: list[Specification], summaries: list[SummaryOptions]
) -> tuple[set[str], set[str]]:
    """Return the keys of the columns that supply values to a model or summary, and of those that select rows."""
    filters = [bind_condition(table.settings.filter, table)] if table.settings.filter else []
    value_keys: set[str] = set()
    condition_keys = {column.key for condition in filters for column in condition.columns}
    for spec in specifications:
        # A regression reports its own config errors, and a dataset to predict for need not have y.
        try:
            model = bind_model(spec, table)
        except FitlineError:
            value_keys.update(column.key for column in find_referenced_columns(table.columns, spec))
        else:
            value_keys.update(column.key for column in model.value_columns)
            condition_keys.update(column.key for column in model.columns)
    for keys in summaries:
        with suppress(FitlineError):
            model = bind_summary(keys, table)
            value_keys.update(column.key for column in model.value_columns)
            condition_keys.update(column.key for column in model.columns)
    return value_keys, condition_keys


def run_crosscheck(
    *,
    table: Path,
    design: Path,
    fit: Path,
    descents: Path,
    crosscheck: Path,
    statsmodels_summary: Path,
    check: list[ReferenceLibrary],
) -> None:
    """Compare the direct fit with gradient descent and the reference libraries in `check`.

    Write the comparison to `crosscheck`, and statsmodels' text summary to `statsmodels_summary`.
    """
    loaded_design = load_design(table, design)
    self_tuned = load_record(DescentResults, descents).self_tuned
    verification, format_summary = run_cross_check(load_record(RegressionResult, fit), loaded_design, self_tuned, check)
    save_record(verification, crosscheck)
    statsmodels_summary.write_text(format_summary(), "utf-8")


@dataclass(frozen=True)
class PlotInputs:
    """The validation results and simulation settings, which figures need besides the fits and the record."""

    validated: ValidationResult | None
    simulation: Simulate | None


def run_interpret(
    *,
    table: Path,
    other_tables: list[Path],
    design: Path,
    fit: Path,
    descents: Path,
    crosscheck: Path,
    record: Path,
    coefficients: Path,
    tables: Path,
    plot_inputs: Path,
    predict: PredictSetting | None,
    focus: list[FocusSetting],
    randomised: str | None,
    tests: list[str | list[str]],
    explain: Explain | None,
    validate: Validate | None,
    observations: bool,
    family: str | None,
    simulate: Simulate | None,
) -> None:
    """Analyze a fitted regression, and write its `record` (model.json), its CSV tables and `plot_inputs`.

    `other_tables` are the cleaned datasets to predict for or to test on, each in a directory named after the dataset.
    """
    loaded_design = load_design(table, design)
    result = interpret_fits(
        loaded_design,
        load_record(RegressionResult, fit),
        load_record(DescentResults, descents),
        load_record(CrossCheck, crosscheck),
        AnalysisOptions(focus, randomised, tests, predict, explain, validate, family),
        {path.parent.name: load_table(path) for path in other_tables},
        simulate,
        partial(stream_to_csv, tables / "predictions.csv"),
    )
    regression_record = result.record
    validated = result.analysis.validation_result
    save_json(regression_record, record)
    write_csv(build_coefficient_table(regression_record), coefficients)
    for name, frame in build_answer_tables(regression_record).items():
        if frame.height:
            write_csv(frame, tables / name)
    if observations or loaded_design.sample_statistics.row_count <= MAX_CSV_ROWS:
        write_csv(result.analysis.iter_observation_frames(), tables / "observations.csv")
    save_record(PlotInputs(validated and replace(validated, folds=None), simulate), plot_inputs)
