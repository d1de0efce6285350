"""An effect updates every column derived from its predictor, or states which ones it holds fixed."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.tables import make_sample_frame, prepare_from, read_table

from fitline import fit
from fitline.analysis.plots.plot_data import PlotData
from fitline.analysis.plots.regression_plots import make_focus_view
from fitline.config.dataset import ReadOptions
from fitline.config.regression import ModelConfig
from fitline.pipeline.regression import run_regression

FRAME = make_sample_frame(200).assign(
    t=lambda f: (f.h == "q") * 1, count=lambda f: (f.y // 5).astype(int), yes=lambda f: f.w > 2
)
MEAN = float(FRAME.x.mean())
SPAN = {"x": {"from": 2, "to": 5}}


def compute_effects(**options):
    return fit(FRAME, errors="classical", **options).effects[["estimate", "std_error"]].to_numpy()


@pytest.mark.parametrize(("y", "family"), [("y", "linear"), ("count", "poisson"), ("yes", "logit")])
@pytest.mark.parametrize(
    ("derive", "terms", "formula", "focuses"),
    [
        ({"both": "t * x"}, "t + x + both", "t * x", ["t", "x", SPAN, {"t": {"at": {"x": 3}}}]),
        ({"both": 'ifelse(g == "b", x, 0)'}, "g + x + both", 'g + x + I((g == "b") * x)', ["g", "x"]),
        ({"bend": "(x - mean(x))^2"}, "bend + x", "x + I(x^2)", [[], "x", SPAN]),
        ({"lx": "log(x)"}, "x + lx", "x + log(x)", ["x", SPAN]),
        ({"lx": "log(x)"}, "lx + z", "log(x) + z", [SPAN]),
        ({"root": "sqrt(x)"}, "x + root", "x + sqrt(x)", ["x", SPAN]),
        ({"c": "scale(x)", "c2": "c^2", "c2z": "c2 * z"}, "c + c2z", f"x + I((x - {MEAN})^2 * z)", ["x", SPAN]),
        ({"band": "cut(x, [0, 4, Inf])"}, "x + band", "x + I(x > 4)", ["x", SPAN]),
        ({"did": "t == 1 and z > 0"}, "t + z + did", "t + z + I(t * (z > 0))", ["t"]),
    ],
)
def test_derive_gives_the_effect_that_the_formula_does(derive, terms, formula, focuses, y, family):
    for focus in focuses:
        derived = compute_effects(derive=derive, formula=f"{y} ~ {terms}", focus=focus, family=family)
        np.testing.assert_allclose(
            derived, compute_effects(formula=f"{y} ~ {formula}", focus=focus, family=family), rtol=1e-6
        )


def test_a_derived_column_alone_or_a_product_by_name_is_its_coefficient():
    alone = fit(FRAME, derive={"lx": "log(x)"}, x=["lx", "z"], y="y")
    assert alone.effects.estimate[0] == pytest.approx(alone.coefficients.estimate[1])
    assert "fixed" not in alone.answer
    product = fit(FRAME, derive={"both": "t * x"}, x=["t", "x", "both"], y="y", focus="both")
    assert product.effects.estimate[0] == pytest.approx(product.coefficients.estimate[3])
    assert "This holds t and x fixed" in product.answer


def test_subexpression_equal_to_an_earlier_column_changes_with_it():
    derive = {"c": "x - mean(x)", "both": "t * (x - mean(x))"}
    actual = compute_effects(derive=derive, x=["t", "c", "both"], y="y", focus={"c": {"from": 0, "to": 1}})
    np.testing.assert_allclose(actual, compute_effects(formula="y ~ t * x", focus="x"))


@pytest.mark.parametrize(
    ("expression", "fixed_term", "derivative"),
    [
        ("lag(x)", "made", 0),
        ("rank(x)", "made", 0),
        ("mean(x, by = site)", "made", 0),
        ("x - mean(x, by = site)", "mean(x, by = site)", 1),
    ],
)
def test_cross_row_derivations_are_reported_as_held_fixed(expression, fixed_term, derivative):
    result = fit(FRAME.assign(day=FRAME.index), time="day", derive={"made": expression}, x=["x", "made"], y="y")
    _, x_coefficient, derived_coefficient = result.coefficients.estimate
    assert result.effects.estimate[0] == pytest.approx(x_coefficient + derivative * derived_coefficient)
    assert f"This holds {fixed_term} fixed, though it shares a source with x." in result.answer


def test_a_column_made_before_an_aggregate_or_a_join_is_held_fixed():
    aggregate = {"by": "site", "columns": {"x": "mean(x)", "lx": "mean(lx)", "y": "mean(y)"}}
    assert "holds lx fixed" in fit(FRAME, derive={"lx": "log(x)"}, aggregate=aggregate, x=["x", "lx"], y="y").answer


def test_a_parent_dataset_keeps_its_own_summaries(tmp_path):
    FRAME.to_csv(tmp_path / "d.csv", index=False)
    parent = read_table(tmp_path, "d.csv", derive={"bend": "(x - mean(x))^2"}, filter="x < 7")
    child = prepare_from(parent, ReadOptions(derive={"tilt": "z * (x - mean(x))"}))
    spec = ModelConfig.model_validate(
        {"x": ["x", "bend", "tilt"], "y": "y", "focus": SPAN, "predict": {"x": 2, "z": 1}}
    )
    record = run_regression(spec, child).record
    rows = FRAME[FRAME.x < 7]
    reference_fit = smf.ols(f"y ~ x + I((x - {MEAN})**2) + I(z * (x - {rows.x.mean()}))", rows).fit()
    expected = (reference_fit.predict(rows.assign(x=5)) - reference_fit.predict(rows.assign(x=2))).mean()
    assert record.focus_effects[0].size.estimate == pytest.approx(expected)
    assert record.check.passed
    assert record.predictions.first[0]["prediction"] == pytest.approx(
        reference_fit.predict(pd.DataFrame({"x": [2], "z": 1}))[0]
    )


def test_the_figure_follows_the_derived_columns():
    def compute_plotted_line(**options):
        result = fit(FRAME, y="y", focus=SPAN, **options)
        return make_focus_view(PlotData(result._analysis, result.details)).bands[0]["prediction"]

    derive = {"lx": "log(x)", "bend": "(x - mean(x))^2"}
    expected = compute_plotted_line(x=["log(x)", f"I((x - {MEAN})^2)", "z"])
    np.testing.assert_allclose(compute_plotted_line(derive=derive, x=["lx", "bend", "z"]), expected)
