"""The functions of `derive` and `aggregate`: row-wise functions and grouped summaries."""

from functools import reduce
from itertools import pairwise

import numpy as np
import polars as pl

from fitline.config.formula.arithmetic import CompiledExpression, compile_function_of_x
from fitline.config.formula.syntax import Node
from fitline.data.expressions import ExpressionBinder, TypedComputation
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, Values, is_missing_value
from fitline.errors import ConfigError, quote_value
from fitline.results.dataset import ColumnDtype

_MISSING_LITERAL = "NA"
_MAX_DECIMALS = 15  # For round(). A float has no more digits.
# Tried in order until all breaks print differently; 17 digits distinguish any two floats.
_BIN_LABEL_DIGITS = range(4, 18)


class RowFunctionBinder(ExpressionBinder):
    """A binder that also supports NA, ifelse(), coalesce(), row-wise min() and max(), round(), floor() and cut()."""

    level_order: list[str] | None = None  # The order of the levels that cut() created.
    missing_comparison_results = frozendict()  # Any comparison with a missing value is missing, as in R and SQL.

    def compile_node(self, node: Node) -> TypedComputation:
        if node.kind == "name" and node.value == _MISSING_LITERAL and not self.table.find_column(_MISSING_LITERAL):
            return "number", lambda _: np.float64(np.nan)
        if node.is_call("ifelse"):
            condition = self.compile_condition(node.args[0])
            dtype, (if_true, if_false) = self.compile_with_common_dtype(node, node.args[1:])
            return dtype, lambda batch: _select_by_condition(
                np.broadcast_to(condition(batch), len(batch[ROW_NUMBER_KEY])), if_true(batch), if_false(batch)
            )
        if node.is_call("coalesce"):
            dtype, operands = self.compile_with_common_dtype(node, node.args)
            return dtype, lambda batch: reduce(_fill_missing, (operand(batch) for operand in operands))
        if node.is_call("min", "max"):
            dtype, operands = self.compile_with_common_dtype(node, node.args)
            if dtype == "text":
                raise ConfigError(f"text has no {node.value}, in {quote_value(node.source)}.")
            extreme = np.minimum if node.value == "min" else np.maximum
            return dtype, lambda batch: reduce(extreme, (operand(batch) for operand in operands))
        if node.is_call("round", "floor"):
            value = self.compile_numeric(node.args[0])
            digits = get_integer_argument(node, 0, -_MAX_DECIMALS, _MAX_DECIMALS)
            return (
                "number",
                lambda batch: np.floor(value(batch)) if node.value == "floor" else np.round(value(batch), digits),
            )
        return self.compile_cut(node) if node.is_call("cut") else super().compile_node(node)

    def compile_with_common_dtype(
        self, call: Node, nodes: tuple[Node, ...]
    ) -> tuple[ColumnDtype, list[CompiledExpression]]:
        """Return the common dtype of `nodes`, and for each a function that gives a value per row.

        Raise ConfigError if their dtypes are incompatible.
        """
        compiled = [self.compile_node(node) for node in nodes]
        missing_flags = [node.kind == "name" and node.value == _MISSING_LITERAL for node in nodes]
        if any(dtype == "date" for dtype, _ in compiled):
            compiled = [
                ("date", self.compile_numeric(argument)) if argument.kind == "text" else compiled_argument
                for argument, compiled_argument in zip(nodes, compiled, strict=True)
            ]
        dtypes = {dtype for (dtype, _), is_missing in zip(compiled, missing_flags, strict=True) if not is_missing} or {
            "number"
        }
        if len(dtypes) > 1 and dtypes != {"number", "truth"}:
            raise ConfigError(f"{quote_value(call.source)} mixes {' and '.join(sorted(dtypes))} values.")
        dtype: ColumnDtype = dtypes.pop() if len(dtypes) == 1 else "number"
        return dtype, [_broadcast_to_rows(compute, dtype) for _, compute in compiled]

    def compile_cut(self, node: Node) -> TypedComputation:
        """Compile a call of cut(). As in R, each bin includes its upper break and excludes its lower break."""
        value = self.compile_numeric(node.args[0])
        breaks_node, *labels = node.args[1:]
        breaks = np.array([evaluate_constant(item) for item in breaks_node.args])
        if breaks_node.kind != "list" or len(breaks) < 2 or not np.all(np.diff(breaks) > 0):
            raise ConfigError(
                f"in {quote_value(node.source)}, give a number of bands, or rising ends such as [0, 10, Inf]."
            )
        names = [item.value if item.kind == "text" else item.source for label in labels for item in label.args[0].args]
        if labels and not len(names) == len(set(names)) == len(breaks) - 1:
            raise ConfigError(f"{quote_value(node.source)} needs {len(breaks) - 1} different labels.")
        self.level_order = names or format_bin_labels(breaks)
        bin_labels = pl.Series([None, *self.level_order, None], dtype=pl.String)
        return "text", lambda batch: bin_labels.gather(
            np.searchsorted(breaks, np.broadcast_to(value(batch), len(batch[ROW_NUMBER_KEY])))
        )


def format_bin_labels(breaks: np.ndarray) -> list[str]:
    """Return a label such as (0,10] for each bin, with enough digits to distinguish all `breaks`."""
    candidates = (
        [np.format_float_positional(end, digits, fractional=False, trim="-") for end in breaks]
        for digits in _BIN_LABEL_DIGITS
    )
    break_labels = next(candidate for candidate in candidates if len(set(candidate)) == len(candidate))
    return [f"({low},{high}]".replace("inf", "Inf") for low, high in pairwise(break_labels)]


def evaluate_constant(node: Node) -> float:
    """Return the value of a constant numeric expression, which may be ±Inf. Raise ConfigError for any other."""
    if node.source.lstrip("+- ").lower() == "inf":
        return -np.inf if node.source.startswith("-") else np.inf
    if node.collect_names() not in ([], ["pi"]) or node.kind in ("text", "list"):
        raise ConfigError(f"expected a plain number in place of {quote_value(node.source)}.")
    return float(compile_function_of_x(node)(None))


def get_integer_argument(call: Node, default: int, minimum: int, maximum: int) -> int:
    """Return the second argument of `call`, or `default`. Raise ConfigError unless it is an integer in range."""
    value = evaluate_constant(call.args[1]) if len(call.args) > 1 else float(default)
    if not value.is_integer() or not minimum <= value <= maximum:
        raise ConfigError(
            f"the second argument of {quote_value(call.source)} must be a whole number from {minimum} to {maximum:,}."
        )
    return int(value)


def _broadcast_to_rows(compute: CompiledExpression, dtype: ColumnDtype) -> CompiledExpression:
    """Wrap `compute` so that a scalar result is repeated for every row of the batch."""

    def compute_broadcast(batch: ColumnBatch) -> Values:
        computed = compute(batch)
        row_count = len(batch[ROW_NUMBER_KEY])
        if dtype != "text" or isinstance(computed, pl.Series):
            return computed if dtype == "text" else np.broadcast_to(computed, row_count)
        return pl.repeat(computed if isinstance(computed, str) else None, row_count, dtype=pl.String, eager=True)

    return compute_broadcast


def _select_by_condition(condition: np.ndarray, if_true: Values, if_false: Values) -> Values:
    """Return `if_true` where `condition` is 1, `if_false` where it is 0, and a missing value elsewhere."""
    if isinstance(if_true, pl.Series):
        return pl.select(
            pl.when(pl.Series(condition == 1)).then(if_true).when(pl.Series(condition == 0)).then(if_false)
        ).to_series()
    return np.where(condition == 1, if_true, np.where(condition == 0, if_false, np.nan))


def _fill_missing(values: Values, fallback: Values) -> Values:
    return values.fill_null(fallback) if isinstance(values, pl.Series) else np.where(np.isnan(values), fallback, values)


def get_summary_dtype(call: Node, argument_dtype: ColumnDtype) -> ColumnDtype:
    """Return the result dtype of the summary `call`. Raise ConfigError for text, which only count() accepts."""
    if argument_dtype == "text" and call.value != "count":
        raise ConfigError(f"{quote_value(call.args[0].source)} is text, so it has no {call.value}.")
    return "date" if argument_dtype == "date" and call.value in ("mean", "median", "min", "max") else "number"


def summarize_by_group(
    function_name: str, values: Values | None, group_codes: pl.Series, group_count: int
) -> np.ndarray:
    """Return the named summary of `values` for each group, ignoring missing values and rows with a null group code."""
    is_included = group_codes.is_not_null().to_numpy() & (True if values is None else ~is_missing_value(values))
    codes = group_codes.fill_null(0).to_numpy()[is_included]
    group_sizes = np.bincount(codes, minlength=group_count)
    if function_name == "count" or values is None:
        return group_sizes.astype(float)
    values = values[is_included]
    if function_name in ("median", "min", "max"):
        frame = pl.LazyFrame({"group": codes, "value": values})
        by_group = frame.group_by("group").agg(getattr(pl.col("value"), function_name)()).collect()
        result = np.full(group_count, np.nan)
        result[by_group["group"].to_numpy()] = by_group["value"].to_numpy()
        return result
    # Polars sums in an order that depends on its thread count, so the last digits would change with --cores.
    with np.errstate(all="ignore"):
        sums = np.where(group_sizes > 0, np.bincount(codes, values, group_count), np.nan)
        if function_name == "sum":
            return sums
        deviations = values - (sums / group_sizes)[codes]
        # Corrects the rounding error of the first sum.
        mean_correction = np.bincount(codes, deviations, group_count) / group_sizes
        if function_name == "mean":
            return sums / group_sizes + mean_correction
        squares = np.bincount(codes, (deviations - mean_correction[codes]) ** 2, group_count)
        return np.where(group_sizes > 1, np.sqrt(squares / (group_sizes - 1)), np.nan)
