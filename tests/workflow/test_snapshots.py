"""Every result file of the model matrix equals its snapshot, and the API gives what the command does.

After an intended change of the results, run this file with FITLINE_UPDATE_SNAPSHOTS=1, and review the diff.
"""

import os
import re
import shutil

import pandas as pd
import pytest
from support.model_matrix import MODELS, make_tables, write_matrix
from support.paths import ROOT
from support.projects import Project
from support.snapshots import ABSOLUTE_TOLERANCE, GRAY_LEVEL_TOLERANCE, find_first_difference, read_snapshot

from fitline import fit

pytestmark = pytest.mark.xdist_group("snapshots")

SNAPSHOT_DIRECTORY = ROOT / "tests/snapshots"


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = write_matrix(Project(tmp_path_factory.mktemp("matrix")))
    project.run()
    return project


def write_snapshot(texts):
    shutil.rmtree(SNAPSHOT_DIRECTORY)
    for name, text in texts.items():
        path = SNAPSHOT_DIRECTORY / f"{name}.snap"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def test_every_result_file_equals_its_snapshot(built_project):
    actual = read_snapshot(built_project.results)
    if "FITLINE_UPDATE_SNAPSHOTS" in os.environ:
        write_snapshot(actual)
    expected = {
        path.relative_to(SNAPSHOT_DIRECTORY).with_suffix("").as_posix(): path.read_text("utf-8")
        for path in SNAPSHOT_DIRECTORY.rglob("*.snap")
    }
    assert actual.keys() == expected.keys()
    differences = {
        name: find_first_difference(
            text, expected[name], GRAY_LEVEL_TOLERANCE if name.endswith(".png") else ABSOLUTE_TOLERANCE
        )
        for name, text in actual.items()
    }
    assert not {name: difference for name, difference in differences.items() if difference}


@pytest.mark.parametrize(
    ("actual", "is_different"),
    [("x is −1.00000001\n", False), ("x is −1.0001\n", True), ("y is −1\n", True), ("x is −1\nmore\n", True)],
)
def test_the_comparison_allows_only_rounding(actual, is_different):
    assert bool(find_first_difference(actual, "x is -1\n")) == is_different


@pytest.mark.parametrize("name", MODELS)
def test_the_api_gives_the_results_of_the_command(built_project, name):
    table_name, dataset_keys, regression_keys = MODELS[name]
    result = fit(make_tables()[table_name], **dataset_keys, **regression_keys)
    assert result.answer in built_project.report.replace("\\", "")
    directory = built_project.results / "regressions" / name
    assert result.figures.keys() == {path.stem for path in directory.glob("*.png")}
    for path in directory.glob("*.csv"):
        # A file's row numbers count its header.
        actual = re.sub(
            r"row (\d+)", lambda match: f"row {int(match[1]) + 1}", getattr(result, path.stem).to_csv(index=False)
        )
        difference = find_first_difference(actual, pd.read_csv(path).to_csv(index=False))
        assert difference is None, path.name
