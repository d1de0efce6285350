"""Statistics compared with reference libraries, which share no code with fitline."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats import diagnostic, outliers_influence, stattools
from support.tables import make_sample_frame

from fitline import fit
from fitline.analysis.record import _summarize_predictions
from fitline.numerics import projection

FRAME = make_sample_frame()
FORMULA = "y ~ g + x + z"
REFERENCE_FIT = smf.ols(FORMULA, FRAME).fit()


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=1e-9)


def test_diagnostics():
    details = fit(FRAME, formula=FORMULA, errors="classical").details
    actual = details.diagnostics
    assert_close(
        [actual["spread"].statistic, details.breusch_pagan_p],
        diagnostic.het_breuschpagan(REFERENCE_FIT.resid, REFERENCE_FIT.model.exog)[:2],
    )
    assert_close(actual["curvature"].p_value, diagnostic.linear_reset(REFERENCE_FIT, 3, use_f=True).pvalue)
    assert_close(actual["independence"].statistic, stattools.durbin_watson(REFERENCE_FIT.resid))
    assert_close(actual["normality"].p_value, stats.shapiro(REFERENCE_FIT.resid).pvalue)
    assert_close([details.aic, details.bic], [REFERENCE_FIT.aic + 2, REFERENCE_FIT.bic + np.log(60)])
    assert_close(details.f_test.p_value, REFERENCE_FIT.f_pvalue)


def test_observation_and_coefficient_statistics():
    result, influence = (
        fit(FRAME.assign(name=[f"n{i}" for i in range(60)]), formula=FORMULA, label="name"),
        REFERENCE_FIT.get_influence(),
    )
    rows, terms, x = result.observations, result.coefficients[1:], REFERENCE_FIT.model.exog
    assert_close(rows.leverage, influence.hat_matrix_diag)
    assert_close(rows.studentised_residual, influence.resid_studentized_external)
    assert_close(rows.cooks_distance, influence.cooks_distance[0])
    assert_close(terms.vif[2:], [outliers_influence.variance_inflation_factor(x, column) for column in (3, 4)])
    assert_close(terms.standardised, REFERENCE_FIT.params[1:] * x.std(axis=0)[1:] / FRAME.y.std(ddof=0))
    assert [row.label for row in result.details.influential] == [
        f"n{i}" for i in np.argsort(-influence.cooks_distance[0])[:5]
    ]


@pytest.mark.parametrize("errors", ["classical", "HC0", "HC1", "HC2", "HC3", {"cluster": "site"}], ids=str)
def test_weighted_errors_joint_tests_and_intervals(errors):
    covariance_options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": FRAME.site}}
        if isinstance(errors, dict)
        else {"cov_type": errors.replace("classical", "nonrobust")}
    )
    reference_fit = smf.wls(FORMULA, FRAME, weights=FRAME.w).fit(use_t=True, **covariance_options)
    new_rows = FRAME.head(3)
    result = fit(FRAME, formula=FORMULA, weights="w", errors=errors, predict=new_rows)
    assert_close(result.coefficients[["ci_low", "ci_high"]], reference_fit.conf_int())
    assert_close(result.details.joint_tests["g"].p_value, reference_fit.f_test(np.eye(5)[1:3]).pvalue)
    predicted = reference_fit.get_prediction(new_rows, weights=new_rows.w.to_numpy())
    margin = stats.t.ppf(0.975, 9 if isinstance(errors, dict) else 55)
    assert_close(result.predictions.ci_high, predicted.predicted_mean + margin * predicted.se_mean)
    assert_close(result.predictions.pi_low, predicted.predicted_mean - margin * predicted.se_obs)


def test_weighted_breusch_pagan_uses_the_weighted_residuals():
    reference_fit = smf.wls(FORMULA, FRAME, weights=FRAME.w).fit()
    expected = diagnostic.het_breuschpagan(reference_fit.wresid, reference_fit.model.exog)[1]
    assert_close(fit(FRAME, formula=FORMULA, weights="w").details.breusch_pagan_p, expected)


def test_large_table_diagnostics_use_effect_size():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=300_000)
    result = fit(pd.DataFrame({"x": x, "y": x + 0.2 * x**2 + (1 + 0.1 * x) * rng.standard_t(30, len(x))}), x="x", y="y")
    actual = result.details.diagnostics
    assert all(actual[name].p_value < 1e-6 for name in ("spread", "curvature", "normality"))
    assert not any(test.concern for test in actual.values())
    assert_close(actual["normality"].statistic, stats.jarque_bera(result.observations.residual).statistic)
    assert result.details.check.sample_rows == 100_000


def test_predictions_return_to_original_units_and_flag_extrapolation():
    frame = FRAME.assign(z=FRAME.x + 0.1 * FRAME.z)
    points = [{"x": 5, "z": 5}, {"x": 50, "z": 50}, {"x": 2, "z": 8}]
    actual = fit(frame, x=["x", "z"], y="log10(y)", predict=points).predictions
    assert_close(actual[["prediction_original", "pi_high_original"]], 10 ** actual[["prediction", "pi_high"]])
    assert list(actual.extrapolation) == [False, True, True]


def test_a_date_is_a_predictor_in_days():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=30, freq="12h"), "y": np.arange(30.0)})
    result = fit(frame, x="day", y="y", focus="day", predict=[{"day": "2024-01-03"}], filter='day < "2024-01-11"')
    assert_close([result.coefficients.estimate[1], result.predictions.prediction[0], result.details.n], [2, 4, 20])
    assert "1 day in day" in result.answer


def test_a_category_has_the_generalised_vif_whatever_its_reference():
    """The values are those of R's car 3.1."""
    for level in "ab":
        assert_close(fit(FRAME, formula=FORMULA, reference={"g": level}).coefficients.vif[1:3], [1.16336656976] * 2)
    actual = fit(FRAME, formula="y ~ C(site) + x + h", weights="w").details
    assert_close(
        [term.generalised for term in actual.inflation.values()], [1.34443453237, 1.33373428892, 1.06069746312]
    )
    assert_close(actual.inflation["C(site)"].per_column, 1.01657890205**2)
    rare_reference = FRAME.assign(g=np.where(FRAME.index == 0, "0th", FRAME.g))
    assert not fit(rare_reference, formula=FORMULA).details.diagnostics["collinearity"].concern


def test_the_predictions_that_are_shown_may_come_from_several_blocks():
    actual = pl.DataFrame({"x": range(30), "prediction": 1.0, "extrapolation": False, "note": ""})
    assert [row["x"] for row in _summarize_predictions(actual.iter_slices(7), None).first] == list(range(20))


def test_fixed_effects_solved_in_partitions_match_dummies(monkeypatch):
    monkeypatch.setattr(projection, "_LEVELS_PER_TASK", 3)
    absorbed = fit(FRAME, x="x", y="y", weights="w", absorb=["site", "g"])
    dummies = fit(FRAME, formula="y ~ x + C(site) + g", weights="w")
    assert_close(absorbed.effects.estimate[0], dummies.effects.estimate[0])


def test_absorbed_levels_within_clusters_cost_no_degrees_of_freedom():
    """The standard errors must match those of a regression on deviations from each level's mean."""
    within = FRAME[["x", "y"]] - FRAME.groupby("site")[["x", "y"]].transform("mean")
    reference_fit = smf.ols("y ~ x", within).fit(cov_type="cluster", cov_kwds={"groups": FRAME.site})
    result = fit(FRAME, x="x", y="y", absorb="site", errors={"cluster": "site"})
    assert_close(result.effects.std_error[0], reference_fit.bse["x"])
