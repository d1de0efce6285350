"""Two-stage least squares and its instrument diagnostics."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.sections import render_section

from fitline import FitlineError, fit
from fitline.models.covariance.uncertainty import AndersonRubin
from fitline.models.estimation.two_stage import FirstStageProjection


def make_confounded_frame(strength=1.0, row_count=300, seed=0):
    """Return data in which the true slope of x is 1, and an unobserved confounder affects both x and y."""
    rng = np.random.default_rng(seed)
    z, v, w, confounder, x_noise, y_noise = rng.normal(size=(6, row_count))
    x = strength * (z + v / 2) + w / 2 + confounder + x_noise / 2
    frame = pd.DataFrame({"z": z, "v": v, "w": w, "x": x, "y": x + w + 2 * confounder + y_noise})
    return frame.assign(
        g=np.arange(row_count) % 15, k=np.resize(list("abcd"), row_count), p=rng.uniform(1, 3, row_count)
    )


def fit_two_stages_explicitly(frame, instruments, controls, cov_type="nonrobust", weights=1, **keywords):
    """Return the second-stage fit, with y adjusted so that its residuals are the structural residuals."""
    first_stage = smf.wls(f"x ~ {instruments} + {controls}", frame, weights=weights).fit()
    second_stage_frame = frame.assign(x=first_stage.fittedvalues)
    slope = smf.wls(f"y ~ x + {controls}", second_stage_frame, weights=weights).fit().params["x"]
    second_stage_frame["y"] -= slope * first_stage.resid
    return smf.wls(f"y ~ x + {controls}", second_stage_frame, weights=weights).fit(cov_type=cov_type, **keywords)


IV_OPTIONS = {"x": ["w", "x"], "y": "y", "instruments": {"x": ["z", "v"]}}


@pytest.mark.parametrize("absorb", [[], ["k"]])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("errors", ["classical", "HC1", "HC3", "cluster"])
def test_estimates_match_explicit_two_stages(absorb, weighted, errors):
    frame = make_confounded_frame()
    reference_options = {"cov_type": {"classical": "nonrobust"}.get(errors, errors), "use_t": True}
    reference_options |= {"cov_kwds": {"groups": frame.g}} if errors == "cluster" else {}
    controls = "w + k" if absorb else "w"
    weights = frame.p if weighted else 1
    options = {"errors": {"cluster": "g"} if errors == "cluster" else errors, "weights": "p" if weighted else None}
    result = fit(frame, absorb=absorb, **IV_OPTIONS, **options)
    reference_fit = fit_two_stages_explicitly(frame, "z + v", controls, weights=weights, **reference_options)
    assert result.effects.focus[0] == "x"
    assert result.effects.estimate[0] == pytest.approx(reference_fit.params["x"])
    assert result.effects.std_error[0] == pytest.approx(reference_fit.bse["x"])
    first = smf.wls(f"x ~ z + v + {controls}", frame, weights=weights).fit(**reference_options)
    assert result.details.two_stages.first_stages[0].test.f_value == pytest.approx(first.f_test("z = v = 0").fvalue)
    ols_fit = smf.wls(f"y ~ x + {controls}", frame, weights=weights).fit()
    assert result.details.focus_effects[0].in_one_stage.estimate == pytest.approx(ols_fit.params["x"])


def test_categories_and_interactions_can_be_instruments():
    frame = make_confounded_frame()
    result = fit(frame, **IV_OPTIONS | {"instruments": {"x": ["z", "z:k", "C(g)"]}}, errors="classical")
    assert result.effects.estimate[0] == pytest.approx(
        fit_two_stages_explicitly(frame, "z + z:k + C(g)", "w").params["x"]
    )


def test_predictions_folds_groups_and_frequencies_work_with_instruments():
    frame = make_confounded_frame().assign(f=lambda frame: frame.g % 3 + 1)
    options = IV_OPTIONS | {"predict": [{"x": 1, "w": 0}], "validate": {"folds": 3}, "by": "k"}
    result = fit(frame, frequency="f", **options)
    expanded = fit(frame.loc[frame.index.repeat(frame.f)], **options)
    pd.testing.assert_frame_equal(result.groups, expanded.groups)
    assert result.predictions.prediction[0] == pytest.approx(result.coefficients.estimate[[0, 2]].sum())
    assert result.groups.estimate[0] == pytest.approx(
        fit(frame[frame.k == "a"], frequency="f", **IV_OPTIONS).effects.estimate[0]
    )
    assert "fit" in result.figures


@pytest.mark.parametrize("errors", ["classical", "HC1"])
def test_a_weak_instrument_gets_the_interval_of_anderson_and_rubin(errors):
    frame = make_confounded_frame(0.25)
    result = fit(frame, **IV_OPTIONS | {"instruments": {"x": "z"}}, errors=errors, tests="x = 1", focus="x")
    effect = result.effects.iloc[0]

    def compute_p_value(slope):
        restricted_model = smf.ols("y ~ z + w", frame.assign(y=frame.y - slope * frame.x))
        return restricted_model.fit(cov_type={"classical": "nonrobust"}.get(errors, errors), use_t=True).pvalues["z"]

    assert [compute_p_value(effect.ci_low), compute_p_value(effect.ci_high)] == pytest.approx([0.05, 0.05])
    assert result.tests.p_value[0] == pytest.approx(compute_p_value(1))
    assert result.coefficients.ci_low[2] == pytest.approx(effect.ci_low)
    assert "allowing for weak instruments" in result.answer


def test_irrelevant_instrument_is_inconclusive():
    options = IV_OPTIONS | {"instruments": {"x": "z"}}
    result = fit(make_confounded_frame(0), **options)
    assert result.verdict == result.effects.verdict[0] == "inconclusive"
    assert "interval is unbounded" in result.answer
    assert "The first stage of x has F = " in render_section(make_confounded_frame(0), **options)


def test_control_confounded_by_irrelevant_instrument_does_not_hold():
    def get_verdict(seed):
        z, confounder, noise, w = np.random.default_rng(seed).normal(size=(4, 300))
        frame = pd.DataFrame({"z": z, "x": w + confounder, "w": w, "y": 2 * confounder + 0.3 * noise})
        return fit(frame, formula="y ~ x + w", instruments={"x": "z"}, focus="w").verdict

    assert "holds" not in map(get_verdict, range(8))


def test_rejected_overidentification_test_is_fragile():
    frame = make_confounded_frame(row_count=1000)
    valid = fit(frame, **IV_OPTIONS, errors="classical")
    reference_fit = fit_two_stages_explicitly(frame, "z + v", "w")
    auxiliary_fit = smf.ols("left ~ z + v + w", frame.assign(left=reference_fit.resid)).fit()
    assert valid.details.two_stages.over_identification.f_value == pytest.approx(
        auxiliary_fit.ess / auxiliary_fit.scale
    )
    assert valid.verdict == "holds"
    invalid = fit(frame.assign(y=frame.y + frame.v), **IV_OPTIONS)
    assert invalid.verdict == "fragile"
    assert "the instruments give different answers" in invalid.answer


def test_jointly_underidentified_columns_have_weak_instruments():
    frame = make_confounded_frame(row_count=2000).assign(
        twin=lambda frame: frame.x + frame.w / 20, y=lambda frame: 9 * frame.x + frame.y
    )
    options = {"x": ["x", "twin"], "y": "y", "instruments": {"x": "z", "twin": "v"}}
    assert fit(frame, **options).details.two_stages.has_weak_instruments
    assert not fit(frame.assign(twin=frame.v + frame.w), **options).details.two_stages.has_weak_instruments


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instruments": {"x": "w"}}, "'w' is also a predictor"),
        ({"instruments": {"x": "I(2 * w)"}}, "too few instruments.*adds nothing"),
        ({"instruments": {"x": "z"}, "x": ["x", "x^2"]}, "too few instruments.*at least 2"),
        ({"instruments": {"x": "z", "w": "z"}}, "too few instruments"),
        ({"instruments": {"v": "z"}}, "unknown predictor 'v'"),
        ({"instruments": {"x": "I(y > 0)"}}, "made from 'y'"),
        ({"family": "logit"}, "two-stage least squares is linear"),
    ],
)
def test_invalid_config_raises_descriptive_error(options, message):
    with pytest.raises(FitlineError, match=message):
        fit(make_confounded_frame(), **IV_OPTIONS | options)


@pytest.mark.parametrize("sample_size", [100, 1000])
def test_a_wrong_first_stage_fails_the_cross_check(monkeypatch, sample_size):
    monkeypatch.setattr("fitline.models.residuals._MAX_SAMPLE_ROWS", sample_size)
    assert fit(make_confounded_frame(), **IV_OPTIONS).details.check.passed
    original_fit = FirstStageProjection.fit

    def fit_with_fault(*args):
        projection = original_fit(*args)
        projection.stages.residual_weights[-1] *= 1.01
        return projection

    monkeypatch.setattr(FirstStageProjection, "fit", fit_with_fault)
    with pytest.raises(FitlineError, match="both stages"):
        fit(make_confounded_frame(), **IV_OPTIONS)


def test_a_wrong_weak_interval_fails_the_cross_check(monkeypatch):
    original_endpoint = AndersonRubin._find_confidence_limit
    monkeypatch.setattr(AndersonRubin, "_find_confidence_limit", lambda *args: original_endpoint(*args) * 1.001)
    with pytest.raises(FitlineError, match="Anderson and Rubin"):
        fit(make_confounded_frame(0.25), **IV_OPTIONS | {"instruments": {"x": "z"}})
