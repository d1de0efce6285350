"""Config models of a regression's `focus`, `errors`, `predict`, `explain` and `validate` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_serializer, model_validator

from fitline import limits
from fitline.config.base import ConditionExpression, ConfigSection, ConfigValueError, OneOrMore, ScalarValue
from fitline.config.dataset import Seed

Point = dict[str, ScalarValue]


class Validate(ConfigSection):
    folds: int | None = Field(None, ge=2, le=1000, description="The number of cross-validation folds.")
    by: str | None = Field(None, description="Keeps the rows that share this column's value in one fold.")
    seed: Seed = Field(0, description="The seed of the folds.")
    holdout: ConditionExpression | None = Field(None, description="A condition that selects the held-out test rows.")
    test: str | None = Field(None, description="A dataset to test the fit on.")

    @model_validator(mode="after")
    def _validate_scheme(self) -> Self:
        """Require exactly one of `folds`, `holdout` and `test`, and allow `by` only with `folds`."""
        self.require_exactly_one("folds", "holdout", "test")
        if self.by and not self.folds:
            raise ConfigValueError("`by` goes with `folds`.", "by")
        return self


class Explain(ConfigSection):
    before: Point = Field(alias="from", min_length=1, description="Column values that select the first row.")
    after: Point = Field(alias="to", min_length=1, description="Column values that select the second row.")


class Span(ConfigSection):
    before: ScalarValue | None = Field(None, alias="from", description="The baseline value or level.")
    after: ScalarValue | None = Field(None, alias="to", description="The value or level to compare with the baseline.")
    at: Point = Field({}, description="Values or levels at which other predictors are held.")

    @property
    def endpoints(self) -> tuple[ScalarValue, ScalarValue] | None:
        """The pair (`from`, `to`), or None if unset."""
        return None if self.before is None or self.after is None else (self.before, self.after)

    @model_validator(mode="after")
    def _validate_endpoints(self) -> Self:
        """Require distinct `from` and `to` values, or `at` alone."""
        if (self.before is None) != (self.after is None):
            raise ConfigValueError("`from` and `to` go together.")
        if not self.endpoints and not self.at:
            raise ConfigValueError("give `from` and `to`, or `at`, as in {at: {age: 40}}.")
        if self.endpoints and self.before == self.after:
            raise ConfigValueError("`from` and `to` are the same.")
        return self


def get_union_tag(value: Any) -> str:
    """Return the discriminator tag of `value`: "<text>" for a string, otherwise "<keys>"."""
    return "<text>" if isinstance(value, str) else "<keys>"


FocusSetting = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[dict[str, Span], Field(min_length=1), Tag("<keys>")],
    Discriminator(lambda given: "<keys>" if isinstance(given, dict) else "<text>"),
]
HypothesisSetting = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], Field(min_length=1, max_length=limits.MAX_FOCUS_COUNT), Tag("<keys>")],
    Discriminator(lambda given: "<keys>" if isinstance(given, list | tuple) else "<text>"),
]
PredictSetting = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[OneOrMore[Point], Tag("<keys>")], Discriminator(get_union_tag)
]


class ErrorKeys(ConfigSection):
    cluster: OneOrMore[str] | None = Field(
        None, min_length=1, max_length=2, description="The cluster column, or two for two-way clustering."
    )
    newey_west: int | Literal["auto"] | None = Field(
        None, description="The maximum lag, in periods of `time`. `errors: newey_west` chooses it."
    )

    @model_validator(mode="after")
    def _validate_covariance_type(self) -> Self:
        """Require exactly one of `cluster` and `newey_west`, and a lag within the limit."""
        self.require_exactly_one("cluster", "newey_west")
        if isinstance(self.newey_west, int) and not 0 <= self.newey_west <= limits.MAX_LAG:
            raise ConfigValueError(
                f"the lag must be from 0 to {limits.MAX_LAG:,}, got {self.newey_west}.", "newey_west"
            )
        return self

    @field_serializer("cluster")
    def _serialize_cluster(self, columns: list[str] | None) -> list[str] | str | None:
        """Serialize a single cluster column as a string rather than a list."""
        return columns[0] if columns and len(columns) == 1 else columns


# With a discriminator, pydantic reports only the error of the union member that was intended.
ErrorsSetting = Annotated[
    Annotated[Literal["auto", "classical", "HC0", "HC1", "HC2", "HC3", "newey_west"], Tag("<text>")]
    | Annotated[ErrorKeys, Tag("<keys>")],
    Discriminator(get_union_tag),
]


def get_cluster_columns(errors: ErrorsSetting) -> list[str]:
    """Return the cluster columns of the `errors` setting, or [] if it is not clustered."""
    return [] if isinstance(errors, str) else errors.cluster or []


def get_newey_west_lag(errors: ErrorsSetting) -> int | Literal["auto"] | None:
    """Return the maximum lag or "auto", or None if `errors` is not Newey-West."""
    if isinstance(errors, str):
        return "auto" if errors == "newey_west" else None
    return errors.newey_west
