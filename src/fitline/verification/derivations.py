"""Recompute a sample of each derived column, with code that is independent of `data.transforms`.

The check runs as each column is created, since a filter may later remove the rows that a lag or a mean used.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline.config.formula.syntax import AGGREGATE_FUNCTIONS, SHIFT_FUNCTIONS, Node
from fitline.data.store import ColumnBatch, Values, concatenate_column_batches, is_missing_value, select_batch_rows
from fitline.data.table import Column, Table
from fitline.verification.expressions import Evaluator, evaluate_term

DERIVATION_TOLERANCE = 1e-12  # Relative to the largest value. Both implementations do the same few operations.
MISMATCH_DISCREPANCY = 1.0  # The discrepancy of unequal strings, or of a value that is missing on one side only.
_SAMPLE_SIZE = 1000  # A fault in 1% of the rows is then almost certain to be detected.
_ROWS_PER_TOLERANCE = 1000  # A running sum may lose ε per row, which stays within the tolerance for this many rows.
_SECONDS_PER_DAY = 86_400
_MIN_REGULAR_STEP_SHARE = 2 / 3  # If a smaller share of the steps has one length, the frequency is ambiguous.
_STEP_TOLERANCE = 1e-6  # Relative to a step, such as 0.1, that a float cannot represent exactly.
_DATE_STEP_TOLERANCE = 0.1  # Relative to the step: February is 3 days shorter than 31.
_MAX_STEP_DEVIATION = 3 * _SECONDS_PER_DAY  # This also covers quarters and years.
_MAX_PERIOD_STEPS = 1.7  # A date may be up to 45% late, after a step that is 10% longer than usual.
_MAX_WEEKEND_DAYS = 4  # From Friday to Monday, at any hour.
_MIN_DATE_CODE = 10_000  # An integer from this value on may encode a date, and so jump from 201812 to 201901.
# Returns a subexpression's values in all rows, as the `prepare` stage computed them.
type NodeEvaluator = Callable[[Node], Values]


def sample_row_indices(table: Table) -> np.ndarray:
    """Return the ascending indices of a seeded random sample of the rows of `table`."""
    return np.sort(np.random.default_rng(0).choice(table.row_count, min(table.row_count, _SAMPLE_SIZE), replace=False))


def take_comparable_values(values: Values, row_indices: np.ndarray) -> np.ndarray:
    """Return `values[row_indices]` as an array. Strings become objects, so that a missing value is NaN in any dtype."""
    if isinstance(values, pl.Series):
        return np.array([np.nan if text is None else text for text in values[row_indices]], object)
    return values[row_indices]


def measure_discrepancy(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray | None = None) -> float:
    """Return the largest `abs(actual - expected) / scale`, at most 1. `scale` defaults to `max(abs(expected))`."""
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0
    if object in (actual.dtype, expected.dtype):
        return MISMATCH_DISCREPANCY
    denominators = np.fmax.reduce(np.abs(expected)) if scale is None else scale
    return float(np.fmin(np.abs(actual - expected) / denominators, MISMATCH_DISCREPANCY)[differs].max())


def load_key_frame(table: Table, keys: Sequence[Column]) -> pl.DataFrame:
    """Return the columns `keys` in all rows of `table`, with null for missing values."""
    series = [pl.Series(column.key, table.load_column(column), nan_to_null=True) for column in keys]
    return pl.DataFrame(series or None, height=table.row_count)


def iter_matching_groups(query_keys: pl.DataFrame, keys: pl.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each group in `query_keys`, the indices of its rows in `query_keys` and in `keys`.

    A row with a missing key belongs to no group. Without key columns, all rows form one group.
    """
    if not keys.width:
        yield np.arange(query_keys.height), np.arange(keys.height)
        return
    queries = query_keys.lazy().with_row_index("query_indices").group_by(keys.columns).agg("query_indices")
    rows = keys.lazy().with_row_index("member_indices").join(queries, keys.columns, "semi", maintain_order="left")
    groups = rows.group_by(keys.columns).agg("member_indices").join(queries, keys.columns).collect()
    for query_indices, member_indices in zip(groups["query_indices"], groups["member_indices"], strict=True):
        yield query_indices.to_numpy(), member_indices.to_numpy()


def measure_summary_discrepancy(
    function: str, actual: np.ndarray, query_keys: pl.DataFrame, values: Values, keys: pl.DataFrame
) -> float:
    """Return the discrepancy between `actual` and the group summary `function`, such as "mean", of `values`.

    `actual` has one value for each row of `query_keys`. `values` and `keys` cover all rows of the table.
    """
    expected = np.full(len(actual), np.nan)
    scale = np.ones(len(actual))
    is_present = ~is_missing_value(values)
    for query_indices, member_indices in iter_matching_groups(query_keys, keys):
        present_indices = member_indices[is_present[member_indices]]
        if function == "count":
            expected[query_indices] = len(present_indices)
        elif len(present_indices) >= (2 if function == "sd" else 1):
            group_values = values[present_indices]
            magnitude = np.abs(group_values).sum() if function == "sum" else np.abs(group_values).max()
            expected[query_indices] = (
                group_values.std(ddof=1) if function == "sd" else getattr(np, function)(group_values)
            )
            scale[query_indices] = magnitude * (1 + len(group_values) / _ROWS_PER_TOLERANCE)
    return measure_discrepancy(actual, expected, scale)


def measure_rank_discrepancy(
    actual: np.ndarray, sample_indices: np.ndarray, values: np.ndarray, keys: pl.DataFrame
) -> float:
    """Return the discrepancy between `actual` and the sampled rows' ranks within their groups, with ties averaged."""
    expected = np.full(len(actual), np.nan)
    for query_indices, member_indices in iter_matching_groups(keys[sample_indices], keys):
        sorted_values = np.sort(values[member_indices])
        sampled_values = values[sample_indices[query_indices]]
        less_count = np.searchsorted(sorted_values, sampled_values, "left")
        less_or_equal_count = np.searchsorted(sorted_values, sampled_values, "right")
        expected[query_indices] = np.where(np.isnan(sampled_values), np.nan, (less_count + 1 + less_or_equal_count) / 2)
    return measure_discrepancy(actual, expected)


@dataclass(frozen=True)
class _Frequency:
    """The spacing of a time column's periods."""

    step: float = np.nan  # NaN if the frequency is unknown
    tolerance: float = 0.0  # the maximum difference between one period and `step`
    max_duration: float = np.inf  # the maximum duration of one period


def measure_shift_discrepancy(
    function: str,
    period_count: int,
    actual: np.ndarray,
    sample_indices: np.ndarray,
    values: Values,
    entities: pl.DataFrame,
    times: np.ndarray,
    are_dates: bool,
) -> float:
    """Return 0 if each value of `actual` is a possible result of `function` (lag, lead or diff), and 1 otherwise.

    `actual` covers the rows at `sample_indices`. `values`, `entities` and `times` cover all rows.
    """
    if are_dates:
        times = np.round(times * _SECONDS_PER_DAY)
    if function == "lead":
        times = -times
    histories = dict(_iter_histories(entities, times, sample_indices, period_count))
    steps = [times[history[-1]] - times[history[-2]] for history in histories.values() if len(history) > 1]
    frequency = _infer_frequency(np.array(steps), times, are_dates)
    for index, value in enumerate(actual):
        history = histories.get(index, sample_indices[index : index + 1])
        source_indices, may_be_missing = _find_source_rows(history, times[history], period_count, frequency)
        candidates = take_comparable_values(values, source_indices)
        if function == "diff":
            candidates = values[history[-1]] - candidates
        is_possible = (
            (candidates == value).any() if value == value else may_be_missing or (candidates != candidates).any()
        )
        if not is_possible:
            return MISMATCH_DISCREPANCY
    return 0.0


def _iter_histories(
    entities: pl.DataFrame, times: np.ndarray, sample_indices: np.ndarray, max_length: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index in the sample, history) for each sampled row that has a time.

    A history holds the indices of up to `max_length` earlier rows of the same entity, by time, and then the row's
    own.
    """
    for query_indices, member_indices in iter_matching_groups(entities[sample_indices], entities):
        time_ordered = member_indices[np.argsort(times[member_indices], kind="stable")]
        order_indices = np.flatnonzero(
            np.isin(time_ordered, sample_indices[query_indices]) & ~np.isnan(times[time_ordered])
        )
        for index, order_index in zip(
            np.searchsorted(sample_indices, time_ordered[order_indices]).tolist(), order_indices, strict=True
        ):
            yield index, time_ordered[max(order_index - max_length, 0) : order_index + 1]


def _find_source_rows(
    history: np.ndarray, times: np.ndarray, period_count: int, frequency: _Frequency
) -> tuple[np.ndarray, bool]:
    """Return the rows of `history` that may supply its last row's lagged value, and whether that may be missing."""
    if len(history) > period_count and np.all(np.abs(np.diff(times) - frequency.step) <= frequency.tolerance):
        return history[:1], False
    return history[:-1][times[-1] - times[:-1] <= period_count * frequency.max_duration], True


def _infer_frequency(steps: np.ndarray, times: np.ndarray, are_dates: bool) -> _Frequency:
    """Return the frequency of `times`. It is unknown unless most `steps` have one length and none is shorter."""
    step = float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 0.0
    if not step:
        return _Frequency()
    frequency = _infer_date_frequency(step) if are_dates else _infer_numeric_frequency(step, times[~np.isnan(times)])
    is_regular = np.abs(steps - frequency.step) <= frequency.tolerance
    return frequency if is_regular.mean() >= _MIN_REGULAR_STEP_SHARE and is_regular[steps.argmin()] else _Frequency()


def _infer_date_frequency(step: float) -> _Frequency:
    """Return the frequency of dates whose median spacing is `step` seconds, allowing for weekends and month lengths."""
    if step <= _SECONDS_PER_DAY / 2:
        return _Frequency(step, 0.0, _MAX_PERIOD_STEPS * step)
    if step == _SECONDS_PER_DAY:
        return _Frequency(step, 0.0, _MAX_WEEKEND_DAYS * step)
    if (
        step % _SECONDS_PER_DAY or step <= _MAX_WEEKEND_DAYS * _SECONDS_PER_DAY
    ):  # The step's length in business days varies.
        return _Frequency()
    return _Frequency(step, min(_DATE_STEP_TOLERANCE * step, _MAX_STEP_DEVIATION), _MAX_PERIOD_STEPS * step)


def _infer_numeric_frequency(step: float, times: np.ndarray) -> _Frequency:
    """Return the frequency of numeric `times` whose median spacing is `step`.

    It is unknown if any time is off the grid, since the period may then be shorter than `step`.
    """
    step_counts = (times - times[0]) / step
    if np.abs(step_counts - np.round(step_counts)).max() > _STEP_TOLERANCE:
        return _Frequency()
    is_plain_counter = step.is_integer() and times[0].is_integer() and abs(times[0]) < _MIN_DATE_CODE
    return _Frequency(step, _STEP_TOLERANCE * step, step if is_plain_counter else np.inf)


@np.errstate(all="ignore")
def measure_column_discrepancy(table: Table, tree: Node, evaluate_actual: NodeEvaluator, actual: Values) -> float:
    """Return the largest discrepancy of `actual`, the values of `tree`, and of the derived columns that `tree` uses."""
    checker = _DerivationChecker(table, evaluate_actual)
    checker.compare_sample(actual, tree)
    return checker.get_max_discrepancy(tree)


@np.errstate(all="ignore")
def measure_aggregate_discrepancy(
    table: Table, call: Node, evaluate_actual: NodeEvaluator, actual: np.ndarray, groups: Table
) -> float:
    """Return the largest discrepancy of `actual`, the summary `call` of `table`, and of the columns that it uses.

    `actual` has one value for each row of `groups`, whose columns are the group keys.
    """
    checker = _DerivationChecker(table, evaluate_actual)
    sample_indices = sample_row_indices(groups)
    query_keys = load_key_frame(groups, groups.columns)[sample_indices]
    keys = checker.load_keys(column.name for column in groups.columns)
    checker.discrepancies.append(
        measure_summary_discrepancy(call.value, actual[sample_indices], query_keys, checker.verify_argument(call), keys)
    )
    return checker.get_max_discrepancy(call)


class _DerivationChecker:
    """Accumulates the discrepancies of one expression and its subexpressions, on a sample of rows."""

    def __init__(self, table: Table, evaluate_actual: NodeEvaluator) -> None:
        self.table = table
        self.evaluate_actual = evaluate_actual
        self.sample_indices = sample_row_indices(table)
        self.discrepancies: list[float] = []
        self.verified_values: dict[Node, Values] = {}

    def get_max_discrepancy(self, tree: Node) -> float:
        """Return the largest discrepancy so far, including those of the columns that `tree` references."""
        self.inherit_discrepancies(tree.collect_names())
        return max(self.discrepancies)

    def inherit_discrepancies(self, names: Iterable[str]) -> None:
        """Record the discrepancies already stored on the columns called `names`."""
        self.discrepancies += [column.discrepancy or 0.0 for column in map(self.table.find_column, names) if column]

    def load_keys(self, names: Iterable[str]) -> pl.DataFrame:
        """Return the key columns called `names` in all rows, and inherit their discrepancies."""
        columns = {column.name: column for column in map(self.table.get_column, names)}
        self.inherit_discrepancies(columns)
        return load_key_frame(self.table, list(columns.values()))

    def compare_sample(self, actual: Values, node: Node) -> None:
        """Evaluate `node` on the sampled rows, and record its discrepancy from `actual`, which covers all rows."""
        evaluator = Evaluator(self.table, self.load_sample(node), self.verify_cross_row_call, is_derivation=True)
        expected = take_comparable_values(evaluator.evaluate_column(node), np.arange(len(self.sample_indices)))
        self.discrepancies.append(measure_discrepancy(take_comparable_values(actual, self.sample_indices), expected))

    def load_sample(self, node: Node) -> ColumnBatch:
        """Return the sampled rows of the columns that `node` names."""
        columns = [column for column in map(self.table.find_column, node.collect_names()) if column]
        batches = []
        for block, span in zip(self.table.blocks, self.table.get_block_slices(), strict=True):
            rows = (
                self.sample_indices[(span.start <= self.sample_indices) & (self.sample_indices < span.stop)]
                - span.start
            )
            if len(rows):
                batches.append(select_batch_rows(self.table.load_block(block, columns), rows))
        return concatenate_column_batches(batches)

    def verify_argument(self, call: Node) -> Values:
        """Verify the first argument of `call` and return its values in all rows. count() has none, so return zeros."""
        arguments = _get_positional_arguments(call)
        if not arguments:
            return np.zeros(self.table.row_count)
        values = self.evaluate_actual(arguments[0])
        self.compare_sample(values, arguments[0])
        return values

    def verify_cross_row_call(self, node: Node) -> Values | None:
        """Verify a rank, shift or summary call once and return its sampled values. Return None for any other node."""
        if not (
            node.is_call("rank", *SHIFT_FUNCTIONS)
            or (node.is_call(*AGGREGATE_FUNCTIONS) and len(_get_positional_arguments(node)) < 2)
        ):
            return None
        if node not in self.verified_values:
            values = self.evaluate_actual(node)
            self.verified_values[node] = values[self.sample_indices]
            self.discrepancies.append(
                self.measure_call_discrepancy(node, take_comparable_values(values, self.sample_indices))
            )
        return self.verified_values[node]

    def measure_call_discrepancy(self, call: Node, actual: np.ndarray) -> float:
        """Return the discrepancy of `actual`, the sampled values of a rank, shift or summary `call`."""
        values = self.verify_argument(call)
        if call.value in SHIFT_FUNCTIONS:
            settings = self.table.settings
            self.inherit_discrepancies([str(settings.time)])
            period_count = int(evaluate_term(call.args[1], self.table, {})) if len(call.args) > 1 else 1
            time_column = self.table.get_column(str(settings.time))
            panel = self.load_keys(settings.entity), self.table.load_column(time_column), time_column.dtype == "date"
            return measure_shift_discrepancy(call.value, period_count, actual, self.sample_indices, values, *panel)
        by_nodes = [node for arg in call.args if arg.kind == "keyword" for node in arg.walk()]
        keys = self.load_keys(node.value for node in by_nodes if node.kind in ("name", "text"))
        if call.value == "rank":
            return measure_rank_discrepancy(actual, self.sample_indices, values, keys)
        return measure_summary_discrepancy(call.value, actual, keys[self.sample_indices], values, keys)


def _get_positional_arguments(call: Node) -> list[Node]:
    return [arg for arg in call.args if arg.kind != "keyword"]
