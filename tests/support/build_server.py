"""A fork server that runs `fitline run` and `snakemake` without their import time.

Imports take most of the time of a small build. As in `fitline run --watch`, each build is a fork of a process that has
imported Snakemake and holds idle workers. It has its own arguments, working directory, output and exit code.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fitline.parallel import get_usable_core_count
from fitline.workflow.fingerprint import compute_fingerprint
from fitline.workflow.steps import STEP_MODULES
from fitline.workflow.worker_pool import get_shared_pool

PRELOADED_MODULES = ("snakemake.cli", "snakemake.workflow", "fitline.cli.run", "fitline.workflow.job_runner")


class BuildServer:
    """The client, which starts the server process on first use."""

    def __init__(self, environment):
        self.environment = environment
        self.process = None

    def run_module(self, module, arguments, directory, timeout):
        """Return the exit code and the output of `python -m module *arguments` in `directory`."""
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self.environment,
                start_new_session=True,
            )
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as output:
            request = [module, list(map(str, arguments)), str(directory), output.name]
            try:
                os.write(self.process.stdin.fileno(), json.dumps(request).encode() + b"\n")
                if not select.select([self.process.stdout], [], [], timeout)[0]:
                    raise TimeoutError(f"{module} {arguments} did not exit within {timeout} s:\n{output.read()}")
                if not (reply := self.process.stdout.readline()):
                    raise ChildProcessError("The build server exited. Its traceback is in the captured stderr.")
            except BaseException:
                self.stop()
                raise
            if int(reply) < 0:
                self.stop()  # A killed build can leave a worker in the middle of a job.
            return int(reply), output.read()

    def stop(self):
        """Kill the server's process group, which includes the workers."""
        if self.process is not None:
            with self.process, suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process = None


def serve_requests():
    """Fork once for each JSON line on stdin, and print the child's exit code."""
    pool = get_shared_pool()
    atexit.unregister(pool.stop)  # Otherwise the first build would stop the workers at its exit.
    core_count = get_usable_core_count()
    pool.prestart_workers(core_count, core_count)
    for module in PRELOADED_MODULES:
        import_module(module)
    for step in STEP_MODULES.values():
        compute_fingerprint(step)
    gc.freeze()
    for line in sys.stdin:
        if (child_id := os.fork()) == 0:
            execute_request(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]), flush=True)
        pool.prestart_workers(core_count, core_count)


def execute_request(module, arguments, directory, output_path):
    """Run `module` as the main module of this process, and exit."""
    with Path(os.devnull).open() as null_input, Path(output_path).open("a") as output:
        os.dup2(null_input.fileno(), sys.stdin.fileno())
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    os.chdir(directory)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    serve_requests()
