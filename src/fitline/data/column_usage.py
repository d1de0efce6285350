"""Decide from the cells read so far which columns no automatic check needs.

Type inference is the slow part of reading a column, so such columns are skipped unless the config references them.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from enum import Flag, auto

from fitline import limits
from fitline.config.column_names import make_column_key
from fitline.data.parsing.column_statistics import TEXT_FORMAT, ColumnStatistics
from fitline.data.parsing.type_inference import InferredType
from fitline.data.quality.regional_aggregates import may_be_country_column
from fitline.data.quality.summary_rows import MAX_LABEL_COLUMNS, MAX_NUMERIC_COLUMNS

YEAR_KEYS = frozenset(map(make_column_key, ("year", "yr", "jahr", "année", "año", "ano", "anno", "jaar")))
MAX_CONFOUNDER_LEVELS = 12  # A category with more levels is not tried as a confounder.
MAX_CONFOUNDER_CANDIDATES = 60  # The number of categorical columns that are searched for a confounder.


class ColumnUse(Flag):
    """The ways in which automatic checks use a column that the config does not reference."""

    NONE = 0
    YEAR = auto()  # May order the rows.
    DATE = auto()  # May order the rows, if it is the only date column.
    COUNTRIES = auto()  # May include regional aggregates, which would be counted twice.
    CATEGORY = auto()  # May be a confounder.
    NUMBER = auto()  # May be summed in a totals row.
    LABEL = auto()  # May hold the label of a totals row.


# Each check examines at most this many suitable columns.
_MAX_COLUMNS_PER_USE = frozendict(
    {
        ColumnUse.DATE: 2,
        ColumnUse.CATEGORY: MAX_CONFOUNDER_CANDIDATES,
        ColumnUse.NUMBER: MAX_NUMERIC_COLUMNS,
        ColumnUse.LABEL: MAX_LABEL_COLUMNS,
    }
)


def get_current_column_uses(
    statistics: ColumnStatistics, inferred_type: InferredType, levels: Collection[str]
) -> ColumnUse:
    """Return the uses that the column would have if the file ended at the rows read so far."""
    dtype = inferred_type.cell_format.dtype
    uses = ColumnUse.LABEL if inferred_type.cell_format == TEXT_FORMAT else ColumnUse.NONE
    if inferred_type.problem or not statistics.value_count:
        return uses
    if dtype == "truth" or 1 < len(levels) <= MAX_CONFOUNDER_LEVELS:
        uses |= ColumnUse.CATEGORY
    return uses | {"date": ColumnUse.DATE, "number": ColumnUse.NUMBER}.get(dtype, ColumnUse.NONE)


def get_potential_column_uses(key: str, statistics: ColumnStatistics, levels: Collection[str]) -> ColumnUse:
    """Return every use that the column could have, whatever the remaining rows contain.

    Later cells may resolve an ambiguity, and a filter may reduce many levels to few.
    """
    if not (statistics.value_count or levels):
        return ~ColumnUse.NONE
    dtypes = {style.dtype for style in statistics.match_counts if not statistics.get_first_mismatch(style)}
    uses = ColumnUse.YEAR if key in YEAR_KEYS else ColumnUse.NONE
    if "date" in dtypes:
        return uses | ColumnUse.DATE
    if "number" in dtypes:
        is_continuous = statistics.has_decimal_mark or statistics.distinct_count > max(
            statistics.value_count / 2, MAX_CONFOUNDER_LEVELS
        )
        return uses | ColumnUse.NUMBER | (ColumnUse.NONE if is_continuous else ColumnUse.CATEGORY)
    if len(levels) > limits.MAX_COEFFICIENTS:
        return uses | ColumnUse.LABEL
    is_countries = may_be_country_column(sorted(levels)[:MAX_CONFOUNDER_LEVELS])
    return uses | ColumnUse.LABEL | ColumnUse.CATEGORY | (ColumnUse.COUNTRIES if is_countries else ColumnUse.NONE)


def find_unneeded_columns(current_uses: Mapping[str, ColumnUse], potential_uses: Mapping[str, ColumnUse]) -> set[str]:
    """Return the keys of `potential_uses` for which enough earlier columns already supply every use.

    `current_uses` has all columns, in file order.
    """
    column_counts = Counter[ColumnUse]()
    satisfied_uses = ColumnUse.NONE
    unneeded_keys = set()
    for key, uses in current_uses.items():
        if key in potential_uses and potential_uses[key] in satisfied_uses:
            unneeded_keys.add(key)
        for use in uses:
            column_counts[use] += 1
            if column_counts[use] == _MAX_COLUMNS_PER_USE[use]:
                satisfied_uses |= use
    return unneeded_keys
