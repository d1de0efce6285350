"""Normalize the levels of text columns: spelling variants of one level, and a bare NA."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from fitline.data.parsing.column_statistics import BOOLEAN_VALUES
from fitline.data.parsing.level_names import ENCODING_ADVICE, find_encoding_mismatch
from fitline.data.store import Block, ColumnBatch, Store
from fitline.data.table import Column, Table, normalize_spelling
from fitline.data.transforms.columns import append_columns
from fitline.errors import format_list, quote_value

_MIN_WORD_LENGTH = 3  # In shorter texts, such as Aa or mW, letter case often has a meaning.
_MAX_NOTED_VARIANTS = 3
# Among these levels, NA may mean North America.
_CONTINENT = re.compile("(?i)europe|asia|africa|oceania")


def normalize_levels(table: Table, typed_keys: Collection[str], store: Store) -> Table:
    """Return `table` with one spelling for each level, and with NA as a missing value where it is not a code.

    A column that is ambiguous in either respect gets a `problem`. Columns in `typed_keys` keep their spellings.
    """
    for column in table.columns:
        if column.bare_na_problem and not column.problem:
            table = _resolve_bare_na(table, column, store)
    for column in table.columns:
        if column.levels and not column.problem and column.key not in typed_keys:
            table = _merge_spelling_variants(table, column, store)
    return table


def _resolve_bare_na(table: Table, column: Column, store: Store) -> Table:
    """Return `table` with the level NA of `column` kept, flagged as a problem, or converted to a missing value.

    NA is a code among two-letter codes (Namibia), ambiguous among abbreviations (EMEA), and otherwise missing.
    """
    levels = column.levels or table.load_block(table.blocks[0], [column])[column.key].drop_nulls().unique().to_list()
    other_levels = [level for level in levels if level != "NA"]

    def is_majority_match(pattern: str) -> bool:
        codes = [
            level for level in other_levels if re.fullmatch(pattern, level) and level.lower() not in BOOLEAN_VALUES
        ]
        return 2 * len(codes) > len(other_levels)

    if is_majority_match("[A-Z]{2}"):
        return table
    if is_majority_match("[A-Z]{2,5}|[A-Z][a-z]") or any(map(_CONTINENT.fullmatch, other_levels)):
        return _replace_column(table, replace(column, problem=column.bare_na_problem))
    table = replace(table, notes=[*table.notes, f"NA in {quote_value(column.name)} was read as a missing value."])
    return _replace_levels(table, column, {"NA": None}, store)


def _merge_spelling_variants(table: Table, column: Column, store: Store) -> Table:
    """Return `table` with levels that differ only in case, spacing or a final period merged into the most frequent.

    If the variants look like codes or differ in encoding, the column gets a `problem` instead.
    """
    levels = column.levels or []
    file = table.blocks[0].first_file
    if len(table.checksums) > 1 and (mismatch := find_encoding_mismatch(levels, levels)):
        advice = f"{ENCODING_ADVICE} If the files differ in encoding, save all as UTF-8."
        return _replace_column(table, replace(column, problem=_format_variants_error(file, column, mismatch, advice)))
    levels_by_spelling = defaultdict(list)
    for level in levels:
        levels_by_spelling[normalize_spelling(level)].append(level)
    variant_groups = [variants for variants in levels_by_spelling.values() if len(variants) > 1]
    if not variant_groups:
        return table
    if codes := next((variants for variants in variant_groups if not all(map(_is_phrase, variants))), None):
        advice = "Spell them alike or, if they really differ, give the column the type `text` under `types`."
        return _replace_column(table, replace(column, problem=_format_variants_error(file, column, codes, advice)))
    counts = Counter[str]()
    for block in table.blocks:
        counts.update(dict(table.load_block(block, [column])[column.key].alias("level").value_counts().iter_rows()))
    replacements: dict[str, str] = {}
    for variants in variant_groups:
        most_frequent = max(variants, key=counts.__getitem__)
        replacements |= {variant: most_frequent for variant in variants if variant != most_frequent}
    note = (
        f"Values of {quote_value(column.name)} that differ only in letter case, spacing or a final period were merged."
    )
    examples = format_list(
        (f"{quote_value(old)} as {quote_value(new)}" for old, new in replacements.items()), _MAX_NOTED_VARIANTS
    )
    console_note = (
        f"Read {examples}. To keep them apart, give {quote_value(column.name)} the type `text` under `types`."
    )
    table = replace(table, notes=[*table.notes, note], console_notes=[*table.console_notes, console_note])
    return _replace_levels(table, column, replacements, store)


def _is_phrase(level: str) -> bool:
    """Return whether `level` is ordinary words, as opposed to a code such as Aa, AaBb or x7Kq."""
    words = [word for word in re.findall(r"[^\W_]+", level) if word.isalpha()]
    has_ordinary_case = all(word in (word.lower(), word.upper(), word.capitalize()) for word in words)
    contrasts_cases = len(set(words)) > len({word.lower() for word in words})  # as the genotype Adh/adh does
    return (
        has_ordinary_case
        and not contrasts_cases
        and any(len(word) >= _MIN_WORD_LENGTH or word.lower() == "no" for word in words)
    )


def _format_variants_error(file: str, column: Column, variants: Collection[str], advice: str) -> str:
    """Return an error message that quotes the first two `variants` of a level, followed by `advice`."""
    first, second, *_ = variants
    return (
        f"{file}: column {quote_value(column.name)} has both {quote_value(first)} and {quote_value(second)}. {advice}"
    )


def _replace_levels(table: Table, column: Column, replacements: Mapping[str, str | None], store: Store) -> Table:
    """Return `table` with the values of `column` mapped by `replacements`, where None means missing."""

    def replace_in_block(block: Block, _: slice) -> ColumnBatch:
        values: pl.Series = table.load_block(block, [column])[column.key]
        return {column.key: values.replace(dict(replacements))}

    order = column.level_order and [level for level in column.level_order if level not in replacements]
    rewritten = append_columns(table, [replace(column, level_order=order)], replace_in_block, store)
    return _replace_column(replace(table, blocks=rewritten.blocks), rewritten.columns[-1])


def _replace_column(table: Table, column: Column) -> Table:
    """Return `table` with `column` in place of the column that has the same key."""
    return replace(table, columns=[column if other.key == column.key else other for other in table.columns])
