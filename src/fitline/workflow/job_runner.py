"""The interface that rule bodies use to run a step on the rule's inputs, outputs and settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitline.errors import ConfigPath, FitlineError
from fitline.exit_codes import ExitCode
from fitline.workflow import build_directory
from fitline.workflow.execution import StepCall, add_argument_validation, convert_to_failure, execute_step_standalone
from fitline.workflow.job_inputs import read_settings
from fitline.workflow.run import NO_REPORT_VARIABLE, Run
from fitline.workflow.serialization import Failure, FailureCause, UpstreamError
from fitline.workflow.steps.publishing import BuildError
from fitline.workflow.worker_pool import WorkerDiedError, WorkerRole, get_shared_pool


@dataclass(frozen=True)
class JobRunner:
    run: Run

    def run_in_worker(self, input: Any, output: Any, log: Any, threads: int, **extra_arguments: object) -> None:
        """Run the job's step in a worker. A failure replaces its outputs, so that other jobs and the report go on."""
        outputs = [Path(path) for path in output]
        with self._end_run_on_error(Path(log[0])):
            job_name, settings = read_settings(input.settings[0])
            step = job_name.partition("/")[0]
            build_directory.mark_started(job_name, outputs)
            for directory in (path for path in outputs if not path.suffix):
                directory.mkdir(exist_ok=True)
            arguments = _get_named_files(input, output) | settings | extra_arguments
            config_path, is_optional = self._get_config_location(outputs[0])
            failure = self._dispatch_call(
                StepCall(step, arguments, Path.cwd(), Path(log[0]), threads, config_path, is_optional)
            )
            if failure is None:
                build_directory.mark_succeeded(job_name)
                return
            if failure.cause is not FailureCause.NOT_RUN and (step == "report" or NO_REPORT_VARIABLE in os.environ):
                raise self._convert_to_build_error(failure)
            for path in outputs:
                failure.write_to(path, is_directory=not path.suffix)

    def run_in_process(
        self, step: Callable[..., Any], input: Any, output: Any, log: Any, **extra_arguments: object
    ) -> None:
        """Run a publishing step in Snakemake's process. A failure ends the run."""
        with self._end_run_on_error(Path(log[0])):
            lines = add_argument_validation(step)(**_get_named_files(input, output), **extra_arguments)
            if lines:
                self.run.console.print_lines(*lines)

    def _get_config_location(self, output: Path) -> tuple[ConfigPath, bool]:
        """Return the config path of the entry that `output` belongs to, and whether it is an optional dataset."""
        project = self.run.config.project
        _, section, name, *_ = output.parts
        match section:
            case "report":
                return (), False
            case "datasets":
                return (section, name), project.datasets[name].optional
            case "regressions":
                return (section, project.regression_config_keys[name]), False
            case "rankings":
                return ("regressions", name), False
        return (section, name), False

    def _dispatch_call(self, call: StepCall) -> Failure | None:
        """Run `call` in a pool worker, or in this process if it is a cluster job. Return its `Failure` or None."""
        if not self.run.workflow.is_main_process:
            return execute_step_standalone(call)
        # Several threads mean a large table, and a spare core on which the libraries can load while it is read.
        role = WorkerRole.READER if call.step == "ingest" and call.threads > 1 else WorkerRole.GENERAL
        name = call.config_path[-1] if call.config_path else call.step
        try:
            return get_shared_pool().execute_request(
                role, call.threads, call, lambda text: self.run.console.show_progress(f"{name}: {text}")
            )
        except WorkerDiedError:
            message = "its process ended without a result, perhaps for lack of memory. Run again to retry."
            return Failure(FailureCause.ERROR, message, call.config_path)

    @contextmanager
    def _end_run_on_error(self, log_path: Path) -> Iterator[None]:
        """Catch an expected error, append it to `log_path`, print it, and raise it as a `BuildError`."""
        try:
            yield
        except (BuildError, FitlineError, UpstreamError, OSError) as error:
            build_error = (
                error
                if isinstance(error, BuildError)
                else self._convert_to_build_error(convert_to_failure(error, log_path))
            )
            with suppress(OSError), log_path.open("a", encoding="utf-8") as stream:
                print(build_error, file=stream)
            raise self.run.report_failure(build_error) from None

    def _convert_to_build_error(self, failure: Failure) -> BuildError:
        """Return a `BuildError` with the exit code for `failure` and its message, located in the config file."""
        message = self.run.config.format_error(failure.error) if failure.config_path else failure.message
        return BuildError(
            ExitCode.CONFIG_ERROR if failure.cause is FailureCause.CONFIG_ERROR else ExitCode.FAILED,
            f"fitline: {message}",
        )


def _get_named_files(input: Any, output: Any) -> dict[str, Any]:
    """Return the named inputs and outputs, except the settings. Unnamed inputs only order the jobs."""
    named_files = {**input, **output}
    named_files.pop("settings", None)
    return {
        name: str(files) if isinstance(files, str) else list(map(str, files)) for name, files in named_files.items()
    }
