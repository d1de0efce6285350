"""Determine which effects a regression reports: those that `focus` names, or a default."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fitline.analysis.effects.counterfactuals import FixedValue, Predictors, Subject
from fitline.analysis.effects.plan import EffectPlan
from fitline.config.base import ScalarValue
from fitline.config.column_names import normalize_term
from fitline.config.formula.syntax import Node, parse_expression
from fitline.config.questions import FocusSetting, Point, Span
from fitline.data.table import Column
from fitline.errors import ConfigError, format_unknown_name, prefix_config_path, quote_value

_MAX_DEFAULT_FOCUS_LEVELS = 20  # A category with more levels is nearly always a control.


@dataclass(frozen=True)
class Question:
    """A requested effect: the predictors to vary, their `from` and `to` values, and the values held fixed."""

    subjects: tuple[Subject, ...]  # An interaction has several.
    ends: tuple[ScalarValue, ScalarValue] | None = None
    at: tuple[FixedValue, ...] = ()

    def make_plan(self, predictors: Predictors) -> EffectPlan:
        """Build the counterfactuals, restricted to the common support of the compared levels."""
        with prefix_config_path("focus"):
            counterfactuals = [predictors.make_counterfactual(subject, self.ends) for subject in self.subjects]
        return EffectPlan(predictors, counterfactuals, self.at).restrict_to_common_support()


def resolve_focus_questions(predictors: Predictors, focus: Sequence[FocusSetting]) -> list[Question]:
    """Convert the config's `focus` entries to questions, or return the default question if there are none."""
    if not focus:
        return [_choose_default_question(predictors)]
    resolved = []
    with prefix_config_path("focus"):
        for entry in focus:
            spans = {entry: None} if isinstance(entry, str) else entry
            resolved += [_parse_focus_entry(predictors, name, span) for name, span in spans.items()]
    return resolved


def iter_all_questions(predictors: Predictors) -> Iterator[Question]:
    """Yield one question per predictor, then one per interaction."""
    seen: list[Subject] = []
    for variable_index in range(len(predictors.variables)):
        for subject in predictors.get_subjects(variable_index):
            if subject not in seen:
                seen.append(subject)
                yield Question((subject,))
    terms = (term for term in predictors.design.coding.terms if len(term.variables) > 1)
    interactions: list[Question] = []
    for question in (_make_interaction_question(predictors, term.variables) for term in terms):
        if question and question not in interactions:  # g:x and g:I(x^2) give the same question.
            interactions.append(question)
            yield question


def _choose_default_question(predictors: Predictors) -> Question:
    """Choose the focus: prefer instrumented predictors, then few levels, then interactions, then model order."""
    levels = predictors.design.coding.levels

    products = _find_precomputed_interactions(predictors)

    def get_sort_key(question: Question) -> tuple[bool, bool, int, bool]:
        level_counts = (
            len(levels[subject].names)
            for subject in question.subjects
            if isinstance(subject, int) and subject in levels
        )
        columns = (column for subject in question.subjects for column in predictors.get_expression(subject).columns)
        return (
            not any(column in predictors.design.model.instruments.instrumented for column in columns),
            max(level_counts, default=0) > _MAX_DEFAULT_FOCUS_LEVELS,
            -len(question.subjects),
            question.subjects[0] not in products,
        )

    question = min(iter_all_questions(predictors), key=get_sort_key)
    # In a regression discontinuity, the interaction only gives each side its own slope. The focus is the jump.
    main_effects = [Question((subject,)) for subject in question.subjects] if len(question.subjects) > 1 else []
    return next(
        (
            main_effect
            for main_effect in main_effects
            if any(held.is_cutoff for held in main_effect.make_plan(predictors).fixed_values)
        ),
        question,
    )


def _find_precomputed_interactions(predictors: Predictors) -> list[Subject]:
    """Return the binary predictors that are the product of two others, as is common in difference-in-differences
    data.
    """
    single_column_terms = [
        term for term in predictors.design.coding.terms if len(term.variables) == len(term.columns) == 1
    ]
    x = predictors.fit.residual_sums.sample.select_columns([term.columns.start for term in single_column_terms]).x
    binary_indices = np.flatnonzero(np.isin(x, (0, 1)).all(axis=0))
    binary_terms = [single_column_terms[index] for index in binary_indices]
    indicators = x[:, binary_indices]
    cooccurrences = indicators.T @ indicators
    products: list[Subject] = []
    for index, term in enumerate(binary_terms):
        count = cooccurrences[index, index]
        supersets = np.flatnonzero((cooccurrences[index] == count) & (np.diag(cooccurrences) > count))
        if count and (cooccurrences[np.ix_(supersets, supersets)] == count).any():
            products.append(term.variables[0])
    return products


def _make_interaction_question(predictors: Predictors, variables: Sequence[int]) -> Question | None:
    """Return the question for the interaction of `variables`, or None if two of them have the same subject.

    In a linear model, a whole column is varied only if several of its terms interact, as in (x + I(x^2)) * g.
    """
    interacting = {
        variable_index
        for term in predictors.design.coding.terms
        if len(term.variables) > 1
        for variable_index in term.variables
    }
    subjects: list[Subject] = []
    for variable_index in variables:
        subject = predictors.get_subjects(variable_index)[0]
        if isinstance(subject, Column) and predictors.fit.fitted_model.family.is_linear:
            # In a linear model, the column's non-interacting terms cancel.
            dependents = predictors.get_affected_variables(predictors.make_assignment(subject, 1.0))
            is_plain = predictors.variables[variable_index].is_plain_number
            subject = variable_index if is_plain and dependents & interacting == {variable_index} else subject
        subjects.append(subject)
    return Question(tuple(subjects)) if all(subjects.count(subject) == 1 for subject in subjects) else None


def _parse_focus_entry(predictors: Predictors, name: str, span: Span | None) -> Question:
    """Return the question for one `focus` entry, with its `from`, `to` and `at` values."""
    question = _resolve_question(predictors, name, span.endpoints if span else None)
    if not span or not span.at:
        return question
    with prefix_config_path(name, "at"):
        return replace(question, at=tuple(_resolve_held_values(predictors, question, span.at)))


def _resolve_held_values(predictors: Predictors, question: Question, point: Point) -> Iterator[FixedValue]:
    """Yield the fixed values of `at`.

    Raise ConfigError for a predictor that is unknown, repeated or part of the focus.
    """
    changed_keys = {key for subject in question.subjects for key in predictors.make_assignment(subject, 0)}
    held_subjects = []
    for name, value in point.items():
        subject = _find_subject(predictors, name, has_values=True)
        if subject is None:
            raise ConfigError(
                format_unknown_name("predictor", name, [variable.name for variable in predictors.variables])
            )
        sources = predictors.design.recipes.find_transitive_sources(predictors.get_expression(subject).columns)
        own_indices = {subject} if isinstance(subject, int) else {predictors.find_variable_index(subject)}
        if changed_keys & {*own_indices, *(source.key for source in sources)}:
            raise ConfigError(
                f"{quote_value(name)} moves with the focus, so it cannot be held. To say where the move is made, give "
                "`from` and `to`."
            )
        if subject in held_subjects:
            raise ConfigError(f"{quote_value(name)} is given twice.")
        held_subjects.append(subject)
        yield predictors.resolve_fixed_value(subject, value)


def _resolve_question(predictors: Predictors, name: str, ends: tuple[ScalarValue, ScalarValue] | None) -> Question:
    """Return the question for the predictor or interaction called `name`, or raise ConfigError."""
    subject = _find_subject(predictors, name, has_values=bool(ends))
    if subject is not None:
        return Question((subject,), ends)
    parts = [name]
    with suppress(ConfigError):
        parts = [node.source for node in _split_interaction(parse_expression(name))]
    if len(parts) > 1 and ends:
        raise ConfigError("`from` and `to` go with one predictor, not with an interaction.")
    variable_indices = [_find_variable_index(predictors, part) for part in parts]
    for term in predictors.design.coding.terms:
        if len(parts) > 1 and set(variable_indices) <= set(term.variables):
            ordered = [variable_index for variable_index in variable_indices if variable_index is not None]
            if question := _make_interaction_question(predictors, ordered):
                return question
    if len(parts) > 1 and None not in variable_indices:
        raise ConfigError(f"the model has no interaction {quote_value(name)}. Add it to the terms.")
    raise ConfigError(format_unknown_name("predictor", name, [term.name for term in predictors.design.coding.terms]))


def _split_interaction(node: Node) -> list[Node]:
    """Return the operands of nested `:` and `*` operators."""
    return [part for arg in node.args for part in _split_interaction(arg)] if node.is_operator(":", "*") else [node]


def _find_variable_index(predictors: Predictors, name: str) -> int | None:
    """Return the index of the model variable whose name or source text is `name`, or None."""
    normalized_name = normalize_term(name)
    for variable_index, variable in enumerate(predictors.variables):
        if normalized_name in (normalize_term(variable.name), normalize_term(variable.expression.source)):
            return variable_index
    return None


def _find_subject(predictors: Predictors, name: str, has_values: bool) -> Subject | None:
    """Return the variable index or column to vary for the predictor `name`, or None if the name is unknown.

    `has_values` is true if the config gives explicit values, which are then in the units of `name`.
    """
    variable_index = _find_variable_index(predictors, name)
    column = predictors.design.table.find_column(name.strip("`"))
    if variable_index is not None and predictors.variables[variable_index].is_categorical:
        return variable_index
    if column and column.key in predictors.variables_by_column:
        if has_values and column.dtype != "text":
            if power := predictors.powers.get(column.key):
                base = quote_value(power.base.name)
                raise ConfigError(f"{quote_value(column.name)} is a power of {base}. Give the values of {base}.")
            return column
        dependent, *others = predictors.variables_by_column[column.key]
        variable = predictors.variables[dependent]
        is_sole_dependent = not others and (
            variable.expression.columns == [column] or not predictors.get_continuous_dependents(column)
        )
        return (
            predictors.get_subjects(dependent)[0]
            if is_sole_dependent or column.dtype == "text"
            else predictors.find_base_column(column)
        )
    return variable_index if variable_index is None or has_values else predictors.get_subjects(variable_index)[0]
