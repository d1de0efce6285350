"""Expand terms into named design columns, with R's treatment coding for categories.

A `variable` is an index into the model's variables, and `encoded` is the result of `Coding.encode_variables`.
"""

import itertools
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fitline import limits
from fitline.config.base import ScalarValue
from fitline.config.column_names import make_column_key
from fitline.data.expressions import Expression
from fitline.data.parsing.level_names import sort_numeric_bands
from fitline.data.store import Values
from fitline.data.table import format_column_value
from fitline.errors import ConfigError, DataError, format_unknown_name, prefix_config_path, quote_value
from fitline.models.design.model import BoundModel, Variable
from fitline.models.design.sample_statistics import SampleStatistics
from fitline.numerics.spline import Spline
from fitline.results.regression import INTERCEPT

_MAX_LEVELS_PER_ROW = 0.8  # A column with more is an identifier, not a category.
_ALWAYS_ALLOWED_LEVELS = 5  # This many levels are accepted however small the table is.

type EncodedVariables = Sequence[np.ndarray] | Mapping[int, np.ndarray]  # by variable
# Each factor is a numeric variable and the index of its spline basis column, or 0.
type NumericProduct = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class CategoryLevels:
    """A category's values and their names, with the reference level first."""

    values: list[str] | list[float]
    names: list[str]


@dataclass(frozen=True)
class CodedTerm:
    """A model term and the range of design columns that it occupies."""

    name: str
    variables: tuple[int, ...]
    first_levels: tuple[int, ...]  # for each variable: 1 where its reference level gets no column, else 0
    columns: range


@dataclass(frozen=True)
class Coding:
    """The mapping from a model's variables to the columns of its design matrix."""

    intercept: bool
    variable_names: list[str]
    levels: dict[int, CategoryLevels]  # by variable
    terms: list[CodedTerm]
    splines: dict[int, Spline]  # by variable

    @property
    def column_count(self) -> int:
        return self.terms[-1].columns.stop if self.terms else int(self.intercept)

    def drop_terms(self, dropped_terms: Sequence[CodedTerm]) -> Coding:
        """Return a copy without `dropped_terms`, with the remaining columns renumbered."""
        terms = []
        start = int(self.intercept)
        for term in self.terms:
            if term not in dropped_terms:
                terms.append(replace(term, columns=range(start, start + len(term.columns))))
                start += len(term.columns)
        return replace(self, terms=terms)

    def list_level_combinations(self, term: CodedTerm) -> list[tuple[int, ...]]:
        """Return a tuple for each column of `term`, with each variable's level index, spline basis index, or 0."""
        choices = list(map(self._get_component_indices, term.variables, term.first_levels, strict=True))
        # As in R, the first variable varies fastest.
        return [combination[::-1] for combination in itertools.product(*reversed(choices))]

    def _get_component_indices(self, variable: int, first_level: int = 0) -> range:
        """Return a category's level indices from `first_level`, a spline's basis indices, or only 0 for a number."""
        if variable in self.levels:
            return range(first_level, len(self.levels[variable].names))
        return range(self.splines[variable].df if variable in self.splines else 1)

    def has_spline(self, term: CodedTerm) -> bool:
        return not self.splines.keys().isdisjoint(term.variables)

    @cached_property
    def column_names(self) -> list[str]:
        names = [INTERCEPT] if self.intercept else []
        for term in self.terms:
            names += [
                ":".join(map(self._format_component_name, term.variables, combination, strict=True))
                for combination in self.list_level_combinations(term)
            ]
        return names

    def _format_component_name(self, variable: int, component: int) -> str:
        """Return a variable's part of a column name, such as `region[North]` for level `component` of a category."""
        name = self.variable_names[variable]
        if variable in self.levels:
            return f"{name}[{self.levels[variable].names[component]}]"
        if variable in self.splines:
            return f"{name}[{component + 1}]"
        return f"`{name}`" if name == INTERCEPT else name

    def encode_variables(self, values: Sequence[Values]) -> list[np.ndarray]:
        """Return each variable's `values` as numbers. A category becomes its level index, or -1 if unknown."""
        return [
            encode_levels(variable_values, self.levels[variable].values) if variable in self.levels else variable_values
            for variable, variable_values in enumerate(values)
        ]

    def build_dense_matrix(self, encoded: Sequence[np.ndarray]) -> np.ndarray:
        """Return the design matrix, of shape (rows, columns)."""
        row_count = len(encoded[0])
        x = (np.zeros if self.levels else np.empty)((row_count, self.column_count), order="F")
        if self.intercept:
            x[:, 0] = 1
        for row_indices, columns, values in self._iter_entries(self.terms, encoded, row_count):
            x[row_indices, columns] = values
        return x

    def build_numeric_columns(self, encoded: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the design columns of a model without categories, as separate arrays. Plain numbers are not copied."""
        row_count = len(encoded[0])
        constant = [np.broadcast_to(1.0, row_count)] if self.intercept else []
        by_index = {column: values for _, column, values in self._iter_entries(self.terms, encoded, row_count)}
        return constant + [by_index[column] for column in range(len(constant), self.column_count)]

    def compute_column_sums(
        self, terms: Sequence[CodedTerm], encoded: Mapping[int, np.ndarray], weights: np.ndarray
    ) -> np.ndarray:
        """Return the weighted sum of each design column of `terms`, and 0 for the others, without a dense matrix."""
        sums = np.zeros(self.column_count)
        for rows, columns, values in self._iter_entries(terms, encoded, len(weights)):
            weighted = values * weights[rows]
            column_indices = np.broadcast_to(columns, len(values))
            sums += np.bincount(column_indices, weighted, self.column_count)
        return sums

    def _iter_entries(
        self, terms: Sequence[CodedTerm], encoded: EncodedVariables, row_count: int
    ) -> Iterator[tuple[np.ndarray | slice, np.ndarray | int, np.ndarray]]:
        """Yield the row indices, column indices and values of the entries that each numeric product contributes.

        A product contributes at most one entry to a row.
        """
        products = [(term, product) for term in terms for product in self.list_numeric_products(term)]
        product_values = self.evaluate_products([product for _, product in products], encoded, row_count)
        for (term, product), values in zip(products, product_values, strict=True):
            row_indices, columns = self.locate_entries(term, product, encoded)
            yield row_indices, columns, values[row_indices]

    def list_numeric_products(self, term: CodedTerm) -> list[NumericProduct]:
        """Return the products of numeric variables in `term`: one, unless a spline gives one per basis column.

        A term with only categories has one empty product.
        """
        numbers = (variable for variable in term.variables if variable not in self.levels)
        return list(
            itertools.product(
                *([(number, component) for component in self._get_component_indices(number)] for number in numbers)
            )
        )

    def evaluate_products(
        self, products: Sequence[NumericProduct], encoded: EncodedVariables, row_count: int
    ) -> Iterator[np.ndarray]:
        """Yield the values of each of `products`, of shape (row_count,). An empty product is all ones."""
        numbers = {variable for product in products for variable, _ in product}
        bases = {v: self.splines[v].evaluate_basis(encoded[v]) if v in self.splines else [encoded[v]] for v in numbers}
        for product in products:
            factors = [bases[variable][component] for variable, component in product]
            yield math.prod(factors[1:], start=factors[0]) if factors else np.ones(row_count)

    def locate_entries(
        self, term: CodedTerm, product: NumericProduct, encoded: EncodedVariables
    ) -> tuple[np.ndarray | slice, np.ndarray | int]:
        """Return the rows in which `product` of `term` has an entry, and the design column of each entry."""
        components = dict(product)
        column: Any = term.columns.start
        has_column: Any = True
        stride = 1
        for variable, first in zip(term.variables, term.first_levels, strict=True):
            component = components[variable] if variable in components else encoded[variable]
            column = column + (component - first) * stride
            has_column = has_column & (component >= first)
            stride *= len(self._get_component_indices(variable, first))
        if len(components) == len(term.variables):
            return slice(None), column
        rows = np.flatnonzero(has_column)
        return rows, column[rows]


def encode_levels(values: Values, levels: Sequence[object] | pl.Series) -> np.ndarray:
    """Return the index in `levels` of each of `values`, or -1 for a value that is not a level.

    If `levels` is a Series, it must be sorted. It is searched, since it may be too large to hash for every batch.
    """
    if isinstance(levels, pl.Series) and len(levels):
        if isinstance(values, np.ndarray):
            return _find_sorted_indices(values, levels.to_numpy())
        distinct = values.drop_nulls().unique()
        indices = levels.search_sorted(distinct).clip(upper_bound=len(levels) - 1)
        codes = np.where((levels[indices] == distinct).to_numpy(), indices.cast(pl.Int64).to_numpy(), -1)
        return values.replace_strict(distinct, codes, default=-1, return_dtype=pl.Int64).to_numpy()
    series = pl.Series(values)
    known_levels = pl.Series(levels, dtype=series.dtype)
    return series.replace_strict(
        known_levels, np.arange(len(known_levels)), default=-1, return_dtype=pl.Int64
    ).to_numpy()


def _find_sorted_indices(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in the sorted array `numbers`, or -1 if it is absent."""
    # Consecutive integers, such as years, need only a subtraction. Otherwise each run of equal values, as in a
    # panel, is looked up once.
    with np.errstate(invalid="ignore"):
        codes = (values - numbers[0]).astype(np.intp)
    if np.array_equal(numbers.take(codes, mode="clip"), values) and np.max(codes, initial=0) < len(numbers):
        return codes
    run_starts = np.flatnonzero(values != np.append(np.nan, values[:-1]))
    run_values = values[run_starts]
    codes = np.minimum(np.searchsorted(numbers, run_values), len(numbers) - 1)
    return np.repeat(np.where(numbers[codes] == run_values, codes, -1), np.diff(run_starts, append=len(values)))


def make_coding(model: BoundModel, statistics: SampleStatistics, references: Mapping[str, ScalarValue]) -> Coding:
    """Assign design columns to the terms of `model`. `references` maps a category's name to its reference level."""
    with prefix_config_path("reference"):
        reference_levels = _resolve_references(model, references)
    reference_levels |= {position: v.reference for position, v in enumerate(model.variables) if v.reference is not None}
    has_totals = bool(model.weighting.denominator)
    levels = {
        position: _make_category_levels(
            model.variables[position],
            distinct,
            reference_levels.get(position),
            statistics.observation_count,
            has_totals,
        )
        for position, distinct in statistics.levels.items()
    }
    splines = {position: Spline(knots) for position, knots in statistics.knots.items()}
    terms = []
    start = int(model.intercept)
    constant_is_spanned = model.intercept
    for index, term_variables in enumerate(model.terms):
        first_levels = []
        for variable in term_variables:
            others = set(term_variables) - {variable}
            # A level is left out where an earlier term already spans the sum over all levels.
            is_spanned = variable in levels and (
                not others or any(others <= set(earlier_term) for earlier_term in model.terms[:index])
            )
            if variable in levels and not constant_is_spanned:
                is_spanned = False
                constant_is_spanned = True
            first_levels.append(int(is_spanned))
        sizes = (
            len(levels[v].names) - first for v, first in zip(term_variables, first_levels, strict=True) if v in levels
        )
        stop = start + math.prod(sizes) * math.prod(splines[v].df for v in term_variables if v in splines)
        name = ":".join(model.variables[variable].name for variable in term_variables)
        if stop > limits.MAX_COEFFICIENTS:
            raise DataError(
                f"{quote_value(name)} takes the model past the limit of {limits.MAX_COEFFICIENTS:,} coefficients."
            )
        terms.append(CodedTerm(name, term_variables, tuple(first_levels), range(start, stop)))
        start = stop
    return Coding(model.intercept, [variable.name for variable in model.variables], levels, terms, splines)


def _resolve_references(model: BoundModel, references: Mapping[str, ScalarValue]) -> dict[int, ScalarValue]:
    """Return `references` keyed by variable index. Raise ConfigError for a name that is not a category."""
    indices = {
        name: index
        for index, variable in enumerate(model.variables)
        if variable.is_categorical
        for name in (variable.name, variable.expression.source)
    }
    by_key = {make_column_key(name): index for name, index in indices.items()}
    for name in references:
        if make_column_key(name) not in by_key:
            raise ConfigError(format_unknown_name("category", name, indices))
    return {by_key[make_column_key(name)]: level for name, level in references.items()}


def _make_category_levels(
    variable: Variable, distinct: pl.Series, reference: ScalarValue | None, observation_count: int, has_totals: bool
) -> CategoryLevels:
    """Return the `distinct` values as ordered levels, with `reference` first.

    Raise DataError if there is only one level or there are too many. With `has_totals` (trials or exposure), one row
    per level is allowed.
    """
    dtype = variable.expression.dtype
    example = quote_value(format_column_value(distinct[0], dtype))
    nearly_unique = len(distinct) > max(_ALWAYS_ALLOWED_LEVELS, _MAX_LEVELS_PER_ROW * observation_count) and not (
        variable.is_explicit_category or has_totals
    )
    if nearly_unique or len(distinct) > limits.MAX_COEFFICIENTS:
        raise DataError(
            f"{quote_value(variable.name)} has {len(distinct):,} different values in {observation_count:,} rows, "
            f"such as {example}, "
            "too many for a category. If it names the rows, move it to the dataset's `label`."
        )
    if len(distinct) == 1:
        raise DataError(f"{quote_value(variable.name)} is {example} in every row used, so it cannot be a predictor.")
    values = sort_levels(distinct, variable.expression)
    names = [format_column_value(value, dtype) for value in values]
    if reference is not None:
        with prefix_config_path("reference"):
            index = find_level_index(reference, names)
        values.insert(0, values.pop(index))
        names.insert(0, names.pop(index))
    return CategoryLevels(values, names)


def sort_levels(distinct: pl.Series, expression: Expression) -> list[Any]:
    """Return `distinct` sorted: numbers by value, and text by declared order, band order or else alphabetically."""
    if expression.dtype != "text":
        return sorted(distinct.to_list())
    values = sorted(distinct.to_list(), key=_make_collation_key)
    ranks = {
        level: rank
        for rank, level in enumerate(expression.columns[0].level_order or sort_numeric_bands(values) or values)
    }
    return sorted(values, key=lambda level: ranks.get(level, len(ranks)))


def find_level_index(level: ScalarValue, names: list[str]) -> int:
    """Return the index of `level` in `names`, preferring an exact match to a case-insensitive one.

    Raise ConfigError if there is no match.
    """
    level_name = format_level_name(level)
    matches = [name for name in names if name == level_name] or [
        name for name in names if name.casefold() == level_name.casefold()
    ]
    if not matches:
        raise ConfigError(format_unknown_name("level", level_name, names))
    return names.index(matches[0])


def format_level_name(value: ScalarValue) -> str:
    """Return a value from the config spelled as the name of a level."""
    if isinstance(value, bool):
        return format_column_value(float(value), "truth")
    return unicodedata.normalize("NFC", format_column_value(value, "number"))


def _make_collation_key(text: str) -> tuple[str, str]:
    """Return a key that sorts as R does in an English locale: case and accents only break ties, lower case first."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(letters).casefold(), text.swapcase()
