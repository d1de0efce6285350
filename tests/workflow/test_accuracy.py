"""Compare `fitline run`, with default settings, against R's results and NIST's certified values."""

import json

import numpy as np
import pytest
from support.paths import DATA, SHARED, needs_shared
from support.projects import Project

pytestmark = [needs_shared, pytest.mark.xdist_group("accuracy")]
R_CASES, NIST_CASES = (
    json.loads(path.read_bytes()) if path.exists() else {}
    for path in (SHARED / "expected/r.json", SHARED / "expected/nist.json")
)


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    files = {case["file"] for case in R_CASES.values()} | {"celebrities-old.csv", "celebrities-new.csv"}
    datasets = {file: {"path": str(DATA / file)} for file in sorted(files)}
    datasets |= {name: {"path": str(DATA / f"nist/{name}.csv")} for name in NIST_CASES}
    regressions = {name: {"dataset": case["file"], **case["regression"]} for name, case in R_CASES.items()}
    regressions |= {
        name: {"dataset": name, "x": case["x"], "y": "y", "intercept": case["intercept"]}
        for name, case in NIST_CASES.items()
    }
    regressions["celebrities"] = {
        "dataset": "celebrities-old.csv",
        "formula": "popularity ~ .",
        "validate": {"test": "celebrities-new.csv"},
    }
    project = Project(tmp_path_factory.mktemp("accuracy")).write(
        "config.yaml", {"datasets": datasets, "regressions": regressions}
    )
    project.run()
    return project


@pytest.mark.parametrize("name", R_CASES)
def test_agrees_with_r(built_project, name):
    case, actual = R_CASES[name], built_project.read_model_json(name) | built_project.read_table(name).to_dict("list")
    for key in case.keys() - {"file", "regression", "r_term", "predictions"}:
        np.testing.assert_allclose(actual[key], case[key], rtol=1e-8, atol=0, err_msg=key)
    for index, expected in enumerate(case.get("predictions", [])):
        np.testing.assert_allclose(
            built_project.read_table(name, "predictions").loc[index, list(expected)].astype(float),
            list(expected.values()),
            rtol=1e-8,
        )


@pytest.mark.parametrize("name", NIST_CASES)
def test_matches_the_certified_nist_values(built_project, name):
    digits = 7 if name == "filip" else 12
    np.testing.assert_allclose(
        built_project.read_table(name).estimate, NIST_CASES[name]["estimate"], rtol=10.0**-digits, atol=0
    )
    np.testing.assert_allclose(
        built_project.read_table(name).classical_std_error, NIST_CASES[name]["std_error"], rtol=10.0**-digits, atol=0
    )
    check = built_project.read_model_json(name)["check"]
    assert check["passed"] and max(item["tolerance"] for item in check["agreements"]) <= 1e-3


def test_test_error_exceeds_training_error_on_the_celebrities_data(built_project):
    scores = built_project.read_model_json("celebrities")["validation"]
    assert (f"{scores['train_l2']:.10f}", f"{scores['test_l2']:.10f}") == ("18.1262825607", "24.1731354330")
    assert "clearly worse than" in built_project.report
