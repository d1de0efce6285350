"""The tokenizer and parser of terms, filters and formulas, with R's operator precedence."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NoReturn

from fitline import limits
from fitline.errors import ConfigError, quote_value

CATEGORY_FUNCTIONS = ("C", "factor", "as.factor")
PERIOD_NUMBER = "period number"  # The rank of a time among the periods. Only `event` generates this call.
OFFSET = "offset"  # marks a term whose coefficient is 1
DATE_FUNCTIONS = ("year", "month")
AGGREGATE_FUNCTIONS = ("mean", "median", "sum", "sd", "min", "max", "count")
SHIFT_FUNCTIONS = ("lag", "lead", "diff")
SPLINE = "spline"
DEFAULT_SPLINE_DF = 4  # Three interior knots fit most shapes with few coefficients.


@dataclass(frozen=True)
class Node:
    """A node of a syntax tree. Equality ignores `source`, the original text, and therefore whitespace."""

    kind: Literal["number", "text", "name", "call", "keyword", "operator", "list"]
    value: str
    args: tuple[Node, ...] = ()
    source: str = field(default="", compare=False)

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants in pre-order."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.args))

    def collect_names(self) -> list[str]:
        """Return the distinct variable names in this subtree, in order of appearance."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))

    def is_operator(self, *operators: str) -> bool:
        return self.kind == "operator" and self.value in operators

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions


def make_column_node(name: str) -> Node:
    return Node("name", name, source=name)


_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
      | (?P<word>(?:[^\W\d]|\.)[\w.]*)
      | `(?P<name>[^`]+)`
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>\*\*|[<>=!]=|&&|\|\||%in%|[-+*/^<>~:&|!(),=\[\]])""",
    re.VERBOSE,
)
_SYNONYMS = frozendict({"**": "^", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "%in%": "in"})
_WORD_OPERATORS = ("and", "or", "not", "in")
_BOOLEAN_LITERALS = frozendict(true="1.0", false="0.0")
KEYWORD_ARGUMENTS = ("by", "labels")
# The spline functions of fitline and R. Any keyword is parsed, so that the error can be about the function.
SPLINE_FUNCTIONS = ("spline", "ns", "bs", "s", "poly")
COMMA_HINT = ' In a YAML list, an entry with a comma needs quotes, as in [z, "spline(x, 4)"].'
COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_INFIX_PRECEDENCE = frozendict(
    {"~": 1, "or": 2, "and": 3}
    | dict.fromkeys((*COMPARISON_OPERATORS, "in", "not"), 5)
    | {"+": 6, "-": 6, "*": 7, "/": 7, ":": 8, "^": 10}
)
_PREFIX_PRECEDENCE = frozendict({"not": 4, "-": 9, "+": 9})


@dataclass(frozen=True)
class _Token:
    kind: str
    value: str
    start: int
    end: int


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Node:
    """Return the syntax tree of an expression or formula. A chain of `+`, `and` or `or` is one flat node."""
    if len(text) > limits.MAX_EXPRESSION_LENGTH:
        raise ConfigError(f"an expression may have at most {limits.MAX_EXPRESSION_LENGTH:,} characters.")
    parser = _Parser(text)
    tree = parser.parse_infix(0, 0)
    if parser.next_token.kind != "end":
        parser.raise_syntax_error()
    return tree


def has_spline_call(text: str) -> bool:
    """Return whether `text` contains the start of a call to a spline function, such as `spline(` or `ns(`."""
    return any(function in SPLINE_FUNCTIONS for function in re.findall(r"([\w.]+)\(", text))


def _tokenize(text: str) -> Iterator[_Token]:
    """Yield the tokens of `text` with operator synonyms normalized, and then an "end" token."""
    position = 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        match = _TOKEN.match(text, position)
        if match is None:
            hint = "Put an odd column name in `backticks`."
            raise ConfigError(f"cannot read {quote_value(text)}: unexpected {text[position]!r}. {hint}")
        kind = str(match.lastgroup)
        value = match[kind]
        if kind == "symbol" or (kind == "word" and value in _WORD_OPERATORS):
            kind = "symbol"
            value = _SYNONYMS.get(value, value)
        yield _Token(kind, value, position, match.end())
        position = match.end()
    yield _Token("end", "", position, position)


class _Parser:
    """A precedence-climbing parser over the tokens of one expression."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_tokenize(text))
        self.position = 0

    @property
    def next_token(self) -> _Token:
        return self.tokens[self.position]

    def accept_symbol(self, symbol: str) -> bool:
        """Consume the next token if it is `symbol`, and return whether it was."""
        is_next = self.next_token.kind == "symbol" and self.next_token.value == symbol
        if is_next:
            self.position += 1
        return is_next

    def expect_symbol(self, symbol: str) -> None:
        """Consume `symbol`, or raise ConfigError."""
        if not self.accept_symbol(symbol):
            self.raise_syntax_error()

    def raise_syntax_error(self) -> NoReturn:
        """Raise ConfigError for the next token, with a hint about the likely cause."""
        problem = (
            "it ends too early" if self.next_token.kind == "end" else f"unexpected {quote_value(self.next_token.value)}"
        )
        hint = ""
        if self.next_token.kind == "word":
            hint = " Put a column name with spaces in `backticks`."
        elif self.next_token.kind == "symbol" and self.next_token.value == "=":
            hint = " Compare with ==."
        elif self.next_token.kind == "end" and has_spline_call(self.text) and "," not in self.text:
            hint = COMMA_HINT
        elif "::" in self.text:
            hint = " Leave out the name of R's package."
        raise ConfigError(f"cannot read {quote_value(self.text)}: {problem}.{hint}")

    def get_source_from(self, start: int) -> str:
        """Return the source text from offset `start` to the end of the last consumed token."""
        return self.text[start : self.tokens[self.position - 1].end]

    def increment_depth(self, depth: int) -> int:
        """Return `depth` + 1, or raise ConfigError at the nesting limit."""
        if depth >= limits.MAX_EXPRESSION_DEPTH:
            raise ConfigError(f"{quote_value(self.text)} nests more than {limits.MAX_EXPRESSION_DEPTH} levels deep.")
        return depth + 1

    def parse_infix(self, min_precedence: int, depth: int) -> Node:
        """Parse an operand and all following infix operators with a precedence above `min_precedence`."""
        start = self.next_token.start
        left = self.parse_operand(self.increment_depth(depth))
        while self.next_token.kind == "symbol" and _INFIX_PRECEDENCE.get(self.next_token.value, 0) > min_precedence:
            depth = self.increment_depth(depth)
            operator = self.next_token.value
            self.position += 1
            if operator == "not":
                self.expect_symbol("in")
            precedence = _INFIX_PRECEDENCE[operator]
            if operator == "^":
                precedence -= 1  # a power binds to the right, and its exponent may have a sign
            operands = [left, self.parse_infix(precedence, depth)]
            while operator in ("+", "and", "or") and self.accept_symbol(operator):
                operands.append(self.parse_infix(precedence, depth))
            left = Node("operator", "in" if operator == "not" else operator, (*operands,), self.get_source_from(start))
            if operator == "not":
                left = Node("operator", "not", (left,), left.source)
        return left

    def parse_operand(self, depth: int) -> Node:
        """Parse a prefix operation, a parenthesized expression, a list, a call, a literal or a name."""
        token = self.next_token
        for prefix, precedence in _PREFIX_PRECEDENCE.items():
            if self.accept_symbol(prefix):
                return Node(
                    "operator", prefix, (self.parse_infix(precedence, depth),), self.get_source_from(token.start)
                )
        if self.accept_symbol("("):
            inner = self.parse_infix(0, depth)
            self.expect_symbol(")")
            return inner
        if self.accept_symbol("["):
            return Node("list", "", self.parse_arguments("]", depth), self.get_source_from(token.start))
        if token.kind in ("symbol", "end"):
            self.raise_syntax_error()
        self.position += 1
        if token.kind == "word" and self.accept_symbol("("):
            args = self.parse_arguments(")", depth, allow_any_keyword=token.value in SPLINE_FUNCTIONS)
            if token.value == "c":
                return Node("list", "", args, self.get_source_from(token.start))
            return Node("call", token.value, args, self.get_source_from(token.start))
        return _make_leaf_node(token)

    def parse_arguments(self, closing: str, depth: int, allow_any_keyword: bool = False) -> tuple[Node, ...]:
        """Parse comma-separated arguments, and consume the `closing` bracket."""
        if closing == ")" and self.accept_symbol(closing):
            return ()
        items = [self.parse_argument(depth, allow_any_keyword)]
        while self.accept_symbol(","):
            items.append(self.parse_argument(depth, allow_any_keyword))
        self.expect_symbol(closing)
        return tuple(items)

    def parse_argument(self, depth: int, allow_any_keyword: bool) -> Node:
        """Parse one positional or `keyword = value` argument."""
        start = self.next_token.start
        value = self.parse_infix(0, depth)
        if value.kind == "name" and value.value == "na.rm" and self.accept_symbol("="):
            raise ConfigError(f"leave na.rm out of {quote_value(self.text)}: missing values are always skipped.")
        if value.kind == "name" and (allow_any_keyword or value.value in KEYWORD_ARGUMENTS) and self.accept_symbol("="):
            return Node("keyword", value.value, (self.parse_infix(0, depth),), self.get_source_from(start))
        return value


def _make_leaf_node(token: _Token) -> Node:
    """Return the node of a number, string, boolean or column name. A boolean becomes 1.0 or 0.0."""
    if token.kind == "number":
        if not math.isfinite(float(token.value)):
            raise ConfigError(f"the number {quote_value(token.value)} is too large.")
        return Node("number", repr(float(token.value)), source=token.value)
    if token.kind == "text":
        return Node("text", token.value[1:-1], source=token.value)
    if token.kind == "word" and token.value.lower() in _BOOLEAN_LITERALS:
        return Node("number", _BOOLEAN_LITERALS[token.value.lower()], source=token.value)
    return make_column_node(token.value)


def parse_spline_df(call: Node) -> int:
    """Return the degrees of freedom of a spline() call, or raise ConfigError if they are invalid."""
    if len(call.args) != 2 or call.args[0].kind == "keyword":
        raise ConfigError(f"a spline takes a number and its degrees of freedom: write {suggest_spline_call(call)}.")
    df = call.args[1]
    if df.kind == "keyword" and df.value == "df":
        (df,) = df.args
    if df.kind != "number" or float(df.value) not in range(1, limits.MAX_SPLINE_DF + 1):
        raise ConfigError(
            f"{quote_value(df.source)} cannot be the degrees of freedom of a spline. Give a whole number from 1 to "
            f"{limits.MAX_SPLINE_DF}, as in {suggest_spline_call(call)}."
        )
    return int(float(df.value))


def suggest_spline_call(call: Node) -> str:
    """Return the text of a valid spline() call that reuses the variable and any valid df of `call`."""
    x = call.args[0].source if call.args and call.args[0].kind != "keyword" else "x"
    df_arguments = (arg.args[0] if arg.kind == "keyword" and arg.value == "df" else arg for arg in call.args[1:])
    valid_dfs = (
        arg.source
        for arg in df_arguments
        if arg.kind == "number" and float(arg.value) in range(1, limits.MAX_SPLINE_DF + 1)
    )
    return f"{SPLINE}({x}, {next(valid_dfs, DEFAULT_SPLINE_DF)})"
