"""Sort an event study's entities into cohorts, choose the controls, and find the rows that have no comparison."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.specification import Role
from fitline.data.expressions import Expression
from fitline.data.parsing.periods import Resolution, get_period_starts
from fitline.data.store import ColumnBatch
from fitline.data.table import LOCAL_TIME_SUFFIX, Column, format_column_value
from fitline.data.times import convert_to_common_clock, parse_times
from fitline.data.transforms.panel import count_periods_between
from fitline.errors import DataError, format_count, quote_value
from fitline.models.design.selection import RowSelection
from fitline.models.design.timing import COHORT_PERIOD_ROLE, EventTiming
from fitline.numerics.cohorts import CohortCells
from fitline.results.dataset import ColumnDtype
from fitline.results.designs import REFERENCE_PERIOD, format_adoption_date_hint

ALWAYS_TREATED_REASON = "of entities that were treated from the start"
NO_CONTROLS_REASON = "in periods with no untreated entity"
NO_REFERENCE_REASON = "that cannot be compared with the period before treatment"
_FIRST_SUNDAY = 3  # 1970-01-04
# If a smaller fraction of periods have rows, the times are survey waves, numbered in order.
_MIN_CALENDAR_COVERAGE = 0.75


def find_event_timing(selection: RowSelection) -> EventTiming | None:
    """Return the periods, cohorts and usable cohort-period cells of an event study, or None without `event`.

    The control cohort is the never treated, or else the last treated.
    """
    model = selection.model
    if model.event is None:
        return None
    expressions = {"entity": model.roles[Role.ENTITY], "time": model.roles[COHORT_PERIOD_ROLE], "date": model.event}
    batches = (selection.load_rows(block, Counter()) for block in selection.table.blocks)
    rows = pl.concat(_evaluate_expressions(expressions, batch) for batch in batches)
    if rows.is_empty():  # `compute_sample_statistics` records why.
        return None
    _check_event_dates(rows, *expressions.values())
    times = _fill_missing_periods(rows["time"].unique().sort().to_numpy(), expressions["time"].columns[0])
    cutoffs = _find_cutoffs(rows, times, expressions["time"], model.event)
    cohorts = np.searchsorted(cutoffs, rows["date"].to_numpy())  # A missing date sorts last: never treated.
    periods = np.searchsorted(times, rows["time"].to_numpy())
    entities = rows["entity"].rank("dense").to_numpy().astype(np.int32) - 1
    control = int(cohorts.max())
    _require_treated_and_controls(np.unique(cohorts), times, expressions["time"].dtype, model.event)

    cell_values, cell_codes = np.unique(cohorts * len(times) + periods, return_inverse=True)
    cell_cohorts, cell_periods = np.divmod(cell_values, len(times))
    has_control = np.isin(cell_periods, cell_periods[(cell_cohorts == control) & (cell_periods < control)])
    is_candidate = has_control & (cell_cohorts > 0)
    is_kept = _select_comparable_cells(
        CohortCells(cell_cohorts, cell_periods, control), is_candidate, entities, cell_codes
    )
    cells = CohortCells(cell_cohorts[is_kept], cell_periods[is_kept], control)
    _require_few_event_times(cells, len(times), expressions["time"])
    reasons = {
        ALWAYS_TREATED_REASON: cell_cohorts == 0,
        NO_CONTROLS_REASON: ~has_control & (cell_cohorts > 0),
        NO_REFERENCE_REASON: is_candidate & ~is_kept,
    }
    first_rows = np.unique(entities[is_kept[cell_codes]], return_index=True)[1]
    return EventTiming(
        times,
        expressions["time"].dtype,
        cutoffs,
        cells,
        dict(sorted(Counter(cohorts[is_kept[cell_codes]][first_rows].tolist()).items())),
        {reason: cell_values[is_excluded] for reason, is_excluded in reasons.items() if is_excluded.any()},
    )


def _evaluate_expressions(expressions: Mapping[str, Expression], batch: ColumnBatch) -> pl.DataFrame:
    """Return a column for each of `expressions`, and `local_time` and `local_date` without their UTC offsets."""
    values = {name: expression(batch) for name, expression in expressions.items()}
    for name in ("time", "date"):
        values[f"local_{name}"] = batch.get(_get_column(expressions[name]).key + LOCAL_TIME_SUFFIX, values[name])
    return pl.DataFrame(values)


def _get_column(expression: Expression) -> Column:
    """Return the column that `expression` names, or a description of its values if it is computed."""
    if expression.tree.kind == "name":
        return expression.columns[0]
    return Column("", expression.source, expression.dtype)


def _find_cutoffs(rows: pl.DataFrame, times: np.ndarray, time: Expression, event: Expression) -> np.ndarray:
    """Return, for each period in `times`, the largest value of `event` that is in that period or an earlier one.

    A treatment belongs to the period that contains it. One that falls between two periods belongs to the later.
    """
    periods = rows.select("time", "local_time").unique("time", keep="first").sort("time")
    events = rows.select("date", "local_date").drop_nans().unique("date", keep="first").sort("date")
    event_values = events["date"].to_numpy()
    period_times = parse_times(_get_column(time), periods["time"].to_numpy(), periods["local_time"].to_numpy())
    if time.dtype == event.dtype == "number":
        are_years = period_times is not None and period_times.resolution is Resolution.YEAR
        cohorts = np.searchsorted(times, np.floor(event_values) if are_years else event_values)
    else:
        event_times = parse_times(_get_column(event), event_values, events["local_date"].to_numpy())
        if period_times is None or event_times is None:
            raise DataError(
                f"{quote_value(event.source)} has the type {event.dtype}, "
                f"but {quote_value(time.source)} has {time.dtype}. "
                "Give both the same type under `types`, and list any code for never under `missing`.",
                ("event",),
            )
        period_days, event_days = convert_to_common_clock(period_times, event_times)
        _refuse_event_within_sunday_week(period_days, event_days, time, event)
        # The periods that have no rows were interpolated, and so may start a little early or late.
        calendar_days = np.interp(times, periods["time"].to_numpy(), period_days)
        if (resolution := period_times.resolution) is not Resolution.INSTANT:
            half_period = (get_period_starts(period_days[:1], resolution, shift=1) - period_days[0]) / 2
            calendar_days = get_period_starts(calendar_days + half_period, resolution)
        cohorts = np.searchsorted(calendar_days, get_period_starts(event_days, resolution))
    cutoffs = np.full(len(times) + 1, -np.inf)
    np.maximum.at(cutoffs, cohorts, event_values)
    return np.maximum.accumulate(cutoffs[:-1])


def _refuse_event_within_sunday_week(
    period_days: np.ndarray, event_days: np.ndarray, time: Expression, event: Expression
) -> None:
    """Raise DataError if a treatment falls between two Sundays, which may be either the starts or the ends of weeks."""
    are_sunday_weeks = (period_days % 7 == _FIRST_SUNDAY).all() and (np.diff(period_days) == 7).any()
    if not are_sunday_weeks or (np.floor(event_days) % 7 == _FIRST_SUNDAY).all():
        return

    def format_setting(centering: int) -> str:
        week, treated_week = (f'"floor(({column.source} + {centering}) / 7)"' for column in (time, event))
        return f"`derive: {{week_number: {week}, treated_week: {treated_week}}}`"

    raise DataError(
        f"{quote_value(event.source)} falls between the Sundays of {quote_value(time.source)}. "
        f"If those start their weeks, give the dataset {format_setting(4)}. "
        f"If they end them, give it {format_setting(3)}. Then set `time: week_number` "
        "and `event: treated_week`.",
        ("event",),
    )


def _select_comparable_cells(
    cells: CohortCells, is_kept: np.ndarray, entities: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return `is_kept` narrowed to the reference cells and the cells that have an identified effect.

    `entities` and `codes` have each row's entity and cell. The function recurses, because dropping one cell can
    disconnect another. Raise DataError if no treated cell remains.
    """
    remaining = CohortCells(cells.cohorts[is_kept], cells.periods[is_kept], cells.control_cohort)
    is_kept_row = is_kept[codes]
    has_an_effect = (
        remaining.find_identified_cells(entities[is_kept_row], (np.cumsum(is_kept) - 1)[codes[is_kept_row]])
        if is_kept.any()
        else is_kept[:0]
    )
    if not (remaining.event_times[has_an_effect] >= 0).any():
        raise DataError(
            "no treated period can be compared. A cohort needs rows in the period just before its treatment and in "
            "a later one, and untreated entities need rows in both.",
            ("event",),
        )
    still_kept = is_kept.copy()
    still_kept[is_kept] = has_an_effect | (remaining.event_times == REFERENCE_PERIOD)
    return (
        is_kept if np.array_equal(still_kept, is_kept) else _select_comparable_cells(cells, still_kept, entities, codes)
    )


def _fill_missing_periods(times: np.ndarray, column: Column) -> np.ndarray:
    """Return the sorted `times` with the periods that have no rows interpolated, counted as for a lag.

    Irregular or sparse times are returned unchanged.
    """
    order = np.arange(len(times))
    try:
        numbers = np.append(0, np.cumsum(count_periods_between(times, order[:-1], order[1:], column)[0]))
    except DataError:  # The times have no regular frequency.
        return times
    return (
        np.interp(np.arange(numbers[-1] + 1), numbers, times)
        if len(times) > _MIN_CALENDAR_COVERAGE * numbers[-1]
        else times
    )


def _check_event_dates(rows: pl.DataFrame, entity: Expression, time: Expression, event: Expression) -> None:
    """Raise DataError if `event` varies within an entity, or seems to use 0 or a negative code for never treated."""
    name = quote_value(event.source)
    dates = rows.select("entity", "date").unique(maintain_order=True)
    first_time = rows["time"].to_numpy().min()
    is_indicator = dates["date"].drop_nans().is_in([0.0, 1.0]).all()
    varying = dates.filter(pl.col("entity").is_duplicated())
    if is_indicator and len(varying):
        raise DataError(
            f"{name} is 0 or 1, but `event` needs the {time.source} in which each entity was first treated. Give the "
            f"dataset {format_adoption_date_hint(event.source, time.source, entity.source)}, and set `event: adopted`.",
            ("event",),
        )
    if len(varying):
        example_entity = varying["entity"][0]
        values = varying.filter(pl.col("entity") == example_entity)["date"][:2]
        shown = " and ".join(format_column_value(value, event.dtype) or "a blank" for value in values)
        raise DataError(
            f"{name} must be the same in all rows of an entity, "
            f"but {entity.source} {format_column_value(example_entity, entity.dtype)} "
            f"has {shown}. For the earliest, derive min({event.source}, by = {entity.source}).",
            ("event",),
        )
    # Other software writes never as 0, which would pass for a treatment in or before the first period.
    nonpositive_dates = dates.filter(pl.col("date") <= 0)["date"]
    if not len(nonpositive_dates) or event.dtype != "number":
        return
    code = format_column_value(nonpositive_dates[0], "number")
    finding = f"{name} is {code} for {format_count(len(nonpositive_dates), 'entity', 'entities')}"
    advice = f"If that means never treated, give the dataset `missing: {{{event.source}: {code}}}`."
    if first_time > 0:
        raise DataError(
            f"{finding}, which is no {time.source}. {advice} If it means from the start, `filter` them out.", ("event",)
        )
    if first_time == 0 and not dates["date"].is_nan().any() and not _get_column(event).skip_sentinel_check:
        raise DataError(
            f"{finding}, and blank for none. {advice} "
            f"If it means from the start, set `missing: {{{event.source}: []}}`.",
            ("event",),
        )


def _require_few_event_times(cells: CohortCells, period_count: int, time: Expression) -> None:
    """Raise DataError if the times since treatment, which each have a coefficient, are more than the limit."""
    event_time_count = len(np.unique(cells.event_times))
    if event_time_count > limits.MAX_COEFFICIENTS:
        raise DataError(
            f"{quote_value(time.source)} has {period_count:,} periods, which give {event_time_count:,} times since "
            f"treatment. The limit is {limits.MAX_COEFFICIENTS:,}. Use `aggregate` or `filter` for fewer periods.",
            ("event",),
        )


def _require_treated_and_controls(
    cohorts: np.ndarray, times: np.ndarray, time_kind: ColumnDtype, event: Expression
) -> None:
    """Raise DataError unless a cohort is first treated after the first period, while another is still untreated."""
    first, last = (format_column_value(time, time_kind) for time in times[[0, -1]])
    treated_cohorts = cohorts[(cohorts > 0) & (cohorts < len(times))]
    if not len(treated_cohorts):
        raise DataError(
            f"no entity is first treated after {first} and by {last}, so none is seen both before and after. "
            f"{quote_value(event.source)} must hold the time of first treatment, or a blank for never.",
            ("event",),
        )
    if treated_cohorts[0] == cohorts[-1]:
        raise DataError(
            f"no entity is still untreated in {format_column_value(times[treated_cohorts[0]], time_kind)}, so the "
            "effect cannot be told from that of time. It takes some that are treated later, or never (a blank).",
            ("event",),
        )
