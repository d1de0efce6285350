"""The inputs of jobs, computed while the DAG is built: settings files, data files and updates of downloads.

Settings are an input file so that a change shows in its mtime, with or without Snakemake's metadata.
"""

import json
import re
import time
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fitline.data.sources.files import SourceFile, find_matching_files, list_remote_files, partition_files
from fitline.errors import FitlineError, prefix_config_path
from fitline.exit_codes import ExitCode
from fitline.results.layout import BUILD_DIRECTORY, reject_result_file_as_input
from fitline.workflow import build_directory
from fitline.workflow.fingerprint import compute_fingerprint
from fitline.workflow.run import Run
from fitline.workflow.serialization import UpstreamError, load_json
from fitline.workflow.steps import STEP_MODULES
from fitline.workflow.steps.datasets import DownloadRecord, format_refresh_warning
lazy from fitline.data.sources.download import fetch_checksum

_SETTINGS_DIRECTORY = BUILD_DIRECTORY / "settings"
_MIN_MULTITHREADED_BYTES = 20_000_000  # A job on a smaller dataset gains nothing from threads.
_MAX_THREADS = 4  # Per job, to leave the remaining cores to other jobs.


def get_settings_input(
    run: Run, step: str, wildcards: Any, arguments: Mapping[str, Any], dependencies: object, force_rerun: bool
) -> list[str]:
    """Update the job's settings file and return it as a list of Snakemake inputs.

    `arguments` are passed to the step. A change in `dependencies` also reruns the step, and so does `force_rerun`.
    """
    job_name = "/".join([step, *dict(wildcards).values()])
    content = {
        "job": job_name,
        "code": compute_fingerprint(STEP_MODULES[step]),
        "arguments": arguments,
        "watched": dependencies,
    }
    return _update_settings_file(run, job_name, content, force_rerun)


def get_rerun_input(run: Run, step: str, wildcards: Any, force_rerun: bool) -> list[str]:
    """Return the settings input of a step that only copies files, or [] if it has never needed `force_rerun`."""
    job_name = "/".join([step, *dict(wildcards).values()])
    if force_rerun or _get_settings_path(job_name).exists():
        return _update_settings_file(run, job_name, {"job": job_name}, force_rerun)
    return []


def read_settings(path: str) -> tuple[str, dict[str, Any]]:
    """Return the job name and the step arguments stored in the settings file at `path`."""
    content = json.loads(Path(path).read_bytes())
    return content["job"], content["arguments"]


def _get_settings_path(job_name: str) -> Path:
    # One directory for each job, since Snakemake may list a directory once and then miss a file that is added to it.
    return _SETTINGS_DIRECTORY / job_name / "settings.json"


def _update_settings_file(run: Run, job_name: str, content: dict[str, Any], force_rerun: bool) -> list[str]:
    """Write the job's settings file if `content` changed or `force_rerun` is set, and return the job's inputs.

    A dry run, a listing and a cluster job write nothing. Under `--touch`, outdated settings end the run.
    """
    path = _get_settings_path(job_name)
    if not run.workflow.is_main_process:
        return [str(path)] if path.exists() else []
    write_time = _get_write_time(path, content)
    if run.start_time is None:
        is_pending = write_time is None or force_rerun or build_directory.is_unfinished(job_name)
        return _get_placeholder_inputs(run) if is_pending else [str(path)]
    if run.workflow.is_touch_run and (
        write_time is None or force_rerun or not build_directory.was_completed_since(write_time)
    ):
        run.stop("--touch would mark stale results as up to date. Run without it.", ExitCode.CONFIG_ERROR)
    if write_time is None or (force_rerun and write_time != run.start_time):
        with run.exit_on_error():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content | {"written": run.start_time}))
    return [str(path)]


def _get_write_time(path: Path, content: dict[str, Any]) -> float | None:
    """Return when `path` was written, or None if its content differs from `content`, even in the order of keys."""
    try:
        recorded = json.loads(path.read_bytes())
    except OSError, ValueError:
        return None
    write_time = recorded.pop("written", None)
    return write_time if json.dumps(recorded) == json.dumps(content) else None


def _get_placeholder_inputs(run: Run) -> list[str]:
    """Return inputs that make a job appear pending in a dry run or a listing, which write no settings file.

    Snakemake sees a changed set of inputs or, if it compares only mtimes, a newer config file.
    """
    return [
        str(path) for path in (_SETTINGS_DIRECTORY, *run.config_files) if path.exists() and _is_valid_input_path(path)
    ]


class DataFiles:
    """The source files of the dataset `name`: local files by partition, downloads and league deductions."""

    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        dataset = run.config.project.datasets[name]
        self.base_directory = Path() if run.config.project_directory == Path.cwd() else run.config.project_directory
        self.downloads = [remote.get_cached_file(self.base_directory) for remote in list_remote_files(dataset)]
        self.deductions = self._find_files(dataset.league.deductions if dataset.league else None)
        files = self._find_files(dataset.path)
        self.partitions = partition_files(files) if len(files) > 1 and not dataset.league else [files]
        if dataset.parent:
            self.partitions = []
        with run.exit_on_error(), prefix_config_path("datasets", name):
            for file in [*files, *self.deductions]:
                reject_result_file_as_input(file.path, file.name)

    def _find_files(self, pattern: str | None) -> list[SourceFile]:
        """Return the files that match the glob `pattern` or, if none does, the file that a user's rule will create."""
        if pattern is None:
            return []
        files = find_matching_files(pattern, self.base_directory)
        return files or [
            file for file in [SourceFile(self.base_directory / pattern, pattern)] if self._is_rule_output(file)
        ]

    def _is_rule_output(self, file: SourceFile) -> bool:
        """Return whether a rule of the user's own workflow creates `file`."""
        return self.run.workflow.is_user_rule_output(str(file.path))

    def get_input_paths(self, partition_index: int) -> list[str]:
        """Return the paths of the partition's files that can be declared as Snakemake inputs.

        Snakemake rejects a future mtime, so only `get_file_states` covers such a file.
        """
        return [
            str(file.path)
            for file in [*self.partitions[partition_index], *self.deductions]
            if _is_valid_input_path(file.path) and (_has_past_mtime(file) or self._is_rule_output(file))
        ]

    def get_file_states(self, partition_index: int) -> dict[str, list[int] | None]:
        """Return the state of each file that no rule creates. An mtime check would miss an older replacement."""
        files = [*self.partitions[partition_index], *self.deductions]
        return {file.name: file.get_stat_signature() for file in files if not self._is_rule_output(file)}

    def get_file_names(self, partition_index: int) -> list[str]:
        return [file.name for file in self.partitions[partition_index]]

    def get_thread_count(self) -> int:
        """Return the thread count for a job on this dataset, by file size. Snakemake caps it at `--cores`."""
        files = chain(*self.partitions, self.downloads)
        sizes = accumulate(state[0] for file in files if (state := file.get_stat_signature()))
        return _MAX_THREADS if any(size > _MIN_MULTITHREADED_BYTES for size in sizes) else 1


def _is_valid_input_path(path: Path) -> bool:
    """Return whether `path` has none of the characters that Snakemake reads as a wildcard or a path variable."""
    return not re.search("[{}<>]", str(path))


def _has_past_mtime(file: SourceFile) -> bool:
    """Return whether `file` exists and its mtime is not in the future."""
    return file.path.exists() and file.path.stat().st_mtime <= time.time()


@cache
def has_season_update(run: Run, dataset_name: str) -> bool:
    """Return whether an unfinished season, in the cache or at its source, differs from the one that was last built.

    Snakemake reruns every job downstream of a job that runs, so the source is polled while the DAG is built.
    A dry run or a listing sends no request. If the source is unavailable, this prints a warning and returns False.
    """
    project, project_directory = run.config.project, run.config.project_directory
    checksums = _load_download_record(dataset_name).unfinished_checksums
    for remote in list_remote_files(project.datasets[dataset_name]):
        if remote.sha256 or remote.name not in checksums:
            continue
        try:
            if remote.get_cached_file(project_directory).compute_sha256() != checksums[remote.name]:
                return True
            if run.start_time and fetch_checksum(remote, project_directory, project.mirrors) != checksums[remote.name]:
                return True
        except FitlineError as error:
            _print_warning(run, dataset_name, format_refresh_warning(remote, error))
            break  # Each further season would wait for the same timeout.
        except OSError:
            return True  # The job fetches a missing file, and reports any other error.
    return False


def print_refresh_warnings(run: Run, dataset_name: str) -> None:
    """Print the warnings that the dataset's download job recorded about files that it could not refresh."""
    for warning in _load_download_record(dataset_name).warnings:
        _print_warning(run, dataset_name, warning)


@cache
def _print_warning(run: Run, dataset_name: str, warning: str) -> None:
    """Print `warning` once per run, since the poll and the download job can report the same failure."""
    run.console.print_lines(f"{dataset_name}: {warning}")


def _load_download_record(dataset_name: str) -> DownloadRecord:
    """Return the download job's record, or an empty one if it is missing, failed or in an older format."""
    try:
        return load_json(DownloadRecord, BUILD_DIRECTORY / "datasets" / dataset_name / "downloads.json")
    except OSError, ImportError, ValidationError, FitlineError, UpstreamError:
        return DownloadRecord([], [], {}, [])
