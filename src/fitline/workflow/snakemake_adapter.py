"""The only module that uses members of Snakemake that its manual does not cover.

Each docstring names the members that are used and what would break without them. Check them against Snakemake's
source before raising its upper bound in pyproject.toml.
"""

import argparse
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

lazy from snakemake import cli
lazy from snakemake.exceptions import WorkflowError
lazy from snakemake.logging import logger

from fitline.results.layout import BUILD_DIRECTORY

_REQUIRED_FILE_FLAGS = frozenset({"update", "ancient", "directory", "touch"})


@dataclass(frozen=True)
class CommandLine:
    """A parsed Snakemake command line."""

    _parser: argparse.ArgumentParser
    _namespace: argparse.Namespace

    @classmethod
    def parse(cls, arguments: list[str]) -> Self:
        """Parse Snakemake's `arguments` with `cli.parse_args`. Without it, `fitline run` could not forward options.

        Snakemake's documented API takes settings objects, and reads no profile.
        """
        return cls(*cli.parse_args(arguments))

    @property
    def directory(self) -> Path | None:
        """`--directory`, from the namespace's `directory`. Without it, that option could not select the project."""
        return Path(self._namespace.directory) if self._namespace.directory else None

    @property
    def config_files(self) -> list[Path]:
        """`--configfile`, from the namespace's `configfile`. Without it, those files would not be validated first."""
        return [Path(file) for file in self._namespace.configfile or []]

    def parse_config_overrides(self) -> dict[str, Any]:
        """Return `--config`, from `cli.parse_config`. Without it, `--watch` would miss a data file that is set so."""
        return cli.parse_config(self._namespace.config)

    def execute(self, working_directory: Path) -> bool:
        """Run Snakemake in this process, in `working_directory`, and return whether it succeeded.

        Calls `cli.args_to_api`. In a subprocess, Snakemake could not use the workers that are already running.
        """
        self._namespace.directory = working_directory.absolute()
        return cli.args_to_api(self._namespace, self._parser)


def preload_snakemake() -> None:
    """Import `snakemake.workflow`, which `cli` defers. Without this, each build of `--watch` would import it again."""
    import_module("snakemake.workflow")


def get_logger() -> logging.Logger:
    """Return `snakemake.logging.logger`. Without it, the console could not replace the job listing with progress.

    The console filters its handlers, and reads the `LogEvent` attributes that logger plugins receive.
    """
    return logger


@dataclass(frozen=True)
class WorkflowAdapter:
    """A typed view of a Snakefile's `workflow` global."""

    _workflow: Any

    # The kind of invocation.

    @property
    def is_main_process(self) -> bool:
        """Reads `is_main_process`. Without it, a cluster job would take the lock and write settings files."""
        return self._workflow.is_main_process

    @property
    def is_loading_module(self) -> bool:
        """Whether the Snakefile being parsed is a `module` of another workflow.

        Reads `modifier_stack`. Without it, fitline would take over the console and the config of that workflow.
        """
        return len(self._workflow.modifier_stack) > 1

    @property
    def is_listing(self) -> bool:
        """Whether no job will be scheduled, as under `--summary` or `--report`. Valid once the DAG is being built.

        Reads `execution_settings`. Without it, a listing would take the lock and write settings files.
        """
        return self._workflow.execution_settings is None

    @property
    def is_dry_run(self) -> bool:
        """Reads `output_settings.dryrun` and `dryrun`. Without them, a dry run would write settings files.

        The first is set from the start. The second also covers `--executor dryrun`, once the DAG is being built.
        """
        return self._workflow.output_settings.dryrun or self._workflow.dryrun

    @property
    def is_touch_run(self) -> bool:
        """Reads `touch`. Without it, `--touch` would mark stale results as up to date."""
        return self._workflow.touch

    @property
    def is_local(self) -> bool:
        """Whether jobs run on this host, not on a cluster.

        Reads `local_exec`. Without it, Ctrl-C would not stop the workers, or would leave cluster jobs running.
        """
        return self._workflow.local_exec

    @property
    def is_verbose(self) -> bool:
        """Reads `output_settings`. Without it, `-p` and `--verbose` would not list the jobs."""
        settings = self._workflow.output_settings
        return settings.verbose or settings.printshellcmds

    # The config.

    @property
    def command_line_config_files(self) -> list[Path]:
        """Reads `config_settings.configfiles`.

        Without it, `--configfile` would be read as YAML 1.1, in which `1e-4` is a string and `no` is false.
        """
        return list(map(Path, self._workflow.config_settings.configfiles))

    @property
    def config_overrides(self) -> Mapping[str, Any]:
        """Reads `config_settings.config`. Without it, `--config` would be ignored."""
        return self._workflow.config_settings.config

    @property
    def all_config_files(self) -> list[Path]:
        """The files of `configfile:` directives and of `--configfile`, in increasing precedence.

        Reads `configfiles`, which lists the command line's first. Without it, a module's `config:` would keep its
        YAML 1.1 values.
        """
        command_line_files = self.command_line_config_files
        return [*map(Path, self._workflow.configfiles[len(command_line_files) :]), *command_line_files]

    @property
    def root_config(self) -> Mapping[str, Any]:
        """The `config` global of the main Snakefile.

        Reads `modifier_stack[0].globals`. Without it, a module's `config:` could not be located in the config files.
        """
        return self._workflow.modifier_stack[0].globals["config"]

    # The selection of jobs.

    @property
    def targets(self) -> Collection[str]:
        """Reads `dag_settings.targets`. Without it, a failed target in the build directory would give exit code 0."""
        return self._workflow.dag_settings.targets

    @property
    def is_dag_truncated(self) -> bool:
        """Whether `--until` or `--omit-from` was given.

        Reads `dag_settings`. Without it, a failure under those options would give exit code 0.
        """
        settings = self._workflow.dag_settings
        return bool(settings.until or settings.omit_from)

    @property
    def is_batched(self) -> bool:
        """Reads `dag_settings.batch`. Without it, `--batch` would not warn that results may be stale."""
        return bool(self._workflow.dag_settings.batch)

    def find_unsafe_option(self) -> str | None:
        """Return a given option under which a job could be skipped while its dependents run, or a result be deleted.

        Reads `dag_settings`, `workflow_settings` and `storage_settings`. Without them, such a run would give exit
        code 0 with stale results.
        """
        dag_settings = self._workflow.dag_settings
        storage_settings = self._workflow.storage_settings
        rule_names = {rule.name for rule in self._fitline_rules}
        options = {
            "--allowed-rules": dag_settings.allowed_rules and not rule_names <= set(dag_settings.allowed_rules),
            "--consider-ancient": rule_names & self._workflow.workflow_settings.consider_ancient.keys(),
            "--trust-io-cache": dag_settings.trust_io_cache,
            "--all-temp": storage_settings.all_temp,
            "--omit-flags": _REQUIRED_FILE_FLAGS.intersection(storage_settings.omit_flags),
        }
        return next((option for option, is_given in options.items() if is_given), None)

    def disable_checksums(self) -> None:
        """Make a newer input rerun its job even if its checksum is unchanged.

        Sets `dag.max_checksum_file_size`. Snakemake also records the checksums of a failed job, so without it a job
        that failed before its body ran would count as done. The equivalent option cannot be set by a module.
        """
        self._workflow.dag.max_checksum_file_size = 0

    # The rules. These are valid once every Snakefile is parsed.

    @cached_property
    def _fitline_rules(self) -> list[Any]:
        """Reads `rules` and `Rule.log`. Without them, fitline's rules could not be told from the user's."""
        return [rule for rule in self._workflow.rules if any(f"{BUILD_DIRECTORY}/logs/" in log for log in rule.log)]

    @cached_property
    def _user_rules(self) -> list[Any]:
        return [rule for rule in self._workflow.rules if rule not in self._fitline_rules]

    @property
    def has_module_prefix(self) -> bool:
        """Whether fitline is a module with a `prefix`, which would move the rules' files but not the published ones.

        Reads `Rule.log`.
        """
        return any(not rule.log[0].startswith(BUILD_DIRECTORY.name) for rule in self._fitline_rules)

    def is_user_rule_output(self, path: str) -> bool:
        """Return whether a rule that is not fitline's can create `path`.

        Calls `Rule.is_producer`. Without it, a user's rule could not create a dataset's file.
        """
        return any(rule.is_producer(path) for rule in self._user_rules)

    def prioritize_fitline_rules(self) -> None:
        """Give each fitline rule precedence over each user rule, by calling `ruleorder` with each `Rule.name`.

        Without it, a user's rule for `results/{name}.txt` would make `results/regressions/r/statsmodels.txt`
        ambiguous.
        """
        for fitline_rule in self._fitline_rules:
            for user_rule in self._user_rules:
                self._workflow.ruleorder(fitline_rule.name, user_rule.name)

    # Scheduling.

    @property
    def is_limited_to_one_core(self) -> bool:
        """Reads `nodes`, and the documented `cores`. Without it, the fork server would use a second core on `-j 1`."""
        try:
            return 1 in (self._workflow.nodes, self._workflow.cores)
        except WorkflowError:  # `--cores` was not given.
            return False

    def apply_job_limit_to_cores(self) -> None:
        """Make `-j` limit the cores of a local run.

        Reads `nodes` and calls `register_resource`. Snakemake treats `-j` as `--cores` only if that is unset, so
        without them `-j 1` would be overridden by the default profile's `cores: all`.
        """
        if job_limit := self._workflow.nodes:
            self._workflow.register_resource("_cores", min(self._workflow.cores, job_limit))
            self._workflow.register_resource("_nodes", None)

    def disable_job_rate_limit(self) -> None:
        """Sets `scheduling_settings.max_jobs_per_timespan`, whose option has no value for "unlimited".

        Without it, the rate limiter's timer would delay the end of each build by a second.
        """
        self._workflow.scheduling_settings.max_jobs_per_timespan = None
