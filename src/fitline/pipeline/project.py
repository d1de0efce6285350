"""All stages of a project in one process, without figures or result files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fitline.analysis.landscape import explore_landscape
from fitline.analysis.model_comparison import compare_models
from fitline.analysis.ranking import rank_models
from fitline.analysis.summaries import describe_sample
from fitline.config.load import LoadedConfig
from fitline.data.clean import check_config_columns_exist
from fitline.data.profile import profile_table
from fitline.data.read import read_dataset
from fitline.data.sources.files import find_matching_files
from fitline.data.store import Store
from fitline.data.table import Table
from fitline.errors import FileUnavailableError, FitlineError, prefix_config_path
from fitline.pipeline.datasets import download_files, prepare_table
from fitline.pipeline.interpretation import InterpretedRegression
from fitline.pipeline.regression import run_regression
from fitline.reporting.compose import compose_report
from fitline.reporting.contents import MissingOutput, ReportContents, StepOutput
from fitline.reporting.document import Block
from fitline.results.dataset import DatasetProfile
from fitline.results.layout import RESULTS_DIRECTORY, reject_result_file_as_input
from fitline.results.regression import RegressionRecord

_NOT_RUN = MissingOutput("", failed=False)


class ProjectRun:
    """Runs the stages of a project. Call the methods in the order of their definition.

    A stage that fails appends to `errors`, and the stages that depend on it are skipped.
    """

    def __init__(self, config: LoadedConfig, cache_directory: Path) -> None:
        self.config = config
        self.project = config.project
        self.cache_directory = cache_directory
        self.tables: dict[str, Table] = {}
        self.results: dict[str, InterpretedRegression] = {}
        self.contents = ReportContents(config.project, {}, {}, {}, {}, {}, {})
        self.errors: list[FitlineError] = []
        self.unavailable: list[FitlineError] = []  # errors of optional datasets that could not be fetched

    @contextmanager
    def collect_errors(self, *config_path: str) -> Iterator[None]:
        """Catch a FitlineError, prefix it with `config_path`, and append it to `errors`."""
        try:
            with prefix_config_path(*config_path):
                yield
        except FitlineError as error:
            self.errors.append(error)

    def read_datasets(self) -> Iterator[tuple[str, Table, DatasetProfile]]:
        """Yield each dataset as soon as it is prepared."""
        for name in self.project.sort_datasets_topologically():
            self.contents.datasets[name] = _NOT_RUN
            dataset = self.project.datasets[name]
            if not self.tables.keys() >= set(dataset.source_datasets.values()):
                continue
            try:
                with prefix_config_path("datasets", name):
                    table = self.tables[name] = self._read_dataset(name)
                    check_config_columns_exist(table, dataset, "names", "units")
            except FitlineError as error:
                is_tolerated = dataset.optional and isinstance(error, FileUnavailableError)
                (self.unavailable if is_tolerated else self.errors).append(error)
                continue
            table_profile = profile_table(table, table.columns)
            self.contents.datasets[name] = StepOutput(table_profile, "")
            yield name, table, table_profile

    def _read_dataset(self, name: str) -> Table:
        """Download, read and prepare the dataset `name`."""
        dataset = self.project.datasets[name]
        directory = self.config.project_directory
        store_directory = self.cache_directory / name
        store_directory.mkdir()
        store = Store(store_directory)
        parts = []
        if not dataset.parent:
            for file in find_matching_files(dataset.path, directory) if dataset.path else []:
                reject_result_file_as_input(file.path, file.name, directory / RESULTS_DIRECTORY)
            downloads = download_files(dataset, directory, self.project.mirrors)
            parts = [read_dataset(dataset, directory, store, downloads)[0]]
        return prepare_table(parts, dataset.read_options, store, self.tables, dataset.parent)

    def fit_regressions(self) -> Iterator[tuple[str, RegressionRecord]]:
        """Yield the record of each regression as soon as it is fitted."""
        for name, spec in self.project.expanded_regressions.items():
            self.contents.regressions[name] = _NOT_RUN
            if not {spec.dataset, *spec.auxiliary_datasets.values()} <= self.tables.keys():
                continue
            with self.collect_errors("regressions", self.project.regression_config_keys[name]):
                simulation = self.project.datasets[spec.dataset].true_model
                self.results[name] = run_regression(spec, self.tables[spec.dataset], self.tables, simulation)
                self.contents.regressions[name] = StepOutput(self.results[name].record, "")
                yield name, self.results[name].record

    def run_studies(self) -> None:
        """Compute the summaries, rankings, comparisons and landscapes, and store them in `contents`."""
        contents = self.contents
        for name, summary in self.project.summaries.items():
            contents.summaries[name] = _NOT_RUN
            if summary.dataset in self.tables:
                with self.collect_errors("summaries", name):
                    contents.summaries[name] = StepOutput(describe_sample(summary, self.tables[summary.dataset]), "")
        for name, members in self.project.rankings.items():
            contents.rankings[name] = _NOT_RUN
            if records := self._get_records(members):
                ranking = rank_models(records, len(members), lambda member: self.results[member].analysis.design)
                contents.rankings[name] = StepOutput(ranking, "")
        for name, comparison in self.project.comparisons.items():
            contents.comparisons[name] = _NOT_RUN
            records = self._get_records(comparison.regressions)
            if len(records) == len(comparison.regressions):
                datasets = {member: self.project.expanded_regressions[member].dataset for member in records}
                with self.collect_errors("comparisons", name):
                    compared = compare_models(records, datasets, lambda member: self.results[member].analysis.fit)
                    contents.comparisons[name] = StepOutput(compared, "")
        for name, landscape in self.project.landscapes.items():
            contents.landscapes[name] = _NOT_RUN
            with self.collect_errors("landscapes", name):
                contents.landscapes[name] = StepOutput(explore_landscape(landscape)[0], "")

    def _get_records(self, names: list[str]) -> dict[str, RegressionRecord]:
        """Return the records of the regressions in `names` that were fitted successfully."""
        return {name: self.results[name].record for name in names if name in self.results}

    def compose_report(self) -> list[Block]:
        """Return the report's blocks. Only this stage looks up the names in `keep` and in notes."""
        return list(compose_report(self.contents))
