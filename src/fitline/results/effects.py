"""Result records of effects, hypothesis tests, groups, predictions and validation."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from fitline.results.designs import InstrumentReliance
from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate, FTest
from fitline.results.robustness import Robustness, Verdict

Shape = StrEnum("Shape", "SLOPE RATIO SWITCH LEVEL CURVE INTERACTION CONSTANT ENTANGLED APART EVENT")
DAYS_PER_YEAR = 365.25
_MAX_EXPONENT = 700  # exp() of a larger value is close to float overflow.
OVERFITTING_ERROR_RATIO = 1.2  # test error / training error


@dataclass(frozen=True)
class Change:
    """A change in the predictor `subject`, whose fields depend on `shape`.

    SLOPE: an increase by `step`.
    RATIO: a multiplication by `step`.
    SWITCH: 1 versus 0.
    LEVEL: the level `after` versus the level `before`.
    CURVE: the value `after` versus the value `before`.
    CONSTANT: no change, since the predictor always equals `after`.
    """

    shape: Shape
    subject: str
    step: float = 1.0
    before: str = ""
    after: str = ""
    dated: bool = False  # Whether `step` is in days.


@dataclass(frozen=True)
class Contrast:
    """A row of effects.csv, on the scale of the response expression."""

    before: str
    after: str
    size: Estimate = field(default_factory=Estimate)
    errors: str | None = None


@dataclass(frozen=True)
class HeldAt:
    """A predictor that is held at a fixed value or level."""

    name: str
    value: str
    is_level: bool
    is_meeting: bool  # Whether `value` is the cutoff of a discontinuity.


@dataclass(frozen=True)
class Effect(Change):
    """The estimated effect of a change.

    `shape` may also be INTERACTION, or ENTANGLED or APART if the effect is not identified.
    """

    name: str = ""
    is_focus: bool = False
    size: Estimate = field(default_factory=Estimate)  # The estimate for `step`; in percent if y is logged.
    errors: str | None = None
    contrasts: list[Contrast] = field(default_factory=list)
    levels: int = 0  # The level count of a category. `after` is then the level that differs most.
    joint_p_value: float | None = None
    interacting: list[Change] = field(default_factory=list)
    # For a curve: the effect of `step` at `before` and at `after`.
    at_ends: list[Estimate] = field(default_factory=list)
    # Columns that are powers of the predictor, and change with it.
    conditions: list[tuple[str, str]] = field(default_factory=list)
    adjusted: bool = False  # Whether the model has predictors that do not interact with this one.
    # Predictors that are averaged over, collinear (ENTANGLED) or without overlap (APART).
    others: list[str] = field(default_factory=list)
    shown_contrast: int = 0  # The index in `contrasts` of the one that the answer reports.
    at: list[HeldAt] = field(default_factory=list)
    # (column, minimum, maximum) of the rows averaged over.
    within: list[tuple[str, str, str]] = field(default_factory=list)
    held: list[str] = field(default_factory=list)  # Variables with the same source column that are held fixed.
    beyond: list[str] = field(default_factory=list)  # Predictors that are set to a value outside the observed range.
    robustness: Robustness | None = None
    in_one_stage: Estimate | None = None  # The OLS estimate, if the effect involves an instrumented term.
    ratio: Estimate | None = None  # The odds or rate ratio of the same change, if it is equal for all rows.
    reliance: InstrumentReliance = InstrumentReliance.NONE
    has_doubtful_instruments: bool = False
    moved: list[int | str] = field(default_factory=list)  # The changed variables by index, or columns by name.
    terms: list[int] = field(default_factory=list)  # The indices of the terms involved.
    scale: float = 1.0  # The factor from a row of effects.csv to `size`.

    @property
    def verdict(self) -> Verdict | None:
        """The outcome of the sensitivity analyses, or None without an interval or enough data to refit."""
        if self.has_doubtful_instruments and self.size.significant_sign:
            return Verdict.FRAGILE
        if self.robustness:
            return self.robustness.verdict
        is_insignificant = self.size.p_value is not None and not self.size.significant_sign
        if self.joint_p_value is not None:  # A significant curve can have equal values at two points.
            is_insignificant = self.joint_p_value >= SIGNIFICANCE_LEVEL
        return Verdict.INCONCLUSIVE if is_insignificant else None

    def get_contrast_verdict(self, contrast: Contrast) -> Verdict | None:
        """Return the effect's verdict if `contrast` is significant, INCONCLUSIVE if not, or None without a p-value."""
        if contrast.size.p_value is None:
            return None
        return self.verdict if contrast.size.significant_sign else Verdict.INCONCLUSIVE

    def to_reported_scale(self, estimate: Estimate, log_base: float | None) -> Estimate:
        """Rescale `estimate` from effects.csv to the effect's `step`, and to percent if y is logged with `log_base`."""

        def rescale_value(value: float | None) -> float | None:
            if value is None or log_base is None:
                return value and value * self.scale
            return 100 * math.expm1(min(value * self.scale * math.log(log_base), _MAX_EXPONENT))

        point_estimate, low, high = map(rescale_value, (estimate.estimate, estimate.ci_low, estimate.ci_high))
        return Estimate(point_estimate, p_value=estimate.p_value, ci_low=low, ci_high=high)


@dataclass(frozen=True)
class GroupFit:
    name: str
    n: int
    sizes: list[Estimate]  # One estimate for each row of effects.csv; empty if not estimable in this group.
    errors: list[str | None]
    out_of_range: bool = False  # Whether an effect compares values outside the range of this group.


@dataclass(frozen=True)
class Groups:
    """The fits for each group of `by`, and the tests of equal effects across groups."""

    by: str
    places: list[float] | None  # The numeric value of each group, if the groups are numbers or dates.
    is_time: bool
    dated: bool
    fits: list[GroupFit]
    differences: list[FTest | None]  # for each row of effects.csv


@dataclass(frozen=True)
class LinearHypothesisTest:
    test: str
    gap: Estimate  # The left side minus the right side; empty if not estimable.
    errors: str | None
    sides: tuple[float, float] | None = None  # The estimates of both sides, if each is estimable.
    rests_on: Robustness | None = None  # Set if estimability depends on a single row or group.


@dataclass(frozen=True)
class JointHypothesisTest:
    test: str
    parts: list[str]  # Each restriction as a linear hypothesis, including those implied by a term.
    result: FTest | None = None
    errors: str | None = None  # None unless every part is estimable.


@dataclass(frozen=True, kw_only=True)
class Validation:
    """Training and out-of-sample error metrics."""

    train_rows: int
    train_l2: float
    train_rmse: float
    train_mae: float
    train_r_squared: float | None
    test_rows: int
    test_l2: float
    test_rmse: float
    test_mae: float
    test_r_squared: float | None
    baseline_l2: float  # The baseline predicts the training mean for each test row.
    baseline_rmse: float
    baseline_mae: float
    baseline_r_squared: float | None
    unscored_rows: int  # Test rows with no estimable prediction, such as those with an unseen level.
    clearly_worse: bool
    test_log_loss: float | None  # The log losses and the AUC are set only for a logit.
    baseline_log_loss: float | None
    test_auc: float | None


@dataclass(frozen=True)
class Contribution:
    term: str
    before: str | float | None  # The term's value in each row, if the term has a single value.
    after: str | float | None
    change: float  # The change in the fitted y.


@dataclass(frozen=True)
class Explanation:
    """The decomposition by term of the difference in y between two rows."""

    before: str
    after: str
    y_before: float
    y_after: float
    explained: float
    unexplained: float
    contributions: list[Contribution]


@dataclass(frozen=True)
class Predictions:
    rows: int
    extrapolated: int
    refused: int
    incomplete: int
    inputs: list[str]
    # The inputs that a page may show: all for points in the config, and the `label` for a dataset.
    public_inputs: list[str]
    first: list[dict[str, Any]]  # the first rows of predictions.csv
