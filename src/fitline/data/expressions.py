"""Bind a parsed expression to a table's columns: check its types, and compute it on a batch."""

import difflib
import operator
import re
import unicodedata
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from fitline.config.formula.arithmetic import (
    CONSTANTS,
    FUNCTIONS,
    OPERATORS,
    CompiledExpression,
    compile_arithmetic,
    validate_expression_tree,
)
from fitline.config.formula.syntax import (
    COMPARISON_OPERATORS,
    DATE_FUNCTIONS,
    SPLINE,
    Node,
    has_spline_call,
    make_column_node,
    parse_expression,
)
from fitline.data.parsing.dates import DATE_ORDERS, has_time_zone, parse_dates
from fitline.data.parsing.level_names import ENCODING_ADVICE, find_accent_mismatch
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch, Values, is_missing_value
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, Table, normalize_spelling, to_export_series
from fitline.errors import ConfigError, DataError, format_unknown_name, quote_value
from fitline.results.dataset import ColumnDtype

_COMPARISON_OPERATORS = frozendict(
    zip(
        COMPARISON_OPERATORS,
        (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        strict=True,
    )
)
_MAX_NAME_LENGTH = 200  # A longer entry is not treated as a misspelled column name.
# The difflib ratio from which one text is treated as a misspelling of another.
_MIN_NAME_SIMILARITY = 0.75
_MIN_LEVEL_SIMILARITY = 0.9
TypedComputation = tuple[ColumnDtype, CompiledExpression]


@dataclass(frozen=True)
class Expression:
    """A type-checked expression, with the columns that it reads and the function that computes it."""

    tree: Node
    dtype: ColumnDtype
    columns: list[Column]
    required_columns: list[Column]  # The columns in which a missing value makes the result missing.
    compute: CompiledExpression

    @property
    def source(self) -> str:
        return self.tree.source

    def __call__(self, batch: ColumnBatch) -> Values:
        """Return the value for each row of `batch`. A boolean is 1, 0, or NaN if an input is missing."""
        if self.tree.kind == "name" and self.columns:
            return self.compute(batch)
        with np.errstate(all="ignore"):
            values = self.compute(batch)
        return values if isinstance(values, pl.Series) else np.broadcast_to(values, len(batch[ROW_NUMBER_KEY]))


def parse_column_or_expression(text: str, table: Table) -> Node:
    """Parse a config entry as a literal column name if `table` has that column, and otherwise as an expression."""
    if table.find_column(text):
        return make_column_node(text)
    try:
        tree = parse_expression(text)
        validate_expression_tree(tree)
    except ConfigError:
        if has_spline_call(text):
            raise
        names = [column.name for column in table.columns]
        if len(text) < _MAX_NAME_LENGTH and difflib.get_close_matches(text, names, n=1, cutoff=_MIN_NAME_SIMILARITY):
            raise ConfigError(format_unknown_name("column", text, names)) from None
        if "," in text and all(table.find_column(part) for part in text.split(",")):
            raise ConfigError(f"for several terms write a list, as in [{text}].") from None
        raise
    return tree


def bind_expression(tree: Node, table: Table) -> Expression:
    """Type-check `tree` against the columns of `table`, and return the computable expression."""
    validate_expression_tree(tree)
    return ExpressionBinder(table).bind(tree)


def bind_composite_key(names: list[str], table: Table) -> Expression:
    """Return an expression with a distinct value for each combination of the named columns, joined by " / "."""
    parts = [bind_expression(make_column_node(name), table) for name in names]
    if len(parts) == 1:
        return parts[0]
    columns = [part.columns[0] for part in parts]

    def compute(batch: ColumnBatch) -> pl.Series:
        texts = []
        for column in columns:
            text = to_export_series(batch[column.key], column).cast(pl.String)
            texts.append(text.str.strip_suffix(".0") if column.dtype == "number" else text)
        return pl.select(pl.concat_str(texts, separator=" / ")).to_series()

    tree = Node("list", "", tuple(part.tree for part in parts), " / ".join(column.name for column in columns))
    return Expression(tree, "text", columns, columns, compute)


def rebind_expression(expression: Expression, table: Table) -> Expression:
    """Bind `expression` to another table. Raise DataError if one of its columns has a different dtype there."""
    for fitted_column in expression.columns:
        new_column = table.get_column(fitted_column.name).require_usable()
        if fitted_column.dtype != new_column.dtype:
            raise DataError(
                f"{quote_value(fitted_column.name)} has the type {fitted_column.dtype} in the fitted dataset, "
                f"but {new_column.dtype} in this one. Give both the same type under `types`."
            )
    return bind_expression(expression.tree, table)


def bind_condition(text: str, table: Table) -> Expression:
    """Parse and bind `text`. Raise ConfigError unless the expression is boolean."""
    condition = bind_expression(parse_expression(text), table)
    if condition.dtype != "truth":
        raise ConfigError(f"{quote_value(text)} is not a condition. Compare it, as in {text} > 0.")
    return condition


def parse_date_literal(text: str, table: Table) -> float:
    """Return the date `text` as days since 1970-01-01. Raise ConfigError if it is invalid or ambiguous."""
    orders = [table.settings.dates] if table.settings.dates else DATE_ORDERS
    candidate_days = {parse_dates(pl.Series([text.strip()]), order)[0] for order in orders} - {None}
    if len(candidate_days) != 1:
        raise ConfigError(f'{quote_value(text)} is not a clear date. Write it as "2024-01-31".')
    return candidate_days.pop()


def find_local_time_key(operand: Node, other_operand: Node, table: Table) -> str | None:
    """Return the batch key of the local times of `operand`, if the comparison should use those, or else None.

    Local times are used if `operand` is a column with UTC offsets and `other_operand` is a quoted date with no
    zone.
    """
    column = table.find_column(operand.value) if operand.kind == "name" and other_operand.kind == "text" else None
    if column and column.has_offsets and not has_time_zone(other_operand.value):
        return column.key + LOCAL_TIME_SUFFIX
    return None


def _get_local_times(key: str, compute: CompiledExpression, batch: ColumnBatch) -> np.ndarray:
    """Return the local times stored under `key`, or `compute(batch)` if the batch has none."""
    return batch[key] if key in batch else compute(batch)


class ExpressionBinder:
    """Compiles syntax trees to functions of a batch, checking dtypes and collecting the columns that they read."""

    # In a filter, a missing value is unequal to everything, so `!=` keeps its row. Order comparisons give NaN.
    missing_comparison_results: frozendict[str, float] = frozendict({"==": 0.0, "!=": 1.0})

    def __init__(self, table: Table) -> None:
        self.table = table
        self.columns: dict[str, Column] = {}
        self.required_columns: dict[str, Column] = {}

    def bind(self, tree: Node) -> Expression:
        """Return `tree` as an Expression. Raise ConfigError if it is only a text literal."""
        dtype, compute = self.compile_node(tree)
        if dtype == "text" and not self.columns:
            raise ConfigError(f"{tree.source} is a piece of text. Put a column name in `backticks`, not in quotes.")
        return Expression(tree, dtype, list(self.columns.values()), list(self.required_columns.values()), compute)

    def compile_node(self, node: Node) -> TypedComputation:
        """Return the dtype of `node` and a function that computes it on a batch."""
        if node.kind == "name":
            return self.compile_name(node)
        if node.kind == "text":
            text = unicodedata.normalize("NFC", node.value)
            return "text", lambda _: text
        if node.is_call("I"):
            return self.compile_node(node.args[0])
        if node.kind == "number" or node.is_call(*FUNCTIONS) or node.is_operator(*OPERATORS):
            return "number", compile_arithmetic(node, self.compile_numeric)
        if node.is_call(*DATE_FUNCTIONS):
            return "number", self.compile_date_part(node)
        if node.is_call("is.na"):
            required = dict(self.required_columns)
            _, compute = self.compile_node(node.args[0])
            self.required_columns = required
            return "truth", lambda batch: is_missing_value(compute(batch)).astype(float)
        if node.is_operator(*COMPARISON_OPERATORS):
            return "truth", self.compile_comparison(node.value, *node.args)
        if node.is_operator("in") and node.args[1].kind == "list":
            return "truth", _compile_logical_operator(
                "or", [self.compile_comparison("==", node.args[0], item) for item in node.args[1].args]
            )
        if node.is_operator("and", "or", "not"):
            return "truth", _compile_logical_operator(node.value, [self.compile_condition(arg) for arg in node.args])
        hint = " A spline is a whole predictor, which may interact by `:`." if node.is_call(SPLINE) else ""
        raise ConfigError(f"{quote_value(node.source)} cannot be used here.{hint}")

    def compile_name(self, node: Node) -> TypedComputation:
        """Compile a reference to a column or a constant, and record the column as used."""
        if node.value in CONSTANTS and not self.table.find_column(node.value):
            return "number", lambda _: np.float64(CONSTANTS[node.value])
        column = self.table.get_column(node.value).require_usable()
        self.columns[column.key] = column
        self.required_columns[column.key] = column
        return column.dtype, operator.itemgetter(column.key)

    def compile_numeric(self, node: Node) -> CompiledExpression:
        """Compile `node` as an arithmetic operand. A quoted date becomes days; other text raises ConfigError."""
        dtype, compute = self.compile_node(node)
        if dtype == "text" and node.kind == "text":
            days = np.float64(parse_date_literal(node.value, self.table))
            return lambda _: days
        if dtype == "text":
            raise ConfigError(
                f"{quote_value(node.source)} is text, so it has no arithmetic. Interact it with `:`, or see `types`."
            )
        return compute

    def compile_condition(self, node: Node) -> CompiledExpression:
        """Compile `node`. Raise ConfigError unless it is boolean."""
        dtype, compute = self.compile_node(node)
        if dtype != "truth":
            raise ConfigError(f"{quote_value(node.source)} is not a condition. Compare it with something.")
        return compute

    def compile_date_part(self, node: Node) -> CompiledExpression:
        """Compile a call of year() or month(), which uses the local time of a column with UTC offsets."""
        dtype, compute = self.compile_node(node.args[0])
        if dtype != "date":
            raise ConfigError(f"{node.value}() needs a date, and {quote_value(node.args[0].source)} is not one.")

        column = self.table.find_column(node.args[0].value)
        local_key = f"{column.key}{LOCAL_TIME_SUFFIX}" if column else ""

        def compute_date_part(batch: ColumnBatch) -> np.ndarray:
            days = _get_local_times(local_key, compute, batch)
            months = np.floor(np.nan_to_num(days)).astype("i8").astype("M8[D]").astype("M8[M]").astype("i8")
            year_or_month = months // 12 + 1970 if node.value == "year" else months % 12 + 1
            return year_or_month + 0 * days  # Propagates NaN.

        return compute_date_part

    def compile_comparison(self, symbol: str, *operands: Node) -> CompiledExpression:
        """Compile the comparison `symbol` of two operands. Raise ConfigError if their dtypes are incompatible."""
        self._check_comparison_syntax(symbol, *operands)
        compiled = [self.compile_node(operand) for operand in operands]
        for index, other_index in ((0, 1), (1, 0)):
            if operands[index].kind == "text":
                compiled[index] = (
                    self.compile_text_literal(operands[index], operands[other_index], compiled[other_index][0])
                    or compiled[index]
                )
            if local_key := find_local_time_key(operands[other_index], operands[index], self.table):
                compiled[other_index] = "date", partial(_get_local_times, local_key, compiled[other_index][1])
        (left_dtype, left), (right_dtype, right) = compiled
        if left_dtype != right_dtype and {left_dtype, right_dtype} != {"number", "truth"}:
            raise ConfigError(
                f"cannot compare {quote_value(operands[0].source)} ({left_dtype}) "
                f"with {quote_value(operands[1].source)} "
                f'({right_dtype}). Put text and dates in quotes, as in "2024-01-31". If a column holds '
                "spreadsheet serial dates, give it the type `date` under `types`."
            )
        compare = _COMPARISON_OPERATORS[symbol]
        named_columns = (self.table.find_column(operand.value) for operand in operands if operand.kind == "name")
        is_single_precision = any(column and column.is_single_precision for column in named_columns)
        result_if_missing = self.missing_comparison_results.get(symbol, np.nan)

        def compute(batch: ColumnBatch) -> Any:
            left_values = left(batch)
            right_values = right(batch)
            result = (
                compare(np.float32(left_values), np.float32(right_values))
                if is_single_precision
                else compare(left_values, right_values)
            )
            if isinstance(result, pl.Series):
                return result.cast(pl.Float64).fill_null(result_if_missing).to_numpy()
            if isinstance(left_values, str):
                return np.float64(result)
            return np.where(np.isnan(left_values) | np.isnan(right_values), result_if_missing, result)

        return compute

    def _check_comparison_syntax(self, symbol: str, left: Node, right: Node) -> None:
        """Raise ConfigError for a chained comparison, an unquoted level, or a comparison with a missing value."""
        if left.is_operator("<", "<=", ">", ">=") and symbol not in ("==", "!="):
            raise ConfigError(f"write {quote_value(left.source)} and the next comparison apart, joined by `and`.")
        left_column = self.table.find_column(left.value) if left.kind == "name" else None
        is_level = left_column is not None and right.value in (left_column.levels or [])
        if is_level and right.kind == "name" and not self.table.find_column(right.value):
            raise ConfigError(f'put the value in quotes, as in {left.source} {symbol} "{right.value}".')
        if (right.kind, right.value) in (("text", ""), ("name", "NA")) and not self.table.find_column("NA"):
            raise ConfigError(f"a missing value equals nothing. Test for one with is.na({left.source}).")

    def compile_text_literal(
        self, literal: Node, other_operand: Node, other_dtype: ColumnDtype
    ) -> TypedComputation | None:
        """Compile a quoted `literal` as a date if `other_operand` is a date, and otherwise return None.

        Raise an error if the literal looks like a misspelled level of the column that it is compared with.
        """
        if other_dtype == "date":
            return "date", self.compile_numeric(literal)
        column = self.table.find_column(other_operand.value) if other_operand.kind == "name" else None
        levels = (column.levels if column else None) or []
        similar_levels = [level for level in levels if normalize_spelling(level) == normalize_spelling(literal.value)]
        if not similar_levels and not re.search(r"\d", literal.value):
            similar_levels = difflib.get_close_matches(literal.value, levels, cutoff=_MIN_LEVEL_SIMILARITY)
        if column and column.dtype == "text":
            _check_accent_mismatch(unicodedata.normalize("NFC", literal.value), column, self.table)
        if similar_levels and unicodedata.normalize("NFC", literal.value) not in similar_levels:
            raise ConfigError(format_unknown_name(f"value of {other_operand.value},", literal.value, similar_levels))
        return None


def _check_accent_mismatch(text: str, column: Column, table: Table) -> None:
    """Raise DataError if `column` lacks the value `text`, but has one that equals it apart from accents."""
    levels = column.levels
    if levels is None and not text.isascii():
        values = table.load_column(column).drop_nulls()
        levels = [text] if text in values else values.filter(values.str.contains("[^[:ascii:]]")).unique().to_list()
    if levels and text not in levels and (mismatch := find_accent_mismatch([text], sorted(levels))):
        raise DataError(
            f"no value of {quote_value(column.name)} is {quote_value(text)}, but {quote_value(mismatch[1])} "
            f"matches it if accents are ignored. {ENCODING_ADVICE} Otherwise write the value as the file does."
        )


def _compile_logical_operator(connective: str, operands: list[CompiledExpression]) -> CompiledExpression:
    """Compile `and`, `or` or `not` in three-valued logic, as in R: NaN results only if no operand decides."""
    if connective == "not":
        return lambda batch: 1 - operands[0](batch)
    decisive = 1.0 if connective == "or" else 0.0

    def combine(a: Any, b: Any) -> np.ndarray:
        return np.where((a == decisive) | (b == decisive), decisive, (a + b) / 2)

    return lambda batch: reduce(combine, (operand(batch) for operand in operands))
