"""The config model of the `landscapes` section."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from fitline import limits
from fitline.config.base import Chapter, ConfigSection, ConfigValueError, Notes, OneOrMore
from fitline.config.descent import DescentMethod
from fitline.config.formula.arithmetic import compile_function_of_x
from fitline.config.formula.syntax import parse_expression
from fitline.errors import FitlineError

_MAX_RANGE_WIDTH = 1e300  # Prevents overflow.


class LandscapeConfig(ConfigSection):
    question: str | None = Field(None, description="Its heading.")
    chapter: Chapter = None
    notes: Notes = None
    function: str = Field(description="An expression in `x`.")
    goal: Literal["minimise", "maximise"] = Field("minimise", description="`minimise` or `maximise`.")
    span: tuple[float, float] = Field(alias="range", description="Where to draw, and to look for optima.")
    starts: OneOrMore[float] = Field(min_length=1, description="The starting points.")
    rates: OneOrMore[PositiveFloat] = Field(min_length=1, description="The learning rates.")
    methods: OneOrMore[DescentMethod] = Field(
        ["fixed"], min_length=1, description="`fixed`, `line_search`, `momentum` or `newton`."
    )
    tolerance: float = Field(1e-8, gt=0, description="Stops once a step is shorter than this.")
    iterations: int = Field(
        20_000, ge=1, le=limits.MAX_ITERATIVE_STEPS, description="The maximum number of iterations in a run."
    )

    @model_validator(mode="after")
    def _validate_function_and_limits(self) -> Self:
        """Check that `function` compiles, that `range` is increasing and that the runs are within the limits."""
        try:
            compile_function_of_x(parse_expression(self.function))
        except FitlineError as error:
            raise ConfigValueError(error.message, "function") from None
        if not 0 < self.span[1] - self.span[0] < _MAX_RANGE_WIDTH:
            raise ConfigValueError(f"give the range as [low, high], got {list(self.span)}.", "range")
        run_count = len(self.starts) * len(self.rates) * len(self.methods)
        if run_count > limits.MAX_LANDSCAPE_RUNS or run_count * self.iterations > limits.MAX_LANDSCAPE_STEPS:
            raise ConfigValueError(
                f"{run_count:,} runs of {self.iterations:,} steps are too many. The limits are "
                f"{limits.MAX_LANDSCAPE_RUNS} runs, and {limits.MAX_LANDSCAPE_STEPS:,} steps in all."
            )
        return self

    @property
    def runs(self) -> list[tuple[DescentMethod, float, float | None]]:
        """The (method, start, learning rate) of each run. The rate is None except for `fixed` and `momentum`."""
        return [
            (method, start, rate)
            for method in self.methods
            for start in self.starts
            for rate in (self.rates if method in ("fixed", "momentum") else [None])
        ]
