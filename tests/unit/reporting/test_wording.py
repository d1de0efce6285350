import re

import numpy as np
import pandas as pd
import pytest
import yaml
from support.sections import fit_and_render_pages, render_section
from support.tables import make_sample_frame

from fitline import fit
from fitline.reporting.text.numbers import format_number, format_p_value, format_percent

FRAME = make_sample_frame(200)
X = np.linspace(1, 9, 200)
SMALL_NOISE = 1e-3 * np.resize([1, -1, -1, 1], 200)


@pytest.mark.parametrize(
    ("y", "options", "sentence"),
    [
        (-3 * X, {}, r"Each extra kg of weight goes with a decrease of 3 cm in height \(95% CI"),
        (1.1**X, {"y": "log(y)"}, r"an increase of 10\.0+\d?% in typical height"),
        (1.1**X, {"y": "log10(y)"}, r"an increase of 10\.0+\d?% in typical height"),
        (5 * np.log2(X), {"x": "log(x)"}, r"Each doubling of weight goes with an increase of 5\.0+\d? cm"),
        (X**2, {"x": "log10(x)", "y": "log(y)"}, r"doubling of weight goes with an increase of (300\.0|299\.9)\d*%"),
        (
            X**2,
            {"x": ["x", "x^2"]},
            r"Having weight at 7 kg rather than 3 goes with an increase of 40 cm.* 1 kg more goes with \+7\.0.* at 3",
        ),
        (0 * X, {}, "no clear difference"),
        (2.0 * (X > 5), {"x": "side"}, r"Having side “right” rather than “left” goes with an increase of 2 cm"),
        (
            X * (X > 5),
            {"x": ["x", "side", "x:side"], "focus": "x:side"},
            r"depends on side: with side “right” rather than “left”, .* changes by \+1 cm",
        ),
    ],
    ids=lambda value: "",
)
def test_the_answer_is_in_the_datas_own_units(y, options, sentence):
    frame = pd.DataFrame({"x": X, "y": y + SMALL_NOISE, "side": np.where(X > 5, "right", "left")})
    names = {"names": {"x": "weight", "y": "height"}, "units": {"x": "kg", "y": "cm"}}
    assert re.search(sentence, fit(frame, **{"x": "x", "y": "y"} | options, **names).answer)


EDGE_CASES = {
    "constant y": (FRAME.assign(y=0.1), {"x": "x"}, "Every row has the same y"),
    "perfect fit": (FRAME.assign(y=0.1 * FRAME.x + 0.3), {"x": "x", "errors": "HC3"}, "The fit is exact"),
    "leverage 1": (FRAME.assign(one=FRAME.index == 4), {"x": ["x", "one"], "errors": "HC3"}, r"1 row of leverage 1\. "),
    "fewer rows than terms": (FRAME.head(3), {"x": ["x", "z", "w", "site"]}, "fewer rows than coefficients"),
    "one row": (FRAME.head(1), {"x": "x"}, "With 1 row for 2 coefficients"),
    "one residual": (FRAME.head(3), {"x": "x"}, "With so few rows|leans heavily"),
    "constant x": (FRAME.assign(x=38), {"x": "x"}, "Every row has x equal to 38"),
    "cluster dummies": (FRAME, {"x": "g", "errors": {"cluster": "g"}}, "A blank standard error"),
    "diverged": (
        FRAME,
        {"x": "x", "descent": {"learning_rate": 1e200, "compare": [1e300, "newton"]}},
        "largest stable rate is",
    ),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_has_correct_statement_no_nan_and_drawable_figures(case):
    frame, options, statement = EDGE_CASES[case]
    text = render_section(frame, y="y", **options)
    assert re.search(statement, text)
    assert not re.search(r"\b(nan|inf|None)\b", text, re.IGNORECASE)
    for figure in fit(frame, y="y", **options).figures.values():
        figure.canvas.draw()


@pytest.mark.parametrize(
    ("y", "advice"),
    [
        (X**2 + FRAME.z, r"`x: spline\(x, 4\)`"),
        (X + X**2 * FRAME.z, r"Breusch-Pagan .* allowed for"),
        (np.exp(FRAME.z), r"long upper tail.*`y: log\(y\)`"),
        (X + FRAME.z.cumsum(), r"`errors: \{cluster"),
        (np.where(X == 9, 60, X + FRAME.z), "leans heavily on one row"),
    ],
    ids=lambda value: "",
)
def test_a_failed_assumption_names_the_config_line_that_helps(y, advice):
    assert re.search(advice, render_section(pd.DataFrame({"x": X, "y": y}), x="x", y="y"))


def test_rounding():
    assert [format_number(value) for value in (0, 10.5, -1234567.8, 0.99996, 1.23456e-9, None)] == [
        "0",
        "10.5",
        "−1,234,568",
        "1.000",
        "1.235e−9",
        "–",
    ]
    assert [format_percent(share) for share in (0.9996, 0.0002, 0.763)] == ["over 99.9%", "under 0.1%", "76%"]


def test_cell_means_are_not_called_constant_and_weak_robust_errors_are_flagged():
    assert "levels of g differ" in fit(FRAME, formula="y ~ g:h", focus="g").answer
    assert "too small" in render_section(FRAME.assign(one=FRAME.index == 4), x=["x", "one"], y="y", errors="HC1")


@pytest.mark.parametrize(
    ("task_options", "expected_prefix"),
    [
        ({"validate": {"folds": 4}}, "On new rows, its predictions of y miss by"),
        ({"descent": {"compare": ["newton", 5]}}, "Of 3 runs of descent, 2 converged"),
        ({"explain": {"from": {"row": 1}, "to": {"row": 2}}}, "From row 2 to row 3, y went from"),
        ({"tests": "x = 2"}, "The data are consistent with “x = 2”"),
        ({"tests": "x = 3"}, "The data reject “x = 3”"),
        ({"validate": {"folds": 4}, "focus": "x"}, "Each extra unit of x"),
    ],
    ids=lambda value: "",
)
def test_headline_matches_the_requested_analysis(task_options, expected_prefix):
    assert fit(FRAME.assign(row=FRAME.index), x="x", y="y", **task_options).answer.startswith(expected_prefix)


def test_main_page_has_only_actionable_warnings():
    heteroskedastic = pd.DataFrame({"x": X, "y": X + X**2 * FRAME.z})
    assert ["Breusch-Pagan" in page for page in fit_and_render_pages(heteroskedastic, x="x", y="y")] == [False, True]
    assert "set `errors: HC3`" in fit_and_render_pages(heteroskedastic, x="x", y="y", errors="classical")[0]


@pytest.mark.parametrize("formula", ["y ~ size + C(site)", "y ~ C(site) + size"])
def test_non_estimable_term_has_no_number_on_any_page(formula):
    frame = FRAME.assign(size=FRAME.site**2)
    text = render_section(frame, formula=formula, focus="size")
    assert "size is tied exactly to C(site)" in text
    assert not re.search(r"\| size \| [−\d]|× size", text) and "| size | not estimable |" in text
    assert fit(frame, formula=formula, focus="size").effects.estimate.isna().all()


def test_many_dropped_rows_are_in_the_headline():
    for missing_count, is_reported in ((5, False), (80, True)):
        answer = fit(FRAME.assign(y=FRAME.y.where(FRAME.index >= missing_count)), x="x", y="y").answer
        assert (f"with a value for y: {missing_count} of 200 were left out" in answer) == is_reported


NOISE = FRAME.assign(
    a=FRAME.index % 2, b=FRAME.index // 2 % 2, k=FRAME.index // 20, y=FRAME.z, bend=(FRAME.x - 5.4) ** 2
)
ONE_CLUSTER = {"errors": {"cluster": "k"}, "tests": "t = 0"}


@pytest.mark.parametrize(
    ("changes", "options", "statement"),
    [
        ({}, {"formula": "y ~ b", "errors": {"cluster": "b"}}, "has no interval, so it may be noise"),
        (
            {"y": lambda f: f.z + f.bend},
            {"formula": "y ~ x + I(x^2)"},
            r"varies with x along a curve \(joint p < 0.001",
        ),
        (
            {"y": lambda f: f.z + (2 * f.a - 1) * f.bend},
            {"formula": "y ~ a * (x + I(x^2))"},
            "^The association .* depends",
        ),
        ({"t": lambda f: 1 * (f.k == 0)}, {"formula": "y ~ t", **ONE_CLUSTER}, "rests on one group of k"),
        (
            {"g": lambda f: f.g.where(f.index != 5, "d"), "y": lambda f: f.z + 9 * (f.index == 5)},
            {"formula": "y ~ g"},
            "rests on one row",
        ),
        ({"did": lambda f: f.a * f.b}, {"formula": "y ~ a + b + did"}, "did = 1 rather than 0"),
        ({}, {"formula": "y ~ 0 + a"}, "has no intercept"),
        ({}, {"formula": "y ~ x", "focus": {"x": {"from": 5, "to": 500}}}, "beyond the values of x"),
    ],
    ids=lambda value: "",
)
def test_a_headline_does_not_mislead(changes, options, statement):
    assert re.search(statement, fit(NOISE.assign(**changes), **options).answer)


COUNTS = np.random.default_rng(0).negative_binomial(1, 1 / (1 + np.exp(X / 4)))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"y": X + X**2 * FRAME.z}, {"errors": "classical"}),
        ({"y": X + FRAME.z.cumsum() / 3, "year": FRAME.index + 1800, "x": FRAME.x}, {"errors": "HC1"}),
        ({"y": X**2 + FRAME.z}, {}),
        ({"y": 1 * (2 * X + FRAME.z * 2 > 10), "x": X}, {}),
        ({"y": COUNTS}, {"family": "poisson", "errors": "classical"}),
        ({"y": X + FRAME.z, "k": FRAME.site}, {"errors": {"cluster": "k"}}),
    ],
    ids=["spread", "serial", "curve", "yes or no", "overdispersed", "few clusters"],
)
def test_suggested_config_resolves_its_warning(columns, options):
    frame, options = pd.DataFrame({"x": X} | columns), {"x": "x", "y": "y"} | options
    expected_prefix, line = re.search(
        r"(?m)^- (.{25}).*?`(\w+: .*?)`", fit_and_render_pages(frame, **options)[0]
    ).groups()
    assert expected_prefix not in render_section(frame, **options | yaml.safe_load(line))


def test_a_p_value_shows_which_side_of_a_threshold_it_is_on():
    assert list(map(format_p_value, [0.0496, 0.0504, 0.0097, 0.0312])) == ["0.0496", "0.0504", "0.0097", "0.031"]
