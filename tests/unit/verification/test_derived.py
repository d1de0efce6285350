"""The check of derived columns detects injected faults, and has no false positives."""

import numpy as np
import pandas as pd
import pytest
from support.tables import prepare_from, read_table

from fitline import FitlineError, fit
from fitline.config.dataset import ReadOptions
from fitline.config.load import validate_section
from fitline.data.transforms import aggregate, derive, functions, panel
from fitline.verification.derivations import DERIVATION_TOLERANCE

RNG = np.random.default_rng(0)
FRAME = (
    pd.DataFrame({"team": np.repeat(list("abcdef"), 20), "year": np.tile(np.arange(2000, 2020), 6)})
    .assign(x=RNG.normal(10, 3, 120).round(), y=RNG.normal(size=120))
    .assign(day=lambda frame: pd.to_datetime(frame.year.astype(str) + "-12-31"))
    .assign(x=lambda frame: frame.x.where(frame.index % 17 > 0))
    .sample(110, random_state=0, ignore_index=True)
)
FAILURE_MESSAGE = "derived columns against their sources"
ORIGINAL_SHIFT = panel.PanelIndex.find_shifted_rows
ORIGINAL_SORT = panel._sort_by_entity_and_time


def fit_derived_column(expression, time="year", **options):
    return fit(FRAME, entity="team", time=time, derive={"made": expression, "v": "made"}, x="v", y="y", **options)


def make_panel_ignoring_entities(table):
    """Return a faulty panel in which an entity's first row follows the last row of the previous entity."""
    rows, entities, *_ = ORIGINAL_SORT(table)
    return panel.PanelIndex(rows, np.arange(len(entities)), table.row_count, "1")


def make_panel_ignoring_absent_periods(table):
    """Return a faulty panel that numbers the periods by row index."""
    rows, entities, *_ = ORIGINAL_SORT(table)
    return panel.PanelIndex(rows, np.arange(len(rows)) + 100 * entities.astype(int), table.row_count, "1")


LAG_FAULTS = {
    "one too far": (panel.PanelIndex, "find_shifted_rows", lambda self, k: ORIGINAL_SHIFT(self, k + np.sign(k))),
    "one too near": (
        panel.PanelIndex,
        "find_shifted_rows",
        lambda self, k: ORIGINAL_SHIFT(self, k - np.sign(k) if abs(k) > 1 else -k),
    ),
    "across entities": (derive, "build_panel_index", make_panel_ignoring_entities),
    "across an absent period": (derive, "build_panel_index", make_panel_ignoring_absent_periods),
}


@pytest.mark.parametrize("fault", LAG_FAULTS)
@pytest.mark.parametrize("time", ["year", "day"])
@pytest.mark.parametrize("expression", ["lag(x)", "lead(x, 2) + lead(x)", "x - mean(diff(x), by = year)"])
def test_a_wrong_lag_fails_the_run(monkeypatch, fault, time, expression):
    monkeypatch.setattr(*LAG_FAULTS[fault])
    with pytest.raises(FitlineError, match=FAILURE_MESSAGE):
        fit_derived_column(expression, time, filter="year > 2002")


@pytest.mark.parametrize("expression", ["mean(x, by = team)", "x / sd(x)", "scale(x, by = year)", "cut(x, 3)"])
def test_a_wrong_summary_fails_the_run(monkeypatch, expression):
    original = derive.summarize_by_group
    monkeypatch.setattr(derive, "summarize_by_group", lambda *args: original(*args) * (1 + 1e-9))
    with pytest.raises(FitlineError, match=FAILURE_MESSAGE):
        fit_derived_column(expression)


@pytest.mark.parametrize("expression", ["median(x, by = team)", "rank(x, by = team)", "count(x, by = year)"])
def test_a_row_in_the_wrong_group_fails_the_run(monkeypatch, expression):
    original = derive.group_rows
    monkeypatch.setattr(derive, "group_rows", lambda *args: (original(*args)[0], original(*args)[1].reverse()))
    with pytest.raises(FitlineError, match=FAILURE_MESSAGE):
        fit_derived_column(expression)


def test_a_fault_within_a_row_fails_only_the_regressions_that_use_it(monkeypatch):
    original = functions._select_by_condition
    monkeypatch.setattr(
        functions, "_select_by_condition", lambda truth, yes, no: original(np.nan_to_num(truth), yes, no)
    )
    with pytest.raises(FitlineError, match=FAILURE_MESSAGE):
        fit_derived_column('ifelse(x > 10, "high", "low")')
    assert fit(FRAME, derive={"v": "ifelse(x > 10, 1, 0)"}, x="x", y="y").details.check.passed


def test_a_wrong_aggregate_fails_the_run(monkeypatch):
    original = aggregate.summarize_by_group
    monkeypatch.setattr(aggregate, "summarize_by_group", lambda *args: original(*args)[::-1])
    with pytest.raises(FitlineError, match=FAILURE_MESSAGE):
        fit(FRAME, aggregate={"by": "year", "columns": {"v": "sum(x) / count()"}}, x="year", y="v")


def test_discrepancy_propagates_through_later_steps(monkeypatch, tmp_path):
    monkeypatch.setattr(*LAG_FAULTS["one too far"])
    FRAME.to_csv(tmp_path / "d.csv", index=False)
    source_table = read_table(
        tmp_path, "d.csv", entity="team", time="year", derive={"last": "lag(x)"}, filter="year > 2010"
    )
    steps = {
        "longer": {"columns": ["last", "x"], "names_to": "which"},
        "aggregate": {"by": "team", "columns": {"usual": "mean(value)"}},
    }
    teams = prepare_from(source_table, validate_section(ReadOptions, steps))
    steps = {"join": {"dataset": "teams", "by": "team"}, "derive": {"twice": "2 * usual", "sound": "2 * x"}}
    joined_table = prepare_from(source_table, validate_section(ReadOptions, steps), {"teams": teams})
    assert [joined_table.get_column(name).discrepancy for name in ("twice", "sound", "x")] == [1, 0, None]


@pytest.mark.parametrize(
    "expression",
    [
        "rank(mean(x / 10, by = team)) + (x / 10 > mean(x / 10, by = year))",
        'ifelse(team in ["a", "b"] and not is.na(x) or x > 12, "in", NA)',
        'coalesce(lag(team), "first")',
        'year(max(day, "2010-06-01")) - month(lag(day)) + (day - "2005-01-01") / pi',
        'ifelse(day >= "2010-01-01", day, "2000-01-01")',
        "cut(scale(x), [-Inf, -1/3, 0, +Inf])",
        'cut(x, 2, labels = ["low", "high"]) == "low"',
        "round(abs(-x)^1.5, -1) + count(team, by = [year, YEAR]) + sum(1)",
        "coalesce(sd(ifelse(year > 2003, x, NA), by = year), -1)",
    ],
)
def test_correct_derived_column_is_among_the_agreements(expression):
    result = fit(
        FRAME, entity="team", time="year", derive={"v": expression}, x="year", y="y", filter="is.na(v) or year > 0"
    )
    (item,) = (item for item in result.details.check.agreements if item.quantity == "derived columns")
    assert item.passed


def make_random_calendar(rng):
    """Return a panel of three entities with absent periods and, at random, shifted or staggered dates."""
    counts = np.arange(rng.choice([4, 12, 40]))
    start = pd.Timestamp("2019-11-29")
    frequency = rng.choice(["s", "h", "12h", "36h", "D", "B", "2D", "3B", "5D", "W", "4W", "ME", "BME", "QS", "YE"])
    dates = pd.date_range(start, periods=len(counts), freq=str(frequency))
    time_format = rng.choice(["date", "date", "%Y%m%d", "%Y%m", "%Y.%m", "count", "fraction"])
    frames = []
    for entity in "abc":
        day_offsets = rng.integers(-2, 3, len(counts)) * (rng.random(len(counts)) < rng.choice([0, 0, 0.1, 1]))
        day_offsets += rng.choice([0, 0, 0, 1])
        times = dates + pd.to_timedelta(day_offsets, "D")
        if time_format in ("count", "fraction"):
            times = 1990 + (counts * 5 + day_offsets) / (1 if time_format == "count" else 20)
        elif time_format != "date":
            times = times.strftime(str(time_format)).astype(float)
        frame = pd.DataFrame({"e": entity, "t": times, "v": rng.normal(size=len(counts))})
        frames.append(frame.drop_duplicates("t").sample(frac=rng.choice([1, 0.9, 0.6]), random_state=rng))
    return pd.concat(frames)


def has_false_positive(seed, directory):
    make_random_calendar(np.random.default_rng(seed)).to_csv(directory / "d.csv", index=False)
    try:
        table = read_table(directory, "d.csv", entity="e", time="t", derive={"a": "lag(v)", "b": "lead(v, 3)"})
    except FitlineError:  # the times are not evenly spaced
        return False
    return max(table.get_column(name).discrepancy for name in "ab") > DERIVATION_TOLERANCE


def test_random_calendars_cause_no_false_positive(tmp_path):
    assert not [seed for seed in range(40) if has_false_positive(seed, tmp_path)]
