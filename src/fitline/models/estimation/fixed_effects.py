"""Fixed effects that are projected out of y and of every column, without dummy columns.

The grand means are added back, so the constant column remains, although its coefficient has no interpretation.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import compress
from typing import Self

import numpy as np

from fitline.config.specification import Role, make_fixed_effect_role
from fitline.models.estimation.projection import Projection
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.least_squares import Solution
from fitline.numerics.matrix import Matrix
from fitline.numerics.projection import FactorConnectivity, LevelEffects, compute_dummy_rank, solve_level_effects
from fitline.numerics.sufficient_statistics import (
    BatchLevelSums,
    CrossProducts,
    LevelSumAccumulator,
    SufficientStatistics,
    sum_by_level,
)
from fitline.parallel import map_in_order
from fitline.results.checks import Assumption

# A column with a smaller fraction of its norm left is fully absorbed. The remainder is solver error.
_ABSORPTION_TOLERANCE = 1e-8
_WEIGHTS_KEY = "weights"


@dataclass(frozen=True)
class Absorption:
    """The estimated fixed effects of every column and of y, with their summary statistics."""

    centering: Centering
    level_effects: LevelEffects
    norms: np.ndarray  # of each column, and of y, about its mean
    explained_squares: float  # the sum of squares of y that the effects explain
    nested_df: int


@dataclass(frozen=True)
class FixedEffectsProjection(Projection):
    """The within transformation for one or more absorbed factors."""

    factor_count: int
    absorption: Absorption | None = None
    # indices of fully absorbed columns
    absorbed_columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    pass_count = 5
    assumptions = frozenset(Assumption) - {Assumption.CURVATURE, Assumption.NORMALITY}

    @property
    def roles(self) -> list[str]:
        return [make_fixed_effect_role(factor) for factor in range(self.factor_count)]

    @property
    def estimated_absorption(self) -> Absorption:
        """The result of `fit`, which must have been called."""
        assert self.absorption
        return self.absorption

    def get_level_codes(self, rows: DesignBatch) -> list[np.ndarray]:
        return [rows.roles[role] for role in self.roles]

    def fit(self, batches: BatchStream, centering: Centering) -> Self:
        return replace(
            self, absorption=_estimate_absorption(self, batches, centering, None), absorbed_columns=np.zeros(0, int)
        )

    def refit_with_weights(self, batches: BatchStream, centering: Centering) -> Self:
        previous = self.estimated_absorption
        absorption = _estimate_absorption(self, batches, centering, previous.level_effects.connectivity)
        return replace(self, absorption=replace(absorption, nested_df=previous.nested_df))

    def solve_level_effects(
        self,
        factors: list[np.ndarray],
        weights: np.ndarray,
        sums: list[np.ndarray],
        norms: np.ndarray,
        connections: FactorConnectivity | None,
    ) -> LevelEffects:
        """Return the effect of each level on every column and on y.

        `factors` has each factor's level code for every row, and `sums` has its weighted sums by level. `norms` has
        the scale of each column. `connections` is None unless an earlier fit to the same rows has computed it.
        """
        return solve_level_effects(factors, weights, sums, norms, connections)

    def count_nested_df(
        self, levels: LevelEffects, factors: list[np.ndarray], clusterings: Iterable[np.ndarray]
    ) -> int:
        """Return the degrees of freedom of the factors that are nested in clusters, counting shared ones once."""
        nested = find_nested_factors(factors, clusterings)
        if len(nested) == len(factors):
            return levels.connectivity.rank - 1
        return compute_dummy_rank(nested) - 1 if nested else 0

    def transform(self, rows: DesignBatch) -> DesignBatch:
        explained = _sum_row_effects(self.estimated_absorption.level_effects.effects, self.get_level_codes(rows))
        x = rows.columns.center_columns(explained[:, :-1]).to_dense()  # a design with absorbed effects has no strata
        x[:, self.absorbed_columns] = self.estimated_absorption.centering.x[self.absorbed_columns]
        return replace(rows, columns=Matrix(x), offset=rows.add_offset(explained[:, -1]))

    def zero_absorbed_columns(self, statistics: SufficientStatistics) -> tuple[Self, SufficientStatistics]:
        residual_norms = np.linalg.norm(statistics.factor.r[1:, 1:-1], axis=0)
        absorbed_columns = 1 + np.flatnonzero(residual_norms <= self.numerical_error[1:-1])
        statistics.factor.r[:, absorbed_columns] = 0
        statistics.cross_products.products[:, absorbed_columns] = 0
        statistics.cross_products.products[absorbed_columns] = 0
        statistics.cross_products.sums[absorbed_columns] = 0
        return replace(self, absorbed_columns=absorbed_columns), statistics

    @property
    def numerical_error(self) -> np.ndarray:
        """The norm below which a demeaned column, or y, is only the error of the iterative solver."""
        return _ABSORPTION_TOLERANCE * self.estimated_absorption.norms

    def add_absorbed_statistics(self, solution: Solution) -> Solution:
        absorption = self.estimated_absorption
        return replace(
            solution,
            extra_df=absorption.level_effects.connectivity.rank - 1,
            nested_df=absorption.nested_df,
            absorbed_squares=absorption.explained_squares,
        )

    def has_identified_effects(self, rows: DesignBatch) -> np.ndarray:
        """Return whether each row's levels were all in the fit, and in one connected component."""
        levels = self.estimated_absorption.level_effects
        factors = self.get_level_codes(rows)
        largest_factor_codes = factors[levels.connectivity.largest_factor]
        is_identified = np.ones(len(rows), bool)
        for codes, sizes, (first, second) in zip(
            factors, levels.level_weights, levels.connectivity.components, strict=True
        ):
            is_identified &= (codes >= 0) & (codes < len(sizes)) & (np.take(sizes, codes, mode="clip") > 0)
            is_identified &= np.take(first, largest_factor_codes, mode="clip") == np.take(second, codes, mode="clip")
        return is_identified

    def compute_leverage(self, rows: DesignBatch) -> np.ndarray:
        """Return the leverage per unit of weight due to the largest factor, which is exact if it is the only one."""
        levels = self.estimated_absorption.level_effects
        largest = levels.connectivity.largest_factor
        return 1 / levels.level_weights[largest][self.get_level_codes(rows)[largest]] - 1 / levels.total_weight

    def compute_original_standard_deviations(self, cross_products: CrossProducts) -> np.ndarray:
        return self.estimated_absorption.norms / cross_products.total_weight**0.5

    def compute_level_effects(self, coefficients: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [effects @ np.append(-coefficients, 1) for effects in self.estimated_absorption.level_effects.effects]
        )

    def _split_by_factor(self, level_effects: np.ndarray) -> list[np.ndarray]:
        return np.split(
            level_effects,
            np.cumsum([len(sizes) for sizes in self.estimated_absorption.level_effects.level_weights])[:-1],
        )

    def sum_row_effects(self, rows: DesignBatch, level_effects: np.ndarray) -> np.ndarray:
        return _sum_row_effects(self._split_by_factor(level_effects), self.get_level_codes(rows))

    def replace_level_effects(self, level_effects: np.ndarray, coefficients: np.ndarray) -> Self:
        levels = self.estimated_absorption.level_effects
        effects = [
            np.column_stack([column_effects[:, :-1], residual_effects + column_effects[:, :-1] @ coefficients])
            for column_effects, residual_effects in zip(
                levels.effects, self._split_by_factor(level_effects), strict=True
            )
        ]
        return replace(
            self, absorption=replace(self.estimated_absorption, level_effects=replace(levels, effects=effects))
        )


def _estimate_absorption(
    projection: FixedEffectsProjection,
    batches: BatchStream,
    centering: Centering,
    connections: FactorConnectivity | None,
) -> Absorption:
    """Return the fixed effects of every column and of y, from one pass that sums the rows by level.

    `connections` is None unless an earlier fit to the same rows has computed it.
    """
    roles = projection.roles

    def sum_batch(rows: DesignBatch) -> tuple[dict[str, np.ndarray], BatchLevelSums, np.ndarray]:
        columns = rows.columns.center_columns(centering.x, rows.subtract_offset(rows.y - centering.y)).to_dense()
        retained_roles = roles if connections else [*roles, *_get_clustering_roles(rows)]
        retained = {role: rows.roles[role].astype(np.int32) for role in retained_roles}
        sums = sum_by_level([rows.roles[role] for role in roles], columns, rows.row_weights)
        if rows.row_weights is None:
            return retained, sums, np.einsum("ij,ij->j", columns, columns)
        retained[_WEIGHTS_KEY] = rows.row_weights
        return retained, sums, np.einsum("i,ij,ij->j", rows.row_weights, columns, columns)

    # Use one growing buffer per role, because the allocator does not release the memory of many small arrays.
    buffers: dict[str, bytearray] = defaultdict(bytearray)
    totals = LevelSumAccumulator()
    squares = np.zeros(len(centering.x) + 1)
    for retained, batch_sums, batch_squares in batches.evaluate_batches("summing the levels", sum_batch):
        for role, values in retained.items():
            buffers[role] += values.tobytes()
        totals.add_batch(batch_sums)
        squares += batch_squares
    codes = {
        role: np.frombuffer(values, float if role == _WEIGHTS_KEY else np.int32) for role, values in buffers.items()
    }
    factors = [codes.pop(role) for role in roles]
    weights = codes.pop(_WEIGHTS_KEY, np.broadcast_to(1.0, len(factors[0])))
    grand_sums = totals.get_sums_by_factor()[0].sum(axis=0)
    means = grand_sums / grand_sums[0]
    sums = [by_level - by_level[:, :1] * means for by_level in totals.get_sums_by_factor()]
    del totals
    levels = projection.solve_level_effects(factors, weights, sums, np.append(0, np.sqrt(squares[1:])), connections)
    pairs = zip(levels.effects, sums, strict=True)
    explained = sum(effects[: len(by_level), -1] @ by_level[:, -1] for effects, by_level in pairs)
    norms = np.sqrt(np.maximum(squares - grand_sums * means, 0))
    nested_df = projection.count_nested_df(levels, factors, codes.values())
    return Absorption(centering, levels, norms, max(float(explained), 0.0), nested_df)


def _get_clustering_roles(rows: DesignBatch) -> list[str]:
    """Return the configured cluster roles that `rows` has, or else the entity, by which the default may cluster."""
    candidates = [Role.CLUSTER, Role.SECOND_CLUSTER] if Role.CLUSTER in rows.roles else [Role.ENTITY]
    return [role for role in candidates if role in rows.roles]


def find_nested_factors(factors: list[np.ndarray], clusterings: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return the `factors` that are nested in any of `clusterings`. Each array has one code per row."""
    is_nested = map_in_order(None, lambda codes: any(_is_nested(codes, clusters) for clusters in clusterings), factors)
    return list(compress(factors, is_nested))


def _is_nested(codes: np.ndarray, clusters: np.ndarray) -> bool:
    """Return whether all rows that share a level in `codes` also share a cluster."""
    cluster_by_level = np.zeros(codes.max() + 1, clusters.dtype)
    cluster_by_level[codes] = clusters
    return bool(np.array_equal(cluster_by_level[codes], clusters))


def _sum_row_effects(effects: list[np.ndarray], factors: list[np.ndarray]) -> np.ndarray:
    """Return each row's total effect, given each factor's `effects` by level and its level codes in `factors`."""
    pairs = zip(effects, factors, strict=True)
    return reduce(operator.iadd, (np.take(by_level, codes, axis=0, mode="clip") for by_level, codes in pairs))
