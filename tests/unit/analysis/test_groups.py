"""Per-group fits with `by`, and the rows with the largest residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.oneway import anova_generic
from support.sections import fit_and_render_pages
from support.tables import make_sample_frame

from fitline import FitlineError, fit
from fitline.models.covariance.uncertainty import CovarianceEstimate

FRAME = make_sample_frame(400)


@pytest.mark.parametrize("max_buffered_elements", [1 << 24, 900, 10])
@pytest.mark.parametrize("options", [{"errors": "HC1", "weights": "w"}, {"errors": {"cluster": "g"}}])
def test_group_fits_match_statsmodels_for_any_buffer_size(monkeypatch, max_buffered_elements, options):
    monkeypatch.setattr("fitline.analysis.effects.groups._MAX_BUFFERED_ELEMENTS", max_buffered_elements)
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 500)
    groups = fit(FRAME, formula="y ~ x * z", focus="x", by="site", **options).groups
    assert list(groups.site) == list(range(10)) and list(groups.columns[1:4]) == ["focus", "from", "to"]
    for actual, (_, rows) in zip(groups.itertuples(), FRAME.groupby("site"), strict=True):
        covariance_options = (
            {"cov_type": "HC1"}
            if "weights" in options
            else {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(rows.g)[0]}}
        )
        reference_fit = smf.wls("y ~ x * z", rows, weights=rows.w if "weights" in options else 1).fit(
            use_t=True, **covariance_options
        )
        test = reference_fit.t_test([0, 1, 0, rows.z.mean()])
        assert (actual.estimate, actual.ci_low, actual.n) == pytest.approx((test.effect[0], test.conf_int()[0, 0], 40))


def test_undersized_group_is_listed_without_failure():
    frame = FRAME.assign(g=["lone", "pair", "pair", *FRAME.g[3:]])
    assert fit(frame, x="x", y="y", by="g").groups.estimate.isna().tolist() == [False] * 3 + [True] * 2
    assert "to fit: lone (1 row) and pair (2 rows)" in fit_and_render_pages(frame, x="x", y="y", by="g")[0]


def test_heterogeneity_test_has_power_and_nominal_size():
    p_values = [
        fit(make_sample_frame(120, seed), x="x", y="y", by="site").details.groups.differences[0].p_value
        for seed in range(40)
    ]
    assert np.mean(np.array(p_values) < 0.05) <= 0.1
    result = fit(FRAME.assign(y=FRAME.y + FRAME.x * (FRAME.site == 7), year=2000 + FRAME.site), x="x", y="y", by="year")
    assert (
        result.answer.startswith("The association of x with y differs by year (p < 0.001)")
        and "(2007)" in result.answer
    )
    assert result.figures["groups"].axes[0].get_xlabel() == "year"


def test_labelled_rows_furthest_from_the_line_are_named(monkeypatch):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 100)
    residual = smf.ols("y ~ x", FRAME).fit().resid.sort_values()
    furthest = fit(FRAME.assign(name=FRAME.index), x="x", y="y", label="name").details.furthest
    assert [int(row.label) for row in furthest] == [*residual.index[:-4:-1], *residual.index[:3]]


def test_bins_keep_their_order_and_simpsons_paradox_is_reported():
    frame = FRAME.assign(x=FRAME.x + 20 * FRAME.site, y=60 * FRAME.site - FRAME.x + FRAME.z)
    assert "Within the groups the sign is the opposite" in fit(frame, x="x", y="y", by="site").answer
    groups = fit(FRAME, derive={"band": 'cut(x, 3, labels = ["low", "mid", "high"])'}, x="z", y="y", by="band").groups
    assert list(groups.band) == ["low", "mid", "high"]


def test_the_test_of_a_difference_between_groups_is_welchs():
    """A no-intercept slope on a constant is a mean. Each variance loses 2 degrees of freedom for being estimated."""
    frame = make_sample_frame(45).assign(one=1.0)
    actual = fit(frame, formula="y ~ 0 + one", by="g", errors="classical").details.groups.differences[0]
    means = frame.groupby("g").y.mean().to_numpy()
    errors = frame.groupby("g").y.sem().to_numpy()
    reference_fit = anova_generic(means, errors**2 * 13, np.full(3, 13), use_var="unequal")
    assert actual.f_value == pytest.approx(reference_fit.statistic)
    assert actual.p_value == pytest.approx(stats.f.sf(reference_fit.statistic, 2, int(reference_fit.df_denom)))


def test_an_error_that_is_wrong_only_in_the_groups_fails_the_check(monkeypatch):
    original = CovarianceEstimate.compute_standard_errors

    def compute_errors_with_group_fault(self, rows):
        return original(self, rows) * (1.001 if self.solution.observation_count < len(FRAME) else 1)

    monkeypatch.setattr(CovarianceEstimate, "compute_standard_errors", compute_errors_with_group_fault)
    with pytest.raises(FitlineError, match="cross-check FAILED in a group"):
        fit(FRAME, x="x", y="y", by="h")
