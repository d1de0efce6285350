"""A row's weights, frequency and offset, and their use in the fit, in averages and in `n`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fitline.config.families import FamilyTraits
from fitline.data.expressions import Expression
from fitline.data.store import ROW_NUMBER_KEY, ColumnBatch
from fitline.numerics.batches import DesignBatch
from fitline.numerics.matrix import Matrix
from fitline.results.checks import Assumption


@dataclass(frozen=True)
class Weighting:
    """The expressions that weight a model's rows.

    role        in the fit           in an average     in n
    precision   a weight
    sampling    a weight             a weight
    trials      a weight; divides y  a weight
    exposure    a weight; divides y  a weight
    frequency   repeats the row      repeats the row   the row's count

    A count with the logarithm of its exposure as an offset has the same fit as its rate, weighted by the exposure.
    """

    precision: Expression | None = None
    sampling: Expression | None = None
    trials: Expression | None = None
    exposure: Expression | None = None
    frequency: Expression | None = None
    offset: Expression | None = None

    @property
    def by_role(self) -> dict[str, Expression]:
        return {role: expression for role, expression in vars(self).items() if expression}

    @property
    def denominator(self) -> Expression | None:
        return self.trials or self.exposure

    @property
    def untestable_assumptions(self) -> set[Assumption]:
        """The assumptions that the diagnostics cannot test under these weights.

        Frequency weights leave the observations unordered, and sampling weights distort the weighted residuals.
        """
        unordered = {Assumption.INDEPENDENCE} if self.frequency else set()
        distorted = {Assumption.SPREAD, Assumption.NORMALITY, Assumption.DISPERSION} if self.sampling else set()
        return unordered | distorted

    def has_count_response(self, family: FamilyTraits) -> bool:
        """Return whether y is a count or has `trials`, and so can be overdispersed, unlike a measurement or a 0/1 y."""
        return family.is_count or self.trials is not None

    def map_expressions(self, transform: Callable[[Expression], Expression]) -> Weighting:
        """Return a copy with `transform` applied to each expression that is set."""
        return Weighting(**{role: transform(expression) for role, expression in self.by_role.items()})

    def count_observations(self, batch: ColumnBatch) -> np.ndarray:
        """Return the number of observations that each row of `batch` represents."""
        return (
            self.frequency(batch).astype(np.int64) if self.frequency else np.ones(len(batch[ROW_NUMBER_KEY]), np.int64)
        )

    def compute_averaging_weights(self, batch: ColumnBatch, include_frequency: bool = True) -> np.ndarray | None:
        """Return each row's weight in an average, or None if all are equal. Precision weights do not count."""
        return _multiply_expressions(
            batch, self.sampling, self.denominator, self.frequency if include_frequency else None
        )

    def make_design_batch(self, batch: ColumnBatch, y: np.ndarray, mean_sampling_weight: float) -> DesignBatch:
        """Return a batch without columns, with the weights, the offset, and `y` divided by any trials or exposure."""
        denominator = _multiply_expressions(batch, self.denominator)
        weights = _multiply_expressions(batch, self.precision, self.sampling, self.denominator)
        if self.sampling and weights is not None:
            weights = weights / mean_sampling_weight
        return DesignBatch(
            Matrix(np.empty((len(y), 0))),
            y if denominator is None else y / denominator,
            weights,
            frequency=_multiply_expressions(batch, self.frequency),
            offset=_multiply_expressions(batch, self.offset),
            denominator=denominator,
        )


def _multiply_expressions(batch: ColumnBatch, *factors: Expression | None) -> np.ndarray | None:
    """Return the row-wise product of the `factors` that are not None, or None if all are."""
    values = [factor(batch) for factor in factors if factor]
    return math.prod(values[1:], start=values[0]) if values else None
