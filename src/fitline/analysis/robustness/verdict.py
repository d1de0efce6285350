"""Sensitivity analysis of one effect.

The effect is re-estimated without influential groups and rows, within unused categories, and in first differences.
docs/methods.md gives the rules of the verdict.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fitline.analysis.effects.estimands import Estimands
from fitline.analysis.robustness.confounding import estimate_within_unused_categories
from fitline.analysis.robustness.influence import (
    MIN_SEARCH_STEPS,
    TARGET_T_TOLERANCE,
    Influence,
    find_removal_order,
    measure_influence,
)
from fitline.analysis.robustness.refits import Grouping, Refitter, find_grouping
from fitline.analysis.robustness.unit_roots import estimate_if_spurious_regression
from fitline.config.specification import Role
from fitline.errors import collapse_duplicate_labels
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.numerics.batches import DesignBatch
from fitline.results.robustness import Finding, Perturbation, Robustness, Variant, Verdict

_MAX_REMOVED_ROWS = 500
_OBSERVATIONS_PER_REMOVED_ROW = 10  # The search removes at most a tenth of the observations.
_MAX_GROUPS_FOR_EXHAUSTIVE_REFITS = 50
_INFLUENTIAL_GROUP_COUNT = 10  # With more groups than the limit above, only the most influential are refitted.
_DOMINANT_WEIGHT_SHARE = 0.45  # About half of the effect's weight, which one of two treatment arms has.
_MIN_REMAINING_WEIGHT_SHARE = 1e-9  # Prevents division by zero for a group that has all of the weight.
_ZERO_WEIGHT_TOLERANCE = 1e-6  # Relative to the norm of the loadings. A row with less does not enter the effect.
_PAIRED_WIDTH_RATIO = 1.5  # The ratio of classical to clustered interval width seldom exceeds this by chance.
_MAX_INTERVAL_WIDTH_RATIO = 1.25  # A refit with a wider interval has lost over a third of the information.
_MIN_LOG_RATIO = 3  # Lower bound on ln(n/m) in the expected change of t, for small samples.
_MIN_RESIDUAL_DF = 3
_MAX_CLOSE_CALL_ROWS = 3
MATERIAL_CHANGE_FRACTION = 0.25  # A change in the estimate is material if it exceeds this fraction of the estimate.
_MAX_RELATIVE_T_CHANGE = 2.5  # Relative to the change from removing as many rows of outlier-free data.
_MAX_LABELED_ROWS = 20
_REFIT_SHIFT_THRESHOLD = 0.25  # A shift above this fraction of the classical interval width is refitted at any cost.

type _LabeledVariant = tuple[Variant, list[str]]  # A refit, and the labels of the first rows that it excludes.


def assess_robustness(
    fit: RegressionResult, design: Design, estimand: Estimands, changed_variables: frozenset[int]
) -> Robustness | None:
    """Run the sensitivity analyses of one estimand, or return None for a perfect fit or too few residual df.

    `changed_variables` holds the indices of the model variables that the effect changes.
    """
    if fit.solution.is_perfect_fit or fit.solution.residual_df < _MIN_RESIDUAL_DF:
        return None
    return _SensitivityAnalysis(fit, design, estimand, changed_variables).run_checks()


class _SensitivityAnalysis:
    """The sensitivity checks of one estimand.

    `Estimate.sign` is 0 unless the estimate is significant, so a change of `sign` is a change of conclusion.
    """

    def __init__(
        self, fit: RegressionResult, design: Design, estimand: Estimands, changed_variables: frozenset[int]
    ) -> None:
        self.fit = fit
        self.design = design
        self.estimand = estimand
        self.changed_variables = changed_variables
        self.refitter = Refitter(fit, design, estimand)
        self.observation_count = fit.solution.observation_count
        values, self.loadings = estimand.compute_values_and_loadings(fit.fitted_model)
        self.point_estimate = values[0]
        self.reported = estimand.compute_estimates(fit.fitted_model, fit.covariance_estimate)[0]
        limit_nearer_zero = self.reported.ci_low if self.point_estimate > 0 else self.reported.ci_high
        self.margin_of_error = 0.0 if limit_nearer_zero is None else abs(self.point_estimate - limit_nearer_zero)
        classical_covariance = CovarianceEstimate(fit.solution, None, fit.solution.inference_df)
        self.classical = classical_covariance.make_estimates(values, self.loadings)[0]
        self.classical_t = self.classical.t_value or 0.0

    def run_checks(self) -> Robustness:
        """Run every applicable sensitivity check and collect the findings."""
        grouping = find_grouping(self.design, self.changed_variables)
        control_findings = list(self.check_without_controls())
        findings = [*control_findings]
        if self.reported.significant_sign:
            findings += [*self.check_unused_categories(), *self.check_first_differences()]
        max_removed_rows = self.compute_max_removed_rows(grouping)
        findings += self.check_influence(grouping, max_removed_rows)
        return Robustness(
            Variant("as reported", self.reported, self.observation_count),
            findings,
            max_removed_rows,
            grouping.name if grouping else None,
            grouping.group_count if grouping else 0,
            self.compute_robustness_value() if control_findings else None,
        )

    def compute_max_removed_rows(self, grouping: Grouping | None) -> int:
        """Return the maximum number of rows that the search may remove, which is 0 for paired data."""
        # If pairing narrows the interval, removing part of a cluster would only break the pair.
        if (
            grouping
            and grouping.is_clustering
            and self.reported.interval_width * _PAIRED_WIDTH_RATIO < self.classical.interval_width
        ):
            return 0
        sample_limit = max(self.observation_count // _OBSERVATIONS_PER_REMOVED_ROW, 1)
        return min(sample_limit, _MAX_REMOVED_ROWS, self.fit.solution.residual_df - 1)

    def compute_robustness_value(self) -> float | None:
        """Return Cinelli and Hazlett's robustness value, or None unless the effect is significant and linear."""
        if not self.reported.significant_sign or not self.fit.fitted_model.family.is_linear:
            return None
        partial_f = abs(self.classical_t) / self.fit.solution.residual_df**0.5
        # This form of (√(f⁴ + 4f²) − f²) / 2 avoids cancellation.
        return 2 * partial_f / (math.hypot(partial_f, 2) + partial_f)

    def classify_variant(self, variant: Variant, perturbation: Perturbation, *excluded_labels: str) -> Finding:
        """Return a refit's finding: fragile if the estimate shifts, a close call if only the conclusion changes."""
        refitted = variant.size
        benchmark = self.point_estimate if variant.benchmark is None else variant.benchmark
        shift = abs((refitted.estimate or 0) - benchmark)
        changes_conclusion = refitted.significant_sign != self.reported.significant_sign
        is_material = changes_conclusion or shift > MATERIAL_CHANGE_FRACTION * abs(benchmark)
        if variant.separated:
            verdict = Verdict.HOLDS
        elif refitted.estimate is None or (is_material and shift > refitted.interval_width / 2 > 0):
            verdict = Verdict.FRAGILE
        elif changes_conclusion and not self.is_precision_loss_only(variant, perturbation):
            verdict = Verdict.CLOSE_CALL
        else:
            verdict = Verdict.HOLDS
        return Finding(**vars(variant), perturbation=perturbation, verdict=verdict, left_out=list(excluded_labels))

    def is_precision_loss_only(self, variant: Variant, perturbation: Perturbation) -> bool:
        """Return whether the smaller sample alone explains the refit's different conclusion.

        That is so if the refit would be significant at the reported precision, or is too imprecise to tell. Removing
        individual rows never loses much data, unless each row aggregates trials or an exposure.
        """
        if perturbation is not Perturbation.GROUP and not self.design.model.weighting.denominator:
            return False
        refitted = variant.size
        is_imprecise = (
            refitted.interval_width > _MAX_INTERVAL_WIDTH_RATIO * self.reported.interval_width
            or not refitted.interval_width
        )
        return is_imprecise or (refitted.estimate or 0) * self.reported.significant_sign > self.margin_of_error

    def check_unused_categories(self) -> Iterator[Finding]:
        """Yield a fragile finding for each unused category within which the effect reverses.

        The reversed estimate must be significant, or its interval must exclude half of the reported effect.
        """
        sample_size = len(self.fit.residual_sums.sample)
        sign = self.reported.significant_sign
        for name, within in estimate_within_unused_categories(self.fit, self.design, self.estimand):
            signed_limits = [limit * sign for limit in (within.ci_low, within.ci_high) if limit is not None]
            is_reversed = (within.estimate or 0) * sign < 0
            if signed_limits and is_reversed and max(signed_limits) < abs(self.point_estimate) / 2:
                yield Finding(f"within {name}", within, sample_size, Perturbation.WITHIN, Verdict.FRAGILE, [name])

    def check_first_differences(self) -> Iterator[Finding]:
        """Yield the finding in first differences, if the series have unit roots and are not cointegrated."""
        if differenced := estimate_if_spurious_regression(self.fit, self.design, self.estimand):
            verdict = (
                Verdict.HOLDS if differenced.significant_sign == self.reported.significant_sign else Verdict.FRAGILE
            )
            yield Finding(
                "in changes", differenced, len(self.fit.residual_sums.sample) - 1, Perturbation.CHANGES, verdict
            )

    def check_without_controls(self) -> Iterator[Finding]:
        """Yield the estimate without control variables. The verdict is HOLDS, since controls are meant to matter."""
        coding = self.design.coding
        effect_terms = [term for term in coding.terms if self.changed_variables.intersection(term.variables)]
        effect_variables = {variable for term in effect_terms for variable in term.variables}
        kept_terms = [term for term in coding.terms if effect_variables.issuperset(term.variables)]
        if len(kept_terms) < len(coding.terms) and coding.intercept:
            columns = [0, *(column for term in kept_terms for column in term.columns)]
            variant = self.refitter.refit_column_subset("without the other predictors", columns)
            if variant:
                yield Finding(**vars(variant), perturbation=Perturbation.PREDICTORS, verdict=Verdict.HOLDS)

    def check_influence(self, grouping: Grouping | None, max_removed_rows: int) -> Iterator[Finding]:
        """Measure influence in one pass, then yield the findings of excluding groups and of excluding rows."""
        should_search_rows = max_removed_rows > 0 and self.is_row_search_needed(max_removed_rows)
        if not grouping and not should_search_rows:
            return
        get_group_codes = grouping.get_codes if grouping else None
        group_count = grouping.group_count if grouping else 0
        influence = measure_influence(self.fit, self.design.batches, self.loadings[0], get_group_codes, group_count)
        if grouping:
            yield from self.check_group_removal(grouping, influence)
        if should_search_rows:
            for finding in self.check_row_removal(influence, max_removed_rows):
                yield replace(finding, is_anonymous=not self.design.table.public_label_columns)

    def check_group_removal(self, grouping: Grouping, influence: Influence) -> Iterator[Finding]:
        """Yield a leave-one-group-out finding for each selected group."""
        for code in self.select_groups_to_refit(grouping, influence):
            level = grouping.get_level_name(code)
            variant = self.refitter.refit_row_subset(
                f"without {grouping.name} {level}", partial(grouping.exclude_group, code)
            )
            finding = self.classify_variant(variant, Perturbation.GROUP, level)
            yield replace(finding, is_anonymous=grouping.is_anonymous)

    def select_groups_to_refit(self, grouping: Grouping, influence: Influence) -> list[int]:
        """Return the codes of the groups to exclude in turn, most influential first, within the refit budget.

        The first group is included regardless of the budget if excluding it may change the verdict.
        """
        score_sums, weight_shares = influence.group_sums
        remaining_shares = np.maximum(1 - weight_shares, _MIN_REMAINING_WEIGHT_SHARE)
        shifts = score_sums * np.linalg.norm(self.loadings) / remaining_shares
        # A dominant group, such as the only treated one, ranks first because its residuals hide its influence.
        ranking = np.lexsort((-np.abs(shifts), weight_shares < _DOMINANT_WEIGHT_SHARE))
        is_exhaustive = grouping.group_count <= _MAX_GROUPS_FOR_EXHAUSTIVE_REFITS
        refit_count = min(
            grouping.group_count if is_exhaustive else _INFLUENTIAL_GROUP_COUNT, self.refitter.refit_budget
        )
        distance_to_significance = abs(abs(self.point_estimate) - self.margin_of_error)
        critical_shift = min(self.margin_of_error, distance_to_significance)
        top_group = ranking[0]
        is_dominant = weight_shares[top_group] >= _DOMINANT_WEIGHT_SHARE
        may_change_verdict = is_dominant or abs(shifts[top_group]) > critical_shift / 2
        codes: list[int] = ranking[: max(refit_count, int(may_change_verdict))].tolist()
        return codes

    def is_row_search_needed(self, max_removed_rows: int) -> bool:
        """Return False only if refits are expensive and removing `max_removed_rows` cannot change the conclusion.

        Cook's distance bounds the change that a row can cause in any t statistic.
        """
        sums = self.fit.residual_sums
        solution = self.fit.solution
        if (
            self.refitter.refit_budget
            or sums.unit_leverage_count > solution.extra_df
            or not self.reported.significant_sign
            or not len(sums.influential_rows.values)
        ):
            return True
        t_bounds = np.sqrt((solution.rank + solution.extra_df) * sums.influential_rows.values)
        frequency = sums.influential_rows.rows.frequency
        if frequency is not None:
            t_bounds = np.repeat(t_bounds, np.minimum(frequency, max_removed_rows).astype(int))
        unlisted_row_count = max(max_removed_rows - len(t_bounds), 0)
        total_t_bound = t_bounds[:max_removed_rows].sum() + t_bounds[-1] * unlisted_row_count
        distance_to_significance = abs(self.point_estimate) - self.margin_of_error
        return t_bounds[0] > 1 or 2 * total_t_bound * (self.classical.std_error or 0) > distance_to_significance

    def refit_without_rows(self, positions: np.ndarray) -> _LabeledVariant:
        """Refit without the observations at `positions`, and return the variant and the first of their labels."""
        labels = self.design.get_row_labels(positions[:_MAX_LABELED_ROWS])
        suffix = f"; and {len(positions) - len(labels):,} more" if len(positions) > len(labels) else ""
        name = f"without {len(positions)} rows: {'; '.join(collapse_duplicate_labels(labels))}{suffix}"
        if len(positions) == 1:
            name = f"without {labels[0]}"
        return self.refitter.refit_row_subset(
            name, partial(DesignBatch.drop_observations, positions=np.sort(positions))
        ), labels

    def check_row_removal(self, influence: Influence, max_removed_rows: int) -> Iterator[Finding]:
        """Yield the findings of three row-removal checks, stopping at the first fragile one.

        The checks remove the most influential row, a few jointly influential rows, and the smallest set of rows
        that changes the conclusion.
        """
        single_row_finding = self.check_most_influential_row(influence)
        if single_row_finding:
            yield single_row_finding
        if not self.reported.interval_width or (single_row_finding and single_row_finding.verdict is Verdict.FRAGILE):
            return
        positions, t_values, target_t = self.search_removal_order(influence, max_removed_rows)
        joint_finding = self.check_jointly_influential_rows(positions, t_values)
        if joint_finding and joint_finding.verdict is Verdict.FRAGILE:
            yield joint_finding
            return
        holds_without_single_row = not single_row_finding or single_row_finding.verdict is Verdict.HOLDS
        if self.reported.significant_sign and holds_without_single_row:
            yield from self.check_smallest_removal_set(positions, t_values, target_t)

    def check_most_influential_row(self, influence: Influence) -> Finding | None:
        """Return the finding without the row that shifts the estimate most, or None if no refit is justified."""
        scores = self.fit.fitted_model.compute_scores(influence.rows)
        weights = scores.orthonormal_columns @ self.loadings[0]
        one_minus_leverage = scores.one_minus_leverage  # NaN where the leverage is 1.
        has_weight = np.abs(weights) > _ZERO_WEIGHT_TOLERANCE * np.linalg.norm(self.loadings)
        is_indispensable = np.isnan(one_minus_leverage) & has_weight
        absolute_dfbetas = np.nan_to_num(np.abs(weights * scores.weighted_residual / one_minus_leverage))
        shifts = np.where(is_indispensable, np.inf, absolute_dfbetas)
        top_row = int(np.argmax(shifts))
        if not self.is_refit_justified(shifts[top_row]):
            return None
        variant, labels = self.refit_without_rows(influence.positions[[top_row]])
        return self.classify_variant(variant, Perturbation.ROW, *labels)

    def search_removal_order(self, influence: Influence, max_removed_rows: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Search greedily for the rows whose removal moves t toward zero.

        Return their positions, the classical t after each removal, and the classical t at the significance boundary.
        The classical t only selects candidates: every finding comes from a refit.
        """
        t_sign = 1 if self.classical_t > 0 else -1
        target_t = t_sign * self.margin_of_error / (self.classical.std_error or 1)
        max_steps = max_removed_rows if self.reported.significant_sign else min(max_removed_rows, MIN_SEARCH_STEPS)
        positions, t_values = find_removal_order(
            self.fit, influence, self.loadings[0], self.point_estimate, -t_sign, target_t, max_steps
        )
        return positions, t_values, target_t

    def check_jointly_influential_rows(self, positions: np.ndarray, t_values: np.ndarray) -> Finding | None:
        """Return the finding without the first two or more `positions`, if their removal changes t unusually much."""
        initial_t_values = t_values[:MIN_SEARCH_STEPS]
        relative_changes = self.compute_relative_t_changes(initial_t_values)[1:]  # For removing 2, 3, ... rows.
        max_shift = np.abs(initial_t_values - self.classical_t).max(initial=0) * (self.classical.std_error or 0)
        is_unusual = len(positions) > 1 and relative_changes.max() > _MAX_RELATIVE_T_CHANGE
        if not is_unusual or not self.is_refit_justified(max_shift):
            return None
        removed_count = 2 + int(relative_changes.argmax())
        variant, labels = self.refit_without_rows(positions[:removed_count])
        return self.classify_variant(variant, Perturbation.ROWS, *labels)

    def is_refit_justified(self, shift: float) -> bool:
        """Return whether refits are cheap, or the predicted `shift` of the estimate is large enough to need one."""
        return bool(self.refitter.refit_budget or shift > _REFIT_SHIFT_THRESHOLD * self.classical.interval_width)

    def compute_relative_t_changes(self, t_values: np.ndarray) -> np.ndarray:
        """Return the change in t after each removal, divided by the change expected in outlier-free data.

        In such data, removing the m most influential of n rows changes t by about m·ln(n/m)/√n.
        """
        m = np.arange(1, len(t_values) + 1)
        is_by_entity = self.design.spec.capabilities.has_influence_by_entity
        n = self.design.sample_statistics.group_counts[Role.ENTITY] if is_by_entity else self.observation_count
        expected_changes = m * np.maximum(np.log(n / m), _MIN_LOG_RATIO) / n**0.5 + abs(self.classical_t) * m / n
        return np.abs(t_values - self.classical_t) / expected_changes

    def check_smallest_removal_set(
        self, positions: np.ndarray, t_values: np.ndarray, target_t: float
    ) -> Iterator[Finding]:
        """Yield the finding for the shortest prefix of `positions` whose removal changes the conclusion, if any."""
        initial_count = _predict_removal_count(t_values, target_t)
        if initial_count is None:
            return
        refit_without_first = cache(lambda count: self.refit_without_rows(positions[:count]))
        removed_count = self.find_min_removal_count(refit_without_first, initial_count, len(positions))
        if removed_count is None:
            return
        variant, labels = refit_without_first(removed_count)
        if not variant.separated:
            verdict = self.classify_removal_set(variant, removed_count, t_values)
            yield Finding(**vars(variant), perturbation=Perturbation.ROWS, verdict=verdict, left_out=labels)

    def find_min_removal_count(
        self, refit_without_first: Callable[[int], _LabeledVariant], initial_count: int, max_count: int
    ) -> int | None:
        """Return the smallest number of removed rows that changes the conclusion, or None if `max_count` does not.

        The search is exponential from `initial_count`, then binary. If refits are expensive, the first count that
        changes the conclusion is returned.
        """
        lower_bound = 0  # The conclusion is unchanged at this count.
        upper_bound = max_count + 1
        count = initial_count
        stride = 1
        while upper_bound - lower_bound > 1:
            variant, _ = refit_without_first(count)
            if variant.size.significant_sign != self.reported.significant_sign:
                upper_bound = count
                if not self.refitter.refit_budget:
                    break
                count -= stride
            else:
                lower_bound = count
                count += stride
            stride *= 2
            if not lower_bound < count < upper_bound:
                count = (lower_bound + upper_bound) // 2
        return upper_bound if upper_bound <= max_count else None

    def classify_removal_set(self, variant: Variant, removed_count: int, t_values: np.ndarray) -> Verdict:
        """Return FRAGILE if the removed rows are unusually influential, CLOSE_CALL if they are few, or else HOLDS."""
        if self.compute_relative_t_changes(t_values)[removed_count - 1] > _MAX_RELATIVE_T_CHANGE:
            return Verdict.FRAGILE
        if removed_count <= _MAX_CLOSE_CALL_ROWS and not self.is_precision_loss_only(variant, Perturbation.ROWS):
            return Verdict.CLOSE_CALL
        return Verdict.HOLDS


def _predict_removal_count(t_values: np.ndarray, target_t: float) -> int | None:
    """Return the number of removals after which t crosses `target_t`.

    If t never crosses, return the number of all removals, or None if t does not end near `target_t`.
    """
    crossing_indices = np.flatnonzero(t_values / target_t < 1)
    if len(crossing_indices):
        return int(crossing_indices[0]) + 1
    if not len(t_values) or abs(t_values[-1] - target_t) > TARGET_T_TOLERANCE:
        return None
    return len(t_values)
