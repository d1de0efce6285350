"""Tests of `fitline run --watch`."""

import fcntl
import os
import signal
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest
from support.projects import LINE, SIMPLE, Project, list_differing_files, wait_until


def make_config(x):
    return SIMPLE | {"regressions": {"r": {"dataset": "d", "x": x, "y": "y"}}}


@contextmanager
def start_watch(project, *options):
    """Yield the watch process, and a function that waits for the end of a build and returns what it printed."""
    with project.start(sys.executable, "-m", "fitline", "run", "--watch", *options, start_new_session=True) as process:
        kill_timer = threading.Timer(200, os.killpg, [process.pid, signal.SIGKILL])
        kill_timer.start()

        def wait_for_build():
            lines = []
            for line in process.stdout:
                if line.startswith("Watching"):
                    assert "Traceback" not in "".join(lines)
                    return "".join(lines)
                lines.append(line)
            raise AssertionError("".join(lines))

        try:
            yield process, wait_for_build
        finally:
            kill_timer.cancel()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def find_fork_server(process):
    """Return the child of `process` that forks the workers. The other child watches the files."""
    (fork_server,) = (child for child in psutil.Process(process.pid).children() if "-P" in child.cmdline())
    return fork_server


def test_edits_are_built_and_equal_a_cold_build(project, tmp_path_factory):
    project.configure()
    with start_watch(project) as (process, wait_for_build):
        assert "1 fitted" in wait_for_build()
        original_files = project.read_result_files()

        project.write("config.yaml", "regressions: [")
        assert "config.yaml" in wait_for_build()
        project.write("config.yaml", make_config("nothing"))
        assert "nothing" in wait_for_build()
        assert project.read_result_files() == original_files

        project.write("saved.tmp", make_config("z"))
        (project.directory / "saved.tmp").replace(project.directory / "config.yaml")
        wait_for_build()
        assert list(project.read_table("r").term) == ["Intercept", "z"]

        find_fork_server(process).kill()
        project.write("d.csv", LINE + "8,3,16.5\n")
        wait_for_build()
        assert project.read_model_json("r")["n"] == 8
    cold = Project(tmp_path_factory.mktemp("cold")).write("d.csv", LINE + "8,3,16.5\n")
    cold.write("config.yaml", make_config("z")).run()
    assert not list_differing_files(project.read_result_files(), cold.read_result_files())


LOG_THREAD_COUNT_AT_FORK = """
import os

def log_thread_count():
    with open({log_path!r}, "a") as log:
        print(len(os.listdir("/proc/self/task")), file=log)

os.register_at_fork(before=log_thread_count)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and CPU affinity")
def test_processes_fork_with_one_thread_and_respect_cpu_affinity(project, tmp_path):
    log_path = tmp_path / "thread_counts"
    pin_to_one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    project.configure().set_startup_code(LOG_THREAD_COUNT_AT_FORK.format(log_path=str(log_path)) + pin_to_one_core)
    with start_watch(project) as (process, wait_for_build):
        wait_for_build()
        assert len(find_fork_server(process).children()) == 1
        for _ in range(3):
            wait_until(lambda: any(child.num_threads() > 1 for child in psutil.Process(process.pid).children()))
            project.write("saved.tmp", "regressions: [")
            (project.directory / "saved.tmp").replace(project.directory / "config.yaml")
            wait_for_build()
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda: not any(map(is_running, descendants)))
    assert set(log_path.read_text().split()) == {"1"}


def test_a_save_during_a_build_is_built_next(project):
    project.configure()
    with start_watch(project) as (_, wait_for_build):
        wait_until((project.directory / ".fitline/settings").exists)
        project.write("config.yaml", make_config("z"))
        wait_for_build()
        wait_for_build()
        assert list(project.read_table("r").term) == ["Intercept", "z"]


def test_a_new_file_that_matches_a_glob_triggers_a_build(project):
    project.write("parts/1.csv", LINE).configure(datasets={"d": {"path": "parts/*.csv"}})
    with start_watch(project) as (_, wait_for_build):
        wait_for_build()
        project.write("parts/2.tmp", "x,z,y\n8,3,16.5\n")
        (project.directory / "parts/2.tmp").rename(project.directory / "parts/2.csv")
        wait_for_build()
        assert project.read_model_json("r")["n"] == 8


def test_a_file_named_only_by_the_config_option_is_watched(project):
    project.configure().write("e.csv", LINE)
    with start_watch(project, "--config", "datasets={d: {path: e.csv}}") as (_, wait_for_build):
        wait_for_build()
        project.write("e.csv", LINE + "8,3,16.5\n")
        wait_for_build()
        assert project.read_model_json("r")["n"] == 8


@pytest.mark.parametrize(
    ("interrupt", "signal_number"), [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
@pytest.mark.parametrize("is_building", [False, True])
def test_ctrl_c_leaves_no_process_and_no_lock(project, interrupt, signal_number, is_building):
    project.configure()
    with start_watch(project) as (process, wait_for_build):
        if is_building:
            wait_until((project.directory / ".fitline/unfinished").exists)
        else:
            wait_for_build()
        descendants = psutil.Process(process.pid).children(recursive=True)
        interrupt(process.pid, signal_number)
        assert "Traceback" not in process.communicate(timeout=100)[0]
        assert process.returncode == 130
    wait_until(lambda: not any(map(is_running, descendants)))
    project.run()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_save_is_built_once_another_run_has_finished(project):
    project.configure()
    with start_watch(project) as (process, wait_for_build):
        wait_for_build()
        with (project.directory / ".fitline/lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            project.write("config.yaml", make_config("z"))
            assert "another run" in process.stdout.readline()
        wait_for_build()
        assert list(project.read_table("r").term) == ["Intercept", "z"]
