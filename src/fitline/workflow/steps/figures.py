"""The steps that render figures and LaTeX tables: of a regression, summary, ranking, comparison or landscape.

Imports are lazy, so that a worker loads only the libraries of the steps that it runs.
"""

from collections.abc import Iterable
from pathlib import Path

from fitline.config.landscape import LandscapeConfig
from fitline.config.summary import SummaryOptions
from fitline.errors import DataError, format_list
from fitline.reporting.figures.canvas import Caption, CaptionedFigure, FigureFactory, use_plot_style
from fitline.results.csv_files import write_csv
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord
from fitline.results.tables import build_comparison_table, build_frame_from_dicts, build_ranking_table
from fitline.workflow.serialization import (
    UpstreamError,
    load_json,
    load_record,
    require_success,
    save_json,
    save_record,
)
from fitline.workflow.steps.datasets import load_table
lazy from fitline.analysis.analysis import Analysis
lazy from fitline.analysis.landscape import explore_landscape
lazy from fitline.analysis.model_comparison import compare_models
lazy from fitline.analysis.plots.regression_plots import make_regression_plots
lazy from fitline.analysis.ranking import rank_models
lazy from fitline.analysis.summaries import describe_sample
lazy from fitline.models.estimation.gradient_descent import DescentResults
lazy from fitline.models.fit import RegressionResult
lazy from fitline.reporting.figures.descent import draw_landscape_figure
lazy from fitline.reporting.figures.gallery import draw_regression_figures
lazy from fitline.reporting.figures.terms import draw_comparison_figure, draw_ranking_figure
lazy from fitline.reporting.renderers.latex import to_latex
lazy from fitline.reporting.sections.comparison import make_regression_table
lazy from fitline.reporting.sections.sample import make_sample_frame, make_sample_table
lazy from fitline.reporting.sections.tables import make_coefficient_table
lazy from fitline.verification.crosscheck import CrossCheck
lazy from fitline.workflow.steps.analysis import PlotInputs
lazy from fitline.workflow.steps.fitting import load_design

_CANVASES = FigureFactory(reuse=True)
_CAPTIONS_FILE = "captions.pickle"


def run_plot(
    *,
    table: Path,
    design: Path,
    fit: Path,
    descents: Path,
    crosscheck: Path,
    record: Path,
    plot_inputs: Path,
    figures: Path,
    latex: Path,
    names: dict[str, str],
    units: dict[str, str],
    formats: list[str],
) -> None:
    """Write a regression's figures to the directory `figures`, and its LaTeX coefficient table to `latex`."""
    regression_record = load_json(RegressionRecord, record)
    loaded_inputs = load_record(PlotInputs, plot_inputs)
    display_names = DisplayNames(names, units)
    fits = (
        load_record(RegressionResult, fit),
        load_record(DescentResults, descents),
        load_record(CrossCheck, crosscheck),
    )
    analysis = Analysis(load_design(table, design), *fits, loaded_inputs.validated, loaded_inputs.simulation)
    latex.write_text(to_latex(make_coefficient_table(regression_record, display_names)), "utf-8")
    with use_plot_style():
        _save_figures(
            draw_regression_figures(make_regression_plots(analysis, regression_record), display_names, _CANVASES),
            figures,
            formats,
        )


def run_summarise(
    *,
    cleaned_table: Path,
    sample: Path,
    table: Path,
    latex: Path,
    spec: SummaryOptions,
    names: dict[str, str],
    units: dict[str, str],
) -> None:
    """Compute a summary's descriptive statistics, and write JSON to `sample`, CSV to `table` and LaTeX to `latex`."""
    sample_summary = describe_sample(spec, load_table(cleaned_table))
    display_names = DisplayNames(names, units)
    save_json(sample_summary, sample)
    write_csv(make_sample_frame(sample_summary, display_names), table)
    latex.write_text(to_latex(make_sample_table(sample_summary, display_names)), "utf-8")


def run_rank(
    *,
    cleaned_table: Path,
    records: list[Path],
    designs: list[Path],
    ranking: Path,
    table: Path,
    figures: Path,
    names: dict[str, str],
    units: dict[str, str],
    formats: list[str],
) -> None:
    """Rank the regressions of an `each_x`, and write JSON to `ranking`, CSV to `table`, and the figure.

    A failed regression is omitted. If all failed, raise the first `UpstreamError`.
    """
    records_by_name = {}
    failures = []
    for path in records:
        try:
            records_by_name[path.parent.name] = load_json(RegressionRecord, path)
        except UpstreamError as error:
            failures.append(error)
    if not records_by_name:
        raise failures[0]
    design_paths = {path.parent.name: path for path in designs}
    ranked = rank_models(records_by_name, len(records), lambda name: load_design(cleaned_table, design_paths[name]))
    save_json(ranked, ranking)
    write_csv(build_ranking_table(ranked), table)
    with use_plot_style():
        _save_figures(
            [("ranking", draw_ranking_figure(ranked, DisplayNames(names, units), _CANVASES))], figures, formats
        )


def run_compare(
    *,
    records: list[Path],
    fits: list[Path],
    comparison: Path,
    coefficients: Path,
    latex: Path,
    figures: Path,
    datasets: dict[str, str],
    names: dict[str, str],
    keep: list[str] | None,
    stars: bool,
    formats: list[str],
) -> None:
    """Compare regressions, and write the comparison as JSON, CSV, LaTeX and a figure.

    `datasets` maps each regression to its dataset, in the order of `records` and `fits`. Raise `DataError` if a
    regression failed its cross-check.
    """
    records_by_name = {name: load_json(RegressionRecord, path) for name, path in zip(datasets, records, strict=True)}
    if unverified_names := [name for name, record in records_by_name.items() if not record.check.passed]:
        raise DataError(f"the cross-check failed for {format_list(unverified_names)}.")
    display_names = DisplayNames(names, {})
    fit_paths = dict(zip(datasets, fits, strict=True))
    save_json(
        compare_models(records_by_name, datasets, lambda name: load_record(RegressionResult, fit_paths[name])),
        comparison,
    )
    write_csv(build_comparison_table(records_by_name), coefficients)
    latex.write_text(to_latex(make_regression_table(records_by_name, display_names, keep, stars)), "utf-8")
    with use_plot_style():
        picture = draw_comparison_figure(records_by_name, display_names, _CANVASES)
        _save_figures([("comparison", picture)] if picture else [], figures, formats)


def run_landscape(*, exploration: Path, runs: Path, figures: Path, spec: LandscapeConfig, formats: list[str]) -> None:
    """Run the optimizers on the function in `spec`, and write JSON to `exploration`, CSV to `runs`, and the figure."""
    explored, graph = explore_landscape(spec)
    save_json(explored, exploration)
    write_csv(build_frame_from_dicts(map(vars, explored.runs)), runs)
    with use_plot_style():
        _save_figures([("landscape", draw_landscape_figure(explored, graph, _CANVASES))], figures, formats)


def _save_figures(section_figures: Iterable[tuple[str, CaptionedFigure]], directory: Path, formats: list[str]) -> None:
    """Write each figure in all `formats`, and the captions by report section. Call this within `style()`."""
    captions: dict[str, list[Caption]] = {}
    for section, picture in section_figures:
        for extension in formats:
            (directory / f"{picture.caption.name}.{extension}").write_bytes(
                picture.render_png() if extension == "png" else picture.render_vector(extension)
            )
        captions.setdefault(section, []).append(picture.caption)
    save_record(captions, directory / _CAPTIONS_FILE)


def load_captions(directory: Path) -> dict[str, list[Caption]]:
    """Return the captions of the figures in `directory`, by report section."""
    return load_record(dict, require_success(directory) / _CAPTIONS_FILE)
