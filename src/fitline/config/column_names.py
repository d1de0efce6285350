"""Normalize column names, and find the columns that a config may reference."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fitline.config.base import ConfigSection
from fitline.config.formula.expansion import split_formula

# Their values never reference a column.
_NON_COLUMN_KEYS = frozenset({"question", "chapter", "notes", "credit", "path", "url"})


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, without a byte order mark and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def make_column_key(name: str) -> str:
    """Return the case-insensitive key that matches a column across files.

    The ":" prefix prevents Polars from reading the key as a regular expression.
    """
    return ":" + normalize_name(name).casefold()


def get_column_setting[T](by_column: Mapping[str, T], name: str) -> T | None:
    """Return the entry for column `name` in a setting such as `types`, matched by column key, or None."""
    return next(
        (
            value
            for configured_name, value in by_column.items()
            if make_column_key(configured_name) == make_column_key(name)
        ),
        None,
    )


@dataclass(frozen=True)
class ReferencedColumns:
    """The columns that a config may use.

    A name matches as any substring of the config's text, so there are no false negatives.
    """

    text: str = ""
    includes_all_columns: bool = False

    @classmethod
    def from_sections(cls, sections: Iterable[ConfigSection]) -> Self:
        """Collect the keys and values of `sections` that can reference a column."""
        dumped_sections = [section.dump_set_keys(exclude=set(_NON_COLUMN_KEYS)) for section in sections]
        return cls(
            make_column_key(" ".join(_iter_strings(dumped_sections))), any(map(_uses_all_columns, dumped_sections))
        )

    def __contains__(self, name: str) -> bool:
        return self.includes_all_columns or make_column_key(name).lstrip(":# ") in self.text


ALL_COLUMNS_REFERENCED = ReferencedColumns(includes_all_columns=True)


def _uses_all_columns(section: Mapping[str, Any]) -> bool:
    """Return whether `section` has `longer`, or a formula with `.` on its right-hand side."""
    formula = section.get("formula")
    return section.get("longer") is not None or bool(formula and "." in split_formula(formula)[1].collect_names())


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield every key and scalar of a nested dict or list, as text."""
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _iter_strings(part)
    else:
        yield str(value)


def normalize_term(name: str) -> str:
    """Return a canonical form of the term `name`, which is equal for `I(x ^ 2)` and `x^2`."""
    text = "".join(make_column_key(name)[1:].replace("`", "").replace("**", "^").split())
    return text[2:-1] if text.startswith("i(") and text.endswith(")") else text
