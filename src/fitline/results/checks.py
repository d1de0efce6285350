"""Result records of the cross-check, the diagnostics and the convergence of gradient descent."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Literal

HIGH_VIF = 10


class ReferenceSource(StrEnum):
    """The independent computation that a result is compared with."""

    STATSMODELS = "statsmodels"
    SKLEARN = "scikit-learn"
    DESCENT = "descent"
    NORMAL_EQUATIONS = "the normal equations"
    TABLE = "the cleaned table"
    SOURCES = "their sources"


class Quantity(StrEnum):
    """The quantity that a cross-check compares."""

    COEFFICIENTS = "coefficients"
    FITTED_VALUES = "fitted values"
    DEPENDENT_COLUMNS = "dependent columns"
    R_SQUARED = "R²"
    STANDARD_ERRORS = "standard errors"
    DEGREES_OF_FREEDOM = "degrees of freedom"
    T_VALUES = "t values"
    F_TEST = "F"
    P_VALUES = "p-values"
    INTERVALS = "intervals"
    ROWS = "rows used"
    DESIGN = "design matrix"
    RARE_COLUMNS = "rare columns"
    DERIVED = "derived columns"
    EFFECT = "the effect in focus"
    EFFECT_ERROR = "the standard error of the effect"
    TWO_STAGES = "both stages"
    WEAK_INTERVAL = "the ends of Anderson and Rubin's interval"
    GRADIENT = "gradient at the solution"
    LEVEL_SUMS = "residuals within each absorbed level"


@dataclass(frozen=True)
class Agreement:
    """One comparison of the cross-check, with its tolerance."""

    against: ReferenceSource
    quantity: Quantity
    difference: float | None  # relative; None if one side is not a number
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.difference is not None and self.difference <= self.tolerance


@dataclass(frozen=True)
class CrossCheckResult:
    """The outcome of all comparisons with the reference libraries."""

    passed: bool
    sample_rows: int | None  # Set if the reference libraries refitted only a sample of the rows.
    rescaled: bool  # Whether the reference libraries were given orthonormal columns.
    agreements: list[Agreement]
    sample_columns: int | None = None  # Set if the reference libraries refitted only a subset of the columns.

    def add_agreements(self, agreements: list[Agreement]) -> CrossCheckResult:
        """Return a copy with `agreements` appended and `passed` updated."""
        return replace(
            self,
            passed=self.passed and all(agreement.passed for agreement in agreements),
            agreements=[*self.agreements, *agreements],
        )


class Assumption(StrEnum):
    """A model assumption that a diagnostic tests. SPREAD is homoskedasticity."""

    CURVATURE = auto()
    SPREAD = auto()
    NORMALITY = auto()
    DISPERSION = auto()
    CALIBRATION = auto()
    INDEPENDENCE = auto()
    INFLUENCE = auto()
    COLLINEARITY = auto()


class Tails(StrEnum):
    HEAVY = "heavy tails"
    LIGHT = "light tails"
    LONG_UPPER = "a long upper tail"
    LONG_LOWER = "a long lower tail"


@dataclass(frozen=True)
class Diagnostic:
    test: str
    statistic: float
    p_value: float | None
    size: float  # The effect size, on the scale that docs/methods.md gives for each test.
    concern: bool
    pattern: Tails | Literal[""] = ""  # The type of departure from normality.


@dataclass(frozen=True)
class VarianceInflation:
    """The variance inflation factors (VIF) of one term."""

    generalised: float  # The generalized VIF, which is the usual VIF for a term of one column.
    per_column: float  # The k-th root of `generalised` for k columns, comparable with a usual VIF.


class ConvergenceStatus(StrEnum):
    CONVERGED = auto()
    STOPPED_SHORT = auto()
    DIVERGED = auto()


@dataclass(frozen=True)
class Convergence:
    """The outcome of one run of gradient descent."""

    status: ConvergenceStatus
    iterations: int  # The iteration at which the run converged or stopped.
    method: str
    loss: str
    self_tuned: bool
    follows_a_sample: bool
    learning_rate: float
    met_tolerance: bool
    capped: bool
    largest_stable_rate: float | None
    distance: float | None  # The RMS difference between the fitted values of the run and of OLS.
    largest_gap: float | None  # The largest difference in a coefficient.
    largest_gap_term: str | None
