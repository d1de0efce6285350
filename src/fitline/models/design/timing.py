"""The periods and cohorts of an event study."""

from dataclasses import dataclass

import numpy as np

from fitline.config.specification import make_fixed_effect_role
from fitline.numerics.cohorts import CohortCells
from fitline.results.dataset import ColumnDtype

COHORT_PERIOD_ROLE = make_fixed_effect_role(1)  # The second absorbed factor. The first is the entity.


@dataclass(frozen=True)
class EventTiming:
    """An event study's calendar, cohorts, and the cohort-period cells that it uses or excludes."""

    times: np.ndarray  # of every period, with or without rows; a period's number is its index
    time_dtype: ColumnDtype
    cutoffs: np.ndarray  # by period: the largest value of `event` that is in that period or an earlier one
    cells: CohortCells  # those of the fit, in the order of their codes
    entity_counts: dict[int, int]  # by cohort, in the fit
    excluded_cells: dict[str, np.ndarray]  # values of COHORT_PERIOD_ROLE, by drop reason

    @property
    def has_never_treated(self) -> bool:
        return self.cells.control_cohort == len(self.times)
