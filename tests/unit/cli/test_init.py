"""`fitline init` writes a config even for ambiguous data, with commented-out settings that resolve the ambiguity."""

import re

import numpy as np
import pandas as pd
import pytest
from support.tables import make_sample_frame

from fitline.cli.main import main

FRAME = make_sample_frame()[["x", "z", "y"]].round(3)
COUNTRIES = ["France", "Peru", "Chad", "Japan", "World"]
TOTAL_ROW = pd.DataFrame([FRAME.abs().sum().round(3)])
AMBIGUOUS_CASES = {
    "sentinel value in y": (FRAME.assign(y=[-999, *FRAME.y[1:]], grade=["NA", "good", "poor"] * 20), "missing", 59),
    "zeros in x": (FRAME.assign(x=np.where(FRAME.index < 4, 0, FRAME.x + 100)), "missing", 56),
    "World": (FRAME.assign(**{"the place": COUNTRIES * 12}), "filter", 48),
    "a total": (pd.concat([FRAME.abs(), TOTAL_ROW]), "footer", 60),
}


def init_ambiguous_project(project_directory, file_name):
    """Run `init`, assert that the config has an open question and fails `check`, and return its text."""
    assert main(["init", str(project_directory), "--data", str(project_directory / file_name), "--y", "y"]) == 0
    assert main(["check", str(project_directory)]) != 0
    text = (project_directory / "config.yaml").read_text("utf-8")
    assert "# OPEN: " in text
    return text


def check_and_get_row_count(project_directory, text, capsys):
    """Write `text` as the config, assert that `check` passes, and return the regression's row count."""
    (project_directory / "config.yaml").write_text(text, "utf-8")
    assert main(["check", str(project_directory)]) == 0
    return int(re.search(r"Regression y: (\d+) rows", capsys.readouterr().out)[1])


@pytest.mark.parametrize("name", AMBIGUOUS_CASES)
def test_first_suggested_setting_resolves_the_ambiguity(tmp_path, capsys, name):
    frame, key, expected_row_count = AMBIGUOUS_CASES[name]
    frame.to_csv(tmp_path / "d.csv", index=False)
    text = init_ambiguous_project(tmp_path, "d.csv")
    assert check_and_get_row_count(tmp_path, text.replace(f"# {key}:", f"{key}:", 1), capsys) == expected_row_count


def test_the_columns_come_from_the_sheet_that_has_y(tmp_path, capsys):
    with pd.ExcelWriter(tmp_path / "d.xlsx") as workbook:
        FRAME[["x", "z"]].to_excel(workbook, sheet_name="other", index=False)
        FRAME.to_excel(workbook, sheet_name="2024", index=False)
    assert (
        check_and_get_row_count(
            tmp_path, init_ambiguous_project(tmp_path, "d.xlsx").replace('# sheet: "2024"', 'sheet: "2024"'), capsys
        )
        == 60
    )


@pytest.mark.parametrize("column", ["x", "y"])
def test_required_column_with_ambiguous_values_is_kept(tmp_path, capsys, column):
    FRAME[["x", "y"]].assign(**{column: ["?", *FRAME[column][1:]]}).to_csv(tmp_path / "d.csv", index=False)
    text = init_ambiguous_project(tmp_path, "d.csv").replace("path: d.csv", 'path: d.csv\n    missing: ["?"]')
    assert check_and_get_row_count(tmp_path, text, capsys) == 59


def test_headerless_file_suggests_the_columns_key(tmp_path):
    FRAME.to_csv(tmp_path / "d.csv", index=False, header=False)
    assert "# columns: [" in init_ambiguous_project(tmp_path, "d.csv")


def test_unrecoverable_data_error_writes_no_config(tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n")
    assert main(["init", str(tmp_path), "--data", str(tmp_path / "d.csv"), "--y", "y"]) == 1
    assert not (tmp_path / "config.yaml").exists()
