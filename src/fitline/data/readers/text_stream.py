"""Stream a text file, optionally gzipped and in any encoding, as UTF-8 chunks of whole records."""

import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, cast

import chardet
import numpy as np

from fitline import limits
from fitline.data.parsing.level_names import LEGACY_ENCODINGS
from fitline.data.sources.files import SourceFile
from fitline.errors import AmbiguousDataError, DataError

CHUNK_BYTES = 1 << 23
_SAMPLE_BYTES = 1 << 20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", *LEGACY_ENCODINGS)


def _decompress_if_gzip(file_stream: io.BufferedReader) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file_stream)) if file_stream.peek(2)[:2] == b"\x1f\x8b" else file_stream


@contextmanager
def _open_content(file: SourceFile) -> Iterator[tuple[IO[bytes], IO[bytes], bytes]]:
    """Yield the stream on disk, the decompressed stream, and its first bytes. Convert decoding errors to DataError."""
    try:
        with file.path.open("rb") as file_stream, _decompress_if_gzip(file_stream) as content_stream:
            sample = content_stream.read(_SAMPLE_BYTES)
            content_stream.seek(0)
            yield file_stream, content_stream, sample
    except UnicodeError:
        raise make_encoding_error(file) from None
    except EOFError, gzip.BadGzipFile, zlib.error:
        raise DataError(f"{file.name} is a damaged or incomplete gzip file. Fetch it again.") from None


def detect_encoding(file: SourceFile) -> str:
    """Return the encoding that chardet detects, with ASCII reported as utf-8. Raise DataError for binary content."""
    with _open_content(file) as (_, _, sample):
        detection = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    if detection["encoding"] is None:
        raise make_unsupported_format_error(file)
    return "utf-8" if detection["encoding"] in ("ascii", "utf-8-sig") else detection["encoding"]


def make_unsupported_format_error(file: SourceFile) -> DataError:
    return DataError(f"{file.name} is not a table that fitline reads. Save it as CSV, Excel or Parquet.")


def read_text_chunks(file: SourceFile, encoding: str) -> Generator[bytes]:
    """Yield the file as UTF-8 chunks of whole records. The first is small, and serves to detect the layout."""
    with _open_content(file) as (file_stream, content_stream, sample):
        # Large files are nearly all UTF-8 with \n, and need no decoding in Python.
        is_passthrough = encoding == "utf-8" and sample.count(b"\r") == sample.count(b"\r\n")
        stream = content_stream if is_passthrough else io.TextIOWrapper(content_stream, encoding)
        read_size = _SAMPLE_BYTES // 4
        while chunk := _read_whole_records(file, stream, read_size):
            if content_stream.tell() > max(
                limits.COMPRESSION_CHECK_MIN_BYTES, limits.MAX_COMPRESSION_RATIO * file_stream.tell()
            ):
                raise DataError(
                    f"{file.name} expands to more than {limits.MAX_COMPRESSION_RATIO} times its size, "
                    "which is the limit. If it is a real table, unpack it first."
                )
            yield chunk.removeprefix(b"\xef\xbb\xbf")
            read_size = CHUNK_BYTES


def count_byte(byte: bytes, chunk: bytes) -> int:
    """Return how often `byte` occurs in `chunk`, five times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(byte)))


def make_encoding_error(file: SourceFile) -> DataError:
    return AmbiguousDataError(
        f"{file.name} is not text in the expected encoding. Save it as UTF-8, or set `encoding`, "
        "for example to cp1252, cp1251, shift_jis or gbk.",
        "encoding: cp1252",
    )


def _read_whole_records(file: SourceFile, stream: IO[bytes] | IO[str], read_size: int) -> bytes:
    """Read `read_size` bytes or characters and the rest of the last record, and return them as UTF-8."""

    def as_bytes(part: bytes | str) -> bytes:
        return part.encode() if isinstance(part, str) else part

    parts = [as_bytes(stream.read(read_size))]
    quote_count = count_byte(b'"', parts[0]) if b'"' in parts[0] else 0
    extra_byte_count = 0
    # Continue to a line end outside quotes. A stray quote never closes, so stop after limits.LINE_BYTES.
    while (line := as_bytes(stream.readline(limits.MAX_LINE_BYTES + 1))) and parts[0]:
        parts.append(line)
        quote_count += line.count(b'"')
        extra_byte_count += len(line)
        if quote_count % 2 == 0 or extra_byte_count > limits.MAX_LINE_BYTES:
            break
    chunk = b"".join(parts)
    _check_line_lengths(file, chunk)
    return chunk


def _check_line_lengths(file: SourceFile, chunk: bytes) -> None:
    """Raise DataError if a line of `chunk`, without its line feed, is longer than limits.LINE_BYTES."""
    line_start = 0
    while len(chunk) - line_start > limits.MAX_LINE_BYTES:
        line_start = chunk.rfind(b"\n", line_start, line_start + limits.MAX_LINE_BYTES + 1) + 1
        if not line_start:
            raise DataError(f"{file.name} has a line of over {limits.MAX_LINE_BYTES:,} bytes. Is it a table?")
