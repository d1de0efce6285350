"""Effects in logit and Poisson models, where the scale of y is not that of the coefficients."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from fitline import fit


def make_mortality_frame():
    """Return death counts in which smoking doubles a rate that grows a hundredfold with age."""
    frame = pd.DataFrame({"age": np.repeat([40, 50, 60, 70, 80], 2), "smokes": [0, 1] * 5, "years": 10**6})
    decades = (frame.age - 40) / 10
    rate = 2.0**frame.smokes * np.exp(-8 + 2 * decades - 0.2 * decades**2)
    return frame.assign(deaths=np.random.default_rng(0).poisson(frame.years * rate))


RATE_OPTIONS = {"family": "poisson", "exposure": "years", "errors": "classical"}


def test_the_joint_test_of_a_category_is_that_of_its_coefficients():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.resize(list("abc"), 300)})
    frame["y"] = rng.poisson(frame.g.map({"a": 0.6, "b": 0.35, "c": 0.3}))
    reference_fit = smf.glm("y ~ g", frame, family=sm.families.Poisson()).fit().wald_test(np.eye(3)[1:], scalar=True)
    result = fit(frame, x="g", y="y", family="poisson", errors="classical")
    assert result.details.focus_effects[0].joint_p_value == pytest.approx(reference_fit.pvalue, rel=1e-4)


def test_excluded_level_is_also_excluded_from_the_average_effect():
    frame = make_mortality_frame()
    result = fit(frame, formula="deaths ~ smokes + C(age)", **RATE_OPTIONS)
    subset_result = fit(frame[frame.age != 80], formula="deaths ~ smokes + C(age)", **RATE_OPTIONS)
    variants = result.robustness.set_index("variant").estimate
    assert variants["without age 80"] == pytest.approx(subset_result.effects.estimate[0])
    assert result.details.focus_effects[0].robustness.verdict == "holds"


def test_interaction_figure_updates_the_squared_term():
    frame = make_mortality_frame()
    result = fit(frame, formula="deaths ~ smokes * age + I(age^2)", focus="smokes:age", **RATE_OPTIONS)
    max_plotted_y = max(
        np.max(line.get_ydata()) for line in result.figures["fit"].axes[0].lines if len(line.get_ydata())
    )
    assert max_plotted_y == pytest.approx(result.observations.fitted.max() * result.details.rate_unit, rel=0.01)


def test_column_with_large_mean_causes_no_false_failure():
    rng = np.random.default_rng(3)
    x = rng.normal(size=400)
    frame = pd.DataFrame({"x": 2000 + x / 10**5, "g": np.resize(range(4), 400), "y": rng.poisson(np.exp(6 + 2 * x))})
    result = fit(frame, x="x", y="y", family="poisson", absorb="g", errors="HC1")
    assert result.coefficients.estimate[0] == pytest.approx(2 * 10**5, rel=0.01)
