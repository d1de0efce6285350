"""The `join` transform: a left join in which each row has at most one match."""

import difflib
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fitline.config.dataset import Join
from fitline.data.parsing.level_names import ENCODING_ADVICE, find_accent_mismatch
from fitline.data.parsing.numbers import is_ascii
from fitline.data.parsing.periods import Resolution, get_period_starts
from fitline.data.store import Block, ColumnBatch, Store
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, Table
from fitline.data.times import Times, convert_to_common_clock, parse_times
from fitline.data.transforms.columns import (
    append_column_values,
    append_columns,
    format_key,
    gather_values,
    group_rows,
    make_new_column,
    match_key_rows,
)
from fitline.errors import ConfigError, DataError, format_count, prefix_config_path, quote_value

_MAX_EXAMPLE_KEYS = 5
_MAX_COMPARED_KEYS = 5000
_MAX_COMPARED_CHARACTERS = 100  # Per key, since difflib takes quadratic time.
_MIN_SUGGESTION_SIMILARITY = 0.5  # The difflib ratio from which a key is suggested as the nearest.
# For each resolution, an expression of a date column that is constant within a period.
_PERIOD_EXPRESSIONS = frozendict(
    {
        Resolution.DAY: "floor({0})",
        Resolution.WEEK: "floor(({0} + 3) / 7)",
        Resolution.MONTH: "year({0}) * 12 + month({0})",
        Resolution.QUARTER: "year({0}) * 4 + floor((month({0}) - 1) / 3)",
        Resolution.YEAR: "year({0})",
    }
)


def join_tables(table: Table, right_table: Table, spec: Join, store: Store) -> Table:
    """Return `table` with the columns of `right_table`, matched on the keys of `spec`.

    Unmatched rows get missing values and an alert. Raise DataError if they are more than half of the rows.
    """
    with prefix_config_path("by"):
        left_key_columns, right_key_columns = _get_key_columns(table, right_table, spec)
        aligned = align_time_keys(table, right_table, left_key_columns, right_key_columns, spec.dataset)
    left_keys, left_groups = group_rows(aligned.left, aligned.left_keys)
    right_keys, right_groups = group_rows(aligned.right, aligned.right_keys)
    right_rows = _find_right_row_indices(aligned, right_keys, right_groups, spec.dataset)
    # Ignore letter case, unless it distinguishes two keys of the right table.
    ignore_case = not _lowercase_keys(right_keys).is_duplicated().any()
    matches = match_key_rows(*((_lowercase_keys(keys) if ignore_case else keys) for keys in (left_keys, right_keys)))
    matched_rows = right_rows.gather(matches).gather(left_groups)
    table = replace(table, notes=[*table.notes, *aligned.notes])
    if matched_rows.null_count():
        _check_accent_mismatch(left_keys.filter(matches.is_null()), left_keys, right_keys, spec.dataset)
        alert = (
            f"{matched_rows.null_count():,} of {format_count(table.row_count, 'row')} have no match in {spec.dataset}."
        )
        detail = _describe_unmatched_keys(left_keys, left_groups, right_keys, matches, aligned.left_keys)
        if 2 * matched_rows.null_count() > table.row_count:
            raise DataError(
                f"{alert} {detail} Check `by` or, if those rows are not wanted, filter them and use `from`."
            )
        table = replace(table, alerts=[*table.alerts, alert], console_notes=[*table.console_notes, detail])
    return _append_matched_columns(table, right_table, right_key_columns, matched_rows, spec.dataset, store)


def _append_matched_columns(
    table: Table,
    right_table: Table,
    right_key_columns: list[Column],
    matched_rows: pl.Series,
    right_name: str,
    store: Store,
) -> Table:
    """Return `table` with the non-key columns of `right_table`, taken from each row's index in `matched_rows`.

    A column whose name is already used is prefixed with `right_name`.
    """
    columns = []
    values_by_key = {}
    for column in right_table.columns:
        if column in right_key_columns or column.is_empty:
            continue
        name = f"{right_name}.{column.name}" if table.find_column(column.name) else column.name
        renamed = make_new_column(table, name, column.dtype)
        source_file = column.source_file or right_table.blocks[0].first_file
        lineage = column.lineage.apply_join()
        columns.append(replace(column, key=renamed.key, name=renamed.name, source_file=source_file, lineage=lineage))
        values_by_key[renamed.key] = right_table.load_column(column)
        if column.has_offsets:
            values_by_key[renamed.key + LOCAL_TIME_SUFFIX] = right_table.load_local_times(column)

    def gather_block_values(_: Block, row_slice: slice) -> ColumnBatch:
        return {key: gather_values(values, matched_rows[row_slice]) for key, values in values_by_key.items()}

    joined_table = append_columns(table, columns, gather_block_values, store)
    return replace(joined_table, checksums=table.checksums | right_table.checksums)


def _check_accent_mismatch(
    unmatched_keys: pl.DataFrame, left_keys: pl.DataFrame, right_keys: pl.DataFrame, dataset_name: str
) -> None:
    """Raise DataError if an unmatched left key equals an unused right key when accents are ignored."""
    for unmatched, left, right in zip(unmatched_keys, left_keys, right_keys, strict=True):
        if left.dtype != pl.String:
            continue
        only_left = unmatched.filter(~unmatched.is_in(right.implode())).unique(maintain_order=True)
        only_right = right.filter(~right.is_in(left.implode())).unique(maintain_order=True)
        if is_ascii(only_left) and is_ascii(only_right):
            continue
        if mismatch := find_accent_mismatch(only_left, only_right):
            raise DataError(
                f"the key {quote_value(mismatch[0])} matches {quote_value(mismatch[1])} in {dataset_name} "
                f"only if accents are ignored. {ENCODING_ADVICE} "
                "Otherwise spell them alike or, if they differ, `filter` the latter out."
            )


def _describe_unmatched_keys(
    left_keys: pl.DataFrame, left_groups: pl.Series, right_keys: pl.DataFrame, matches: pl.Series, columns: list[Column]
) -> str:
    """Return a sentence with the unmatched keys that have the most rows."""
    row_counts = np.bincount(left_groups.drop_nulls().to_numpy(), minlength=left_keys.height)
    row_counts *= matches.is_null().to_numpy()
    indices = [
        index for index in np.argsort(-row_counts, kind="stable")[:_MAX_EXAMPLE_KEYS].tolist() if row_counts[index]
    ]
    if not indices:
        return "The unmatched rows lack a key."
    unused_keys = right_keys.filter(~pl.Series(np.isin(np.arange(right_keys.height), matches.drop_nulls())))
    examples = "; ".join(
        _format_key_with_suggestion(left_keys.row(index), columns, right_keys, unused_keys) for index in indices
    )
    return f"The unmatched rows have {format_count(matches.null_count(), 'key')}, such as {examples}."


def _get_key_columns(table: Table, right_table: Table, spec: Join) -> tuple[list[Column], list[Column]]:
    """Return the key columns of the left table and of the right table, paired by position."""
    left_key_columns = [table.get_column(name).require_usable() for name, _ in spec.column_pairs]
    try:
        right_key_columns = [right_table.get_column(name).require_usable() for _, name in spec.column_pairs]
    except ConfigError as error:
        raise ConfigError(
            f"in {spec.dataset}: {error.message} Where the names differ, write {{ours: theirs}}."
        ) from None
    if any(len({column.key for column in side}) < len(side) for side in (left_key_columns, right_key_columns)):
        raise ConfigError("a column is listed twice.")
    return left_key_columns, right_key_columns


def _find_right_row_indices(
    aligned: AlignedKeys, distinct_keys: pl.DataFrame, group_codes: pl.Series, right_name: str
) -> pl.Series:
    """Return the right table's row index for each of `distinct_keys`. Raise DataError if a key occurs twice."""
    if group_codes.count() > distinct_keys.height:
        group = group_codes.filter(group_codes.is_duplicated()).drop_nulls()[0]
        first, second, *_ = (group_codes == group).arg_true()
        key = quote_value(format_key(distinct_keys.row(group), aligned.right_keys))
        advice = aligned.aggregation_advice or "Add to `by`, or `aggregate` that dataset."
        raise DataError(
            f"{right_name} has {key} in both {aligned.right.format_row_location(first)} "
            f"and {aligned.right.format_row_location(second)}, "
            f"so a row would match twice. {advice}"
        )
    return group_codes.arg_sort(nulls_last=True).head(distinct_keys.height)


def _lowercase_keys(keys: pl.DataFrame) -> pl.DataFrame:
    return keys.with_columns(pl.col(pl.String).str.to_lowercase())


def _format_key_with_suggestion(
    key: tuple[object, ...], columns: list[Column], right_keys: pl.DataFrame, unused_keys: pl.DataFrame
) -> str:
    """Return the unmatched `key` as quoted text, with the most similar spelling among `unused_keys`, if any."""
    for value, spellings, unused_spellings in zip(key, right_keys, unused_keys, strict=True):
        if isinstance(value, str) and value not in spellings:
            options = {
                option.lower(): option
                for option in unused_spellings.unique(maintain_order=True).head(_MAX_COMPARED_KEYS)
            }
            if nearest := difflib.get_close_matches(
                value[:_MAX_COMPARED_CHARACTERS].lower(), options, 1, _MIN_SUGGESTION_SIMILARITY
            ):
                return f"{quote_value(format_key(key, columns))} (nearest: {quote_value(options[nearest[0]])})"
    return quote_value(format_key(key, columns))


@dataclass
class AlignedKeys:
    """The two tables of a join, with a temporary column for each key that had to be converted."""

    left: Table
    right: Table
    left_keys: list[Column]
    right_keys: list[Column]
    notes: list[str] = field(default_factory=list)
    aggregation_advice: str | None = None  # Shown if a left period contains several right rows.


def align_time_keys(
    left: Table, right: Table, left_keys: list[Column], right_keys: list[Column], right_name: str
) -> AlignedKeys:
    """Return keys under which a time matches the period that contains it. Raise DataError if key types conflict."""
    aligned = AlignedKeys(left, right, list(left_keys), list(right_keys))
    for index, (left_key, right_key) in enumerate(zip(left_keys, right_keys, strict=True)):
        if left_key.dtype != right_key.dtype or left_key.dtype == "date":
            _align_key_pair(aligned, index, right_name)
    return aligned


def _align_key_pair(aligned: AlignedKeys, index: int, right_name: str) -> None:
    """Replace the key pair at `index` of `aligned` by period starts at the coarser of their two resolutions."""
    left_key = aligned.left_keys[index]
    right_key = aligned.right_keys[index]
    left_times = _load_times(aligned.left, left_key)
    right_times = _load_times(aligned.right, right_key)
    if left_times is None or right_times is None:
        raise DataError(
            f"{quote_value(left_key.name)} has the type {left_key.dtype}, "
            f"but {quote_value(right_key.name)} in {right_name} has {right_key.dtype}. "
            "Give both the same type under `types`. To match dates, write weeks as 2020-W37."
        )
    left_days, right_days = convert_to_common_clock(left_times, right_times)
    resolution = max(left_times.resolution, right_times.resolution)
    aligned.left, aligned.left_keys[index] = _append_period_key(aligned.left, left_key, left_days, resolution)
    aligned.right, aligned.right_keys[index] = _append_period_key(aligned.right, right_key, right_days, resolution)
    subject = f"In the join of {right_name}, {quote_value(left_key.name)} was matched"
    if left_times.resolution != right_times.resolution:
        aligned.notes.append(f"{subject} by {resolution.noun}.")
    if left_key.has_time_zone != right_key.has_time_zone:
        aligned.notes.append(f"{subject} by the time as written, since only one side has a time zone.")
    if right_times.resolution < left_times.resolution:
        aligned.aggregation_advice = _format_aggregation_advice(left_key, right_key, resolution)


def _load_times(table: Table, column: Column) -> Times | None:
    """Return the values of `column` as time intervals, or None unless they are dates or period codes."""
    return (
        None
        if column.dtype == "text"
        else parse_times(column, table.load_column(column), table.load_local_times(column))
    )


def _append_period_key(table: Table, column: Column, days: np.ndarray, resolution: Resolution) -> tuple[Table, Column]:
    """Return `table` with a temporary column of the period starts of `days`, and that column."""
    key = replace(column, key=f"{column.key}\0aligned", dtype="date", has_offsets=False)
    return append_column_values(table, key, get_period_starts(days, resolution), Store()), key


def _format_aggregation_advice(left_key: Column, right_key: Column, resolution: Resolution) -> str:
    """Return instructions for aggregating the right dataset to the `resolution` of the left key."""
    unit = resolution.noun
    advice = f"Each {quote_value(left_key.name)} is a whole {unit}, so `aggregate` that dataset to {unit}s"
    if right_key.dtype != "date" or not right_key.name.isidentifier():
        return f"{advice}."
    name = right_key.name
    return (
        f'{advice}: give it `derive: {{interval: "{_PERIOD_EXPRESSIONS[resolution].format(name)}"}}` and '
        f"`aggregate: {{by: interval, columns: {{{name}: mean({name}), COLUMN: mean(COLUMN)}}}}`. "
        "To match identical dates only, give both keys the type `text` under `types`."
    )
