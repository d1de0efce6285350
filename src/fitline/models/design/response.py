"""What a family requires of y, in all rows and within each absorbed level."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fitline.config.families import FamilyTraits
from fitline.config.formula.syntax import Node
from fitline.data.table import Table, format_column_value
from fitline.errors import DataError, quote_value
from fitline.models.design.model import BoundModel, bind_equality
from fitline.models.design.sample_statistics import SampleStatistics
from fitline.numerics.batches import BatchStream, DesignBatch

# With T trials for each absorbed level, a logit's coefficients are too large by about 1/T (Neyman and Scott's
# incidental parameters). This keeps that to 2%.
MIN_TRIALS_PER_LEVEL = 50


def _has_binary_response(family: FamilyTraits, model: BoundModel) -> bool:
    return family.is_probability and not model.weighting.trials


def recode_binary_response(
    family: FamilyTraits, model: BoundModel, statistics: SampleStatistics, table: Table
) -> BoundModel:
    """Return `model` with a binary response recoded as 1 for its greater value. Other models are unchanged."""
    low, high = statistics.response_range
    if not _has_binary_response(family, model) or (low, high) == (0, 1):
        return model
    event = Node("number", repr(high), source=format_column_value(high, "number"))
    return replace(model, response=bind_equality(model.response, event, table))


def check_response(
    family: FamilyTraits, model: BoundModel, statistics: SampleStatistics, values: Iterable[np.ndarray]
) -> None:
    """Raise DataError if y is invalid for `family`. `values` yields y before recoding, one block at a time."""
    name = model.response.source
    low, high = statistics.response_range
    if family.is_count and (low < 0 or high == 0):
        raise DataError(
            f"a count cannot be negative or always zero, and {quote_value(name)} is from {low:g} to {high:g}."
        )
    if not family.is_linear and low == high and (high == 0 or not model.weighting.denominator):
        raise DataError(f"{quote_value(name)} is the same in every row, so there is nothing to model.")
    if _has_binary_response(family, model) and not all(np.isin(block, (low, high)).all() for block in values):
        raise DataError(
            f"this family needs a y of two values, and {quote_value(name)} has more. Make it a condition, as in "
            f"{name} > {(low + high) / 2:g}, or set `trials` if it counts successes."
        )


def require_integer_counts(model: BoundModel, values: Iterable[np.ndarray]) -> None:
    """Raise DataError if y has fractions under `exposure`, since a rate would be divided by the exposure twice."""
    if not all(np.allclose(block, np.round(block)) for block in values):
        raise DataError(
            f"y is the count, which fitline divides by the exposure, and {quote_value(model.response.source)} has "
            "fractions. If it is a rate, multiply it back. If it is an amount, put offset(log(…)) in a `formula`.",
            ("exposure",),
        )


def require_large_levels(
    family: FamilyTraits, model: BoundModel, statistics: SampleStatistics, batches: BatchStream
) -> None:
    """Raise DataError if a binomial model has too few trials per absorbed level to avoid incidental-parameter bias.

    Linear and Poisson models have no such bias, however small their levels are.
    """
    if not family.is_probability or not model.absorbed:
        return

    def count_trials(rows: DesignBatch) -> float:
        return rows.observation_count if rows.denominator is None else rows.apply_frequencies(rows.denominator).sum()

    level_count = sum(statistics.group_counts[role] for role in model.absorbed)
    trials_per_level = sum(batches.evaluate_batches("counting", count_trials)) / level_count
    if trials_per_level < MIN_TRIALS_PER_LEVEL:
        raise DataError(
            f"there are {trials_per_level:.3g} observations for each of the {level_count:,} absorbed levels "
            "in which y varies, and a "
            f"yes or no needs {MIN_TRIALS_PER_LEVEL}. Each level's effect is then so noisy that the coefficients "
            f"come out too large, by about {1 / max(trials_per_level - 1, 1):.0%}. Absorb coarser levels, or set "
            "`family: linear`, whose effect on the probability has no such bias.",
            ("absorb",),
        )


def find_separated_levels(
    batches: BatchStream, roles: Sequence[str], bounds: tuple[float, float]
) -> dict[str, np.ndarray]:
    """Return, by role, the codes of the absorbed levels in which y always equals the same one of `bounds`.

    The search repeats, because dropping one factor's levels can separate another's.
    """
    excluded_levels: dict[str, np.ndarray] = {}
    if not roles or np.isinf(bounds).all():
        return excluded_levels
    while new_levels := _scan_separated_levels(exclude_levels(batches, excluded_levels), roles, bounds):
        for role, codes in new_levels.items():
            excluded_levels[role] = np.union1d(excluded_levels.get(role, codes), codes)
    return excluded_levels


def exclude_levels(batches: BatchStream, codes: Mapping[str, np.ndarray]) -> BatchStream:
    """Return `batches` without the rows in the levels that `codes` lists by role."""
    return batches.map_batches(partial(_exclude_batch_levels, dict(codes))) if codes else batches


def _exclude_batch_levels(codes: Mapping[str, np.ndarray], rows: DesignBatch) -> DesignBatch:
    """Return `rows` without those in the levels that `codes` lists by role."""
    is_excluded = [np.isin(rows.roles[role], levels) for role, levels in codes.items()]
    return rows.filter_rows(~np.any(is_excluded, axis=0))


def _scan_separated_levels(
    batches: BatchStream, roles: Sequence[str], bounds: tuple[float, float]
) -> dict[str, np.ndarray]:
    """Return, by role, the levels in which y always equals the same one of `bounds`, from a single pass."""

    def compare_with_bounds(rows: DesignBatch) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        return [rows.roles[role] for role in roles], rows.y > bounds[0], rows.y < bounds[1]

    # For each level: whether it has a row above the lower bound, and one below the upper. Any row is one or both.
    seen = [np.zeros((2, 0), bool) for _ in roles]
    for factors, above, below in batches.evaluate_batches("looking at the levels", compare_with_bounds):
        for factor, codes in enumerate(factors):
            if codes.max() >= seen[factor].shape[1]:
                seen[factor] = np.pad(seen[factor], [(0, 0), (0, codes.max() + 1)])
            seen[factor][0, codes[above]] = True
            seen[factor][1, codes[below]] = True
    separated = {role: np.flatnonzero(above != below) for role, (above, below) in zip(roles, seen, strict=True)}
    return {role: codes for role, codes in separated.items() if len(codes)}
