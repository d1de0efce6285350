"""The registry of estimator-specific sentences, figures and table rows."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, override

from fitline.errors import format_count
from fitline.reporting.coefficient_rows import SplineRow
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.numbers import format_number, format_p_clause, format_series
from fitline.results.designs import EventStudy, FirstStage, Shrinkage, TwoStageRecord
from fitline.results.effects import Effect
from fitline.results.estimates import SIGNIFICANCE_LEVEL
from fitline.results.naming import DisplayNames
from fitline.results.regression import Coefficient, CovarianceReason, RegressionRecord
from fitline.results.robustness import Verdict

# With fewer entities, a plain sandwich estimator misses a fifth or more of a cohort's variance.
_MIN_COHORT_SIZE = 5
# If at most this fraction of treated entities is in small cohorts, the headline interval is hardly affected.
_MAX_SMALL_COHORT_FRACTION = 0.1
_MAX_NAMED_TERMS = 3  # in the headline of a penalized fit
_BRIEF_EVENT_PERIODS = range(-3, 5)  # the event times in the brief coefficient table


def _describe_doubtful_instruments(stages: TwoStageRecord) -> str:
    """Return a sentence that the instruments fail the overidentification test or, otherwise, that they are weak."""
    if stages.fails_overidentification_test:
        assert stages.over_identification
        evidence = format_p_clause(stages.over_identification.p_value)
        return f"The instruments give different answers ({evidence}), so not all can be sound for one common effect."
    f_statistic = format_number(stages.least_conditional_f, 2)
    statistic_name = "conditional F" if len(stages.first_stages) > 1 else "F"
    return (
        f"The instruments are weak ({statistic_name} = {f_statistic}), "
        "and this rests on them, so its interval is too narrow."
    )


def _describe_stages(stages: TwoStageRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield sentences on the first stages, weak instruments, overidentification and the exclusion restriction."""
    for stage in stages.first_stages:
        yield _describe_first_stage(stage, display_names)
    if stages.is_anderson_rubin:
        exception_clause = ", unless the usual ones are more cautious" if stages.over_identification else ""
        yield (
            "That is too weak for the usual test, so its interval "
            f"and p-value are Anderson and Rubin's{exception_clause}."
        )
    if stages.over_identification:
        yield f"The test of over-identification gives {format_p_clause(stages.over_identification.p_value)}."
    instruments = format_series([display_names.get_display_name(name) for name in stages.instruments])
    yield f"No test can show that {instruments} can act on y in no other way: the answer assumes it."


def _describe_first_stage(stage: FirstStage, display_names: DisplayNames) -> str:
    """Return a sentence with a first stage's F statistic and instrument coefficients."""
    slopes = format_series(
        [
            f"{display_names.get_display_name(name)} {format_number(estimate.estimate, 3)}"
            for name, estimate in stage.coefficients.items()
        ],
        4,
    )
    strength = (
        f"F = {format_number(stage.test.f_value, 3)}"
        if stage.test
        else "no F: it is exact, or the clusters are too few"
    )
    return f"The first stage of {display_names.get_display_name(stage.term)} has {strength} (coefficients: {slopes})."


def _describe_cohorts(study: EventStudy) -> Iterator[str]:
    """Yield sentences on the treated and control entities of an event study, and on the rows that it drops."""
    treated = format_count(sum(study.cohorts.values()), "entity", "entities")
    first, *later = study.cohorts
    period_text = f"from {first} to {later[-1]}" if later else f"in {first}"
    controls = f"not treated until {study.controls_until}" if study.controls_until else "left untreated"
    yield f"That compares {treated} first treated {period_text} with {study.controls:,} {controls}."
    if study.rows_set_aside:
        rows = [f"{format_count(rows, 'row')} {reason}" for reason, rows in study.rows_set_aside.items()]
        yield f"Set aside: {format_series(rows)}."


def _describe_pre_trends(study: EventStudy, formatter: EffectFormatter) -> str:
    """Return sentences on the test of parallel trends before treatment, or on why there is none."""
    pre_trends = study.earlier
    if pre_trends is None:
        has_leads = study.periods[0].period < 0
        missing_data = "too few entities" if has_leads else "no earlier periods"
        return f"There are {missing_data} to test whether the treated and the controls moved alike before treatment."
    test = f"joint {format_p_clause(pre_trends.test.p_value)}"
    if pre_trends.test.p_value >= SIGNIFICANCE_LEVEL:
        return f"Before treatment there is no clear sign that the treated moved apart from the controls ({test})."
    estimate = formatter.effect.to_reported_scale(pre_trends.finding.size, formatter.record.log_base)
    period_text = (
        f"periods {pre_trends.first} to {pre_trends.last}"
        if pre_trends.last > pre_trends.first
        else f"period {pre_trends.last}"
    )
    difference = (
        f"{formatter.format_amount(estimate.estimate, signed=True)}{formatter.y_unit} "
        f"in {period_text.replace('-', '−')}"
    )
    if pre_trends.finding.verdict is Verdict.HOLDS:
        return (
            f"Before treatment the treated moved apart from the controls ({test}), "
            f"but too little to matter: {difference}."
        )
    return (
        "Before treatment the treated already moved apart from "
        f"the controls ({test}): the gap is {difference}, where it "
        "should be zero. So the controls may not show what would have happened without it."
    )


def _describe_shrinkage(penalty: Shrinkage, record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return a sentence on the penalty's strength, the coefficients that it keeps and the largest terms."""
    strength = f"a strength of {format_number(penalty.strength, 3)}" + (
        ", chosen by cross-validation" if penalty.was_chosen else ""
    )
    slopes = record.coefficients[1:]
    if penalty.kind == "ridge":
        opening = f"At {strength}, ridge shrinks {format_count(len(slopes), 'coefficient')}"
    else:
        opening = f"At {strength}, the lasso keeps {penalty.kept:,} of {format_count(len(slopes), 'coefficient')}"
    spline_terms = record.spline_basis_columns
    nonzero_rows = [(column, row) for column, row in enumerate(slopes, 1) if row.estimate]
    nonzero_rows.sort(key=lambda pair: -abs(pair[1].standardised or 0))
    largest = list(dict.fromkeys(spline_terms.get(column, row.term) for column, row in nonzero_rows))[:_MAX_NAMED_TERMS]
    return opening + (
        f", led by {format_series(list(map(display_names.get_display_name, largest)))}." if len(largest) > 1 else "."
    )


class EstimatorReport:
    """The estimator-specific parts of a report.

    The defaults suit a generalized linear model, and other estimators override them.
    """

    csv_names: ClassVar[tuple[str, ...]] = ()  # the stems of the estimator's extra result files
    coefficient_note: ClassVar[str | None] = None  # replaces the sentence about the standard errors

    def __init__(self, record: RegressionRecord) -> None:
        self.record = record

    @property
    def model_name(self) -> str:
        return self.record.family

    def get_leading_figure(self, has_headline: bool) -> str | None:
        """Return the figure group that illustrates the answer, or None for the default.

        `has_headline` is whether the answer states an effect.
        """
        return None

    def describe_effect(self, formatter: EffectFormatter) -> Iterable[str]:
        """Return the sentences that follow an effect in the answer."""
        return []

    def describe_fit(self, display_names: DisplayNames) -> Iterable[str]:
        """Return the answer's sentences about the fit as a whole."""
        return []

    def describe_sample(self) -> Iterable[str]:
        """Return the sentences about the estimation sample that end the answer."""
        return []

    def describe_assumptions(self, display_names: DisplayNames) -> Iterable[str]:
        """Return the sentences of the paragraph on the estimator's assumptions."""
        return []

    def describe_overriding_caveat(self, effect: Effect) -> str | None:
        """Return a caveat about `effect` that replaces the sensitivity analyses in its verdict, or None."""
        return None

    def describe_verdict(self, formatter: EffectFormatter) -> Iterable[str]:
        """Return the sentences that follow the sensitivity analyses."""
        return []

    def get_cautions(self) -> Iterable[str]:
        """Return the estimator's own items for the list of cautions."""
        return []

    def select_coefficients(self, rows: list[Coefficient], max_count: int) -> list[Coefficient] | None:
        """Return the rows that a shortened table shows, or None for the usual selection."""
        return None


class _TwoStageReport(EstimatorReport):
    model_name = "two stages"

    @property
    def _stages(self) -> TwoStageRecord:
        assert self.record.two_stages
        return self.record.two_stages

    @override
    def describe_effect(self, formatter: EffectFormatter) -> Iterator[str]:
        effect = formatter.effect
        if text := self.describe_overriding_caveat(effect):
            yield f"But {text[0].lower()}{text[1:]}"
        if effect.in_one_stage:
            estimate = formatter.format_amount(effect.in_one_stage.estimate, signed=True)
            yield f"Plain least squares gives {estimate}{formatter.y_unit}."

    @override
    def describe_assumptions(self, display_names: DisplayNames) -> Iterator[str]:
        return _describe_stages(self._stages, display_names)

    @override
    def describe_overriding_caveat(self, effect: Effect) -> str | None:
        return _describe_doubtful_instruments(self._stages) if effect.has_doubtful_instruments else None


class _EventStudyReport(EstimatorReport):
    csv_names = ("event",)

    @property
    def _study(self) -> EventStudy:
        assert self.record.event
        return self.record.event

    @override
    def get_leading_figure(self, has_headline: bool) -> str:
        return "event"

    @override
    def describe_sample(self) -> Iterator[str]:
        return _describe_cohorts(self._study)

    @override
    def describe_verdict(self, formatter: EffectFormatter) -> list[str]:
        return [_describe_pre_trends(self._study, formatter)]

    @override
    def get_cautions(self) -> Iterator[str]:
        """Yield a caution if the author chose robust errors that are too small for cohorts with few entities."""
        if self.record.errors_reason is not CovarianceReason.NAMED or self.record.errors == "classical":
            return
        cohort_sizes = self._study.cohorts.values()
        small_cohort_entity_count = sum(size for size in cohort_sizes if size < _MIN_COHORT_SIZE)
        if (
            small_cohort_entity_count > _MAX_SMALL_COHORT_FRACTION * sum(cohort_sizes)
            or self._study.controls < _MIN_COHORT_SIZE
        ):
            yield (
                f"Some cohorts have fewer than {_MIN_COHORT_SIZE} entities. These errors miss part of their noise, and "
                "all of it in a cohort of one, so the intervals are too narrow. `errors: auto` corrects for that."
            )

    @override
    def select_coefficients(self, rows: list[Coefficient], max_count: int) -> list[Coefficient]:
        """Return the event times around the event, since the figure shows them all, and then the other terms."""
        coefficients = self.record.reported_coefficients
        periods = self._study.periods
        near_event_rows = [
            row for time, row in zip(periods, coefficients, strict=False) if time.period in _BRIEF_EVENT_PERIODS
        ]
        return [*near_event_rows, *coefficients[len(periods) :]][:max_count]


class _PenalizedReport(EstimatorReport):
    coefficient_note = "Penalised coefficients are biased on purpose, and so have no errors or p-values."

    @property
    def _penalty(self) -> Shrinkage:
        assert self.record.penalty
        return self.record.penalty

    @override
    @property
    def model_name(self) -> str:
        return self._penalty.kind

    @override
    def get_leading_figure(self, has_headline: bool) -> str | None:
        return None if has_headline else "penalty"

    @override
    def describe_fit(self, display_names: DisplayNames) -> list[str]:
        return [_describe_shrinkage(self._penalty, self.record, display_names)]

    @override
    def select_coefficients(self, rows: list[Coefficient], max_count: int) -> list[Coefficient]:
        """Return up to `max_count // 2` nonzero slopes and splines, largest standardized estimate first."""
        slopes = (row for row in rows[1:] if row.estimate or isinstance(row, SplineRow))
        return sorted(slopes, key=lambda row: -abs(row.standardised or 0))[: max_count // 2]


REPORTS: dict[str, type[EstimatorReport]] = {
    "instruments": _TwoStageReport,
    "event": _EventStudyReport,
    "penalty": _PenalizedReport,
}


def make_estimator_report(record: RegressionRecord) -> EstimatorReport:
    return REPORTS.get(record.estimator, EstimatorReport)(record)
