"""Display names of the response. With `exposure` the response is a rate, and with `trials` a proportion."""

import re

from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord


def format_response_name(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the display name of y, as "y per ..." with `exposure` or "y as a share of ..." with `trials`."""
    name = display_names.get_display_name(record.response)
    if record.exposure:
        exposure = display_names.get_unit(record.exposure) or display_names.get_display_name(record.exposure)
        if re.search(r"[*/(]", exposure):  # "per 1,000 pop/1000" would read as a thousand people
            return f"{name} per {f'{record.rate_unit:,} units' if record.rate_unit > 1 else 'unit'} of {exposure}"
        return f"{name} per {f'{record.rate_unit:,}' if record.rate_unit > 1 else 'unit of'} {exposure}"
    if record.trials:
        trials = f"{record.trials} trials" if record.trials.isdigit() else display_names.get_display_name(record.trials)
        return f"{name} as a share of {trials}"
    return name


def get_response_unit(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the unit of y, or "" for a rate or a proportion."""
    return "" if record.exposure or record.trials else display_names.get_unit(record.response)


def get_response_unit_suffix(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the unit of y, or "" if the display name already starts with the unit."""
    return "" if display_names.name_starts_with_unit(record.response) else get_response_unit(record, display_names)


def format_response_label(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the name and unit of y, for an axis or a column heading."""
    unit = get_response_unit_suffix(record, display_names)
    return format_response_name(record, display_names) + (f" ({unit})" if unit else "")


def format_mean_name(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the name of the quantity that effects change, such as "the probability of y" or "expected y"."""
    name = format_response_name(record, display_names)
    if record.exposure or record.trials:
        return name
    if record.binary_response:
        return f"the probability of {name}"
    if record.logged_response:
        return f"typical {display_names.get_display_name(record.logged_response)}"
    return record.family_traits.mean_words.format(name)


def format_linear_predictor_name(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the name of the linear predictor, such as "log odds of y"."""
    name = display_names.get_display_name(record.response)
    if record.exposure:
        name += f" per unit of {display_names.get_display_name(record.exposure)}"
    return record.family_traits.link_words.format(name)
