"""The columns of a large file are parsed only if the config references them or a check needs them."""

import numpy as np
import pandas as pd
import pytest
from support.tables import format_columns

from fitline.config.dataset import DatasetConfig
from fitline.config.load import validate_section
from fitline.config.project import ProjectConfig
from fitline.data.read import read_dataset
from fitline.data.store import Store
from fitline.errors import ConfigError, DataError
from fitline.pipeline.datasets import prepare_table

ROW_COUNT = 9000
SIMPLE_REGRESSION = {"dataset": "d", "x": "x", "y": "y"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("fitline.data.readers.text_stream.CHUNK_BYTES", 200_000)


def make_survey_frame(**extra_columns):
    """Return a frame with six free-text columns, 14 numeric columns, a currency column, and `extra_columns`."""
    generator = np.random.default_rng(0)
    text_columns = {f"note{index}": [f"said {row}" for row in range(ROW_COUNT)] for index in range(6)}
    numeric_columns = {f"n{index}": generator.integers(0, 1000, ROW_COUNT) for index in range(12)}
    prices = [f"${amount}.50" for amount in generator.integers(1, 900, ROW_COUNT)]
    return pd.DataFrame(
        text_columns | {"x": generator.normal(size=ROW_COUNT), "y": generator.normal(size=ROW_COUNT)} | numeric_columns
    ).assign(**{"Price  Paid": prices}, **extra_columns)


def get_referenced_columns(regression=SIMPLE_REGRESSION, **datasets):
    config = {"datasets": {"d": {"path": "d.csv"}} | datasets, "regressions": {"r": regression}}
    return validate_section(ProjectConfig, config).referenced_columns


def read_for_regression(directory, content, regression=SIMPLE_REGRESSION):
    """Write `content` (text or a frame) as a CSV file, and read it with the columns that `regression` references."""
    (directory / "d.csv").write_text(content if isinstance(content, str) else content.to_csv(index=False))
    dataset = validate_section(DatasetConfig, {"path": "d.csv"})
    return prepare_table(
        [read_dataset(dataset, directory, Store(), (), get_referenced_columns(regression))[0]],
        dataset.read_options,
        Store(),
    )


def list_skipped_columns(table):
    return [column.name for column in table.columns if column.problem]


def test_unneeded_columns_are_skipped_but_still_suggested(tmp_path):
    table = read_for_regression(tmp_path, make_survey_frame())
    assert list_skipped_columns(table) == ["note4", "note5", "Price Paid"]
    assert len(table.blocks) > 2
    with pytest.raises(ConfigError, match="Price Paid"):
        table.get_column("price payd")


def test_referenced_column_has_the_same_values_as_in_a_full_read(tmp_path):
    partial_table = read_for_regression(
        tmp_path, make_survey_frame(), SIMPLE_REGRESSION | {"x": "log(`price paid`)", "by": "NOTE5"}
    )
    full_table = read_for_regression(tmp_path, make_survey_frame(), {"dataset": "d", "formula": "y ~ ."})
    assert list_skipped_columns(partial_table) == ["note4"]
    assert not list_skipped_columns(full_table)
    assert format_columns(partial_table, "price paid", "note5") == format_columns(full_table, "price paid", "note5")


def test_small_file_has_no_skipped_columns(tmp_path):
    assert not list_skipped_columns(read_for_regression(tmp_path, make_survey_frame().head(100)))


def test_columns_needed_by_checks_are_parsed(tmp_path):
    frame = make_survey_frame(
        shift=np.resize(["early", "late"], ROW_COUNT),
        seen=pd.date_range("2001-01-01", periods=ROW_COUNT).strftime("%d/%m/%Y"),
        place=np.resize(
            [
                "Chad",
                "Chile",
                "China",
                "Cuba",
                "Egypt",
                "Fiji",
                "Ghana",
                "India",
                "Iran",
                "Italy",
                "Japan",
                "Kenya",
                "Mali",
                "World",
            ],
            ROW_COUNT,
        ),
    )
    table = read_for_regression(tmp_path, frame)
    assert table.get_column("shift").levels == ["early", "late"]
    assert table.get_column("seen").dtype == "date"
    assert "World" in table.get_column("place").levels


def make_date_strings(step=1):
    return pd.date_range("1980-01-01", periods=ROW_COUNT).strftime("%d/%m/%Y")[::step]


def test_decimal_columns_do_not_count_as_dates_or_categories(tmp_path):
    rates = {f"rate{index}": np.resize([12.34, 2.5, 20.1], ROW_COUNT) for index in range(60)}
    table = read_for_regression(
        tmp_path,
        make_survey_frame(**rates, blank=None, age=np.resize(["18-24", "25-34"], ROW_COUNT), sold=make_date_strings()),
    )
    assert table.get_column("age").levels == ["18-24", "25-34"]
    assert table.get_column("sold").dtype == "date"


def test_third_date_column_is_parsed_if_an_earlier_one_is_invalid(tmp_path):
    frame = make_survey_frame(born=make_date_strings(), sold=make_date_strings(-1), paid=make_date_strings())
    assert "paid" in list_skipped_columns(read_for_regression(tmp_path, frame))
    frame.loc[ROW_COUNT - 100, "born"] = "unknown"
    assert read_for_regression(tmp_path, frame).get_column("paid").dtype == "date"


def test_categories_are_parsed_up_to_the_confounder_candidate_limit(tmp_path):
    answers = {f"q{index}": np.resize(["agree", "disagree"], ROW_COUNT) for index in range(62)}
    towns = [f"town {row % 40}" for row in range(ROW_COUNT)]  # A filter may leave few of these levels.
    table = read_for_regression(
        tmp_path, make_survey_frame(town=towns, **answers, country=np.resize(["Chad", "Peru", "World"], ROW_COUNT))
    )
    assert list_skipped_columns(table) == ["note4", "note5", "Price Paid", "q60", "q61"]


def test_skipped_column_still_determines_the_decimal_mark(tmp_path):
    frame = make_survey_frame().assign(x="8.769", y=1, **{"Price  Paid": "87,69"})
    table = read_for_regression(tmp_path, frame.to_csv(sep=";", index=False))
    assert "Price Paid" in list_skipped_columns(table)
    assert format_columns(table, "x")["x"][0] == "8769"


def test_totals_row_is_excluded_when_columns_are_skipped(tmp_path):
    frame = make_survey_frame()
    total = frame.select_dtypes("number").sum().to_frame().T.assign(note0="Total")
    assert read_for_regression(tmp_path, pd.concat([frame, total])).row_count == ROW_COUNT


def test_row_validation_includes_skipped_columns(tmp_path):
    lines = make_survey_frame().to_csv(index=False).splitlines()
    blank = ",".join([" "] * lines[0].count(",") + [" "])
    assert read_for_regression(tmp_path, "\n".join([*lines[:8500], blank, *lines[8500:]])).row_count == ROW_COUNT
    assert (
        read_for_regression(tmp_path, "\n".join([*lines[:8500], lines[0].replace(",", ", "), *lines[8500:]])).row_count
        == ROW_COUNT
    )
    lines[8500] = lines[8500].replace("said ", "said, ", 1)
    with pytest.raises(DataError, match="row 8501: 22 cells"):
        read_for_regression(tmp_path, "\n".join(lines))


@pytest.mark.parametrize(
    "derived_dataset",
    [
        {"from": "d", "filter": "price > 0"},
        {"from": "d", "names": {"Price": "Cost"}},
        {"from": "d", "longer": True},
        {"from": "d", "derive": {"twice": "2 * x"}},  # A derived dataset is published with all columns.
    ],
)
def test_derived_dataset_references_columns_of_its_source(derived_dataset):
    assert "price" in get_referenced_columns(e=derived_dataset)


def test_column_references_ignore_question_text_and_comment_prefixes():
    assert "price" not in get_referenced_columns(SIMPLE_REGRESSION | {"question": "Does the price matter?"})
    assert "# price" in get_referenced_columns(SIMPLE_REGRESSION | {"x": "price"})
