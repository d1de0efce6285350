import numpy as np
import pandas as pd
import pytest

from fitline import FitlineError, fit
from fitline.reporting.text.numbers import format_increment
from fitline.results.naming import DisplayNames


def make_trial_frame(row_count=400):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"age": rng.normal(60, 9, row_count), "drug": rng.integers(0, 2, row_count)})
    frame["pressure"] = 120 + frame.age / 2 - 6 * frame.drug + rng.normal(0, 10, row_count)
    return frame.assign(stroke=rng.binomial(1, 0.3 - 0.2 * frame.drug))


def test_only_randomized_predictor_gets_causal_wording():
    model = {"x": ["age", "drug"], "y": "pressure"}
    assert "drug = 1 rather than 0 causes a decrease" in fit(make_trial_frame(), **model, randomised="Drug").answer
    assert "cause" not in fit(make_trial_frame(), **model, randomised="drug", focus="age").answer
    assert "cause" not in fit(make_trial_frame(), **model, focus="drug").answer
    with pytest.raises(FitlineError, match="predictor"):
        fit(make_trial_frame(), **model, randomised="stroke")


def test_a_prediction_of_a_logged_y_is_in_its_own_units():
    result = fit(make_trial_frame(), x="age", y="log(pressure)", predict={"age": 70}, validate={"folds": 5})
    row = result.predictions.iloc[0]
    value, low, high = np.exp(row[["prediction", "pi_low", "pi_high"]].astype(float))
    expected_text = f"{value:.0f} (95% for one row: {low:.0f} to {high:.0f}) with age at 70."
    assert result.answer.startswith(f"The prediction of typical pressure is {expected_text}")
    assert "goes with" not in result.answer
    assert f"miss by {100 * np.expm1(result.details.validation.test_rmse):.1f}%" in result.answer


def test_a_named_focus_stays_the_headline():
    assert fit(make_trial_frame(), x="age", y="pressure", predict={"age": 70}, focus="age").answer.startswith(
        "Each extra unit of age"
    )


@pytest.mark.parametrize("order", [["pressure"], ["drug", "pressure"], ["site", "pressure"]])
def test_a_sorted_table_is_not_serially_correlated(order):
    result = fit(
        make_trial_frame().assign(site=np.arange(400) % 40).sort_values(order), x=["age", "drug"], y="pressure"
    )
    assert "independence" not in result.details.diagnostics


@pytest.mark.parametrize("drift", [15 * np.sin(np.arange(400) / 20), 15 * np.arange(400)])
def test_drifting_series_is_serially_correlated(drift):
    frame = make_trial_frame()
    frame["pressure"] += drift
    assert fit(frame, x="age", y="pressure").details.diagnostics["independence"].concern


def test_binary_response_by_arm_is_drawn_as_proportions():
    frame = make_trial_frame()
    (axes,) = fit(frame, x="drug", y="stroke", family="logit").figures["fit"].axes
    (points,) = axes.lines
    np.testing.assert_allclose(points.get_ydata(), frame.groupby("drug").stroke.mean())
    assert axes.get_ylim()[1] < 0.5


@pytest.mark.parametrize(
    ("name", "unit", "expected"),
    [
        ("age", "years", "year of age"),
        ("height", "inches", "inch of height"),
        ("heat", "degrees Celsius", "degree Celsius of heat"),
        ("delay", "ms", "ms of delay"),
        ("pay", "$1,000s", "$1,000 of pay"),
        ("goals scored", "goals", "goal scored"),
        ("sales", "", "unit of sales"),
    ],
)
def test_one_unit_is_in_the_singular(name, unit, expected):
    assert format_increment("1", "x", DisplayNames({"x": name}, {"x": unit})) == expected


def test_the_sentence_names_its_controls():
    assert fit(make_trial_frame(), x=["drug", "age"], y="pressure").answer.startswith("Adjusted for age, drug = 1")


def test_group_line_spans_only_its_observed_range():
    frame = make_trial_frame().assign(old=lambda rows: 1 * (rows.age > 60))
    (axes,) = fit(frame, formula="pressure ~ age * old + drug").figures["fit"].axes
    young, old = (line.get_xdata()[np.isfinite(line.get_ydata())] for line in axes.lines[:2])
    assert young.max() < 62 and old.min() > 58
