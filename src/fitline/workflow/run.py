"""The state of one Snakemake invocation, from loading the config to the exit code. No result depends on a hook."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from fitline.config.load import load_config
from fitline.errors import ConfigError, describe_os_error
from fitline.exit_codes import ExitCode
from fitline.results.layout import BUILD_DIRECTORY, BUILT_PAGES_DIRECTORY, RESULTS_DIRECTORY, TOP_LEVEL_FILES
from fitline.workflow import build_directory
from fitline.workflow.console import Console
from fitline.workflow.snakemake_adapter import WorkflowAdapter
from fitline.workflow.steps.publishing import BuildError, check_results_replaceable, run_check
from fitline.workflow.worker_pool import get_shared_pool
lazy from fitline.workflow.module_config import restore_module_config

_OUTCOME_FILE = BUILD_DIRECTORY / "report/outcome.pickle"
# These are environment variables so that they also reach a job that runs in its own process.
CONFIG_FILE_VARIABLE = "FITLINE_CONFIG"
NO_REPORT_VARIABLE = "FITLINE_NO_REPORT_FOLLOWS"
_GC_THRESHOLD = 100_000  # The DAG consists of many small objects, of which few become garbage.


class Run:
    """The config, console, lock and exit code of one Snakemake invocation."""

    current: ClassVar[Run | None] = None

    @classmethod
    def get_or_create(cls, workflow: WorkflowAdapter, config: Mapping[str, Any]) -> Run:
        """Return the run of `workflow`. Snakemake parses a module's Snakefile again for each `use rule`."""
        if cls.current is None or cls.current.workflow != workflow:
            cls.current = cls(workflow, config)
        return cls.current

    def __init__(self, workflow: WorkflowAdapter, config: Mapping[str, Any]) -> None:
        self.workflow = workflow
        self.is_module = workflow.is_loading_module
        self.console = Console()
        self.failure_code: ExitCode | None = None
        self.start_time: float | None = None  # None unless this process holds the build directory's lock.
        self.is_prepared = False
        if workflow.is_main_process and not (self.is_module or workflow.is_dry_run or workflow.is_verbose):
            self.console.install_log_filters()
        with self.exit_on_error():
            self.config_files, overrides = self._get_config_sources(config)
            self.config = load_config(self.config_files, overrides)
            if workflow.is_main_process:
                check_results_replaceable({name: BUILT_PAGES_DIRECTORY / name for name in TOP_LEVEL_FILES})

    def _get_config_sources(self, config: Mapping[str, Any]) -> tuple[list[Path], Mapping[str, Any]]:
        """Return the config files and the overrides. Snakemake's `config` is parsed as YAML 1.1, so it is not used."""
        if self.is_module and config:
            return [], restore_module_config(config, self.workflow)
        if self.is_module:
            return [Path("config.yaml")], {}
        default_file = Path(os.environ.get(CONFIG_FILE_VARIABLE, "config.yaml"))
        return self.workflow.command_line_config_files or [default_file], self.workflow.config_overrides

    @contextmanager
    def exit_on_error(self) -> Iterator[None]:
        """Turn an error that occurs before the first job into a message and an exit code."""
        try:
            yield
        except BlockingIOError:
            self.stop("another run is building this project. Wait for it to finish, or stop it.", ExitCode.BUSY)
        except ConfigError as error:
            self.stop(self.config.format_error(error) if error.config_path else error.message, ExitCode.CONFIG_ERROR)
        except OSError as error:
            self.stop(describe_os_error(error, Path.cwd()), ExitCode.FAILED)

    def stop(self, message: str, code: ExitCode) -> NoReturn:
        """Print `message` and exit the process with `code`."""
        self.console.print_failure(f"fitline: {message}")
        sys.exit(code)

    def prepare(self) -> None:
        """Validate the options and lock the build directory, once.

        Input functions call this, because the kind of invocation is known only once the DAG is being built.
        """
        if self.is_prepared:
            return
        self.is_prepared = True
        workflow = self.workflow
        if workflow.has_module_prefix:
            self.stop(
                "as a module, fitline takes no `prefix`: its results are always in results/.", ExitCode.CONFIG_ERROR
            )
        workflow.prioritize_fitline_rules()
        if not workflow.is_main_process:
            return
        workflow.disable_checksums()
        if workflow.is_listing:
            self.console.show_listing()
            return
        if option := workflow.find_unsafe_option():
            self.stop(
                f"{option} could leave results that do not match the config. Run without it.", ExitCode.CONFIG_ERROR
            )
        if workflow.is_dry_run:
            if build_directory.has_future_mtimes():
                self.console.print_lines("Built files are dated in the future, so a real run redoes every job.")
            return
        with self.exit_on_error():
            self.lock = build_directory.acquire_lock()
            self.start_time = os.fstat(self.lock.fileno()).st_mtime  # By the file system's clock.
            build_directory.resolve_clock_skew(self.start_time)
            build_directory.discard_unfinished()
            build_directory.remove_obsolete_files(self.config.project)
        if workflow.is_dag_truncated or any(BUILD_DIRECTORY.name in Path(target).parts for target in workflow.targets):
            os.environ[NO_REPORT_VARIABLE] = "true"
        if not self.is_module:
            self._configure_process()
            self._warn_if_partial()

    def _warn_if_partial(self) -> None:
        """Warn that results may be stale if the command line selects only part of the workflow."""
        workflow = self.workflow
        if workflow.is_dag_truncated or workflow.is_batched or (workflow.targets and "all" not in workflow.targets):
            self.console.is_whole_build = False
            self.console.print_lines(
                f"Only part of the workflow was requested, so the rest of {self.results_directory}/ may be stale."
            )

    def _configure_process(self) -> None:
        """Tune garbage collection, logging and local scheduling for a build, and install the SIGINT handler."""
        # Snakemake's objects live as long as the process, so the garbage collector need not traverse them.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        gc.enable()
        logging.raiseExceptions = False  # Logging to a full disk would print a traceback for each record.
        if self.workflow.is_local:
            self.workflow.disable_job_rate_limit()  # It only protects a cluster's queue.
            self.workflow.apply_job_limit_to_cores()
        signal.signal(signal.SIGINT, self._handle_interrupt)

    def _handle_interrupt(self, *_: object) -> NoReturn:
        """Handle SIGINT: record the interruption, stop any local workers and raise `KeyboardInterrupt`."""
        self.report_failure(BuildError(ExitCode.INTERRUPTED, "Interrupted. Run again to resume."))
        if self.workflow.is_local:
            get_shared_pool().stop()
        else:
            # A second Ctrl-C would abort the cancellation of the cluster's jobs.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    def report_failure(self, error: BuildError) -> BuildError:
        """Print `error` and record its exit code, unless an earlier failure was reported. Return `error`."""
        if self.failure_code is None:
            self.failure_code = error.code
            self.console.print_failure(*error.lines)
        return error

    @property
    def results_directory(self) -> Path:
        """The absolute path of results/, since Snakemake's working directory may not be the user's."""
        return RESULTS_DIRECTORY.absolute()

    def get_exit_code(self, succeeded: bool) -> ExitCode:
        """Return fitline's exit code, given whether Snakemake `succeeded`, and print any unreported failure.

        Snakemake itself has only the codes 0 and 1, and runs the rule `check` only if that is among the targets.
        """
        if self.failure_code is None and self._has_new_outcome():
            try:
                run_check(
                    outcome=_OUTCOME_FILE,
                    format_error=self.config.format_error,
                    results_directory=self.results_directory,
                )
            except BuildError as error:
                if succeeded:
                    self.report_failure(error)
                self.failure_code = error.code
        if self.failure_code:
            return self.failure_code
        return ExitCode.SUCCESS if succeeded else ExitCode.FAILED

    def _has_new_outcome(self) -> bool:
        """Return whether the rule `report` wrote its outcome file during this run."""
        if self.start_time is None:
            return False
        return _OUTCOME_FILE.exists() and _OUTCOME_FILE.stat().st_mtime >= self.start_time

    def exit_if_failed(self, succeeded: bool) -> None:
        """Exit the process with the code from `get_exit_code`, unless that is 0."""
        if code := self.get_exit_code(succeeded):
            sys.exit(code)
