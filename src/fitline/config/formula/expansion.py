"""Expand an R-style formula into its terms, in R's order."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fitline import limits
from fitline.config.formula.arithmetic import CONSTANTS, validate_expression_tree
from fitline.config.formula.syntax import (
    CATEGORY_FUNCTIONS,
    COMPARISON_OPERATORS,
    Node,
    make_column_node,
    parse_expression,
)
from fitline.errors import ConfigError, quote_value

Term = tuple[Node, ...]  # one variable, or the variables of an interaction
_Terms = list[frozenset[Node]]
_PLAIN_YAML = re.compile(r"[^\W\d][\w.()]*")  # Text that needs no quotes in a YAML list.


@dataclass(frozen=True)
class Formula:
    response: Node
    terms: tuple[Term, ...]
    intercept: bool


def split_formula(text: str) -> tuple[Node, Node]:
    """Parse and validate the formula `text`, and return its left-hand and right-hand sides."""
    tree = parse_expression(text)
    if not tree.is_operator("~"):
        raise ConfigError(f"{quote_value(text)} has no ~. Write it as y ~ x1 + x2.")
    reject_multipart_formula(tree)
    validate_expression_tree(tree)
    return tree.args[0], tree.args[1]


def expand_formula(
    text: str, dot_columns: Sequence[str], resolve_column_name: Callable[[str], str] | None = None
) -> Formula:
    """Return the response, the terms in R's order, and the intercept flag of the formula `text`.

    `dot_columns` are the columns that `.` expands to. `resolve_column_name` maps a name to its spelling in the table,
    and is None until the table is read.
    """
    response, right_side = split_formula(text)
    expansion = _FormulaExpander(dot_columns, resolve_column_name)
    terms = [
        term for term in expansion.expand_terms(right_side, True) if term != {expansion.canonicalize_node(response)}
    ]
    order = {variable: position for position, variable in enumerate(expansion.variables)}
    ordered = (tuple(sorted(term, key=order.__getitem__)) for term in sorted(terms, key=len))
    ordered = (tuple(map(expansion.variables.__getitem__, term)) for term in ordered)
    return Formula(response, tuple(ordered), expansion.intercept)


class _FormulaExpander:
    """Expands a right-hand side, and records its variables and whether it has an intercept."""

    def __init__(self, dot_columns: Sequence[str], resolve_column_name: Callable[[str], str] | None) -> None:
        self.resolve_column_name = resolve_column_name
        self.dot_columns = dot_columns
        self.intercept = True
        self.variables: dict[Node, Node] = {}  # the first spelling of each canonical node

    def register_variable(self, node: Node) -> frozenset[Node]:
        """Record the first spelling of `node`, and return the term that contains only this variable."""
        self.variables.setdefault(self.canonicalize_node(node), node)
        return frozenset([self.canonicalize_node(node)])

    def canonicalize_node(self, node: Node) -> Node:
        """Return a form of `node` that is equal for `Hits` and `hits`, and for C(a) and factor(a)."""
        if node.kind == "name" and self.resolve_column_name and node.value not in CONSTANTS:
            return make_column_node(self.resolve_column_name(node.value))
        value = "C" if node.is_call(*CATEGORY_FUNCTIONS) else node.value
        return Node(node.kind, value, tuple(map(self.canonicalize_node, node.args)), node.source)

    def expand_terms(self, node: Node, is_added: bool) -> _Terms:
        """Return the terms of `node`, each a set of variables. `is_added` is False under a minus sign."""
        if node.kind == "number" and node.value in ("0.0", "1.0"):
            self.intercept = (node.value == "1.0") == is_added
            return []
        if node == make_column_node("."):
            return _deduplicate_terms(self.register_variable(make_column_node(name)) for name in self.dot_columns)
        if node.kind in ("name", "call") or node.is_operator(*COMPARISON_OPERATORS):
            return [self.register_variable(node)]
        if node.is_operator("+"):
            return _deduplicate_terms(term for arg in node.args for term in self.expand_terms(arg, is_added))
        if node.is_operator("-"):
            kept = self.expand_terms(node.args[0], is_added) if len(node.args) == 2 else []
            removed = set(self.expand_terms(node.args[-1], not is_added))
            # A column that `.` leaves out anyway, such as a label, may still be removed.
            if self.resolve_column_name and removed and removed.isdisjoint(kept) and node.args[-1].kind != "name":
                raise ConfigError(
                    f"{quote_value(node.args[-1].source)} is not among the terms before it, so `-` removes nothing."
                )
            return [term for term in kept if term not in removed]
        if node.is_operator("^"):
            return self.expand_power(node, is_added)
        if node.is_operator(":", "*", "/") and all(arg.kind != "number" for arg in node.args):
            left, right = (self.expand_terms(arg, is_added) for arg in node.args)
            if node.value == "/":
                return _deduplicate_terms([*left, *_cross_terms([frozenset().union(*left)], right)])
            interactions = _cross_terms(left, right)
            return interactions if node.value == ":" else _deduplicate_terms([*left, *right, *interactions])
        raise ConfigError(f"{quote_value(node.source)} is not a term of a formula. Put arithmetic inside I().")

    def expand_power(self, node: Node, is_added: bool) -> _Terms:
        """Expand `(a + b + ...)^n` to all interactions up to order n."""
        base = self.expand_terms(node.args[0], is_added)
        order = node.args[1]
        if len(base) < 2:
            raise ConfigError(
                f"in a formula {quote_value(node.source)} crosses a term with itself, and would be fitted as "
                f"{quote_value(node.args[0].source)}. For the power, write I({node.source})."
            )
        if order.kind != "number" or float(order.value) < 1 or not float(order.value).is_integer():
            raise ConfigError(f"the power in {quote_value(node.source)} must be a whole number, or inside I().")
        terms = base
        for _ in range(min(int(float(order.value)), len(base)) - 1):
            terms = _cross_terms(base, terms)
        return terms


def _cross_terms(left: _Terms, right: _Terms) -> _Terms:
    """Return the distinct interactions of each term of `left` with each term of `right`."""
    return _deduplicate_terms(first | second for first in left for second in right)


def _deduplicate_terms(terms: Iterable[frozenset[Node]]) -> _Terms:
    """Return the distinct `terms` in order, or raise ConfigError if they exceed the coefficient limit."""
    seen: dict[frozenset[Node], None] = {}
    for term in terms:
        seen[term] = None
        if len(seen) > limits.MAX_COEFFICIENTS:
            raise ConfigError(f"the formula has more than {limits.MAX_COEFFICIENTS:,} terms, which is the limit.")
    return list(seen)


def reject_multipart_formula(tree: Node) -> None:
    """Raise ConfigError with the equivalent keys if the formula `tree` has `|` parts."""
    instruments = []
    if tree.args[0].is_operator("~"):
        instruments = _split_terms(tree.args[1])
        tree = tree.args[0]
    response, right = tree.args
    if not right.is_operator("or") or any(
        part.is_operator(*COMPARISON_OPERATORS, "in", "and") for part in right.args[1:]
    ):
        return  # a condition, which belongs in I()
    predictors, *parts = right.args
    if instruments:  # fixest: y ~ x | effects | endogenous ~ instruments
        endogenous = _split_terms(parts.pop())
        absorbed = [effect for part in parts for effect in _split_terms(part)]
        keys = _format_equivalent_keys(response, predictors, endogenous, instruments, absorbed)
        advice = f"For the same model, set {keys}"
    elif len(parts) == 2:  # ivreg: y ~ exogenous | endogenous | instruments
        endogenous, instruments = map(_split_terms, parts)
        advice = f"For ivreg's model, set {_format_equivalent_keys(response, predictors, endogenous, instruments, [])}"
    else:
        advice = _format_two_part_advice(response, predictors, parts[0])
    raise ConfigError(f"a formula has no `|` parts. {advice}")


def _format_two_part_advice(response: Node, predictors: Node, second_part: Node) -> str:
    """Return the config keys to use instead of `response ~ predictors | second_part`, as a sentence.

    In ivreg the second part lists all exogenous variables. In fixest it lists fixed effects, and no predictor.
    """
    terms = _split_terms(predictors)
    second_terms = _expand_update(second_part, terms)
    endogenous = [term for term in terms if term not in second_terms]
    instruments = [term for term in second_terms if term not in terms]
    as_instruments = _format_equivalent_keys(response, predictors, endogenous, instruments, [])
    as_fixed_effects = _format_equivalent_keys(response, predictors, [], [], second_terms)
    if not (endogenous and instruments) or any(term.is_operator("^") for term in second_terms):
        return f"For the same model, set {as_fixed_effects}"
    if len(endogenous) < len(terms):
        return f"For ivreg's model, set {as_instruments}"
    if len(instruments) < len(endogenous):  # too few to identify ivreg's model
        return f"For the same model, set {as_fixed_effects}"
    return f"For instruments, as in ivreg, set {as_instruments} For fixed effects, as in fixest, set {as_fixed_effects}"


def _expand_update(node: Node, previous_terms: list[Node]) -> list[Node]:
    """Return the terms of `node`, where `.` stands for `previous_terms` and `-` removes a term."""
    if node.source == ".":
        return previous_terms
    if node.is_operator("-") and len(node.args) > 1:
        return [term for term in _expand_update(node.args[0], previous_terms) if term not in node.args[1:]]
    if node.is_operator("+"):
        return [term for argument in node.args for term in _expand_update(argument, previous_terms)]
    return _split_terms(node)


def _format_equivalent_keys(
    response: Node, predictors: Node, endogenous: list[Node], instruments: list[Node], absorbed: list[Node]
) -> str:
    """Return the `formula`, `absorb` and `instruments` settings of a multipart model, for an error message."""
    terms = [node.source for node in endogenous if node not in _split_terms(predictors)]
    if predictors.source != "1" or not terms:
        terms.append(predictors.source)
    keys = [f"`formula: {response.source} ~ {' + '.join(terms)}`"]
    if absorbed:
        keys.append(f"`absorb: [{', '.join(map(_format_yaml_item, absorbed))}]`")
    if endogenous:
        listed = ", ".join(map(_format_yaml_item, instruments))
        by_column = ", ".join(f"{_format_yaml_item(node)}: [{listed}]" for node in endogenous)
        keys.append(f"`instruments: {{{by_column}}}`")
    combined = [
        f" For {effect.source}, derive a column {_format_yaml_item(effect)} that combines them."
        for effect in absorbed
        if effect.is_operator("^")
    ]
    return f"{', '.join(keys)}.{''.join(combined)}"


def _split_terms(node: Node) -> list[Node]:
    """Return the addends of `node`, without the 0 or 1 that stands for an empty part."""
    return [part for part in (node.args if node.is_operator("+") else [node]) if part.kind != "number"]


def _format_yaml_item(node: Node) -> str:
    """Return `node` as a YAML list item, quoted if necessary. fixest's `a^b` becomes `a_b`."""
    if node.is_operator("^"):  # fixest's pairs of levels, which as an entry would be a power
        return "_".join(node.collect_names())
    return node.source if _PLAIN_YAML.fullmatch(node.source) else json.dumps(node.source, ensure_ascii=False)
