"""Measure the wall time of a process, and the peak memory of its process tree."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from workloads import ROOT

BIN_DIRECTORY = Path(sys.executable).parent
FITLINE_COMMANDS: dict[str, list[str | Path]] = {
    "fitline run": [BIN_DIRECTORY / "fitline", "run", "."],
    "fitline by snakemake": [BIN_DIRECTORY / "snakemake", "--snakefile", ROOT / "Snakefile"],
}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float


def remove_build_outputs(directory: Path) -> None:
    for name in ("results", ".fitline", ".snakemake"):
        shutil.rmtree(directory / name, ignore_errors=True)


def measure_process(command: list[str | Path], directory: Path, with_memory: bool = False) -> Measurement:
    """Run `command` in `directory`, and return its wall time and, if `with_memory`, its peak memory.

    Memory is the summed proportional set size, which counts a shared page once. Sampling it takes CPU time from a
    program that uses every core, so timed runs omit it.
    """
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    environment["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{environment['PATH']}"
    start_time, memory_samples, exited = time.perf_counter(), [0], threading.Event()
    process = psutil.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def sample_memory() -> None:
        while with_memory and not exited.wait(0.25):
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                memory_samples.append(
                    sum(getattr(info := member.memory_full_info(), "pss", info.rss) for member in process_tree)
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    output = process.communicate()[0]
    seconds = time.perf_counter() - start_time
    exited.set()
    if process.returncode:
        sys.exit(f"{command} failed:\n{output.decode()[-2000:]}")
    return Measurement(seconds, max(memory_samples) / 1e6)


def measure_peak_megabytes(directory: Path) -> float:
    """Delete the build outputs in `directory`, and return the peak memory of a full `fitline run` in MB."""
    remove_build_outputs(directory)
    return measure_process(FITLINE_COMMANDS["fitline run"], directory, with_memory=True).megabytes
