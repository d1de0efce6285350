"""Event studies, compared with a fully interacted statsmodels fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.adoption import fit_event_study, fit_explicit_interactions, make_adoption_panel
from support.sections import render_section

from fitline import fit
from fitline.errors import FitlineError
from fitline.numerics.cohorts import CohortCells

PANEL = {"entity": "unit", "time": "year"}
MONTHS = pd.date_range("2020-01-01", periods=9, freq="MS")


def get_estimates_and_errors(result):
    combined = pd.concat([result.event, result.effects])
    return combined.estimate.to_numpy(), combined.std_error.to_numpy()


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("share", [1, 0.8])
@pytest.mark.parametrize(("errors", "cov_type"), [("classical", "nonrobust"), ("HC1", "HC1")])
def test_estimates_are_weighted_means_of_interactions(weights, share, errors, cov_type):
    frame = make_adoption_panel().sample(frac=share, random_state=0)
    result = fit_event_study(frame, x="x", weights=weights, errors=errors)
    np.testing.assert_allclose(
        get_estimates_and_errors(result), fit_explicit_interactions(frame, ["x"], weights, cov_type=cov_type), rtol=1e-8
    )


@pytest.mark.parametrize(("cluster", "error"), [("unit", 0.371075024), ("region", 0.370229734), ("year", 0.123633692)])
def test_clustered_errors_match_fixest(cluster, error):
    frame = make_adoption_panel([(2000, 3), (2003, 8), (2005, 6), (2006, 7), (None, 10)]).sample(
        frac=0.8, random_state=1
    )
    effect = fit_event_study(frame, x="x", weights="w", errors={"cluster": cluster}).effects.iloc[0]
    assert (effect.estimate, effect.std_error) == pytest.approx((2.04120197, error), rel=1e-7)


def test_a_frequency_repeats_its_row():
    frame = make_adoption_panel()
    repeated = frame.loc[frame.index.repeat(frame.w)]
    result = fit_event_study(frame, frequency="w", errors="HC1")
    np.testing.assert_allclose(
        get_estimates_and_errors(result), fit_explicit_interactions(repeated, cov_type="HC1"), rtol=1e-8
    )


@pytest.mark.parametrize(
    "options",
    [
        {"errors": {"cluster": "region"}},
        {"errors": {"cluster": ["unit", "year"]}},
        {"errors": "newey_west"},
        {"sampling_weights": "w"},
        {"frequency": "w"},
        {"x": ["x", "C(w)"], "tests": "adopted[1] = adopted[0]"},
        {"y": None, "formula": "y ~ 1"},
    ],
)
def test_event_study_passes_cross_check_and_descent_converges(options):
    assert fit_event_study(make_adoption_panel(), **options).details.descent.status == "converged"


def test_the_default_for_one_date_is_welchs_test():
    frame = make_adoption_panel([(2003, 4), (None, 12)], range(2002, 2004))
    changes = frame.groupby("unit").y.diff().dropna()
    welch = stats.ttest_ind(changes[:4], changes[4:], equal_var=False)
    effect = fit_event_study(frame).effects.iloc[0]
    assert effect.estimate / effect.std_error == pytest.approx(welch.statistic)
    df = (1 / 4 + 1 / 12) ** 2 / (1 / 4**2 / 3 + 1 / 12**2 / 11)  # Bell-McCaffrey df, under equal variances
    assert effect.p_value == pytest.approx(2 * stats.t.sf(abs(welch.statistic), df))


def test_singleton_cohort_gets_pooled_variance():
    frame = make_adoption_panel([(2003, 1), (2004, 1), (2005, 1), (None, 30)])
    cluster_options = {"errors": {"cluster": "unit"}}
    assert (
        fit_event_study(frame).effects.std_error[0] > 2 * fit_event_study(frame, **cluster_options).effects.std_error[0]
    )
    assert fit_event_study(frame, **cluster_options).verdict == "holds"
    assert "all of it in a cohort of one" in render_section(frame, **PANEL, y="y", event="adopted", **cluster_options)


def test_always_treated_entities_are_excluded_and_later_cohorts_are_controls():
    frame = make_adoption_panel([(1995, 2), (2000, 3), (2004, 6), (2020, 4), (None, 5)])
    result = fit_event_study(frame, errors="HC1")
    remaining_rows = frame[~(frame.adopted <= 2000)].replace({"adopted": {2020: np.nan}})
    np.testing.assert_allclose(
        get_estimates_and_errors(result), fit_explicit_interactions(remaining_rows, cov_type="HC1"), rtol=1e-8
    )
    assert "6 entities first treated in 2004 with 9 left untreated" in result.answer
    assert "Set aside: 45 rows of entities that were treated from the start." in result.answer


def test_with_no_untreated_entity_the_last_cohort_is_the_control():
    frame = make_adoption_panel([(2002, 6), (2004, 6), (2007, 8)])
    result = fit_event_study(frame, errors="HC1")
    remaining_rows = frame[frame.year < 2007].replace({"adopted": {2007: np.nan}})
    np.testing.assert_allclose(
        get_estimates_and_errors(result), fit_explicit_interactions(remaining_rows, cov_type="HC1"), rtol=1e-8
    )
    assert "8 not treated until 2007. Set aside: 40 rows in periods with no untreated entity." in result.answer


def test_cohort_without_reference_period_is_excluded_and_absent_year_counts():
    frame = make_adoption_panel().query("year != 2004")
    result = fit_event_study(frame, errors="HC1")
    np.testing.assert_allclose(
        get_estimates_and_errors(result), fit_explicit_interactions(frame[frame.adopted != 2005], cov_type="HC1")
    )
    assert "48 rows that cannot be compared with the period before treatment" in result.answer


@pytest.mark.parametrize("as_time", [lambda year: 5 * year, lambda year: year.map(dict(enumerate(MONTHS, 2000)))])
def test_periods_are_counted_whatever_their_unit(as_time):
    frame = make_adoption_panel()
    other = frame.assign(year=as_time(frame.year), adopted=as_time(frame.adopted))
    pd.testing.assert_frame_equal(fit_event_study(other).event, fit_event_study(frame).event)


def test_a_refit_may_lose_an_event_time():
    result = fit_event_study(make_adoption_panel([(2001, 1), (2004, 12), (None, 12)]))
    assert result.verdict == "holds"
    assert result.robustness.estimate.notna().all()


def test_a_predictor_that_is_the_treatment_leaves_no_answer():
    result = fit_event_study(make_adoption_panel(), x="treated")
    assert "tied exactly to treated" in result.answer
    assert result.event.query("period >= 0").estimate.isna().all()


def test_pre_trend_is_fragile():
    result = fit_event_study(make_adoption_panel(drift=0.4))
    assert result.verdict == "fragile"
    assert "already moved apart from the controls" in result.answer


def test_negligible_pre_trend_holds():
    result = fit_event_study(make_adoption_panel([(2005, 300), (None, 300)], effect=5, drift=0.15))
    assert result.details.event.earlier.test.p_value < 0.01
    assert result.verdict == "holds"


def test_one_sparse_pre_period_does_not_change_the_verdict():
    frame = make_adoption_panel([(2004, 20), (2008, 1), (None, 20)])
    frame.loc[(frame.adopted == 2008) & (frame.year == 2000), "y"] += 4
    result = fit_event_study(frame, errors={"cluster": "unit"})
    assert result.event.p_value[0] < 1e-6
    assert result.verdict == "holds"


@pytest.mark.parametrize("cohorts", [((2003, 8), (2005, 6), (None, 10)), ((2003, 400), (2005, 300), (None, 500))])
def test_cross_check_detects_wrong_weights(monkeypatch, cohorts):
    """The small panel is checked with dummies on all rows, and the large one on a subsample of entities."""
    frame = make_adoption_panel(cohorts)
    fit_event_study(frame)
    contrasts = CohortCells.build_contrasts
    monkeypatch.setattr(
        CohortCells, "build_contrasts", lambda cells, weights: contrasts(cells, weights * cells.cohorts)
    )
    with pytest.raises(FitlineError, match="statsmodels"):
        fit_event_study(frame)


@pytest.mark.parametrize(
    "model", [{"x": "treated", "y": "y", "absorb": ["unit", "year"]}, {"formula": "y ~ treated + C(unit) + C(year)"}]
)
def test_twfe_with_staggered_treatment_suggests_event_study(model):
    frame = make_adoption_panel()
    expression = "min(ifelse(treated == 1, year, NA), by = unit)"
    assert expression in render_section(frame, **model)
    derived = fit_event_study(frame.drop(columns="adopted"), derive={"adopted": expression})
    pd.testing.assert_frame_equal(derived.event, fit_event_study(frame).event)
    assert not fit(make_adoption_panel([(2003, 8), (None, 8)]), **model).details.staggered
    assert not fit(frame.assign(treated=frame.treated * (frame.year < 2008)), **model).details.staggered


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"time": None}, "Set the dataset's `entity` and `time`"),
        ({}, {"event": "treated"}, r"is 0 or 1, but.*min\(ifelse\(treated == 1"),
        ({"adopted": lambda d: d.adopted.where(d.treated == 1)}, {}, "unit 0 has a blank and 2003"),
        ({"adopted": lambda d: d.adopted.fillna(0)}, {}, "is 0 for 10 entities.*missing"),
        ({"adopted": 2004}, {}, "no entity is still untreated in 2004"),
        ({"adopted": lambda d: d.adopted - 2000}, {}, "no entity is first treated after 2000 and by 2008"),
        ({"adopted": lambda d: np.where(d.unit < 9, "early", "never")}, {}, "as a number like"),
        ({}, {"filter": "year != adopted - 1"}, "no treated period can be compared"),
        ({}, {"x": "adopted"}, "cannot also be a predictor"),
        ({}, {"absorb": "unit"}, "absorbs the entity and the time itself"),
        ({}, {"family": "poisson"}, "for linear models"),
        ({}, {"errors": "HC3"}, "leverages are unknown"),
        ({}, {"reference": {"adopted": -2}}, "derive an earlier date"),
    ],
)
def test_invalid_config_raises_descriptive_error(change, options, message):
    with pytest.raises(FitlineError, match=message):
        fit_event_study(make_adoption_panel().assign(**change), **options)


def test_data_without_outliers_is_not_fragile():
    cohorts = [(2005, 1), (2006, 8), (2007, 4), (None, 20)]
    for seed in range(12):
        robustness = (
            fit_event_study(make_adoption_panel(cohorts, range(2000, 2015), seed, effect=0))
            .details.focus_effects[0]
            .robustness
        )
        assert not [
            finding
            for finding in robustness.findings
            if finding.perturbation == "rows" and finding.verdict == "fragile"
        ]


def test_outlier_is_fragile():
    frame = make_adoption_panel(effect=0)
    frame.loc[(frame.unit == 0) & (frame.year == 2002), "y"] -= 200
    findings = fit_event_study(frame, errors="classical").details.focus_effects[0].robustness.findings
    assert any(finding.perturbation == "row" and finding.verdict == "fragile" for finding in findings)
