"""Tests of the command line: installation from a wheel, `init`, `check`, and the examples in the docs."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.paths import ROOT, extract_code_blocks
from support.projects import LINE, REPORTING, Project
from support.tables import format_columns, make_sample_frame, read_table

from fitline.cli.main import main
from fitline.version import VERSION


def test_init_and_run_work_from_a_wheel_in_a_path_with_spaces_and_accents(project, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    environment_directory = tmp_path / "mön env"
    venv.create(environment_directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment_directory}))
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(packages)
    # Reuses the installed dependencies. The checkout is not importable, since .pth files are not read recursively.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    frame = (
        make_sample_frame()
        .assign(id=range(60), name=[f"=<b>{i}|$" for i in range(60)])
        .rename(columns={"z": "<i>z: *"})
    )
    project.write("données 1.csv", frame.to_csv(index=False))
    command = environment_directory / "bin/python", "-m", "fitline"
    project.call(*command, "init", "mon étude", "--data", "données 1.csv", "--y", "Y")
    draft = project.directory / "mon étude/config.yaml"
    draft.write_text(draft.read_text("utf-8").replace("# label:", "label:"), "utf-8")
    assert "mon étude/results/report.html" in project.call(*command, "run", "mon étude")

    study = project.directory / "mon étude"
    config = yaml.safe_load((study / "config.yaml").read_text("utf-8"))
    assert config["regressions"]["y"]["x"] == ["x", "<i>z: *", "g", "h", "site", "w"]
    page = (study / "results/report.html").read_text("utf-8")
    assert "&lt;i&gt;z" in page and "=&lt;b&gt;" in page and "<i>" not in page and "<b>" not in page
    assert "\n'=<b>0|$," in (study / "results/regressions/y/observations.csv").read_text()


def test_init_overwrites_nothing_and_check_lists_columns_without_writing(project, capsys):
    project.write(".gitignore", "mine")
    assert main(["init", str(project.directory)]) == 0
    config = (project.directory / "config.yaml").read_text()
    project.write("config.yaml", config.replace("x: x1\n", "x: x11\n"))
    assert main(["init", str(project.directory)]) == 2
    assert main(["check", str(project.directory)]) == 2
    output = capsys.readouterr().out
    assert re.search(r"x2 +number", output) and "Did you mean 'x1'" in output
    assert (project.directory / ".gitignore").read_text() == "mine" and not project.results.exists()
    project.write("config.yaml", config).run()
    assert "Adding x2 improves the fit" in project.report


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_heavy_library(project, flag):
    output = project.call(sys.executable, "-X", "importtime", "-m", "fitline", flag)
    assert not re.search(r"\| +(numpy|pydantic|snakemake)\b", output)


def test_tutorial_commands_produce_the_quoted_answer(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    (table,) = extract_code_blocks("docs/tutorial.md", "csv")
    (config,) = extract_code_blocks("docs/tutorial.md", "yaml")
    project.write("flats.csv", table)
    first, second = extract_code_blocks("docs/tutorial.md", "sh")
    for commands in (first, second):
        for line in commands.splitlines():
            arguments = shlex.split(line)[1:]
            assert project.run_fitline(*arguments) if arguments[0] == "run" else main(arguments) == 0
        report = (project.directory / "study/results/report.md").read_text("utf-8")
        project.write("study/config.yaml", config)
    (quoted,) = re.findall(r"(?m)^> (.*)", (ROOT / "docs/tutorial.md").read_text("utf-8"))
    assert quoted in report


def test_readme_commands_and_config_run(project, tmp_path_factory):
    project.write("my_table.csv", LINE.replace("y", "price"))
    install, init, run = map(shlex.split, extract_code_blocks("README.md", "sh")[1].splitlines())
    installed = tmp_path_factory.mktemp("installed")
    # Reuses the installed dependencies, so that no network is needed.
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", installed
    subprocess.run([sys.executable, "-m", *install, *offline], cwd=ROOT, check=True, capture_output=True)
    project.environment["PYTHONPATH"] = str(installed)
    project.call(installed / "bin" / init[0], *init[1:])
    assert "1 fitted and cross-checked" in project.call(installed / "bin" / run[0], *run[1:])
    del project.environment["PYTHONPATH"]
    datasets = {"epl": yaml.safe_load((ROOT / "config.yaml").read_bytes())["datasets"]["epl"]}
    project.write(datasets["epl"]["path"], (ROOT / datasets["epl"]["path"]).read_text("utf-8"))
    project.write(
        "config.yaml", {"datasets": datasets} | yaml.safe_load(extract_code_blocks("README.md", "yaml")[0])
    ).run_snakemake()
    assert project.read_table("defence").estimate[1] < 0


def test_documented_make_targets_extras_and_profiles_exist(project):
    """CI runs `make test` itself, and scripts/slurm_trial.sh the cluster's command."""
    for line in extract_code_blocks("README.md", "sh")[0].splitlines():
        project.call(*shlex.split(line, comments=True), "--dry-run", "--directory", ROOT)
    cluster = (ROOT / "docs/command.md").read_text("utf-8").partition("## On a cluster")[2]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert re.search(r"`\[(\w+)]` extra", cluster)[1] in extras
    (profile,) = re.findall(r"--profile (\w+)", cluster)
    assert (ROOT / "profiles" / profile).is_dir()


def test_documentation_links_resolve():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}, (page.name, anchor)


def test_files_page_examples_run(project, server):
    missing_value_examples, league = extract_code_blocks("docs/files.md", "yaml")
    project.write("d.csv", "age,region\n31,north\n99,?\n-999,NA\n")
    tables = [
        format_columns(read_table(project.directory, "d.csv", **yaml.safe_load(line)))
        for line in missing_value_examples.splitlines()
    ]
    assert [table["age"] for table in tables] == [["31", "99", ""], ["31", "", "-999"], ["31", "", "-999"]]
    assert [table["region"][1:] for table in tables] == [["", "NA"], ["?", "NA"], ["", "NA"]]
    matches = "Div,Date,HomeTeam,AwayTeam,FTHG,FTAG\nI1,01/09/{},A,B,1,0\nI1,01/03/{},B,A,0,0\n"
    server.replies = [matches.format(year, year + 1).encode() for year in range(2015, 2024)]
    project.write("deductions.csv", "year,team,points\n2016,A,3\n")
    project.write("config.yaml", league.replace("https://www.football-data.co.uk/", server.make_url(""))).run()
    standings = pd.read_csv(project.results / "datasets/serie_a.csv").query("team == 'A'")
    assert standings.points.tolist() == [4, 1, *[4] * 7]


def test_config_page_examples_run(project):
    project.write("config.yaml", extract_code_blocks("docs/config.md", "yaml")[0]).run()
    assert project.read_model_json("crossed")["validation"]["test_rows"] > 0
    project.write("config.yaml", extract_code_blocks("docs/config.md", "yaml")[1]).run()
    assert project.read_model_json("rate")["rate_unit"] > 1


def test_instruments_example_recovers_the_true_effect(project):
    (config,) = (block for block in extract_code_blocks("docs/designs.md", "yaml") if "instruments:" in block)
    project.write("config.yaml", config).run()
    effect = project.read_table("returns", "effects").iloc[0]
    assert effect.ci_low < 1 < effect.ci_high < 1.5
    assert re.search(r"Plain least squares gives \+(1\.9|2\.0)", project.report)


def test_python_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(extract_code_blocks("docs/python.md", "python")), names)
    assert names["result"].model.check_passed[0] and Path("fit.png").exists()


def test_run_honours_directory_and_version(project):
    assert project.run_fitline("run", "--version") == project.run_fitline("--version") == f"fitline {VERSION}\n"
    study = Project(project.directory / "study").configure()
    project.run_fitline("run", "study", "--directory", "elsewhere")
    assert not study.results.exists()
    project.run_fitline("run", "--directory", "study")
    assert study.read_result_files() == Project(project.directory / "elsewhere").read_result_files() != {}


def test_verify_reads_a_config_that_snakemakes_loader_cannot(project):
    config = "datasets: {d: {path: d.csv}}\nregressions:\n  r: {question: Does x matter?, dataset: d, x: x, y: y}\n"
    project.configure().write("config.yaml", config).run()
    assert "identical" in project.run_fitline("verify")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"explain": {"from": {"xx": 1}, "to": {"x": 2}}}, "unknown column 'xx'"),
        ({"explain": {"from": {"x": 0}, "to": {"x": 2}}}, "0 of the fitted rows"),
        ({"descent": {"start": {"w": 1}}}, "unknown term 'w'"),
        ({"validate": {"folds": 9}}, "9 folds need"),
        ({"validate": {"holdout": "x > 99"}}, "no test row"),
        ({"x": "log(x)", "predict": [{"x": -1}]}, "undefined"),
    ],
)
def test_check_reports_the_errors_that_a_run_would_raise(project, capsys, keys, message):
    project.configure(regressions={"r": {"dataset": "d", "x": "x", "y": "y"} | keys})
    assert main(["check", str(project.directory)]) != 0
    assert message in capsys.readouterr().out


def test_init_excludes_ids_sparse_columns_and_components_of_y(project):
    rng = np.random.default_rng(1)
    row_count = 900
    houses = {"Order": np.arange(1, row_count + 1), "PID": 526_000_000 + 37 * rng.permutation(row_count)}
    houses |= {f"area {n}": rng.integers(300, 2000, row_count) for n in range(25)}
    houses |= {
        f"sparse {n}": np.where(rng.random(row_count) < 0.01 * n, np.nan, rng.normal(size=row_count)) for n in range(20)
    }
    houses |= {
        f"quality {n}": rng.choice(["Gd", "Po", "TA", "NA"], row_count, p=[0.2, 0.005, 0.2, 0.595]) for n in range(28)
    }
    frame = pd.DataFrame(houses).assign(both=lambda f: f["area 0"] + f["area 1"], street="paved")
    frame["land"] = 20 * frame["area 0"] + rng.integers(9000, size=row_count)
    frame["building"] = rng.integers(10**5, size=row_count)
    frame = frame.assign(price=frame.land + frame.building, logged=lambda f: np.log(f.price))
    project.write("houses.csv", frame.to_csv(index=False, na_rep="NA"))
    assert main(["init", str(project.directory), "--data", str(project.directory / "houses.csv"), "--y", "price"]) == 0
    exclusion_reasons = dict(
        re.findall(r"# - (.*)  \(left out: (.*)\)", (project.directory / "config.yaml").read_text())
    )
    assert {name for name in exclusion_reasons if "sparse" not in name} == {
        "Order",
        "PID",
        "both",
        "street",
        "land",
        "building",
        "logged",
    }
    assert (
        exclusion_reasons["land"] == "land, building add up to price"
        and "values are missing" in exclusion_reasons["sparse 19"]
    )
    project.run()
    assert project.read_model_json("price")["n"] >= 0.9 * row_count and "quality 3[NA]" in set(
        project.read_table("price").term
    )


def test_a_simple_report_is_short_and_notes_cannot_go_stale(project):
    regression = {"dataset": "d", "x": "x", "y": "y"}
    project.configure().run()
    assert len(project.report.split()) <= 400
    regressions_with_notes = {"r": regression | {"notes": "The slope is {{ coefficients.x.estimate | 2 }}."}}
    assert project.configure(regressions=regressions_with_notes).run_and_list_jobs() == REPORTING
    assert "The slope is 1.97." in project.report
    project.configure(regressions=regressions_with_notes, figures="svg").run()
    assert (project.results / "regressions/r/fit.svg").exists()
    project.configure(regressions={"r": regression | {"notes": "{{ sigmaa }}"}})
    for output in (project.call_main("check", expect=2), project.run(expect=2)):
        assert "regressions.r.notes" in output and "Did you mean 'sigma'?" in output
    assert "The slope is 1.97." in project.report


def test_report_page_examples_run(project):
    answer, summary = map(yaml.safe_load, extract_code_blocks("docs/report.md", "yaml"))
    assert answer["datasets"] == summary["datasets"]
    project.write("config.yaml", answer | summary).run()
    assert len(project.read_table("bend", "tests")) == 2 and "The residual SD is **" in project.report
    assert (project.results / "summaries/baseline/summary.csv").exists()


def test_preparation_example_runs_and_rebuilds_incrementally(project):
    shutil.copytree(ROOT / "data", project.directory / "data", ignore=shutil.ignore_patterns("downloads"))
    config = extract_code_blocks("docs/preparing.md", "yaml")[0]
    project.write("config.yaml", config)
    assert re.search(r"last_points +number", project.call_main("check"))
    project.run()
    assert list(project.read_table("by_era", "groups").era) == ["early", "late"]
    assert pd.read_csv(project.results / "rankings/ranked/ranking.csv").predictor[0] == "above"
    assert "The config fits the data." in project.call_main("check", ".")
    assert (project.results / "regressions/ranked_usual/coefficients.csv").exists() and project.report.count(
        "\n## "
    ) == 4
    assert "| join clubs |" in (project.results / "datasets/details.md").read_text("utf-8")
    jobs = project.write("config.yaml", config.replace("count()", "count(points)")).run_and_list_jobs()
    assert {job for job in jobs if job.startswith(("ingest", "clean"))} == {"clean/clubs", "clean/regulars"}


def test_init_selects_logit_for_a_binary_y(project):
    frame = make_sample_frame(200)
    project.write("d.csv", frame[["x", "z"]].assign(won=np.where(frame.y > 31, "yes", "no")).to_csv(index=False))
    project.call_main("init", "--data", "d.csv", "--y", "won")
    assert "family: logit" in (project.directory / "config.yaml").read_text()
    project.run()
    assert "percentage points in the probability of won" in project.report
