"""The `at` option, and effects restricted to the region of common support."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special
from support.sections import render_section
from support.tables import make_sample_frame

from fitline import FitlineError, fit

FRAME = make_sample_frame(200)


def make_election_frame(cutoff=0.0, row_count=400):
    rng = np.random.default_rng(1)
    lead = rng.uniform(-1, 1, row_count)
    won = (lead > 0) * 1
    y = 2 * won + lead + 3 * won * lead**2 + rng.normal(size=row_count)
    return pd.DataFrame({"score": lead + cutoff, "won": won, "y": y, "half": np.resize(["a", "b"], row_count)})


def compute_reference_difference(formula, frame, before, after):
    reference_fit = smf.ols(formula, frame).fit()
    return (reference_fit.predict(frame.assign(**after)) - reference_fit.predict(frame.assign(**before))).mean()


@pytest.mark.parametrize(
    ("focus", "before", "after", "expected_text"),
    [
        ({"h": {"at": {"x": 3}}}, {"h": "p", "x": 3}, {"h": "q", "x": 3}, "With x at 3, averaged over z"),
        (
            {"x": {"at": {"h": "Q", "z": -1}}},
            {"x": 0, "h": "q", "z": -1},
            {"x": 1, "h": "q", "z": -1},
            "h “q” and z at −1",
        ),
        ({"x": {"from": 2, "to": 5, "at": {"z": 9}}}, {"x": 2, "z": 9}, {"x": 5, "z": 9}, "beyond the values of z"),
    ],
)
def test_at_holds_other_predictors_and_the_sentence_says_so(focus, before, after, expected_text):
    result = fit(FRAME, formula="y ~ h * x * z", focus=focus)
    assert result.effects.estimate[0] == pytest.approx(
        compute_reference_difference("y ~ h * x * z", FRAME, before, after)
    )
    assert expected_text in result.answer


def test_an_interaction_takes_at():
    result = fit(FRAME, formula="y ~ h * x * z", focus={"h:x": {"at": {"z": 0}}})
    assert result.effects.estimate[0] == pytest.approx(result.coefficients.set_index("term").estimate["h[q]:x"])


@pytest.mark.parametrize(
    ("focus_options", "message"),
    [
        ({}, "give `from` and `to`, or `at`"),
        ({"from": 1, "at": {"w": 1}}, "`from` and `to` go together"),
        ({"at": {"ww": 1}}, "focus.x.at: unknown predictor 'ww'"),
        ({"at": {"site": 1}}, "unknown predictor 'site'"),
        ({"at": {"x": 1}}, "'x' moves with the focus"),
        ({"at": {"g": "k"}}, "unknown level 'k'"),
        ({"at": {"w": "high"}}, "'w' holds numbers"),
        ({"at": {"w": -1}}, "has no value at `at`"),
        ({"at": {"z": 1, "Z": 2}}, "'Z' is given twice"),
    ],
)
def test_invalid_at_raises_descriptive_error(focus_options, message):
    with pytest.raises(FitlineError, match=message):
        fit(FRAME, formula="y ~ x * g + x:z + log(w)", focus={"x": focus_options})


@pytest.mark.parametrize(
    ("cutoff", "formula", "focus", "derive"),
    [
        (0, "y ~ won * (score + I(score^2))", "won", {}),
        (0, "y ~ won * (score + I(score^2))", [], {}),
        (50, "y ~ C(won) * (score + I(score^2))", "won", {}),
        (0.123, "y ~ I(score > 0.123) * (score + I(score^2))", "score > 0.123", {}),
        (0.123, "y ~ d * (score + sq)", "d", {"d": "score > 0.123", "sq": "score^2"}),
        (0.123, "y ~ d * (score + c)", "d", {"d": "ifelse(score > 0.123, 1, 0)", "c": "(score - 1)^2"}),
        (7, "y ~ d + score + sq + a + b", "d", {"d": "score > 7", "sq": "score^2", "a": "d * score", "b": "d * sq"}),
    ],
)
def test_discontinuity_is_measured_at_the_cutoff(cutoff, formula, focus, derive):
    jump = smf.ols("y ~ won * (score + I(score**2))", make_election_frame()).fit()
    result = fit(make_election_frame(cutoff), formula=formula, focus=focus, derive=derive, errors="classical")
    assert result.effects.loc[0, ["estimate", "std_error"]].tolist() == pytest.approx([jump.params.won, jump.bse.won])
    assert f"With score at {cutoff} (where the two sides meet)" in result.answer
    assert "fixed" not in result.answer
    assert result.figures["fit"].axes[0].get_xlabel() == "score"


def test_a_logit_needs_no_interaction_to_be_measured_at_the_cutoff():
    result = fit(make_election_frame(), x=["won", "score"], y="y > 1", family="logit")
    intercept, jump, _ = result.coefficients.estimate
    assert result.effects.estimate[0] == pytest.approx(special.expit(intercept + jump) - special.expit(intercept))


def test_disjoint_supports_require_at():
    frame = make_election_frame().query("abs(score) > 0.4")
    result = fit(frame, formula="y ~ won * score", focus="won")
    assert result.effects.estimate.isna().all()
    assert "focus: {won: {at: {score: VALUE}}}" in result.answer
    assert "no fair average" in render_section(frame, formula="y ~ won * score", focus="won", by="half")
    result_at_cutoff = fit(frame, formula="y ~ won * score", focus={"won": {"at": {"score": 0}}})
    assert result_at_cutoff.effects.estimate[0] == pytest.approx(result_at_cutoff.coefficients.estimate[1])


def test_running_variable_effect_uses_the_side_that_contains_both_values():
    result = fit(make_election_frame(), formula="y ~ won * score", focus={"score": {"from": 0.2, "to": 0.7}})
    assert result.effects.estimate[0] == pytest.approx(result.coefficients.estimate[2:].sum() / 2)
    assert result.answer.startswith("With won at 1, score at 0.7")
    assert (
        "`at`"
        in fit(make_election_frame(), formula="y ~ won * score", focus={"score": {"from": -0.5, "to": 0.5}}).answer
    )


def test_effect_is_averaged_over_common_support():
    frame = make_election_frame().assign(won=lambda f: f.won * (f.half == "a") * (f.score > 0.3))
    result = fit(frame, formula="y ~ won * score", focus="won")
    reference_params = smf.ols("y ~ won * score", frame).fit().params
    ranges = frame.groupby("won").score.agg(["min", "max"])
    overlap = frame.score[frame.score.between(ranges["min"].max(), ranges["max"].min())]
    assert result.effects.estimate[0] == pytest.approx(
        reference_params.won + reference_params["won:score"] * overlap.mean()
    )
    assert "where the groups overlap (score from 0.3" in result.answer


@pytest.mark.parametrize("seed", range(5))
def test_small_levels_that_differ_only_by_chance_keep_every_row(seed):
    effect = fit(make_sample_frame(40, seed), formula="y ~ C(site) * x", focus="site").details.focus_effects[0]
    assert not effect.within and not effect.at and effect.size.estimate


@pytest.mark.parametrize(
    ("formula", "focus"),
    [("y ~ x", {"x": {"from": 2, "to": 6}}), ("y ~ x + I(x^2)", "x"), ("y ~ z * x", {"z": {"at": {"x": 7}}})],
)
def test_a_group_gets_no_effect_from_outside_its_range(formula, focus):
    frame = FRAME[(FRAME.g != "c") | (FRAME.x < 5)]
    assert fit(frame, formula=formula, focus=focus, by="g").groups.estimate.isna().tolist() == [False, False, True]
    assert "lie outside those of c" in render_section(frame, formula=formula, focus=focus, by="g")
    assert fit(frame, x="x", y="y", by="g").groups.estimate.notna().all()


def test_group_without_common_support_has_no_effect():
    frame = make_election_frame().assign(won=lambda f: f.won.where(f.half == "a", f.index // 2 % 2))
    groups = fit(frame, formula="y ~ won * score", focus="won", by="half").groups
    assert groups.estimate.isna().tolist() == [True, False]
