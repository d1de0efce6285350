"""Quantities that can be evaluated in any fit of a design: the full fit, a group's fit or a refit."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fitline.analysis.effects.averages import compute_mean_design_rows, compute_mean_predictions
from fitline.analysis.effects.counterfactuals import Assignment, Counterfactual
from fitline.analysis.effects.population import Population
from fitline.models.covariance.uncertainty import CovarianceEstimate, make_nonlinear_estimates
from fitline.models.design.coding import CodedTerm
from fitline.models.estimation.fitted import FittedModel
from fitline.results.estimates import Estimate

type ColumnSelection = list[int] | slice  # The design columns that a fit includes.
ALL_COLUMNS = slice(None)


@dataclass(frozen=True)
class Estimands:
    """Linear combinations of coefficients or, under a nonlinear link, averages on the response scale."""

    weights: np.ndarray  # Shape (estimands, coefficients). NaN for an undefined estimand.
    # Returns shape (estimands, 1 + rank): each value followed by its Jacobian.
    compute_averages: Callable[[FittedModel, ColumnSelection, FittedModel | None], np.ndarray] | None = None
    is_zero_iff_contrast_is: bool = False  # Each is zero exactly when its linear combination is zero.

    def select_subset(self, indices: Sequence[int] | np.ndarray) -> Estimands:
        """Return the estimands at `indices`."""
        compute_averages = self.compute_averages
        rows = np.asarray(indices)
        return Estimands(
            self.weights[rows],
            (lambda *fit: compute_averages(*fit)[rows]) if compute_averages else None,
            self.is_zero_iff_contrast_is,
        )

    def cache_for_fit(self, reported: FittedModel) -> Estimands:
        """Return a copy that caches its averages for the `reported` fit, since each evaluation is a pass over the
        rows.
        """
        compute_averages = self.compute_averages
        if compute_averages is None:
            return self
        get_reported_averages = cache(lambda: compute_averages(reported, ALL_COLUMNS, None))

        def compute_cached_averages(
            fitted: FittedModel, columns: ColumnSelection, restrict_to: FittedModel | None
        ) -> np.ndarray:
            is_reported = fitted is reported and columns is ALL_COLUMNS and restrict_to is None
            return get_reported_averages() if is_reported else compute_averages(fitted, columns, restrict_to)

        return replace(self, compute_averages=compute_cached_averages)

    def make_undefined(self) -> Estimands:
        """Return the same number of estimands, all with NaN weights."""
        return Estimands(np.full_like(self.weights, np.nan))

    def is_estimable(self, fitted: FittedModel, columns: ColumnSelection = ALL_COLUMNS) -> np.ndarray:
        """Return a mask of the estimands that are defined, nonzero and estimable in `fitted`, which has the design
        `columns`.
        """
        weights = self.weights[:, columns]
        solution = fitted.solution
        is_defined = np.isfinite(weights).all(axis=1)
        return (
            is_defined
            & weights[:, solution.kept_columns].any(axis=1)
            & solution.find_estimable_contrasts(np.nan_to_num(weights))
        )

    def compute_values_and_loadings(
        self, fitted: FittedModel, columns: ColumnSelection = ALL_COLUMNS, restrict_to: FittedModel | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, with shape (estimands,), and their loadings, with shape (estimands, rank).

        If `restrict_to` is given, averages include only the rows that this fit can predict.
        """
        if self.compute_averages and not fitted.family.is_linear:
            table = self.compute_averages(fitted, columns, restrict_to)
            return table[:, 0], table[:, 1:]
        return fitted.evaluate_contrasts(self.weights[:, columns])

    def compute_estimates(
        self,
        fitted: FittedModel,
        covariance_estimate: CovarianceEstimate,
        columns: ColumnSelection = ALL_COLUMNS,
        restrict_to: FittedModel | None = None,
    ) -> list[Estimate]:
        """Return each estimand's value in `fitted`, with its standard error, interval and p-value."""
        values, jacobian = self.compute_values_and_loadings(fitted, columns, restrict_to)
        if fitted.family.is_linear or not self.compute_averages:
            return covariance_estimate.make_estimates(values, jacobian)
        contrasts = fitted.evaluate_contrasts(self.weights[:, columns]) if self.is_zero_iff_contrast_is else None
        return make_nonlinear_estimates(covariance_estimate, fitted.family, values, jacobian, contrasts)


def build_difference_estimands(
    population: Population, terms: Sequence[CodedTerm], counterfactuals: Sequence[Counterfactual], fixed: Assignment
) -> Estimands:
    """Return the end-minus-start differences of one counterfactual, or the differences in differences of several.

    There is one estimand per combination of end values, in `itertools.product` order. `fixed` applies throughout.
    """
    corners = itertools.product(*([counterfactual.start, *counterfactual.ends] for counterfactual in counterfactuals))
    assignments = [
        fixed | {key: value for _, assignment in corner for key, value in assignment.items()} for corner in corners
    ]

    def compute_differences(by_assignment: np.ndarray) -> np.ndarray:
        """Convert one row per assignment into one per-unit difference per combination of end values."""
        table = by_assignment.reshape(*(len(counterfactual.ends) + 1 for counterfactual in counterfactuals), -1)
        for axis in range(len(counterfactuals)):
            table = np.delete(table, 0, axis) - np.take(table, [0], axis)
        return table.reshape(-1, by_assignment.shape[1]) / math.prod(
            counterfactual.units for counterfactual in counterfactuals
        )

    return Estimands(
        compute_differences(compute_mean_design_rows(population, terms, assignments)),
        lambda fitted, columns, restrict_to: compute_differences(
            compute_mean_predictions(population, fitted, columns, assignments, restrict_to)
        ),
        len(counterfactuals) == 1 and all(counterfactuals[0].variables.issuperset(term.variables) for term in terms),
    )


def concatenate_estimands(parts: Sequence[Estimands]) -> Estimands:
    def compute_averages(fitted: FittedModel, columns: ColumnSelection, restrict_to: FittedModel | None) -> np.ndarray:
        return np.vstack(
            [np.column_stack(part.compute_values_and_loadings(fitted, columns, restrict_to)) for part in parts]
        )

    return Estimands(
        np.vstack([part.weights for part in parts]),
        compute_averages,
        all(part.is_zero_iff_contrast_is for part in parts),
    )
