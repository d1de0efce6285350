"""The precomputed data of a regression's figures, so that plotting computes no statistics."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fitline.results.regression import RegressionRecord

MAX_ADDED_VARIABLE_PLOTS = 6  # two rows of panels; the caption spells the number out


@dataclass(frozen=True)
class Scatter:
    """The points of a scatter plot. The last `len(names)` repeat the most influential rows."""

    x: np.ndarray
    y: np.ndarray
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Curves:
    """y against the one numeric predictor, with the fit for each level of at most one category."""

    x_name: str
    dated: bool
    scatter: Scatter
    fitted: np.ndarray
    codes: np.ndarray | None
    grid: np.ndarray
    bands: dict[str, dict[str, np.ndarray]]  # by level: prediction, ci_low, ci_high, pi_low, pi_high
    other_lines: dict[str, np.ndarray]  # descent, scikit-learn, truth
    predicted: Scatter  # the points of `predict`


@dataclass(frozen=True)
class LevelMeans:
    """y by the levels of the one category."""

    name: str
    levels: list[str]
    scatter: Scatter
    means: dict[str, np.ndarray]


@dataclass(frozen=True)
class PenaltyPath:
    strengths: np.ndarray  # in descending order
    coefficients: np.ndarray  # (strengths, columns), per standard deviation of each column
    errors: np.ndarray | None  # the cross-validated RMSE at each strength


@dataclass(frozen=True)
class PlotAxis:
    """A predictor, with the values at which the fit is shown."""

    name: str
    dated: bool
    values: np.ndarray
    levels: list[str] | None  # the labels of `values`, if the predictor is discrete


@dataclass(frozen=True)
class FocusView:
    """y along the predictor in focus, adjusted for the other terms."""

    x: PlotAxis
    by: PlotAxis | None
    groups: np.ndarray  # for each row, the index of the nearest of `by.values`
    scatter: Scatter  # each row's y, adjusted to its group's line
    bands: list[dict[str, np.ndarray]]  # for each of `by.values`: prediction, ci_low and ci_high


@dataclass(frozen=True)
class PlottedRows:
    """The sampled rows, then the influential rows not sampled, then the labeled rows again. Arrays are (rows,)."""

    observed: np.ndarray
    fitted: np.ndarray
    residuals: np.ndarray
    names: list[str]  # the labels of the circled rows
    sample_count: int
    influential_count: int

    @property
    def sample_slice(self) -> slice:
        """The slice of the sampled rows."""
        return slice(self.sample_count)

    @property
    def unlabeled_slice(self) -> slice:
        """The slice that excludes the trailing copies of the labeled rows."""
        return slice(len(self.observed) - len(self.names))


@dataclass(frozen=True)
class DiagnosticPlots:
    residuals: Scatter  # against fitted values
    residual_trend: Scatter
    distribution: Scatter  # normal quantiles, or the calibration of a logit or Poisson model
    influence: Scatter  # standardized residuals against leverage


@dataclass(frozen=True)
class DescentTrace:
    """The recorded iterations of one run."""

    method: str
    learning_rate: float | None  # None if the run tuned itself
    has_stable_rate: bool
    follows_a_sample: bool
    diverged: bool
    iterations: np.ndarray  # (recorded,)
    excess_costs: np.ndarray  # (recorded,): the cost minus its minimum
    points: np.ndarray  # (recorded, coefficients), in the run's own variables
    contours: tuple[np.ndarray, np.ndarray] | None  # for two coefficients: the minimum (2,) and (rings, points, 2)


@dataclass(frozen=True)
class DescentPlots:
    main: DescentTrace
    self_tuned: DescentTrace
    compared: list[DescentTrace]
    rank: int  # of the design matrix


@dataclass(frozen=True)
class RegressionPlots:
    """A field is None or empty where its figure does not apply."""

    record: RegressionRecord
    rows: PlottedRows
    input_count: int  # the number of columns that a prediction requires
    fit: Curves | LevelMeans | FocusView | None  # None selects the plot of observed against fitted values.
    diagnostics: DiagnosticPlots | None
    validation: Scatter | None  # actual against predicted values of the test rows
    added_variables: dict[str, tuple[Scatter, float]]  # by term, with its coefficient
    comparable_coefficients: pl.DataFrame | None
    penalty_path: PenaltyPath | None
    descent: DescentPlots
