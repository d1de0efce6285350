"""Turn a dataset's partitions into the table to fit, through `longer`, `join`, `derive`, `filter` and `aggregate`."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fitline import limits
from fitline.config.column_names import make_column_key
from fitline.config.dataset import ReadOptions
from fitline.config.formula.syntax import SHIFT_FUNCTIONS, parse_expression
from fitline.data.expressions import Expression, bind_condition
from fitline.data.lineage import Lineage
from fitline.data.parsing.numbers import describe_unit_conflict
from fitline.data.store import Block, ColumnBatch, Store, select_batch_rows
from fitline.data.table import Column, Table
from fitline.data.transforms.aggregate import aggregate_table
from fitline.data.transforms.columns import recompute_levels
from fitline.data.transforms.derive import DerivationVerifier, derive_columns
from fitline.data.transforms.join import join_tables
from fitline.data.transforms.levels import normalize_levels
from fitline.data.transforms.longer import pivot_longer
from fitline.data.transforms.panel import check_unique_entity_times, get_time_column
from fitline.errors import DataError, prefix_config_path, quote_value
from fitline.parallel import map_in_order
from fitline.results.dataset import PreparationStage

_MAX_CATEGORY_LEVELS = 30  # Text with more levels may identify individuals.


def clean_table(
    partitions: Sequence[Table], store: Store, joined_tables: Mapping[str, Table], verifier: DerivationVerifier
) -> Table:
    """Concatenate `partitions`, normalize their levels and apply the transforms in the first partition's settings.

    `joined_tables` holds the datasets that `join` refers to, by name.
    """
    table = _concatenate_partitions(partitions)
    settings = table.settings
    values_to_key = make_column_key(settings.longer.values_to) if settings.longer else None
    missing_by_column = {
        name: values
        for name, values in settings.missing_values_by_column.items()
        if make_column_key(name) != values_to_key
    }
    check_config_columns_exist(table, settings.model_copy(update={"missing": missing_by_column}), "types", "missing")
    keys_with_missing_list = {table.get_column(name).key for name in missing_by_column}
    typed_keys = {table.get_column(name).key for name in table.settings.types}
    table = normalize_levels(table, typed_keys, store)
    columns = [
        replace(column, skip_sentinel_check=True) if column.key in keys_with_missing_list else column
        for column in table.columns
    ]
    # Two datasets that read the same data get the same source identifiers.
    source_identity = table.blocks[0].first_file, table.checksums, settings.model_dump(include={"sheet", "simulate"})
    digest = hashlib.sha256(repr(source_identity).encode()).hexdigest()
    columns = [replace(column, lineage=Lineage.from_source(digest + column.key)) for column in columns]
    return _apply_transforms(replace(table, columns=columns), store, joined_tables, verifier)


def derive_table_from_parent(
    parent: Table, settings: ReadOptions, store: Store, joined_tables: Mapping[str, Table], verifier: DerivationVerifier
) -> Table:
    """Apply the transforms in `settings` to the already cleaned table `parent`, for a dataset with `from`.

    `label`, `entity` and `time` are inherited if they are unset, unless `aggregate` or `longer` reshapes the rows.
    """
    inheritable_keys = () if settings.aggregate or settings.longer else ("label", "entity", "time")
    inherited = {
        key: getattr(parent.settings, key)
        for key in ("dates", "keep_blocs", *inheritable_keys)
        if not getattr(settings, key)
    }
    table = replace(parent, settings=settings.model_copy(update=inherited), rows_read=parent.row_count)
    table = replace(table, has_default_label=parent.has_default_label and not settings.label)
    return _apply_transforms(
        replace(table, dropped_counts={}, notes=[], alerts=[], console_notes=[], stages=[]),
        store,
        joined_tables,
        verifier,
    )


def _apply_transforms(
    table: Table, store: Store, joined_tables: Mapping[str, Table], verifier: DerivationVerifier
) -> Table:
    """Apply the configured transforms in order, record their stages, and validate `label`, `entity` and `time`."""
    settings = table.settings

    def run_stage(name: str, transform: Callable[..., Table], *arguments: object) -> Table:
        with prefix_config_path(name.partition(" ")[0]):
            result = transform(table, *arguments, store)
        return replace(result, stages=[*table.stages, PreparationStage(name, table.row_count, result.row_count)])

    if settings.longer:
        table = run_stage("longer", pivot_longer, settings.longer)
    for spec in settings.join:
        table = run_stage(f"join {spec.dataset}", join_tables, joined_tables[spec.dataset], spec)
    if settings.derive:
        table = run_stage("derive", derive_columns, settings.derive, verifier)
    if settings.filter is not None:
        table = run_stage("filter", _apply_filter, settings.filter)
    is_panel_validated = any(
        node.is_call(*SHIFT_FUNCTIONS) for text in settings.derive.values() for node in parse_expression(text).walk()
    )
    if settings.aggregate:
        for key, names in (("time", [settings.time] if settings.time else []), ("entity", settings.entity)):
            with prefix_config_path(key):
                for name in names:
                    table.get_column(name)
        table = run_stage("aggregate", aggregate_table, settings.aggregate, verifier)
        is_panel_validated = False
        table = replace(table, settings=_get_aggregated_settings(table, settings), has_default_label=not settings.label)
    check_config_columns_exist(table, table.settings, "label", "entity")
    if table.settings.time is not None:
        get_time_column(table)
        if table.settings.entity and not is_panel_validated:
            check_unique_entity_times(table)
    return table


def _get_aggregated_settings(table: Table, settings: ReadOptions) -> ReadOptions:
    """Return settings for the aggregated `table`: no filter, and `time` and `entity` only if their columns remain."""
    assert settings.aggregate
    has_time = settings.time and table.find_column(settings.time)
    has_entity = all(map(table.find_column, settings.entity))
    changes = {"time": settings.time if has_time else None, "entity": settings.entity if has_entity else []}
    return settings.model_copy(update=changes | {"filter": None, "label": settings.label or settings.aggregate.by})


def check_config_columns_exist(table: Table, settings: ReadOptions, *config_keys: str) -> None:
    """Raise ConfigError if one of the `config_keys` of `settings` names a column that `table` lacks."""
    for key in config_keys:
        with prefix_config_path(key):
            for name in settings.missing_values_by_column if key == "missing" else getattr(settings, key):
                table.get_column(name)


def evaluate_filter(
    condition: Expression,
    table: Table,
    batch: ColumnBatch,
    dropped_counts: Counter[str],
    count_rows: Callable[[np.ndarray], Any] = np.count_nonzero,
) -> np.ndarray:
    """Return a mask of the rows of `batch` where `condition` is true.

    The other rows are counted by `count_rows(mask)` and added to `dropped_counts` under their reason.
    """
    values = condition(batch)
    filter_name = _get_public_filter_name(condition, table)
    dropped_counts[f"outside the filter {filter_name}"] += int(count_rows(values == 0))
    dropped_counts[f"with a gap in the filter {filter_name}"] += int(count_rows(np.isnan(values)))
    return values == 1


def _get_public_filter_name(condition: Expression, table: Table) -> str:
    """Return the filter as the report quotes it: only its columns, if it lists values of an identifier."""
    entity_columns = list(map(table.find_column, table.settings.entity))
    label_columns = [] if table.has_default_label else list(map(table.find_column, table.settings.label))

    def is_identifier(column: Column | None) -> bool:
        if column is None or column in label_columns:
            return False
        has_many_levels = column.levels is None or len(column.levels) > min(_MAX_CATEGORY_LEVELS, table.row_count / 2)
        return column in entity_columns or (column.dtype == "text" and has_many_levels)

    comparisons = (node for node in condition.tree.walk() if node.is_operator("==", "!=", "in"))
    if any(is_identifier(table.find_column(name)) for node in comparisons for name in node.collect_names()):
        return "on " + ", ".join(f"`{column.name.replace('`', '')}`" for column in condition.columns)
    return f"`{condition.source.replace('`', '')}`"


def _apply_filter(table: Table, filter_text: str, store: Store) -> Table:
    """Return the rows of `table` that satisfy `filter_text`. Raise DataError if there are none."""
    condition = bind_condition(filter_text, table)

    def filter_block(indexed_block: tuple[int, Block]) -> tuple[Block, Counter[str]]:
        block_index, block = indexed_block
        dropped: Counter[str] = Counter()
        batch = table.load_block(block, table.columns)
        kept_indices = np.flatnonzero(evaluate_filter(condition, table, batch, dropped))
        if len(kept_indices) < block.row_count:
            block = Block(
                block.files,
                len(kept_indices),
                store.write_batch(f"kept-{block_index}", select_batch_rows(batch, kept_indices)),
            )
        return block, dropped

    results = list(map_in_order("filtering", filter_block, list(enumerate(table.blocks))))
    blocks = [block for block, _ in results if block.row_count]
    if not blocks:
        raise DataError(f"none of the {table.row_count:,} rows passes {quote_value(condition.source)}.")
    dropped = sum((counts for _, counts in results), Counter(table.dropped_counts))
    filtered_table = replace(table, blocks=blocks, dropped_counts=dict(dropped))
    return replace(
        filtered_table,
        columns=[recompute_levels(column, filtered_table) if column.levels else column for column in table.columns],
    )


def _concatenate_partitions(partitions: Sequence[Table]) -> Table:
    """Return one table with the blocks of all `partitions` and the union of their columns."""
    columns: dict[str, Column] = {}
    for partition in partitions:
        for column in partition.columns:
            existing = columns.get(column.key)
            columns[column.key] = _merge_column_metadata(existing, column, partition) if existing else column
    return Table(
        list(columns.values()),
        [block for partition in partitions for block in partition.blocks],
        partitions[0].settings,
        sum(partition.rows_read for partition in partitions),
        dict(sum((Counter(partition.dropped_counts) for partition in partitions), Counter())),
        list(dict.fromkeys(note for partition in partitions for note in partition.notes)),
        [alert for partition in partitions for alert in partition.alerts],
        {file: checksum for partition in partitions for file, checksum in partition.checksums.items()},
    )


def _merge_column_metadata(earlier: Column, later: Column, later_partition: Table) -> Column:
    """Combine the metadata of one column from two partitions. Conflicting dtypes or units set its `problem`."""
    if earlier.problem or later.is_empty:
        return earlier
    if later.problem or earlier.is_empty:
        return later
    if earlier.dtype != later.dtype:
        problem = (
            f"column {quote_value(later.name)} holds {later.dtype} values "
            f"from {later_partition.blocks[0].first_file} on, "
            f"but {earlier.dtype} values in earlier files. Correct it, or set its type under `types`."
        )
        return replace(earlier, problem=problem)
    if conflict := describe_unit_conflict(
        later.name, {earlier.unit: "earlier files", later.unit: later_partition.blocks[0].first_file}
    ):
        return replace(earlier, problem=conflict)
    earlier = replace(
        earlier,
        has_offsets=earlier.has_offsets or later.has_offsets,
        has_time_zone=earlier.has_time_zone or later.has_time_zone,
        bare_na_problem=earlier.bare_na_problem or later.bare_na_problem,
    )
    if earlier.levels is None or later.levels is None:
        return replace(earlier, levels=None)
    levels = sorted({*earlier.levels, *later.levels})
    return replace(earlier, levels=levels if len(levels) <= limits.MAX_COEFFICIENTS else None)
