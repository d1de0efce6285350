"""Run cases in the format of tests/cases/inputs.json through the command."""

import json
import shutil

import pytest

from fitline.cli.main import main
from support.paths import ROOT
from support.projects import Project

CASE_FILES = ROOT / "tests/cases/files"


def write_cases(directory, cases):
    """Return a project with one regression for each of `cases`, by name.

    A case may have `files`, with the text or bytes of each. Its other files are copied from tests/cases/files.
    """
    project = Project(directory)
    datasets = {}
    regressions = {}
    for name, case in cases.items():
        case_directory = project.directory / name
        case_directory.mkdir()
        for file, content in case.get("files", {}).items():
            (case_directory / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = dict(case["dataset"])
        if "join" in dataset:
            dataset["join"] = dataset["join"] | {"dataset": f"{name}-other"}
        named_datasets = {name: dataset} | {f"{name}-{key}": other for key, other in case.get("others", {}).items()}
        for dataset_name, settings in named_datasets.items():
            for path in [] if "files" in case else CASE_FILES.glob(settings["path"]):
                shutil.copy(path, case_directory)
            datasets[dataset_name] = settings | {"path": f"{name}/{settings['path']}"}
        regressions[name] = case["regression"] | {"dataset": name}
    return project.write("config.yaml", json.dumps({"datasets": datasets, "regressions": regressions}))


def check_refused_case(directory, case, capsys):
    """Return what `fitline check` prints for a case that it must refuse."""
    assert main(["check", str(write_cases(directory, {"case": case}).directory)]) != 0
    output = capsys.readouterr()
    return (output.out + output.err).partition("fitline: ")[2]


def assert_case_results(results, name, case):
    coefficients = results.get_table(name)
    slopes = coefficients[coefficients.term != "Intercept"]
    actual = {"estimate": slopes.estimate.iloc[0], "n": results.records[name].n}
    if "effect" in case:
        actual["effect"] = results.get_table(name, "effects").estimate[0]
    for key in actual.keys() & case.keys():
        assert actual[key] == pytest.approx(case[key], rel=case.get("within", 1e-6)), key
    assert slopes.term.tolist() == case.get("terms", slopes.term.tolist())
