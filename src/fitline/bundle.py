"""The path of the installed Snakefile."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# An editable install holds only a frozen copy of the workflow, so the checkout's is used where there is one.
SNAKEFILE = str(
    (_PACKAGE_DIRECTORY / "bundled" if (_PACKAGE_DIRECTORY / "bundled").is_dir() else _PACKAGE_DIRECTORY.parents[1])
    / "Snakefile"
)
