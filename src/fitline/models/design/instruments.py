"""The instruments of a model, and the predictors that are endogenous."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.formula.syntax import CATEGORY_FUNCTIONS, Node
from fitline.data.expressions import Expression, bind_expression, parse_column_or_expression
from fitline.data.table import Column, Table
from fitline.data.transforms.recipes import DerivationRecipes
from fitline.errors import ConfigError, DataError, format_unknown_name, prefix_config_path, quote_value
from fitline.numerics.batches import BatchStream, DesignBatch

_SCREENED_ROW_COUNT = 500
_MAX_UNEXPLAINED_SHARE = 1e-6  # Of a column's variance. A file may have rounded a square or a product.


@dataclass(frozen=True)
class Instruments:
    """The instrumented columns of a model and their bound instruments."""

    # every term that depends on one of these is endogenous
    instrumented: list[Column] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # as written
    columns: list[Expression] = field(default_factory=list)  # a category has one for each level but its first


def bind_instruments(
    configured: Mapping[str, Sequence[str]], terms: Sequence[Sequence[Expression]], response: Expression, table: Table
) -> Instruments:
    """Bind and validate the `instruments` setting, which maps each instrumented column to its instruments.

    `terms` has the variables of each term of the model.
    """
    predictors = [variable for term in terms for variable in term]
    instrumented: list[Column] = []
    for name in configured:
        with prefix_config_path(name):
            instrumented += _resolve_instrumented_columns(name, predictors, table)
    names = list(dict.fromkeys(name for instrument_names in configured.values() for name in instrument_names))
    columns = []
    for name in names:
        factors = _split_interaction(parse_column_or_expression(name, table))
        expressions = [bind_expression(_unwrap_category_call(node), table) for node in factors]
        if any(_have_same_variables(expressions, term) for term in terms):
            raise ConfigError(
                f"{quote_value(name)} is also a predictor. An instrument acts on y "
                "only through what it instruments, so keep it out of the predictors. "
                "Those that are not instrumented join the first stage in any case."
            )
        if used := [c for each in expressions for c in each.columns if c in (*instrumented, *response.columns)]:
            raise ConfigError(
                f"{quote_value(name)} is made from {quote_value(used[0].name)}, so it cannot be an instrument."
            )
        for parts in itertools.product(*(_expand_to_numeric_nodes(node, table) for node in factors)):
            columns.append(bind_expression(parts[0] if len(parts) == 1 else _make_product_node(parts), table))
            if len(columns) > limits.MAX_INSTRUMENTS:
                raise ConfigError(
                    f"there may be at most {limits.MAX_INSTRUMENTS} instruments, with each level counted."
                )
    return Instruments(instrumented, names, columns)


def _resolve_instrumented_columns(name: str, predictors: Sequence[Expression], table: Table) -> list[Column]:
    """Return the table columns that `name` uses. Raise ConfigError unless the predictors use all of them."""
    columns = bind_expression(_unwrap_category_call(parse_column_or_expression(name, table)), table).columns
    if not columns or not all(any(column in predictor.columns for predictor in predictors) for column in columns):
        raise ConfigError(
            format_unknown_name("predictor", name, [predictor.source for predictor in predictors])
            + " Add it to the terms."
        )
    return columns


def _have_same_variables(first: Sequence[Expression], second: Sequence[Expression]) -> bool:
    """Return whether two terms have the same variables, ignoring their order and the spelling of column names."""

    def get_identities(expressions: Sequence[Expression]) -> set[Node | str]:
        return {
            expression.columns[0].key if expression.tree.kind == "name" else expression.tree
            for expression in expressions
        }

    return get_identities(first) == get_identities(second)


def _split_interaction(node: Node) -> list[Node]:
    """Return the operands of an interaction such as `a:b:c`, or else `[node]`."""
    return [part for arg in node.args for part in _split_interaction(arg)] if node.is_operator(":") else [node]


def _unwrap_category_call(node: Node) -> Node:
    """Return the argument of a call such as `C(x)`, or else `node`."""
    return node.args[0] if node.is_call(*CATEGORY_FUNCTIONS) else node


def _expand_to_numeric_nodes(node: Node, table: Table) -> list[Node]:
    """Return `[node]` for a number, or an indicator for each level of a category except the first."""
    expression = bind_expression(_unwrap_category_call(node), table)
    if not expression.columns:
        raise ConfigError(f"{quote_value(node.source)} uses no column.")
    if expression.dtype != "text" and not node.is_call(*CATEGORY_FUNCTIONS):
        return [node]
    blocks = (
        pl.Series(expression(table.load_block(block, expression.columns)), nan_to_null=True) for block in table.blocks
    )
    levels = pl.concat([values.unique() for values in blocks]).drop_nulls().unique().sort()
    kind: Literal["text", "number"] = "text" if expression.dtype == "text" else "number"
    constants = (Node(kind, str(level), source=str(level)) for level in levels[1 : limits.MAX_INSTRUMENTS + 2])
    return [Node("operator", "==", (expression.tree, level), f"{node.source}[{level.source}]") for level in constants]


def _make_product_node(parts: Sequence[Node]) -> Node:
    return Node("operator", "*", tuple(parts), ":".join(part.source for part in parts))


def find_endogenous_columns(
    instrumented: Sequence[Column], predictors: Sequence[Column], recipes: DerivationRecipes
) -> set[str]:
    """Return the keys of the `instrumented` columns, and of the `predictors` that are derived from their values.

    A column that is a function of a single source, as log(hours) is, makes that source endogenous too. Lags and group
    means use other rows' values, and stay exogenous.
    """
    keys = {column.key for column in instrumented}
    keys |= {recipe.column.key for recipe in recipes.find_affected_recipes(keys, predictors)}
    own_row_sources = (column.lineage.same_row_sources for column in instrumented)
    single_sources = frozenset[str]().union(*(sources for sources in own_row_sources if len(sources) == 1))
    return keys | {column.key for column in predictors if column.lineage.same_row_sources & single_sources}


def check_instruments_exogenous(instruments: Instruments, recipes: DerivationRecipes) -> None:
    """Raise ConfigError if an instrument is derived from its own row's value of an instrumented column.

    One that also uses a summary is allowed, since a leave-one-out mean subtracts that value again.
    """
    for source in instruments.instrumented:
        for instrument in instruments.columns:
            chain = recipes.find_affected_recipes([source.key], instrument.columns)
            if chain and not any(recipe.summaries for recipe in chain):
                raise ConfigError(
                    f"{quote_value(instrument.source)} is made from {quote_value(source.name)}, "
                    "so it cannot be an instrument.",
                    ("instruments",),
                )


def check_undeclared_products(batches: BatchStream, endogenous: Sequence[int], names: Sequence[str]) -> None:
    """Raise DataError if an exogenous design column is an endogenous one times another column, or its cube.

    Such a column was computed before the file was saved, so only its values show that it is endogenous.
    """
    first_batch = batches.get_first_batch()
    assert first_batch is not None
    sample = first_batch.x[:: len(first_batch) // _SCREENED_ROW_COUNT + 1]
    for column, factors in _iter_candidate_products(sample, endogenous):

        def compute_cross_products(rows: DesignBatch, column: int = column, factors: list[int] = factors) -> np.ndarray:
            pair = np.column_stack([rows.x[:, column], rows.x[:, factors].prod(axis=1)])
            return pair.T @ pair

        cross_products = sum(batches.evaluate_batches("checking instruments", compute_cross_products), np.zeros((2, 2)))
        if cross_products[0, 1] ** 2 > (1 - _MAX_UNEXPLAINED_SHARE) * cross_products.diagonal().prod():
            product = " × ".join(names[factor] for factor in factors)
            raise DataError(
                f"{quote_value(names[column])} equals {product}, so it is endogenous too. List it under `instruments`, "
                "with an instrument of its own.",
                ("instruments",),
            )


def _iter_candidate_products(sample: np.ndarray, endogenous: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield an exogenous column of `sample` (rows, columns), and the columns whose product it equals."""
    standardized = _standardize_columns(sample)
    for base in endogenous:
        factor_lists = [*([base, other] for other in range(sample.shape[1])), [base] * 3]
        products = sample[:, [base]] * np.column_stack([sample, sample[:, base] ** 2])
        is_equal = (standardized.T @ _standardize_columns(products)) ** 2 > 1 - _MAX_UNEXPLAINED_SHARE
        for column, index in np.argwhere(is_equal).tolist():
            # A dummy that implies the base equals its own product with it.
            is_trivial = (
                standardized[:, column] @ standardized[:, factor_lists[index]]
            ) ** 2 > 1 - _MAX_UNEXPLAINED_SHARE
            if column not in endogenous and not is_trivial.any():
                yield column, factor_lists[index]


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Return `columns` centered and scaled to unit length. A constant column becomes zero."""
    centered = columns - columns.mean(axis=0)
    return centered / np.where(np.ptp(columns, axis=0) > 0, np.linalg.norm(centered, axis=0), np.inf)
