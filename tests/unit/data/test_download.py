import gzip
import hashlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from fitline.config.dataset import DatasetConfig, redact_url
from fitline.config.load import validate_section
from fitline.data.read import validate_match_file
from fitline.data.sources import download
from fitline.errors import ConfigError, DataError, FileUnavailableError
from fitline.parallel import configure_parallelism

BODY = b"x,y\n" + b"1,2\n" * 100
GZIPPED_BODY = gzip.compress(BODY)
BODY_SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def download_files(server, tmp_path, monkeypatch):
    """Return a function that sets the mock server's replies and downloads a dataset from it."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(download, "BACKOFF_FACTOR", 0)
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.3)

    def download_files(*replies, progress=lambda _: None, **settings):
        server.replies = list(replies)
        dataset = DatasetConfig.model_validate(settings or {"url": server.make_url(), "sha256": BODY_SHA256})
        with configure_parallelism(1, progress):
            return download.download_dataset_files(
                dataset, tmp_path, ["absent", "mirror"], partial(validate_match_file, dataset)
            )

    return download_files


@pytest.mark.parametrize("error_reply", [503, ("cut", BODY), "silence"], ids=["503", "truncated", "timeout"])
def test_transient_error_is_retried_and_the_file_cached(download_files, server, error_reply):
    progress_messages = []
    assert download_files(error_reply, BODY, progress=progress_messages.append)[0].path.read_bytes() == BODY
    assert download_files(404)[0].path.read_bytes() == BODY
    assert len(server.requests) == 2
    assert "downloaded" in progress_messages[-1]


@pytest.mark.parametrize(
    ("reply", "error", "message", "request_count"),
    [
        (404, FileUnavailableError, "answered 404.*mirrors", 1),
        (503, FileUnavailableError, "answered 503", 3),
        (("cut", BODY), FileUnavailableError, "cut off", 3),
        ("silence", FileUnavailableError, "no answer", 3),
        (b"<!DOCTYPE html><p>Sign in", DataError, "wrong checksum.*web page", 1),
        (b"x,y\n", DataError, "wrong checksum", 1),
        ((300, {}, BODY), FileUnavailableError, "answered 300", 1),
        ((429, {"Retry-After": 3600}, b""), FileUnavailableError, "asked to wait 3,600 seconds", 1),
    ],
    ids=["404", "503", "truncated", "timeout", "html", "wrong content", "300", "wait"],
)
def test_persistent_error_leaves_no_file(download_files, server, tmp_path, reply, error, message, request_count):
    with pytest.raises(error, match=message):
        download_files(reply)
    assert len(server.requests) == request_count
    assert not list((tmp_path / "data/downloads").iterdir())


def test_mirror_takes_precedence_over_the_network_and_is_verified(download_files, server, tmp_path):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror/table.csv").write_bytes(b"other")
    with pytest.raises(DataError, match="wrong checksum: the mirror's"):
        download_files(BODY)
    (tmp_path / "mirror/table.csv").write_bytes(BODY)
    cached = download_files(404)[0].path
    assert (cached.read_bytes(), server.requests) == (BODY, [])
    cached.write_bytes(b"damaged")
    with pytest.raises(DataError, match="Delete that file"):
        download_files(BODY)


def make_season_csv(year, division="E0"):
    matches = f"{division},01/09/{year},A,B,1,0\n{division},01/03/{year + 1},B,A,1,0\n"
    return f"Div,Date,HomeTeam,AwayTeam,FTHG,FTAG\n{matches}".encode()


def test_season_codes_are_substituted_into_the_url(download_files, server):
    league = {"url": server.make_url("m/{season}/E0.csv"), "league": {"seasons": {"from": 1999, "to": 2000}}}
    files = download_files(make_season_csv(1999), make_season_csv(2000), **league)
    assert [path for path, _ in server.requests] == ["/m/9900/E0.csv", "/m/0001/E0.csv"]
    assert {file.name: file.path.read_bytes() for file in files} == {
        "9900/E0.csv": make_season_csv(1999),
        "0001/E0.csv": make_season_csv(2000),
    }


def test_league_file_without_checksum_is_validated_against_its_name(download_files, server):
    league = {"url": server.make_url("E0_all.csv"), "league": {}}
    with pytest.raises(DataError, match="division Eliteserien, not E0"):
        download_files(make_season_csv(1999, "Eliteserien"), **league)
    assert download_files(make_season_csv(1999), **league)[0].path.read_bytes() == make_season_csv(1999)


@pytest.mark.parametrize(
    ("body", "message"),
    [(make_season_csv(1999, "EC"), "division EC, not E0"), (make_season_csv(2003), "season 2003-04")],
)
def test_wrong_division_or_season_from_redirect_or_mirror_is_rejected(download_files, server, tmp_path, body, message):
    league = {"url": server.make_url("m/{season}/E0.csv"), "league": {"seasons": {"from": 1999, "to": 1999}}}
    with pytest.raises(DataError, match=message):
        download_files((301, {"Location": "/other.csv"}, b""), body, **league)
    (tmp_path / "mirror/9900").mkdir(parents=True)
    (tmp_path / "mirror/9900/E0.csv").write_bytes(body)
    with pytest.raises(DataError, match=f"the mirror's.*{message}"):
        download_files(404, **league)
    assert not list((tmp_path / "data/downloads").iterdir())


@pytest.mark.parametrize("checksummed_bytes", [BODY, GZIPPED_BODY], ids=["content", "gzipped"])
def test_a_file_sent_as_gzip_matches_either_checksum(download_files, server, checksummed_bytes):
    settings = {"url": server.make_url(), "sha256": hashlib.sha256(checksummed_bytes).hexdigest()}
    assert (
        download_files((200, {"Content-Encoding": "gzip"}, GZIPPED_BODY), **settings)[0].path.read_bytes()
        == checksummed_bytes
    )


def test_retry_after_sets_the_delay(download_files, monkeypatch):
    sleep_durations = []
    monkeypatch.setattr(time, "sleep", sleep_durations.append)
    download_files((503, {"Retry-After": 7}, b""), BODY)
    assert sleep_durations == [7]


def test_a_malformed_retry_after_is_ignored(download_files):
    assert download_files((503, {"Retry-After": "soon"}, b""), BODY)[0].path.read_bytes() == BODY


def test_status_and_body_errors_share_one_retry_limit(download_files, server):
    with pytest.raises(FileUnavailableError, match="answered 503"):
        download_files(503, ("cut", BODY), 503, BODY)
    assert len(server.requests) == 3


def test_the_read_timeout_is_longer_than_the_connect_timeout(server, tmp_path, monkeypatch):
    timeouts = []
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(socket.socket, "settimeout", lambda _, seconds: timeouts.append(seconds))
    server.replies = [BODY]
    download.download_dataset_files(
        DatasetConfig.model_validate({"url": server.make_url(), "sha256": BODY_SHA256}), tmp_path, [], None
    )
    assert (timeouts[0], timeouts[-1]) == (10, 60)


def test_a_refused_connection_is_reported_without_credentials(download_files):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://me:SECRET@127.0.0.1:{closed_port.getsockname()[1]}/table.csv"
        with pytest.raises(FileUnavailableError, match=r"http://127.0.0.1:\d+/table.csv: no connection\. Run again"):
            download_files(url=url, sha256=BODY_SHA256)


def test_two_datasets_can_fetch_one_url_at_once(download_files):
    with ThreadPoolExecutor(4) as pool:
        assert {files[0].path.read_bytes() for files in pool.map(download_files, [BODY] * 4)} == {BODY}


def test_missing_ca_bundle_is_reported_as_a_connection_error(download_files, server, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "no such file")
    with pytest.raises(FileUnavailableError, match="certificates"):
        download_files(BODY, url=server.make_url().replace("http", "https"), sha256=BODY_SHA256)


def test_unescaped_password_is_rejected_without_being_shown():
    with pytest.raises(ConfigError, match="%3F") as caught:
        validate_section(DatasetConfig, {"url": "https://me:SECRET?x@example.org/a.csv", "sha256": BODY_SHA256})
    assert "SECRET" not in str(caught.value)
    assert redact_url("https://example.org/a@v1/b.csv") == "https://example.org/a@v1/b.csv"


@pytest.mark.parametrize(
    "url",
    [
        "https://me:p@ss/word@example.org/a.csv",
        "https://example.org/a.csv?token=word#x",
        "https://example.org/a.csv?user=me@example.org&key=word",
    ],
)
def test_credentials_are_redacted(url):
    assert redact_url(url) == "https://example.org/a.csv"
