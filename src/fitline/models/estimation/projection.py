"""The identity projection, which is also the interface of every transformation applied to the rows before solving."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.least_squares import Solution
from fitline.numerics.sufficient_statistics import CrossProducts, SufficientStatistics
from fitline.results.checks import Assumption


@dataclass(frozen=True)
class Projection:
    """A transformation that removes effects from the rows before solving. This base class removes nothing."""

    pass_count: ClassVar[int] = 0  # the approximate number of passes over the rows in `fit`
    assumptions: ClassVar[frozenset[Assumption]] = frozenset(Assumption)  # those that remain testable

    @property
    def roles(self) -> list[str]:
        """The roles of the absorbed factors, which have one effect per level."""
        return []

    @property
    def is_identity(self) -> bool:
        return not self.roles

    def fit(self, batches: BatchStream, centering: Centering) -> Self:
        """Return a copy with its effects estimated from `batches`."""
        return self

    def refit_with_weights(self, batches: BatchStream, centering: Centering) -> Self:
        """Return a copy refitted to `batches`, which are the rows of `fit` with new weights and a new y."""
        return self

    def transform(self, rows: DesignBatch) -> DesignBatch:
        """Return `rows` with the explained part subtracted from each column, and that of y added to the offset."""
        return rows

    def zero_absorbed_columns(self, statistics: SufficientStatistics) -> tuple[Self, SufficientStatistics]:
        """Return the projection and `statistics` with every fully explained column set to exactly zero.

        `statistics` may be modified in place.
        """
        return self, statistics

    @property
    def numerical_error(self) -> np.ndarray | float:
        """The norm of the numerical error that projecting leaves in each column and in y."""
        return 0.0

    def add_absorbed_statistics(self, solution: Solution) -> Solution:
        """Return `solution` with the degrees of freedom and the sum of squares of the absorbed effects."""
        return solution

    def has_identified_effects(self, rows: DesignBatch) -> np.ndarray:
        """Return whether the fitted data determine the absorbed effects of each row."""
        return np.ones(len(rows), bool)

    def compute_leverage(self, rows: DesignBatch) -> np.ndarray | float:
        """Return the leverage that the absorbed effects add to each row, per unit of weight."""
        return 0.0

    def compute_original_standard_deviations(self, cross_products: CrossProducts) -> np.ndarray:
        """Return the standard deviation of each column and of y before projection."""
        return cross_products.standard_deviations

    # The methods below serve IRLS, which holds the effects of all levels in one vector.

    def compute_level_effects(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the effect of every absorbed level on y minus the columns times `coefficients`."""
        return np.zeros(0)

    def sum_row_effects(self, rows: DesignBatch, level_effects: np.ndarray) -> np.ndarray | float:
        """Return, for each row, the sum of the entries of `level_effects` for its levels."""
        return 0.0

    def replace_level_effects(self, level_effects: np.ndarray, coefficients: np.ndarray) -> Self:
        """Return a copy for which `compute_level_effects(coefficients)` returns `level_effects`."""
        return self
