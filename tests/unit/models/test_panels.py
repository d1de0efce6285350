"""Degrees of freedom in panels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fitline import fit

RNG = np.random.default_rng(0)
PANEL = pd.DataFrame({"county": np.repeat(range(40), 5), "year": np.tile(range(2000, 2005), 40)}).assign(
    state=lambda frame: frame.county // 2,
    state_year=lambda frame: frame.state * 10_000 + frame.year,
    x=RNG.normal(size=200),
    y=RNG.normal(size=200),
)


@pytest.mark.parametrize("cluster", ["state", "county", "year"])
@pytest.mark.parametrize(
    ("needed", "implied"),
    [(["county"], ["state"]), (["county", "year"], ["state"]), (["county", "state_year"], ["year", "state"])],
)
def test_redundant_absorbed_factor_does_not_change_standard_errors(needed, implied, cluster):
    expected, actual = (
        fit(PANEL, x="x", y="y", absorb=absorb, errors={"cluster": cluster}).coefficients.std_error[0]
        for absorb in (needed, [*implied, *needed])
    )
    assert actual == pytest.approx(expected)


def test_newey_west_in_a_panel_has_one_degree_of_freedom_fewer_than_periods():
    result = fit(PANEL, x="x", y="y", entity="county", time="year", errors={"newey_west": 1})
    slope = result.coefficients.iloc[1]
    assert slope.ci_high - slope.estimate == pytest.approx(stats.t.ppf(0.975, 4) * slope.std_error)
