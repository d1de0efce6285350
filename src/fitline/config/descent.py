"""Config models of a regression's `descent` key."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fitline import limits
from fitline.config.base import ConfigSection, ConfigValueError

METHOD_NAMES = frozendict(
    {
        "fixed": "fixed steps",
        "line_search": "line search",
        "momentum": "momentum",
        "newton": "Newton's method",
        "adaptive": "adaptive steps",
        "proximal": "proximal steps",
    }
)
DescentMethod = Literal["fixed", "line_search", "momentum", "newton"]


class DescentRun(ConfigSection):
    method: DescentMethod = Field("fixed", description="`fixed` steps, `line_search`, `momentum` or `newton`.")
    learning_rate: float | None = Field(
        None, gt=0, description="The learning rate. Without it, descent [tunes itself](methods.md#gradient-descent)."
    )
    iterations: int | None = Field(None, ge=1, description="The maximum number of iterations.")
    tolerance: float | None = Field(None, gt=0, description="Stops once a step is shorter than this.")
    loss: Literal["half_mse", "mse"] = Field("half_mse", description="`mse` has twice the gradient.")
    start: dict[str, float] = Field({}, description="Starting values, by term. The others start at 0.")

    @model_validator(mode="after")
    def _validate_iteration_limit(self) -> Self:
        max_iterations = limits.MAX_CLOSED_FORM_STEPS if self.method == "fixed" else limits.MAX_ITERATIVE_STEPS
        if (self.iterations or 0) > max_iterations:
            raise ConfigValueError(
                f"the {self.method} method may take at most {max_iterations:,} steps, got {self.iterations:,}.",
                "iterations",
            )
        return self


class DescentPlan(DescentRun):
    compare: list[DescentRun] = Field(
        [],
        max_length=12,
        description="Further runs, each a rate, a method or the keys above. They inherit all but the rate and method.",
    )

    @property
    def methods(self) -> set[str]:
        """The methods of the main run and of the runs in `compare`."""
        return {run.method for run in (self, *self.compare)}

    @field_validator("compare", mode="before", json_schema_input_type=list[DescentRun | float | DescentMethod])
    @classmethod
    def _expand_shorthand(cls, runs: Any) -> Any:
        """Expand a string in `compare` to {method: ...}, and a number to {learning_rate: ...}."""
        if not isinstance(runs, list):
            return runs
        key_by_type = {str: "method", int: "learning_rate", float: "learning_rate"}
        return [{key_by_type[type(run)]: run} if type(run) in key_by_type else run for run in runs]
