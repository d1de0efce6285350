"""Read a dataset from any source into a table that is ready for cleaning."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fitline.config.column_names import ALL_COLUMNS_REFERENCED, ReferencedColumns
from fitline.config.dataset import DatasetConfig, Simulate
from fitline.data.ingest import ingest_sheets
from fitline.data.league.matches import MATCH_KEYS, group_matches_by_season
from fitline.data.league.standings import compute_standings, find_complete_years
from fitline.data.readers.format_detection import open_sheet
from fitline.data.readers.frames import open_polars_columns
from fitline.data.scan import SMALL_FILE_BYTES
from fitline.data.sources.files import RemoteFile, SourceFile, list_remote_files, require_files
from fitline.data.store import Store
from fitline.data.table import Table
from fitline.errors import DataError, FileChangedError
from fitline.parallel import run_in_background

_DIVISION = re.compile(r"(?<![^\W_])(E[0-3C]|SC[0-3]|(D|I|SP|F)[12]|[NBPTG]1)(?![^\W_])")  # football-data's codes.


def read_dataset(
    dataset: DatasetConfig,
    project_directory: Path,
    store: Store,
    files: Sequence[SourceFile] = (),
    referenced_columns: ReferencedColumns = ALL_COLUMNS_REFERENCED,
) -> tuple[Table, pl.DataFrame | None]:
    """Return the dataset's table, and the generated rows for a simulation or league standings (otherwise None).

    `files` are the dataset's downloads or one partition. If it is empty, the files that match `dataset.path` are
    read.
    """
    if dataset.simulate:
        frame = simulate_linear_data(dataset.simulate)
        return read_columns("the simulation", frame.get_columns(), dataset, store), frame
    files = files or require_files(str(dataset.path), project_directory, dataset.optional)
    if dataset.league:
        return _read_league(files, dataset, project_directory, store)
    return read_files(files, dataset, store, referenced_columns=referenced_columns), None


def read_files(
    files: Sequence[SourceFile],
    dataset: DatasetConfig,
    store: Store,
    selected_keys: Collection[str] | None = None,
    referenced_columns: ReferencedColumns = ALL_COLUMNS_REFERENCED,
) -> Table:
    """Read `files` into one table with their checksums. Raise an error if a file changes while it is being read."""
    initial_signatures = [file.get_stat_signature() for file in files]
    try:
        sheets = [
            replace(open_sheet(file, dataset), is_small=file.path.stat().st_size < SMALL_FILE_BYTES) for file in files
        ]
        checksums = run_in_background(lambda: {file.name: file.compute_sha256() for file in files})
        return replace(ingest_sheets(sheets, dataset, store, selected_keys, referenced_columns), checksums=checksums())
    finally:
        # A file is read more than once, so a concurrent change would mix two versions or look like a data error.
        for file, signature in zip(files, initial_signatures, strict=True):
            if file.get_stat_signature() != signature:
                raise FileChangedError(f"{file.name} changed while it was being read. Run again.")


def read_columns(name: str, columns: list[pl.Series], dataset: DatasetConfig, store: Store) -> Table:
    """Read in-memory `columns` into a table, with the same type inference as for a file called `name`."""
    return ingest_sheets([open_polars_columns(name, columns)], dataset, store)


def _read_matches(files: Sequence[SourceFile], dataset: DatasetConfig) -> Table:
    """Read the match columns of football-data.co.uk `files` into an in-memory table."""
    # The dataset's `types` apply to the standings, not the matches. football-data.co.uk writes the day first.
    settings = {"dates": dataset.dates or "day-first", "types": {"Date": "date", "Season": "text"}}
    return read_files(files, dataset.model_copy(update=settings | {"footer": dataset.footer or 0}), Store(), MATCH_KEYS)


def validate_match_file(dataset: DatasetConfig, remote: RemoteFile, file: SourceFile) -> None:
    """Raise DataError if `file` holds a different division or season than `remote` requests.

    A redirect, or a mirror's file of the same name, can cause this.
    """
    seasons = group_matches_by_season(_read_matches([file], dataset))
    requested_division = _DIVISION.search(Path(remote.name).stem)
    for season in seasons:
        if remote.year not in (None, season.year):
            raise DataError(f"{file.name} holds the season {season.name}, not the one that starts in {remote.year}.")
        if requested_division and season.division not in ("", requested_division[0]):
            raise DataError(f"{file.name} holds the division {season.division}, not {requested_division[0]}.")


def check_match_update(dataset: DatasetConfig, cached: SourceFile, remote: RemoteFile, update: SourceFile) -> None:
    """Raise DataError unless `update` passes `validate_match_file` and has at least as many results as `cached`."""

    def count_results(file: SourceFile) -> int:
        seasons = group_matches_by_season(_read_matches([file], dataset))
        return sum(match.goals is not None for matches in seasons.values() for match in matches)

    validate_match_file(dataset, remote, update)
    update_count, cached_count = count_results(update), count_results(cached)
    if update_count < cached_count:
        raise DataError(f"{update.name} has fewer results ({update_count:,}) than the cached file ({cached_count:,}).")


def find_unfinished_downloads(dataset: DatasetConfig, project_directory: Path) -> list[RemoteFile]:
    """Return the league files without a checksum that can still gain matches. All files must be in the cache.

    These are the files of incomplete seasons, and any file of several seasons, to which the next one is appended.
    """
    unpinned = [remote for remote in list_remote_files(dataset) if remote.sha256 is None]
    if not unpinned:
        return []
    seasons = group_matches_by_season(
        _read_matches([remote.get_cached_file(project_directory) for remote in list_remote_files(dataset)], dataset)
    )
    complete_years = find_complete_years(seasons)
    if dataset.league and dataset.league.seasons:
        return [remote for remote in unpinned if remote.year not in complete_years]
    return [] if complete_years and len({season.year for season in seasons}) == 1 else unpinned


def _read_league(
    files: Sequence[SourceFile], dataset: DatasetConfig, project_directory: Path, store: Store
) -> tuple[Table, pl.DataFrame]:
    """Compute standings from the match `files`, and return them both as a table and as a data frame."""
    assert dataset.league
    matches = _read_matches(files, dataset)
    deductions = None
    if dataset.league.deductions:
        deduction_files = require_files(dataset.league.deductions, project_directory, dataset.optional)
        deductions = read_files(deduction_files, DatasetConfig.model_construct(), Store())
    league_standings = compute_standings(matches, deductions, dataset.league.incomplete == "keep")
    standings_config = dataset.model_copy(update={"skip_rows": [], "footer": None})
    table = read_columns("the standings", league_standings.frame.get_columns(), standings_config, store)
    return replace(
        table,
        rows_read=table.rows_read + league_standings.excluded_row_count,
        dropped_counts={"in an incomplete season": league_standings.excluded_row_count}
        if league_standings.excluded_row_count
        else {},
        notes=matches.notes,
        alerts=league_standings.alerts,
        checksums=matches.checksums | (deductions.checksums if deductions else {}),
    ), league_standings.frame


def simulate_linear_data(simulation: Simulate) -> pl.DataFrame:
    """Return standard normal predictors and a column y that is linear in them with Gaussian noise."""
    # NumPy promises that RandomState's stream never changes; it makes no such promise for Generator.
    random_state = np.random.RandomState(simulation.seed)
    columns = {name: random_state.standard_normal(simulation.rows) for name in simulation.true_slopes}
    y = simulation.intercept + simulation.noise * random_state.standard_normal(simulation.rows)
    for name, slope in simulation.true_slopes.items():
        y += slope * columns[name]
    return pl.DataFrame({"y": y, **columns})
