"""An independent expression evaluator for the cross-check. It shares only the syntax tree with the fit."""

import operator
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, pairwise
from typing import Any

import numpy as np
import polars as pl

from fitline.config.formula.syntax import COMPARISON_OPERATORS, PERIOD_NUMBER, Node
from fitline.data.expressions import find_local_time_key, parse_date_literal
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, Table

_OPERATIONS = frozendict(
    {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}
    | {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
)
_CONSTANTS = frozendict({"pi": np.pi, "na": np.nan, "inf": np.inf})
_MISSING_BOOLEAN = 0.5  # With this value for a missing boolean, `and` is min and `or` is max.
_MIN_BIN_DIGITS = 4


def evaluate_term(node: Node, table: Table, batch: ColumnBatch) -> Any:
    """Return the values of a model's term or filter for the rows of `batch`."""
    return Evaluator(table, batch).evaluate(node)


def is_missing(values: Any) -> np.ndarray:
    """Return a boolean mask of the null or NaN entries of `values`."""
    return values.is_null().to_numpy() if isinstance(values, pl.Series) else values != values


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a syntax tree on one batch of a table.

    A value is a float array with NaN for missing, a string Series, or one number or string for all rows.
    """

    table: Table
    batch: ColumnBatch
    # Returns the values of a node that needs other rows, such as a mean or a lag, and None for any other node.
    get_known_values: Callable[[Node], Any] = lambda _: None
    # In `derive`, == and != with a missing value give missing. Elsewhere a missing value is unequal to any other.
    is_derivation: bool = False

    def evaluate_column(self, node: Node) -> Any:
        """Return one value for each row of the batch."""
        values = self.evaluate(node)
        row_count = len(self.batch[ROW_NUMBER_KEY])
        if isinstance(values, str):
            return pl.Series([values]).new_from_index(0, row_count)
        return values if isinstance(values, pl.Series) else np.broadcast_to(values, row_count)

    def evaluate(self, node: Node) -> Any:
        """Return the value of `node`, which is a scalar if it is the same in all rows."""
        if (known_values := self.get_known_values(node)) is not None:
            return known_values
        match node.kind:
            case "number":
                return np.float64(node.value)
            case "text":
                return unicodedata.normalize("NFC", node.value)
            case "name":
                column = self.table.find_column(node.value)
                return self.batch[column.key] if column else np.float64(_CONSTANTS[node.value.lower()])
            case "list":  # an entity of several columns
                return pl.DataFrame(
                    {str(index): self.evaluate(part) for index, part in enumerate(node.args)}
                ).hash_rows()
            case "call":
                return self._evaluate_call(node)
        return self._evaluate_operator(node)

    def _evaluate_number(self, node: Node) -> Any:
        """Evaluate `node` in a numeric context, where a string literal is parsed as a date."""
        values = self.evaluate(node)
        return np.float64(parse_date_literal(values, self.table)) if isinstance(values, str) else values

    def _find_column(self, node: Node) -> Column | None:
        """Return the column that `node` names, or None if it is not a column name."""
        return self.table.find_column(node.value) if node.kind == "name" else None

    def _evaluate_operator(self, node: Node) -> Any:
        first_argument, *other_arguments = node.args
        if node.is_operator(*COMPARISON_OPERATORS):
            return self._compare(node.value, first_argument, other_arguments[0])
        if node.is_operator("in"):
            return _combine_booleans(
                np.maximum, [self._compare("==", first_argument, item) for item in other_arguments[0].args]
            )
        operands = list(map(self._evaluate_number, node.args))
        if node.is_operator("and", "or"):
            return _combine_booleans(np.minimum if node.value == "and" else np.maximum, operands)
        if not other_arguments:
            return {"not": 1 - operands[0], "-": -operands[0], "+": operands[0]}[node.value]
        return reduce(_OPERATIONS[node.value], operands)

    def _compare(self, symbol: str, left: Node, right: Node) -> np.ndarray:
        """Apply the comparison operator `symbol`, and return 1 for true, 0 for false and NaN for missing."""
        operands = [
            self.batch[key]
            if (key := find_local_time_key(operand, other, self.table) or "") in self.batch
            else self.evaluate(operand)
            for operand, other in ((left, right), (right, left))
        ]
        if not all(isinstance(operand, str | pl.Series) for operand in operands):
            is_single_precision = any(
                column and column.is_single_precision for column in map(self._find_column, (left, right))
            )
            numbers = (
                parse_date_literal(operand, self.table) if isinstance(operand, str) else operand for operand in operands
            )
            operands = [np.asarray(operand, "f4" if is_single_precision else "f8") for operand in numbers]
        result = _OPERATIONS[symbol](*operands)
        if isinstance(result, pl.Series):
            result = result.cast(pl.Float64).to_numpy()
        else:
            result = np.where(is_missing(operands[0]) | is_missing(operands[1]), np.nan, result)
        if self.is_derivation or symbol not in ("==", "!="):
            return result
        return np.where(np.isnan(result), float(symbol == "!="), result)

    def _evaluate_call(self, call: Node) -> Any:
        first_argument, *other_arguments = call.args
        match call.value:
            case "I":
                return self.evaluate(first_argument)
            case "is.na":
                return is_missing(self.evaluate_column(first_argument)).astype(float)
            case "ifelse" | "coalesce" | "min" | "max":
                return self._evaluate_selection(call)
            case "round":
                return np.round(
                    self._evaluate_number(first_argument),
                    int(self.evaluate(other_arguments[0])) if other_arguments else 0,
                )
            case "scale":
                mean, sd = (self.evaluate(replace(call, value=function)) for function in ("mean", "sd"))
                return (self.evaluate(first_argument) - mean) / sd
            case "cut":
                return self._cut_into_bins(call)
            case "year" | "month":
                return self._get_date_part(call.value, first_argument)
        values = self._evaluate_number(first_argument)
        if call.value == PERIOD_NUMBER:
            return sum(1.0 - (values <= self.evaluate(cutoff)) for cutoff in other_arguments)
        return getattr(np, call.value)(values)

    def _evaluate_selection(self, call: Node) -> Any:
        """Evaluate a call that selects one of its arguments in each row: ifelse, coalesce, min or max."""
        arguments = [pl.Series(self.evaluate_column(argument), nan_to_null=True) for argument in call.args]
        option_indices = range(call.value == "ifelse", len(arguments))
        if any(arguments[index].dtype != pl.String and call.args[index].value != "NA" for index in option_indices):
            for index in option_indices:
                if call.args[index].kind == "text":
                    arguments[index] = pl.Series(
                        np.full(len(arguments[index]), self._evaluate_number(call.args[index]))
                    )
        if call.value in ("min", "max"):
            return reduce(np.minimum if call.value == "min" else np.maximum, map(pl.Series.to_numpy, arguments))
        if call.value == "coalesce":
            choice = pl.coalesce(arguments)
        else:
            condition, if_true, if_false = arguments
            choice = pl.when(condition == 1).then(if_true).when(condition == 0).then(if_false)
        values = pl.select(choice).to_series()
        return values if values.dtype == pl.String else values.to_numpy()

    def _get_date_part(self, part: str, node: Node) -> np.ndarray:
        """Return the year or month, as `part` specifies, of the dates in `node`, in local time where that is stored."""
        column = self._find_column(node)
        days = self.batch.get(column.key + LOCAL_TIME_SUFFIX) if column else None
        days = self.evaluate_column(node) if days is None else days
        dates = pl.Series(np.floor(days), nan_to_null=True).cast(pl.Int32).cast(pl.Date)
        return getattr(dates.dt, part)().cast(pl.Float64).to_numpy()

    def _cut_into_bins(self, call: Node) -> pl.Series:
        """Evaluate cut(), and return the label of each row's right-closed bin, or null outside all bins."""
        argument, breaks, *keywords = call.args
        if breaks.kind == "list":
            edges = [float(self.evaluate(edge)) for edge in breaks.args]
        else:
            low, high = (self.evaluate(Node("call", extreme, (argument,)))[0] for extreme in ("min", "max"))
            margin = (high - low) / 1000
            edges = [low - margin, *np.linspace(low, high, int(self.evaluate(breaks)) + 1)[1:-1], high + margin]
        labels = [
            item.value if item.kind == "text" else item.source for keyword in keywords for item in keyword.args[0].args
        ]
        exceeded_edge_counts = np.sum([self.evaluate_column(argument) > edge for edge in edges], axis=0)
        return pl.Series([None, *(labels or _format_bin_labels(edges)), None], dtype=pl.String).gather(
            exceeded_edge_counts
        )


def _combine_booleans(connective: np.ufunc, booleans: list[Any]) -> np.ndarray:
    """Combine `booleans` in three-valued logic. `connective` is np.minimum for `and`, or np.maximum for `or`."""
    result = reduce(connective, [np.nan_to_num(operand, nan=_MISSING_BOOLEAN) for operand in booleans])
    return np.where(result == _MISSING_BOOLEAN, np.nan, result)


def _format_bin_labels(edges: list[float]) -> list[str]:
    """Return a label such as (0,10] for each bin, with the minimum number of digits that distinguishes the `edges`."""
    candidate_labels = (
        [np.format_float_positional(edge, digits, fractional=False, trim="-").replace("inf", "Inf") for edge in edges]
        for digits in count(_MIN_BIN_DIGITS)
    )
    texts = next(texts for texts in candidate_labels if len(set(texts)) == len(set(edges)))
    return [f"({lower},{upper}]" for lower, upper in pairwise(texts)]
