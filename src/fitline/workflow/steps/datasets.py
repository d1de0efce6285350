"""The steps from a source to a cleaned table, and the serialization of tables.

Snakemake's process imports this module to decide what to rerun, so everything that loads Polars is imported lazily.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fitline.config.column_names import ReferencedColumns
from fitline.config.dataset import DatasetConfig, ReadOptions
from fitline.data.sources.files import RemoteFile, SourceFile, list_remote_files, require_files
from fitline.errors import FitlineError
from fitline.workflow.serialization import load_json, load_record, require_success, save_json, save_record
lazy from fitline.data.read import check_match_update, find_unfinished_downloads, read_dataset
lazy from fitline.data.sources.download import refresh_download
lazy from fitline.data.store import Store
lazy from fitline.data.table import Table
lazy from fitline.pipeline.datasets import download_files, prepare_table
lazy from fitline.results.csv_files import write_csv

GENERATED_CSV = "made.csv"
MAX_CSV_ROWS = 100_000
_TABLE_FILE = "table.pickle"
_ON_DEMAND_FILE = "on_demand.json"


@dataclass(frozen=True)
class DownloadRecord:
    files: list[SourceFile]
    states: list[list[int] | None]  # Makes the record differ when a file is fetched again.
    unfinished_checksums: dict[str, str]  # SHA-256 by file name, of the league files that can still gain matches
    warnings: list[str]


def run_download(
    *, download_record: Path, dataset: DatasetConfig, base_directory: Path, mirrors: list[str], url: str, refresh: bool
) -> None:
    """Fetch the missing files and, if `refresh` is set, the cached files of unfinished seasons.

    `url` includes any credentials, which are kept out of the settings file.
    """
    dataset = dataset.model_copy(update={"url": url})
    already_cached = [
        remote for remote in list_remote_files(dataset) if remote.get_cached_file(base_directory).path.exists()
    ]
    files = download_files(dataset, base_directory, mirrors)
    unfinished = find_unfinished_downloads(dataset, base_directory)
    warnings = []
    if refresh and (stale := [remote for remote in unfinished if remote in already_cached]):
        for remote in stale:
            try:
                refresh_download(
                    remote,
                    base_directory,
                    mirrors,
                    partial(check_match_update, dataset, remote.get_cached_file(base_directory)),
                )
            except FitlineError as error:
                warnings.append(format_refresh_warning(remote, error))
        unfinished = find_unfinished_downloads(dataset, base_directory)
    checksums = {remote.name: remote.get_cached_file(base_directory).compute_sha256() for remote in unfinished}
    save_json(
        DownloadRecord(files, [file.get_stat_signature() for file in files], checksums, warnings), download_record
    )


def format_refresh_warning(remote: RemoteFile, error: FitlineError) -> str:
    return f"using the cached {remote.name}, which may be out of date: {error.message}"


def run_ingest(
    *,
    download_records: list[Path],
    table: Path,
    dataset: DatasetConfig,
    base_directory: Path,
    files: list[str],
    referenced_columns: ReferencedColumns,
) -> None:
    """Read one partition of a dataset, infer its column types and save it in the directory `table`.

    `files` are the partition's file names, relative to `base_directory`. `download_records` list its downloaded
    files.
    """
    sources = [file for name in files for file in require_files(name, base_directory)]
    sources += [file for record_path in download_records for file in load_json(DownloadRecord, record_path).files]
    typed_table, generated_frame = read_dataset(dataset, base_directory, Store(table), sources, referenced_columns)
    save_table(typed_table, table)
    _save_on_demand_columns(
        [column.name for column in typed_table.columns if column.is_typed_on_demand], referenced_columns, table
    )
    if generated_frame is not None and generated_frame.height <= MAX_CSV_ROWS:
        write_csv(generated_frame, table / GENERATED_CSV)


def run_clean(*, parts: list[Path], sources: list[Path], table: Path, parent: str | None, steps: ReadOptions) -> None:
    """Concatenate the ingested `parts`, apply the preparation `steps` and save the result in `table`.

    `sources` are the cleaned `parent` and joined datasets, each in a directory named after the dataset.
    """
    source_tables = {path.parent.name: load_table(path) for path in sources}
    save_table(prepare_table(list(map(load_table, parts)), steps, Store(table), source_tables, parent), table)


def save_table(table: Table, directory: Path) -> None:
    save_record(table, directory / _TABLE_FILE)


def load_table(directory: Path) -> Table:
    """Load the table saved in `directory`. Raise `UpstreamError` if the step that writes it failed."""
    return load_record(Table, require_success(directory) / _TABLE_FILE)


def _save_on_demand_columns(names: list[str], referenced_columns: ReferencedColumns, table: Path) -> None:
    """Record in the directory `table` which of the on-demand columns `names` the config references."""
    (table / _ON_DEMAND_FILE).write_text(json.dumps({name: name in referenced_columns for name in names}))


def have_on_demand_columns_changed(referenced_columns: ReferencedColumns, table: Path) -> bool:
    """Return whether the config names other on-demand columns than when `table` was read, whether more or fewer."""
    try:
        was_typed = json.loads((table / _ON_DEMAND_FILE).read_bytes())
    except OSError, ValueError:
        return False  # The job has not succeeded, so it runs anyway.
    return any((name in referenced_columns) != typed for name, typed in was_typed.items())
