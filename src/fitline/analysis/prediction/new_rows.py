"""Predictions with their intervals, for listed points or a whole dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import polars as pl

from fitline.analysis.scales import match_log_transform
from fitline.config.questions import Point
from fitline.data.expressions import Expression, parse_date_literal, rebind_expression
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch, Store, is_missing_value, select_batch_rows
from fitline.data.table import Column, Table, format_column_value, to_export_series
from fitline.data.transforms.recipes import repeat_derivations
from fitline.errors import ConfigError, DataError, format_unknown_name, prefix_config_path, quote_value
from fitline.models.design.coding import encode_levels, format_level_name
from fitline.models.design.design import Design
from fitline.models.design.model import BoundModel
from fitline.models.design.selection import MAX_ABSOLUTE_VALUE, reject_invalid_rows
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.numerics.descent import DescentResult
from fitline.numerics.matrix import Matrix

_PREDICTION_COLUMNS = ("prediction", "ci_low", "ci_high", "pi_low", "pi_high")
_MAX_PREDICTED_MEAN = 1e250  # A larger count has been clipped to prevent overflow.
_LEVERAGE_TOLERANCE_FACTOR = 1 + 1e-6  # Prevents rounding from flagging a fitted row as extrapolation.


class PredictionNote(StrEnum):
    """The reason why a row of predictions.csv has no prediction."""

    INCOMPLETE = "an input is missing"
    NOT_ESTIMABLE = "refused: the data do not determine this prediction"


@dataclass(frozen=True)
class RowPredictions:
    """Predictions and intervals, with one element per row. `columns` are NaN for rows that are not estimable."""

    columns: dict[str, np.ndarray]
    estimable: np.ndarray
    leverage: np.ndarray


def make_prediction_batch(
    x: np.ndarray, offset: np.ndarray | None = None, roles: Mapping[str, np.ndarray] = frozendict()
) -> DesignBatch:
    """Wrap the design matrix `x` in a batch with a placeholder response."""
    return DesignBatch(Matrix(x), np.zeros(len(x)), roles=roles, offset=offset)


def predict_rows(fit: RegressionResult, within: DesignBatch, weights: np.ndarray | float) -> RowPredictions:
    """Return predictions with confidence and prediction intervals for the projected rows `within`.

    `weights` are the precision weights of the new rows.
    """
    family = fit.fitted_model.family
    solution = fit.solution
    covariance_estimate = fit.covariance_estimate
    centered = within.x - solution.centering.x
    estimable = solution.find_estimable_rows(centered)
    jacobian = fit.fitted_model.evaluate_contrasts(centered)[1]
    linear = fit.fitted_model.compute_linear_predictor(within)
    linear = np.where(estimable & (np.abs(family.inverse_link(linear)) < _MAX_PREDICTED_MEAN), linear, np.nan)
    mean_error = covariance_estimate.compute_standard_errors(jacobian)
    # A new binary or count observation has no normal prediction interval.
    prediction_error = np.sqrt(mean_error**2 + solution.sigma**2 / weights) if family.is_linear else np.nan
    critical_value = covariance_estimate.compute_critical_values(jacobian)
    margins = [
        0.0,
        *(sign * critical_value * std_error for std_error in (mean_error, prediction_error) for sign in (-1, 1)),
    ]
    means = (family.inverse_link(linear + margin) + solution.centering.y for margin in margins)
    leverage = np.einsum("ij,ij->i", jacobian, jacobian) * family.compute_fisher_information(linear)
    return RowPredictions(dict(zip(_PREDICTION_COLUMNS, means, strict=True)), estimable, leverage)


def build_points_table(points: Sequence[Point], design: Design) -> Table:
    """Convert the config's `points` to a table with the dtypes and derived columns of the fitted table."""
    parsed_points: list[dict[str, float | str]] = []
    columns: dict[str, Column] = {}
    for index, point in enumerate(points):
        with prefix_config_path(index):
            entries = {
                design.table.get_column(name).require_usable().key: (name, value) for name, value in point.items()
            }
            for required_column in design.model.input_columns:
                if required_column.key not in entries and required_column.key not in design.table.derived:
                    raise ConfigError(f"this point has no value for {quote_value(required_column.name)}.")
            columns |= {key: design.table.get_column(name) for key, (name, _) in entries.items()}
            parsed_points.append(
                {key: convert_config_value(value, columns[key], design.table) for key, (_, value) in entries.items()}
            )
    batch: ColumnBatch = {ROW_NUMBER_KEY: np.arange(1.0, len(points) + 1)}
    for key, column in columns.items():
        values = [point.get(key) for point in parsed_points]
        batch[key] = pl.Series(values, dtype=pl.String) if column.dtype == "text" else np.array(values, dtype=float)
    block = Block(["the points"], len(points), Store().write_batch("points", batch))
    table = Table(list(columns.values()), [block], design.table.settings.model_copy(update={"label": []}), len(points))
    return repeat_derivations(design.table, table, design.model.input_columns, is_time_series=False)


def convert_config_value(value: bool | float | str, column: Column, table: Table) -> float | str:
    """Convert a config `value` to the representation that `column` stores."""
    if column.dtype == "text":
        return format_level_name(value)
    if column.dtype == "date":
        return parse_date_literal(str(value), table)
    if isinstance(value, str):
        raise ConfigError(f"{quote_value(column.name)} holds numbers, and {quote_value(value)} is not a number.")
    return float(np.float32(value) if column.is_single_precision else value)


@dataclass(frozen=True)
class _PredictionInputs:
    """A model's expressions, bound to the table to predict for."""

    variables: list[Expression]
    absorbed: dict[str, Expression]
    offset: Expression | None
    precision: Expression | None  # This and `denominator` are None if the table lacks their columns.
    denominator: Expression | None

    @classmethod
    def from_model(cls, model: BoundModel, table: Table) -> _PredictionInputs:
        def rebind_if_present(expression: Expression | None) -> Expression | None:
            is_present = expression and all(table.find_column(column.name) for column in expression.columns)
            return rebind_expression(expression, table) if expression and is_present else None

        return cls(
            [rebind_expression(variable.expression, table) for variable in model.variables],
            {role: rebind_expression(expression, table) for role, expression in model.absorbed.items()},
            model.weighting.offset and rebind_expression(model.weighting.offset, table),
            rebind_if_present(model.weighting.precision),
            rebind_if_present(model.weighting.denominator),
        )

    @property
    def columns(self) -> list[Column]:
        expressions = [*self.variables, *self.absorbed.values(), self.offset, self.precision, self.denominator]
        return [column for expression in expressions if expression for column in expression.columns]

    def find_incomplete_rows(self, batch: ColumnBatch) -> np.ndarray:
        """Return a mask of the rows in which a required input is missing."""
        required = (
            column
            for expression in (*self.variables, self.offset)
            if expression
            for column in expression.required_columns
        )
        return np.any(
            [is_missing_value(batch[key]) for key in [ROW_NUMBER_KEY, *(column.key for column in required)]], axis=0
        )


@dataclass(frozen=True)
class TablePredictor:
    """Computes predictions.csv for a table of new rows."""

    fit: RegressionResult
    design: Design
    descent: DescentResult

    def iter_frames(self, table: Table, echoed_columns: list[Column]) -> Iterator[pl.DataFrame]:
        """Yield the rows of predictions.csv in chunks, repeating the input columns `echoed_columns`."""
        inputs = _PredictionInputs.from_model(self.design.model, table)
        for block in table.blocks:
            block_values = table.load_block(block, [*echoed_columns, *inputs.columns])
            for start in range(0, block.row_count, self.design.dense_batch_size):
                batch = select_batch_rows(
                    block_values, np.arange(start, min(start + self.design.dense_batch_size, block.row_count))
                )
                outputs = self.compute_output_columns(block, batch, inputs)
                echoed = {
                    f"{column.name} (input)" if column.name in outputs else column.name: to_export_series(
                        batch[column.key], column
                    )
                    for column in echoed_columns
                }
                yield pl.DataFrame(echoed | outputs, nan_to_null=True)

    def compute_output_columns(
        self, block: Block, batch: ColumnBatch, inputs: _PredictionInputs
    ) -> dict[str, np.ndarray | pl.Series]:
        """Return the predictions, intervals, extrapolation flags and notes for one batch."""
        fit = self.fit
        design = self.design
        is_incomplete = inputs.find_incomplete_rows(batch)
        encoded = self.encode_variables(block, batch, inputs.variables, is_incomplete)
        x = design.coding.build_dense_matrix(encoded)
        x[is_incomplete] = np.nan
        offset = None
        if inputs.offset:
            offset = inputs.offset(batch)
            reject_invalid_rows(
                inputs.offset,
                block,
                batch,
                ~is_incomplete & ~(np.abs(offset) < MAX_ABSOLUTE_VALUE),
                "correct the value",
            )
        groups = design.sample_statistics.groups
        roles = {role: encode_levels(expression(batch), groups[role]) for role, expression in inputs.absorbed.items()}
        rows = make_prediction_batch(x, offset, roles)
        within = fit.fitted_model.project_rows(rows)
        has_known_levels = fit.fitted_model.projection.has_identified_effects(rows)
        within.x[~has_known_levels] = np.nan
        precisions: np.ndarray | float = np.nan if design.model.weighting.precision else 1.0
        if inputs.precision:
            precisions = np.where(inputs.precision(batch) > 0, inputs.precision(batch), np.nan)
        predicted = predict_rows(fit, within, precisions)
        estimable = predicted.estimable & has_known_levels
        columns = dict(predicted.columns)
        if inputs.absorbed:  # Absorbed effects have no standard errors, so no interval can be computed.
            columns |= dict.fromkeys(_PREDICTION_COLUMNS[1:], np.full(len(x), np.nan))
        descent_predictions = np.full(len(x), np.nan)
        if not self.descent.diverged:
            descent_predictions = fit.fitted_model.predict(within, self.descent.centered_trajectory[-1])
        outputs: dict[str, np.ndarray | pl.Series] = {
            "prediction": columns["prediction"],
            "descent_prediction": np.where(estimable, descent_predictions, np.nan),
            **columns,
        }
        if log_transform := match_log_transform(design.model.response.tree):
            outputs |= {f"{name}_original": log_transform.invert_values(values) for name, values in columns.items()}
        if inputs.denominator:
            outputs["expected_count"] = columns["prediction"] * inputs.denominator(batch)
        # A point can be inside the range of each column, and still far from all rows.
        is_extrapolation = predicted.leverage > fit.residual_sums.max_leverage * _LEVERAGE_TOLERANCE_FACTOR
        for variable, (low, high) in design.sample_statistics.ranges.items():
            is_extrapolation |= (encoded[variable] < low) | (encoded[variable] > high)
        notes = np.select([is_incomplete, ~estimable], [PredictionNote.INCOMPLETE, PredictionNote.NOT_ESTIMABLE], "")
        return outputs | {"extrapolation": is_extrapolation, "note": pl.Series(notes).replace("", None)}

    def encode_variables(
        self, block: Block, batch: ColumnBatch, expressions: list[Expression], is_incomplete: np.ndarray
    ) -> list[np.ndarray]:
        """Evaluate and encode the model's variables.

        Raise DataError for an unseen level or a non-finite or huge value.
        """
        coding = self.design.coding
        values = [expression(batch) for expression in expressions]
        encoded = coding.encode_variables(values)
        for variable, expression in enumerate(expressions):
            if variable not in coding.levels:
                reject_invalid_rows(
                    expression,
                    block,
                    batch,
                    ~is_incomplete & ~(np.abs(values[variable]) < MAX_ABSOLUTE_VALUE),
                    "correct the value",
                )
                continue
            is_unseen = ~is_incomplete & (encoded[variable] < 0)
            if is_unseen.any():
                index = int(is_unseen.argmax())
                level = format_column_value(values[variable][index], expression.dtype)
                raise DataError(
                    f"{block.locate_row(batch[ROW_NUMBER_KEY][index])}: the fit never saw this {expression.source}: "
                    + format_unknown_name("level", level, coding.levels[variable].names)
                )
        return encoded
