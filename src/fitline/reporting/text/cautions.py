"""Cautions about a fit: degenerate cases, violated assumptions and their remedies."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fitline.config.formula.syntax import DEFAULT_SPLINE_DF
from fitline.errors import format_count
from fitline.reporting.document import AuthorOnly, Text, parse_code_spans
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import format_fixed, format_number, format_p_clause, format_series
from fitline.results.checks import HIGH_VIF, Assumption, Diagnostic, Tails
from fitline.results.designs import format_adoption_date_hint
from fitline.results.effects import Shape
from fitline.results.naming import DisplayNames
from fitline.results.regression import CovarianceReason, RegressionRecord

_NEAR_SEPARATION_THRESHOLD = 0.9  # fraction of the deviance explained
SMALL_SAMPLE_DF = 30  # Below this residual df, tests have little power and normality matters.
_LARGE_SAMPLE_DF = 100  # Above this residual df, only prediction intervals need normality.
_MIN_RELIABLE_CLUSTERS = 20
_MAX_NAMED_ROWS = 3
_AUTOCORRELATION_ROBUST_ERRORS = {"cluster", "entity", "serial", "Newey-West"}


class Caution(NamedTuple):
    """A problem with the fit, and the config change that would address it."""

    finding: str
    advice: str  # shown only to the author, who can change the config

    @property
    def text(self) -> Text:
        return [*parse_code_spans(self.finding), AuthorOnly(parse_code_spans(f": {self.advice}")), "."]


def describe_special_cases(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield cautions on rank deficiency, dropped levels, staggered adoption, separation, exact fits and leverage 1.

    The estimator's own cautions and a note on missing standard errors are included.
    """
    yield from _describe_rank_deficiency(record, display_names)
    yield from _describe_dropped_levels(record, display_names)
    yield from describe_staggered_adoption(record, display_names)
    yield from make_estimator_report(record).get_cautions()
    is_binary = record.family_traits.is_probability and not record.trials
    if is_binary and (record.r_squared or 0) > _NEAR_SEPARATION_THRESHOLD:
        yield "The terms nearly separate the yeses from the noes, so the coefficients and their errors mean little."
    if record.perfect and record.residual_df:
        yield "Every residual is zero to rounding, so there is no noise to test anything against, and no p-value."
    if record.rows_of_leverage_one and record.residual_df and not record.absorbed:
        yield _describe_unit_leverage_rows(record)
    has_missing_std_error = any(row.estimate is not None and row.std_error is None for row in record.coefficients)
    if has_missing_std_error and not record.perfect and record.capabilities.has_standard_errors:
        yield (
            "A blank standard error is one that the residuals cannot estimate, as for a level that is one "
            "cluster, or with few clusters in one of two dimensions."
        )


def _describe_unit_leverage_rows(record: RegressionRecord) -> str:
    """Return sentences on the rows of leverage 1, which the model fits exactly."""
    row_names = format_series(record.first_of_leverage_one[:_MAX_NAMED_ROWS])
    if record.rows_of_leverage_one > _MAX_NAMED_ROWS:
        row_names = f"among them {row_names}"
    labels = f" ({row_names})" if record.label else ""
    text = (
        f"The fit must pass through {format_count(record.rows_of_leverage_one, 'row')} "
        f"of leverage 1{labels}. Such a row decides a coefficient alone, "
        "has no Cook's distance, and is not in the leave-one-out error."
    )
    if record.errors in ("HC2", "HC3"):
        text += f" {record.errors} is undefined there, and uses the pooled variance."
    return text


def _describe_dropped_levels(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield a sentence on the levels that were dropped because their outcome is all zeros or all ones."""
    if record.levels_set_aside:
        levels = format_series(
            [
                f"{format_count(level_count, 'level')} of {display_names.get_display_name(name)}"
                for name, level_count in record.levels_set_aside.items()
            ]
        )
        y_name = display_names.get_display_name(record.response)
        outcome = "always a yes, or always a no" if record.family_traits.is_probability else "zero"
        yield f"Set aside: {levels}. There {y_name} is {outcome} throughout, which says nothing about any predictor."


def _describe_rank_deficiency(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield sentences on which terms have no estimable coefficient, and why."""

    def format_term_names(terms: Iterable[str]) -> str:
        return format_series([display_names.get_display_name(term) for term in terms])

    if record.dependent_terms and len(record.coefficients) > record.n and not record.capabilities.is_sparse_or_shrunk:
        aliased_names = format_term_names(record.dependent_terms)
        yield (
            "There are fewer rows than coefficients, "
            f"so {aliased_names} cannot be estimated. Use fewer terms or more rows."
        )
        return
    if record.zero_terms:
        yield (
            f"The fit is rank-deficient: no row has {format_term_names(record.zero_terms)}, "
            "so there is no coefficient for that."
        )
    collinear_terms = [term for term in record.dependent_terms if term not in record.zero_terms]
    for term in collinear_terms[:2]:
        related_terms = record.dependent_terms[term]
        cause = (
            f"an exact combination of {format_term_names(related_terms)}" if related_terms else "the same in every row"
        )
        if record.absorbed:
            cause = f"{cause} and the absorbed effects" if related_terms else "swallowed by the absorbed effects"
        outcome = "none of them has a coefficient of its own" if related_terms else "it has no coefficient"
        yield f"The fit is rank-deficient: {display_names.get_display_name(term)} is {cause}, so {outcome}."
    if collinear_terms[2:]:
        yield f"Likewise without a coefficient: {format_term_names(collinear_terms[2:])}."


def _make_underestimated_error_cautions(record: RegressionRecord) -> Iterator[Caution]:
    """Yield cautions that rows of leverage 1, or too few clusters, make the standard errors too small."""
    if (
        record.rows_of_leverage_one
        and not record.absorbed
        and record.errors in ("HC0", "HC1", "cluster")
        and not record.perfect
    ):
        yield Caution(
            "These robust errors take a row of leverage 1 to have no noise, so they are too small for the "
            "coefficients that it decides",
            "set `errors: HC3`, or leave such rows out with `filter`",
        )
    if record.clusters and record.clusters < _MIN_RELIABLE_CLUSTERS and not record.perfect:
        yield Caution(
            f"With only {record.clusters} clusters, the errors tend to be too small",
            "name them as the dataset's `entity`, and `errors: auto` corrects for that",
        )


def make_diagnostic_cautions(record: RegressionRecord, display_names: DisplayNames, urgent: bool) -> Iterator[Caution]:
    """Yield cautions for the problems that the standard errors do not account for.

    If `urgent`, yield those that the reader should act on, and otherwise the rest.
    """
    if urgent:
        yield from _make_underestimated_error_cautions(record)
    for assumption, diagnostic in record.diagnostics.items():
        if (
            diagnostic.concern
            and not is_handled_by_covariance(assumption, record)
            and _is_urgent(assumption, record) == urgent
        ):
            yield _CAUTION_BUILDERS[assumption](diagnostic, record, display_names)


def is_handled_by_covariance(assumption: Assumption, record: RegressionRecord) -> bool:
    """Return whether the fit's standard errors already account for a violation of `assumption`."""
    is_automatic = record.errors_reason is not CovarianceReason.NAMED
    if assumption in (Assumption.SPREAD, Assumption.DISPERSION):
        return is_automatic or record.errors != "classical"
    # With a time column, the automatic choice has tested along time, which may differ from the row order.
    return assumption is Assumption.INDEPENDENCE and bool(
        record.errors in _AUTOCORRELATION_ROBUST_ERRORS or (record.time and is_automatic)
    )


def _is_urgent(assumption: Assumption, record: RegressionRecord) -> bool:
    """Return whether a violation of `assumption` affects this regression's answer, and so belongs in the main
    section.
    """
    match assumption:
        case Assumption.NORMALITY:
            return record.residual_df < SMALL_SAMPLE_DF or bool(record.predictions)
        case Assumption.INFLUENCE:
            return not any(effect.robustness for effect in record.focus_effects)
        case Assumption.COLLINEARITY:
            insignificant_names = (
                effect.name
                for effect in record.focus_effects
                if effect.shape is Shape.SLOPE and not effect.size.significant_sign and not effect.others
            )
            return any(
                name in record.inflation and record.inflation[name].per_column > HIGH_VIF
                for name in insignificant_names
            )
    return True


def _format_diagnostic_evidence(diagnostic: Diagnostic) -> str:
    """Return the test's name with its p-value, or with its statistic if it has no p-value."""
    return (
        f"{diagnostic.test} {format_p_clause(diagnostic.p_value)}"
        if diagnostic.p_value is not None
        else f"{diagnostic.test} {format_number(diagnostic.statistic, 3)}"
    )


def _suggest_functional_form(record: RegressionRecord) -> str:
    """Return advice on modeling nonlinearity with a spline, an interaction or a logarithm."""
    linear_predictors = [
        effect.subject for effect in record.effects if effect.shape is Shape.SLOPE and effect.subject.isidentifier()
    ]
    if linear_predictors and len(record.terms) == 1:
        return f"try `x: spline({linear_predictors[0]}, {DEFAULT_SPLINE_DF})`"
    if linear_predictors:
        return (
            f"add an interaction, or make a number a curve, as in `spline({linear_predictors[0]}, {DEFAULT_SPLINE_DF})`"
        )
    spline_advice = (
        "give a spline more degrees of freedom"
        if record.knots
        else f"try a curve, as in `spline(x, {DEFAULT_SPLINE_DF})`"
    )
    return f"{spline_advice}, add an interaction, or take `log()` of x or y"


def _make_curvature_caution(diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames) -> Caution:
    advice = "set `family: logit`" if record.binary_response else _suggest_functional_form(record)
    return Caution(
        f"The residuals bend with the fitted values ({_format_diagnostic_evidence(diagnostic)}), "
        "so the model misses some of the shape",
        advice,
    )


def _make_heteroskedasticity_caution(
    diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames
) -> Caution:
    finding = f"The spread of the residuals varies with the predictors ({_format_diagnostic_evidence(diagnostic)})"
    return Caution(
        f"{finding}, so the standard errors may be off", f"set `errors: {'HC1' if record.absorbed else 'HC3'}`"
    )


def _make_overdispersion_caution(
    diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames
) -> Caution:
    finding = f"The counts vary {format_number(diagnostic.statistic, 2)} times as much as the model allows"
    return Caution(f"{finding}, so these errors are too small", "set `errors: HC3`")


def _make_calibration_caution(diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames) -> Caution:
    finding = f"Rows with like fitted values miss them alike ({_format_diagnostic_evidence(diagnostic)})"
    return Caution(f"{finding}, so the model misses some of the shape", _suggest_functional_form(record))


def _make_normality_caution(diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames) -> Caution:
    if record.binary_response:
        return Caution("As y is 0 or 1, the prediction intervals mean nothing", "set `family: logit`")
    affected = "prediction intervals" if record.residual_df > _LARGE_SAMPLE_DF else "p-values and intervals"
    advice = "check the rows at the extremes, and leave out any that are wrong with `filter`"
    if diagnostic.pattern is Tails.LIGHT:
        advice = "look for a missing term to add to `x`, or a y that is bounded"
    elif diagnostic.pattern is Tails.LONG_UPPER and record.positive_response and not record.logged_response:
        advice = f"try `y: log({record.response if record.response.isidentifier() else 'y'})`"
    finding = (
        f"Next to a normal curve, the residuals have {diagnostic.pattern} ({_format_diagnostic_evidence(diagnostic)})"
    )
    return Caution(f"{finding}, so {affected} are rough", advice)


def _make_autocorrelation_caution(
    diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames
) -> Caution:
    pattern = "resemble each other" if diagnostic.size > 0 else "alternate in sign"
    finding = f"Residuals of neighbouring rows {pattern} (Durbin-Watson {format_fixed(diagnostic.statistic, 2)})"
    if record.entity:
        return Caution(f"{finding}, which these errors ignore", f"set `errors: {{cluster: {record.entity}}}`")
    if record.time:
        return Caution(f"{finding}, which these errors ignore", "set `errors: newey_west`")
    return Caution(
        f"{finding}. If the rows are in order of time or of group, that misleads the errors",
        "set the dataset's `time`, or `errors: {cluster: COLUMN}`",
    )


def _make_influential_row_caution(
    diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames
) -> Caution:
    row = record.influential[0].label if record.label else "one row"
    return Caution(
        f"The fit leans heavily on {row} (Cook's distance {format_fixed(diagnostic.statistic, 2)})",
        "check that row in observations.csv, and see whether the answer holds with a `filter` that leaves it out",
    )


def _make_collinearity_caution(
    diagnostic: Diagnostic, record: RegressionRecord, display_names: DisplayNames
) -> Caution:
    inflated_terms = [
        display_names.get_display_name(term)
        for term, inflation in record.inflation.items()
        if inflation.per_column > HIGH_VIF
    ]
    is_structural = any(effect.shape in (Shape.CURVE, Shape.INTERACTION) for effect in record.effects)
    advice = (
        "that is usual for powers and interactions; otherwise drop one from `x`"
        if is_structural
        else "drop one from `x`"
    )
    advice += ", or set `penalty: ridge`" if record.capabilities.is_ordinary_least_squares else ""
    return Caution(
        f"The other terms nearly determine {format_series(inflated_terms)} "
        f"(VIF up to {format_number(diagnostic.statistic, 3)}), which widens "
        "those intervals but does not hurt predictions",
        advice,
    )


_CAUTION_BUILDERS = frozendict(
    {
        Assumption.CURVATURE: _make_curvature_caution,
        Assumption.SPREAD: _make_heteroskedasticity_caution,
        Assumption.NORMALITY: _make_normality_caution,
        Assumption.INDEPENDENCE: _make_autocorrelation_caution,
        Assumption.INFLUENCE: _make_influential_row_caution,
        Assumption.COLLINEARITY: _make_collinearity_caution,
        Assumption.CALIBRATION: _make_calibration_caution,
        Assumption.DISPERSION: _make_overdispersion_caution,
    }
)


def describe_staggered_adoption(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield a caution if two-way fixed effects are used with treatment that starts at different times."""
    if staggered := record.staggered:
        config_snippet = format_adoption_date_hint(staggered.treatment, staggered.time, staggered.entity)
        yield (
            f"Entities start {display_names.get_display_name(staggered.treatment)} "
            f"at {staggered.dates} different times, so two-way "
            "effects use those already treated as controls. If the effect changes with time, that biases it, and can "
            "reverse its sign. Give the dataset its `entity`, "
            f"its `time` and {config_snippet}, and set `event: adopted` in "
            f"place of {display_names.get_display_name(staggered.treatment)} and the two effects."
        )
