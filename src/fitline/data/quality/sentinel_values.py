"""Detect sentinel values, such as −999, which encode a missing value but would be fitted as measurements."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fitline.config.formula.syntax import COMPARISON_OPERATORS, Node, parse_expression
from fitline.data.expressions import Expression
from fitline.data.parsing.type_inference import format_missing_setting
from fitline.data.store import Block, concatenate_column_batches, select_batch_rows
from fitline.data.table import Column, Table
from fitline.errors import AmbiguousDataError, format_list, quote_value
from fitline.parallel import map_in_order
from fitline.results.dataset import ColumnDtype, format_date

# Runs of nines, other repeated digits that surveys use, and the integer limits of data loggers.
_SENTINEL_PATTERN = re.compile(
    r"-?(9+[5-9]?(\.9+)?|\d?999\d?(\.\d+)?|77|88|(?P<digit>\d)(?P=digit){2,}(\.(?P=digit)+)?"
    r"|12[78]|255|3276[78]|65535|214748364[78]|[\d.]+e\+[2-9]\d)"
)
_STRONG_SENTINEL_PATTERN = re.compile(r"-?(99|32767|32768|65535|214748364|.*e)|-(777|888)")
_ROUND_NEGATIVE_PATTERN = re.compile(r"-[1-9]0*")
_SENTINEL_DATES = {"0001-01-01", "1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1970-01-01", "9999-12-31"}
_DATE_MARGIN_DAYS = 20 * 365  # A date closer than this to the other dates may be real.
_MAX_SENTINELS_PER_TAIL = 4
# A sentinel is isolated if its distance to the other values exceeds a multiple of the range of its nearest neighbors.
_NEIGHBOR_COUNT = 5
_MIN_ISOLATION_RATIO = 5
_VALUES_PER_TAIL = 3 * _NEIGHBOR_COUNT  # Distinct values; enough for the sentinels and their neighbors.
_PRICE_SAMPLE_SIZE = 4  # If this many of the nearest values end in 9, then 99 is probably a price too.
# 9, 88, -1 and -200 are also ordinary numbers, so they must meet these thresholds to be suspected.
_MIN_DISTANCE = 3  # to the nearest other value
_MIN_OTHER_VALUES = 3  # Two suffice if they differ by 1, as 0 and 1 do.
_MIN_ROW_COUNT = 20
# A single 99 may be the maximum of a skewed column or of a small sample, so its probability is estimated.
_MAX_COINCIDENCE_PROBABILITY = 1e-4
_TAIL_ROW_COUNT = 10  # The rows from which the tail index is estimated.
# Few rows give a noisy index. Within these bounds, half of 99 is always near 99, and a tenth is always far.
_TAIL_INDEX_BOUNDS = (0.15, 0.5)
# The sample shows the distribution of a column, at a cost that does not grow with the table.
_SAMPLED_BLOCKS = 4
_SAMPLED_ROWS_PER_BLOCK = 5_000

type _RowSelector = Callable[[Block], np.ndarray]
_NEVER_ZERO_NAME_PATTERN = re.compile(
    r"\b([sd]?bp|trestbps|pressure|systolic|diastolic|pulse|heart ?rate|bmi|glucose|insulin|chol(esterol)?"
    r"|skin ?(fold|thickness)|triceps)\b"
)
_OFTEN_ZERO_NAME_PATTERN = re.compile(
    r"hours|\b(hrs|dos(e|age)s?|spen[dt]\w*|expen\w+|costs?|paid|pay\w*|wages?|earn\w+|income|salary|sales|amount"
    r"|count|number|change|loss|gain)\b"
)
_MIN_DISTINCT_VALUES = 8  # Fewer values are fixed doses or the points of a scale.
# From 0 to the minimum, in units of the smallest difference between values. A count skips a few by chance.
_MIN_STEPS_FROM_ZERO = 7
_MAX_FRACTION_AT_MINIMUM = (
    0.05  # A measurement is rare near its minimum, whereas a dose or a minimum fee is frequent there.
)
# Frequent zeros may be a real group, such as those who spent nothing. Above the maximum, they are assumed to be.
_HIGH_ZERO_FRACTION = 0.2
_MAX_ZERO_FRACTION = 0.3
# The following three thresholds are fractions of the median.
_MIN_RELATIVE_MINIMUM = 0.25  # Requires an empty interval above 0.
_STRICT_MIN_RELATIVE_MINIMUM = 0.5  # For a single zero, which may end a long tail, and for many zeros.
# For a normal distribution, 0 is then four standard deviations from the mean.
_MIN_RELATIVE_FIFTH_PERCENTILE = 0.59
_MIN_Z_SCORE = 2  # The standard errors by which mean y at the zeros must differ from mean y elsewhere.


def may_be_sentinel(value: float, dtype: ColumnDtype = "number") -> bool:
    """Return whether `value` has the form of a common sentinel, such as -999 or 1900-01-01."""
    if dtype == "date":
        return format_date(math.floor(value)) in _SENTINEL_DATES
    return bool(
        _SENTINEL_PATTERN.fullmatch(_format_number(value)) or _ROUND_NEGATIVE_PATTERN.fullmatch(_format_number(value))
    )


def _format_number(value: float) -> str:
    """Return `value` as it was probably written in the file, without floating-point noise."""
    return f"{value:.10g}" if value.is_integer() else f"{value:.7g}"  # single precision holds -99.9 as -99.90000153


def check_sentinel_values(
    table: Table,
    candidate_columns: Sequence[Column],
    zero_minimum_columns: Sequence[Column],
    get_used_rows: _RowSelector,
    response: Expression | None = None,
) -> None:
    """Raise AmbiguousDataError if a column appears to encode missing values as sentinels or as zeros.

    `candidate_columns` have an extreme value that may be a sentinel, and `zero_minimum_columns` have a minimum of
    0. `get_used_rows` returns the row indices of a block to examine. `response` helps to recognize true zeros.
    """
    sentinels_by_column = _find_sentinels_by_column(
        table, [column for column in candidate_columns if not column.skip_sentinel_check], get_used_rows
    )
    numeric_columns = {
        candidate.key: candidate
        for candidate in (*candidate_columns, *zero_minimum_columns)
        if candidate.dtype == "number" and not candidate.skip_sentinel_check
    }
    for column, values, y in _sample_columns(table, list(numeric_columns.values()), get_used_rows, response):
        is_measured = ~np.isnan(values) & ~np.isin(values, np.array(sentinels_by_column.get(column.name, []), float))
        if (column in zero_minimum_columns or 0 in values) and may_zeros_be_missing(
            column.name, values[is_measured], y[is_measured]
        ):
            sentinels_by_column.setdefault(column.name, []).append("0")
    if sentinels_by_column:
        first_name, *other_names = sentinels_by_column
        file = table.get_column(first_name).source_file or table.blocks[0].first_file
        others_sentence = f" So may those in {format_list(other_names)}." if other_names else ""
        missing_setting = format_missing_setting(table.settings, sentinels_by_column)
        measurement_setting = format_missing_setting(table.settings, {name: [] for name in sentinels_by_column})
        raise AmbiguousDataError(
            f"{file}: column {quote_value(first_name)} holds {format_list(sentinels_by_column[first_name])}, "
            f"far from its other values, which may mean missing.{others_sentence} "
            f"Under its dataset, set {missing_setting} if so, or {measurement_setting} if they are measurements.",
            missing_setting,
            measurement_setting,
        )


def _find_sentinels_by_column(
    table: Table, candidate_columns: list[Column], get_used_rows: _RowSelector
) -> dict[str, list[str]]:
    """Return the sentinels found among each candidate column's extreme values, as text, by column name."""
    if not candidate_columns:
        return {}

    def count_block_extremes(block: Block) -> list[Counter[float]]:
        batch = table.load_block(block, candidate_columns)
        used_rows = get_used_rows(block)
        return [count_extreme_values(batch[column.key][used_rows]) for column in candidate_columns]

    counts_by_column = zip(*map_in_order("looking for codes", count_block_extremes, table.blocks), strict=True)
    sentinels_by_column = {}
    for column, block_counts in zip(candidate_columns, counts_by_column, strict=True):
        counts = sum(block_counts, Counter[float]())
        sentinels = _find_sentinel_dates(counts) if column.dtype == "date" else find_numeric_sentinels(counts)
        if sentinels:
            sentinels_by_column[column.name] = sentinels
    return sentinels_by_column


def _sample_columns(
    table: Table, columns: list[Column], get_used_rows: _RowSelector, response: Expression | None
) -> list[tuple[Column, np.ndarray, np.ndarray]]:
    """Return (column, sampled values, y in the same rows) for each column. y is 0 if it depends on that column."""
    if not columns:
        return []
    response_columns = response.columns if response else []
    batches = []
    for block in table.blocks[:: math.ceil(len(table.blocks) / _SAMPLED_BLOCKS)]:
        used_rows = get_used_rows(block)
        # Sample randomly, since a fixed stride could coincide with the periods of a panel.
        sampled_rows = np.random.default_rng(0).choice(
            used_rows, min(len(used_rows), _SAMPLED_ROWS_PER_BLOCK), replace=False
        )
        batches.append(select_batch_rows(table.load_block(block, [*columns, *response_columns]), sampled_rows))
    batch = concatenate_column_batches(batches)
    zeros = np.zeros(len(batch[columns[0].key]))
    y = response(batch) if response else zeros
    return [(column, batch[column.key], zeros if column in response_columns else y) for column in columns]


def check_sentinels_in_expressions(table: Table, expressions: Iterable[str]) -> None:
    """Raise AmbiguousDataError if a column used in `expressions` has sentinels, which a mean or difference would hide.

    A column that is compared in an expression with ifelse() is assumed to be handled there.
    """
    trees = list(map(parse_expression, expressions))
    columns = {}
    for tree in trees:
        compared_names = {side.value for node in _find_comparisons(tree) for side in node.args}
        has_branches = any(node.is_call("ifelse") for node in tree.walk())
        handled_names = compared_names if has_branches else set()
        for name in set(tree.collect_names()) - handled_names:
            column = table.find_column(name)
            if column and column.dtype == "number" and not column.problem and not column.skip_sentinel_check:
                columns[column.key] = column
    # A condition such as `hours > 0` shows that the user knows about the zeros.
    conditions = (
        node for tree in (*trees, parse_expression(table.settings.filter or "0")) for node in _find_comparisons(tree)
    )
    compared_with_zero = [
        table.find_column(name)
        for node in conditions
        if parse_expression("0") in node.args
        for name in node.collect_names()
    ]
    candidate_columns = []
    zero_minimum_columns = []
    for _, column in sorted(columns.items()):
        block_values = [table.load_block(block, [column])[column.key] for block in table.blocks]
        low, high = (
            float(extremum.reduce([extremum.reduce(values) for values in block_values]))
            for extremum in (np.fmin, np.fmax)
        )
        if may_be_sentinel(low) or may_be_sentinel(high):
            candidate_columns.append(column)
        if has_suspicious_zero_minimum(low, high) and column not in compared_with_zero:
            zero_minimum_columns.append(column)
    check_sentinel_values(table, candidate_columns, zero_minimum_columns, lambda block: np.arange(block.row_count))


def has_suspicious_zero_minimum(low: float, high: float) -> bool:
    """Return whether a range starts at 0, excluding dummies and shares, which end at 1, and all-zero columns."""
    return low == 0 and high not in (0, 1)


def _find_comparisons(tree: Node) -> list[Node]:
    return [node for node in tree.walk() if node.is_operator(*COMPARISON_OPERATORS, "in")]


def find_range_filtered_columns(table: Table, model_filter: Node | None) -> list[Column]:
    """Return the numeric columns that a filter compares by <, <=, > or >=, since `age < 45` keeps -999."""
    trees = [model_filter] if model_filter else []
    if table.settings.filter:
        trees.append(parse_expression(table.settings.filter))
    bounds = (node for tree in trees for node in tree.walk() if node.is_operator("<", "<=", ">", ">="))
    columns = (table.find_column(side.value) for node in bounds for side in node.args if side.kind == "name")
    return [column for column in columns if column and column.dtype == "number"]


def count_extreme_values(values: np.ndarray) -> Counter[float]:
    """Return the counts of the `_VALUES_PER_TAIL` smallest and largest distinct `values`."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    ranks = np.arange(len(distinct))
    is_extreme = np.minimum(ranks, ranks[::-1]) < _VALUES_PER_TAIL
    return Counter(dict(zip(distinct[is_extreme].tolist(), counts[is_extreme].tolist(), strict=True)))


def find_numeric_sentinels(counts: Counter[float]) -> list[str]:
    """Return, as text, the longest run of sentinel-like values in each tail that is separated from the other values."""
    values = sorted(counts)
    sentinels: list[str] = []
    low_count = len(list(itertools.takewhile(lambda value: value < 0 and may_be_sentinel(value), values)))
    high_count = len(list(itertools.takewhile(lambda value: value > 0 and may_be_sentinel(value), reversed(values))))
    for outermost_first, candidate_count, opposite_count in (
        (values, low_count, high_count),
        (values[::-1], high_count, low_count),
    ):
        for sentinel_count in range(min(candidate_count, _MAX_SENTINELS_PER_TAIL), 0, -1):
            other_values = (
                outermost_first[sentinel_count : len(outermost_first) - opposite_count]
                if len(outermost_first) - opposite_count - sentinel_count > 1
                else outermost_first[sentinel_count:]
            )
            if _are_separated(outermost_first[:sentinel_count], other_values, counts):
                sentinels += map(_format_number, outermost_first[:sentinel_count])
                break
    return sentinels


def _find_sentinel_dates(counts: Counter[float]) -> list[str]:
    """Return, as text, the sentinel dates in `counts` that lie far outside the range of the other dates."""
    ordinary_days = [day for day in counts if not may_be_sentinel(day, "date")]
    if not ordinary_days:
        return []
    margin = max(max(ordinary_days) - min(ordinary_days), _DATE_MARGIN_DAYS)
    outlying_days = (
        day for day in sorted(counts) if not min(ordinary_days) - margin <= day <= max(ordinary_days) + margin
    )
    return [format_date(math.floor(day)) for day in outlying_days]


def _are_separated(sentinels: list[float], other_values: list[float], counts: Counter[float]) -> bool:
    """Return whether `sentinels` lie far enough from `other_values` to be suspected. Both are outermost first."""
    are_prices = len(other_values) > 2 and all(
        _format_number(value).endswith("9") for value in other_values[:_PRICE_SAMPLE_SIZE]
    )
    if len(other_values) < 2 or (are_prices and sentinels[0] > 0):
        return False
    min_count = min(counts[sentinel] for sentinel in sentinels)
    distance = abs(other_values[0] - sentinels[-1])
    value_range = abs(other_values[-1] - other_values[0])
    # The distance is large relative to the spacing of the values in this tail.
    is_isolated = len(other_values) > _NEIGHBOR_COUNT and distance > _MIN_ISOLATION_RATIO * abs(
        other_values[_NEIGHBOR_COUNT] - other_values[0]
    )
    has_unique_sign = sentinels[-1] < 0 <= other_values[0]
    if all(_SENTINEL_PATTERN.fullmatch(_format_number(sentinel)) for sentinel in sentinels) and any(
        _STRONG_SENTINEL_PATTERN.match(_format_number(sentinel)) for sentinel in sentinels
    ):
        if sentinels[0] > 0 and len(sentinels) == min_count == 1:
            return (
                distance > value_range
                and _estimate_maximum_probability(sentinels[0], other_values, counts) < _MAX_COINCIDENCE_PROBABILITY
            )
        return distance > value_range or has_unique_sign or (is_isolated and min_count > 2)
    # An ordinary number needs more evidence: repetition and, if negative, a unique sign or a greater distance.
    if (
        min_count < 2
        or distance < _MIN_DISTANCE
        or (len(other_values) < _MIN_OTHER_VALUES and value_range != 1)
        or counts.total() < _MIN_ROW_COUNT
        or (sentinels[0] < 0 and not has_unique_sign and distance < 2 * value_range)
    ):
        return False
    return distance >= value_range or (has_unique_sign and is_isolated)


def _estimate_maximum_probability(sentinel: float, other_values: list[float], counts: Counter[float]) -> float:
    """Return the probability that the true maximum is as large as `sentinel` and has exactly its digits.

    The model is a Pareto tail, with Hill's index estimated from the largest of `other_values`.
    """
    largest = np.repeat(other_values, [min(counts[value], _TAIL_ROW_COUNT) for value in other_values])[:_TAIL_ROW_COUNT]
    logs = np.log1p(np.maximum(largest, 0))
    tail_index = np.clip(np.mean(logs[:-1] - logs[-1]), *_TAIL_INDEX_BOUNDS)
    digit_count = sum(map(str.isdigit, _format_number(sentinel)))
    return math.exp((logs[0] - math.log1p(sentinel)) / tail_index) / 10**digit_count


def may_zeros_be_missing(column_name: str, values: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the zeros of a column probably encode missing values, judging by its name and distribution.

    `values` is a sample of the column, which need not include a zero, and `y` is the response in the same rows.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]", " ", column_name).lower()
    nonzero_values = values[values != 0]
    distinct, counts = np.unique(nonzero_values, return_counts=True)
    if len(distinct) < _MIN_DISTINCT_VALUES or _OFTEN_ZERO_NAME_PATTERN.search(words):
        return False
    minimum = distinct[0]
    if minimum < _MIN_STEPS_FROM_ZERO * np.diff(distinct).min() or counts[0] > max(
        2, _MAX_FRACTION_AT_MINIMUM * len(nonzero_values)
    ):
        return False
    if _NEVER_ZERO_NAME_PATTERN.search(words) and minimum > distinct[_NEIGHBOR_COUNT] - minimum:
        return True
    fifth_percentile, median = np.quantile(nonzero_values, [0.05, 0.5])
    zero_count = len(values) - len(nonzero_values)
    min_relative_minimum = (
        _MIN_RELATIVE_MINIMUM if 1 < zero_count <= _HIGH_ZERO_FRACTION * len(values) else _STRICT_MIN_RELATIVE_MINIMUM
    )
    is_far = minimum >= min_relative_minimum * median and fifth_percentile >= _MIN_RELATIVE_FIFTH_PERCENTILE * median
    return bool(is_far and zero_count <= _MAX_ZERO_FRACTION * len(values) and not _are_zeros_on_trend(values, y))


def _are_zeros_on_trend(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether y where x is 0 follows the regression line of the other rows, as it would for true zeros.

    Rows in which x was not measured have an average y instead.
    """
    is_zero = x == 0
    if not is_zero.any():
        return False
    nonzero_x = x[~is_zero]
    nonzero_y = y[~is_zero]
    slope = np.cov(nonzero_x, nonzero_y)[0, 1] / nonzero_x.var(ddof=1)
    expected_difference = -slope * nonzero_x.mean()
    observed_difference = y[is_zero].mean() - nonzero_y.mean()
    standard_error = nonzero_y.std() * np.sqrt(1 / is_zero.sum() + 1 / len(nonzero_y))
    return bool(
        abs(observed_difference) > _MIN_Z_SCORE * standard_error
        and abs(observed_difference - expected_difference) < abs(observed_difference)
    )
