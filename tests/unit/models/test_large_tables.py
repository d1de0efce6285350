"""Logit and Poisson fits that start from a sample."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from fitline import fit

COLUMNS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def lower_subsampling_threshold(monkeypatch):
    monkeypatch.setattr("fitline.numerics.batches._SUBSAMPLE_ELEMENT_COUNT", 8000)


def make_count_frame(row_count=20_000):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=COLUMNS)
    return frame.assign(b=frame.a + frame.b / 20, y=rng.poisson(np.exp(0.3 * frame.a)))


def fit_and_verify_descent(frame):
    result = fit(frame, x=COLUMNS, y="y", family="poisson")
    reference_fit = sm.GLM(frame.y, sm.add_constant(frame[COLUMNS]), sm.families.Poisson()).fit(tol=1e-13)
    np.testing.assert_allclose(result.coefficients.estimate, reference_fit.params, rtol=1e-6)
    assert result.details.descent.status == "converged"
    return result.details.descent


@pytest.mark.parametrize("order", ["c", "y"])
def test_descent_needs_few_passes_though_columns_are_correlated(order):
    descent = fit_and_verify_descent(make_count_frame().sort_values(order))
    assert descent.follows_a_sample and descent.iterations < 20


@pytest.mark.parametrize("row_count", [5000, 20_000])
def test_outlier_outside_the_sample_does_not_prevent_convergence(row_count):
    frame = make_count_frame(row_count)
    frame.loc[1, ["a", "b", "y"]] = 412.3, 412.3, 1
    assert not fit_and_verify_descent(frame).follows_a_sample


@pytest.mark.parametrize("outlier", np.linspace(300, 900, 13))
def test_robust_errors_pass_the_cross_check_beside_a_row_of_high_leverage(outlier):
    frame = make_count_frame(1500)
    frame.loc[1, ["a", "y"]] = outlier, 1
    assert fit(frame, x=["a", "c"], y="y", family="poisson", errors="HC3").details.check.passed


@pytest.mark.parametrize(
    ("family", "outlier", "y"), [("logit", 40, 0), ("logit", 150, 0), ("logit", -150, 1), ("poisson", -400, 1)]
)
def test_confidently_mispredicted_row_does_not_stop_the_fit(family, outlier, y):
    frame = make_count_frame()
    reference_class = sm.Poisson
    if family == "logit":
        frame["y"] = np.random.default_rng(0).logistic(size=len(frame)) < frame.a
        reference_class = sm.Logit
    frame = frame.astype(float)
    frame.loc[0, ["a", "y"]] = outlier, y
    expected = reference_class(frame.y, sm.add_constant(frame.a)).fit(disp=0, cov_type="HC0")
    actual = fit(frame, x="a", y="y", family=family, errors="HC0").coefficients
    np.testing.assert_allclose(actual.estimate, expected.params, rtol=1e-7)
    np.testing.assert_allclose(actual.std_error, expected.bse, rtol=1e-6)
