"""A page holds no individual's values and no local path. It identifies rows only by the config's `label`."""

import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from support.cases import write_cases
from support.paths import ROOT
from support.projects import Project

pytestmark = pytest.mark.xdist_group("disclosure")

OUTLIER_WEIGHT = 187.3
OUTLIER_PRESSURE = 391.7


def make_visits():
    """Return three visits of each of 20 patients. The first patient's first visit decides the slope."""
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"patient": np.repeat([f"secret{index}" for index in range(20)], 3), "visit": [1, 2, 3] * 20})
    visits["weight"] = rng.normal(75, 8, 60).round(1)
    visits["pressure"] = rng.normal(120, 10, 60).round(1)
    visits.loc[0, ["weight", "pressure"]] = OUTLIER_WEIGHT, OUTLIER_PRESSURE
    return visits


def read_pages(project):
    """Return the text of all pages, and of the figures' SVG copies."""
    texts = [path.read_text("utf-8") for path in project.results.rglob("*") if path.suffix in (".md", ".html", ".svg")]
    texts.append(zipfile.ZipFile(project.results / "report.docx").read("word/document.xml").decode())
    return re.sub(r'base64,[^"]*|<(path|use|rect|g) [^>]*>', "", "\n".join(texts))


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("private") / "visits.csv"
    path.write_text("A title\n" + make_visits().to_csv(index=False))
    return path


def build_project(directory, datasets, regressions, expected_exit_code=0):
    project = Project(directory)
    project.write("ages.csv", "patient,age\n" + "".join(f"secret{index},{40 + index}\n" for index in range(1, 20)))
    config = {"formats": ["docx"], "figures": ["svg"], "datasets": datasets, "regressions": regressions}
    config["summaries"] = {"baseline": {"dataset": "visits", "columns": ["pressure"], "by": "weight > 150"}}
    return project, project.write("config.yaml", config).run(expect=expected_exit_code)


def test_pages_without_a_label_identify_no_one(tmp_path, data_path):
    model = {"x": "weight", "y": "pressure"}
    means = {"weight": "max(weight)", "pressure": "max(pressure)"}
    datasets = {
        "visits": {"path": str(data_path)},
        "outlier": {"from": "visits", "filter": "weight > 150"},
        "ages": {"path": "ages.csv"},
        "panel": {"from": "visits", "entity": "patient", "time": "visit", "join": {"dataset": "ages", "by": "patient"}},
        "patients": {"from": "visits", "aggregate": {"by": "patient", "columns": means}},
    }
    regressions = {
        "rows": model | {"dataset": "visits", "predict": "visits"},
        "filtered": model | {"dataset": "panel", "filter": 'patient != "secret3"', "predict": "outlier"},
        "clusters": model | {"dataset": "visits", "errors": {"cluster": "patient"}},
        "entities": model | {"dataset": "panel"},
        "groups": model | {"dataset": "patients"},
        "curve": model | {"dataset": "visits", "x": "spline(weight, 2)"},
        "failure": model | {"dataset": "visits", "x": "log(180 - weight)"},
    }
    project, console = build_project(tmp_path, datasets, regressions, expected_exit_code=1)
    pages = read_pages(project)
    assert "visits.csv" in pages
    assert "fewer than 3 values are withheld" in pages
    assert "without one row" in pages
    assert "without one patient" in pages
    private_texts = rf"secret\d|{OUTLIER_WEIGHT}|{OUTLIER_PRESSURE}|{data_path.parent}|(?<!new )(?<!in )row \d"
    assert not re.findall(private_texts, pages)
    assert "secret0" in console
    assert f"weight is {OUTLIER_WEIGHT}" in console
    assert project.read_table("groups", "observations").label[0] == "secret0"
    assert "without patient secret0" in project.read_table("entities", "robustness").variant.tolist()


def test_a_label_identifies_rows_without_their_values(tmp_path, data_path):
    datasets = {"visits": {"path": str(data_path), "label": ["patient", "visit"], "entity": "patient"}}
    project, _ = build_project(tmp_path, datasets, {"r": {"dataset": "visits", "x": "weight", "y": "pressure"}})
    pages = read_pages(project)
    assert "without patient secret0" in pages
    assert "Furthest above the fit: secret" in pages
    assert not re.findall(f"{OUTLIER_WEIGHT}|{OUTLIER_PRESSURE}", pages)


def test_the_page_omits_the_values_of_an_influential_row(tmp_path):
    case = json.loads((ROOT / "tests/cases/inputs.json").read_bytes())["no-row-values"]
    project = write_cases(tmp_path, {"case": case})
    project.run()
    (value,) = case["omits"]
    assert value in (project.results / "datasets/case.clean.csv").read_text()
    assert value not in (project.results / "report.html").read_text("utf-8")


def test_init_proposes_a_label_without_setting_it(project):
    visits = make_visits()[::3].drop(columns="visit").astype({"weight": str})
    visits["height"] = ["?", *np.linspace(150.5, 190.5, 19).round(1)]
    visits.loc[3, "weight"] = "--"
    project.write("visits.csv", visits.to_csv(index=False))
    project.call_main("init", ".", "--data", "visits.csv", "--y", "pressure")
    config = (project.directory / "config.yaml").read_text("utf-8")
    assert "\n    # label: patient " in config
    assert "\n      - weight\n" in config
    assert "# - height  (left out: visits.csv, row 2, column 'height': '?' is not a number" in config
