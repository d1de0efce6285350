"""The schema of landscape.json, and the data of its figure."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

OptimizerOutcome = Literal["best_optimum", "lesser_optimum", "flat", "not_settled"]
OUTCOME_NAMES = frozendict(
    {
        "best_optimum": "best optimum",
        "lesser_optimum": "lesser optimum",
        "flat": "stuck on a flat",
        "not_settled": "not settled",
    }
)


@dataclass(frozen=True)
class Optimum:
    x: float
    value: float


@dataclass(frozen=True)
class OptimizerRun:
    method: str
    start: float
    rate: float | None
    steps: int
    x: float | None
    value: float | None
    outcome: OptimizerOutcome
    ran_away: bool  # Whether the run diverged.


@dataclass(frozen=True)
class LandscapeRecord:
    optima: list[Optimum]  # inside the range, the best first
    runs: list[OptimizerRun]


@dataclass(frozen=True)
class LandscapePlotData:
    """The function on a grid, and the x and function value at each run's recorded steps."""

    x: np.ndarray
    values: np.ndarray
    trajectories: list[tuple[np.ndarray, np.ndarray]]
