"""Figures of the coefficients: their intervals, the added-variable plots and the regularization path."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from fitline.errors import truncate_text
from fitline.reporting.figures.canvas import (
    BLUE,
    GREY,
    LIGHT_GREY,
    MARKERS,
    NEAR_BLACK,
    PALETTE,
    Caption,
    CaptionedFigure,
    FigureFactory,
    LegendEntry,
    make_panel_grid,
)
from fitline.reporting.figures.primitives import AxisSpec, compute_axis_limits, configure_axes, draw_scatter
from fitline.results.comparisons import Ranking
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_linear_predictor_name, format_response_label, format_response_name
from fitline.results.plots import MAX_ADDED_VARIABLE_PLOTS, RegressionPlots
from fitline.results.regression import RegressionRecord

_MAX_COEFFICIENTS = 30
_MAX_COMPARED_TERMS = 12
_MAX_BARS = 30
_MAX_LABEL_LENGTH = 42  # characters, which fill the margin
_SIGNIFICANT_ENTRY = LegendEntry("adjusted p below 0.05", BLUE, line_width=7)
_NOT_SIGNIFICANT_ENTRY = LegendEntry("could be chance", LIGHT_GREY, line_width=7)
_MAX_LABELED_PATHS = 6


def draw_added_variable_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw an added-variable (partial regression) plot per term, or return None if there are none."""
    panels = plots.added_variables
    if not panels:
        return None
    column_count = 2 if len(panels) in (1, 2, 4) else 3
    figure, axes = figure_factory.get_blank_figure(make_panel_grid(len(panels), column_count, 2.3))
    y_name = format_response_name(plots.record, display_names)
    for panel, (term, (scatter, slope)) in zip(axes, panels.items(), strict=True):
        x_axis = AxisSpec("term, adjusted for the others", compute_axis_limits(scatter.x))
        configure_axes(
            panel,
            display_names.get_display_name(term),
            x_axis,
            AxisSpec(f"{y_name}, adjusted", compute_axis_limits(scatter.y)),
        )
        panel.plot(x_axis.limits, slope * np.array(x_axis.limits), color=BLUE, lw=1.8, zorder=3)
        draw_scatter(panel, scatter)
    caption_text = (
        f"Each panel removes what the other terms account for, from both {y_name} and one term. "
        "The slope of the line is that term's coefficient."
    )
    if len(panels) == MAX_ADDED_VARIABLE_PLOTS < len(plots.record.terms):
        caption_text += " The first six numeric terms are shown."
    return CaptionedFigure(Caption("added_variables", "Added-variable plots", caption_text), figure)


def draw_coefficient_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw the coefficients with 95% intervals, numeric ones per standard deviation. Return None for fewer than two."""
    table = plots.comparable_coefficients
    if table is None or table.height < 2:
        return None
    caption_text = (
        "Bars are 95% intervals. A number is shown for one standard deviation (SD) "
        "of it, and a level or a 0/1 column against its reference."
    )
    if table.height > _MAX_COEFFICIENTS:
        caption_text += f" Of {table.height:,}, these are the focus, the numbers, and then the largest."
        order = ["in_focus", "per_sd", pl.col("estimate").abs()]
        table = table.sort(order, descending=True, maintain_order=True).head(_MAX_COEFFICIENTS)
    figure, (axes,) = figure_factory.get_blank_figure([(2.9, 0.55, 5.2, 0.21 * table.height + 0.3)])
    estimate, low, high = (table[name].to_numpy() for name in ("estimate", "low", "high"))
    ticks = {
        float(row): f"1 SD of {_truncate_term(display_names.get_display_name(term), 34)}"
        if per_sd
        else _truncate_term(display_names.get_display_name(term), 42)
        for row, (term, per_sd) in enumerate(table.select("term", "per_sd").rows())
    }
    outcome_scale = (
        f"the {format_linear_predictor_name(plots.record, display_names)}"
        if plots.record.likelihood
        else format_response_label(plots.record, display_names)
    )
    label = f"difference in {outcome_scale}"
    x_axis = AxisSpec(
        label + (", for 1 SD where marked" if table["per_sd"].any() else ""),
        compute_axis_limits(estimate, low, high, [0]),
    )
    y_axis = AxisSpec("", (table.height - 0.4, -0.6), ticks=ticks)
    configure_axes(axes, "", x_axis, y_axis)
    axes.plot([0, 0], y_axis.limits, color=GREY, ls="--", lw=0.9)
    axes.hlines(list(ticks), low, high, color=BLUE, lw=2)
    axes.plot(estimate, list(ticks), ls="", marker="o", ms=5, color=BLUE)
    return CaptionedFigure(
        Caption("coefficients", "Each coefficient with its confidence interval", caption_text), figure
    )


def _truncate_term(term: str, max_length: int) -> str:
    """Truncate a term such as "name[level]" to `max_length`.

    The name is cut first, since the level distinguishes the rows.
    """
    name, bracket, level = term.partition("[")
    return truncate_text(truncate_text(name, max(max_length - 1 - len(level), 10)) + bracket + level, max_length)


def draw_comparison_figure(
    records: Mapping[str, RegressionRecord], display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw each model's coefficients and intervals, with one panel per term because units differ.

    Return None if there is no term to show.
    """
    estimates_by_term: dict[str, dict[int, tuple[float | None, ...]]] = {}
    for index, record in enumerate(records.values()):
        basis_columns = record.spline_basis_columns
        first_slope_column = int(record.r_squared_centred)  # Column 0 is the intercept if R² is centered.
        for column, row in enumerate(record.coefficients):
            if row.estimable and column >= first_slope_column and column not in basis_columns:
                estimates_by_term.setdefault(row.term, {})[index] = row.estimate, row.ci_low, row.ci_high
    shown_terms = sorted(estimates_by_term, key=lambda term: -len(estimates_by_term[term]))[:_MAX_COMPARED_TERMS]
    if not shown_terms:
        return None
    legend = [
        LegendEntry(
            truncate_text(name, 30),
            PALETTE[index % len(PALETTE)],
            marker=MARKERS[(index + index // len(PALETTE)) % len(MARKERS)],
        )
        for index, name in enumerate(records)
    ]
    column_count = 2 if len(shown_terms) in (1, 2, 4) else 3
    figure, axes = figure_factory.get_blank_figure(
        make_panel_grid(len(shown_terms), column_count, 0.25 * len(records) + 0.2, left_margin=0.35), legend
    )
    for panel, term in zip(axes, shown_terms, strict=True):
        values = {
            index: np.array(estimate_and_bounds, dtype=float)
            for index, estimate_and_bounds in estimates_by_term[term].items()
        }
        y_axis = AxisSpec("", (len(records) - 0.4, -0.6), ticks={})
        configure_axes(
            panel,
            display_names.get_display_name(term),
            AxisSpec("coefficient", compute_axis_limits(*values.values(), [0])),
            y_axis,
        )
        panel.plot([0, 0], y_axis.limits, color=GREY, ls="--", lw=0.9)
        for index, (estimate, *interval) in values.items():
            panel.plot(interval, [index, index], color=legend[index].color, lw=2)
            panel.plot(estimate, index, marker=legend[index].marker, ms=5.5, color=legend[index].color)
    caption_text = (
        "Each panel is one term, with its 95% confidence interval in each model that has it. A coefficient "
        "that moves when other terms enter was partly standing in for them."
    )
    if len(shown_terms) < len(estimates_by_term):
        caption_text += f" These are {len(shown_terms)} of {len(estimates_by_term):,} terms."
    return CaptionedFigure(Caption("comparison", "The coefficients of each model, term by term", caption_text), figure)


def draw_ranking_figure(
    ranking: Ranking, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure:
    """Draw a bar for each leading predictor's chance-adjusted R², colored by Holm-adjusted significance."""
    shown_entries = ranking.entries[:_MAX_BARS]
    is_tested = any(
        entry.holm_p_value is not None for entry in shown_entries
    )  # Penalized and exact fits have no p-values.
    box = 2.9, 0.55, 5.2, 0.2 * len(shown_entries) + 0.2
    figure, (axes,) = figure_factory.get_blank_figure(
        [box], [_SIGNIFICANT_ENTRY, _NOT_SIGNIFICANT_ENTRY] if is_tested else []
    )
    shares = [100 * max(entry.net_share or 0, 0) for entry in shown_entries]
    ticks = {}
    for row, entry in enumerate(shown_entries):
        # Show a differing row count, since such a bar may be longer than those ranked above it.
        row_count_note = f" ({entry.compared_n:,} rows)" if entry.compared_n != shown_entries[0].compared_n else ""
        ticks[float(row)] = (
            truncate_text(display_names.get_display_name(entry.predictor), _MAX_LABEL_LENGTH - len(row_count_note))
            + row_count_note
        )
    x_axis = AxisSpec(f"{ranking.measure} accounted for, net of chance, %", (0, 1.05 * max(shares) or 1))
    configure_axes(axes, "", x_axis, AxisSpec("", (len(shown_entries) - 0.4, -0.6), ticks=ticks))
    insignificant_flags = [entry.holm_p_value is not None and not entry.is_significant for entry in shown_entries]
    axes.hlines(
        list(ticks),
        0,
        shares,
        colors=[
            (_NOT_SIGNIFICANT_ENTRY if is_insignificant else _SIGNIFICANT_ENTRY).color
            for is_insignificant in insignificant_flags
        ],
        lw=9,
    )
    caption_sentences = [
        f"The first {_MAX_BARS} of {len(ranking.entries):,}." if len(shown_entries) < len(ranking.entries) else "",
        "One with no bar does no better than chance could." if not all(shares) else "",
    ]
    return CaptionedFigure(
        Caption("ranking", "Net share of each predictor", " ".join(filter(None, caption_sentences))), figure
    )


def draw_penalty_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw the regularization path and any cross-validation error by penalty strength.

    Return None for an unpenalized fit.
    """
    path = plots.penalty_path
    if not path or not plots.record.penalty:
        return None
    magnitudes = [abs(row.standardised or 0) for row in plots.record.coefficients]
    labeled_columns = [
        column
        for column in np.argsort(magnitudes, kind="stable")[::-1][:_MAX_LABELED_PATHS].tolist()
        if magnitudes[column]
    ]
    legend_entries = [
        LegendEntry(
            truncate_text(display_names.get_display_name(plots.record.coefficients[column].term), 24), PALETTE[index]
        )
        for index, column in enumerate(labeled_columns)
    ]
    figure, (path_axes, *error_panels) = figure_factory.get_blank_figure(
        make_panel_grid(1 + (path.errors is not None), 2, 2.6),
        [*legend_entries, LegendEntry("strength used", NEAR_BLACK, "--", line_width=1)],
    )
    log_strengths = np.log10(path.strengths)
    selected_log_strength = np.log10(plots.record.penalty.strength)
    x_axis = AxisSpec("strength", compute_axis_limits(log_strengths, [selected_log_strength], pad=0.02), "powers")
    y_axis = AxisSpec("coefficient, for one SD", compute_axis_limits(path.coefficients[:, 1:]))
    configure_axes(path_axes, "Path", x_axis, y_axis)
    nan_separated_paths = np.vstack([path.coefficients[:, 1:], np.full(path.coefficients.shape[1] - 1, np.nan)]).T
    path_axes.plot(
        np.tile(np.append(log_strengths, np.nan), len(nan_separated_paths)),
        nan_separated_paths.ravel(),
        color=LIGHT_GREY,
        lw=0.7,
    )
    for entry, column in zip(legend_entries, labeled_columns, strict=True):
        path_axes.plot(log_strengths, path.coefficients[:, column], color=entry.color, lw=1.6)
    path_axes.plot([selected_log_strength, selected_log_strength], y_axis.limits, color=NEAR_BLACK, ls="--", lw=1)
    for axes in error_panels:
        assert path.errors is not None
        y_axis = AxisSpec("RMSE on the folds left out", compute_axis_limits(path.errors))
        configure_axes(axes, "Cross-validation", x_axis, y_axis)
        axes.plot(log_strengths, path.errors, color=NEAR_BLACK, lw=1.6)
        axes.plot([selected_log_strength, selected_log_strength], y_axis.limits, color=NEAR_BLACK, ls="--", lw=1)
    caption_text = (
        "The lowest point of the curve is a little too hopeful as a score, since it was picked." if error_panels else ""
    )
    return CaptionedFigure(Caption("penalty", "Coefficients and error by strength", caption_text), figure)
