import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tables import make_sample_frame

import fitline
from fitline.config.formula.arithmetic import compile_function_of_x, validate_expression_tree
from fitline.config.formula.expansion import expand_formula
from fitline.config.formula.syntax import parse_expression
from fitline.errors import ConfigError, FitlineError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * x", 7),
        ("-x^2", -9),
        ("2^x^2", 512),
        ("2 ** -1", 0.5),
        ("10 - x - 2 + 1", 6),
        ("12 / x / 2", 2),
        ("abs(1 - x)", 2),
    ],
)
def test_operator_precedence_matches_r(text, expected):
    assert compile_function_of_x(parse_expression(text))(np.float64(3)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "eval('1')",
        "x.sum()",
        "scale(x)",
        "log(x, 2)",
        "lambda a: 1",
        "x[0]",
        "9**9**9",
        "1e999",
        "(" * 500 + "x" + ")" * 500,
        "-" * 5000 + "x",
        "x" + " * x" * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_disallowed_expression_raises_config_error(text):
    with pytest.raises(ConfigError):
        validate_expression_tree(parse_expression(text))


@pytest.mark.parametrize(
    ("right_side", "expected_terms", "expected_intercept"),
    [
        ("a * b + c", "a b c a:b", True),
        ("(a + b + c)^2 - a:b", "a b c a:c b:c", True),
        ("a / b", "a a:b", True),
        ("b:a + a - 1", "a b:a", False),
        ("0 + a + a", "a", False),
        ("-1 + . - q", "p", False),
        ("I(a^2) + log(a^2) + `b c`", "I(a^2) log(a^2) b c", True),
    ],
)
def test_formulas_expand_as_in_r(right_side, expected_terms, expected_intercept):
    formula = expand_formula(f"y ~ {right_side}", ["p", "q"])
    assert " ".join(":".join(variable.source for variable in term) for term in formula.terms) == expected_terms
    assert formula.intercept == expected_intercept


@pytest.mark.parametrize("right_side", ["x^2", "x + x**2", "log(x)^2", "(x)^2"])
def test_power_outside_identity_call_is_rejected(right_side):
    with pytest.raises(ConfigError, match=r"write I\("):
        expand_formula(f"y ~ {right_side}", [])


def test_formula_term_count_is_limited():
    with pytest.raises(ConfigError, match="limit"):
        expand_formula("y ~ " + " * ".join(f"x{i}" for i in range(40)), [])


EXPRESSION_FRAGMENTS = [
    *"xzg+-*/^:~()[],.<>!&|`'\" 012",
    "log(",
    "C(",
    "I(",
    "==",
    " in ",
    " and ",
    "not ",
    "'a'",
    "year(",
    "1e308",
]
FRAME = make_sample_frame(12)


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(EXPRESSION_FRAGMENTS), max_size=7).map("".join) | st.text(max_size=12), st.integers(0, 2)
)
def test_arbitrary_text_fits_or_raises_fitline_error(text, option_index):
    options = [{"x": text, "y": "y"}, {"formula": f"y ~ {text}"}, {"x": "x", "y": "y", "filter": text}][option_index]
    try:
        assert fitline.fit(FRAME, **options).answer
    except FitlineError as error:
        assert "cross-check" not in str(error)
