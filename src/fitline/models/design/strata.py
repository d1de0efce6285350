"""Stratify the rows by the categories with the most columns, so that their dummies need not be stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fitline.models.design.coding import CodedTerm, Coding, NumericProduct
from fitline.numerics.matrix import ColumnListMatrix, Matrix, StratifiedMatrix

MIN_SAVED_COLUMNS = 16  # For a smaller saving, stratifying costs more than it saves.
_MAX_COLUMN_GROWTH = 4  # Stratum columns per design column. Crossing many small categories gives far more.


@dataclass(frozen=True)
class Strata:
    """A compact layout of the design matrix. Without `categories`, every column is stored."""

    coding: Coding
    categories: tuple[int, ...] = ()  # a stratum is one combination of these variables' levels

    @classmethod
    def choose_for_coding(cls, coding: Coding) -> Strata:
        """Return the stratification that stores the fewest values per row, or a dense layout if none saves enough."""
        crossed = dict.fromkeys(tuple(sorted(coding.levels.keys() & term.variables)) for term in coding.terms)
        options = (cls(coding, categories) for categories in crossed if categories)
        useful = (
            option
            for option in options
            if coding.column_count - option.stored_column_count >= MIN_SAVED_COLUMNS
            and math.prod(option._level_counts) * len(option._product_indices)
            <= _MAX_COLUMN_GROWTH * coding.column_count
        )
        return min(useful, key=lambda option: option.stored_column_count, default=cls(coding))

    @cached_property
    def stored_column_count(self) -> int:
        """The number of values that are stored per row."""
        return self._shared_coding.column_count + len(self._product_indices)

    @cached_property
    def _local_terms(self) -> list[CodedTerm]:
        """The terms whose categories are all stratified, so that a row's stratum determines their column."""
        return [t for t in self.coding.terms if set() < self.coding.levels.keys() & t.variables <= {*self.categories}]

    @cached_property
    def _shared_coding(self) -> Coding:
        """The coding of the remaining terms, whose columns are stored densely."""
        return self.coding.drop_terms(self._local_terms)

    @cached_property
    def _product_indices(self) -> dict[NumericProduct, int]:
        """The distinct numeric products of the local terms, each with its index among a stratum's columns."""
        products = (
            tuple(sorted(product)) for term in self._local_terms for product in self.coding.list_numeric_products(term)
        )
        return {product: index for index, product in enumerate(dict.fromkeys(products))}

    @property
    def _level_counts(self) -> list[int]:
        return [len(self.coding.levels[variable].names) for variable in self.categories]

    @cached_property
    def _expansion_matrix(self) -> Any:
        """The sparse 0/1 matrix that maps the shared columns and every stratum's columns to the design columns."""
        stratum_count = math.prod(self._level_counts)
        shared_column_count = self._shared_coding.column_count
        encoded = dict(
            zip(self.categories, np.unravel_index(np.arange(stratum_count), self._level_counts), strict=True)
        )
        local_columns = [column for term in self._local_terms for column in term.columns]
        rows = [np.arange(shared_column_count)]
        columns = [np.delete(np.arange(self.coding.column_count), local_columns)]
        for term in self._local_terms:
            for product in self.coding.list_numeric_products(term):
                strata, column_indices = self.coding.locate_entries(term, product, encoded)
                stratum_offsets = shared_column_count + np.arange(stratum_count)[strata] * len(self._product_indices)
                rows.append(stratum_offsets + self._product_indices[tuple(sorted(product))])
                columns.append(np.asarray(column_indices))
        entries = np.ones(sum(map(len, rows))), (np.concatenate(rows), np.concatenate(columns))
        return sparse.csr_array(
            entries, shape=(shared_column_count + stratum_count * len(self._product_indices), self.coding.column_count)
        )

    def build_matrix(self, encoded: Sequence[np.ndarray]) -> Matrix:
        """Return the design matrix of the `encoded` variables in this layout. A row with an unknown level is NaN."""
        if not self.coding.levels:
            return ColumnListMatrix(self.coding.build_numeric_columns(encoded))
        values = self._shared_coding.build_dense_matrix(encoded)
        local = np.empty((len(values), len(self._product_indices)))
        for index, product in enumerate(
            self.coding.evaluate_products(list(self._product_indices), encoded, len(values))
        ):
            local[:, index] = product
        for variable in self.coding.levels:
            unseen = encoded[variable] < 0
            values[unseen] = local[unseen] = np.nan
        if not self.categories:
            return Matrix(values)
        strata = np.ravel_multi_index([encoded[variable] for variable in self.categories], self._level_counts, "clip")
        return StratifiedMatrix(values, local, np.asarray(strata), self._expansion_matrix)
