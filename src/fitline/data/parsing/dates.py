"""Parse dates, times of day and durations in their common written formats."""

import re
from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta
from functools import cache
from itertools import groupby, pairwise

import polars as pl

DATE_ORDERS = ("day-first", "month-first", "year-first")
_MONTH_OR_WEEKDAY_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[A-Za-z]{0,6}"
DATE_LIKE_PATTERN = (
    r"^(\d{1,4}[-/.]\d\d?([-/.]\d|$)|\d\d([-/.]|[A-Za-z]{3})\d{4}$"
    rf"|.{{0,14}}\b{_MONTH_OR_WEEKDAY_NAME}[-/., ]+\d"
    rf"|\d{{4}}[-/., ]*{_MONTH_OR_WEEKDAY_NAME}\b"
    r"|\d{4}\W?[QqMmWw]\d|([Qq][1-4]\W|[1-4][Qq]|[Ww]\d\d?\W)\d\d)"
)
QUARTER_PATTERN = r"(?i)^(\d{4})\W?Q([1-4])$|^(?:Q([1-4])\W+|([1-4])Q)(\d\d|\d{4})$"
ISO_WEEK_PATTERN = r"(?i)^(\d{4})\W?W(\d\d?)$|^W(\d\d?)\W(\d{4})$"
_DATE_RANGE = r"^(\d{4}-\d\d-\d\d)/(\d{4}-\d\d-\d\d)$"  # pandas' format for a week. Other spans stay text.
SHORT_DATE_PATTERN = r"^(\d\d)[-/.](\d\d?)[-/.](\d\d?)$"
# Applied in order, these rules normalize each date to three parts separated by dashes.
_NORMALIZATION_RULES = (
    (r"^(\d\.\d+|\d+\.\d)\.\d\d$", ""),  # 1.2.10 is a version number
    (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),
    (r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b", "${1}${2}"),
    (r"^(\d\d)([A-Za-z]{3})(\d{4})$", "${1}-${2}-${3}"),
    (r"^((?:19|20)\d\d)[-/](\d\d)$|^(\d\d)[-/.]((?:19|20)\d\d)$", "${1}${4}-${2}${3}-1"),
    (r"^(\d{4})\W?[Mm](\d\d?)$", "${1}-${2}-1"),
    (ISO_WEEK_PATTERN, "${1}${4}-W${2}${3}-1"),
    (r"^(\d{4})[-/., ]*([A-Za-z]{3,9})$", "${2}-${1}"),
    (r"^(\d{4})[-/., ]+([A-Za-z]{3,9})[-/., ]+(\d\d?)$", "${3}-${2}-${1}"),
    (r"[-/., ]+", "-"),
    (r"^([A-Za-z]+-(?:\d\d|\d{4}))$", "1-${1}"),
)
_BEFORE_TWO_DIGIT_YEAR = r"^((?:\d\d?|[A-Za-z]+)-\w+-)"
_TIME_OF_DAY = (
    r"(?i)[T ,]+(?<hour>[0-9]{1,2}):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9](?:\.[0-9]+)?))? ?"
    r"(?<half>[AP]M)? ?(?:Z|UTC|GMT|(?<sign>[-+])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?$"
)
# The ISO format that databases write. Polars parses it ten times as fast as the general patterns.
_TIMESTAMP = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ]([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]$"
_TIMESTAMP_TO_SECONDS = (
    pl.first().str.replace("T", " ", literal=True).str.to_datetime("%F %T", strict=False, cache=False).dt.epoch("s")
)
_QUARTER_STARTS = frozendict({"Q1": "1-Jan", "Q2": "1-Apr", "Q3": "1-Jul", "Q4": "1-Oct"})
_SEASON = r"^[0-9]{4}[-/][0-9]{2}$"
_MONTH_AND_NUMBER = r"^[A-Za-z]+\W\d\d$"
_DOTTED_MONTH = r"(0[1-9]|1[0-2])\.(19|20)\d\d"
_SPREADSHEET_EPOCH = 25569  # The serial number of 1970-01-01.
_MAX_PLAUSIBLE_SERIAL = 60_000  # A day in 2064. A larger number is unlikely to be a date.
# The range of values of each numeric date encoding. The ranges do not overlap.
_SERIAL_RANGE = 1e4, 1e5
_COMPACT_DATE_RANGE = 1e7, 3e7
_UNIX_SECONDS_RANGE = 1e8, 1e10
_UNIX_MILLISECONDS_RANGE = 1e11, 1e13
_MAX_CACHED_DATES = 100_000

# Days since 1970 by date order, first year and text. Blocks repeat the same dates, and normalization is slow.
_parsed_date_cache: dict[tuple[str, int], dict[str | None, float | None]] = defaultdict(dict)
DEFAULT_FIRST_YEAR = 1940  # Two-digit years run from here to 2039, unless that splits a run of years.
_MAX_STEP_IN_RUN = 10  # Years this close together belong to one run, however sparse the column is.
DURATION_LIKE_PATTERN = r"^-?(\d+ days?,? \+?)?\d+:[0-5]\d|(?i)^(PT\d+[HMS]|\d+ ?h ?\d+ ?m|\d+ ?m(in)? ?\d+ ?s)"
_UNIT_DURATION = r"(?i)^(?:PT)?(?:(?<h>\d+) ?h)? ?(?:(?<m>\d+) ?m(?:in)?)? ?(?:(?<s>\d+(?:\.\d+)?) ?s)?$"
_COLON_DURATION = (
    r"(?i)^(?<minus>-)?(?:(?<days>\d+) days?,? \+?)?(?<first>\d+):(?<second>[0-5]\d(?:\.\d+)?)"
    r"(?::(?<third>[0-5]\d(?:\.\d+)?))? ?(?<half>[AP]M)?$"
)


def parse_timestamps(cells: pl.Series) -> pl.Series | None:
    """Return fractional days since 1970 if every non-null cell is a valid YYYY-MM-DD hh:mm:ss, or else None."""
    if not cells.str.contains(_TIMESTAMP).all():
        return None
    seconds = cells.to_frame().select(_TIMESTAMP_TO_SECONDS)
    days = seconds.select(pl.first() // 86400 + pl.first() % 86400 / 86400).to_series()
    return days if days.null_count() == cells.null_count() else None


def parse_dates(
    cells: pl.Series, order: str, with_offset: bool = True, first_year: int = DEFAULT_FIRST_YEAR
) -> pl.Series:
    """Return days since 1970-01-01, with null where a cell is not a date.

    `order` decides only ambiguous dates such as 01/02/2024 and 24-01-15. `with_offset` applies UTC offsets, and
    otherwise local time is kept. Two-digit years fall in the century from `first_year`.
    """
    if (timestamps := parse_timestamps(cells)) is not None:
        return timestamps
    date_texts = strip_time_of_day(cells)
    days = parse_days(date_texts, order, first_year)
    if not (date_texts != cells).any():
        return days
    time_texts = cells.str.slice(date_texts.str.len_chars())
    distinct_times = time_texts.unique()
    return days + time_texts.replace_strict(
        distinct_times, _parse_day_fraction(distinct_times, with_offset), return_dtype=pl.Float64
    )


def strip_time_of_day(cells: pl.Series) -> pl.Series:
    return cells.str.replace(_TIME_OF_DAY, "")


def parse_days(date_texts: pl.Series, order: str, first_year: int = DEFAULT_FIRST_YEAR) -> pl.Series:
    """Return days since 1970, or null, for dates without a time of day. Each distinct text is parsed once."""
    distinct_texts = date_texts.unique(maintain_order=True)
    return date_texts.replace_strict(
        distinct_texts, _parse_distinct_days(distinct_texts, order, first_year), return_dtype=pl.Float64
    )


def find_two_digit_years(date_texts: pl.Series, days: pl.Series) -> frozenset[int]:
    """Return the years, from 0 to 99, of the `date_texts` that have no century. `days` are their parsed values."""
    lacks_century = ~date_texts.str.contains(r"\d{4}")
    if not lacks_century.any():
        return frozenset()
    years = days.filter(lacks_century).drop_nulls().cast(pl.Int32).cast(pl.Date).dt.year()
    return frozenset((years % 100).unique())


def _parse_distinct_days(date_texts: pl.Series, order: str, first_year: int) -> pl.Series:
    """Return days since 1970 for distinct `date_texts`, using a cache.

    The result is all null if the texts are seasons (2011-12) or days without a year (Jan-24).
    """
    if date_texts.str.contains(f"{_SEASON}|{_MONTH_AND_NUMBER}").any() and (
        _are_seasons(date_texts) or _are_days_without_year(date_texts)
    ):
        return pl.Series(dtype=pl.Float64).extend_constant(None, len(date_texts))
    if len(_parsed_date_cache[order, first_year]) > _MAX_CACHED_DATES:
        _parsed_date_cache[order, first_year] = {}
    cached_days = _parsed_date_cache[order, first_year]
    cells = date_texts.to_list()
    if uncached_cells := [cell for cell in cells if cell not in cached_days]:
        normalize_expression, parse_expression = _build_date_expressions(order, first_year)
        cached_days.update(
            zip(
                uncached_cells,
                pl.Series(uncached_cells, dtype=pl.String)
                .to_frame()
                .select(normalize_expression)
                .select(parse_expression)
                .to_series(),
                strict=True,
            )
        )
    return pl.Series([cached_days[cell] for cell in cells], dtype=pl.Float64)


@cache
def _build_date_expressions(order: str, first_year: int) -> tuple[pl.Expr, pl.Expr]:
    """Return two Polars expressions: one normalizes date text, and the other parses the result to days since 1970.

    The steps are combined because each Polars call costs more than parsing the cells of a small file.
    """
    text = pl.first().str.replace(SHORT_DATE_PATTERN, "${3}-${2}-${1}") if order == "year-first" else pl.first()
    quarter = text.str.replace(QUARTER_PATTERN, "Q${2}${3}${4}-${1}${5}").str.replace_many(_QUARTER_STARTS)
    text = pl.when(text.str.contains(QUARTER_PATTERN)).then(quarter).otherwise(text)
    start, end = (pl.first().str.extract(_DATE_RANGE, group) for group in (1, 2))
    span = end.str.to_date("%F", strict=False) - start.str.to_date("%F", strict=False)
    text = pl.when(span == timedelta(days=6)).then(start).otherwise(text)
    for pattern, replacement in _NORMALIZATION_RULES:
        text = text.str.replace_all(pattern, replacement)
    for century, years in groupby(range(first_year, first_year + 100), lambda year: year // 100):
        two_digit_years = "|".join(f"{year % 100:02}" for year in years)
        text = text.str.replace(f"{_BEFORE_TWO_DIGIT_YEAR}({two_digit_years})$", f"${{1}}{century}${{2}}")
    formats_by_pattern = {
        r"\d{4}-W\d\d?-[1-7]": "%G-W%V-%u",
        r"\d{4}-\d+-\d+": "%Y-%m-%d",
        r"\d\d?-\d\d?-\d{4}": "%m-%d-%Y" if order == "month-first" else "%d-%m-%Y",
        r"\d\d?-[A-Za-z]+-\d{4}": "%d-%B-%Y",
        r"[A-Za-z]+-\d\d?-\d{4}": "%B-%d-%Y",
    }
    dates = (
        pl.first().str.extract(f"^{pattern}$", 0).str.to_date(date_format, strict=False)
        for pattern, date_format in formats_by_pattern.items()
    )
    return text, pl.coalesce(dates).cast(pl.Int32).cast(pl.Float64)


def _are_seasons(cells: pl.Series) -> bool:
    """Return whether each cell such as 2011-12 names two consecutive years, and so is a season, not a month."""
    candidates = cells.filter(cells.str.contains(_SEASON))
    return (
        len(candidates) > 0 and ((candidates.str.head(4).cast(int) + 1) % 100 == candidates.str.tail(2).cast(int)).all()
    )


def _are_days_without_year(cells: pl.Series) -> bool:
    """Return whether cells such as Jan-24 mean a day of the month, because the numbers vary more than the months."""
    candidates = cells.filter(cells.str.contains(_MONTH_AND_NUMBER))
    if len(candidates) < 2 or not candidates.str.tail(2).cast(int).is_between(1, 31).all():
        return False
    return candidates.str.head(-3).rle_id().n_unique() < candidates.str.tail(2).rle_id().n_unique() and (
        candidates.str.head(-3).n_unique() < candidates.str.tail(2).n_unique()
    )


def has_time_zone(date_text: str) -> bool:
    """Return whether `date_text` ends in a time with Z, UTC, GMT or a numeric UTC offset."""
    return bool(re.search(r"(?i):[0-9.]+ ?([AP]M)? ?(Z|UTC|GMT|[-+][0-9]{2}(:?[0-9]{2})?)$", date_text))


def has_utc_offsets(cells: pl.Series) -> bool:
    """Return whether any cell ends in a time with a numeric UTC offset, such as +02:00."""
    return cells.str.contains(r":[0-9.]+ ?(?i:[AP]M)? ?[-+][0-9]{2}(:?[0-9]{2})?$").any()


def _parse_day_fraction(cells: pl.Series, with_offset: bool) -> pl.Series:
    """Return each time of day as a fraction of a day, converted to UTC if `with_offset`."""

    def get_group(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64).fill_null(0)

    pm_hours = pl.when(pl.col("half").str.to_uppercase() == "PM").then(12).otherwise(0)
    hour = pl.when(pl.col("half").is_null()).then(get_group("hour")).otherwise(get_group("hour") % 12 + pm_hours)
    offset_minutes = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (
        get_group("zone_hour") * 60 + get_group("zone_minute")
    )
    seconds = (hour * 60 + get_group("minute") - (offset_minutes if with_offset else 0)) * 60 + get_group("second")
    return cells.str.extract_groups(_TIME_OF_DAY).struct.unnest().select(seconds / 86400).to_series()


def are_serial_dates(column_name: str, cells: pl.Series, sentinels: list[float]) -> bool:
    """Return whether a column holds spreadsheet serial dates: its name says date, and its numbers span 1970 to 2064."""
    if not re.search(r"(?i)^day$|(^|[\W_])(date|datum|fecha)($|[\W_])", column_name):
        return False
    numbers = cells.cast(pl.Float64, strict=False).drop_nans().drop_nulls()
    numbers = numbers.filter(~numbers.is_in(sentinels))
    return len(numbers) > 0 and numbers.is_between(_SPREADSHEET_EPOCH, _MAX_PLAUSIBLE_SERIAL).all()


def are_dotted_months(cells: pl.Series, missing_tokens: list[str]) -> bool:
    """Return whether all cells are months such as 10.2023, with at least three distinct values.

    One such cell could be a number, but measurements do not always have a year as their decimals.
    """
    present_cells = (cell for cell in cells if cell and cell not in missing_tokens)
    if cells.dtype != pl.String or not re.fullmatch(_DOTTED_MONTH, next(present_cells, "")):
        return False
    cells = cells.filter(~cells.is_in(missing_tokens))
    return cells.n_unique() > 2 and cells.str.contains(f"^{_DOTTED_MONTH}$").all()


def convert_numeric_dates(numbers: pl.Series) -> pl.Series:
    """Return days since 1970 for serial numbers, YYYYMMDD, or Unix seconds or milliseconds, told apart by magnitude."""
    number = pl.first()
    compact = number.cast(pl.Int64, strict=False).cast(pl.String).str.to_date("%Y%m%d", strict=False).cast(pl.Int32)
    days = (
        pl.when(number.is_between(*_SERIAL_RANGE)).then(number - _SPREADSHEET_EPOCH)
        .when(number.is_between(*_COMPACT_DATE_RANGE)).then(compact)
        .when(number.is_between(*_UNIX_SECONDS_RANGE)).then(number / 86_400)
        .when(number.is_between(*_UNIX_MILLISECONDS_RANGE)).then(number / 86_400_000)
    )  # fmt: skip
    return numbers.to_frame().select(days).to_series()


def find_first_year(two_digit_years: Collection[int]) -> int | None:
    """Return the start of the 100-year window that keeps `two_digit_years` (0 to 99) in one run.

    Return None if the years cover the whole century, so that no window can be told from another.
    """
    years = sorted(DEFAULT_FIRST_YEAR + (year - DEFAULT_FIRST_YEAR) % 100 for year in two_digit_years)
    if len(years) < 2:
        return DEFAULT_FIRST_YEAR
    step_across_pivot = years[0] + 100 - years[-1]
    inner_steps = {later: later - earlier for earlier, later in pairwise(years)}
    year_after_break = max(inner_steps, key=inner_steps.__getitem__)
    longest_step = inner_steps.pop(year_after_break)
    second_longest_step = max(inner_steps.values(), default=0)
    if step_across_pivot > min(longest_step, max(2 * second_longest_step, _MAX_STEP_IN_RUN)):
        return DEFAULT_FIRST_YEAR
    if longest_step in (step_across_pivot, second_longest_step):
        return DEFAULT_FIRST_YEAR if step_across_pivot > _MAX_STEP_IN_RUN else None
    # The run is placed in the past, unless it would then start before 1900.
    return year_after_break - 100 if year_after_break >= 2000 else year_after_break


def parse_durations(cells: pl.Series, short_is_minutes: bool) -> pl.Series:
    """Return durations and times of day in hours, with null where a cell is neither.

    With `short_is_minutes`, a two-part value such as 59:30 is minutes and seconds, not hours and minutes.
    """

    def get_group(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64).fill_null(0)

    pm_hours = pl.when(pl.col("half").str.to_uppercase() == "PM").then(12).otherwise(0)
    first = pl.col("first").cast(pl.Float64)
    hours = pl.when(pl.col("half").is_null()).then(first).otherwise(first % 12 + pm_hours)
    clock_hours = (hours * 3600 + get_group("second") * 60 + get_group("third")) / 3600
    if short_is_minutes:
        clock_hours = pl.when(pl.col("third").is_null()).then(clock_hours / 60).otherwise(clock_hours)
    # In Python's and pandas' format for a negative duration, "-1 days +23:00:00", the sign applies only to the days.
    sign = pl.when(pl.col("minus").is_null()).then(1).otherwise(-1)
    total_hours = (
        pl.when(pl.col("days").is_null())
        .then(sign * clock_hours)
        .otherwise(sign * 24 * get_group("days") + clock_hours)
    )
    unit_hours = pl.when(pl.coalesce("h", "m", "s").is_not_null()).then(
        get_group("h") + get_group("m") / 60 + get_group("s") / 3600
    )
    groups = [cells.str.extract_groups(pattern).struct.unnest() for pattern in (_COLON_DURATION, _UNIT_DURATION)]
    return groups[0].hstack(groups[1]).select(total_hours.fill_null(unit_hours)).to_series()
