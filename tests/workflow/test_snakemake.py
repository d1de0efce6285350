"""Tests of Snakemake's standard options, modules and cluster execution on fitline's workflow."""

import base64
import csv
import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from support.paths import extract_code_blocks
from support.projects import LINE, REPORTING, SIMPLE, Project, list_differing_files, list_regression_jobs
from support.tables import make_sample_frame

TWO_REGRESSIONS = SIMPLE["regressions"] | {"other": {"dataset": "d", "x": "z", "y": "y"}}


def read_detailed_summary(project):
    """Return the rows of `snakemake --detailed-summary`, by output file."""
    lines = project.run_snakemake("--detailed-summary").splitlines()
    return {row["output_file"]: row for row in csv.DictReader((line for line in lines if "\t" in line), delimiter="\t")}


def test_the_graphs_and_a_dry_run_show_the_stages_and_change_nothing(project):
    before = project.configure().take_snapshot()
    plan = project.run_snakemake("-n")
    assert "input: d.csv" in plan and "results/report.html" in plan
    assert "regression: r" in project.run_snakemake("--dag")
    graph = project.run_snakemake("--rulegraph")
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(names[first], names[second]) for first, second in re.findall(r"(\d+) -> (\d+)", graph)}
    for fit in ("ols", "descent"):
        chain = ["ingest", "clean", "design", fit, "crosscheck", "interpret", "plot", "report", "publish", "check"]
        assert set(itertools.pairwise(chain)) <= edges
    assert not {("ols", "descent"), ("descent", "ols")} & edges
    assert project.take_snapshot() == before


def test_until_stops_at_the_cleaned_table_and_fails_if_that_does(project):
    assert project.configure().run_and_list_jobs("--until", "clean") == {"ingest/d/0", "clean/d"}
    assert not project.results.exists()
    project.configure(datasets={"d": {"path": "d.csv", "filter": "x > 99"}})
    assert "none of the 7 rows passes" in project.run_snakemake("--no-hooks", "--until", "clean", expect=1)


def test_any_result_can_be_the_target(project):
    project.configure().run_snakemake("results/regressions/r/fit.png")
    assert (project.results / "regressions/r/fit.png").stat().st_size > 1000
    assert "nothing in the config makes" in project.run_snakemake("results/regressions/s/fit.png", expect=2)
    project.run_snakemake("results/report.md")
    first = project.read_result_files()
    assert set(first) == {".files.json", *json.loads(first[".files.json"])}
    project.configure(regressions={"s": TWO_REGRESSIONS["r"]}).run_snakemake("results/regressions/s/fit.png")
    assert first.keys() < project.read_result_files().keys()
    project.run()
    assert [path.name for path in (project.results / "regressions").iterdir()] == ["s"]


def test_touch_never_keeps_a_failure(project):
    project.configure(regressions={"r": TWO_REGRESSIONS["r"] | {"filter": "x > 99"}}).run(expect=1)
    assert "rule design" in project.run_snakemake("-n")
    project.run_snakemake("--touch", expect=2)
    project.configure().run()
    assert project.read_model_json("r")["n"] == 7


def test_no_option_marks_a_stale_fit_as_up_to_date(project):
    project.configure().run()
    project.configure(regressions={"r": TWO_REGRESSIONS["other"]})
    assert "may be stale" in project.run("--until", "clean")
    for option in ("--touch", "--allowed-rules=report", "--consider-ancient=design=settings", "--trust-io-cache"):
        assert option.partition("=")[0] in project.run(option, expect=2)
    # With no cache set up, the job fails outside its body, and Snakemake records its inputs all the same.
    with project.start(sys.executable, "-m", "fitline", "run", ".", "--cache", "design") as failing:
        failing.communicate()
    assert failing.returncode == 1
    project.run()
    assert list(project.read_table("r").term) == ["Intercept", "z"]


def test_summary_forcerun_touch_and_delete_all_output_cover_data_and_results(project):
    project.configure(regressions=TWO_REGRESSIONS).run()
    built = project.read_result_files()
    rows = read_detailed_summary(project)
    assert {name for name in rows if name.startswith("results/")} == {f"results/{name}" for name in built}
    assert {(row["status"], row["plan"]) for row in rows.values()} == {("ok", "no update")}
    assert rows[".fitline/datasets/d/part0"]["input-file(s)"] == ".fitline/settings/ingest/d/0/settings.json,d.csv"
    assert "Nothing to be done" in project.run_snakemake()
    rerun_jobs = {
        job for name in TWO_REGRESSIONS for job in list_regression_jobs(name, "ols") if not job.startswith("descent")
    }
    assert project.run_and_list_jobs("--forcerun", "ols") == rerun_jobs | REPORTING
    assert project.read_result_files() == built

    before = project.configure(
        regressions=TWO_REGRESSIONS | {"other": TWO_REGRESSIONS["other"] | {"errors": "HC1"}}
    ).take_snapshot()
    plans = {name: row["plan"] for name, row in read_detailed_summary(project).items()}
    assert plans["results/regressions/other/coefficients.csv"] == plans["results/report.md"] == "update pending"
    assert plans["results/regressions/r/coefficients.csv"] == "no update"
    plan = project.run_snakemake("-n")
    assert ".fitline/regressions/other/coefficients.csv" in plan and "publish_file" not in plan
    assert project.take_snapshot() == before
    project.configure(regressions=TWO_REGRESSIONS).run_snakemake("--touch")
    assert "Nothing to be done" in project.run_snakemake()
    assert project.read_result_files() == built

    project.write("results/regressions/r/notes.txt", "mine").configure().run_snakemake("--delete-all-output")
    assert (
        project.read_result_files() == {"regressions/r/notes.txt": b"mine"}
        and (project.directory / "d.csv").read_text() == LINE
    )
    project.configure(regressions=TWO_REGRESSIONS).run()
    assert list_differing_files(project.read_result_files(), built) == ["regressions/r/notes.txt"]


def test_a_dry_run_shows_that_an_edited_result_will_be_restored(project):
    project.configure().run()
    assert "Nothing to be done" in project.run("-n")
    before = project.write("results/regressions/r/model.json", "edited").take_snapshot()
    plan = project.run("-n")
    assert set(re.findall(r"(?m)^(?:local)?rule (\w+):", plan)) == {"publish", "check", "all"}
    assert project.take_snapshot() == before
    project.run()
    assert project.read_model_json("r")["n"] == 7


def test_nothing_to_be_done_is_printed_only_when_up_to_date(project):
    assert "Nothing to be done" not in project.configure().run("--quiet", "rules", "progress")
    assert project.run() == "Nothing to be done: the results are up to date.\n"
    assert project.run("--quiet", "all") == ""
    assert "Nothing to be done" not in project.run("no_such_rule", expect=1)
    assert "Nothing to be done" not in project.run("results/regressions/s/fit.png", expect=2)
    # A listing keeps Snakemake's own lines, whether or not it builds the graph.
    assert project.run("--summary").startswith("Building DAG of jobs")
    assert "Congratulations" in project.run("--lint")


def test_snakemakes_own_process_imports_no_heavy_library(project):
    output = project.configure().call(sys.executable, "-X", "importtime", "-m", "fitline", "run", ".")
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", output))
    assert "snakemake" in imported
    assert not imported & {"pandas", "polars", "scipy", "statsmodels", "matplotlib"}


def test_snakemakes_own_report_holds_the_figures_and_tables_with_captions(project):
    project.configure().run()
    assert "Missing metadata" not in project.run_snakemake("--report", "all.html")
    page = (project.directory / "all.html").read_text("utf-8")
    for name in ("regressions/r/fit.png", "regressions/r/coefficients.csv", "datasets/d.clean.csv", "summary.csv"):
        assert base64.b64encode(project.read_result_files()[name]).decode() in page, name
    assert "The data with the fit" in page and "The table after cleaning" in page


def test_a_failure_fails_the_run_without_hooks(project):
    project.configure(regressions={"r": TWO_REGRESSIONS["r"] | {"x": "log(z - 1)"}})
    assert "d.csv, row 3: z is 1" in project.run_snakemake("--no-hooks", expect=1)
    assert "**Failed.**" in project.report


def test_a_failure_fails_the_run_without_the_profile(project):
    # Without the profile each job starts an interpreter, so the jobs before the failing `interpret` are built first.
    regression = TWO_REGRESSIONS["r"] | {"x": "log(x)"}
    project.configure(regressions={"r": regression | {"predict": [{"x": 1}]}}).run()
    project.configure(regressions={"r": regression | {"predict": [{"x": -1}]}})
    assert "undefined" in project.run_snakemake("--workflow-profile", "none", "--cores", "2", expect=1)
    assert "**Failed.**" in project.report


def test_without_the_profile_the_results_are_the_same(project, tmp_path):
    project.configure().run_snakemake("--workflow-profile", "none", "--cores", "2")
    assert "Nothing to be done" in project.run_snakemake("--workflow-profile", "none", "--cores", "2")
    default_project = Project(tmp_path / "usual").configure()
    default_project.run()
    assert project.read_result_files() == default_project.read_result_files()


def test_the_documented_module_makes_a_dataset_and_reads_a_result(project):
    (snakefile,) = extract_code_blocks("docs/workflow.md", "python")
    (config,) = extract_code_blocks("docs/workflow.md", "yaml")
    note = '\n\nrule note:\n    output: "results/{name}.txt"\n    shell: "echo mine > {output}"\n'
    project.write("Snakefile", snakefile + note).write("config.yaml", config)
    command = shlex.split(extract_code_blocks("docs/workflow.md", "sh")[0])
    for slope in (2, 3):
        project.write("raw/sales.txt", "".join(f"{x} {slope * x + x % 2}\n" for x in range(7)))
        project.run_module(*command)
        assert float((project.results / "slope.txt").read_text()) == pytest.approx(slope)
        assert project.read_table("sales").estimate[1] == pytest.approx(slope)
    project.run_module(*command, "results/note.txt")
    assert "OLS Regression Results" in (project.results / "regressions/sales/statsmodels.txt").read_text()
    project.write("raw/sales.txt", "1 one\n2 two\n")
    assert "holds text" in project.run_module(*command, expect=1)


def test_a_modules_config_is_read_as_it_was_written(project):
    project.write("d.csv", LINE.replace("x,z,y", "no,on,y")).write(
        "all.yaml",
        "fitline:\n  title: Theirs\n  datasets: {d: {path: d.csv, names: {no: 010}}}\n  regressions:\n"
        "    r: {dataset: d, x: [no, on], y: y, intercept: false, descent: {learning_rate: 1e-3}}\n",
    )
    project.write(
        "Snakefile",
        'import fitline\nconfigfile: "all.yaml"\nmodule fits:\n    snakefile: fitline.SNAKEFILE\n'
        '    config: config["fitline"] | {"title": "Mine"}\nuse rule * from fits\n',
    )
    project.run_module("snakemake", "--cores", "1", "--force-use-threads")
    assert list(project.read_table("r").term) == ["no", "on"]
    assert project.read_model_json("r")["descent"]["learning_rate"] == 0.001
    assert project.report.startswith("# Mine") and "| 010 |" in project.report


def test_one_core_uses_one_thread_and_the_fork_server_is_single_threaded(project):
    project.write("d.csv", make_sample_frame(250_000).to_csv(index=False)).configure().set_startup_code(
        "import os, sys\n"
        "def record(text):\n"
        "    with open('threads', 'a') as file: print(text, file=file)\n"
        "def watch(event, details):\n"
        "    if event == 'os.fork': record(('fork_server', len(os.listdir('/proc/self/task'))))\n"
        "    if event == 'open' and str(details[0]).endswith('.f8'):\n"
        "        record(('polars', sys.modules['polars'].thread_pool_size()))\n"
        "        record(('helpers', sum('Pool' in thread.name for thread in sys.modules['threading'].enumerate())))\n"
        "if 'fitline.workflow.fork_server' in sys.orig_argv: sys.addaudithook(watch)\n"
    )
    if not Path("/proc/self/task").exists():
        pytest.skip("threads are counted in /proc")
    # Like pyarrow, it starts a thread when pandas imports it.
    project.write(
        "site/pyarrow.py",
        "import threading, time\nthreading.Thread(target=time.sleep, args=[9], daemon=True).start()\nraise ImportError",
    )
    project.run("-j", "1")
    assert set((project.directory / "threads").read_text().splitlines()) == {
        "('fork_server', 1)",
        "('polars', 1)",
        "('helpers', 0)",
    }


def test_another_configfile_replaces_config_yaml_and_has_its_own_paths(project):
    project.configure().write("sub/e.csv", LINE)
    project.write(
        "sub/other.yaml",
        "datasets: {e: {path: e.csv}}\nregressions:\n  mine: {dataset: e, x: x, y: y, descent: {learning_rate: 1e-2}}",
    )
    project.run_snakemake("--configfile", "sub/other.yaml", "--config", "title=Mine")
    assert [path.name for path in (project.results / "regressions").iterdir()] == ["mine"]
    assert project.report.startswith("# Mine") and project.read_model_json("mine")["descent"]["learning_rate"] == 0.01


def test_partitions_in_separate_processes_give_the_local_result(tmp_path):
    frame = make_sample_frame(150_000)  # more than one batch, so that each partition has its own
    regression = {"dataset": "d", "x": ["x", "g"], "y": "y", "weights": "w", "errors": {"cluster": "site"}}
    local, cluster, unpartitioned = (Project(tmp_path / name) for name in ("local", "cluster", "whole"))
    for project in (local, cluster, unpartitioned):
        # The second file has a level that the first lacks.
        project.write("d1.csv", frame.query("g != 'c'").to_csv(index=False)).write(
            "d2.csv", frame.query("g == 'c'").to_csv(index=False)
        )
        project.write("config.yaml", {"datasets": {"d": {"path": "d?.csv"}}, "regressions": {"r": regression}})
        if project is not unpartitioned:
            project.set_startup_code("import fitline.data.sources.files as files\nfiles.PARTITION_BYTES = 1")
    assert {"ingest/d/0", "ingest/d/1", "design_part/r/0", "design_part/r/1"} <= local.run_and_list_jobs()
    unpartitioned.run()
    assert not list_differing_files(local.read_result_files(), unpartitioned.read_result_files())

    # Snakemake shortens its ten-second polling interval when CI is true.
    cluster.environment["CI"] = "true"
    cluster.write("submit.sh", 'echo "$1" >> submitted\nsh "$1" >> jobs.log 2>&1 &\necho $!\n')
    executor = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", "sh submit.sh", "--jobs", "2"]
    cluster.call(sys.executable, "-m", "fitline", "run", ".", *executor, "--seconds-between-status-checks", "1")
    assert len((cluster.directory / "submitted").read_text().splitlines()) == 13
    assert not list_differing_files(cluster.read_result_files(), local.read_result_files())


def test_ingest_reruns_only_when_the_referenced_on_demand_columns_change(project):
    project.set_startup_code(
        "import fitline.limits; fitline.limits.MAX_COEFFICIENTS = 100"
    )  # so that the first block has more
    frame = make_sample_frame(12_000)
    notes = {f"note{index}": [f"said {row}" for row in range(len(frame))] for index in range(4)}
    project.write("d.csv", frame.assign(**notes, plot=[f"plot {row // 2}" for row in range(len(frame))]).to_csv())

    def build_with_terms(*terms, **keys):
        regression = {"dataset": "d", "x": list(terms), "y": "y", **keys}
        return project.configure(regressions={"r": regression}).run_and_list_jobs()

    assert "ingest/d/0" in build_with_terms("x")
    assert "ingest/d/0" not in build_with_terms("x", "z", "g")
    assert "ingest/d/0" in build_with_terms("x", absorb="plot")
    assert project.read_model_json("r")["n"] == len(frame)
    assert "ingest/d/0" not in build_with_terms("z", absorb="plot")
    assert "ingest/d/0" in build_with_terms("z")
