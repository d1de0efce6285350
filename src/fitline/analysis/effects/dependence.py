"""How a model's variables depend on the table's columns, through the formula and through `derive`."""

from collections.abc import Collection, Iterator

from fitline.config.formula.arithmetic import FUNCTIONS, OPERATORS
from fitline.config.formula.syntax import COMPARISON_OPERATORS, Node
from fitline.data.expressions import Expression
from fitline.data.table import Column
from fitline.data.transforms.functions import evaluate_constant
from fitline.models.design.design import Design

_NONLINEAR_DEGREE = 2  # Represents any dependence that is neither constant nor linear.


def is_linear_in_column(design: Design, column: Column) -> bool:
    """Return whether the linear predictor is linear in `column` for all values of the other columns."""
    degrees = {column.key: 1}

    def compute_degree(node: Node) -> int:
        """Return 0 if `node` is constant in the column, 1 if linear, and at least `_NONLINEAR_DEGREE` otherwise."""
        if node.kind == "name":
            referenced = design.table.find_column(node.value)
            return degrees.get(referenced.key, 0) if referenced else 0
        operand_degrees = [compute_degree(arg) for arg in node.args]
        if node.is_operator("*"):
            return sum(operand_degrees)
        keeps_degree = (
            node.is_operator("+", "-")
            or node.is_call("I")
            or (node.is_operator("/") and not any(operand_degrees[1:]))
            or (node.is_call("ifelse") and not operand_degrees[0])
        )
        return max(operand_degrees) if keeps_degree else _NONLINEAR_DEGREE * any(operand_degrees)

    for recipe in design.recipes.find_affected_recipes([column.key], design.model.predictor_columns):
        degrees[recipe.column.key] = compute_degree(recipe.expression.tree)
    variable_degrees = [
        compute_degree(variable.expression.tree)
        * (_NONLINEAR_DEGREE if variable.is_categorical or variable.spline_df else 1)
        for variable in design.model.variables
    ]
    return all(
        sum(variable_degrees[variable_index] for variable_index in term) < _NONLINEAR_DEGREE
        for term in design.model.terms
    )


def iter_smooth_sources(design: Design, column: Column) -> Iterator[Column]:
    """Yield the single column of which `column` is a smooth function, such as a log or square, recursively."""
    while (recipe := design.recipes.by_key.get(column.key)) and len(recipe.input_columns) == len(
        recipe.source_columns
    ) == 1:
        operations = (node for node in recipe.expression.tree.walk() if node.args)
        if not all(node.is_operator(*OPERATORS) or node.is_call(*FUNCTIONS) for node in operations):
            return
        column = recipe.source_columns[0]
        yield column


def find_cutoffs(design: Design, expression: Expression, running_variable: Column) -> Iterator[float]:
    """Yield the constants that `running_variable` is compared with, in `expression` or in its derived columns."""
    recipes = (
        design.recipes.by_key.get(column.key) for column in design.recipes.find_transitive_sources(expression.columns)
    )
    for root in (expression.tree, *(recipe.expression.tree for recipe in recipes if recipe)):
        for node in root.walk():
            for side, other in (node.args, node.args[::-1]) if node.is_operator(*COMPARISON_OPERATORS) else ():
                is_number = all(part.kind == "number" or part.is_operator(*OPERATORS) for part in other.walk())
                if is_number and side.kind == "name" and design.table.find_column(side.value) == running_variable:
                    yield evaluate_constant(other)


def find_related_held_inputs(
    design: Design, subject_columns: list[Column], changed_variables: Collection[int], assigned_keys: Collection[str]
) -> list[str]:
    """Return the names of inputs that stay constant although they share their sources with `subject_columns`.

    `changed_variables` are the indices of the variables that change or are fixed, and `assigned_keys` are the keys of
    the assigned columns.
    """
    subject_sources = frozenset().union(*(column.lineage.sources for column in subject_columns))

    def is_related(column: Column) -> bool:
        """Return whether `column` is derived from the subject's sources, or the subject from the column's."""
        sources = column.lineage.sources
        pooled_sources = sources.union(*(pool.sources for pool in column.lineage.pools))
        return bool(sources and subject_sources) and (subject_sources <= pooled_sources or sources <= subject_sources)

    held_names: list[str] = []
    for variable_index, variable in enumerate(design.model.variables):
        expression = variable.expression
        if variable_index in changed_variables:
            held_names += _find_held_components(design, expression, assigned_keys, subject_sources, subject_columns)
        elif any(map(is_related, expression.columns)):
            held_names.append(expression.source)
    return list(dict.fromkeys(held_names))


def _find_held_components(
    design: Design,
    expression: Expression,
    assigned_keys: Collection[str],
    subject_sources: frozenset[str],
    subject_columns: list[Column],
) -> Iterator[str]:
    """Yield the parts of a changing variable that derive from the subject but stay constant: lags and group means."""
    recipes = design.recipes.find_affected_recipes(assigned_keys, expression.columns)
    changing_keys = {
        *assigned_keys,
        *(column.key for column in subject_columns),
        *(recipe.column.key for recipe in recipes),
    }
    for column in (*expression.columns, *(source for recipe in recipes for source in recipe.source_columns)):
        if column.key not in changing_keys and subject_sources and subject_sources <= column.lineage.sources:
            yield column.name
    for recipe in recipes:
        for lookup in recipe.summaries.values():
            if lookup.keys and any(subject_sources <= pool.sources for pool in recipe.column.lineage.pools):
                yield lookup.value.name
