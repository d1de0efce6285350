"""Parse the command line, and turn errors into a message and an exit code."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fitline.errors import ConfigError, FitlineError, describe_os_error, escape_unprintable
from fitline.exit_codes import ExitCode
from fitline.version import VERSION

# Lazy imports: each subcommand loads only the libraries that it needs, and --help loads none.
lazy from fitline.cli.check import check_project
lazy from fitline.cli.init import init_project
lazy from fitline.cli.run import run_project
lazy from fitline.cli.verify import verify_project
lazy from fitline.cli.watch import watch_project

_EXIT_CODE_HELP = """exit codes:
  0    done; optional datasets may have been skipped
  1    a regression, dataset or cross-check failed, or verify found a difference
  2    an error in the config or the command
  3    another run is building the project
  130  interrupted"""


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fitline",
        description="A table and a few lines of YAML in, a checked regression report out.",
        epilog=_EXIT_CODE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fitline {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_subcommand(name: str, summary: str) -> argparse.ArgumentParser:
        """Add and return a subparser that takes --version and the project directory."""
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.add_argument("--version", action="version", version=f"fitline {VERSION}")
        subparser.add_argument(
            "project_directory", metavar="DIR", nargs="?", default=".", type=Path, help="the project (default: .)"
        )
        return subparser

    init_parser = add_subcommand("init", "write a starter project, or one for your own file")
    init_parser.add_argument("--data", metavar="FILE", type=Path, help="your table")
    init_parser.add_argument("--y", metavar="COLUMN", help="the column to explain")
    add_subcommand("check", "list the columns, and find what a run would find wrong, without writing results")
    run_parser = add_subcommand("run", "build DIR/results from DIR/config.yaml")
    run_parser.set_defaults(project_directory=None)
    run_parser.add_argument(
        "--watch", action="store_true", help="build again whenever the config or a data file changes"
    )
    run_parser.epilog = "Further arguments go to Snakemake, such as --cores 4, -n, --forceall, or -p to list the jobs."
    add_subcommand("verify", "rebuild in a temporary directory, and report what differs from DIR/results")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `fitline` command with `arguments` (default: sys.argv), and return the exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    snakemake_arguments: list[str] = []
    if arguments[:1] == ["run"] and not {"-h", "--help", "--version"} & set(arguments):
        # Split manually, or argparse would parse the 4 of `run --cores 4` as the directory.
        watch_flags = [argument for argument in arguments if argument == "--watch"]
        arguments = [argument for argument in arguments if argument not in watch_flags]
        has_directory = len(arguments) > 1 and not arguments[1].startswith("-")
        split_index = 2 if has_directory else 1
        snakemake_arguments = arguments[split_index:]
        arguments = arguments[:split_index] + watch_flags
    options = _build_parser().parse_args(arguments)
    try:
        return _run_subcommand(options, snakemake_arguments)
    except FitlineError as error:
        print(escape_unprintable(f"fitline: {error}"), file=sys.stderr)
        return ExitCode.CONFIG_ERROR if isinstance(error, ConfigError) else ExitCode.FAILED
    except OSError as error:
        print(f"fitline: {describe_os_error(error, options.project_directory or Path())}", file=sys.stderr)
        return ExitCode.FAILED
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED


def _run_subcommand(options: argparse.Namespace, snakemake_arguments: list[str]) -> int:
    """Run the subcommand that `options` selects, and return its exit code."""
    if options.command == "init":
        return init_project(options.project_directory, options.data, options.y)
    if options.command == "check":
        return check_project(options.project_directory)
    if options.command == "verify":
        return verify_project(options.project_directory)
    if options.watch:
        watch_project(options.project_directory, snakemake_arguments)
    return run_project(options.project_directory, snakemake_arguments)
