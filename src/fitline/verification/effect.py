"""Recompute an effect and its standard error by brute force: set the values, rebuild the design, predict, average.

This module shares no code with `analysis.effects`. The coefficients and their covariance are verified elsewhere.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fitline.config.formula.syntax import SHIFT_FUNCTIONS, Node
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, concatenate_column_batches, select_batch_rows
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, SummaryLookup, Table
from fitline.models.design.coding import encode_levels
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.numerics.matrix import Matrix
from fitline.results.checks import Agreement, Quantity, ReferenceSource
from fitline.results.estimates import Estimate
from fitline.verification.agreement import make_agreement
from fitline.verification.expressions import Evaluator, evaluate_term
from fitline.verification.rebuild import compute_estimation_mask, evaluate_weighting_role, rebuild_design_columns

_EFFECT_TOLERANCE = (
    1e-9  # Relative to the summed terms: ε for each of a few million rows, if their errors do not cancel.
)
# A step in the linear predictor. A five-point derivative then has truncation and rounding errors near 1e-13.
_DERIVATIVE_STEP = 1e-3


@dataclass(frozen=True)
class EffectScenario:
    """A counterfactual whose mean prediction enters an effect with `sign`.

    `values` replace the observed values, and `increments` are added to them. An int key is the index of a model
    variable, and a str key is the key of a table column.
    """

    sign: int
    values: dict[int | str, float | str]  # A categorical variable's level is given by its index.
    increments: dict[int | str, float]


def compare_effect_with_predictions(
    fit: RegressionResult,
    design: Design,
    actual: Estimate,
    scenarios: Sequence[EffectScenario],
    divisor: float,
    positions: np.ndarray | None,
    bounds: Sequence[tuple[Column, float, float]],
) -> Iterator[Agreement]:
    """Yield comparisons of the effect `actual` and its standard error with values recomputed from the table.

    The expected effect is the signed sum of the mean predictions of `scenarios`, divided by `divisor`. The means
    cover the observations at `positions` (all, if None) that lie within each (column, low, high) of `bounds`.
    """
    solution = fit.solution
    batch = _load_observations(design, positions)
    for column, low, high in bounds:
        batch = select_batch_rows(batch, np.flatnonzero(np.clip(batch[column.key], low, high) == batch[column.key]))
    roles = ["sampling", "trials", "exposure", *(["frequency"] if positions is None else [])]
    weights = np.prod([evaluate_weighting_role(design, role, batch) for role in roles], axis=0)
    weights = weights / weights.sum() / divisor
    with np.errstate(all="ignore"):
        recompute_effect = (
            _recompute_linear_effect if fit.fitted_model.family.is_linear else _recompute_nonlinear_effect
        )
        expected_estimate, magnitude, gradient, gradient_magnitude = recompute_effect(
            fit, design, batch, scenarios, weights
        )
    loadings = gradient @ solution.r_inverse
    if solution.is_perfect_fit:  # An effect below the rounding error of y is published as zero.
        magnitude += (
            fit.cross_products.standard_deviations[-1] * np.linalg.norm(loadings) * fit.cross_products.total_weight**0.5
        )
    yield make_agreement(
        ReferenceSource.TABLE,
        Quantity.EFFECT,
        expected_estimate - (actual.estimate or 0.0),
        magnitude,
        _EFFECT_TOLERANCE,
    )
    if actual.std_error:
        expected_error = fit.covariance_estimate.compute_standard_errors(loadings[None])[0]
        classical_error = solution.sigma * np.linalg.norm(loadings)
        cancellation = np.linalg.norm(gradient_magnitude @ np.abs(solution.r_inverse)) / np.linalg.norm(loadings)
        # A robust variance far below the classical one is a small difference of large terms.
        scale = max(actual.std_error, classical_error**2 / actual.std_error) * cancellation
        yield make_agreement(
            ReferenceSource.TABLE, Quantity.EFFECT_ERROR, expected_error - actual.std_error, scale, _EFFECT_TOLERANCE
        )


# The estimate, the magnitude of its terms, its gradient, and the magnitudes of the gradient's terms.
type _RecomputedEffect = tuple[float, float, np.ndarray, np.ndarray]


def _recompute_linear_effect(
    fit: RegressionResult, design: Design, batch: ColumnBatch, scenarios: Sequence[EffectScenario], weights: np.ndarray
) -> _RecomputedEffect:
    """Return the effect in a linear model and its gradient in the kept coefficients, each with its terms' magnitude.

    The scenarios' columns are differenced first, so that unchanged columns cause no loss of precision.
    """
    solution = fit.solution
    gradient = np.zeros(design.coding.column_count)
    magnitude = np.zeros(design.coding.column_count)
    for scenario_columns in zip(
        *(_iter_scenario_columns(design, batch, scenario) for scenario in scenarios), strict=True
    ):
        column = scenario_columns[0][0]
        signed_values = np.array(
            [
                scenario.sign * column_values
                for scenario, (_, column_values) in zip(scenarios, scenario_columns, strict=True)
            ]
        )
        difference = signed_values.sum(axis=0)
        absolute_values = np.abs(signed_values)
        if difference.any() or (absolute_values != absolute_values[0]).any():
            gradient[column] = weights @ difference
            magnitude[column] = weights @ absolute_values.sum(axis=0)
    gradient = gradient[solution.kept_columns]
    magnitude = magnitude[solution.kept_columns]
    return (
        gradient @ solution.centered_coefficients,
        magnitude @ np.abs(solution.centered_coefficients),
        gradient,
        magnitude,
    )


def _recompute_nonlinear_effect(
    fit: RegressionResult, design: Design, batch: ColumnBatch, scenarios: Sequence[EffectScenario], weights: np.ndarray
) -> _RecomputedEffect:
    """Return the effect in a GLM and its gradient in the kept coefficients, each with the magnitude of its terms.

    The derivative of the inverse link is computed numerically.
    """
    solution = fit.solution
    inverse_link = fit.fitted_model.family.inverse_link
    roles = {
        role: encode_levels(evaluate_term(expression.tree, design.table, batch), design.sample_statistics.groups[role])
        for role, expression in design.model.absorbed.items()
    }
    offset = evaluate_weighting_role(design, "offset", batch, 0.0)
    estimate = 0.0
    magnitude = 0.0
    gradient = np.zeros(solution.rank)
    gradient_magnitude = np.zeros(solution.rank)
    for scenario in scenarios:
        projected = fit.fitted_model.project_rows(
            DesignBatch(Matrix(_build_scenario_matrix(design, batch, scenario)), weights, roles=roles, offset=offset)
        )
        x = (projected.x - solution.centering.x)[:, solution.kept_columns]
        linear_predictor = projected.add_offset(x @ solution.centered_coefficients)
        one_step_difference, two_step_difference = (
            inverse_link(linear_predictor + step) - inverse_link(linear_predictor - step)
            for step in (_DERIVATIVE_STEP, 2 * _DERIVATIVE_STEP)
        )
        derivative = (8 * one_step_difference - two_step_difference) / (12 * _DERIVATIVE_STEP)
        predicted = inverse_link(linear_predictor)
        estimate += scenario.sign * weights @ predicted
        magnitude += weights @ (predicted + derivative * (np.abs(x) @ np.abs(solution.centered_coefficients)))
        gradient += scenario.sign * (weights * derivative) @ x
        gradient_magnitude += (weights * predicted) @ np.abs(x)
    return estimate, magnitude, gradient, gradient_magnitude


def _load_observations(design: Design, positions: np.ndarray | None) -> ColumnBatch:
    """Load the model's columns and all columns that they derive from, at `positions` or else in all fitted rows."""
    table = design.table
    columns = {column.key: column for column in design.model.columns}
    for key, tree in reversed(table.derived.items()):
        names = (node.value for node in tree.walk() if key in columns and node.kind in ("name", "text"))
        columns |= {column.key: column for column in map(table.find_column, names) if column and not column.problem}
    if positions is not None:
        return concatenate_column_batches(
            [batch for _, batch in design.iter_values_at(positions, list(columns.values()))]
        )
    blocks = (table.load_block(block, columns.values()) for block in table.blocks)
    return concatenate_column_batches(
        [select_batch_rows(batch, np.flatnonzero(compute_estimation_mask(design, batch))) for batch in blocks]
    )


def _build_scenario_matrix(design: Design, batch: ColumnBatch, scenario: EffectScenario) -> np.ndarray:
    """Return the (row_count, column_count) design matrix of `batch` under `scenario`."""
    x = np.empty((len(batch[ROW_NUMBER_KEY]), design.coding.column_count), order="F")
    for column, column_values in _iter_scenario_columns(design, batch, scenario):
        x[:, column] = column_values
    return x


def _iter_scenario_columns(
    design: Design, batch: ColumnBatch, scenario: EffectScenario
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index, values) for each design column of `batch` under `scenario`."""
    row_count = len(batch[ROW_NUMBER_KEY])
    changes = {key: _repeat_value(value, row_count) for key, value in scenario.values.items() if isinstance(key, str)}
    changes |= {key: batch[key] + amount for key, amount in scenario.increments.items() if isinstance(key, str)}
    local_time_keys = {key + LOCAL_TIME_SUFFIX for key in changes}
    changed_batch = recompute_derived_columns(
        design.table, {key: batch[key] for key in batch.keys() - local_time_keys}, changes
    )
    values = []
    for position, variable in enumerate(design.model.variables):
        levels = design.coding.levels.get(position)
        if position in scenario.values:
            value = scenario.values[position]
            values.append(_repeat_value(levels.values[int(value)] if levels else value, row_count))
        else:
            observed = evaluate_term(variable.expression.tree, design.table, changed_batch)
            values.append(observed + scenario.increments[position] if position in scenario.increments else observed)
    return rebuild_design_columns(design, changed_batch, range(design.coding.column_count), values)


def _repeat_value(value: float | str, row_count: int) -> Any:
    """Return `value` repeated `row_count` times, as a Series for a string and as a float array otherwise."""
    return (
        pl.Series([value]).new_from_index(0, row_count) if isinstance(value, str) else np.full(row_count, float(value))
    )


def recompute_derived_columns(table: Table, batch: ColumnBatch, changes: ColumnBatch) -> ColumnBatch:
    """Return `batch` with `changes` applied and its dependent derived columns recomputed, except lags and ranks."""
    changed_batch = batch | changes
    changed_keys = set(changes)
    row_wise_trees = {
        key: tree
        for key, tree in table.derived.items()
        if not any(node.is_call(*SHIFT_FUNCTIONS, "rank") for node in tree.walk())
    }
    changed_trees: dict[str, Node] = {}
    for key, tree in row_wise_trees.items():
        known_values = {
            node: changed_batch[other_key]
            for other_key, node in changed_trees.items()
            if table.shares_summaries(other_key, key)
        }
        referenced_columns = (table.find_column(name) for name in tree.collect_names())
        depends_on_change = any(node in known_values for node in tree.walk()) or any(
            column and column.key in changed_keys for column in referenced_columns
        )
        if key in batch and key not in changes and depends_on_change:
            get_known_values = partial(_get_known_values, known_values, table.lookups[key], batch)
            changed_batch[key] = Evaluator(table, changed_batch, get_known_values, is_derivation=True).evaluate_column(
                tree
            )
            changed_keys.add(key)
        if key in changed_keys and tree.args:
            changed_trees[key] = tree
    return changed_batch


def _get_known_values(
    known_values: Mapping[Node, Any], lookups: Mapping[Node, SummaryLookup], batch: ColumnBatch, node: Node
) -> Any:
    """Return the values of a changed derived column, or a summary's fitted value for each row's original group."""
    if node in known_values or node not in lookups:
        return known_values.get(node)
    lookup = lookups[node]
    stored = lookup.block.load([column.key for column in (*lookup.keys, lookup.value)])
    values = stored[lookup.value.key]
    if not lookup.keys:
        return np.full(len(batch[ROW_NUMBER_KEY]), values[0])
    groups, row_groups = (zip(*(source[key.key] for key in lookup.keys), strict=True) for source in (stored, batch))
    value_by_group = dict(zip(groups, values, strict=True))
    return np.array([value_by_group.get(group, np.nan) for group in row_groups])
