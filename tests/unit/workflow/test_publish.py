import json
from pathlib import Path

import pytest

from fitline.errors import ConfigError
from fitline.results.layout import MANIFEST, TOP_LEVEL_FILES, read_published_names
from fitline.workflow.serialization import save_record
from fitline.workflow.steps.publishing import BuildOutcome, run_manifest, run_publish


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (".fitline", "results", "outside"):
        Path(name).mkdir()
    for name in (".fitline/fit.png", ".fitline/report.md", "outside/fit.png"):
        Path(name).write_text(name)


def publish_files(*names):
    save_record(BuildOutcome({name: f".fitline/{Path(name).name}" for name in names}, [], [], {}), Path("outcome"))
    run_manifest(outcome=Path("outcome"), manifest=MANIFEST, file_list=Path("names"), format_error=str)
    run_publish(
        outcome=Path("outcome"),
        file_list=Path("names"),
        pages=[Path("results", name) for name in names if name in TOP_LEVEL_FILES],
    )


def test_only_files_that_were_published_are_ever_removed():
    publish_files("report.md", "regressions/a/fit.png", "regressions/b/fit.png")
    Path("results/regressions/b/mine").write_text("mine")
    publish_files("report.md")
    remaining = sorted(str(path.relative_to("results")) for path in Path("results").rglob("[!.]*"))
    assert remaining == [
        "regressions",
        "regressions/b",
        "regressions/b/mine",
        "report.md",
    ] and read_published_names() == ["report.md"]


def test_a_tampered_manifest_cannot_modify_files_outside_results():
    Path("results/regressions").mkdir()
    for link in ("results/link", "results/regressions/a"):
        Path(link).symlink_to(Path("outside").absolute())
    names = ["../outside/fit.png", str(Path("outside/fit.png").absolute()), "link/fit.png", "regressions/a/fit.png"]
    MANIFEST.write_text(json.dumps(dict.fromkeys(names, 4)))
    with pytest.raises(ConfigError, match="symbolic link"):
        publish_files("regressions/a/fit.png")
    publish_files()
    assert Path("outside/fit.png").read_text() == "outside/fit.png"
