"""Verify fixed effects with explicit dummies, and with the sums of the residuals within each level."""

from functools import singledispatch

import numpy as np
from scipy.linalg import qr

from fitline.models.estimation.event_study import CohortProjection
from fitline.models.estimation.fixed_effects import FixedEffectsProjection
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.two_stage import FirstStageProjection, append_instruments
from fitline.numerics.batches import DesignBatch
from fitline.numerics.sufficient_statistics import BatchLevelSums, LevelSumAccumulator, sum_by_level
from fitline.results.designs import REFERENCE_PERIOD

_REDUNDANCY_TOLERANCE = 1e-10  # A unit-norm dummy is redundant if the other dummies leave a smaller squared residual.


def select_independent_dummies(dummies: np.ndarray) -> np.ndarray:
    """Return the columns of `dummies` that are linearly independent of the intercept and of each other."""
    if not dummies.size:
        return dummies
    centered = (dummies - dummies.mean(axis=0)) / np.linalg.norm(dummies, axis=0)
    r_factor, pivots = qr(centered.T @ centered, mode="r", pivoting=True)
    return dummies[:, np.sort(pivots[np.abs(np.diag(r_factor)) > _REDUNDANCY_TOLERANCE])]


@singledispatch
def make_dummies(projection: Projection, rows: DesignBatch) -> np.ndarray:
    """Return the (row_count, dummy_count) dummy columns that are equivalent to the fixed effects of `projection`."""
    return np.zeros((len(rows), 0))


@make_dummies.register
def _make_dummies_absorbed(projection: FixedEffectsProjection, rows: DesignBatch) -> np.ndarray:
    dummies = [codes[:, None] == np.unique(codes)[1:] for codes in projection.get_level_codes(rows)]
    return select_independent_dummies(np.hstack(dummies, dtype=float))


@make_dummies.register
def _make_dummies_cohorts(projection: CohortProjection, rows: DesignBatch) -> np.ndarray:
    """Return entity, period and cohort-by-period dummies, the last coded to a weighted sum of 0 per event time."""
    entities, cells = projection.get_level_codes(rows)
    columns = [codes[:, None] == np.unique(codes) for codes in (entities, projection.cells.periods[cells])]
    event_times = projection.cells.event_times[cells]
    has_effect = projection.effect_weights[cells] > 0
    columns.append(cells[:, None] == np.unique(cells[~has_effect & (event_times != REFERENCE_PERIOD)]))
    for event_time in np.unique(event_times[has_effect]):
        cell_indicators = cells[:, None] == np.unique(cells[has_effect & (event_times == event_time)])
        weights = rows.sqrt_weights**2 @ cell_indicators
        columns.append(cell_indicators[:, 1:] - cell_indicators[:, :1] * weights[1:] / weights[0])
    return select_independent_dummies(np.hstack(columns, dtype=float))


@singledispatch
def sum_projected_by_level(projection: Projection, projected: DesignBatch) -> BatchLevelSums:
    """Return the weighted column sums by fixed-effect level of `projected`, a batch whose y is the residual."""
    return []


@sum_projected_by_level.register
def _sum_by_level_absorbed(projection: FixedEffectsProjection, projected: DesignBatch) -> BatchLevelSums:
    columns = projected.columns.center_columns(projection.estimated_absorption.centering.x, projected.y).to_dense()
    return sum_by_level(projection.get_level_codes(projected), columns, projected.row_weights)


@sum_projected_by_level.register
def _sum_by_level_instrumented(projection: FirstStageProjection, projected: DesignBatch) -> BatchLevelSums:
    return sum_projected_by_level(projection.inner_projection, append_instruments(projected))


@singledispatch
def get_unexplained_sums(projection: FixedEffectsProjection, sums: list[np.ndarray]) -> list[np.ndarray]:
    """Return the part of the projected columns' `sums` by level that must be zero. Column 0 holds the weights."""
    return sums


@get_unexplained_sums.register
def _get_unexplained_sums_cohorts(projection: CohortProjection, sums: list[np.ndarray]) -> list[np.ndarray]:
    """Remove each column's component along the contrasts, except in the last column, which is the residual."""
    by_entity, by_cell = sums
    contrasts = projection.cells.build_contrasts(projection.effect_weights)[: len(by_cell)]
    remainder = by_cell.copy()
    remainder[:, 1:-1] -= contrasts @ np.linalg.lstsq(contrasts, by_cell[:, 1:-1])[0]
    return [by_entity, remainder]


@singledispatch
def measure_imbalance(projection: Projection, totals: LevelSumAccumulator, y_norm: float) -> float:
    """Return the largest norm that the fixed effects still explain of any projected column, relative to its norm.

    `totals` accumulates the results of `sum_projected_by_level`. The norm of the residual counts as at least `y_norm`.
    """
    return 0.0


@measure_imbalance.register
def _measure_imbalance_absorbed(
    projection: FixedEffectsProjection, totals: LevelSumAccumulator, y_norm: float
) -> float:
    absorption = projection.estimated_absorption
    grand_sums = totals.get_sums_by_factor()[0].sum(axis=0)
    means = np.append(0, grand_sums[1:] / grand_sums[0])
    centered = get_unexplained_sums(projection, [sums - sums[:, :1] * means for sums in totals.get_sums_by_factor()])
    observed_sums = [sums[sums[:, 0] > 0] for sums in centered]
    explained_norms = [np.linalg.norm(sums / np.sqrt(sums[:, :1]), axis=0) for sums in observed_sums]
    norms = np.append(absorption.norms[:-1], max(absorption.norms[-1], y_norm))
    varying_columns = np.flatnonzero(norms[1:]) + 1
    return float((np.max(explained_norms, axis=0)[varying_columns] / norms[varying_columns]).max(initial=0))


@measure_imbalance.register
def _measure_imbalance_instrumented(
    projection: FirstStageProjection, totals: LevelSumAccumulator, y_norm: float
) -> float:
    return measure_imbalance(projection.inner_projection, totals, y_norm)
