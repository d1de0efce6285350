"""The step that collects every record and writes the report's pages."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fitline.config.project import ProjectConfig
from fitline.errors import format_config_path, format_list
from fitline.reporting.compose import compose_report
from fitline.reporting.contents import MissingOutput, ReportContents, StepOutput
from fitline.reporting.overview_files import format_provenance, make_summary_table
from fitline.reporting.renderers.html import to_html
from fitline.reporting.renderers.markdown import render_markdown_pages
from fitline.reporting.text import descent
from fitline.results.checks import ConvergenceStatus
from fitline.results.comparisons import Comparison, Ranking
from fitline.results.csv_files import write_csv
from fitline.results.dataset import DatasetProfile
from fitline.results.landscape import LandscapeRecord
from fitline.results.layout import (
    BUILD_DIRECTORY,
    RULE_OUTPUTS_BY_FILE,
    TOP_LEVEL_FILES,
    WORD_FILE,
    get_built_file_path,
)
from fitline.results.regression import RegressionRecord
from fitline.results.sample import SampleSummaryRecord
from fitline.workflow.serialization import Failure, FailureCause, UpstreamError, load_json, load_record, save_record
from fitline.workflow.steps.figures import load_captions
from fitline.workflow.steps.publishing import BuildOutcome
lazy from fitline.reporting.renderers.word import to_word

_MAX_LISTED_TERMS = 5  # Keeps a finding on one line.
_FAILURE_REASONS = frozendict(
    {
        FailureCause.CONFIG_ERROR: "a mistake in the config",
        FailureCause.UNAVAILABLE: "a file is unavailable",
        FailureCause.NOT_RUN: "the optional dataset is unavailable",
        FailureCause.ERROR: "the data could not be read or analyzed",
    }
)


def run_report(
    *,
    datasets: list[Path],
    summaries: list[Path],
    regressions: list[Path],
    rankings: list[Path],
    comparisons: list[Path],
    landscapes: list[Path],
    pages: Path,
    outcome: Path,
    project: ProjectConfig,
    software: dict[str, Any],
) -> None:
    """Write the report's pages to `pages`, and the build's files, findings and failures to `outcome`.

    Each input path is the record of one config entry. The entry's figures and tables are in the same directory.
    """
    files: dict[str, Path] = {}
    failures: dict[tuple[str, str], Failure] = {}

    def load_section[T](
        section: str, paths: list[Path], load: Callable[[Path], StepOutput[T]]
    ) -> dict[str, StepOutput[T] | MissingOutput]:
        """Load the records of a config section by name, and add their result files and failures to the totals."""
        entries: dict[str, StepOutput[T] | MissingOutput] = {}
        for path in paths:
            name = path.parent.name
            try:
                entries[name] = load(path)
                files.update(_find_result_files(section, path.parent))
            except UpstreamError as error:
                failures[section, name] = error.failure
                entries[name] = MissingOutput(
                    _format_failure_reason(error.failure), error.failure.cause is not FailureCause.NOT_RUN
                )
        return entries

    contents = ReportContents(
        project,
        load_section("datasets", datasets, _load_dataset),
        load_section("regressions", regressions, _load_regression),
        load_section("rankings", rankings, partial(_load_study, Ranking)),
        load_section("comparisons", comparisons, partial(_load_study, Comparison)),
        load_section("landscapes", landscapes, partial(_load_study, LandscapeRecord)),
        load_section("summaries", summaries, _load_summary),
    )
    files |= _write_pages(contents, files, pages)
    (pages / "provenance.json").write_text(format_provenance(contents, software), "utf-8")
    for name, origin in project.regression_config_keys.items():
        record = contents.get_record(name)
        if record and not record.check.passed:
            failures["regressions", name] = Failure(
                FailureCause.ERROR, descent.format_verification_result(record), ("regressions", origin)
            )
    files |= {name: pages / name for name in TOP_LEVEL_FILES}
    built_paths = {name: str(path) for name, path in files.items()}
    save_record(
        BuildOutcome(built_paths, list(project.expanded_regressions), list(_format_findings(contents)), failures),
        outcome,
    )


def _format_failure_reason(failure: Failure) -> str:
    """Return what a page says of `failure`. The error message is omitted, since it can quote values and paths."""
    location = format_config_path(failure.config_path)
    return f"{location}: {_FAILURE_REASONS[failure.cause]}. The console output has the error message."


def _load_dataset(profile_path: Path) -> StepOutput[DatasetProfile]:
    """Load a dataset's profile, with the results directory of its cleaned CSV file if one was written."""
    has_csv = (profile_path.parent / "tables" / f"{profile_path.parent.name}.clean.csv").exists()
    return StepOutput(load_record(DatasetProfile, profile_path), "datasets" if has_csv else "")


def _load_summary(path: Path) -> StepOutput[SampleSummaryRecord]:
    """Load the JSON record of an entry of `summaries`, with its results directory."""
    return StepOutput(load_json(SampleSummaryRecord, path), str(path.parent.relative_to(BUILD_DIRECTORY)))


def _load_study[T](record_type: type[T], path: Path) -> StepOutput[T]:
    """Load the JSON record at `path`, with its results directory and the captions of its figures."""
    return StepOutput(
        load_json(record_type, path),
        str(path.parent.relative_to(BUILD_DIRECTORY)),
        load_captions(path.parent / "figures"),
    )


def _load_regression(record_path: Path) -> StepOutput[RegressionRecord]:
    """Load a regression's record, with its captions and statsmodels' text summary."""
    return replace(
        _load_study(RegressionRecord, record_path),
        statsmodels_summary=record_path.with_name("statsmodels.txt").read_text("utf-8"),
    )


def _find_result_files(section: str, directory: Path) -> dict[str, Path]:
    """Return the publishable files in the build `directory` of one entry of `section`, by name in results/."""
    if section == "datasets":
        return {f"datasets/{path.name}": path for path in sorted((directory / "tables").glob("*.csv"))}
    candidates = {
        f"{section}/{directory.name}/{file}": get_built_file_path(file, directory / subdirectory)
        for file, subdirectory in RULE_OUTPUTS_BY_FILE[section].items()
    }
    return {result_name: path for result_name, path in candidates.items() if path.exists()}


def _write_pages(contents: ReportContents, files: Mapping[str, Path], directory: Path) -> dict[str, Path]:
    """Write the report as Markdown, HTML and optionally Word, and summary.csv, to `directory`.

    `files` locates the figures to embed. Return the paths of the Markdown and Word files, by name in results/.
    """
    blocks = list(compose_report(contents))
    page_paths = {}
    for name, text in render_markdown_pages(blocks):
        page_paths[name] = directory / name
        page_paths[name].parent.mkdir(parents=True, exist_ok=True)
        page_paths[name].write_text(text, "utf-8")
    with (directory / "report.html").open("w", encoding="utf-8") as stream:
        stream.writelines(to_html(contents.project.title, blocks, lambda name: files[name].read_bytes()))
    if "docx" in contents.project.formats:
        page_paths[WORD_FILE] = directory / WORD_FILE
        page_paths[WORD_FILE].write_bytes(
            to_word(contents.project.title, blocks, lambda name: files[name].read_bytes())
        )
    write_csv(make_summary_table(contents), directory / "summary.csv")
    return page_paths


def _format_findings(contents: ReportContents) -> Iterator[str]:
    """Yield console lines on dataset notes, unconverged descents, rank deficiency and refused predictions."""
    for name, dataset in contents.datasets.items():
        if isinstance(dataset, StepOutput):
            notes = [*dataset.result.notes, *dataset.result.alerts, *dataset.result.console_notes]
            yield from (f"{name}: {note}" for note in notes)
    for name in contents.regressions:
        if record := contents.get_record(name):
            is_expected_stop = (
                record.descent.status is ConvergenceStatus.STOPPED_SHORT
                and contents.project.expanded_regressions[name].descent.learning_rate
            )
            if record.descent.status is not ConvergenceStatus.CONVERGED and not is_expected_stop:
                yield f"{name}: descent {descent.describe_convergence(record.descent)}"
            if record.dependent_terms:
                aliased_terms = format_list(record.dependent_terms, _MAX_LISTED_TERMS)
                yield f"{name}: rank-deficient, with no coefficient for {aliased_terms}"
            if record.predictions and (refused := record.predictions.refused):
                yield f"{name}: {refused:,} of the predictions refused: the data do not determine them"
