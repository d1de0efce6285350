import numpy as np
import pytest
import statsmodels.formula.api as smf
from support.tables import make_sample_frame

from fitline import FitlineError, fit

FRAME = make_sample_frame(90)
HYPOTHESES = ["x = 2", "z + g[b] = 2", "Intercept = 20"]
STATSMODELS_HYPOTHESES = "x = 2, z + g[T.b] = 2, Intercept = 20"


@pytest.mark.parametrize(
    ("errors", "options"),
    [
        ("classical", {}),
        ("HC3", {"cov_type": "HC3"}),
        ({"cluster": "site"}, {"cov_type": "cluster", "cov_kwds": {"groups": FRAME.site}}),
    ],
)
def test_list_or_term_is_tested_jointly_with_the_selected_covariance(errors, options):
    reference_fit = smf.ols("y ~ x * g + z", FRAME).fit(use_t=True, **options)
    entries = {
        STATSMODELS_HYPOTHESES: HYPOTHESES,
        "g[T.b] = 0, g[T.c] = 0": "g",
        "x:g[T.b] = 0, x:g[T.c] = 0": "g:x",
        "g[T.b] = 0, g[T.c] = 0, z = -1": ["g", "z = -1"],
    }
    actual = fit(FRAME, formula="y ~ x * g + z", errors=errors, tests=list(entries.values())).tests
    expected = [(test.fvalue, test.pvalue, test.df_num) for test in map(reference_fit.f_test, entries)]
    np.testing.assert_allclose(actual[["statistic", "p_value", "df"]], expected, rtol=1e-8)
    assert actual.estimate.isna().all()


def test_a_logit_has_walds_chi_squared():
    frame = FRAME.assign(y=(FRAME.y > 31) * 1)
    reference_fit = smf.logit("y ~ z + g", frame).fit(disp=0).wald_test("z = 1, g[T.b] = 0", scalar=True)
    result = fit(frame, formula="y ~ z + g", family="logit", errors="classical", tests=[["z = 1", "g[b] = 0"]])
    assert result.tests.p_value[0] == pytest.approx(reference_fit.pvalue, rel=1e-6)
    assert f"“z = 1” and “g[b] = 0” together: χ²(2) = {reference_fit.statistic:.2f}" in result.answer


def test_a_term_may_be_named_by_its_column_and_agrees_with_the_table():
    result = fit(FRAME, x=["spline(x, 3)", "C(site)", "z"], y="y", entity="site", tests=["spline(x,3)", "x", "z"])
    spline_p_value = result.details.joint_tests["spline(x, 3)"].p_value
    np.testing.assert_allclose(
        result.tests.p_value, [spline_p_value, spline_p_value, result.coefficients.p_value.iloc[-1]], rtol=1e-8
    )
    assert result.answer.startswith("The data reject “all coefficients of spline(x,3) are 0”: F(3, ")


def test_redundant_hypothesis_does_not_change_the_test():
    tests = fit(FRAME, x=["x", "z"], y="y", tests=[["x = 2", "z = -1"], ["x = 2", "z = -1", "x + z = 1"]]).tests
    assert tests.df.tolist() == [2, 2] and tests.p_value[0] == pytest.approx(tests.p_value[1])


def test_an_empty_cell_is_left_out_of_its_term():
    frame = FRAME.query("not (g == 'c' and h == 'q')")
    tests = fit(frame, formula="y ~ g * h", tests=["g:h", "g[b]:h[q] = 0"]).tests
    assert tests.p_value[0] == pytest.approx(tests.p_value[1])


@pytest.mark.parametrize(
    ("options", "sentence"),
    [({"absorb": "site"}, "do not determine"), ({"errors": {"cluster": "g"}}, "say too little")],
)
def test_untestable_hypothesis_has_no_p_value(options, sentence):
    result = fit(FRAME, x=["x", "C(site)"], y="y", tests="site", **options)
    assert sentence in result.answer and result.tests.p_value.isna().all()


@pytest.mark.parametrize(
    ("entry", "message"),
    [(["x = 1", "2 * x = 3"], "cannot all be true"), ("gg", "Did you mean 'g'"), ([], "more entries")],
)
def test_invalid_hypothesis_raises_descriptive_error(entry, message):
    with pytest.raises(FitlineError, match=rf"tests\[0\].*{message}"):
        fit(FRAME, x=["x", "g"], y="y", tests=[entry])
