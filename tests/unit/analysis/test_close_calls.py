"""Effects near the significance threshold, with statsmodels as the reference for each refit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.sections import fit_and_render_pages

from fitline import fit

MODEL = {"x": "x", "y": "y", "errors": "classical", "label": "name"}


def make_frame_with_t_value(t_value, noise_exponent=0.0):
    """Return data whose slope has the classical `t_value`. The noise is proportional to abs(x) ** `noise_exponent`."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 200)
    frame = pd.DataFrame({"x": x, "y": np.abs(x) ** noise_exponent * rng.uniform(-1, 1, 200), "name": range(200)})
    noise = smf.ols("y ~ x", frame).fit()
    return frame.assign(y=noise.resid + t_value * noise.bse["x"] * x)


def compute_reference_p_value(frame, excluded_rows=(), errors="nonrobust"):
    return (
        smf.ols("y ~ x", frame.drop(index=list(map(int, excluded_rows)))).fit(cov_type=errors, use_t=True).pvalues["x"]
    )


def assess_robustness(frame):
    return fit(frame, **MODEL).details.focus_effects[0].robustness


@pytest.mark.parametrize(("t_value", "perturbation"), [(2.05, "row"), (2.3, "rows")])
def test_significance_that_depends_on_a_few_ordinary_rows_is_a_close_call(t_value, perturbation):
    frame = make_frame_with_t_value(t_value)
    actual = assess_robustness(frame)
    assert actual.verdict == "close_call"
    assert actual.decisive_finding.perturbation == perturbation
    assert (
        compute_reference_p_value(frame)
        < 0.05
        < compute_reference_p_value(frame, excluded_rows=actual.decisive_finding.left_out)
    )
    assert "**A close call.**" in fit_and_render_pages(frame, x="x", y="y", errors="classical")[0]


def test_excluded_row_has_largest_dfbeta_not_largest_residual():
    frame = make_frame_with_t_value(5)
    frame.loc[0, ["x", "y"]] = 0.0, 4.0
    reference_fit = smf.ols("y ~ x", frame).fit()
    most_influential = np.abs(reference_fit.get_influence().dfbeta[:, 1]).argmax()
    assert most_influential != reference_fit.resid.abs().argmax()
    (single_row_finding,) = (finding for finding in assess_robustness(frame).findings if finding.perturbation == "row")
    assert single_row_finding.left_out == [str(most_influential)]
