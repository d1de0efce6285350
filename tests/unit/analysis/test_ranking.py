"""`each_x`: the ranking of the predictors, and its headline."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support.tables import make_sample_frame

from fitline import fit
from fitline.analysis.ranking import compute_adjusted_explained_share, rank_models
from fitline.reporting.sections.ranking import describe_ranking
from fitline.results.naming import DisplayNames

FRAME = make_sample_frame(400)
NOISE = np.random.default_rng(1).normal(size=(4, 400))


def rank_predictors(frame, predictors, y="y", **options):
    """Return the ranking's entries by name, and its headline."""
    fits = {x: fit(frame, x=x, y=y, **options) for x in predictors}
    models = {x: result.details for x, result in fits.items()}
    ranking = rank_models(models, len(models), lambda x: fits[x]._analysis.design)
    return {entry.regression: entry for entry in ranking.entries}, describe_ranking(
        ranking, models, DisplayNames({}, {})
    )


def compute_reference_share(frame, term, others="1"):
    null, full = (smf.ols(f"y ~ {terms}", frame).fit() for terms in (others, f"{others} + {term}"))
    added_df = null.df_resid - full.df_resid
    return (null.ssr - full.ssr - added_df * stats.f.isf(0.05, added_df, full.df_resid) * full.scale) / null.ssr


def test_predictors_are_ranked_with_holms_adjustment():
    entries, headline = rank_predictors(FRAME, ["w", "g", "site", "x", "z"])
    assert next(iter(entries)) == "x"
    for name, entry in entries.items():
        assert entry.net_share == pytest.approx(compute_reference_share(FRAME, name))
    adjusted = multipletests([entry.p_value for entry in entries.values()], method="holm")[1]
    np.testing.assert_allclose([entry.holm_p_value for entry in entries.values()], adjusted)
    assert "x accounts for the most variation in y" in headline and "Gaps" not in headline


@pytest.mark.parametrize("level_count", [200, 390])
def test_noise_id_ranks_below_a_weak_slope_and_informative_id_above(level_count):
    codes = np.arange(400) % level_count
    frame = pd.DataFrame({"id": codes, "x": NOISE[0], "y": 0.2 * NOISE[0] + NOISE[1]})
    entries, _ = rank_predictors(frame, ["C(id)", "x"], errors="classical")
    assert list(entries) == ["x", "C(id)"] and entries["C(id)"].r_squared > entries["x"].r_squared
    real = frame.assign(y=frame.y + level_count / 130 * NOISE[2][codes])
    assert list(rank_predictors(real, ["x", "C(id)"], errors="classical")[0]) == ["C(id)", "x"]


def test_missing_values_give_no_advantage_and_sparse_predictor_drops_no_rows():
    is_easy = np.arange(400) < 280
    y = NOISE[0] + np.where(is_easy, 0.3, 3) * NOISE[1]
    frame = pd.DataFrame({"y": y, "x": NOISE[0], "easy": np.where(is_easy, NOISE[0] + NOISE[2] / 2, np.nan)})
    entries, headline = rank_predictors(frame.assign(few=frame.y[-20:] + NOISE[3][-20:] / 9), ["few", "easy", "x"])
    assert entries["few"].r_squared > entries["easy"].r_squared > entries["x"].r_squared
    actual = [(name, entry.n, entry.compared_n, entry.tier) for name, entry in entries.items()]
    assert actual == [("x", 400, 280, 1), ("easy", 280, 280, 1), ("few", 20, 20, 2)]
    assert entries["x"].net_share == pytest.approx(compute_reference_share(frame[is_easy], "x"))
    assert "the first 2 are compared on the 280 that they share" in headline


def test_scattered_missing_values_keep_enough_shared_rows_for_top_predictors():
    incomplete_columns = {
        f"v{i}": (FRAME.y + (1 + i) * np.roll(NOISE[0], i)).where(FRAME.index % 5 != i) for i in range(5)
    }
    entries, _ = rank_predictors(FRAME.assign(**incomplete_columns), list(incomplete_columns)[::-1])
    assert list(entries) == list(incomplete_columns)
    assert [entry.compared_n for entry in entries.values()] == [160, 160, 160, 240, 240]


def test_shared_rows_count_their_frequencies_in_any_batch(monkeypatch):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 200)
    frame = FRAME.assign(f=FRAME.site % 3, x=FRAME.x.where(FRAME.index % 7 > 0), z=FRAME.z.where(FRAME.index > 50))
    entries, _ = rank_predictors(frame, ["x", "z"], frequency="f")
    expanded = frame.loc[frame.index.repeat(frame.f)].dropna().reset_index()
    assert entries["z"].net_share == pytest.approx(compute_reference_share(expanded, "z"))


def test_absorbed_effects_are_no_part_of_the_share():
    frame = FRAME.assign(y=FRAME.y + 20 * FRAME.site, x=FRAME.x.where(FRAME.site > 1))
    entries, headline = rank_predictors(frame, ["z", "x"], absorb="site")
    assert entries["z"].net_share == pytest.approx(compute_reference_share(frame.dropna(), "z", "C(site)"))
    assert f"variation in y within site, {compute_reference_share(frame.dropna(), 'x', 'C(site)'):.0%}" in headline


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_a_penalised_ranking_names_its_best(penalty):
    entries, headline = rank_predictors(FRAME, ["w", "x"], penalty=penalty)
    assert entries["x"].net_share == pytest.approx(compute_reference_share(FRAME, "x"))
    assert headline.startswith("Of 2 predictors, x accounts") and "no p-values" in headline
    assert rank_predictors(FRAME, ["w", "site"], penalty=penalty)[1].startswith("None of the 2 predictors accounts")


@pytest.mark.parametrize("absorb", [[], ["h"]])
def test_a_logit_is_ranked_by_its_deviance(absorb):
    frame = FRAME.assign(y=(FRAME.y + 5 * NOISE[0] + 6 * (FRAME.h == "p") > 34) * 1)
    entries, headline = rank_predictors(frame, ["w", "x"], family="logit", absorb=absorb)
    null, full = (smf.logit(f"y ~ {' + '.join([x, *absorb])}", frame).fit(disp=0) for x in ("1", "x"))
    assert entries["x"].net_share == pytest.approx(1 - (full.llf - stats.chi2.isf(0.05, 1) / 2) / null.llf, abs=2e-3)
    assert "the most deviance" in headline and "variation" not in headline


@pytest.mark.parametrize("options", [{"y": "count", "family": "poisson"}, {"y": "y", "sampling_weights": "w"}])
def test_overdispersion_and_unequal_weights_do_not_make_noise_id_significant(options):
    counts = np.random.default_rng(0).negative_binomial(2, 0.05, 400)
    frame = pd.DataFrame({"id": np.arange(400) % 20, "count": counts, "y": NOISE[0], "w": np.exp(1.3 * NOISE[1])})
    design = fit(frame, x="C(id)", **options)._analysis.design
    assert compute_adjusted_explained_share(design, design.batches) < 0
