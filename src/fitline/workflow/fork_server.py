"""The fork server, which imports the libraries once and forks the workers. It has one thread, so forking is safe."""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

import psutil

from fitline.workflow.execution import execute_step
from fitline.workflow.steps import STEP_MODULES
from fitline.workflow.worker_pool import WorkerRole

# Imported one at a time, and a waiting reader is forked in between. Polars is left to the workers, since its import
# starts threads, and so is statsmodels, which imports it. The rest of what statsmodels needs is here.
_PRELOADED_MODULES = (
    *("fitline.config.regression", "fitline.config.dataset"),
    *("pandas", "scipy.linalg", "scipy.optimize", "scipy.stats", "patsy", "formulaic"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg"),
)
# pandas imports these if they are installed, and they start threads. fitline uses neither.
_BLOCKED_MODULES = ("pyarrow", "numexpr")
_MAX_IDLE_BYTES = 450_000_000  # A worker that is still larger after a job exits, to free its memory.


def serve_fork_requests(control_socket: socket.socket) -> None:
    """Preload the libraries, and fork a worker for each connection received on `control_socket`, until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    liveness_pipe = os.pipe()
    gc.disable()
    sys.modules.update(dict.fromkeys(_BLOCKED_MODULES))  # type: ignore[arg-type]  # None makes an import fail
    pending_imports = list(_PRELOADED_MODULES)
    pending_roles: dict[int, WorkerRole] = {}  # by the descriptor of the worker's connection
    while True:
        if select.select([control_socket], [], [], 0 if pending_imports else None)[0]:
            message, descriptors, *_ = socket.recv_fds(control_socket, 1, 1)
            if not descriptors:
                os._exit(0)
            pending_roles[descriptors[0]] = WorkerRole(message)
        else:
            import_module(pending_imports.pop(0))
        ready_descriptors = [
            worker_descriptor
            for worker_descriptor, role in pending_roles.items()
            if role is WorkerRole.READER or not pending_imports
        ]
        for worker_descriptor in ready_descriptors:
            role = pending_roles.pop(worker_descriptor)
            gc.freeze()
            if os.fork() == 0:
                for descriptor in [control_socket.detach(), liveness_pipe[1], *pending_roles]:
                    os.close(descriptor)
                _run_worker(Connection(worker_descriptor), role, liveness_pipe[0])
            os.close(worker_descriptor)


def _run_worker(connection: Connection, role: WorkerRole, liveness_pipe: int) -> None:
    """Execute the step calls received on `connection` and send back the results. Never returns.

    The process exits after a reader's single job, when it retains too much memory, or when `liveness_pipe` closes.
    """

    def exit_when_server_exits() -> None:
        os.read(liveness_pipe, 1)
        os._exit(1)

    for name in _BLOCKED_MODULES:
        del sys.modules[name]  # Polars would take None for the module
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=exit_when_server_exits, daemon=True).start()
    try:
        os.environ["POLARS_MAX_THREADS"] = str(connection.recv())
        import_module("polars")
        if role is WorkerRole.PRELOADED:
            _preload_steps()
        gc.freeze()
        gc.enable()
        is_reusable = True
        while is_reusable:
            failure = execute_step(connection.recv(), connection.send)
            is_reusable = role is not WorkerRole.READER and _release_memory()
            connection.send((failure, is_reusable))
    finally:
        os._exit(0)


def _preload_steps() -> None:
    """Import each step module, and resolve its lazy imports by reading its attributes."""
    for module in map(import_module, dict.fromkeys(STEP_MODULES.values())):
        for name in dir(module):
            getattr(module, name)


def _release_memory() -> bool:
    """Release free memory if the worker exceeds `_MAX_IDLE_BYTES`, and return whether it is now below that limit."""
    process = psutil.Process()
    if process.memory_info().rss >= _MAX_IDLE_BYTES:
        gc.collect()
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)
    return bool(process.memory_info().rss < _MAX_IDLE_BYTES)


if __name__ == "__main__":
    serve_fork_requests(socket.socket(fileno=int(sys.argv[1])))
