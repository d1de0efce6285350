"""A regression's settings, bound to the columns of a table. No row is read here."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from fitline.config.base import ScalarValue
from fitline.config.column_names import make_column_key
from fitline.config.formula.expansion import Formula, Term, expand_formula
from fitline.config.formula.syntax import (
    CATEGORY_FUNCTIONS,
    OFFSET,
    SPLINE,
    Node,
    make_column_node,
    parse_expression,
    parse_spline_df,
)
from fitline.config.specification import ROLE_CONFIG_PATHS, Role, Specification, make_fixed_effect_role
from fitline.config.summary import SummaryOptions
from fitline.data.column_usage import YEAR_KEYS
from fitline.data.expressions import (
    Expression,
    bind_composite_key,
    bind_condition,
    bind_expression,
    parse_column_or_expression,
    rebind_expression,
)
from fitline.data.table import Column, Table
from fitline.errors import ConfigError, prefix_config_path, quote_value
from fitline.models.design.instruments import Instruments, bind_instruments
from fitline.models.design.timing import COHORT_PERIOD_ROLE, EventTiming
from fitline.models.design.weighting import Weighting

_WEIGHTING_KEYS = frozendict(
    precision="weights", sampling="sampling_weights", trials="trials", exposure="exposure", frequency="frequency"
)


@dataclass(frozen=True)
class Variable:
    """One variable of a model's terms: a number, a category or a spline."""

    name: str
    expression: Expression
    is_categorical: bool
    is_explicit_category: bool  # wrapped in C(), whatever its dtype
    spline_df: int = 0  # nonzero for a spline, whose argument is `expression`
    reference: ScalarValue | None = None  # the reference level, if the model fixes it

    @property
    def is_plain_number(self) -> bool:
        """Whether the variable is an untransformed numeric column of the table."""
        return self.expression.tree.kind == "name" and not self.is_categorical and not self.spline_df


@dataclass(frozen=True)
class BoundModel:
    """A regression's response, terms, weights and row conditions, as expressions on one table."""

    response: Expression
    variables: list[Variable]
    terms: list[tuple[int, ...]]  # indices into `variables`
    intercept: bool
    weighting: Weighting
    filter: Expression | None
    holdout: Expression | None
    roles: dict[str, Expression]  # by `Role`, or `make_fixed_effect_role`
    time: Column | None = None  # a missing value here does not drop the row
    instruments: Instruments = field(default_factory=Instruments)
    event: Expression | None = None  # when the entity was first treated; missing means never
    timing: EventTiming | None = None  # of `event`, once the rows have been read

    @property
    def predictor_columns(self) -> list[Column]:
        return _collect_columns([variable.expression for variable in self.variables])

    @property
    def value_columns(self) -> list[Column]:
        """The table columns that the response, variables, weights, roles and instruments use."""
        return _collect_columns(self._value_expressions)

    @property
    def required_columns(self) -> list[Column]:
        """The table columns in which a missing value drops the row."""
        return list(
            {
                c.key: c for expression in self._value_expressions if expression for c in expression.required_columns
            }.values()
        )

    @property
    def _value_expressions(self) -> list[Expression | None]:
        return [
            self.response,
            *(variable.expression for variable in self.variables),
            *self.weighting.by_role.values(),
            *self.roles.values(),
            *self.instruments.columns,
        ]

    @property
    def columns(self) -> list[Column]:
        """All table columns that the model reads, including those that only select rows."""
        conditions = [*_collect_columns([self.filter, self.holdout, self.event]), *filter(None, [self.time])]
        return list({column.key: column for column in [*self.value_columns, *conditions]}.values())

    @property
    def number_columns(self) -> list[Column]:
        """The table columns that a pass must load once the rows are selected and their level codes are cached."""
        numbers = [variable.expression for variable in self.variables if not variable.is_categorical]
        return _collect_columns([self.response, *numbers, *self.weighting.by_role.values(), *self.instruments.columns])

    @property
    def absorbed(self) -> dict[str, Expression]:
        """The expression of each absorbed factor, by role."""
        return {role: expression for role, expression in self.roles.items() if not isinstance(role, Role)}

    @property
    def input_columns(self) -> list[Column]:
        """The table columns that a prediction needs."""
        expressions = [variable.expression for variable in self.variables]
        return _collect_columns([*expressions, *self.absorbed.values(), self.weighting.offset])

    @property
    def weighting_columns(self) -> list[Column]:
        return _collect_columns(list(self.weighting.by_role.values()))

    @property
    def test_columns(self) -> list[Column]:
        """The table columns needed to score the model on a test table."""
        return [*self.input_columns, *self.weighting_columns, *_collect_columns([self.response, self.filter])]

    def rebind_to_table(self, table: Table) -> BoundModel:
        """Return the model bound to a test `table`, without a holdout, instruments, or roles that are not absorbed."""
        variables = [
            replace(variable, expression=rebind_expression(variable.expression, table)) for variable in self.variables
        ]
        return BoundModel(
            response=rebind_expression(self.response, table),
            variables=variables,
            terms=self.terms,
            intercept=self.intercept,
            weighting=self.weighting.map_expressions(lambda expression: rebind_expression(expression, table)),
            filter=self.filter and rebind_expression(self.filter, table),
            holdout=None,
            roles={role: rebind_expression(expression, table) for role, expression in self.absorbed.items()},
        )


def _collect_columns(expressions: list[Expression | None]) -> list[Column]:
    """Return the distinct table columns that `expressions` use, in order of first use."""
    return list({c.key: c for expression in expressions if expression for c in expression.columns}.values())


def bind_model(spec: Specification, table: Table) -> BoundModel:
    """Bind the settings in `spec` to the columns of `table`. Raise ConfigError if they do not form a valid model."""
    bind_optional = partial(_bind_optional, table)
    weighting = Weighting(
        **{role: bind_optional(getattr(spec, key), _bind_number, key) for role, key in _WEIGHTING_KEYS.items()}
    )
    time = _find_time_column(table)
    roles = _bind_roles(spec, table, time)
    event = bind_optional(spec.event, _bind_entry, "event")
    if event:
        roles |= _bind_event_roles(event, roles.get(Role.ENTITY), table)
    formula = _build_formula(spec, table, _collect_columns([*weighting.by_role.values(), *roles.values(), event]))
    with prefix_config_path("formula" if spec.formula else "y"):
        response = bind_expression(formula.response, table)
        if spec.family_traits.is_probability and not spec.trials:
            response = _binarize_text_response(response, table)
        response = _require_numeric(response)
    with prefix_config_path("formula" if spec.formula else "x"):
        offsets = [term for term in formula.terms if any(node.is_call(OFFSET) for node in term)]
        weighting = _add_offsets(weighting, offsets, spec.family_traits.is_count, table)
        variables, terms = _bind_terms([term for term in formula.terms if term not in offsets], table)
        intercept = formula.intercept and spec.intercept
        if any(len(term) == 1 and _is_same_expression(variables[term[0]].expression, response) for term in terms):
            raise ConfigError(f"{quote_value(response.source)} is y, so it cannot also be a predictor.")
        if event and any(_is_same_expression(variable.expression, event) for variable in variables):
            raise ConfigError(f"{quote_value(event.source)} is the `event`, so it cannot also be a predictor.")
        if not terms and not event:
            raise ConfigError("the model has no predictor.")
    condition = bind_optional(spec.filter, bind_condition, "filter")
    holdout = bind_optional(spec.holdout, bind_condition, "validate", "holdout")
    with prefix_config_path("instruments"):
        term_expressions = [[variables[index].expression for index in term] for term in terms]
        instruments = bind_instruments(spec.instruments, term_expressions, response, table)
    return BoundModel(
        response, variables, terms, intercept, weighting, condition, holdout, roles, time, instruments, event
    )


def bind_summary(spec: SummaryOptions, table: Table) -> BoundModel:
    """Bind a summary as a model with variables but no y or terms, to select and weight rows as a regression does."""
    bind_optional = partial(_bind_optional, table)
    with prefix_config_path("columns"):
        variables = [_bind_variable(parse_column_or_expression(entry, table), table) for entry in spec.columns]
    roles: dict[str, Expression] = {}
    if by := bind_optional(spec.by, _bind_category, "by"):
        roles[Role.GROUP] = by
    if table.settings.entity:
        roles[Role.ENTITY] = bind_composite_key(table.settings.entity, table)
    return BoundModel(
        response=bind_expression(parse_expression("0"), table),
        variables=variables,
        terms=[],
        intercept=False,
        weighting=Weighting(
            sampling=bind_optional(spec.sampling_weights, _bind_number, "sampling_weights"),
            frequency=bind_optional(spec.frequency, _bind_number, "frequency"),
        ),
        filter=bind_optional(spec.filter, bind_condition, "filter"),
        holdout=None,
        roles=roles,
    )


def _bind_optional(
    table: Table, text: str | None, binder: Callable[[str, Table], Expression], *config_path: str
) -> Expression | None:
    """Return `binder(text, table)`, or None if `text` is None. Errors are prefixed with `config_path`."""
    with prefix_config_path(*config_path):
        return None if text is None else binder(text, table)


def _bind_event_roles(event: Expression, entity: Expression | None, table: Table) -> dict[str, Expression]:
    """Validate `event` and return an event study's absorbed roles. Time replaces the cell until cohorts are known."""
    if entity is None or table.settings.time is None:
        raise ConfigError(
            "an event study follows entities over time. Set the dataset's `entity` and `time`.", ("event",)
        )
    time = bind_expression(make_column_node(table.settings.time), table)
    if event.dtype not in ("number", "date") or not event.columns:
        raise ConfigError(
            f"this must be a column that gives, as a {time.dtype} "
            f"like {quote_value(time.source)}, when each entity was "
            "first treated, with a blank for never. List any word for never under the dataset's `missing`.",
            ("event",),
        )
    return {make_fixed_effect_role(0): entity, COHORT_PERIOD_ROLE: time}


def _bind_roles(spec: Specification, table: Table, time: Column | None) -> dict[str, Expression]:
    """Return the expression of each grouping role, such as the clusters, entity, absorbed factors and time."""
    roles: dict[str, Expression] = {}
    for role, source in spec.roles.items():
        with prefix_config_path(*ROLE_CONFIG_PATHS[role]):
            roles[role] = _bind_entry(source, table)
    if table.settings.entity:
        roles[Role.ENTITY] = bind_composite_key(table.settings.entity, table)
    for index, source in enumerate(spec.absorb):
        with prefix_config_path("absorb"):
            roles[make_fixed_effect_role(index)] = _bind_category(source, table)
    if spec.in_time:
        if time is None:
            raise ConfigError("these errors run along the dataset's `time`. Set it.", ("errors",))
        roles[Role.TIME] = bind_expression(make_column_node(time.name), table)
    return roles


def _add_offsets(weighting: Weighting, offsets: list[Term], is_count: bool, table: Table) -> Weighting:
    """Return `weighting` with the sum of the formula's `offset()` terms.

    For a count family, the sum is stored as the exposure exp(offset), so that y is modeled as a rate.
    """
    if not offsets:
        return weighting
    if any(len(term) > 1 for term in offsets):
        raise ConfigError("an offset has no coefficient, so it cannot interact. Add it as a term of its own.")
    parts = tuple(term[0].args[0] for term in offsets)
    total = parts[0] if len(parts) == 1 else Node("operator", "+", parts, " + ".join(part.source for part in parts))
    if not is_count:
        return replace(weighting, offset=_require_numeric(bind_expression(total, table)))
    if weighting.exposure:
        raise ConfigError("`exposure` is an offset already. Give it or `offset()`, not both.")
    exposure = total.args[0] if total.is_call("log") else Node("call", "exp", (total,), f"exp({total.source})")
    return replace(weighting, exposure=_require_numeric(bind_expression(exposure, table)))


def _find_time_column(table: Table) -> Column | None:
    """Return the configured `time` column, or else the table's only date column or only year column, or None."""
    if table.settings.time is not None:
        return table.get_column(table.settings.time)
    usable = [column for column in table.columns if not column.problem and not column.is_empty]
    dates = [column for column in usable if column.dtype == "date"]
    years = [column for column in usable if column.dtype == "number" and column.key in YEAR_KEYS]
    candidates = dates or years
    return candidates[0] if len(candidates) == 1 else None


def _bind_variable(node: Node, table: Table) -> Variable:
    """Bind `node` as a spline, a category (text, boolean or wrapped in `C()`) or a number."""
    is_explicit_category = node.is_call(*CATEGORY_FUNCTIONS)
    is_spline = node.is_call(SPLINE)
    expression = bind_expression(node.args[0] if is_explicit_category or is_spline else node, table)
    if not expression.columns:
        raise ConfigError(f"{quote_value(node.source)} uses no column.")
    if is_spline and expression.dtype == "text":
        raise ConfigError(f"{quote_value(expression.source)} is text, so it has no curve. Write it without {SPLINE}().")
    if is_spline:
        return Variable(node.source, expression, False, False, parse_spline_df(node))
    return Variable(
        node.source, expression, is_explicit_category or expression.dtype in ("text", "truth"), is_explicit_category
    )


def _is_same_expression(first: Expression, second: Expression) -> bool:
    """Return whether both expressions have equal syntax trees or name the same column."""
    both_plain = first.tree.kind == second.tree.kind == "name"
    return first.tree == second.tree or (both_plain and first.columns == second.columns)


def _bind_entry(text: str, table: Table) -> Expression:
    """Parse and bind a config entry, which is a column name or an expression."""
    return bind_expression(parse_column_or_expression(text, table), table)


def _bind_number(text: str, table: Table) -> Expression:
    """Bind a config entry. Raise ConfigError if its values are text."""
    return _require_numeric(_bind_entry(text, table))


def _bind_category(text: str, table: Table) -> Expression:
    """Bind a config entry that defines groups, ignoring any enclosing `C()`."""
    node = parse_column_or_expression(text, table)
    return bind_expression(node.args[0] if node.is_call(*CATEGORY_FUNCTIONS) else node, table)


def _binarize_text_response(response: Expression, table: Table) -> Expression:
    """Return an indicator of the later level of a two-level text `response`, as in R, or else `response` itself."""
    if response.dtype != "text" or len(levels := response.columns[0].levels or []) != 2:
        return response
    order = [level for level in response.columns[0].level_order or [] if level in levels]
    event = order[-1] if order else max(levels, key=str.casefold)
    return bind_equality(response, Node("text", event, source=f'"{event}"'), table)


def bind_equality(expression: Expression, value: Node, table: Table) -> Expression:
    """Return the bound expression `expression == value`."""
    return bind_expression(
        Node("operator", "==", (expression.tree, value), f"{expression.source} == {value.source}"), table
    )


def _require_numeric(expression: Expression) -> Expression:
    """Return `expression`, or raise ConfigError if its values are text."""
    if expression.dtype == "text":
        column = expression.columns[0]
        example = f", such as {quote_value(column.levels[0])}" if column.levels else ""
        hint = f' For a yes or no, write {column.name} == "{column.levels[0]}".' if column.levels else ""
        raise ConfigError(f"this must be a number, but {quote_value(column.name)} holds text{example}.{hint}")
    return expression


def _build_formula(spec: Specification, table: Table, reserved: list[Column]) -> Formula:
    """Return the expanded formula from `spec.formula`, or from `spec.y` and `spec.x`.

    A `.` in the formula excludes the `reserved` columns, the response, the labels and the instruments.
    """
    if spec.formula is None:
        with prefix_config_path("y"):
            response = parse_column_or_expression(str(spec.y), table)
        with prefix_config_path("x"):
            terms = [
                split_interaction(_require_single_term(parse_column_or_expression(entry, table)))
                for entry in spec.x or []
            ]
        return Formula(response, tuple(sorted(terms, key=len)), True)
    with prefix_config_path("formula"):
        response_names = expand_formula(spec.formula, ["first", "second"]).response.collect_names()
        excluded_keys = {
            column.key for column in [*reserved, *map(table.get_column, [*response_names, *table.settings.label])]
        }
        excluded_keys |= {
            make_column_key(name) for instrument_names in spec.instruments.values() for name in instrument_names
        }
        dot_columns = [
            column.name
            for column in table.columns
            if column.key not in excluded_keys and not (column.is_empty or column.is_index)
        ]
        return expand_formula(spec.formula, dot_columns, lambda name: table.get_column(name).name)


def _require_single_term(node: Node) -> Node:
    """Return an entry of `x`. Raise ConfigError if its `+` or `*` could mean either arithmetic or several terms."""
    if node.is_operator("+", "*") and len(parts := [arg.source for arg in node.args if arg.collect_names()]) > 1:
        separate_terms = ", ".join(parts if node.value == "+" else [*parts, ":".join(parts)])
        raise ConfigError(
            f"{quote_value(node.source)} is ambiguous. "
            f"Write [{separate_terms}] for several terms, or I({node.source}) for one."
        )
    return node


def split_interaction(node: Node) -> Term:
    """Return the operands of an interaction such as `a:b:c`, or else `(node,)`."""
    return tuple(part for arg in node.args for part in split_interaction(arg)) if node.is_operator(":") else (node,)


def _bind_terms(terms: list[Term], table: Table) -> tuple[list[Variable], list[tuple[int, ...]]]:
    """Return the distinct variables of `terms`, and each distinct term as a tuple of indices into them."""

    def canonicalize_node(node: Node) -> Node:
        """Return `node` with the table's spelling of a column name, so that `hits` and `Hits` are one variable."""
        column = table.find_column(node.value) if node.kind == "name" else None
        return make_column_node(column.name) if column else node

    indices: dict[Node, int] = {}
    variables: list[Variable] = []
    unique_terms: dict[frozenset[int], tuple[int, ...]] = {}
    for term in terms:
        for node in term:
            if canonicalize_node(node) not in indices:
                indices[canonicalize_node(node)] = len(variables)
                variables.append(_bind_variable(node, table))
        members = tuple(dict.fromkeys(indices[canonicalize_node(node)] for node in term))
        unique_terms.setdefault(frozenset(members), members)
    return variables, list(unique_terms.values())


def find_referenced_columns(columns: list[Column], spec: Specification) -> list[Column]:
    """Return those of `columns` that `spec` refers to, even if the model cannot be bound."""
    weighting = [getattr(spec, key) for key in _WEIGHTING_KEYS.values()]
    instruments = [name for instrument_names in spec.instruments.values() for name in instrument_names]
    texts = [text for text in (spec.formula, spec.y, spec.event, *(spec.x or []), *weighting, *instruments) if text]
    names = set(texts)
    for text in texts:
        with suppress(ConfigError):
            names.update(parse_expression(text).collect_names())
    keys = set(map(make_column_key, names))
    return [column for column in columns if make_column_key(column.name) in keys]
