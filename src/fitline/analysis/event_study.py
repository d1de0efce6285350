"""Event-study results: the effect at each event time, the mean effect, and the pre-trend test."""

from dataclasses import dataclass, field, replace

import numpy as np

from fitline.analysis.effects.estimands import ALL_COLUMNS, ColumnSelection, Estimands
from fitline.analysis.robustness.verdict import MATERIAL_CHANGE_FRACTION, assess_robustness
from fitline.analysis.scales import get_log_base, is_probability
from fitline.data.table import format_column_value
from fitline.models.covariance.by_cohort import CohortCovariance
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.coding import Coding
from fitline.models.design.design import Design
from fitline.models.estimation.event_study import CohortProjection
from fitline.models.estimation.fitted import FittedModel
from fitline.models.fit import RegressionResult
from fitline.results.checks import Agreement
from fitline.results.designs import REFERENCE_PERIOD, EventStudy, EventTime, PreTrendTest
from fitline.results.effects import Contrast, Effect, Shape
from fitline.results.estimates import SIGNIFICANCE_LEVEL, Estimate, FTest
from fitline.results.regression import CovarianceReason
from fitline.results.robustness import Finding, Perturbation, Verdict
from fitline.verification.estimators import verify_mean_treatment_effect

_MAX_LEAD_BINS = 3  # Enough to show a drift or a dip just before treatment.
_MIN_TEST_DF = 4  # With fewer residual df, a test of fewer bins has more power.


def run_pretrend_test(fit: RegressionResult, design: Design, effect: Estimate) -> PreTrendTest | None:
    """Test for pre-trends and compare their size with `effect`. Return None without leads or with too few clusters."""
    event_times = get_event_times(design.coding)
    weights = get_event_time_weights(fit.fitted_model, event_times)
    is_lead = (event_times < REFERENCE_PERIOD) & Estimands(np.eye(len(weights))).is_estimable(fit.fitted_model)
    if not is_lead.any() or effect.estimate is None:
        return None
    test, bin_weights = _run_binned_lead_test(fit, fit.covariance_estimate, is_lead, weights)
    if test and test.p_value < SIGNIFICANCE_LEVEL and fit.selected_covariance.reason is CovarianceReason.NAMED:
        # A plain sandwich estimator has zero variance for a one-entity cohort, and would nearly always reject.
        default_covariance = CovarianceSelector.from_estimator(
            CohortCovariance("auto", design.sample_statistics.group_counts)
        ).estimate_covariance(fit.fitted_model, design.batches)
        default_test = _run_binned_lead_test(fit, default_covariance.estimate, is_lead, weights)[0]
        test = default_test and max(test, default_test, key=lambda candidate: candidate.p_value)
    if test is None:
        return None
    values, loadings = fit.fitted_model.evaluate_contrasts(bin_weights)
    bin_estimates = fit.covariance_estimate.make_estimates(values, loadings)
    strongest_bin = int(np.argmax([abs(estimate.t_value or 0) for estimate in bin_estimates]))
    first, last = event_times[bin_weights[strongest_bin] > 0][[0, -1]].astype(int).tolist()
    # A pre-treatment difference that is a linear drift would keep growing after treatment.
    distances = np.nan_to_num(np.abs(event_times - REFERENCE_PERIOD))
    drift_factor = (
        compute_mean_weights(event_times >= 0, weights) @ distances / (bin_weights[strongest_bin] @ distances)
    )
    is_material = abs(values[strongest_bin]) * max(drift_factor, 1) > MATERIAL_CHANGE_FRACTION * abs(effect.estimate)
    verdict = Verdict.FRAGILE if test.p_value < SIGNIFICANCE_LEVEL and is_material else Verdict.HOLDS
    name = f"before treatment, at {first}" + (f" to {last}" if last > first else "")
    finding = Finding(name, bin_estimates[strongest_bin], fit.solution.observation_count, Perturbation.EARLIER, verdict)
    return PreTrendTest(test, first, last, finding)


def _run_binned_lead_test(
    fit: RegressionResult, covariance_estimate: CovarianceEstimate, is_lead: np.ndarray, weights: np.ndarray
) -> tuple[FTest | None, np.ndarray]:
    """Jointly test the leads, pooled into as many bins as the degrees of freedom allow.

    Return the test and the coefficient weights of each bin's mean.
    """
    for bin_count in range(_MAX_LEAD_BINS, 0, -1):
        bin_weights = _compute_lead_bin_weights(is_lead, weights, bin_count)
        test = covariance_estimate.compute_joint_test(fit.fitted_model.evaluate_contrasts(bin_weights)[1])
        if test and test.residual_df >= _MIN_TEST_DF:
            break
    return test, bin_weights


def _compute_lead_bin_weights(is_lead: np.ndarray, weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the coefficient weights of each bin's mean, with shape (bins, columns).

    Each lead is assigned to the bin that contains the midpoint of its cumulative weight.
    """
    shares = compute_mean_weights(is_lead, weights)
    bin_indices = np.floor((np.cumsum(shares) - shares / 2) * bin_count)
    return np.array(
        [
            compute_mean_weights(is_lead & (bin_indices == bin_index), weights)
            for bin_index in np.unique(bin_indices[is_lead])
        ]
    )


def get_event_times(coding: Coding) -> np.ndarray:
    """Return the event time of each design column, with NaN for the intercept and the other predictors."""
    event_times = np.full(coding.column_count, np.nan)
    event_times[coding.terms[0].columns] = coding.levels[0].values[1:]
    return event_times


def get_event_time_weights(fitted: FittedModel, event_times: np.ndarray) -> np.ndarray:
    """Return the total weight of the rows at each column's event time."""
    assert isinstance(fitted.projection, CohortProjection)
    return fitted.projection.sum_event_time_weights(event_times)


def compute_mean_weights(mask: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `weights` normalized to sum to 1 where `mask` is true and 0 elsewhere, or all zeros if they sum to 0."""
    return mask * weights / (mask @ weights or 1)


@dataclass(frozen=True)
class _MeanEffect(Estimands):
    """The mean post-treatment effect. Each refit averages over its own treated rows, so it may lack an event time."""

    event_times: np.ndarray = field(kw_only=True)

    def _make_estimand(self, fitted: FittedModel) -> Estimands:
        """Return the mean effect as a linear combination, weighted by the treated rows of `fitted`."""
        return Estimands(
            compute_mean_weights(self.event_times >= 0, get_event_time_weights(fitted, self.event_times))[None]
        )

    def is_estimable(self, fitted: FittedModel, columns: ColumnSelection = ALL_COLUMNS) -> np.ndarray:
        return self._make_estimand(fitted).is_estimable(fitted, columns)

    def compute_values_and_loadings(
        self, fitted: FittedModel, columns: ColumnSelection = ALL_COLUMNS, restrict_to: FittedModel | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._make_estimand(fitted).compute_values_and_loadings(fitted, columns)


def estimate_event_study(fit: RegressionResult, design: Design) -> tuple[EventStudy, Effect, list[Agreement]]:
    """Return the per-period results, the mean effect, and the cross-check of the mean effect."""
    timing = design.sample_statistics.timing
    assert timing and design.model.event
    event_times = get_event_times(design.coding)
    weights = get_event_time_weights(fit.fitted_model, event_times)
    estimand = _MeanEffect(compute_mean_weights(event_times >= 0, weights)[None], event_times=event_times)
    effect = _estimate_mean_effect(fit, design, estimand)
    pretrends = run_pretrend_test(fit, design, effect.contrasts[0].size)
    if robustness := effect.robustness:
        findings = [*([pretrends.finding] if pretrends else []), *robustness.findings]
        # The robustness value is defined for one column, but this effect is a mean of many.
        effect = replace(effect, robustness=replace(robustness, findings=findings, robustness_value=None))
    periods = [
        EventTime(int(event_times[column]), Estimate() if column in fit.unidentified_columns else fit.estimates[column])
        for column in design.coding.terms[0].columns
    ]
    names = [format_column_value(time, timing.time_dtype) for time in timing.times]
    control = timing.cells.control_cohort
    study = EventStudy(
        periods,
        pretrends,
        cohorts={
            names[cohort]: entity_count for cohort, entity_count in timing.entity_counts.items() if cohort != control
        },
        controls=timing.entity_counts[control],
        controls_until=None if timing.has_never_treated else names[control],
        rows_set_aside={
            reason: row_count
            for reason, row_count in design.sample_statistics.dropped_counts.items()
            if reason in timing.excluded_cells
        },
    )
    return study, effect, verify_mean_treatment_effect(fit, design, effect.contrasts[0].size)


def _estimate_mean_effect(fit: RegressionResult, design: Design, estimand: Estimands) -> Effect:
    """Return the mean post-treatment effect with its sensitivity analysis, or its collinear terms if not estimable."""
    term, *controls = design.coding.terms
    effect = Effect(
        Shape.EVENT,
        term.name,
        name=term.name,
        is_focus=True,
        contrasts=[Contrast("0", "1")],
        adjusted=bool(controls),
        moved=[0],
        terms=[0],
        scale=100 if is_probability(fit, design) else 1,
    )
    if not estimand.is_estimable(fit.fitted_model)[0]:
        collinear_terms = [
            control.name for control in controls if fit.unidentified_columns.intersection(control.columns)
        ]
        return replace(effect, shape=Shape.ENTANGLED, others=collinear_terms)
    (estimate,) = estimand.compute_estimates(fit.fitted_model, fit.covariance_estimate)
    return replace(
        effect,
        size=effect.to_reported_scale(estimate, get_log_base(design.model.response.tree)),
        errors=fit.covariance_estimator.name,
        contrasts=[Contrast("0", "1", estimate, fit.covariance_estimator.name)],
        robustness=assess_robustness(fit, design, estimand, frozenset(term.variables))
        if estimate.interval_width
        else None,
    )
