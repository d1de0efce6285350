"""Result records of two-stage least squares, event studies and penalized fits."""

from dataclasses import dataclass
from enum import StrEnum, auto

from fitline.results.estimates import Estimate, FTest
from fitline.results.robustness import Finding

_WEAK_INSTRUMENT_F = 10  # Staiger and Stock's threshold
_OVERIDENTIFICATION_ALPHA = 0.01
REFERENCE_PERIOD = -1  # The baseline event time: the last period before treatment.


@dataclass(frozen=True)
class FirstStage:
    term: str
    test: FTest | None  # The joint test of the instruments; None for an exact first stage, or with too few clusters.
    coefficients: dict[str, Estimate]


@dataclass(frozen=True)
class TwoStageRecord:
    """The first stages and instrument diagnostics of two-stage least squares."""

    instruments: list[str]
    first_stages: list[FirstStage]
    over_identification: FTest | None
    least_conditional_f: float | None
    is_anderson_rubin: bool

    @property
    def fails_overidentification_test(self) -> bool:
        return bool(self.over_identification and self.over_identification.p_value < _OVERIDENTIFICATION_ALPHA)

    def undermines_estimate(self, reliance: InstrumentReliance) -> bool:
        """Return whether weak instruments or a failed overidentification test affect an estimate with this
        `reliance`.
        """
        is_too_narrow = self.has_weak_instruments and reliance is InstrumentReliance.USUAL_INTERVAL
        return is_too_narrow or (self.fails_overidentification_test and reliance is not InstrumentReliance.NONE)

    @property
    def has_weak_instruments(self) -> bool:
        """Whether the smallest conditional F is too low for any interval except Anderson-Rubin."""
        return self.least_conditional_f is not None and self.least_conditional_f < _WEAK_INSTRUMENT_F


class InstrumentReliance(StrEnum):
    """Whether an estimate depends on the instruments, and if so which interval it uses."""

    NONE = auto()
    USUAL_INTERVAL = auto()
    ANDERSON_RUBIN = auto()


@dataclass(frozen=True)
class PreTrendTest:
    """The test for pre-trends in an event study."""

    test: FTest
    first: int  # `first` and `last` bound the most significant range of periods.
    last: int
    finding: Finding  # Its `size` is the mean effect in that range, which should be zero.


@dataclass(frozen=True)
class EventTime:
    """The effect estimate for one period relative to treatment."""

    period: int
    size: Estimate


@dataclass(frozen=True)
class EventStudy:
    periods: list[EventTime]
    earlier: PreTrendTest | None
    cohorts: dict[str, int]  # The number of treated entities, by first treated period.
    controls: int  # The number of control entities.
    controls_until: str | None  # The period in which the controls are treated, if no entity stays untreated.
    rows_set_aside: dict[str, int]  # The number of excluded rows, by reason.


@dataclass(frozen=True)
class StaggeredAdoption:
    """A treatment that entities adopt at different dates."""

    treatment: str
    entity: str
    time: str
    dates: int  # The number of distinct adoption dates.


def format_adoption_date_hint(treatment_column: str, time: str, entity: str) -> str:
    """Return the `derive` setting that computes each entity's first treated period from a 0/1 treatment column."""
    return f'`derive: {{adopted: "min(ifelse({treatment_column} == 1, {time}, NA), by = {entity})"}}`'


@dataclass(frozen=True)
class Shrinkage:
    """The type and strength of a penalty, and whether cross-validation chose the strength."""

    kind: str
    strength: float
    was_chosen: bool
    kept: int  # The number of nonzero coefficients, excluding the intercept.
