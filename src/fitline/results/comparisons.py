"""The schemas of ranking.json and comparison.json."""

from dataclasses import dataclass

from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate, FTest


@dataclass(frozen=True)
class RankingEntry:
    """One predictor of an `each_x` ranking."""

    regression: str
    predictor: str
    n: int
    r_squared: float | None
    size: Estimate  # The row of effects.csv; empty for a category of several levels.
    p_value: float | None
    holm_p_value: float | None
    net_share: float | None  # The chance-adjusted share explained, which determines the rank.
    compared_n: int  # The number of observations that `net_share` is computed on.
    tier: int = 1  # the predictors of a tier are compared on the same rows

    @property
    def is_significant(self) -> bool:
        """Whether the p-value is significant after Holm's correction."""
        return self.holm_p_value is not None and self.holm_p_value < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class Ranking:
    tried: int  # The number of predictors.
    entries: list[RankingEntry]
    measure: str  # The denominator of the shares: "variation" or "deviance".


@dataclass(frozen=True)
class NestedTest:
    """A test of the terms that the regression `larger` adds to `smaller`."""

    smaller: str
    larger: str
    test: FTest | None  # The classical F test; None under sampling weights.
    added: list[str]  # terms
    p_value: float | None  # Uses the covariance estimator of the larger regression's answer.


@dataclass(frozen=True)
class Comparison:
    members: list[str]
    obstacles: list[str]  # What differs and prevents a ranking: "rows", "response", "weights" or "family".
    best: dict[str, str]  # The name of the best regression, by criterion.
    nested: list[NestedTest]
