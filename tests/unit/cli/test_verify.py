import json

import pytest

from fitline.cli.verify import compare_results

TABLE = "regressions/r/coefficients.csv"
MODEL = "regressions/r/model.json"
FIGURE = "regressions/r/fit.png"
FILES = {
    TABLE: "term,estimate,std_error\nIntercept,2000000000.0,1000.0\ngdp,3e-13,1e-14\nnil,2e-34,0.1\n",
    MODEL: '{"n": 20, "r_squared": 0.5, "descent": {"iterations": 9}, "effects": [{"size": 1.0}]}',
    FIGURE: "pixels",
    "report.md": "The slope is 1.234.",
    "provenance.json": '{"fitline": {"version": "1"}, "libraries": {}, "inputs": {"d": "abc"}}',
}
ROUNDING_EDIT = (MODEL, "0.5", "0.5000000000001")
RELEASE_EDIT = ("provenance.json", '"1"', '"0"')


def compare_with_edits(directory, capsys, *edits):
    """Compare FILES with a copy changed by (file, old, new) `edits`, and return the exit code and output lines."""
    edited = dict(FILES)
    for name, old, new in edits:
        edited[name] = edited[name].replace(old, new)
    for build, files in (("saved", edited), ("rebuilt", FILES)):
        for name, text in (files | {".files.json": json.dumps(dict.fromkeys(files, 0))}).items():
            (directory / build / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / build / name).write_text(text)
    return compare_results(directory / "saved", directory / "rebuilt"), capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([], "identical"),
        ([ROUNDING_EDIT, (FIGURE, "p", "q"), ("report.md", "234", "235")], "equal within rounding"),
        ([(TABLE, "2e-34", "-4e-34"), (MODEL, "9", "10")], "equal within rounding"),
        ([RELEASE_EDIT, (MODEL, '"n"', '"rows"'), ("report.md", "The", "A")], "equal within rounding"),
        ([(TABLE, "3e-13", "3.001e-13")], "different"),
        ([(MODEL, '"n"', '"rows"')], "different"),
        ([(MODEL, "}]}", "")], "different"),
        ([(FIGURE, "p", "q")], "different"),
        ([ROUNDING_EDIT, ("report.md", "234", "334")], "different"),
        ([RELEASE_EDIT, (TABLE, "nil,2e-34,0.1\n", "")], "different"),
        ([RELEASE_EDIT, ("provenance.json", "abc", "abd")], "different"),
    ],
)
def test_comparison_outcome_and_exit_code(tmp_path, capsys, edits, expected):
    exit_code, lines = compare_with_edits(tmp_path, capsys, *edits)
    assert lines[0].startswith(f"The results are {expected}")
    assert exit_code == (len(lines) > 1) == (expected == "different")


def test_the_largest_difference_comes_first(tmp_path, capsys):
    _, lines = compare_with_edits(tmp_path, capsys, (TABLE, "1000.0", "990.0"), (MODEL, "0.5", "0.25"))
    assert lines[1:] == [
        f"  {MODEL}: r_squared: saved 0.25, rebuilt 0.5 (50%)",
        f"  {TABLE}: row 2, std_error: saved 990.0, rebuilt 1000.0 (1%)",
    ]
