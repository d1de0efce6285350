import numpy as np
import pandas as pd
import pytest
import yaml
from support.tables import read_table

from fitline import FitlineError, fit
from fitline.errors import AmbiguousDataError

ROW_COUNT = 200
RNG = np.random.default_rng(4)
NOISE = RNG.normal(size=ROW_COUNT)
PRESSURE = RNG.normal(125, 15, ROW_COUNT).round()
INSULIN = (14 + RNG.gamma(1.5, 60, ROW_COUNT)).round()
FULL_TIME = RNG.normal(40, 4, ROW_COUNT).round()


def insert_zeros(values, zero_count):
    return np.where(np.arange(ROW_COUNT) < zero_count, 0, values)


@pytest.mark.parametrize(
    ("name", "values", "zero_count"),
    [("x", PRESSURE, 1), ("x", PRESSURE, 40), ("Insulin", INSULIN, 95), ("RestingBP", PRESSURE, 95)],
)
def test_zero_sentinel_raises_error_with_config_for_both_interpretations(name, values, zero_count):
    frame = pd.DataFrame({name: insert_zeros(values, zero_count), "y": values / 10 + NOISE})
    with pytest.raises(FitlineError, match="holds 0, far from") as caught:
        fit(frame, x=name, y="y")
    missing_options, keep_options = (yaml.safe_load(line) for line in str(caught.value).split("`")[1::2])
    slope = np.polyfit(values[zero_count:], frame.y[zero_count:], 1)[0]
    assert fit(frame, x=name, y="y", **missing_options).details.coefficients[1].estimate == pytest.approx(slope)
    assert fit(frame, x=name, y="y", **keep_options).details.n == ROW_COUNT
    assert fit(frame, x=name, y="y", filter=f"{name} > 0").details.n == ROW_COUNT - zero_count


@pytest.mark.parametrize(
    ("name", "values", "slope"),
    [
        ("x", RNG.lognormal(4, 1, ROW_COUNT).round(), 0),
        ("x", RNG.poisson(10, ROW_COUNT), 0),
        ("x", RNG.choice([80, 90, 100, 110], ROW_COUNT), 0),
        ("x", FULL_TIME, 0.1),
        ("hours_worked", FULL_TIME, 0),
        ("insulin dose", PRESSURE, 0),
    ],
)
def test_true_zeros_are_fitted(name, values, slope):
    x = insert_zeros(values, 30)
    assert fit(pd.DataFrame({name: x, "y": slope * x + NOISE}), x=name, y="y").details.n == ROW_COUNT


def test_aggregation_does_not_mask_zero_sentinels(tmp_path):
    pd.DataFrame({"x": insert_zeros(PRESSURE, 9), "site": np.arange(ROW_COUNT) % 5}).to_csv(
        tmp_path / "t.csv", index=False
    )
    means = {"by": "site", "columns": {"usual": "mean(x)"}}
    with pytest.raises(AmbiguousDataError, match="holds 0"):
        read_table(tmp_path, "t.csv", aggregate=means)
    assert read_table(tmp_path, "t.csv", derive={"taken": "x > 0"}).row_count == ROW_COUNT
    assert read_table(tmp_path, "t.csv", derive={"half": "x / 2"}, filter="x != 0").row_count == ROW_COUNT - 9
