import numpy as np
import pandas as pd
import pytest
import yaml
from support.tables import read_table

from fitline import FitlineError, fit
from fitline.config.specification import Specification
from fitline.errors import AmbiguousDataError
from fitline.models.design.design import make_design

COUNTRY_NAMES = [
    "South Africa",
    "Korea, Rep.",
    "Côte d'Ivoire",
    "France",
    "Peru",
    "Central African Republic",
    "Japan",
    "Chad",
]
SOURCES = {
    "World Bank": (
        COUNTRY_NAMES,
        ["World", "Euro area", "IDA & IBRD total", "East Asia & Pacific (excluding high income)"],
    ),
    "its codes": (["ZAF", "KOR", "CIV", "FRA", "PER", "CAF"], ["WLD", "EMU", "SSF", "HIC"]),
    "Our World in Data": (
        COUNTRY_NAMES,
        ["Africa", "Asia (excl. China and India)", "Low-income countries", "Non-OECD (GCP)"],
    ),
    "continents alone": (COUNTRY_NAMES, ["Europe", "South America"]),
    "UN": (COUNTRY_NAMES, ["WORLD", "Less developed regions", "South-Eastern Asia", "Australia/New Zealand"]),
    "Eurostat": (COUNTRY_NAMES, ["European Union - 27 countries (from 2020)", "Euro area – 20 countries (from 2023)"]),
    "Eurostat's codes": (["DE", "FR", "EL", "IT"], ["EU27_2020", "EA19"]),
    "OECD": (["DEU", "FRA", "USA", "JPN"], ["OECD", "G-7", "OAVG"]),
}


def make_panel(places, years=3):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"Country Name": np.repeat(places, years), "year": np.tile(range(years), len(places)) + 2000})
    return frame.assign(x=rng.normal(size=len(frame)), y=rng.normal(size=len(frame)))


@pytest.fixture
def count_fitted_rows(tmp_path):
    def count_fitted_rows(frame, model=None, **settings):
        frame.to_csv(tmp_path / "t.csv", index=False)
        spec = Specification(**{"x": ["x"], "y": "y"} | (model or {}))
        return make_design(spec, read_table(tmp_path, "t.csv", **settings)).sample_statistics.row_count

    return count_fitted_rows


def get_suggested_settings(function, *arguments, **settings):
    """Call `function`, expect a regional aggregates error, and return `settings` with each suggestion applied."""
    with pytest.raises(AmbiguousDataError, match="among its countries") as caught:
        function(*arguments, **settings)
    return [settings | yaml.safe_load(answer) for answer in caught.value.answers]


@pytest.mark.parametrize("source", SOURCES)
def test_each_suggested_setting_gives_the_expected_row_count(count_fitted_rows, source):
    countries, aggregates = SOURCES[source]
    frame = make_panel(countries + aggregates)
    exclude_settings, keep_settings = get_suggested_settings(count_fitted_rows, frame, filter="year > 2000")
    assert count_fitted_rows(frame, **exclude_settings) == 2 * len(countries)
    assert count_fitted_rows(frame, {"filter": exclude_settings["filter"]}) == 2 * len(countries)
    assert count_fitted_rows(frame, **keep_settings) == 2 * len(countries + aggregates)


def test_aggregates_are_detected_after_longer(count_fitted_rows):
    frame = make_panel([*COUNTRY_NAMES, "World"])
    model = {"x": ["year"]}
    by_year = frame.pivot(index="Country Name", columns="year", values="y").reset_index()
    by_country = frame.pivot(index="year", columns="Country Name", values="y").reset_index()
    for wide, longer in (
        (by_year, {"names_to": "year"}),
        (by_country, {"names_to": "c", "columns": [*COUNTRY_NAMES, "World"]}),
    ):
        exclude_settings, _ = get_suggested_settings(count_fitted_rows, wide, model, longer=longer | {"values_to": "y"})
        assert count_fitted_rows(wide, model, **exclude_settings) == 3 * len(COUNTRY_NAMES)


def test_aggregates_are_detected_before_grouping(count_fitted_rows):
    frame = make_panel([*COUNTRY_NAMES, "World"], years=5)
    columns = {"x": "mean(x)", "y": "mean(y)"}
    for by, expected_row_count in (("year", 5), ("Country Name", len(COUNTRY_NAMES))):
        exclude_settings, _ = get_suggested_settings(count_fitted_rows, frame, aggregate={"by": by, "columns": columns})
        assert count_fitted_rows(frame, **exclude_settings) == expected_row_count


def test_world_total_row_needs_only_the_filter(count_fitted_rows):
    frame = make_panel(COUNTRY_NAMES, years=1).drop(columns="year").assign(x=lambda f: f.x.abs(), y=lambda f: f.y.abs())
    frame.loc[len(frame)] = ["World", frame.x.sum(), frame.y.sum()]
    exclude_settings, _ = get_suggested_settings(count_fitted_rows, frame)
    assert count_fitted_rows(frame, **exclude_settings) == len(COUNTRY_NAMES)


def test_aggregate_that_is_named_in_a_filter_or_lacks_y_is_accepted(count_fitted_rows):
    frame = make_panel([*COUNTRY_NAMES, "World"])
    assert count_fitted_rows(frame, filter='`Country Name` in ["World", "Peru", "Chad"]') == 9
    assert count_fitted_rows(frame.assign(y=frame.y.where(frame["Country Name"] != "World"))) == 3 * len(COUNTRY_NAMES)


@pytest.mark.parametrize(
    "places",
    [
        ["World", "Africa", "Asia", "Europe", "High income"],
        ["USA", "Europe", "Japan"],
        ["United States", "Germany", "China", "EU", "Rest of the world"],
        [*COUNTRY_NAMES, "Europe", *["France"] * 30],
        ["LAC", "SAS", "BOS", "DEN", "IND", "PHL", "MIA", "DAL"],
        ["World", "Business", "Sport", "China", "India"],
    ],
    ids=["regions", "origins", "markets", "birthplaces", "teams", "news desks"],
)
def test_columns_that_are_not_country_lists_are_accepted(count_fitted_rows, places):
    assert count_fitted_rows(make_panel(places)) == 3 * len(places)


def test_api_detects_aggregates_in_an_unreferenced_column():
    names = ["France", "Peru", "Japan", "Kenya", "Chile", "India", "Norway", "World"]
    frame = pd.DataFrame({"place": names, "x": [1, 4, 2, 8, 5, 7, 3, 6], "y": [2, 3, 1, 9, 4, 8, 5, 5]})
    with pytest.raises(FitlineError, match="World among its countries"):
        fit(frame, x="x", y="y")
