"""The main section of a regression, followed by its details. To add a part, list its function in SECTION_BUILDERS."""

from collections.abc import Iterator

from fitline.reporting.coefficient_rows import get_coefficient_rows
from fitline.reporting.document import (
    AuthorOnly,
    Block,
    Code,
    Details,
    ItemList,
    Notice,
    Paragraph,
    Span,
    Strong,
    parse_code_spans,
)
from fitline.reporting.sections import tables
from fitline.reporting.sections.context import RegressionContext
from fitline.reporting.sections.details import make_regression_details
from fitline.reporting.text import answers, cautions, descent, robustness
from fitline.reporting.text.answers import describe_largest_residuals, describe_unfitted_groups
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import describe_covariance_choice, format_fixed, format_percent, format_series
from fitline.results.checks import ConvergenceStatus
from fitline.results.effects import Shape
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord

_MAX_COEFFICIENT_ROWS = 12


def make_regression_section(context: RegressionContext) -> Iterator[Block]:
    """Yield all blocks of a regression's section. The last is its `Details` block."""
    for make_blocks in SECTION_BUILDERS:
        yield from make_blocks(context, context.output.result, context.display_names)


def _make_answer_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the headline answer, the author's notes and the leading figure."""
    text: list[Span | AuthorOnly] = [answers.format_answer(record, display_names)]
    effects = answers.get_headline_effects(record)
    if effects and not record.focus_was_named and record.effects_in_all > 1:
        default_focus = (
            "the interaction"
            if effects[0].shape is Shape.INTERACTION
            else display_names.get_display_name(effects[0].name)
        )
        text.append(AuthorOnly([f" To ask about something other than {default_focus}, set ", Code("focus"), "."]))
    yield Paragraph(text)
    yield from context.notes
    yield from context.output.get_images(context.leading_figure)
    if context.leading_figure == "fit" and (extremes := describe_largest_residuals(record)):
        yield Paragraph(extremes)


def _make_verdict_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield each headline effect's robustness verdict, and the sensitivity figure if a finding is adverse."""
    assessed_effects = [
        effect for effect in answers.get_headline_effects(record) if effect.verdict and not record.groups
    ]
    for effect in assessed_effects:
        assert effect.verdict
        verdict = robustness.VERDICT_NAMES[effect.verdict]
        is_one_of_many_contrasts = effect.levels > 2 and effect.robustness
        qualifiers = (
            [f"the largest clear difference in {display_names.get_display_name(effect.name)}"]
            if is_one_of_many_contrasts
            else []
        )
        qualifiers = qualifiers or (
            [display_names.get_display_name(effect.name)] if len(record.focus_effects) > 1 else []
        )
        title = ", for ".join([verdict, *qualifiers]) + "."
        yield Paragraph([Strong(title), " ", robustness.explain_verdict(effect, record, display_names)])
    if context.shows_robustness:
        yield from context.output.get_images("robustness")


def _make_assumption_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield a paragraph on the estimator's own assumptions, if it has any."""
    if text := " ".join(make_estimator_report(record).describe_assumptions(display_names)):
        yield Paragraph(text)


def _make_coefficient_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the brief table of coefficients (or of compared descents), and a note on the sample, fit and CSV files."""
    notes = []
    if record.compared_descents:
        yield tables.make_descent_table([record.descent, *record.compared_descents], brief=True)
    elif rows := tables.select_leading_coefficients(record, _MAX_COEFFICIENT_ROWS):
        yield tables.make_brief_coefficient_table(rows, record, display_names)
        if record.capabilities.has_standard_errors:
            notes.append(describe_covariance_choice(record, display_names))
        if len(rows) < (total_row_count := len(get_coefficient_rows(record))):
            notes.append(f"{len(rows)} of {total_row_count:,} coefficients shown")
        if record.family_traits.ratio_name:
            notes.append(_describe_ratio_baseline(record))
        if record.knots and record.capabilities.has_standard_errors:
            notes.append("a spline's row tests all its coefficients")
    notes[:0] = _describe_fit_statistics(record, display_names)
    if dropped := [f"{rows:,} {reason}" for reason, rows in record.rows_dropped_by_reason.items()]:
        notes.append(f"left out: {format_series(dropped, 4)}")
    csv_names = _get_csv_names(record)
    links = [span for name in csv_names for span in (", ", context.output.make_file_link(f"{name}.csv", name))][1:]
    notes_text = "; ".join(["", *notes])
    yield Paragraph(
        [
            f"{answers.format_sample_size(record)} of ",
            Code(context.spec.dataset),
            *parse_code_spans(notes_text),
            ".",
            AuthorOnly([" CSV: ", *links, "."]),
        ]
    )


def _get_csv_names(record: RegressionRecord) -> list[str]:
    """Return the stems of the CSV files that the section links to."""
    csv_names = [
        "coefficients",
        "effects",
        *(["tests"] if record.tests else []),
        *(["groups"] if record.groups else []),
    ]
    csv_names += make_estimator_report(record).csv_names
    csv_names += ["robustness"] if any(effect.robustness for effect in record.focus_effects) else []
    return csv_names


def _describe_ratio_baseline(record: RegressionRecord) -> str:
    """Return the note on what the odds or rate ratios in the coefficient table compare."""
    text = "a ratio is for one unit of its term, or against the reference level"
    if any(len(term) > 1 for term in record.terms):
        text += ", with whatever it interacts with at zero or at its reference"
    return text


def _describe_fit_statistics(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield phrases for the absorbed effects, and for R², within R², or deviance explained and AUC."""
    if record.absorbed:
        factors = [f"{display_names.get_display_name(name)} ({levels:,})" for name, levels in record.absorbed.items()]
        yield f"absorbed: {format_series(factors)}"
    if record.likelihood:
        if record.residual_df:
            yield f"{format_percent(record.r_squared or 0)} of the deviance explained"
        if record.likelihood.auc is not None:
            yield f"AUC {format_fixed(record.likelihood.auc, 3)}"
    elif record.absorbed and record.capabilities.has_r_squared:
        yield f"within R² {format_fixed(record.within_r_squared, 3)}"
    elif record.r_squared is not None:
        yield f"R² {format_fixed(record.r_squared, 3)}" + ("" if record.r_squared_centred else " (uncentred)")


def _make_prediction_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the brief table of predictions and a link to the full file, if there are predictions."""
    if predictions := record.predictions:
        yield tables.make_prediction_table(predictions, record, display_names, brief=True)
        shown_count = min(predictions.rows, tables.MAX_BRIEF_PREDICTIONS)
        link = context.output.make_file_link("predictions.csv", "predictions")
        is_truncated = shown_count < predictions.rows
        yield Paragraph(
            [f"The first {shown_count} of {predictions.rows:,} ", link, "."]
            if is_truncated
            else AuthorOnly(["CSV: ", link, "."])
        )


def _make_caution_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the list of urgent cautions, then the status of the cross-check and, if that passed, of descent."""
    special_cases = cautions.describe_special_cases(record, display_names)
    urgent_cautions = (
        [] if record.compared_descents else list(cautions.make_diagnostic_cautions(record, display_names, urgent=True))
    )
    unfitted_notes = describe_unfitted_groups(record.groups, record) if record.groups else []
    items = [*map(parse_code_spans, [*unfitted_notes, *special_cases]), *(caution.text for caution in urgent_cautions)]
    if items:
        yield ItemList(items)
    if not record.check.passed:
        yield Notice(descent.format_verification_result(record))
        yield tables.make_cross_check_table(record.check)
        return
    run = record.descent
    line = (
        f"Descent {'converged' if run.status is ConvergenceStatus.CONVERGED else descent.describe_convergence(run)}; "
        "the cross-check passed"
    )
    if record.diagnostics and not any(result.concern for result in record.diagnostics.values()):
        line += "; the diagnostics found nothing" + (
            ", though rows are few" if record.residual_df < cautions.SMALL_SAMPLE_DF else ""
        )
    yield Paragraph(f"{line}.")


def _make_details_block(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the single block that contains the regression's details page."""
    yield Details(
        context.title, f"{context.output.directory}/details.md", context.anchor, list(make_regression_details(context))
    )


SECTION_BUILDERS = [
    _make_answer_blocks,
    _make_verdict_blocks,
    _make_assumption_blocks,
    _make_prediction_blocks,
    _make_coefficient_blocks,
    _make_caution_blocks,
    _make_details_block,
]
