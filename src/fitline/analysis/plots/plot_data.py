"""Compute the data for the figures of one fit, so that the drawing code computes no statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import numpy as np
import polars as pl
from scipy import special

from fitline.analysis.analysis import Analysis
from fitline.analysis.diagnostics import compute_calibration_bins
from fitline.analysis.prediction.new_rows import convert_config_value, make_prediction_batch, predict_rows
from fitline.config.column_names import make_column_key
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch
from fitline.data.table import Column
from fitline.models.estimation.fitted import Scores
from fitline.numerics.batches import BatchStream, concatenate_batches
from fitline.results.checks import ReferenceSource
from fitline.results.effects import Shape
from fitline.results.plots import MAX_ADDED_VARIABLE_PLOTS, Curves, LevelMeans, Scatter
from fitline.results.regression import INTERCEPT, RegressionRecord

_GRID_POINT_COUNT = 120
_MAX_HIGHLIGHTED_ROWS = 3
_COOKS_THRESHOLD_NUMERATOR = 4  # The conventional threshold for Cook's distance is 4/n.
_TAIL_Z_THRESHOLD = 2.5  # In standard deviations.
_MAX_CENTRAL_QUANTILES = 1000  # Points of the Q-Q plot between the tails.
_ROWS_PER_BIN = 30
_MAX_BINS = 20
_MAX_LINES = 7


@dataclass(frozen=True)
class PlotData:
    """Plot data for one regression. The plotted rows are the sample, followed by the added influential rows."""

    analysis: Analysis
    record: RegressionRecord

    @cached_property
    def highlight_labels(self) -> list[str]:
        """The label of each highlighted influential row, which is empty unless the config has a `label`."""
        threshold = _COOKS_THRESHOLD_NUMERATOR / self.record.n
        highlighted = (
            row for row in self.record.influential[:_MAX_HIGHLIGHTED_ROWS] if (row.cooks_distance or 0) > threshold
        )
        return [row.label if self.record.label else "" for row in highlighted]

    @cached_property
    def _added_row_indices(self) -> np.ndarray:
        """Indices of the influential rows to append: those absent from the sample, then the highlighted ones."""
        sums = self.analysis.fit.residual_sums
        unsampled = np.flatnonzero(~np.isin(sums.influential_rows.positions, sums.sample_positions))
        return np.append(unsampled, np.arange(len(self.highlight_labels)))

    @cached_property
    def row_scores(self) -> Scores:
        """The fitted values, residuals and leverages of the plotted rows."""
        sums = self.analysis.fit.residual_sums
        return self.analysis.fit.fitted_model.compute_scores(
            concatenate_batches(
                [sums.sample, sums.influential_rows.rows.select_rows(self._added_row_indices).drop_frequency_weights()]
            )
        )

    # Rates are plotted per `rate_unit` of exposure.

    @cached_property
    def observed(self) -> np.ndarray:
        return self.row_scores.rows.y * self.record.rate_unit

    @cached_property
    def fitted(self) -> np.ndarray:
        return self.row_scores.fitted_values * self.record.rate_unit

    def predict_bands(self, x: np.ndarray, weight: float, offset: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the prediction and its intervals for the design rows `x`, at a typical absorbed level."""
        predicted = predict_rows(self.analysis.fit, make_prediction_batch(x, offset), weight)
        return {name: values * self.record.rate_unit for name, values in predicted.columns.items()}

    @property
    def can_plot_unadjusted_rows(self) -> bool:
        """Whether one line can fit the raw rows, which is false if absorbed effects or an offset vary by row."""
        return not self.record.absorbed and not self.record.offset

    @property
    def sample_slice(self) -> slice:
        """The slice of the plotted rows that belongs to the sample."""
        return slice(len(self.analysis.fit.residual_sums.sample))

    def make_scatter(self, x: np.ndarray, y: np.ndarray) -> Scatter:
        """Return a scatter of the plotted rows, with the labels of the highlighted ones."""
        return Scatter(x, y, self.highlight_labels)

    def evaluate_on_rows(self, evaluate: Callable[[ColumnBatch], np.ndarray], *extra_columns: Column) -> np.ndarray:
        """Return `evaluate` for each plotted row, given the predictor columns and `extra_columns`."""
        design = self.analysis.design
        sums = self.analysis.fit.residual_sums
        positions = np.append(sums.sample_positions, sums.influential_rows.positions[self._added_row_indices])
        unique_positions, order = np.unique(positions, return_inverse=True)
        blocks = design.iter_values_at(unique_positions, [*design.model.predictor_columns, *extra_columns])
        return np.concatenate([evaluate(batch) for _, batch in blocks])[order]

    def get_variable_values(self, variable_index: int) -> np.ndarray:
        """Return the encoded value of one model variable in each plotted row."""
        return self.evaluate_on_rows(lambda batch: self.analysis.design.encode_variables(batch)[variable_index])

    def compute_curves(self) -> Curves | None:
        """Return the fitted curve of each level against the single numeric input, or None if the model has another
        form.
        """
        analysis = self.analysis
        coding = analysis.design.coding
        variables = analysis.design.model.variables
        numeric_indices = [index for index in range(len(variables)) if index not in coding.levels]
        columns = {column.key: column for index in numeric_indices for column in variables[index].expression.columns}
        if not numeric_indices or len(coding.levels) > 1 or (len(numeric_indices) > 1 and len(columns) > 1):
            return None
        category, levels = next(iter(coding.levels.items()), (None, None))
        has_shared_column = any(
            column.key in columns for index in coding.levels for column in variables[index].expression.columns
        )
        if has_shared_column or (levels and len(levels.names) > _MAX_LINES):
            return None
        if len(numeric_indices) == 1 and (len(columns) > 1 or self.record.focus_effects[0].shape is not Shape.CURVE):
            expression = variables[numeric_indices[0]].expression
            x = self.get_variable_values(numeric_indices[0])
            x_name = expression.source
            is_date = expression.dtype == "date"
            predicted = self._get_requested_predictions(expression, expression.columns)
            grid = np.linspace(*_compute_range(x, predicted.x), _GRID_POINT_COUNT)
            encoded = {numeric_indices[0]: grid}
        else:
            (column,) = columns.values()
            x = self.evaluate_on_rows(itemgetter(column.key))
            x_name = column.name
            is_date = column.dtype == "date"
            predicted = self._get_requested_predictions(itemgetter(column.key), [column])
            grid = np.linspace(*_compute_range(x, predicted.x), 3 * _GRID_POINT_COUNT)
            encoded = {
                index: variables[index].expression({ROW_NUMBER_KEY: grid, column.key: grid})
                for index in numeric_indices
            }
        bands = {}
        weight = np.nan if analysis.design.model.weighting.precision else 1.0
        for code, level in enumerate(levels.names if levels else [""]):
            matrix = coding.build_dense_matrix(
                [encoded.get(index, np.full(len(grid), code)) for index in range(len(variables))]
            )
            bands[level] = self.predict_bands(matrix, weight)
        codes = None if category is None else self.get_variable_values(category)
        lines = {} if levels else self._compute_comparison_lines(matrix)
        return Curves(
            x_name, is_date, self.make_scatter(x, self.observed), self.fitted, codes, grid, bands, lines, predicted
        )

    def _get_requested_predictions(
        self, evaluate_x: Callable[[ColumnBatch], np.ndarray], columns: list[Column]
    ) -> Scatter:
        """Return the points of `predict` as a scatter, with x computed by `evaluate_x` from `columns`.

        The scatter is empty if the points cannot be plotted.
        """
        requested = self.record.predictions
        table = self.analysis.design.table
        names = {make_column_key(name): name for name in requested.inputs} if requested else {}
        rows = [row for row in requested.first if row["prediction"] is not None] if requested else []
        if not rows or any(column.key not in names or column.dtype not in ("number", "date") for column in columns):
            return Scatter(np.zeros(0), np.zeros(0))
        batch_values = {
            column.key: np.array([convert_config_value(row[names[column.key]], column, table) for row in rows])
            for column in columns
        }
        predictions = np.array([row["prediction"] for row in rows]) * self.record.rate_unit
        return Scatter(evaluate_x(batch_values | {ROW_NUMBER_KEY: np.zeros(len(rows))}), predictions)

    def _compute_comparison_lines(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        """Return the predictions at `matrix` from gradient descent, scikit-learn and the true model, if known."""
        analysis = self.analysis
        solution = self.analysis.fit.solution
        lines = {}
        if not analysis.descents.main.diverged:
            descent_predictions = analysis.fit.fitted_model.predict(
                make_prediction_batch(matrix), analysis.descents.main.centered_trajectory[-1]
            )
            lines["descent"] = descent_predictions * self.record.rate_unit
        if ReferenceSource.SKLEARN in analysis.cross_check.coefficients:
            lines["scikit-learn"] = (
                matrix[:, solution.kept_columns] @ analysis.cross_check.coefficients[ReferenceSource.SKLEARN]
            )
        if analysis.true_coefficients and analysis.simulation and len(analysis.simulation.true_slopes) == 1:
            lines["true line"] = analysis.simulation.intercept + matrix[:, -1] * analysis.simulation.slopes[0]
        return lines

    def compute_level_means(self) -> LevelMeans | None:
        """Return the fitted mean of each level if the only predictor is categorical, else None."""
        design = self.analysis.design
        if len(design.model.variables) > 1 or not design.coding.levels:
            return None
        levels = design.coding.levels[0].names
        means = self.predict_bands(design.coding.build_dense_matrix([np.arange(len(levels))]), 1.0)
        scatter = self.make_scatter(self.get_variable_values(0).astype(float), self.observed)
        return LevelMeans(design.model.variables[0].expression.source, levels, scatter, means)

    def compute_added_variable_plots(self) -> dict[str, tuple[Scatter, float]]:
        """Return, for the first numeric terms, the partial residuals of the term and of y, and the term's
        coefficient.
        """
        coding = self.analysis.design.coding
        solution = self.analysis.fit.solution
        expanded_variables = coding.levels.keys() | coding.splines.keys()
        numeric_columns = [term.columns.start for term in coding.terms if expanded_variables.isdisjoint(term.variables)]
        panels = {}
        is_estimable = np.isin(
            solution.kept_columns, list(set(numeric_columns) - self.analysis.fit.unidentified_columns)
        )
        for index in np.flatnonzero(is_estimable)[:MAX_ADDED_VARIABLE_PLOTS]:
            direction = solution.r_inverse[index]
            slope = float(solution.centered_coefficients[index])
            x = (
                self.row_scores.orthonormal_columns
                @ direction
                / (direction @ direction)
                / self.row_scores.rows.sqrt_weights
            )
            panels[coding.column_names[solution.kept_columns[index]]] = (
                self.make_scatter(x, self.row_scores.residual + slope * x),
                slope,
            )
        return panels

    def compute_scaled_coefficients(self) -> pl.DataFrame:
        """Return each coefficient and interval in units of y: per standard deviation, or for 1 versus 0 if binary."""
        fit = self.analysis.fit
        is_binary_by_batch = (
            BatchStream.from_batches(fit.residual_sums.sample)
            .split_into_small_batches()
            .evaluate_batches("drawing", lambda rows: np.isin(rows.x, (0, 1)).all(axis=0))
        )
        per_sd = ~np.all(list(is_binary_by_batch), axis=0)
        term_columns = self.record.term_columns
        standard_deviations = fit.estimator.get_column_standard_deviations(fit.fitted_model, fit.cross_products)
        steps = np.where(per_sd, standard_deviations[:-1], 1.0).tolist()
        focus_columns = {
            column for effect in self.record.focus_effects for term in effect.terms for column in term_columns[term]
        }
        basis = self.record.spline_basis_columns
        rows = [
            (
                row.term,
                index in focus_columns,
                bool(per_sd[index]),
                *(value and value * steps[index] for value in (row.estimate, row.ci_low, row.ci_high)),
            )
            for index, row in enumerate(self.record.coefficients)
            if row.estimable and row.term != INTERCEPT and index not in basis
            if row.interval_width or row.p_value is None  # Skip unbounded intervals.
        ]
        schema = {
            "term": pl.String,
            "in_focus": pl.Boolean,
            "per_sd": pl.Boolean,
            **dict.fromkeys(("estimate", "low", "high"), pl.Float64),
        }
        return pl.DataFrame(rows, schema, orient="row")

    def compute_residual_plot(self) -> tuple[Scatter, Scatter]:
        """Return the residuals against the fitted values, and their means in equal-count bins."""
        fitted = self.fitted
        residual = self.row_scores.weighted_residual
        bin_count = int(np.clip(len(fitted[self.sample_slice]) // _ROWS_PER_BIN, 1, _MAX_BINS))
        if not self.record.family_traits.is_linear:
            residual = self.analysis.fit.fitted_model.compute_deviance_residuals(self.row_scores)
            bin_count = 1  # Deviance residuals need not average zero, so no trend is drawn.
        bins = np.array_split(np.argsort(fitted[self.sample_slice], kind="stable"), bin_count)
        x, y = (np.array([values[rows].mean() for rows in bins]) for values in (fitted, residual))
        return self.make_scatter(fitted, residual), Scatter(x, y)

    def compute_calibration_plot(self) -> Scatter:
        """Return the mean observed value against the mean fitted value in each decile."""
        weights, fitted, observed, _ = compute_calibration_bins(self.analysis.fit)
        return Scatter(*(np.array([fitted, observed]) / weights * self.record.rate_unit))

    def compute_qq_plot(self) -> Scatter:
        """Return the normal Q-Q points of the standardized residuals."""
        ordered = np.sort(self.row_scores.standardized_residual[self.sample_slice])
        ordered = ordered[~np.isnan(ordered)]
        expected = special.ndtri((np.arange(len(ordered)) + 0.5) / max(len(ordered), 1))
        # The central points of a large sample overlap, so they are subsampled. The tails are kept in full.
        is_plotted = (np.abs(expected) > _TAIL_Z_THRESHOLD) | (
            np.arange(len(ordered)) % (len(ordered) // _MAX_CENTRAL_QUANTILES + 1) == 0
        )
        return Scatter(expected[is_plotted], ordered[is_plotted])

    def compute_leverage_plot(self) -> Scatter:
        """Return the standardized residuals against leverage."""
        return self.make_scatter(self.row_scores.leverage, self.row_scores.standardized_residual)


def _compute_range(*arrays: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum over all of `arrays`."""
    values = np.concatenate(arrays)
    return values.min(), values.max()
