"""The term and the roles that `event` adds to a model."""

from dataclasses import replace

import numpy as np

from fitline.config.formula.syntax import PERIOD_NUMBER, Node
from fitline.config.specification import Role
from fitline.data.expressions import Expression, ExpressionBinder, TypedComputation
from fitline.data.table import Table
from fitline.models.design.model import BoundModel, Variable
from fitline.models.design.timing import COHORT_PERIOD_ROLE, EventTiming
from fitline.results.designs import REFERENCE_PERIOD


class _PeriodBinder(ExpressionBinder):
    """A binder that also supports the internal function that maps a time to its period number."""

    def compile_node(self, node: Node) -> TypedComputation:
        if not node.is_call(PERIOD_NUMBER):
            return super().compile_node(node)
        compute = self.compile_numeric(node.args[0])
        times = np.array([float(time.value) for time in node.args[1:]])
        return "number", lambda batch: np.searchsorted(times, compute(batch)).astype(float)


def add_event_time_term(model: BoundModel, timing: EventTiming | None, table: Table) -> BoundModel:
    """Return `model` with the event-time term and the cohort and cell roles, or unchanged without an event.

    Event time is the first term, so a predictor that is collinear with it is the one that is aliased.
    """
    if timing is None or model.event is None:
        return model
    time = model.roles[COHORT_PERIOD_ROLE]

    def bind_tree(tree: Node, source: str) -> Expression:
        """Bind `tree` without requiring the event date, since a missing date means never treated."""
        return replace(_PeriodBinder(table).bind(replace(tree, source=source)), required_columns=time.required_columns)

    times = [_make_number_node(value) for value in timing.times]
    period = Node("call", PERIOD_NUMBER, (time.tree, *times))
    cohort = Node("call", PERIOD_NUMBER, (model.event.tree, *map(_make_number_node, timing.cutoffs)))
    cell = _make_operator_node("+", _make_operator_node("*", cohort, _make_number_node(len(times))), period)
    periods_after_reference = _make_operator_node(
        "-", _make_operator_node("-", period, cohort), _make_number_node(REFERENCE_PERIOD)
    )
    is_treated = _make_operator_node("<", cohort, _make_number_node(timing.cells.control_cohort))
    event_time = _make_operator_node(
        "+", _make_operator_node("*", periods_after_reference, is_treated), _make_number_node(REFERENCE_PERIOD)
    )
    name = model.event.source
    return replace(
        model,
        variables=[
            Variable(name, bind_tree(event_time, name), True, True, reference=REFERENCE_PERIOD),
            *model.variables,
        ],
        terms=[(0,), *(tuple(variable + 1 for variable in term) for term in model.terms)],
        roles=model.roles
        | {COHORT_PERIOD_ROLE: bind_tree(cell, f"{time.source} by cohort"), Role.COHORT: bind_tree(cohort, "cohort")},
        timing=timing,
    )


def _make_number_node(value: float) -> Node:
    return Node("number", repr(float(value)))


def _make_operator_node(symbol: str, left: Node, right: Node) -> Node:
    return Node("operator", symbol, (left, right))
