from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tables import make_sample_frame

from fitline import fit, limits
from fitline.config.descent import DescentMethod
from fitline.numerics.doubling import QuadraticObjective, descend_by_doubling
from fitline.numerics.optimizers import minimize_objective


@settings(max_examples=60)
@given(st.integers(0, 9999), st.floats(0.01, 1.99), st.sampled_from([0, 1e-3, 1e-7, 10]), st.integers(1, 700))
def test_step_doubling_matches_the_plain_loop(seed, rate, tolerance, max_iterations):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(9, 3)) * rng.uniform(0.2, 3, 3)
    objective, start = QuadraticObjective(x.T @ x, rng.normal(size=3), 1.0), rng.normal(size=3)
    rate /= np.linalg.eigvalsh(objective.hessian)[-1]
    looped, doubled = (
        minimize_objective(objective, start, "fixed", rate, tolerance, max_iterations),
        descend_by_doubling(objective, start, rate, tolerance, max_iterations),
    )
    assert (doubled.iterations[-1], doubled.stop_reason) == (looped.iterations[-1], looped.stop_reason)
    np.testing.assert_allclose(doubled.points[-1], looped.points[-1], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("loss", "factor"), [("half_mse", 1), ("mse", 2)])
def test_descent_matches_the_textbook_update_rule(loss, factor):
    frame, theta = make_sample_frame(), np.array([1.0, 0.0])
    x = np.c_[np.ones(60), frame.x]
    for _ in range(300):
        theta -= 0.004 * factor * x.T @ (frame.w * (x @ theta - frame.y)) / frame.w.sum()
    descent = {"learning_rate": 0.004, "iterations": 300, "loss": loss, "start": {"Intercept": 1}}
    result = fit(frame, x="x", y="y", weights="w", descent=descent)
    np.testing.assert_allclose(result.coefficients.descent_estimate, theta, rtol=1e-11)
    assert (result.details.descent.status, result.details.descent.iterations) == ("stopped_short", 300)


@settings(max_examples=40)
@given(
    st.integers(0, 9999),
    st.sampled_from(get_args(DescentMethod)),
    st.sampled_from([None, 1e-5, 1e-2, 1]),
    st.booleans(),
)
def test_descent_matches_ols_exactly_when_it_reports_convergence(seed, method, rate, intercept):
    descent = {"method": method, "learning_rate": rate} | ({} if method == "fixed" else {"iterations": 2000})
    result = fit(make_sample_frame(seed=seed), x=["x", "z", "g"], y="y", intercept=intercept, descent=descent)
    status, coefficients = result.details.descent.status, result.coefficients
    assert np.allclose(coefficients.descent_estimate, coefficients.estimate, rtol=1.001e-6, atol=1e-9) == (
        status == "converged"
    )
    assert status == "converged" or rate is not None


def test_divergence_gives_the_largest_stable_rate_and_no_coefficients():
    def fit_with_rate(rate):
        return fit(make_sample_frame(), x="x", y="y", descent={"learning_rate": rate}, predict=[{"x": 2}])

    diverged = fit_with_rate(5)
    max_stable_rate = diverged.details.descent.largest_stable_rate
    assert diverged.coefficients.descent_estimate.isna().all()
    assert diverged.predictions.descent_prediction.isna().all()
    assert [fit_with_rate(max_stable_rate * factor).details.descent.status for factor in (0.999, 1.001)] == [
        "converged",
        "diverged",
    ]


def test_work_limit_caps_the_iteration_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ITERATIVE_OPERATIONS", 400)
    actual = fit(
        make_sample_frame(), x="x", y="y", descent={"method": "momentum", "learning_rate": 1e-9}
    ).details.descent
    assert (actual.capped, actual.iterations, actual.status) == (True, 100, "stopped_short")


def test_step_doubling_preserves_precision_for_columns_of_any_scale():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (50, 3)) * [1, 1e12, 1e-6]
    objective, point = QuadraticObjective(x.T @ x, rng.normal(size=50) @ x, 1.0), np.zeros(3)
    for _ in range(1000):
        point = point - 1e-28 * objective.compute_gradient(point)
    np.testing.assert_allclose(
        descend_by_doubling(objective, np.zeros(3), 1e-28, 0, 1000).points[-1], point, rtol=1e-11
    )
