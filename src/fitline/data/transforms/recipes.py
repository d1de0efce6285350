"""Repeat a table's derivations on other rows: rows to predict, and rows with a changed source column."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fitline.config.column_names import make_column_key
from fitline.config.formula.syntax import SHIFT_FUNCTIONS, Node, make_column_node
from fitline.data.expressions import Expression
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, Store, Values
from fitline.data.table import Column, SummaryLookup, Table
from fitline.data.transforms.columns import build_key_frame, gather_values, match_key_rows
from fitline.data.transforms.derive import ColumnDeriver, is_summary_call
from fitline.errors import ConfigError, quote_value


@dataclass(frozen=True)
class DerivationRecipe:
    """The row-wise expression that recomputes a derived column, with its summaries fixed at their fitted values."""

    column: Column
    expression: Expression
    summaries: dict[str, SummaryLookup]  # By the key of the hidden column that represents each summary.

    @property
    def source_columns(self) -> list[Column]:
        """The columns that the expression reads directly, excluding its summaries."""
        return [column for column in self.expression.columns if column.key not in self.summaries]

    @property
    def input_columns(self) -> list[Column]:
        """The source columns, and the group keys of the summaries."""
        return [*self.source_columns, *(key for lookup in self.summaries.values() for key in lookup.keys)]

    def look_up_summaries(self, batch: ColumnBatch) -> ColumnBatch:
        """Return the fitted value of each summary for each row of `batch`, by hidden column key."""
        return {key: _look_up_group_values(lookup, batch) for key, lookup in self.summaries.items()}


class DerivationRecipes:
    """The recipes of a table's derived columns, except those that use a lag, lead, difference or rank."""

    def __init__(self, table: Table) -> None:
        # Clear the levels: a filter may have dropped one that an expression names, which would look like a misspelling.
        table_without_levels = replace(table, columns=[replace(column, levels=[]) for column in table.columns])
        columns = {column.key: column for column in table.columns}
        self.by_key: dict[str, DerivationRecipe] = {}  # In dependency order.
        for key, tree in table.derived.items():
            if any(node.is_call(*SHIFT_FUNCTIONS, "rank") for node in tree.walk()):
                continue
            earlier_columns = {
                table.derived[other_key]: columns[other_key]
                for other_key in self.by_key
                if table.derived[other_key].args and table.shares_summaries(other_key, key)
            }
            binder = _RecipeBinder(table_without_levels, table.lookups[key], earlier_columns)
            expression = binder.bind_with_level_order(tree)[0]
            used_columns = [columns.get(column.key, column) for column in expression.columns]
            self.by_key[key] = DerivationRecipe(
                columns[key], replace(expression, columns=used_columns), binder.summaries
            )

    def find_transitive_sources(self, columns: Iterable[Column]) -> list[Column]:
        """Return `columns` and all columns that they are derived from, directly or indirectly."""
        columns_by_key = {column.key: column for column in columns}
        for key, recipe in reversed(self.by_key.items()):
            if key in columns_by_key:
                columns_by_key |= {source.key: source for source in recipe.source_columns}
        return list(columns_by_key.values())

    def find_affected_recipes(
        self, changed_keys: Collection[str], requested_columns: Iterable[Column]
    ) -> list[DerivationRecipe]:
        """Return, in dependency order, the recipes that update `requested_columns` after `changed_keys` change."""
        affected_keys = set(changed_keys)
        for key, recipe in self.by_key.items():
            if any(source.key in affected_keys for source in recipe.source_columns):
                affected_keys.add(key)
        needed_keys = {column.key for column in requested_columns}
        recipes = []
        for key, recipe in reversed(self.by_key.items()):
            if key in needed_keys and key in affected_keys and key not in changed_keys:
                recipes.append(recipe)
                needed_keys.update(source.key for source in recipe.source_columns)
        return recipes[::-1]


class _RecipeBinder(ColumnDeriver):
    """Binds a derivation without reading rows. A subexpression equal to an `earlier` derivation uses that column."""

    def __init__(self, table: Table, lookups: Mapping[Node, SummaryLookup], earlier: Mapping[Node, Column]) -> None:
        super().__init__(table, Store(), lookups)
        self.earlier = earlier
        self.summaries: dict[str, SummaryLookup] = {}

    def rewrite_as_row_wise(self, node: Node) -> Node:
        return make_column_node(self.earlier[node].name) if node in self.earlier else super().rewrite_as_row_wise(node)

    def add_summary_column(self, call: Node) -> Node:
        """Register the fitted lookup of `call` as a hidden column without values, and return a node that names it."""
        name = f"\0{len(self.scratch_table.columns)}"
        column = replace(self.lookups[call].value, key=make_column_key(name))
        self.summaries[column.key] = self.lookups[call]
        self.scratch_table = replace(self.scratch_table, columns=[*self.scratch_table.columns, column])
        return Node("name", name, source=call.source)


def _look_up_group_values(lookup: SummaryLookup, batch: ColumnBatch) -> Values:
    """Return the value in `lookup` for the group of each row of `batch`, or a missing value for an unknown group."""
    lookup_batch = lookup.block.load([column.key for column in (*lookup.keys, lookup.value)])
    values = lookup_batch[lookup.value.key]
    if not lookup.keys:
        return np.broadcast_to(values[0], len(batch[ROW_NUMBER_KEY]))
    return gather_values(
        values, match_key_rows(build_key_frame(batch, lookup.keys), build_key_frame(lookup_batch, lookup.keys))
    )


def repeat_derivations(
    fitted_table: Table, new_table: Table, requested_columns: Iterable[Column], is_time_series: bool = True
) -> Table:
    """Return `new_table` with `requested_columns` derived as in `fitted_table`, using the fitted summaries.

    A column that `new_table` has as data is kept. Unless `is_time_series`, lags and ranks must be supplied as data.
    """
    settings = new_table.settings
    if is_time_series and not settings.time:
        settings = settings.model_copy(
            update={"time": fitted_table.settings.time, "entity": fitted_table.settings.entity}
        )
    deriver = ColumnDeriver(replace(new_table, settings=settings), Store())
    derived_keys = set()

    def ensure_column(column: Column) -> bool:
        """Derive `column` and its sources if necessary, and return whether the column is now available."""
        tree = fitted_table.derived.get(column.key)
        supplied_column = deriver.table.find_column(column.name)
        if column.source_file and not supplied_column:
            raise ConfigError(
                f"{quote_value(column.name)} was joined from {column.source_file}. "
                "Give these rows its value, or the same `join`."
            )
        if (
            tree is None
            or column.key in derived_keys
            or (supplied_column and supplied_column.key not in new_table.derived)
        ):
            return supplied_column is not None
        uses_other_rows = any(node.is_call(*SHIFT_FUNCTIONS, "rank") for node in tree.walk())
        if supplied_column and uses_other_rows:
            return True
        if uses_other_rows and not is_time_series:
            raise ConfigError(f"{quote_value(column.name)} depends on other rows, so give its own value.")
        sources = [source for name in _get_required_names(tree) if (source := fitted_table.find_column(name))]
        if absent_names := [source.name for source in sources if not ensure_column(source)]:
            if supplied_column:
                return True
            raise ConfigError(
                f"give a value for {quote_value(column.name)}, or for {quote_value(absent_names[0])}, "
                "which it is derived from."
            )
        table = deriver.table
        deriver.table = replace(
            table, columns=[existing for existing in table.columns if existing is not supplied_column]
        )
        deriver.lookups = dict(fitted_table.lookups[column.key])
        deriver.add_column(column.name, tree)
        derived_keys.add(column.key)
        return True

    for column in requested_columns:
        ensure_column(column)
    return replace(deriver.table, settings=new_table.settings)


def _get_required_names(node: Node) -> list[str]:
    """Return the column names needed to evaluate `node`. A summary needs only its keys, as its values are known."""
    if node.kind == "keyword" and node.value == "by":
        return [item.value for item in node.args[0].walk() if item.kind in ("name", "text")]
    arguments = [arg for arg in node.args if arg.kind == "keyword" or not is_summary_call(node)]
    return [node.value] if node.kind == "name" else [name for arg in arguments for name in _get_required_names(arg)]
