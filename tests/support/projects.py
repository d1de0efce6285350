import io
import json
import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pandas as pd
import yaml

from fitline.cli.main import main
from support.build_server import BuildServer
from support.paths import ROOT

LINE = "x,z,y\n1,3,2.1\n2,1,3.9\n3,4,6.2\n4,1,7.8\n5,9,10.1\n6,2,12.2\n7,6,13.7\n"
SIMPLE = {"datasets": {"d": {"path": "d.csv"}}, "regressions": {"r": {"dataset": "d", "x": "x", "y": "y"}}}
REPORTING = {"report", "manifest", "publish", "check"}
COMMAND_TIMEOUT = 240  # seconds
DEFAULT_ENVIRONMENT = frozendict(NO_PROXY="127.0.0.1")
BUILD_SERVER = BuildServer({**os.environ, **DEFAULT_ENVIRONMENT})


def list_regression_jobs(regression, first="design"):
    """Return the jobs of `regression`, from the rule `first` to the last."""
    rules = ["design", "ols", "descent", "crosscheck", "interpret", "plot"]
    return {f"{rule}/{regression}" for rule in rules[rules.index(first) :]}


class Project:
    """A project directory, built through the real command or the real Snakemake.

    Builds are forked from `BUILD_SERVER`. They start a new interpreter instead if `cold_start` is true, if
    `environment` was changed, or if options for `subprocess.Popen` are given. `start` and `call` always do.
    """

    def __init__(self, directory, cold_start=False):
        self.cold_start = cold_start
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.results = self.directory / "results"
        self.environment = dict(DEFAULT_ENVIRONMENT)

    def write(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True) if isinstance(content, dict) else content
        path.write_text(text, "utf-8")
        return self

    def configure(self, **sections):
        """Write the config of the simple project, with `sections` replaced."""
        if not (self.directory / "d.csv").exists():
            self.write("d.csv", LINE)
        return self.write("config.yaml", SIMPLE | sections)

    def set_startup_code(self, code):
        """Run `code` in every Python process of a build, to inject a fault."""
        self.write("site/sitecustomize.py", code)
        self.environment["PYTHONPATH"] = os.pathsep.join([str(self.directory / "site"), str(ROOT / "src")])

    def clear_startup_code(self):
        del self.environment["PYTHONPATH"]

    def start(self, *command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "encoding": "utf-8"}
        environment = os.environ | self.environment
        return subprocess.Popen(list(map(str, command)), cwd=self.directory, env=environment, **pipes, **options)

    def call(self, *command, expect=0, **options):
        with self.start(*command, **options) as process:
            output = process.communicate(timeout=COMMAND_TIMEOUT)[0]
        return check_exit(process.returncode, output, expect)

    def run_module(self, module, *arguments, expect=0, **options):
        if self.cold_start or options or self.environment != DEFAULT_ENVIRONMENT:
            return self.call(sys.executable, "-m", module, *arguments, expect=expect, **options)
        return check_exit(*BUILD_SERVER.run_module(module, arguments, self.directory, COMMAND_TIMEOUT), expect)

    def run_fitline(self, *arguments, **options):
        return self.run_module("fitline", *arguments, **options)

    def call_main(self, *arguments, expect=0):
        """Return the output of a command that starts no Snakemake, such as `check`, run in this process."""
        with chdir(self.directory), redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            exit_code = main(arguments)
        return check_exit(exit_code, output.getvalue(), expect)

    def run(self, *arguments, **options):
        return self.run_fitline("run", ".", *arguments, **options)

    def run_snakemake(self, *arguments, **options):
        return self.run_module("snakemake", "--snakefile", ROOT / "Snakefile", *arguments, **options)

    @property
    def report(self):
        return (self.results / "report.md").read_text("utf-8")

    def read_model_json(self, name):
        return json.loads((self.results / "regressions" / name / "model.json").read_bytes())

    def read_table(self, name, file="coefficients"):
        return pd.read_csv(self.results / "regressions" / name / f"{file}.csv")

    def read_result_files(self):
        return {str(p.relative_to(self.results)): p.read_bytes() for p in self.results.rglob("*") if p.is_file()}

    def get_job_timestamps(self):
        """Return the change time of each job log, by job name."""
        logs = self.directory / ".fitline/logs"
        return {str(path.relative_to(logs).with_suffix("")): path.stat().st_ctime_ns for path in logs.rglob("*.log")}

    def run_and_list_jobs(self, *arguments, **options):
        before = self.get_job_timestamps()
        self.run(*arguments, **options)
        return {job for job, stamp in self.get_job_timestamps().items() if before.get(job) != stamp}

    def take_snapshot(self):
        """Return the content and modification time of every file outside .snakemake."""
        paths = [path for path in self.directory.rglob("*") if ".snakemake" not in path.parts]
        return {str(path): (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def check_exit(exit_code, output, expected_exit_code):
    """Return `output`, after asserting that the command exited as expected and without a traceback."""
    assert exit_code == expected_exit_code, output
    assert "Traceback" not in output, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_differing_files(first, second):
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))
