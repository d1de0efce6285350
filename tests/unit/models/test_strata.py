"""A categorical predictor stored as strata gives the same results as its dense dummy columns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fitline import FitlineError, fit
from fitline.models import residuals
from fitline.models.design import design, strata
from fitline.numerics.matrix import StratifiedMatrix
from fitline.reporting.text.descent import format_verification_result
from fitline.verification import crosscheck


def make_frame(row_count=900, level_count=24, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(level_count, size=row_count), rng.integers(3, size=row_count)
    x, z = rng.normal(size=(2, row_count))
    y = x * (1 + a / level_count) + b - a % 5 + rng.normal(size=row_count) * (1 + b)
    names = {"a": [f"a{level:03}" for level in a], "b": [f"b{level}" for level in b]}
    others = {"w": rng.uniform(0.1, 9, row_count), "site": rng.integers(30, size=row_count), "n": rng.poisson(2 + b)}
    return pd.DataFrame(
        {"x": x, "z": z, "y": y, "yes": 1 * (x + 2 * rng.normal(size=row_count) > 0), **names, **others}
    )


FRAME = make_frame()
MODELS = {
    "levels": {"formula": "y ~ x + a"},
    "alone": {"formula": "y ~ a", "errors": "HC3"},
    "no intercept": {"formula": "y ~ 0 + a + b + x", "weights": "w", "errors": "HC2"},
    "slopes": {"formula": "y ~ x * a + z + b", "weights": "w", "errors": {"cluster": "site"}},
    "slopes far from zero": {"formula": "y ~ I(x + 100000) * a", "errors": "HC3"},
    "crossed": {"formula": "y ~ z + a * b", "errors": {"cluster": ["site", "n"]}},
    "empty strata": {"formula": "y ~ x + a * b", "filter": "a != 'a003' or b != 'b1'", "errors": "HC1"},
    "folds": {"formula": "y ~ x + a", "validate": {"folds": 4}},
    "an unseen level": {"formula": "y ~ 0 + a + x", "validate": {"holdout": "a == 'a002' or z > 1"}},
    "groups": {"formula": "y ~ x + a", "by": "b"},
    "logit": {"formula": "yes ~ x + a", "family": "logit", "errors": "HC1"},
    "poisson": {"formula": "n ~ a + b", "family": "poisson", "sampling_weights": "w", "focus": "a"},
    "lasso": {"formula": "y ~ x * a", "penalty": "lasso"},
}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(design, "BATCH_ELEMENT_COUNT", 1000)


@pytest.mark.parametrize("model", MODELS)
def test_all_results_are_those_of_the_dummies(monkeypatch, model):
    stratified = fit(FRAME, **MODELS[model])
    monkeypatch.setattr(strata, "MIN_SAVED_COLUMNS", 10**6)
    dummies = fit(FRAME, **MODELS[model])
    matrix_types = [type(result._analysis.fit.residual_sums.sample.columns) for result in (stratified, dummies)]
    assert matrix_types[0] is StratifiedMatrix and matrix_types[1] is not StratifiedMatrix
    for name in ("coefficients", "effects", "observations"):
        actual, expected = (
            getattr(result, name).drop(columns="descent_estimate", errors="ignore") for result in (stratified, dummies)
        )
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-7, atol=1e-9)
    for name, expected_diagnostic in dummies.details.diagnostics.items():
        assert stratified.details.diagnostics[name].statistic == pytest.approx(expected_diagnostic.statistic, rel=1e-6)
    if dummies.details.validation:
        assert vars(stratified.details.validation) == pytest.approx(vars(dummies.details.validation))
    assert stratified.answer == dummies.answer


def test_only_singleton_levels_have_leverage_one():
    frame = pd.concat([FRAME, FRAME[:2].assign(a=["lone", "other"])], ignore_index=True)
    assert fit(frame, formula="y ~ I(x + 1e9) + a").details.rows_of_leverage_one == 2


def test_large_table_is_never_densified(monkeypatch):
    monkeypatch.undo()
    dense, sizes = StratifiedMatrix.to_dense, []
    monkeypatch.setattr(StratifiedMatrix, "to_dense", lambda self: sizes.append(len(self)) or dense(self))
    frame = make_frame(60_000, 250)
    result = fit(frame, formula="y ~ x + a")
    within = frame[["x", "y"]] - frame.groupby("a")[["x", "y"]].transform("mean")
    assert result.coefficients.estimate[1] == pytest.approx(smf.ols("y ~ x", within).fit().params["x"], rel=1e-12)
    assert 0 < max(sizes) < 5000
    assert (result.details.check.sample_rows, result.details.check.sample_columns) == (3984, 200)


@pytest.fixture(params=[300, 900])
def limit_check_to_ten_columns(monkeypatch, request):
    """Limit the cross-check to 10 columns and `request.param` rows."""
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: request.param)
    monkeypatch.setattr(crosscheck, "_MAX_REFERENCE_COLUMNS", 10)
    monkeypatch.setattr(crosscheck, "_MAX_REFERENCE_COST", 1)


def test_correct_strata_pass_the_check_with_only_some_columns(limit_check_to_ten_columns):
    assert fit(FRAME, formula="y ~ x + a", errors="HC3").details.check.sample_columns == 10


@pytest.mark.parametrize("operation", ["compute_r_factor", "compute_gram_matrix", "compute_squared_row_norms"])
def test_a_fault_in_the_strata_fails_the_check_with_only_some_columns(
    monkeypatch, limit_check_to_ten_columns, operation
):
    original = getattr(StratifiedMatrix, operation)
    monkeypatch.setattr(StratifiedMatrix, operation, lambda self: original(self) * 1.001)
    with pytest.raises(FitlineError, match="FAILED"):
        fit(FRAME, formula="y ~ x + a", errors="HC3")


def test_sample_is_subsampled_when_columns_are_limited(monkeypatch):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda width: 8 * width)
    monkeypatch.setattr(crosscheck, "_MAX_REFERENCE_COLUMNS", 30)
    result = fit(FRAME, formula="y ~ a * b")
    assert (result.details.check.sample_rows, result.details.check.sample_columns) == (240, 30)
    assert (
        "agree on a smaller model, with 30 of the 72 columns and a seeded sample of 240 rows"
        in format_verification_result(result.details)
    )
