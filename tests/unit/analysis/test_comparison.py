import pytest
import statsmodels.formula.api as smf
from support.tables import make_sample_frame

from fitline import fit
from fitline.analysis.model_comparison import compare_models
from fitline.errors import FitlineError
from fitline.reporting.renderers.latex import to_latex
from fitline.reporting.sections.comparison import describe_comparison, make_regression_table
from fitline.results.naming import DisplayNames

FRAME = make_sample_frame()


def compare_with_small_model(**large_model_options):
    results = {"small": fit(FRAME, x=["X", "x^2"], y="y"), "large": fit(FRAME, **large_model_options)}
    models = {name: result.details for name, result in results.items()}
    comparison = compare_models(models, dict.fromkeys(models, "d"), lambda name: results[name]._analysis.fit)
    return comparison, describe_comparison(comparison, models, DisplayNames({}, {}))


def test_nested_models_get_an_f_test():
    comparison, sentence = compare_with_small_model(formula="y ~ g + x + I(x^2) + z")
    expected = smf.ols("y ~ g + x + I(x**2) + z", FRAME).fit().compare_f_test(smf.ols("y ~ x + I(x**2)", FRAME).fit())
    (nested,) = comparison.nested
    assert (nested.test.f_value, nested.test.p_value, nested.test.df) == pytest.approx(expected, rel=1e-9)
    robust = smf.ols("y ~ g + x + I(x**2) + z", FRAME).fit(cov_type="HC3").f_test("g[T.b] = g[T.c] = z = 0")
    assert nested.p_value == pytest.approx(robust.pvalue)
    assert sentence.startswith("Adding g and z improves the fit (p < 0.001): the variation accounted for goes from")
    assert comparison.best == dict.fromkeys(["aic", "bic", "loo_rmse"], "large")
    assert not compare_with_small_model(formula="y ~ g + x + z")[0].nested


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"y": "log(y)"}, "scales of y"),
        ({"filter": "site > 0"}, "different rows"),
        ({"weights": "w"}, "different weights"),
    ],
)
def test_incomparable_models_are_not_ranked(change, reason):
    comparison, sentence = compare_with_small_model(**{"x": ["x", "x^2", "z"], "y": "y"} | change)
    assert (comparison.best, comparison.nested) == ({}, [])
    assert reason in sentence


def test_publication_table_layout():
    small, large = fit(FRAME, x="x", y="y").details, fit(FRAME, x=["x", "z", "g"], y="y", errors="HC1").details
    table = make_regression_table({"a": small, "b": large}, DisplayNames({"x": "rain"}, {}), ["g", "X"], stars=True)
    assert [row[0] for row in table.rows] == ["g[b]", "", "g[c]", "", "rain", "", "Outcome", "n", "R²", "Errors"]
    slope = large.coefficients[1]
    assert [row[2] for row in table.rows[4:6]] == [f"{slope.estimate:.3f}***", f"({slope.std_error:.4f})"]
    assert table.rows[0][1] == "" and table.rows[-1] == ["Errors", "classical", "HC1"]
    assert "U+" not in to_latex(
        make_regression_table({"a–b": small, "c": large}, DisplayNames({}, {}), None, stars=False)
    )
    with pytest.raises(FitlineError, match="unknown term 'rian'"):
        make_regression_table({"a": small}, DisplayNames({}, {}), ["rian"], stars=False)
