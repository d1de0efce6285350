"""Convert the cells of a block to stored values, using the format inferred for their column."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.column_names import get_column_setting
from fitline.config.dataset import ReadOptions
from fitline.data.parsing.column_statistics import DEFAULT_MISSING_TOKENS, DIGIT_CODE_FORMAT, QUOTED_NA, CellFormat
from fitline.data.parsing.dates import has_utc_offsets, parse_dates
from fitline.data.parsing.numbers import NUMERIC_CELL_MARKER, is_ascii
from fitline.data.store import ColumnBatch
from fitline.data.table import LOCAL_TIME_SUFFIX


@dataclass(frozen=True)
class MissingValueMarkers:
    """The tokens and sentinel numbers that mean a missing value in one column."""

    configured_tokens: list[str] | None  # From the config's `missing`, or None if that is not set.
    tokens: list[str]  # The tokens that are missing in a column of numbers or dates.
    numbers: list[float]

    @classmethod
    def from_settings(cls, settings: ReadOptions, column_name: str) -> MissingValueMarkers:
        """Combine the dataset-wide `missing` list, or else the default tokens, with the column's own list."""
        dataset_tokens = settings.global_missing_values
        column_tokens = get_column_setting(settings.missing_values_by_column, column_name)
        configured_tokens = (
            None
            if dataset_tokens is None and column_tokens is None
            else [*(dataset_tokens or []), *(column_tokens or [])]
        )
        tokens = [*(DEFAULT_MISSING_TOKENS if dataset_tokens is None else []), *(configured_tokens or [])]
        sentinels = _parse_numeric_tokens(tuple(configured_tokens or []))
        with np.errstate(over="ignore"):  # A file may store a sentinel value in single precision.
            numbers = [number for sentinel in sentinels for number in (sentinel, float(np.float32(sentinel)))]
        return cls(configured_tokens, [*tokens, QUOTED_NA] if "NA" in tokens else tokens, numbers)

    def mask_sentinels(self, numbers: np.ndarray) -> np.ndarray:
        """Return `numbers` with each sentinel number replaced by NaN."""
        return np.where(np.isin(numbers, self.numbers), np.nan, numbers) if self.numbers else numbers


@lru_cache(maxsize=256)
def _parse_numeric_tokens(tokens: tuple[str, ...]) -> list[float]:
    """Return the tokens that are numbers as floats, and drop the others."""
    return pl.Series(tokens, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().to_list()


def parse_plain_numbers(
    cells: pl.Series, missing_markers: MissingValueMarkers, point_is_decimal: bool
) -> np.ndarray | None:
    """Return `cells` as floats with NaN for missing values, or None if any is neither missing nor a plain number.

    A plain number is finite, and has no thousands separator, decimal comma or unit.
    """
    is_numeric_dtype = cells.dtype.is_numeric()
    if not (is_numeric_dtype or point_is_decimal):
        return None
    numbers = cells.cast(pl.Float64, strict=False).to_numpy()
    is_invalid = np.isinf(numbers) if is_numeric_dtype else ~np.isfinite(numbers)
    if is_invalid.any() and (is_numeric_dtype or not cells.filter(is_invalid).is_in(missing_markers.tokens).all()):
        return None
    return missing_markers.mask_sentinels(numbers)


@dataclass
class ColumnConverter:
    """Converts the blocks of one column of one sheet, and records the levels and UTC offsets that it encounters."""

    cell_format: CellFormat
    missing_markers: MissingValueMarkers
    is_quoted: bool
    levels: set[str] = field(default_factory=set)  # The levels seen so far, up to just over limits.COEFFICIENTS.
    has_offsets: bool = False

    def __call__(self, cells: pl.Series) -> ColumnBatch:
        """Return the converted values by column key. Dates with UTC offsets get a second column in local time."""
        key = cells.name
        cell_format = self.cell_format
        missing_markers = self.missing_markers
        if cell_format.dtype == "text":
            return {key: self._convert_text(cells)}
        text = cells.cast(pl.String)
        text = NUMERIC_CELL_MARKER + text if cells.dtype.is_float() else text
        text = text.replace(missing_markers.configured_tokens, None) if missing_markers.configured_tokens else text
        batch = {key: missing_markers.mask_sentinels(cell_format.parse(text).to_numpy())}
        if cell_format.dtype == "date" and missing_markers.configured_tokens:
            sentinel_days = parse_dates(
                pl.Series(missing_markers.configured_tokens), cell_format.notation, first_year=cell_format.first_year
            ).to_numpy()
            batch[key] = np.where(np.isin(np.floor(batch[key]), sentinel_days), np.nan, batch[key])
        if cell_format.dtype == "date" and has_utc_offsets(text):
            self.has_offsets = True
            batch[key + LOCAL_TIME_SUFFIX] = parse_dates(
                text, cell_format.notation, with_offset=False, first_year=cell_format.first_year
            ).to_numpy()
        return batch

    def _convert_text(self, cells: pl.Series) -> pl.Series:
        """Return `cells` as normalized strings with missing tokens as null, and add new values to `levels`."""
        text = cells.cast(pl.String)
        if cells.dtype.is_float():
            text = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        missing_tokens = _list_text_missing_tokens(self.missing_markers, self.cell_format, self.is_quoted)
        if 0 < len(self.levels) <= limits.MAX_COEFFICIENTS and self.levels.difference(missing_tokens).issuperset(
            text.unique().drop_nulls()
        ):
            return text
        is_all_ascii = is_ascii(text)
        if not is_all_ascii:
            text = text.str.strip_prefix(NUMERIC_CELL_MARKER)
        if missing_tokens:
            text = text.replace(missing_tokens, None)
        if not is_all_ascii:
            text = text.str.replace_many({"\xa0": " ", QUOTED_NA: "NA"}).str.normalize("NFC")
        if len(self.levels) <= limits.MAX_COEFFICIENTS:
            self.levels |= set(text.unique()[: limits.MAX_COEFFICIENTS + 2].to_list()) - {None}
        return text


def _list_text_missing_tokens(
    missing_markers: MissingValueMarkers, cell_format: CellFormat, is_quoted: bool
) -> list[str]:
    """Return the tokens that mean a missing value in a text column, where the default tokens may be real values."""
    if cell_format == DIGIT_CODE_FORMAT:
        return list(dict.fromkeys(missing_markers.tokens))
    if missing_markers.configured_tokens is None:
        return ["NA"] if is_quoted else []
    return list(
        dict.fromkeys(
            [*missing_markers.configured_tokens, QUOTED_NA]
            if "NA" in missing_markers.configured_tokens
            else missing_markers.configured_tokens
        )
    )
