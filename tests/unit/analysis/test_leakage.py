"""Target leakage: a predictor must not contain the y of the test rows, through any preparation steps."""

import pytest
from support.tables import make_sample_frame, prepare_from, read_table

from fitline.config.dataset import ReadOptions
from fitline.config.regression import ModelConfig
from fitline.errors import FitlineError
from fitline.pipeline.regression import run_regression

SITE_MEAN_STEP = {"aggregate": {"by": "site", "columns": {"usual": "mean(y)"}}}
JOIN_STEP = {"join": {"dataset": "sites", "by": "site"}}


@pytest.fixture
def raw_table(tmp_path):
    make_sample_frame(200).to_csv(tmp_path / "d.csv", index=False)
    return read_table(tmp_path, "d.csv")


def apply_steps(table, settings, **other_tables):
    return prepare_from(table, ReadOptions.model_validate(settings), other_tables)


def run_validation(table, x="usual", y="y", validate=None, **other_tables):
    spec = ModelConfig.model_validate({"x": x, "y": y, "validate": validate or {"folds": 4}})
    return run_regression(spec, table, other_tables).record.validation


def assert_leakage_error(*arguments, **options):
    with pytest.raises(FitlineError, match="predict themselves"):
        run_validation(*arguments, **options)


def test_leakage_is_detected_through_aggregate_derive_and_join(raw_table, tmp_path):
    sites = apply_steps(apply_steps(read_table(tmp_path, "d.csv"), SITE_MEAN_STEP), {"derive": {"twice": "2 * usual"}})
    joined = apply_steps(raw_table, JOIN_STEP | {"derive": {"logged": "log(y)", "mixed": "twice + z"}}, sites=sites)
    assert_leakage_error(joined)
    assert_leakage_error(joined, x="mixed", y="logged")


def test_summary_of_other_rows_is_not_leakage(raw_table):
    sites = apply_steps(raw_table, SITE_MEAN_STEP | {"filter": "x < 5"})
    joined = apply_steps(raw_table, JOIN_STEP, sites=sites)
    assert run_validation(joined, validate={"holdout": "x >= 5"}).test_rows
    assert run_validation(apply_steps(joined, {"filter": "x >= 5"})).test_rows
    assert_leakage_error(joined, validate={"holdout": "x >= 4"})


def test_a_test_dataset_must_be_split_off_before_the_summary(raw_table):
    summary = {"derive": {"usual": "mean(y, by = site)"}}
    test = apply_steps(raw_table, {"filter": "x >= 5"})
    assert run_validation(
        apply_steps(apply_steps(raw_table, {"filter": "x < 5"}), summary), validate={"test": "t"}, t=test
    ).test_rows
    assert_leakage_error(apply_steps(raw_table, summary | {"filter": "x < 5"}), validate={"test": "t"}, t=test)


def test_sharing_a_predictor_source_is_not_leakage(raw_table):
    derive = {"ratio": "y / x", "size": "scale(x)", "above": "y - mean(y, by = site)", "typical": "mean(z, by = site)"}
    table = apply_steps(raw_table, {"derive": derive})
    assert run_validation(table, x="size", y="ratio").test_rows
    assert run_validation(table, x="typical", y="above").test_rows


def test_two_summaries_of_the_same_group_are_no_leak(raw_table):
    sites = apply_steps(raw_table, {"aggregate": {"by": "site", "columns": {"usual": "mean(y)", "spread": "sd(y)"}}})
    assert run_validation(sites, y="spread").test_rows


def test_same_row_y_is_leakage_and_lagged_y_is_not(raw_table):
    derive = {"band": "cut(y, 4)", "change": "diff(y)", "last": "lag(y)"}
    table = apply_steps(apply_steps(raw_table, {"derive": {"t": "rank(x)"}}), {"time": "t", "derive": derive})
    assert_leakage_error(table, x="band")
    assert_leakage_error(table, x=["change", "last"])
    assert run_validation(table, x="last").test_rows
    assert run_validation(table, x="last", y="change").test_rows
