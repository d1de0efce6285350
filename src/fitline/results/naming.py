"""Apply a dataset's display names and units to columns and terms."""

import re
from collections.abc import Mapping

from fitline.config.column_names import make_column_key

_LEVEL_COMPARISON = re.compile(r' == "([^"]*)"$')
# XML forbids most of these. Tab, line feed and carriage return are kept.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Unicode's Bidi_Control, except the left-to-right mark, which cannot reverse anything on a left-to-right page.
_BIDI_CONTROL = re.compile("[\u061c\u200f\u202a-\u202e\u2066-\u2069]")


class DisplayNames:
    def __init__(self, names: Mapping[str, str], units: Mapping[str, str]) -> None:
        self.names = {make_column_key(column): name for column, name in names.items()}
        self.units = {make_column_key(column): unit for column, unit in units.items()}
        columns = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        # A level in square brackets is data, so the first alternative matches it to leave it unchanged.
        self.pattern = re.compile(rf"\[[^\]]*\]|`?(?<![\w.])({columns})(?![\w.(])`?", re.IGNORECASE)

    def get_display_name(self, source: str) -> str:
        """Return the column, expression or term `source` with each column replaced by its display name."""
        if make_column_key(source) in self.names:
            return self.names[make_column_key(source)]
        if self.names:
            source = self.pattern.sub(lambda match: self.names.get(make_column_key(match[1] or ""), match[0]), source)
        return _LEVEL_COMPARISON.sub(r" = “\1”", source)

    def get_unit(self, source: str) -> str:
        """Return the unit of the column `source`, or "" if it has none."""
        return self.units.get(make_column_key(source), "")

    def name_starts_with_unit(self, source: str) -> bool:
        """Return whether the display name starts with the unit, as "goals scored" starts with "goals"."""
        return bool(self.get_unit(source)) and f"{self.get_display_name(source)} ".startswith(
            f"{self.get_unit(source)} "
        )

    def format_with_unit(self, source: str) -> str:
        """Return "name (unit)", or only the display name if the unit is absent or redundant."""
        needs_unit = self.get_unit(source) and not self.name_starts_with_unit(source)
        return (
            f"{self.get_display_name(source)} ({self.get_unit(source)})"
            if needs_unit
            else self.get_display_name(source)
        )


def sanitize_text(text: str) -> str:
    """Return `text` with a space for each control character, and without bidirectional controls.

    Balanced bidirectional controls are removed too: in a sentence, one name could close what another has opened.
    """
    return _CONTROL_CHARACTER.sub(" ", _BIDI_CONTROL.sub("", text))
