"""A result does not depend on how the table is split into blocks, batches and files."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_memory import InMemoryResults

from fitline import fit

ENTITY_COUNT = 12  # The time is proportional to this: the robustness analysis refits without each entity.
PERIOD_COUNT = 10
ROW_COUNT = ENTITY_COUNT * PERIOD_COUNT
PANEL = {"entity": "firm", "time": "period"}
# Each model is a pair: its dataset keys, and its regression keys.
MODELS = {
    "linear": ({}, {"formula": "y ~ x * region", "errors": "HC3", "validate": {"folds": 3}}),
    "holdout": ({}, {"x": ["x", "region"], "y": "y", "validate": {"holdout": "period > 8"}}),
    "groups": ({}, {"x": ["x", "z"], "y": "y", "by": "region", "weights": "count"}),
    "frequency": ({}, {"x": ["x", "region"], "y": "y", "frequency": "count"}),
    "spline": ({}, {"x": ["spline(x, 3)", "region"], "y": "y", "sampling_weights": "count"}),
    "logit": ({}, {"x": ["x", "region"], "y": "outcome", "family": "logit", "errors": {"cluster": "firm"}}),
    "poisson": ({}, {"x": ["x", "region"], "y": "events", "family": "poisson", "exposure": "count", "absorb": "firm"}),
    "absorbed": ({}, {"x": ["x", "region"], "y": "y", "absorb": ["firm", "period"]}),
    "two_way": ({}, {"x": ["x", "region"], "y": "y", "errors": {"cluster": ["firm", "period"]}}),
    "lasso": ({}, {"x": ["x", "z", "region"], "y": "y", "penalty": "lasso"}),
    "instruments": ({}, {"x": ["x", "region"], "y": "y", "instruments": {"x": ["z"]}}),
    "newey_west": (PANEL, {"x": ["x", "region"], "y": "y", "errors": "newey_west"}),
    "event": (PANEL, {"x": ["region"], "y": "y", "event": "adopted"}),
    "derived": (
        PANEL | {"derive": {"previous": "lag(x)", "centered": "z - mean(z, by = region)"}},
        {"x": ["previous", "centered", "region"], "y": "y"},
    ),
}
COMPARED_TABLES = ("coefficients", "effects", "robustness", "observations")


def make_panel(seed, missing_rows):
    """Return a random panel with one missing value, in a random column, in each of `missing_rows`."""
    rng = np.random.default_rng(seed)
    firms, periods = np.divmod(np.arange(ROW_COUNT), PERIOD_COUNT)
    z = rng.normal(size=ROW_COUNT)
    x = z + rng.normal(size=ROW_COUNT)
    frame = pd.DataFrame(
        {
            "row": [f"r{index}" for index in range(ROW_COUNT)],
            "firm": [f"f{firm}" for firm in firms],
            "period": periods + 1,
            "adopted": np.array([4, 7, np.nan])[firms % 3],
            "region": rng.choice(["east", "north", "south"], ROW_COUNT),
            "count": rng.integers(1, 4, ROW_COUNT).astype(float),
            "x": x,
            "z": z,
            "y": x + rng.normal(size=ROW_COUNT),
            "outcome": (rng.logistic(size=ROW_COUNT) < x / 2).astype(float),
            "events": rng.poisson(np.exp(1 + x / 4)).astype(float),
        }
    )
    for row in missing_rows:
        frame.loc[row, rng.choice(["region", "x", "count"])] = None
    return frame


def assert_tables_match(actual, expected):
    columns = [name for name in expected if name != "descent_estimate"]  # exact only to descent's tolerance
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 1000),
    missing_rows=st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=4),
    row_filter=st.sampled_from([None, "z > -1.5", 'firm != "f0"', 'firm not in ["f3", "f4", "f5"]']),
    block_row_count=st.integers(25, ROW_COUNT // 2),
    batch_element_count=st.sampled_from([256, 512]),
)
def test_random_blocks_give_the_single_block_result(
    model, seed, missing_rows, row_filter, block_row_count, batch_element_count
):
    frame = make_panel(seed, missing_rows)
    dataset_keys, regression_keys = MODELS[model]
    options = dataset_keys | regression_keys | {"filter": row_filter, "label": "row"}
    expected = fit(frame, **options)
    with (
        patch.multiple("fitline.data.readers.frames", CELLS_PER_BLOCK=1, _MIN_BLOCK_ROWS=block_row_count),
        patch("fitline.models.design.design.BATCH_ELEMENT_COUNT", batch_element_count),
    ):
        actual = fit(frame, **options)
        for name in COMPARED_TABLES:
            assert_tables_match(getattr(actual, name), getattr(expected, name))
    assert actual.answer == expected.answer


def test_random_files_give_the_single_file_result(project):
    rng = np.random.default_rng(0)
    frame = make_panel(0, missing_rows=[3, 75])
    project.write("whole.csv", frame.to_csv(index=False))
    boundaries = np.sort(rng.choice(np.arange(10, ROW_COUNT, 10), 5, replace=False))
    for index, rows in enumerate(np.split(np.arange(ROW_COUNT), boundaries)):
        # Files with different column orders are not read as one block.
        project.write(f"part{index}.csv", frame.iloc[rows][rng.permutation(frame.columns)].to_csv(index=False))
    datasets = {}
    regressions = {}
    for model, (dataset_keys, regression_keys) in MODELS.items():
        for layout, path in {"whole": "whole.csv", "split": "part*.csv"}.items():
            name = f"{model}_{layout}"
            datasets[name] = dataset_keys | {"path": path, "label": "row"}
            regressions[name] = regression_keys | {"dataset": name, "filter": 'firm != "f9"'}
    results = InMemoryResults(project.write("config.yaml", {"datasets": datasets, "regressions": regressions}))
    for model in MODELS:
        for name in ("coefficients", "effects", "observations"):
            assert_tables_match(results.get_table(f"{model}_split", name), results.get_table(f"{model}_whole", name))
