"""The example project through real Snakemake, against the published figures of its studies."""

import json
import os
import posixpath
import re
import shutil
import socket

import numpy as np
import pandas as pd
import pytest
from support.paths import DATA, ROOT, needs_shared
from support.projects import Project

from fitline.config.load import load_config

pytestmark = pytest.mark.xdist_group("example")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("example"), cold_start=True)
    (project.directory / "data").mkdir()
    shutil.copy(ROOT / "data/epl_standings.csv", project.directory / "data")
    config = (ROOT / "config.yaml").read_text("utf-8").replace("../shared/data", json.dumps(str(DATA)))
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        local_url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        project.write("config.yaml", config.replace("https://raw.githubusercontent.com", local_url))
        project.console = project.run_snakemake()
    return project


def assert_rounds_to(actual, *expected_texts):
    """Assert that each value of `actual` equals its expected text when rounded to that text's decimals."""
    decimals = [len(text.partition(".")[2]) for text in expected_texts]
    assert [f"{value:.{count}f}" for value, count in zip(actual, decimals, strict=True)] == list(expected_texts)


def test_points_on_wins(example):
    assert_rounds_to(example.read_table("wins_points").descent_estimate, "12.372885262", "2.823795747")
    assert_rounds_to(
        example.read_table("wins_points", "predictions").descent_prediction, "12.4", "40.6", "68.8", "83.0"
    )
    assert_rounds_to(example.read_table("wins_draws_points").estimate[1:], "3.0", "1.0")


def test_rank_on_games_played(example):
    table = example.read_table("played_rank")
    assert_rounds_to(table.descent_estimate, "0.007266435986", "0.276124567474")
    assert table.loc[1, ["estimate", "std_error", "p_value"]].isna().all()
    predicted = example.read_table("played_rank", "predictions")
    np.testing.assert_allclose(predicted[["prediction", "descent_prediction"]], 10.5, rtol=1e-12)
    assert re.search(
        r"Intercept +0\.0073 .*\nplayed +0\.2761 ",
        example.read_result_files()["regressions/played_rank/statsmodels.txt"].decode(),
    )
    assert "rank-deficient" in example.report and "rank-deficient" in example.console


def test_points_on_goals(example):
    table, model = example.read_table("goals_points"), example.read_model_json("goals_points")
    # The published figures carry the rounding of a million looped steps, which reaches their last digit.
    np.testing.assert_allclose(table.descent_estimate, [2.730295223536, 0.980695543633], rtol=0, atol=1e-12)
    np.testing.assert_allclose(table.estimate, [2.7320304686089685, 0.9806635460888629], rtol=1e-13)
    predicted = example.read_table("goals_points", "predictions").descent_prediction
    np.testing.assert_allclose(predicted, [87.07011197597255, 65.49481001604704], rtol=1e-13)
    assert (model["n"], model["descent"]["status"], model["descent"]["iterations"]) == (380, "stopped_short", 10**6)
    explanation = model["explanation"]
    assert_rounds_to(
        [explanation[key] for key in ("y_before", "y_after", "explained", "unexplained")], "89", "64", "-21.6", "-3.4"
    )
    assert "stopped short" in example.report and "stopped short" not in example.console


@needs_shared
def test_salary_on_hits(example):
    table, model = example.read_table("salary_hits"), example.read_model_json("salary_hits")
    by_sklearn = [row["peers"]["scikit-learn"] for row in model["coefficients"]]
    np.testing.assert_allclose([table.estimate, by_sklearn], [[5.130516815681594, 0.015133526180843]] * 2, rtol=1e-13)
    assert_rounds_to(table.descent_estimate, "5.13000121", "0.01513772")
    assert (model["descent"]["iterations"], model["descent"]["status"]) == (32, "stopped_short")
    assert "neighbouring rows" not in example.report
    assert "Adding free agency and arbitration improves the fit" in example.report


def test_landscape_runs_have_the_published_outcomes(example):
    runs = pd.read_csv(example.results / "landscapes/two_peaks/runs.csv").set_index(["start", "rate"])
    selected_runs = runs.loc[[(0, 1), (0, 0.1), (3.25, 5), (0, 5), (12, 1)]]
    assert list(selected_runs.outcome) == ["best_optimum", "best_optimum", "lesser_optimum", "not_settled", "flat"]
    assert list(selected_runs.steps) == [14, 203, 19, 20_000, 0]
    assert_rounds_to(selected_runs.x[:3], "-0.9998", "-0.9998", "3.0000")


def test_teaching_examples_show_their_intended_findings(example):
    assert example.read_model_json("residuals")["true_coefficients"] == {"Intercept": 1, "x": 0.5}
    assert "is its residual" in example.report
    assert example.read_model_json("overfitting")["validation"]["clearly_worse"]
    assert "only 4 rows per term" in example.read_result_files()["regressions/overfitting/details.md"].decode()
    assert "so why 2.82?" in example.report
    compared = [run["status"] for run in example.read_model_json("learning_rates")["compared_descents"]]
    assert compared == ["stopped_short", "diverged", *["converged"] * 4]


def test_the_first_page_has_chapters_and_verdicts(example):
    first_page = example.report.partition("## Background")[0]
    assert re.findall("(?m)^### (.*)", first_page)[:3] == ["Football", "Baseball", "More on football"]
    assert "Each extra goal scored goes with 0.98 more points (95% CI 0.92 to 1.0). **It holds.**" in first_page
    assert "**It is inconclusive.**" in first_page


def test_lags_exclude_seasons_with_more_matches(example):
    assert example.read_model_json("relegation")["n"] == 18 * 17


def test_the_report_has_valid_links_and_complete_provenance(example):
    pages = {name: content.decode() for name, content in example.read_result_files().items() if name.endswith(".md")}
    linked = set()
    for name, page in pages.items():
        assert not re.search(r"\b(nan|inf|None)\b|\{\{", page), name
        targets = re.findall(r"\]\(([^#)]+)", page)
        linked |= {posixpath.normpath(posixpath.join(posixpath.dirname(name), target)) for target in targets}
    assert (
        {name for name in example.read_result_files() if name.endswith((".png", ".md"))}
        <= linked
        <= example.read_result_files().keys()
    )
    assert len(example.report.split()) <= 5000
    assert len(pd.read_csv(example.results / "summary.csv")) == len(
        load_config([ROOT / "config.yaml"]).project.expanded_regressions
    )
    provenance = json.loads((example.results / "provenance.json").read_bytes())
    assert len(provenance["inputs"]["epl"]["data/epl_standings.csv"]) == 64
    assert provenance["seeds"]["simulations"]["ten_points"] == 33
    assert provenance["libraries"]["numpy"] == np.__version__
    assert "localrule" not in example.console
    assert "localrule ols" in next((example.directory / ".snakemake/log").iterdir()).read_text()


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="chromium is not installed")
def test_the_html_report_renders_offline_in_a_browser(example):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        requested, console_messages = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        report_url = (example.results / "report.html").as_uri()
        page.goto(report_url)
        assert [url for url in requested if not url.startswith("data:")] == [report_url]
        assert not console_messages
        loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0 && image.alt.length > 9)")
        assert loaded == [True] * sum(name.endswith(".png") for name in example.read_result_files())
        for target in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
            assert (
                page.locator(f"[id='{target[1:]}']").count()
                if target[0] == "#"
                else (example.results / target).exists()
            )
        assert page.locator("mfrac").first.bounding_box()["height"] > 25
        page.click("nav >> text=Can ten noisy points")
        assert 0 <= page.locator("#regression-residuals").bounding_box()["y"] + 1 < 60
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.emulate_media(media="print")
        assert not page.locator("nav").is_visible()


def test_the_lasso_reduces_the_test_error_of_the_overfitted_model(example):
    ols_rmse, lasso_rmse = (
        example.read_model_json(name)["validation"]["test_rmse"] for name in ("overfitting", "lasso")
    )
    assert lasso_rmse < 0.92 * ols_rmse
