"""Weeks, months, quarters and years are intervals, in `time`, `join`, `longer` and `event`."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml
from support.adoption import fit_event_study, make_adoption_panel

from fitline import FitlineError, fit

pytestmark = pytest.mark.usefixtures("skip_optional_refits")

RANDOM_VALUES = np.random.default_rng(0).normal(size=(2, 3000))
WEEKS = pd.period_range("2020-09-07", periods=80, freq="W")  # 2020 has 53 ISO weeks, and 2021 has 52
MONTHS = pd.period_range("2018-01", periods=24, freq="M")
QUARTERS = pd.period_range("2018Q1", periods=12, freq="Q")
PERIOD_FORMATS = {
    "2020-W37": WEEKS.start_time.strftime("%G-W%V"),
    "2020W37": WEEKS.start_time.strftime("%GW%V"),
    "W37 2020": WEEKS.start_time.strftime("W%V %G"),
    "202037": WEEKS.start_time.strftime("%G%V").astype(int),
    "201453": [*range(201440, 201454), *range(201501, 201520)],  # epidemiological weeks: ISO's 2014 has 52
    "2018 JAN": MONTHS.strftime("%Y %b").str.upper(),
    "2018-January": MONTHS.strftime("%Y-%B"),
    "2018 M01": MONTHS.strftime("%Y M%m"),
    "Jan 2018": MONTHS.strftime("%b %Y"),
    "2018-01": MONTHS.strftime("%Y-%m"),
    "2018.01": MONTHS.strftime("%Y.%m"),
    "201801": MONTHS.strftime("%Y%m"),
    "2018Q1": QUARTERS.astype(str),
    "Q1 2018": QUARTERS.strftime("Q%q %Y"),
}


def make_series(times, column):
    return pd.DataFrame({"when": list(times), column: RANDOM_VALUES["xy".index(column), : len(times)]})


def fit_joined(left, right, **options):
    return fit(left, join={"dataset": right, "by": "when"}, x="x", y="y", **options)


def assert_slope(result, x, y):
    assert result.details.n == len(y)
    assert result.coefficients.estimate[1] == pytest.approx(np.polyfit(x, y, 1)[0])


@pytest.mark.parametrize("spelling", PERIOD_FORMATS)
def test_lag_crosses_year_boundaries_and_is_missing_after_an_absent_period(spelling):
    frame = make_series(PERIOD_FORMATS[spelling], "y")
    expected = frame.assign(previous=frame.y.shift()).drop([0, 5, 6])
    result = fit(frame.drop(5)[::-1], time="when", derive={"previous": "lag(y)"}, x="previous", y="y")
    assert_slope(result, expected.previous, expected.y)


@pytest.mark.parametrize("measure", ["", "sales_"])
@pytest.mark.parametrize("spelling", PERIOD_FORMATS)
def test_longer_stacks_periods_that_a_lag_can_follow(spelling, measure):
    names = [f"{measure}{period}" for period in PERIOD_FORMATS[spelling]]
    values = RANDOM_VALUES[0, : 3 * len(names)].reshape(3, -1)
    wide = pd.DataFrame(values, columns=names).assign(shop=["a", "b", "c"])
    options = {"longer": True, "entity": "shop", "time": "period", "derive": {"previous": "lag(value)"}}
    assert_slope(fit(wide, **options, x="previous", y="value"), values[:, :-1].ravel(), values[:, 1:].ravel())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["2020", "2021", "2021Q1", "2021Q2"], "named for years and quarters"),
        (["1/2/2020", "1/3/2020", "1/4/2020"], "dates: day-first"),
    ],
)
def test_longer_rejects_ambiguous_periods(names, message):
    with pytest.raises(FitlineError, match=message):
        fit(pd.DataFrame(np.eye(len(names)), columns=names).assign(x=1), longer=True, x="x", y="value")


COARSE_KEYS = {
    "spelled months": (MONTHS, MONTHS.strftime("%Y-%m")),
    "first days": (MONTHS, MONTHS.start_time),
    "month codes": (MONTHS, MONTHS.strftime("%Y%m").astype(int)),
    "quarters": (QUARTERS, QUARTERS.astype(str)),
    "weeks": (WEEKS, PERIOD_FORMATS["2020-W37"]),
    "years": (pd.period_range("2015", periods=6, freq="Y"), range(2015, 2021)),
}


@pytest.mark.parametrize("name", COARSE_KEYS)
def test_each_day_joins_the_period_that_contains_it(name):
    periods, keys = COARSE_KEYS[name]
    days = pd.date_range(periods[0].start_time, periods[-1].end_time)
    left = make_series(days, "y")
    right = make_series(keys, "x")
    assert_slope(fit_joined(left, right), right.x[periods.get_indexer(days.to_period(periods.freq))], left.y)


@pytest.mark.parametrize("name", COARSE_KEYS)
def test_a_period_does_not_join_its_first_day(name):
    periods, keys = COARSE_KEYS[name]
    right = make_series(pd.date_range(periods[0].start_time, periods[-1].end_time), "x")
    with pytest.raises(FitlineError, match="`aggregate` that dataset") as error_info:
        fit_joined(make_series(keys, "y"), right)
    advice = re.findall("`((?:derive|aggregate): .*?)`", str(error_info.value).replace("COLUMN", "x"))
    aggregated = fit(right, **yaml.safe_load("\n".join(advice)), x="when", y="x").observations.observed
    np.testing.assert_allclose(aggregated, right.groupby(right.when.dt.to_period(periods.freq)).x.mean())


def test_months_join_their_last_days():
    left = make_series(MONTHS.strftime("%Y-%m"), "y")
    right = make_series(MONTHS.end_time.date, "x")
    assert_slope(fit_joined(left, right), right.x, left.y)


def test_scattered_mondays_are_days_and_not_weeks():
    right = make_series(pd.date_range("2020-09-01", "2022-04-01"), "x")
    left = make_series(WEEKS.start_time[::7], "y")
    assert_slope(fit_joined(left, right), right.set_index("when").x[left.when], left.y)


@pytest.mark.parametrize("frequency", ["h", "D"])
@pytest.mark.parametrize("right_zone", [None, "UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Chicago"])
def test_times_join_as_written_unless_both_have_a_zone(zone, right_zone, frequency):
    times = pd.date_range("2023-02-01", periods=30, freq=frequency, tz=zone)
    left = make_series(times, "y")
    right = make_series(times.tz_convert(right_zone) if right_zone else times.tz_localize(None), "x")
    assert_slope(fit_joined(left, right), right.x, left.y)


def test_utc_hours_join_the_local_day_that_contains_them():
    hours = pd.date_range("2023-03-20", periods=480, freq="h", tz="Europe/Berlin")  # across a change of the clocks
    right = make_series(hours.normalize().unique(), "x")
    left = make_series(hours.tz_convert("UTC"), "y")
    assert_slope(fit_joined(left, right), right.set_index("when").x[hours.normalize()], left.y)


@pytest.mark.parametrize(
    ("frequency", "format_periods", "delay"),
    [
        ("M", lambda periods: periods.strftime("%Y-%m"), "2 days"),
        ("M", lambda periods: periods.start_time, "27 days"),
        ("M", lambda periods: periods.end_time.date, "2 days"),
        ("M", lambda periods: periods.strftime("%Y%m").astype(int), "2 days"),
        ("M", lambda periods: periods.start_time.tz_localize("America/Chicago"), "0 days"),
        ("Q", lambda periods: periods.astype(str), "45 days"),
        ("W", lambda periods: periods.start_time, "3 days"),
        ("D", lambda periods: periods.start_time, "14 hours"),
        ("Y", lambda periods: periods.year, "200 days"),
    ],
)
@pytest.mark.parametrize("absent_year", [None, 2001, 2004])
def test_the_period_that_contains_a_treatment_is_period_0(frequency, format_periods, delay, absent_year):
    frame = make_adoption_panel().query("year != @absent_year")
    periods = pd.period_range("2022-01-03", periods=9, freq=frequency)
    starts = dict(enumerate(periods.start_time + pd.Timedelta(delay), 2000))
    dated = frame.assign(year=format_periods(periods[frame.year - 2000]), adopted=frame.adopted.map(starts))
    pd.testing.assert_frame_equal(fit_event_study(dated).event, fit_event_study(frame).event)


def test_treatment_date_between_weekly_dates_is_ambiguous():
    frame = make_adoption_panel()
    sundays = pd.date_range("2022-01-02", periods=9, freq="7D")
    wednesdays = dict(enumerate(sundays + pd.Timedelta(days=3), 2000))
    dated = frame.assign(year=sundays[frame.year - 2000], adopted=frame.adopted.map(wednesdays))
    with pytest.raises(FitlineError, match="If those start their weeks") as error_info:
        fit_event_study(dated)
    settings = yaml.safe_load(re.search("`(derive.*?)`", str(error_info.value))[1])
    pd.testing.assert_frame_equal(
        fit_event_study(dated, **settings, time="week_number", event="treated_week").event, fit_event_study(frame).event
    )


def test_week_codes_do_not_join_dates():
    with pytest.raises(FitlineError, match="write weeks as 2020-W37"):
        fit_joined(make_series(WEEKS.start_time, "y"), make_series(PERIOD_FORMATS["202037"], "x"))


def test_a_treatment_at_local_midnight_belongs_to_its_local_month():
    frame = make_adoption_panel()
    starts = dict(enumerate(MONTHS.start_time.tz_localize("Asia/Tokyo"), 2000))
    dated = frame.assign(year=MONTHS[frame.year - 2000].astype(str), adopted=frame.adopted.map(starts))
    pd.testing.assert_frame_equal(fit_event_study(dated).event, fit_event_study(frame).event)


def test_event_of_0_is_ambiguous_only_if_it_may_mean_never_treated():
    frame = make_adoption_panel()
    waves = frame.assign(year=frame.year - 2000, adopted=(frame.adopted - 2000).fillna(0))
    with pytest.raises(FitlineError, match="never treated"):
        fit_event_study(waves)
    pd.testing.assert_frame_equal(fit_event_study(waves, missing={"adopted": [0]}).event, fit_event_study(frame).event)
    assert fit_event_study(waves, missing={"adopted": []}).details.event.controls == 7  # the last cohort
    assert fit_event_study(waves.assign(adopted=waves.adopted.where(waves.unit < 26))).details.event.controls == 5


def test_error_for_too_many_periods_names_the_time_column():
    with pytest.raises(FitlineError, match="'year' has 3,000 periods"):
        fit_event_study(make_adoption_panel(cohorts=((1500, 2), (None, 2)), years=range(1, 3001)))


@pytest.mark.parametrize(
    "years",
    [
        range(1925, 1970),
        range(1915, 2005),
        range(1945, 2035),
        [1950, 1960, 2020],
        [1931, 1935, 1948, 1955, 1967, 1980, 1991, 2002],
    ],
)
@pytest.mark.parametrize("spelling", ["%m/%d/%y", "%d-%b-%y"])
def test_two_digit_years_are_parsed_as_a_contiguous_range(years, spelling):
    dates = pd.DatetimeIndex([f"{year}-03-{day}" for year in years for day in (13, 24)])
    days = (dates - pd.Timestamp(0)).days
    frame = make_series(dates.strftime(spelling), "y")
    np.testing.assert_allclose(fit(frame, x="when", y="y").coefficients.estimate, np.polyfit(days, frame.y, 1)[::-1])


def test_two_digit_years_that_span_a_century_are_rejected():
    with pytest.raises(FitlineError, match="century"):
        fit(make_series([f"03/24/{year:02}" for year in range(100)], "y"), x="when", y="y")


def test_pandas_week_ranges_are_periods_and_other_ranges_stay_text():
    weeks = pd.period_range("2020-01-06", periods=60, freq="W")
    walks = np.random.default_rng(0).normal(size=(60, 2)).cumsum(axis=0)
    frame = pd.DataFrame({"week": weeks, "x": walks[:, 0], "y": walks[:, 1]})
    expected = fit(frame, x="x", y="y")
    actual = fit(frame.astype({"week": str}), x="x", y="y")
    assert (actual.details.errors, actual.answer) == ("serial", expected.answer)
    frame["span"] = ["2020-01-01/2020-06-30", "2020-01-01/2020-12-31"] * 30
    assert len(fit(frame, x="span", y="y").details.categories) == 1


def test_api_accepts_date_objects_in_predict():
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=30), "y": np.sqrt(np.arange(30))})
    days = ["2020-02-10", frame.day[0].date().replace(month=2, day=10), pd.Timestamp("2020-02-10")]
    predictions = fit(frame, x="day", y="y", predict=[{"day": day} for day in days]).predictions
    assert len(predictions) == 3
    assert predictions.prediction.nunique() == 1
