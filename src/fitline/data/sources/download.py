"""Download a file into the cache, from a mirror directory if one has it, or else from the network."""

import gzip
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import requests
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, Retry, exceptions

from fitline import limits
from fitline.config.dataset import DatasetConfig, redact_url
from fitline.data.sources.files import RemoteFile, SourceFile, list_remote_files
from fitline.errors import DataError, FileUnavailableError
from fitline.parallel import report_progress

_HTML_PROBE_BYTES = 200  # The prefix that is searched for an opening HTML tag.
ContentValidator = Callable[[RemoteFile, SourceFile], None]
CONNECT_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 60.0  # Applies to the first byte, and between bytes.
BACKOFF_FACTOR = 0.5
MAX_RETRIES = 2
_MAX_RETRY_AFTER_SECONDS = 60
_SUCCESS_STATUSES = (200, 203)  # These carry the whole file, from the server or through a proxy.
_RETRY_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 1 << 18


def download_dataset_files(
    dataset: DatasetConfig, project_directory: Path, mirrors: Sequence[str], validate_content: ContentValidator
) -> list[SourceFile]:
    """Download any of the dataset's files that are not cached, verify all of them, and return the cached files.

    `validate_content` is called for each file without a checksum, and raises DataError to reject it.
    """
    for remote in list_remote_files(dataset):
        _ensure_cached(remote, project_directory, mirrors, validate_content)
    return [remote.get_cached_file(project_directory) for remote in list_remote_files(dataset)]


def refresh_download(
    remote: RemoteFile, project_directory: Path, mirrors: Sequence[str], validate_content: ContentValidator
) -> None:
    """Replace the cached file if its source has changed and is valid. An error leaves the cache unchanged."""
    cached = remote.get_cached_file(project_directory)
    with _fetch_temporary_copy(remote, project_directory, mirrors) as copy:
        if copy.compute_sha256() != cached.compute_sha256():
            _verify_download(remote, copy, validate_content)
            copy.path.replace(cached.path)


def fetch_checksum(remote: RemoteFile, project_directory: Path, mirrors: Sequence[str]) -> str:
    """Return the current SHA-256 of the file at its source, with no retries and no change to the cache."""
    with _fetch_temporary_copy(remote, project_directory, mirrors, max_retries=0) as copy:
        _verify_download(remote, copy, lambda *_: None)
        return copy.compute_sha256()


def _ensure_cached(
    remote: RemoteFile, project_directory: Path, mirrors: Sequence[str], validate_content: ContentValidator
) -> None:
    """Verify the cached copy of `remote`, or download and verify one. A failed download leaves no file."""
    target = remote.get_cached_file(project_directory).path
    if target.exists():
        with _append_advice(DataError, "Delete that file to fetch it again."):
            _verify_download(remote, SourceFile(target, str(target.relative_to(project_directory))), validate_content)
        return
    retry_advice = f"Run again when it can be reached, or put {remote.name} in a folder listed under `mirrors`."
    content_advice = (
        "If the new file is the one you want, update `sha256`." if remote.sha256 else "Check the `url` and `mirrors`."
    )
    with (
        _append_advice(FileUnavailableError, retry_advice),
        _fetch_temporary_copy(remote, project_directory, mirrors) as copy,
    ):
        with _append_advice(DataError, content_advice):
            _verify_download(remote, copy, validate_content)
        # Another dataset may be reading its own copy by now.
        if not target.exists():
            copy.path.replace(target)


@contextmanager
def _fetch_temporary_copy(
    remote: RemoteFile, project_directory: Path, mirrors: Sequence[str], max_retries: int = MAX_RETRIES
) -> Iterator[SourceFile]:
    """Yield an unverified copy in the cache directory, named after its origin, and delete it afterwards."""
    # The name is unique because another dataset may be fetching the same file.
    path = remote.get_cached_file(project_directory).path.with_name(f".{uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = (project_directory / mirror / remote.name for mirror in mirrors)
    try:
        if mirrored := next(filter(Path.is_file, candidates), None):
            shutil.copyfile(mirrored, path)
        else:
            transfer_file(remote, path, max_retries)
        yield SourceFile(path, f"the mirror's {remote.name}" if mirrored else redact_url(remote.url))
    except TransferError as error:
        raise FileUnavailableError(f"could not download {redact_url(remote.url)}: {error}.") from None
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _append_advice(error_type: type[DataError | FileUnavailableError], advice: str) -> Iterator[None]:
    """Re-raise any `error_type` from the body with `advice` appended to its message."""
    try:
        yield
    except error_type as error:
        raise error_type(f"{error.message} {advice}") from None


def _verify_download(remote: RemoteFile, file: SourceFile, validate_content: ContentValidator) -> None:
    """Raise DataError if `file` has the wrong checksum. Without a checksum, reject HTML and call `validate_content`."""
    if remote.sha256 is None:
        if _is_web_page(file.path):
            raise DataError(f"{file.name} is a web page, not a table.")
        validate_content(remote, file)
        return
    actual = file.compute_sha256()
    if actual != remote.sha256:
        subject = f"{file.name} is a web page, and" if _is_web_page(file.path) else file.name
        raise DataError(f"wrong checksum: {subject} has sha256 {actual}, not {remote.sha256}.")


def _is_web_page(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(_HTML_PROBE_BYTES).lstrip().lower().startswith((b"<!doctype html", b"<html"))


class TransferError(Exception):
    """A failed transfer. The message gives the reason, and never contains the URL or its credentials."""


class _BoundedRetry(Retry):
    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        """Ignore a malformed Retry-After header, and fail at once if it exceeds _MAX_RETRY_AFTER_SECONDS."""
        try:
            seconds = super().get_retry_after(response)
        except exceptions.InvalidHeader:
            return None
        if seconds and seconds > _MAX_RETRY_AFTER_SECONDS:
            raise TransferError(f"the server answered {response.status}, and asked to wait {seconds:,.0f} seconds")
        return seconds


def transfer_file(remote: RemoteFile, destination: Path, max_retries: int = MAX_RETRIES) -> None:
    """Write `remote` to `destination`. After a TransferError, `destination` may hold a partial file."""
    retry: Retry = _BoundedRetry(
        max_retries,
        status_forcelist=_RETRY_STATUSES,
        backoff_factor=BACKOFF_FACTOR,
        raise_on_status=False,
        retry_after_max=sys.maxsize,
    )
    while True:
        with requests.Session() as session, _send_request(session, remote.url, retry) as response:
            if response.status_code not in _SUCCESS_STATUSES:
                raise TransferError(f"the server answered {response.status_code}")
            try:
                return _save_body(remote, response, destination)
            except TransferError as error:
                # urllib3 retries only until the headers arrive, so an error in a streamed body is counted here.
                try:
                    retry = (response.raw.retries or retry).increment(error=error)
                except exceptions.MaxRetryError:
                    raise error from None
        retry.sleep()


def _send_request(session: requests.Session, url: str, retry: Retry) -> requests.Response:
    """Send a streaming GET request with retries and timeouts, and return the response once its headers arrive."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    timeout = CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
    with _translate_network_errors():
        return session.get(url, headers={"Accept-Encoding": "identity"}, stream=True, timeout=timeout)


def _save_body(remote: RemoteFile, response: requests.Response, destination: Path) -> None:
    """Write the response body to `destination`. A gzip-encoded body is decompressed unless it matches the checksum."""
    is_gzip = response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")
    _write_chunks(remote, _read_chunks(response, decode=not is_gzip), destination, response.raw.tell)
    # Servers send this header both for a .gz file and for transport compression. The checksum tells them apart.
    if is_gzip and SourceFile(destination, "").compute_sha256() != remote.sha256:
        with destination.open("rb") as compressed, gzip.open(compressed) as content:
            destination.unlink()
            try:
                _write_chunks(remote, iter(partial(content.read, _CHUNK_BYTES), b""), destination, compressed.tell)
            except gzip.BadGzipFile, EOFError, zlib.error:
                raise TransferError("the gzip-encoded response is corrupt") from None


def _read_chunks(response: requests.Response, decode: bool) -> Iterator[bytes]:
    with _translate_network_errors():
        yield from response.raw.stream(_CHUNK_BYTES, decode_content=decode)


def _write_chunks(
    remote: RemoteFile, chunks: Iterable[bytes], path: Path, get_received_bytes: Callable[[], int]
) -> None:
    """Write `chunks` to `path` and report progress. Raise DataError beyond the size or expansion ratio limit."""
    with path.open("wb") as stream:
        for chunk in chunks:
            stream.write(chunk)
            written_bytes = stream.tell()
            exceeds_expansion_ratio = (
                0 < get_received_bytes() < written_bytes / limits.MAX_COMPRESSION_RATIO
                and written_bytes > limits.COMPRESSION_CHECK_MIN_BYTES
            )
            if exceeds_expansion_ratio or written_bytes > limits.MAX_DOWNLOAD_BYTES:
                raise DataError(
                    f"{redact_url(remote.url)} exceeds the download limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes, "
                    f"or expands to more than {limits.MAX_COMPRESSION_RATIO} times its compressed size."
                )
            report_progress(f"{written_bytes / 1e6:,.1f} MB of {remote.name} downloaded")


@contextmanager
def _translate_network_errors() -> Iterator[None]:
    """Raise TransferError instead of the libraries' errors, whose messages contain the URL with its credentials."""
    try:
        yield
    except (OSError, exceptions.HTTPError, ValueError) as error:
        raise TransferError(_describe_network_error(error)) from None


def _describe_network_error(error: BaseException | None) -> str:
    """Return a short reason for a network `error`, which does not contain the URL."""
    match error:
        case requests.ConnectTimeout():
            return f"no connection within {CONNECT_TIMEOUT_SECONDS:g} seconds"
        case requests.ReadTimeout() | exceptions.ReadTimeoutError():
            return f"no answer within {READ_TIMEOUT_SECONDS:g} seconds"
        case exceptions.ProtocolError() | exceptions.DecodeError():
            return "the file was cut off"
        case requests.exceptions.SSLError():
            return "the server's certificate was refused"
        case requests.TooManyRedirects():
            return "too many redirects"
        case requests.ConnectionError(args=(exceptions.MaxRetryError(reason=exceptions.ReadTimeoutError() as cause),)):
            return _describe_network_error(cause)
        case OSError() if not isinstance(error, requests.RequestException):
            return "the connection could not be set up; check the settings for proxies and certificates"
    return "no connection"
