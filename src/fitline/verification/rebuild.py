"""Rebuild the estimation sample and the design matrix from the prepared table.

statsmodels receives fitline's matrix, so it cannot detect a fault in that matrix. This module shares with the fit
only the parsed expressions, the coefficient names, and a spline's knots after verifying them.
"""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, select_batch_rows
from fitline.data.table import format_column_value
from fitline.models.design.design import Design
from fitline.models.design.timing import COHORT_PERIOD_ROLE
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.results.checks import Agreement, Quantity, ReferenceSource
from fitline.verification.agreement import make_agreement
from fitline.verification.expressions import evaluate_term, is_missing

_CHECKED_BLOCK_COUNT = 4  # The blocks are evenly spaced over a large table.
_DESIGN_TOLERANCE = 1e-12  # Relative to a column's largest value. Both implementations do the same few operations.
_SUM_TOLERANCE = 1e-9  # ε for each of a few million rows, if their errors do not cancel.


def verify_design(fit: RegressionResult, design: Design) -> Iterator[Agreement]:
    """Yield comparisons of the fit's observation count, design matrix and knots with those rebuilt from the table."""
    table = design.table
    model = design.model
    block_starts = np.cumsum([0, *design.sample_statistics.block_observation_counts])
    count_difference = abs(fit.solution.observation_count - design.sample_statistics.observation_count)
    differences = [0.0, *_iter_knot_differences(design)]
    is_unverified = np.ones(design.coding.column_count, bool)
    for index in np.unique(np.linspace(0, len(table.blocks) - 1, _CHECKED_BLOCK_COUNT, dtype=int)):
        batch = table.load_block(table.blocks[index], model.columns)
        is_used = compute_estimation_mask(design, batch)
        cumulative_counts = np.cumsum(np.where(is_used, evaluate_weighting_role(design, "frequency", batch), 0))
        count_difference += abs(
            int(cumulative_counts.max(initial=0)) - design.sample_statistics.block_observation_counts[index]
        )
        sample_slice = slice(*np.searchsorted(fit.residual_sums.sample_positions, block_starts[index : index + 2]))
        actual_rows = fit.residual_sums.sample.select_rows(sample_slice)
        if not count_difference and len(actual_rows):
            sampled_batch = select_batch_rows(
                batch,
                np.searchsorted(
                    cumulative_counts,
                    fit.residual_sums.sample_positions[sample_slice] - block_starts[index],
                    side="right",
                ),
            )
            differences += [
                np.abs(actual - expected).max() / (np.abs(expected).max() or 1)
                for actual, expected in _iter_column_pairs(design, actual_rows, sampled_batch)
            ]
            is_unverified &= ~actual_rows.x.any(axis=0)
    yield make_agreement(ReferenceSource.TABLE, Quantity.ROWS, count_difference, fit.solution.observation_count, 0)
    yield make_agreement(ReferenceSource.TABLE, Quantity.DESIGN, np.array(differences), 1.0, _DESIGN_TOLERANCE)
    # Otherwise the cross-products are those of projected columns.
    if is_unverified.any() and fit.fitted_model.projection.is_identity:
        yield _verify_rare_columns(fit, design, set(np.flatnonzero(is_unverified).tolist()))


def _iter_knot_differences(design: Design) -> Iterator[float]:
    """Yield, for each spline, the largest relative difference between its knots and the recomputed ones."""
    model = design.model
    for position, spline in design.coding.splines.items():
        variable = model.variables[position]
        values = []
        frequencies = []
        for block in design.table.blocks:
            batch = design.table.load_block(block, model.columns)
            with np.errstate(all="ignore"):  # Unused rows may hold invalid values.
                is_used = compute_estimation_mask(design, batch)
                values.append(evaluate_term(variable.expression.tree, design.table, batch)[is_used])
            if model.weighting.frequency:
                frequencies.append(evaluate_weighting_role(design, "frequency", batch)[is_used])
        expected_knots = compute_spline_knots(
            np.concatenate(values), np.concatenate(frequencies) if frequencies else None, variable.spline_df
        )
        yield np.abs(expected_knots - spline.knots).max() / np.abs(expected_knots).max()


def _verify_rare_columns(fit: RegressionResult, design: Design, rare_columns: set[int]) -> Agreement:
    """Verify the design columns that are zero in all sampled rows, by their cross-products over all rows.

    Each column's products with itself and with y are compared.
    """
    model = design.model
    centering = fit.solution.centering
    products = fit.cross_products.products
    sums = np.zeros((design.coding.column_count, 2))
    for block in design.table.blocks:
        batch = design.table.load_block(block, model.columns)
        fitted_batch = select_batch_rows(batch, np.flatnonzero(compute_estimation_mask(design, batch)))
        y = _evaluate_response(design, fitted_batch) - centering.y
        if fit.fitted_model.family.is_linear:
            y = y - evaluate_weighting_role(design, "offset", fitted_batch, 0.0)
        weights = _evaluate_weights(design, fitted_batch) * evaluate_weighting_role(design, "frequency", fitted_batch)
        for column, values in rebuild_design_columns(design, fitted_batch, rare_columns):
            centered = values - centering.x[column]
            weighted = centered * weights
            sums[column] += weighted @ centered, weighted @ y
    columns = sorted(rare_columns)
    norms = np.sqrt(np.diag(products))
    difference = sums[columns] - np.column_stack([products[columns, columns], products[columns, -1]])
    scale = norms[columns, None] * np.column_stack([norms[columns], np.full(len(columns), norms[-1])])
    return make_agreement(ReferenceSource.TABLE, Quantity.RARE_COLUMNS, difference, scale, _SUM_TOLERANCE)


def compute_estimation_mask(design: Design, batch: ColumnBatch) -> np.ndarray:
    """Return a boolean mask of the rows of `batch` that belong to the estimation sample."""
    model = design.model
    evaluate = partial(evaluate_term, table=design.table, batch=batch)
    is_used = np.ones(len(batch[ROW_NUMBER_KEY]), bool)
    for column in model.required_columns:
        is_used &= ~is_missing(batch[column.key])
    for condition, required_value in ((model.filter, 1), (model.holdout, 0)):
        if condition:
            is_used &= evaluate(condition.tree) == required_value
    for role, levels in design.sample_statistics.excluded_levels.items():
        is_used &= ~pl.Series(evaluate(model.roles[role].tree)).is_in(levels.implode()).fill_null(False).to_numpy()
    for excluded_cells in model.timing.excluded_cells.values() if model.timing else ():
        is_used &= ~np.isin(evaluate(model.roles[COHORT_PERIOD_ROLE].tree), excluded_cells)
    return is_used & (_evaluate_weights(design, batch) * evaluate_weighting_role(design, "frequency", batch) > 0)


def evaluate_weighting_role(design: Design, role: str, batch: ColumnBatch, default: float = 1.0) -> np.ndarray:
    """Return each row's value of the weighting `role`, such as "frequency" or "offset", or `default` if it is unset."""
    expression = design.model.weighting.by_role.get(role)
    return np.broadcast_to(
        evaluate_term(expression.tree, design.table, batch) if expression else default, len(batch[ROW_NUMBER_KEY])
    )


def _evaluate_response(design: Design, batch: ColumnBatch) -> np.ndarray:
    """Return the response of each row, divided by any trials or exposure."""
    y = evaluate_term(design.model.response.tree, design.table, batch)
    return y / evaluate_weighting_role(design, "trials", batch) / evaluate_weighting_role(design, "exposure", batch)


def _evaluate_weights(design: Design, batch: ColumnBatch) -> np.ndarray:
    """Return the fitting weight of each row, excluding its frequency."""
    factors = [evaluate_weighting_role(design, role, batch) for role in ("precision", "sampling", "trials", "exposure")]
    return np.prod(factors, axis=0) / design.sample_statistics.mean_sampling_weight


def _iter_column_pairs(
    design: Design, actual_rows: DesignBatch, batch: ColumnBatch
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (actual, expected) for y, the weights, the offset, and each instrument, grouping and design column.

    A grouping is compared by its number of groups, alone and crossed with the expected grouping.
    """
    model = design.model
    evaluate = partial(evaluate_term, table=design.table, batch=batch)
    yield actual_rows.y, _evaluate_response(design, batch)
    yield actual_rows.sqrt_weights**2, _evaluate_weights(design, batch)
    yield actual_rows.add_offset(np.zeros(len(actual_rows))), evaluate_weighting_role(design, "offset", batch, 0.0)
    for index, instrument in enumerate(model.instruments.columns):
        yield np.asarray(actual_rows.instruments)[:, index], evaluate(instrument.tree)
    for role, expression in model.roles.items():
        groups = [pl.Series(codes) for codes in (actual_rows.roles[role], evaluate(expression.tree))]
        distinct_counts = np.array(
            [*(codes.n_unique() for codes in groups), pl.DataFrame(dict(zip("ab", groups, strict=True))).n_unique()]
        )
        yield distinct_counts, distinct_counts[::-1]
    for column, values in rebuild_design_columns(design, batch, range(design.coding.column_count)):
        yield actual_rows.x[:, column], values


def rebuild_design_columns(
    design: Design, batch: ColumnBatch, column_indices: Container[int], variable_values: list[Any] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index, values) for the design columns in `column_indices`, rebuilt from `batch`.

    `variable_values` overrides the values of the model's variables.
    """
    model = design.model
    coding = design.coding
    ones = np.ones(len(batch[ROW_NUMBER_KEY]))
    variable_values = variable_values or [
        evaluate_term(variable.expression.tree, design.table, batch) for variable in model.variables
    ]
    categoricals: dict[int, tuple[np.ndarray, dict[str, int]]] = {}
    for position in coding.levels:
        levels = pl.Series(variable_values[position])
        dtype = model.variables[position].expression.dtype
        code_by_name = {format_column_value(level, dtype): code for code, level in enumerate(levels.unique().sort(), 1)}
        categoricals[position] = levels.rank("dense").to_numpy(), code_by_name
    bases = {
        position: compute_natural_spline_basis(variable_values[position], spline.knots)
        for position, spline in coding.splines.items()
    }
    if coding.intercept and 0 in column_indices:
        yield 0, ones
    for term in coding.terms:
        for column, components in zip(term.columns, coding.list_level_combinations(term), strict=True):
            if column in column_indices:
                product = ones
                for position, component_index in zip(term.variables, components, strict=True):
                    if position in categoricals:
                        codes, code_by_name = categoricals[position]
                        product = product * (
                            codes == code_by_name.get(coding.levels[position].names[component_index], 0)
                        )
                    else:
                        product = product * (
                            bases[position][component_index] if position in bases else variable_values[position]
                        )
                yield column, product


def compute_spline_knots(values: np.ndarray, frequencies: np.ndarray | None, df: int) -> np.ndarray:
    """Return the `df` + 1 knots of a natural spline, at evenly spaced quantiles of `values`, as R's ns() does."""
    observation_count = len(values) if frequencies is None else frequencies.sum()
    order_indices = (observation_count - 1) * np.arange(df + 1) / df
    probabilities = (np.array([np.floor(order_indices), np.ceil(order_indices)]) + 0.5) / observation_count
    below, above = np.quantile(values, probabilities, method="inverted_cdf", weights=frequencies)
    knots = below + order_indices % 1 * (above - below)
    low, *inner_knots, high = knots.tolist()
    # As in R, move an inner knot that equals a boundary knot 1/8 of the way to the next knot.
    inner_knots = [
        knot if knot > low else low + (min(k for k in inner_knots if k > low) - low) / 8 for knot in inner_knots
    ]
    inner_knots = [
        knot if knot < high else high - (high - max(k for k in inner_knots if k < high)) / 8 for knot in inner_knots
    ]
    return np.array([low, *inner_knots, high])


def compute_natural_spline_basis(x: np.ndarray, knots: list[float]) -> np.ndarray:
    """Return the (df, row_count) natural cubic spline basis at `x`, which is linear beyond the boundary knots."""
    boundaries = np.array([knots[0], knots[-1]])
    padded_knots = np.concatenate([boundaries[[0, 0, 0]], knots, boundaries[[1, 1, 1]]])
    clipped_x = np.clip(x, *boundaries)
    slopes = _evaluate_b_splines(boundaries, padded_knots, derivative=1)
    columns = _evaluate_b_splines(clipped_x, padded_knots, derivative=0) + slopes[:, (x > clipped_x).astype(int)] * (
        x - clipped_x
    )
    # Two Householder reflections move the second derivatives at the boundaries into the first two rows, which are
    # dropped.
    stacked = np.hstack([_evaluate_b_splines(boundaries, padded_knots, derivative=2), columns])[1:]
    for _ in boundaries:
        normal = stacked[:, 0] / np.linalg.norm(stacked[:, 0])
        normal[0] += -1 if normal[0] < 0 else 1
        stacked = (stacked - np.outer(normal, normal @ stacked) / abs(normal[0]))[1:, 1:]
    return stacked


def _evaluate_b_splines(x: np.ndarray, padded_knots: np.ndarray, derivative: int) -> np.ndarray:
    """Return the cubic B-splines, or their derivative of order `derivative`, with shape (spline_count, row_count).

    `x` must lie within the knots.
    """
    knots = padded_knots[:, None]
    is_right_endpoint = (x == knots[-1]) & (knots[:-1] < x) & (x == knots[1:])
    splines = ((knots[:-1] <= x) & (x < knots[1:]) | is_right_endpoint).astype(float)
    for degree in (1, 2, 3):
        widths = knots[degree:] - knots[:-degree]
        scaled = splines / np.where(widths > 0, widths, np.inf)
        if degree > 3 - derivative:
            splines = degree * (scaled[:-1] - scaled[1:])
        else:
            splines = (x - knots[: -degree - 1]) * scaled[:-1] + (knots[degree + 1 :] - x) * scaled[1:]
    return splines
