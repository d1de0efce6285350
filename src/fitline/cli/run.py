"""`fitline run`: run Snakemake with the bundled workflow on the user's project."""

import gc
import io
import os
import re
from contextlib import redirect_stderr
from pathlib import Path

from fitline.bundle import SNAKEFILE
from fitline.errors import ConfigError
from fitline.exit_codes import ExitCode
from fitline.parallel import get_usable_core_count
from fitline.workflow.snakemake_adapter import CommandLine
from fitline.workflow.worker_pool import get_shared_pool, has_pending_jobs
lazy from fitline.config.load import load_config
lazy from fitline.workflow.run import CONFIG_FILE_VARIABLE, Run

_CORES_OPTION = re.compile(r"-[cj]|--(cores|jobs)")


def run_project(project_directory: Path | None, snakemake_arguments: list[str]) -> int:
    """Build the project and return the exit code. `project_directory` defaults to `--directory`, and then to `.`."""
    sets_cores = any(map(_CORES_OPTION.match, snakemake_arguments))
    if get_usable_core_count() > 1 and has_pending_jobs(project_directory or Path()) and not sets_cores:
        get_shared_pool()  # The libraries are imported on one core while Snakemake is imported on another.
    command_line = parse_command_line(snakemake_arguments)
    return build_project(command_line, project_directory or command_line.directory or Path())


def build_project(command_line: CommandLine, project_directory: Path) -> int:
    """Execute the parsed Snakemake `command_line` for the project, and return fitline's exit code."""
    default_config_file = project_directory / "config.yaml"
    if command_line.config_files:
        # Validate first: Snakemake's loader also reads these files, and would execute Python embedded in them.
        load_config(command_line.config_files)
    elif not default_config_file.is_file():
        raise ConfigError(f"there is no {default_config_file}. `fitline init {project_directory}` writes one.")
    os.environ[CONFIG_FILE_VARIABLE] = str(project_directory.resolve() / "config.yaml")
    succeeded = command_line.execute(command_line.directory or project_directory)
    if Run.current:
        return Run.current.get_exit_code(succeeded)
    return ExitCode.SUCCESS if succeeded else ExitCode.FAILED


def parse_command_line(snakemake_arguments: list[str]) -> CommandLine:
    """Parse `snakemake_arguments`, with the bundled Snakefile and profiles."""
    gc.disable()  # Imports create no garbage, and collections take a tenth of their time.
    # Snakemake imports NumPy but computes nothing, and idle BLAS threads would spin on the other cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    profiles = Path(SNAKEFILE).with_name("profiles")
    for index in range(len(snakemake_arguments)):
        if snakemake_arguments[index : index + 2] == ["--profile", "slurm"] and not Path("slurm/config.yaml").is_file():
            snakemake_arguments[index + 1] = str(profiles / "slurm")
    parser_output = io.StringIO()
    try:
        with redirect_stderr(parser_output):
            return CommandLine.parse(
                ["--snakefile", SNAKEFILE, "--workflow-profile", str(profiles / "default"), *snakemake_arguments]
            )
    except SystemExit as exit_request:
        if not exit_request.code:
            raise
        raise ConfigError(parser_output.getvalue().strip().rpartition("\n")[2]) from None
