"""Regression tests for studies that once had correct coefficients but a wrong conclusion, one per failure type."""

import json

import pandas as pd
import pytest
from support.paths import ROOT

from fitline import fit

CASES_DIRECTORY = ROOT / "tests/cases"
CASES = json.loads((CASES_DIRECTORY / "conclusions.json").read_bytes())
TESTED_ELSEWHERE = {"counts-as-weights", "noise-id"}  # a question, and a ranking


@pytest.mark.parametrize("name", sorted(CASES.keys() - TESTED_ELSEWHERE))
def test_conclusion_matches_expected(name):
    case = CASES[name]
    dataset = dict(case["dataset"])
    result = fit(pd.read_csv(CASES_DIRECTORY / "files" / dataset.pop("path")), **dataset, **case["regression"])
    effect = result.effects.iloc[0]
    actual = {
        "effect": effect.estimate,
        "effect_error": effect.std_error,
        "std_error": result.details.coefficients[1].std_error,
        "n": result.details.n,
    }
    for key in actual.keys() & case.keys():
        assert actual[key] == pytest.approx(case[key], rel=case.get("within", 1e-6)), key
    interval_checks = {
        "above": effect.ci_low > 0,
        "below": effect.ci_high < 0,
        "across": effect.ci_low < 0 < effect.ci_high,
    }
    assert "interval" not in case or interval_checks[case["interval"]]
    assert "verdict" not in case or effect.verdict in case["verdict"]
