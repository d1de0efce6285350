"""The selection of a regression's covariance estimator from the structure of its data."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import linalg, stats
from support.sections import render_section

from fitline import FitlineError, fit
from fitline.models.covariance.by_entity import BellMcCaffreyCorrection, CR2Covariance
from fitline.models.covariance.serial import EWCCovariance


def make_clustered_frame(sizes=(3, 5, 8, 12, 20, 40, 7), seed=0):
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(len(sizes)), sizes)
    x, z, noise = rng.normal(size=(3, len(sizes)))[:, unit] + rng.normal(size=(3, len(unit)))
    return pd.DataFrame({"unit": unit, "x": x, "z": z, "y": x + noise, "w": rng.uniform(1, 3, len(unit))})


def compute_textbook_cr2(results, clusters, term):
    """Return the CR2 standard error of `term` and its degrees of freedom, computed from the full hat matrix."""
    x = results.model.wexog
    annihilator = np.eye(len(x)) - x @ np.linalg.pinv(x)
    weights = np.linalg.pinv(x)[results.model.exog_names.index(term)]
    adjusted = np.zeros((clusters.nunique(), len(x)))
    for row, members in enumerate(clusters.groupby(clusters).indices.values()):
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(members, members)])
        inverse_roots = np.where(eigenvalues > 1e-9, np.abs(eigenvalues) + 1e-300, np.inf) ** -0.5
        adjusted[row, members] = eigenvectors * inverse_roots @ eigenvectors.T @ weights[members]
    cluster_covariance = adjusted @ annihilator @ adjusted.T
    return linalg.norm(adjusted @ results.wresid), np.trace(cluster_covariance) ** 2 / np.sum(cluster_covariance**2)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"entity": "unit"}, "y ~ x + z"),
        ({"entity": "unit", "weights": "w"}, "y ~ x + z"),
        ({"absorb": "unit"}, "y ~ x + z + C(unit)"),
        ({"entity": "unit", "x": ["x", "z", "C(unit)"]}, "y ~ x + z + C(unit)"),
    ],
)
def test_few_entities_get_cr2_with_its_degrees_of_freedom_everywhere(options, formula):
    frame = make_clustered_frame()
    result = fit(frame, y="y", tests="x = 0", **{"x": ["x", "z"]} | options)
    reference_fit = smf.wls(formula, frame, weights=frame.w if "weights" in options else 1).fit()
    error, df = compute_textbook_cr2(reference_fit, frame.unit, "x")
    row = result.coefficients.set_index("term").loc["x"]
    assert row.std_error == pytest.approx(error)
    assert row.ci_high - row.estimate == pytest.approx(stats.t.ppf(0.975, df) * error)
    assert row.classical_std_error == pytest.approx(reference_fit.bse["x"])
    assert result.effects.ci_high[0] == pytest.approx(row.ci_high)
    assert result.tests.p_value[0] == pytest.approx(row.p_value)


def test_absorbed_years_give_the_errors_of_their_dummies_in_a_balanced_panel():
    frame = make_clustered_frame([8] * 6).assign(year=np.tile(range(8), 6), x=lambda frame: frame.x * 3**frame.unit)
    error, _ = compute_textbook_cr2(smf.ols("y ~ x + z + C(unit) + C(year)", frame).fit(), frame.unit, "x")
    assert fit(frame, x=["x", "z"], y="y", absorb=["unit", "year"]).effects.std_error[0] == pytest.approx(error)


def test_prediction_interval_matches_coefficient_interval():
    result = fit(make_clustered_frame(), x="x", y="y", entity="unit", predict=[{"x": 0}])
    assert result.predictions.ci_low[0] == pytest.approx(result.coefficients.ci_low[0])


def test_pairs_get_the_paired_t_test():
    frame = make_clustered_frame([2] * 10).assign(x=[0, 1] * 10)
    paired = stats.ttest_rel(frame.y[1::2], frame.y[::2])
    for options in ({"x": "x", "entity": "unit"}, {"x": "x", "absorb": "unit"}, {"x": ["x", "C(unit)"]}):
        assert fit(frame, y="y", focus="x", **options).effects.p_value[0] == pytest.approx(paired.pvalue), options


def test_an_entity_may_have_two_columns():
    frame = make_clustered_frame().assign(
        a=lambda frame: frame.unit // 3, b=lambda frame: "team " + (frame.unit % 3).astype(str)
    )
    single_column, two_columns = (
        fit(frame, x="x", y="y", entity=entity).coefficients for entity in ("unit", ["a", "b"])
    )
    pd.testing.assert_frame_equal(single_column, two_columns)
    assert "errors clustered by a / b, since rows repeat it" in render_section(frame, x="x", y="y", entity=["a", "b"])


def test_entity_is_the_absorbed_non_time_column_with_most_levels():
    frame = make_clustered_frame([12] * 8).assign(year=np.tile(range(2000, 2012), 8), sex=[0, 1, 1] * 32)
    for absorb in (["year", "unit", "sex"], ["sex", "unit", "year"]):
        assert fit(frame, x="x", y="y", absorb=absorb).details.entity == "unit"
    assert fit(frame, x="x", y="y", absorb=["year", "sex"]).details.entity is None


def test_a_group_is_clustered_if_it_has_several_entities():
    frame = make_clustered_frame([10] * 9).assign(part=lambda frame: np.minimum(frame.unit, 1))
    groups = fit(frame, x="x", y="y", entity="unit", by="part").groups
    subset_effects = fit(frame[frame.part == 1], x="x", y="y", entity="unit").effects
    assert groups.errors[0] != "entity"
    assert groups.ci_low[1] == pytest.approx(subset_effects.ci_low[0])


def test_many_entities_select_unadjusted_cluster_covariance():
    frame = make_clustered_frame([2] * 2500)
    reference_fit = smf.ols("y ~ x", frame).fit(cov_type="cluster", cov_kwds={"groups": frame.unit})
    np.testing.assert_allclose(
        fit(frame, x="x", y="y", entity="unit").coefficients.std_error, reference_fit.bse, rtol=1e-3
    )


@pytest.mark.parametrize(("power", "errors", "cov_type"), [(0, "classical", "nonrobust"), (1, "HC3", "HC3")])
def test_heteroskedasticity_selects_hc3(power, errors, cov_type):
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    frame = pd.DataFrame({"x": x, "y": x + noise * np.abs(x) ** power})
    result = fit(frame, x="x", y="y")
    assert result.details.errors == errors
    np.testing.assert_allclose(result.coefficients.std_error, smf.ols("y ~ x", frame).fit(cov_type=cov_type).bse)


def test_joint_test_with_few_clusters_has_nominal_size():
    def compute_p_value(seed):
        frame = make_clustered_frame([6] * 12, seed).assign(arm=lambda frame: frame.unit % 3, y=lambda frame: frame.z)
        return fit(frame, x="C(arm)", y="y", entity="unit").details.focus_effects[0].joint_p_value

    p_values = np.array([compute_p_value(seed) for seed in range(60)])
    assert stats.kstest(p_values, "uniform").pvalue > 0.05


@pytest.mark.parametrize("sample_size", [None, 40])
@pytest.mark.parametrize("covariance_class", [CR2Covariance, EWCCovariance, BellMcCaffreyCorrection])
def test_a_fault_in_the_default_errors_fails_the_cross_check(monkeypatch, covariance_class, sample_size):
    frame = make_clustered_frame().assign(year=lambda frame: frame.index, y=lambda frame: frame.y.cumsum())
    options = {"time": "year"} if covariance_class is EWCCovariance else {"entity": "unit"}
    if sample_size:
        monkeypatch.setattr("fitline.models.residuals._MAX_SAMPLE_ROWS", sample_size)
    assert fit(frame, x="x", y="y", **options).details.errors == (
        "serial" if covariance_class is EWCCovariance else "entity"
    )
    method = "compute_dfs" if covariance_class is BellMcCaffreyCorrection else "estimate_covariance"
    original = getattr(covariance_class, method)

    def call_with_fault(*args):
        result = original(*args)
        if covariance_class is BellMcCaffreyCorrection:
            return result * 1.01
        result.covariance[...] *= 1.001
        return result

    monkeypatch.setattr(covariance_class, method, call_with_fault)
    with pytest.raises(FitlineError, match="cross-check FAILED"):
        fit(frame, x="x", y="y", **options)
