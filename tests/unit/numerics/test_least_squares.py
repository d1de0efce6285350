from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tables import make_sample_frame

from fitline import fit
from fitline.models.design import design
from fitline.numerics.batches import Centering, DesignBatch
from fitline.numerics.least_squares import solve_least_squares
from fitline.numerics.matrix import Matrix
from fitline.numerics.sufficient_statistics import QRFactor

STATISTIC_COLUMNS = ["estimate", "std_error", "t_value", "p_value"]
seeds = st.integers(0, 10_000)
errors = st.sampled_from(["classical", "HC1", "HC3", {"cluster": "site"}])


def fit_coefficient_table(frame, **options):
    result = fit(frame, **{"x": ["x", "z", "g"], "y": "y", "weights": "w"} | options)
    return result.coefficients.set_index("term")[STATISTIC_COLUMNS]


@settings(max_examples=20)
@given(seeds, errors)
def test_results_are_invariant_to_row_and_column_order(seed, errors):
    frame = make_sample_frame(seed=seed)
    shuffled = fit_coefficient_table(
        frame.sample(frac=1, random_state=seed).iloc[:, ::-1], x=["g", "z", "x"], errors=errors
    )
    pd.testing.assert_frame_equal(
        shuffled, fit_coefficient_table(frame, errors=errors), check_like=True, rtol=1e-9, atol=0
    )


@settings(max_examples=12)
@given(seeds, errors, st.integers(1, 300))
def test_results_are_invariant_to_batch_size(monkeypatch, seed, errors, batch_element_count):
    def compute_results():
        result = fit(make_sample_frame(700, seed), x=["x", "z", "g"], y="y", errors=errors, validate={"folds": 3})
        details = result.details
        statistics = [test.statistic for test in details.diagnostics.values()]
        numbers = [
            *result.coefficients[STATISTIC_COLUMNS].to_numpy().flat,
            *statistics,
            details.loo_rmse,
            details.validation.test_l2,
        ]
        return [*numbers, *result.observations.cooks_distance], [row.label for row in details.influential]

    expected = compute_results()
    with monkeypatch.context() as patched:
        patched.setattr(design, "BATCH_ELEMENT_COUNT", batch_element_count)
        actual = compute_results()
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-8)
    assert actual[1] == expected[1]


@settings(max_examples=25)
@given(seeds, errors, st.lists(st.integers(-15, 15), min_size=3, max_size=3))
def test_t_and_p_values_are_invariant_to_units(seed, errors, powers):
    frame = make_sample_frame(seed=seed)
    x, y, w = (10.0**power for power in powers)
    unscaled, scaled = (
        fit_coefficient_table(frame, errors=errors),
        fit_coefficient_table(frame.assign(x=frame.x * x, y=frame.y * y, w=frame.w * w), errors=errors),
    )
    np.testing.assert_allclose(scaled[["t_value", "p_value"]], unscaled[["t_value", "p_value"]], rtol=1e-8)
    assert scaled.estimate["x"] == pytest.approx(unscaled.estimate["x"] * y / x, rel=1e-11, abs=0)


@pytest.mark.parametrize(("offset", "step"), [(1e14, 1), (1.7e12, 60_000), (-1e9, 0.125)])
def test_ols_and_descent_recover_the_slope_despite_a_large_offset(offset, step):
    steps = np.arange(50.0) * step
    y = 3 + 0.5 * steps / step + np.random.default_rng(1).normal(size=50)
    result = fit(pd.DataFrame({"x": offset + steps, "y": y}), x="x", y="y")
    expected_slope = np.polyfit(steps, y, 1)[0]
    assert result.details.descent.status == "converged"
    np.testing.assert_allclose(
        result.coefficients.loc[1, ["estimate", "descent_estimate"]].astype(float), expected_slope, rtol=1e-12
    )


def test_refinement_reaches_the_exact_answer_despite_large_residuals():
    x = np.arange(21)
    # The residual is a high-order difference, and so exactly orthogonal to the polynomial.
    residual = np.convolve(np.random.default_rng(0).integers(-9999, 9999, 15), [1, -6, 15, -20, 15, -6, 1])
    exact = [Fraction(k + 1, 4) for k in range(6)]
    y = [float(sum(c * int(v) ** k for k, c in enumerate(exact)) + int(r)) for v, r in zip(x, residual, strict=True)]
    actual = fit(pd.DataFrame({"x": x, "y": y}), x=[f"x^{k}" for k in range(1, 6)], y="y").coefficients.estimate
    np.testing.assert_allclose(actual, list(map(float, exact)), rtol=1e-14)


def test_aliased_columns_are_reported_and_inestimable_predictions_rejected():
    frame = make_sample_frame().assign(total=lambda f: 0.1 * f.x + f.z + 1000)
    points = [{"x": 2, "z": 1, "total": 1001.2}, {"x": 2, "z": 1, "total": 1002}]
    result = fit(frame, x=["x", "z", "total"], y="y", focus="x", predict=points)
    assert (result.details.rank, result.details.dependent_terms) == (3, {"total": ["x", "z"]})
    assert result.coefficients.loc[3, STATISTIC_COLUMNS].isna().all()
    reduced = fit(frame, x=["x", "z"], y="y", predict=[{"x": 2, "z": 1}])
    assert result.predictions.prediction[0] == pytest.approx(reduced.predictions.prediction[0])
    assert result.predictions.loc[1, ["prediction", "descent_prediction", "ci_low"]].isna().all()
    assert "refused" in result.predictions.note[1]
    assert "cannot be estimated" in result.answer


@pytest.mark.parametrize("row_count", [2000, 50_000])
def test_column_that_is_a_nonzero_constant_after_centering_is_aliased(row_count):
    """This occurs for the dummy of a rare level, in a fold or a sample that lacks the level."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(row_count), np.zeros((row_count, 40)), rng.normal(size=row_count)])
    centering = Centering(np.r_[0, rng.uniform(0, 0.01, 41)], 0.0, intercept=True)
    batch = DesignBatch(Matrix(x), rng.normal(size=row_count))
    solution = solve_least_squares(QRFactor.from_matrix(centering.center_and_weight(batch), row_count), centering)
    assert list(solution.kept_columns) == [0, 41]
