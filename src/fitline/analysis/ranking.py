"""Rank the predictors of `each_x` by the chance-adjusted share of variation that each explains."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy import special

from fitline.errors import DataError
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator, FitWithData
from fitline.numerics.batches import BatchStream, DesignBatch
from fitline.results.comparisons import Ranking, RankingEntry
from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate
from fitline.results.regression import RegressionRecord

# Relative to the largest sample. A smaller shared sample may be unrepresentative, and discards most of the data.
_MIN_SHARED_FRACTION = 0.5


def rank_models(
    models: Mapping[str, RegressionRecord], attempted_count: int, load_design: Callable[[str], Design]
) -> Ranking:
    """Rank single-predictor models, in tiers that are compared on shared rows.

    `attempted_count` includes the regressions that failed.
    """
    min_observations = _MIN_SHARED_FRACTION * max(model.n for model in models.values())
    initial_ranking = sorted(
        _make_entries(models, attempted_count, load_design),
        key=lambda entry: (entry.n < min_observations, _get_sort_key(entry)),
    )
    entries = []
    for tier, (members, shared_counts) in enumerate(
        _split_into_tiers(initial_ranking, min_observations, load_design), 1
    ):
        compared = (_rescore_on_shared_rows(entry, shared_counts, load_design) for entry in members)
        entries += [replace(entry, tier=tier) for entry in sorted(compared, key=_get_sort_key)]
    is_linear = next(iter(models.values())).family_traits.is_linear
    return Ranking(attempted_count, entries, "variation" if is_linear else "deviance")


def _get_sort_key(entry: RankingEntry) -> float:
    """Return a key that sorts by descending explained share, with missing shares last."""
    return math.inf if entry.net_share is None else -entry.net_share


def _make_entries(
    models: Mapping[str, RegressionRecord], attempted_count: int, load_design: Callable[[str], Design]
) -> Iterator[RankingEntry]:
    """Yield each model's ranking entry on its own rows, with Holm-adjusted p-values."""
    effects = {name: model.focus_effects[0] for name, model in models.items()}
    p_values = {
        name: effect.size.p_value if effect.joint_p_value is None else effect.joint_p_value
        for name, effect in effects.items()
    }
    ascending = sorted((p_value, name) for name, p_value in p_values.items() if p_value is not None)
    adjusted = np.maximum.accumulate([min((attempted_count - step) * p, 1.0) for step, (p, _) in enumerate(ascending)])
    holm_p_values = {name: float(value) for (_, name), value in zip(ascending, adjusted, strict=True)}
    for name, model in models.items():
        design = load_design(name)
        yield RankingEntry(
            regression=name,
            predictor=":".join(model.terms[0]),
            n=model.n,
            r_squared=model.r_squared,
            size=effects[name].contrasts[0].size if len(effects[name].contrasts) == 1 else Estimate(),
            p_value=p_values[name],
            holm_p_value=holm_p_values.get(name),
            net_share=compute_adjusted_explained_share(design, design.batches),
            compared_n=model.n,
        )


def _split_into_tiers(
    entries: list[RankingEntry], min_observations: float, load_design: Callable[[str], Design]
) -> Iterator[tuple[list[RankingEntry], np.ndarray]]:
    """Split `entries` into maximal consecutive runs that share at least `min_observations`.

    Yield each run with its shared observation count per table row. Tiers are needed because all predictors together
    may share no rows: each of a hundred may lack a different twentieth.
    """
    first, *rest = entries
    members = [first]
    shared_counts = _count_observations_by_row(load_design(first.regression))
    for entry in rest:
        entry_counts = _count_observations_by_row(load_design(entry.regression))
        intersection = np.minimum(shared_counts, entry_counts)
        if intersection.sum() >= min_observations and entry.net_share is not None:
            members.append(entry)
            shared_counts = intersection
        else:
            yield members, shared_counts
            members = [entry]
            shared_counts = entry_counts
    yield members, shared_counts


def _count_observations_by_row(design: Design) -> np.ndarray:
    """Return the number of observations that each row of the table contributes to the fit."""
    table = design.table
    counts = np.zeros(table.row_count, np.int64)
    frequency = design.model.weighting.frequency
    for block, span, count in zip(
        table.blocks, table.get_block_slices(), design.sample_statistics.block_row_counts, strict=True
    ):
        used = slice(None) if count == block.row_count else design.selection.find_used_indices(block)
        counts[span][used] = frequency(table.load_block(block, frequency.columns))[used] if frequency else 1
    return counts


def _rescore_on_shared_rows(
    entry: RankingEntry, shared_counts: np.ndarray, load_design: Callable[[str], Design]
) -> RankingEntry:
    """Return `entry` with its share recomputed on the shared rows, or unchanged if it cannot be fitted on them."""
    count = int(shared_counts.sum())
    if count == entry.n:
        return entry
    design = load_design(entry.regression)
    share = compute_adjusted_explained_share(design, _select_shared_rows(design, shared_counts))
    return entry if share is None else replace(entry, net_share=share, compared_n=count)


def _select_shared_rows(design: Design, shared_counts: np.ndarray) -> BatchStream:
    """Return the design's batches, restricted to the table rows where `shared_counts` is positive."""
    design_counts = _count_observations_by_row(design)
    positions = (np.cumsum(design_counts) - design_counts)[shared_counts > 0]
    return design.batches.map_batches(lambda rows: rows.filter_rows(rows.count_observations_at(positions) > 0))


def compute_adjusted_explained_share(design: Design, batches: BatchStream) -> float | None:
    """Return the share of deviance that the predictor explains, minus the share that chance could explain.

    The share is of the deviance that remains after any absorbed effects. Return None if `batches` cannot estimate it.
    """
    # Fit without a penalty, which would shrink the gain and hide the number of parameters.
    estimator = Estimator.from_design(design)
    try:
        refit = estimator.refit(batches, design.centering)
    except DataError:  # A subset of the rows can be separated even if the full sample is not.
        return None
    solution = refit.fitted_model.solution
    parameter_count = solution.rank - int(design.coding.intercept)
    design_effect = _compute_design_effect(refit.batches) if design.spec.sampling_weights else 1.0
    df = (solution.residual_df + parameter_count) / design_effect - parameter_count
    if parameter_count < 1 or df < 1 or solution.is_y_constant:
        return None
    chance_deviance = (
        parameter_count
        * special.fdtri(parameter_count, df, 1 - SIGNIFICANCE_LEVEL)
        * _estimate_noise_squares(refit)
        / df
    )
    null_deviance = _compute_null_deviance(refit)
    return float(1 - (solution.residual_squares + chance_deviance) / null_deviance) if null_deviance else None


def _compute_null_deviance(refit: FitWithData) -> float:
    """Return the deviance without the predictor.

    A nonlinear model with absorbed effects is refitted, since its stored null model omits them.
    """
    solution = refit.fitted_model.solution
    if refit.estimator.family.is_linear or not refit.estimator.projection.roles:
        return solution.residual_squares + solution.explained_squares
    return refit.estimator.refit_columns(
        refit.sufficient_statistics, refit.batches, [0]
    ).fitted_model.solution.residual_squares


def _estimate_noise_squares(refit: FitWithData) -> float:
    """Return the dispersion times its degrees of freedom.

    The dispersion is always estimated, since counts are often overdispersed. Pearson's χ² understates it for sparse
    levels, so the deviance is a lower bound for counts.
    """
    fitted = refit.fitted_model
    deviance = fitted.solution.residual_squares
    if fitted.family.is_linear:
        return deviance

    def sum_pearson_squares(rows: DesignBatch) -> float:
        return float(rows.apply_frequencies(fitted.compute_scores(rows).weighted_residual ** 2).sum())

    pearson = sum(refit.batches.evaluate_batches("ranking", sum_pearson_squares))
    return max(pearson, deviance) if fitted.family.is_count else pearson


def _compute_design_effect(batches: BatchStream) -> float:
    """Return Kish's design effect: the factor by which unequal sampling weights reduce the effective sample size."""

    def compute_power_sums(rows: DesignBatch) -> list[float]:
        """Return the sums of the weights to the powers 0, 1 and 2."""
        weights = rows.sqrt_weights**2 / (1 if rows.denominator is None else rows.denominator)
        return [rows.apply_frequencies(weights**power).sum() for power in range(3)]

    count, total, squares = np.sum(list(batches.evaluate_batches("ranking", compute_power_sums)), axis=0)
    return float(count * squares / total**2)
