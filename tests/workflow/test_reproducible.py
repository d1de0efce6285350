"""Tests that builds are deterministic, and that incremental builds rerun exactly the affected jobs."""

import copy
import io
import json
import os
import random
import shutil
import time

import pandas as pd
import pytest
from support.paths import ROOT
from support.projects import LINE, REPORTING, SIMPLE, Project, list_differing_files, list_regression_jobs
from support.tables import make_sample_frame


def make_regression(x, **extra_keys):
    return {"dataset": "d", "x": x, "y": "y", **extra_keys}


def test_results_do_not_depend_on_directory_or_core_count(tmp_path):
    regressions = {
        "wide": make_regression(["x", "z", "g"], errors="HC3", validate={"folds": 3}, weights="w"),
        "line": make_regression("x", filter="site == 1 and z > 2"),
    }
    # Large enough for several blocks, threads and a sampled cross-check.
    content = make_sample_frame(300_000).to_csv(index=False)
    builds = []
    for name, cores in (("one", 1), ("två med space", 2)):
        project = Project(tmp_path / name, cold_start=True).write("d.csv", content).configure(regressions=regressions)
        project.run("--cores", cores)
        builds.append(project.read_result_files())
    assert not list_differing_files(*builds)
    assert "regressions/wide/observations.csv" not in builds[0]
    assert "A sample of" in project.report


def test_only_affected_jobs_are_rerun(project):
    regressions = {"a": make_regression("x"), "b": make_regression("x")}
    project.configure(regressions=regressions).run()
    project.write("config.yaml", "# A comment moves every line.\n" + (project.directory / "config.yaml").read_text())
    assert project.run_and_list_jobs() == set()

    def rebuild_with(dataset=None, **changes):
        """Apply `dataset` and `changes` to the config, build, and return the jobs run besides reporting."""
        regressions["b"] |= changes
        data.update(dataset or {})
        return project.configure(datasets={"d": data}, regressions=regressions).run_and_list_jobs() - REPORTING

    data = {"path": "d.csv"}
    assert rebuild_with(x="z") == list_regression_jobs("b") | {"describe/d"}
    assert rebuild_with(descent={"learning_rate": 0.01}) == list_regression_jobs("b", "descent")
    assert rebuild_with({"credit": "A source"}, question="Why?") == set()
    assert "A source" in project.report and "Why?" in project.report
    assert rebuild_with({"names": {"y": "height"}}) == {"describe/d", "plot/a", "plot/b"}

    expected_files = project.read_result_files()
    for corrupt_results in (
        (project.results / "regressions/a/fit.png").unlink,
        (project.results / ".files.json").unlink,
        lambda: project.write("results/regressions/a/model.json", "edited"),
        lambda: project.write("results/report.md", "edited"),
        lambda: shutil.rmtree(project.results),
    ):
        corrupt_results()
        assert rebuild_with() == set() and project.read_result_files() == expected_files
    assert project.run_and_list_jobs() == set()

    del regressions["b"]
    project.write("results/regressions/b/notes.txt", "mine").configure(datasets={"d": data}, regressions=regressions)
    assert project.run_and_list_jobs() == REPORTING | {"describe/d"}
    assert (project.results / "regressions/a/fit.png").exists()
    assert [path.name for path in (project.results / "regressions/b").iterdir()] == ["notes.txt"]
    assert "regression-b" not in project.report


def test_a_software_change_reruns_the_steps_that_depend_on_it(project):
    site = project.directory / "site"
    shutil.copytree(ROOT / "src/fitline", site / "fitline")
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, site / "fitline/bundled" / name)
    shutil.copy(ROOT / "Snakefile", site / "fitline/bundled")
    project.configure().environment["PYTHONPATH"] = str(site)
    all_jobs = project.run_and_list_jobs()

    def rebuild_after_editing(file, line=""):
        """Append `line` to the source `file`, build, and return the jobs run besides reporting."""
        with (site / "fitline" / file).open("a") as source:
            source.write(f"{line}\n")
        return project.run_and_list_jobs() - REPORTING

    assert rebuild_after_editing("reporting/renderers/report.css") == set()
    assert b"\n\n</style>" in project.read_result_files()["report.html"]
    project.write("site/fitline/reporting/figures/late.py", "LATE = 1\n")
    lazy_import = "lazy from fitline.reporting.figures.late import LATE"
    assert rebuild_after_editing("reporting/figures/primitives.py", lazy_import) == {"plot/r"}
    assert rebuild_after_editing("reporting/figures/late.py") == {"plot/r"}
    project.write("site/scipy-99.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: scipy\nVersion: 99.0\n")
    assert project.run_and_list_jobs() == all_jobs
    assert rebuild_after_editing("models/covariance/clustered.py") == {"describe/d", *list_regression_jobs("r")}


@pytest.mark.parametrize("directory", [".", "results"])
def test_an_edit_is_detected_when_files_have_future_mtimes(project, directory):
    project.configure().run()
    for path in (project.directory / directory).rglob("*"):
        os.utime(path, (time.time() + 86_400,) * 2)
    assert "dated in the future" in project.run("-n")
    project.configure(regressions={"r": make_regression("z")}).run()
    assert list(project.read_table("r").term) == ["Intercept", "z"]
    assert project.run_and_list_jobs() == set()


def test_an_edit_is_detected_under_small_clock_skew(project):
    project.configure().run()
    project.configure(regressions={"r": make_regression("z")}).set_startup_code(
        "import os, pathlib, sys, time\n"
        "def move_ahead(event, details):\n"
        "    if event == 'open' and str(details[0]) == '.fitline/lock':\n"
        "        soon = time.time() + 1.5\n"
        "        for path in pathlib.Path('.fitline/regressions').rglob('*'): os.utime(path, (soon, soon))\n"
        "sys.addaudithook(move_ahead)\n"
    )
    assert project.run_and_list_jobs() == list_regression_jobs("r") | {"describe/d"} | REPORTING
    assert list(project.read_table("r").term) == ["Intercept", "z"]


@pytest.mark.parametrize(
    "flags", [[], ["--rerun-triggers", "mtime"], ["--persistence-backend", "db"], ["--drop-metadata"]], ids=" ".join
)
def test_an_edit_is_detected_without_snakemake_metadata(project, flags):
    def build(x, ranked):
        regressions = {"r": make_regression(x), "each": {"dataset": "d", "each_x": ranked, "y": "y"}}
        before = project.configure(regressions=regressions).take_snapshot()
        if not flags:
            shutil.rmtree(project.directory / ".snakemake", ignore_errors=True)
        assert "rule design" in project.run("-n", *flags)
        assert project.take_snapshot() == before
        return project.run_and_list_jobs(*flags)

    build("x", ["x", "z", "log(x)"])
    assert build("z", ["x", "z"]) == list_regression_jobs("r") | {"describe/d", "rank/each"} | REPORTING
    assert list(project.read_table("r").term) == ["Intercept", "z"]
    assert list(pd.read_csv(project.results / "rankings/each/ranking.csv").predictor) == ["x", "z"]
    assert project.run_and_list_jobs(*flags) == set()


def test_an_edit_that_one_run_did_not_reach_is_still_pending_for_the_next(project):
    project.configure().run()
    assert project.configure(regressions={"r": make_regression("z")}).run_and_list_jobs("--until", "clean") == set()
    assert "rule design" in project.run("-n")
    assert project.run_and_list_jobs() == list_regression_jobs("r") | {"describe/d"} | REPORTING


def test_a_project_built_by_the_first_release_rebuilds_and_verifies(project):
    shutil.copytree(ROOT / "tests/version_1", project.directory, dirs_exist_ok=True)
    old = project.read_result_files()
    project.run()
    assert "identical" in project.run_fitline("verify")
    new = project.read_result_files()
    assert old.keys() <= new.keys()
    for name in old:
        if name.endswith(".csv"):
            before, after = (pd.read_csv(io.BytesIO(files[name])) for files in (old, new))
            if "vif" in before and (levels := before["term"].str.startswith("soil[")).any():
                # A category now has one generalised VIF, which with two terms is that of the other term.
                before.loc[levels, "vif"] = before.loc[before["term"] == "rain", "vif"].iloc[-1]
            pd.testing.assert_frame_equal(after[before.columns], before, rtol=1e-9)
        elif name.endswith(".json") and name != ".files.json":
            assert collect_key_paths(json.loads(old[name])) <= collect_key_paths(json.loads(new[name])), name
    cleaned = pd.read_csv(project.results / "datasets/plots.clean.csv")
    pd.testing.assert_frame_equal(
        cleaned, pd.read_csv(project.directory / "plots.csv").query("rain > 21").reset_index(drop=True)
    )


def collect_key_paths(value, key_path=()):
    """Return the path of every key in the JSON `value`, ignoring list indices and the key `libraries`."""
    if isinstance(value, list):
        return {key for item in value for key in collect_key_paths(item, key_path)}
    entries = value.items() if isinstance(value, dict) else ()
    return {key_path} | {
        path for key, item in entries if key != "libraries" for path in collect_key_paths(item, (*key_path, key))
    }


def test_after_any_edits_the_incremental_build_equals_a_clean_one(tmp_path):
    rng = random.Random(7)
    project = Project(tmp_path / "edited")
    config = copy.deepcopy(SIMPLE) | {"datasets": {"d": {"path": "in/*.csv"}}}
    project.write("in/0.csv", LINE).write("in/1.csv", LINE)
    fits = config["regressions"]

    def choose_data_file():
        return rng.choice(sorted((project.directory / "in").iterdir()))

    def replace_with_an_older_file_of_the_same_size():
        path = choose_data_file()
        before = path.stat()
        path.write_text(path.read_text().replace("1,3,", f"1,{rng.randint(4, 9)},"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns - 10**12))

    edits = [
        replace_with_an_older_file_of_the_same_size,
        lambda: project.write("in/2.csv", LINE.replace("2.1", "2.9")),
        lambda: choose_data_file().unlink(),
        lambda: fits.update(added=make_regression(["x", "z"], predict=[{"x": 1, "z": 2}])),
        lambda: fits.update(renamed=fits.pop(rng.choice(sorted(fits)))),
        lambda: fits.update({rng.choice(sorted(fits)): make_regression("z", errors="HC1")}),
        lambda: config["datasets"]["d"].update(filter="x < 7", names={"y": "height"}),
        lambda: config.update(title="Changed"),
    ]
    rng.shuffle(edits)
    project.write("config.yaml", config).run()
    for step in range(0, len(edits), 4):
        for edit in edits[step : step + 4]:
            edit()
        project.write("config.yaml", config).run()
        clean = Project(tmp_path / f"clean{step}").write("config.yaml", config)
        shutil.copytree(project.directory / "in", clean.directory / "in")
        clean.run()
        assert not list_differing_files(project.read_result_files(), clean.read_result_files())


def test_verify_detects_changed_data(project):
    project.configure().run()
    assert "identical" in project.run_fitline("verify")
    saved = project.read_result_files()
    output = project.write("d.csv", LINE.replace("13.7", "13.8")).run_fitline("verify", expect=1)
    assert output.startswith("The results are different") and "provenance.json: inputs.d.d.csv" in output
    assert not list_differing_files(project.read_result_files(), saved)
