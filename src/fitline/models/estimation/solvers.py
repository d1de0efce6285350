"""The interface of a solver, and weighted least squares from a QR factor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fitline.numerics.batches import BatchStream, Centering
from fitline.numerics.descent import Coordinates
from fitline.numerics.doubling import QuadraticObjective
from fitline.numerics.least_squares import Solution, solve_least_squares
from fitline.numerics.optimizers import Objective
from fitline.numerics.refinement import refine_solution
from fitline.numerics.sufficient_statistics import CrossProducts, SufficientStatistics, compute_sufficient_statistics
from fitline.results.checks import Assumption
from fitline.results.designs import Shrinkage
from fitline.results.plots import PenaltyPath


@dataclass(frozen=True)
class Solver(ABC):
    """A method of computing coefficients from projected rows."""

    assumptions: ClassVar[frozenset[Assumption]] = frozenset(Assumption)  # those that remain testable
    descent_method: ClassVar[str | None] = None  # set if the objective allows only one optimizer

    @abstractmethod
    def compute_sufficient_statistics(
        self, batches: BatchStream, centering: Centering
    ) -> tuple[Self, SufficientStatistics]:
        """Return the solver tuned on `batches`, and the statistics from which the direct fit and descent start."""

    @abstractmethod
    def solve(
        self, statistics: SufficientStatistics, noise: np.ndarray | float, kept: np.ndarray | None = None
    ) -> Solution:
        """Return the coefficients for `statistics`.

        `noise` is the numerical error of each column and of y. `kept` fixes the independent columns, if they are
        known.
        """

    def refine_solution(self, solution: Solution, batches: BatchStream) -> Solution:
        """Return `solution` improved by iterative refinement against `batches`, if the solver supports that."""
        return solution

    def reset_tuning(self) -> Self:
        """Return a copy without the hyperparameters that were chosen from the data."""
        return self

    def summarize_shrinkage(self, solution: Solution) -> Shrinkage | None:
        """Return the penalty's name, strength and count of nonzero slopes, or None if there is no penalty."""
        return None

    def get_penalty_path(self) -> PenaltyPath | None:
        """Return the coefficients and validation errors at each strength tried, or None if there is no penalty."""
        return None

    def add_penalty(
        self, objective: QuadraticObjective, cross_products: CrossProducts, coordinates: Coordinates, factor: float
    ) -> Objective:
        """Return `objective`, which is `factor` times half the mean squared error, plus this solver's penalty."""
        return objective


class LeastSquares(Solver):
    """Unpenalized weighted least squares, solved from a QR factor."""

    def compute_sufficient_statistics(
        self, batches: BatchStream, centering: Centering
    ) -> tuple[Self, SufficientStatistics]:
        return self, compute_sufficient_statistics(batches, centering)

    def solve(
        self, statistics: SufficientStatistics, noise: np.ndarray | float, kept: np.ndarray | None = None
    ) -> Solution:
        return solve_least_squares(statistics.factor, statistics.centering, noise, kept)

    def refine_solution(self, solution: Solution, batches: BatchStream) -> Solution:
        return refine_solution(solution, batches) if solution.rank else solution
