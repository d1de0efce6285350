"""A design caches each row's level codes. Later passes and later steps must read the same rows."""

import numpy as np
import pytest
from support.tables import make_sample_frame, read_table

from fitline.config.load import validate_section
from fitline.config.regression import ModelConfig
from fitline.models.design.design import make_design
from fitline.numerics.batches import concatenate_batches
from fitline.numerics.matrix import ColumnListMatrix, Matrix, factorize_codes
from fitline.workflow.steps.datasets import save_table
from fitline.workflow.steps.fitting import load_design, save_design


def load_all_rows(design):
    return concatenate_batches(list(design.batches.evaluate_batches("", lambda rows: rows)))


@pytest.mark.parametrize("level_count", [127, 128, 129, 300])
@pytest.mark.parametrize("condition", [None, "z > -1"])
def test_cached_codes_give_identical_rows_in_later_passes_and_steps(tmp_path, monkeypatch, level_count, condition):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 64)
    frame = make_sample_frame(3000).assign(site=[f"s{row % level_count:03}" for row in range(3000)])
    frame.to_csv(tmp_path / "d.csv", index=False)
    table = read_table(tmp_path, "d.csv")
    keys = {
        "formula": "y ~ x * g",
        "absorb": "site",
        "errors": {"cluster": "site"},
        "weights": "w",
        "filter": condition,
    }
    design = make_design(validate_section(ModelConfig, keys).specification, table)
    assert len(design.batches.loaders) > 1
    first = load_all_rows(design)
    monkeypatch.setattr("fitline.models.design.design.encode_levels", None)
    save_table(table, tmp_path)
    save_design(design, tmp_path / "design.pickle")
    expected = (frame.query(condition) if condition else frame).site.str[1:].astype(int)
    for rows in (first, load_all_rows(design), load_all_rows(load_design(tmp_path, tmp_path / "design.pickle"))):
        np.testing.assert_array_equal(rows.x, first.x)
        np.testing.assert_array_equal(rows.weights, first.weights)
        assert rows.roles.keys() == first.roles.keys()
        for codes in rows.roles.values():
            np.testing.assert_array_equal(codes, expected)


def test_separately_stored_columns_match_dense_matrix():
    values = np.random.default_rng(0).normal(size=(9, 3))
    last = np.arange(9.0)
    for operation in (
        lambda matrix: matrix.center_columns(values[0], last),
        lambda matrix: matrix.center_columns(values[::-1]),
        lambda matrix: matrix.select_rows(np.array([4, 1])),
        lambda matrix: matrix.select_columns([2]),
        lambda matrix: matrix.scale_rows(last),
    ):
        np.testing.assert_array_equal(
            operation(ColumnListMatrix(list(values.T))).to_dense(), operation(Matrix(values)).to_dense()
        )


@pytest.mark.parametrize("groups", [[7, 3, 7, 5], [-1, 2, -1], [0, 1 << 40], []])
def test_factorize_codes_preserves_order(groups):
    present, codes = factorize_codes(np.array(groups, int))
    assert present.tolist() == sorted(set(groups))
    assert present[codes].tolist() == groups
