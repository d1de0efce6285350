"""Tests of builds under interruptions, failures, full disks and invalid input."""

import gzip
import hashlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest
from support.projects import LINE, SIMPLE, Project, list_differing_files, wait_until

REGRESSION = SIMPLE["regressions"]["r"]
RUN_COMMAND = (sys.executable, "-m", "fitline", "run", ".")
# Suspends a process when it opens the file PAUSE_AT for writing, and writes its PID to the file `paused`.
PAUSE_HOOK_SOURCE = """
import os, sys, time
def pause(event, details):
    if event == "open" and str(details[0]).endswith(os.environ.get("PAUSE_AT", "\\0")) and "w" in str(details[1]):
        with open("pausing", "w") as note:
            note.write(str(os.getpid()))
        os.rename("pausing", "paused")
        time.sleep(120)
sys.addaudithook(pause)
"""


def start_paused_run(project, file):
    """Start `fitline run`, and return its process once the build is suspended at writing `file`."""
    project.set_startup_code(PAUSE_HOOK_SOURCE)
    project.environment["PAUSE_AT"] = file
    process = project.start(*RUN_COMMAND, start_new_session=True)
    del project.environment["PAUSE_AT"]
    project.clear_startup_code()
    wait_until(lambda: (project.directory / "paused").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()[0]
    return process


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def reference_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished")).configure()
    project.run()
    return project


@pytest.mark.xdist_group("interruptions")
@pytest.mark.parametrize(
    ("interruption", "file"),
    [("ctrl-c", "table.pickle"), ("kill", "fit.png"), ("kill", ".partial"), ("worker", "fit.png")],
)
def test_a_run_holds_the_lock_and_recovers_from_an_interruption(project, reference_project, interruption, file):
    with start_paused_run(project.configure(), file) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        if interruption == "ctrl-c":
            assert "another run is building" in project.run_snakemake(expect=3)
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(
                process.pid if interruption == "kill" else int((project.directory / "paused").read_text()),
                signal.SIGKILL,
            )
        output = process.communicate(timeout=60)[0]
    assert process.returncode == {"ctrl-c": 130, "kill": -9, "worker": 1}[interruption], output
    assert "Traceback" not in output
    wait_until(lambda: all(map(has_exited, children)))
    if interruption == "worker":
        assert "ended without a result" in output and "**Failed: r.**" in project.report
    else:
        expected_files = reference_project.read_result_files()
        assert all(content == expected_files[name] for name, content in project.read_result_files().items())
    project.run()
    assert not list_differing_files(project.read_result_files(), reference_project.read_result_files())


@pytest.mark.xdist_group("interruptions")
def test_a_killed_jobs_outputs_are_discarded_without_snakemake_metadata(project, reference_project):
    with start_paused_run(project.configure(), "table.pickle") as process:
        os.killpg(process.pid, signal.SIGKILL)
    shutil.rmtree(project.directory / ".snakemake")
    project.run()
    assert not list_differing_files(project.read_result_files(), reference_project.read_result_files())


def test_a_wrong_coefficient_fails_the_run_and_is_reported(project):
    project.configure().set_startup_code(
        "import sys\n"
        "if 'fitline.workflow.fork_server' in sys.orig_argv:\n"
        "    import dataclasses, fitline.models.estimation.solvers as module\n"
        "    original = module.refine_solution\n"
        "    module.refine_solution = lambda *a: dataclasses.replace(s := original(*a), "
        "coefficients=s.coefficients * 1.000001)\n"
    )
    assert "cross-check FAILED on coefficients" in project.run_snakemake(expect=1)
    assert not project.read_model_json("r")["check"]["passed"]
    assert "The cross-check failed for r" in project.report and "| FAILED |" in project.report


def test_one_failing_regression_does_not_stop_the_others_and_keeps_failing(project):
    project.configure(regressions={"bad": REGRESSION | {"x": "log(z - 1)"}, "r": REGRESSION})
    for _ in range(2):
        assert "d.csv, row 3: z is 1" in project.run(expect=1)
    assert project.read_model_json("r")["check"]["passed"]
    assert "## bad\n\n> **Failed.** regressions.bad: the data could not be read" in project.report


def test_a_config_error_keeps_the_previous_report(project):
    project.configure().run()
    original_files = project.read_result_files()
    output = project.configure(regressions={"r": REGRESSION | {"y": "yy"}}).run(expect=2)
    assert "config.yaml:8: regressions.r.y: unknown column 'yy'. Did you mean 'y'?" in output
    output = project.configure(regressions={"r": REGRESSION | {"wieghts": "z"}}).run_snakemake(expect=2)
    assert output.splitlines()[-1].endswith("regressions.r.wieghts: unknown key 'wieghts'. Did you mean 'weights'?")
    output = project.configure(datasets={"d": {"path": "dd.csv"}}).run_snakemake(expect=2)
    assert "no file matches dd.csv" in output and "The last report was left as it is" in output
    project.run("--no-hooks", expect=2)
    assert not list_differing_files(project.read_result_files(), original_files)


def test_a_file_that_is_swapped_while_it_is_read_gives_no_fit(project):
    project.configure().run()
    original_files = project.read_result_files()
    project.write("d.csv", LINE).write("next.csv", LINE.replace("2.1", "9.1")).set_startup_code(
        "import os, sys\n"
        "def swap(event, details):\n"
        "    if event == 'open' and str(details[0]).endswith('.f8') and os.path.exists('next.csv'):\n"
        "        os.replace('next.csv', 'd.csv')\n"
        "sys.addaudithook(swap)\n"
    )
    assert "d.csv changed while it was being read" in project.run(expect=1)
    assert project.read_result_files() == original_files
    project.clear_startup_code()
    project.run()
    assert project.read_table("r", "observations").observed[0] == 9.1


@pytest.mark.parametrize("name", ["report.md", "regressions/r/fit.png"])
def test_a_file_that_fitline_did_not_write_is_never_replaced(project, name):
    project.configure().write(f"results/{name}", "mine")
    assert f"results/{name} was not written by fitline" in project.run(expect=2)
    assert project.read_result_files() == {name: b"mine"}


@pytest.mark.parametrize(("mount", "message"), [("size=48k", "No space left"), ("ro", "Read-only file system")])
def test_the_error_names_a_full_or_read_only_directory(project, mount, message):
    project.configure().results.mkdir()
    unshare_command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o {mount} none results && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare_command, "true"], cwd=project.directory, capture_output=True).returncode
    ):
        pytest.skip("a private tmpfs cannot be mounted here")
    output = project.call(*unshare_command, *RUN_COMMAND, expect=1)
    assert message in output and "cannot use results/" in output


def test_a_full_disk_leaves_results_intact_and_the_next_run_succeeds(project, reference_project):
    project.configure(regressions={"r": REGRESSION | {"x": "z"}}).run()
    original_files = project.read_result_files()
    project.configure().set_startup_code(
        "import shutil\n"
        "def copy_half(source, target, original=shutil.copyfile, **options):\n"
        "    if not str(source).endswith('figures/fit.png'): return original(source, target, **options)\n"
        "    open(target, 'w').write('half')\n"
        "    raise OSError(28, 'No space left on device')\n"
        "shutil.copyfile = copy_half\n"
    )
    assert "cannot use results/regressions/r/fit.png: No space left" in project.run(expect=1)
    assert all(
        content in (original_files.get(name), reference_project.read_result_files()[name])
        for name, content in project.read_result_files().items()
    )
    assert project.read_result_files()["report.md"] == original_files["report.md"]
    project.clear_startup_code()
    project.run()
    assert project.read_result_files() == reference_project.read_result_files()


def test_an_optional_download_is_retried_by_the_next_run_and_no_credential_leaks(project, server):
    remote = {
        "url": server.make_url("e.csv?key=SECRET", "me:SECRET@"),
        "sha256": hashlib.sha256(LINE.encode()).hexdigest(),
    }
    regressions = {"r": REGRESSION, "far": REGRESSION | {"dataset": "e"}}

    def configure(**dataset_keys):
        return project.configure(datasets=SIMPLE["datasets"] | {"e": remote | dataset_keys}, regressions=regressions)

    outputs = [configure().run(expect=1), configure(optional=True).run()]
    assert "Not run: far" in outputs[1] and "`mirrors`" in outputs[1]
    assert project.report.split("\n\n")[1].startswith("> **Not run: far.**")
    server.replies = [b"<html>Sign in</html>"]
    outputs.append(project.run(expect=1))
    assert "wrong checksum" in outputs[-1]
    server.replies = [503, ("cut", LINE.encode()), LINE.encode()]
    outputs.append(project.run())
    assert project.read_model_json("far")["n"] == 7 and "Not run" not in project.report
    assert server.requests[-1] == ("/e.csv?key=SECRET", "Basic bWU6U0VDUkVU")
    written = [
        path.read_bytes() for path in project.directory.rglob("*") if path.is_file() and path.name != "config.yaml"
    ]
    assert not any(b"SECRET" in content for content in [*written, *map(str.encode, outputs)])


def test_data_in_the_results_directory_is_rejected_and_unchanged(project):
    project.write("results/datasets/d.csv", LINE).configure(datasets={"d": {"path": "results/datasets/d.csv"}})
    assert "may overwrite it" in project.run(expect=2)
    assert project.read_result_files() == {"datasets/d.csv": LINE.encode()}


def test_resource_exhausting_input_is_rejected_within_memory_and_cpu_limits(project):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    (project.directory / "bomb.gz").write_bytes(gzip.compress(b"x,y\n") + gzip.compress(b"1,2\n" * 2_500_000) * 1000)
    datasets = SIMPLE["datasets"] | {"bomb": {"path": "bomb.gz"}}
    regressions = {
        "power": REGRESSION | {"x": "x * 9**9**9"},
        "deep": REGRESSION | {"x": "(" * 9999 + "x" + ")" * 9999},
    }
    output = project.configure(datasets=datasets, regressions=regressions).run(expect=2, preexec_fn=set_resource_limits)
    assert all(fragment in output for fragment in ("expands to more than", "not a finite number", "levels deep"))


def test_a_deleted_league_download_is_fetched_again(project, server):
    header = "Div,Date,HomeTeam,AwayTeam,FTHG,FTAG\n"
    games = [f"E0,0{day}/09/20,{a},{b},{day},{{}}\n" for day, (a, b) in enumerate(itertools.permutations("ABC", 2), 1)]
    league = {"url": server.make_url("{season}/E0.csv"), "league": {"seasons": {"from": 2020, "to": 2020}}}
    project.configure(datasets={"d": league}, regressions={"r": REGRESSION | {"x": "goals_for", "y": "points"}})
    for goals in (0, 3):
        server.replies = [(header + "".join(game.format(goals) for game in games)).encode()]
        project.run()
        assert pd.read_csv(project.results / "datasets/d.csv").goals_for.sum() == 21 + 6 * goals
        assert project.run_and_list_jobs() == set()
        shutil.rmtree(project.directory / "data/downloads")


@pytest.mark.parametrize(
    ("content", "exit_code"), [("KEY=SECRET\nOTHER=SECRET\n", 2), ("SECRET,SECRET2\n1,2\n3,4,SECRET\n", 1)]
)
def test_a_non_tabular_file_is_not_quoted_in_the_results(project, content, exit_code):
    project.write("d.csv", content).configure(regressions={"r": {"dataset": "d", "formula": "y ~ ."}})
    assert project.run(expect=exit_code) and "Failed" in project.report
    assert not [name for name, written in project.read_result_files().items() if b"SECRET" in written]


def test_a_glob_may_have_more_files_than_can_be_open(project):
    for number in range(300):
        project.write(f"part{number}.csv", f"x,y\n{number},{2 * number + 1}\n{number + 0.5},{2 * number}\n")
    project.set_startup_code("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    project.configure(datasets={"d": {"path": "part*.csv"}}).run()
    assert project.read_model_json("r")["n"] == 600
