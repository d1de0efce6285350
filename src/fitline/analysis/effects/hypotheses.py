"""Tests of linear hypotheses about the coefficients, such as `wins = 3` or `a = -b`, individually or jointly."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fitline.analysis.effects.estimands import Estimands
from fitline.analysis.robustness.verdict import assess_robustness
from fitline.config.column_names import normalize_term
from fitline.config.formula.syntax import COMMA_HINT, Node, parse_expression
from fitline.errors import ConfigError, format_unknown_name, prefix_config_path, quote_value
from fitline.models.design.coding import CodedTerm, Coding
from fitline.models.design.design import Design
from fitline.models.design.model import split_interaction
from fitline.models.fit import RegressionResult
from fitline.results.effects import JointHypothesisTest, LinearHypothesisTest
from fitline.results.estimates import Estimate

_ROUNDING_TOLERANCE = 1e-12  # In a perfect fit, a difference below this fraction of the two sides is zero.
# Hypotheses are inconsistent if their residual exceeds this fraction of their constants.
_CONSISTENCY_TOLERANCE = 1e-9
_MAX_PERMUTED_VARIABLES = 3  # An interaction of up to this many variables may be named in any order.


def run_hypothesis_tests(
    fit: RegressionResult, design: Design, entries: Sequence[str | list[str]]
) -> list[LinearHypothesisTest | JointHypothesisTest]:
    """Test each entry of the config's `tests`. An entry that is a list is tested jointly."""
    results = []
    for index, entry in enumerate(entries):
        with prefix_config_path("tests", index):
            results.append(_run_hypothesis_test(fit, design, [entry] if isinstance(entry, str) else entry))
    return results


def _run_hypothesis_test(
    fit: RegressionResult, design: Design, texts: list[str]
) -> LinearHypothesisTest | JointHypothesisTest:
    """Test the hypotheses in `texts` jointly. Each is an equation, or the name of a term whose coefficients are 0."""
    descriptions = []
    sides = []
    for text in texts:
        if term := _find_term(text, design):
            descriptions.append(f"{text} = 0" if len(term.columns) == 1 else f"all coefficients of {text} are 0")
            # An aliased column, such as that of an empty factor combination, adds no restriction.
            columns = np.intersect1d(term.columns, fit.solution.kept_columns).tolist() or term.columns
            zero = np.zeros(design.coding.column_count + 1)
            sides += [(np.eye(1, len(zero), column)[0], zero) for column in columns]
        else:
            descriptions.append(text)
            sides.append(_parse_hypothesis(text, design.coding))
    if len(sides) == 1:
        return _run_single_test(fit, design, descriptions[0], *sides[0])
    forms = np.array([left - right for left, right in sides])
    _check_consistency(forms)
    joint_test = JointHypothesisTest(", ".join(texts), descriptions)
    differences, loadings = _evaluate_linear_forms(fit, forms)
    if np.isnan(differences).any() or (design.model.absorbed and forms[:, 0].any()):
        return joint_test
    return replace(
        joint_test,
        result=fit.covariance_estimate.compute_restriction_test(np.array(differences), loadings),
        errors=fit.covariance_estimator.name,
    )


def _run_single_test(
    fit: RegressionResult, design: Design, text: str, left: np.ndarray, right: np.ndarray
) -> LinearHypothesisTest:
    """Test the hypothesis `left = right`, where each side holds coefficient weights followed by a constant."""
    coding = design.coding
    (difference, *sides), loadings = _evaluate_linear_forms(fit, np.array([left - right, left, right]))
    if np.isnan(difference) or (design.model.absorbed and (left - right)[0]):
        return LinearHypothesisTest(text, Estimate(), None)
    if fit.solution.is_perfect_fit and abs(difference) < _ROUNDING_TOLERANCE * np.abs(sides).max():
        difference = 0.0
    estimate = fit.covariance_estimate.make_estimates(np.array([difference]), loadings[:1])[0]
    weights = (left - right)[:-1]
    changed_variables = frozenset(
        variable for term in coding.terms if weights[term.columns].any() for variable in term.variables
    )
    robustness = (
        None
        if coding.intercept and weights[0]
        else assess_robustness(fit, design, Estimands(weights[None]), changed_variables)
    )
    critical_robustness = robustness if robustness and robustness.depends_on_single_unit else None
    return LinearHypothesisTest(
        text,
        estimate,
        fit.covariance_estimator.name,
        None if np.isnan(sides).any() else (sides[0], sides[1]),
        critical_robustness,
    )


def _find_term(text: str, design: Design) -> CodedTerm | None:
    """Return the term that `text` names, as written or by the arguments of `C()` and `spline()`, or None."""
    variables = design.model.variables
    parts = [text]
    with suppress(ConfigError):
        parts = [node.source for node in split_interaction(parse_expression(text))]
    for names in (
        [[variable.name] for variable in variables],
        [[variable.name, variable.expression.source] for variable in variables],
    ):
        indices = {normalize_term(name): index for index, aliases in enumerate(names) for name in aliases}
        for candidate_parts in ([text], parts):
            members = {indices.get(normalize_term(part)) for part in candidate_parts}
            if term := next((term for term in design.coding.terms if set(term.variables) == members), None):
                return term
    return None


def _check_consistency(forms: np.ndarray) -> None:
    """Raise ConfigError if no coefficients satisfy all of the linear restrictions `forms`."""
    scaled = forms / np.abs(forms[:, :-1]).max(axis=1, keepdims=True)
    weights = scaled[:, :-1]
    constants = scaled[:, -1]
    if constants.any():
        residuals = weights @ np.linalg.lstsq(weights, constants)[0] - constants
        if np.abs(residuals).max() > _CONSISTENCY_TOLERANCE * np.abs(constants).max():
            raise ConfigError("these claims cannot all be true. Give each an entry of its own.")


def _evaluate_linear_forms(fit: RegressionResult, forms: np.ndarray) -> tuple[list[float], np.ndarray]:
    """Return the value of each row of `forms` at the coefficients, NaN if not estimable, and the loadings."""
    solution = fit.solution
    weights = forms[:, :-1]
    # The intercept is the fit where every column is zero.
    centered_weights = weights - weights[:, :1] * solution.centering.x
    kept_weights = weights[:, solution.kept_columns]
    values = np.where(
        solution.find_estimable_contrasts(centered_weights), kept_weights @ solution.coefficients + forms[:, -1], np.nan
    )
    return values.tolist(), kept_weights @ solution.loadings


def _parse_hypothesis(text: str, coding: Coding) -> tuple[np.ndarray, np.ndarray]:
    """Parse an equation into its left and right sides, each as coefficient weights followed by a constant."""
    sides = re.split("==?", _replace_names_with_indices(text, coding))
    if len(sides) == 1 and not re.search("[<>]", text):
        hint = COMMA_HINT if text.count("(") != text.count(")") else " Or write a claim, as in a = 3."
        raise ConfigError(format_unknown_name("term", text, [term.name for term in coding.terms]) + hint)
    if len(sides) != 2 or re.search("[<>!]", "".join(sides)):
        raise ConfigError(f"{quote_value(text)} is not a claim with one =. Write it as in a = 3, or a = -b.")
    try:
        trees = [parse_expression(side) for side in sides]
    except ConfigError:
        raise ConfigError(format_unknown_name("coefficient in", text, coding.column_names)) from None
    left, right = (_build_linear_form(tree, coding) for tree in trees)
    if not np.isfinite(np.array([left, right])).all() or not (left - right)[:-1].any():
        raise ConfigError(f"{quote_value(text)} says nothing about any coefficient.")
    return left, right


def _replace_names_with_indices(text: str, coding: Coding) -> str:
    """Replace each coefficient name in `text` with its column index in backticks.

    Names may contain any character, so they are matched before parsing, longest first.
    """
    columns = {name: column for column, name in enumerate(coding.column_names)}
    for term in coding.terms:
        if len(term.columns) == 1 and len(term.variables) <= _MAX_PERMUTED_VARIABLES:
            for order in itertools.permutations(coding.variable_names[variable] for variable in term.variables):
                columns.setdefault(":".join(order), term.columns.start)
    columns_by_spelling = {
        form: column
        for name, column in columns.items()
        for form in (normalize_term(name), f"i({normalize_term(name)})")
    }
    columns_by_spelling = {
        name: column for name, column in columns_by_spelling.items() if not re.fullmatch(r"[\d.]+", name)
    }
    name_pattern = "|".join(map(re.escape, sorted(columns_by_spelling, key=len, reverse=True)))
    normalized_text = normalize_term(f" ({text})")[1:-1]
    return re.sub(
        rf"(?<![\w.])({name_pattern})(?![\w.\[(:])", lambda match: f"`{columns_by_spelling[match[1]]}`", normalized_text
    )


def _build_linear_form(node: Node, coding: Coding) -> np.ndarray:
    """Convert an expression tree to coefficient weights followed by a constant.

    Raise ConfigError if it is nonlinear.
    """
    form = np.zeros(coding.column_count + 1)
    if node.kind == "number":
        form[-1] = float(node.value)
        return form
    if node.kind == "name" and node.value.isdigit():
        form[int(node.value)] = 1
        return form
    if not node.is_operator("+", "-", "*", "/"):
        source_text = re.sub(r"`(\d+)`", lambda match: coding.column_names[int(match[1])], node.source)
        raise ConfigError(format_unknown_name("coefficient", source_text, coding.column_names))
    operands = [_build_linear_form(arg, coding) for arg in node.args]
    if node.value == "+":
        return np.sum(operands, axis=0)
    if node.value == "-":
        return (operands[0] if len(operands) == 2 else form) - operands[-1]
    left, right = operands
    if right[:-1].any() and (node.value == "/" or left[:-1].any()):
        raise ConfigError("a claim must be linear: write a = 2 * b, not a / b = 2. An interaction is named a:b.")
    with np.errstate(all="ignore"):
        if node.value == "/":
            return left / right[-1]
        return right * left[-1] if right[:-1].any() else left * right[-1]
