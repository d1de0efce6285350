"""Sentences on the sensitivity analyses of an effect."""

from fitline.errors import collapse_duplicate_labels, format_count
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import format_percent, format_series
from fitline.results.effects import Effect
from fitline.results.estimates import Estimate
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord
from fitline.results.robustness import Finding, Perturbation, Robustness, Verdict

VERDICT_NAMES = frozendict(
    {
        Verdict.HOLDS: "It holds",
        Verdict.INCONCLUSIVE: "It is inconclusive",
        Verdict.CLOSE_CALL: "A close call",
        Verdict.FRAGILE: "It is fragile",
    }
)
_MAX_LISTED_ROWS = 4  # Includes the "N more" item, and keeps the sentence short.


def format_fragility_warning(robustness: Robustness | None, display_names: DisplayNames) -> str:
    """Return the headline's "But ..." sentence if the decisive sensitivity finding is fragile, and otherwise ""."""
    if not robustness:
        return ""
    finding = robustness.decisive_finding
    if not finding or finding.verdict is not Verdict.FRAGILE:
        return ""
    if finding.perturbation is Perturbation.EARLIER:
        return "But the treated already moved apart from the controls before treatment."
    if finding.perturbation is Perturbation.WITHIN:
        outcome = "reverses" if finding.size.significant_sign else "vanishes"
        return f"But within each {display_names.get_display_name(finding.left_out[0])} that {outcome}."
    if finding.perturbation is Perturbation.CHANGES:
        return "But both series wander, and their changes do not bear that out, so it may be chance."
    if finding.size.estimate is not None and finding.size.significant_sign == robustness.reported.size.significant_sign:
        return f"But its size rests on {_describe_excluded_data(finding, robustness, display_names)}."
    interval_caveat = ", so its interval cannot be trusted" if finding.size.estimate is None else ""
    return f"But this rests on {_describe_excluded_data(finding, robustness, display_names)}{interval_caveat}."


def explain_verdict(effect: Effect, record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the sentences that justify the effect's verdict, including its sensitivity to omitted variables."""
    robustness = effect.robustness
    formatter = EffectFormatter(effect, record, display_names)
    sentences = [_describe_plausible_range(formatter)] if effect.verdict is Verdict.INCONCLUSIVE else []
    report = make_estimator_report(record)
    if caveat := report.describe_overriding_caveat(effect):
        return " ".join([*sentences, caveat])
    estimator_sentences = report.describe_verdict(formatter)
    if not robustness:
        return " ".join([*sentences, *estimator_sentences])
    by_perturbation = {finding.perturbation: finding for finding in reversed(robustness.findings)}
    if robustness.decisive_finding and robustness.decisive_finding.perturbation is not Perturbation.EARLIER:
        sentences.append(_describe_adverse_finding(robustness.decisive_finding, robustness, formatter))
    elif not sentences and not robustness.decisive_finding:
        sentences.append(_describe_passed_analyses(robustness, by_perturbation, display_names))
    sentences += estimator_sentences
    unadjusted = by_perturbation.get(Perturbation.PREDICTORS)
    if unadjusted and unadjusted.size.estimate is not None:
        sentences.append(f"Without the other predictors it is {_format_finding_estimate(unadjusted, formatter)}.")
    if robustness.robustness_value is not None and not formatter.is_causal:
        sentences.append(
            "To erase it, an omitted variable must explain "
            f"{format_percent(robustness.robustness_value)} of what is left in "
            f"both {display_names.get_display_name(effect.name)} and {display_names.get_display_name(record.response)}."
        )
    return " ".join(sentences)


def _describe_plausible_range(formatter: EffectFormatter) -> str:
    """Return a sentence on the range of effects that the confidence intervals of an inconclusive result allow."""
    effect = formatter.effect
    estimates = [effect.to_reported_scale(contrast.size, formatter.record.log_base) for contrast in effect.contrasts]
    bounds = [bound for estimate in estimates for bound in (estimate.ci_low, estimate.ci_high) if bound is not None]
    if not bounds:
        return "The data allow sizes without limit, in either direction."
    low, high = (formatter.format_amount(bound, signed=True) for bound in (min(bounds), max(bounds)))
    noun_phrase = f"differences from “{effect.before}”" if effect.levels > 2 and not effect.interacting else "anything"
    return f"The data allow {noun_phrase} from {low} to {high}{formatter.y_unit}, and so also no difference."


def _describe_passed_analyses(
    robustness: Robustness, by_perturbation: dict[Perturbation, Finding], display_names: DisplayNames
) -> str:
    """Return sentences on the perturbations under which the conclusion holds."""
    passed_phrases = ["taking changes from period to period"] if Perturbation.CHANGES in by_perturbation else []
    if robustness.grouping:
        groups = (finding for finding in robustness.findings if finding.perturbation is Perturbation.GROUP)
        separation_clause = " that leaves a fit" if any(finding.separated for finding in groups) else ""
        passed_phrases.append(
            f"dropping any one {display_names.get_display_name(robustness.grouping)}{separation_clause}"
        )
    if row_finding := by_perturbation.get(Perturbation.ROWS):
        row_count_text = format_count(robustness.reported.n - row_finding.n, "row")
        opening = f"It survives {format_series(passed_phrases)}. " if passed_phrases else ""
        return f"{opening}To change the conclusion takes dropping {row_count_text}, picked for the purpose."
    if robustness.rows_searched > 0:
        rows_dropped = "row" if robustness.rows_searched == 1 else f"{robustness.rows_searched} rows"
        passed_phrases.append(f"dropping the most influential {rows_dropped}")
    return f"It survives {format_series(passed_phrases)}."


def _describe_adverse_finding(finding: Finding, robustness: Robustness, formatter: EffectFormatter) -> str:
    """Return sentences on the perturbation that changes the conclusion, and the estimate under it."""
    if finding.perturbation is Perturbation.WITHIN:
        name = formatter.display_names.get_display_name(finding.left_out[0])
        estimate_text = (
            f"{_format_finding_estimate(finding, formatter)} "
            f"({formatter.format_confidence_interval(_convert_to_display_units(finding, formatter), signed=True)})"
        )
        return (
            f"Within each {name} it is {estimate_text}. Unless {name} is itself an outcome, add it to the predictors."
        )
    if finding.perturbation is Perturbation.CHANGES:
        estimate_text = (
            "cannot be estimated"
            if finding.size.estimate is None
            else f"is {_format_finding_estimate(finding, formatter)}"
        )
        outcome = "the other way" if finding.size.significant_sign else "which cannot be told from zero"
        return (
            "Series that wander often go together by chance. "
            f"From one period to the next it {estimate_text}, {outcome}."
        )
    excluded_text = _describe_excluded_data(finding, robustness, formatter.display_names)
    if finding.size.estimate is None:
        return f"Without {excluded_text}, it cannot be estimated."
    outcome = "which differs clearly from zero" if finding.size.significant_sign else "which cannot be told from zero"
    return f"Without {excluded_text}, it is {_format_finding_estimate(finding, formatter)}, {outcome}."


def _describe_excluded_data(finding: Finding, robustness: Robustness, display_names: DisplayNames) -> str:
    """Return a phrase for the group or rows that `finding` excludes, naming them unless they are anonymous."""
    if finding.perturbation is Perturbation.GROUP:
        grouping = display_names.get_display_name(robustness.grouping or "")
        return f"one group of {grouping}" if finding.is_anonymous else f"one group ({grouping} = {finding.left_out[0]})"
    row_count = robustness.reported.n - finding.n
    row_phrase = "one row" if row_count == 1 else format_count(row_count, "row")
    if finding.is_anonymous:
        return row_phrase
    labels = collapse_duplicate_labels(finding.left_out)
    if row_count > _MAX_LISTED_ROWS:
        shown_count = _MAX_LISTED_ROWS - 1
        labels = [*collapse_duplicate_labels(finding.left_out[:shown_count]), f"{row_count - shown_count:,} more"]
    return f"{row_phrase} ({format_series(labels)})"


def _convert_to_display_units(finding: Finding, formatter: EffectFormatter) -> Estimate:
    """Return the finding's estimate in the units in which the report states the effect."""
    return formatter.effect.to_reported_scale(finding.size, formatter.record.log_base)


def _format_finding_estimate(finding: Finding, formatter: EffectFormatter) -> str:
    """Return the finding's signed estimate with its unit."""
    return (
        formatter.format_amount(_convert_to_display_units(finding, formatter).estimate, signed=True) + formatter.y_unit
    )
