"""Detect Simpson's paradox: an omitted category within which the effect reverses."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from fitline.analysis.effects.estimands import Estimands
from fitline.config.specification import make_fixed_effect_role
from fitline.data.column_usage import MAX_CONFOUNDER_CANDIDATES, MAX_CONFOUNDER_LEVELS
from fitline.data.lineage import Lineage
from fitline.data.store import concatenate_column_batches
from fitline.data.table import Column
from fitline.errors import DataError
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.design.design import Design
from fitline.models.estimation.fitted import Scores
from fitline.models.estimation.fixed_effects import FixedEffectsProjection
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import BatchStream
from fitline.numerics.matrix import Matrix, make_indicator_matrix
from fitline.results.estimates import Estimate

_MAX_RANK = 200  # With more coefficients, each refit takes seconds.
_SCREENING_ROW_COUNT = 1000  # Rows inspected to decide whether a numeric column holds category codes.
# A category is refitted if one Newton step removes this fraction of the effect. With absorbed effects, one step
# underestimates the change.
_MIN_EFFECT_REDUCTION = 0.3


def estimate_within_unused_categories(
    fit: RegressionResult, design: Design, estimand: Estimands
) -> Iterator[tuple[str, Estimate]]:
    """Yield the name of each unused category that may reverse the effect, and the within-category estimate on the
    sample.
    """
    if not fit.estimator.capabilities.supports_added_controls:
        return
    if fit.solution.rank > _MAX_RANK or not fit.solution.centering.intercept:
        return
    columns = _find_unused_categories(design)
    if not columns:
        return
    batch_values = concatenate_column_batches(
        [batch for _, batch in design.iter_values_at(fit.residual_sums.sample_positions, columns)]
    )
    scores = fit.fitted_model.compute_scores(fit.residual_sums.sample)
    (contrast,), (loading,) = fit.fitted_model.evaluate_contrasts(estimand.weights)
    for column in columns:
        codes = pl.Series(batch_values[column.key], nan_to_null=True).rank("dense").fill_null(0).to_numpy()
        levels, codes = np.unique(codes, return_inverse=True)
        if (
            1 < len(levels) <= MAX_CONFOUNDER_LEVELS + 1
            and -loading @ _approximate_coefficient_change(scores, codes) * contrast
            > _MIN_EFFECT_REDUCTION * contrast**2
        ):
            yield column.name, _estimate_within_category(fit, estimand, codes)


def _find_unused_categories(design: Design) -> list[Column]:
    """Return the columns with few levels that are neither in the model nor derived from the response's sources."""
    model = design.model
    table = design.table
    used_columns = [*model.predictor_columns, *model.weighting_columns, *model.response.columns]
    used_columns += [column for expression in model.absorbed.values() for column in expression.columns]
    response_sources = Lineage.combine(column.lineage for column in model.response.columns).sources
    usable_columns = [column for column in table.columns if not column.problem and not column.is_empty]
    numeric_columns = [column for column in usable_columns if column.dtype == "number"]
    first_block = table.load_block(table.blocks[0], numeric_columns)

    def has_few_levels(column: Column) -> bool:
        if column.dtype == "number":
            values = np.unique(first_block[column.key][:_SCREENING_ROW_COUNT])
            return len(values) <= min(MAX_CONFOUNDER_LEVELS, table.row_count // 4) and not np.any(values % 1 > 0)
        return column.dtype == "truth" or 0 < len(column.levels or []) <= MAX_CONFOUNDER_LEVELS

    # Used columns count toward the limit, so the reader can tell which columns are searched without the model.
    categories = list(filter(has_few_levels, usable_columns))[:MAX_CONFOUNDER_CANDIDATES]
    return [
        column for column in categories if column not in used_columns and not column.lineage.sources & response_sources
    ]


def _approximate_coefficient_change(scores: Scores, codes: np.ndarray) -> np.ndarray:
    """Return the first-order change in the orthonormal coefficients from adding indicator columns for `codes`."""
    root_weights = scores.working_batch.sqrt_weights
    dummies = make_indicator_matrix(codes, codes.max() + 1, root_weights)
    cross_block = scores.orthonormal_columns.compute_weighted_sums(dummies)
    gram = np.block(
        [
            [scores.orthonormal_columns.compute_gram_matrix(), cross_block.T],
            [cross_block, np.diag(dummies @ root_weights)],
        ]
    )
    gradient = np.append(
        scores.orthonormal_columns.compute_weighted_sums(scores.weighted_residual), dummies @ scores.weighted_residual
    )
    scales = np.sqrt(np.diag(gram))
    scales[scales == 0] = 1
    step = np.linalg.lstsq(gram / np.outer(scales, scales), gradient / scales, rcond=1e-10)[0] / scales
    return step[: cross_block.shape[1]]


def _estimate_within_category(fit: RegressionResult, estimand: Estimands, codes: np.ndarray) -> Estimate:
    """Re-estimate the effect on the sample with `codes` absorbed as fixed effects.

    For a nonlinear family, the mean derivative of the inverse link converts the contrast to the response scale.
    """
    sample = fit.residual_sums.sample
    factor_count = len(fit.estimator.projection.roles)
    rows = replace(
        sample, columns=Matrix(sample.x), roles={**sample.roles, make_fixed_effect_role(factor_count): codes}
    )
    selector, rows = CovarianceSelector.from_estimator(fit.covariance_estimator).restrict_to_rows(rows)
    try:
        refit = replace(fit.estimator, projection=FixedEffectsProjection(factor_count + 1)).refit(
            BatchStream.from_batches(rows), fit.solution.centering
        )
    except DataError:
        return Estimate()
    fitted = refit.fitted_model
    if not estimand.is_estimable(fitted)[0]:
        return Estimate()
    derivative_sums = refit.batches.evaluate_batches(
        "averaging",
        lambda rows: rows.apply_weights(
            fitted.family.inverse_link_derivative(fitted.compute_scores(rows).linear_predictor)
        ).sum(),
    )
    mean_derivative = sum(derivative_sums) / sample.apply_weights(np.ones(len(sample))).sum()
    values, loadings = fitted.evaluate_contrasts(estimand.weights * mean_derivative)
    return selector.estimate_covariance(fitted, refit.batches).estimate.make_estimates(values, loadings)[0]
