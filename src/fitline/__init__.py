"""A reproducible regression pipeline. In Python, start with `fitline.fit`."""

from fitline.bundle import SNAKEFILE
from fitline.errors import FitlineError
from fitline.version import VERSION as __version__

# A lazy import keeps the start-up of the command and the Snakefile fast.
lazy from fitline.api import Result, fit, summary

__all__ = ["SNAKEFILE", "FitlineError", "Result", "__version__", "fit", "summary"]
