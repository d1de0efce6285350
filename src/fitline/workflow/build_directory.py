"""The build directory: its lock, clock skew, obsolete files, and the markers of unfinished jobs."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from fitline.config.project import ProjectConfig
from fitline.results.layout import BUILD_DIRECTORY, MANIFEST, RESULTS_DIRECTORY, read_published_names

_LOCK_FILE = BUILD_DIRECTORY / "lock"
_COMPLETION_MARKER = BUILD_DIRECTORY / "checked"
_UNFINISHED_MARKER_DIRECTORY = BUILD_DIRECTORY / "unfinished"
_MTIME_RESOLUTION_SECONDS = 2  # The coarsest mtime resolution of any file system.


def acquire_lock() -> IO[str]:
    """Lock the build directory until the process exits. Raise `BlockingIOError` if another process holds the lock."""
    BUILD_DIRECTORY.mkdir(exist_ok=True)
    file = _LOCK_FILE.open("w")
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def wait_until_unlocked(directory: Path) -> None:
    """Block until no process holds the build lock of the project in `directory`."""
    with (directory / _LOCK_FILE).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def has_future_mtimes() -> bool:
    """Return whether a built or published file has an mtime later than the current time."""
    return _get_latest_mtime() > time.time() + _MTIME_RESOLUTION_SECONDS


def resolve_clock_skew(build_start_time: float) -> None:
    """Ensure that new outputs get a later mtime than existing ones, by sleeping or by clearing the build directory."""
    skew = _get_latest_mtime() - build_start_time
    if skew > _MTIME_RESOLUTION_SECONDS:
        _clear_build_directory()
    elif skew >= 0:
        time.sleep(skew + _MTIME_RESOLUTION_SECONDS)


def was_completed_since(timestamp: float) -> bool:
    """Return whether a build passed its final `check` rule at or after the Unix time `timestamp`."""
    return _COMPLETION_MARKER.exists() and _COMPLETION_MARKER.stat().st_mtime >= timestamp


def _get_latest_mtime() -> float:
    """Return the latest mtime of all built and published files except the lock file, or 0 if there are none."""
    built_files = {f"{directory}/{name}" for directory, _, names in os.walk(BUILD_DIRECTORY) for name in names} - {
        str(_LOCK_FILE)
    }
    files: list[str | Path] = [*built_files, *_list_published_files()]
    return max((os.lstat(file).st_mtime for file in files), default=0)


def _list_published_files() -> list[Path]:
    """Return the paths of the manifest and of the results that it lists, omitting those that do not exist."""
    return [
        path for path in (MANIFEST, *(RESULTS_DIRECTORY / name for name in read_published_names())) if path.exists()
    ]


def _clear_build_directory() -> None:
    """Empty the build directory, and reset any future mtime of a published result."""
    for path in _list_published_files():
        if path.stat().st_mtime > time.time():
            os.utime(path, follow_symlinks=False)
    _remove_paths(path for path in BUILD_DIRECTORY.iterdir() if path != _LOCK_FILE)


def remove_obsolete_files(project: ProjectConfig) -> None:
    """Remove the build outputs of entries that are no longer in the config, and a killed run's temporary copies."""
    for section, names in project.names_by_section.items():
        _remove_paths(path for path in (BUILD_DIRECTORY / section).glob("*") if path.name not in names)
    _remove_paths(BUILD_DIRECTORY.glob(".*.partial"))


def _remove_paths(paths: Iterable[Path]) -> None:
    """Delete each file, symbolic link or directory tree in `paths`."""
    for path in list(paths):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def mark_started(job_name: str, outputs: list[Path]) -> None:
    """Write a marker that lists `outputs`. It remains if the job fails or is killed."""
    _UNFINISHED_MARKER_DIRECTORY.mkdir(exist_ok=True)
    _get_marker_path(job_name).write_text("\n".join(map(str, outputs)), "utf-8")


def mark_succeeded(job_name: str) -> None:
    """Remove the marker that `mark_started` wrote for the job."""
    _get_marker_path(job_name).unlink(missing_ok=True)


def is_unfinished(job_name: str) -> bool:
    """Return whether the job was started and has not succeeded."""
    return _get_marker_path(job_name).exists()


def discard_unfinished() -> None:
    """Remove the outputs of unfinished jobs, and the report, so that Snakemake reruns them."""
    if markers := list(_UNFINISHED_MARKER_DIRECTORY.glob("*")):
        unfinished_paths = {line for marker in markers for line in marker.read_text("utf-8").splitlines()}
        outputs = [path for path in BUILD_DIRECTORY.glob("*/*/*") if str(path) in unfinished_paths]
        _remove_paths(
            [*BUILD_DIRECTORY.glob(_COMPLETION_MARKER.name), *BUILD_DIRECTORY.glob("report"), *outputs, *markers]
        )


def _get_marker_path(job_name: str) -> Path:
    """Return the path of the file that marks the job as unfinished."""
    return _UNFINISHED_MARKER_DIRECTORY / job_name.replace("/", "@")
