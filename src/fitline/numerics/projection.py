"""Least squares on the levels of several factors, without forming their dummies.

The factor with the most levels is eliminated exactly, which leaves a sparse system in the levels of the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from fitline.errors import DataError
from fitline.numerics.matrix import Matrix
from fitline.parallel import map_in_order

PROJECTION_TOLERANCE = 1e-12  # The fraction of a column's norm that the levels may still explain at convergence.
MAX_CG_ITERATIONS = 50_000
# Above this many multiplications, the system is applied as an operator and not formed.
_MAX_EXPLICIT_SYSTEM_OPERATIONS = 5 * 10**8
_LEVELS_PER_TASK = 100_000
_MIN_ENTRIES_FOR_THREADS = 100_000  # In a smaller system, threads only contend for the GIL.
_MIN_DENSITY_FOR_DENSE_PRODUCT = 0.2
_MAX_LEVELS_FOR_EXACT_RANK = 1500  # Up to this size, the eigenvalues take under a second.
_ZERO_EIGENVALUE_TOLERANCE = 1e-10  # The nonzero eigenvalues of the scaled system are near 1.
_ZERO_DIAGONAL_TOLERANCE = 1e-11  # A level with a smaller diagonal entry is determined by the largest factor.

# For each pair of factors, the total weight of each pair of levels.
type _CrossTabs = dict[tuple[int, int], sparse.csr_array]


@dataclass(frozen=True)
class FactorConnectivity:
    """The connected components of the factors' levels and the rank of their dummies, independent of weights."""

    largest_factor: int
    # For each factor: the component labels of the largest factor's levels, and of the factor's own levels.
    components: list[tuple[np.ndarray, np.ndarray]]
    rank: int


@dataclass(frozen=True)
class LevelEffects:
    effects: list[np.ndarray]  # for each factor, (levels, columns)
    level_weights: list[np.ndarray]  # the weight of each level
    connectivity: FactorConnectivity

    @cached_property
    def total_weight(self) -> float:
        return float(self.level_weights[0].sum())


def solve_level_effects(
    codes: Sequence[np.ndarray],
    weights: np.ndarray,
    level_sums: Sequence[np.ndarray],
    column_norms: np.ndarray,
    connectivity: FactorConnectivity | None = None,
) -> LevelEffects:
    """Regress each column on the dummies of all factors, and return the effect of each level.

    For each factor, `codes` has the level of each row, and `level_sums` has the weighted column sums, of shape
    (levels, columns). `column_norms` scales the tolerance. Pass `connectivity` to reuse it from a projection of the
    same rows under other weights.
    """
    level_weights = [
        np.bincount(levels, weights, len(factor_sums)) for levels, factor_sums in zip(codes, level_sums, strict=True)
    ]
    level_counts = [np.count_nonzero(factor_weights) for factor_weights in level_weights]
    order = sorted(range(len(codes)), key=lambda factor: -level_counts[factor])
    largest_factor, *other_factors = order
    pairs = list(combinations(order, 2))

    def cross_tabulate(pair: tuple[int, int]) -> sparse.csr_array:
        return sparse.csr_array(
            (weights, [codes[factor] for factor in pair]), [len(level_weights[factor]) for factor in pair]
        )

    crosstabs = dict(zip(pairs, map_in_order(None, cross_tabulate, pairs), strict=True))
    needs_exact_rank = connectivity is None and len(other_factors) > 1
    connectivity = connectivity or _compute_connectivity(crosstabs, level_weights, order)
    inverse_weights = _invert_positive(level_weights[largest_factor])
    effects = {largest_factor: level_sums[largest_factor] * inverse_weights[:, None]}
    if other_factors:
        cross_block = sparse.hstack([crosstabs.pop((largest_factor, factor)) for factor in other_factors], format="csr")
        other_gram = sparse.block_array(
            [[_get_gram_block(crosstabs, level_weights, a, b) for b in other_factors] for a in other_factors],
            format="csr",
        )
        right_hand_side = (
            np.vstack([level_sums[factor] for factor in other_factors]) - cross_block.T @ effects[largest_factor]
        )
        # Scale in place, since the matrix may have an entry for every row of the table.
        largest_scales = np.sqrt(inverse_weights)
        other_scales = np.sqrt(_invert_positive(other_gram.diagonal()))
        cross_block.data *= np.repeat(largest_scales, np.diff(cross_block.indptr))
        cross_block.data *= other_scales[cross_block.indices]
        other_gram = sparse.diags_array(other_scales) @ other_gram @ sparse.diags_array(other_scales)
        solution, exact_rank = _solve_schur_complement(
            cross_block, other_gram, right_hand_side * other_scales[:, None], column_norms, needs_exact_rank
        )
        if exact_rank is not None:
            connectivity = replace(connectivity, rank=int(level_counts[largest_factor]) + exact_rank)
        effects[largest_factor] -= cross_block @ solution * largest_scales[:, None]
        solution *= other_scales[:, None]
        ends = np.cumsum([len(level_weights[factor]) for factor in other_factors])
        effects.update(zip(other_factors, np.split(solution, ends[:-1]), strict=True))
    return LevelEffects([effects[factor] for factor in range(len(codes))], level_weights, connectivity)


def compute_dummy_rank(codes: Sequence[np.ndarray]) -> int:
    """Return the rank of the combined dummy matrix of all factors, given each factor's per-row level `codes`."""
    zero_sums = [np.zeros((levels.max() + 1, 1)) for levels in codes]
    return solve_level_effects(codes, np.broadcast_to(1.0, len(codes[0])), zero_sums, np.zeros(1)).connectivity.rank


def _get_gram_block(
    crosstabs: _CrossTabs, level_weights: list[np.ndarray], row_factor: int, column_factor: int
) -> sparse.sparray:
    """Return the block of the dummies' weighted Gram matrix for two factors."""
    if row_factor == column_factor:
        return sparse.diags_array(level_weights[row_factor])
    return (
        crosstabs[row_factor, column_factor]
        if (row_factor, column_factor) in crosstabs
        else crosstabs[column_factor, row_factor].T
    )


def _compute_connectivity(
    crosstabs: _CrossTabs, level_weights: list[np.ndarray], order: list[int]
) -> FactorConnectivity:
    """Return the connected components and the rank. `order` lists the factors by descending level count."""
    largest_factor, *other_factors = order
    pair_components = dict(
        zip(crosstabs, map_in_order(None, label_bipartite_components, list(crosstabs.values())), strict=True)
    )
    # Each connected component of a pair of factors makes one level redundant. For two factors this count is exact.
    redundant_counts = dict.fromkeys(other_factors, 0)
    for (_, factor), (_, components) in pair_components.items():
        redundant_counts[factor] = max(redundant_counts[factor], len(np.unique(components[level_weights[factor] > 0])))
    rank = sum(map(np.count_nonzero, level_weights)) - sum(redundant_counts.values())
    single_component = np.zeros(len(level_weights[largest_factor]), int)
    by_factor = [
        pair_components.get((largest_factor, factor), (single_component, single_component))
        for factor in range(len(level_weights))
    ]
    return FactorConnectivity(largest_factor, by_factor, int(rank))


def _solve_schur_complement(
    cross_block: sparse.csr_array,
    other_gram: sparse.csr_array,
    right_hand_side: np.ndarray,
    column_norms: np.ndarray,
    needs_exact_rank: bool,
) -> tuple[np.ndarray, int | None]:
    """Solve (other_gram − cross_blockᵀ cross_block) x = right_hand_side by Jacobi-preconditioned conjugate gradients.

    Return x and the rank of the system. The rank is None unless `needs_exact_rank` is set and the system is small.
    """
    diagonal = other_gram.diagonal() - np.bincount(cross_block.indices, cross_block.data**2, len(right_hand_side))
    rank = None
    if np.sum(np.diff(cross_block.indptr).astype(float) ** 2) < _MAX_EXPLICIT_SYSTEM_OPERATIONS:

        def compute_partial_gram(start: int) -> sparse.csr_array:
            part = cross_block[start : start + _LEVELS_PER_TASK]
            if part.nnz < _MIN_DENSITY_FOR_DENSE_PRODUCT * math.prod(part.shape):
                return part.T.tocsr() @ part
            return sparse.csr_array(Matrix(part.toarray()).compute_gram_matrix())

        system = other_gram - sum(
            map_in_order(None, compute_partial_gram, range(0, cross_block.shape[0], _LEVELS_PER_TASK))
        )
        if needs_exact_rank and len(right_hand_side) <= _MAX_LEVELS_FOR_EXACT_RANK:
            rank = int(np.count_nonzero(np.linalg.eigvalsh(system.toarray()) > _ZERO_EIGENVALUE_TOLERANCE))
    else:
        system = linalg.LinearOperator(
            other_gram.shape, lambda vector: other_gram @ vector - cross_block.T @ (cross_block @ vector)
        )
    preconditioner = sparse.diags_array(_invert_positive(np.where(diagonal > _ZERO_DIAGONAL_TOLERANCE, diagonal, 0)))

    def solve_column(column: int) -> np.ndarray:
        tolerance = PROJECTION_TOLERANCE * column_norms[column]
        if not tolerance:
            return np.zeros(len(right_hand_side))
        solution, failed = linalg.cg(
            system, right_hand_side[:, column], rtol=0, atol=tolerance, maxiter=MAX_CG_ITERATIONS, M=preconditioner
        )
        if failed:
            raise DataError(
                f"the fixed effects were not solved in {MAX_CG_ITERATIONS:,} iterations, as their levels are barely "
                "connected. Absorb fewer factors, or factors with fewer levels.",
                ("absorb",),
            )
        return solution

    is_small = cross_block.nnz < _MIN_ENTRIES_FOR_THREADS
    return np.column_stack(
        list(map_in_order("solving for the effects", solve_column, range(len(column_norms)), is_small))
    ), rank


def label_bipartite_components(crosstab: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the connected component of each row and of each column of `crosstab`, viewed as a bipartite graph."""
    row_count, column_count = crosstab.shape
    row_pointers = np.append(crosstab.indptr, np.full(column_count, crosstab.indptr[-1], crosstab.indptr.dtype))
    graph = sparse.csr_array(
        (crosstab.data, crosstab.indices + row_count, row_pointers), shape=(row_count + column_count,) * 2
    )
    labels = csgraph.connected_components(graph, directed=False)[1]
    return labels[:row_count], labels[row_count:]


def _invert_positive(values: np.ndarray) -> np.ndarray:
    """Return 1 / values where they are positive, and 0 elsewhere."""
    return np.divide(1, values, out=np.zeros(len(values)), where=values > 0)
