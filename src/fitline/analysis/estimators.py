"""The registry of estimator-specific analyses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fitline.analysis.effects.effect import estimate_effects
from fitline.analysis.event_study import estimate_event_study
from fitline.analysis.two_stages import diagnose_instruments
from fitline.config.questions import FocusSetting
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.results.checks import Agreement
from fitline.results.designs import EventStudy, Shrinkage, TwoStageRecord
from fitline.results.effects import Effect


@dataclass(frozen=True, kw_only=True)
class EstimatorAnalysis:
    """The effects of a regression, and the results that only its estimator provides."""

    effects: list[Effect]  # The published effects.
    effect_count: int  # Includes the unpublished effects.
    agreements: list[Agreement]  # The cross-check of the focus effects.
    is_focus_named: bool
    penalty: Shrinkage | None = None
    two_stages: TwoStageRecord | None = None
    event: EventStudy | None = None


def analyze_glm(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> EstimatorAnalysis:
    """Estimate the effects of a model that needs no estimator-specific analysis."""
    published, effect_count, agreements = estimate_effects(fit, design, focus)
    return EstimatorAnalysis(
        effects=published, effect_count=effect_count, agreements=agreements, is_focus_named=bool(focus)
    )


def _analyze_two_stages(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> EstimatorAnalysis:
    """Estimate the effects, add the instrument diagnostics, and flag effects that rely on doubtful instruments."""
    base_analysis = analyze_glm(fit, design, focus)
    stages = diagnose_instruments(fit, design)
    flagged_effects = [
        replace(effect, has_doubtful_instruments=stages.undermines_estimate(effect.reliance))
        for effect in base_analysis.effects
    ]
    return replace(base_analysis, effects=flagged_effects, two_stages=stages)


def _analyze_event_study(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> EstimatorAnalysis:
    study, effect, agreements = estimate_event_study(fit, design)
    return EstimatorAnalysis(effects=[effect], effect_count=1, agreements=agreements, is_focus_named=True, event=study)


def _analyze_penalized_fit(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> EstimatorAnalysis:
    return replace(analyze_glm(fit, design, focus), penalty=fit.estimator.solver.summarize_shrinkage(fit.solution))


ANALYZERS: dict[str, Callable[[RegressionResult, Design, Sequence[FocusSetting]], EstimatorAnalysis]] = {
    "instruments": _analyze_two_stages,
    "event": _analyze_event_study,
    "penalty": _analyze_penalized_fit,
}


def analyze_estimator(fit: RegressionResult, design: Design, focus: Sequence[FocusSetting]) -> EstimatorAnalysis:
    """Run the analysis registered for the fit's estimator, or the default analysis."""
    return ANALYZERS.get(fit.estimator.name, analyze_glm)(fit, design, focus)
