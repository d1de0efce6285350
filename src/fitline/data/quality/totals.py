"""Numeric tests for rows that hold totals, subtotals or period means, in any position of a table."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

_MAX_TOTAL_PROBABILITY = 1e-4  # The probability of a coincidence, for two or more columns.
_ROUNDING_UNITS = 10.0 ** np.arange(9, -7, -1)
_MAX_SINGLE_COLUMN_PROBABILITY = _MAX_TOTAL_PROBABILITY / 10  # one column is weaker evidence
_MIN_NONZERO_COUNT = 5  # Among fewer values, half of the sum occurs by chance.
_MIN_MEAN_RATIO = 1.5  # The mean of the totals over the mean of the other rows.
_MIN_TOTAL_TO_PART_RATIO = 1.2  # The smallest total over the largest other row.
_MAX_RELATIVE_DIFFERENCE = 0.05  # Relative to the totals. A larger difference is not due to rounding.
_MAX_SEARCHED_COLUMNS = 3  # Columns that propose candidate rows, each at the cost of a sort.
_MIN_ROWS_PER_TOTAL = 3  # The total itself and two parts.
_MIN_LABEL_COUNT = 4  # Among fewer labels, one may hold half of the sum by chance.
_ROUNDING_SAMPLE_SIZE = 200
_MULTIPLE_TOLERANCE = 1e-9  # The relative floating-point error allowed in a multiple of a rounding unit.
_SUM_TOLERANCE = 1e-3  # Relative, since rounded values do not add up exactly.
_MIN_SUM_PROBABILITY = 3 * _SUM_TOLERANCE  # The lower bound for one sum, regardless of its number of digits.
# How statistical offices label an annual row: a word, period 13 or 0, or a bare year among longer labels.
SUMMARY_LABEL_PATTERN = r"(?i)\b(Q0?5|S03|annual|yearly|year|average|avg|mean)\b|M13$|^(\d{4}|13|0)(\.0)?$"
_MAX_LEVEL_COUNT = 30  # A column with more levels is searched only for SUMMARY_LABEL_PATTERN.
_MIN_RUN_LENGTH = 3
_MAX_COINCIDENCE_PROBABILITY = 1e-6
_MAX_PROBABILITY_IF_LABELLED = 1e-3
_ROUNDING_TOLERANCE = 0.75  # In units of the last digit, since both the mean and its parts were rounded.
_MIN_RELATIVE_SD = 1e-12  # A run that varies by less is constant.
_MIN_MATCHING_FRACTION = 0.9  # Of the summary rows. A few may have been revised.
# Each of these may follow a year, as in 2018 Q1.
_YEAR_PREFIX = r"(?i)^(?:\d{4}\W?)?"
_ANNUAL = rf"{_YEAR_PREFIX}(M13|Q05|(annual|year)(ly)?( (average|mean|avg))?)$|^\d{{4}}$"
_QUARTER = rf"{_YEAR_PREFIX}Q0?[1-4]$"
_MONTH = rf"{_YEAR_PREFIX}(M?(0?[1-9]|1[0-2])|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)$"


def find_subtotal_indices(columns: np.ndarray) -> list[int]:
    """Return the indices of rows that each hold the sums of the following run. `columns` has shape (columns, rows)."""
    probabilities: dict[tuple[int, ...], float] = {}
    for column in np.nan_to_num(columns):
        nonzero_indices = np.flatnonzero(column)
        if len(nonzero_indices) < _MIN_NONZERO_COUNT or column.min() < 0:
            continue
        values = column[nonzero_indices]
        # The sum covers the grand total, the subtotals and the parts.
        has_grand_total = abs(3 * values[0] - values.sum()) <= _SUM_TOLERANCE * values[0]
        starts, probability = _find_summed_runs(values, 1) if has_grand_total else ([], 1.0)
        starts, probability = ([0, *starts], probability) if starts else _find_summed_runs(values, 0)
        indices = tuple(nonzero_indices[starts].tolist())
        probabilities[indices] = probabilities.get(indices, 1) * probability
    # A column cannot reveal a group in which it is 0, so the longest list is the complete one.
    significant_indices = [
        indices for indices, probability in probabilities.items() if probability <= _MAX_TOTAL_PROBABILITY
    ]
    return [*max(significant_indices, key=len)] if significant_indices else []


def _find_summed_runs(values: np.ndarray, start: int) -> tuple[list[int], float]:
    """Return the indices, from `start` on, of positive values that equal the sum of the run after them.

    The second result is the probability of a coincidence. Return ([], 1.0) if the evidence is insufficient.
    """
    cumulative_sums = np.cumsum(values)
    are_integers = not (values % 1).any()
    starts = []
    while start < len(values):
        tolerance = 0 if are_integers else _SUM_TOLERANCE * values[start]
        target = cumulative_sums[start] + values[start]
        # Choose the nearest cumulative sum, since a part may be smaller than the tolerance.
        after = min(int(cumulative_sums.searchsorted(target)), len(values) - 1)
        end = min(after - 1, after, key=lambda index: abs(cumulative_sums[index] - target))
        if abs(cumulative_sums[end] - target) > tolerance:
            break
        starts.append(start)
        start = end + 1
    if 2 * start < len(values):
        return [], 1.0
    # Only distinct sums of several parts count, and none that a part equals: 1, 2, 3, 1, 2, 3 is a design, and
    # 2018.01, 2018.02 are merely close.
    has_several_parts = np.diff([*starts, start]) > 2
    sums = np.setdiff1d(values[starts][has_several_parts], np.delete(values, starts))
    if len(sums) < 2:
        return [], 1.0
    return starts, math.prod(max(1 / total if are_integers else 0, _MIN_SUM_PROBABILITY) for total in sums)


def find_total_row_mask(columns: np.ndarray, label_codes: Iterable[np.ndarray]) -> np.ndarray | None:
    """Return a mask of rows that hold the totals of all other rows, and so double the column sums, or None.

    `columns` has the shape (columns, rows). `label_codes` has the zero-based codes of each label column.
    """
    values = np.nan_to_num(columns)
    values = values[(values.min(axis=1) >= 0) & (np.count_nonzero(values, axis=1) >= _MIN_NONZERO_COUNT)]
    if not len(values):
        return None
    column_sums = values.sum(axis=1)
    for mask, multiplier in _iter_total_candidates(values, list(label_codes)):
        candidate_count = mask.sum()
        candidate_sums = values[:, mask].sum(axis=1)
        differences = np.abs(column_sums - candidate_sums - multiplier * candidate_sums)
        is_distinctive = candidate_sums / candidate_count > _MIN_MEAN_RATIO * (column_sums - candidate_sums) / (
            len(mask) - candidate_count
        )
        probabilities = []
        for index in np.flatnonzero(is_distinctive & (differences < _MAX_RELATIVE_DIFFERENCE * candidate_sums)):
            unit = find_rounding_unit(values[index])
            # Rounding changes a sum of n values by about √(n/12) units.
            if differences[index] <= unit * len(mask) ** 0.5:
                probabilities.append(2 * max(differences[index], unit / 2) / (candidate_sums[index] / candidate_count))
        if np.prod(np.minimum(probabilities, 1)) <= (
            _MAX_TOTAL_PROBABILITY if probabilities[1:] else _MAX_SINGLE_COLUMN_PROBABILITY
        ):
            return mask
    return None


def _iter_total_candidates(values: np.ndarray, label_codes: list[np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield (mask, multiplier) for rows that may be totals: the largest values, or the label with the largest sum.

    The other rows would sum to `multiplier` times the masked rows: 2 for a grand total with subtotals, and
    otherwise 1.
    """
    for column in values[:_MAX_SEARCHED_COLUMNS]:
        descending = np.sort(column)[::-1]
        top_count = int(np.abs(np.cumsum(descending) - column.sum() / 2).argmin()) + 1
        for candidate_count, multiplier in ((top_count, 1), (1, 2)):
            if (
                _MIN_ROWS_PER_TOTAL * candidate_count <= len(column)
                and descending[candidate_count - 1] > _MIN_TOTAL_TO_PART_RATIO * descending[candidate_count]
            ):
                yield column > descending[candidate_count], multiplier
        for codes in label_codes:
            if _MIN_LABEL_COUNT - 1 <= codes.max() < len(codes) / 2:
                yield codes == np.bincount(codes, column).argmax(), 1


def find_rounding_unit(column: np.ndarray) -> float:
    """Return the largest power of ten of which a sample of the positive values in `column` are all multiples."""
    multiples = column[column > 0][:_ROUNDING_SAMPLE_SIZE, None] / _ROUNDING_UNITS
    is_multiple = (np.abs(multiples - np.round(multiples)) < _MULTIPLE_TOLERANCE * multiples).all(axis=0)
    return float(_ROUNDING_UNITS[is_multiple.argmax() if is_multiple.any() else -1])


def find_mean_labels(labels: pl.Series, columns: np.ndarray) -> pl.Expr | None:
    """Return a condition on `labels` that selects rows which each hold the means of a neighboring run of rows.

    `labels` has the shape (rows,), and the other numeric `columns` (columns, rows). The condition uses `pl.first()`.
    """
    for condition, indices in _iter_mean_label_candidates(labels):
        run_length = _find_run_length(indices, len(labels))
        if run_length is None:
            continue
        run_offsets = np.arange(1, run_length + 1)
        probability = min(_compute_coincidence_probability(columns, indices, side * run_offsets) for side in (-1, 1))
        is_labelled = re.search(SUMMARY_LABEL_PATTERN, str(labels[int(indices[0])]))
        if probability <= (_MAX_PROBABILITY_IF_LABELLED if is_labelled else _MAX_COINCIDENCE_PROBABILITY):
            return condition
    return None


def _iter_mean_label_candidates(labels: pl.Series) -> Iterator[tuple[pl.Expr, np.ndarray]]:
    """Yield (condition, row indices) for each label that may mark rows of means."""
    if labels.n_unique() <= _MAX_LEVEL_COUNT:
        codes = labels.rank("dense").fill_null(0).to_numpy()
        for code in np.unique(codes):
            indices = np.flatnonzero(codes == code)
            yield pl.first().eq_missing(labels[int(indices[0])]), indices
    elif labels.dtype == pl.String:
        yield (
            pl.first().str.contains(SUMMARY_LABEL_PATTERN),
            labels.str.contains(SUMMARY_LABEL_PATTERN).arg_true().to_numpy(),
        )


def _find_run_length(indices: np.ndarray, row_count: int) -> int | None:
    """Return the number of rows that usually lie between two of `indices`, or None if they are irregular."""
    if len(indices) < 2:
        return None
    run_lengths = np.diff(indices) - 1
    run_length = int(np.bincount(run_lengths).argmax())
    is_regular = 2 * np.count_nonzero(run_lengths == run_length) * (run_length + 1) > row_count - 2 * run_length
    return run_length if is_regular and run_length >= _MIN_RUN_LENGTH else None


@np.errstate(all="ignore")
def _compute_coincidence_probability(columns: np.ndarray, indices: np.ndarray, run_offsets: np.ndarray) -> float:
    """Return the chance that rows `indices` would match the means of rows `indices + run_offsets` as well as they do.

    Return 1 unless they match in most of the columns that vary within a run.
    """
    run_indices = indices[:, None] + run_offsets
    is_complete = ((run_indices >= 0) & (run_indices < columns.shape[1])).all(axis=1)
    probabilities = []  # by matching column
    varying_count = 0
    for column in columns:
        runs = column[run_indices[is_complete]]
        errors = np.abs(column[indices[is_complete]] - runs.mean(axis=1))
        run_sds = runs.std(axis=1)
        is_informative = np.isfinite(errors) & (run_sds > _MIN_RELATIVE_SD * np.abs(runs[:, 0]))
        is_counter = (np.diff(runs, axis=1) == runs[:, 1:2] - runs[:, :1]).all()
        if is_counter or not is_informative.any():
            continue
        varying_count += 1
        tolerance = _ROUNDING_TOLERANCE * find_rounding_unit(np.abs(column))
        is_match = is_informative & (errors <= tolerance)
        if is_match.sum() >= _MIN_MATCHING_FRACTION * is_informative.sum():
            # Runs of one shape, as in a designed experiment, are evidence only once.
            distinct_sds = np.unique(run_sds[is_match].astype(np.float32))
            probabilities.append(np.minimum(2 * tolerance / distinct_sds, 1).prod())
    return float(np.prod(probabilities)) if 2 * len(probabilities) > varying_count else 1.0


def is_period_label(label: object) -> bool:
    """Return whether `label` denotes a year, a quarter or a month, such as 2018, Q1 or M01."""
    return any(re.match(pattern, str(label)) for pattern in (_ANNUAL, _QUARTER, _MONTH))


def find_coarser_periods(labels: pl.Series) -> pl.Series | None:
    """Return a mask of the years and quarters in a column that also lists all their months or quarters, or None."""
    is_year, is_quarter, is_month = (labels.str.contains(pattern) for pattern in (_ANNUAL, _QUARTER, _MONTH))
    if not (is_year | is_quarter | is_month).all():
        return None
    is_finest, periods_per_year = (is_month, 12) if is_month.any() else (is_quarter, 4)
    is_coarser = (~is_finest).fill_null(False)
    years = labels.str.extract(r"^(\d{4})").fill_null("").alias("year")
    period_counts = pl.DataFrame([years, labels.alias("label")]).filter(is_finest).unique()["year"].value_counts()
    complete_years = period_counts.filter(pl.col("count") == periods_per_year)["year"]
    return is_coarser if years.filter(is_coarser).is_in(complete_years.implode()).any() else None
