"""Verdicts on clean data and on injected faults, and each sensitivity analysis compared with a statsmodels refit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.sections import fit_and_render_pages

from fitline import fit


def make_clean_frame(row_count=240, slope=1.0, seed=0):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, row_count))
    names = {"g": [f"g{row % 12}" for row in range(row_count)], "name": [f"n{row}" for row in range(row_count)]}
    return pd.DataFrame({"x": x, "z": z, "y": slope * x + z + noise, **names})


def assess_robustness(frame, **options):
    result = fit(frame, **{"formula": "y ~ x + z", "label": "name"} | options)
    return result, result.details.focus_effects[0].robustness


@pytest.mark.parametrize("errors", ["auto", "classical", {"cluster": "g"}])
def test_clean_data_holds(errors):
    for seed in range(8):
        assert assess_robustness(make_clean_frame(seed=seed), errors=errors)[1].verdict == "holds"
    assert "**It holds.**" in fit_and_render_pages(make_clean_frame(), formula="y ~ x + z", errors=errors)[0]


def test_clean_data_with_no_effect_is_never_fragile():
    verdicts = [assess_robustness(make_clean_frame(slope=0, seed=seed))[1].verdict for seed in range(20)]
    assert "fragile" not in verdicts and verdicts.count("inconclusive") >= 16


@pytest.mark.parametrize("errors", ["auto", "classical"])
@pytest.mark.parametrize("outlier_count", [1, 3, 6])
def test_influential_rows_are_named_despite_masking(outlier_count, errors):
    frame = make_clean_frame(slope=0)
    frame.loc[: outlier_count - 1, ["x", "y"]] = 7.0, 14.0
    result, robustness = assess_robustness(frame, errors=errors)
    assert robustness.verdict == ("fragile" if robustness.reported.size.significant_sign else "inconclusive")
    assert "rests on" in result.answer
    assert robustness.decisive_finding.left_out and set(robustness.decisive_finding.left_out) <= set(
        frame.name[:outlier_count]
    )


def test_an_outlier_that_hides_an_effect_is_named():
    frame = make_clean_frame(slope=0.5)
    frame.loc[7, ["x", "y"]] = 5.0, -25.0
    assert assess_robustness(frame)[1].decisive_finding.left_out == ["n7"]


@pytest.mark.parametrize("options", [{"errors": {"cluster": "g"}, "label": "g"}, {"formula": "y ~ x + z + g"}])
def test_influential_group_is_named(options):
    frame = make_clean_frame(slope=0)
    frame.loc[frame.g == "g3", "y"] += 8 * frame.x
    assert "rests on one group (g = g3)" in assess_robustness(frame, **options)[0].answer


def test_one_treated_cluster_or_row_is_in_the_headline():
    frame = make_clean_frame()
    treated = frame.assign(x=1.0 * ((frame.g == "g5") & (frame.index > 120)))
    assert (
        "one group of g, so its interval cannot be trusted"
        in assess_robustness(treated, errors={"cluster": "g"})[0].answer
    )
    assert "rests on one row (n9)" in assess_robustness(frame.assign(x=1.0 * (frame.index == 9)))[0].answer


@pytest.mark.parametrize("errors", ["classical", "HC3", {"cluster": "g"}])
def test_each_variant_is_an_exact_refit(monkeypatch, errors):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 200)
    frame = make_clean_frame(slope=0.5, seed=1).assign(w=np.resize([1, 2, 3.0], 240))

    def refit_with_statsmodels(rows, formula="y ~ x + z"):
        covariance_options = (
            {"cov_type": errors.replace("classical", "nonrobust")}
            if isinstance(errors, str)
            else {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(rows.g)[0]}}
        )
        reference_fit = smf.wls(formula, rows, weights=rows.w).fit(use_t=True, **covariance_options)
        return reference_fit.params["x"], *reference_fit.conf_int().loc["x"], reference_fit.nobs

    result, robustness = assess_robustness(frame, errors=errors, weights="w")
    table = result.robustness.set_index("variant")[["estimate", "ci_low", "ci_high", "n"]]
    assert tuple(table.loc["without the other predictors"]) == pytest.approx(refit_with_statsmodels(frame, "y ~ x"))
    refits = [finding for finding in robustness.findings if finding.perturbation in ("row", "rows", "group")]
    assert len(refits) == 2 + 12 * isinstance(errors, dict)
    for finding in refits:
        remaining_rows = frame[~frame.name.isin(finding.left_out) & ~frame.g.isin(finding.left_out)]
        assert tuple(table.loc[finding.name]) == pytest.approx(refit_with_statsmodels(remaining_rows), rel=1e-9)
    minimal_exclusion = refits[-1].left_out
    assert refits[-1].size.ci_low < 0 < refit_with_statsmodels(frame[~frame.name.isin(minimal_exclusion[:-1])])[1]


def test_an_omitted_variable_of_the_robustness_value_erases_the_effect():
    frame = make_clean_frame(slope=0.4)
    value = assess_robustness(frame)[1].robustness_value

    def compute_unit_residual(formula, rows):
        residual = smf.ols(formula, rows).fit().resid
        return residual / np.linalg.norm(residual)

    x_direction, y_direction = compute_unit_residual("x ~ z", frame), compute_unit_residual("y ~ x + z", frame)
    orthogonal_direction = compute_unit_residual(
        "u ~ x + y + z", frame.assign(u=np.random.default_rng(5).normal(size=240))
    )
    omitted = value**0.5 * x_direction + (1 - value) ** 0.5 * (
        value**0.5 * y_direction + (1 - value) ** 0.5 * orthogonal_direction
    )
    assert smf.ols("y ~ x + z + u", frame.assign(u=omitted)).fit().params["x"] == pytest.approx(0, abs=1e-10)


def test_a_large_table_is_searched_only_where_rows_could_matter(monkeypatch):
    monkeypatch.setattr("fitline.analysis.robustness.refits._REFIT_ELEMENT_BUDGET", 1)
    frame = make_clean_frame(60_000, slope=3)
    assert {finding.perturbation for finding in assess_robustness(frame)[1].findings} == {"predictors"}
    frame = make_clean_frame(60_000, slope=0)
    frame.loc[41_234, ["x", "y"]] = 80.0, 160.0
    assert assess_robustness(frame)[1].decisive_finding.left_out == ["n41234"]
