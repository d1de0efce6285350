"""Select the predictors for `fitline init`, with a reason for each excluded column."""

import itertools
import math
import re
from enum import StrEnum

import numpy as np
from scipy.stats import rankdata

from fitline.data.profile import profile_table
from fitline.data.store import (
    ROW_NUMBER_KEY,
    ColumnBatch,
    Values,
    concatenate_column_batches,
    is_missing_value,
    select_batch_rows,
)
from fitline.data.table import Column, Table
from fitline.errors import DataError, format_list, quote_value
from fitline.results.dataset import ColumnProfile

_ID_COLUMN_NAME = re.compile(
    r"(?i:(^|[\W_])(p?id|uuid|index|key|zip|postcode|phone)$|^(id[\W_]|unnamed|row name|rownames|column 1$))"
    r"|[a-z](I[dD]|N[or])$"
)
_MAX_LEVELS = 30
_MIN_COMPLETE_ROW_FRACTION = 0.9
_SAMPLE_ELEMENT_COUNT = 2_000_000
_MIN_SAMPLE_ROWS = 5_000  # regardless of the column count
# No further predictor is added once either limit is reached.
_MIN_ROWS_PER_COEFFICIENT = 3
_MAX_COEFFICIENTS = 500

_LABEL_DISTINCT_FRACTION = 0.5  # A text column with a larger fraction of distinct values is a row label.
_MIN_ROWS_FOR_ID = 6
_YEAR_RANGE = (1500, 2100)  # Integers whose first value is in this range are years, not IDs.
_MIN_LONG_ID = 1e6  # Unique integers of this size are IDs even if not consecutive.

_MIN_ROWS_FOR_LEAKAGE = 20
_MAX_RANK_CORRELATION = 0.9999  # A column above this is a monotonic transform of y.
_MIN_COMPONENT_SLOPE = 1e-3  # A column with a smaller standardized slope is not a component of y.
# Rounding or a few corrections leave small residuals. This quantile of them, in SDs of y, must be below the maximum.
_RESIDUAL_QUANTILE = 0.9
_MAX_RESIDUAL = 2e-3

_CONSTANT_TOLERANCE = 1e-12  # A column is constant if centering leaves less than this fraction of its norm.
_LSTSQ_RCOND = 1e-9  # The relative singular value cutoff when regressing y on its components.
_MIN_SINGULAR_VALUE = 1e-7  # A direction below this is collinear with the earlier columns.


class LabelReason(StrEnum):
    """Reasons for exclusion that make a column suitable as the row label."""

    NAME = "names the rows"
    ID = "looks like an id"


def choose_predictors(table: Table, response: Column) -> tuple[list[str], dict[str, str]]:
    """Return the names of the predictors for `response`, and the exclusion reason of each other column, in table
    order.
    """
    profiles = dict(
        zip((column.key for column in table.columns), profile_table(table, table.columns).columns, strict=True)
    )
    sample = _sample_rows(table, response)
    other_columns = [column for column in table.columns if column is not response]
    reasons = {}
    for column in other_columns:
        if reason := _get_exclusion_reason(table, column, profiles[column.key], sample[column.key]):
            reasons[column.key] = reason

    def get_candidates() -> list[Column]:
        """Return the columns that have not been excluded so far."""
        return [column for column in other_columns if column.key not in reasons]

    is_complete = np.ones(len(sample[ROW_NUMBER_KEY]), bool)
    for column in sorted(get_candidates(), key=lambda column: profiles[column.key].gaps):
        complete_with_column = is_complete & ~is_missing_value(sample[column.key])
        if complete_with_column.mean() < _MIN_COMPLETE_ROW_FRACTION and len(get_candidates()) > 1:
            reasons[column.key] = f"{profiles[column.key].gaps:,} of {table.row_count:,} values are missing"
        else:
            is_complete = complete_with_column
    sample = select_batch_rows(sample, np.flatnonzero(is_complete))
    if response.dtype != "text":
        reasons |= _find_target_leakage(
            [column for column in get_candidates() if column.dtype == "number"], response, sample
        )
    reasons |= _find_redundant_columns(
        get_candidates(), sample, max_coefficients=min(table.row_count / _MIN_ROWS_PER_COEFFICIENT, _MAX_COEFFICIENTS)
    )
    reasons_by_name = {column.name: reasons[column.key] for column in other_columns if column.key in reasons}
    return [column.name for column in get_candidates()], reasons_by_name


def _sample_rows(table: Table, response: Column) -> ColumnBatch:
    """Return evenly spaced rows of `table` in which `response` is not missing."""
    sample_size = max(_SAMPLE_ELEMENT_COUNT // len(table.columns), _MIN_SAMPLE_ROWS)
    stride = math.ceil(table.row_count / sample_size)
    parts = []
    for block in table.blocks:
        batch = table.load_block(block, table.columns)
        parts.append(select_batch_rows(batch, np.flatnonzero(~is_missing_value(batch[response.key]))[::stride]))
    if not any(len(part[ROW_NUMBER_KEY]) for part in parts):
        raise DataError(f"{quote_value(response.name)} has no values.")
    return concatenate_column_batches(parts)


def _get_exclusion_reason(table: Table, column: Column, column_profile: ColumnProfile, values: Values) -> str | None:
    """Return why `column` is unusable (unreadable, a label or ID, empty, or too many levels), or None."""
    non_missing_count = table.row_count - column_profile.gaps
    level_count = column_profile.levels or non_missing_count
    if column.problem:
        return column.problem
    if column.dtype == "text" and level_count > _LABEL_DISTINCT_FRACTION * non_missing_count and level_count > 2:
        return LabelReason.NAME
    if _ID_COLUMN_NAME.search(column.name) or (
        column.dtype == "number" and len(table.columns) > 2 and _is_numeric_id(values)
    ):
        return LabelReason.ID
    if not non_missing_count:
        return "it has no values"
    return f"{level_count:,} different values" if column.dtype == "text" and level_count > _MAX_LEVELS else None


def _is_numeric_id(values: np.ndarray) -> bool:
    """Return whether `values` are unique integers, not years, that are mostly consecutive or large and of similar
    size.
    """
    if len(values) < _MIN_ROWS_FOR_ID or np.any(values % 1 != 0) or _YEAR_RANGE[0] < values[0] < _YEAR_RANGE[1]:
        return False
    distinct = np.unique(values)
    if len(distinct) != len(values):
        return False
    are_consecutive = np.median(np.diff(distinct)) == 1
    are_long = distinct[0] >= _MIN_LONG_ID and distinct[-1] < 2 * distinct[0]
    return bool(are_consecutive or are_long)


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Center each column of a (rows, columns) array and scale it to unit norm. Constant columns become zero."""
    centered = columns - columns.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    return centered / np.where(norms > _CONSTANT_TOLERANCE * np.linalg.norm(columns, axis=0), norms, np.inf)


def _find_target_leakage(numeric_columns: list[Column], response: Column, sample: ColumnBatch) -> dict[str, str]:
    """Return exclusion reasons, by column key, for monotonic transforms of y and for columns that add up to y."""
    row_count = len(sample[ROW_NUMBER_KEY])
    if len(numeric_columns) < 2 or row_count < _MIN_ROWS_FOR_LEAKAGE:
        return {}
    x = np.column_stack([sample[column.key] for column in numeric_columns])
    y = sample[response.key]
    ranks = _standardize_columns(rankdata(np.column_stack([x, y]), axis=0))
    correlations = ranks[:, -1] @ ranks[:, :-1]
    is_transform_of_y = np.abs(correlations) > _MAX_RANK_CORRELATION
    reasons = {
        column.key: f"it is {response.name} in another form"
        for column in itertools.compress(numeric_columns, is_transform_of_y)
    }
    numeric_columns = list(itertools.compress(numeric_columns, ~is_transform_of_y))
    x = x[:, ~is_transform_of_y]
    if 1 < len(numeric_columns) < row_count / 2:
        standardized = _standardize_columns(np.column_stack([x, y]))
        slopes = np.linalg.lstsq(standardized[:, :-1], standardized[:, -1], rcond=_LSTSQ_RCOND)[0]
        residuals = standardized[:, -1] - standardized[:, :-1] @ slopes
        residual_size = np.quantile(np.abs(residuals), _RESIDUAL_QUANTILE) * row_count**0.5
        components = list(itertools.compress(numeric_columns, np.abs(slopes) > _MIN_COMPONENT_SLOPE))
        if residual_size < _MAX_RESIDUAL and len(components) < len(sample) - 2:
            reason = f"{format_list(component.name for component in components)} add up to {response.name}"
            reasons |= {component.key: reason for component in components}
    return reasons


def _find_redundant_columns(candidates: list[Column], sample: ColumnBatch, max_coefficients: float) -> dict[str, str]:
    """Return exclusion reasons, by column key, for constant or collinear columns and those past `max_coefficients`."""
    reasons = {}
    basis = np.empty((len(sample[ROW_NUMBER_KEY]), 0))
    for column in candidates:
        values = sample[column.key]
        encoded = values.to_dummies().to_numpy().astype(float) if column.dtype == "text" else values[:, None]
        standardized = _standardize_columns(encoded)
        directions, singular_values, _ = np.linalg.svd(
            standardized - basis @ (basis.T @ standardized), full_matrices=False
        )
        new_directions = directions[:, singular_values > _MIN_SINGULAR_VALUE]
        if not standardized.any():
            reasons[column.key] = "the same in every row"
        elif new_directions.shape[1] < max(standardized.shape[1] - 1, 1):
            reasons[column.key] = "the columns above determine it, wholly or in part"
        elif basis.shape[1] and basis.shape[1] + new_directions.shape[1] + 1 > max_coefficients:
            reasons[column.key] = "too few rows for more terms"
        else:
            basis = np.hstack([basis, new_directions])
    return reasons
