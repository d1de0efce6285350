"""Terminal output: progress and fitline's messages. Snakemake's job listing goes only to its log file."""

import atexit
import logging
import shutil
import sys
import threading
import time
from enum import Enum, auto
from functools import partial

from snakemake_interface_logger_plugins.common import LogEvent

from fitline.errors import escape_unprintable, truncate_text
from fitline.results.layout import RESULTS_DIRECTORY
from fitline.workflow.snakemake_adapter import get_logger

_SECONDS_BETWEEN_LINES = 3.0  # Applies where stderr is not a terminal.
_ERASE_LINE = "\r\x1b[K"


class RunMode(Enum):
    """Whether Snakemake executes jobs or only prints information, as under `--summary`."""

    UNKNOWN = auto()
    BUILD = auto()
    LISTING = auto()


def _is_warning_about_result(record: logging.LogRecord) -> bool:
    """Return whether `record` is a warning that has no `event` and names a file in results/.

    `--report` warns of missing metadata for each file that `publish` copied, since it is not a declared output.
    """
    is_plain_warning = record.levelno == logging.WARNING and getattr(record, "event", None) is None
    return is_plain_warning and f"{RESULTS_DIRECTORY}/" in record.getMessage()


class Console:
    """Writes progress and messages to stderr, and filters Snakemake's log records."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.job_count = 0
        self.completed_job_count = 0
        self.last_progress_time = time.monotonic()
        self.is_terminal = False
        self.is_muted = False
        self.mode = RunMode.UNKNOWN
        self.buffered_records: list[tuple[logging.Handler, logging.LogRecord]] = []
        self.is_quiet = True  # Until a record passes Snakemake's `--quiet` filter.
        self.has_jobs = False
        self.has_errors = False
        self.is_whole_build = True

    def install_log_filters(self) -> None:
        """During a build, let only Snakemake's warnings and errors reach the terminal. A listing is shown in full."""
        self.is_terminal = sys.stderr.isatty()
        logger = get_logger()
        # The logger sees every record, and a handler only those that --quiet leaves.
        logger.addFilter(self._observe_record)
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                handler.addFilter(partial(self._filter_record, handler))
        # Snakemake calls no hook after a listing, or when there is nothing to do.
        atexit.register(self._print_final_status)

    def _observe_record(self, record: logging.LogRecord) -> bool:
        """Update `mode`, `has_jobs` and `has_errors` from a log record. Always return True, to keep the record."""
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED:
            self.mode = RunMode.BUILD
        elif event == LogEvent.RUN_INFO:
            self.has_jobs = True
        if record.levelno >= logging.ERROR:
            self.has_errors = True
        return True

    def _filter_record(self, handler: logging.Handler, record: logging.LogRecord) -> bool:
        """Return whether `handler` should print `record`.

        A record below the warning level is buffered while the mode is unknown. In a build, it only updates the
        progress.
        """
        self.is_quiet = False
        if self.mode is RunMode.LISTING:
            return not _is_warning_about_result(record)
        if record.levelno >= logging.WARNING:
            return not self.is_muted
        if self.mode is RunMode.UNKNOWN:
            self.buffered_records.append((handler, record))
        elif getattr(record, "event", None) == LogEvent.PROGRESS:
            self.completed_job_count = getattr(record, "done", 0)
            self.job_count = getattr(record, "total", 0)
            self.show_progress("")
        return False

    def show_listing(self) -> None:
        """Switch to listing mode, in which Snakemake's messages are shown, and print the buffered records."""
        self.mode = RunMode.LISTING
        for handler, record in self.buffered_records:
            handler.handle(record)

    def _print_final_status(self) -> None:
        """At exit, print the buffered records of a listing, or "Nothing to be done" after a build without jobs."""
        if self.is_muted or self.has_errors or self.is_quiet:
            return
        if self.mode is RunMode.UNKNOWN:
            self.show_listing()
        elif self.mode is RunMode.BUILD and not self.has_jobs:
            self.print_lines(f"Nothing to be done{': the results are up to date' if self.is_whole_build else ''}.")

    def show_progress(self, activity: str) -> None:
        """Print the job counter and `activity`: overwriting the line on a terminal, otherwise at a limited rate."""
        line = (
            f"[{self.completed_job_count}/{self.job_count}] {activity or 'jobs done'}" if self.job_count else activity
        )
        with self.lock:
            if self.is_terminal:
                sys.stderr.write(
                    _ERASE_LINE + truncate_text(escape_unprintable(line), shutil.get_terminal_size().columns - 1)
                )
            elif time.monotonic() - self.last_progress_time > _SECONDS_BETWEEN_LINES:
                self.last_progress_time = time.monotonic()
                sys.stderr.write(escape_unprintable(line) + "\n")
            sys.stderr.flush()

    def print_lines(self, *lines: str) -> None:
        """Print `lines` to stderr with unprintable characters escaped, after erasing any progress line."""
        with self.lock:
            if self.is_terminal:
                sys.stderr.write(_ERASE_LINE)
            sys.stderr.write("".join(escape_unprintable(line) + "\n" for line in lines))

    def print_failure(self, *lines: str) -> None:
        """Print why the run ends, and suppress Snakemake's own error messages."""
        self.is_muted = True
        self.print_lines(*lines)
