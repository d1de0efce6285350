"""Formatting of an effect as sentences, in the units of the data."""

from collections.abc import Iterator
from dataclasses import dataclass

from fitline.config.column_names import make_column_key
from fitline.reporting.text.numbers import (
    choose_significant_digits,
    format_covariance_type,
    format_increment,
    format_number,
    format_p_clause,
    format_ratio_with_interval,
    format_series,
    singularize_unit,
)
from fitline.results.designs import InstrumentReliance
from fitline.results.effects import DAYS_PER_YEAR, Change, Effect, HeldAt, Shape
from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_mean_name, get_response_unit
from fitline.results.regression import RegressionRecord

_MAX_NAMED_CONTROLS = 3


@dataclass(frozen=True)
class EffectFormatter:
    """A formatter of the sentences and phrases that describe one effect of a regression."""

    effect: Effect
    record: RegressionRecord
    display_names: DisplayNames
    brief: bool = False  # Selects the shorter wording of the report's first page.

    @property
    def is_causal(self) -> bool:
        """Whether the effect's predictor is the randomized treatment."""
        treatment = self.record.randomised
        return bool(treatment) and make_column_key(self.effect.subject) == make_column_key(str(treatment))

    @property
    def x_name(self) -> str:
        """The display name of the effect's predictor."""
        return self.display_names.get_display_name(self.effect.subject)

    @property
    def y_name(self) -> str:
        """The display name of the modeled mean of the outcome."""
        return format_mean_name(self.record, self.display_names)

    @property
    def y_unit(self) -> str:
        """The unit of a difference in the outcome, with a leading space, or "" if there is none."""
        if self.record.binary_response:
            return " percentage points"
        unit = "" if self.record.logged_response else get_response_unit(self.record, self.display_names)
        return f" {unit}" if unit else ""

    def describe(self) -> str:
        """Return the full statement of the effect: its conditions, estimate, interval and caveats."""
        effect = self.effect
        other_names = format_series([self.display_names.get_display_name(other) for other in effect.others], 4)
        if effect.shape is Shape.CONSTANT:
            return (
                f"Every row has {self.x_name} equal to {effect.after}, "
                f"so the data cannot show how {self.y_name} varies with it."
            )
        if effect.shape is Shape.ENTANGLED:
            collinearity_clause = f"In these rows {self.x_name} is tied exactly to {other_names or 'the other terms'}"
            return f"{collinearity_clause}, so its own association with {self.y_name} cannot be estimated."
        if effect.shape is Shape.APART:
            example = f"focus: {{{effect.name}: {{at: {{{effect.others[0]}: VALUE}}}}}}"
            return (
                f"The values of {self.x_name} to compare occur at "
                f"different values of {other_names}, so they have no fair "
                f"average. Say where to compare them with `at`, as in {example}."
            )
        if effect.shape is Shape.EVENT:
            return " ".join([self.describe_event_effect(), *self.describe_caveats()])
        if effect.shape is Shape.INTERACTION:
            body = self.describe_interaction()
        else:
            body = self.describe_level_differences() if effect.levels > 2 else self.describe_difference()
        conditions = self._describe_conditions(other_names)
        text = ", ".join([*conditions, body])
        text = f"Having {text}" if text.startswith(f"{self.x_name} ") else text[0].upper() + text[1:]
        extra_sentences = [] if self.brief else [*self.describe_ratio(), *self.describe_curvature()]
        return " ".join([f"{text}.", *extra_sentences, *self.describe_caveats()])

    def _describe_conditions(self, other_names: str) -> list[str]:
        """Return the phrases that qualify the estimate, such as "adjusted for z" or "within each firm".

        `other_names` is the formatted list of the variables over which the effect is averaged.
        """
        effect = self.effect
        conditions = (
            [f"with {format_series(list(map(self.format_held_value, effect.at)), len(effect.at))}"] if effect.at else []
        )
        conditions += [f"averaged over {other_names}"] if other_names else []
        for name, low, high in effect.within:
            conditions.append(
                f"where the groups overlap ({self.display_names.get_display_name(name)} "
                f"from {_use_minus_sign(low)} to {_use_minus_sign(high)})"
            )
        if self.record.absorbed:
            conditions.append(
                "within each "
                f"{format_series([self.display_names.get_display_name(name) for name in self.record.absorbed])}"
            )
        elif self.record.likelihood and not other_names and not self.brief:
            conditions.append("on average")
        if self.record.offset:
            conditions.append(f"with the offset {self.display_names.get_display_name(self.record.offset)} held fixed")
        if effect.in_one_stage and self.record.two_stages:
            instruments = format_series(
                [self.display_names.get_display_name(name) for name in self.record.two_stages.instruments], 4
            )
            conditions.append(f"instrumented by {instruments}")
        if self.record.sampling_weights:
            conditions.append("with the survey's weights")
        if effect.adjusted:
            conditions.append(f"adjusted for {self.controls_text}")
        return conditions

    @property
    def controls_text(self) -> str:
        """The names of the control variables, or "the other predictors" if there are many."""
        terms = self.record.terms
        focus_names = {name for term_index in self.effect.terms for name in terms[term_index]}
        names = list(
            dict.fromkeys(
                self.display_names.get_display_name(name) for term in terms for name in term if name not in focus_names
            )
        )
        return format_series(names) if 0 < len(names) <= _MAX_NAMED_CONTROLS else "the other predictors"

    def describe_event_effect(self) -> str:
        """Return a sentence on an event study's average treatment effect on the treated."""
        estimate = self.effect.size
        opening = "Adjusted for the other predictors, the" if self.effect.adjusted else "The"
        verb = "cannot be told from zero:" if estimate.interval_width and not estimate.significant_sign else "is"
        return (
            f"{opening} mean effect of {self.x_name} on {self.y_name}, "
            f"among the treated, {verb} {self.format_signed_estimate()}."
        )

    def describe_ratio(self) -> Iterator[str]:
        """Yield a sentence with the effect as an odds or rate ratio, if it has one."""
        name = self.record.family_traits.ratio_name
        estimate = self.effect.ratio
        if name and estimate and estimate.interval_width and self.effect.levels <= 2:
            yield f"For that change in {self.x_name}, the {name.lower()} is {format_ratio_with_interval(estimate)}."

    def format_held_value(self, held: HeldAt) -> str:
        """Return a phrase such as "age at 40 years" for a variable that is held fixed."""
        name = self.display_names.get_display_name(held.name)
        if held.is_level:
            return f"{name} “{held.value}”"
        text = f"{name} at {_use_minus_sign(held.value)} {self.display_names.get_unit(held.name)}".strip()
        return f"{text} (where the two sides meet)" if held.is_meeting else text

    def describe_caveats(self) -> Iterator[str]:
        """Yield caveats on related variables held fixed, on extrapolation, and on an unbounded or missing interval."""
        if held_names := [self.display_names.get_display_name(name) for name in self.effect.held]:
            verb_phrase = "it shares" if len(held_names) == 1 else "they share"
            yield f"This holds {format_series(held_names, 4)} fixed, though {verb_phrase} a source with {self.x_name}."
        if extrapolated_names := [self.display_names.get_display_name(name) for name in self.effect.beyond]:
            yield f"That goes beyond the values of {format_series(extrapolated_names)} in the data."
        if self.effect.reliance is InstrumentReliance.ANDERSON_RUBIN and not self.effect.size.interval_width:
            yield "The instruments are so weak that the 95% interval is unbounded."
        elif (
            not self.effect.size.interval_width
            and not self.record.perfect
            and self.record.capabilities.has_standard_errors
        ):
            yield f"With {format_covariance_type(self.effect.errors)} this has no interval, so it may be noise."

    @property
    def joint_evidence_text(self) -> str:
        """The joint p-value as text if a curve is significant but the contrast of its two compared values is not,
        else "".
        """
        p_value = self.effect.joint_p_value
        estimate = self.effect.size
        return (
            f"joint {format_p_clause(p_value)}"
            if p_value is not None and p_value < SIGNIFICANCE_LEVEL and not estimate.significant_sign
            else ""
        )

    def format_contrast(self, change: Change) -> str:
        """Return a phrase for the `change` in a predictor, such as "each doubling of x" or "x = 1 rather than 0"."""
        x_name = self.display_names.get_display_name(change.subject)
        match change.shape:
            case Shape.RATIO:
                return (
                    f"each doubling of {x_name}"
                    if change.step == 2
                    else f"each {change.step - 1:.0%} increase in {x_name}"
                )
            case Shape.SWITCH:
                return f"{x_name} = 1 rather than 0"
            case Shape.LEVEL:
                return f"{x_name} “{change.after}” rather than “{change.before}”"
            case Shape.CURVE:
                after = f"{_use_minus_sign(change.after)} {self.display_names.get_unit(change.subject)}".strip()
                return f"{x_name} at {after} rather than {_use_minus_sign(change.before)}"
        if change.dated:
            return f"each increase of {self.format_step(change)} in {x_name}"
        return (
            "each extra "
            f"{format_increment(format_number(change.step, min_grouped_digits=4), change.subject, self.display_names)}"
        )

    def format_step(self, change: Change) -> str:
        """Return the size of `change` with its unit, such as "10 kg" or "1 year"."""
        if change.dated:
            return {DAYS_PER_YEAR: "1 year", 1: "1 day"}.get(
                change.step, f"{format_number(change.step, min_grouped_digits=4)} days"
            )
        unit = self.display_names.get_unit(change.subject)
        step_text = format_number(change.step, min_grouped_digits=4)
        return f"{step_text} {singularize_unit(unit) if change.step == 1 else unit}".strip()

    def format_amount(self, value: float | None, signed: bool = False) -> str:
        """Format a difference in the outcome to the effect's precision, with % for a logged outcome.

        `signed` adds "+" to a positive value.
        """
        min_digits = 2 if self.brief else 3
        text = ("+" if signed and (value or 0) > 0 else "") + format_number(
            value,
            choose_significant_digits(self.effect.size, min_digits)
            if self.effect.size.interval_width or self.record.perfect
            else min_digits,
            min_grouped_digits=4,
        )
        return f"{text}%" if self.record.logged_response else text

    def format_confidence_interval(self, estimate: Estimate, signed: bool) -> str:
        """Return "95% CI a to b", with the type of errors unless brief, or "" if there is no interval.

        Unless `signed`, the bounds are absolute values.
        """
        if estimate.ci_low is None or estimate.ci_high is None or self.record.perfect:
            return ""
        bounds = (
            [estimate.ci_low, estimate.ci_high] if signed else sorted([abs(estimate.ci_low), abs(estimate.ci_high)])
        )
        text = f"95% CI {self.format_amount(bounds[0], signed)} to {self.format_amount(bounds[1], signed)}"
        return text if self.brief else f"{text}, {self.standard_errors_text}"

    @property
    def standard_errors_text(self) -> str:
        """The phrase that names the method behind the interval, such as "HC3 errors"."""
        if self.effect.reliance is InstrumentReliance.ANDERSON_RUBIN:
            return "allowing for weak instruments"
        entity = self.display_names.get_display_name(self.record.entity or "")
        return (
            f"errors clustered by {entity}"
            if self.effect.errors == "entity"
            else format_covariance_type(self.effect.errors)
        )

    def format_signed_estimate(self) -> str:
        """Return the signed estimate with its unit and, in parentheses, its confidence interval."""
        estimate = self.effect.size
        return (
            self.format_amount(estimate.estimate, True)
            + self.y_unit
            + _parenthesize(self.format_confidence_interval(estimate, True))
        )

    def describe_difference(self) -> str:
        """Return the main clause for a single contrast: the difference in the outcome for a change in the predictor."""
        estimate = self.effect.size
        contrast_text = self.format_contrast(self.effect)
        assert estimate.estimate is not None
        if estimate.estimate == 0 and (self.record.perfect or self.record.capabilities.is_sparse_or_shrunk):
            return f"{contrast_text} goes with no difference in {self.y_name}"
        if evidence := self.joint_evidence_text:
            return (
                f"the fit varies with {self.x_name} along a curve ({evidence}), though it is alike with {contrast_text}"
            )
        if self.effect.reliance is InstrumentReliance.ANDERSON_RUBIN and not estimate.interval_width:
            return (
                f"{contrast_text} goes with a difference in {self.y_name} "
                f"of unknown size and sign, estimated at {self.format_signed_estimate()}"
            )
        if estimate.p_value is not None and not estimate.significant_sign:
            verb = "makes" if self.is_causal else "shows"
            return f"{contrast_text} {verb} no clear difference in {self.y_name}: {self.format_signed_estimate()}"
        verb = "causes" if self.is_causal and estimate.significant_sign else "goes with"
        return f"{contrast_text} {verb} {self.format_outcome_change(estimate.estimate)}" + _parenthesize(
            self.format_confidence_interval(estimate, False)
        )

    def format_outcome_change(self, change: float) -> str:
        """Return a phrase such as "an increase of 3 kg in weight" or "3 more goals"."""
        amount = self.format_amount(abs(change))
        if self.y_name == self.display_names.get_display_name(
            self.record.response
        ) and self.display_names.name_starts_with_unit(self.record.response):
            return f"{amount} {'more' if change >= 0 else 'fewer'} {self.y_name}"
        return f"{'an increase' if change >= 0 else 'a decrease'} of {amount}{self.y_unit} in {self.y_name}"

    def describe_curvature(self) -> list[str]:
        """Return sentences on a nonlinear effect: the predictor's power columns, and the slope at each end."""
        effect = self.effect
        sentences = [
            f"The column {self.display_names.get_display_name(name)} is its {power}, and moves with it."
            for name, power in effect.conditions
        ]
        if effect.at_ends:
            first, last = (self.format_amount(estimate.estimate, True) for estimate in effect.at_ends)
            if first != last:
                before = _use_minus_sign(effect.before)
                after = _use_minus_sign(effect.after)
                slopes_text = (
                    f"{self.format_step(effect)} more goes with {first} at {before}, and with {last} at {after}"
                )
                sentences.append(f"The line curves: {slopes_text}.")
        return sentences

    def describe_level_differences(self) -> str:
        """Return the main clause for a predictor of three or more levels: the joint test and the largest difference."""
        effect = self.effect
        # The largest difference was selected for its size, so its own interval would be too optimistic and is omitted.
        difference = f"{self.format_amount(effect.size.estimate, signed=True)}{self.y_unit}"
        magnitudes = [abs(contrast.size.estimate or 0) for contrast in effect.contrasts]
        qualifier = "clear " if magnitudes[effect.shown_contrast] < max(magnitudes) else ""
        largest = f"the largest {qualifier}difference from “{effect.before}” is {difference}, for “{effect.after}”"
        levels = f"the {effect.levels} levels of {self.x_name}"
        if estimated_contrasts := [contrast for contrast in effect.contrasts if contrast.size.estimate is not None]:
            unestimated_count = len(effect.contrasts) - len(estimated_contrasts)
            largest += (
                f"; the other terms leave {unestimated_count:,} of the differences unknown" if unestimated_count else ""
            )
        if effect.joint_p_value is None:
            return f"in {self.y_name} across {levels}, {largest}"
        test = f"joint {format_p_clause(effect.joint_p_value)}"
        if effect.joint_p_value >= SIGNIFICANCE_LEVEL:
            return f"the differences in {self.y_name} among {levels} cannot be told from zero ({test})"
        return f"{levels} differ in {self.y_name} ({test}): {largest}"

    def describe_interaction(self) -> str:
        """Return the main clause for an interaction: whether and how one predictor's effect depends on the others."""
        effect = self.effect
        first, *rest = self.effect.interacting
        others = format_series([self.display_names.get_display_name(change.subject) for change in rest])
        statement = (
            f"the association of {self.display_names.get_display_name(first.subject)} "
            f"with {self.y_name} depends on {others}"
        )
        statement += " together" if len(rest) > 1 else ""
        contrasts_text = " and ".join(map(self.format_contrast, rest))
        change = f"with {contrasts_text}, the difference for {self.format_contrast(first)} changes by"
        if effect.levels > 2:
            if effect.joint_p_value is None:
                return f"the model allows that {statement}"
            test = f"joint {format_p_clause(effect.joint_p_value)}"
            if effect.joint_p_value >= SIGNIFICANCE_LEVEL:
                return f"there is no clear sign that {statement} ({test})"
            return (
                f"{statement} ({test}); at most, {change} {self.format_amount(effect.size.estimate, True)}{self.y_unit}"
            )
        if evidence := self.joint_evidence_text:
            return f"{statement} ({evidence}), along a curve"
        negation = (
            "there is no clear sign that " if effect.size.interval_width and not effect.size.significant_sign else ""
        )
        if all(part.shape in (Shape.SWITCH, Shape.LEVEL) for part in effect.interacting):
            change = f"the difference in differences, for {self.format_contrast(first)} and {contrasts_text}, is"
        return f"{negation}{statement}: {change} {self.format_signed_estimate()}"


def _parenthesize(text: str) -> str:
    """Return " (text)", or "" if `text` is empty."""
    return f" ({text})" if text else ""


def _use_minus_sign(value: str) -> str:
    """Replace a leading hyphen in `value` with a typographic minus sign."""
    return f"−{value[1:]}" if value.startswith("-") else value
