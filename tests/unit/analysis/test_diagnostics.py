"""Each diagnostic flags an injected violation, and does not flag the same rows without it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import signal, special, stats

from fitline import fit

X, Z, NOISE = np.random.default_rng(0).normal(size=(3, 500))


def compute_diagnostics(y, z=Z, **options):
    return fit(pd.DataFrame({"x": X, "z": z, "y": y}), x=["x", "z"], y="y", **options).details.diagnostics


def sample_bernoulli(log_odds):
    return 1 * (np.random.default_rng(1).random(500) < special.expit(log_odds))


def sample_poisson(log_mean):
    return np.random.default_rng(1).poisson(np.exp(log_mean))


@pytest.mark.parametrize(
    ("family", "y"), [("linear", X + NOISE), ("logit", sample_bernoulli(X)), ("poisson", sample_poisson(X / 2))]
)
def test_a_true_model_raises_no_concern(family, y):
    actual = compute_diagnostics(y, family=family)
    assert actual
    assert [name for name, test in actual.items() if test.concern] == []


def test_nearly_equal_predictors_are_collinear():
    actual = compute_diagnostics(X + NOISE, z=X + Z / 5)["collinearity"]
    assert actual.statistic == pytest.approx(1 / (1 - np.corrcoef(X, X + Z / 5)[0, 1] ** 2))
    assert actual.concern


@pytest.mark.parametrize("correlation", [-0.5, 0.5])
def test_durbin_watson_finds_autocorrelation_of_either_sign(correlation):
    actual = compute_diagnostics(X + signal.lfilter([1], [1, -correlation], NOISE))["independence"]
    assert actual.size == pytest.approx(correlation, abs=0.1)
    assert actual.concern


def test_a_logit_that_lacks_a_square_is_miscalibrated():
    assert compute_diagnostics(sample_bernoulli(X + X**2 - 1), family="logit")["calibration"].concern


def test_calibration_is_chi_square_over_deciles_of_fitted_probability():
    frame = pd.DataFrame({"x": X, "z": Z, "y": sample_bernoulli(X)})
    fitted = smf.logit("y ~ x + z", frame).fit(disp=False).predict(frame)
    deciles = pd.qcut(fitted, 10, labels=False)
    residual_sums = (frame.y - fitted).groupby(deciles).sum()
    variances = (fitted * (1 - fitted)).groupby(deciles).sum()
    statistic = (residual_sums**2 / variances).sum()
    actual = compute_diagnostics(frame.y, family="logit")["calibration"]
    assert (actual.statistic, actual.p_value) == pytest.approx((statistic, stats.chi2.sf(statistic, 8)))
