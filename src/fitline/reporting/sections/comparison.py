"""The report section that compares regressions side by side."""

from collections.abc import Iterator, Mapping, Sequence

from fitline.config import project
from fitline.config.column_names import normalize_term
from fitline.errors import ConfigError, format_unknown_name
from fitline.reporting.coefficient_rows import SplineRow, get_coefficient_rows, group_rows_by_term
from fitline.reporting.contents import StepOutput
from fitline.reporting.document import AuthorOnly, Block, ItemList, Paragraph, Span, Table
from fitline.reporting.sections.tables import NOT_ESTIMABLE_TEXT
from fitline.reporting.text.answers import get_headline_effects
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import (
    format_fixed,
    format_joint_test,
    format_number,
    format_p_clause,
    format_percent,
    format_ratio_with_interval,
    format_series,
)
from fitline.reporting.text.prediction import format_rmse
from fitline.results.comparisons import Comparison, NestedTest
from fitline.results.effects import Shape
from fitline.results.estimates import SIGNIFICANCE_LEVEL
from fitline.results.naming import DisplayNames
from fitline.results.regression import Coefficient, RegressionRecord

_INCOMPARABILITY_REASONS = frozendict(
    {
        "rows": "were fitted to different rows",
        "response": "have different outcomes or scales of y",
        "weights": "have different weights, trials or exposures",
        "family": "are of different families",
    }
)
_CRITERION_NAMES = frozendict(
    {"aic": "AIC", "bic": "BIC", "loo_rmse": "leave-one-out error", "test_rmse": "error on new rows"}
)
_STAR_THRESHOLDS = (0.05, 0.01, 0.001)
_MAX_NESTED_TESTS = 3
_MIN_AIC_DIFFERENCE = 2  # the AIC penalty of one parameter


def describe_comparison(
    comparison: Comparison, records: Mapping[str, RegressionRecord], display_names: DisplayNames, brief: bool = False
) -> str:
    """Return the answer of a comparison: what each nested model adds, or else the shared effect, and the ranking."""
    adjacent_tests = _select_adjacent_tests(comparison, records)
    if not adjacent_tests:
        return " ".join(
            [*_describe_shared_effect(records, display_names, brief), _describe_model_ranking(comparison, records)]
        )
    sentences = [
        _describe_nested_test(test, records, display_names, brief) for test in adjacent_tests[:_MAX_NESTED_TESTS]
    ]
    return " ".join(sentences if len(records) == 2 else [*sentences, _describe_model_ranking(comparison, records)])


def _select_adjacent_tests(comparison: Comparison, records: Mapping[str, RegressionRecord]) -> list[NestedTest]:
    """Return the tests of nested pairs of models that have no third model nested between them."""
    nested_pairs = {(nested.smaller, nested.larger) for nested in comparison.nested}
    return [
        test
        for test in comparison.nested
        if not any({(test.smaller, middle), (middle, test.larger)} <= nested_pairs for middle in records)
    ]


def _describe_shared_effect(
    records: Mapping[str, RegressionRecord], display_names: DisplayNames, brief: bool
) -> Iterator[str]:
    """Yield a sentence with each model's estimate, if all models estimate the same contrast on the same outcome."""
    formatters = {
        name: EffectFormatter(effect, record, display_names, brief)
        for name, record in records.items()
        for effect in get_headline_effects(record)[:1]
        if effect.size.interval_width and effect.levels <= 2 and effect.shape not in (Shape.INTERACTION, Shape.EVENT)
    }
    questions = {(formatter.format_contrast(formatter.effect), formatter.y_name) for formatter in formatters.values()}
    if len(formatters) == len(records) and len(questions) == 1:
        change, y_name = questions.pop()
        estimates = [f"{formatter.format_signed_estimate()} in {name}" for name, formatter in formatters.items()]
        yield f"For {change}, the difference in {y_name} is {format_series(estimates, len(estimates))}."


def _describe_nested_test(
    nested: NestedTest, records: Mapping[str, RegressionRecord], display_names: DisplayNames, brief: bool
) -> str:
    """Return a sentence on whether the larger model's added terms improve the fit, and by how much."""
    smaller = records[nested.smaller]
    larger = records[nested.larger]
    p_value = nested.test.p_value if nested.test and nested.p_value is None else nested.p_value
    assert p_value is not None
    evidence = format_p_clause(p_value) + (", classical" if nested.p_value is None else "")
    opening = f"Adding {format_series([display_names.get_display_name(term) for term in nested.added], 4)}"
    opening += f" to {nested.smaller}" if len(records) > 2 else ""
    text = (
        f"{opening} {'improves' if p_value < SIGNIFICANCE_LEVEL else 'does not clearly improve'} the fit ({evidence})"
    )
    changes = []
    if (
        smaller.r_squared is not None
        and larger.r_squared is not None
        and smaller.r_squared_centred == larger.r_squared_centred
    ):
        changes.append(
            f"the {'deviance' if larger.likelihood else 'variation'} accounted for goes from "
            f"{format_percent(smaller.r_squared)} to {format_percent(larger.r_squared)}"
        )
    if changes and not brief and smaller.loo_rmse and larger.loo_rmse and not larger.rows_of_leverage_one:
        before, after = (format_rmse(error, larger) for error in (smaller.loo_rmse, larger.loo_rmse))
        changes.append(f"a row left out of the fit is typically missed by {after} instead of {before}")
    return f"{text}: {', and '.join(changes)}." if changes else f"{text}."


def _describe_model_ranking(comparison: Comparison, records: Mapping[str, RegressionRecord]) -> str:
    """Return a sentence on which model is best by each criterion, or on why the models cannot be ranked."""
    if comparison.obstacles:
        reasons = format_series([_INCOMPARABILITY_REASONS[obstacle] for obstacle in comparison.obstacles])
        return (
            f"These models are not ranked: they {reasons}, so their R², AIC and errors do not measure the same thing."
        )
    criteria_by_winner: dict[str, list[str]] = {}
    for criterion, name in comparison.best.items():
        criteria_by_winner.setdefault(name, []).append(_CRITERION_NAMES[criterion])
    if not criteria_by_winner:
        return (
            "These models are not ranked, since a fit that is exact, penalised or weighted for sampling has no AIC or "
            "BIC. The same `validate` on each ranks them."
        )
    text = "; ".join(
        f"{name} has the lowest {format_series(criteria)}" for name, criteria in criteria_by_winner.items()
    )
    aic_values = sorted(record.aic for record in records.values() if record.aic is not None)
    tie_note = (
        " The two lowest AICs are within 2, which is no real lead."
        if "aic" in comparison.best and aic_values[1] - aic_values[0] < _MIN_AIC_DIFFERENCE
        else ""
    )
    return f"Of these models, {text}.{tie_note}"


def make_comparison_section(
    spec: project.ComparisonConfig,
    output: StepOutput[Comparison],
    records: Mapping[str, RegressionRecord],
    display_names: DisplayNames,
    notes: Sequence[Block],
) -> Iterator[Block]:
    """Yield the answer, the author's `notes` and the side-by-side regression table."""
    yield Paragraph(describe_comparison(output.result, records, display_names))
    yield from notes
    yield make_regression_table(records, display_names, spec.keep, spec.stars)
    stars_note = " One, two and three stars mark p below 0.05, 0.01 and 0.001." if spec.stars else ""
    file_links: list[Span] = [
        output.make_file_link("coefficients.csv"),
        ", ",
        output.make_file_link("comparison.tex", "LaTeX"),
    ]
    yield Paragraph([f"Standard errors are in brackets.{stars_note}", AuthorOnly([" ", *file_links, "."])])


def make_comparison_details(output: StepOutput[Comparison], records: Mapping[str, RegressionRecord]) -> Iterator[Block]:
    """Yield the table of model selection criteria, the nested-model tests and the coefficient figure."""
    rows = {
        "Adjusted R²": [format_fixed(record.adj_r_squared, 3) for record in records.values()],
        "AIC": [format_fixed(record.aic, 1) for record in records.values()],
        "BIC": [format_fixed(record.bic, 1) for record in records.values()],
        "Leave-one-out RMSE": [
            format_number(record.loo_rmse and record.loo_rmse * record.rate_unit) for record in records.values()
        ],
    }
    if any(record.validation for record in records.values()):
        rows["RMSE on new rows"] = [
            format_number(record.validation.test_rmse if record.validation else None) for record in records.values()
        ]
    yield Table(["", *records], [[title, *cells] for title, cells in rows.items()])
    yield Paragraph(f"For AIC, BIC and the errors, lower is better. {_describe_model_ranking(output.result, records)}")
    sentences = [
        f"{nested.larger} adds terms to {nested.smaller}: "
        + (
            f"by the classical test, {format_joint_test(nested.test)}."
            if nested.test
            else f"by Wald's test, {format_p_clause(nested.p_value)}."
        )
        for nested in output.result.nested
    ]
    yield (
        ItemList(sentences)
        if sentences
        else Paragraph("No model's terms are part of another's on the same rows and y, so there is no F test.")
    )
    yield from output.get_images("comparison")


def make_regression_table(
    records: Mapping[str, RegressionRecord], display_names: DisplayNames, keep: Sequence[str] | None, stars: bool
) -> Table:
    """Return a journal-style table with a column per model: estimates, standard errors and fit statistics.

    `keep` selects the terms (all if None), and `stars` adds significance stars.
    """

    def format_estimate_cell(row: Coefficient | None) -> str:
        if row is None or not row.estimable:
            return "" if row is None else NOT_ESTIMABLE_TEXT
        star_count = sum(row.p_value < level for level in _STAR_THRESHOLDS) if stars and row.p_value is not None else 0
        return (row.estimate_text if isinstance(row, SplineRow) else format_number(row.estimate)) + "*" * star_count

    def format_std_error_cell(row: Coefficient | None) -> str:
        if isinstance(row, SplineRow) and row.test:
            return f"({format_p_clause(row.p_value)})"
        return f"({format_number(row.std_error, 3)})" if row and row.estimable and row.std_error is not None else ""

    record_list = list(records.values())
    rows = []
    rows_by_name = [{normalize_term(row.term): row for row in get_coefficient_rows(record)} for record in record_list]
    for term in _select_coefficient_names(record_list, keep):
        coefficients = [model_rows.get(normalize_term(term)) for model_rows in rows_by_name]
        rows += [
            [display_names.get_display_name(term), *map(format_estimate_cell, coefficients)],
            ["", *map(format_std_error_cell, coefficients)],
        ]
        ratios = [
            f"{record.family_traits.ratio_name} {format_ratio_with_interval(row.ratio)}"
            if _has_ratio(row, record) and row
            else ""
            for row, record in zip(coefficients, record_list, strict=True)
        ]
        rows += [["", *ratios]] if any(ratios) else []
    footer = _make_table_footer(record_list, display_names)
    rows += [[title, *cells] for title, cells in footer.items()]
    return Table(["", *records], rows, "l" + "c" * len(record_list), len(footer))


def _make_table_footer(record_list: Sequence[RegressionRecord], display_names: DisplayNames) -> dict[str, list[str]]:
    """Return the regression table's footer rows (outcome, n, R² and errors) by title, with a cell per model."""
    footer = {
        "Outcome": [display_names.get_display_name(record.response) for record in record_list],
        "n": [f"{record.n:,}" for record in record_list],
        "R²": [
            format_fixed(record.r_squared, 3) + ("" if record.r_squared_centred else " (uncentred)")
            for record in record_list
        ],
        "Errors": list(map(_format_errors_cell, record_list)),
    }
    if not all(record.capabilities.is_ordinary_least_squares for record in record_list):
        footer = {"Model": [_format_model_cell(record, display_names) for record in record_list], **footer}
    return footer


def _has_ratio(row: Coefficient | None, record: RegressionRecord) -> bool:
    """Return whether `row` has an exponentiated estimate, such as an odds ratio."""
    return bool(record.family_traits.ratio_name and row and row.estimable and row.ratio.estimate is not None)


def _format_model_cell(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the "Model" cell of the regression table: the model's name and any absorbed fixed effects."""
    model_name = make_estimator_report(record).model_name
    if not record.absorbed:
        return model_name
    absorbed = f"{format_series([display_names.get_display_name(name) for name in record.absorbed])} absorbed"
    return f"{model_name}, {absorbed}" if record.likelihood else absorbed


def _format_errors_cell(record: RegressionRecord) -> str:
    """Return the "Errors" cell of the regression table: the cluster count or the type of standard errors."""
    if record.clusters:
        return f"{record.clusters:,} clusters"
    if record.errors == "entity":
        return "clustered"
    return record.errors if record.capabilities.has_standard_errors else "none"


def _select_coefficient_names(records: Sequence[RegressionRecord], keep: Sequence[str] | None) -> list[str]:
    """Return the distinct coefficient names that `keep` selects, or all if it is empty.

    A term's name selects all its coefficients, and an unknown name raises ConfigError.
    """
    names_by_key: dict[str, list[str]] = {}
    for record in records:
        for term, rows in zip(record.terms, group_rows_by_term(record), strict=True):
            names_by_key.setdefault(normalize_term(":".join(term)), []).extend(row.term for row in rows)
        for row in get_coefficient_rows(record):
            names_by_key.setdefault(normalize_term(row.term), [row.term])
    all_names = [row.term for record in records for row in get_coefficient_rows(record)]
    for name in keep or []:
        if normalize_term(name) not in names_by_key:
            raise ConfigError(format_unknown_name("term", name, dict.fromkeys(all_names)), ("keep",))
    selected_names = (
        [name for requested in keep for name in names_by_key[normalize_term(requested)]] if keep else all_names
    )
    return list({normalize_term(name): name for name in selected_names}.values())
