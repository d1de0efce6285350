"""The folds of cross-validation. The observations of one row can fall in several."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fitline import limits
from fitline.config.specification import Role
from fitline.errors import DataError
from fitline.numerics.batches import DesignBatch

_CHUNK_SIZE = 1 << 20  # Observations that are assigned to folds at a time.
_HASH_MULTIPLIER = 2_654_435_761  # Knuth's multiplicative hash


@dataclass(frozen=True)
class Folds(ABC):
    """An assignment of units, which are groups or observations, to cross-validation folds."""

    fold_count: int
    # The first of these roles that the rows have defines groups that stay in one fold.
    grouping_roles: ClassVar[tuple[Role, ...]] = (Role.FOLD_GROUP,)

    @abstractmethod
    def assign_units(self, units: np.ndarray) -> np.ndarray:
        """Return the fold of each of `units`, which are group codes or observation positions."""

    def assign_rows(self, rows: DesignBatch) -> np.ndarray | None:
        """Return each row's fold, or None if frequency weights can spread a row's observations over several."""
        for role in self.grouping_roles:
            if role in rows.roles:
                return self.assign_units(rows.roles[role])
        return self.assign_units(rows.positions) if rows.frequency is None else None

    def split_batch(self, rows: DesignBatch) -> list[tuple[int, DesignBatch]]:
        """Return each non-empty fold's index with its part of `rows`."""
        if (folds := self.assign_rows(rows)) is not None:
            return rows.split_by_code(folds)
        observation_folds = self._assign_observations(rows)
        parts = (
            (fold, rows.keep_observations(_count_observations_in_fold(fold, observation_folds, rows)))
            for fold in range(self.fold_count)
        )
        return [(fold, part) for fold, part in parts if len(part)]

    def exclude_fold(self, fold: int, rows: DesignBatch) -> DesignBatch:
        """Return `rows` without the observations in `fold`."""
        if (folds := self.assign_rows(rows)) is not None:
            return rows.filter_rows(folds != fold)
        return rows.keep_observations(
            np.diff(rows.position_boundaries) - _count_observations_in_fold(fold, self._assign_observations(rows), rows)
        )

    def _assign_observations(self, rows: DesignBatch) -> np.ndarray:
        """Return the fold of each observation in `rows`, with frequency weights expanded."""
        stop = rows.start + rows.observation_count
        check_fold_observation_limit(stop)
        chunks = (np.arange(first, min(first + _CHUNK_SIZE, stop)) for first in range(rows.start, stop, _CHUNK_SIZE))
        return np.concatenate([self.assign_units(positions).astype(np.int16) for positions in chunks])


def _count_observations_in_fold(fold: int, observation_folds: np.ndarray, rows: DesignBatch) -> np.ndarray:
    """Return how many of each row's observations are in `fold`."""
    return rows.count_observations_at(rows.start + np.flatnonzero(observation_folds == fold))


def check_fold_observation_limit(observation_count: int) -> None:
    """Raise DataError if the observations are too many to assign to folds individually."""
    if observation_count > limits.MAX_CROSS_VALIDATION_OBSERVATIONS:
        raise DataError(
            "for cross-validation, the frequencies may add up to "
            f"at most {limits.MAX_CROSS_VALIDATION_OBSERVATIONS:,}, "
            f"got {observation_count:,}. "
            "Keep groups together with `validate: {folds: 10, by: COLUMN}`."
        )


@dataclass(frozen=True)
class ShuffledFolds(Folds):
    """Folds from a stored random permutation of the units."""

    fold_by_unit: np.ndarray

    @classmethod
    def from_seed(cls, unit_count: int, fold_count: int, seed: int) -> ShuffledFolds:
        """Return the same folds as scikit-learn's shuffled KFold with this `seed`."""
        order = np.arange(unit_count, dtype=np.int32)
        np.random.RandomState(seed).shuffle(order)
        fold_by_unit = np.empty(unit_count, np.int16)
        for fold, members in enumerate(np.array_split(order, fold_count)):
            fold_by_unit[members] = fold
        return cls(fold_count, fold_by_unit)

    def assign_units(self, units: np.ndarray) -> np.ndarray:
        return self.fold_by_unit[units]


class RoundRobinFolds(Folds):
    """Folds that need no unit count: each run of `fold_count` units is assigned round-robin from a hashed start."""

    grouping_roles = (Role.FOLD_GROUP, Role.ENTITY)

    def assign_units(self, units: np.ndarray) -> np.ndarray:
        start_offset = (units // self.fold_count * _HASH_MULTIPLIER % 2**32) >> 16
        return (units + start_offset) % self.fold_count
