"""Figures that assess a fit: residual diagnostics and out-of-sample predictions."""

import numpy as np

from fitline.reporting.figures.canvas import BLUE, GREY, Caption, CaptionedFigure, FigureFactory, make_panel_grid
from fitline.reporting.figures.primitives import (
    AxisSpec,
    compute_axis_limits,
    configure_axes,
    describe_sampling,
    draw_scatter,
    plot_points,
)
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_response_label, format_response_name
from fitline.results.plots import RegressionPlots, Scatter

_MIN_TREND_SPAN = 1e-3  # Fraction of the x axis. A shorter running mean would look like a dot.


def draw_diagnostics_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw residuals against fitted values, a Q-Q or calibration plot, and residuals against leverage.

    Return None if there are no diagnostics.
    """
    diagnostics = plots.diagnostics
    if diagnostics is None:
        return None
    figure, (residual_axes, distribution_axes, influence_axes) = figure_factory.get_blank_figure(
        make_panel_grid(3, 3, 2.2)
    )
    scatter = diagnostics.residuals
    trend = diagnostics.residual_trend
    residual_label = "weighted residual" if plots.record.weights or plots.record.sampling_weights else "residual"
    if plots.record.likelihood:
        residual_label = "deviance residual"
    x_axis = AxisSpec(f"fitted {format_response_name(plots.record, display_names)}", compute_axis_limits(scatter.x))
    configure_axes(residual_axes, "Shape and spread", x_axis, AxisSpec(residual_label, compute_axis_limits(scatter.y)))
    residual_axes.plot(x_axis.limits, [0, 0], color=GREY, ls="--", lw=0.9, zorder=3)
    draw_scatter(residual_axes, Scatter(scatter.x[plots.rows.unlabeled_slice], scatter.y[plots.rows.unlabeled_slice]))
    has_trend = len(trend.x) > 2 and np.ptp(trend.x) > _MIN_TREND_SPAN * np.ptp(x_axis.limits)
    if has_trend:
        residual_axes.plot(trend.x, trend.y, color=BLUE, lw=1.8, zorder=3)

    scatter = diagnostics.distribution
    if plots.record.likelihood:
        middle_caption = "the mean of each tenth of the rows should lie on the diagonal"
        x_axis = AxisSpec("mean fitted value", compute_axis_limits(scatter.x, scatter.y))
        configure_axes(distribution_axes, "Calibration", x_axis, AxisSpec("mean observed value", x_axis.limits))
    else:
        middle_caption = "normal residuals follow the diagonal"
        x_axis = AxisSpec("normal quantile", compute_axis_limits(scatter.x))
        configure_axes(
            distribution_axes,
            "Normality",
            x_axis,
            AxisSpec("standardised residual", compute_axis_limits(scatter.y, scatter.x)),
        )
    distribution_axes.plot(x_axis.limits, x_axis.limits, color=GREY, ls="--", lw=0.9, zorder=3)
    plot_points(distribution_axes, scatter.x, scatter.y)

    scatter = diagnostics.influence
    x_axis = AxisSpec("leverage", (0, 1.1 * float(scatter.x.max())))
    configure_axes(
        influence_axes, "Influence", x_axis, AxisSpec("standardised residual", compute_axis_limits(scatter.y, pad=0.1))
    )
    influence_axes.plot(x_axis.limits, [0, 0], color=GREY, ls="--", lw=0.9, zorder=3)
    draw_scatter(influence_axes, scatter)
    caption_text = (
        f"Left: they should centre on zero{'; the blue line is the running mean' if has_trend else ''}. "
        f"Middle: {middle_caption}. "
        "Right: rows far to the right and far from zero move the fit most."
    )
    caption_text += describe_sampling(plots)
    alt_text = "Residuals against fitted values, their distribution, and their leverage"
    return CaptionedFigure(Caption("diagnostics", alt_text, caption_text), figure)


def draw_validation_figure(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> CaptionedFigure | None:
    """Draw actual against predicted values for the training and test rows, or return None without validation."""
    scores = plots.record.validation
    if scores is None or plots.validation is None:
        return None
    figure, axes = figure_factory.get_blank_figure(make_panel_grid(2, 2, 2.9))
    label = format_response_label(plots.record, display_names)
    rows = plots.rows.unlabeled_slice
    rate_unit = plots.record.rate_unit
    scatters = {
        "Training rows": Scatter(plots.rows.fitted[rows], plots.rows.observed[rows]),
        "New rows": plots.validation,
    }
    limits = compute_axis_limits(*(values for scatter in scatters.values() for values in (scatter.x, scatter.y)))
    rmse_values = scores.train_rmse, scores.test_rmse
    for panel, (title, scatter), rmse in zip(axes, scatters.items(), rmse_values, strict=True):
        configure_axes(
            panel,
            f"{title}: RMSE {rmse * rate_unit:.3g}",
            AxisSpec(f"predicted {label}", limits),
            AxisSpec(f"actual {label}", limits),
        )
        panel.plot(limits, limits, color=BLUE, lw=1.8, zorder=3)
        draw_scatter(panel, scatter)
    caption_text = "A perfect prediction lies on the diagonal."
    if len(plots.validation.y) < scores.test_rows or len(scatters["Training rows"].x) < plots.record.n:
        caption_text += " A sample is drawn, with the rows that are missed most."
    return CaptionedFigure(Caption("validation", "Actual against predicted values", caption_text), figure)
