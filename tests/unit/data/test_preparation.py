"""Tests of `longer`, `join`, `derive` and `aggregate`, with pandas as the reference."""

import numpy as np
import pandas as pd
import pytest
from support.tables import read_table

from fitline import FitlineError, fit
from fitline.config.dataset import DatasetConfig
from fitline.config.load import validate_section
from fitline.config.project import ProjectConfig
from fitline.data.read import read_dataset
from fitline.data.store import Store
from fitline.pipeline.datasets import prepare_table
from fitline.verification.derivations import DERIVATION_TOLERANCE

RNG = np.random.default_rng(0)
PANEL = (
    pd.DataFrame({"team": np.repeat(list("abcdef"), 10), "year": np.tile(np.arange(2000, 2010), 6)})
    .assign(x=RNG.normal(10, 3, 60).round(2), y=RNG.integers(0, 9, 60) * 1.0)
    .assign(x=lambda frame: frame.x.where(frame.index % 11 > 0))
    .sample(50, random_state=0, ignore_index=True)
)


@pytest.fixture
def prepare_frame(tmp_path):
    """Return a function that applies dataset settings to a frame and returns the result as a DataFrame.

    The frame is read from up to three files, and so has several blocks. The function's `table` attribute holds the
    last Table.
    """

    def prepare(frame=PANEL, others=None, **settings):
        for file_index, row_indices in enumerate(np.array_split(np.arange(len(frame)), min(3, len(frame) // 3))):
            frame.iloc[row_indices].to_csv(tmp_path / f"part{file_index}.csv", index=False)
        joined_tables = {}
        for name, other in (others or {}).items():
            other.to_csv(tmp_path / f"{name}.csv", index=False)
            joined_tables[name] = read_table(tmp_path, f"{name}.csv")
        dataset = validate_section(DatasetConfig, {"path": "part*.csv", **settings})
        (tmp_path / "store").mkdir(exist_ok=True)
        prepare.table = table = prepare_table(
            [read_dataset(dataset, tmp_path, Store())[0]],
            dataset.read_options,
            Store(tmp_path / "store"),
            joined_tables,
        )
        assert all((column.discrepancy or 0) <= DERIVATION_TOLERANCE for column in table.columns)
        return pd.DataFrame({column.name: list(table.load_column(column)) for column in table.columns})

    return prepare


def get_lagged_column(column, years):
    """Return `column` of PANEL from the same team's row `years` earlier."""
    return PANEL[["team", "year"]].merge(PANEL.assign(year=PANEL.year + years), how="left")[column]


BY_YEAR = PANEL.groupby("year").x
EXPECTED_BY_EXPRESSION = {
    "x - mean(x, by = year)": PANEL.x - BY_YEAR.transform("mean"),
    "median(x) + sum(y, by = [team]) + sd(x, by = team)": PANEL.x.median()
    + PANEL.groupby("team").y.transform("sum")
    + PANEL.groupby("team").x.transform("std"),
    "max(x, by = year) - min(x)": BY_YEAR.transform("max") - PANEL.x.min(),
    "count(by = c(team, y)) + count(x)": PANEL.groupby(["team", "y"]).y.transform("size") + PANEL.x.count(),
    "scale(x, by = year)": (PANEL.x - BY_YEAR.transform("mean")) / BY_YEAR.transform("std"),
    "rank(-y, by = team) + rank(x)": PANEL.groupby("team").y.rank(ascending=False) + PANEL.x.rank(),
    "mean(y > 3, by = team)": (PANEL.y > 3).groupby(PANEL.team).transform("mean"),
    "min(x, y, 5) + max(y, 2)": np.minimum(np.minimum(PANEL.x, PANEL.y), 5) + np.maximum(PANEL.y, 2),
    "round(x / 3, 1) + floor(x) + round(x)": (PANEL.x / 3).round(1) + np.floor(PANEL.x) + PANEL.x.round(),
    "coalesce(x, mean(x), 0)": PANEL.x.fillna(PANEL.x.mean()),
    "ifelse(y > 0, log(y), NA)": np.log(PANEL.y.where(PANEL.y > 0)),
    'ifelse(x > 10, "high", team)': PANEL.team.mask(PANEL.x > 10, "high").where(PANEL.x.notna()),
    'cut(x, [-Inf, 8, 12], labels = ["low", "mid"])': pd.cut(PANEL.x, [-np.inf, 8, 12], labels=["low", "mid"]).astype(
        object
    ),
    "sd(ifelse(year > 2003, x, NA), by = year)": BY_YEAR.transform("std").where(PANEL.year > 2003),
    "lag(x)": get_lagged_column("x", 1),
    "lead(y, 2)": get_lagged_column("y", -2),
    "diff(x) - lag(lag(y) * 0)": PANEL.x - get_lagged_column("x", 1) - 0 * get_lagged_column("y", 2),
}


@pytest.mark.parametrize("text", EXPECTED_BY_EXPRESSION)
def test_a_derived_column_agrees_with_pandas(prepare_frame, text):
    actual = prepare_frame(entity="team", time="year", derive={"first": text, "second": "first"})
    pd.testing.assert_series_equal(actual.second, EXPECTED_BY_EXPRESSION[text], check_names=False, check_dtype=False)


def test_equal_width_bins_match_r_and_keep_their_level_order():
    frame = pd.DataFrame({"x": np.arange(0.0, 121, 5), "y": np.sin(np.arange(25))})
    terms = fit(frame, derive={"band": "cut(x, 3)"}, x="band", y="y", intercept=False).coefficients.term
    assert list(terms) == ["band[(-0.12,40]]", "band[(40,80]]", "band[(80,120.1]]"]


@pytest.mark.parametrize(
    "times",
    [
        [1990, 1995, 2005, 2010],
        [2001.25, 2001.5, 2002.0, 2002.25],
        [2018.09, 2018.1, 2018.12, 2019.01],
        [20184, 20191, 20193, 20194],
        [1_600_000_000, 1_600_003_601, 1_600_010_800, 1_600_014_400],
        [2018.4, 2019.1, 2019.3, 2019.4],
        ["2010-12-30", "2012-01-02", "2013-12-28", "2015-01-03"],
        [202311, 202312, 202402, 202403],
        ["2023-12-31", "2024-01-31", "2024-03-31", "2024-04-30"],
        [20231130, 20231229, 20240229, 20240329],
        ["2024-03-01 00:00+00:00", "2024-04-01 00:00+01:00", "2024-06-01 00:00+01:00", "2024-07-01 00:00+01:00"],
        ["2024-03-01", "2024-03-04", "2024-03-06", "2024-03-07"],
        ["2020Q4", "2021Q1", "2021Q3", "2021Q4"],
        ["2024-02-26", "2024-03-04", "2024-03-18", "2024-03-25"],
        ["2024-01-01 23:00", "2024-01-02 00:00", "2024-01-02 02:00", "2024-01-02 03:00"],
    ],
)
def test_lag_follows_time_values_and_does_not_skip_absent_periods(prepare_frame, times):
    actual = prepare_frame(pd.DataFrame({"t": times, "v": [1, 2, 3, 4]})[::-1], time="t", derive={"before": "lag(v)"})
    np.testing.assert_array_equal(actual.before, [3, np.nan, 1, np.nan])


def test_lag_uses_each_entitys_own_fiscal_year(prepare_frame):
    year_ends = {"a": "12-31", "b": "03-31", "c": "06-28"}
    rows = [(firm, f"{year}-{end}", year) for firm, end in year_ends.items() for year in (2010, 2011, 2012, 2014)]
    changed = [("d", "2010-12-31", 1), ("d", "2011-06-30", 2), ("d", "2012-06-30", 3)]
    frame = pd.DataFrame([*rows, *changed], columns=["firm", "t", "v"])
    lags = prepare_frame(frame, entity="firm", time="t", derive={"before": "lag(v)"}).before
    np.testing.assert_array_equal(lags, [np.nan, 2010, 2011, np.nan] * 3 + [np.nan, np.nan, 2])
    assert "a period of t is 1 year" in prepare_frame.table.notes[-1]


@pytest.mark.parametrize("days", [7, 14, 28])
@pytest.mark.parametrize("offset_days", [-2, 1, 3])
def test_lag_tolerates_one_shifted_date(prepare_frame, days, offset_days):
    times = pd.Timestamp("2024-01-05") + pd.to_timedelta(
        np.arange(30) * days + offset_days * (np.arange(30) == 11), "D"
    )
    lags = prepare_frame(pd.DataFrame({"t": times, "v": range(30)}), time="t", derive={"before": "lag(v, 2)"}).before
    np.testing.assert_array_equal(lags[2:], range(28))


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2020-01-05", periods=40, freq="C", weekmask="Sun Mon Tue Wed Thu"),
        pd.bdate_range("2020-01-06", periods=40, freq="C", weekmask="Mon Tue Wed Thu Fri Sat"),
        pd.date_range("2020-02-20 16:00", periods=40, freq="B", tz="America/New_York"),
    ],
)
def test_lag_skips_the_weekend_of_any_business_week(prepare_frame, times):
    lags = prepare_frame(pd.DataFrame({"t": times, "v": range(40)}), time="t", derive={"before": "lag(v)"}).before
    np.testing.assert_array_equal(lags[1:], range(39))


def test_irregular_dates_have_a_period_of_one_day(prepare_frame):
    intervals = np.random.default_rng(0).integers(1, 40, 200)
    times = pd.Timestamp("2000-01-01") + pd.to_timedelta(intervals.cumsum(), "D")
    lags = prepare_frame(pd.DataFrame({"t": times, "v": range(200)}), time="t", derive={"before": "lag(v)"}).before
    np.testing.assert_array_equal(lags.notna()[1:], intervals[1:] == 1)


def test_comparison_with_a_missing_value_is_missing_in_derive_but_passes_a_filter(prepare_frame):
    frame = pd.DataFrame({"id": [1, 2, 3], "smokes": ["yes", "no", None], "n": [1, 2, None]})
    conditions = ['smokes == "yes"', 'smokes != "no"', 'smokes in ["yes", "daily"]', "n == 1", "not n != 1"]
    derive = {f"c{index}": condition for index, condition in enumerate(conditions)}
    table = prepare_frame(frame, derive=derive, filter='smokes != "never"')
    for name in derive:
        np.testing.assert_array_equal(table[name], [1, 0, np.nan], name)


def test_transforms_run_in_a_fixed_order_and_record_row_counts(prepare_frame):
    wages = PANEL.groupby(["team", "year"], as_index=False).y.sum().rename(columns={"team": "club"})[4:]
    actual = prepare_frame(
        others={"wages": wages.assign(club=wages.club.str.upper(), y=wages.y * 2)},
        aggregate={
            "by": "team",
            "columns": {"x": "mean(x)", "ratio": "sum(both) / sum(y)", "n": "count()", "half": "n / 2"},
        },
        filter="both > 3",
        derive={"both": "y + wages.y"},
        join={"dataset": "wages", "by": [{"team": "club"}, "year"]},
    )
    kept = PANEL.merge(wages.rename(columns={"club": "team"})).query("3 * y > 3")
    groups = kept.groupby("team", as_index=False).agg(x=("x", "mean"), n=("y", "size"))
    pd.testing.assert_frame_equal(actual, groups.assign(ratio=3.0, half=groups.n / 2)[list(actual)], check_dtype=False)
    assert [(stage.name, stage.rows_out) for stage in prepare_frame.table.stages] == [
        ("join wages", 50),
        ("derive", 50),
        ("filter", len(kept)),
        ("aggregate", 6),
    ]
    assert prepare_frame.table.alerts[0].startswith("4 of 50 rows have no match in wages")


def test_join_suggests_the_nearest_spelling_of_an_unmatched_key(prepare_frame):
    left = pd.DataFrame({"team": ["Arsenal", "Man City", "Man United", "Leeds"], "x": [1, 2, 3, 4]})
    right = pd.DataFrame({"team": ["Leeds", "Manchester Utd", "Man City", "Arsenal"], "bill": [5, 6, 7, 8]})
    actual = prepare_frame(left, {"wages": right}, join={"dataset": "wages", "by": "team"})
    np.testing.assert_array_equal(actual.bill, [8, 7, np.nan, 5])
    assert "'Man United' (nearest: 'Manchester Utd')" in prepare_frame.table.console_notes[0]


WORLD_BANK_CSV = """"Data Source","World Development Indicators",

"Last Updated Date","2024-06-28",

"Country Name","Country Code","1960","1961","1962",
"Aruba","ABW","","2.5","3.5",
"Chad","TCD","","4","..",
"Peru","PER","","6","7",
"""


def test_longer_turns_year_columns_into_rows(tmp_path):
    (tmp_path / "gdp.csv").write_text(WORLD_BANK_CSV)
    table = read_table(
        tmp_path,
        "gdp.csv",
        longer={"values_to": "gdp"},
        entity="Country Code",
        time="year",
        derive={"growth": "diff(gdp)"},
    )
    assert table.load_column(table.get_column("year")).tolist() == [1960, 1961, 1962] * 3
    assert table.load_column(table.get_column("Country Name")).to_list()[2:4] == ["Aruba", "Chad"]
    np.testing.assert_array_equal(table.load_column(table.get_column("growth"))[2::3], [1, np.nan, 1])


JOINED_FRAMES = {"o": pd.DataFrame({"team": ["a", "b", "a"], "year": [1, 2, 3], "v": [1, 2, 3]})}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"entity": "team", "time": "y"}, r"part\d.csv, row \d+ and part\d.csv, row \d+ are both a in y"),
        ({"time": "year", "derive": {"v": "lag(x)"}}, "name those as `entity`"),
        ({"derive": {"v": "lag(x)"}}, "need the dataset's `time`"),
        ({"derive": {"x": "x + 1"}}, "there is a column 'x' already"),
        ({"derive": {"v": "log(y)"}}, r"derive.v: part\d.csv, row \d+: y is 0, so 'log\(y\)' is undefined"),
        ({"derive": {"v": "mean(x, year)"}}, r"write mean\(x, by = g\)"),
        ({"derive": {"v": "mean(team)"}}, "is text"),
        ({"derive": {"v": 'ifelse(y > 1, "a", 2)'}}, "mixes number and text"),
        ({"derive": {"v": "cut(x, [3, 1])"}}, "rising ends"),
        ({"derive": {"v": "__import__(x)"}}, "is not allowed"),
        ({"filter": "x > mean(x)"}, "under the dataset's `derive`"),
        ({"filter": "y = 1"}, "Compare with =="),
        ({"aggregate": {"by": "team", "columns": {"v": "x"}}}, r"as in mean\(x\)"),
        (
            {"others": JOINED_FRAMES, "join": {"dataset": "o", "by": "team"}},
            "'a' in both o.csv, row 2 and o.csv, row 4",
        ),
        ({"others": JOINED_FRAMES, "join": {"dataset": "o", "by": "year"}}, "50 of 50 rows have no match"),
        ({"others": JOINED_FRAMES, "join": {"dataset": "o", "by": {"team": "v"}}}, "the same type"),
        ({"derive": {"v": "count(x > 1)"}}, r"write sum\(x > 1\)"),
        ({"longer": True}, "no columns are named for years"),
    ],
)
def test_invalid_transform_raises_a_specific_error(prepare_frame, settings, message):
    with pytest.raises(FitlineError, match=message):
        prepare_frame(**settings)


def test_dataset_dependency_cycle_is_reported():
    datasets = {"a": {"from": "b"}, "b": {"path": "b.csv", "join": {"dataset": "a", "by": "k"}}}
    with pytest.raises(FitlineError, match="made from itself: a needs b needs a"):
        validate_section(
            ProjectConfig, {"datasets": datasets, "regressions": {"r": {"dataset": "a", "x": "x", "y": "y"}}}
        )


def test_predictions_reuse_the_fitted_means_and_breaks():
    derive = {"above": "x - mean(x, by = team)", "size": "scale(above)", "band": "cut(year, 2)"}
    model = {"derive": derive, "x": ["size", "band"], "y": "y"}
    rows = PANEL.dropna()
    fitted = fit(rows, **model).observations.fitted.to_numpy()
    by_points = fit(rows, **model, predict=rows[["x", "team", "year"]][:2].to_dict("records"))
    np.testing.assert_allclose(by_points.predictions.prediction, fitted[:2])
    by_frame = fit(rows, **model, predict=rows[:5], validate={"test": rows[:5]})
    np.testing.assert_allclose(by_frame.predictions.prediction, fitted[:5])
    assert by_frame.details.validation.test_l2 == pytest.approx(np.linalg.norm(rows.y[:5] - fitted[:5]))
    lagged = {"entity": "team", "time": "year", "derive": {"last": "lag(y)"}, "x": "last", "y": "y"}
    assert fit(PANEL, **lagged, predict={"last": 3}).predictions.prediction.notna().all()
    with pytest.raises(FitlineError, match="give its own value"):
        fit(PANEL, **lagged, predict={"y": 3})


def test_the_api_joins_a_dataframe():
    bills = pd.DataFrame({"team": list("abcdef"), "bill": [3, 1, 4, 1, 5, 6]})
    actual = fit(PANEL, join={"dataset": bills, "by": "team"}, x="bill", y="y").coefficients
    pd.testing.assert_frame_equal(actual, fit(PANEL.merge(bills), x="bill", y="y").coefficients)


def test_sentinels_are_detected_before_derive_and_aggregate(prepare_frame):
    with_sentinels = PANEL.assign(x=PANEL.x.fillna(-999))
    for transform in ({"derive": {"v": "x - mean(x)"}}, {"aggregate": {"by": "team", "columns": {"v": "mean(x)"}}}):
        with pytest.raises(FitlineError, match=r"missing: \{x: \[-999\]\}"):
            prepare_frame(with_sentinels, **transform)
    assert prepare_frame(with_sentinels, derive={"v": "ifelse(x < 0, NA, x)"}).v.min() > 0
    wide = pd.DataFrame({"k": list("abcdefghi"), "1990": [1, -999, *range(7)], "1991": range(9)})
    assert prepare_frame(wide, longer=True, missing={"value": [-999]}).value.isna().sum() == 1


def test_validation_rejects_a_predictor_that_leaks_y_from_test_rows():
    derive = {"usual": "mean(y, by = team)", "twice": "2 * usual"}
    with pytest.raises(FitlineError, match="'twice' is made from y in rows that test"):
        fit(PANEL, derive=derive, x="twice", y="y", validate={"folds": 3})
    assert fit(PANEL, derive={"v": "scale(x)"}, x="v", y="y", validate={"folds": 3}).details.validation
