"""Choose the values of a predictor that an effect compares, so that the comparison is interpretable."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fitline.analysis.effects.dependence import is_linear_in_column, iter_smooth_sources
from fitline.analysis.effects.population import Population
from fitline.analysis.prediction.new_rows import convert_config_value
from fitline.analysis.scales import match_log_transform
from fitline.config.base import ScalarValue
from fitline.config.formula.syntax import make_column_node
from fitline.data.expressions import Expression, bind_expression
from fitline.data.table import Column, format_column_value
from fitline.errors import ConfigError, quote_value
from fitline.models.design.coding import CategoryLevels, encode_levels, find_level_index
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.results.dataset import ColumnDtype
from fitline.results.effects import DAYS_PER_YEAR, Change, Shape

# Values assigned in every row. A key is a variable index, or a column key, whose derived columns are recomputed.
Assignment = dict[int | str, "float | str | Increment"]
Subject = int | Column  # The predictor that an effect changes: a variable index or a table column.
_SCREENING_ROW_COUNT = 100  # Rows used to screen for columns that are powers of others.
_MIN_POWER_COSINE = 1 - 1e-6  # The cosine similarity at which screening accepts a candidate power.
_POWER_TOLERANCE = 1e-3  # The rounding allowed in a stored power, relative to its range.
_LINEARITY_TOLERANCE = 1e-9  # The largest residual of a linear function, relative to its range.
_MAX_UNIT_STEP_SD = 200  # From this standard deviation, one unit is too small a step to report.
# Pairs of (max / min that the predictor must exceed, ratio to report).
_REPORTED_RATIOS = ((4, 2.0), (1.2, 1.1))
_MIN_REPORTED_RATIO = 1.01


@dataclass(frozen=True)
class Increment:
    """An amount to add to each row's own value."""

    amount: float


@dataclass(frozen=True)
class FixedValue:
    """A predictor fixed at one value."""

    subject: Subject
    name: str
    value: float  # For a category, the index of the level.
    display_value: str
    is_cutoff: bool = False  # True if chosen automatically as the cutoff of a regression discontinuity.


@dataclass(frozen=True)
class Counterfactual:
    """A predictor set to a starting value in every row, and then to each end value."""

    subject: Subject
    change: Change
    name: str  # The name in effects.csv.
    variables: frozenset[int]  # Indices of the variables that change.
    start: tuple[str, Assignment]  # The label and the assignment.
    ends: list[tuple[str, Assignment]]  # A category has several.
    units: float = 1.0  # The distance from start to end. effects.csv reports the effect per unit.
    scale: float = 1.0  # The step that the report's sentence describes, in those units.
    points: list[FixedValue] = field(default_factory=list)  # The start and end values. Empty for a slope.
    # (column name, "square" or "cube") for each power of the predictor.
    linked_powers: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class PowerRelation:
    """The relation `column = factor * base**exponent` between two table columns."""

    base: Column
    column: Column
    exponent: int
    factor: float


class Predictors:
    """A model's predictors and their dependencies, from which default counterfactuals are built."""

    def __init__(self, fit: RegressionResult, design: Design) -> None:
        self.fit = fit
        self.design = design
        self.variables = design.model.variables
        self.variables_by_column: dict[
            str, list[int]
        ] = {}  # Column key -> indices of the variables derived from that column.
        for variable_index, variable in enumerate(self.variables):
            for column in design.recipes.find_transitive_sources(variable.expression.columns):
                self.variables_by_column.setdefault(column.key, []).append(variable_index)

    @cached_property
    def binary_variables(self) -> set[int]:
        """Indices of the numeric variables that take only the values 0 and 1."""
        candidates = {
            variable_index
            for variable_index, value_range in self.design.sample_statistics.ranges.items()
            if tuple(value_range) == (0, 1)
        }
        columns = [
            column for variable_index in candidates for column in self.variables[variable_index].expression.columns
        ]
        for batch in self.design.iter_fitted_values(columns) if candidates else ():
            candidates = {
                variable_index
                for variable_index in candidates
                if np.isin(self.variables[variable_index].expression(batch), (0, 1)).all()
            }
        return candidates

    @cached_property
    def powers(self) -> dict[str, PowerRelation]:
        """The plain columns that are a multiple of another column's square or cube, by column key."""
        plain_columns = {}
        for term in self.design.coding.terms:
            variable = self.variables[term.variables[0]]
            if len(term.variables) == 1 and variable.is_plain_number:
                plain_columns[term.columns.start] = variable.expression.columns[0]
        if len(plain_columns) < 2:
            return {}
        columns = list(plain_columns.values())
        x = self.fit.residual_sums.sample.select_columns(list(plain_columns)).x
        screening_rows = x[:: len(x) // _SCREENING_ROW_COUNT + 1]
        relations = {}
        with np.errstate(all="ignore"):
            for exponent in (2, 3):
                unit_powers, unit_columns = (
                    values / np.linalg.norm(values, axis=0) for values in (screening_rows**exponent, screening_rows)
                )
                for base, other in np.argwhere(unit_powers.T @ unit_columns > _MIN_POWER_COSINE):
                    base_values = x[:, base]
                    other_values = x[:, other]
                    factor = float(
                        other_values @ base_values**exponent / (base_values**exponent @ base_values**exponent)
                    )
                    # Allow for rounding in the file. Exclude linear functions, which resemble a square far from zero.
                    max_residual = np.abs(other_values - factor * base_values**exponent).max()
                    if (
                        base != other
                        and max_residual < _POWER_TOLERANCE * np.ptp(other_values)
                        and len(np.unique(base_values)) > 2
                        and not _is_linear_function(base_values, other_values)
                    ):
                        relations[columns[other].key] = PowerRelation(columns[base], columns[other], exponent, factor)
        sources_of = self.design.recipes.find_transitive_sources
        # If the base is derived from the power, as a square root is, the base follows its source instead.
        return {key: power for key, power in relations.items() if power.column not in sources_of([power.base])}

    def get_subjects(self, variable_index: int) -> list[Subject]:
        """Return the variable itself if it can change independently, otherwise the numeric columns that it depends
        on.
        """
        variable = self.variables[variable_index]
        if variable.is_categorical or self._can_vary_independently(variable_index):
            return [variable_index]
        return [self.find_base_column(column) for column in variable.expression.columns if column.dtype != "text"]

    def find_base_column(self, column: Column) -> Column:
        """Return the column to vary in place of `column`: its base if it is a power, or a source that more variables
        use.
        """
        if column.key in self.powers:
            column = self.powers[column.key].base
        return max(
            [column, *iter_smooth_sources(self.design, column)],
            key=lambda candidate: len(self.get_continuous_dependents(candidate)),
        )

    def get_continuous_dependents(self, column: Column) -> list[int]:
        """Return the indices of the variables derived from `column`, except categorical and binary ones such as
        bands.
        """
        dependents = self.variables_by_column.get(column.key, [])
        return [
            dependent
            for dependent in dependents
            if not self.variables[dependent].is_categorical and dependent not in self.binary_variables
        ]

    def get_affected_variables(self, keys: Iterable[int | str]) -> frozenset[int]:
        """Return the indices of the variables that change when the given variable indices or column keys are
        assigned.
        """
        return frozenset(
            dependent
            for key in keys
            for dependent in ([key] if isinstance(key, int) else self.variables_by_column[key])
        )

    def get_levels(self, subject: Subject) -> CategoryLevels | None:
        """Return the levels of a categorical variable, or None for any other subject."""
        return self.design.coding.levels.get(subject) if isinstance(subject, int) else None

    def get_expression(self, subject: Subject) -> Expression:
        if isinstance(subject, int):
            return self.variables[subject].expression
        return bind_expression(make_column_node(subject.name), self.design.table)

    def find_variable_index(self, column: Column) -> int | None:
        """Return the index of the variable that is the untransformed numeric `column`, or None."""
        for variable_index in self.variables_by_column[column.key]:
            variable = self.variables[variable_index]
            if variable.is_plain_number and variable.expression.columns == [column]:
                return variable_index
        return None

    def _can_vary_independently(self, variable_index: int) -> bool:
        """Return whether a one-unit change of the variable alone is meaningful, as for x, x / 1000, a / b or log(x)."""
        expression = self.variables[variable_index].expression
        power_keys = {column.key for power in self.powers.values() for column in (power.base, power.column)}
        for column in expression.columns:
            is_binary = variable_index in self.binary_variables and self.find_variable_index(column) == variable_index
            other_dependents = set(
                self.variables_by_column[column.key] if is_binary else self.get_continuous_dependents(column)
            ) - {variable_index}
            if (
                column.key in power_keys
                or (other_dependents and column.dtype != "text")
                or self.find_base_column(column) != column
            ):
                return False
        log_transform = match_log_transform(expression.tree)
        if len(expression.columns) > 1 or expression.columns[0].dtype == "text":
            return True
        if self.variables[variable_index].spline_df and (log_transform or expression.tree.kind == "name"):
            return False  # A spline's effect is reported in the units of its column.
        if log_transform and not log_transform.plus_one and log_transform.argument.kind == "name":
            return True
        transparent_functions = ("I", "year", "month")
        return not any(
            node.is_operator("^") or (node.kind == "call" and node.value not in transparent_functions)
            for node in expression.tree.walk()
        )

    def make_counterfactual(
        self, subject: Subject, ends: tuple[ScalarValue, ScalarValue] | None = None
    ) -> Counterfactual:
        """Return the counterfactual between the config values `ends`, or else the default for `subject`.

        The default compares all levels of a category, the quartiles of a curve, or one step of a slope.
        """
        if ends:
            return self.compare_points([self.resolve_fixed_value(subject, value) for value in ends])
        if isinstance(subject, int):
            levels = self.get_levels(subject)
            if self.variables[subject].spline_df:
                return self.compare_values(subject, *self._compute_rounded_quartiles(subject))
            if not levels:
                return self._make_slope_counterfactual(subject, subject)
            return self.compare_points([self.make_fixed_value(subject, code) for code in range(len(levels.names))])
        variable_index = self.find_variable_index(subject)
        has_powers = any(power.base == subject for power in self.powers.values())
        if (
            variable_index is None
            or has_powers
            or not (variable_index in self.binary_variables or is_linear_in_column(self.design, subject))
        ):
            return self.compare_values(subject, *self._compute_rounded_quartiles(subject))
        return self._make_slope_counterfactual(subject, variable_index)

    def resolve_fixed_value(self, subject: Subject, value: ScalarValue) -> FixedValue:
        """Return `subject` fixed at a config `value`. Raise an error if the value does not suit the subject's dtype."""
        if levels := self.get_levels(subject):
            return self.make_fixed_value(subject, find_level_index(value, levels.names))
        if isinstance(subject, Column):
            return self.make_fixed_value(subject, float(convert_config_value(value, subject, self.design.table)))
        if isinstance(value, str):
            raise ConfigError(
                f"{quote_value(self.get_expression(subject).source)} is a number, and {quote_value(value)} is not."
            )
        return self.make_fixed_value(subject, float(value))

    def make_fixed_value(self, subject: Subject, value: float) -> FixedValue:
        """Return `subject` fixed at a number or level index, with its display text."""
        if isinstance(subject, Column):
            return FixedValue(subject, subject.name, value, format_predictor_value(value, subject.dtype))
        levels = self.get_levels(subject)
        text = levels.names[int(value)] if levels else format_predictor_value(value, "number")
        return FixedValue(subject, self.variables[subject].expression.source, value, text)

    def compare_values(self, subject: Subject, before: float, after: float) -> Counterfactual:
        """Return the counterfactual that changes `subject` from `before` to `after`."""
        return self.compare_points([self.make_fixed_value(subject, before), self.make_fixed_value(subject, after)])

    def compare_points(self, points: list[FixedValue]) -> Counterfactual:
        """Return the counterfactual from the first of `points` to each of the others."""
        first, second, *_ = points
        subject = first.subject
        start, *ends = ((point.display_value, self.make_assignment(subject, point.value)) for point in points)
        shape = Shape.CONSTANT if first.value == second.value else Shape.CURVE
        is_date = isinstance(subject, Column) and subject.dtype == "date"
        shape = Shape.LEVEL if self.get_levels(subject) else shape
        change = Change(shape, first.name, before=first.display_value, after=second.display_value, dated=is_date)
        linked_powers = [
            (power.column.name, {2: "square", 3: "cube"}[power.exponent])
            for power in self.powers.values()
            if power.base == subject
        ]
        changed_variables = self.get_affected_variables(start[1])
        return Counterfactual(
            subject, change, first.name, changed_variables, start, ends, points=points, linked_powers=linked_powers
        )

    def _make_slope_counterfactual(self, subject: Subject, variable_index: int) -> Counterfactual:
        """Return the counterfactual for one step, ratio or 0-to-1 change of `subject`, which is variable
        `variable_index`.
        """
        expression = self.variables[variable_index].expression
        low, high = self.design.sample_statistics.ranges[variable_index]
        source = expression.source
        key = subject if isinstance(subject, int) else subject.key
        changed_variables = self.get_affected_variables([key])
        # Use the full range, so that rounding cannot hide a non-estimable difference.
        range_width = high - low or abs(high) or 1.0
        scale = 1.0
        log_transform = match_log_transform(expression.tree)
        if low == high:
            change = Change(Shape.CONSTANT, source, after=format_column_value(low, expression.dtype))
        elif log_transform and not log_transform.plus_one:
            log_range = range_width * math.log(log_transform.base)
            ratio = next(
                (ratio for min_range_ratio, ratio in _REPORTED_RATIOS if log_range > math.log(min_range_ratio)),
                _MIN_REPORTED_RATIO,
            )
            change = Change(Shape.RATIO, log_transform.argument.source, ratio)
            scale = math.log(ratio, log_transform.base)
        elif variable_index in self.binary_variables:
            change = Change(Shape.SWITCH, source, before="0", after="1")
        else:
            scale = choose_step_size(self._compute_standard_deviation(variable_index), range_width, expression.dtype)
            change = Change(Shape.SLOPE, source, scale, dated=expression.dtype == "date")
        if not self.fit.fitted_model.family.is_linear and change.shape is not Shape.SWITCH:
            # Under a nonlinear link, the effect depends on the starting value and is not proportional to the step.
            end = (format_predictor_value(scale, "number"), Assignment({key: Increment(scale)}))
            return Counterfactual(subject, change, source, changed_variables, ("0", {key: Increment(0.0)}), [end])
        return Counterfactual(
            subject,
            change,
            source,
            changed_variables,
            ("0", {key: 0.0}),
            [("1", {key: range_width})],
            range_width,
            scale,
        )

    def _compute_standard_deviation(self, variable_index: int) -> float:
        """Return the variable's standard deviation, after the fit's projection if the variable is a term by itself."""
        for term in self.design.coding.terms:
            if term.variables == (variable_index,):
                return float(
                    self.fit.fitted_model.projection.compute_original_standard_deviations(self.fit.cross_products)[
                        term.columns.start
                    ]
                )
        values, weights = self.load_values(variable_index, Population(self.design))
        return float(np.sqrt(np.cov(values, aweights=weights, ddof=0)))

    def _compute_rounded_quartiles(self, subject: Subject) -> list[float]:
        """Return the lower and upper quartiles over all fitted rows, rounded to the digits that distinguish them.

        If the quartiles are equal, the minimum and maximum are used.
        """
        values, weights = self.load_values(subject, Population(self.design))
        low = np.nanmin(values)
        high = np.nanmax(values)
        quartiles = np.nanquantile(values, [0.25, 0.75], method="inverted_cdf", weights=weights)
        quartiles = np.array([low, high]) if quartiles[0] == quartiles[1] else quartiles
        if quartiles[0] == quartiles[1] or self.get_expression(subject).dtype == "date":
            return quartiles.tolist()
        rounded = np.round(quartiles, 1 - math.floor(math.log10(quartiles[1] - quartiles[0])))
        return np.where((low <= rounded) & (rounded <= high), rounded, quartiles).tolist()

    def load_values(self, subject: Subject, population: Population) -> tuple[np.ndarray, np.ndarray]:
        """Return the value or level index of `subject` in each row of `population`, and each row's averaging weight."""
        expression = self.get_expression(subject)
        levels = self.get_levels(subject)
        blocks = [(expression(batch), weights) for batch, weights in population.iter_batches(expression.columns)]
        values = [encode_levels(values, levels.values) if levels else values for values, _ in blocks]
        return np.concatenate(values), np.concatenate([weights for _, weights in blocks])

    def make_assignment(self, subject: Subject, value: float) -> Assignment:
        """Return the assignment that sets `subject` to `value`, including its stored powers or its source column."""
        if isinstance(subject, Column):
            derived_keys = {
                recipe.column.key
                for recipe in self.design.recipes.find_affected_recipes([subject.key], self.design.table.columns)
            }
            powers = (power for key, power in self.powers.items() if power.base == subject and key not in derived_keys)
            return {subject.key: value, **{power.column.key: power.factor * value**power.exponent for power in powers}}
        expression = self.variables[subject].expression
        levels = self.get_levels(subject)
        if levels and expression.tree.kind == "name" and len(self.variables_by_column[expression.columns[0].key]) > 1:
            return {subject: value, expression.columns[0].key: levels.values[int(value)]}
        return {subject: value}


def _is_linear_function(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` is an affine function of `x`, up to rounding."""
    centered = x - x.mean()
    return bool(
        np.abs(y - y.mean() - centered * (centered @ y / (centered @ centered))).max()
        < _LINEARITY_TOLERANCE * np.ptp(y)
    )


def choose_step_size(standard_deviation: float, range_width: float, dtype: ColumnDtype) -> float:
    """Return the step to report a slope for: one unit if the scale allows, else a power of ten; for dates a day or
    year.
    """
    if dtype == "date" and range_width >= 2:
        return DAYS_PER_YEAR if range_width >= 2 * DAYS_PER_YEAR else 1.0
    if range_width >= 2 and standard_deviation < _MAX_UNIT_STEP_SD:
        return 1.0
    return 10.0 ** math.floor(math.log10(standard_deviation or range_width))


def format_predictor_value(value: float, dtype: ColumnDtype) -> str:
    """Format `value` for display, rounded to 12 significant digits."""
    return format_column_value(float(f"{value:.12g}"), dtype)
