import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from PIL import Image
from scipy import ndimage
from support.tables import make_sample_frame

from fitline import fit
from fitline.analysis.plots.regression_plots import make_regression_plots
from fitline.reporting.figures import canvas
from fitline.reporting.figures.canvas import FigureFactory, use_plot_style
from fitline.reporting.figures.gallery import draw_regression_figures

FRAME = make_sample_frame().assign(
    name=lambda f: [f"Somebody $\\of_{{{i}}}$" for i in f.index], day=pd.date_range("2020-01-01", periods=60, freq="9D")
)
LONG_NAME = "a very long $column$ name, as surveys have, that goes on and on and on"
WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 101))).add_prefix("x").rename(columns={"x0": "y"})
CASES = {
    "line": (FRAME, {"x": "x", "label": "name", "descent": {"learning_rate": 0.01, "compare": [1, "momentum"]}}),
    "curve": (FRAME, {"x": ["x", "x^2"], "validate": {"folds": 3}}),
    "levels": (FRAME, {"x": ["x", "g"]}),
    "groups": (FRAME, {"x": "g"}),
    "dates": (FRAME, {"x": "day"}),
    "huge": (FRAME.assign(x=FRAME.x + 1e14, y=FRAME.y * 1e9), {"x": "x"}),
    "long names": (
        FRAME.rename(columns={"z": LONG_NAME}),
        {"x": [LONG_NAME, "x", "h"], "label": "name", "names": {"y": LONG_NAME}},
    ),
    "crossed": (FRAME, {"x": ["g", "h", "g:h", "x"], "label": "name"}),
    "dense": (make_sample_frame(20_000), {"x": "x"}),
    "wide": (WIDE, {"x": list(WIDE.columns[1:])}),
}


@pytest.mark.parametrize("case", CASES)
def test_no_text_is_clipped_and_no_names_overlap(case):
    frame, options = CASES[case]
    figures = fit(frame, y="y", **options).figures
    assert {"fit", "diagnostics", "descent"} <= figures.keys()
    for name, figure in figures.items():
        figure.canvas.draw()
        for axes in figure.axes:
            ticks = [*axes.get_xticklabels(), *axes.get_yticklabels()]
            texts: list[Text] = [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts, *ticks]
            boxes = {
                text.get_text() + str(index): text.get_window_extent()
                for index, text in enumerate(texts)
                if text.get_text()
            }
            assert axes.get_xlabel()
            for text, box in boxes.items():
                assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), (name, text)
            for first, second in combinations(boxes, 2):
                assert not boxes[first].overlaps(boxes[second]), (name, first, second)


@use_plot_style()
def test_reused_figure_keeps_no_previous_state():
    def render_pngs(case):
        frame, options = CASES[case]
        result = fit(frame, y="y", **options)
        return [
            picture.render_png()
            for _, picture in draw_regression_figures(
                make_regression_plots(result._analysis, result.details),
                result._display_names,
                FigureFactory(reuse=True),
            )
        ]

    after_others = {case: render_pngs(case) for case in ("dense", "dates", "huge", "line")}
    for case in ("dates", "huge", "line"):
        canvas._get_cached_figure.cache_clear()
        assert render_pngs(case) == after_others[case], case


def get_visible_texts(figure):
    figure.canvas.draw()
    return {text.get_text() for text in figure.findobj(Text) if text.get_visible()}


def test_each_figure_has_expected_labels():
    named = {"names": {"x": "rainfall", "y": "crop"}, "units": {"x": "mm"}, "y": "y", "label": "name"}
    line = fit(FRAME, x="x", **named, descent={"learning_rate": 0.01, "compare": ["newton"]}, validate={"folds": 3})
    several = fit(FRAME, x=["x", "z", "g"], **named).figures
    expected = [
        (line.figures["fit"], {"rainfall (mm)", "crop", "rows", "OLS", "descent", "95% confidence", "2", "8"}),
        (line.figures["fit"], {line.details.influential[0].label}),
        (line.figures["diagnostics"], {"Shape and spread", "Normality", "Influence", "fitted crop", "leverage"}),
        (line.figures["descent"], {"Cost", "step", "intercept", "slope", "columns as given", "minimum"}),
        (line.figures["descent_compared"], {"1. fixed steps, rate 0.01", "2. Newton's method, standardised"}),
        (line.figures["validation"], {f"New rows: RMSE {line.details.validation.test_rmse:.3g}", "actual crop"}),
        (several["coefficients"], {"1 SD of rainfall", "1 SD of z", "g[b]", "g[c]"}),
        (several["added_variables"], {"rainfall", "z", "crop, adjusted"}),
        (several["fit"], {"rainfall (mm)", "crop, adjusted"}),
        (several["robustness"], {"as reported", "without the other predictors", "difference in crop"}),
        (fit(FRAME, formula="y ~ x * g + z").figures["fit"], {"x", "g: a", "g: b", "g: c"}),
    ]
    for figure, texts in expected:
        assert texts <= get_visible_texts(figure)


def test_the_fit_figure_draws_the_rows_and_their_line():
    result = fit(FRAME, x="x", y="y")
    lines = [line.get_xydata() for line in result.figures["fit"].axes[0].lines]
    assert any(np.array_equal(points, FRAME[["x", "y"]]) for points in lines)
    intercept, slope = result.coefficients.estimate
    assert any(len(xy) > 99 and np.allclose(xy[:, 1], intercept + slope * xy[:, 0], rtol=1e-12) for xy in lines)


@use_plot_style()
@pytest.mark.parametrize("case", ["line", "curve", "long names"])
def test_every_text_is_visible_in_saved_png(case):
    frame, options = CASES[case]
    result = fit(frame, y="y", **options)
    for _, picture in draw_regression_figures(
        make_regression_plots(result._analysis, result.details), result._display_names, FigureFactory(reuse=True)
    ):
        pixels = np.asarray(Image.open(io.BytesIO(picture.render_png())).convert("L"))[::-1]
        axes = picture.figure.axes[0]
        texts = [axes.xaxis.label, *axes.get_xticklabels(), *axes.get_yticklabels()]
        texts += [text for legend in picture.figure.legends for text in legend.get_texts()]
        assert len(texts) > 4
        for text in texts:
            left, bottom, right, top = np.round(text.get_window_extent().extents).astype(int)
            assert (pixels[bottom:top, left:right] < 128).mean() > 0.03, (picture.caption.name, text)


def test_the_focus_is_among_the_coefficients_drawn_however_many_dummies_there_are():
    frame = make_sample_frame(400).assign(level=np.arange(400) % 50, y=lambda f: 100 * f.level + 0.01 * f.x + f.z)
    assert "1 SD of x" in get_visible_texts(fit(frame, formula="y ~ x + C(level)").figures["coefficients"])


def test_labels_do_not_overlap_the_line_and_predictions_are_drawn():
    for seed in range(5):
        result = fit(make_sample_frame(seed=seed), label=["g", "site"], x="x", y="y", predict=[{"x": 12}])
        result.figures["fit"].canvas.draw()
        axes = result.figures["fit"].axes[0]
        (line,) = (line for line in axes.lines if line.get_linewidth() == 2.2)
        on_line = axes.transData.transform(line.get_xydata())
        assert axes.texts and not any(text.get_window_extent().count_contains(on_line) for text in axes.texts)
        assert any(line.get_xydata().tolist() == [[12, result.predictions.prediction[0]]] for line in axes.lines)


@pytest.mark.parametrize("terms", [["x"], ["x", "g"]])
def test_an_outlier_outside_the_sample_is_drawn(monkeypatch, terms):
    monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 5000)
    frame = make_sample_frame(60_000)
    frame.loc[1:8, "y"] = 500.0 + np.arange(8)
    axes = fit(frame, x=terms, y="y").figures["fit"].axes[0]
    assert set(frame.y[1:9]) <= {y for line in axes.lines for y in line.get_ydata()}


@use_plot_style()
def test_png_has_high_resolution_and_vector_output_is_reproducible():
    result = fit(FRAME, x="x", y="y")
    for _, picture in draw_regression_figures(
        make_regression_plots(result._analysis, result.details), result._display_names, FigureFactory(reuse=True)
    ):
        assert Image.open(io.BytesIO(picture.render_png())).width >= 1600
    for file_format, magic_bytes in (("svg", b"<?xml"), ("pdf", b"%PDF")):
        assert picture.render_vector(file_format).startswith(magic_bytes) and picture.render_vector(
            file_format
        ) == picture.render_vector(file_format)


@use_plot_style()
@pytest.mark.parametrize("case", ["line", "dates", "long names"])
def test_fast_ticks_match_matplotlib_positions(case):
    frame, options = CASES[case]
    result = fit(frame, y="y", **options)

    def render_grayscale(reuse):
        rendered = draw_regression_figures(
            make_regression_plots(result._analysis, result.details), result._display_names, FigureFactory(reuse)
        )
        return [np.asarray(Image.open(io.BytesIO(picture.render_png())).convert("L")) for _, picture in rendered]

    for fast_pixels, standard_pixels in zip(render_grayscale(True), render_grayscale(False), strict=True):
        for one, other in ((fast_pixels, standard_pixels), (standard_pixels, fast_pixels)):
            assert not ((one < 100) & ~ndimage.binary_dilation(other < 220, iterations=3)).any()
