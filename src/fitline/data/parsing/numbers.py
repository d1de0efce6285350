"""Parse formatted numbers: either decimal mark, thousands separators, and a unit or currency sign."""

import re
from collections.abc import Mapping

import numpy as np
import polars as pl

from fitline.errors import quote_value

NUMERIC_CELL_MARKER = "\ue002"  # Prefixes a cell that a workbook stores as a number, in a column that also has text.
_ASCII_EQUIVALENTS = frozendict(
    zip("０１２３４５６７８９．，－−–’\u202f\u2009\xa0", "0123456789.,---'   ", strict=True)
)
# Ł and Ј are the byte of £ in code pages that may be detected for a file with no other non-ASCII character.
_AFFIX = r"^[-+(]*([A-Z]{0,2}\$|[€£¥₹ŁЈ]|USD|EUR|GBP|CHF) ?[-0-9.]|^[-+]?[0-9.,' ]*[0-9] ?([^0-9\s.,)][^0-9]{0,11})$"
# Dropping these cannot turn a category into a number, as dropping the letter of "1A" would.
SAFE_AFFIXES = frozenset("$€£¥₹%ŁЈ")
_DECIMAL_SAMPLE_ROWS = 200  # Enough to detect a file's decimal mark.
_MAX_NUMBER_LENGTH = 40  # Only this many characters are examined, since a longer cell is prose.


def _build_number_pattern(decimal_mark: str, thousands_separators: str) -> str:
    # The two-digit groups are for lakhs and crores.
    integer_part = (
        rf"([0-9]*|[1-9][0-9]{{0,2}}([{thousands_separators}][0-9]{{3}})+|[1-9][0-9]?(,[0-9]{{2}})+,[0-9]{{3}})"
    )
    return rf"^[-+]?{integer_part}([{decimal_mark}][0-9]*)?([eE][-+]?[0-9]+)?$"


_NUMBER_PATTERNS = frozendict({".": _build_number_pattern(".", ", '"), ",": _build_number_pattern(",", ". '")})
_IS_ASCII = (pl.first().str.len_bytes() == pl.first().str.len_chars()).all()


def is_ascii(cells: pl.Series) -> bool:
    return cells.to_frame().select_seq(_IS_ASCII).item()


def _normalize_to_ascii(cells: pl.Series) -> pl.Series:
    """Replace full-width digits and Unicode dashes, apostrophes and spaces with their ASCII equivalents."""
    return cells if is_ascii(cells) else cells.str.replace_many(_ASCII_EQUIVALENTS)


def parse_numbers(cells: pl.Series, decimal: str, affix: str = "") -> pl.Series:
    """Return `cells` as floats, with null where a cell is not a finite number with this `decimal` mark and `affix`.

    `affix` is a unit or currency sign, which only 0 may omit. Parentheses mean a negative number.
    """
    text = pl.first()
    if affix:
        without_affix = text.str.replace(affix, "", literal=True).str.strip_chars()
        text = pl.when(text.str.contains(affix, literal=True) | (text == "0")).then(without_affix)
    prepared = _normalize_to_ascii(cells).to_frame().select(text).to_series()
    if prepared.str.starts_with("(").any():
        prepared = prepared.str.replace(r"^\((.*)\)$", "-${1}")
    matching_indices = prepared.str.contains(_NUMBER_PATTERNS[decimal]).arg_true()
    canonical_text = pl.first().str.replace_all(f"[^0-9eE+{decimal}-]", "").str.replace(decimal, ".", literal=True)
    parsed = np.full(len(cells), np.nan)
    parsed[matching_indices.to_numpy()] = (
        prepared[matching_indices]
        .to_frame()
        .select(canonical_text.cast(pl.Float64, strict=False))
        .to_series()
        .to_numpy()
    )
    numbers = pl.Series(np.where(np.isinf(parsed), np.nan, parsed), nan_to_null=True)
    is_numeric_cell = cells.str.starts_with(NUMERIC_CELL_MARKER)
    if not is_numeric_cell.any():
        return numbers
    stored_numbers = cells.str.strip_prefix(NUMERIC_CELL_MARKER)
    if affix == "%":  # A numeric cell without a percentage format may be a proportion, so it does not match.
        stored_numbers = stored_numbers.str.extract(r"^(.*%|0)$").str.strip_suffix("%")
    return stored_numbers.cast(pl.Float64, strict=False).zip_with(is_numeric_cell, numbers)


def find_most_common_affix(cells: pl.Series) -> str:
    """Return the currency sign or unit that most often accompanies a number in `cells`, or an empty string."""
    text = _normalize_to_ascii(cells)
    text = text.filter(text.str.contains(_AFFIX))
    if text.is_empty():
        return ""
    groups = text.str.extract_groups(_AFFIX).struct.unnest()
    affixes = groups.to_series(0).fill_null(groups.to_series(1)).drop_nulls()
    affixes = affixes.filter(~affixes.str.contains(r"^[-/][A-Za-z]{3}|^-$"))  # 5-Jan is no number, and 5- may be −5
    return str(affixes.mode().min()) if len(affixes) else ""


def describe_unit_conflict(column_name: str, files_by_unit: Mapping[str, str]) -> str | None:
    """Return an error message if files give a column different units ($ and €, or 12% and 0.12), or else None.

    The empty unit stands for bare numbers, which are compatible with any single unit except %.
    """
    if len(files_by_unit.keys() - {""}) < 2 and not {"", "%"} <= files_by_unit.keys():
        return None
    descriptions = " but ".join(
        f"{f'in {unit}' if unit else 'as bare numbers'} in {file}" for unit, file in files_by_unit.items()
    )
    return f"column {quote_value(column_name)} is written {descriptions}. Write it one way in all files."


def is_point_decimal_mark(rows: list[list[str]], declared_mark: str | None, semicolons: bool = False) -> bool:
    """Return whether the point in 1.234 is a decimal mark, from `declared_mark` or else a file's first `rows`.

    If the file is separated by `semicolons`, decimal commas are assumed unless a cell shows otherwise.
    """
    if declared_mark:
        return declared_mark == "."
    point_pattern = re.compile(_NUMBER_PATTERNS["."])
    comma_pattern = re.compile(_NUMBER_PATTERNS[","])
    cells = (
        cell.replace("\xa0", " ") for row in rows[:_DECIMAL_SAMPLE_ROWS] for cell in row if "," in cell or semicolons
    )
    number_texts = [re.sub(r"^[^\d.,]+|\D+$", "", cell[:_MAX_NUMBER_LENGTH]) for cell in cells]
    if any("," in cell and comma_pattern.match(cell) and not point_pattern.match(cell) for cell in number_texts):
        return False
    return not semicolons or any(
        "." in cell and point_pattern.match(cell) and not comma_pattern.match(cell) for cell in number_texts
    )
