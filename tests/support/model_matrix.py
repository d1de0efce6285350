"""One project that covers each estimator, family, covariance and section of the report."""

import numpy as np
import pandas as pd

ENTITY_COUNT = 12
PERIOD_COUNT = 6
PANEL = {"entity": "firm", "time": "year"}
LINEAR = {"x": ["x", "z"], "y": "y"}

# By name: the table, its dataset keys and the regression keys.
MODELS = {
    "simple": (
        "firms",
        {"label": ["firm", "year"], "names": {"x": "spending"}, "units": {"y": "euros"}},
        {
            "x": "x",
            "y": "y",
            "errors": "classical",
            "check": ["statsmodels", "sklearn"],
            "predict": [{"x": 1}, {"x": 9}],
            "explain": {"from": {"firm": "f0", "year": 2001}, "to": {"firm": "f1", "year": 2002}},
            "descent": {"learning_rate": 0.1, "compare": [0.001, 5, "newton"]},
        },
    ),
    "multiple": ("firms", {}, LINEAR | {"errors": "HC3", "validate": {"folds": 3}, "tests": ["x = z"]}),
    "category": ("firms", {}, {"x": "region", "y": "y", "tests": "region"}),
    "interaction": ("firms", {}, {"formula": "log(size) ~ x * region", "weights": "count", "errors": "HC2"}),
    "groups": ("firms", {}, LINEAR | {"by": "region", "frequency": "count"}),
    "spline": ("firms", {}, {"x": ["spline(x, 3)", "z"], "y": "y", "sampling_weights": "count"}),
    "aliased": ("firms", {"derive": {"double": "2 * x"}}, {"x": ["x", "double", "z"], "y": "y"}),
    "clustered": ("firms", {}, LINEAR | {"errors": {"cluster": "firm"}, "filter": "year > 2001"}),
    "two_way": ("firms", {}, LINEAR | {"errors": {"cluster": ["firm", "year"]}, "absorb": ["firm", "year"]}),
    "entity": ("firms", PANEL, LINEAR | {"randomised": "x"}),
    "newey_west": ("walks", {"time": "day"}, {"x": "x", "y": "y", "errors": "newey_west"}),
    "serial": ("walks", {}, {"x": "x", "y": "y"}),
    "logit": (
        "firms",
        {},
        {"x": ["x", "region"], "y": "won", "family": "logit", "predict": [{"x": 0, "region": "east"}]},
    ),
    "trials": ("firms", {}, {"x": "x", "y": "successes", "family": "logit", "trials": "5"}),
    "poisson": ("firms", {}, {"x": "x", "y": "events", "family": "poisson", "exposure": "count", "absorb": "firm"}),
    "ridge": ("firms", {}, LINEAR | {"penalty": {"ridge": 0.5}}),
    "lasso": ("firms", {}, {"x": ["x", "z", "region"], "y": "y", "penalty": "lasso"}),
    "instruments": ("firms", {}, {"x": ["x", "region"], "y": "y", "instruments": {"x": ["z"]}}),
    "event": ("firms", PANEL, {"y": "sales", "event": "adopted"}),
}
OTHER_SECTIONS = {
    "title": "Model matrix",
    "formats": ["docx"],
    "summaries": {"baseline": {"dataset": "simple", "columns": ["x", "size", "region"], "by": "won"}},
    "comparisons": {"nested": ["simple", "more"]},
    "landscapes": {"bowl": {"function": "(x - 1)^2", "range": [-2, 4], "starts": [-1], "rates": [0.1]}},
}
OTHER_REGRESSIONS = {
    "more": {"dataset": "simple", "notes": "The slope is {{ coefficients.x.estimate | 2 }}."} | LINEAR,
    "ranked": {"dataset": "simple", "each_x": ["x", "region"], "y": "y"},
}


def make_tables():
    """Return a panel of firms, and two independent random walks with text dates."""
    random = np.random.default_rng(0)
    row_count = ENTITY_COUNT * PERIOD_COUNT
    firms, periods = np.divmod(np.arange(row_count), PERIOD_COUNT)
    z = random.normal(size=row_count)
    x = z + random.normal(size=row_count)
    adopted = np.array([2003, 2005, np.nan])[firms % 3]
    panel = {
        "firm": [f"f{firm}" for firm in firms],
        "year": 2001 + periods,
        "adopted": adopted,
        "region": random.choice(["east", "north", "south"], row_count),
        "count": random.integers(1, 4, row_count),
        "x": x,
        "z": z,
        "y": 1 + x + random.normal(size=row_count) * (1 + np.abs(z)),
        "size": np.exp(x / 2 + random.normal(size=row_count)),
        "sales": firms + 2 * (2001 + periods >= adopted) + random.normal(size=row_count),
        "won": (random.logistic(size=row_count) < x).astype(int),
        "successes": random.binomial(5, 1 / (1 + np.exp(-x))),
        "events": random.poisson(np.exp(1 + x / 4)),
    }
    steps = random.normal(size=(2, 120)) + 0.1
    walks = {
        "day": pd.date_range("2020-01-01", periods=120).strftime("%Y-%m-%d"),
        "x": steps[0].cumsum(),
        "y": steps[1].cumsum(),
    }
    return {"firms": pd.DataFrame(panel).round(4), "walks": pd.DataFrame(walks).round(4)}


def write_matrix(project):
    for name, table in make_tables().items():
        project.write(f"{name}.csv", table.to_csv(index=False))
    datasets = {name: {"path": f"{table}.csv"} | keys for name, (table, keys, _) in MODELS.items()}
    regressions = {name: {"dataset": name} | keys for name, (_, _, keys) in MODELS.items()} | OTHER_REGRESSIONS
    return project.write("config.yaml", OTHER_SECTIONS | {"datasets": datasets, "regressions": regressions})
