"""fit.png: the data and the fitted model, in a form that depends on the predictors, beside histograms."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitline.errors import truncate_text
from fitline.reporting.figures.canvas import (
    BLUE,
    CONFIDENCE_BAND_COLOR,
    GREEN,
    GREY,
    MARKERS,
    NEAR_BLACK,
    ORANGE,
    PALETTE,
    PREDICTION_BAND_COLOR,
    PURPLE,
    VERMILION,
    Caption,
    CaptionedFigure,
    FigureFactory,
    LegendEntry,
)
from fitline.reporting.figures.primitives import (
    MAX_SCATTER_POINTS,
    AxisSpec,
    compute_axis_limits,
    compute_jitter,
    configure_axes,
    describe_plotted_rows,
    draw_band,
    draw_grouped_scatter,
    draw_histogram,
    draw_scatter,
)
from fitline.reporting.text.estimators import make_estimator_report
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_response_label, format_response_name
from fitline.results.plots import Curves, FocusView, LevelMeans, RegressionPlots, Scatter

_LAYOUT_WITH_HISTOGRAMS = ((0.8, 0.55, 4.75, 3.3), (6.4, 2.5, 1.8, 1.35), (6.4, 0.55, 1.8, 1.35))
_REFERENCE_LINES = frozendict(
    {
        "descent": LegendEntry("descent", ORANGE, "--"),
        "scikit-learn": LegendEntry("scikit-learn", PURPLE, ":", line_width=2.4),
        "true line": LegendEntry("true line", GREEN, "-."),
    }
)
_MAX_RESIDUAL_SEGMENTS = 30
_PREDICTION_ENTRY = LegendEntry("predicted", VERMILION, "", "D")
# Up to this many residual degrees of freedom, intervals would dwarf the data, so axis limits ignore them.
LOW_RESIDUAL_DF = 3


def draw_fit_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw the data with the fitted model, choosing the kind of plot by the type of `plots.fit`."""
    match plots.fit:
        case Curves(codes=None):
            return _draw_single_curve(plots.fit, plots, display_names, figure_factory)
        case Curves():
            return _draw_curve_per_level(plots.fit, plots, display_names, figure_factory)
        case LevelMeans():
            return _draw_level_means(plots.fit, plots, display_names, figure_factory)
        case FocusView():
            return draw_focus_figure(plots.fit, plots, display_names, figure_factory)
    return _draw_observed_against_fitted(plots, display_names, figure_factory)


def _make_fit_caption(plots: RegressionPlots, alt_text: str, caption_text: str) -> Caption:
    """Return the caption of fit.png: `caption_text`, then the notes on circled and sampled rows."""
    return Caption("fit", alt_text, (caption_text + describe_plotted_rows(plots)).strip())


def _prepare_curve_figure(
    curves: Curves,
    plots: RegressionPlots,
    display_names: DisplayNames,
    figure_factory: FigureFactory,
    legend: list[LegendEntry],
    *extra_y_values: np.ndarray,
) -> tuple[Figure, Axes]:
    """Return a figure and its main axes, with the predictions and the histograms of x and y already drawn.

    The y axis also covers `extra_y_values`.
    """
    predicted = curves.predicted
    figure, (main_axes, top_axes, bottom_axes) = figure_factory.get_blank_figure(
        _LAYOUT_WITH_HISTOGRAMS, [*legend, _PREDICTION_ENTRY] if len(predicted.x) else legend
    )
    x_label = display_names.format_with_unit(curves.x_name)
    y_label = format_response_label(plots.record, display_names)
    x_axis = AxisSpec(x_label, compute_axis_limits(curves.scatter.x, predicted.x), "date" if curves.dated else "plain")
    configure_axes(
        main_axes, "", x_axis, AxisSpec(y_label, compute_axis_limits(curves.scatter.y, predicted.y, *extra_y_values))
    )
    main_axes.plot(predicted.x, predicted.y, ls="", marker="D", ms=6, color=VERMILION, mec="white", mew=0.8, zorder=7)
    draw_histogram(top_axes, curves.scatter.x[plots.rows.sample_slice], x_label, curves.dated)
    draw_histogram(bottom_axes, curves.scatter.y[plots.rows.sample_slice], y_label)
    return figure, main_axes


def _draw_single_curve(
    curves: Curves, plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw y against one numeric predictor, with the fitted curve and its confidence and prediction bands."""
    bands = curves.bands[""]
    x_grid = curves.grid
    is_x_constant = x_grid[0] == x_grid[-1]
    reference_lines = {} if is_x_constant else curves.other_lines
    has_bands = not plots.record.perfect and not is_x_constant and plots.record.capabilities.has_standard_errors
    has_prediction_band = has_bands and bool(np.isfinite(bands["pi_low"]).any())
    shows_residuals = plots.record.n <= _MAX_RESIDUAL_SEGMENTS and has_bands and not plots.record.likelihood
    name = (
        "OLS" if plots.record.capabilities.is_ordinary_least_squares else make_estimator_report(plots.record).model_name
    )
    fit_entry = LegendEntry(name, BLUE, "", "D") if is_x_constant else LegendEntry(name, BLUE)
    legend = [fit_entry, *(_REFERENCE_LINES[name] for name in reference_lines)]
    if shows_residuals:
        legend.append(LegendEntry("residual", GREY, line_width=0.9))
    if has_bands:
        legend.append(LegendEntry("95% confidence", CONFIDENCE_BAND_COLOR, line_width=8))
    if has_prediction_band:
        legend.append(LegendEntry("95% prediction", PREDICTION_BAND_COLOR, line_width=8))
    extra_y_values = [bands["prediction"]]
    if plots.record.residual_df > LOW_RESIDUAL_DF:
        extra_y_values += [bands["pi_low"], bands["pi_high"]]
    figure, main_axes = _prepare_curve_figure(curves, plots, display_names, figure_factory, legend, *extra_y_values)
    if has_bands:
        draw_band(main_axes, x_grid, bands["pi_low"], bands["pi_high"], PREDICTION_BAND_COLOR)
        draw_band(main_axes, x_grid, bands["ci_low"], bands["ci_high"], CONFIDENCE_BAND_COLOR)
    if shows_residuals:
        rows = plots.rows.unlabeled_slice
        main_axes.vlines(curves.scatter.x[rows], curves.fitted[rows], curves.scatter.y[rows], color=GREY, lw=0.9)
    main_axes.plot(x_grid, bands["prediction"], color=BLUE, lw=2.2, marker=fit_entry.marker, zorder=3)
    for name, values in reference_lines.items():
        main_axes.plot(
            x_grid,
            values,
            color=_REFERENCE_LINES[name].color,
            ls=_REFERENCE_LINES[name].line_style,
            lw=_REFERENCE_LINES[name].line_width,
            zorder=4,
        )
    draw_scatter(main_axes, curves.scatter)

    x_name = display_names.get_display_name(curves.x_name)
    y_name = format_response_name(plots.record, display_names)
    caption_text = "Darker cells hold more rows." if len(curves.scatter.x) > MAX_SCATTER_POINTS else ""
    if is_x_constant:
        caption_text += f" All rows have the same {x_name}, so the fit is one point."
    if shows_residuals:
        caption_text += " The segment from a point to the line is its residual."
    alt_text = f"{y_name} against {x_name}"
    return CaptionedFigure(_make_fit_caption(plots, alt_text, caption_text), figure)


def _draw_curve_per_level(
    curves: Curves, plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw y against a numeric predictor, with a fitted curve and confidence band for each level of a category."""
    assert curves.codes is not None
    category = display_names.get_display_name(plots.record.categories[0].name)
    labels = [f"{truncate_text(category, 16)}: {truncate_text(level, 24)}" for level in curves.bands]
    legend = [LegendEntry(label, PALETTE[code], marker=MARKERS[code]) for code, label in enumerate(labels)]
    figure, main_axes = _prepare_curve_figure(curves, plots, display_names, figure_factory, legend, curves.fitted)
    for code, (entry, bands) in enumerate(zip(legend, curves.bands.values(), strict=True)):
        level_x = curves.scatter.x[curves.codes == code]
        if len(level_x):
            in_observed_range = (curves.grid >= level_x.min()) & (curves.grid <= level_x.max())
            draw_band(
                main_axes,
                curves.grid[in_observed_range],
                bands["ci_low"][in_observed_range],
                bands["ci_high"][in_observed_range],
                entry.color,
                0.2,
            )
            main_axes.plot(
                curves.grid[in_observed_range],
                bands["prediction"][in_observed_range],
                color=entry.color,
                lw=2,
                zorder=3,
            )
    draw_grouped_scatter(main_axes, curves.scatter, curves.codes, legend, plots.rows.residuals)
    alt_text = (
        f"{format_response_name(plots.record, display_names)} against "
        f"{display_names.get_display_name(curves.x_name)}, with a fit for each {category}"
    )
    caption_text = "Bands are 95% intervals." + (
        " Rows near the fit are thinned." if len(curves.codes) > MAX_SCATTER_POINTS else ""
    )
    return CaptionedFigure(_make_fit_caption(plots, alt_text, caption_text), figure)


def _draw_level_means(
    level_means: LevelMeans, plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw y for each level of a categorical predictor, with the fitted means and their confidence intervals."""
    level_count = len(level_means.levels)
    y_label = format_response_label(plots.record, display_names)
    height = max(0.22 * level_count, 2.4)
    legend = [LegendEntry("fitted mean, with its 95% confidence interval", BLUE, marker="D")]
    figure, (main_axes, histogram_axes) = figure_factory.get_blank_figure(
        [(1.7, 0.55, 3.85, height), (6.4, 0.55, 1.8, min(height, 2.4))], legend
    )
    ticks = {float(code): truncate_text(level, 22) for code, level in enumerate(level_means.levels)}
    x_axis = AxisSpec(y_label, compute_axis_limits(level_means.scatter.y, level_means.means["prediction"]))
    configure_axes(
        main_axes,
        display_names.get_display_name(level_means.name),
        x_axis,
        AxisSpec("", (level_count - 0.5, -0.5), ticks=ticks),
    )
    draw_scatter(
        main_axes,
        Scatter(
            level_means.scatter.y,
            level_means.scatter.x + compute_jitter(level_means.scatter.y) / 2,
            level_means.scatter.names,
        ),
    )
    main_axes.hlines(
        range(level_count), level_means.means["ci_low"], level_means.means["ci_high"], color=BLUE, lw=2.2, zorder=3
    )
    main_axes.plot(level_means.means["prediction"], range(level_count), ls="", marker="D", ms=5.5, color=BLUE, zorder=4)
    draw_histogram(histogram_axes, level_means.scatter.y[plots.rows.sample_slice], y_label)
    alt_text = (
        f"{format_response_name(plots.record, display_names)} for each "
        f"{display_names.get_display_name(level_means.name)}, and its histogram"
    )
    return CaptionedFigure(
        _make_fit_caption(plots, alt_text, "Grey marks are the rows, spread out a little within each level."), figure
    )


def _draw_observed_against_fitted(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw observed against fitted values with the identity line, and a histogram of each."""
    figure, (main_axes, top_axes, bottom_axes) = figure_factory.get_blank_figure(_LAYOUT_WITH_HISTOGRAMS)
    name = format_response_name(plots.record, display_names)
    label = format_response_label(plots.record, display_names)
    scatter = Scatter(plots.rows.fitted, plots.rows.observed, plots.rows.names)
    limits = compute_axis_limits(scatter.x, scatter.y)
    configure_axes(
        main_axes,
        "",
        AxisSpec(f"fitted {label}", compute_axis_limits(scatter.x)),
        AxisSpec(f"observed {label}", limits),
    )
    main_axes.plot(limits, limits, color=BLUE, lw=1.8, zorder=3)
    draw_scatter(main_axes, scatter)
    draw_histogram(top_axes, scatter.x[plots.rows.sample_slice], f"fitted {name}")
    draw_histogram(bottom_axes, scatter.y[plots.rows.sample_slice], f"observed {name}")
    alt_text = f"Observed against fitted {name}, and a histogram of each"
    return CaptionedFigure(_make_fit_caption(plots, alt_text, "On the line, a row equals its fitted value."), figure)


def draw_focus_figure(
    view: FocusView, plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw the fit along the focus predictor, by level of `view.by` if set, with the other terms at their means."""
    x_name = display_names.get_display_name(view.x.name)
    y_name = format_response_name(plots.record, display_names)
    levels = view.x.levels
    legend_entries = [LegendEntry("fit", BLUE, marker="D" if levels else "")]
    if view.by and view.by.levels:
        labels = [
            f"{truncate_text(display_names.get_display_name(view.by.name), 16)}: {truncate_text(level, 24)}"
            for level in view.by.levels
        ]
        legend_entries = [LegendEntry(label, PALETTE[code], marker=MARKERS[code]) for code, label in enumerate(labels)]
    figure, (axes,) = figure_factory.get_blank_figure(
        [(0.8, 0.55, 7.3, 3.2)], legend_entries if len(legend_entries) > 1 else []
    )
    # Offset the groups horizontally within each level.
    offsets = (np.arange(len(legend_entries)) - (len(legend_entries) - 1) / 2) * (
        0.6 / len(legend_entries) if levels else 0
    )
    scatter = view.scatter
    x_axis = AxisSpec(
        display_names.format_with_unit(view.x.name), compute_axis_limits(scatter.x), "date" if view.x.dated else "plain"
    )
    if levels:
        scatter = Scatter(
            scatter.x + offsets[view.groups] + compute_jitter(scatter.y) * 0.45 / len(legend_entries),
            scatter.y,
            scatter.names,
        )
        ticks = {float(code): truncate_text(level, max(95 // len(levels), 3)) for code, level in enumerate(levels)}
        x_axis = AxisSpec(x_axis.label, (-0.5, len(levels) - 0.5), ticks=ticks)
    has_other_terms = plots.input_count > 1 + bool(view.by)
    is_adjusted = has_other_terms and not plots.record.family_traits.is_probability
    y_label = format_response_label(plots.record, display_names) + (", adjusted" if is_adjusted else "")
    band_names = ("prediction", "ci_low", "ci_high") if plots.record.residual_df > LOW_RESIDUAL_DF else ("prediction",)
    # A binary response would give only two distinct points per level, so only the fitted shares are drawn.
    shows_shares = bool(levels) and plots.record.binary_response
    y_values = np.zeros(1) if shows_shares else scatter.y
    y_label = f"share with {y_name}" if shows_shares else y_label
    configure_axes(
        axes,
        "",
        x_axis,
        AxisSpec(y_label, compute_axis_limits(y_values, *(bands[name] for bands in view.bands for name in band_names))),
    )
    for entry, bands, offset in zip(legend_entries, view.bands, offsets, strict=True):
        positions = view.x.values + offset
        if levels:
            axes.vlines(positions, bands["ci_low"], bands["ci_high"], color=NEAR_BLACK, lw=1.6, zorder=6)
            line_style = "-" if len(legend_entries) > 1 else ""
            axes.plot(
                positions,
                bands["prediction"],
                ls=line_style,
                marker=entry.marker,
                ms=7,
                mec=NEAR_BLACK,
                color=entry.color,
                zorder=5,
            )
        else:
            draw_band(axes, positions, bands["ci_low"], bands["ci_high"], entry.color, 0.25)
            axes.plot(positions, bands["prediction"], color=entry.color, lw=2, zorder=3)
    alt_text = f"{y_name} against {x_name}"
    if shows_shares:
        caption_text = f"The fitted share for each {x_name}" + (
            ", with its 95% interval." if plots.record.capabilities.has_standard_errors else "."
        )
        return CaptionedFigure(
            Caption("fit", alt_text, caption_text + (" Other terms are at their means." if has_other_terms else "")),
            figure,
        )
    if len(legend_entries) > 1:
        draw_grouped_scatter(axes, scatter, view.groups, legend_entries, plots.rows.residuals)
    else:
        draw_scatter(axes, scatter)
    caption_text = f"The fit along {x_name}" + (
        ", with 95% intervals." if plots.record.capabilities.has_standard_errors else "."
    )
    if has_other_terms:
        caption_text += " Rows are adjusted for the other terms." if is_adjusted else " Other terms are at their means."
    if len(legend_entries) > 1 and len(scatter.x) > MAX_SCATTER_POINTS:
        caption_text += " Rows near the fit are thinned."
    return CaptionedFigure(Caption("fit", alt_text, caption_text + describe_plotted_rows(plots)), figure)
