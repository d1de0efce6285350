"""An estimate with its interval, and the result of a joint test."""

import math
from dataclasses import dataclass

CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = 0.05
_MAX_EXPONENT = 700  # exp() of a larger value is close to float overflow.
NORMAL_DF = 10**12  # Degrees of freedom at which the t distribution is numerically normal.


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its inference.

    An undefined field is None, such as `std_error` without residual degrees of freedom or `t_value` in a perfect fit.
    """

    estimate: float | None = None
    std_error: float | None = None
    t_value: float | None = None
    p_value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None

    @property
    def interval_width(self) -> float:
        """The width of the confidence interval, or 0 if there is none."""
        return 0.0 if self.ci_low is None or self.ci_high is None else self.ci_high - self.ci_low

    @property
    def significant_sign(self) -> int:
        """1 or -1 if the confidence interval is entirely above or below zero, otherwise 0."""
        if self.ci_low is None or self.ci_high is None:
            return 0
        if self.ci_low > 0:
            return 1
        return -1 if self.ci_high < 0 else 0

    def exponentiate(self) -> Estimate:
        """Return exp() of the estimate and its interval, with the same p-value and no standard error."""
        log_values = (self.estimate, self.ci_low, self.ci_high)
        point_estimate, low, high = (
            None if value is None else math.exp(min(value, _MAX_EXPONENT)) for value in log_values
        )
        return Estimate(point_estimate, p_value=self.p_value, ci_low=low, ci_high=high)


@dataclass(frozen=True)
class FTest:
    f_value: float
    df: int
    residual_df: float
    p_value: float
