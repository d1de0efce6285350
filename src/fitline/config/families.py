"""The values of `family`, and their properties for validation and reporting. The formulas are in `models`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FamilyTraits:
    mean_words: str  # A template for the name of the mean, with {} for the name of y.
    link_words: str  # A template for the name of the linear predictor.
    ratio_name: str | None = None  # The name of exp(coefficient), if that is interpretable.
    is_linear: bool = False  # The link is the identity, and the variance is a constant to be estimated.
    is_probability: bool = False  # The family takes `trials`, and an effect is in percentage points.
    is_count: bool = False  # The family takes `exposure`.
    bounds: tuple[float, float] = (-math.inf, math.inf)  # The range of y. The mean lies strictly inside.


DEFAULT_FAMILY = "linear"
FAMILY_TRAITS = frozendict(
    linear=FamilyTraits(mean_words="{}", link_words="{}", is_linear=True),
    logit=FamilyTraits(
        mean_words="the probability of {}",
        link_words="log odds of {}",
        ratio_name="Odds ratio",
        is_probability=True,
        bounds=(0.0, 1.0),
    ),
    poisson=FamilyTraits(
        mean_words="expected {}",
        link_words="log of the expected {}",
        ratio_name="Rate ratio",
        is_count=True,
        bounds=(0.0, math.inf),
    ),
)
