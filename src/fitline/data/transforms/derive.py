"""The `derive` transform, which adds columns computed from expressions.

A call that depends on other rows, such as a mean or a lag, is first computed into a hidden column. The remaining
expression is row-wise, and is evaluated in the same way as terms and filters.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from fitline.config.column_names import make_column_key
from fitline.config.formula.syntax import AGGREGATE_FUNCTIONS, SHIFT_FUNCTIONS, Node, parse_expression
from fitline.data.expressions import Expression
from fitline.data.lineage import Lineage
from fitline.data.quality.sentinel_values import check_sentinels_in_expressions
from fitline.data.store import ROW_NUMBER_KEY, Block, ColumnBatch, Store, Values, is_missing_value
from fitline.data.table import Column, SummaryLookup, Table, format_column_value
from fitline.data.transforms.columns import (
    append_column_values,
    append_columns,
    build_key_frame,
    gather_values,
    get_key_values,
    group_rows,
    make_new_column,
    match_key_rows,
)
from fitline.data.transforms.functions import (
    RowFunctionBinder,
    get_integer_argument,
    get_summary_dtype,
    summarize_by_group,
)
from fitline.data.transforms.panel import MAX_SHIFT_PERIODS, PanelIndex, build_panel_index
from fitline.errors import ConfigError, DataError, prefix_config_path, quote_value
from fitline.results.dataset import ColumnDtype

_MAX_BIN_COUNT = 1000


@dataclass(frozen=True)
class DerivationVerifier:
    """Independent recomputations of new columns. Each returns the largest relative difference from the given values.

    The third argument of each is a callback that returns the values of a subexpression, as this module computed
    them.
    """

    verify_column: Callable[[Table, Node, Callable[[Node], Values], Values], float]
    verify_aggregate: Callable[[Table, Node, Callable[[Node], Values], np.ndarray, Table], float]


def derive_columns(table: Table, expressions: Mapping[str, str], verifier: DerivationVerifier, store: Store) -> Table:
    """Return `table` with a verified new column for each (name, expression) of `expressions`."""
    check_sentinels_in_expressions(table, expressions.values())
    deriver = ColumnDeriver(table, store)
    for name, text in expressions.items():
        with prefix_config_path(name):
            deriver.add_verified_column(name, parse_expression(text), verifier)
    return deriver.table


def is_summary_call(node: Node) -> bool:
    """Return whether `node` summarizes rows, as mean(x) does. With several arguments, min() and max() are row-wise."""
    return node.is_call(*AGGREGATE_FUNCTIONS) and len(get_positional_arguments(node)) < 2


def get_positional_arguments(call: Node) -> list[Node]:
    return [arg for arg in call.args if arg.kind != "keyword"]


def compute_lineage(node: Node, table: Table) -> Lineage:
    """Return the lineage of the expression `node`, from the lineages of the columns of `table` that it uses."""
    if node.kind == "name":
        column = table.find_column(node.value)
        return column.lineage if column else Lineage()
    arguments_lineage = Lineage.combine(compute_lineage(arg, table) for arg in get_positional_arguments(node))
    if node.is_call("lag", "lead"):
        return arguments_lineage.apply_shift()
    if not (is_summary_call(node) or node.is_call("scale", "rank")):
        return arguments_lineage
    keys_lineage = Lineage.combine(table.get_column(name).lineage for name in get_group_by_names(node))
    summary_lineage = arguments_lineage.apply_summary(keys_lineage, table.blocks)
    return summary_lineage if is_summary_call(node) else Lineage.combine([arguments_lineage, summary_lineage])


def get_group_by_names(call: Node) -> list[str]:
    """Return the distinct column names in the `by` argument of `call`."""
    keyword_values = [arg.args[0] for arg in call.args if arg.kind == "keyword"]
    nodes = [item for node in keyword_values for item in (node.args if node.kind == "list" else [node])]
    if invalid_nodes := [node for node in nodes if node.kind not in ("name", "text")]:
        raise ConfigError(f"`by` takes names of columns. Derive {quote_value(invalid_nodes[0].source)} first.")
    return list(dict.fromkeys(node.value for node in nodes))


class ColumnDeriver:
    """Adds derived columns to `table`. A summary that is in `lookups` is reused, not recomputed from the rows."""

    def __init__(self, table: Table, store: Store, lookups: Mapping[Node, SummaryLookup] | None = None) -> None:
        self.table = table
        self.store = store
        self.lookups = dict(lookups or {})
        self.scratch_table = table  # The table plus the hidden columns of the current expression.
        self.subexpression_values: dict[Node, Values] = {}  # Of the current expression, for verification.

    def add_column(self, name: str, tree: Node) -> None:
        """Evaluate `tree` and append the result to `self.table` as the column `name`."""
        self.scratch_table = self.table
        self.subexpression_values = {}
        expression, level_order = self.bind_with_level_order(tree)
        column = replace(
            make_new_column(self.table, name, expression.dtype), level_order=level_order, skip_sentinel_check=True
        )
        has_time_zone = any(
            source.has_time_zone for source in map(self.table.find_column, tree.collect_names()) if source
        )
        column = replace(column, lineage=compute_lineage(tree, self.table), has_time_zone=has_time_zone)
        scratch_blocks = dict(zip(map(id, self.table.blocks), self.scratch_table.blocks, strict=True))

        def compute_block_values(block: Block, _: slice) -> ColumnBatch:
            batch = self.scratch_table.load_block(scratch_blocks[id(block)], expression.columns)
            return {column.key: _evaluate_or_raise_if_undefined(expression, block, batch)}

        table = append_columns(self.table, [column], compute_block_values, self.store)
        lookups = table.lookups | {column.key: dict(self.lookups)}
        self.table = replace(table, derived=table.derived | {column.key: tree}, lookups=lookups)

    def add_verified_column(self, name: str, tree: Node, verifier: DerivationVerifier) -> None:
        """Call `add_column`, and record the new column's discrepancy from an independent recomputation."""
        source_table = self.table
        self.add_column(name, tree)
        column = self.table.columns[-1]
        discrepancy = verifier.verify_column(
            source_table, tree, self.get_subexpression_values, self.table.load_column(column)
        )
        self.table = replace(self.table, columns=[*source_table.columns, replace(column, discrepancy=discrepancy)])

    def get_subexpression_values(self, node: Node) -> Values:
        """Return the values of `node` in all rows, evaluating it unless it is cached."""
        return self.subexpression_values[node] if node in self.subexpression_values else self.evaluate_tree(node)[1]

    def bind_with_level_order(self, tree: Node) -> tuple[Expression, list[str] | None]:
        """Return `tree` as a row-wise expression on the scratch table, and the order of its levels, if it has one."""
        row_wise_tree = self.rewrite_as_row_wise(tree)
        binder = RowFunctionBinder(self.scratch_table)
        expression = binder.bind(row_wise_tree)
        level_orders = (column.level_order for column in expression.columns if column.dtype == expression.dtype)
        return expression, binder.level_order or next(level_orders, None)

    def evaluate_tree(self, tree: Node) -> tuple[ColumnDtype, Values, list[str] | None]:
        """Evaluate `tree` on all rows and cache the result. Return its dtype, values and level order."""
        expression, level_order = self.bind_with_level_order(tree)
        block_values = [
            _evaluate_or_raise_if_undefined(expression, block, self.scratch_table.load_block(block, expression.columns))
            for block in self.scratch_table.blocks
        ]
        self.subexpression_values[tree] = (
            pl.concat(block_values) if expression.dtype == "text" else np.concatenate(block_values)
        )
        return expression.dtype, self.subexpression_values[tree], level_order

    def evaluate_summary_argument(self, call: Node) -> tuple[ColumnDtype, Values | None]:
        """Return the dtype of the summary `call` and the values of its argument, which are None for a bare count()."""
        arguments = get_positional_arguments(call)
        if not arguments:
            return "number", None
        dtype, values, _ = self.evaluate_tree(arguments[0])
        if call.value == "count" and dtype == "truth":
            raise ConfigError(
                f"count() counts the rows with any value. For the true ones, write sum({arguments[0].source})."
            )
        return get_summary_dtype(call, dtype), values

    def rewrite_as_row_wise(self, node: Node) -> Node:
        """Return `node` with each call that depends on other rows replaced by a reference to a hidden column."""
        if is_summary_call(node):
            return self.add_summary_column(node)
        if node.is_call(*SHIFT_FUNCTIONS):
            return self.add_shifted_column(node)
        if node.is_call("scale"):
            mean, sd = (self.add_summary_column(replace(node, value=function)) for function in ("mean", "sd"))
            centered = Node("operator", "-", (self.rewrite_as_row_wise(node.args[0]), mean), node.source)
            return Node("operator", "/", (centered, sd), node.source)
        if node.is_call("rank"):
            return self.add_rank_column(node)
        if node.is_call("cut") and node.args[1].kind == "number":
            node = replace(node, args=(node.args[0], self.compute_equal_width_breaks(node), *node.args[2:]))
        if node.is_call("min", "max") and len(get_positional_arguments(node)) < len(node.args):
            raise ConfigError(f"{quote_value(node.source)} compares within a row, so it takes no `by`.")
        return replace(node, args=tuple(map(self.rewrite_as_row_wise, node.args)))

    def add_hidden_column(
        self, call: Node, dtype: ColumnDtype, values: Values, level_order: list[str] | None = None
    ) -> Node:
        """Store the `values` of `call` in a hidden column of the scratch table, and return a node that names it."""
        name = f"\0{len(self.scratch_table.columns)}"
        column = Column(make_column_key(name), call.source, dtype, level_order=level_order)
        self.scratch_table = append_column_values(self.scratch_table, column, values, Store())
        self.subexpression_values[call] = values
        return Node("name", name, source=call.source)

    def get_group_columns(self, call: Node) -> list[Column]:
        """Return the distinct columns that the `by` argument of `call` names."""
        return list(
            {
                column.key: column.require_usable()
                for column in map(self.scratch_table.get_column, get_group_by_names(call))
            }.values()
        )

    def get_or_compute_lookup(self, call: Node) -> SummaryLookup:
        """Return the per-group values of the summary `call`, computing and caching them on first use."""
        if call not in self.lookups:
            keys = self.get_group_columns(call)
            dtype, values = self.evaluate_summary_argument(call)
            value_column = Column("value", call.source, dtype)
            distinct_keys, group_codes = group_rows(self.scratch_table, keys)
            batch = {key.key: get_key_values(distinct_keys, key) for key in keys}
            batch[value_column.key] = summarize_by_group(call.value, values, group_codes, distinct_keys.height)
            if not distinct_keys.height:
                raise DataError(f"no row has a value for the `by` of {quote_value(call.source)}.")
            self.lookups[call] = SummaryLookup(
                keys,
                value_column,
                Block([""], distinct_keys.height, self.store.write_batch(self.store.generate_name(), batch)),
            )
        return self.lookups[call]

    def add_summary_column(self, call: Node) -> Node:
        """Add a hidden column with each row's group value of the summary `call`, and return a node that names it."""
        lookup = self.get_or_compute_lookup(call)
        lookup_batch = lookup.block.load([column.key for column in (*lookup.keys, lookup.value)])
        values = np.broadcast_to(lookup_batch[lookup.value.key][0], self.scratch_table.row_count)
        if lookup.keys:
            keys = self.get_group_columns(call)
            if [key.dtype for key in keys] != [key.dtype for key in lookup.keys]:
                raise DataError(
                    f"the `by` of {quote_value(call.source)} has another type here than in the fitted dataset."
                )
            row_keys = pl.concat(
                [
                    build_key_frame(self.scratch_table.load_block(block, keys), keys)
                    for block in self.scratch_table.blocks
                ]
            )
            values = gather_values(
                lookup_batch[lookup.value.key], match_key_rows(row_keys, build_key_frame(lookup_batch, lookup.keys))
            )
        return self.add_hidden_column(call, lookup.value.dtype, values)

    def compute_equal_width_breaks(self, call: Node) -> Node:
        """Return a list node of the breaks for cut(x, n). As in R, the outer breaks move out by 0.1% of the range."""
        bin_count = get_integer_argument(replace(call, args=call.args[:2]), 2, 2, _MAX_BIN_COUNT)
        extreme_lookups = (
            self.get_or_compute_lookup(Node("call", function, call.args[:1], call.source))
            for function in ("min", "max")
        )
        low, high = (end.block.load([end.value.key])[end.value.key][0] for end in extreme_lookups)
        if not low < high:
            raise DataError(f"{quote_value(call.args[0].source)} never varies, so it cannot be cut.")
        breaks = np.linspace(low, high, bin_count + 1)
        breaks[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
        return Node("list", "", tuple(Node("number", repr(end), source=repr(end)) for end in breaks.tolist()))

    def add_rank_column(self, call: Node) -> Node:
        """Add a hidden column of average ranks within each `by` group, and return a node that names it."""
        dtype, values, _ = self.evaluate_tree(call.args[0])
        get_summary_dtype(call, dtype)
        frame = pl.LazyFrame(
            [
                pl.Series("value", values, nan_to_null=True),
                group_rows(self.scratch_table, self.get_group_columns(call))[1].alias("group"),
            ]
        )
        ranks = pl.when(pl.col("group").is_not_null()).then(pl.col("value").rank("average").over("group"))
        return self.add_hidden_column(call, "number", frame.select(ranks).collect().to_series().to_numpy())

    @cached_property
    def panel(self) -> PanelIndex:
        """The panel index of the table. The first access adds a note on the period length, unless that is 1."""
        panel = build_panel_index(self.table)
        if panel.period_label != "1":
            note = f"For lag(), lead() and diff(), a period of {self.table.settings.time} is {panel.period_label}."
            self.table = replace(self.table, notes=[*self.table.notes, note])
        return panel

    def add_shifted_column(self, call: Node) -> Node:
        """Add a hidden column for a call of lag(), lead() or diff(), and return a node that names it."""
        periods = get_integer_argument(call, 1, 1, MAX_SHIFT_PERIODS)
        dtype, values, level_order = self.evaluate_tree(call.args[0])
        shifted_values = gather_values(
            values, self.panel.find_shifted_rows(periods if call.value == "lead" else -periods)
        )
        if call.value != "diff":
            return self.add_hidden_column(call, dtype, shifted_values, level_order)
        return self.add_hidden_column(call, get_summary_dtype(call, dtype), values - shifted_values)


def _evaluate_or_raise_if_undefined(expression: Expression, block: Block, batch: ColumnBatch) -> Values:
    """Return the values of `expression`. Raise DataError if one is infinite, or is NaN although no input is missing.

    An undefined result, such as log(0), must not silently become a missing value.
    """
    values = expression(batch)
    if isinstance(values, pl.Series) or np.isfinite(values).all():
        return values
    is_undefined = np.isinf(values)
    if "NA" not in expression.tree.collect_names():
        present_masks = [~is_missing_value(batch[column.key]) for column in expression.columns]
        is_undefined = is_undefined | (np.isnan(values) & np.all(present_masks, axis=0))
    if is_undefined.any():
        row = int(is_undefined.argmax())
        inputs = ", ".join(
            f"{column.name} is {format_column_value(batch[column.key][row], column.dtype)}"
            for column in expression.columns
        )
        raise DataError(
            f"{block.locate_row(batch[ROW_NUMBER_KEY][row])}: {inputs}, "
            f"so {quote_value(expression.source)} is undefined. "
            "Correct the value, or make the result missing, as in ifelse(x > 0, log(x), NA)."
        )
    return values
