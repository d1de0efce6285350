"""The allow-list of functions and operators, and the compilation of arithmetic to NumPy."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from fitline.config.formula.syntax import (
    AGGREGATE_FUNCTIONS,
    CATEGORY_FUNCTIONS,
    DATE_FUNCTIONS,
    OFFSET,
    SHIFT_FUNCTIONS,
    SPLINE,
    SPLINE_FUNCTIONS,
    Node,
    parse_spline_df,
    suggest_spline_call,
)
from fitline.errors import ConfigError, quote_value

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    # Unlike np.abs this keeps an imaginary part, which complex-step derivatives need.
    "abs": lambda value: value * np.sign(np.real(value)),
    "I": lambda value: value,
}
_HINTS_BY_FUNCTION = frozendict(cbind=" Make y the successes, and set `trials` to the successes plus the failures.")
# Functions allowed only in `derive` and `aggregate`, with their (min, max) number of positional arguments.
DERIVE_FUNCTION_ARITIES = frozendict(
    {
        **dict.fromkeys((*AGGREGATE_FUNCTIONS, "scale", "rank", "floor"), (1, 1)),
        **dict.fromkeys((*SHIFT_FUNCTIONS, "round"), (1, 2)),
        **dict.fromkeys(("min", "max"), (1, 100)),
        **{"count": (0, 1), "ifelse": (3, 3), "coalesce": (2, 100), "cut": (2, 2)},
    }
)
_KEYWORD_BY_FUNCTION = frozendict({**dict.fromkeys((*AGGREGATE_FUNCTIONS, "scale", "rank"), "by"), "cut": "labels"})
OPERATORS: frozendict[str, Callable[[Any, Any], Any]] = frozendict(
    {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}
)
CONSTANTS = frozendict({"pi": math.pi})

CompiledExpression = Callable[[Any], Any]


def validate_expression_tree(tree: Node, allow_derive_functions: bool = False) -> None:
    """Raise ConfigError for a call that is not on the allow-list, or a constant power that is not finite.

    `allow_derive_functions` permits the functions of `derive` and `aggregate`, such as lag() and mean().
    """
    allowed = [
        *FUNCTIONS,
        *DATE_FUNCTIONS,
        "is.na",
        *(DERIVE_FUNCTION_ARITIES if allow_derive_functions else ["C", SPLINE]),
    ]
    for node in tree.walk():
        if node.is_call(*DERIVE_FUNCTION_ARITIES):
            _validate_derive_call(node, allow_derive_functions)
            continue
        if node.is_call(*SPLINE_FUNCTIONS):
            _validate_spline_call(node)
            continue
        if node.kind == "call" and node.value not in (*allowed, *CATEGORY_FUNCTIONS, OFFSET):
            hint = _HINTS_BY_FUNCTION.get(node.value, "")
            raise ConfigError(f"{quote_value(node.value)} is not allowed. Functions: {', '.join(allowed)}.{hint}")
        if node.kind == "call" and len(node.args) != 1:
            raise ConfigError(f"{node.value}() takes one argument, in {quote_value(node.source)}.")
        if node.is_operator("^") and all(_is_number_or_arithmetic_operator(part) for part in node.walk()):
            with np.errstate(all="ignore"):
                if not np.isfinite(compile_arithmetic(node, _reject_node)(None)):
                    raise ConfigError(f"{quote_value(node.source)} is not a finite number.")


def _validate_spline_call(node: Node) -> None:
    """Raise ConfigError unless `node` is a valid spline() call. R's ns(), bs(), s() and poly() are rejected."""
    if not node.is_call(SPLINE):
        polynomial_hint = " Or write the powers out, as in x + I(x^2)." if node.is_call("poly") else ""
        raise ConfigError(
            f"{quote_value(node.value)} is not allowed. "
            f"For a curve write {suggest_spline_call(node)}, a natural cubic spline "
            f"with the knots of R's ns().{polynomial_hint}"
        )
    parse_spline_df(node)


def _validate_derive_call(node: Node, allow_derive_functions: bool) -> None:
    """Raise ConfigError if a `derive` function is not allowed here, or has an invalid keyword or argument count."""
    if not allow_derive_functions:
        raise ConfigError(
            f"{node.value}() makes a column. Name it under the dataset's `derive`, and use that name here."
        )
    keywords = [arg.value for arg in node.args if arg.kind == "keyword"]
    if keywords not in ([], [_KEYWORD_BY_FUNCTION.get(node.value)]):
        hint = " It runs within the dataset's `entity`." if node.value in SHIFT_FUNCTIONS else ""
        raise ConfigError(f"{node.value}() takes no `{keywords[-1]} =`, in {quote_value(node.source)}.{hint}")
    min_arguments, max_arguments = DERIVE_FUNCTION_ARITIES[node.value]
    if not min_arguments <= len(node.args) - len(keywords) <= max_arguments:
        if min_arguments == max_arguments:
            expected_count = f"{min_arguments}"
        elif max_arguments == min_arguments + 1:
            expected_count = f"{min_arguments} or {max_arguments}"
        else:
            expected_count = f"at least {min_arguments}"
        hint = f" For groups, write {node.value}(x, by = g)." if _KEYWORD_BY_FUNCTION.get(node.value) == "by" else ""
        noun = "arguments" if max_arguments > 1 else "argument"
        raise ConfigError(f"{node.value}() takes {expected_count} {noun}, in {quote_value(node.source)}.{hint}")


def _is_number_or_arithmetic_operator(node: Node) -> bool:
    return node.kind == "number" or node.is_operator(*OPERATORS)


def compile_arithmetic(node: Node, compile_other: Callable[[Node], CompiledExpression]) -> CompiledExpression:
    """Return a function that evaluates `node` on NumPy values.

    `compile_other` compiles each non-arithmetic subtree, such as a column name. Its results receive the same input.
    """
    if node.kind == "number":
        number = np.float64(node.value)
        return lambda _: number
    if not (node.is_call(*FUNCTIONS) or node.is_operator(*OPERATORS)):
        return compile_other(node)
    first, *rest = (compile_arithmetic(arg, compile_other) for arg in node.args)
    if node.kind == "call":
        function = FUNCTIONS[node.value]
        return lambda inputs: function(first(inputs))
    if not rest:
        return first if node.value == "+" else lambda inputs: -first(inputs)
    combine = OPERATORS[node.value]
    return lambda inputs: reduce(combine, [part(inputs) for part in rest], first(inputs))


def compile_function_of_x(tree: Node) -> CompiledExpression:
    """Validate `tree`, and compile it to a function of the single variable `x`."""

    def compile_leaf(node: Node) -> CompiledExpression:
        """Compile `x` or a named constant, and reject any other node."""
        if node.kind == "name" and node.value == "x":
            return lambda x: x
        if node.kind == "name" and node.value in CONSTANTS:
            return lambda _: np.float64(CONSTANTS[node.value])
        return _reject_node(node)

    validate_expression_tree(tree)
    return compile_arithmetic(tree, compile_leaf)


def _reject_node(node: Node) -> CompiledExpression:
    """Raise ConfigError for a node that is not arithmetic in `x`."""
    raise ConfigError(f"{quote_value(node.source)} cannot be used here: write arithmetic in the variable x.")
