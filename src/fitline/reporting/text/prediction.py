"""Sentences on predictions, out-of-sample error, and the decomposition of a change between two rows."""

from typing import Any

from fitline.config.questions import Validate
from fitline.errors import format_count
from fitline.reporting.text.numbers import (
    choose_significant_digits,
    format_data_value,
    format_interval,
    format_number,
    format_percent,
    format_series,
)
from fitline.results.effects import OVERFITTING_ERROR_RATIO, Explanation, Predictions, Validation
from fitline.results.estimates import Estimate
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_mean_name, format_response_name, get_response_unit, get_response_unit_suffix
from fitline.results.regression import RegressionRecord

_MAX_STATED_COUNT = 3  # Limits the predictions in a sentence, and the inputs of each.
_MAX_LOG_ERROR = 300  # Exponentiating a larger error could overflow.
_MIN_ROWS_PER_TERM = 15  # Harrell's rule of thumb for overfitting


def describe_predictions(predictions: Predictions, record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return a sentence that states the first few predictions, with their inputs and intervals."""
    rows = predictions.first[:_MAX_STATED_COUNT]
    results = [_format_prediction(row, record, display_names) for row in rows]
    inputs = predictions.public_inputs
    if 0 < len(inputs) <= _MAX_STATED_COUNT:
        settings = (
            format_series([_format_input_value(display_names.get_display_name(name), row[name]) for name in inputs])
            for row in rows
        )
        input_phrases = [f"with {setting}" for setting in settings]
    else:
        input_phrases = [f"for new row {position}" for position in range(1, len(rows) + 1)]
    stated = "; ".join(f"{result} {input_phrase}" for result, input_phrase in zip(results, input_phrases, strict=True))
    opening = (
        f"For the first {len(rows)} of {predictions.rows:,} new rows, the" if len(rows) < predictions.rows else "The"
    )
    name = (
        format_mean_name(record, display_names)
        if record.logged_response
        else _get_predicted_name(record, display_names)
    )
    return f"{opening} prediction of {name} is {stated}."


def _format_input_value(name: str, value: object) -> str:
    """Return a phrase for a predictor's value, such as "age at 40" or "region “north”"."""
    return f"{name} “{value}”" if isinstance(value, str) else f"{name} at {format_data_value(value)}"


def _get_predicted_name(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the display name of the predicted quantity, on the original scale if the outcome is logged."""
    if record.logged_response:
        return display_names.get_display_name(record.logged_response)
    return (
        format_mean_name(record, display_names)
        if record.binary_response
        else format_response_name(record, display_names)
    )


def _format_prediction(row: dict[str, Any], record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return a predicted value with its unit and its prediction interval, or else its confidence interval."""
    suffix = "_original" if record.logged_response else ""
    if row[f"prediction{suffix}"] is None:
        return "unknown"
    has_prediction_interval = row[f"pi_low{suffix}"] is not None and not record.binary_response
    interval_prefix, title = ("pi", "95% for one row:") if has_prediction_interval else ("ci", "95% CI")
    scale = 100 if record.binary_response else record.rate_unit
    value, low, high = (
        row[key + suffix] and row[key + suffix] * scale
        for key in ("prediction", f"{interval_prefix}_low", f"{interval_prefix}_high")
    )
    digits = choose_significant_digits(Estimate(value, ci_low=low, ci_high=high), 3)
    unit = (
        display_names.get_unit(record.logged_response)
        if record.logged_response
        else get_response_unit(record, display_names)
    )
    text = (
        f"{format_number(value, digits)}%"
        if record.binary_response
        else f"{format_number(value, digits)} {unit}".strip()
    )
    qualifiers = [] if low is None or record.perfect else [f"{title} {format_interval(low, high, digits)}"]
    qualifiers += ["beyond the data"] if row["extrapolation"] else []
    return f"{text} ({', '.join(qualifiers)})" if qualifiers else text


def format_rmse(rmse: float, record: RegressionRecord, unit: str = "") -> str:
    """Format `rmse` in the report's units, or as a percentage if the outcome is logged."""
    if record.log_base and rmse < _MAX_LOG_ERROR:
        return f"{format_number(100 * (record.log_base**rmse - 1), 2)}%"
    return f"{format_number(rmse * record.rate_unit, 3)} {unit}".strip()


def describe_leave_one_out_error(record: RegressionRecord) -> str:
    """Return sentences that compare the leave-one-out RMSE with the in-sample RMSE."""
    if record.loo_rmse is None:
        return "This fit has no leave-one-out error; `validate` tests it on new rows."
    loo_rmse_text, in_sample_rmse_text = (format_rmse(error, record) for error in (record.loo_rmse, record.rmse))
    text = (
        f"Predicting each row from all the others misses by {loo_rmse_text} (leave-one-out RMSE), "
        f"against {in_sample_rmse_text} when the row is in the fit."
    )
    if record.validation is None and record.loo_rmse > OVERFITTING_ERROR_RATIO * record.rmse:
        text += f" So it does clearly worse on new rows. {_explain_generalization_error(record, may_be_shifted=False)}"
    return text


def summarize_validation(scores: Validation, record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the headline on out-of-sample performance (RMSE, or AUC and log loss) against predicting the mean."""
    if scores.test_log_loss is not None:
        losses = (
            f"log loss {format_number(scores.test_log_loss, 3)}, "
            f"against {format_number(scores.baseline_log_loss, 3)} for "
            f"guessing the mean"
        )
        if scores.test_auc is None:
            return f"On new rows, which are all alike, it has {losses}."
        return f"On new rows, it ranks a yes above a no {format_percent(scores.test_auc)} of the time (AUC; {losses})."
    name = _get_predicted_name(record, display_names)
    test_rmse_text = format_rmse(scores.test_rmse, record, get_response_unit_suffix(record, display_names))
    text = f"On new rows, its predictions of {name} miss by {test_rmse_text} (RMSE), "
    if scores.test_rmse >= scores.baseline_rmse:
        text += "no better than guessing the mean"
    else:
        text += f"{format_percent(1 - scores.test_rmse / scores.baseline_rmse)} less than guessing the mean"
    if scores.clearly_worse:
        train_rmse_text = format_rmse(scores.train_rmse, record)
        return f"{text}. That is clearly worse than the {train_rmse_text} on the rows that it was fitted to."
    return f"{text}."


def describe_validation(record: RegressionRecord, scheme: Validate) -> str:
    """Return the details paragraph on the validation `scheme`, and how its test error compares with training and
    baseline.
    """
    scores = record.validation
    assert scores
    if scheme.folds:
        grouped = f", keeping each {scheme.by} in one fold" if scheme.by else ""
        text = f"In {scheme.folds}-fold cross-validation{grouped}, each fold is predicted by a fit to the others."
    elif scheme.holdout:
        text = f"The rows where `{scheme.holdout}` were kept out of the fit, and then predicted."
    else:
        text = f"The fit was tested on the dataset `{scheme.test}`."
    if scores.clearly_worse:
        excess = f"{scores.test_rmse / scores.train_rmse - 1:,.0%} larger" if not record.perfect else "no longer zero"
        text += f" The model does clearly worse on new rows: its error there is {excess}."
        text += " " + _explain_generalization_error(record, may_be_shifted=not scheme.folds or bool(scheme.by))
    else:
        text += " The error on new rows is not clearly larger than on the training rows."
    if scores.test_rmse >= scores.baseline_rmse:
        text += " It does no better than predicting the training mean."
    else:
        gain = format_percent(1 - scores.test_rmse / scores.baseline_rmse)
        text += f" On new rows it misses by {gain} less than predicting the training mean does."
    if scores.unscored_rows:
        unscored = format_count(scores.unscored_rows, "new row")
        text += f" The fit could not predict {unscored}, as happens with a level that it never saw."
    return text


def _explain_generalization_error(record: RegressionRecord, may_be_shifted: bool) -> str:
    """Return the likely cause of a larger test error: overfitting, distribution shift or unusual rows.

    `may_be_shifted` is whether the test rows can differ systematically from the training rows.
    """
    rows_per_term = record.n / record.rank
    rows = f"{format_number(round(rows_per_term, 1), 2)} rows per term"
    if rows_per_term < _MIN_ROWS_PER_TERM:
        return (
            f"With only {rows}, the coefficients also fit the noise of the training rows, which new rows do not share."
            + (" `penalty: lasso` holds them back." if record.capabilities.is_ordinary_least_squares else "")
        )
    cause = "the new rows differ from the training rows" if may_be_shifted else "a few unusual rows are hard to predict"
    return f"There are {rows}, so the likelier cause is that {cause}."


def describe_decomposition(explanation: Explanation, record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return sentences on how much of the change in y between two rows the terms explain."""
    change = explanation.y_after - explanation.y_before
    terms = format_series([display_names.get_display_name(part.term) for part in explanation.contributions], 3)
    return (
        f"From {explanation.before} to {explanation.after}, "
        f"{display_names.get_display_name(record.response)} went from "
        f"{format_number(explanation.y_before)} to {format_number(explanation.y_after)}. "
        f"Of that change of {format_number(change, 3)}, "
        f"{format_number(explanation.explained, 3)} goes with {terms}, "
        f"and {format_number(explanation.unexplained, 2)} is left "
        "unexplained."
    )
