"""The four verdicts, on simulated data with known effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.sections import render_section

from fitline import fit


def make_simpson_frame(within_slope=1.0, seed=0):
    """Return data in which groups with a higher x have a lower y, and the slope within groups is `within_slope`."""
    rng = np.random.default_rng(seed)
    group_codes = np.resize([0, 1, 2], 150)
    x = 3 * group_codes + rng.normal(size=150)
    y = within_slope * x - 8 * group_codes + rng.normal(size=150)
    return pd.DataFrame({"kind": np.array(list("abc"))[group_codes], "code": group_codes, "x": x, "y": y})


def make_random_walks(seed, row_count=80):
    x, y, noise = np.random.default_rng(seed).normal(size=(3, row_count))
    return pd.DataFrame({"year": 1940 + np.arange(row_count), "x": x.cumsum(), "y": y.cumsum(), "noise": noise})


def test_interval_containing_zero_is_inconclusive_and_reports_its_range():
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(10, 2)), columns=["x", "y"])
    result = fit(frame, x="x", y="y")
    assert result.verdict == result.effects.verdict[0] == result.model.verdict[0] == "inconclusive"
    assert "**It is inconclusive.** The data allow anything from −" in render_section(frame, x="x", y="y")


@pytest.mark.parametrize("column", ["kind", "code"])
def test_an_unused_category_that_reverses_the_slope_is_named(column):
    frame = make_simpson_frame()[[column, "x", "y"]]
    result = fit(frame, x="x", y="y")
    assert result.verdict == "fragile"
    assert f"But within each {column} that reverses." in result.answer
    within = result.robustness.set_index("variant").estimate[f"within {column}"]
    assert within == pytest.approx(smf.ols(f"y ~ x + C({column})", frame).fit().params["x"])


def test_sign_reversal_by_included_control_holds():
    assert fit(make_simpson_frame(), x=["x", "kind"], y="y").verdict == "holds"


def test_attenuating_or_y_derived_category_is_not_simpsons_paradox():
    assert fit(make_simpson_frame(within_slope=-1), x="x", y="y").verdict == "holds"
    frame = make_simpson_frame()[["x", "y"]]
    assert fit(frame, x="x", y="y", derive={"band": "cut(y - 1.2 * x, 3)"}).verdict == "holds"


def test_simpsons_paradox_is_detected_in_frequency_table():
    rows = [(1, "easy", 80, 20), (0, "easy", 18, 2), (1, "hard", 2, 18), (0, "hard", 20, 80)]
    frame = pd.DataFrame(rows, columns=["male", "school", "yes", "no"]).melt(["male", "school"], value_name="n")
    result = fit(frame, x="male", y='variable == "yes"', family="logit", frequency="10 * n")
    assert result.verdict == "fragile"
    assert result.robustness.set_index("variant").estimate["within school"] == pytest.approx(-0.1, abs=0.025)


def test_precision_loss_in_a_refit_is_not_fragility():
    def get_verdict(seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, 600))
        group = np.repeat(list("abc"), [480, 60, 60])
        return fit(pd.DataFrame({"x": x, "group": group, "y": 0.22 * x + noise}), x=["x", "group"], y="y").verdict

    assert [get_verdict(seed) for seed in range(20)].count("holds") >= 19


def test_independent_random_walks_seldom_hold_and_related_ones_are_not_fragile():
    assert [fit(make_random_walks(seed), x="x", y="y").verdict for seed in range(40)].count("holds") <= 3
    for dependent_expression in ("x + 3 * noise", "x + y / 2"):
        results = [fit(make_random_walks(seed), x="x", y=f"I({dependent_expression})") for seed in range(10)]
        assert all(result.verdict != "fragile" for result in results), dependent_expression


def test_trend_is_checked_in_first_differences():
    frame = make_random_walks(3).assign(rising=lambda frame: frame.y + frame.year)
    result = fit(frame, x="year", y="rising")
    assert result.verdict == "holds"
    assert result.robustness.set_index("variant").estimate["in changes"] == pytest.approx(frame.rising.diff().mean())


@pytest.mark.parametrize("family", ["logit", "poisson"])
def test_effect_and_coefficient_agree_on_significance(family):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=40)
        frame = pd.DataFrame({"x": x, "y": rng.binomial(1, 1 / (1 + np.exp(-0.9 * x)))})
        result = fit(frame, x="x", y="y", family=family)
        effect = result.effects.iloc[0]
        assert effect.p_value == pytest.approx(result.coefficients.p_value[1])
        assert (effect.ci_low > 0) == (result.coefficients.ci_low[1] > 0)


def test_probability_difference_interval_stays_within_bounds():
    frame = pd.DataFrame({"x": [0] * 15 + [1] * 15, "y": [1] + [0] * 15 + [1] * 14})
    effect = fit(frame, x="x", y="y", family="logit").effects.iloc[0]
    assert 0 < effect.ci_low < effect.estimate < effect.ci_high <= 1


def test_paired_effect_refits_keep_pairs_intact():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"person": np.repeat(range(12), 2), "x": [0, 1] * 12})
    frame["y"] = 2.5 * frame.x + 10 * rng.normal(size=12)[frame.person] + rng.normal(size=24)
    assert fit(frame, x="x", y="y", entity="person").verdict == "holds"
