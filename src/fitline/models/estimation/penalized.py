"""Ridge and lasso: least squares plus a penalty on the coefficients of the standardized columns."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Self, override

import numpy as np

from fitline.errors import DataError
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator
from fitline.models.estimation.folds import RoundRobinFolds
from fitline.models.estimation.solvers import Solver
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.descent import Coordinates
from fitline.numerics.doubling import QuadraticObjective
from fitline.numerics.least_squares import EPS, Solution, VarianceSource
from fitline.numerics.optimizers import L1PenalizedObjective, Objective
from fitline.numerics.penalized import compute_lasso_path, compute_ridge_path, refine_lasso_coefficients
from fitline.numerics.sufficient_statistics import CrossProducts, QRFactor, SufficientStatistics
from fitline.results.designs import Shrinkage
from fitline.results.plots import PenaltyPath

_TUNING_FOLDS = RoundRobinFolds(10)
_MIN_TUNING_FOLDS = 3
_STRENGTH_COUNT = 61
_RIDGE_STRENGTH_RANGE = 1e3, 1e-5  # From nearly complete shrinkage to nearly none.
_LASSO_MIN_STRENGTH_RATIO = 1e-4  # The smallest strength divided by the largest, as in glmnet.
_LASSO_DAMPING = 1e-10  # Added to the eigenvalues of the active columns, which may be linearly dependent.
# Relative to the mean. Within a fold, a constant column is nonzero, and rounding gives it a small standard deviation.
_CONSTANT_COLUMN_TOLERANCE = 1e-7


@dataclass(frozen=True)
class _StandardizedColumns:
    """The normal equations of the non-constant columns, scaled to unit variance."""

    varying_columns: np.ndarray  # the indices of the non-constant columns
    standard_deviations: np.ndarray
    means: np.ndarray  # of all centered columns, and of y
    gram: np.ndarray  # the correlation matrix
    response_covariances: np.ndarray

    @classmethod
    def from_cross_products(cls, cross_products: CrossProducts, centering: Centering) -> Self:
        means = cross_products.means
        varying = np.flatnonzero(
            cross_products.standard_deviations[:-1]
            > _CONSTANT_COLUMN_TOLERANCE * np.abs(means[:-1]) + EPS * np.abs(centering.x)
        )
        standard_deviations = cross_products.standard_deviations[varying]
        covariances = cross_products.products / cross_products.total_weight - np.outer(means, means)
        gram = covariances[np.ix_(varying, varying)] / np.outer(standard_deviations, standard_deviations)
        return cls(varying, standard_deviations, means, gram, covariances[varying, -1] / standard_deviations)

    def unstandardize_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `coefficients` (fits, varying columns) to those of all centered columns, with the intercept."""
        centered_coefficients = np.zeros((len(coefficients), len(self.means) - 1))
        centered_coefficients[:, self.varying_columns] = coefficients / self.standard_deviations
        centered_coefficients[:, 0] = self.means[-1] - centered_coefficients @ self.means[:-1]
        return centered_coefficients


@dataclass(frozen=True)
class PenalizedSolver(Solver):
    """The base class of ridge and lasso, which chooses the penalty strength by cross-validation unless configured."""

    configured_strength: float | None  # None for `auto`
    strength: float = 0.0  # zero until tuned
    penalty_path: PenaltyPath | None = None
    assumptions = frozenset()
    name: ClassVar[str]
    lasso_share: ClassVar[float]

    @abstractmethod
    def compute_coefficient_path(self, columns: _StandardizedColumns, strengths: np.ndarray) -> np.ndarray:
        """Return the standardized coefficients at each of `strengths`, of shape (strengths, varying columns)."""

    @abstractmethod
    def make_strength_grid(self, columns: _StandardizedColumns) -> np.ndarray:
        """Return the candidate penalty strengths in descending order."""

    @abstractmethod
    def get_equivalent_ridge(self, coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the columns and the strength of the ridge fit that responds to y as this fit does."""

    def solve_standardized(self, columns: _StandardizedColumns) -> np.ndarray:
        """Return the standardized coefficients at the chosen strength."""
        return self.compute_coefficient_path(columns, np.array([self.strength]))[0]

    def reset_tuning(self) -> Self:
        return replace(self, strength=self.configured_strength or 0.0)

    def get_penalty_path(self) -> PenaltyPath | None:
        return self.penalty_path

    def summarize_shrinkage(self, solution: Solution) -> Shrinkage:
        return Shrinkage(
            self.name,
            self.strength,
            not self.configured_strength,
            int(np.count_nonzero(solution.centered_coefficients[1:])),
        )

    def compute_sufficient_statistics(
        self, batches: BatchStream, centering: Centering
    ) -> tuple[Self, SufficientStatistics]:
        """Return the tuned solver and the cross-products of the rows. A strength that is already chosen is kept.

        One pass computes each fold's cross-products, which determine the whole penalty path.
        """

        def sum_batch_folds(rows: DesignBatch) -> tuple[int, list[tuple[int, CrossProducts]]]:
            return rows.observation_count, [
                (fold, CrossProducts.from_matrix(centering.center_and_weight(part), part))
                for fold, part in _TUNING_FOLDS.split_batch(rows)
            ]

        folds: dict[int, CrossProducts] = {}
        total_count = 0
        for observation_count, parts in batches.evaluate_batches("fitting", sum_batch_folds):
            total_count += observation_count
            folds |= {fold: folds[fold] + part if fold in folds else part for fold, part in parts}
        cross_products = reduce(operator.add, folds.values())
        statistics = SufficientStatistics(centering, QRFactor(np.zeros((0, 0)), total_count), cross_products)
        return self if self.strength else self._tune_strength(
            list(folds.values()), cross_products, centering
        ), statistics

    def _tune_strength(
        self, folds: Sequence[CrossProducts], cross_products: CrossProducts, centering: Centering
    ) -> Self:
        """Return a copy with the penalty path, and the configured strength or else that of lowest validation RMSE."""
        columns = _StandardizedColumns.from_cross_products(cross_products, centering)
        if not len(columns.varying_columns):
            raise DataError("no predictor varies, so there is nothing to penalise.", ("penalty",))
        strengths = self.make_strength_grid(columns)
        coefficients = (
            columns.unstandardize_coefficients(self.compute_coefficient_path(columns, strengths))
            * cross_products.standard_deviations[:-1]
        )
        if len(folds) >= _MIN_TUNING_FOLDS:
            rmse = np.sqrt(self._compute_validation_squares(folds, centering, strengths) / cross_products.total_weight)
            strength = self.configured_strength or float(strengths[np.argmin(rmse)])
            return replace(self, strength=strength, penalty_path=PenaltyPath(strengths, coefficients, rmse))
        if not self.configured_strength:
            raise DataError(
                f"choosing the strength by cross-validation requires at least {_MIN_TUNING_FOLDS} rows or groups, "
                f"got {len(folds)}. Set the strength to a number.",
                ("penalty",),
            )
        return replace(self, strength=self.configured_strength, penalty_path=PenaltyPath(strengths, coefficients, None))

    def _compute_validation_squares(
        self, folds: Sequence[CrossProducts], centering: Centering, strengths: np.ndarray
    ) -> np.ndarray:
        """Return the out-of-fold residual sum of squares at each of `strengths`."""
        squares = np.zeros(len(strengths))
        for fold in folds:
            training = _StandardizedColumns.from_cross_products(
                reduce(operator.add, (other for other in folds if other is not fold)), centering
            )
            residuals = np.column_stack(
                [
                    -training.unstandardize_coefficients(self.compute_coefficient_path(training, strengths)),
                    np.ones(len(strengths)),
                ]
            )
            squares += np.einsum("ij,ij->i", residuals @ fold.products, residuals)
        return np.maximum(squares, 0)

    def solve(
        self, statistics: SufficientStatistics, noise: np.ndarray | float, kept: np.ndarray | None = None
    ) -> Solution:
        """Return the penalized solution, with effective degrees of freedom. `noise` and `kept` are ignored."""
        cross_products = statistics.cross_products
        columns = _StandardizedColumns.from_cross_products(cross_products, statistics.centering)
        standardized_coefficients = self.solve_standardized(columns) if len(columns.varying_columns) else np.zeros(0)
        centered_coefficients = columns.unstandardize_coefficients(standardized_coefficients[None])[0]
        kept = np.append(0, columns.varying_columns)
        aliased = np.setdiff1d(np.arange(len(centered_coefficients)), kept)
        # The smoother's hat matrix gives the leverages, and its trace the degrees of freedom.
        active, damping = self.get_equivalent_ridge(standardized_coefficients)
        eigenvalues, eigenvectors = np.linalg.eigh(columns.gram[np.ix_(active, active)])
        damped = np.maximum(eigenvalues, 0) + damping
        r_inverse = np.zeros((len(kept),) * 2)
        r_inverse[np.ix_(1 + active, 1 + active)] = (
            eigenvectors / np.sqrt(damped) / columns.standard_deviations[active, None]
        )
        r_inverse[0] = np.eye(len(kept))[0] - columns.means[kept] @ r_inverse
        effective_df = min(1 + round(float(np.sum(eigenvalues / damped))), statistics.factor.observation_count - 1)
        residual = np.append(-centered_coefficients, 1.0)
        squares = max(float(residual @ cross_products.products @ residual), 0.0)
        total = float(cross_products.standard_deviations[-1] ** 2 * cross_products.total_weight)
        return Solution(
            centering=statistics.centering,
            observation_count=statistics.factor.observation_count,
            kept_columns=kept,
            aliased_columns=aliased,
            aliases=np.eye(len(kept), 1) * columns.means[aliased],
            column_norms=np.append(1.0, cross_products.standard_deviations[1:-1]) * cross_products.total_weight**0.5,
            r_inverse=r_inverse / cross_products.total_weight**0.5,
            orthonormal_coefficients=np.zeros(len(kept)),
            centered_coefficients=centered_coefficients[kept],
            coefficients=statistics.centering.uncenter_coefficients(centered_coefficients)[kept],
            residual_squares=squares,
            explained_squares=max(total - squares, 0.0),
            rounding_squares=0.0,
            extra_df=effective_df - len(kept),
            variance=VarianceSource.PENALIZED,
        )


def _compute_penalty_scales(cross_products: CrossProducts) -> np.ndarray:
    """Return each column's standard deviation, with 0 for the intercept, which is not penalized."""
    return np.append(0, cross_products.standard_deviations[1:-1])


class Ridge(PenalizedSolver):
    name = "ridge"
    lasso_share = 0.0

    def compute_coefficient_path(self, columns: _StandardizedColumns, strengths: np.ndarray) -> np.ndarray:
        return compute_ridge_path(columns.gram, columns.response_covariances, strengths)

    def make_strength_grid(self, columns: _StandardizedColumns) -> np.ndarray:
        return np.geomspace(*_RIDGE_STRENGTH_RANGE, _STRENGTH_COUNT)

    def get_equivalent_ridge(self, coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        return np.arange(len(coefficients)), self.strength

    def add_penalty(
        self, objective: QuadraticObjective, cross_products: CrossProducts, coordinates: Coordinates, factor: float
    ) -> Objective:
        # Both coordinate systems only rescale the slopes, without mixing them or moving their origin.
        curvatures = (
            factor * self.strength * (_compute_penalty_scales(cross_products) * np.diag(coordinates.basis)) ** 2
        )
        return QuadraticObjective(objective.hessian + np.diag(curvatures), objective.linear, objective.scale)


class Lasso(PenalizedSolver):
    name = "lasso"
    lasso_share = 1.0
    descent_method = "proximal"

    def compute_coefficient_path(self, columns: _StandardizedColumns, strengths: np.ndarray) -> np.ndarray:
        return compute_lasso_path(columns.gram, columns.response_covariances, strengths)

    def make_strength_grid(self, columns: _StandardizedColumns) -> np.ndarray:
        """Return a descending geometric grid that starts at the smallest strength that zeroes every slope."""
        return (np.abs(columns.response_covariances).max() or 1.0) * np.geomspace(
            1, _LASSO_MIN_STRENGTH_RATIO, _STRENGTH_COUNT
        )

    def get_equivalent_ridge(self, coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        return np.flatnonzero(coefficients), _LASSO_DAMPING

    def solve_standardized(self, columns: _StandardizedColumns) -> np.ndarray:
        return refine_lasso_coefficients(
            columns.gram, columns.response_covariances, self.strength, super().solve_standardized(columns)
        )

    def add_penalty(
        self, objective: QuadraticObjective, cross_products: CrossProducts, coordinates: Coordinates, factor: float
    ) -> Objective:
        return L1PenalizedObjective(
            objective, factor * self.strength * _compute_penalty_scales(cross_products) * np.diag(coordinates.basis)
        )


class PenalizedLeastSquares(Estimator):
    """Ridge or lasso regression, as the `penalty` setting configures."""

    name = "penalty"

    @override
    @classmethod
    def from_design(cls, design: Design) -> Self:
        penalty = design.spec.penalty
        assert penalty
        strength = penalty.ridge or penalty.lasso
        solver = (Ridge if penalty.ridge else Lasso)(None if strength == "auto" else strength)
        glm = Estimator.from_design(design)
        return cls(glm.family, glm.projection, solver)

    @override
    def get_inner_estimator(self) -> Self:
        return self
