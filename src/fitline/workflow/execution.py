"""Call a step function, in a worker or a cluster job, and convert any exception to a `Failure`."""

import os
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import validate_call
lazy from threadpoolctl import threadpool_limits

from fitline.errors import (
    ConfigError,
    ConfigPath,
    FileChangedError,
    FileUnavailableError,
    FitlineError,
    describe_os_error,
)
from fitline.parallel import configure_parallelism
from fitline.results.layout import BUILD_DIRECTORY
from fitline.workflow.serialization import Failure, FailureCause, UpstreamError
from fitline.workflow.steps import STEP_MODULES


@dataclass(frozen=True)
class StepCall:
    """A request to run one step, which can be sent to a worker process."""

    step: str
    arguments: dict[str, Any]
    working_directory: Path
    log_path: Path
    threads: int
    config_path: ConfigPath  # The config entry that the job belongs to.
    is_optional: bool  # Whether that entry is a dataset with `optional: true`.


def get_step_function(step: str) -> Callable[..., Any]:
    """Return the function `run_STEP` for the rule name `step`, with argument validation."""
    return add_argument_validation(getattr(import_module(STEP_MODULES[step]), f"run_{step}"))


@cache
def add_argument_validation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that its arguments are converted to the annotated paths and config models."""
    return validate_call(function)


def execute_step(call: StepCall, report_progress: Callable[[str], None]) -> Failure | None:
    """Run the step and write its log file. Return None on success, or the `Failure` that it raised."""
    start_time = time.monotonic()
    log_lines = []
    failure = None
    os.chdir(call.working_directory)
    with warnings.catch_warnings(record=True) as caught_warnings, configure_parallelism(call.threads, report_progress):
        try:
            get_step_function(call.step)(**call.arguments)
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # a panic in Polars is not an Exception
            failure = convert_to_failure(error, call.log_path, call.config_path, call.is_optional)
            if not isinstance(error, FitlineError | UpstreamError | OSError):
                log_lines.append(traceback.format_exc())
    log_lines += [f"{warning.category.__name__}: {warning.message}" for warning in caught_warnings]
    log_lines.append(f"{failure.message if failure else 'Done.'} It took {time.monotonic() - start_time:.3f} s.")
    with suppress(OSError):
        call.log_path.write_text("\n".join(log_lines) + "\n", "utf-8")
    return failure


def convert_to_failure(
    error: BaseException, log_path: Path, config_path: ConfigPath = (), is_optional: bool = False
) -> Failure:
    """Classify `error` as a `Failure`, prefixing the error's own config path with `config_path`.

    An unavailable source counts as not run if `is_optional`. The message of an unexpected error refers to `log_path`.
    """
    config_path = (*config_path, *getattr(error, "config_path", ()))
    match error:
        case UpstreamError():
            return error.failure
        case ConfigError():
            return Failure(FailureCause.CONFIG_ERROR, error.message, config_path)
        case FileUnavailableError() if is_optional:
            return Failure(FailureCause.NOT_RUN, error.message, config_path)
        case FileUnavailableError() | FileChangedError():
            return Failure(FailureCause.UNAVAILABLE, error.message, config_path)
        case FitlineError():
            return Failure(FailureCause.ERROR, error.message, config_path)
        case OSError():
            return Failure(FailureCause.UNAVAILABLE, describe_os_error(error, BUILD_DIRECTORY), config_path)
        case MemoryError():
            return Failure(FailureCause.ERROR, "there was not enough memory.", config_path)
    message = f"internal error in fitline ({type(error).__name__}). The traceback is in {log_path}."
    return Failure(FailureCause.ERROR, message, config_path)


def execute_step_standalone(call: StepCall) -> Failure | None:
    """Run `execute_step` with thread limits, in a process that no fork server set up, such as a cluster job."""
    os.environ["POLARS_MAX_THREADS"] = str(call.threads)
    import scipy.linalg  # noqa: F401 (SciPy has its own BLAS, which must be loaded to be limited)

    with threadpool_limits(1):
        return execute_step(call, lambda _: None)
