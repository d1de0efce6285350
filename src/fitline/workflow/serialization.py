"""Serialization of the records that steps exchange, and of the failure that replaces a failed step's outputs."""

import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, TypeAdapter
lazy import polars as pl
lazy from scipy import sparse

from fitline.errors import ConfigPath, FitlineError
from fitline.results.layout import BUILD_DIRECTORY

_FAILURE_HEADER = b"fitline failed\n"
_FAILURE_FILE = "failed"
_ALLOWED_CONSTRUCTORS = (
    ("builtins", "range"),
    (__name__, "_build_array"),
    (__name__, "_build_series"),
    (__name__, "_build_sparse_array"),
)


class FailureCause(Enum):
    CONFIG_ERROR = auto()
    UNAVAILABLE = auto()  # A file or the disk is temporarily unavailable.
    NOT_RUN = auto()  # An optional dataset is unavailable.
    ERROR = auto()  # Any other error, in the data or in fitline.


@dataclass(frozen=True)
class Failure:
    """The error of a failed step, stored in its outputs so that downstream steps and the report can read it."""

    cause: FailureCause
    message: str
    config_path: ConfigPath

    @property
    def error(self) -> FitlineError:
        return FitlineError(self.message, self.config_path)

    def write_to(self, output: Path, is_directory: bool) -> None:
        """Replace `output` with this failure. Partial output is removed, since it may have filled the disk."""
        if is_directory:
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir()
        (output / _FAILURE_FILE if is_directory else output).write_bytes(_FAILURE_HEADER + pickle.dumps(self))


class UpstreamError(Exception):
    """Raised on reading an input whose step failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure.error))
        self.failure = failure


def require_success(path: Path) -> Path:
    """Return `path`, or raise `UpstreamError` if it holds a failure."""
    with suppress(FileNotFoundError), (path / _FAILURE_FILE if path.is_dir() else path).open("rb") as stream:
        if stream.read(len(_FAILURE_HEADER)) == _FAILURE_HEADER:
            raise UpstreamError(_RestrictedUnpickler(stream).load())
    return path


def save_record(record: object, path: Path) -> None:
    """Pickle `record` to `path` in the form that `load_record` accepts."""
    with path.open("wb") as stream:
        _RecordPickler(stream, protocol=5).dump(record)


def load_record[T](record_type: type[T], path: Path) -> T:
    """Unpickle a `record_type` from `path`. Raise `UpstreamError` if the file holds a failure."""
    with require_success(path).open("rb") as stream:
        record = _RestrictedUnpickler(stream).load()
    assert isinstance(record, record_type)
    return record


def save_json(record: object, path: Path) -> None:
    """Write the dataclass `record` to `path` as indented JSON, the format of the records that users read."""
    path.write_bytes(_get_type_adapter(type(record)).dump_json(record, indent=1, warnings="error") + b"\n")


def load_json[T](record_type: type[T], path: Path) -> T:
    """Parse the JSON file `path` as a `record_type`. Raise `UpstreamError` if the file holds a failure."""
    return _get_type_adapter(record_type).validate_json(require_success(path).read_bytes())


_get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _build_array(content: bytearray, dtype: str, shape: tuple[int, ...], order: Literal["C", "F"]) -> Any:
    """Reconstruct a pickled NumPy array from its raw bytes, or a NumPy scalar if `shape` is ()."""
    return np.frombuffer(content, dtype).reshape(shape, order=order)[()]


def _build_sparse_array(entries: Any, shape: tuple[int, int]) -> Any:
    """Reconstruct and validate a pickled CSR array. `entries` is `(data, indices, indptr)`."""
    matrix = sparse.csr_array(entries, shape=shape)
    matrix.check_format()
    return matrix


def _build_series(values: Any) -> Any:
    """Reconstruct a pickled Polars series."""
    return pl.Series(values)


class _RecordPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle NumPy arrays, Polars series and CSR arrays as calls to the allowed constructors."""
        if isinstance(value, np.ndarray | np.generic):
            order: Literal["C", "F"] = "F" if value.flags.f_contiguous else "C"
            content = np.require(np.ravel(value, order), requirements="W").view(np.uint8)  # Avoids a copy.
            return _build_array, (pickle.PickleBuffer(content.data), value.dtype.str, value.shape, order)
        if type(value).__name__ == "Series":
            return _build_series, (value.to_numpy() if value.dtype.is_numeric() else value.to_list(),)
        if type(value).__name__ == "csr_array":
            return _build_sparse_array, ((value.data, value.indices, value.indptr), value.shape)
        return NotImplemented


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only fitline's records and arrays, so that a build directory from elsewhere cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Return an allowed constructor or a fitline record class. Raise `FitlineError` for any other global."""
        if (module, name) in _ALLOWED_CONSTRUCTORS:
            return super().find_class(module, name)
        if module.startswith("fitline.") and "__" not in module and "." not in name:
            record_type = super().find_class(module, name)
            if isinstance(record_type, type) and (
                is_dataclass(record_type) or issubclass(record_type, Enum | BaseModel)
            ):
                return record_type
        raise FitlineError(
            f"a file in {BUILD_DIRECTORY}/ is not one that fitline wrote. Delete that directory and run again."
        )
