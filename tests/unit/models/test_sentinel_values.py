import re

import numpy as np
import pandas as pd
import pytest
import yaml

from fitline import FitlineError, fit

RNG = np.random.default_rng(0)
AGES, RATINGS = RNG.integers(18, 80, 300), RNG.integers(1, 6, 300)
GAS, RETURNS = RNG.integers(2, 1500, 300), RNG.uniform(-35, 40, 300).round(2)


def make_frame(values, extra):
    x = np.append(values, extra)
    return pd.DataFrame({"x": x, "y": np.sin(np.arange(len(x)))})


@pytest.mark.parametrize(
    ("values", "sentinels"),
    [
        (AGES, [999]),
        (AGES, [-9, -9]),
        (AGES, [-999, -888]),
        (AGES, [-999, 9999]),
        (AGES, [-999, -888, -555] * 2),
        (RETURNS, [-999.25]),
        (RETURNS, [-6999] * 3),
        (RATINGS > 2, [9, 9]),
        (RATINGS, [9, 9]),
        (RATINGS, [97, 98, 99]),
        (RATINGS > 2, [99]),
        (RATINGS, [99]),
        (AGES // 2, [99]),
        (AGES + 80, [0]),
        (AGES + 80, [0] * 60),
        (AGES + 80, [-999, 0, 0]),
        (GAS, [-200] * 9),
        (RETURNS, [-99.99] * 3),
        (RETURNS, [-32768]),
        (RETURNS, [1e20]),
    ],
    ids=lambda value: str(value) if isinstance(value, list) else "",
)
def test_sentinel_raises_error_with_config_for_both_interpretations(values, sentinels):
    with pytest.raises(FitlineError, match="may mean missing") as caught:
        fit(make_frame(values, sentinels), x="x^2", y="y")
    missing_options, keep_options = (yaml.safe_load(line) for line in re.findall("`(.*?)`", str(caught.value)))
    assert fit(make_frame(values, sentinels), x="x", y="y", **missing_options).details.n == len(values)
    assert fit(make_frame(values, sentinels), x="x", y="y", **keep_options).details.n == len(values) + len(sentinels)


@pytest.mark.parametrize(
    ("values", "extra"),
    [
        (AGES, [99]),
        ([47, 52, 55, 41, 50, 58, 44, 49, 53], [99]),
        ([0, 1, 1, 2, 3, 3, 4, 6, 7, 9, 12, 15, 22, 38], [99]),
        (RATINGS, [9]),
        (RATINGS - 1, [-1] * 9),
        (GAS + 5000, [0] * 150),
        (GAS, [-200]),
        (RETURNS, [-40, -40]),
        (AGES, [1000]),
        ([4.99, 9.99, 19.99, 29.99] * 9, [99.99] * 3),
    ],
    ids=lambda value: str(value[0]) if isinstance(value, list) else "",
)
def test_ordinary_extreme_value_is_fitted(values, extra):
    assert fit(make_frame(values, extra), x="x", y="y").details.n == len(values) + len(extra)


def test_sentinel_that_is_filtered_or_categorical_is_accepted():
    coded = make_frame(RATINGS, [99, 99])
    assert fit(coded, x="x", y="y", filter="x < 99").details.n == 300
    assert fit(coded, x="C(x)", y="y").details.n == 302


def test_sentinel_that_passes_a_filter_raises_error():
    people = make_frame(GAS, [5, 6]).assign(age=np.append(AGES, [-999, -999]))
    with pytest.raises(FitlineError, match="'age' holds -999"):
        fit(people, x="x", y="y", filter="age < 45")
    assert fit(people, x="x", y="y", filter="age < 45", missing=[-999]).details.n == (AGES < 45).sum()


@pytest.mark.parametrize("code", ["31/12/9999", "01/01/1900"])
def test_sentinel_date_raises_error(code):
    days = make_frame([f"{day}/03/2024" for day in range(1, 29)], [code])
    with pytest.raises(FitlineError, match="may mean missing") as caught:
        fit(days, x="x", y="y")
    missing_options = yaml.safe_load(re.search("`(.*?)`", str(caught.value))[1])
    assert fit(days, x="x", y="y", **missing_options).details.n == 28
