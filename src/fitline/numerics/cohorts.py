"""Sun and Abraham's estimator, as contrasts among cell effects. A cell is one cohort in one period.

With a fixed effect for each entity and each cell, a cell's treatment effect is a difference in differences of four
cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fitline.numerics.projection import LevelEffects, label_bipartite_components, solve_level_effects
from fitline.results.designs import REFERENCE_PERIOD


@dataclass(frozen=True)
class CohortCells:
    """The (cohort, period) cells of an event study, sorted by cohort and then by period."""

    cohorts: np.ndarray  # For each cell, the index of the period in which its cohort was first treated.
    periods: np.ndarray
    control_cohort: int  # The cohort that all other cohorts are compared with.

    @property
    def event_times(self) -> np.ndarray:
        """The number of periods since treatment for each cell, or REFERENCE for the control cohort."""
        return np.where(self.cohorts == self.control_cohort, REFERENCE_PERIOD, self.periods - self.cohorts)

    def _find_cell_indices(self, cohorts: np.ndarray | int, periods: np.ndarray) -> np.ndarray:
        """Return the index of each (cohort, period) cell, or −1 where no such cell exists."""
        keys = encode_cell_keys(self.cohorts, self.periods, self.control_cohort)
        target_keys = encode_cell_keys(cohorts, periods, self.control_cohort)
        indices = np.minimum(np.searchsorted(keys, target_keys), len(keys) - 1)
        return np.where((keys[indices] == target_keys) & (periods >= 0), indices, -1)

    @property
    def comparison_indices(self) -> np.ndarray:
        """The indices of the four cells of each difference in differences, of shape (4, cells), or −1 if absent.

        They are the cell, its cohort's reference cell, and the control cohort's cells in those two periods.
        """
        reference_periods = self.cohorts + REFERENCE_PERIOD
        treated_indices = [np.arange(len(reference_periods)), self._find_cell_indices(self.cohorts, reference_periods)]
        return np.array(
            [
                *treated_indices,
                self._find_cell_indices(self.control_cohort, self.periods),
                self._find_cell_indices(self.control_cohort, reference_periods),
            ]
        )

    def find_identified_cells(self, entity_codes: np.ndarray, cell_codes: np.ndarray) -> np.ndarray:
        """Return a mask of the cells whose treatment effect is identified, given each row's entity and cell code.

        Entities must connect a cell to its reference cell, and likewise the two control cells.
        """
        shape = entity_codes.max() + 1, len(self.cohorts)
        components = label_bipartite_components(
            sparse.csr_array((np.ones(len(cell_codes), bool), (entity_codes, cell_codes)), shape)
        )[1]
        comparison_indices = self.comparison_indices
        treated, reference, control, control_reference = components[comparison_indices]
        is_connected = (treated == reference) & (control == control_reference)
        return is_connected & (comparison_indices >= 0).all(axis=0) & (self.event_times != REFERENCE_PERIOD)

    def build_contrasts(self, weights: np.ndarray) -> np.ndarray:
        """Return the (cells, event times) contrasts that average the cohorts' effects at each event time.

        `weights` has one entry per cell. Event times with no weight get no column.
        """
        weighted_cells = np.flatnonzero(weights)
        event_times, columns = np.unique(self.event_times[weighted_cells], return_inverse=True)
        shares = weights[weighted_cells] / np.bincount(columns, weights[weighted_cells])[columns]
        contrasts = np.zeros((len(weights), len(event_times)))
        for cell_indices, sign in zip(self.comparison_indices[:, weighted_cells], (1, -1, -1, 1), strict=True):
            np.add.at(contrasts, (cell_indices, columns), sign * shares)
        return contrasts


def encode_cell_keys(cohorts: np.ndarray | int, periods: np.ndarray, control_cohort: int) -> np.ndarray:
    """Return a unique integer for each (cohort, period). All fitted periods are less than `control_cohort`."""
    return cohorts * control_cohort + periods


@dataclass(frozen=True)
class CellEffects(LevelEffects):
    # Weight of each cell in the mean effect of its event time; 0 if not identified.
    effect_weights: np.ndarray


def project_on_cells(
    cells: CohortCells,
    codes: Sequence[np.ndarray],
    weights: np.ndarray,
    level_sums: Sequence[np.ndarray],
    column_norms: np.ndarray,
) -> CellEffects:
    """Solve for entity and cell effects as `solve_level_effects` does, with each event time's mean effect fixed at 0.

    This is restricted least squares: the contrasts are projected too, and then correct the unrestricted solution.
    """
    cell_count = len(cells.cohorts)
    effect_weights = np.bincount(codes[1], weights, cell_count) * cells.find_identified_cells(*codes)
    contrasts = cells.build_contrasts(effect_weights)
    entity_sums = np.pad(level_sums[0], [(0, 0), (0, contrasts.shape[1])])
    cell_sums = np.hstack([np.pad(level_sums[1], [(0, cell_count - len(level_sums[1])), (0, 0)]), contrasts])
    cell_weights = np.bincount(codes[1], weights, cell_count)[:, None]
    contrast_norms = np.linalg.norm(contrasts / np.sqrt(np.where(cell_weights > 0, cell_weights, 1)), axis=0)
    unrestricted = solve_level_effects(
        codes, weights, [entity_sums, cell_sums], np.append(column_norms, contrast_norms)
    )
    column_contrasts, contrast_gram = np.hsplit(contrasts.T @ unrestricted.effects[1], [len(column_norms)])
    multipliers = np.linalg.solve(contrast_gram, column_contrasts)
    effects = [
        factor_effects[:, : len(column_norms)] - factor_effects[:, len(column_norms) :] @ multipliers
        for factor_effects in unrestricted.effects
    ]
    connections = replace(unrestricted.connectivity, rank=unrestricted.connectivity.rank - contrasts.shape[1])
    return CellEffects(effects, unrestricted.level_weights, connections, effect_weights)
