"""Estimate effects: the difference in the fit between two values of a predictor, averaged over the fitted rows.

This definition covers slopes, levels and curves. An interaction is a difference of such differences.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fitline.analysis.effects.counterfactuals import (
    Assignment,
    Increment,
    Predictors,
    Subject,
    choose_step_size,
    format_predictor_value,
)
from fitline.analysis.effects.estimands import Estimands, concatenate_estimands
from fitline.analysis.effects.focus import Question, iter_all_questions, resolve_focus_questions
from fitline.analysis.effects.groups import fit_groups
from fitline.analysis.effects.plan import EffectPlan
from fitline.analysis.effects.population import Population
from fitline.analysis.robustness.verdict import assess_robustness
from fitline.analysis.scales import get_log_base, is_probability, select_rate_unit
from fitline.analysis.two_stages import classify_instrument_reliance, estimate_without_instruments
from fitline.config.questions import FocusSetting
from fitline.data.table import Column
from fitline.errors import DataError, quote_value
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.results.checks import Agreement
from fitline.results.effects import Change, Contrast, Effect, Groups, HeldAt, Shape
from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate, FTest
from fitline.verification.effect import EffectScenario, compare_effect_with_predictions

_MAX_OTHER_EFFECTS = 5
_ROUNDING_TOLERANCE = 1e-12  # In a perfect fit, an effect below this fraction of y's SD is zero.
_MAX_OTHER_EFFECT_COST = 10**7  # Rows times assignments. A costlier effect outside the focus is skipped.
_MAX_VERIFIED_ELEMENTS = 5 * 10**6  # About 0.1 s of work. A larger design matrix is verified on the sample.


def estimate_effects_by_group(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> Groups:
    """Estimate the focus effects separately in each `by` group."""
    predictors = Predictors(fit, design)
    return fit_groups(
        fit, design, [question.make_plan(predictors) for question in resolve_focus_questions(predictors, focus)]
    )


def estimate_effects(
    fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]
) -> tuple[list[Effect], int, list[Agreement]]:
    """Return the published effects, the number of all possible effects, and the cross-check of the focus effects.

    The published effects are those in `focus`, followed by the others with the strongest evidence.
    """
    predictors = Predictors(fit, design)
    focus_questions = resolve_focus_questions(predictors, focus)
    all_questions = list(iter_all_questions(predictors))
    focus_effects = []
    agreements: list[Agreement] = []
    for question in focus_questions:
        estimator = _EffectEstimator(predictors, question)
        effect = estimator.estimate_effect(is_focus=True)
        focus_effects.append(effect)
        contrast = effect.contrasts[effect.shown_contrast]
        agreements += verify_effect(estimator.plan, effect.shown_contrast, contrast.size)
    others = (
        _EffectEstimator(predictors, question)
        for question in _select_other_questions(predictors, all_questions, focus_questions)
    )
    other_effects = [
        other.estimate_effect(is_focus=False) for other in others if other.estimated_cost < _MAX_OTHER_EFFECT_COST
    ]
    return focus_effects + other_effects, len(all_questions), agreements


def _select_other_questions(
    predictors: Predictors, all_questions: list[Question], focus_questions: list[Question]
) -> list[Question]:
    """Return the few questions outside the focus whose coefficients have the strongest evidence, in model order."""
    fit = predictors.fit
    design = predictors.design
    evidence: dict[int, float] = {}
    for term in design.coding.terms:
        term_evidence = max(_compute_evidence_score(fit, column) for column in term.columns)
        evidence |= {
            variable_index: max(evidence.get(variable_index, 0), term_evidence) for variable_index in term.variables
        }

    def get_max_evidence(question: Question) -> float:
        index_lists = (
            [subject] if isinstance(subject, int) else predictors.variables_by_column[subject.key]
            for subject in question.subjects
        )
        return max(evidence[variable_index] for indices in index_lists for variable_index in indices)

    candidates = [
        question
        for question in all_questions
        if question.subjects not in [other_question.subjects for other_question in focus_questions]
    ]
    return sorted(sorted(candidates, key=get_max_evidence, reverse=True)[:_MAX_OTHER_EFFECTS], key=candidates.index)


class _EffectEstimator:
    """Estimates the effect that one question asks for."""

    def __init__(self, predictors: Predictors, question: Question) -> None:
        self.predictors = predictors
        self.question = question
        self.fit = predictors.fit
        self.design = predictors.design
        self.log_base = get_log_base(self.design.model.response.tree)
        self.plan = question.make_plan(predictors)
        self.counterfactuals = self.plan.counterfactuals
        self.changed_variables = self.plan.changed_variables
        self.terms = self.plan.terms

    @property
    def estimated_cost(self) -> int:
        """The number of assignments times the approximate cost of evaluating one."""
        cost_per_assignment = self.design.sample_statistics.row_count * self.fit.solution.rank
        if self.fit.fitted_model.family.is_linear:
            cost_per_assignment = self.design.sample_statistics.row_count if self.plan.free_columns else 1
        return math.prod(len(counterfactual.ends) + 1 for counterfactual in self.counterfactuals) * cost_per_assignment

    def describe_effect(self, is_focus: bool, ends: list[tuple[str, ...]]) -> Effect:
        """Return the effect's description without estimates. `ends` holds the end labels of each contrast."""
        counterfactuals = self.counterfactuals
        plan = self.plan
        first = self.counterfactuals[0]
        before = ":".join(counterfactual.start[0] for counterfactual in counterfactuals)
        return Effect(
            **vars(first.change),
            name=":".join(counterfactual.name for counterfactual in counterfactuals),
            is_focus=is_focus,
            contrasts=[Contrast(before, ":".join(end)) for end in ends],
            levels=len(ends) + 1
            if any(counterfactual.change.shape is Shape.LEVEL for counterfactual in counterfactuals)
            else 0,
            conditions=[tie for counterfactual in counterfactuals for tie in counterfactual.linked_powers],
            adjusted=plan.is_adjusted,
            others=[column.name for column in plan.free_columns if self.is_moderator(column)],
            at=[
                HeldAt(
                    fixed.name, fixed.display_value, bool(self.predictors.get_levels(fixed.subject)), fixed.is_cutoff
                )
                for fixed in plan.fixed_values
            ],
            within=[
                (
                    bounds.column.name,
                    format_predictor_value(bounds.low, bounds.column.dtype),
                    format_predictor_value(bounds.high, bounds.column.dtype),
                )
                for bounds in plan.bounds
            ],
            held=plan.related_held_inputs,
            beyond=plan.find_out_of_range_predictors(Population(self.design))
            if self.question.ends or self.question.at
            else [],
            moved=[subject.name if isinstance(subject, Column) else subject for subject in self.question.subjects],
            terms=[self.design.coding.terms.index(term) for term in self.terms],
            scale=math.prod(counterfactual.scale for counterfactual in counterfactuals) * self.response_scale,
        )

    def estimate_effect(self, is_focus: bool) -> Effect:
        """Estimate every contrast and report the largest significant one, with sensitivity analyses if `is_focus`.

        If the effect is not estimable, the `shape` of the result gives the reason.
        """
        fit = self.fit
        counterfactuals = self.counterfactuals
        plan = self.plan
        first = self.counterfactuals[0]
        end_labels = list(
            itertools.product(*([name for name, _ in counterfactual.ends] for counterfactual in counterfactuals))
        )
        effect = self.describe_effect(is_focus, end_labels)
        estimands = plan.build_estimands(Population(self.design))
        if not np.isfinite(estimands.weights).all():
            if self.question.ends or self.question.at:
                config_keys = ["`from` or `to`"] * bool(self.question.ends) + ["`at`"] * bool(self.question.at)
                raise DataError(
                    f"a term in {quote_value(first.name)} has no value at {', or '.join(config_keys)}.", ("focus",)
                )
            return replace(effect, shape=Shape.ENTANGLED)
        estimable = np.flatnonzero(estimands.is_estimable(fit.fitted_model))
        if not len(estimable):
            constant_changes = [
                counterfactual.change
                for counterfactual in counterfactuals
                if counterfactual.change.shape is Shape.CONSTANT
            ]
            if constant_changes:
                return replace(effect, **vars(constant_changes[0]))
            return replace(
                effect, shape=Shape.ENTANGLED, subject=effect.name, others=self.find_collinear_terms(estimands.weights)
            )
        if plan.nonoverlapping_predictors:
            return replace(effect, shape=Shape.APART, subject=effect.name, others=list(plan.nonoverlapping_predictors))
        estimands = estimands.select_subset(estimable).cache_for_fit(fit.fitted_model)
        estimates = self.evaluate_estimands(estimands)
        contrasts = list(effect.contrasts)
        for index, estimate in zip(estimable, estimates, strict=True):
            contrasts[index] = replace(contrasts[index], size=estimate, errors=fit.covariance_estimator.name)
        reported_index = max(
            range(len(estimates)),
            key=lambda index: (abs(estimates[index].significant_sign), abs(estimates[index].estimate or 0)),
        )
        reported_contrast = contrasts[estimable[reported_index]]
        changes = [
            _finalize_change(counterfactual.change, name)
            for counterfactual, name in zip(counterfactuals, end_labels[estimable[reported_index]], strict=True)
        ]
        # Levels are equal on the response scale exactly when they are equal in the linear predictor, so test there.
        loadings = fit.fitted_model.evaluate_contrasts(estimands.weights)[1]
        joint_test = (
            fit.covariance_estimate.compute_joint_test(loadings) if len(estimable) > 1 else self.run_joint_curve_test()
        )
        effect = replace(
            effect,
            **vars(changes[0]),
            size=effect.to_reported_scale(reported_contrast.size, self.log_base),
            errors=reported_contrast.errors,
            contrasts=contrasts,
            shown_contrast=int(estimable[reported_index]),
            joint_p_value=joint_test.p_value if joint_test else None,
            reliance=classify_instrument_reliance(fit, self.design, loadings[reported_index]),
        )
        # One contrast represents a category or a curve only if it agrees with the joint test.
        is_representative = (
            not joint_test
            or (joint_test.p_value < SIGNIFICANCE_LEVEL and reported_contrast.size.significant_sign)
            or (len(end_labels) == 1 and joint_test.p_value >= SIGNIFICANCE_LEVEL)
        )
        if is_focus and is_representative and reported_contrast.size.interval_width:
            effect = replace(
                effect,
                robustness=assess_robustness(
                    fit, self.design, estimands.select_subset([reported_index]), self.changed_variables
                ),
            )
        if is_focus and estimands.weights[reported_index, self.design.endogenous_columns].any():
            effect = replace(
                effect,
                in_one_stage=effect.to_reported_scale(
                    estimate_without_instruments(fit, self.design, estimands.select_subset([reported_index])),
                    self.log_base,
                ),
            )
        if fit.fitted_model.family.ratio_name and estimands.is_zero_iff_contrast_is and not effect.others:
            (contrast,) = fit.covariance_estimate.make_estimates(
                *fit.fitted_model.evaluate_contrasts(estimands.weights[[reported_index]])
            )
            effect = replace(effect, ratio=contrast.exponentiate())
        if len(counterfactuals) > 1:
            return replace(effect, shape=Shape.INTERACTION, interacting=changes)
        if first.change.shape is Shape.CURVE and not self.question.ends:
            return self.add_endpoint_slopes(effect, first.subject)
        return effect

    def run_joint_curve_test(self) -> FTest | None:
        """Jointly test the coefficients of a curve, which can be equal at two values yet vary elsewhere.

        Return None if the effect is not a curve at default values, or if a coefficient is not estimable.
        """
        columns = {column for term in self.plan.joint_terms for column in term.columns}
        uses_default_values = not self.question.ends and not self.question.at
        is_curve = uses_default_values and any(
            counterfactual.change.shape is Shape.CURVE for counterfactual in self.counterfactuals
        )
        if not is_curve or columns & self.fit.unidentified_columns:
            return None
        solution = self.fit.solution
        return self.fit.covariance_estimate.compute_joint_test(
            solution.loadings[np.isin(solution.kept_columns, list(columns))]
        )

    def is_moderator(self, column: Column) -> bool:
        """Return whether `column` is not an input of any of the question's subjects."""
        return not any(column in self.predictors.get_expression(subject).columns for subject in self.question.subjects)

    @property
    def response_scale(self) -> float:
        """The reporting multiplier: 100 for a probability, the rate unit for a rate, and 1 otherwise."""
        return 100 if is_probability(self.fit, self.design) else select_rate_unit(self.fit, self.design)

    def evaluate_estimands(self, estimands: Estimands) -> list[Estimate]:
        """Return the estimates with their intervals. In a perfect fit, values within rounding error become 0."""
        fit = self.fit
        if not fit.solution.is_perfect_fit:
            return estimands.compute_estimates(fit.fitted_model, fit.covariance_estimate)
        values, jacobian = estimands.compute_values_and_loadings(fit.fitted_model)
        norms = np.linalg.norm(jacobian, axis=1) * fit.cross_products.total_weight**0.5
        values[np.abs(values) < _ROUNDING_TOLERANCE * fit.cross_products.standard_deviations[-1] * norms] = 0
        return fit.covariance_estimate.make_estimates(values, jacobian)

    def add_endpoint_slopes(self, effect: Effect, subject: Subject) -> Effect:
        """Return `effect` with the curve's slope at the start and end values, if both are estimable."""
        low, high = (point.value for point in self.counterfactuals[0].points)
        step = choose_step_size((high - low) / 2, high - low, self.predictors.get_expression(subject).dtype)
        plans = (
            replace(self.plan, counterfactuals=[self.predictors.compare_values(subject, start, start + step)])
            for start in (low, high)
        )
        step_estimands = concatenate_estimands([plan.build_estimands(Population(self.design)) for plan in plans])
        if not step_estimands.is_estimable(self.fit.fitted_model).all():
            return effect
        slopes = self.evaluate_estimands(step_estimands)
        return replace(
            effect, step=step, at_ends=[effect.to_reported_scale(estimate, self.log_base) for estimate in slopes]
        )

    def find_collinear_terms(self, weights: np.ndarray) -> list[str]:
        """Return the names of the terms collinear with the contrasts `weights`, followed by all absorbed effects."""
        columns = set(np.flatnonzero(weights.any(axis=0)).tolist())
        collinear_sets = ({*kept, aliased} for aliased, kept in self.fit.alias_dependencies.items())
        collinear_columns = set().union(*(group for group in collinear_sets if columns & group)) - columns
        absorbed = [f"the absorbed {expression.source}" for expression in self.design.model.absorbed.values()]
        return [
            *(term.name for term in self.design.coding.terms if collinear_columns.intersection(term.columns)),
            *absorbed,
        ]


def _finalize_change(change: Change, end_label: str) -> Change:
    """Return `change` for the reported contrast, which ends at level `end_label` for a category.

    A constant predictor becomes a slope, since it is estimable in a model without an intercept.
    """
    if change.shape is Shape.CONSTANT:
        return Change(Shape.SLOPE, change.subject)
    return replace(change, after=end_label) if change.shape is Shape.LEVEL else change


def _compute_evidence_score(fit: RegressionResult, column: int) -> float:
    """Return a coefficient's absolute t value, or its absolute size per SD if it is penalized and so has no t."""
    coefficient = fit.estimates[column]
    return abs(
        coefficient.t_value
        or (coefficient.estimate or 0)
        * fit.cross_products.standard_deviations[column]
        * (not fit.covariance_estimate.df)
    )


def verify_effect(plan: EffectPlan, contrast_index: int, published: Estimate) -> list[Agreement]:
    """Cross-check the `published` estimate against differences of independently computed predictions.

    `contrast_index` indexes the combinations of end values, in `itertools.product` order.
    """
    if published.estimate is None:
        return []
    fit = plan.predictors.fit
    design = plan.predictors.design
    uses_all_rows = design.sample_statistics.row_count * design.coding.column_count <= _MAX_VERIFIED_ELEMENTS
    positions = None if uses_all_rows else fit.residual_sums.sample_positions
    population = Population(design, positions, uses_frequency_weights=uses_all_rows, bounds=plan.bounds)
    if not any(population.iter_batches([])):
        return []
    if plan.depends_on_rows and not uses_all_rows:
        (published,) = fit.covariance_estimate.make_estimates(
            *plan.build_estimands(population)
            .select_subset([contrast_index])
            .compute_values_and_loadings(fit.fitted_model)
        )
    ends = list(itertools.product(*(counterfactual.ends for counterfactual in plan.counterfactuals)))[contrast_index]
    sides = (
        [(-1, counterfactual.start[1]), (1, end)]
        for counterfactual, (_, end) in zip(plan.counterfactuals, ends, strict=True)
    )
    corners = [
        _make_corner(
            math.prod(sign for sign, _ in combination),
            [plan.fixed_assignment, *(assignment for _, assignment in combination)],
        )
        for combination in itertools.product(*sides)
    ]
    units = math.prod(counterfactual.units for counterfactual in plan.counterfactuals)
    bounds = [(bound.column, bound.low, bound.high) for bound in plan.bounds]
    return list(compare_effect_with_predictions(fit, design, published, corners, units, positions, bounds))


def _make_corner(sign: int, assignments: list[Assignment]) -> EffectScenario:
    """Merge `assignments` into one signed term of a contrast, separating fixed values from increments."""
    merged = {key: value for assignment in assignments for key, value in assignment.items()}
    values = {key: value for key, value in merged.items() if not isinstance(value, Increment)}
    return EffectScenario(
        sign, values, {key: value.amount for key, value in merged.items() if isinstance(value, Increment)}
    )
