"""Fast rasterization: each text is rendered once and cached, and ticks are drawn directly by the renderer."""

from functools import lru_cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.transforms import IdentityTransform

_LINE_HEIGHT_SAMPLE = "lp"  # Matplotlib aligns a line of text by this ascender and descender.


@lru_cache(maxsize=2048)
def _rasterize_text(
    text: str, font: FontProperties, angle: float, color: Any, dpi: float
) -> tuple[np.ndarray, int, int]:
    """Return the cropped RGBA pixels of `text`, bottom row first, and their offsets left of and below its origin."""
    margin = int(2 * font.get_size_in_points() * dpi / 72)
    length = margin * (len(text) + 2)
    width, height = (length, 2 * margin) if angle == 0 else (2 * margin, length)
    scratch_renderer = RendererAgg(width, height, dpi)
    graphics_context = scratch_renderer.new_gc()
    graphics_context.set_foreground(color, isRGBA=True)
    scratch_renderer.draw_text(graphics_context, margin, height - margin, text, font, angle)
    pixels = np.asarray(scratch_renderer.buffer_rgba())[::-1]
    alpha = pixels[..., 3]
    rows = np.flatnonzero(alpha.any(axis=1))
    columns = np.flatnonzero(alpha.any(axis=0))
    if not len(rows):
        return pixels[:1, :1].copy(), 0, 0
    cropped = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
    return cropped, margin - int(columns[0]), margin - int(rows[0])


@lru_cache(maxsize=4096)
def _measure_text(text: str, font: FontProperties, dpi: float) -> tuple[float, float, float]:
    """Return the width, height and descent of `text`, in pixels."""
    return RendererAgg(1, 1, dpi).get_text_width_height_descent(text, font, False)


class TextCachingRenderer(RendererAgg):
    """An Agg renderer that caches the metrics and pixels of text."""

    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> tuple[float, float, float]:
        return _measure_text(s, prop, self.dpi)

    def draw_text(self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, *_: Any, **__: Any) -> None:
        """Draw the cached pixels of `s`. The text must be horizontal or vertical, and not math."""
        pixels, left_offset, bottom_offset = _rasterize_text(s, prop, angle, gc.get_rgb(), self.dpi)
        self.draw_image(gc, round(x) - left_offset, round(self.height - y) - bottom_offset, pixels)


class TextCachingCanvas(FigureCanvasAgg):
    """A canvas with a single `TextCachingRenderer`, for a figure whose size never changes."""

    def __init__(self, figure: Any) -> None:
        super().__init__(figure)
        self.text_renderer = TextCachingRenderer(*self.get_width_height(), figure.dpi)  # type: ignore[no-untyped-call]

    def get_renderer(self) -> RendererAgg:
        return self.text_renderer


class FastAxisArtist(Artist):
    """An artist that replaces `axis`, drawing its ticks and labels without an artist per tick."""

    def __init__(self, axis: Axis) -> None:
        super().__init__()
        axis.set_visible(False)
        self.axis = axis
        self.is_horizontal = isinstance(axis, XAxis)
        settings = matplotlib.rcParams.find_all("^xtick" if self.is_horizontal else "^ytick")
        self.style: dict[str, Any] = {key.partition(".")[2]: value for key, value in settings.items()}
        self.font = FontProperties(size=self.style["labelsize"])

    def draw(self, renderer: Any) -> None:
        """Draw the visible ticks and the labels. Any other renderer, as for a vector file, draws the original axis."""
        if not isinstance(renderer, TextCachingRenderer):
            self.axis.set_visible(True)
            self.axis.draw(renderer)
            self.axis.set_visible(False)
            return
        axes = self.axis.axes
        values = self.axis.get_majorticklocs()
        labels = self.axis.get_major_formatter().format_ticks(list(values))
        transform = axes.get_xaxis_transform() if self.is_horizontal else axes.get_yaxis_transform()
        tick_coordinates = np.column_stack([values, np.zeros(len(values))])
        positions = transform.transform(tick_coordinates if self.is_horizontal else tick_coordinates[:, ::-1])
        low, high = sorted(self.axis.get_view_interval())
        visible_indices = np.flatnonzero((low <= values) & (values <= high))
        self._draw_tick_marks(renderer, positions[visible_indices])
        self._draw_tick_labels(renderer, positions[visible_indices], [labels[index] for index in visible_indices])
        self.axis.label.draw(renderer)

    def _draw_tick_marks(self, renderer: Any, positions: np.ndarray) -> None:
        """Draw a tick mark at each of `positions`, in pixels with shape (n, 2)."""
        length = renderer.points_to_pixels(self.style["major.size"])
        mark = Path([(0, 0), (0, -length) if self.is_horizontal else (-length, 0)])
        graphics_context = renderer.new_gc()
        graphics_context.set_foreground(self.style["color"])
        graphics_context.set_linewidth(self.style["major.width"])
        renderer.draw_markers(graphics_context, mark, IdentityTransform(), Path(positions), IdentityTransform())

    def _draw_tick_labels(self, renderer: Any, positions: np.ndarray, labels: list[str]) -> None:
        """Draw each of `labels` beside its tick at `positions`, in pixels with shape (n, 2)."""
        distance = renderer.points_to_pixels(self.style["major.size"] + self.style["major.pad"])
        _, height, descent = renderer.get_text_width_height_descent(_LINE_HEIGHT_SAMPLE, self.font, False)
        ascent = height - descent
        graphics_context = renderer.new_gc()
        graphics_context.set_foreground(self.style["labelcolor"])
        for (x, y), label in zip(positions.tolist(), labels, strict=True):
            text = " ".join(label.split())
            width = renderer.get_text_width_height_descent(text, self.font, False)[0]
            left = x - (width / 2 if self.is_horizontal else distance + width)
            baseline = y - (distance + ascent if self.is_horizontal else ascent / 2)
            renderer.draw_text(graphics_context, left, renderer.height - baseline, text, self.font, 0)
