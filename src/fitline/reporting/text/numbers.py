"""Formatting of numbers, intervals, p-values and short phrases. Results are rounded only for the report."""

import math
import re
from collections.abc import Sequence

from fitline.results.estimates import NORMAL_DF, Estimate, FTest
from fitline.results.naming import DisplayNames
from fitline.results.regression import CovarianceReason, RegressionRecord

MISSING_TEXT = "–"
# Numbers outside this range of magnitudes are written in scientific notation.
_MIN_DECIMAL_EXPONENT = -5
_MAX_INTEGER_DIGITS = 9
# Relative. Trailing zeros are dropped only if rounding did not change the value.
_EXACT_ROUNDING_TOLERANCE = 1e-12
_MAX_SIGNIFICANT_DIGITS = 15  # the precision of a float
_MIN_DISPLAYED_P_VALUE = 0.001  # the smallest value that three decimals can show
_SIGNIFICANCE_LEVELS = (0.05, 0.01)
# Fractions outside this range would round to 0.0% or 100.0%.
_MIN_DISPLAYED_FRACTION = 0.001
_MAX_DISPLAYED_FRACTION = 0.999
# Fractions outside this range are shown with one decimal.
_MIN_WHOLE_PERCENT_FRACTION = 0.1
_MAX_WHOLE_PERCENT_FRACTION = 0.99
# Matches the ending of "years", "inches" and "$1,000s", but not of "ms" or "Celsius".
_PLURAL_ENDING = re.compile(r"(?:(?<=[cs]h)es|(?<=[a-z]{2}[^su\W])s|(?<=\d)s)$")
_COVARIANCE_REASONS = frozendict(
    {
        CovarianceReason.NAMED: "by the author's choice",
        CovarianceReason.REPEATS: "since rows repeat it",
        CovarianceReason.SERIAL: "since neighbouring periods are alike",
        CovarianceReason.SAMPLING: "for the sampling weights",
        CovarianceReason.DISPERSION: "since the counts vary more than the family allows",
        CovarianceReason.UNEVEN: "since classical ones come out narrower",
        CovarianceReason.NO_NEED: "since nothing calls for others",
    }
)


def format_number(value: float | None, digits: int = 4, min_grouped_digits: int = 5) -> str:
    """Format `value` to `digits` significant digits, or return a dash if it is None or not finite.

    The integer part is not rounded unless scientific notation is needed. Thousands separators are used from
    `min_grouped_digits` integer digits, whose default leaves years unseparated.
    """
    if value is None or not math.isfinite(value):
        return MISSING_TEXT
    if value == 0:
        return "0"
    rounded = float(f"{value:.{digits}g}")
    magnitude = math.floor(math.log10(abs(rounded)))
    if _MIN_DECIMAL_EXPONENT <= magnitude < max(_MAX_INTEGER_DIGITS, digits):
        thousands_separator = "," if magnitude + 1 >= min_grouped_digits else ""
        decimals = max(digits - 1 - magnitude, 0)
        text = f"{value:{thousands_separator}.{decimals}f}"
        if "." in text and abs(value - float(text.replace(",", ""))) <= _EXACT_ROUNDING_TOLERANCE * abs(value):
            text = text.rstrip("0").rstrip(".")
    else:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        if "." in mantissa:
            mantissa = mantissa.rstrip("0").rstrip(".")
        text = f"{mantissa}e{int(exponent)}"
    return text.replace("-", "−")


def format_data_value(value: object) -> str:
    """Format a value from the data, such as a year, with up to 10 digits and no thousands separators."""
    if value is None:
        return MISSING_TEXT
    return f"{value:.10g}".replace("-", "−") if isinstance(value, float) else str(value)


def format_fixed(value: float | None, decimals: int, min_grouped_digits: int = 4) -> str:
    """Format `value` with `decimals` decimals, and thousands separators from `min_grouped_digits` integer digits."""
    if value is None:
        return MISSING_TEXT
    thousands_separator = "," if abs(round(value, decimals)) >= 10 ** (min_grouped_digits - 1) else ""
    return f"{value:z{thousands_separator}.{decimals}f}".replace("-", "−")


def choose_significant_digits(estimate: Estimate, min_digits: int) -> int:
    """Return how many significant digits, at least `min_digits`, distinguish the bounds of the estimate's interval."""
    if not estimate.estimate or estimate.ci_low is None or estimate.ci_high is None:
        return min_digits + 2 if estimate.ci_low is None else min_digits
    width = estimate.ci_high - estimate.ci_low
    if width > 0:
        required_digits = math.floor(math.log10(abs(estimate.estimate) / width)) + 2
        return min(max(min_digits, required_digits), _MAX_SIGNIFICANT_DIGITS)
    return min_digits + 2


def format_interval(low: float | None, high: float | None, digits: int = 4) -> str:
    """Return "low to high", or a dash if either bound is None."""
    return (
        MISSING_TEXT
        if low is None or high is None
        else f"{format_number(low, digits)} to {format_number(high, digits)}"
    )


def format_ratio_with_interval(ratio: Estimate) -> str:
    """Return "ratio (low to high)", with one extra digit because a ratio's leading 1 is uninformative."""
    digits = max(choose_significant_digits(ratio, 2) + 1, 3)
    return format_number(ratio.estimate, digits) + (
        f" ({format_interval(ratio.ci_low, ratio.ci_high, digits)})" if ratio.interval_width else ""
    )


def format_p_value(value: float | None) -> str:
    """Return a p-value as "0.032" or "< 0.001". A fourth decimal is added if it would round to 0.05 or 0.01."""
    if value is None:
        return MISSING_TEXT
    if value < _MIN_DISPLAYED_P_VALUE:
        return f"< {_MIN_DISPLAYED_P_VALUE}"
    decimals = 4 if round(value, 3) in _SIGNIFICANCE_LEVELS else 3
    return f"{value:.{decimals}f}"


def format_p_clause(value: float | None) -> str:
    """Return "p = 0.032" or "p < 0.001"."""
    return (
        f"p {format_p_value(value)}"
        if value is not None and value < _MIN_DISPLAYED_P_VALUE
        else f"p = {format_p_value(value)}"
    )


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, using "under 0.1%" and "over 99.9%" instead of rounding to 0% or 100%."""
    if _MAX_DISPLAYED_FRACTION < fraction < 1:
        return f"over {_MAX_DISPLAYED_FRACTION:.1%}"
    if fraction < _MIN_DISPLAYED_FRACTION:
        return f"under {_MIN_DISPLAYED_FRACTION:.1%}"
    return (
        f"{fraction:.1%}"
        if fraction < _MIN_WHOLE_PERCENT_FRACTION or _MAX_WHOLE_PERCENT_FRACTION < fraction < 1
        else f"{fraction:.0%}"
    )


def format_covariance_type(covariance_type: str | None) -> str:
    """Return the report's phrase for a type of standard errors, such as "clustered errors"."""
    return {
        "cluster": "clustered errors",
        "entity": "errors clustered by entity",
        "serial": "errors robust to serial correlation",
    }.get(covariance_type or "", f"{covariance_type} errors")


def format_joint_statistic(test: FTest) -> str:
    """Return "F(df1, df2) = value", or the chi-squared form for an asymptotic test."""
    if test.residual_df == NORMAL_DF:
        return f"χ²({test.df}) = {format_fixed(test.f_value * test.df, 2)}"
    return f"F({test.df}, {test.residual_df:.0f}) = {format_fixed(test.f_value, 2)}"


def format_joint_test(test: FTest) -> str:
    """Return the statistic of `test` followed by its p-value."""
    return f"{format_joint_statistic(test)}, {format_p_clause(test.p_value)}"


def format_series(items: Sequence[str], max_count: int = 6) -> str:
    """Join `items` as "a, b and c". A list longer than `max_count` is cut to that length, ending in "N more"."""
    if len(items) > max_count:
        items = [*items[: max_count - 1], f"{len(items) - max_count + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def singularize_unit(unit: str) -> str:
    """Return `unit` with the plural ending of its first word removed."""
    first, space, rest = unit.partition(" ")
    return _PLURAL_ENDING.sub("", first) + space + rest


def format_increment(amount: str, column: str, display_names: DisplayNames) -> str:
    """Return the phrase for `amount` more of `column`, such as "kg of weight", "10 units of x" or "goal scored"."""
    name = display_names.get_display_name(column)
    if display_names.name_starts_with_unit(column):
        return singularize_unit(name) if amount == "1" else f"{amount} {name}"
    unit = display_names.get_unit(column) or "units"
    return f"{singularize_unit(unit)} of {name}" if amount == "1" else f"{amount} {unit} of {name}"


def describe_covariance(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the phrase for the fit's standard errors, naming the entity if they were clustered by it automatically."""
    if record.errors_reason is CovarianceReason.REPEATS:
        return f"errors clustered by {display_names.get_display_name(record.entity or '')}"
    return format_covariance_type(record.errors)


def describe_covariance_choice(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the phrase for the fit's standard errors, with any lag and the reason why they were chosen."""
    lag = "" if record.lag is None else f" with a lag of {record.lag}"
    return f"{describe_covariance(record, display_names)}{lag}, {_COVARIANCE_REASONS[record.errors_reason]}"
