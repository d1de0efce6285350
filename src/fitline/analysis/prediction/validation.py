"""Out-of-sample validation: holdout, test dataset and cross-validation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fitline import limits
from fitline.config.questions import Validate
from fitline.config.specification import Role
from fitline.data.lineage import Lineage
from fitline.data.store import Block, ColumnBatch, select_batch_rows
from fitline.data.table import Table
from fitline.errors import DataError, format_list, prefix_config_path, quote_value
from fitline.models.design.design import Design
from fitline.models.design.selection import RowSelection
from fitline.models.estimation.fitted import FittedModel
from fitline.models.estimation.folds import Folds, ShuffledFolds, check_fold_observation_limit
from fitline.models.estimation.irls import SeparationError
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.results.effects import OVERFITTING_ERROR_RATIO, Validation

_MAX_PLOTTED_ROWS = 50_000
_PLOTTED_OUTLIER_COUNT = 5  # The largest errors of each batch are plotted regardless of subsampling.
_ZERO_VARIANCE_TOLERANCE = 1e-12  # Relative to the sum of squares of y.
_EXACT_FIT_TOLERANCE = 1e-18  # Relative to the baseline's squared errors. Smaller errors are rounding.


@dataclass(frozen=True)
class ValidationResult:
    """The validation scores, and a subsample of the test predictions for plotting."""

    scores: Validation
    actual: np.ndarray  # The observed y of the plotted test rows.
    predicted: np.ndarray
    folds: Folds | None


def validate_fit(
    fit: RegressionResult, design: Design, scheme: Validate | None, other_tables: Mapping[str, Table]
) -> ValidationResult | None:
    """Score the fit out of sample, or return None without a `scheme`.

    `other_tables` holds the test dataset, if the scheme names one.
    """
    if scheme is None:
        return None
    with prefix_config_path("validate"):
        if scheme.folds:
            check_target_leakage(design, design)
            return _cross_validate(fit, design, make_folds(design, scheme.folds, scheme.seed))
        test_design = build_test_design(design, other_tables[scheme.test] if scheme.test else None)
        check_target_leakage(design, test_design)
        score_batch = partial(
            _score_batch,
            fit.fitted_model,
            fit.cross_products.means[-1],
            math.ceil(test_design.sample_statistics.row_count / _MAX_PLOTTED_ROWS),
        )
        return _combine_scores(
            fit, list(test_design.batches.split_into_small_batches().evaluate_batches("testing", score_batch)), None
        )


def build_test_design(design: Design, table: Table | None) -> Design:
    """Return the design on the rows of `table`, or on the held-out rows if `table` is None."""
    if table is None:
        return design.apply_to_selection(RowSelection(design.table, design.model, held_out=True))
    table = design.add_derived_columns(table, for_testing=True)
    return design.apply_to_selection(RowSelection(table, design.model.rebind_to_table(table)))


def make_folds(design: Design, fold_count: int, seed: int) -> Folds:
    """Assign groups or observations to shuffled folds as scikit-learn does, after checking the size limits."""
    group_count = design.sample_statistics.group_counts.get(Role.FOLD_GROUP)
    unit_count = group_count or design.sample_statistics.observation_count
    if fold_count > unit_count:
        raise DataError(
            f"{fold_count} folds need at least {fold_count} {'groups' if group_count else 'rows'}, not {unit_count}."
        )
    if fold_count * design.coding.column_count**2 > limits.MAX_GROUP_ELEMENTS:
        raise DataError(
            f"`folds` times the square of the coefficient count may be at most {limits.MAX_GROUP_ELEMENTS:,}, "
            f"got {fold_count} folds and {design.coding.column_count:,} coefficients."
        )
    if design.model.weighting.frequency:
        check_fold_observation_limit(unit_count)
    return ShuffledFolds.from_seed(unit_count, fold_count, seed)


def _cross_validate(fit: RegressionResult, design: Design, folds: Folds) -> ValidationResult:
    """Refit without each fold in turn, and score the predictions for that fold."""
    try:
        fits = fit.estimator.fit_folds(design.batches, fit.solution.centering, folds)
    except SeparationError as error:
        terms = format_list([design.coding.column_names[column] for column in error.columns], 6) or "the intercept"
        raise DataError(
            f"without one fold, {terms} can predict {design.model.response.source} without fail. Merge rare "
            "levels (the reference too), or use `holdout`."
        ) from None
    stride = math.ceil(design.sample_statistics.row_count / _MAX_PLOTTED_ROWS)

    def score_folds(rows: DesignBatch) -> list[_ScoredBatch]:
        return [_score_batch(*fits[fold], stride, part) for fold, part in folds.split_batch(rows)]

    by_batch = design.batches.split_into_small_batches().evaluate_batches("testing the folds", score_folds)
    return _combine_scores(fit, [scored for parts in by_batch for scored in parts], folds)


class _ErrorSums(NamedTuple):
    """Weighted sums over the test rows. The naive (baseline) model predicts the mean of the training rows."""

    scored_count: float
    unscored_count: float
    weight: float
    y: float
    y_squares: float
    squared_errors: float
    absolute_errors: float
    naive_squared_errors: float
    naive_absolute_errors: float
    loss: float
    naive_loss: float


class _ScoredBatch(NamedTuple):
    sums: _ErrorSums
    plotted_rows: np.ndarray  # Shape (3, plotted rows): actual, predicted and weight.


def _score_batch(fitted: FittedModel, centered_mean: float, stride: int, batch: DesignBatch) -> _ScoredBatch:
    """Sum the prediction errors of the estimable rows of `batch`, and keep every `stride`-th row for plotting.

    `centered_mean` is the training mean of the centered response.
    """
    family = fitted.family
    y_center = fitted.solution.centering.y
    rows = batch.filter_rows(fitted.is_predictable(batch))
    y = rows.y - y_center
    weights = rows.apply_weights(np.ones(len(rows)))
    linear = fitted.compute_linear_predictor(fitted.project_rows(rows))
    predicted = family.inverse_link(linear)
    error = y - predicted
    # For a linear fit, `centered_mean` is the mean of y minus the offset.
    naive_error = (rows.subtract_offset(y) if family.is_linear else y) - centered_mean
    losses = (
        family.compute_loss(y, linear_predictor)
        for linear_predictor in (linear, family.link(np.full(len(y), centered_mean)))
    )
    summands = (y, y * y, error * error, np.abs(error), naive_error * naive_error, np.abs(naive_error), *losses)
    unscored_count = batch.observation_count - rows.observation_count
    sums = _ErrorSums(rows.observation_count, unscored_count, weights.sum(), *(weights @ values for values in summands))
    is_plotted = np.arange(len(y)) % stride == 0
    if stride > 1 and family.is_linear and len(y) > _PLOTTED_OUTLIER_COUNT:
        is_plotted[np.argpartition(-np.abs(error), _PLOTTED_OUTLIER_COUNT)[:_PLOTTED_OUTLIER_COUNT]] = True
    return _ScoredBatch(sums, np.array([y + y_center, predicted + y_center, weights])[:, is_plotted])


def _combine_scores(fit: RegressionResult, parts: list[_ScoredBatch], folds: Folds | None) -> ValidationResult:
    """Combine the batches' error sums into training, test and baseline scores."""
    if not any(part.sums.scored_count for part in parts):
        raise DataError("no test row can be predicted: there are none, or each has a level that the fit never saw.")
    sums = _ErrorSums(*np.sum([part.sums for part in parts], axis=0).tolist())
    solution = fit.solution
    train_weight = fit.cross_products.total_weight
    train_rmse = math.sqrt(fit.residual_sums.squared_sum / train_weight)
    test_rmse = math.sqrt(sums.squared_errors / sums.weight)

    def compute_r_squared(errors: float, variation: float) -> float | None:
        return 1 - errors / variation if variation > solution.rounding_squares else None

    train_variation = (
        float(fit.estimator.projection.compute_original_standard_deviations(fit.cross_products)[-1]) ** 2 * train_weight
    )
    variation = sums.y_squares - sums.y**2 / sums.weight
    if variation <= _ZERO_VARIANCE_TOLERANCE * sums.y_squares:
        variation = 0.0
    # A few test rows can be worse by chance: allow for two standard errors of their RMSE.
    margin = max(OVERFITTING_ERROR_RATIO, 1 + 2 / math.sqrt(2 * sums.scored_count))
    actual, predicted, weights = np.hstack([part.plotted_rows for part in parts])
    is_probability = fit.fitted_model.family.is_probability
    scores = Validation(
        train_rows=solution.observation_count,
        train_l2=math.sqrt(fit.residual_sums.squared_sum),
        train_rmse=train_rmse,
        train_mae=fit.residual_sums.absolute_sum / train_weight,
        train_r_squared=compute_r_squared(fit.residual_sums.squared_sum, train_variation),
        test_rows=int(sums.scored_count),
        test_l2=math.sqrt(sums.squared_errors),
        test_rmse=test_rmse,
        test_mae=sums.absolute_errors / sums.weight,
        test_r_squared=compute_r_squared(sums.squared_errors, variation),
        baseline_l2=math.sqrt(sums.naive_squared_errors),
        baseline_rmse=math.sqrt(sums.naive_squared_errors / sums.weight),
        baseline_mae=sums.naive_absolute_errors / sums.weight,
        baseline_r_squared=compute_r_squared(sums.naive_squared_errors, variation),
        unscored_rows=int(sums.unscored_count),
        clearly_worse=test_rmse > margin * train_rmse
        and sums.squared_errors > _EXACT_FIT_TOLERANCE * sums.naive_squared_errors,
        test_log_loss=sums.loss / sums.weight if is_probability else None,
        baseline_log_loss=sums.naive_loss / sums.weight if is_probability else None,
        test_auc=compute_roc_auc(actual, predicted, weights) if is_probability else None,
    )
    return ValidationResult(scores, actual, predicted, folds)


def compute_roc_auc(shares: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float | None:
    """Return the weighted area under the ROC curve, or None if only one class occurs.

    `shares` holds each row's proportion of successes.
    """
    ranks = np.unique(predicted, return_inverse=True)[1]
    positives = np.bincount(ranks, weights * shares)
    negatives = np.bincount(ranks, weights * (1 - shares))
    pair_weight = positives.sum() * negatives.sum()
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pair_weight) if pair_weight else None


def check_target_leakage(design: Design, test_design: Design) -> None:
    """Raise DataError if a predictor is derived from the response of the test rows.

    Sources that the predictors already contain in each row, such as the denominator of a ratio, are not leakage.
    """
    predictors = design.model.predictor_columns
    lineage = Lineage.combine(column.lineage for column in test_design.model.response.columns)
    response_sources = lineage.sources
    predictor_sources = Lineage.combine(column.lineage for column in predictors).same_row_sources
    protected_sources = (response_sources - predictor_sources) or response_sources
    # If y combines several columns or aggregates a group, a predictor can share its sources without revealing y.
    is_single_value = len(lineage.same_row_sources) == 1 and not lineage.aggregate_pools
    for column in predictors:
        if (
            is_single_value
            and lineage.same_row_sources <= column.lineage.same_row_sources
            and len(response_sources) == 1
        ):
            raise DataError(
                f"{quote_value(column.name)} is made from the {design.model.response.source} of its own row, "
                "so the rows that test the fit would help to predict themselves. Leave it out, or use its lag()."
            )
        for pool in column.lineage.pools:
            if pool.sources & protected_sources and any(
                pool.includes_any_row(*rows) for rows in _iter_used_rows(test_design)
            ):
                raise DataError(
                    f"{quote_value(column.name)} is made from {design.model.response.source} "
                    "in rows that test the fit, so they would help to predict themselves. "
                    "Split the table with `from` before you summarise it, and use `test`."
                )


def _iter_used_rows(design: Design) -> Iterator[tuple[Block, ColumnBatch]]:
    """Yield each block of the table, with the row numbers that the design uses in it."""
    for block in design.table.blocks:
        yield block, select_batch_rows(design.table.load_block(block, []), design.selection.find_used_indices(block))
