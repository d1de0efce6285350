"""Average design rows and predictions over a population, with some predictors set to given values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fitline.analysis.effects.counterfactuals import Assignment, Increment
from fitline.analysis.effects.population import Population
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, Values
from fitline.data.table import Column
from fitline.models.design.coding import CodedTerm, encode_levels
from fitline.models.design.design import Design
from fitline.models.estimation.fitted import FittedModel
from fitline.numerics.batches import DesignBatch
from fitline.numerics.matrix import Matrix


def find_terms_with_variables(design: Design, variables: Iterable[int]) -> list[CodedTerm]:
    """Return the terms that contain any of the given variable indices."""
    variable_set = set(variables)
    return [term for term in design.coding.terms if variable_set.intersection(term.variables)]


def find_free_columns(design: Design, terms: Sequence[CodedTerm], assignment: Assignment) -> list[Column]:
    """Return the table columns on which `terms` still depend after `assignment` is applied."""
    fixed_keys = {key for key, value in assignment.items() if not isinstance(value, Increment)}
    variables = {
        variable_index for term in terms for variable_index in term.variables if variable_index not in fixed_keys
    }
    used_columns = _get_variable_columns(design, variables)
    recipes = design.recipes.find_affected_recipes(_get_assigned_column_keys(assignment), used_columns)
    determined_keys = fixed_keys | {recipe.column.key for recipe in recipes}
    sources = (source for recipe in recipes for source in recipe.source_columns)
    free_columns = [column for column in (*used_columns, *sources) if column.key not in determined_keys]
    # Group aggregates are looked up by each row's own keys, so the key columns are free too.
    free_columns += [key for recipe in recipes for lookup in recipe.summaries.values() for key in lookup.keys]
    return list({column.key: column for column in free_columns}.values())


def _get_variable_columns(design: Design, variables: Iterable[int]) -> list[Column]:
    """Return the table columns that the given variables read."""
    return [
        column
        for variable_index in sorted(variables)
        for column in design.model.variables[variable_index].expression.columns
    ]


def _get_assigned_column_keys(assignment: Assignment) -> list[str]:
    """Return the keys of the table columns that `assignment` sets, ignoring model variables."""
    return [key for key in assignment if isinstance(key, str)]


def compute_mean_design_rows(
    population: Population, terms: Sequence[CodedTerm], assignments: Sequence[Assignment]
) -> np.ndarray:
    """Return the mean design row under each assignment, with shape (assignments, coefficients).

    Only the columns of `terms` are filled. A row is NaN if its assignment leaves a term undefined.
    """
    design = population.design
    free_columns = find_free_columns(design, terms, assignments[0])
    variables = {variable_index for term in terms for variable_index in term.variables}
    shape = len(assignments), 1 + design.coding.column_count

    def sum_design_rows(batch: ColumnBatch, weights: np.ndarray) -> np.ndarray:
        """Return, for each assignment, the total weight followed by the weighted column sums."""
        sums = np.full(shape, weights.sum())
        for total, encoded in zip(sums, _encode_counterfactuals(design, variables, batch, assignments), strict=True):
            has_unseen_level = any(
                encoded[variable_index].min() < 0 for variable_index in encoded.keys() & design.coding.levels
            )
            total[1:] = np.nan if has_unseen_level else design.coding.compute_column_sums(terms, encoded, weights)
        return sums

    parts = (
        population.evaluate_batches(free_columns, sum_design_rows)
        if free_columns
        else [sum_design_rows({ROW_NUMBER_KEY: np.zeros(1)}, np.ones(1))]
    )
    sums = sum(parts, np.zeros(shape))
    return sums[:, 1:] / sums[:, :1]


def compute_mean_predictions(
    population: Population,
    fitted: FittedModel,
    columns: list[int] | slice,
    assignments: Sequence[Assignment],
    restrict_to: FittedModel | None,
) -> np.ndarray:
    """Return the mean prediction and its Jacobian under each assignment, with shape (assignments, 1 + rank).

    `fitted` was fitted on the design `columns`. Each row keeps its offset and absorbed levels. Rows are skipped if
    `fitted` has not seen their levels, or if `restrict_to` is given and cannot predict them.
    """
    design = population.design
    solution = fitted.solution
    offset = design.model.weighting.offset
    required_columns = find_free_columns(design, design.coding.terms, assignments[0])
    required_columns += [column for expression in design.model.absorbed.values() for column in expression.columns]
    shape = len(assignments), 2 + len(solution.centering.x)

    def sum_predictions(batch: ColumnBatch, weights: np.ndarray) -> np.ndarray:
        """Return, for each assignment, the total weight and the weighted sums of the prediction and its gradient."""
        sums = np.zeros(shape)
        block = DesignBatch(
            Matrix(np.empty((len(weights), 0))), weights, roles=population.compute_absorbed_codes(batch)
        )
        weights = weights * fitted.projection.has_identified_effects(block)
        block = replace(block, weights=weights, offset=offset(batch) if offset else None)
        for index, encoded in enumerate(
            _encode_counterfactuals(design, set(range(len(design.model.variables))), batch, assignments)
        ):
            for span, rows in block.iter_slices(design.batch_size):
                x = design.strata.build_matrix([encoded[variable][span] for variable in sorted(encoded)])
                design_rows = replace(rows, columns=x.select_columns(columns))
                row_weights = rows.apply_weights(
                    restrict_to.is_predictable(design_rows) if restrict_to else np.ones(len(rows))
                )
                within = fitted.project_rows(design_rows)
                centered = fitted.center_design_columns(within)
                linear = fitted.compute_linear_predictor(within, centered=centered)
                sums[index, 0] += row_weights.sum()
                sums[index, 1] += (row_weights * fitted.family.inverse_link(linear)).sum()
                sums[index, 2:] += centered.compute_weighted_sums(
                    row_weights * fitted.family.inverse_link_derivative(linear)
                )
        return sums

    total_weights, prediction_sums, gradient_sums = np.hsplit(
        sum(population.evaluate_batches(required_columns, sum_predictions), np.zeros(shape)), [1, 2]
    )
    return np.hstack([prediction_sums, gradient_sums[:, solution.kept_columns] @ solution.r_inverse]) / np.where(
        total_weights, total_weights, np.nan
    )


def _encode_counterfactuals(
    design: Design, variables: set[int], batch: ColumnBatch, assignments: Sequence[Assignment]
) -> Iterator[dict[int, np.ndarray]]:
    """Yield, for each assignment, the encoded values of `variables` by index, with derived columns recomputed."""
    row_count = len(batch[ROW_NUMBER_KEY])
    first_assignment = assignments[0]
    computed_variables = {
        variable_index
        for variable_index in variables
        if isinstance(first_assignment.get(variable_index, Increment(0)), Increment)
    }
    recipes = design.recipes.find_affected_recipes(
        _get_assigned_column_keys(first_assignment), _get_variable_columns(design, computed_variables)
    )
    summaries = [recipe.look_up_summaries(batch) for recipe in recipes]
    changing_keys = {*first_assignment, *(recipe.column.key for recipe in recipes)}
    unchanged = {
        variable_index: _encode_variable(design, variable_index, batch)
        for variable_index in variables.difference(first_assignment)
        if not any(column.key in changing_keys for column in design.model.variables[variable_index].expression.columns)
    }
    for assignment in assignments:
        modified_batch = batch | {
            key: _compute_assigned_values(assignment[key], key, batch) for key in _get_assigned_column_keys(assignment)
        }
        for recipe, summary_values in zip(recipes, summaries, strict=True):
            modified_batch[recipe.column.key] = recipe.expression(modified_batch | summary_values)
        encoded = dict(unchanged)
        for variable_index in variables.difference(unchanged):
            value = assignment.get(variable_index, Increment(0))
            if isinstance(value, Increment):
                encoded[variable_index] = _encode_variable(design, variable_index, modified_batch) + value.amount
            else:
                encoded[variable_index] = np.full(row_count, value)
        yield encoded


def _compute_assigned_values(value: float | str | Increment, key: str, batch: ColumnBatch) -> Values:
    """Return column `key` of `batch` shifted by an `Increment`, or replaced by the constant `value`."""
    if isinstance(value, Increment):
        return batch[key] + value.amount
    row_count = len(batch[ROW_NUMBER_KEY])
    return pl.repeat(value, row_count, eager=True) if isinstance(value, str) else np.full(row_count, float(value))


def _encode_variable(design: Design, variable_index: int, batch: ColumnBatch) -> np.ndarray:
    """Evaluate one model variable on `batch`, as level codes if it is categorical."""
    values = design.model.variables[variable_index].expression(batch)
    levels = design.coding.levels.get(variable_index)
    return encode_levels(values, levels.values) if levels else values
