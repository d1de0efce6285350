"""Choose the reader for a file from its signature bytes, since extensions such as .dat do not identify a format."""

import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from compression.zstd import ZstdError
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fitline import limits
from fitline.config.dataset import DatasetConfig
from fitline.data.readers.delimited import read_delimited
from fitline.data.readers.frames import read_parquet
from fitline.data.readers.labelled import read_stata_or_spss
from fitline.data.readers.sheet import Sheet
from fitline.data.readers.text_stream import make_unsupported_format_error
from fitline.data.readers.workbook import check_uncompressed_size, read_workbook
from fitline.data.sources.files import SourceFile
from fitline.errors import DataError, format_list, make_sheet_choice_error

_STATA_SIGNATURE = re.compile(rb"<sta|[\x68-\x73][\x01\x02]\x01")
_NON_TABLE_MEMBER = re.compile(
    r"(?i)(^|/)(\.|__MACOSX/|read_?me|licen[cs]e|metadata|codebook)|(/|\.(md|pdf|docx?|names|png|zip))$"
)
# Each compression method has its own error: OSError for bzip2, RuntimeError for a password or an unknown method.
_DECOMPRESSION_ERRORS = zipfile.BadZipFile, RuntimeError, EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError


def open_sheet(file: SourceFile, dataset: DatasetConfig) -> Sheet:
    """Detect the format of `file` and open it with the matching reader. Raise DataError if it is unsupported."""
    try:
        with file.path.open("rb") as stream:
            signature = stream.read(4)
    except OSError as error:
        raise DataError(f"cannot read {file.name}: {error.strerror}.") from None
    if signature == b"PAR1":
        return read_parquet(file)
    if signature == b"PK\x03\x04" and (members := _list_archive_tables(file)):
        return _open_archive_member(file, members, dataset)
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return read_workbook(file, dataset)
    if signature.startswith(b"$FL") or _STATA_SIGNATURE.match(signature):
        return read_stata_or_spss(file, dataset, is_stata=not signature.startswith(b"$FL"))
    if signature.startswith((b"BZh", b"\xfd7zX", b"%PDF", b"RDX", b"ARRO", b"SQLi", b"\x28\xb5\x2f\xfd")):
        raise make_unsupported_format_error(file)
    return read_delimited(file, dataset)


def _list_archive_tables(file: SourceFile) -> list[str]:
    """Return the names of the zip members that may be tables. The list is empty for a workbook or a non-zip file."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file.path) as archive:
        if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            return [name for name in archive.namelist() if not _NON_TABLE_MEMBER.search(name)]
    return []


def _open_archive_member(file: SourceFile, members: list[str], dataset: DatasetConfig) -> Sheet:
    """Extract the only member, or the one that `dataset.sheet` names, to a temporary directory and open it."""
    if dataset.sheet in members:
        members = [str(dataset.sheet)]
        dataset = dataset.model_copy(update={"sheet": None})
    if len(members) > 1:
        raise make_sheet_choice_error(
            f"{file.name} holds several files: {format_list(members)}. Choose one with `sheet`.", members
        )
    check_uncompressed_size(file, limits.MAX_DOWNLOAD_BYTES)
    temporary_directory = tempfile.TemporaryDirectory(prefix="fitline-")
    member = SourceFile(Path(temporary_directory.name, "table"), f"{members[0]} in {file.name}")
    try:
        with (
            zipfile.ZipFile(file.path) as archive,
            archive.open(members[0]) as source_stream,
            member.path.open("wb") as output_stream,
        ):
            shutil.copyfileobj(source_stream, output_stream)
    except _DECOMPRESSION_ERRORS:
        raise DataError(f"{file.name} is damaged, or needs a password. Unzip it, and give the table's path.") from None
    if _list_archive_tables(member):
        raise make_unsupported_format_error(member)
    return replace(open_sheet(member, dataset), temporary_directory=temporary_directory)
