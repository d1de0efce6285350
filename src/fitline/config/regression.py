"""Config models of the `regressions` section."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fitline import limits
from fitline.config.base import Chapter, ConfigValueError, Notes, OneOrMore
from fitline.config.combinations import validate_key_combinations
from fitline.config.descent import DescentPlan
from fitline.config.formula.expansion import expand_formula
from fitline.config.questions import (
    ErrorsSetting,
    Explain,
    FocusSetting,
    HypothesisSetting,
    PredictSetting,
    Validate,
    get_cluster_columns,
    get_newey_west_lag,
)
from fitline.config.specification import ModelOptions, Role, Specification
from fitline.errors import FitlineError

ReferenceLibrary = Literal["statsmodels", "sklearn"]
_PLACEHOLDER_COLUMNS = ("first", "second")  # Substituted for `.` in a formula until the table is read.


class ModelConfig(ModelOptions):
    """The keys of one regression that do not depend on its dataset."""

    question: str | None = Field(None, description="Its heading.")
    randomised: str | None = Field(
        None, description="The predictor that was assigned at random, and so the default `focus`."
    )
    focus: OneOrMore[FocusSetting] = Field(
        [],
        max_length=limits.MAX_FOCUS_COUNT,
        description="What [the answer](report.md#the-answer) is about; it may be a list.",
    )
    tests: OneOrMore[HypothesisSetting] = Field(
        [],
        max_length=limits.MAX_FOCUS_COUNT,
        description="[Linear hypotheses](report.md#the-answer) about the coefficients, such as `wins = 3`.",
    )
    by: str | None = Field(None, description="Also fits each group of this column, and tests whether they differ.")
    errors: ErrorsSetting = Field(
        "auto",
        description="`auto` ([chosen by the data](methods.md#default-standard-errors)), `classical`, "
        "`HC0` to `HC3`, `newey_west`, `{newey_west: 3}`, `{cluster: column}` or `{cluster: [a, b]}`.",
    )
    descent: DescentPlan = Field(DescentPlan.model_construct(), description="How gradient descent runs.")
    check: OneOrMore[ReferenceLibrary] = Field(
        ["statsmodels"], description="Add `sklearn` to check against scikit-learn as well."
    )
    predict: PredictSetting | None = Field(None, description="A list of points, or the name of a dataset.")
    explain: Explain | None = Field(
        None, description="Decomposes a linear model's change in y between two rows by term."
    )
    validation: Validate | None = Field(None, alias="validate", description="Out-of-sample validation.")

    @field_validator("by", mode="before")
    @classmethod
    def _require_single_column(cls, by: Any) -> Any:
        """Unwrap a one-item list in `by`, and reject a list of any other length."""
        if isinstance(by, list) and len(by) != 1:
            raise ConfigValueError("give one column. For pairs of values, derive a column that combines them.")
        return by[0] if isinstance(by, list) else by

    @field_validator("formula")
    @classmethod
    def _validate_formula(cls, formula: str | None) -> str | None:
        try:
            if formula is not None:
                expand_formula(formula, _PLACEHOLDER_COLUMNS)
        except FitlineError as error:
            raise ConfigValueError(error.message) from None
        return formula

    @model_validator(mode="after")
    def _validate_term_keys(self) -> Self:
        """Require exactly one of `x`, `each_x` and `formula`, and require `y` unless there is a formula."""
        keys = [key for key in ("x", "each_x", "formula") if key in type(self).model_fields]
        if not self.event or any(getattr(self, key) for key in keys):  # an event study needs no other term
            self.require_exactly_one(*keys)
        if self.formula is None and self.y is None:
            raise ConfigValueError("`y` is missing.")
        if self.formula is not None and self.y is not None:
            raise ConfigValueError("the formula already names y.", "y")
        return self

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        validate_key_combinations(self)
        return self

    @property
    def has_intercept(self) -> bool:
        return self.intercept and (self.formula is None or expand_formula(self.formula, _PLACEHOLDER_COLUMNS).intercept)

    @property
    def specification(self) -> Specification:
        """The settings that determine the rows and columns of the design matrix."""
        validation = self.validation or Validate.model_construct()
        clusters = dict(zip((Role.CLUSTER, Role.SECOND_CLUSTER), get_cluster_columns(self.errors), strict=False))
        roles = {**clusters, Role.FOLD_GROUP: validation.by, Role.GROUP: self.by}
        return Specification.model_construct(
            **{key: getattr(self, key) for key in ModelOptions.model_fields},
            holdout=validation.holdout,
            in_time=get_newey_west_lag(self.errors) is not None,
            roles={role: source for role, source in roles.items() if source is not None},
        )

    @property
    def auxiliary_datasets(self) -> dict[tuple[str, ...], str]:
        """The dataset names in `predict` and `validate.test`, by config path."""
        settings = {("predict",): self.predict, ("validate", "test"): self.validation and self.validation.test}
        return {config_path: name for config_path, name in settings.items() if isinstance(name, str)}


class RegressionConfig(ModelConfig):
    dataset: str = Field(description="The dataset to fit.")
    each_x: list[str] | None = Field(
        None, min_length=1, description="Instead of `x`: one regression per predictor, named `NAME_predictor`."
    )
    chapter: Chapter = None
    notes: Notes = None
    observations: bool = Field(False, description="Writes observations.csv even above 100,000 rows.")
