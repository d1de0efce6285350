"""A messy file gives the same result as a clean one, or one error that names the cause."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from support.cases import assert_case_results, check_refused_case, write_cases
from support.in_memory import InMemoryResults
from support.paths import ROOT

pytestmark = pytest.mark.xdist_group("inputs")

X = np.round(np.random.default_rng(0).normal(50, 10, 48), 1)
Y = np.round(2 * X + np.random.default_rng(1).normal(0, 5, 48), 1)
SLOPE = np.polyfit(X, Y, 1)[0]
MONTHS = pd.period_range("2018-01", periods=48, freq="M")


def make_case(content, *, dataset=None, x="x", **expected):
    files = {"d.csv": content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content}
    return {"files": files, "dataset": {"path": "d.csv"} | (dataset or {}), "regression": {"x": x, "y": "y"}} | expected


def make_table(**columns):
    return pd.DataFrame(columns).assign(x=X, y=Y)


def insert_means(table, run_length, labels):
    """Return `table` with the rounded means of x and y after each `run_length` rows, under `labels`."""
    runs = [table[start : start + run_length] for start in range(0, len(table), run_length)]
    means = [pd.DataFrame([labels(run) | run[["x", "y"]].mean().round(1).to_dict()]) for run in runs]
    return pd.concat([part for pair in zip(runs, means, strict=True) for part in pair])


def insert_attribute_rows(table, *rows):
    header, body = table.to_csv(index=False).split("\n", 1)
    return "\n".join([header, *rows, body])


def make_join_case(left_keys, right_keys, encoding, **expected):
    case = make_case(make_table(key=np.resize(left_keys, 48)).to_csv(index=False).encode(encoding), **expected)
    case["files"]["other.csv"] = pd.DataFrame({"key": right_keys, "z": range(len(right_keys))}).to_csv(index=False)
    case["dataset"] |= {"encoding": "cp1250", "join": {"by": "key"}}
    return case | {"others": {"other": {"path": "other.csv"}}}


ALL_ROWS = {"estimate": SLOPE, "n": 48}
STACKED_PERIODS = pd.concat(
    [
        pd.DataFrame({"when": ["2018", "2019", "2018 Q1", "2018 Q2"], "x": [51.5, 47.1, 50.2, 9.0], "y": 99.0}),
        make_table(when=MONTHS.strftime("%Y %b").str.upper()),
    ]
)
SHARED_CASES = json.loads((ROOT / "tests/cases/inputs.json").read_bytes())
CASES = SHARED_CASES | {
    "annual-word": make_case(
        insert_means(make_table(month=MONTHS.strftime("%b")), 12, lambda _: {"month": "Annual"}), **ALL_ROWS
    ),
    "month-13": make_case(insert_means(make_table(month=MONTHS.month), 12, lambda _: {"month": 13}), **ALL_ROWS),
    "year-among-quarters": make_case(
        insert_means(
            make_table(when=pd.period_range("2010Q1", periods=48, freq="Q").astype(str)),
            4,
            lambda run: {"when": run.when.iloc[0][:4]},
        ),
        **ALL_ROWS,
    ),
    "years-above-months": make_case(STACKED_PERIODS, **ALL_ROWS),
    "unlabelled-means": make_case(
        insert_means(make_table(month=MONTHS.strftime("%b")), 12, lambda _: {"month": "Jahr"}),
        asks=["skip_rows: [14, 27, 40, 53]"],
    ),
    "one-annual-row": make_case(
        make_table(month=MONTHS.strftime("M%m")).to_csv(index=False) + "M13,50.2,70.1\n", **ALL_ROWS
    ),
    "symmetric-design": make_case(
        pd.DataFrame({"x": np.add.outer(range(40), np.arange(5) * 40).ravel(), "y": [0, 2, 6, 8, 10] * 40}), n=200
    ),
    "attributes-below-wide-header": make_case(
        insert_attribute_rows(make_table(name=list("ab") * 24), "Units,V,W", "[0],volts,watts"),
        asks=["skip_rows: [2, 3]"],
    ),
    "na-among-continents": make_case(make_table(s=["Asia", "Europe", "NA"] * 16), x="s", asks=["missing: {s: []}"]),
    "case-of-alleles": make_case(make_table(s=["Adh/Adh", "Adh/adh", "adh/adh"] * 16), x="s", asks=["`types`"]),
    "ordinary-months": make_case(make_table(year=MONTHS.year, month=MONTHS.strftime("M%m")), **ALL_ROWS),
    "attributes-above-counter": make_case(
        insert_attribute_rows(make_table(second=range(48)), "Unit,V,A", "Gain,10,100", "Probe,left,right"),
        asks=["skip_rows: [2, 3, 4]"],
    ),
    "numeric-attribute": make_case(
        insert_attribute_rows(make_table(year=range(1970, 2018)), "Base,2015,2015"), asks=["skip_rows: [2]"]
    ),
    "baseline-above-years": make_case(make_table(year=["baseline", *range(1971, 2018)]), **ALL_ROWS),
    "na-with-all-cells-quoted": make_case(
        make_table(s=["male", "female", "NA"] * 16).to_csv(index=False, quoting=csv.QUOTE_ALL), x="s", n=32
    ),
    "control-above-doses": make_case(make_table(dose=["control", *range(47)]), **ALL_ROWS),
    "ellipsis": make_case(make_table().to_csv(index=False) + "...,3\n…,4\n---,5\n", **ALL_ROWS),
    "na-among-words": make_case(make_table(s=["male", "female", "NA"] * 16), x="s", n=32, terms=["s[male]"]),
    "na-among-letters": make_case(make_table(s=["M", "F", "NA"] * 16), x="s", n=32, terms=["s[M]"]),
    "na-among-yes-and-no": make_case(make_table(s=["YES", "NO", "NA"] * 16), x="s", n=32, terms=["s[YES]"]),
    "na-among-codes": make_case(make_table(s=["DE", "FR", "NA"] * 16), x="s", n=48, terms=["s[FR]", "s[NA]"]),
    "na-declared-a-level": make_case(make_table(s=["a", "b", "NA"] * 16), x="s", dataset={"missing": {"s": []}}, n=48),
    "na-among-abbreviations": make_case(make_table(s=["EMEA", "APAC", "NA"] * 16), x="s", asks=["missing: {s: []}"]),
    "case-of-words": make_case(make_table(s=["no", "No", "no", "Maybe"] * 12), x="s", n=48, terms=["s[no]"]),
    "case-of-genotypes": make_case(make_table(s=["Aa", "aa", "unknown"] * 16), x="s", asks=["'Aa' and 'aa'"]),
    "case-of-identifiers": make_case(make_table(s=["x7Kqa", "X7kqa", "b"] * 16), x="s", asks=["`types`"]),
    "misread-keys": make_join_case(["Peña", "Lee", "Kim"], ["Peña", "Lee", "Kim"], "cp1252", asks=["`encoding`"]),
    "misread-letter": make_join_case(["Køge", "Lee", "Kim"], ["Køge", "Lee", "Kim"], "cp1252", asks=["`encoding`"]),
    "unaccented-keys": make_join_case(["Pena", "Lee", "Kim"], ["Peña", "Lee", "Kim"], "ascii", asks=["`encoding`"]),
    "distinct-accents": make_join_case(["Kovač", "Kovac", "Lee"], ["Kovač", "Kovac"], "cp1250", **ALL_ROWS),
    "pound-prices": make_case(make_table().assign(x=[f"£{x}" for x in X]).to_csv().encode("cp1252"), **ALL_ROWS),
    "euro-prices": make_case(make_table().assign(x=[f"€{x}" for x in X]).to_csv().encode("cp1252"), **ALL_ROWS),
    "headerless-tabs": make_case('1.2.2022\t"a, b"\t1,5\n' * 9, asks=["have a header"]),
}
CASES["mixed-encodings"] = make_case(make_table(s=["Muñoz", "MuÃ±oz", "Lee"] * 16), x="s", asks=["`encoding`"])
CASES["mixed-encodings"]["files"]["d2.csv"] = CASES["mixed-encodings"]["files"]["d.csv"]
CASES["mixed-encodings"]["dataset"]["path"] = "d*.csv"
CASES["ivreg-formula-answered"] = SHARED_CASES["ivreg-formula"] | {
    "regression": {"formula": "score ~ hours + age", "instruments": {"hours": ["voucher"]}}
}
for name, answer in {
    "attribute-rows": {"skip_rows": [2, 3, 4, 5]},
    "accented-keys": {"encoding": "cp1252"},
    "accented-filter": {"encoding": "cp1252"},
}.items():
    CASES[f"{name}-answered"] = SHARED_CASES[name] | {"dataset": SHARED_CASES[name]["dataset"] | answer}
# A shared case may allow either an error or a result. fitline raises an error for these.
REFUSED = {
    *("ivreg-formula", "event-zero-from-wave-0", "join-month-to-days", "headerless-semicolons"),
    *("attribute-rows", "attribute-rows-partly-skipped", "accented-keys", "accented-filter"),
    *(name for name, case in CASES.items() if "files" in case and "asks" in case),
}
# The case no-row-values is about result files, so tests/workflow/test_disclosure.py builds it.
ACCEPTED = sorted(CASES.keys() - REFUSED - {"no-row-values"})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return InMemoryResults(write_cases(tmp_path_factory.mktemp("inputs"), {name: CASES[name] for name in ACCEPTED}))


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_file_gives_the_expected_result(results, name):
    assert_case_results(results, name, CASES[name])


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_error_for_a_refused_file_names_the_cause(tmp_path, capsys, name):
    message = check_refused_case(tmp_path, CASES[name], capsys)
    assert any(text in message for text in CASES[name]["asks"]), message
