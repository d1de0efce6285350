"""Plan an effect: its counterfactuals, the predictors held fixed, and the rows to average over."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy from scipy import special

from fitline.analysis.effects.averages import find_free_columns, find_terms_with_variables
from fitline.analysis.effects.counterfactuals import (
    Assignment,
    Counterfactual,
    FixedValue,
    Predictors,
    format_predictor_value,
)
from fitline.analysis.effects.dependence import find_cutoffs, find_related_held_inputs
from fitline.analysis.effects.estimands import Estimands, build_difference_estimands
from fitline.analysis.effects.population import ColumnBounds, Population
from fitline.data.table import Column
from fitline.models.design.coding import CodedTerm
from fitline.results.effects import Shape

# The share of two levels' rows in their common range. Set above the half that results when only one side can be
# treated.
_MIN_OVERLAP_SHARE = 0.6
# Small samples have narrow ranges, so low overlap must also be unlikely by chance.
_OVERLAP_SIGNIFICANCE_LEVEL = 0.01
_MAX_GAP_FRACTION = 0.1  # Relative to the range. Neither side's fit extrapolates reliably across a wider gap.


@dataclass(frozen=True)
class EffectPlan:
    """The specification from which the estimands of one effect are built."""

    predictors: Predictors
    counterfactuals: list[Counterfactual]  # An interaction has several.
    fixed_values: tuple[FixedValue, ...] = ()
    bounds: tuple[ColumnBounds, ...] = ()  # Restricts the rows that are averaged over.
    # Predictors in which the compared levels have no common support. If there are any, no effect is reported.
    nonoverlapping_predictors: tuple[str, ...] = ()

    @cached_property
    def changed_variables(self) -> frozenset[int]:
        """Indices of the variables that any counterfactual changes."""
        return frozenset().union(*(counterfactual.variables for counterfactual in self.counterfactuals))

    @cached_property
    def terms(self) -> list[CodedTerm]:
        """The terms that contain a changed variable."""
        return find_terms_with_variables(self.predictors.design, self.changed_variables)

    @cached_property
    def joint_terms(self) -> list[CodedTerm]:
        """The terms that every counterfactual changes."""
        return [
            term
            for term in self.terms
            if all(counterfactual.variables.intersection(term.variables) for counterfactual in self.counterfactuals)
        ]

    @cached_property
    def fixed_assignment(self) -> Assignment:
        """The assignment that applies the fixed values."""
        assignments = (self.predictors.make_assignment(fixed.subject, fixed.value) for fixed in self.fixed_values)
        return {key: value for assignment in assignments for key, value in assignment.items()}

    @cached_property
    def start_assignment(self) -> Assignment:
        """The assignment of the fixed values and of every counterfactual's starting value."""
        return self.fixed_assignment | {
            key: value for counterfactual in self.counterfactuals for key, value in counterfactual.start[1].items()
        }

    @cached_property
    def free_columns(self) -> list[Column]:
        """The unassigned columns on which the changed terms depend, and over which the effect is averaged."""
        return find_free_columns(self.predictors.design, self.terms, self.start_assignment)

    @property
    def depends_on_rows(self) -> bool:
        """Whether the effect varies by row, and so depends on the population."""
        return bool(self.free_columns) or not self.predictors.fit.fitted_model.family.is_linear

    @property
    def is_adjusted(self) -> bool:
        """Whether the model has a control: a predictor that is not changed, fixed or averaged over."""
        involved = {
            variable_index for term in self.terms for variable_index in term.variables
        } | self.predictors.get_affected_variables(self.fixed_assignment)
        other_variables = (
            variable
            for variable_index, variable in enumerate(self.predictors.variables)
            if variable_index not in involved
        )
        return any(
            column not in self.free_columns for variable in other_variables for column in variable.expression.columns
        )

    @property
    def related_held_inputs(self) -> list[str]:
        """Names of inputs that are related to the subject but held constant.

        Empty for an interaction, where they cancel.
        """
        if len(self.counterfactuals) > 1:
            return []
        predictors = self.predictors
        columns = predictors.get_expression(self.counterfactuals[0].subject).columns
        assigned_keys = [key for key in self.start_assignment if isinstance(key, str)]
        return find_related_held_inputs(
            predictors.design,
            columns,
            self.changed_variables | predictors.get_affected_variables(self.fixed_assignment),
            assigned_keys,
        )

    def build_estimands(self, population: Population) -> Estimands:
        """Return the estimand of each contrast, averaged over the rows of `population` within the bounds."""
        # Terms with only fixed variables cancel, but are included to detect values at which they are undefined.
        terms = find_terms_with_variables(
            self.predictors.design, self.predictors.get_affected_variables(self.start_assignment)
        )
        return build_difference_estimands(
            replace(population, bounds=self.bounds), terms, self.counterfactuals, self.fixed_assignment
        )

    def find_out_of_range_predictors(self, population: Population) -> list[str]:
        """Return the names of the predictors that are set to a value outside their range in `population`."""
        # Skip categories: a level that is absent from a group invalidates only its own contrast.
        point_lists = [
            counterfactual.points
            for counterfactual in self.counterfactuals
            if counterfactual.points and counterfactual.change.shape is not Shape.LEVEL
        ]
        out_of_range = []
        for points in [*point_lists, *([fixed] for fixed in self.fixed_values)]:
            subject = points[0].subject
            values = self.predictors.load_values(subject, population)[0]
            targets = [point.value for point in points]
            is_seen = targets[0] in values if self.predictors.get_levels(subject) else _covers_targets(values, targets)
            out_of_range += [] if is_seen else [points[0].name]
        return out_of_range

    def build_group_estimands(self, population: Population, pooled: Estimands) -> Estimands | None:
        """Return one group's estimands, or None if its rows do not cover the compared values.

        `pooled` holds the estimands over all rows, which are reused if the effect does not vary by row.
        """
        if self.nonoverlapping_predictors or self.find_out_of_range_predictors(population):
            return None
        if not self.depends_on_rows:
            return pooled
        population = replace(population, bounds=self.bounds)
        if not any(population.iter_batches([])) or any(self._find_separating_columns(population)):
            return None
        return self.build_estimands(population)

    def restrict_to_common_support(self) -> EffectPlan:
        """Return the plan restricted to where all compared levels occur.

        For each moderator that separates the levels, the plan gains bounds, a cutoff, or a record that there is no
        overlap.
        """
        predictors = self.predictors
        design = predictors.design
        sample = Population(design, predictors.fit.residual_sums.sample_positions, uses_frequency_weights=False)
        plan = self
        for counterfactual, column, compared_levels in self._find_separating_columns(sample):
            if column not in plan._find_numeric_moderators(design.coding.terms):
                continue
            codes, values = (
                predictors.load_values(subject, Population(design))[0] for subject in (counterfactual.subject, column)
            )
            values_by_level = _split_by_level(codes, values, compared_levels)
            low, high = compute_common_range(values_by_level)
            if low < high:
                plan = replace(plan, bounds=(*plan.bounds, ColumnBounds(column, low, high)))
                continue
            known_cutoffs = find_cutoffs(design, predictors.get_expression(counterfactual.subject), column)
            point = low if low == high else find_boundary_value(values_by_level, known_cutoffs)
            if point is None:
                plan = replace(plan, nonoverlapping_predictors=(*plan.nonoverlapping_predictors, column.name))
            else:
                cutoff = FixedValue(
                    column, column.name, point, format_predictor_value(point, column.dtype), is_cutoff=True
                )
                plan = replace(plan, fixed_values=(*plan.fixed_values, cutoff))
        return plan._drop_redundant_bounds()._restrict_to_covering_level(sample)

    def _restrict_to_covering_level(self, sample: Population) -> EffectPlan:
        """For a curve, fix each interacting category with poorly overlapping levels at the level that covers both
        values.

        If no single level covers both compared values, record the category as non-overlapping.
        """
        predictors = self.predictors
        counterfactual, *others = self.counterfactuals
        if others or counterfactual.change.shape is not Shape.CURVE:
            return self
        interacting = {variable_index for term in self.terms for variable_index in term.variables}
        plan = self
        for variable_index in sorted(interacting - predictors.get_affected_variables(self.start_assignment)):
            if not predictors.get_levels(variable_index) and variable_index not in predictors.binary_variables:
                continue
            codes, values = (
                predictors.load_values(subject, sample)[0] for subject in (variable_index, counterfactual.subject)
            )
            compared_levels = np.unique(codes).tolist()
            values_by_level = _split_by_level(codes, values, compared_levels)
            ends = [point.value for point in counterfactual.points]
            covering_levels = [
                level_code
                for level_code, level_values in zip(compared_levels, values_by_level, strict=True)
                if _covers_targets(level_values, ends)
            ]
            if len(covering_levels) == len(compared_levels) or not has_poor_overlap(values_by_level):
                continue
            if len(covering_levels) == 1:
                plan = replace(
                    plan,
                    fixed_values=(*plan.fixed_values, predictors.make_fixed_value(variable_index, covering_levels[0])),
                )
            else:
                plan = replace(
                    plan,
                    nonoverlapping_predictors=(
                        *plan.nonoverlapping_predictors,
                        predictors.get_expression(variable_index).source,
                    ),
                )
        return plan

    def _drop_redundant_bounds(self) -> EffectPlan:
        """Drop the bounds on columns that no longer moderate the effect, as when they derive from a fixed column.

        If the remaining bounds exclude every row, record their columns as non-overlapping.
        """
        moderators = self._find_numeric_moderators(self.joint_terms)
        bounds = tuple(bound for bound in self.bounds if bound.column in moderators)
        if bounds and not any(Population(self.predictors.design, bounds=bounds).iter_batches([])):
            return replace(
                self,
                bounds=(),
                nonoverlapping_predictors=(*self.nonoverlapping_predictors, *(bound.column.name for bound in bounds)),
            )
        return replace(self, bounds=bounds)

    def _find_numeric_moderators(self, terms: list[CodedTerm]) -> list[Column]:
        """Return the unassigned continuous base columns on which `terms` depend."""
        predictors = self.predictors
        free_columns = find_free_columns(predictors.design, terms, self.start_assignment)
        numeric_columns = (
            column for column in free_columns if column.dtype != "text" and predictors.get_continuous_dependents(column)
        )
        bases = {base.key: base for base in map(predictors.find_base_column, numeric_columns)}
        return [column for key, column in bases.items() if key not in self.start_assignment]

    def _find_separating_columns(self, population: Population) -> Iterator[tuple[Counterfactual, Column, list[float]]]:
        """Yield (counterfactual, column, compared levels) for each moderator in which the levels overlap poorly."""
        predictors = self.predictors
        interacting = self._find_numeric_moderators(self.joint_terms)
        # Under a nonlinear link, an effect depends on every predictor.
        is_linear = predictors.fit.fitted_model.family.is_linear
        moderators = interacting if is_linear else self._find_numeric_moderators(predictors.design.coding.terms)
        for counterfactual in self.counterfactuals if moderators else []:
            codes = predictors.load_values(counterfactual.subject, population)[0]
            compared_levels = _get_compared_levels(predictors, counterfactual, codes)
            candidates = moderators if len(compared_levels) == 2 else interacting
            if not compared_levels or not candidates:
                continue
            blocks = [batch for batch, _ in population.iter_batches(candidates)]
            for column in candidates:
                values_by_level = _split_by_level(
                    codes, np.concatenate([batch[column.key] for batch in blocks]), compared_levels
                )
                if has_poor_overlap(values_by_level) and (
                    column in interacting or np.greater(*compute_common_range(values_by_level))
                ):
                    yield counterfactual, column, compared_levels


def _get_compared_levels(predictors: Predictors, counterfactual: Counterfactual, codes: np.ndarray) -> list[float]:
    """Return the level codes that a counterfactual compares.

    A numeric predictor has levels only if it has two values.
    """
    if predictors.get_levels(counterfactual.subject):
        return [point.value for point in counterfactual.points]
    distinct = np.unique(codes)
    return distinct.tolist() if len(distinct) == 2 else []


def _covers_targets(values: np.ndarray, targets: list[float]) -> bool:
    """Return whether the range of `values` contains all of `targets`."""
    return bool(np.any(values <= min(targets)) and np.any(values >= max(targets)))


def _split_by_level(codes: np.ndarray, values: np.ndarray, compared_levels: list[float]) -> list[np.ndarray]:
    """Return the non-NaN `values` of each of `compared_levels`."""
    is_present = ~np.isnan(values)
    return [values[is_present & (codes == level_code)] for level_code in compared_levels]


def has_poor_overlap(values_by_level: Sequence[np.ndarray]) -> bool:
    """Return whether, for the first level and some other, significantly few values lie in the range that both share."""
    first, *others = values_by_level
    for other in others:
        min_count = min(len(first), len(other))
        if min_count < 2:
            continue
        low, high = compute_common_range([first, other])
        combined = np.append(first, other)
        share = (np.count_nonzero((low <= combined) & (combined <= high)) + 1) / (len(combined) + 2)
        # The share of a population that lies within the range of m draws from it is Beta(m - 1, 2).
        if share < _MIN_OVERLAP_SHARE and special.betainc(min_count - 1, 2, share) < _OVERLAP_SIGNIFICANCE_LEVEL / len(
            others
        ):
            return True
    return False


def compute_common_range(values_by_level: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the (low, high) intersection of the levels' ranges. If they are disjoint, low exceeds high."""
    nonempty = [values for values in values_by_level if len(values)]
    return float(max(map(np.min, nonempty))), float(min(map(np.max, nonempty)))


def find_boundary_value(values_by_level: Sequence[np.ndarray], known_cutoffs: Iterable[float]) -> float | None:
    """Return the boundary between two disjoint levels: a known cutoff, or a round number if the gap is narrow, else
    None.
    """
    if len(values_by_level) != 2:
        return None
    gap_end, gap_start = compute_common_range(values_by_level)
    for cutoff in known_cutoffs:
        if gap_start <= cutoff <= gap_end:
            return cutoff
    # A discrete running variable, such as whole years, has gaps within each level too.
    spacing = max(np.diff(np.unique(values)).max(initial=0) for values in values_by_level)
    if gap_end - gap_start > max(_MAX_GAP_FRACTION * np.ptp(np.concatenate(values_by_level)), spacing):
        return None
    if gap_start <= 0 <= gap_end:
        return 0.0
    middle = (gap_start + gap_end) / 2
    if not gap_start < middle < gap_end:
        return middle
    rounded = (round(middle, digits) for digits in itertools.count(-math.ceil(math.log10(abs(middle)))))
    return next(value for value in rounded if gap_start < value < gap_end)
