"""`fitline run --watch`: build, wait for a change to the config or the data, and build again.

Each build is a fork of this process, so that Snakemake gets fresh state, but reuses its imports and the workers.
The file watcher runs in a fork too: its thread outlives the watch, and this process must have one thread when it forks.
"""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import watchfiles

from fitline.cli.run import build_project, parse_command_line
from fitline.errors import ConfigError, FitlineError, describe_os_error, escape_unprintable
from fitline.exit_codes import ExitCode
from fitline.parallel import get_usable_core_count
from fitline.workflow.snakemake_adapter import CommandLine, preload_snakemake
from fitline.workflow.steps import STEP_MODULES
from fitline.workflow.worker_pool import get_shared_pool
lazy from fitline.config.load import load_config
lazy from fitline.data.sources.files import SourceFile, find_matching_files
lazy from fitline.workflow import build_directory
lazy from fitline.workflow.fingerprint import compute_fingerprint

_DEBOUNCE_MILLISECONDS = 20  # after the last event, so that an editor has finished saving
# Polling detects changes with no event, such as a new directory of a glob or a network file.
_POLL_MILLISECONDS = 1000

type FileStates = dict[Path, list[int] | None]


def watch_project(project_directory: Path | None, snakemake_arguments: list[str]) -> NoReturn:
    """Build the project after each change, until interrupted."""
    pool = get_shared_pool()
    keep_warm = partial(pool.prestart_workers, get_usable_core_count(), get_usable_core_count())
    keep_warm()
    command_line = parse_command_line(snakemake_arguments)
    project_directory = project_directory or command_line.directory or Path()
    config_files = [file.absolute() for file in command_line.config_files or [project_directory / "config.yaml"]]
    if missing := [file for file in config_files if not file.is_file()]:
        raise ConfigError(f"there is no {missing[0]}. `fitline init {project_directory}` writes one.")
    preload_snakemake()
    import_module("fitline.workflow.job_runner")
    for step_module in STEP_MODULES.values():
        compute_fingerprint(step_module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    while True:
        # Recorded before the build, so that a save during the build counts as a change.
        config_states = _get_file_states(config_files)
        list_data_files = _make_data_file_lister(config_files, command_line)
        initial_states = config_states | _get_file_states(list_data_files())
        exit_code = _run_in_fork(partial(build_project, command_line, project_directory))
        if exit_code == ExitCode.BUSY:
            build_directory.wait_until_unlocked(command_line.directory or project_directory)
            continue
        if exit_code < 0:
            pool.stop()  # a worker may be in the middle of a job
        keep_warm()
        print("Watching for changes. Ctrl-C stops.", file=sys.stderr, flush=True)
        if _run_in_fork(partial(_wait_for_change, initial_states, config_files, list_data_files)):
            sys.exit(ExitCode.FAILED)


def _make_data_file_lister(config_files: list[Path], command_line: CommandLine) -> Callable[[], list[Path]]:
    """Return a function that lists the data files at the time of the call, including those that do not exist yet."""
    try:
        config = load_config(config_files, command_line.parse_config_overrides())
    except FitlineError, OSError, ValueError:
        return list
    datasets = config.project.datasets.values()
    patterns = [dataset.path for dataset in datasets] + [
        dataset.league.deductions for dataset in datasets if dataset.league
    ]

    def list_data_files() -> list[Path]:
        paths = []
        for pattern in filter(None, patterns):
            paths.append(config.project_directory / pattern)
            with suppress(FitlineError, OSError):
                paths += [file.path for file in find_matching_files(pattern, config.project_directory)]
        return paths

    return list_data_files


def _get_file_states(paths: list[Path]) -> FileStates:
    """Return the stat signature of each path, or None for a missing file."""
    return {path: SourceFile(path, path.name).get_stat_signature() for path in paths}


def _run_in_fork(function: Callable[[], int | None]) -> int:
    """Run `function` in a forked process, and return its exit code, or the negated number of the signal that killed
    it.
    """

    def run_and_report_errors() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            sys.exit(function())
        except FitlineError as error:
            sys.exit(escape_unprintable(f"fitline: {error}"))
        except OSError as error:
            sys.exit(escape_unprintable(f"fitline: {describe_os_error(error, Path.cwd())}"))

    process = multiprocessing.get_context("fork").Process(target=run_and_report_errors)
    try:
        # A build can be killed safely, but SIGINT can break Snakemake's event loop, so the child keeps SIGINT blocked.
        # SIGTERM is blocked during the fork, since Python discards a KeyboardInterrupt raised in an at-fork hook.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
        process.join()
    finally:
        if process.is_alive():
            process.kill()
            process.join()
    return process.exitcode or 0


def _wait_for_change(
    initial_states: FileStates, config_files: list[Path], list_data_files: Callable[[], list[Path]]
) -> None:
    """Block until a config or data file differs from `initial_states`, or the parent process exits.

    Directories are watched, since an editor may save by renaming. An event only triggers a comparison of the states.
    """

    def has_changed() -> bool:
        return _get_file_states([*config_files, *list_data_files()]) != initial_states

    parent = multiprocessing.parent_process()
    assert parent
    if has_changed():
        return
    directories = {path.resolve().parent for path in initial_states}
    for _ in watchfiles.watch(
        *filter(Path.is_dir, directories),
        watch_filter=None,
        step=_DEBOUNCE_MILLISECONDS,
        rust_timeout=_POLL_MILLISECONDS,
        yield_on_timeout=True,
        recursive=False,
    ):
        if has_changed() or not parent.is_alive():
            return
