"""The registry of a regression's figures. To add a figure, write a drawing function and list it in FIGURES."""

from collections.abc import Callable, Iterator

from fitline.reporting.figures.canvas import CaptionedFigure, FigureFactory
from fitline.reporting.figures.checks import draw_diagnostics_figure, draw_validation_figure
from fitline.reporting.figures.descent import draw_compared_descents_figure, draw_descent_figure
from fitline.reporting.figures.effects import draw_event_study_figure, draw_group_effects_figure, draw_robustness_figure
from fitline.reporting.figures.fit import draw_fit_figure
from fitline.reporting.figures.terms import draw_added_variable_figure, draw_coefficient_figure, draw_penalty_figure
from fitline.results.naming import DisplayNames
from fitline.results.plots import RegressionPlots

# Drawing functions by figure group, the key by which a section requests images. None means "not applicable".
FIGURES: frozendict[str, list[Callable[[RegressionPlots, DisplayNames, FigureFactory], CaptionedFigure | None]]] = (
    frozendict(
        {
            "fit": [draw_fit_figure],
            "event": [draw_event_study_figure],
            "groups": [draw_group_effects_figure],
            "penalty": [draw_penalty_figure],
            "robustness": [draw_robustness_figure],
            "coefficients": [draw_coefficient_figure, draw_added_variable_figure],
            "validation": [draw_validation_figure],
            "assumptions": [draw_diagnostics_figure],
            "descent": [draw_descent_figure],
            "compared descents": [draw_compared_descents_figure],
        }
    )
)


def draw_regression_figures(
    plots: RegressionPlots, display_names: DisplayNames, figure_factory: FigureFactory
) -> Iterator[tuple[str, CaptionedFigure]]:
    """Yield (figure group, figure) for each figure that applies to the regression.

    Iterate within `use_plot_style()`.
    """
    for figure_group, draw_functions in FIGURES.items():
        for draw_figure in draw_functions:
            if figure := draw_figure(plots, display_names, figure_factory):
                yield figure_group, figure
