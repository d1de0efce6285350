"""Simulate the coverage of the default interval under known coefficients, for the table in docs/methods.md.

python scripts/interval_coverage.py [SIMULATIONS] [SUBSTRING OF A SCENARIO NAME]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, stats

import fitline

ROW_COUNT = 100
STRONG_EFFECT_STD_ERRORS = 6  # The slope of a strong effect, in true standard errors.
Generator = np.random.Generator


class SimulatedData(NamedTuple):
    """A simulated table, and the keyword arguments with which `fitline.fit` is called on it."""

    frame: pd.DataFrame
    options: dict[str, Any]


def simulate_ar1(rng: Generator, correlation: float, *shape: int) -> np.ndarray:
    """Return AR(1) series of `shape` along the last axis, after a burn-in of 100 steps."""
    return signal.lfilter([1], [1, -correlation], rng.normal(size=(*shape[:-1], shape[-1] + 100)))[..., 100:]


def simulate_independent(rng: Generator, slope: float, is_heteroskedastic: bool = False) -> SimulatedData:
    """Return independent rows. If `is_heteroskedastic`, the noise's standard deviation is |x|."""
    x, noise = rng.normal(size=(2, ROW_COUNT))
    return SimulatedData(pd.DataFrame({"x": x, "y": slope * x + noise * (np.abs(x) if is_heteroskedastic else 1)}), {})


def simulate_time_series(rng: Generator, slope: float, correlation: float) -> SimulatedData:
    """Return a yearly series in which x and the noise are both AR(1) with `correlation`."""
    x, noise = simulate_ar1(rng, correlation, 2, ROW_COUNT)
    return SimulatedData(pd.DataFrame({"x": x, "y": slope * x + noise, "year": 1900 + np.arange(ROW_COUNT)}), {})


def simulate_clusters(rng: Generator, slope: float, entity_count: int, is_unbalanced: bool) -> SimulatedData:
    """Return clustered rows, in which the entity accounts for half the variance of x and of the noise."""
    sizes = np.geomspace(3, 90, entity_count).astype(int) if is_unbalanced else np.full(entity_count, 20)
    unit = np.repeat(np.arange(entity_count), sizes)
    x, noise = rng.normal(size=(2, entity_count))[:, unit] + rng.normal(size=(2, len(unit)))
    return SimulatedData(pd.DataFrame({"x": x, "y": slope * x + noise, "unit": unit}), {"entity": "unit"})


def simulate_pairs(rng: Generator, slope: float) -> SimulatedData:
    """Return 12 persons, each observed at x = 0 and x = 1, with a random intercept per person."""
    person = np.repeat(np.arange(12), 2)
    x = np.tile([0, 1], 12)
    y = slope * x + 3 * rng.normal(size=12)[person] + rng.normal(size=24)
    return SimulatedData(pd.DataFrame({"x": x, "y": y, "person": person}), {"entity": "person"})


def simulate_random_walks(rng: Generator, slope: float, entity_count: int) -> SimulatedData:
    """Return a 15-year panel in which x and the noise are random walks, with year and unit absorbed."""
    x, noise = rng.normal(size=(2, entity_count, 15)).cumsum(axis=2).reshape(2, -1)
    unit, year = np.divmod(np.arange(len(x)), 15)
    frame = pd.DataFrame({"x": x, "y": slope * x + noise, "unit": unit, "year": 2000 + year})
    return SimulatedData(frame, {"absorb": ["year", "unit"]})


def simulate_overdispersed_counts(rng: Generator, slope: float) -> SimulatedData:
    """Return gamma-Poisson counts with a binary x, to be fitted with the Poisson family."""
    x = np.tile([0, 1], ROW_COUNT)
    y = rng.poisson(10 * np.exp(slope * x) * rng.gamma(2, 1 / 2, len(x)))
    return SimulatedData(pd.DataFrame({"x": x, "y": y}), {"family": "poisson", "missing": {"y": []}})


def simulate_grouped_clusters(rng: Generator, slope: float) -> SimulatedData:
    """Return 24 clusters in 3 regions, to be fitted separately by region."""
    frame, options = simulate_clusters(rng, slope, 24, is_unbalanced=False)
    return SimulatedData(frame.assign(region=frame.unit % 3), options | {"by": "region"})


def simulate_endogenous_predictor(rng: Generator, slope: float, f_value: float) -> SimulatedData:
    """Return an x that shares 4/5 of its noise variance with y, and an instrument with mean F `f_value`."""
    z, shared_noise, x_noise, y_noise = rng.normal(size=(4, 2 * ROW_COUNT))
    x = z * np.sqrt((f_value - 1) / len(z)) + (2 * shared_noise + x_noise) / 5**0.5
    y = slope * x + (2 * shared_noise + y_noise) / 5**0.5
    return SimulatedData(pd.DataFrame({"x": x, "y": y, "z": z}), {"instruments": {"x": "z"}})


SCENARIOS: dict[str, Callable[[Generator, float], SimulatedData]] = {
    "clean": simulate_independent,
    "clean, with a year column": partial(simulate_time_series, correlation=0),
    "spread proportional to the size of x": partial(simulate_independent, is_heteroskedastic=True),
    "x and noise AR(0.7)": partial(simulate_time_series, correlation=0.7),
    **{
        f"{entity_count} entities of {'3 to 90' if is_unbalanced else 20} rows": partial(
            simulate_clusters, entity_count=entity_count, is_unbalanced=is_unbalanced
        )
        for entity_count in (6, 10, 40)
        for is_unbalanced in (False, True)
    },
    "12 pairs": simulate_pairs,
    **{
        f"{entity_count} units that drift for 15 years, both absorbed": partial(
            simulate_random_walks, entity_count=entity_count
        )
        for entity_count in (8, 30)
    },
    "counts six times as dispersed as Poisson's": simulate_overdispersed_counts,
    "3 groups of `by`, each of 8 entities": simulate_grouped_clusters,
    **{f"an instrument with a mean F of {f}": partial(simulate_endogenous_predictor, f_value=f) for f in (2, 10, 50)},
}


def run_trial(simulate: Callable[[Generator, float], SimulatedData], rng: Generator, slope: float) -> dict[str, float]:
    """Fit one simulated table. Return the estimate, whether each interval covers, the widths and the verdict."""
    frame, options = simulate(rng, slope)
    result = fitline.fit(frame, x="x", y="y", **options)
    coefficient = result.details.coefficients[1]
    classical_half_width = coefficient.classical_std_error * stats.t.ppf(0.975, result.details.residual_df)
    effects = result.groups if "by" in options else result.effects
    true_effect = 10 * np.expm1(slope) if "family" in options else slope
    return {
        "estimate": coefficient.estimate,
        "classical": abs(coefficient.estimate - slope) < classical_half_width,
        "table": coefficient.ci_low is None or coefficient.ci_low < slope < coefficient.ci_high,
        "headline": 1 - ((effects.ci_low > true_effect) | (true_effect > effects.ci_high)).mean(),
        "width": coefficient.interval_width or np.inf,
        "classical width": 2 * classical_half_width,
        "holds": result.verdict == "holds",
    }


def main(simulation_count: int, name_filter: str) -> None:
    """Print a Markdown table of coverage for each scenario whose name contains `name_filter`."""
    print("| World | Classical | Table | Headline | Width over classical | A zero holds | A strong effect holds |")
    print("| --- |" + " --: |" * 6)
    for name, simulate in SCENARIOS.items():
        if name_filter in name:
            rng = np.random.default_rng(1)
            null_trials = pd.DataFrame(run_trial(simulate, rng, 0.0) for _ in range(simulation_count // 2))
            slope = STRONG_EFFECT_STD_ERRORS * stats.iqr(null_trials.estimate, scale="normal")
            strong_trials = pd.DataFrame(run_trial(simulate, rng, slope) for _ in range(simulation_count // 2))
            means = pd.concat([null_trials, strong_trials]).mean()
            coverages = " | ".join(f"{coverage:.1%}" for coverage in means[["classical", "table", "headline"]])
            width = (
                f"{means['width'] / means['classical width'] - 1:+.0%}" if np.isfinite(means["width"]) else "unbounded"
            )
            print(
                f"| {name} | {coverages} | {width} | {null_trials.holds.mean():.1%} | "
                f"{strong_trials.holds.mean():.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 600, sys.argv[2] if len(sys.argv) > 2 else "")
