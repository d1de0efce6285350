import re

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline
from sklearn.model_selection import KFold
from support.sections import fit_and_render_pages, render_section
from support.tables import make_sample_frame

from fitline import FitlineError, fit
from fitline.models.design import coding, design, knots
from fitline.numerics.spline import Spline
from fitline.reporting.figures.canvas import BLUE
from fitline.reporting.renderers.latex import to_latex
from fitline.reporting.sections import tables
from fitline.reporting.sections.comparison import make_regression_table
from fitline.results.naming import DisplayNames

FRAME = make_sample_frame(120).assign(
    y=lambda d: d.y + 6 * np.sin(d.x),
    floored=lambda d: np.maximum(d.x, 4.5),
    heaped=lambda d: d.x.where((d.x - 5).abs() > 2, 5),
    count=lambda d: np.resize([0, 1, 5, 2], len(d)),
)
SPLINE_TERM = "spline(x, 4)"
# The last coefficients of lm() and glm() with ns(), and of fixest's feols(), in R 4.5.
R_COEFFICIENTS = {
    "y ~ spline(x, 1)": ({}, [23.4205803, 22.7049636]),
    "y ~ spline(x, 2)": ({}, [29.2996061, 7.01906349, 20.9688788]),
    "y ~ z + spline(x, df = 4)": ({}, [18.4751616, 12.5887544, 11.9210299]),
    "y ~ 0 + spline(log(x), 3)": ({}, [14.9083863, 78.1075232, 22.5355866]),
    "y ~ spline(floored, 4)": ({}, [19.7488305, 11.207461, 16.6637077]),
    "y ~ spline(-floored, 4)": ({}, [-19.3028943, -10.7597038, -17.0782245]),
    "y ~ spline(heaped, 5)": ({}, [16.9388038, 14.0522019, 12.1439976]),
    "y ~ g * spline(x, 2)": ({}, [2.96359818, 1.81228407, -5.19127727]),
    "y ~ spline(x, 2) * spline(z, 2)": ({}, [-13.1914467, -16.4902537, 4.39429116]),
    "z > 0 ~ spline(x, 3)": ({"family": "logit"}, [-1.01990995, -1.12552228, -0.207122266]),
    "count ~ spline(x, 3)": ({"family": "poisson"}, [0.360201831, 0.617960575, 0.317458469]),
    "y ~ spline(x, 3)": ({"absorb": "site"}, [9.51146164, 0.307306695, 20.2716157]),
}


def assert_close(actual, expected, rtol=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=rtol)


def make_cardinal_basis(x, df):
    """Return another basis of the same natural splines, including the constant."""
    return CubicSpline(np.quantile(x, np.linspace(0, 1, df + 1)), np.eye(df + 1), bc_type="natural")(x)


@pytest.mark.parametrize("formula", R_COEFFICIENTS)
def test_the_coefficients_are_those_of_r(formula):
    options, expected = R_COEFFICIENTS[formula]
    result = fit(FRAME, formula=formula, **options)
    assert_close(result.coefficients.estimate[-len(expected) :], expected, 1e-7)
    assert result.details.descent.status == "converged"


def test_predictions_reuse_knots_extrapolate_linearly_and_match_the_effect():
    points = [{"x": x} for x in (2, 7, 10, 11, 12, -2, -1, 0)]
    result = fit(FRAME, x=SPLINE_TERM, y="y", predict=points, focus={"x": {"from": 2, "to": 7}})
    predicted = result.predictions.prediction.to_numpy()
    assert_close(result.effects.estimate, predicted[1] - predicted[0])
    assert_close(predicted[[3, 6]], (predicted[[2, 5]] + predicted[[4, 7]]) / 2)
    assert result.predictions.extrapolation.tolist() == [False] * 2 + [True] * 6
    in_sample = fit(FRAME, x=SPLINE_TERM, y="y", predict=FRAME.head(2))
    assert_close(in_sample.predictions.prediction, in_sample.observations.fitted[:2])


def test_knots_use_fitted_rows_and_frequencies():
    expanded = FRAME.loc[FRAME.index.repeat(FRAME["count"])].query("z < 1 and x <= 8")
    result = fit(FRAME, x=SPLINE_TERM, y="y", frequency="count", filter="z < 1", validate={"holdout": "x > 8"})
    assert_close(result.details.knots[SPLINE_TERM], np.quantile(expanded.x, np.linspace(0, 1, 5)), 1e-14)
    assert_close(result.coefficients.std_error, fit(expanded, x=SPLINE_TERM, y="y").coefficients.std_error)


def test_folds_and_groups_keep_the_knots():
    basis = make_cardinal_basis(FRAME.x, 4)
    y = FRAME.y.to_numpy()
    errors = [
        y[test] - basis[test] @ np.linalg.lstsq(basis[train], y[train])[0]
        for train, test in KFold(5, shuffle=True, random_state=0).split(y)
    ]
    assert_close(
        fit(FRAME, x=SPLINE_TERM, y="y", validate={"folds": 5}).model.test_rmse, np.sqrt(np.mean(np.square(errors)))
    )
    span = {"from": 3, "to": 6}
    groups = fit(FRAME, x=SPLINE_TERM, y="y", by="h", focus={"x": span}).groups
    crossed = fit(FRAME, formula=f"y ~ {SPLINE_TERM} * h", focus=[{"x": span | {"at": {"h": h}}} for h in "pq"])
    assert_close(groups.estimate, crossed.effects.estimate)


def test_spline_by_wide_category_is_not_densified(monkeypatch):
    frame = make_sample_frame(600)
    options = {"formula": "y ~ spline(x, 3) * C(site) + z:spline(x, 3):C(site)", "errors": "HC1"}
    dense = fit(frame, **options)
    monkeypatch.setattr(design, "BATCH_ELEMENT_COUNT", 1000)
    stratified = fit(frame, **options)
    assert stratified._analysis.design.strata.categories
    assert_close(
        stratified.coefficients[["estimate", "std_error"]], dense.coefficients[["estimate", "std_error"]], 1e-7
    )


@pytest.mark.parametrize(
    ("x", "sentence"),
    [
        ("spline(log(x), 4)", "Having x at 7.5 rather than 3.2"),
        ("spline(root, 4)", "Having root at 2.74 rather than 1.78"),
        ("spline(x / w, 4)", r"Having x / w at [\d.]+ rather than .* The line curves"),
        ("spline(day, 4)", r"Having day at 2020-[\d-]+ rather than 2020-"),
    ],
)
def test_the_effect_is_between_the_quartiles(x, sentence):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((FRAME.x * 30).round(), "D")
    assert re.match(sentence, fit(FRAME.assign(day=days), x=x, y="y", derive={"root": "sqrt(x)"}).answer)


def test_the_figure_is_the_curve():
    result = fit(FRAME, x=[SPLINE_TERM, "z"], y="y")
    axes = result.figures["fit"].axes[0]
    ((x, y),) = (line.get_data() for line in axes.lines if line.get_color() == BLUE)
    on_the_curve = fit(FRAME, x=[SPLINE_TERM, "z"], y="y", predict=pd.DataFrame({"x": x, "z": FRAME.z.mean()}))
    assert_close(y, on_the_curve.predictions.prediction)
    assert len(result.figures["added_variables"].axes) == 1


def test_tables_have_one_joint_test_in_place_of_the_basis():
    options = {"formula": f"y ~ {SPLINE_TERM} * h + z", "errors": "HC3"}
    record = fit(FRAME, **options).details
    display_names = DisplayNames({}, {})
    brief, details = fit_and_render_pages(FRAME, **options)
    exported = [
        tables.make_coefficient_table(record, display_names),
        make_regression_table({"r": record}, display_names, None, stars=True),
    ]
    for text in (brief, details.partition("Descent and the cross-check")[0], *map(to_latex, exported)):
        assert f"F(4, 109) = {record.joint_tests[SPLINE_TERM].f_value:.2f}" in text
        assert f"{SPLINE_TERM}:h" in text and not re.search(r"4\)\W+1", text)


def test_curvature_warning_suggests_a_spline_that_resolves_it():
    assert "try `x: spline(x, 4)`" in render_section(FRAME, x="x", y="y")
    assert "misses some of the shape" not in render_section(FRAME, x=SPLINE_TERM, y="y")


def test_a_wrong_knot_or_basis_fails_the_cross_check(monkeypatch):
    class FaultySpline(Spline):
        def evaluate_basis(self, x):
            return super().evaluate_basis(x * (1 + 1e-9))

    for module, name, fault in ((coding, "Spline", FaultySpline), (knots, "_BOUNDARY_KNOT_SHIFT", 0.126)):
        with monkeypatch.context() as patch, pytest.raises(FitlineError, match="FAILED"):
            patch.setattr(module, name, fault)
            fit(FRAME, x="spline(floored, 4)", y="y")


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ("spline(x)", r"write spline\(x, 4\)"),
        *((f"spline(x, {df})", "whole number from 1 to 100") for df in (0, -1, 2.5, 101, "z", "knots = c(2, 3)")),
        ("spline(count, 4)", r"needs 5 different values of count, and the rows used have 4. Write spline\(count, 3\)"),
        ("spline(heaped, 12)", r"knots at 5, since so many rows have that value. Write spline\(heaped, \d\)"),
        ("spline(x * 0, 2)", "have 1. Leave it out"),
        ("spline(g, 3)", "is text"),
        ("log(spline(x, 3))", "a whole predictor"),
        ("spline(x", "needs quotes"),
        ("ns(x, df = 5)", r"write spline\(x, 5\)"),
        ("bs(x, knots = c(2, 3))", r"write spline\(x, 4\)"),
        ("s(floored)", r"write spline\(floored, 4\)"),
        ("poly(x, 2, raw = TRUE)", r"write spline\(x, 2\).*I\(x\^2\)"),
    ],
)
def test_invalid_spline_error_suggests_a_fix(x, message):
    with pytest.raises(FitlineError, match=message):
        fit(FRAME, x=x, y="y")
