"""A pool of reusable worker processes, so that the libraries are imported once per run, not once per job.

multiprocessing's pools would import Snakemake again in every worker, and lose all jobs when one worker dies.
"""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from fitline.results.layout import BUILD_DIRECTORY
from fitline.workflow.snakemake_adapter import WorkflowAdapter

_WORKER_ENVIRONMENT = frozendict(
    # One BLAS thread keeps sums in one order, so that results do not depend on --cores.
    OPENBLAS_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
    VECLIB_MAXIMUM_THREADS="1",
    # glibc would hand each batch's memory back to the system, and fault it in again for the next.
    MALLOC_MMAP_THRESHOLD_=str(32 << 20),
    MALLOC_TRIM_THRESHOLD_=str(96 << 20),
    # glibc would retain that much memory for each of many short-lived threads.
    MALLOC_ARENA_MAX="2",
)


class WorkerRole(Enum):
    READER = b"r"  # Reads one large table without waiting for the slow imports, then exits to free its memory.
    GENERAL = b"f"  # Runs any step, and is reused.
    PRELOADED = b"w"  # A general worker that imports every step while it waits for a job.


class WorkerDiedError(Exception):
    """A worker process exited before it sent its job's result."""


class WorkerPool:
    """Each connection is one worker, forked from the fork server, which has imported the libraries."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle_workers: dict[int, list[Connection]] = defaultdict(list)  # By Polars thread count.
        self._start_server()
        atexit.register(self.stop)

    def _start_server(self) -> None:
        """Start the fork server process, and open the control socket to it."""
        self.control_socket, child_socket = socket.socketpair()
        with child_socket:
            self.server = subprocess.Popen(
                [sys.executable, "-P", "-m", "fitline.workflow.fork_server", str(child_socket.fileno())],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, **_WORKER_ENVIRONMENT},
            )

    def stop(self) -> None:
        """Kill the fork server, which makes all its workers exit."""
        self.server.kill()
        self.server.wait()

    def prestart_workers(self, worker_count: int, thread_count: int) -> None:
        """Keep `worker_count` idle workers with every step imported. A forked build inherits their connections."""
        alive = [connection for connection in self.idle_workers[thread_count] if not connection.poll()]
        self.idle_workers[thread_count] = alive + [
            self._fork_worker(WorkerRole.PRELOADED, thread_count) for _ in range(worker_count - len(alive))
        ]

    def _fork_worker(self, role: WorkerRole, thread_count: int) -> Connection:
        """Return a connection to a new worker, restarting the fork server first if it has exited."""
        # The server never writes, so a readable socket means that it exited. A forked build cannot `waitpid` on it.
        if wait([self.control_socket], timeout=0):
            self._start_server()
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            socket.send_fds(self.control_socket, [role.value], [child_socket.fileno()])
        connection = Connection(parent_socket.detach())
        connection.send(thread_count)
        return connection

    def _acquire_worker(self, role: WorkerRole, thread_count: int) -> tuple[Connection, int]:
        """Return a connection to a worker and that worker's thread count.

        For the general role, this reuses an idle worker with at least `thread_count` threads. Otherwise it forks a
        new one.
        """
        with self.lock:
            for worker_thread_count in sorted(
                worker_thread_count
                for worker_thread_count in self.idle_workers
                if worker_thread_count >= thread_count and role is WorkerRole.GENERAL
            ):
                while self.idle_workers[worker_thread_count]:
                    connection = self.idle_workers[worker_thread_count].pop()
                    # An idle worker never writes, so a readable connection means that it exited.
                    if not connection.poll():
                        return connection, worker_thread_count
            return self._fork_worker(role, thread_count), thread_count

    def execute_request(
        self, role: WorkerRole, thread_count: int, request: object, report_progress: Callable[[str], None]
    ) -> Any:
        """Run the step call `request` in a worker, and return its `Failure` or None.

        Progress messages go to `report_progress`. Raise `WorkerDiedError` if the worker exits without a result.
        """
        try:
            connection, thread_count = self._acquire_worker(role, thread_count)
            connection.send(request)
            if role is WorkerRole.READER:
                with self.lock:
                    self.prestart_workers(1, thread_count)  # Imports the later steps while the table is read.
            while isinstance(response := connection.recv(), str):
                report_progress(response)
        except EOFError, ConnectionError:
            raise WorkerDiedError from None
        failure, is_reusable = response
        if is_reusable:
            with self.lock:
                self.idle_workers[thread_count].append(connection)
        else:
            connection.close()
        return failure


@cache
def get_shared_pool() -> WorkerPool:
    """Return this process's worker pool, starting its fork server on the first call."""
    return WorkerPool()


def prestart_fork_server(workflow: WorkflowAdapter) -> None:
    """Start importing the libraries on a spare core while Snakemake parses the rules."""
    may_build = workflow.is_main_process and not workflow.is_dry_run
    if may_build and not workflow.is_limited_to_one_core and has_pending_jobs(Path()):
        get_shared_pool()


def has_pending_jobs(project_directory: Path) -> bool:
    """Estimate whether a build has jobs to run. A false negative only delays the start of the workers."""
    try:
        return (project_directory / "config.yaml").stat().st_mtime > (
            project_directory / BUILD_DIRECTORY / "checked"
        ).stat().st_mtime
    except OSError:
        return True
