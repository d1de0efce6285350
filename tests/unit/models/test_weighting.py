"""Row weighting: frequency, trials, exposure, offset and sampling weights."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support.sections import render_section
from support.tables import make_sample_frame

from fitline import FitlineError, fit

TOLERANCES = {"rtol": 1e-6, "atol": 1e-9}


def make_count_frame(row_count=120):
    rng = np.random.default_rng(1)
    frame = make_sample_frame(row_count)
    frame["f"] = rng.integers(0, 6, row_count)
    frame["years"] = rng.uniform(2_000, 9_000, row_count)
    frame["tried"] = rng.integers(20, 40, row_count)
    frame["deaths"] = rng.poisson(frame.years * np.exp(-8 + 0.15 * frame.x + 0.2 * frame.z))
    frame["won"] = rng.binomial(frame.tried, 1 / (1 + np.exp(1 - 0.2 * frame.x)))
    frame["yes"] = rng.binomial(1, 1 / (1 + np.exp(2 - 0.4 * frame.x)))
    frame["t"] = np.arange(row_count)
    frame["name"] = [f"row {row}" for row in range(row_count)]
    return frame


def assert_tables_equal(actual, expected, *tables):
    for table in tables:
        pd.testing.assert_frame_equal(
            getattr(actual, table).drop(columns="descent_estimate", errors="ignore"),
            getattr(expected, table).drop(columns="descent_estimate", errors="ignore"),
            obj=table,
            **TOLERANCES,
        )


MODELS = {
    "linear": {"y": "y"},
    "precision": {"y": "y", "weights": "w"},
    "sampled": {"y": "y", "sampling_weights": "w"},
    "logit": {"y": "yes", "family": "logit"},
    "trials": {"y": "won", "family": "logit", "trials": "tried"},
    "rate": {"y": "deaths", "family": "poisson", "exposure": "years"},
    "absorbed": {"y": "y", "absorb": "site"},
    "absorbed rate": {"y": "deaths", "family": "poisson", "exposure": "years", "absorb": ["site", "h"]},
}
ERRORS = ["auto", "HC1", "HC3", {"cluster": "site"}, {"cluster": ["site", "g"]}]
CASES = [
    pytest.param(model | {"errors": errors}, id=f"{name}, {errors}")
    for name, model in MODELS.items()
    for errors in ERRORS
    if errors != "HC3" or name != "absorbed rate"
]
CASES += [
    pytest.param({"y": "y", "by": "h"}, id="by"),
    pytest.param({"y": "yes", "family": "logit", "by": "h"}, id="logit by"),
    pytest.param({"y": "y", "validate": {"folds": 4}}, id="folds"),
    pytest.param({"y": "yes", "family": "logit", "validate": {"folds": 4}}, id="logit folds"),
    pytest.param({"y": "y", "penalty": "lasso"}, id="lasso"),
    pytest.param({"y": "y", "penalty": "ridge"}, id="ridge"),
]


@pytest.mark.parametrize("options", CASES)
def test_frequency_weights_match_the_expanded_table(options):
    frame = make_count_frame()
    point = {"x": 3, "z": 0, "g": "b"} | ({"site": 2, "h": "q"} if "absorb" in options else {})
    options = {"x": ["x", "z", "g"], "focus": "x", "label": "name", "predict": [point], **options}
    if options.get("absorb") == "site":
        del point["h"]
    result = fit(frame, frequency="f", **options)
    expanded = fit(frame.loc[frame.index.repeat(frame.f)].reset_index(drop=True), **options)
    assert result.details.n == frame.f.sum()
    assert_tables_equal(result, expanded, "coefficients", "effects", "predictions", "groups", "robustness")
    assert result.answer == expanded.answer
    shared = result.model.columns.intersection(["n", "r_squared", "aic", "rmse", "deviance", "validation_rmse"])
    pd.testing.assert_frame_equal(result.model[shared], expanded.model[shared], **TOLERANCES)
    if "validate" in options:
        assert vars(result.details.validation) == pytest.approx(vars(expanded.details.validation))


def test_a_frequency_of_billions_is_not_expanded():
    frame = pd.DataFrame({"arm": [0, 0, 1, 1], "yes": [0, 1, 0, 1], "f": [6 * 10**9, 4 * 10**9, 5 * 10**9, 5 * 10**9]})
    result = fit(frame, x="arm", y="yes", family="logit", frequency="f", errors="classical")
    assert result.details.n == frame.f.sum()
    assert result.coefficients.estimate[1] == pytest.approx(np.log(1.5))
    assert result.coefficients.std_error[1] == pytest.approx((1 / frame.f).sum() ** 0.5)


def test_trials_match_one_row_per_trial():
    frame = make_count_frame(30)
    result = fit(frame, x=["x", "z"], y="won", family="logit", trials="tried", errors="classical")
    bernoulli_frame = pd.concat([frame.assign(yes=1, f=frame.won), frame.assign(yes=0, f=frame.tried - frame.won)])
    bernoulli_result = fit(bernoulli_frame, x=["x", "z"], y="yes", family="logit", frequency="f", errors="classical")
    for table in ("coefficients", "effects"):
        columns = ["estimate", "std_error"]
        np.testing.assert_allclose(
            getattr(result, table)[columns], getattr(bernoulli_result, table)[columns], **TOLERANCES
        )
    reference_fit = sm.GLM(
        np.c_[frame.won, frame.tried - frame.won], sm.add_constant(frame[["x", "z"]]), sm.families.Binomial()
    )
    assert result.details.aic == pytest.approx(reference_fit.fit().aic)
    assert result.details.likelihood.deviance == pytest.approx(reference_fit.fit().deviance)


@pytest.mark.parametrize(
    "options", [{"formula": "deaths ~ x + z", "exposure": "years"}, {"formula": "deaths ~ x + z + offset(log(years))"}]
)
def test_an_exposure_gives_rates(options):
    frame = make_count_frame()
    reference_fit = smf.glm("deaths ~ x + z", frame, family=sm.families.Poisson(), exposure=frame.years).fit(tol=1e-12)
    new_rows = pd.DataFrame({"x": [2.0], "z": [0.0], "years": [500.0]})
    result = fit(
        frame, family="poisson", errors="classical", focus={"x": {"from": 2, "to": 3}}, predict=new_rows, **options
    )
    np.testing.assert_allclose(result.coefficients.estimate, reference_fit.params, **TOLERANCES)
    np.testing.assert_allclose(result.coefficients.std_error, reference_fit.bse, **TOLERANCES)
    assert result.details.aic == pytest.approx(reference_fit.aic)
    assert result.details.likelihood.null_deviance == pytest.approx(reference_fit.null_deviance)
    before, after = (
        reference_fit.predict(frame.assign(x=x), exposure=frame.years).sum() / frame.years.sum() for x in (2, 3)
    )
    assert result.effects.estimate[0] == pytest.approx(after - before)
    assert result.predictions.prediction[0] == pytest.approx(reference_fit.predict(new_rows)[0])
    assert result.predictions.expected_count[0] == pytest.approx(500 * reference_fit.predict(new_rows)[0])
    assert "per 100,000" in result.answer


@pytest.mark.parametrize(
    ("y", "family", "reference_family"), [("y", "linear", "Gaussian"), ("yes", "logit", "Binomial")]
)
def test_an_offset_is_in_the_fit_and_in_predictions(y, family, reference_family):
    frame = make_count_frame()
    reference_fit = smf.glm(f"{y} ~ x", frame, family=getattr(sm.families, reference_family)(), offset=frame.z).fit(
        tol=1e-12
    )
    result = fit(frame, formula=f"{y} ~ x + offset(z)", family=family, errors="classical", predict=frame.head(3))
    np.testing.assert_allclose(result.coefficients.estimate, reference_fit.params, **TOLERANCES)
    np.testing.assert_allclose(result.coefficients.std_error, reference_fit.bse, **TOLERANCES)
    np.testing.assert_allclose(result.predictions.prediction, reference_fit.fittedvalues[:3], **TOLERANCES)


@pytest.mark.parametrize("options", [{"y": "y"}, {"y": "yes", "family": "logit"}, {"y": "deaths", "family": "poisson"}])
def test_the_scale_of_sampling_weights_does_not_matter(options):
    options |= {"x": ["x", "g"], "focus": "x", "by": "h", "predict": [{"x": 3, "g": "a"}]}
    small, large = (fit(make_count_frame(), sampling_weights=f"w * {scale}", **options) for scale in (0.001, 5_000))
    assert_tables_equal(small, large, "coefficients", "effects", "predictions", "groups", "robustness")
    assert small.details.errors == "HC3"


def test_an_effect_is_averaged_with_the_sampling_weights():
    frame = make_count_frame().assign(w=lambda frame: np.exp(frame.z))
    result = fit(frame, formula="y ~ x * z", sampling_weights="w", focus={"x": {"from": 2, "to": 3}})
    slopes = smf.wls("y ~ x * z", frame, weights=frame.w).fit().params
    assert result.effects.estimate[0] == pytest.approx(
        slopes["x"] + slopes["x:z"] * np.average(frame.z, weights=frame.w)
    )


def test_absorbed_levels_with_zero_counts_are_excluded_and_reported():
    frame = make_count_frame()
    frame.loc[frame.site < 2, "deaths"] = 0
    options = {"x": ["x", "z"], "y": "deaths", "family": "poisson", "exposure": "years", "absorb": "site"}
    result = fit(frame, errors="classical", **options)
    remaining_rows = frame[frame.site >= 2]
    reference_fit = smf.glm(
        "deaths ~ x + z + C(site)", remaining_rows, family=sm.families.Poisson(), exposure=remaining_rows.years
    ).fit(tol=1e-12)
    np.testing.assert_allclose(result.coefficients.estimate, reference_fit.params[["x", "z"]], **TOLERANCES)
    np.testing.assert_allclose(result.coefficients.std_error, reference_fit.bse[["x", "z"]], **TOLERANCES)
    assert result.details.n == len(remaining_rows)
    assert "2 levels of site" in render_section(frame, **options)


def test_a_logit_absorbs_only_large_levels():
    frame = make_count_frame(1200)
    result = fit(frame, x="x", y="yes", family="logit", absorb="site", errors="classical")
    reference_fit = smf.logit("yes ~ x + C(site)", frame).fit(disp=0)
    assert result.coefficients.estimate[0] == pytest.approx(reference_fit.params["x"])
    assert result.effects.estimate[0] == pytest.approx(reference_fit.get_margeff().margeff[-1], rel=0.02)
    with pytest.raises(FitlineError, match="12 observations for each of the 10 absorbed levels.*too large"):
        fit(frame.head(120), x="x", y="yes", family="logit", absorb="site")


@pytest.mark.parametrize(
    ("options", "column", "value", "message"),
    [
        ({"y": "y", "frequency": "f"}, "f", -1, "a frequency cannot be negative"),
        ({"y": "y", "frequency": "f"}, "f", 1.5, "whole number of observations.*sampling_weights"),
        ({"y": "y", "sampling_weights": "w"}, "w", -1, "a weight cannot be negative"),
        (MODELS["rate"], "years", 0, "deaths cannot be above zero with no exposure"),
        (MODELS["rate"], "years", -5, "an exposure cannot be negative"),
        (MODELS["trials"], "won", 99, "more successes than trials"),
        (MODELS["trials"], "won", 0.4, "not their share"),
    ],
)
def test_an_impossible_value_is_named_with_its_row(options, column, value, message):
    frame = make_count_frame().astype({column: float})
    frame["deaths"] += 1
    frame.loc[6, column] = value
    with pytest.raises(FitlineError, match=f"row 7.*{message}"):
        fit(frame, x="x", **options)


def test_ambiguous_weights_in_logit_raise_error():
    with pytest.raises(FitlineError, match="`frequency`.*`sampling_weights`"):
        fit(make_count_frame(), x="x", y="yes", family="logit", weights="f")


def test_a_saturated_table_of_counts_has_its_textbook_error():
    frame = pd.DataFrame({"arm": ["a", "b"], "won": [40, 62], "tried": [100, 100]})
    result = fit(frame, x="arm", y="won", family="logit", trials="tried")
    assert result.coefficients.std_error[1] == pytest.approx((1 / 40 + 1 / 60 + 1 / 62 + 1 / 38) ** 0.5)
    assert result.effects.estimate[0] == pytest.approx(0.22)
    assert result.effects.ci_low[0] > 0


def test_few_large_counts_get_robust_errors_only_if_overdispersed():
    frame = pd.DataFrame({"smokes": [0, 1] * 4, "age": np.repeat(list("abcd"), 2), "years": 10_000})
    options = {"x": ["smokes", "age"], "y": "deaths", "family": "poisson", "exposure": "years"}
    equidispersed = fit(frame.assign(deaths=[20, 45, 60, 70, 100, 160, 200, 235]), **options).effects
    assert equidispersed.errors[0] == "classical"
    assert equidispersed.ci_low[0] > 0
    assert fit(frame.assign(deaths=[20, 95, 90, 50, 100, 260, 260, 195]), **options).effects.errors[0] == "HC3"


@pytest.mark.parametrize("family", ["logit", "poisson"])
@pytest.mark.parametrize("events", [3, 40, 300_000])
def test_large_table_is_fitted_even_if_its_subsample_is_separated(monkeypatch, family, events):
    monkeypatch.setattr("fitline.numerics.batches._SUBSAMPLE_ELEMENT_COUNT", 10_000)  # a stride of 400 observations
    counts = [10**6 - events, events, 10**6 - 2 * events, 2 * events]
    frame = pd.DataFrame({"arm": [0, 0, 1, 1], "yes": [0, 1, 0, 1], "f": counts})
    result = fit(frame, x="arm", y="yes", family=family, frequency="f", errors="classical")
    ratio = 2 * counts[0] / counts[2] if family == "logit" else 2
    assert result.coefficients.estimate[1] == pytest.approx(np.log(ratio))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "deaths ~ x + offset(log(years))", "exposure": "years"}, "not both"),
        ({"formula": "deaths ~ x", "exposure": "log(years)"}, "without log"),
        ({"formula": "deaths ~ x + offset(years)"}, r"write offset\(log"),
        ({"formula": "I(deaths / years) ~ x", "exposure": "years"}, "If it is a rate"),
        ({"formula": "cbind(won, tried) ~ x"}, "set `trials`"),
    ],
)
def test_invalid_exposure_raises_descriptive_error(options, message):
    with pytest.raises(FitlineError, match=message):
        fit(make_count_frame(), family="poisson", **options)


def test_dominant_offset_causes_no_false_failure():
    frame = make_count_frame().assign(large=lambda frame: 10**6 * frame.w)
    result = fit(frame, formula="I(y + large) ~ x + offset(large)").coefficients
    np.testing.assert_allclose(result.estimate, fit(frame, x="x", y="y").coefficients.estimate, rtol=1e-6)
