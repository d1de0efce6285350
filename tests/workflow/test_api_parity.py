"""A DataFrame gives the result of the same table in a file, verdict included."""

import numpy as np
import pandas as pd
import pytest
from support.projects import Project

from fitline import fit

pytestmark = pytest.mark.xdist_group("api_parity")

ROW_COUNT = 120
SEEDS = range(6)
# Ways in which a DataFrame holds the column `day` of a file.
LAYOUTS = {
    "text": lambda frame: frame,
    "date objects": lambda frame: frame.assign(day=pd.to_datetime(frame.day).dt.date),
    "timestamps": lambda frame: frame.assign(day=pd.to_datetime(frame.day)),
    "text index": lambda frame: frame.set_index("day"),
    "date index": lambda frame: frame.drop(columns="day").set_axis(pd.DatetimeIndex(frame.day).rename(None)),
    "period index": lambda frame: frame.drop(columns="day").set_axis(pd.PeriodIndex(frame.day, freq="D")),
    "two-level index": lambda frame: frame.set_index(["site", "day"]),
}


def make_random_table(seed):
    """Return shuffled rows of random walks or of noise, with missing values and columns that the model omits."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(0.1, 1, size=(2, ROW_COUNT))
    x, y = steps.cumsum(axis=1) if seed % 3 else steps
    site = rng.choice(["north", "south", "east"], ROW_COUNT)
    site_effect = 4 * (site == "north") * (seed % 2)  # a confounder
    columns = {
        "day": pd.date_range("2020-01-01", periods=ROW_COUNT).strftime("%Y-%m-%d"),
        "name": [f"row{index}" for index in range(ROW_COUNT)],
        "site": site,
        "x": np.where(rng.random(ROW_COUNT) < 0.03, np.nan, x + site_effect),
        "y": y + 2 * site_effect - x * (seed == 3),
    }
    return pd.DataFrame(columns).round(4).sample(frac=1, random_state=seed, ignore_index=True)


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("parity"))
    for seed in SEEDS:
        project.write(f"d{seed}.csv", make_random_table(seed).to_csv(index=False))
    datasets = {f"d{seed}": {"path": f"d{seed}.csv", "label": "name"} for seed in SEEDS}
    regressions = {name: {"dataset": name, "x": "x", "y": "y"} for name in datasets}
    project.write("config.yaml", {"datasets": datasets, "regressions": regressions}).run()
    return project


def test_the_tables_need_both_the_time_order_and_the_confounder(built_project):
    models = [built_project.read_model_json(f"d{seed}") for seed in SEEDS]
    findings = [finding for model in models for finding in model["effects"][0]["robustness"]["findings"]]
    assert {"serial", "no_need"} <= {model["errors_reason"] for model in models}
    assert {"within", "changes"} <= {finding["perturbation"] for finding in findings if finding["verdict"] == "fragile"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_api_gives_the_result_of_the_command(built_project, seed, layout):
    result = fit(LAYOUTS[layout](make_random_table(seed)), x="x", y="y", label="name")
    expected = built_project.read_table(f"d{seed}", "effects")
    pd.testing.assert_frame_equal(result.effects, expected, check_dtype=False, rtol=1e-9)
    assert result.verdict == expected.verdict[0]


def test_a_dot_in_a_formula_leaves_out_the_index():
    frame = make_random_table(0)[["x", "y"]].rename_axis("position")
    assert fit(frame, formula="y ~ .").coefficients.term.tolist() == ["Intercept", "x"]
    assert fit(frame, formula="y ~ position").coefficients.term.tolist() == ["Intercept", "position"]


def test_a_large_frame_gives_one_result_whether_or_not_unused_text_is_converted(monkeypatch):
    frame = pd.concat([make_random_table(1)] * 40, ignore_index=True)
    frame = frame.assign(**{f"note {index}": [f"text {index} {row}" for row in frame.index] for index in range(6)})
    expected = fit(frame, x="x", y="y").effects
    monkeypatch.setattr("fitline.data.readers.frames.CELLS_PER_BLOCK", 30_000)
    pd.testing.assert_frame_equal(fit(frame, x="x", y="y").effects, expected)
