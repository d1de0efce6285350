"""Simulate the coverage of an event study's interval, and the size and power of its pre-trend test.

Usage: python scripts/event_simulation.py [RUNS]
"""

import sys

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from fitline.analysis.effects.estimands import Estimands
from fitline.analysis.event_study import (
    compute_mean_weights,
    get_event_time_weights,
    get_event_times,
    run_pretrend_test,
)
from fitline.config.dataset import ReadOptions
from fitline.config.regression import ModelConfig
from fitline.data.store import Store
from fitline.models.design.design import make_design
from fitline.models.estimation.registry import make_estimator
from fitline.pipeline.datasets import ingest_dataframe, prepare_table
from fitline.pipeline.estimation import fit_design
from fitline.results.estimates import SIGNIFICANCE_LEVEL

# Each value is (cohort size by first treated period, never-treated count, period count, error autocorrelation).
SCENARIOS = {
    "4 cohorts of 50": ({3: 50, 5: 50, 7: 50, 9: 50}, 100, 12, 0.5),
    "cohorts of 1, 13, 4, 2 and 1": ({6: 1, 7: 13, 8: 4, 9: 2, 10: 1}, 29, 11, 0.5),
    "12 cohorts of 1": (dict.fromkeys(range(4, 16), 1), 30, 20, 0.5),
    "the same, as random walks": (dict.fromkeys(range(4, 16), 1), 30, 20, 1.0),
    "one date, 3 treated": ({8: 3}, 30, 14, 0.5),
}
DRIFT_BIAS_STD_ERRORS = 3  # The bias of the mean effect under non-parallel trends.


def simulate_panel(scenario: str, seed: int, drift: float = 0.0) -> pd.DataFrame:
    """Return a panel with no treatment effect and AR(1) errors. Treated units gain `drift` per period."""
    cohorts, never_treated_count, period_count, correlation = SCENARIOS[scenario]
    adopted = np.repeat([*cohorts, np.nan], [*cohorts.values(), never_treated_count])
    errors = np.random.default_rng(seed).normal(size=(len(adopted), period_count))
    for period in range(1, period_count):
        errors[:, period] += correlation * errors[:, period - 1]
    unit, period = np.indices(errors.shape).reshape(2, -1)
    y = errors.ravel() + drift * period * ~np.isnan(adopted[unit])
    return pd.DataFrame({"unit": unit, "period": period, "adopted": adopted[unit], "y": y})


def run_trial(frame: pd.DataFrame, errors: object) -> tuple[float, bool, bool, bool]:
    """Fit an event study to `frame` with the standard errors `errors`.

    Return the mean effect, whether its interval contains zero, and whether the pooled and the per-period pre-trend
    tests reject.
    """
    model = ModelConfig.model_validate({"y": "y", "event": "adopted", "errors": errors})
    read_options = ReadOptions.model_validate({"entity": "unit", "time": "period"})
    table = prepare_table([ingest_dataframe(frame, read_options)], read_options, Store(), {})
    design = make_design(model.specification, table)
    estimator, statistics = make_estimator(design).compute_sufficient_statistics(design.batches, design.centering)
    fit = fit_design(estimator, design, model.errors, statistics)
    times = get_event_times(design.coding)
    mean_estimand = Estimands(compute_mean_weights(times >= 0, get_event_time_weights(fit.fitted_model, times))[None])
    (effect,) = mean_estimand.compute_estimates(fit.fitted_model, fit.covariance_estimate)
    pre_trends = run_pretrend_test(fit, design, effect)
    tests = pre_trends and pre_trends.test, fit.covariance_estimate.compute_joint_test(fit.solution.loadings[times < 0])
    pooled_rejects, per_period_rejects = (bool(test and test.p_value < SIGNIFICANCE_LEVEL) for test in tests)
    return effect.estimate or 0.0, not effect.significant_sign, pooled_rejects, per_period_rejects


def main(run_count: int) -> None:
    """Print a Markdown table of coverage, type I and type II error rates over `run_count` panels per scenario."""
    print("| Design | Errors | Holds the truth | False alarms | … of a test of each period | Misses | … of each |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for scenario in SCENARIOS:
        bias_per_unit_drift = (
            run_trial(simulate_panel(scenario, 0, 1.0), "auto")[0] - run_trial(simulate_panel(scenario, 0), "auto")[0]
        )
        for name, errors in (("default", "auto"), ("`cluster`", {"cluster": "unit"})):
            parallel_trials = np.array([run_trial(simulate_panel(scenario, seed), errors) for seed in range(run_count)])
            drift = DRIFT_BIAS_STD_ERRORS * parallel_trials[:, 0].std() / bias_per_unit_drift
            drifting_trials = np.array(
                [run_trial(simulate_panel(scenario, seed, drift), errors) for seed in range(run_count)]
            )
            rates = [*parallel_trials[:, 1:].mean(axis=0), *1 - drifting_trials[:, 2:].mean(axis=0)]
            print(f"| {scenario} | {name} | {' | '.join(f'{rate:.0%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(int(sys.argv[1]) if sys.argv[1:] else 300)
