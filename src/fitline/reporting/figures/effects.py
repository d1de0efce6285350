"""Interval plots of effects: by event time, by group, and under each sensitivity analysis."""

import numpy as np

from fitline.errors import truncate_text
from fitline.reporting.figures.canvas import (
    BLUE,
    CONFIDENCE_BAND_COLOR,
    GREY,
    NEAR_BLACK,
    ORANGE,
    VERMILION,
    Caption,
    CaptionedFigure,
    FigureFactory,
    LegendEntry,
)
from fitline.reporting.figures.primitives import (
    AxisSpec,
    compute_axis_limits,
    configure_axes,
    draw_band,
    format_effect_axis_label,
)
from fitline.results.designs import REFERENCE_PERIOD
from fitline.results.naming import DisplayNames
from fitline.results.plots import RegressionPlots
from fitline.results.robustness import Finding, Perturbation, Robustness, Variant, Verdict

_PRE_TREATMENT_ENTRY = LegendEntry("before treatment", GREY, marker="o")
_POST_TREATMENT_ENTRY = LegendEntry("under treatment", BLUE, marker="o")
_MEAN_EFFECT_ENTRY = LegendEntry("mean effect on the treated", ORANGE, "--")
_MAX_FULL_SIZE_PERIODS = 60  # With more periods, markers and bars are drawn smaller.
_MAX_AXIS_MARGIN = 2  # How far the axis may extend beyond the estimates, in median interval widths.
_MAX_LABELED_GROUPS = 50
_GROUP_LEGEND = [
    LegendEntry("each group, with its 95% interval", BLUE, marker="o"),
    LegendEntry("all rows together", ORANGE, "--"),
]
_MAX_EFFECT_PANELS = 6
_MAX_GROUP_VARIANTS = 3
_ROW_HEIGHT = 0.19  # inches


def draw_event_study_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw the effect and its 95% interval at each event time, or return None without an estimated event study."""
    record = plots.record
    effect = record.focus_effects[0]
    if record.event is None or effect.size.estimate is None:
        return None
    periods = np.array([row.period for row in record.event.periods])
    estimates = [effect.to_reported_scale(row.size, record.log_base) for row in record.event.periods]
    estimate, low, high = np.array([(each.estimate, each.ci_low, each.ci_high) for each in estimates], dtype=float).T
    # Clip the axis, since the wide interval of a period with few rows would compress all the others.
    margin = _MAX_AXIS_MARGIN * np.median(np.nan_to_num(high - low))
    clipped_bounds = np.clip([low, high], np.nanmin(estimate) - margin, np.nanmax(estimate) + margin)
    figure, (axes,) = figure_factory.get_blank_figure(
        [(0.8, 0.55, 7.3, 3.0)], [_PRE_TREATMENT_ENTRY, _POST_TREATMENT_ENTRY, _MEAN_EFFECT_ENTRY]
    )
    x_limits = min(int(periods.min()), REFERENCE_PERIOD) - 0.5, periods.max() + 0.5
    x_axis = AxisSpec(f"periods since {display_names.get_display_name(effect.name)}", x_limits, "whole")
    y_axis = AxisSpec(
        format_effect_axis_label(record, display_names), compute_axis_limits(estimate, clipped_bounds, [0])
    )
    configure_axes(axes, "", x_axis, y_axis)
    axes.plot(x_axis.limits, [0, 0], color=NEAR_BLACK, lw=0.8)
    treated_range = np.array([REFERENCE_PERIOD + 0.5, x_axis.limits[1]])
    axes.plot([treated_range[0]] * 2, y_axis.limits, color=GREY, ls=":", lw=1)
    if effect.size.interval_width:
        draw_band(axes, treated_range, np.full(2, effect.size.ci_low), np.full(2, effect.size.ci_high), ORANGE, 0.18)
    axes.plot(treated_range, [effect.size.estimate] * 2, color=ORANGE, ls="--", lw=1.6)
    marker_scale = 1.0 if len(periods) <= _MAX_FULL_SIZE_PERIODS else 0.5
    for entry, mask in ((_PRE_TREATMENT_ENTRY, periods < 0), (_POST_TREATMENT_ENTRY, periods >= 0)):
        axes.vlines(periods[mask], low[mask], high[mask], color=entry.color, lw=1.8 * marker_scale, zorder=3)
        axes.plot(periods[mask], estimate[mask], ls="", marker="o", ms=5 * marker_scale, color=entry.color, zorder=4)
    axes.plot([REFERENCE_PERIOD], [0], ls="", marker="o", ms=5, mfc="white", color=NEAR_BLACK, zorder=4)
    caption_text = (
        "Bars and the band are 95% intervals. Each period is held against the last before treatment, the open circle. "
        "Earlier ones should lie near zero."
    )
    return CaptionedFigure(Caption("event", "The effect at each time since treatment", caption_text), figure)


def draw_group_effects_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw the first focus effect in each group beside the pooled estimate, or return None without group estimates."""
    record = plots.record
    groups = plots.record.groups
    if groups is None:
        return None
    effect = record.focus_effects[0]
    contrast_index = record.focus_effects[0].shown_contrast
    estimates = [effect.to_reported_scale(fit.sizes[contrast_index], record.log_base) for fit in groups.fits]
    estimate, low, high = np.array([(each.estimate, each.ci_low, each.ci_high) for each in estimates], dtype=float).T
    estimated_indices = np.flatnonzero(~np.isnan(estimate))
    if not len(estimated_indices):
        return None
    # Clip the axis, since the wide interval of a small group would compress all the others.
    margin = _MAX_AXIS_MARGIN * np.median(np.nan_to_num(high - low)[estimated_indices])
    clipped_bounds = np.clip([low, high], np.nanmin(estimate) - margin, np.nanmax(estimate) + margin)
    effect_axis = AxisSpec(
        format_effect_axis_label(record, display_names),
        compute_axis_limits(estimate, clipped_bounds, [] if groups.is_time else [0]),
    )
    title = f"{display_names.get_display_name(effect.name)}, by {display_names.get_display_name(groups.by)}"
    pooled = [effect.size.estimate or np.nan] * 2
    order = (
        estimated_indices
        if groups.places
        else estimated_indices[np.argsort(estimate[estimated_indices], kind="stable")]
    )
    if groups.is_time or len(estimated_indices) > _MAX_LABELED_GROUPS:
        figure, (axes,) = figure_factory.get_blank_figure([(0.8, 0.55, 7.3, 2.8)], _GROUP_LEGEND)
        positions = np.array(groups.places)[order] if groups.places else np.arange(1.0, len(order) + 1)
        label = display_names.get_display_name(groups.by) + ("" if groups.places else ", in order of the effect")
        if groups.dated:
            x_axis = AxisSpec(label, compute_axis_limits(positions), "date")
        else:
            x_axis = AxisSpec(label, compute_axis_limits(positions), "plain" if np.any(positions % 1) else "whole")
        configure_axes(axes, title, x_axis, effect_axis)
        draw_band(axes, positions, low[order], high[order], CONFIDENCE_BAND_COLOR, 0.6)
        axes.plot(x_axis.limits, [0, 0], color=GREY, lw=0.9)
        axes.plot(
            positions,
            estimate[order],
            color=BLUE,
            lw=1.6,
            marker="o" if len(order) <= _MAX_LABELED_GROUPS else "",
            ms=4,
        )
        axes.plot(x_axis.limits, pooled, color=ORANGE, ls="--", lw=1.6)
    else:
        figure, (axes,) = figure_factory.get_blank_figure(
            [(2.4, 0.55, 5.7, _ROW_HEIGHT * len(order) + 0.3)], _GROUP_LEGEND
        )
        ticks = {float(row): truncate_text(groups.fits[group_index].name, 34) for row, group_index in enumerate(order)}
        y_axis = AxisSpec("", (len(order) - 0.4, -0.6), ticks=ticks)
        configure_axes(axes, title, effect_axis, y_axis)
        axes.plot([0, 0], y_axis.limits, color=GREY, lw=0.9)
        axes.plot(pooled, y_axis.limits, color=ORANGE, ls="--", lw=1.6)
        axes.hlines(list(ticks), low[order], high[order], color=BLUE, lw=2)
        axes.plot(estimate[order], list(ticks), ls="", marker="o", ms=4.5, color=BLUE)
    return CaptionedFigure(
        Caption("groups", f"The effect for each {display_names.get_display_name(groups.by)}", ""), figure
    )


def draw_robustness_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw each focus effect's estimate and interval under each sensitivity analysis, or return None if there are
    none.
    """
    record = plots.record
    panels = [
        (effect, _select_plotted_variants(effect.robustness)) for effect in record.focus_effects if effect.robustness
    ][:_MAX_EFFECT_PANELS]
    if not panels:
        return None
    boxes = []
    bottom = 0.5
    for _, variants in reversed(panels):
        boxes.append((2.9, bottom, 5.2, _ROW_HEIGHT * len(variants) + 0.1))
        bottom += boxes[-1][-1] + 0.9
    figure, all_axes = figure_factory.get_blank_figure(boxes[::-1])
    for axes, (effect, variants) in zip(all_axes, panels, strict=True):
        estimates = [effect.to_reported_scale(variant.size, record.log_base) for variant in variants]
        estimate, low, high = np.array(
            [(each.estimate, each.ci_low, each.ci_high) for each in estimates], dtype=float
        ).T
        assert effect.robustness
        ticks = {
            float(row): truncate_text(_format_variant_label(variant, effect.robustness), 44)
            for row, variant in enumerate(variants)
        }
        x_axis = AxisSpec(
            format_effect_axis_label(record, display_names), compute_axis_limits(estimate, low, high, [0])
        )
        y_axis = AxisSpec("", (len(ticks) - 0.4, -0.6), ticks=ticks)
        configure_axes(axes, display_names.get_display_name(effect.name), x_axis, y_axis)
        draw_band(
            axes,
            np.array([low[0], high[0]]),
            np.full(2, y_axis.limits[0]),
            np.full(2, y_axis.limits[1]),
            CONFIDENCE_BAND_COLOR,
            0.35,
        )
        axes.plot([0, 0], y_axis.limits, color=GREY, ls="--", lw=0.9)
        is_adverse = np.array(
            [isinstance(variant, Finding) and variant.verdict is not Verdict.HOLDS for variant in variants]
        )
        for rows, color, marker in (
            (np.flatnonzero(~is_adverse), BLUE, "o"),
            (np.flatnonzero(is_adverse), VERMILION, "D"),
        ):
            bars = np.column_stack([low[rows], high[rows], rows * np.nan]).ravel()
            axes.plot(bars, rows.repeat(3), color=color, lw=2)
            axes.plot(estimate[rows], rows, ls="", marker=marker, ms=4.5, color=color)
        for row in np.flatnonzero(np.isnan(estimate)).tolist():
            axes.text(sum(x_axis.limits) / 2, row, "no estimate", color=VERMILION, size=8, ha="center", va="center")
    caption_text = "Bars are 95% intervals. A diamond marks a variant that the verdict is about."
    return CaptionedFigure(Caption("robustness", "The effect in each variant", caption_text), figure)


def _select_plotted_variants(robustness: Robustness) -> list[Variant]:
    """Return the reported fit and its sensitivity variants, keeping only the most adverse leave-one-group-out
    variants.
    """
    group_findings = [finding for finding in robustness.findings if finding.perturbation is Perturbation.GROUP]
    hidden = sorted(group_findings, key=lambda finding: list(Verdict).index(finding.verdict))[_MAX_GROUP_VARIANTS:]
    return [robustness.reported, *(finding for finding in robustness.findings if finding not in hidden)]


def _format_variant_label(variant: Variant, robustness: Robustness) -> str:
    """Return the axis label of `variant`. Several dropped rows are counted instead of named."""
    drops_rows = isinstance(variant, Finding) and variant.perturbation is Perturbation.ROWS
    row_count = robustness.reported.n - variant.n
    return f"without {row_count} picked rows" if drops_rows and row_count > 1 else robustness.get_public_name(variant)
