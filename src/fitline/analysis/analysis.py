"""A regression's fitted state and analysis options, and the per-row results computed from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import polars as pl

from fitline.analysis.prediction.new_rows import TablePredictor, build_points_table
from fitline.analysis.prediction.validation import ValidationResult
from fitline.analysis.scales import is_probability
from fitline.config.dataset import Simulate
from fitline.config.questions import Explain, FocusSetting, Point, Validate
from fitline.config.regression import ModelConfig
from fitline.data.table import Table
from fitline.errors import DataError, prefix_config_path
from fitline.models.design.design import Design
from fitline.models.estimation.gradient_descent import DescentResults
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.verification.crosscheck import CrossCheck

_PROBABILITY_TOLERANCE = 1e-9  # Rounding may put a probability this far outside [0, 1].


@dataclass(frozen=True)
class AnalysisOptions:
    """The config keys of a regression that affect its reported results but not its fit."""

    focus: Sequence[FocusSetting]
    randomised: str | None
    tests: Sequence[str | list[str]]
    predict: str | list[Point] | None
    explain: Explain | None
    validation: Validate | None
    family: str | None  # As written in the config. If None, a probability outside [0, 1] is an error.

    @classmethod
    def from_model(cls, spec: ModelConfig) -> AnalysisOptions:
        return cls(**{field.name: getattr(spec, field.name) for field in fields(cls)})


@dataclass(frozen=True)
class Analysis:
    """A fitted regression with its gradient descent runs, cross-check and validation."""

    design: Design
    fit: RegressionResult
    descents: DescentResults
    cross_check: CrossCheck
    validation_result: ValidationResult | None
    simulation: Simulate | None = None

    @cached_property
    def true_coefficients(self) -> dict[str, float] | None:
        """The simulation's coefficients by name, or None unless the model's coefficients correspond to them."""
        if not self.simulation or self.design.model.response.source.lower() != "y":
            return None
        true_values = {"intercept": self.simulation.intercept, **self.simulation.true_slopes}
        names = self.design.coding.column_names
        return (
            {name: true_values[name.lower()] for name in names}
            if all(name.lower() in true_values for name in names)
            else None
        )

    def iter_observation_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of observations.csv in chunks."""
        for part in self.design.batches.loaders:
            batches = list(part())
            labels = self.design.get_row_labels(np.concatenate([rows.positions for rows in batches]))
            yield pl.concat(map(self._make_observation_frame, batches)).insert_column(0, pl.Series("label", labels))

    def _make_observation_frame(self, rows: DesignBatch) -> pl.DataFrame:
        """Return the observations.csv columns of one batch, without the label."""
        scores = self.fit.fitted_model.compute_scores(rows)
        folds = (
            self.validation_result.folds.assign_rows(rows)
            if self.validation_result and self.validation_result.folds
            else None
        )
        columns = {
            "observed": rows.y,
            "fitted": scores.fitted_values,
            "residual": scores.residual,
            "leverage": scores.leverage,
            "cooks_distance": scores.cooks_distance,
            "studentised_residual": scores.studentized_residual,
            "loo_residual": scores.residual / scores.one_minus_leverage,
            "weight": np.ones(len(rows)) if rows.weights is None else rows.weights,
            "fold": pl.Series([None] * len(rows), dtype=pl.Int16) if folds is None else folds + 1,
        }
        if not self.fit.fitted_model.family.is_linear:
            columns["deviance_residual"] = self.fit.fitted_model.compute_deviance_residuals(scores)
        if rows.frequency is not None:
            columns["frequency"] = rows.frequency.astype(np.int64)
        return pl.DataFrame(columns, nan_to_null=True)

    def iter_prediction_frames(
        self, points: str | list[Point], other_tables: Mapping[str, Table], family: str | None
    ) -> Iterator[pl.DataFrame]:
        """Yield the rows of predictions.csv for a list of `points`, or for the table in `other_tables` that `points`
        names.
        """
        with prefix_config_path("predict"):
            if isinstance(points, str):
                table = self.design.add_derived_columns(other_tables[points])
                denominator = self.design.model.weighting.denominator
                inputs = [*self.design.model.input_columns, *(denominator.columns if denominator else [])]
                required_names = {column.name for column in self.design.model.input_columns}
                names = [
                    *table.settings.label,
                    *(
                        column.name
                        for column in inputs
                        if column.name in required_names or table.find_column(column.name)
                    ),
                ]
                echoed_columns = list({column.key: column for column in map(table.get_column, names)}.values())
            else:
                table = build_points_table(points, self.design)
                echoed_columns = table.columns
            for frame in TablePredictor(self.fit, self.design, self.descents.main).iter_frames(table, echoed_columns):
                out_of_range = frame["prediction"].filter(
                    ~frame["prediction"].is_between(-_PROBABILITY_TOLERANCE, 1 + _PROBABILITY_TOLERANCE)
                )
                if family is None and len(out_of_range) and is_probability(self.fit, self.design):
                    raise DataError(
                        f"y is binary, and the linear model predicts a probability of {out_of_range[0]:.3g}. Set "
                        "`family: logit` or, to accept such values, `family: linear`."
                    )
                yield frame
