"""Digests of fitline's code and library versions, on which results depend besides the config and the data."""

import ast
import hashlib
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fitline.version import VERSION

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARIES = (
    *("numpy", "scipy", "statsmodels", "scikit-learn", "pandas", "polars", "python-calamine"),
    *("chardet", "pyreadstat", "lxml", "arro3-io", "matplotlib", "pillow", "pydantic", "pyyaml", "snakemake"),
    *("markdown-it-py", "mdit-py-plugins", "latex2mathml", "xlrd", "python-docx"),
)
_BLANK_LINE = re.compile(rb"\n\r?\n")


@cache
def get_software_versions() -> dict[str, dict[str, str]]:
    """Return the versions of fitline and its libraries, as recorded in provenance.json."""
    libraries = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    return {
        "fitline": {"version": VERSION, "code_sha256": _compute_digest(_read_source_files().values())},
        "libraries": libraries,
    }


@cache
def compute_fingerprint(step_module: str) -> str:
    """Return a digest of the library versions, of `step_module` and of the modules that it imports transitively."""
    visited: set[str] = set()
    pending = {step_module}
    while pending:
        visited |= pending
        pending = {imported for module in pending for imported in _find_imported_modules(module)} - visited
    code_digest = _compute_digest(_read_module_sources()[module] for module in sorted(visited))
    return _compute_digest([f"{code_digest} {get_software_versions()['libraries']}".encode()])


@cache
def _read_source_files() -> dict[Path, bytes]:
    """Return the content of each .py and .css file of fitline, by path."""
    paths = sorted(path for path in _PACKAGE_DIRECTORY.rglob("*") if path.suffix in (".py", ".css"))
    return {path: path.read_bytes() for path in paths}


@cache
def _read_module_sources() -> dict[str, bytes]:
    """Return the source of each fitline module except the top-level package, by dotted name."""
    modules = {}
    for path, source in _read_source_files().items():
        if path.suffix == ".py":
            parts = path.parts[len(_PACKAGE_DIRECTORY.parent.parts) :]
            modules[".".join(parts).removesuffix(".py").removesuffix(".__init__")] = source
    del modules["fitline"]  # It imports the Python API, which would make every step depend on every module.
    return modules


@cache
def _find_imported_modules(module: str) -> set[str]:
    """Return the names of the fitline modules that `module` imports directly, including lazy imports."""
    tree = _parse_through_last_import(_read_module_sources()[module])
    return {name for node in ast.walk(tree) for name in _get_imported_names(node) if name in _read_module_sources()}


def _parse_through_last_import(source: bytes) -> ast.Module:
    """Parse `source` up to the first blank line after its last import, or entirely if that prefix is invalid.

    The prefix is usually small. Parsing every module entirely would add 0.4 s to each run.
    """
    if blank_line := _BLANK_LINE.search(source, max(source.rfind(b"import"), 0)):
        with suppress(SyntaxError):  # The prefix ends inside a statement.
            return ast.parse(source[: blank_line.end()])
    return ast.parse(source)


def _get_imported_names(node: ast.AST) -> list[str]:
    """Return the dotted names that the import statement `node` may refer to, or [] for any other node."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=str(origin), names=names):
            return [origin, *(f"{origin}.{alias.name}" for alias in names)]
    return []


def _compute_digest(contents: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated `contents`."""
    return hashlib.sha256(b"".join(contents)).hexdigest()
