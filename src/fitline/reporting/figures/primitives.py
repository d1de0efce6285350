"""Drawing primitives shared by the figures: axis setup, scatter plots, point labels, bands and histograms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Polygon
from scipy import ndimage

from fitline.errors import truncate_text
from fitline.reporting.figures.canvas import GREY, LIGHT_GREY, NEAR_BLACK, PIXELS_PER_POINT, VERMILION, LegendEntry
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_response_label, format_response_name
from fitline.results.plots import RegressionPlots, Scatter
from fitline.results.regression import RegressionRecord

MAX_SCATTER_POINTS = 4000  # More points are drawn as a density image, or thinned.
_KEPT_OUTLIER_COUNT = MAX_SCATTER_POINTS // 20  # Thinning keeps this many of the largest residuals.
# Above each of these point counts, markers get smaller and more transparent.
_MAX_LARGE_MARKER_POINTS = 60
_MAX_MEDIUM_MARKER_POINTS = 1000
# A point is isolated if the square of _NEIGHBORHOOD_SIZE bins a side around it has under _MIN_NEIGHBOR_COUNT points.
_NEIGHBORHOOD_SIZE = 5
_MIN_NEIGHBOR_COUNT = 3.5
_MAX_AVOIDED_POINTS = 2000  # Label placement counts overlaps with at most this many points.
_MAX_PLOTTED_MAGNITUDE = 1e300  # Larger values could overflow.
_RELATIVE_TOLERANCE = 2e-15  # Values that differ by less are treated as equal.
# Days since 1970, within the years 1 to 9999 that Matplotlib can format.
_DATE_RANGE = (-719_000, 2_900_000)
_DECIMAL_EXPONENT_RANGE = (-2, 3)  # Powers of ten in this range are written as decimals.
_MAX_INTEGER_BIN_VALUE = 1e12  # From this value, a histogram does not use integer bins.
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", [LIGHT_GREY, "#3d454c"], 24)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# Candidate label positions: the (x, y) offset in points, then a shift as fractions of the label's width and height.
_LABEL_CANDIDATES = np.array(
    [(side * 6, 0, min(side, 0), -0.5) for side in (1, -1)]
    + [
        (side * 6, rise, min(side, 0), -1 if rise < 0 else 0)
        for rise in (5, -5, 14, -14, 24, -24, 36, -36)
        for side in (1, -1)
    ]
    + [
        (0, rise, share, -1 if rise < 0 else 0)
        for rise in (8, -8, 18, -18, 29, -29, 42, -42)
        for share in (-0.5, -1, 0)
    ]
)
_LABEL_BACKGROUND = frozendict(facecolor="white", alpha=0.7, linewidth=0, pad=0.5)
_CHARACTER_WIDTH = 5.2  # a generous estimate for label text, in points


@dataclass(frozen=True)
class AxisSpec:
    """The label, limits and tick format of one axis."""

    label: str
    limits: tuple[float, float]
    # "whole" gives integer ticks. With "powers", the values are base-10 logarithms.
    tick_format: Literal["plain", "date", "whole", "powers"] = "plain"
    ticks: dict[float, str] | None = None  # labels by position, or None for automatic ticks


def compute_axis_limits(*arrays: np.ndarray | Sequence[float], pad: float = 0.05) -> tuple[float, float]:
    """Return (low, high) covering the finite values of `arrays`, extended at each end by `pad` times their range."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    values = values[np.abs(values) < _MAX_PLOTTED_MAGNITUDE]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    magnitude = max(abs(low), abs(high))
    varies = high - low > _RELATIVE_TOLERANCE * magnitude
    margin = pad * (high - low) if varies else (0.05 * magnitude or 1.0)
    return low - margin, high + margin


def configure_axes(axes: Axes, title: str, x_axis: AxisSpec, y_axis: AxisSpec) -> None:
    """Set the title, limits, ticks and labels of `axes`, overwriting any left by an earlier drawing."""
    width, height = np.divide(axes.bbox.size, PIXELS_PER_POINT)
    axes.set_title(truncate_text(title, int((width + 33) / (1.1 * _CHARACTER_WIDTH))))
    axes.set_xlim(x_axis.limits)
    axes.set_ylim(y_axis.limits)
    _set_ticks_and_label(axes.xaxis, x_axis, max(int(width / 39), 4), int((width + 33) / _CHARACTER_WIDTH))
    _set_ticks_and_label(axes.yaxis, y_axis, max(int(height / 27), 4), int((height + 46) / _CHARACTER_WIDTH))


def _set_ticks_and_label(axis: Axis, axis_spec: AxisSpec, max_tick_count: int, max_label_length: int) -> None:
    """Give `axis` up to about `max_tick_count` ticks, and a label truncated to `max_label_length` characters."""
    low, high = sorted(axis_spec.limits)
    locator = ticker.MaxNLocator(
        max_tick_count, steps=[1, 2, 5, 10], integer=axis_spec.tick_format in ("whole", "powers")
    )
    ticks = axis_spec.ticks
    offset_text = ""
    if ticks is None and axis_spec.tick_format == "date" and _DATE_RANGE[0] < low < high < _DATE_RANGE[1]:
        days = dates.AutoDateLocator(minticks=2, maxticks=max_tick_count + 1).tick_values(*dates.num2date([low, high]))
        days = [day for day in days if low <= day <= high]
        formatter = dates.ConciseDateFormatter(dates.AutoDateLocator())
        ticks = dict(zip(days, formatter.format_ticks(days), strict=True))
        offset_text = formatter.get_offset()
    elif ticks is None:
        ticks, offset_text = _format_numeric_ticks(
            axis, axis_spec, [position for position in locator.tick_values(low, high) if low <= position <= high]
        )
    axis.set_major_locator(ticker.FixedLocator(list(ticks)))
    axis.set_major_formatter(ticker.FixedFormatter(list(ticks.values())))
    axis.get_major_ticks(len(ticks))  # Create the ticks under the report's style, in which $ starts no formula.
    offset_text = f" [{offset_text}]" if offset_text else ""
    axis.label.set_text(
        truncate_text(" ".join(axis_spec.label.split()), max(max_label_length - len(offset_text), 8)) + offset_text
    )


def _format_numeric_ticks(axis: Axis, axis_spec: AxisSpec, positions: list[float]) -> tuple[dict[float, str], str]:
    """Return the tick label for each of `positions`, and the text of their common multiplier or offset."""
    if axis_spec.tick_format == "powers":
        return {position: format_power_of_ten(round(position)) for position in positions}, ""
    formatter = ticker.ScalarFormatter()
    formatter.set_axis(axis)
    labels = formatter.format_ticks(positions)
    offset = formatter.get_offset()
    return dict(zip(positions, labels, strict=True)), f"×{offset}" if offset[:1].isdigit() else offset


def format_effect_axis_label(record: RegressionRecord, display_names: DisplayNames) -> str:
    """Return the label of an axis of effects: "difference in" the outcome, with its unit."""
    if record.binary_response:
        return f"difference in {format_response_name(record, display_names)}, percentage points"
    if record.logged_response:
        return f"difference in {display_names.get_display_name(record.logged_response)}, %"
    return f"difference in {format_response_label(record, display_names)}"


def format_power_of_ten(exponent: int) -> str:
    """Return 10**exponent as a decimal such as "0.01" or, for extreme exponents, with a superscript."""
    if _DECIMAL_EXPONENT_RANGE[0] <= exponent <= _DECIMAL_EXPONENT_RANGE[1]:
        return f"{10.0**exponent:g}"
    return "10" + str(exponent).translate(_SUPERSCRIPTS)


def plot_points(
    axes: Axes, x: np.ndarray, y: np.ndarray, color: str = GREY, marker: str = "o", point_count: int = 0
) -> None:
    """Plot markers whose size and opacity suit `point_count`, the panel's total, which defaults to len(x)."""
    point_count = point_count or len(x)
    size, alpha = _get_marker_size_and_alpha(point_count)
    axes.plot(x, y, ls="", marker=marker, ms=size, mew=0, color=color, alpha=alpha, zorder=2)


def _get_marker_size_and_alpha(point_count: int) -> tuple[float, float]:
    if point_count <= _MAX_LARGE_MARKER_POINTS:
        return 5.5, 0.9
    if point_count <= _MAX_MEDIUM_MARKER_POINTS:
        return 3.6, 0.55
    return 2.2, 0.4


def draw_scatter(axes: Axes, scatter: Scatter) -> None:
    """Draw `scatter` as points, or as a density image if there are many, and label its named points.

    Call this after `configure_axes` and after drawing lines, since binning and label placement depend on both.
    """
    unnamed_count = len(scatter.x) - len(scatter.names)
    x = scatter.x[:unnamed_count]
    y = scatter.y[:unnamed_count]
    if unnamed_count <= MAX_SCATTER_POINTS:
        plot_points(axes, x, y)
    else:
        _draw_density(axes, x, y)
    label_named_points(axes, scatter)


def _draw_density(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw a 2D histogram of the points, shaded by log count, and plot the isolated points on it."""
    left, right = axes.get_xlim()
    bottom, top = axes.get_ylim()
    bins = [int(length / PIXELS_PER_POINT / 2.6) for length in axes.bbox.size]
    bin_coordinates = [((x - left) / (right - left) * bins[0]), ((y - bottom) / (top - bottom) * bins[1])]
    column, row = (
        np.clip(np.nan_to_num(coordinates), 0, bin_count - 1).astype(int)
        for coordinates, bin_count in zip(bin_coordinates, bins, strict=True)
    )
    flat_bin_indices = (row * bins[0] + column)[np.isfinite(x + y)]
    counts = np.bincount(flat_bin_indices, minlength=bins[0] * bins[1]).reshape(bins[::-1])
    # A pale bin is easily missed, so isolated points are also drawn individually.
    density = ndimage.uniform_filter(counts.astype(float), _NEIGHBORHOOD_SIZE, mode="constant")
    is_isolated = density[row, column] < _MIN_NEIGHBOR_COUNT / _NEIGHBORHOOD_SIZE**2
    plot_points(axes, x[is_isolated], y[is_isolated], NEAR_BLACK, point_count=_MAX_MEDIUM_MARKER_POINTS)
    rgba_image = _DENSITY_COLORMAP(np.log1p(counts) / np.log1p(counts.max() or 1), bytes=True)
    rgba_image[..., 3] = np.where(counts > 0, 235, 0)
    extent = (0, 1, 0, 1)
    axes.imshow(
        rgba_image,
        aspect="auto",
        origin="lower",
        interpolation="nearest",
        extent=extent,
        transform=axes.transAxes,
        zorder=2,
    )


def draw_grouped_scatter(
    axes: Axes, scatter: Scatter, groups: np.ndarray, legend_entries: Sequence[LegendEntry], residuals: np.ndarray
) -> None:
    """Draw `scatter` in the style of each point's group, an index into `legend_entries`.

    A density image cannot show groups, so many points are thinned, keeping the largest `residuals`.
    """
    rows = np.arange(len(scatter.x) - len(scatter.names))
    absolute_residuals = np.abs(residuals[rows])
    stride = len(rows) // MAX_SCATTER_POINTS + 1
    outlier_threshold = np.sort(absolute_residuals)[-min(len(rows), _KEPT_OUTLIER_COUNT)]
    is_kept = (rows % stride == 0) | (absolute_residuals >= outlier_threshold)
    for code, entry in enumerate(legend_entries):
        members = rows[is_kept & (groups[rows] == code)]
        plot_points(axes, scatter.x[members], scatter.y[members], entry.color, entry.marker, len(rows))
    label_named_points(axes, scatter)


def compute_jitter(values: np.ndarray) -> np.ndarray:
    """Return a deterministic offset in [-0.5, 0.5) for each of `values`.

    Equal values get equal offsets, so that a labeled row coincides with its own point.
    """
    distinct, ranks = np.unique(values, return_inverse=True)
    return np.random.default_rng(0).uniform(-0.5, 0.5, len(distinct))[ranks]


def label_named_points(axes: Axes, scatter: Scatter) -> None:
    """Circle the named points of `scatter`, and label each at the free nearby position that covers the fewest points.

    A leader line joins label and point. A label with no free position is omitted.
    """
    if not scatter.names:
        return
    positions = axes.transData.transform(np.column_stack([scatter.x, scatter.y])) / PIXELS_PER_POINT
    named = slice(-len(scatter.names), None)
    low, high = axes.bbox.get_points() / PIXELS_PER_POINT
    line_boxes = np.tile(_sample_line_positions(axes), 2)
    axes.plot(scatter.x[named], scatter.y[named], ls="", marker="o", ms=6, mfc="none", mec=VERMILION, zorder=5)
    occupied_boxes = np.hstack([positions[named] - 3.3, positions[named] + 3.3])
    leader_vertices = []
    for name, point in zip(scatter.names, positions[named], strict=True):
        text = truncate_text(" ".join(name.split()), min(26, int((high - low)[0] / 6)))
        size = np.array([4.4 * len(text), 8.5])
        corners = point + _LABEL_CANDIDATES[:, :2] + _LABEL_CANDIDATES[:, 2:] * size
        boxes = np.hstack([corners, corners + size])
        is_inside = np.all((corners > low) & (corners + size < high + 4), axis=1)
        leader_ends = np.stack([point + _LABEL_CANDIDATES[:, :2] * fraction for fraction in (0.3, 1)])
        leader_boxes = np.hstack([leader_ends.min(axis=0), leader_ends.max(axis=0) + 1e-9])
        crosses_label = _compute_overlaps(leader_boxes, occupied_boxes[len(scatter.names) :]).any(axis=1)
        covers_line = _compute_overlaps(boxes + np.array([-2, -2, 2, 2]), line_boxes).any(axis=1)
        is_free = is_inside & ~crosses_label & ~covers_line & ~_compute_overlaps(boxes, occupied_boxes).any(axis=1)
        if not (text and is_free.any()):
            continue
        covered_counts = _compute_overlaps(boxes, np.tile(positions[-_MAX_AVOIDED_POINTS:], 2)).sum(axis=1)
        best_index = np.argmin(np.where(is_free, covered_counts + np.hypot(*_LABEL_CANDIDATES[:, :2].T) / 6.5, np.inf))
        occupied_boxes = np.vstack([occupied_boxes, boxes[best_index], leader_boxes[best_index]])
        anchor = point + _LABEL_CANDIDATES[best_index, :2]
        leader_vertices += [
            point + 2.6 * _LABEL_CANDIDATES[best_index, :2] / np.hypot(*_LABEL_CANDIDATES[best_index, :2]),
            anchor,
            [np.nan, np.nan],
        ]
        x, y = (np.array([anchor[0], corners[best_index, 1] + 2]) - low) / (high - low)
        align = {0: "left", -0.5: "center", -1: "right"}[_LABEL_CANDIDATES[best_index, 2]]
        axes.text(
            x,
            y,
            text,
            transform=axes.transAxes,
            size=7.5,
            ha=align,
            color=NEAR_BLACK,
            zorder=6,
            bbox=dict(_LABEL_BACKGROUND),
        )
    if leader_vertices:
        axes.plot(
            *((np.array(leader_vertices) - low) / (high - low)).T, transform=axes.transAxes, color=VERMILION, lw=0.6
        )


def _sample_line_positions(axes: Axes) -> np.ndarray:
    """Return closely spaced display positions, in points, along every line drawn on `axes`. The shape is (n, 2)."""
    positions = [np.empty((0, 2))]
    for line in axes.lines:
        if line.get_linestyle() != "None" and np.size(line.get_xydata()):
            vertices = axes.transData.transform(line.get_xydata()) / PIXELS_PER_POINT
            steps = np.linspace(0, len(vertices) - 1, 150)
            positions.append(
                np.column_stack([np.interp(steps, range(len(vertices)), coordinates) for coordinates in vertices.T])
            )
    return np.vstack(positions)


def _compute_overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of `boxes` overlaps each of `others`, with shape (len(boxes), len(others)).

    Each box is a row of left, bottom, right and top.
    """
    a = boxes.T[:, :, None]
    b = others.T[:, None, :]
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


def draw_band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, color: str, alpha: float = 1) -> None:
    """Fill the area between `low` and `high` along `x`, skipping points with a non-finite bound."""
    is_finite = np.isfinite(low + high)
    if is_finite.any():
        outline = np.column_stack(
            [np.append(x[is_finite], x[is_finite][::-1]), np.append(low[is_finite], high[is_finite][::-1])]
        )
        # Unlike add_patch, add_artist does not traverse the outline to update the limits, which are fixed.
        axes.add_artist(Polygon(outline, color=color, alpha=alpha, lw=0, zorder=1))


def draw_histogram(axes: Axes, values: np.ndarray, label: str, is_date: bool = False) -> None:
    """Draw a histogram of `values` with the x-axis `label`. With `is_date`, values are days since 1970."""
    low, high = compute_axis_limits(values, pad=0)
    bin_count = int(np.clip(np.sqrt(len(values)), 5, 40))
    edges = np.linspace(low, high, bin_count + 1)
    if values.min() == values.max():
        edges = np.linspace(low, high, 6)
    elif not is_date and high < _MAX_INTEGER_BIN_VALUE and np.all(values == np.round(values)):
        # Integers get bins of integer width, or some bins would cover more distinct values than others.
        bin_width = np.ceil((high - low + 1) / bin_count)
        edges = np.arange(low - 0.5, high + bin_width, bin_width)
    counts = np.bincount(np.searchsorted(edges[1:-1], values, side="right"), minlength=len(edges) - 1)
    x_axis = AxisSpec(label, compute_axis_limits(edges), "date" if is_date else "plain")
    configure_axes(axes, "", x_axis, AxisSpec("rows", (0, 1.08 * counts.max()), "whole"))
    heights = np.column_stack([0 * counts, counts, counts, 0 * counts]).ravel()
    inset = 0.06 * (edges[1] - edges[0])
    bar_edges = np.column_stack([edges[:-1] + inset, edges[1:] - inset]).repeat(2, axis=1).ravel()
    axes.add_artist(Polygon(np.column_stack([bar_edges, heights]), color="#98a3ac", lw=0))


def describe_sampling(plots: RegressionPlots) -> str:
    """Return a caption's sentence on the sample, with a leading space, or nothing if all rows are drawn."""
    rows = plots.rows
    if rows.sample_count == plots.record.n:
        return ""
    return (
        f" A sample of {rows.sample_count:,} rows is drawn, with the {rows.influential_count} most influential of all."
    )


def describe_plotted_rows(plots: RegressionPlots) -> str:
    """Return a caption's sentences on the circled rows and the sample, each with a leading space."""
    return (" Circled rows pull hardest." if plots.rows.names else "") + describe_sampling(plots)
