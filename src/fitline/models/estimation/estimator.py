"""The base estimator, which combines a family, a projection and a solver."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import ClassVar, Self

import numpy as np

from fitline.config.capabilities import Capabilities
from fitline.config.specification import DEFAULT_ESTIMATOR, ESTIMATOR_CAPABILITIES
from fitline.models.covariance.selection import SelectedCovariance
from fitline.models.design.design import Design
from fitline.models.design.response import exclude_levels, find_separated_levels
from fitline.models.estimation.fitted import FittedModel
from fitline.models.estimation.fixed_effects import FixedEffectsProjection
from fitline.models.estimation.folds import Folds
from fitline.models.estimation.irls import IRLS, SeparationError
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.solvers import LeastSquares, Solver
from fitline.models.families import Family, make_family
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.least_squares import Solution, solve_least_squares
from fitline.numerics.matrix import Matrix
from fitline.numerics.sufficient_statistics import CrossProducts, QRFactor, SufficientStatistics
from fitline.results.checks import Assumption

_TYPICAL_IRLS_ITERATIONS = 8
_BOUND_TOLERANCE = 1e-12  # Relative. A mean of y this close to a bound of the family is on the bound.


@dataclass(frozen=True)
class FitWithData:
    """A fitted model with the estimator, the rows and the sufficient statistics that produced it."""

    estimator: Estimator
    batches: BatchStream
    sufficient_statistics: SufficientStatistics
    fitted_model: FittedModel


@dataclass(frozen=True)
class Estimator:
    """The generalized linear model with optional fixed effects, and the base class of the other estimators."""

    family: Family
    projection: Projection
    solver: Solver
    name: ClassVar[str] = DEFAULT_ESTIMATOR

    @classmethod
    def from_design(cls, design: Design) -> Self:
        """Return the unfitted estimator that `design.spec` configures."""
        factor_count = len(design.spec.absorb)
        projection = FixedEffectsProjection(factor_count) if factor_count else Projection()
        return cls(make_family(design.spec.family_name), projection, LeastSquares())

    @property
    def capabilities(self) -> Capabilities:
        return ESTIMATOR_CAPABILITIES[self.name].restrict(self.family, len(self.projection.roles))

    def get_inner_estimator(self) -> Estimator:
        """Return the estimator that gives the same coefficients from rows that are already projected."""
        return Estimator(self.family, Projection(), self.solver)

    def check_identification(self, fit_with_data: FitWithData, design: Design) -> None:
        """Raise DataError if the data cannot identify this estimator's coefficients."""

    def adjust_inference(self, selected: SelectedCovariance, fit_with_data: FitWithData) -> SelectedCovariance:
        """Return `selected` with any interval that this estimator needs in place of Wald's."""
        return selected

    def get_column_standard_deviations(self, fitted: FittedModel, cross_products: CrossProducts) -> np.ndarray:
        """Return the scale on which the coefficients of different columns are compared."""
        return cross_products.standard_deviations

    @property
    def testable_assumptions(self) -> frozenset[Assumption]:
        """The assumptions that the diagnostics can test for this estimator."""
        return self.family.assumptions & self.projection.assumptions & self.solver.assumptions

    @property
    def pass_count(self) -> int:
        """The approximate number of passes over the rows in one fit."""
        return (1 + self.projection.pass_count) * (1 if self.family.is_linear else _TYPICAL_IRLS_ITERATIONS)

    def compute_sufficient_statistics(
        self, batches: BatchStream, centering: Centering
    ) -> tuple[Estimator, SufficientStatistics]:
        """Return the estimator with its projection fitted and its solver tuned, and the projected rows' statistics.

        This step uses the prior weights. The direct fit and gradient descent both start from its result.
        """
        if not self.family.is_linear:  # The offset is on the scale of the link, not of y.
            batches = batches.map_batches(partial(replace, offset=None))
        projection = self.projection.fit(batches, centering)
        solver, statistics = self.solver.compute_sufficient_statistics(
            batches.map_batches(projection.transform), centering
        )
        projection, statistics = projection.zero_absorbed_columns(statistics)
        return replace(self, projection=projection, solver=solver), statistics

    def fit(self, statistics: SufficientStatistics, batches: BatchStream) -> FittedModel:
        """Return the model solved from `statistics`: directly for a linear family, and otherwise by IRLS.

        Raise SeparationError if the likelihood has no finite maximum.
        """
        solution = self.solver.solve(statistics, self.projection.numerical_error)
        if self.family.is_linear or not solution.rank:
            solution = self.solver.refine_solution(solution, batches.map_batches(self.projection.transform))
            solution = self.projection.add_absorbed_statistics(solution)
            return FittedModel(
                self.family,
                self.projection,
                solution,
                self._compute_gaussian_log_likelihood(solution, statistics.cross_products),
            )
        if np.isclose(statistics.cross_products.means[-1], self.family.bounds, rtol=_BOUND_TOLERANCE, atol=0).any():
            raise SeparationError([], solution.observation_count)
        return IRLS(self.family, self.projection, self.solver, statistics, solution.kept_columns, batches).fit_model()

    def _compute_gaussian_log_likelihood(self, solution: Solution, cross_products: CrossProducts) -> float | None:
        """Return the log-likelihood at the ML variance, or None for a perfect fit or an estimator without one."""
        if solution.is_perfect_fit or not self.capabilities.has_likelihood:
            return None
        variance = solution.residual_squares / solution.observation_count
        return (cross_products.log_weight_sum - solution.observation_count * (math.log(2 * math.pi * variance) + 1)) / 2

    def refit(self, batches: BatchStream, centering: Centering) -> FitWithData:
        """Fit the model from scratch to `batches`, such as a subset of the rows.

        Absorbed levels whose y is always on one bound of the family are excluded first, since they are uninformative.
        """
        excluded_levels = find_separated_levels(batches, self.projection.roles, self.family.bounds)
        batches = exclude_levels(batches, excluded_levels)
        if excluded_levels and batches.get_first_batch() is None:
            raise SeparationError([], 0)
        estimator, statistics = self.compute_sufficient_statistics(batches, centering)
        return FitWithData(estimator, batches, statistics, estimator.fit(statistics, batches))

    def refit_columns(self, statistics: SufficientStatistics, batches: BatchStream, columns: list[int]) -> FitWithData:
        """Fit the model to the design `columns` only. Ordinary least squares reuses `statistics` without a pass."""
        batches = batches.map_batches(partial(DesignBatch.select_columns, columns=columns))
        if not self.capabilities.is_ordinary_least_squares:
            return self.refit(batches, replace(statistics.centering, x=statistics.centering.x[columns]))
        subset_statistics = statistics.select_columns(columns)
        return FitWithData(self, batches, subset_statistics, self.fit(subset_statistics, batches))

    def fit_folds(self, batches: BatchStream, centering: Centering, folds: Folds) -> list[tuple[FittedModel, float]]:
        """Return, for each fold, the model fitted to all other folds and the mean of its centered, projected y.

        Each fit is tuned separately, so that no fold is scored on rows that influenced the tuning.
        """
        if self.capabilities.is_ordinary_least_squares:
            return self._fit_folds_from_factors(batches, centering, folds)
        untuned = replace(self, solver=self.solver.reset_tuning())
        refits = (
            untuned.refit(batches.map_batches(partial(folds.exclude_fold, fold)), centering)
            for fold in range(folds.fold_count)
        )
        return [(refit.fitted_model, float(refit.sufficient_statistics.cross_products.means[-1])) for refit in refits]

    def _fit_folds_from_factors(
        self, batches: BatchStream, centering: Centering, folds: Folds
    ) -> list[tuple[FittedModel, float]]:
        """Return the result of `fit_folds` in one pass, by merging the QR factors of each fold's training folds."""

        def factorize_fold(rows: DesignBatch) -> tuple[QRFactor, list[float]]:
            weights = rows.apply_weights(np.ones(len(rows)))
            y = rows.subtract_offset(rows.y - centering.y)
            return QRFactor.from_matrix(centering.center_and_weight(rows), rows.observation_count), [
                weights.sum(),
                weights @ y,
            ]

        def factorize_batch(rows: DesignBatch) -> dict[int, tuple[QRFactor, list[float]]]:
            return {fold: factorize_fold(part) for fold, part in folds.split_batch(rows)}

        empty = QRFactor.from_matrix(Matrix(np.empty((0, len(centering.x) + 1))), observation_count=0)
        factors = [empty] * folds.fold_count
        totals = np.zeros((folds.fold_count, 2))
        for parts in batches.evaluate_batches("fitting the folds", factorize_batch):
            for fold, (factor, total) in parts.items():
                factors[fold] += factor
                totals[fold] += total
        weights, sums = (totals.sum(axis=0) - totals).T
        before = list(accumulate(factors, initial=empty))
        after = list(accumulate(reversed(factors), initial=empty))[::-1]
        solutions = (solve_least_squares(before[fold] + after[fold + 1], centering) for fold in range(folds.fold_count))
        fits = (FittedModel(self.family, self.projection, solution) for solution in solutions)
        return list(zip(fits, (sums / weights).tolist(), strict=True))
