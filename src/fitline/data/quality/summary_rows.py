"""Detect rows that summarize other rows, such as totals and means.

A row is dropped only if both its label and its numbers identify it. Either alone raises AmbiguousDataError. Each
numeric match has a probability of being a coincidence, and these probabilities are multiplied.
"""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.column_names import get_column_setting
from fitline.config.dataset import DatasetConfig
from fitline.data.quality.data_rows import format_skip_rows_setting
from fitline.data.quality.regional_aggregates import find_regional_aggregates
from fitline.data.quality.totals import (
    SUMMARY_LABEL_PATTERN,
    find_coarser_periods,
    find_mean_labels,
    find_subtotal_indices,
    find_total_row_mask,
    is_period_label,
)
from fitline.data.store import ROW_NUMBER_KEY, Block
from fitline.errors import AmbiguousDataError, quote_value

SUMMARY_ROW_REASON = "summing up other rows"
_MAX_COINCIDENCE_PROBABILITY = 1e-5
_MAX_FOOTER_ROWS = 10
_PROBE_ROW_COUNT = 2_000  # Subtotals are searched for only if some occur within this many rows of either end.
_MAX_HANDMADE_ROW_COUNT = 100_000
_NOTE_PATTERN = r"(sources?|notes?|quelle|f[ou]e?nte) ?:.*"
_TOTAL_PATTERN = rf"(grand |sub-?)?totals?\b.{{0,20}}|sum|summe|(ins)?gesamt|totale?|totaal|{_NOTE_PATTERN}"
_SUBTOTAL_PATTERN = re.compile(
    r"(?i)\b((sub|sous)?-?total[ei]?s?|totaal|sum|summa|razem|celkem|yhteensä|итого|всего)\b"
    r"|summe\b|gesamt|\w all$|[小合总總][计計]"
)
_STATISTIC_PATTERN = r"mean|average|avg|mediana?|mittelwert|moyenne|promedio|st(an)?d(ard)?\.? ?dev(iation|\.)?"
# These are also names and codes, so they count only if the numbers match too.
_ABBREVIATION_PATTERN = r"s\.?d\.?|std|s\.?e\.?m?|var(iance)?|min(imum)?\.?|max(imum)?\.?|n|count"
MAX_NUMERIC_COLUMNS = 12  # Bounds the work on a wide table.
_MAX_NUMERIC_COLUMNS_IF_LONG = 3  # For a table that is too long to be handmade.
MAX_LABEL_COLUMNS = 4  # A label is in one of the first text columns.
_MIN_LAST_BLOCK_ROWS = 99  # A shorter last block is read together with the previous block.
_MIN_TOTAL_TO_PART_RATIO = 1.2  # A sum is distinctive if it exceeds its largest part by this factor.
_MAX_COUNTED_PARTS = 6  # Each part after the first makes a coincidence ten times less likely.
_ROUNDING_UNITS = 10.0 ** -np.arange(10)
_MULTIPLE_TOLERANCE = 1e-4  # In rounding units: the floating-point error allowed in a rounded value.
_MAX_ROUNDING_ERROR = 0.501  # In rounding units, with a margin for floating-point error.
_MAX_RELATIVE_UNIT = 0.1  # Relative to the column's SD. With a coarser rounding unit, a match is no evidence.


@dataclass(frozen=True)
class SummaryRowDetector:
    """Finds the summary rows of one file. Rows are identified by their row numbers in that file."""

    blocks: list[Block]
    numeric_keys: list[str]
    text_names_by_key: dict[str, str]
    dataset: DatasetConfig

    def find_summary_rows(self) -> list[int]:
        """Return the numbers of the rows that are certainly summaries. Raise AmbiguousDataError for uncertain ones."""
        return (
            self._find_subtotals()
            or self._find_coarser_periods()
            or self._find_period_means()
            or self._find_footer_summaries()
            or self._check_labeled_totals()
            or self._check_scattered_totals()
        )

    def _load_column(self, key: str, blocks: list[Block]) -> pl.Series:
        """Return the column `key` of `blocks` as one Series, with nulls for missing values."""
        return pl.concat(pl.Series(block.load([key])[key], nan_to_null=True) for block in blocks)

    def _get_row_numbers(self, mask: pl.Series) -> list[int]:
        return self._load_column(ROW_NUMBER_KEY, self.blocks).filter(mask).cast(pl.Int64).to_list()

    def _find_coarser_periods(self) -> list[int]:
        """Return the annual or quarterly rows of a file that also lists their months or quarters."""
        for key in list(self.text_names_by_key)[:MAX_LABEL_COLUMNS]:
            if not is_period_label(self._load_column(key, self.blocks[:1]).drop_nulls().first()):
                continue
            mask = find_coarser_periods(self._load_column(key, self.blocks))
            if mask is not None:
                return self._get_row_numbers(mask)
        return []

    def _find_period_means(self) -> list[int]:
        """Return the rows that are labeled as means of neighboring rows.

        Raise AmbiguousDataError if the label is unclear.

        The first rows show which label marks a mean, and that label then selects rows in the whole file.
        """
        number_keys = self.numeric_keys[:MAX_NUMERIC_COLUMNS]
        columns = self._load_matrix(self.blocks[:1], number_keys)[1:, :_PROBE_ROW_COUNT]
        for key in [*list(self.text_names_by_key)[:MAX_LABEL_COLUMNS], *number_keys[:MAX_LABEL_COLUMNS]]:
            other_columns = columns[[other != key for other in number_keys]]
            condition = find_mean_labels(self._load_column(key, self.blocks[:1]).head(_PROBE_ROW_COUNT), other_columns)
            if condition is None:
                continue
            labels = self._load_column(key, self.blocks)
            mask = labels.to_frame().select(condition).to_series()
            row_numbers = self._get_row_numbers(mask)
            if labels.filter(mask).cast(pl.String).fill_null("").str.contains(SUMMARY_LABEL_PATTERN).all():
                return row_numbers
            return self._raise_unless_regional(
                row_numbers, "holds the means of neighboring rows", format_skip_rows_setting(row_numbers, self.dataset)
            )
        return []

    def _load_matrix(self, blocks: list[Block], keys: list[str]) -> np.ndarray:
        """Return an array of shape (1 + keys, rows): the row numbers, followed by the numeric columns `keys`."""
        batches = (block.load({ROW_NUMBER_KEY, *keys}) for block in blocks)
        return np.hstack([np.array([batch[key] for key in (ROW_NUMBER_KEY, *keys)]) for batch in batches])

    def _load_text_rows(self, row_numbers: list[int]) -> pl.DataFrame:
        """Return the text columns of the rows with `row_numbers`."""
        batches = (pl.DataFrame(block.load([ROW_NUMBER_KEY, *self.text_names_by_key])) for block in self.blocks)
        return pl.concat(
            batch.filter(batch[ROW_NUMBER_KEY].cast(pl.Int64).is_in(row_numbers)) for batch in batches
        ).drop(ROW_NUMBER_KEY)

    def _raise_unless_regional(
        self, row_numbers: list[int], finding: str, exclude_setting: str, keep_setting: str = "`footer: 0`"
    ) -> list[int]:
        """Raise AmbiguousDataError about the suspected rows, or return [] if they include a regional aggregate.

        An aggregate such as World is checked at the fit instead, since a filter may still remove it.
        """
        text_rows = self._load_text_rows(row_numbers)
        for column in text_rows:
            levels = pl.concat(block.load([column.name])[column.name] for block in self.blocks).drop_nulls().unique()
            if set(column) & set(find_regional_aggregates(levels.head(limits.MAX_COEFFICIENTS).to_list())):
                return []
        label = ", ".join(filter(None, text_rows.row(0)[:MAX_LABEL_COLUMNS])) if self.text_names_by_key else ""
        raise AmbiguousDataError(
            f"{self.blocks[0].first_file}, row {row_numbers[0]} {finding}"
            f"{f' ({quote_value(label)})' if label else ''}. "
            f"Set {exclude_setting} to leave such rows out, or {keep_setting} if they are data.",
            exclude_setting,
            keep_setting,
        )

    def _find_subtotals(self) -> list[int]:
        """Return the labeled rows that sum the run above or below them. Raise AmbiguousDataError for unlabeled ones."""
        keys = self.numeric_keys[:MAX_NUMERIC_COLUMNS]
        for side, direction, edge_blocks in (("above", -1, self.blocks[-2:]), ("below", 1, self.blocks[:1])):
            if not find_subtotal_indices(self._load_matrix(edge_blocks, keys)[1:, ::direction][:, :_PROBE_ROW_COUNT]):
                continue
            matrix = self._load_matrix(self.blocks, keys)[:, ::direction]
            if row_numbers := sorted(matrix[0, find_subtotal_indices(matrix[1:])].astype(int).tolist()):
                labels = self._load_text_rows(row_numbers).rows()
                if labels and all(any(_SUBTOTAL_PATTERN.search(cell or "") for cell in cells) for cells in labels):
                    return row_numbers
                return self._raise_unless_regional(
                    row_numbers,
                    f"holds the sums of the rows {side} it",
                    format_skip_rows_setting(row_numbers, self.dataset),
                )
        return []

    def _find_footer_summaries(self) -> list[int]:
        """Return the last rows if they are labeled summaries of all rows above. Raise AmbiguousDataError if unsure."""
        is_long = sum(block.row_count for block in self.blocks) > _MAX_HANDMADE_ROW_COUNT
        keys = self.numeric_keys[: _MAX_NUMERIC_COLUMNS_IF_LONG if is_long else MAX_NUMERIC_COLUMNS]
        first_tail_block = -2 if self.blocks[-1].row_count < _MIN_LAST_BLOCK_ROWS else -1
        last_matrix = self._load_matrix(self.blocks[first_tail_block:], keys)
        tail_length = min(_MAX_FOOTER_ROWS, last_matrix.shape[1] - 1)
        if not tail_length:
            return []
        row_numbers = last_matrix[0, -tail_length:].astype(int)
        tail = last_matrix[1:, -tail_length:]
        labels = self._get_footer_labels(tail_length)
        value_counts = np.isfinite(tail).sum(axis=0)
        # A row with all its numbers is an observation that cites its source, not a footnote.
        is_complete = value_counts == len(keys) if len(keys) > 1 else np.zeros(tail_length, bool)
        labels = [
            "" if complete and re.fullmatch(f"(?i){_NOTE_PATTERN}", label) else label
            for label, complete in zip(labels, is_complete, strict=True)
        ]
        earlier_matrices = (self._load_matrix([block], keys)[1:] for block in self.blocks[:first_tail_block])
        match_counts, probabilities = _match_summary_statistics(earlier_matrices, last_matrix[1:], tail_length)
        for start in range(tail_length):
            numeric_rows = [row for row in range(start, tail_length) if value_counts[row]]
            matching_rows = [row for row in numeric_rows if 2 * match_counts[start, row] > value_counts[row]]
            start_matches = start in matching_rows
            all_labeled = all(labels[row] for row in numeric_rows)
            has_summary_label = re.fullmatch(f"(?i)({_TOTAL_PATTERN}|{_STATISTIC_PATTERN}):?", labels[start])
            # A single row labeled Max may be a person, so all its numbers must match.
            is_labeled_match = (
                start_matches
                and all_labeled
                and (has_summary_label or numeric_rows[1:] or match_counts[start, start] == value_counts[start] > 1)
            )
            if (
                is_labeled_match
                and match_counts[start, start] > 1
                and (numeric_rows[1:] or probabilities[start, start] < 1)
            ):
                return row_numbers[numeric_rows].tolist()
            if (
                start_matches
                and (matching_rows[1:] or not numeric_rows[1:])
                and probabilities[start, matching_rows].prod() <= _MAX_COINCIDENCE_PROBABILITY
            ):
                reason = "holds the sums, or another summary, of the rows above it"
            elif is_labeled_match or (has_summary_label and (all_labeled or (start_matches and matching_rows[1:]))):
                reason = "looks like a totals row or a note"
            else:
                continue
            footer_row_count = (self.dataset.footer or 0) + tail_length - start
            return self._raise_unless_regional(row_numbers[start:].tolist(), reason, f"`footer: {footer_row_count}`")
        return []

    def _get_footer_labels(self, tail_length: int) -> list[str]:
        """Return the summary label, or "", of each of the last `tail_length` rows.

        A label that also occurs in another row is a category, such as a rating of "Average", and is ignored.
        """
        labels = [""] * tail_length
        pattern = f"(?i)({_TOTAL_PATTERN}|{_STATISTIC_PATTERN}|{_ABBREVIATION_PATTERN}):?"
        for column in self.blocks[-1].load(list(self.text_names_by_key)[:MAX_LABEL_COLUMNS]).values():
            tail = column[-tail_length:].to_list()
            for index, label in enumerate(tail, tail_length - len(tail)):
                if label and re.fullmatch(pattern, label) and (column == label).sum() == 1:
                    labels[index] = label
        return labels

    def _check_labeled_totals(self) -> list[int]:
        """Raise AmbiguousDataError if the first text column labels a row as a total or mean. Otherwise return []."""
        key, name = next(iter(self.text_names_by_key.items()), ("", ""))
        for block in self.blocks if key and not get_column_setting(self.dataset.types, name) else []:
            batch = block.load([ROW_NUMBER_KEY, key])
            is_total = batch[key].str.contains(r"(?i)^((grand |sub-?)?totals?|mean|mittelwert|summe):?$")
            if is_total.any():
                row_numbers = batch[ROW_NUMBER_KEY][is_total.arg_true().to_numpy()].astype(int).tolist()
                types = json.dumps(self.dataset.types | {name: "text"}, ensure_ascii=False)
                return self._raise_unless_regional(
                    row_numbers,
                    "is labelled as a total",
                    format_skip_rows_setting(row_numbers, self.dataset),
                    f"`types: {types}`",
                )
        return []

    def _check_scattered_totals(self) -> list[int]:
        """Raise AmbiguousDataError if some rows, anywhere, sum to the total of the others. Otherwise return []."""
        if not self.numeric_keys or sum(block.row_count for block in self.blocks) > _MAX_HANDMADE_ROW_COUNT:
            return []
        all_row_numbers, *columns = self._load_matrix(self.blocks, self.numeric_keys[:MAX_NUMERIC_COLUMNS])
        texts = (pl.concat(block.load([key])[key] for block in self.blocks) for key in list(self.text_names_by_key)[:2])
        labels = (text.fill_null("").rank("dense").to_numpy() - 1 for text in texts)
        is_total = find_total_row_mask(np.array(columns), labels)
        if is_total is None:
            return []
        row_numbers = all_row_numbers[is_total].astype(int).tolist()
        return self._raise_unless_regional(
            row_numbers, "holds the sums of other rows", format_skip_rows_setting(row_numbers, self.dataset)
        )


@np.errstate(all="ignore")
def _match_summary_statistics(
    earlier_matrices: Iterable[np.ndarray], last_matrix: np.ndarray, tail_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compare the last `tail_length` rows with statistics (sum, mean, SD, ...) of the rows above each possible start.

    Return two (start, row) arrays: the most columns in which the row matches one statistic of all rows above
    `start`, and the probability of a coincidence. Each matrix has the shape (columns, rows).
    """
    tail = last_matrix[:, -tail_length:]
    if not len(tail):
        return np.zeros((tail_length, tail_length)), np.ones((tail_length, tail_length))
    count, total, squares, low, high = _compute_cumulative_statistics(
        itertools.chain(earlier_matrices, [last_matrix[:, :-tail_length]]), tail[:, :-1]
    )
    mean = total / count
    centered_squares = np.maximum(squares - total * mean, 0)
    sd = np.sqrt(centered_squares / (count - 1))
    summaries = np.array(
        [total, mean, sd, np.sqrt(centered_squares / count), sd**2, sd / np.sqrt(count), low, high, count]
    )
    multiples = tail[..., None] / _ROUNDING_UNITS
    is_multiple = np.abs(multiples - np.round(multiples)) < _MULTIPLE_TOLERANCE
    unit = _ROUNDING_UNITS[np.where(is_multiple.any(axis=2), is_multiple.argmax(axis=2), -1)][:, None, :]
    errors = summaries[..., None] - tail[:, None, :]
    is_match = np.abs(errors) <= _MAX_ROUNDING_ERROR * unit  # (summary, column, start, row)
    probabilities = np.ones(is_match.shape)
    # A match is weak evidence if the rounding is coarse, or if the value occurs elsewhere in the column.
    is_repeated = (last_matrix[:, None, -_PROBE_ROW_COUNT:] == tail[..., None]).sum(axis=2) > 1
    relative_unit = unit / sd[..., None]
    probabilities[1:6] = np.where((relative_unit < _MAX_RELATIVE_UNIT) & ~is_repeated[:, None, :], relative_unit, 1)
    is_distinctive = np.abs(total) > _MIN_TOTAL_TO_PART_RATIO * np.maximum(high, -low)
    sum_probabilities = 10.0 ** -np.minimum(count - 1, _MAX_COUNTED_PARTS)
    probabilities[0] = np.where(is_distinctive & (low * high >= 0), sum_probabilities, 1)[..., None]
    match_counts = is_match.sum(axis=1).max(axis=0)
    row_probabilities = np.where(is_match, np.nan_to_num(probabilities, nan=1), 1).prod(axis=1).min(axis=0)
    return match_counts, row_probabilities


def _compute_cumulative_statistics(matrices: Iterable[np.ndarray], tail: np.ndarray) -> list[np.ndarray]:
    """Return the count, sum, sum of squares, minimum and maximum, each of shape (columns, 1 + tail rows).

    Entry i covers all rows of `matrices` and the first i rows of `tail`.
    """
    sums = np.zeros((3, len(tail)))
    low = np.full(len(tail), np.inf)
    high = np.full(len(tail), -np.inf)
    for matrix in matrices:
        is_present = ~np.isnan(matrix)
        filled = np.where(is_present, matrix, 0)
        sums += is_present.sum(axis=1), filled.sum(axis=1), np.einsum("ij,ij->i", filled, filled)
        low = np.fmin(low, np.fmin.reduce(matrix, 1))
        high = np.fmax(high, np.fmax.reduce(matrix, 1))
    is_present = ~np.isnan(tail)
    filled = np.where(is_present, tail, 0)
    running = np.cumsum(np.concatenate([sums[..., None], [is_present, filled, filled**2]], axis=2), axis=2)
    extrema = (
        extremum.accumulate(np.column_stack([initial, tail]), 1)
        for extremum, initial in ((np.fmin, low), (np.fmax, high))
    )
    return [*running, *extrema]
