"""The columnar cache. A table is a list of blocks, and a reader loads only the columns that it needs."""

import itertools
import mmap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

# Numbers, dates (as days) and booleans are float64, with NaN for a missing value. Text is a Series with nulls.
Values = Any
ColumnBatch = dict[str, Values]
ROW_NUMBER_KEY = "row"  # The batch key of each row's number in its file. No column key can equal it.
# If files share a block, the row numbers of each are offset by this much from the previous file's.
ROW_NUMBERS_PER_FILE = 1 << 32


class RowLocation(NamedTuple):
    file: str
    row: int

    @classmethod
    def from_row_number(cls, files: Sequence[str], encoded_row_number: float) -> RowLocation:
        """Decode a row number that includes an index into `files`."""
        index, row = divmod(int(encoded_row_number), ROW_NUMBERS_PER_FILE)
        return cls(files[index], row)

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}"


@dataclass(frozen=True)
class ColumnChunk:
    """Some columns of a block, either in the file at `path` or in memory."""

    keys: list[str]
    path: str = ""
    in_memory_batch: ColumnBatch | None = None


@dataclass(frozen=True)
class Block:
    files: list[str]  # The files that were read together. A row number encodes the index of its file.
    row_count: int
    chunks: list[ColumnChunk]

    @property
    def first_file(self) -> str:
        return self.files[0]

    def locate_row(self, encoded_row_number: float) -> RowLocation:
        """Return the file and row that a value under ROW_NUMBER_KEY refers to."""
        return RowLocation.from_row_number(self.files, encoded_row_number)

    def load(self, keys: Collection[str]) -> ColumnBatch:
        """Return the columns among `keys` that this block has. A later chunk overrides an earlier one."""
        batch: ColumnBatch = {}
        for chunk in self.chunks:
            index_by_key = {key: index for index, key in enumerate(chunk.keys) if key in keys}
            if not index_by_key:
                continue
            if chunk.in_memory_batch is not None:
                batch |= {key: chunk.in_memory_batch[key] for key in index_by_key}
            elif chunk.path.endswith(".arrow"):
                with Path(chunk.path).open("rb") as stream:
                    batch |= pl.read_ipc(stream, columns=list(index_by_key.values())).to_dict()
            else:
                columns = _memory_map_chunk(chunk, self.row_count)
                batch |= {key: columns[index] for key, index in index_by_key.items()}
        return batch


def _memory_map_chunk(chunk: ColumnChunk, row_count: int) -> np.ndarray:
    """Return a read-only (keys, rows) view of the chunk's file.

    No descriptor stays open, as a table may have thousands.
    """
    with Path(chunk.path).open("rb") as stream:
        buffer = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False) if row_count else b""
    return np.frombuffer(buffer).reshape(len(chunk.keys), row_count)


class Store:
    """Writes column chunks to a directory, or keeps them in memory if the directory is None."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._name_counter = itertools.count()

    def generate_name(self) -> str:
        """Return a chunk name that this store has not generated before."""
        return f"made{next(self._name_counter)}"

    def write_batch(self, name: str, batch: ColumnBatch) -> list[ColumnChunk]:
        """Store `batch` under `name` and return its chunks. On disk, numeric and text columns get one file each."""
        if self.directory is None:
            return [ColumnChunk(list(batch), in_memory_batch=batch)]
        text_columns = {key: values for key, values in batch.items() if isinstance(values, pl.Series)}
        numeric_keys = [key for key in batch if key not in text_columns]
        chunks = []
        if numeric_keys:
            chunks.append(ColumnChunk(numeric_keys, str(self.directory / f"{name}.f8")))
            with Path(chunks[-1].path).open("wb") as stream:
                for key in numeric_keys:
                    stream.write(np.ascontiguousarray(batch[key], "f8").data)
        if text_columns:
            chunks.append(ColumnChunk(list(text_columns), str(self.directory / f"{name}.arrow")))
            with Path(chunks[-1].path).open("wb") as stream:
                pl.DataFrame(text_columns).write_ipc(stream)
        return chunks


def is_missing_value(values: Values) -> np.ndarray:
    return values.is_null().to_numpy() if isinstance(values, pl.Series) else np.isnan(values)


def select_batch_rows(batch: ColumnBatch, indices: np.ndarray) -> ColumnBatch:
    """`rows` are positions."""
    return {key: values[indices] for key, values in batch.items()}


def concatenate_column_batches(batches: list[ColumnBatch]) -> ColumnBatch:
    """Concatenate the rows of `batches`, which must all have the same keys."""
    if len(batches) == 1:
        return batches[0]
    return {key: _concatenate_values([batch[key] for batch in batches]) for key in batches[0]}


def _concatenate_values(parts: list[Values]) -> Values:
    return pl.concat(parts) if isinstance(parts[0], pl.Series) else np.concatenate(parts)
