"""The headline answer of a regression, which depends on the analyses that its config requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fitline.errors import format_count
from fitline.reporting.document import Span, Strong, join_with_spaces
from fitline.reporting.text.descent import describe_compared_runs
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import (
    choose_significant_digits,
    format_covariance_type,
    format_interval,
    format_joint_test,
    format_number,
    format_p_clause,
    format_series,
)
from fitline.reporting.text.prediction import describe_decomposition, describe_predictions, summarize_validation
from fitline.reporting.text.robustness import VERDICT_NAMES, format_fragility_warning
from fitline.results.effects import Effect, Groups, JointHypothesisTest, LinearHypothesisTest, Shape
from fitline.results.estimates import SIGNIFICANCE_LEVEL
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_linear_predictor_name
from fitline.results.regression import INTERCEPT, Coefficient, RegressionRecord

_MAX_EQUATION_TERMS = 12
MAX_SMALL_MODEL_TERMS = 5
_MIN_REPORTED_MISSING_FRACTION = 0.1  # of the rows


def format_answer(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the headline paragraph: any cross-check failure, the findings and any missing-value caveat."""
    return " ".join(
        [
            *_describe_cross_check_failure(record),
            *_describe_findings(record, display_names),
            *_describe_missing_values(record, display_names),
        ]
    )


def format_brief_answer(record: RegressionRecord, display_names: DisplayNames) -> list[Span]:
    """Return the short answer for the report's first page, with its verdict and caveats."""
    analysis_sentences = list(_describe_requested_analyses(record, display_names, brief=True))
    if degenerate_reason := _describe_degenerate_fit(record, display_names):
        parts: Sequence[Span] = [degenerate_reason]
    elif record.groups:
        parts = list(describe_group_effects(record.groups, record, display_names))
    elif analysis_sentences and not record.focus_was_named:
        parts = analysis_sentences
    else:
        parts = [part for effect in record.focus_effects for part in format_brief_effect(effect, record, display_names)]
    return join_with_spaces(
        [*_describe_cross_check_failure(record), *parts, *_describe_missing_values(record, display_names)]
    )


def format_brief_effect(effect: Effect, record: RegressionRecord, display_names: DisplayNames) -> list[Span]:
    """Return the effect's brief sentence, its fragility warning (possibly empty) and its verdict."""
    verdict = [Strong(f"{VERDICT_NAMES[effect.verdict]}.")] if effect.verdict else []
    return [
        EffectFormatter(effect, record, display_names, brief=True).describe(),
        format_fragility_warning(effect.robustness, display_names),
        *verdict,
    ]


def _describe_cross_check_failure(record: RegressionRecord) -> list[str]:
    """Return a one-sentence warning if the cross-check failed, and otherwise []."""
    return [] if record.check.passed else ["The cross-check FAILED, so do not rely on this."]


def format_sample_size(record: RegressionRecord) -> str:
    """Return "N rows", or "M observations in N rows" under frequency weights."""
    rows = format_count(record.table_rows, "row")
    return f"{format_count(record.n, 'observation')} in {rows}" if record.frequency else rows


def get_headline_effects(record: RegressionRecord) -> list[Effect]:
    """Return the focus effects that the headline states.

    An automatically chosen focus is omitted if the config requests another analysis that is more likely to be its
    purpose.
    """
    if record.is_degenerate:
        return []
    is_unlikely_focus = len(record.terms) > MAX_SMALL_MODEL_TERMS or record.focus_effects[0].shape is Shape.CURVE
    has_other_purpose = (
        record.tests
        or record.compared_descents
        or (record.predictions and not record.groups)
        or ((record.validation or record.capabilities.is_sparse_or_shrunk) and is_unlikely_focus)
    )
    return [] if has_other_purpose and not record.focus_was_named else record.focus_effects


def _describe_degenerate_fit(record: RegressionRecord, display_names: DisplayNames) -> str | None:
    """Return why the fit is uninformative (no variation in y, or a saturated model), or None if it is informative."""
    y_name = display_names.get_display_name(record.response)
    if record.absorbed and record.is_degenerate:
        return f"The absorbed effects leave no variation in {y_name} to estimate anything from. Absorb fewer levels."
    if record.constant_y and record.n > 1:
        return f"Every row has the same {y_name}, so there is no variation to account for."
    if record.is_degenerate:
        return (
            f"With {format_count(record.n, 'row')} for "
            f"{format_count(len(record.coefficients), 'coefficient')}, the fit passes "
            f"through every row whatever the data, and says nothing about {y_name}."
        )
    return None


def _describe_findings(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield the headline's sentences on groups, effects and the other requested analyses."""
    if degenerate_reason := _describe_degenerate_fit(record, display_names):
        yield degenerate_reason
        return
    report = make_estimator_report(record)
    effect_sentences = [
        sentence
        for effect in get_headline_effects(record)
        for sentence in (
            EffectFormatter(effect, record, display_names).describe(),
            format_fragility_warning(effect.robustness, display_names),
            *report.describe_effect(EffectFormatter(effect, record, display_names)),
        )
        if sentence
    ]
    analysis_sentences = list(_describe_requested_analyses(record, display_names))
    if record.groups:
        yield from describe_group_effects(record.groups, record, display_names)
        # After the group estimates, introduce the first effect as the pooled one.
        effect_sentences[:1] = [
            f"In all rows together, {first[0].lower()}{first[1:]}" for first in effect_sentences[:1]
        ]
    yield from (
        [*effect_sentences, *analysis_sentences] if record.focus_was_named else [*analysis_sentences, *effect_sentences]
    )
    yield from report.describe_sample()
    if (
        effect_sentences
        and not record.r_squared_centred
        and all(category.reference is not None for category in record.categories)
    ):
        yield "The model has no intercept, so this assumes that y is zero where the predictors are."
    if record.perfect:
        yield "The fit is exact."


def _describe_requested_analyses(
    record: RegressionRecord, display_names: DisplayNames, brief: bool = False
) -> Iterator[str]:
    """Yield sentences on hypothesis tests, predictions, the estimator's fit, decomposition, validation and descents."""
    yield from (_describe_hypothesis_test(hypothesis, display_names, brief) for hypothesis in record.tests)
    if record.predictions and record.predictions.rows and not record.focus_was_named:
        yield describe_predictions(record.predictions, record, display_names)
    if not (brief and record.validation):
        yield from make_estimator_report(record).describe_fit(display_names)
    if record.explanation:
        yield describe_decomposition(record.explanation, record, display_names)
    if record.validation:
        yield summarize_validation(record.validation, record, display_names)
    if record.compared_descents:
        yield describe_compared_runs(record)


def _describe_missing_values(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield a caveat if missing values excluded at least a tenth of the rows."""
    dropped_count = sum(record.gaps.values())
    if dropped_count >= _MIN_REPORTED_MISSING_FRACTION * (dropped_count + record.n):
        columns = format_series(
            [
                display_names.get_display_name(name)
                for name in sorted(record.gaps, key=record.gaps.__getitem__, reverse=True)
            ],
            3,
        )
        yield (
            f"This covers only the rows with a value for {columns}: "
            f"{dropped_count:,} of {dropped_count + record.n:,} were left out."
        )


def _describe_hypothesis_test(
    hypothesis: LinearHypothesisTest | JointHypothesisTest, display_names: DisplayNames, brief: bool
) -> str:
    """Return the result of a joint hypothesis test, or of a linear one with any fragility warning."""
    if isinstance(hypothesis, JointHypothesisTest):
        return _describe_joint_test(hypothesis, display_names, brief)
    test_result = _describe_linear_test(hypothesis, display_names, brief)
    return f"{test_result} {format_fragility_warning(hypothesis.rests_on, display_names)}".strip()


def _describe_joint_test(hypothesis: JointHypothesisTest, display_names: DisplayNames, brief: bool) -> str:
    """Return a sentence on whether the data reject the joint `hypothesis`, or why it cannot be tested."""
    parts = [f"“{_format_hypothesis(part, display_names)}”" for part in hypothesis.parts]
    text = format_series(parts, len(parts)) + (" together" if len(parts) > 1 else "")
    if not hypothesis.errors:
        return f"The data cannot test {text}, since they do not determine all of its terms."
    if not hypothesis.result:
        return f"With {format_covariance_type(hypothesis.errors)}, the residuals say too little to test {text}."
    conclusion = "reject" if hypothesis.result.p_value < SIGNIFICANCE_LEVEL else "are consistent with"
    if brief:
        return f"The data {conclusion} {text} ({format_p_clause(hypothesis.result.p_value)})."
    return (
        f"The data {conclusion} {text}: {format_joint_test(hypothesis.result)}, "
        f"with {format_covariance_type(hypothesis.errors)}."
    )


def _format_hypothesis(hypothesis: str, display_names: DisplayNames) -> str:
    """Return the `hypothesis` equation with display names and typographic minus signs."""
    return display_names.get_display_name(hypothesis).replace(" -", " −")


def _describe_linear_test(hypothesis: LinearHypothesisTest, display_names: DisplayNames, brief: bool) -> str:
    """Return a sentence on whether the data reject `hypothesis`, with the difference between its two sides."""
    difference = hypothesis.gap
    min_digits = 2 if brief else 3
    digits = choose_significant_digits(hypothesis.gap, min_digits)
    text = _format_hypothesis(hypothesis.test, display_names)
    if difference.estimate is None:
        return f"The data cannot test “{text}”, since they do not determine its terms."
    difference_text = f"the left side less the right is {format_number(difference.estimate, digits)}"
    if hypothesis.sides:
        left, right = (
            format_number(side, choose_significant_digits(replace(difference, estimate=side), min_digits))
            for side in hypothesis.sides
        )
        difference_text = f"the sides come to {left} and {right}, a gap of {format_number(difference.estimate, digits)}"
    if difference.p_value is None:
        return f"In “{text}” {difference_text}, with no error to test that by."
    interval_text = (
        f"95% CI {format_interval(difference.ci_low, difference.ci_high, digits)}"
        if difference.interval_width
        else "an unbounded interval"
    )
    evidence = (
        interval_text
        if brief
        else f"{interval_text}, {format_p_clause(difference.p_value)}, {format_covariance_type(hypothesis.errors)}"
    )
    conclusion = "reject" if difference.p_value < SIGNIFICANCE_LEVEL else "are consistent with"
    return f"The data {conclusion} “{text}”: {difference_text} ({evidence})."


def _is_in_equation(row: Coefficient, record: RegressionRecord) -> bool:
    """Return whether the coefficient has an estimate that a penalty has not set to zero."""
    return row.estimate is not None and bool(row.estimate or not record.capabilities.is_sparse_or_shrunk)


def format_equation(record: RegressionRecord, display_names: DisplayNames) -> str | None:
    """Return the fitted equation as text, or None if its coefficients are not uniquely determined."""
    if not all(row.estimable for row in record.coefficients if _is_in_equation(row, record)):
        return None
    basis_columns = record.spline_basis_columns
    estimated_rows = [
        row
        for column, row in enumerate(record.coefficients)
        if _is_in_equation(row, record) and column not in basis_columns
    ]
    text = ""
    for index, row in enumerate(estimated_rows[:_MAX_EQUATION_TERMS]):
        assert row.estimate is not None
        minus = " − " if index else "−"
        plus = " + " if index else ""
        sign = minus if row.estimate < 0 else plus
        name = display_names.get_display_name(row.term)
        factor = (
            f" × ({name})" if any(symbol in name for symbol in (" + ", " - ")) and "(" not in name else f" × {name}"
        )
        text += (
            sign
            + format_number(abs(row.estimate), choose_significant_digits(row, 4))
            + ("" if row.term == INTERCEPT else factor)
        )
    if len(estimated_rows) > _MAX_EQUATION_TERMS:
        text += f" + … ({len(estimated_rows) - _MAX_EQUATION_TERMS:,} more)"
    spline_names = map(display_names.get_display_name, dict.fromkeys(basis_columns.values()))
    text = " + ".join(filter(None, [text, *spline_names]))
    offset = f" + {display_names.get_display_name(record.offset)}" if record.offset else ""
    absorbed_effects = "".join(f" + the effect of {display_names.get_display_name(name)}" for name in record.absorbed)
    return f"{format_linear_predictor_name(record, display_names)} = {text or 0}{offset}{absorbed_effects}"


def describe_group_effects(groups: Groups, record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield sentences on whether each focus effect differs between the groups, with the range of its estimates."""
    group_column = display_names.get_display_name(groups.by)
    contrast_offset = 0
    for effect in record.focus_effects:
        contrast_index = contrast_offset + effect.shown_contrast
        formatter = EffectFormatter(effect, record, display_names)
        contrast_offset += len(effect.contrasts)
        group_estimates = sorted(
            (estimate, fit.name)
            for fit in groups.fits
            if (estimate := effect.to_reported_scale(fit.sizes[contrast_index], record.log_base).estimate) is not None
        )
        association = f"the association of {display_names.get_display_name(effect.name)} with {formatter.y_name}"
        if len(group_estimates) < 2:
            yield f"Fewer than two groups of {group_column} can estimate {association}, so they cannot be compared."
            continue
        extremes = " to ".join(
            f"{formatter.format_amount(estimate, True)}{formatter.y_unit} ({name})"
            for estimate, name in (group_estimates[0], group_estimates[-1])
        )
        group_count_text = format_count(len(group_estimates), "group") + (
            f" of the {len(groups.fits):,}" if len(group_estimates) < len(groups.fits) else ""
        )
        range_text = f"over {group_count_text}, the estimates run from {extremes}"
        test = groups.differences[contrast_index]
        if test is None:
            yield f"The groups of {group_column} are too small to test whether {association} differs: {range_text}."
        elif test.p_value < SIGNIFICANCE_LEVEL:
            yield (
                f"{association[0].upper()}{association[1:]} differs by "
                f"{group_column} ({format_p_clause(test.p_value)}): {range_text}."
            )
        else:
            yield (
                f"There is no clear sign that {association} differs by "
                f"{group_column} ({format_p_clause(test.p_value)}), though {range_text}."
            )
        signs = [fit.sizes[contrast_index].significant_sign * effect.size.significant_sign for fit in groups.fits]
        if 1 not in signs and 2 * signs.count(-1) >= len(group_estimates):
            yield "Within the groups the sign is the opposite of that in all rows together."


def describe_unfitted_groups(groups: Groups, record: RegressionRecord) -> Iterator[str]:
    """Yield sentences that name the groups without an estimate, and why they have none."""
    if out_of_range_names := [fit.name for fit in groups.fits if fit.out_of_range]:
        yield (
            f"The values compared lie outside those of {format_series(out_of_range_names, 8)}, "
            "so there is no estimate there."
        )
    unfitted = (
        fit for fit in groups.fits if not fit.out_of_range and all(estimate.estimate is None for estimate in fit.sizes)
    )
    names = [f"{fit.name} ({format_count(fit.n, 'row')})" for fit in unfitted]
    if names:
        separation_clause = " or overlap" if record.likelihood else ""
        yield f"Too few rows, or too little variation{separation_clause}, to fit: {format_series(names, 8)}."


def describe_largest_residuals(record: RegressionRecord) -> str:
    """Return sentences that name the rows furthest above and below the fit, or "" unless there are both."""
    above = [row.label for row in record.furthest if row.y > row.fitted]
    below = [row.label for row in record.furthest if row.y < row.fitted]
    return (
        f"Furthest above the fit: {format_series(above)}. Furthest below: {format_series(below)}."
        if above and below
        else ""
    )
