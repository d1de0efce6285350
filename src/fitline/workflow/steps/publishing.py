"""The steps that copy a build to results/ and determine its exit code. They run in Snakemake's process."""

import errno
import filecmp
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from fitline.errors import ConfigError, FitlineError, format_list
from fitline.exit_codes import ExitCode
from fitline.results.layout import (
    BUILD_DIRECTORY,
    MANIFEST,
    RESULTS_DIRECTORY,
    TOP_LEVEL_FILES,
    get_built_file_path,
    is_inside_results,
    read_published_names,
)
from fitline.workflow.serialization import Failure, FailureCause, load_record, require_success

_MAX_FINDINGS = 15  # Keeps the status line on the screen.


@dataclass(frozen=True)
class BuildOutcome:
    """The files, findings and failures of a build."""

    files: dict[str, str]  # The path of the built file, by its name in results/.
    regressions: list[str]
    findings: list[str]  # for the console
    failures: dict[tuple[str, str], Failure]  # By config section and entry name.

    @property
    def exit_code(self) -> ExitCode:
        causes = {failure.cause for failure in self.failures.values()} - {FailureCause.NOT_RUN}
        if FailureCause.CONFIG_ERROR in causes:
            return ExitCode.CONFIG_ERROR
        return ExitCode.FAILED if causes else ExitCode.SUCCESS

    @property
    def is_inconclusive(self) -> bool:
        """Whether a config error or an unavailable file caused a failure. Such a build keeps the previous report."""
        return any(
            failure.cause in (FailureCause.CONFIG_ERROR, FailureCause.UNAVAILABLE) for failure in self.failures.values()
        )

    def format_console_lines(self, format_error: Callable[[FitlineError], str]) -> Iterator[str]:
        """Yield the counts of regressions by status, the findings and the failures.

        `format_error` formats an error with its line in the config file.
        """
        failures = [self.failures.get(("regressions", name)) for name in self.regressions]
        status_counts = Counter(
            _format_status(failure) if failure else "fitted and cross-checked" for failure in failures
        )
        if status_counts:
            yield "Regressions: " + ", ".join(f"{count:,} {status}" for status, count in status_counts.items()) + "."
        yield from (f"  {finding}" for finding in self.findings[:_MAX_FINDINGS])
        if len(self.findings) > _MAX_FINDINGS:
            yield f"  {len(self.findings) - _MAX_FINDINGS:,} more such findings are in the report."
        affected: dict[Failure, list[str]] = {failure: [] for failure in self.failures.values()}
        for (section, name), failure in self.failures.items():
            if section not in ("datasets", "rankings"):
                affected[failure].append(name)
        for failure, names in affected.items():
            yield f"{_format_status(failure).capitalize()}: {format_list(names) or 'a dataset'}"
            yield f"  {format_error(failure.error)}"


def _format_status(failure: Failure) -> str:
    return "not run" if failure.cause is FailureCause.NOT_RUN else "failed"


class BuildError(Exception):
    """An error that ends the run, with its exit code and the lines to print."""

    def __init__(self, code: ExitCode, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self.code = code
        self.lines = lines


def run_manifest(
    *, outcome: Path, manifest: Path, file_list: Path, format_error: Callable[[FitlineError], str]
) -> None:
    """Check that the build may be published, add its files to `manifest`, and write only those to `file_list`.

    Raise `BuildError` if an inconclusive build would replace an existing report.
    """
    build_outcome = load_record(BuildOutcome, outcome)
    published_names = read_published_names()
    if build_outcome.is_inconclusive and "report.md" in published_names and (RESULTS_DIRECTORY / "report.md").exists():
        raise BuildError(
            build_outcome.exit_code,
            *build_outcome.format_console_lines(format_error),
            "The last report was left as it is.",
        )
    files = {name: Path(path) for name, path in build_outcome.files.items()}
    check_results_replaceable(files)
    _require_disk_space(files)
    # Listed before they exist, so that an interrupted run leaves no file that a later one treats as the user's.
    sizes = {name: path.stat().st_size for name, path in files.items()}
    file_list.write_text(_format_manifest(dict.fromkeys(published_names, 0) | sizes))
    _replace_file(file_list, manifest)
    file_list.write_text(_format_manifest(sizes))


def _format_manifest(sizes: Mapping[str, int]) -> str:
    """Return the manifest's JSON text for `sizes`, the size in bytes by result name."""
    return json.dumps(sizes, indent=0, sort_keys=True) + "\n"


def check_results_replaceable(files: Mapping[str, Path]) -> None:
    """Raise `ConfigError` if publishing would follow a symbolic link or overwrite a file of the user's.

    `files` maps each name in results/ to its built file.
    """
    published_names = set(read_published_names())
    for name, source in files.items():
        if not is_inside_results(name):
            raise ConfigError(
                f"the path {RESULTS_DIRECTORY / name} contains a symbolic link. Replace it with a directory."
            )
        if (
            name not in published_names
            and os.path.lexists(RESULTS_DIRECTORY / name)
            and files_differ(source, RESULTS_DIRECTORY / name)
        ):
            raise ConfigError(
                f"{RESULTS_DIRECTORY / name} was not written by fitline, "
                "so it is not overwritten. Move it and run again."
            )


def _require_disk_space(files: Mapping[str, Path]) -> None:
    """Raise ENOSPC before any result changes if both versions of the changed files do not fit on the disk."""
    changed = [
        (source, RESULTS_DIRECTORY / name)
        for name, source in files.items()
        if files_differ(source, RESULTS_DIRECTORY / name)
    ]
    disk = os.statvfs(RESULTS_DIRECTORY)
    required_bytes = sum(path.stat().st_size + disk.f_frsize for pair in changed for path in pair if path.exists())
    if disk.f_blocks and required_bytes > disk.f_bavail * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), f"{RESULTS_DIRECTORY}/")


def run_publish_file(*, built: Path, result: Path) -> None:
    """Copy one built file to `result`. `built` is that file, or the directory that contains it."""
    source = get_built_file_path(str(result.relative_to(RESULTS_DIRECTORY)), require_success(built))
    if not source.exists():
        raise FitlineError(f"this project does not produce {result}.")
    _copy_if_changed(source, result)


def _copy_if_changed(source: Path, result: Path) -> None:
    """Copy `source` to `result` if their contents differ. Otherwise, touch `result` if it is the older file."""
    if files_differ(source, result):
        result.parent.mkdir(parents=True, exist_ok=True)
        _replace_file(source, result)
    elif result.stat().st_mtime < source.stat().st_mtime:
        result.touch()  # Otherwise Snakemake would list it as out of date


def files_differ(source: Path, target: Path) -> bool:
    """Return whether the two files differ in content, or either is missing."""
    filecmp.clear_cache()  # The cache is keyed only by size and mtime.
    return not (source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False))


def _replace_file(source: Path, target: Path) -> None:
    """Replace `target` atomically. The temporary copy is outside results/, unless that is on another file system."""
    for directory in (BUILD_DIRECTORY, target.parent):
        temporary_path = directory / f".{uuid4().hex}.partial"
        try:
            shutil.copyfile(source, temporary_path)
            temporary_path.replace(target)
            return
        except OSError as error:
            with suppress(OSError):
                temporary_path.unlink()
            if error.errno != errno.EXDEV:
                raise OSError(error.errno, error.strerror, str(target)) from None


def run_publish(*, outcome: Path, file_list: Path, pages: list[Path]) -> None:
    """Copy the tables and figures, then the pages that show them, and only then remove obsolete results."""
    files = load_record(BuildOutcome, outcome).files
    tables_and_figures = [RESULTS_DIRECTORY / name for name in files if name not in TOP_LEVEL_FILES]
    for result in [*tables_and_figures, *pages]:
        _copy_if_changed(Path(files[str(result.relative_to(RESULTS_DIRECTORY))]), result)
    for name in set(read_published_names()) - files.keys():
        (RESULTS_DIRECTORY / name).unlink(missing_ok=True)
        for directory in (RESULTS_DIRECTORY / name).parents[:-2]:
            with suppress(OSError):
                directory.rmdir()
    _replace_file(file_list, MANIFEST)


def run_check(*, outcome: Path, format_error: Callable[[FitlineError], str], results_directory: Path) -> list[str]:
    """Return the lines of the console summary, or raise `BuildError` with them if any part of the build failed."""
    build_outcome = load_record(BuildOutcome, outcome)
    lines = [
        *build_outcome.format_console_lines(format_error),
        f"Report: {results_directory / 'report.html'} (and report.md)",
    ]
    if build_outcome.exit_code:
        raise BuildError(build_outcome.exit_code, *lines)
    return lines
