"""The keys that determine a regression's rows, columns and model."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from fitline.config.base import ConditionExpression, ConfigSection, OneOrMore
from fitline.config.capabilities import Capabilities
from fitline.config.families import DEFAULT_FAMILY, FAMILY_TRAITS, FamilyTraits
from fitline.config.questions import Point


class Role(StrEnum):
    """The purpose of a column that groups the rows, as opposed to being y or a term."""

    CLUSTER = "cluster"
    COHORT = "cohort"
    FOLD_GROUP = "fold_group"
    ENTITY = "entity"
    GROUP = "group"
    SECOND_CLUSTER = "second_cluster"
    TIME = "time"


def make_fixed_effect_role(index: int) -> str:
    """Return the role name of the fixed effect at `index` in `absorb`."""
    return f"absorbed {index}"


ROLE_CONFIG_PATHS = frozendict(
    {
        Role.CLUSTER: ("errors", "cluster"),
        Role.SECOND_CLUSTER: ("errors", "cluster"),
        Role.FOLD_GROUP: ("validate", "by"),
        Role.GROUP: ("by",),
    }
)
DEFAULT_ESTIMATOR = "glm"
# Each other estimator has the name of the key that selects it.
ESTIMATOR_CAPABILITIES = frozendict(
    glm=Capabilities(),
    instruments=Capabilities(
        has_likelihood=False,
        has_r_squared=False,
        has_exact_leverage=False,
        is_ordinary_least_squares=False,
        supports_dropping_terms=False,
        supports_added_controls=False,
    ),
    event=Capabilities(
        has_exact_leverage=False,
        is_ordinary_least_squares=False,
        supports_prediction=False,
        supports_added_controls=False,
        has_influence_by_entity=True,
    ),
    penalty=Capabilities(
        has_standard_errors=False,
        has_likelihood=False,
        has_exact_leverage=False,
        is_ordinary_least_squares=False,
        is_sparse_or_shrunk=True,
    ),
)
FamilyName = Literal[*FAMILY_TRAITS]  # type: ignore[valid-type]


class Penalty(ConfigSection):
    ridge: PositiveFloat | Literal["auto"] | None = Field(
        None, description="The penalty strength. Plain `penalty: ridge` chooses it."
    )
    lasso: PositiveFloat | Literal["auto"] | None = Field(
        None, description="The penalty strength. Plain `penalty: lasso` chooses it."
    )

    @model_validator(mode="after")
    def _validate_single_penalty(self) -> Self:
        self.require_exactly_one("ridge", "lasso")
        return self


class ModelOptions(ConfigSection):
    """The keys that a regression and its specification share."""

    x: OneOrMore[str] | None = Field(None, min_length=1, description="A column, an expression, or a list.")
    y: str | None = Field(None, description="A column or an expression.")
    formula: str | None = Field(None, description="An R-style formula, instead of `x` and `y`.")
    intercept: bool = Field(True, description="Whether the model has an intercept.")
    reference: Point = Field({}, description="The reference level, by category. The default is the first.")
    weights: str | None = Field(None, description="Precision weights.")
    frequency: str | None = Field(None, description="Frequency weights: the number of observations in each row.")
    sampling_weights: str | None = Field(None, description="Survey weights, on any scale.")
    trials: str | None = Field(None, description="For a logit: y is the successes out of this number or column.")
    exposure: str | None = Field(None, description="For `poisson`: y is a count over this, such as person-years.")
    filter: ConditionExpression | None = Field(None, description="Keeps the rows where this condition is true.")
    absorb: OneOrMore[str] = Field([], max_length=20, description="Columns to absorb as fixed effects.")
    instruments: dict[str, Annotated[OneOrMore[str], Field(min_length=1)]] = Field(
        {}, description="For [two-stage least squares](designs.md#instruments): each predictor's instruments."
    )
    event: str | None = Field(
        None, description="For an [event study](designs.md#event-studies): when each entity was first treated."
    )
    family: FamilyName | None = Field(
        None, description="`linear` if unset, `logit` for a binary outcome, or `poisson` for a count."
    )
    penalty: Penalty | None = Field(None, description="`ridge` or `lasso`, to shrink a linear model.")

    @field_validator("penalty", mode="before", json_schema_input_type=Penalty | Literal["ridge", "lasso"] | None)
    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        """Expand `penalty: ridge` to {ridge: auto}, and likewise for `lasso`."""
        return {raw: "auto"} if isinstance(raw, str) else raw

    @property
    def family_name(self) -> str:
        return self.family or DEFAULT_FAMILY

    @property
    def family_traits(self) -> FamilyTraits:
        return FAMILY_TRAITS[self.family_name]

    @property
    def estimator_name(self) -> str:
        """The key that selects the estimator (`instruments`, `event` or `penalty`), or "glm"."""
        return next((key for key in ESTIMATOR_CAPABILITIES if getattr(self, key, None)), DEFAULT_ESTIMATOR)

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities of the estimator with this family and these fixed effects."""
        return ESTIMATOR_CAPABILITIES[self.estimator_name].restrict(self.family_traits, len(self.absorb))


class Specification(ModelOptions):
    """All settings that determine the rows and columns of a regression's design matrix."""

    holdout: str | None = None
    roles: dict[Role, str] = Field({})
    in_time: bool = False  # Whether every row requires a time value.
