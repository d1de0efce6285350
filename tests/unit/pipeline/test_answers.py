"""Results must match R's on the shared cases, and the headline must be correct for well-known pitfalls."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from support.in_memory import InMemoryResults
from support.paths import DATA, SHARED, needs_shared
from support.projects import Project

from fitline import fit

pytestmark = [needs_shared, pytest.mark.xdist_group("answers")]
CASES = {
    name: case
    for path in SHARED.glob("expected/*.json")
    if path.stem in ("answers", "designs")
    for name, case in json.loads(path.read_bytes()).items()
}
PITFALLS = {
    "built": ("kielmc", "rprice ~ y81 * nearinc", r"no clear sign .* difference in differences.* is −11,864"),
    "first": ("wagepan", "lwage ~ educ + C(nr)", r"educ is tied exactly to C\(nr\)[^\d]*$"),
    "last": ("wagepan", "lwage ~ C(nr) + educ", r"educ is tied exactly to C\(nr\)[^\d]*$"),
    "curve": (
        "wage1",
        "log(wage) ~ exper + I(exper^2) + educ",
        r"1 more goes with \+3\.\d+% at 5, and with \+0\.\d+% at 26",
    ),
    "serial": ("phillips", "inf ~ unem", "no clear difference.*robust to serial correlation"),
    "working": ("mroz", "log(wage) ~ educ", "only the rows with a value for wage: 325 of 753"),
}


def get_tolerance(name):
    """Return the case's relative tolerance. R's glm stops early, and uses the previous iteration's weights."""
    return 1e-6 if CASES[name]["topic"] in ("models", "counts") else 1e-8


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    datasets = {name: case["dataset"] | {"path": str(DATA / case["dataset"]["path"])} for name, case in CASES.items()}
    regressions = {name: case["regression"] | {"dataset": name} for name, case in CASES.items()}
    for name, (file, formula, _) in PITFALLS.items():
        datasets[file] = {"path": str(DATA / f"wooldridge/{file}.csv")}
        regressions[name] = {"dataset": file, "formula": formula}
    project = Project(tmp_path_factory.mktemp("answers"))
    return InMemoryResults(project.write("config.yaml", {"datasets": datasets, "regressions": regressions}))


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_r(results, name):
    for file, columns in CASES[name]["expect"].items():
        table = results.get_table(name, file.removesuffix(".csv"))
        for column, expected in columns.items():
            np.testing.assert_allclose(table[column], expected, rtol=get_tolerance(name), err_msg=f"{file} {column}")


@pytest.mark.parametrize("name", PITFALLS)
def test_the_headline_is_correct_for_a_known_pitfall(results, name):
    assert re.search(PITFALLS[name][2], re.search(rf'id="regression-{name}".*\n\n.*\n\n(.*)', results.report)[1])


@pytest.mark.parametrize("name", CASES)
def test_the_api_agrees_with_r(name):
    dataset = dict(CASES[name]["dataset"])
    result = fit(pd.read_csv(DATA / dataset.pop("path")), **dataset, **CASES[name]["regression"])
    for file, columns in CASES[name]["expect"].items():
        for column, expected in columns.items():
            np.testing.assert_allclose(
                getattr(result, file.removesuffix(".csv"))[column], expected, rtol=get_tolerance(name)
            )
