"""The stages from a source to a prepared table: download, ingest and clean. A DataFrame is one more source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

lazy import pandas as pd

from fitline.config.column_names import ALL_COLUMNS_REFERENCED, ReferencedColumns
from fitline.config.dataset import PREPARING_KEYS, DatasetConfig, ReadOptions
from fitline.data.clean import clean_table, derive_table_from_parent
from fitline.data.ingest import ingest_sheets
from fitline.data.read import validate_match_file
from fitline.data.readers.frames import list_index_columns, open_dataframe
from fitline.data.sources.files import SourceFile
from fitline.data.store import Store
from fitline.data.table import Table
from fitline.data.transforms.derive import DerivationVerifier
from fitline.errors import DataError
from fitline.verification.derivations import measure_aggregate_discrepancy, measure_column_discrepancy
lazy from fitline.data.sources.download import download_dataset_files

_VERIFIER = DerivationVerifier(measure_column_discrepancy, measure_aggregate_discrepancy)


def download_files(dataset: DatasetConfig, project_directory: Path, mirrors: Sequence[str]) -> list[SourceFile]:
    """Return the verified files behind the dataset's `url`, after fetching those that are not cached."""
    return download_dataset_files(dataset, project_directory, mirrors, partial(validate_match_file, dataset))


def ingest_dataframe(
    frame: pd.DataFrame,
    read_options: ReadOptions,
    *,
    name: str = "",
    referenced_columns: ReferencedColumns = ALL_COLUMNS_REFERENCED,
    label_by_index: bool = False,
) -> Table:
    """Return `frame` as a typed table, by the rules that apply to a file.

    The named levels of the index become columns. With `label_by_index`, so does an unnamed index that is not of
    integers, and such an index is the default `label`.
    """
    if not isinstance(frame, pd.DataFrame) or frame.empty:
        received = f"shape {frame.shape}" if isinstance(frame, pd.DataFrame) else type(frame).__name__
        raise DataError(f"expected a pandas DataFrame with rows and columns, got {received}.")
    is_index_a_label = label_by_index and frame.index.dtype.kind not in "iu"
    index_columns = list_index_columns(frame, include_unnamed=is_index_a_label)
    if is_index_a_label and not read_options.label and not read_options.aggregate:
        read_options = read_options.model_copy(update={"label": list(index_columns)})
    added_columns = {key: values for key, values in index_columns.items() if key not in map(str, frame.columns)}
    sheet = open_dataframe(f"the {name} DataFrame" if name else "the DataFrame", frame, added_columns)
    table = ingest_sheets(
        [sheet], DatasetConfig.model_construct(**vars(read_options)), Store(), referenced_columns=referenced_columns
    )
    return replace(table, columns=[replace(column, is_index=column.name in added_columns) for column in table.columns])


def prepare_table(
    parts: Sequence[Table],
    read_options: ReadOptions,
    store: Store,
    sources: Mapping[str, Table] = frozendict(),
    parent: str | None = None,
) -> Table:
    """Return the table after the steps of `read_options`, from its typed `parts` or else from the dataset `parent`.

    `sources` maps names to the prepared tables that the dataset starts from or joins.
    """
    if parent:
        return derive_table_from_parent(sources[parent], read_options, store, sources, _VERIFIER)
    first_part, *other_parts = parts
    settings = first_part.settings.model_copy(update={key: getattr(read_options, key) for key in PREPARING_KEYS})
    return clean_table([replace(first_part, settings=settings), *other_parts], store, sources, _VERIFIER)
