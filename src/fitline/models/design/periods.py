"""The order of a regression's rows in time, where they have one."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fitline.models.design.selection import RowSelection

PERIOD_ROLE = "period"  # The key of the period codes in `DesignBatch.roles`.
MAX_PERIOD_COUNT = 2048  # A longer series is binned into this many runs of consecutive times.


@dataclass(frozen=True)
class Periods:
    """Consecutive time bins, for measuring serial correlation."""

    starts: np.ndarray  # the first time in each period

    def __len__(self) -> int:
        return len(self.starts)

    def encode_times(self, times: np.ndarray) -> np.ndarray:
        """Return the period index of each of `times`. A missing time is in the last period."""
        return np.searchsorted(self.starts, times, side="right") - 1


def find_periods(selection: RowSelection) -> Periods | None:
    """Return the periods of the selected rows, or None if they have no usable time column.

    A column that is inferred, rather than configured as `time`, is usable only with one observation per time.
    """
    column = selection.model.time
    if column is None:
        return None
    is_configured = selection.table.settings.time is not None
    parts = []
    for block in selection.table.blocks:
        batch = selection.load_rows(block, Counter())
        times = batch[column.key]
        parts.append(np.unique(times[~np.isnan(times)]))
        if not is_configured and len(parts[-1]) < selection.model.weighting.count_observations(batch).sum():
            return None
    times = np.unique(np.concatenate(parts))
    if not len(times) or (not is_configured and len(times) < sum(map(len, parts))):
        return None
    period_count = min(len(times), MAX_PERIOD_COUNT)
    return Periods(times[np.arange(period_count) * len(times) // period_count])
