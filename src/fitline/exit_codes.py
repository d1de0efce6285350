"""The exit codes of the `fitline` command, as documented in docs/command.md."""

from enum import IntEnum


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILED = 1
    CONFIG_ERROR = 2
    BUSY = 3
    INTERRUPTED = 130
