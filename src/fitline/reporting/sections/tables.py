"""The tables in a regression's section."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fitline.config.descent import METHOD_NAMES
from fitline.reporting.coefficient_rows import SplineRow, get_coefficient_rows, group_rows_by_term
from fitline.reporting.document import Table
from fitline.reporting.text.answers import get_headline_effects
from fitline.reporting.text.cautions import is_handled_by_covariance
from fitline.reporting.text.descent import STATUS_NAMES
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import (
    MISSING_TEXT,
    choose_significant_digits,
    format_data_value,
    format_fixed,
    format_interval,
    format_number,
    format_p_value,
    format_ratio_with_interval,
)
from fitline.results.checks import Assumption, Convergence, ConvergenceStatus, CrossCheckResult
from fitline.results.effects import Explanation, Predictions, Validation
from fitline.results.estimates import Estimate
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_response_label, format_response_name
from fitline.results.regression import Coefficient, RegressionRecord

_MAX_INPUT_COLUMNS = 6
_MAX_FIXED_POINT_T = 1e4  # Larger t statistics are formatted by significant digits.
MAX_BRIEF_PREDICTIONS = 8
NOT_ESTIMABLE_TEXT = "not estimable"


def make_table_from_columns(columns: dict[str, list[str]], align: str = "l") -> Table:
    """Return a table from a mapping of each column's header to its cells."""
    return Table(list(columns), list(zip(*columns.values(), strict=True)), align)


def clear_non_estimable(row: Coefficient) -> Coefficient:
    """Return `row`, with its statistics cleared if it is not estimable, since those depend on the order of terms."""
    return (
        row if row.estimable else replace(row, **vars(Estimate()), standardised=None, vif=None, descent_estimate=None)
    )


def _format_estimate(row: Coefficient) -> str:
    """Return the "Estimate" cell: a number, a spline's joint test statistic, or "not estimable"."""
    if not row.estimable:
        return NOT_ESTIMABLE_TEXT
    if isinstance(row, SplineRow):
        return row.estimate_text
    return format_number(row.estimate, choose_significant_digits(row, 4) if row.std_error else 4)


def select_leading_coefficients(record: RegressionRecord, max_count: int) -> list[Coefficient]:
    """Return at most `max_count` coefficient rows for the brief table.

    If not all fit, and the estimator has no selection of its own, prefer the focus terms and then the terms with the
    fewest rows. Without a headline effect, that selects none.
    """
    rows = get_coefficient_rows(record)
    if len(rows) <= max_count:
        return rows
    selected = make_estimator_report(record).select_coefficients(rows, max_count)
    if selected is not None:
        return selected
    focus_terms = {term_index for effect in get_headline_effects(record) for term_index in effect.terms}
    term_rows = group_rows_by_term(record)
    shown_rows: dict[int, list[Coefficient]] = {}
    for term in (
        sorted(range(len(term_rows)), key=lambda term: (term not in focus_terms, len(term_rows[term])))
        if focus_terms
        else []
    ):
        if sum(map(len, shown_rows.values())) + len(term_rows[term]) <= max_count or not shown_rows:
            shown_rows[term] = term_rows[term][:max_count]
    return [row for term in sorted(shown_rows) for row in shown_rows[term]]


def make_brief_coefficient_table(
    shown_rows: Sequence[Coefficient], record: RegressionRecord, display_names: DisplayNames
) -> Table:
    """Return the table of estimates, standard errors and p-values for `shown_rows`."""
    rows = list(map(clear_non_estimable, shown_rows))
    columns = {
        "Term": [display_names.get_display_name(row.term) for row in rows],
        "Estimate": list(map(_format_estimate, rows)),
        "SE": [format_number(row.std_error, 3) for row in rows],
        "p": [format_p_value(row.p_value).replace(" ", "") for row in rows],
    }
    return make_table_from_columns(_adapt_columns_to_model(columns, rows, record))


def _adapt_columns_to_model(
    columns: dict[str, list[str]], rows: Sequence[Coefficient], record: RegressionRecord
) -> dict[str, list[str]]:
    """Return the table `columns` without those that do not apply to the model, and with any ratios and true values."""
    if not record.capabilities.has_standard_errors:
        columns = {title: cells for title, cells in columns.items() if title in ("Term", "Estimate", "Standardised")}
    if record.likelihood:
        columns = {"z" if title == "t" else title: cells for title, cells in columns.items() if title != "Standardised"}
    if ratio_name := record.family_traits.ratio_name:
        columns[f"{ratio_name} (95% CI)"] = [format_ratio_with_interval(row.ratio) for row in rows]
    if record.true_coefficients:
        columns["True value"] = [format_number(record.true_coefficients[row.term]) for row in rows]
    return columns


def make_robustness_table(record: RegressionRecord, display_names: DisplayNames) -> Table:
    """Return the table of each focus effect's estimate and interval under each sensitivity analysis."""
    rows = [
        [
            display_names.get_display_name(effect.name),
            effect.robustness.get_public_name(variant),
            format_number(estimate.estimate, digits),
            format_interval(estimate.ci_low, estimate.ci_high, digits),
            f"{variant.n:,}",
        ]
        for effect in record.focus_effects
        if effect.robustness
        for variant in (effect.robustness.reported, *effect.robustness.findings)
        for estimate, digits in [(variant.size, choose_significant_digits(effect.robustness.reported.size, 3))]
    ]
    return Table(["Focus", "Variant", "Estimate", "95% CI", "Rows"], rows, "ll")


def make_coefficient_table(record: RegressionRecord, display_names: DisplayNames) -> Table:
    """Return the full table of coefficients, with intervals, tests, standardized estimates and VIFs."""
    rows = list(map(clear_non_estimable, get_coefficient_rows(record)))
    columns = {
        "Term": [display_names.get_display_name(row.term) for row in rows],
        "Estimate": list(map(_format_estimate, rows)),
        "Std. error": [format_number(row.std_error, 3) for row in rows],
        "95% CI": [format_interval(row.ci_low, row.ci_high, choose_significant_digits(row, 3)) for row in rows],
        "t": [
            format_fixed(row.t_value, 2)
            if abs(row.t_value or 0) < _MAX_FIXED_POINT_T
            else format_number(row.t_value, 3)
            for row in rows
        ],
        "p": [format_p_value(row.p_value) for row in rows],
        "Standardised": [format_fixed(row.standardised, 3) for row in rows],
    }
    if Assumption.COLLINEARITY in record.diagnostics:
        columns["VIF"] = [format_number(row.vif, 3) for row in rows]
    return make_table_from_columns(_adapt_columns_to_model(columns, rows, record))


def make_goodness_of_fit_table(record: RegressionRecord) -> Table:
    """Return a one-row table of the fit statistics that the model has, such as R², AIC and deviance."""
    uncentered_suffix = "" if record.r_squared_centred else " (uncentred)"
    cells = {
        "Observations" if record.frequency else "Rows": f"{record.n:,}",
        f"R²{uncentered_suffix}": format_fixed(record.r_squared, 3),
        f"Adjusted R²{uncentered_suffix}": format_fixed(record.adj_r_squared, 3),
        "Residual SD": format_number(record.sigma),
        "AIC": format_fixed(record.aic, 1),
        "BIC": format_fixed(record.bic, 1),
        "p, all terms": format_p_value(record.f_test.p_value if record.f_test else None),
    }
    cells["Within R²"] = format_fixed(record.within_r_squared, 3)
    if likelihood := record.likelihood:
        cells = {title: cell for title, cell in cells.items() if "R²" not in title}
        cells |= {
            "Deviance": format_number(likelihood.deviance),
            "Null deviance": format_number(likelihood.null_deviance),
        }
        cells |= {"Log loss": format_number(likelihood.log_loss, 3), "AUC": format_fixed(likelihood.auc, 3)}
    cells = {title: cell for title, cell in cells.items() if cell != MISSING_TEXT}
    return Table(list(cells), [list(cells.values())], "")


def _scale_prediction_to_rate_unit(row: dict[str, Any], record: RegressionRecord) -> dict[str, Any]:
    """Return the prediction `row` with its estimates and confidence limits multiplied by `record.rate_unit`."""
    rate_keys = ("prediction", "descent_prediction", "ci_low", "ci_high")
    return row | {name: row[name] * record.rate_unit for name in rate_keys if row[name] is not None}


def make_prediction_table(
    new_rows: Predictions, record: RegressionRecord, display_names: DisplayNames, brief: bool = False
) -> Table:
    """Return the table of inputs, predictions and intervals for `new_rows`. `brief` shows fewer rows and columns."""
    rows = [
        _scale_prediction_to_rate_unit(row, record)
        for row in new_rows.first[: MAX_BRIEF_PREDICTIONS if brief else None]
    ]
    inputs = new_rows.public_inputs[:_MAX_INPUT_COLUMNS]
    suffix = "_original" if record.logged_response else ""
    estimates = [
        Estimate(row[f"prediction{suffix}"], ci_low=row[f"ci_low{suffix}"], ci_high=row[f"ci_high{suffix}"])
        for row in rows
    ]
    digits = max(min(choose_significant_digits(estimate, 4), 10) if estimate.ci_low else 4 for estimate in estimates)
    predicted_label = (
        display_names.format_with_unit(record.logged_response)
        if record.logged_response
        else format_response_label(record, display_names)
    )
    if record.binary_response:
        predicted_label = "probability"
    columns = {} if inputs else {"New row": [str(position) for position in range(1, len(rows) + 1)]}
    columns[f"Predicted {predicted_label}"] = [format_number(row[f"prediction{suffix}"], digits) for row in rows]
    if not brief:
        columns[f"{format_response_name(record, display_names)} by descent"] = [
            format_number(row["descent_prediction"], digits) for row in rows
        ]
    for interval_prefix, title in [("ci", "95% for the mean"), ("pi", "95% for one row")]:
        if any(row[f"{interval_prefix}_low{suffix}"] is not None for row in rows):
            columns[title] = [
                format_interval(row[f"{interval_prefix}_low{suffix}"], row[f"{interval_prefix}_high{suffix}"], digits)
                for row in rows
            ]
    if brief and "95% for one row" in columns:
        del columns["95% for the mean"]
    if any(row.get("expected_count") is not None for row in rows):
        columns[f"Expected {display_names.get_display_name(record.response)}"] = [
            format_number(row["expected_count"], 3) for row in rows
        ]
    notes = [row["note"] or ("extrapolates" if row["extrapolation"] else "") for row in rows]
    header = [*map(display_names.get_display_name, inputs), *columns]
    cells = [
        [*(format_data_value(row[name]) for name in inputs), *results]
        for row, *results in zip(rows, *columns.values(), strict=True)
    ]
    if any(notes):
        return Table(
            [*header, "Note"], [[*line, note] for line, note in zip(cells, notes, strict=True)], "r" * len(header) + "l"
        )
    return Table(header, cells, "")


def make_decomposition_table(decomposition: Explanation, display_names: DisplayNames) -> Table:
    """Return the table of each term's contribution to the change in y between two rows."""

    def format_term_value(value: str | float | None) -> str:
        return format_number(value) if isinstance(value, float) and not value.is_integer() else format_data_value(value)

    rows = [
        [
            display_names.get_display_name(contribution.term),
            format_term_value(contribution.before),
            format_term_value(contribution.after),
            format_number(contribution.change),
        ]
        for contribution in decomposition.contributions
    ]
    rows.append(["Unexplained", "", "", format_number(decomposition.unexplained)])
    return Table(["Term", "From", "To", "Share of the change"], rows)


def make_validation_table(scores: Validation, rate_unit: int) -> Table:
    """Return the table of errors on the training rows, the test rows and the mean-only baseline, scaled by
    `rate_unit`.
    """
    prefixes = {"Training rows": "train", "New rows": "test", "New rows, predicting the mean": "baseline"}
    rows = [
        [
            title,
            f"{scores.train_rows if prefix == 'train' else scores.test_rows:,}",
            *(format_number(getattr(scores, f"{prefix}_{score}") * rate_unit) for score in ("l2", "rmse", "mae")),
            format_fixed(getattr(scores, f"{prefix}_r_squared"), 3),
        ]
        for title, prefix in prefixes.items()
    ]
    return Table(["", "Rows", "L2", "RMSE", "MAE", "R²"], rows)


def make_diagnostics_table(record: RegressionRecord) -> Table:
    """Return the table of diagnostic tests, and whether each raises a caution."""
    rows = []
    for name, diagnostic in record.diagnostics.items():
        caution = "no"
        if diagnostic.concern:
            caution = "allowed for" if is_handled_by_covariance(name, record) else "yes"
        statistic = format_number(diagnostic.statistic, 3)
        rows.append([name.capitalize(), diagnostic.test, statistic, format_p_value(diagnostic.p_value), caution])
    return Table(["Looks at", "Test", "Statistic", "p", "Caution"], rows, "ll")


def make_solver_table(record: RegressionRecord, display_names: DisplayNames) -> Table:
    """Return the table of coefficients from descent, the direct solver and each reference library."""
    rows = [row for row in record.coefficients if row.estimable]
    libraries = dict.fromkeys(library for row in rows for library in row.peers)
    columns = {
        "Term": [display_names.get_display_name(row.term) for row in rows],
        "Descent": [format_number(row.descent_estimate, 10) for row in rows],
        "Direct": [format_number(row.estimate, 10) for row in rows],
    }
    return make_table_from_columns(
        columns | {library: [format_number(row.peers.get(library), 10) for row in rows] for library in libraries}
    )


def make_descent_table(runs: Sequence[Convergence], brief: bool = False) -> Table:
    """Return the table of each descent run's settings and convergence. `brief` shows fewer columns."""
    uses_rate = [run.method in ("fixed", "momentum") for run in runs]
    columns = {
        "Run": [f"{index}. {METHOD_NAMES[run.method]}" for index, run in enumerate(runs, 1)],
        "Columns": ["standardised" if run.self_tuned else "as given" for run in runs],
        "Outcome": [STATUS_NAMES[run.status] for run in runs],
        "Rate": [
            format_number(run.learning_rate, 3) if has_rate else MISSING_TEXT
            for run, has_rate in zip(runs, uses_rate, strict=True)
        ],
        "Largest stable rate": [format_number(run.largest_stable_rate, 3) for run in runs],
        "Steps": [MISSING_TEXT if run.status is ConvergenceStatus.DIVERGED else f"{run.iterations:,}" for run in runs],
        "RMS gap to the direct fit": [format_number(run.distance, 2) for run in runs],
    }
    return make_table_from_columns(
        {title: columns[title] for title in ("Run", "Columns", "Outcome", "Rate", "Steps")} if brief else columns, "lll"
    )


def make_cross_check_table(check: CrossCheckResult) -> Table:
    """Return the table of the cross-check's comparisons, with their differences and tolerances."""
    rows = [
        [
            agreement.against,
            agreement.quantity,
            format_number(agreement.difference, 2),
            format_number(agreement.tolerance, 2),
            "passed" if agreement.passed else "FAILED",
        ]
        for agreement in check.agreements
    ]
    return Table(["Against", "Quantity", "Relative difference", "Tolerance", "Result"], rows, "ll")
