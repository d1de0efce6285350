"""The details page of a regression. To add a part, list its function in SECTION_BUILDERS."""

from collections.abc import Iterator

from fitline.reporting.document import (
    Block,
    Code,
    Collapsible,
    Heading,
    Image,
    ItemList,
    Paragraph,
    Table,
    Verbatim,
    parse_code_spans,
)
from fitline.reporting.sections import tables
from fitline.reporting.sections.context import RegressionContext
from fitline.reporting.text import answers, cautions, descent, prediction
from fitline.reporting.text.answers import describe_largest_residuals
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import describe_covariance_choice, format_joint_test, format_number, format_series
from fitline.results.checks import Assumption
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord

_MAX_EXPANDED_ROWS = 25
_MAX_LISTED_KNOTS = 12  # model.json lists all knots.
_AIC_NOTE = "Its AIC and BIC are a little lower than those above, which count sigma as a parameter, as R does."


def make_regression_details(context: RegressionContext) -> Iterator[Block]:
    """Yield all blocks of a regression's details page."""
    for make_blocks in SECTION_BUILDERS:
        yield from make_blocks(context, context.output.result, context.display_names)


def _get_remaining_images(context: RegressionContext, figure_group: str) -> list[Image]:
    """Return the images of `figure_group`, or [] if the main section already shows them."""
    is_in_main_section = figure_group == context.leading_figure or (
        figure_group == "robustness" and context.shows_robustness
    )
    return [] if is_in_main_section else context.output.get_images(figure_group)


def _make_model_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the rows used and dropped, the fitted equation, and the fit figure unless it is already shown."""
    dropped = [f"{rows:,} {reason}" for reason, rows in record.rows_dropped_by_reason.items()]
    dropped_note = f" Left out: {format_series(dropped, 20)}." if dropped else ""
    rows = f" was fitted to {answers.format_sample_size(record)} of "
    yield Paragraph(
        ["Regression ", Code(context.name), rows, Code(context.spec.dataset), *parse_code_spans("." + dropped_note)]
    )
    if equation := answers.format_equation(record, display_names):
        yield Verbatim(equation, wrap=True)
    yield from _get_remaining_images(context, "fit")
    if context.leading_figure != "fit" and (extremes := describe_largest_residuals(record)):
        yield Paragraph(extremes)


def _make_effect_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield a sentence per effect, and the figure and table of the sensitivity analyses."""
    if record.is_degenerate:
        return
    yield Heading(3, "Effects")
    yield ItemList([EffectFormatter(effect, record, display_names).describe() for effect in record.effects])
    if record.effects_in_all > len(record.effects):
        yield Paragraph(f"The model has {record.effects_in_all:,} in all. Those with the most evidence are shown.")
    yield from _get_remaining_images(context, "robustness")
    if any(effect.robustness for effect in record.focus_effects):
        yield _collapse_long_table("The estimate in each variant", tables.make_robustness_table(record, display_names))
        scale = "as a rate for one unit of exposure" if record.exposure else "on the scale of y as written"
        yield Paragraph([f"These are for one unit, {scale}. ", context.output.make_file_link("robustness.csv")])


def _make_decomposition_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the table that decomposes the change in y between two rows by term, if one was requested."""
    if record.explanation:
        yield Heading(3, "The change between two rows")
        yield _collapse_long_table(
            "The change by term", tables.make_decomposition_table(record.explanation, display_names)
        )


def _make_validation_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the leave-one-out error and any validation results, if the estimator supports prediction."""
    if not record.capabilities.supports_prediction:
        return
    yield Heading(3, "Does it predict?")
    yield Paragraph(parse_code_spans(prediction.describe_leave_one_out_error(record)))
    if record.validation and context.spec.validation:
        yield Paragraph(parse_code_spans(prediction.describe_validation(record, context.spec.validation)))
        yield tables.make_validation_table(record.validation, record.rate_unit)
    yield from _get_remaining_images(context, "validation")


def _collapse_long_table(title: str, table: Table) -> Block:
    """Return `table`, wrapped in a collapsible block under `title` if it has many rows."""
    return (
        Collapsible(f"{title} ({len(table.rows):,} rows)", [table]) if len(table.rows) > _MAX_EXPANDED_ROWS else table
    )


def _make_coefficient_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the full coefficient table, its notes, the goodness-of-fit table and the coefficient figures."""
    yield Heading(3, "Coefficients")
    yield _collapse_long_table("All coefficients", tables.make_coefficient_table(record, display_names))
    yield Paragraph(
        [
            " ".join([*_describe_coefficient_table(record, display_names), ""]),
            context.output.make_file_link("coefficients.csv"),
        ]
    )
    yield tables.make_goodness_of_fit_table(record)
    yield from _get_remaining_images(context, "penalty")
    yield from context.output.get_images("coefficients")


def _describe_coefficient_table(record: RegressionRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield the coefficient table's notes: standard errors, weights, reference levels, knots and joint tests."""
    if note := make_estimator_report(record).coefficient_note:
        yield note
    else:
        clusters = f" There are {record.clusters:,} clusters." if record.clusters else ""
        yield f"These are {describe_covariance_choice(record, display_names)}.{clusters}"
    if record.weights:
        yield f"Rows are weighted by {display_names.get_display_name(record.weights)}."
    if record.sampling_weights:
        yield (
            "The fit and its effects have the sampling weights "
            f"{display_names.get_display_name(record.sampling_weights)}."
        )
    if record.frequency:
        yield f"Each row counts {display_names.get_display_name(record.frequency)} times."
    if record.logged_response:
        yield f"Typical {display_names.get_display_name(record.logged_response)} means its geometric mean."
    if record.dated_columns:
        yield (
            f"A date, such as {display_names.get_display_name(record.dated_columns[0])}, "
            "counts in days since 1970-01-01."
        )
    if Assumption.COLLINEARITY in record.diagnostics and any(
        inflation.generalised != inflation.per_column for inflation in record.inflation.values()
    ):
        yield "The columns of a category or a spline share one generalised VIF, which grows with their number."
    for category in record.categories:
        if category.reference is not None:
            yield f"The reference level of {display_names.get_display_name(category.name)} is {category.reference}."
    for name, knots in record.knots.items():
        interior_knots = format_series([format_number(knot, 6) for knot in knots[1:-1]], _MAX_LISTED_KNOTS)
        yield (
            f"The knots of {display_names.get_display_name(name)} are its "
            f"extremes{f', and {interior_knots}' if interior_knots else ''}."
        )
    if record.knots:
        yield "A spline has one row here, and a row for each column of its basis in the CSV."
    for variables in record.terms:
        term = ":".join(variables)
        if (test := record.joint_tests.get(term)) and test.df > 1 and not record.has_spline(variables):
            yield (
                f"Test that all coefficients of {display_names.get_display_name(term)} are zero: "
                f"{format_joint_test(test)}."
            )


def _make_prediction_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the table of predictions for new rows, after notes on how to read its intervals."""
    predictions = record.predictions
    if not predictions:
        return
    yield Heading(3, "Predictions")
    text = "An interval is for the mean of such rows" + ("." if record.likelihood else ", or for a single new one.")
    heteroskedasticity = record.diagnostics.get(Assumption.SPREAD)
    if heteroskedasticity and heteroskedasticity.concern:
        text += " The latter takes the spread of the residuals to be even, which here it is not."
    if record.logged_response:
        text += (
            f" In the units of {display_names.get_display_name(record.logged_response)} "
            "they are for its geometric mean and for one row."
        )
    if record.weights:
        text += f" A prediction interval needs the new row's {display_names.get_display_name(record.weights)}."
    if predictions.rows > len(predictions.first):
        counts = {
            "extrapolate": predictions.extrapolated,
            "are refused": predictions.refused,
            "lack an input": predictions.incomplete,
        }
        flagged = format_series([f"{rows:,} {problem}" for problem, rows in counts.items() if rows])
        text += f" These are the first of {predictions.rows:,} in predictions.csv"
        text += f", of which {flagged}." if flagged else "."
    yield Paragraph([f"{text} ", context.output.make_file_link("predictions.csv")])
    yield tables.make_prediction_table(predictions, record, display_names)


def _make_diagnostic_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the cautions, figure and table of the residual diagnostics."""
    if not record.diagnostics:
        return
    yield Heading(3, "Do the assumptions hold?")
    concerns = [
        caution.text
        for urgent in (True, False)
        for caution in cautions.make_diagnostic_cautions(record, display_names, urgent)
    ]
    low_power_note = (
        " With so few rows, the tests could miss a real problem."
        if record.residual_df < cautions.SMALL_SAMPLE_DF
        else ""
    )
    yield (
        ItemList(concerns)
        if concerns
        else Paragraph(f"No test found a problem that matters, and that the answer does not allow for.{low_power_note}")
    )
    yield from context.output.get_images("assumptions")
    threshold_note = Paragraph(
        "A caution needs p below 0.01, where there is a p, and also a departure large enough to matter."
    )
    yield from (tables.make_diagnostics_table(record), threshold_note)


def _make_descent_blocks(
    context: RegressionContext, record: RegressionRecord, display_names: DisplayNames
) -> Iterator[Block]:
    """Yield the convergence of gradient descent, the cross-check's results and the statsmodels summary."""
    yield Heading(3, "Descent and the cross-check")
    yield Paragraph(parse_code_spans(descent.describe_descent(record)))
    solver_table = tables.make_solver_table(record, display_names)
    if solver_table.rows:
        yield _collapse_long_table("Descent beside the direct fit", solver_table)
    yield from context.output.get_images("descent")
    if record.compared_descents:
        yield Paragraph("The same regression with other rates and methods:")
        yield tables.make_descent_table([record.descent, *record.compared_descents])
        yield from _get_remaining_images(context, "compared descents")
    yield Paragraph(descent.format_verification_result(record))
    yield Collapsible("What was compared", [tables.make_cross_check_table(record.check)])
    # Without noise, or without a slope, statsmodels prints NaN for what does not exist.
    if not record.perfect and not {"nan", "inf", "-inf"} & set(context.output.statsmodels_summary.split()):
        notes = [Paragraph(_AIC_NOTE)] if record.sigma and record.aic is not None else []
        yield Collapsible("statsmodels' own summary", [Verbatim(context.output.statsmodels_summary), *notes])


SECTION_BUILDERS = [
    _make_model_blocks,
    _make_effect_blocks,
    _make_coefficient_blocks,
    _make_prediction_blocks,
    _make_decomposition_blocks,
    _make_validation_blocks,
    _make_diagnostic_blocks,
    _make_descent_blocks,
]
