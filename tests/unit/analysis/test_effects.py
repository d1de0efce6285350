"""Effects and linear hypotheses, compared with the row-wise predictions of statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import signal, stats
from support.tables import make_sample_frame

from fitline import FitlineError, fit

FRAME = make_sample_frame(150)


def compute_reference_effect(formula, *scenarios, frame=FRAME):
    """Return the signed sum of the mean predictions of `scenarios`, and its classical standard error."""
    model = smf.ols(formula.replace("^", "**").replace("log(", "np.log("), frame)
    stacked = pd.concat([frame, *(frame.assign(**values) for _, values in scenarios)], ignore_index=True)
    mean_design_rows = smf.ols(model.formula, stacked).exog.reshape(len(scenarios) + 1, len(frame), -1)[1:].mean(axis=1)
    test = model.fit().t_test(np.array([sign for sign, _ in scenarios]) @ mean_design_rows)
    return test.effect.item(), test.sd.item()


@pytest.mark.parametrize(
    ("formula", "focus", "before", "after"),
    [
        ("y ~ x * w + z", "x", {"x": 0}, {"x": 1}),
        ("y ~ x * g + x:z", "X", {"x": 0}, {"x": 1}),
        ("y ~ h * w * z", "h", {"h": "p"}, {"h": "q"}),
        ("y ~ g * x", {"g": {"from": "C", "to": "b"}}, {"g": "c"}, {"g": "b"}),
        ("y ~ x + I(x^2) + I(x * w)", {"x": {"from": 2, "to": 5}}, {"x": 2}, {"x": 5}),
        ("y ~ log(x) * h", {"x": {"from": 2, "to": 5}}, {"x": 2}, {"x": 5}),
        ("y ~ x + I(x > 4)", {"x": {"from": 2, "to": 5}}, {"x": 2}, {"x": 5}),
    ],
)
def test_an_effect_is_averaged_over_the_rows_through_every_term(monkeypatch, formula, focus, before, after):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 64)
    (actual,) = fit(FRAME, formula=formula, focus=focus, errors="classical").effects.itertuples()
    assert (actual.estimate, actual.std_error) == pytest.approx(
        compute_reference_effect(formula, (1, after), (-1, before)), rel=1e-9
    )


def test_the_default_focus_is_the_interaction_or_else_the_first_predictor():
    effects = fit(FRAME, formula="y ~ z + h * x", errors="classical").effects
    scenarios = [(sign * (2 * x - 1), {"h": h, "x": x}) for sign, h in ((1, "q"), (-1, "p")) for x in (0, 1)]
    assert effects.focus.tolist() == ["h:x"]
    assert (effects.estimate[0], effects.std_error[0]) == pytest.approx(
        compute_reference_effect("y ~ z + h * x", *scenarios)
    )
    assert fit(FRAME, formula="y ~ z + x").effects.focus.tolist() == ["z"]
    assert fit(FRAME.assign(site=FRAME.index % 30), formula="y ~ C(site) + x").effects.focus.tolist() == ["x"]
    listed = fit(FRAME, formula="y ~ x + g", focus=["g", "x"]).effects
    assert listed[["focus", "from", "to"]].to_numpy().tolist() == [["g", "a", "b"], ["g", "a", "c"], ["x", "0", "1"]]


@pytest.mark.parametrize("terms", [["x", "square", "z"], ["square", "z", "x"]])
def test_precomputed_square_changes_with_its_base_column(terms):
    result = fit(FRAME.assign(square=(FRAME.x**2 / 100).round(4)), x=terms, y="y")
    pd.testing.assert_frame_equal(result.effects, fit(FRAME, x=["x", "x^2", "z"], y="y").effects, rtol=1e-3)
    assert "square is its square, and moves with it" in result.answer


def test_effect_increments_are_round_and_quartiles_use_all_rows(monkeypatch):
    days = pd.date_range("2001-01-01", periods=150, freq="20D")
    assert "increase of 1 year in day" in fit(FRAME.assign(day=days), x="day", y="y").answer
    assert "extra 1,000 units of x" in fit(FRAME.assign(x=FRAME.x * 1000), x="x", y="y").answer
    monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 20)
    effects = fit(FRAME.assign(x=np.arange(150) % 100 + 1), x=["x", "x^2"], y="y").effects
    assert (effects["from"][0], effects["to"][0]) == (19, 63)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"focus": "xx"}, "focus: unknown predictor 'xx'. Did you mean 'x'"),
        ({"focus": "x:g"}, "no interaction 'x:g'"),
        ({"focus": {"g": {"from": "a", "to": "k"}}}, "unknown level 'k'"),
        ({"focus": {"w": {"from": -1, "to": 1}}}, "has no value at `from` or `to`"),
        ({"focus": {"x": {"from": 1, "to": 1}}}, "are the same"),
        ({"tests": "x > 0"}, "not a claim with one ="),
        ({"tests": "x / log(w) = 1"}, "must be linear"),
        ({"tests": ["x = 1", "q = 0"]}, r"tests\[1\]: unknown coefficient 'q'"),
        ({"tests": "x = x"}, "says nothing"),
    ],
)
def test_invalid_config_raises_descriptive_error(options, message):
    with pytest.raises(FitlineError, match=message):
        fit(FRAME, formula="y ~ x + g + log(w)", **options)


def test_hypotheses_match_statsmodels_in_any_notation():
    hypotheses = {
        "x = 2": "x = 2",
        "G[b] == 2*g[c] + 1": "g[T.b] = 2 * g[T.c] + 1",
        "z:x = -(z - 1) / 2": "x:z = -0.5 * z + 0.5",
        "Intercept + 3 * x = h": "Intercept + 3 * x = h[T.q]",
    }
    actual = fit(FRAME, formula="y ~ x * z + g + h", tests=list(hypotheses), errors="HC1").tests
    expected = smf.ols("y ~ x * z + g + h", FRAME).fit(cov_type="HC1", use_t=True).t_test(list(hypotheses.values()))
    np.testing.assert_allclose(
        [actual.std_error, actual.statistic, actual.p_value], [expected.sd, expected.tvalue, expected.pvalue]
    )


def test_hypothesis_on_aliased_terms_is_tested_only_if_estimable():
    tests = fit(FRAME.assign(v=2e9 * FRAME.x), x=["x", "v"], y="y", tests=["x = 1", "x + 2e9 * v = 1"]).tests
    assert tests.estimate.isna().tolist() == [True, False]


def make_autocorrelated_frame(row_count=100):
    x, noise = signal.lfilter([1], [1, -0.85], np.random.default_rng(3).normal(size=(2, row_count)))
    return pd.DataFrame({"x": x, "y": x + noise, "year": 1900 + np.arange(row_count)})


def test_time_series_gets_ewc_errors_in_any_row_order():
    frame, row_count = make_autocorrelated_frame(), 100
    x, residual = frame.x - frame.x.mean(), smf.ols("y ~ x", frame).fit().resid
    cosine_projections = (
        np.sqrt(2 / row_count)
        * np.cos(np.pi * np.outer(np.arange(1, 9), np.arange(row_count) + 0.5) / row_count)
        @ (x * residual)
    )
    error = np.sqrt(row_count * np.mean(cosine_projections**2)) / (x @ x)
    shuffled = frame.sample(frac=1, random_state=0)
    days = pd.to_datetime(shuffled.year.astype(str), format="%Y")
    for table, options in (
        (shuffled, {}),
        (shuffled.rename(columns={"year": "t"}), {"time": "t"}),
        (shuffled.drop(columns="year").assign(seen=days), {}),
        (shuffled.drop(columns="year").set_index(days.rename(None)), {}),
    ):
        (actual,) = fit(table, x="x", y="y", **options).effects.itertuples()
        assert (actual.errors, actual.std_error) == ("serial", pytest.approx(error))
        assert actual.ci_high - actual.estimate == pytest.approx(stats.t.ppf(0.975, 8) * error)
    assert fit(frame.assign(year=frame.year // 2), x="x", y="y").effects.errors[0] != "serial"


def test_long_series_is_blocked_and_missing_time_drops_no_row():
    frame = make_autocorrelated_frame(20_000)
    result = fit(frame.assign(year=frame.year.where(frame.index > 0)), x="x", y="y", time="year")
    inflation = np.sqrt((1 + 0.85**2) / (1 - 0.85**2))
    assert result.details.n == 20_000
    assert result.effects.std_error[0] / result.coefficients.classical_std_error[1] == pytest.approx(
        inflation, rel=0.25
    )


def test_short_series_without_autocorrelation_gets_no_serial_errors():
    frame = make_autocorrelated_frame().assign(y=lambda f: f.x + np.resize([1, -1], 100))
    assert fit(frame, x="x", y="y").effects.errors[0] != "serial"


def test_the_interval_of_an_effect_on_a_logged_y_is_in_percent_too():
    log_interval = smf.ols("np.log(y) ~ x", FRAME).fit().conf_int().loc["x"]
    actual = fit(FRAME, formula="log(y) ~ x", errors="classical").details.focus_effects[0].size
    np.testing.assert_allclose([actual.ci_low, actual.ci_high], 100 * np.expm1(log_interval))
