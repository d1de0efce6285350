"""The Python API: fit a pandas DataFrame with the options of config.yaml, using the same code as the workflow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from inspect import Parameter, Signature
from typing import Any

import pandas as pd
import polars as pl
from threadpoolctl import ThreadpoolController
lazy from matplotlib.figure import Figure

from fitline.analysis.analysis import Analysis
from fitline.analysis.plots.regression_plots import make_regression_plots
from fitline.analysis.summaries import describe_sample
from fitline.config.column_names import ALL_COLUMNS_REFERENCED, ReferencedColumns, make_column_key
from fitline.config.dataset import ALL_COLUMNS_WILDCARD, ReadOptions
from fitline.config.load import validate_section
from fitline.config.regression import ModelConfig
from fitline.config.summary import SummaryOptions
from fitline.data.clean import check_config_columns_exist
from fitline.data.store import Store
from fitline.data.table import Table
from fitline.errors import DataError
from fitline.parallel import configure_parallelism, get_usable_core_count
from fitline.pipeline.datasets import ingest_dataframe, prepare_table
from fitline.pipeline.regression import run_regression
from fitline.reporting.sections.sample import make_sample_frame
from fitline.reporting.text.answers import format_answer
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord
from fitline.results.tables import (
    build_coefficient_table,
    build_effect_table,
    build_event_table,
    build_group_table,
    build_hypothesis_table,
    build_model_row,
    build_robustness_table,
)
lazy from fitline.reporting.figures.canvas import FigureFactory, use_plot_style
lazy from fitline.reporting.figures.gallery import draw_regression_figures

_DATASET_KEYS = ReadOptions.model_fields.keys() - ModelConfig.model_fields.keys()
_MAX_REPR_COEFFICIENTS = 30  # Keeps the repr within one screen.


@dataclass(frozen=True, repr=False)
class Result:
    """A fitted regression, as returned by `fitline.fit`.

    The tables have the columns of the files in results/. Each table is computed on first access, and then cached.

    Attributes
    ----------
    answer : str
        The main result in words, as in the report.
    verdict : {"holds", "close_call", "fragile", "inconclusive"} or None
        The outcome of the sensitivity analyses of the first effect in focus.
    coefficients : pandas.DataFrame
        The estimate, standard error, p-value and 95% confidence interval of each coefficient.
    effects : pandas.DataFrame
        The contrasts of the effects in focus.
    event : pandas.DataFrame
        The event-study estimates by period. Empty without the `event` option.
    tests : pandas.DataFrame
        The hypothesis tests. Empty without the `tests` option.
    robustness : pandas.DataFrame
        The sensitivity analyses of the effects in focus.
    groups : pandas.DataFrame
        The effects in each group. Empty without the `by` option.
    model : pandas.DataFrame
        One row of goodness-of-fit statistics, as in summary.csv.
    observations : pandas.DataFrame
        The fitted values, residuals and influence measures by row.
    predictions : pandas.DataFrame or None
        The predictions, or None without the `predict` option.
    figures : dict of str to matplotlib.figure.Figure
        The report's figures, by name.
    details : RegressionRecord
        A frozen dataclass with the contents of model.json.

    Examples
    --------
    >>> import pandas as pd
    >>> import fitline
    >>> data = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6], "y": [2.1, 3.9, 6.2, 7.8, 10.1, 12.0]})
    >>> result = fitline.fit(data, x="x", y="y")
    >>> result.coefficients["term"].tolist()
    ['Intercept', 'x']
    >>> result.details.n
    6
    """

    _analysis: Analysis
    _display_names: DisplayNames
    _predictions: list[pl.DataFrame]
    details: RegressionRecord  # The full record, as written to model.json.

    @property
    def answer(self) -> str:
        """The main result in words, as in the report."""
        return format_answer(self.details, self._display_names)

    @property
    def verdict(self) -> str | None:
        """The outcome of the sensitivity analyses of the first effect in focus, or None."""
        return self.details.verdict and self.details.verdict.value

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """The estimates, standard errors and confidence intervals by term, as in coefficients.csv."""
        return _concat_to_pandas([build_coefficient_table(self.details)])

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The contrasts of the effects in focus, as in effects.csv."""
        return _concat_to_pandas([build_effect_table(self.details)])

    @cached_property
    def event(self) -> pd.DataFrame:
        """The event-study estimates by period, as in event.csv."""
        return _concat_to_pandas([build_event_table(self.details)])

    @cached_property
    def tests(self) -> pd.DataFrame:
        """The hypothesis tests of `tests`, as in tests.csv."""
        return _concat_to_pandas([build_hypothesis_table(self.details)])

    @cached_property
    def robustness(self) -> pd.DataFrame:
        """The sensitivity analyses of the effects in focus, as in robustness.csv."""
        return _concat_to_pandas([build_robustness_table(self.details)])

    @cached_property
    def groups(self) -> pd.DataFrame:
        """The effects in each group of `by`, as in groups.csv."""
        return _concat_to_pandas([build_group_table(self.details)])

    @cached_property
    def model(self) -> pd.DataFrame:
        """One row of goodness-of-fit statistics, as in summary.csv."""
        return pd.DataFrame([build_model_row(self.details)])

    @cached_property
    def observations(self) -> pd.DataFrame:
        """The fitted values, residuals and influence measures by row, as in observations.csv."""
        return _concat_to_pandas(list(self._analysis.iter_observation_frames()))

    @cached_property
    def predictions(self) -> pd.DataFrame | None:
        """The predictions for `predict`, as in predictions.csv, or None without `predict`."""
        return _concat_to_pandas(self._predictions) if self._predictions else None

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The report's Matplotlib figures, by name."""
        rendered_figures = draw_regression_figures(
            make_regression_plots(self._analysis, self.details), self._display_names, FigureFactory(reuse=False)
        )
        with use_plot_style():
            return {picture.caption.name: picture.figure for _, picture in rendered_figures}

    def __repr__(self) -> str:
        table = self.coefficients[["term", "estimate", "std_error", "p_value", "ci_low", "ci_high"]]
        return f"{self.answer}\n\n{table.to_string(index=False, max_rows=_MAX_REPR_COEFFICIENTS)}"


def fit(data: pd.DataFrame, **options: Any) -> Result:
    """Fit a regression to a DataFrame, and cross-check the result against statsmodels.

    No file is written. BLAS is limited to one thread for the duration of the call.

    Parameters
    ----------
    data : pandas.DataFrame
        The observations. The index can be used as columns if it is named or is not of integer dtype.
    **options
        The keys of a regression in config.yaml, except `dataset`, `each_x`, `chapter`, `notes` and `observations`,
        and the keys of a dataset that do not concern its file. docs/config.md lists them all. Where the config names
        a dataset (`predict`, `validate.test` and `join.dataset`), pass a DataFrame. The most common options are:

        x : str or list of str
            The predictors, as column names or expressions.
        y : str
            The response, as a column name or an expression.
        formula : str
            An R-style formula, instead of `x` and `y`.
        family : {"linear", "logit", "poisson"}, default="linear"
            The model family.
        errors : str or dict, default="auto"
            The covariance estimator, such as "classical", "HC3", "newey_west" or ``{"cluster": "firm"}``.
        absorb : str or list of str
            The columns to absorb as fixed effects.
        focus : str, dict or list
            The predictors whose effects are reported in `Result.answer`.
        filter : str
            A condition that selects the rows to fit.
        predict : pandas.DataFrame or list of dict
            The predictor values at which to predict.
        validate : dict
            The out-of-sample validation, such as ``{"folds": 10}``.

    Returns
    -------
    Result
        The fitted regression, with its tables and figures.

    Raises
    ------
    FitlineError
        If an option is invalid, if the data does not support the model, or if the cross-check fails.

    Examples
    --------
    >>> import pandas as pd
    >>> import fitline
    >>> data = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6], "y": [2.1, 3.9, 6.2, 7.8, 10.1, 12.0]})
    >>> result = fitline.fit(data, formula="y ~ x", errors="HC3", predict=[{"x": 3.5}])
    >>> result.coefficients["estimate"].round(2).tolist()
    [0.05, 1.99]
    >>> result.predictions["prediction"].round(2).tolist()
    [7.02]
    """
    remaining_options: dict[str, Any] = dict(options)
    joined_frames = _extract_join_frames(remaining_options)
    read_options = validate_section(
        ReadOptions, {key: remaining_options.pop(key) for key in options if key in _DATASET_KEYS}
    )
    auxiliary_frames = {}
    if isinstance(remaining_options.get("predict"), pd.DataFrame):
        auxiliary_frames["predict"] = remaining_options["predict"]
        remaining_options["predict"] = "predict"
    if isinstance(remaining_options.get("validate"), Mapping) and isinstance(
        remaining_options["validate"].get("test"), pd.DataFrame
    ):
        auxiliary_frames["test"] = remaining_options["validate"]["test"]
        remaining_options["validate"] = {**remaining_options["validate"], "test": "test"}
    config = validate_section(ModelConfig, remaining_options)
    for config_path, name in config.auxiliary_datasets.items():
        if name not in auxiliary_frames:
            raise DataError(f"give a DataFrame here, got {name!r}.", config_path)
    predictions: list[pl.DataFrame] = []

    def collect_predictions(blocks: Iterable[pl.DataFrame]) -> list[pl.DataFrame]:
        """Store the prediction blocks in memory instead of writing a CSV file."""
        predictions.extend(blocks)
        return predictions

    with configure_parallelism(get_usable_core_count()), _get_threadpool_controller().limit(limits=1, user_api="blas"):
        auxiliary_tables = {
            name: _prepare_frame(
                frame,
                _restrict_read_options(frame, read_options),
                name=name,
                config=None if read_options.derive else config,
            )
            for name, frame in auxiliary_frames.items()
        }
        table = _prepare_frame(data, read_options, joined_frames, config=config)
        result = run_regression(config, table, auxiliary_tables, save_predictions=collect_predictions)
    return Result(result.analysis, DisplayNames(read_options.names, read_options.units), predictions, result.record)


def summary(data: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """Compute descriptive statistics of a DataFrame, as in the "Table 1" of a paper.

    Parameters
    ----------
    data : pandas.DataFrame
        The observations.
    **options
        The dataset keys that `fit` accepts, such as `derive` and `names`, and these keys of a summary:

        columns : str or list of str
            The columns or expressions to describe. Required. ``C(column)`` treats a column as categorical.
        by : str, optional
            The grouping column.
        filter : str, optional
            A condition that selects the rows.
        frequency : str, optional
            The frequency weights.
        sampling_weights : str, optional
            The survey weights, on any scale.

    Returns
    -------
    pandas.DataFrame
        The statistics of each numeric column and of each level of a categorical column.

    Raises
    ------
    FitlineError
        If an option is invalid, or if a column does not exist or cannot be read.

    Examples
    --------
    >>> import pandas as pd
    >>> import fitline
    >>> data = pd.DataFrame({"age": [31, 45, 28, 52], "arm": ["a", "a", "b", "b"]})
    >>> table = fitline.summary(data, columns=["age"], by="arm")
    """
    remaining_options: dict[str, Any] = dict(options)
    joined_frames = _extract_join_frames(remaining_options)
    read_options = validate_section(
        ReadOptions, {key: remaining_options.pop(key) for key in options if key in _DATASET_KEYS}
    )
    config = validate_section(SummaryOptions, remaining_options)
    with configure_parallelism(get_usable_core_count()):
        table = _prepare_frame(data, read_options, joined_frames)
        frame = make_sample_frame(describe_sample(config, table), DisplayNames(read_options.names, read_options.units))
    return pd.DataFrame(frame.to_dict(as_series=False))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return the controller that limits BLAS threads, which would compete with fitline's own.

    The controller is cached, since finding the libraries takes longer than a small fit.
    """
    return ThreadpoolController()


def _extract_join_frames(options: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Replace each DataFrame in `options["join"]` with a generated name, and return the DataFrames by name."""
    frames: dict[str, pd.DataFrame] = {}
    joins = options.get("join")
    if isinstance(joins, Mapping | list):
        options["join"] = []
        for join in joins if isinstance(joins, list) else [joins]:
            if not isinstance(join, Mapping) or not isinstance(join.get("dataset"), pd.DataFrame):
                raise DataError("give a DataFrame here.", ("join", "dataset"))
            name = f"joined{len(frames) + 1 if frames else ''}"
            frames[name] = join["dataset"]
            options["join"].append({**join, "dataset": name})
    return frames


def _build_fit_signature() -> Signature:
    """Return a signature of `fit` that lists every option, for help() and for completion in notebooks."""
    fields = (ReadOptions.model_fields | ModelConfig.model_fields).items()
    parameters = [
        Parameter(field.alias or name, Parameter.KEYWORD_ONLY, default=field.default) for name, field in fields
    ]
    return Signature([Parameter("data", Parameter.POSITIONAL_OR_KEYWORD), *parameters], return_annotation=Result)


fit.__signature__ = _build_fit_signature()  # type: ignore[attr-defined]


def _restrict_read_options(frame: pd.DataFrame, read_options: ReadOptions) -> ReadOptions:
    """Return the parsing options of `read_options` that apply to the columns of a prediction or test `frame`."""
    column_keys = {make_column_key(str(name)) for name in frame.columns}
    label = [name for name in read_options.label if make_column_key(name) in column_keys]
    types = {name: dtype for name, dtype in read_options.types.items() if make_column_key(name) in column_keys}
    missing = read_options.missing
    if isinstance(missing, dict):
        missing = {
            name: values
            for name, values in missing.items()
            if name == ALL_COLUMNS_WILDCARD or make_column_key(name) in column_keys
        }
    applicable_options = {
        "decimal": read_options.decimal,
        "dates": read_options.dates,
        "label": label,
        "types": types,
        "missing": missing,
    }
    # `derive` is omitted: derived columns are computed on demand, with the means and cut points of the fitted rows.
    return ReadOptions().model_copy(update=applicable_options)


def _prepare_frame(
    frame: pd.DataFrame,
    read_options: ReadOptions,
    joined_frames: Mapping[str, pd.DataFrame] = frozendict(),
    *,
    name: str = "",
    config: ModelConfig | None = None,
) -> Table:
    """Convert `frame` to a typed, cleaned table. With `config`, the index may label the rows."""
    sources = {key: _prepare_frame(other, ReadOptions(), name=key) for key, other in joined_frames.items()}
    referenced_columns = ReferencedColumns.from_sections([config, read_options]) if config else ALL_COLUMNS_REFERENCED
    typed_table = ingest_dataframe(
        frame, read_options, name=name, referenced_columns=referenced_columns, label_by_index=config is not None
    )
    table = prepare_table([typed_table], typed_table.settings, Store(), sources)
    check_config_columns_exist(table, read_options, "names", "units")
    return table


def _concat_to_pandas(frames: list[pl.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame({column.name: column.to_numpy() for column in pl.concat(frames)})
