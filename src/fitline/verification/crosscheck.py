"""Verify any fit against statsmodels, gradient descent, the normal equations and the prepared table."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from fitline.config.regression import ReferenceLibrary
from fitline.data.table import Column
from fitline.models import residuals
from fitline.models.covariance.base import CLASSICAL
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.design.design import Design
from fitline.models.estimation.irls import SeparationError
from fitline.models.fit import RegressionResult, add_covariance_estimate
from fitline.numerics.batches import BatchStream, Centering, DesignBatch, concatenate_batches
from fitline.numerics.descent import DescentResult
from fitline.results.checks import Agreement, CrossCheckResult, Quantity, ReferenceSource
from fitline.verification.all_rows import verify_on_all_rows
from fitline.verification.derivations import DERIVATION_TOLERANCE
from fitline.verification.estimators import get_verifier
from fitline.verification.rebuild import verify_design
from fitline.verification.statsmodels_comparison import ReferenceComparison, verify_with_statsmodels

_MAX_REFERENCE_COLUMNS = 200  # Applies to a sample, and to a table that exceeds the cost limit below.
_MAX_REFERENCE_COST = 2 * 10**9  # rows × columns², including dummies. statsmodels needs about 10 seconds at this cost.
_EMPTY_COMPARISON = ReferenceComparison([], {}, False, lambda *_: "The sample alone has no fit.\n")


@dataclass(frozen=True)
class CrossCheck:
    """The published outcome of the cross-check, with the coefficients from each reference library."""

    check: CrossCheckResult
    coefficients: dict[ReferenceSource, np.ndarray]  # One per kept column. Empty if only a sample was refitted.


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def run_cross_check(
    fit: RegressionResult, design: Design, tuned_descent: DescentResult, reference_libraries: Sequence[ReferenceLibrary]
) -> tuple[CrossCheck, Callable[[], str]]:
    """Run every verification of `fit`. Return the outcome, and a function that formats the statsmodels summary.

    `tuned_descent` is a self-tuned run of gradient descent. The summary is deferred because it is slow.
    """
    row_indices, column_indices = _select_reference_subset(fit)
    is_sampled = len(row_indices) < fit.solution.observation_count
    has_column_subset = len(column_indices) < design.coding.column_count
    with _suppress_warnings():
        replicable_fit = _make_replicable_fit(fit, design.batches)
        comparison = (
            verify_with_statsmodels(replicable_fit, reference_libraries) if replicable_fit else _EMPTY_COMPARISON
        )
        agreements = [
            *comparison.agreements,
            *verify_on_all_rows(fit, design.batches, tuned_descent, include_errors=replicable_fit is not fit),
            *verify_design(fit, design),
            *get_verifier(fit).verify(fit, design, was_fully_replicated=replicable_fit is fit),
            *verify_derived_columns(design.model.columns),
        ]

    def format_summary() -> str:
        notes = []
        if is_sampled:
            notes.append(
                f"Fitted to a seeded sample of {len(row_indices):,} of the {fit.solution.observation_count:,} rows."
            )
        if has_column_subset:
            notes.append(
                f"Fitted with {len(column_indices)} of the {design.coding.column_count:,} columns, "
                "so it is another model."
            )
        if design.model.absorbed and replicable_fit is not fit:
            notes.append("The absorbed effects were taken out first, so its degrees of freedom are too many.")
        if note := get_verifier(fit).summary_note:
            notes.append(note)
        if denominator := design.model.weighting.denominator:
            notes.append(f"Its y is divided by {denominator.source}, and weighted by that.")
        with _suppress_warnings():
            text = comparison.format_summary(
                design.model.response.source, [design.coding.column_names[index] for index in column_indices]
            )
        return "\n\n".join([*notes, text])

    check = CrossCheckResult(
        passed=all(agreement.passed for agreement in agreements),
        sample_rows=len(row_indices) if is_sampled else None,
        rescaled=comparison.rescaled,
        agreements=agreements,
        sample_columns=len(column_indices) if has_column_subset else None,
    )
    return CrossCheck(check, comparison.coefficients if replicable_fit is fit else {}), format_summary


def agrees_with_statsmodels(fit: RegressionResult, batches: BatchStream) -> bool:
    """Return whether statsmodels reproduces a secondary fit, such as one group's. True if its sample has no fit."""
    with _suppress_warnings():
        replicable_fit = _make_replicable_fit(fit, batches)
        return replicable_fit is None or all(
            agreement.passed for agreement in verify_with_statsmodels(replicable_fit, []).agreements
        )


def _select_reference_subset(fit: RegressionResult) -> tuple[np.ndarray, list[int]]:
    """Return the indices of the sample rows and of the columns that the reference libraries receive.

    If there are too many columns, select the first ones and an evenly spaced subset of the rest.
    """
    row_count = len(fit.residual_sums.sample)
    column_count = fit.residual_sums.sample.columns.column_count
    if column_count <= _MAX_REFERENCE_COLUMNS or (
        row_count == fit.solution.observation_count
        and row_count * column_count * min(row_count, column_count) <= _MAX_REFERENCE_COST
    ):
        return np.arange(row_count), list(range(column_count))
    subset_row_count = min(
        row_count, residuals.compute_sample_size(_MAX_REFERENCE_COLUMNS)
    )  # The refit's own sample then contains all the rows.
    half_column_count = _MAX_REFERENCE_COLUMNS // 2
    return np.arange(subset_row_count) * row_count // subset_row_count, [
        *range(half_column_count),
        *np.linspace(half_column_count, column_count - 1, half_column_count, dtype=int).tolist(),
    ]


def _make_replicable_fit(fit: RegressionResult, batches: BatchStream) -> RegressionResult | None:
    """Return `fit` if statsmodels can replicate it, or else a refit on a sample with fixed effects projected out.

    Return None if the sample has perfect separation, which can occur even if the full table has none.
    """
    solution = fit.solution
    row_indices, column_indices = _select_reference_subset(fit)
    is_full_design = (len(row_indices), len(column_indices)) == (solution.observation_count, len(solution.centering.x))
    dummy_cost = (
        solution.observation_count * (solution.rank + solution.extra_df) ** 2
        if fit.fitted_model.projection.roles
        else 0
    )
    if is_full_design and dummy_cost <= _MAX_REFERENCE_COST and not get_verifier(fit).needs_projected_rows:
        return fit

    def project_and_select_columns(rows: DesignBatch) -> DesignBatch:
        return fit.fitted_model.project_rows(rows).drop_frequency_weights().select_columns(column_indices)

    rows = project_and_select_columns(fit.residual_sums.sample.select_rows(row_indices))
    if not rows.x.any():  # Without an intercept, a sample can miss every row with a nonzero predictor.
        batch = next(
            batch
            for partition in batches.map_batches(project_and_select_columns).split_into_small_batches().loaders
            for batch in partition()
            if batch.x.any()
        )
        rows = concatenate_batches([batch.filter_rows(batch.x.any(axis=1)), rows]).select_rows(slice(len(rows)))
    selector, rows = CovarianceSelector.from_estimator(fit.covariance_estimator).restrict_to_rows(rows)
    # Centering on the sample makes a column that is constant in the sample exactly zero.
    centering = Centering.from_batch(rows, solution.centering.intercept, fit.fitted_model.family.is_linear)
    try:
        fit_with_data = fit.estimator.get_inner_estimator().refit(BatchStream.from_batches(rows), centering)
    except SeparationError:
        return None
    refit = add_covariance_estimate(
        fit_with_data, CovarianceSelector.from_estimator(CLASSICAL) if selector.has_one_cluster else selector
    )
    return replace(refit, selected_covariance=replace(refit.selected_covariance, reason=fit.selected_covariance.reason))


def verify_derived_columns(columns: Iterable[Column]) -> Iterator[Agreement]:
    """Yield one Agreement with the largest discrepancy recorded for the derived `columns`, if there are any."""
    if discrepancies := [column.discrepancy for column in columns if column.discrepancy is not None]:
        yield Agreement(ReferenceSource.SOURCES, Quantity.DERIVED, max(discrepancies), DERIVATION_TOLERANCE)
