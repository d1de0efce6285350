"""Detect a two-way fixed-effects regression whose treatment starts at different times."""

import numpy as np
import polars as pl

from fitline.config.specification import Role
from fitline.data.expressions import Expression
from fitline.models.design.design import Design, is_time_column
from fitline.results.designs import StaggeredAdoption
from fitline.results.effects import Effect, Shape

_MIN_ADOPTION_DATES = 2


def detect_staggered_adoption(design: Design, effect: Effect) -> StaggeredAdoption | None:
    """Describe the treatment of `effect` if it switches from 0 to 1 at several dates and never reverts, else return
    None.
    """
    model = design.model
    variable_index = effect.moved[0]
    factors = _find_entity_and_time(design)
    if not factors or not isinstance(variable_index, int) or effect.shape not in (Shape.SWITCH, Shape.LEVEL):
        return None
    treatment = model.variables[variable_index].expression
    if treatment.dtype == "text" or effect.levels > 2:
        return None
    entity, time = factors
    expressions = {"entity": entity, "time": time, "treated": treatment}

    def find_switch_times(batch_rows: pl.DataFrame) -> pl.DataFrame:
        """Return each entity's last untreated time (`until`) and first treated time (`start`)."""
        times = pl.col("time")
        last_untreated = pl.when(pl.col("treated") == 0).then(times).max()
        first_treated = pl.when(pl.col("treated") == 1).then(times).min()
        return batch_rows.group_by("entity").agg(until=last_untreated, start=first_treated)

    blocks = design.iter_fitted_values([column for expression in expressions.values() for column in expression.columns])
    parts = (
        find_switch_times(pl.DataFrame({name: expression(batch) for name, expression in expressions.items()}))
        for batch in blocks
    )
    switching = pl.concat(parts).group_by("entity").agg(pl.max("until"), pl.min("start")).drop_nulls()
    date_count = switching["start"].n_unique()
    if date_count < _MIN_ADOPTION_DATES or np.any(switching["until"].to_numpy() >= switching["start"].to_numpy()):
        return None
    return StaggeredAdoption(treatment.source, entity.source, time.source, date_count)


def _find_entity_and_time(design: Design) -> tuple[Expression, Expression] | None:
    """Return the entity and time expressions if both have fixed effects, absorbed or as categories, else None."""
    model = design.model
    levels = design.coding.levels
    factors = [(design.sample_statistics.group_counts[role], expression) for role, expression in model.absorbed.items()]
    factors += [
        (len(levels[index].names), model.variables[index].expression) for index in levels if (index,) in model.terms
    ]
    factors.sort(key=lambda factor: -factor[0])
    times = [
        expression
        for _, expression in factors
        if expression.dtype != "text" and all(is_time_column(column, model) for column in expression.columns)
    ]
    others = [expression for _, expression in factors if expression not in times]
    return (model.roles.get(Role.ENTITY, others[0]), times[0]) if times and others else None
