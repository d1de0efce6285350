"""Regression tests for classes of files that were once silently misread or wrongly rejected."""

import json
import re

import pytest
import yaml
from support.paths import ROOT
from support.tables import read_table

from fitline.config.load import validate_section
from fitline.config.regression import ModelConfig
from fitline.errors import FitlineError
from fitline.pipeline.regression import run_regression

CASES_DIRECTORY = ROOT / "tests/cases"
CASES = json.loads((CASES_DIRECTORY / "cases.json").read_bytes()) | json.loads(
    (CASES_DIRECTORY / "reading.json").read_bytes()
)
CASES = {name: case for name, case in CASES.items() if "others" not in case}  # those are in test_leakage.py
# A case may allow an error instead of a result. fitline must raise one for these, and must read all others.
AMBIGUOUS_CASES = {
    *("short-row", "coded-gap", "coded-gap-sensor", "removed-typo", "plus-in-x", "commented-row"),
    *("stacked-tables", "percent-and-share", "late-decimal-comma"),
    *("leak-by-source", "zero-for-gap", "countries-and-blocs", "parts-and-both"),
}
SECOND_SUGGESTION_CASES = {"parts-and-both"}  # The error's second suggested setting is the correct one.


def fit_case(case, **settings):
    table = read_table(CASES_DIRECTORY / "files", **case["dataset"] | settings)
    return run_regression(validate_section(ModelConfig, case["regression"]), table).record


def assert_matches_case(record, case):
    first_slope = record.coefficients[1]
    actual = {"estimate": first_slope.estimate, "std_error": first_slope.std_error, "n": record.n}
    for key in actual.keys() & case.keys():
        assert actual[key] == pytest.approx(case[key], rel=1e-9), key
    assert [row.term for row in record.coefficients[1:]] == case.get("terms") or "terms" not in case
    assert record.check.passed


@pytest.mark.parametrize("name", sorted(CASES.keys() - AMBIGUOUS_CASES))
def test_an_unambiguous_file_is_read_correctly(name):
    assert_matches_case(fit_case(CASES[name]), CASES[name])


@pytest.mark.parametrize("name", sorted(AMBIGUOUS_CASES))
def test_an_ambiguous_file_raises_an_error_that_suggests_the_correct_setting(name):
    case = CASES[name]
    with pytest.raises(FitlineError) as caught:
        fit_case(case)
    assert any(word in str(caught.value) for word in case["asks"]), caught.value
    if "estimate" in case:
        setting = re.findall("`(.*?)`", str(caught.value))[1 if name in SECOND_SUGGESTION_CASES else 0]
        assert_matches_case(fit_case(case, **yaml.safe_load(setting)), case)
