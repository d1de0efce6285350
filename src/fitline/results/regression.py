"""The record of one regression. It is saved as model.json, and the report reads nothing else about the fit."""

from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise

from fitline.config.capabilities import Capabilities
from fitline.config.families import FAMILY_TRAITS, FamilyTraits
from fitline.config.specification import ESTIMATOR_CAPABILITIES
from fitline.results.checks import (
    Assumption,
    Convergence,
    CrossCheckResult,
    Diagnostic,
    ReferenceSource,
    VarianceInflation,
)
from fitline.results.designs import EventStudy, Shrinkage, StaggeredAdoption, TwoStageRecord
from fitline.results.effects import (
    Effect,
    Explanation,
    Groups,
    JointHypothesisTest,
    LinearHypothesisTest,
    Predictions,
    Validation,
)
from fitline.results.estimates import Estimate, FTest
from fitline.results.robustness import Verdict

INTERCEPT = "Intercept"
SAMPLE_SEED = 0


@dataclass(frozen=True, kw_only=True)
class Coefficient(Estimate):
    term: str
    classical_std_error: float | None
    estimable: bool  # Also False for a term whose estimate includes that of an aliased term.
    descent_estimate: float | None
    standardised: float | None
    vif: float | None  # The VIF of the term; generalized for a category.
    peers: dict[ReferenceSource, float]  # The estimate of each reference library.

    @property
    def ratio(self) -> Estimate:
        """The odds or rate ratio exp(coefficient), or an empty estimate for the intercept."""
        return Estimate() if self.term == INTERCEPT else self.exponentiate()


@dataclass(frozen=True)
class Category:
    name: str
    levels: int
    reference: str | None  # None where every level has a coefficient


@dataclass(frozen=True)
class InfluentialRow:
    label: str
    y: float
    fitted: float
    leverage: float
    studentised_residual: float | None
    cooks_distance: float | None  # none at leverage 1


@dataclass(frozen=True)
class Likelihood:
    deviance: float
    null_deviance: float
    log_loss: float | None  # `log_loss` and `auc` are set only for a logit. The AUC uses the sampled rows.
    auc: float | None


@dataclass(frozen=True, kw_only=True)
class GoodnessOfFit:
    n: int
    rank: int
    residual_df: int
    r_squared: float | None
    within_r_squared: float | None  # R² after removing the fixed effects.
    adj_r_squared: float | None
    r_squared_centred: bool
    sigma: float | None
    residual_squares: float
    aic: float | None
    bic: float | None
    loo_rmse: float | None  # over the rows whose leverage is below 1
    rmse: float
    f_test: FTest | None
    perfect: bool
    constant_y: bool


class CovarianceReason(StrEnum):
    """Why a covariance estimator was selected.

    NAMED is set in the config, REPEATS is repeated entities, and UNEVEN is heteroskedasticity.
    """

    NAMED = auto()
    REPEATS = auto()
    SERIAL = auto()
    SAMPLING = auto()
    DISPERSION = auto()
    UNEVEN = auto()
    NO_NEED = auto()


@dataclass(frozen=True, kw_only=True)
class ResponsePart:
    """The response, its family and its scale."""

    family: str
    response: str
    logged_response: str | None  # The argument of the logarithm, if y is logged.
    log_base: float | None
    positive_response: bool  # Whether y is positive in all plotted rows.
    binary_response: bool  # its mean is a probability
    rate_unit: int  # The report gives rates per this much exposure; this record gives them per 1.


@dataclass(frozen=True, kw_only=True)
class WeightingPart:
    """The column or expression in each weighting role."""

    weights: str | None
    frequency: str | None
    sampling_weights: str | None
    trials: str | None
    exposure: str | None
    offset: str | None


@dataclass(frozen=True, kw_only=True)
class TermsPart:
    """The terms of the model, and how they were coded."""

    terms: list[list[str]]  # The variables of each term.
    term_starts: list[int]  # The index of each term's first coefficient.
    columns_used: list[str]
    dated_columns: list[str]
    categories: list[Category]
    knots: dict[str, list[float]]  # of each spline
    absorbed: dict[str, int]  # The level count of each fixed effect.
    levels_set_aside: dict[str, int]  # The number of levels dropped because y is always at a bound.


@dataclass(frozen=True, kw_only=True)
class RowsPart:
    """The rows that were used, and those that were dropped."""

    table_rows: int  # The number of rows, which differs from `n` under frequency weights.
    rows_dropped: int
    rows_dropped_by_reason: dict[str, int]
    gaps: dict[str, int]  # The number of rows dropped for a missing value, by column.
    rows_fingerprint: str
    label: list[str]  # the columns by which a page may identify a row


@dataclass(frozen=True, kw_only=True)
class CovariancePart:
    """The covariance estimator, why it was chosen, and the structure that it allows for."""

    errors: str
    errors_reason: CovarianceReason
    entity: str | None
    time: str | None  # the column that puts the rows in order
    clusters: int | None
    lag: int | None  # The maximum lag of Newey-West standard errors.


@dataclass(frozen=True, kw_only=True)
class CoefficientsPart:
    """The coefficients, their joint tests and their aliasing."""

    coefficients: list[Coefficient]
    joint_tests: dict[str, FTest]
    dependent_terms: dict[str, list[str]]  # For each aliased term, the terms of which it is a linear combination.
    zero_terms: list[str]  # Aliased terms that are zero in every row, such as an empty cell of an interaction.
    true_coefficients: dict[str, float] | None  # of simulated data


@dataclass(frozen=True, kw_only=True)
class EstimatorPart:
    """The estimator, and the results that only some estimators have."""

    estimator: str  # the config key that selects it, or "glm"
    likelihood: Likelihood | None
    penalty: Shrinkage | None
    two_stages: TwoStageRecord | None
    event: EventStudy | None


@dataclass(frozen=True, kw_only=True)
class AnswersPart:
    """The answers to the config's questions."""

    effects: list[Effect]
    effects_in_all: int  # The total number of effects, including those not listed.
    focus_was_named: bool
    randomised: str | None  # the predictor that was assigned at random
    tests: list[LinearHypothesisTest | JointHypothesisTest]
    groups: Groups | None
    staggered: StaggeredAdoption | None
    validation: Validation | None
    predictions: Predictions | None
    explanation: Explanation | None


@dataclass(frozen=True, kw_only=True)
class DiagnosticsPart:
    """The tests of the assumptions, and the notable rows."""

    diagnostics: dict[Assumption, Diagnostic]
    breusch_pagan_p: float | None
    max_cooks_distance: float | None
    inflation: dict[str, VarianceInflation]  # by term
    influential: list[InfluentialRow]
    furthest: list[InfluentialRow]  # The largest positive and then negative residuals, if rows have a `label`.
    rows_of_leverage_one: int
    first_of_leverage_one: list[str]


@dataclass(frozen=True, kw_only=True)
class VerificationPart:
    """The runs of descent, and the cross-check."""

    descent: Convergence
    standardised_descent: Convergence  # The self-tuned run, regardless of the config.
    compared_descents: list[Convergence]
    check: CrossCheckResult


@dataclass(frozen=True, kw_only=True)
class RegressionRecord(
    VerificationPart,
    DiagnosticsPart,
    AnswersPart,
    EstimatorPart,
    CoefficientsPart,
    CovariancePart,
    RowsPart,
    TermsPart,
    WeightingPart,
    ResponsePart,
    GoodnessOfFit,
):
    """The schema of model.json, whose keys are the fields of these parts, from the last base class to the first."""

    @property
    def family_traits(self) -> FamilyTraits:
        return FAMILY_TRAITS[self.family]

    @property
    def capabilities(self) -> Capabilities:
        return ESTIMATOR_CAPABILITIES[self.estimator].restrict(self.family_traits, len(self.absorbed))

    @property
    def is_degenerate(self) -> bool:
        """Whether y is constant, or the fit is perfect with no residual degrees of freedom."""
        return self.constant_y or (self.perfect and not self.residual_df)

    @property
    def term_columns(self) -> list[range]:
        """The range of coefficient indices of each term."""
        return [range(*ends) for ends in pairwise([*self.term_starts, len(self.coefficients)])]

    def has_spline(self, variables: list[str]) -> bool:
        """Return whether any of `variables` is a spline."""
        return not self.knots.keys().isdisjoint(variables)

    @property
    def spline_basis_columns(self) -> dict[int, str]:
        """The term name of each spline coefficient, by index. These are not interpretable individually."""
        spans = zip(self.terms, self.term_columns, strict=True)
        return {column: ":".join(term) for term, columns in spans if self.has_spline(term) for column in columns}

    @property
    def reported_coefficients(self) -> list[Coefficient]:
        """The coefficients, without the intercept if fixed effects make it meaningless."""
        return self.coefficients[1:] if self.absorbed else self.coefficients

    @property
    def verdict(self) -> Verdict | None:
        """The verdict of the first effect in focus, or None."""
        return self.focus_effects[0].verdict if self.focus_effects else None

    @property
    def focus_effects(self) -> list[Effect]:
        return [effect for effect in self.effects if effect.is_focus]
