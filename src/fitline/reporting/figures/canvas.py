"""The shared plot style, figure layout and export, and a cache of reusable figures."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedFormatter
from PIL import Image

from fitline.reporting.figures.rasterization import FastAxisArtist, TextCachingCanvas
from fitline.results.naming import sanitize_text

# The Okabe-Ito palette, which stays distinguishable under the common kinds of color blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
VERMILION = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
NEAR_BLACK = "#222222"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, NEAR_BLACK)

GREY = "#666f77"
LIGHT_GREY = "#c3c9ce"
CONFIDENCE_BAND_COLOR = "#a9cde3"
PREDICTION_BAND_COLOR = "#e4eff6"
MARKERS = "os^Dv<P"
FIGURE_WIDTH = 8.4  # inches
DPI = 200
PIXELS_PER_POINT = DPI / 72
_WHITE = 0xFFFFFFFF
_FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS", "Noto Sans")

Box = tuple[float, float, float, float]  # left, bottom, width and height, in inches


class LegendEntry(NamedTuple):
    """The label and the line and marker style of one legend entry."""

    label: str
    color: str
    line_style: str = "-"
    marker: str = ""
    line_width: float = 1.8


@dataclass(frozen=True)
class Caption:
    """A figure's file name and descriptive text."""

    name: str  # the file name, without .png
    alt: str
    text: str  # the text below the figure, which explains how to read it


@dataclass(frozen=True)
class CaptionedFigure:
    """A drawn Matplotlib figure with its caption."""

    caption: Caption
    figure: Figure

    def __post_init__(self) -> None:
        """Sanitize the text of each panel. A control character would make an SVG file invalid."""
        for axes in self.figure.axes:
            for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts):
                text.set_text(sanitize_text(text.get_text()))
            for formatter in (axes.xaxis.get_major_formatter(), axes.yaxis.get_major_formatter()):
                if isinstance(formatter, FixedFormatter):
                    formatter.seq = list(map(sanitize_text, formatter.seq))

    def render_png(self) -> bytes:
        """Return the figure as a 256-color PNG. Call this within `use_plot_style()`."""
        canvas: Any = self.figure.canvas
        canvas.draw()
        pixels = np.frombuffer(canvas.buffer_rgba(), np.uint32)
        # A palette halves the file size and the write time. Most pixels are white, and skip quantization.
        non_white_indices = np.flatnonzero(pixels != _WHITE)
        colors = Image.frombytes("RGB", (len(non_white_indices), 1), pixels[non_white_indices].tobytes(), "raw", "RGBX")
        colors = colors.quantize(255, Image.Quantize.FASTOCTREE)
        indices = np.zeros(len(pixels), np.uint8)
        indices[non_white_indices] = np.asarray(colors)[0] + 1
        image = Image.frombytes("P", canvas.get_width_height(), indices.tobytes())
        image.putpalette([255, 255, 255, *(colors.getpalette() or [])[: 3 * 255]])
        stream = io.BytesIO()
        image.save(stream, "png", compress_level=3)
        return stream.getvalue()

    def render_vector(self, file_format: str) -> bytes:
        """Return the figure in `file_format`, "svg" or "pdf", without a timestamp so that builds are reproducible."""
        stream = io.BytesIO()
        self.figure.savefig(
            stream, format=file_format, metadata={"Date" if file_format == "svg" else "CreationDate": None}
        )
        return stream.getvalue()


@cache
def _get_rc_params() -> dict[Any, Any]:
    """Return the Matplotlib settings of the report's style, including resets of the user's customizations."""
    installed_fonts = {font.name for font in font_manager.fontManager.ttflist}
    report_style = {
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed_fonts)],
        "font.size": 9,
        "svg.hashsalt": "fitline",
        "text.parse_math": False,
        "axes.titlesize": 9.5,
        "axes.titleweight": "bold",
        "axes.titley": 1.03,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "axes.formatter.limits": (-3, 5),
        "xtick.labelsize": 8,
        "ytick.labelsize": 8,
        "xtick.color": GREY,
        "ytick.color": GREY,
        "xtick.labelcolor": NEAR_BLACK,
        "ytick.labelcolor": NEAR_BLACK,
    }
    # Restore Matplotlib's defaults, since a user's matplotlibrc would make results differ between machines.
    prefixes = (
        "font.",
        "text.",
        "axes.",
        "xtick.",
        "ytick.",
        "lines.",
        "patch.",
        "figure.",
        "legend.",
        "path.",
        "savefig.",
        "svg.",
        "pdf.",
    )
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key.startswith(prefixes)}
    restored = {key: value for key, value in defaults.items() if matplotlib.rcParams[key] != value}
    return restored | report_style


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the report's Matplotlib style and suppress missing-glyph warnings within the context."""
    with matplotlib.rc_context(_get_rc_params()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def make_panel_grid(panel_count: int, column_count: int, panel_height: float, left_margin: float = 0.8) -> list[Box]:
    """Return the boxes of `panel_count` panels in row-major order, with room for titles, ticks and labels.

    `panel_height` and each panel's `left_margin` are in inches.
    """
    row_count = math.ceil(panel_count / column_count)
    cell_width = (FIGURE_WIDTH - 0.15) / column_count
    boxes = []
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        bottom = 0.55 + (panel_height + 0.95) * (row_count - 1 - row)
        boxes.append((left_margin + cell_width * column, bottom, cell_width - left_margin - 0.05, panel_height))
    return boxes


def _create_blank_figure(
    boxes: tuple[Box, ...], legend: tuple[LegendEntry, ...], canvas_class: type[FigureCanvasAgg]
) -> Figure:
    """Return a figure with empty axes at each of `boxes`, and `legend` above them."""
    max_label_length = max((len(entry.label) for entry in legend), default=0)
    fits_one_line = sum(len(entry.label) + 8 for entry in legend) < 125
    legend_column_count = len(legend) if fits_one_line else max(120 // (max_label_length + 8), 1)
    legend_height = 0.1 + 0.2 * math.ceil(len(legend) / legend_column_count) if legend else 0
    height = max(bottom + panel_height for _, bottom, _, panel_height in boxes) + 0.4 + legend_height
    figure = Figure((FIGURE_WIDTH, height), DPI)
    canvas_class(figure)
    for left, bottom, panel_width, panel_height in boxes:
        axes = figure.add_axes(
            (left / FIGURE_WIDTH, bottom / height, panel_width / FIGURE_WIDTH, panel_height / height)
        )
        # Fixed label positions save Matplotlib from measuring every tick label.
        axes.xaxis.set_label_coords(0.5, -0.3 / panel_height)
        axes.yaxis.set_label_coords(-0.52 / panel_width, 0.5)
        axes.set_autoscale_on(False)
        axes.patch.set_visible(False)  # The figure's background is already white.
        if canvas_class is TextCachingCanvas:
            axes.add_artist(FastAxisArtist(axes.xaxis))
            axes.add_artist(FastAxisArtist(axes.yaxis))
    if legend:
        _add_legend(figure, legend, legend_column_count)
    return figure


def _add_legend(figure: Figure, legend: Sequence[LegendEntry], legend_column_count: int) -> None:
    handles = [
        Line2D(
            [],
            [],
            color=entry.color,
            ls=entry.line_style,
            marker=entry.marker,
            ms=5,
            lw=entry.line_width,
            solid_capstyle="butt",
        )
        for entry in legend
    ]
    # Matplotlib omits a label that starts with an underscore, so a zero-width space goes before it.
    labels = [re.sub("^_", "\u200b_", sanitize_text(entry.label)) for entry in legend]
    figure.legend(
        handles, labels, loc="upper center", ncols=legend_column_count, frameon=False, fontsize=8.5, columnspacing=1.4
    )


_get_cached_figure = lru_cache(maxsize=12)(_create_blank_figure)


@dataclass(frozen=True)
class FigureFactory:
    """A source of blank figures.

    With `reuse`, figures are cached because creating axes costs more than drawing, so a figure is valid only until
    the next one is requested.
    """

    reuse: bool

    def get_blank_figure(self, boxes: Sequence[Box], legend: Sequence[LegendEntry] = ()) -> tuple[Figure, list[Axes]]:
        """Return a new or cleared figure and its axes, one for each of `boxes`."""
        if self.reuse:
            figure = _get_cached_figure(tuple(boxes), tuple(legend), TextCachingCanvas)
        else:
            figure = _create_blank_figure(tuple(boxes), tuple(legend), FigureCanvasAgg)
        for axes in figure.axes:
            for artist in [*axes.lines, *axes.collections, *axes.patches, *axes.texts, *axes.images]:
                artist.remove()
        return figure, figure.axes
