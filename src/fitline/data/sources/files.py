"""Resolve the local and remote files of a dataset, and split a large set of files into partitions."""

import glob
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fitline.config.dataset import DatasetConfig, redact_url
from fitline.errors import ConfigError, FileUnavailableError

DOWNLOAD_DIRECTORY = Path("data/downloads")
# Environment variable with which `fitline verify` rebuilds from the cached downloads as they are.
NO_REFRESH_VARIABLE = "FITLINE_NO_REFRESH"
# A smaller partition does not repay the overhead of a separate job.
PARTITION_BYTES = 64_000_000
_MAX_NAME_LENGTH = 60  # The end of a download's name is kept, since it has the extension.
_HASH_PREFIX_LENGTH = 12  # Distinguishes downloads that have the same name.


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # Shown in messages and the report, so independent of the project's location.

    def compute_sha256(self) -> str:
        with self.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def get_stat_signature(self) -> list[int] | None:
        """Return the size, mtime, ctime and inode, or None if the file is inaccessible.

        These detect a change without reading the file: any write or replacement updates ctime, even if it keeps
        mtime.
        """
        try:
            status = self.path.stat()
        except OSError:
            return None
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, with its expected checksum if the config has one."""

    url: str
    sha256: str | None
    name: str  # The relative path in a mirror directory.
    year: int | None = None  # The starting year of the requested season.

    def get_cached_file(self, project_directory: Path) -> SourceFile:
        """Return the location of this file in the download cache, whether or not it exists yet."""
        key = self.sha256 or hashlib.sha256(self.url.encode()).hexdigest()
        safe_name = re.sub(r"[^\w.-]+", "_", self.name)[-_MAX_NAME_LENGTH:]
        return SourceFile(
            project_directory / DOWNLOAD_DIRECTORY / f"{key[:_HASH_PREFIX_LENGTH]}-{safe_name}", self.name
        )


def list_remote_files(dataset: DatasetConfig) -> list[RemoteFile]:
    """Return the files that `dataset` downloads: none, one, or one for each league season."""
    if dataset.url is None:
        return []
    path_segments = [
        segment for segment in unquote(urlsplit(redact_url(dataset.url)).path).split("/") if segment.strip(".")
    ]
    if isinstance(dataset.sha256, str) or not (dataset.league and dataset.league.seasons):
        checksum = str(dataset.sha256 or "").lower() or None
        return [RemoteFile(dataset.url, checksum, path_segments[-1] if path_segments else "download")]
    # Some sites use one file name for all seasons, so the name includes the season's directory.
    name = next(
        ("/".join(path_segments[index:]) for index, segment in enumerate(path_segments) if "{season}" in segment),
        "{season}.csv",
    )
    seasons = []
    for year in range(dataset.league.seasons.first, dataset.league.seasons.last + 1):
        season_code = f"{year % 100:02}{(year + 1) % 100:02}"
        checksum = (dataset.sha256 or {}).get(year, "").lower() or None
        seasons.append(
            RemoteFile(
                dataset.url.replace("{season}", season_code), checksum, name.replace("{season}", season_code), year
            )
        )
    return seasons


def find_matching_files(pattern: str, project_directory: Path) -> list[SourceFile]:
    """Return the file whose name is exactly `pattern`, or else the files that match it as a glob, in sorted order."""
    expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises on a name like ~x.csv)
    if os.path.isfile(project_directory / expanded):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return [SourceFile(project_directory / expanded, pattern)]
    names = sorted(glob.glob(expanded, root_dir=project_directory, recursive=True))  # noqa: PTH207
    files = [SourceFile(project_directory / name, name) for name in names]
    # Excel keeps a ~$ lock file beside each open workbook.
    return [file for file in files if file.path.is_file() and not file.path.name.startswith("~$")]


def require_files(pattern: str, project_directory: Path, optional: bool = False) -> list[SourceFile]:
    """Return the files that match `pattern`. If none does, raise ConfigError, or UnavailableError if `optional`."""
    if files := find_matching_files(pattern, project_directory):
        return files
    error_type = FileUnavailableError if optional else ConfigError
    raise error_type(f"no file matches {pattern}. Paths are relative to the config file.")


def partition_files(files: list[SourceFile]) -> list[list[SourceFile]]:
    """Split `files` into consecutive groups of at least PARTITION_BYTES. Any remainder joins the last group."""
    groups: list[list[SourceFile]] = []
    pending: list[SourceFile] = []
    pending_bytes = 0
    for file in files:
        pending.append(file)
        pending_bytes += file.path.stat().st_size
        if pending_bytes >= PARTITION_BYTES:
            groups.append(pending)
            pending = []
            pending_bytes = 0
    if groups:
        groups[-1].extend(pending)
    return groups or [pending]
