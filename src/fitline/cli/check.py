"""`fitline check`: report the errors that a run would raise, without drawing figures or writing results."""

import tempfile
from contextlib import chdir
from pathlib import Path

from fitline.config.load import load_config
from fitline.data.table import Table, format_column_value
from fitline.errors import ConfigError, escape_unprintable
from fitline.exit_codes import ExitCode
from fitline.parallel import configure_parallelism, get_usable_core_count
from fitline.pipeline.project import ProjectRun
from fitline.reporting.sections.dataset import describe_column
from fitline.reporting.text.numbers import format_data_value, format_number
from fitline.results.dataset import ColumnDtype, DatasetProfile
from fitline.results.layout import BUILT_PAGES_DIRECTORY, TOP_LEVEL_FILES
from fitline.workflow.steps.publishing import check_results_replaceable

_MAX_NAME_WIDTH = 40  # Column names are padded to at most this many characters.


def check_project(project_directory: Path) -> int:
    """Read the datasets and fit the regressions, print the columns and any errors, and return the exit code."""
    config = load_config([project_directory / "config.yaml"])
    with (
        tempfile.TemporaryDirectory(prefix="fitline-") as cache_directory,
        configure_parallelism(get_usable_core_count()),
    ):
        run = ProjectRun(config, Path(cache_directory))
        for name, table, table_profile in run.read_datasets():
            _print_dataset_profile(name, table, table_profile)
        for error in run.unavailable:
            print(f"Optional, and passed over: {escape_unprintable(config.format_error(error))}\n")
        for name, record in run.fit_regressions():
            print(f"Regression {name}: {record.n:,} rows, {len(record.coefficients):,} coefficients")
        run.run_studies()
    if not run.errors:
        with run.collect_errors():
            run.compose_report()
    with run.collect_errors(), chdir(project_directory):
        check_results_replaceable({name: BUILT_PAGES_DIRECTORY / name for name in TOP_LEVEL_FILES})
    for message in dict.fromkeys(map(config.format_error, run.errors)):
        print(f"fitline: {escape_unprintable(message)}")
    if run.errors:
        return ExitCode.CONFIG_ERROR if any(isinstance(error, ConfigError) for error in run.errors) else ExitCode.FAILED
    print("The config fits the data.")
    return ExitCode.SUCCESS


def _print_dataset_profile(name: str, table: Table, table_profile: DatasetProfile) -> None:
    """Print each column's dtype, range and missing values, and then the dataset's notes."""
    print(f"Dataset {name}: {table.row_count:,} rows")
    name_width = min(max(len(column.name) for column in table.columns), _MAX_NAME_WIDTH)
    for column, column_profile in zip(table.columns, table_profile.columns, strict=True):
        dtype, missing_text, *_ = describe_column(column_profile)
        details = [dtype]
        if column_profile.low is not None and column_profile.high is not None:
            details.append(
                " to ".join(_format_range_bound(end, column.dtype) for end in (column_profile.low, column_profile.high))
            )
        if column_profile.gaps:
            details.append(f"{missing_text} missing")
        description = f"not usable: {column.problem}" if column.problem else ", ".join(details)
        print(escape_unprintable(f"  {column.name:{name_width}}  {description}"))
    for note in [*table.notes, *table.alerts, *table.console_notes]:
        print(escape_unprintable(f"  {note}"))
    print()


def _format_range_bound(value: float, dtype: ColumnDtype) -> str:
    """Format a column's minimum or maximum as a date, an exact integer or a rounded number."""
    if dtype == "date":
        return format_column_value(value, dtype)
    return format_data_value(value) if value.is_integer() else format_number(value)
