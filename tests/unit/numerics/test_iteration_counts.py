"""The reported iteration count is the iteration at which descent converged."""

import numpy as np
import pandas as pd
import pytest

from fitline import fit


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(0.5, 0.8, 200)
    y = 3 + 2 * x + rng.normal(size=200)
    return pd.DataFrame({"x": x, "y": y, "outcome": y + rng.logistic(size=200) > 4})


def count_iterations_by_loop(frame, learning_rate):
    design = np.column_stack([np.ones(len(frame)), frame.x])
    expected = np.linalg.lstsq(design, frame.y)[0]
    coefficients = np.zeros(2)
    iteration_count = 0
    while not np.allclose(coefficients, expected, rtol=1e-6, atol=0):
        coefficients -= learning_rate * design.T @ (design @ coefficients - frame.y.to_numpy()) / len(frame)
        iteration_count += 1
    return iteration_count


def test_each_rate_reports_the_iteration_count_of_a_plain_loop(frame):
    result = fit(frame, x="x", y="y", descent={"learning_rate": 0.01, "compare": [0.1, 1]})
    runs = [result.details.descent, *result.details.compared_descents]
    assert [run.status for run in runs] == ["converged"] * 3
    assert [run.iterations for run in runs] == [count_iterations_by_loop(frame, rate) for rate in (0.01, 0.1, 1)]


@pytest.mark.parametrize(
    ("model", "descent"),
    [
        ({"y": "y"}, {"learning_rate": 4e-5}),  # converges shortly before the default cap
        ({"y": "y"}, {"method": "momentum", "learning_rate": 0.001}),
        ({"y": "y"}, {"method": "line_search", "learning_rate": 1}),
        ({"y": "outcome", "family": "logit"}, {"learning_rate": 1}),
    ],
)
def test_one_iteration_fewer_does_not_converge(frame, model, descent):
    iteration_count = fit(frame, x="x", **model, descent=descent).details.descent.iterations
    statuses = [
        fit(frame, x="x", **model, descent=descent | {"iterations": max_iterations}).details.descent.status
        for max_iterations in (iteration_count - 1, iteration_count)
    ]
    assert statuses == ["stopped_short", "converged"]


def test_compared_runs_inherit_iterations(frame):
    descent = {"learning_rate": 0.01, "iterations": 50, "compare": [0.02, {"learning_rate": 0.02, "iterations": 70}]}
    runs = fit(frame, x="x", y="y", descent=descent).details.compared_descents
    assert [(run.status, run.iterations) for run in runs] == [("stopped_short", 50), ("stopped_short", 70)]


def test_compared_runs_inherit_tolerance(frame):
    details = fit(frame, x="x", y="y", descent={"learning_rate": 0.1, "tolerance": 1e-3, "compare": [0.1]}).details
    assert details.descent.met_tolerance
    assert details.compared_descents == [details.descent]


def test_inherited_iterations_may_exceed_the_limit_of_a_compared_method(frame):
    descent = {"learning_rate": 0.1, "iterations": 10**9, "compare": ["newton"]}
    (run,) = fit(frame, x="x", y="y", descent=descent).details.compared_descents
    assert (run.status, run.iterations) == ("converged", 1)
