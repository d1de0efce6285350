"""Benchmarks that time function calls within one process."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
import workloads
from statsmodels.stats import diagnostic, stattools

import fitline
from fitline.models.estimation.gradient_descent import make_squared_error_objective
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.descent import Coordinates, DescentSettings, run_descent
from fitline.numerics.matrix import Matrix
from fitline.numerics.sufficient_statistics import compute_sufficient_statistics


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `repeat_count` calls of `function`, after one warm-up call."""
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat_count))


def benchmark_descent(directory: Path, _: int) -> None:
    """Print the time of a million gradient descent steps, by a NumPy loop and by fitline."""
    table = pd.read_csv(directory / "epl.csv")
    rows = DesignBatch(Matrix(np.column_stack([np.ones(len(table)), table.goals_for])), table.points.to_numpy(float))
    theta, settings = np.zeros(2), DescentSettings(learning_rate=1e-4, iterations=1_000_000)

    def descend_by_loop() -> None:
        for _ in range(1_000_000):
            theta[:] -= 1e-4 / len(rows) * (rows.x.T @ (rows.x @ theta - rows.y))

    def descend_by_doubling() -> np.ndarray:
        centering = Centering.from_batch(rows, intercept=True)
        cross_products = compute_sufficient_statistics(BatchStream.from_batches(rows), centering).cross_products
        cost = partial(make_squared_error_objective, cross_products, factor=1.0)
        return run_descent(
            cost, Coordinates.from_standardized_columns(cross_products, centering), settings, {}
        ).coefficients

    loop_seconds, doubling_seconds = (
        timeit.timeit(descend_by_loop, number=1),
        measure_median_seconds(descend_by_doubling, 51),
    )
    np.testing.assert_allclose(descend_by_doubling(), theta, rtol=0, atol=1e-10)
    print(
        f"A million descent steps on {len(rows)} rows: "
        f"the loop {loop_seconds:.2f} s, fitline {doubling_seconds * 1e3:.2f} ms, ",
        end="",
    )
    print(
        f"{loop_seconds / doubling_seconds:,.0f} times faster, {np.abs(descend_by_doubling() - theta).max():.1e} apart"
    )


def benchmark_api(_: Path, repeat_count: int) -> None:
    """Print the time of `fitline.fit` and of statsmodels, with and without diagnostics, at two table sizes."""
    formula = "y ~ " + " + ".join(f"x{index}" for index in range(1, 11))

    def fit_with_fitline(frame: pd.DataFrame) -> np.ndarray:
        return fitline.fit(frame, formula=formula, errors="HC3").coefficients.std_error

    def fit_with_statsmodels(frame: pd.DataFrame) -> np.ndarray:
        return smf.ols(formula, frame).fit(cov_type="HC3").bse

    def fit_with_statsmodels_diagnostics(frame: pd.DataFrame) -> None:
        model = smf.ols(formula, frame).fit(cov_type="HC3")
        model.get_influence().cooks_distance[0].max()
        diagnostic.het_breuschpagan(model.resid, model.model.exog)
        diagnostic.linear_reset(model, 3)
        stattools.jarque_bera(model.resid)
        stattools.durbin_watson(model.resid)

    print("\nThe Python API, 10 predictors with HC3")
    for row_count, count in ((400, 20 * repeat_count), (1_000_000, repeat_count)):
        frame = pd.DataFrame({column.name: column.to_numpy() for column in workloads.make_random_table(row_count, 10)})
        np.testing.assert_allclose(fit_with_fitline(frame), fit_with_statsmodels(frame), rtol=1e-9)
        milliseconds = [
            1e3 * measure_median_seconds(partial(function, frame), count)
            for function in (fit_with_fitline, fit_with_statsmodels, fit_with_statsmodels_diagnostics)
        ]
        print(
            "  {:>9,} rows: fitline {:.1f} ms, statsmodels {:.1f} ms, with like diagnostics {:.1f} ms".format(
                row_count, *milliseconds
            )
        )
