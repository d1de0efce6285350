"""Sun and Abraham's event study, with entities, periods and cohort differences absorbed by a projection.

The coefficient of an event time is then the weighted mean of the cohorts' effects, with the standard error that the
full set of interactions would give it. So 30 cohorts in 30 periods need about 60 columns instead of 870.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator
from fitline.models.estimation.fixed_effects import FixedEffectsProjection, find_nested_factors
from fitline.numerics.cohorts import CellEffects, CohortCells, project_on_cells
from fitline.numerics.projection import FactorConnectivity, LevelEffects, compute_dummy_rank


@dataclass(frozen=True, kw_only=True)
class CohortProjection(FixedEffectsProjection):
    """The fixed effects of an event study. The two factors are the entity and the cohort-period cell."""

    factor_count: int = 2
    cells: CohortCells

    @property
    def effect_weights(self) -> np.ndarray:
        """The weight of each cohort-period cell in the effect of its event time."""
        levels = self.estimated_absorption.level_effects
        assert isinstance(levels, CellEffects)
        return levels.effect_weights

    def sum_event_time_weights(self, event_times: np.ndarray) -> np.ndarray:
        """Return the total weight of the rows that identify the coefficient of each of `event_times`."""
        return (event_times[:, None] == self.cells.event_times) @ self.effect_weights

    def solve_level_effects(
        self,
        factors: list[np.ndarray],
        weights: np.ndarray,
        sums: list[np.ndarray],
        norms: np.ndarray,
        connections: FactorConnectivity | None,
    ) -> LevelEffects:
        return project_on_cells(self.cells, factors, weights, sums, norms)

    def count_nested_df(
        self, levels: LevelEffects, factors: list[np.ndarray], clusterings: Iterable[np.ndarray]
    ) -> int:
        """Return the absorbed degrees of freedom that are nested in clusters.

        As in fixest, only entities and periods count as fixed effects, and the interactions count as coefficients.
        """
        entities, cells = factors
        nested = find_nested_factors([entities, self.cells.periods[cells]], clusterings)
        return compute_dummy_rank(nested) - 1 if nested else 0


class EventStudyEstimator(Estimator):
    """Sun and Abraham's interaction-weighted estimator for staggered treatment."""

    name = "event"

    @override
    @classmethod
    def from_design(cls, design: Design) -> Self:
        assert design.sample_statistics.timing
        glm = Estimator.from_design(design)
        return cls(glm.family, CohortProjection(cells=design.sample_statistics.timing.cells), glm.solver)
