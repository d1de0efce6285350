"""Figures of gradient descent, on a regression's loss or on a function of one variable."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from fitline.config.descent import METHOD_NAMES
from fitline.errors import format_count
from fitline.reporting.figures.canvas import (
    BLUE,
    GREEN,
    GREY,
    LIGHT_GREY,
    MARKERS,
    NEAR_BLACK,
    ORANGE,
    PALETTE,
    PIXELS_PER_POINT,
    PURPLE,
    VERMILION,
    Caption,
    CaptionedFigure,
    FigureFactory,
    LegendEntry,
    make_panel_grid,
)
from fitline.reporting.figures.primitives import AxisSpec, compute_axis_limits, configure_axes, format_power_of_ten
from fitline.results.landscape import OUTCOME_NAMES, LandscapePlotData, LandscapeRecord
from fitline.results.naming import DisplayNames
from fitline.results.plots import DescentTrace, RegressionPlots

_COST_CAPTION = "The cost is its excess over the minimum, on a log scale."
_STEP_MARKER_LIMIT = 45  # From this many steps markers would overlap, so only the last step has one.
_OUTCOME_COLORS = frozendict(best_optimum=BLUE, lesser_optimum=ORANGE, flat=PURPLE, not_settled=VERMILION)


def draw_descent_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw the cost by iteration and, if contours are available, each run's path over the cost contours."""
    traces = plots.descent
    has_learning_rate = traces.main.learning_rate is not None
    self_tuned_label = "after a run on a sample" if traces.self_tuned.follows_a_sample else "standardised columns"
    runs = {LegendEntry("columns as given" if has_learning_rate else self_tuned_label, ORANGE, marker="o"): traces.main}
    if has_learning_rate and traces.rank != 1:
        runs[LegendEntry(f"{self_tuned_label}, self-tuned", GREEN, marker="s")] = traces.self_tuned
    has_contours = traces.main.contours is not None
    panel_count = 1 + len(runs) if has_contours else 1
    legend = [*runs, LegendEntry("minimum", NEAR_BLACK, "", "x")] if has_contours and traces.rank == 2 else list(runs)
    figure, (cost_axes, *contour_panels) = figure_factory.get_blank_figure(
        make_panel_grid(panel_count, panel_count, 1.9 if panel_count == 3 else 2.2), legend
    )
    _plot_cost_curves(cost_axes, runs)
    outcomes = plots.record.descent, plots.record.standardised_descent
    for contour_axes, (entry, trace), outcome in zip(contour_panels, runs.items(), outcomes, strict=False):
        _plot_contour_path(contour_axes, trace, entry, outcome.iterations, traces.rank)
    alt_text = "The cost at each step of descent"
    caption_text = _COST_CAPTION
    if has_contours:
        alt_text += ", and its path over the contours of the cost"
        caption_text += " Grey curves join coefficients of equal cost."
        if has_learning_rate and traces.rank < 2:
            caption_text += " Here the valley has a level floor: every point on it fits equally well."
        elif has_learning_rate:
            caption_text += (
                " Where they form a narrow valley, a step must be small enough for its walls, and so creeps along its "
                "floor. Standardised, they are circles, and the gradient points straight at the minimum."
            )
    return CaptionedFigure(Caption("descent", alt_text, caption_text), figure)


def draw_compared_descents_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw the cost by iteration of every compared descent run, or return None if none is compared."""
    if not plots.descent.compared:
        return None
    runs = {}
    for index, trace in enumerate([plots.descent.main, *plots.descent.compared]):
        rate = trace.learning_rate
        if not rate:
            setting = "standardised"
        elif trace.has_stable_rate:
            setting = f"rate {rate:g}"
        else:
            setting = "as given"
        label = f"{index + 1}. {METHOD_NAMES[trace.method]}, {setting}"
        line_style = "--" if index >= len(PALETTE) else "-"
        runs[LegendEntry(label, PALETTE[index % len(PALETTE)], line_style, MARKERS[index % len(MARKERS)])] = trace
    figure, (axes,) = figure_factory.get_blank_figure(make_panel_grid(1, 1, 3.0), list(runs))
    _plot_cost_curves(axes, runs)
    caption_text = f"{_COST_CAPTION} A curve that climbs is diverging."
    return CaptionedFigure(Caption("descent_compared", "Each run's cost by step", caption_text), figure)


def _plot_cost_curves(axes: Axes, runs: dict[LegendEntry, DescentTrace]) -> None:
    """Plot each run's excess cost over the minimum against the iteration, on log-log axes."""
    # Step 0 has no logarithm, so it is plotted slightly to the left of step 1.
    curves = [(np.log10(np.maximum(run.iterations, 0.2)), np.log10(run.excess_costs)) for run in runs.values()]
    max_exponent = max(int(np.ceil(max(steps[-1] for steps, _ in curves))), 1)
    exponents: Sequence[int] = range(
        0, max_exponent + 1, max_exponent * 30 // int(axes.bbox.width / PIXELS_PER_POINT) + 1
    )
    ticks = {float(np.log10(0.2)): "0"} | {float(exponent): format_power_of_ten(exponent) for exponent in exponents}
    max_log_cost = max(costs[0] for _, costs in curves) + 4
    low, high = compute_axis_limits(*(np.minimum(costs, max_log_cost) for _, costs in curves))
    y_axis = AxisSpec("cost above the minimum", (min(low, high - 2.1), high), "powers")
    configure_axes(axes, "Cost", AxisSpec("step", compute_axis_limits([*ticks, max_exponent]), ticks=ticks), y_axis)
    for entry, (steps, costs) in zip(runs, curves, strict=True):
        marker_steps = 1 if len(steps) < _STEP_MARKER_LIMIT else [len(steps) - 1]
        axes.plot(
            steps,
            costs,
            color=entry.color,
            ls=entry.line_style,
            lw=1.5,
            marker=entry.marker,
            ms=3.5,
            markevery=marker_steps,
        )


def _plot_contour_path(axes: Axes, trace: DescentTrace, entry: LegendEntry, iteration_count: int, rank: int) -> None:
    """Plot a run's path in (intercept, slope) space over the cost contours.

    The minimum is marked if `rank` is 2, which makes it unique.
    """
    assert trace.contours
    minimum, contours = trace.contours
    trajectory = trace.points[: 3 if trace.diverged else None]
    x_limits, y_limits = (compute_axis_limits(trajectory[:, axis], [minimum[axis]], pad=0.2) for axis in (0, 1))
    is_self_tuned = trace.learning_rate is None
    if is_self_tuned:
        # The same scale on both axes, so that circles look like circles.
        radius = 1.3 * max(np.abs(trajectory - minimum).max(), 0.01)
        half_width = radius * axes.bbox.width / axes.bbox.height
        x_limits = (minimum[0] - half_width, minimum[0] + half_width)
        y_limits = (minimum[1] - radius, minimum[1] + radius)
    title = "Diverges" if trace.diverged else format_count(iteration_count, "step")
    prefix = "standardised " if is_self_tuned else ""
    configure_axes(axes, title, AxisSpec(f"{prefix}intercept", x_limits), AxisSpec(f"{prefix}slope", y_limits))
    nan_separated_contours = np.concatenate([contours, np.full((len(contours), 1, 2), np.nan)], axis=1).reshape(-1, 2)
    axes.plot(*nan_separated_contours.T, color=LIGHT_GREY, lw=0.9)
    axes.plot(*trajectory.T, color=entry.color, lw=1.5, marker=entry.marker, ms=3.5)
    if rank == 2:
        axes.plot(*minimum, marker="x", ms=7, mew=1.4, color=NEAR_BLACK)


def draw_landscape_figure(
    exploration: LandscapeRecord, graph: LandscapePlotData, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw a panel per optimizer run, with its path over the graph of the function."""
    runs = exploration.runs
    legend = [LegendEntry("start", NEAR_BLACK, "", "o"), LegendEntry("end", NEAR_BLACK, "", "x")]
    legend += [LegendEntry(OUTCOME_NAMES[outcome], color) for outcome, color in _OUTCOME_COLORS.items()]
    panel_height = 1.15 if len(runs) > 2 else 2.6
    figure, axes = figure_factory.get_blank_figure(make_panel_grid(len(runs), min(len(runs), 3), panel_height), legend)
    low, high = compute_axis_limits(graph.values, pad=0.3)
    x_axis = AxisSpec("x", compute_axis_limits(graph.x, pad=0.02))
    y_axis = AxisSpec("f(x)", (float(np.nanmin(graph.values)) - 0.06 * (high - low), high))
    for panel, run, (positions, values) in zip(axes, runs, graph.trajectories, strict=True):
        method = "" if run.method == "fixed" else METHOD_NAMES[run.method].removesuffix("'s method")
        rate = f"rate {run.rate:g}" if run.rate else ""
        title = ", ".join(filter(None, [f"From {run.start:g}", method, rate]))
        configure_axes(panel, title, x_axis, y_axis)
        color = _OUTCOME_COLORS[run.outcome]
        panel.plot(graph.x[::8], graph.values[::8], color=GREY, lw=1)
        panel.plot(positions, values, color=color, lw=0.9, marker="o", ms=3)
        panel.plot(positions[0], values[0], marker="o", ms=5, color=NEAR_BLACK)
        panel.plot(positions[-1], values[-1], marker="x", ms=7, mew=1.4, color=NEAR_BLACK)
        outcome = f"{OUTCOME_NAMES[run.outcome]}, {format_count(run.steps, 'step')}"
        panel.text(0.5, 0.9, outcome, transform=panel.transAxes, ha="center", size=8)
    caption_text = "Each panel follows one run over the function."
    return CaptionedFigure(Caption("landscape", "The path of each run", caption_text), figure)
