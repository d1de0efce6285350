"""Estimate effects separately in each `by` group, and test whether they differ."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline import limits
from fitline.analysis.effects.estimands import Estimands, concatenate_estimands
from fitline.analysis.effects.plan import EffectPlan
from fitline.analysis.effects.population import Population
from fitline.config.specification import Role
from fitline.data.column_usage import YEAR_KEYS
from fitline.data.table import format_column_value
from fitline.errors import DataError, FitlineError
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.covariance.uncertainty import compute_f_test
from fitline.models.design.coding import encode_levels, sort_levels
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import FitWithData
from fitline.models.fit import RegressionResult, add_covariance_estimate, estimate_refit_covariance
from fitline.models.residuals import compute_sample_size
from fitline.numerics.batches import BatchStream, DesignBatch, concatenate_batches
from fitline.results.effects import GroupFit, Groups
from fitline.results.estimates import NORMAL_DF, Estimate, FTest
from fitline.verification.crosscheck import agrees_with_statsmodels

_MAX_BUFFERED_ELEMENTS = 1 << 24  # Matrix elements buffered at once. A larger group is streamed.
_VERIFIED_GROUP_COUNT = 3  # The number of groups that statsmodels refits.


@dataclass(frozen=True)
class _Group:
    """The data and covariance selector for one group's fit."""

    covariance_selector: CovarianceSelector
    batches: BatchStream
    population: Population
    observation_count: int


class _GroupEstimate(NamedTuple):
    estimate: Estimate
    covariance_name: str | None
    df: float


def fit_groups(fit: RegressionResult, design: Design, plans: Sequence[EffectPlan]) -> Groups:
    """Fit each group, evaluate the same `plans` averaged over the group's own rows, and test for equal effects."""
    expression = design.model.roles[Role.GROUP]
    values = design.sample_statistics.groups[Role.GROUP]
    if len(values) > limits.MAX_GROUPS:
        raise DataError(
            f"there are {len(values):,} groups, and the limit is "
            f"{limits.MAX_GROUPS:,}. Use a column with fewer values.",
            ("by",),
        )
    pooled = [plan.build_estimands(Population(design)) for plan in plans]
    fits = []
    dfs = []
    for code, group in enumerate(_iter_groups(fit, design)):
        is_selected = code % math.ceil(len(values) / _VERIFIED_GROUP_COUNT) == 0
        should_verify = is_selected and group.observation_count <= compute_sample_size(design.coding.column_count)
        group_estimands = [
            plan.build_group_estimands(group.population, pooled_estimands)
            for plan, pooled_estimands in zip(plans, pooled, strict=True)
        ]
        estimands = concatenate_estimands(
            [
                part or pooled_estimands.make_undefined()
                for part, pooled_estimands in zip(group_estimands, pooled, strict=True)
            ]
        )
        estimates = _estimate_group(fit, design, group, estimands, should_verify)
        effect_estimates, covariance_names, df = zip(*estimates, strict=True)
        name = format_column_value(values[code], expression.dtype)
        fits.append(
            GroupFit(
                name,
                group.observation_count,
                list(effect_estimates),
                list(covariance_names),
                out_of_range=not all(group_estimands),
            )
        )
        dfs.append(df)
    tests = [
        _run_welch_test([group_fit.sizes[index] for group_fit in fits], [df[index] for df in dfs])
        for index in range(len(dfs[0]))
    ]
    is_ordered = expression.dtype in ("number", "date")
    time = design.model.time
    has_time_column = any(
        column.dtype == "date" or column.key in YEAR_KEYS or (time and column.key == time.key)
        for column in expression.columns
    )
    return Groups(
        by=expression.source,
        places=values.to_list() if is_ordered else None,
        is_time=is_ordered and has_time_column,
        dated=expression.dtype == "date",
        fits=[fits[code] for code in encode_levels(pl.Series(sort_levels(values, expression)), values)],
        differences=tests,
    )


def _iter_groups(fit: RegressionResult, design: Design) -> Iterator[_Group]:
    """Yield each group in code order. Small groups are buffered together in one pass, and large ones are streamed."""
    expression = design.model.roles[Role.GROUP]
    selector = fit.covariance_selector
    blocks = [
        (
            encode_levels(expression(batch), design.sample_statistics.groups[Role.GROUP]),
            design.model.weighting.count_observations(batch),
        )
        for batch in design.iter_fitted_values([*expression.columns, *design.model.weighting_columns])
    ]
    codes, counts = map(np.concatenate, zip(*blocks, strict=True))
    del blocks
    row_counts = np.bincount(codes)
    observation_counts = np.bincount(codes, counts).astype(int).tolist()
    positions = np.split((np.cumsum(counts) - counts)[np.argsort(codes, kind="stable")], np.cumsum(row_counts)[:-1])
    max_buffered_rows = _MAX_BUFFERED_ELEMENTS // (design.strata.stored_column_count + 3)
    start = 0
    while start < len(row_counts):
        stop = start + max(int(np.searchsorted(np.cumsum(row_counts[start:]), max_buffered_rows)), 1)
        batches = design.batches.map_batches(partial(_select_group_range, start, stop))
        if row_counts[start] >= max_buffered_rows:
            yield _Group(selector, batches, Population(design, positions[start]), observation_counts[start])
        else:
            buffered = concatenate_batches(list(batches.evaluate_batches("gathering the groups", lambda rows: rows)))
            for code, rows in buffered.split_by_code(buffered.roles[Role.GROUP]):
                levels = {role: np.unique(rows.roles[role]) for role in design.model.absorbed}
                population = Population(design, positions[code], original_codes=levels)
                group_selector, recoded_rows = selector.restrict_to_rows(rows)
                yield _Group(
                    group_selector, BatchStream.from_batches(recoded_rows), population, observation_counts[code]
                )
        start = stop


def _select_group_range(start: int, stop: int, rows: DesignBatch) -> DesignBatch:
    """Return the rows whose group code is in [`start`, `stop`)."""
    codes = rows.roles[Role.GROUP]
    return rows.filter_rows((start <= codes) & (codes < stop))


def _estimate_group(
    fit: RegressionResult, design: Design, group: _Group, estimands: Estimands, should_verify: bool
) -> list[_GroupEstimate]:
    """Fit one group and evaluate `estimands`, with an empty estimate for each that is not estimable."""
    estimates = [_GroupEstimate(Estimate(), None, 0)] * len(estimands.weights)
    first_batch = group.batches.get_first_batch()
    assert first_batch is not None
    try:
        refit = fit.estimator.refit(group.batches, design.estimate_centering(first_batch))
    except DataError:  # Complete or quasi-complete separation.
        return estimates
    fitted = refit.fitted_model
    estimable_indices = np.flatnonzero(estimands.is_estimable(fitted))
    if not len(estimable_indices) or (fitted.solution.is_perfect_fit and not fitted.solution.residual_df):
        return estimates
    selected_covariance = estimate_refit_covariance(refit, group.covariance_selector)
    effect_estimates = estimands.select_subset(estimable_indices).compute_estimates(
        fitted, selected_covariance.estimate
    )
    dfs = selected_covariance.estimate.compute_dfs(fitted.evaluate_contrasts(estimands.weights[estimable_indices])[1])
    for index, estimate, df in zip(estimable_indices, effect_estimates, dfs.tolist(), strict=True):
        estimates[index] = _GroupEstimate(
            estimate, selected_covariance.estimator.name if estimate.interval_width else None, df
        )
    if should_verify:
        _verify_group_fit(refit, CovarianceSelector.from_estimator(selected_covariance.estimator))
    return estimates


def _verify_group_fit(refit: FitWithData, selector: CovarianceSelector) -> None:
    """Raise FitlineError if statsmodels disagrees with a group's fit.

    The clusters are recoded first, since statsmodels counts them by code and would include dropped levels.
    """
    rows = concatenate_batches([rows for part in refit.batches.loaders for rows in part()])
    selector, rows = selector.restrict_to_rows(rows)
    if selector.has_one_cluster:
        return
    result = add_covariance_estimate(
        refit.estimator.refit(BatchStream.from_batches(rows), refit.sufficient_statistics.centering), selector
    )
    if not agrees_with_statsmodels(result, BatchStream.from_batches(rows)):
        raise FitlineError("the cross-check FAILED in a group: statsmodels gives different estimates.", ("by",))


def _run_welch_test(group_estimates: Sequence[Estimate], dfs: Sequence[float]) -> FTest | None:
    """Run Welch's (1951) test that the estimates are equal, which allows for uncertainty in their standard errors.

    Return None if fewer than two estimates are usable.
    """
    usable = [
        (estimate.estimate, estimate.std_error, df)
        for estimate, df in zip(group_estimates, dfs, strict=True)
        if estimate.std_error and df > 2
    ]
    count = len(usable)
    if count < 2:
        return None
    estimates, std_errors, df = np.array(usable, dtype=float).T
    weights = std_errors**-2
    between_squares = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
    correction = np.sum((1 - weights / weights.sum()) ** 2 / (df - 2)) / (count**2 - 1)
    return compute_f_test(
        between_squares / (count - 1) / (1 + 2 * (count - 2) * correction),
        count - 1,
        min(max(int(1 / (3 * correction)), 1), NORMAL_DF),
    )
