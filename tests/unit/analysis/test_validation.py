import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from support.tables import make_sample_frame

from fitline import FitlineError, fit

FRAME = make_sample_frame(67)
X = FRAME[["x", "z"]]
MODEL = {"x": ["x", "z"], "y": "y"}


def compute_reference_scores(actual, predicted, weights=None):
    return [
        metrics.root_mean_squared_error(actual, predicted, sample_weight=weights),
        metrics.mean_absolute_error(actual, predicted, sample_weight=weights),
        metrics.r2_score(actual, predicted, sample_weight=weights),
    ]


def get_approx_scores(validation, prefix):
    return pytest.approx(
        [getattr(validation, f"{prefix}_{score}") for score in ("rmse", "mae", "r_squared")], rel=1e-10
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_k_fold_and_leave_one_out_equal_scikit_learns(weighted):
    weights = FRAME.w if weighted else None

    def predict_out_of_fold(model, splits):
        return model_selection.cross_val_predict(
            model, X, FRAME.y, cv=splits, params={"sample_weight": weights} if weighted else None
        )

    details = fit(FRAME, **MODEL, validate={"folds": 7, "seed": 5}, **({"weights": "w"} if weighted else {})).details
    splits = model_selection.KFold(7, shuffle=True, random_state=5)
    assert compute_reference_scores(
        FRAME.y, predict_out_of_fold(LinearRegression(), splits), weights
    ) == get_approx_scores(details.validation, "test")
    assert compute_reference_scores(
        FRAME.y, predict_out_of_fold(DummyRegressor(), splits), weights
    ) == get_approx_scores(details.validation, "baseline")
    left_out = predict_out_of_fold(LinearRegression(), model_selection.LeaveOneOut())
    assert details.loo_rmse == pytest.approx(compute_reference_scores(FRAME.y, left_out, weights)[0], rel=1e-10)


def test_folds_by_group_keep_each_group_together():
    result = fit(FRAME, **MODEL, validate={"folds": 5, "by": "site"})
    folds = result.observations.fold
    assert set(folds.groupby(FRAME.site).nunique()) == {1}
    predicted = model_selection.cross_val_predict(
        LinearRegression(), X, FRAME.y, cv=model_selection.PredefinedSplit(folds)
    )
    assert compute_reference_scores(FRAME.y, predicted) == get_approx_scores(result.details.validation, "test")


def test_held_out_rows_do_not_affect_the_fit():
    is_held_out = FRAME.site >= 7
    result = fit(FRAME, **MODEL, validate={"holdout": "site >= 7"})
    corrupted = fit(FRAME.assign(y=FRAME.y + 100 * is_held_out), **MODEL, validate={"holdout": "site >= 7"})
    separate = fit(FRAME[~is_held_out], **MODEL, validate={"test": FRAME[is_held_out]})
    pd.testing.assert_frame_equal(corrupted.coefficients, separate.coefficients, check_exact=True)
    assert result.details.validation == separate.details.validation
    reference_fit = LinearRegression().fit(X[~is_held_out], FRAME.y[~is_held_out])
    assert compute_reference_scores(FRAME.y[is_held_out], reference_fit.predict(X[is_held_out])) == get_approx_scores(
        result.details.validation, "test"
    )
    assert compute_reference_scores(FRAME.y[~is_held_out], reference_fit.predict(X[~is_held_out])) == get_approx_scores(
        result.details.validation, "train"
    )
    assert (result.details.validation.clearly_worse, corrupted.details.validation.clearly_worse) == (False, True)


def test_rows_with_an_unseen_level_are_counted_and_not_scored():
    frame = FRAME.assign(g=np.where(FRAME.index == 9, "rare", FRAME.g))
    for scheme in ({"folds": 4}, {"holdout": "site == 9"}):
        assert fit(frame, x=["x", "g"], y="y", validate=scheme).details.validation.unscored_rows == 1
    with pytest.raises(FitlineError, match="no test row can be predicted"):
        fit(FRAME, x="g", y="y", validate={"folds": 3, "by": "g"})
