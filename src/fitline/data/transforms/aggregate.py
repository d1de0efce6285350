"""The `aggregate` transform, which reduces a table to one row per group."""

from dataclasses import replace

import numpy as np

from fitline.config.column_names import make_column_key
from fitline.config.dataset import Aggregate
from fitline.config.formula.syntax import Node, parse_expression
from fitline.data.lineage import AGGREGATE_FILE_NAME, Lineage
from fitline.data.quality.regional_aggregates import check_regional_aggregates_before_grouping
from fitline.data.quality.sentinel_values import check_sentinels_in_expressions
from fitline.data.store import ROW_NUMBER_KEY, Block, Store
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, Table
from fitline.data.transforms.columns import append_column_values, get_key_values, group_rows, recompute_levels
from fitline.data.transforms.derive import ColumnDeriver, DerivationVerifier, compute_lineage, is_summary_call
from fitline.data.transforms.functions import summarize_by_group
from fitline.errors import ConfigError, DataError, prefix_config_path, quote_value


def aggregate_table(table: Table, spec: Aggregate, verifier: DerivationVerifier, store: Store) -> Table:
    """Return one row per combination of `spec.by`, with the verified `spec.columns`. Drop rows that lack a key."""
    with prefix_config_path("by"):
        keys = list(
            {column.key: column for column in (table.get_column(name).require_usable() for name in spec.by)}.values()
        )
    check_regional_aggregates_before_grouping(table, keys)
    check_sentinels_in_expressions(table, spec.columns.values())
    distinct_keys, group_codes = group_rows(table, keys)
    if not distinct_keys.height:
        raise DataError("no row has a value for every column of `by`.")
    batch = {ROW_NUMBER_KEY: np.arange(1.0, distinct_keys.height + 1)} | {
        key.key: get_key_values(distinct_keys, key) for key in keys
    }
    for key in keys:
        if key.has_offsets:
            batch[key.key + LOCAL_TIME_SUFFIX] = summarize_by_group(
                "min", table.load_local_times(key), group_codes, distinct_keys.height
            )
    ungrouped_count = group_codes.null_count()
    reason = f"with no value for {' or '.join(key.name for key in keys)}"
    dropped_counts = {reason: ungrouped_count} if ungrouped_count else {}
    result = replace(
        table,
        columns=[],
        blocks=[Block([AGGREGATE_FILE_NAME], distinct_keys.height, store.write_batch(store.generate_name(), batch))],
        dropped_counts=table.dropped_counts | dropped_counts,
        derived={},
        lookups={},
    )
    result = replace(result, columns=[recompute_levels(key, result) for key in keys])
    key_table = result

    def replace_summaries(node: Node, deriver: ColumnDeriver) -> Node:
        """Return `node` with each summary call replaced by a hidden column of its per-group values."""
        if node.kind == "name" and table.find_column(node.value) and not deriver.table.find_column(node.value):
            raise ConfigError(
                f"{quote_value(node.value)} has many values in a group. Summarise it, as in mean({node.source})."
            )
        if not is_summary_call(node):
            return replace(node, args=tuple(replace_summaries(arg, deriver) for arg in node.args))
        if any(arg.kind == "keyword" for arg in node.args):
            raise ConfigError(f"the groups are those of `by`, so {quote_value(node.source)} takes none of its own.")
        row_deriver = ColumnDeriver(table, Store())
        dtype, values = row_deriver.evaluate_summary_argument(node)
        summary = summarize_by_group(node.value, values, group_codes, distinct_keys.height)
        lineage = Lineage.combine(compute_lineage(arg, table) for arg in node.args).apply_aggregation(table.blocks)
        column = Column(make_column_key(f"\0\0{len(deriver.table.columns)}"), node.source, dtype, lineage=lineage)
        column = replace(
            column,
            discrepancy=verifier.verify_aggregate(
                table, node, row_deriver.get_subexpression_values, summary, key_table
            ),
        )
        deriver.table = append_column_values(deriver.table, column, summary, Store())
        return Node("name", column.key[1:], source=node.source)

    for name, text in spec.columns.items():
        with prefix_config_path("columns", name):
            deriver = ColumnDeriver(result, store)
            deriver.add_verified_column(name, replace_summaries(parse_expression(text), deriver), verifier)
            (block,) = deriver.table.blocks
            visible_chunks = [chunk for chunk in block.chunks if not any("\0" in key for key in chunk.keys)]
            result = replace(
                result,
                columns=[*result.columns, deriver.table.columns[-1]],
                blocks=[replace(block, chunks=visible_chunks)],
            )
    return result
