"""The paths of result files and of the rule outputs that build them, and the manifest of published files."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from fitline.errors import ConfigError

BUILD_DIRECTORY = Path(".fitline")
RESULTS_DIRECTORY = Path("results")
MANIFEST = RESULTS_DIRECTORY / ".files.json"  # the size of each file that fitline wrote
BUILT_PAGES_DIRECTORY = BUILD_DIRECTORY / "report/pages"
DATA_PAGE = "datasets/details.md"
WORD_FILE = "report.docx"
TOP_LEVEL_FILES = ("summary.csv", "provenance.json", "report.html", "report.md")

_FIGURES = (
    "fit",
    "event",
    "groups",
    "penalty",
    "robustness",
    "diagnostics",
    "descent",
    "coefficients",
    "added_variables",
    "validation",
    "descent_compared",
)
_TABLES = ("effects", "event", "groups", "tests", "robustness", "observations", "predictions")
_DETAILS_PAGE = "details.md"  # The report rule writes this with the other pages.


def _map_direct_outputs(*names: str) -> dict[str, str]:
    """Map each file name to itself, for files that are rule outputs of their own."""
    return {name: name for name in names}


def _map_figure_outputs(*names: str) -> dict[str, str]:
    """Map the PNG, SVG and PDF file of each figure name to the `figures` output directory."""
    return {f"{name}.{extension}": "figures" for name in names for extension in ("png", "svg", "pdf")}


# For each section: the possible result files, each mapped to the rule output that is or contains the file.
RULE_OUTPUTS_BY_FILE = frozendict(
    regressions=frozendict(
        _map_direct_outputs("model.json", "coefficients.csv", "coefficients.tex", "statsmodels.txt")
        | {f"{name}.csv": "tables" for name in _TABLES}
        | _map_figure_outputs(*_FIGURES)
    ),
    summaries=frozendict(_map_direct_outputs("summary.json", "summary.csv", "summary.tex")),
    rankings=frozendict(_map_direct_outputs("ranking.json", "ranking.csv") | _map_figure_outputs("ranking")),
    comparisons=frozendict(
        _map_direct_outputs("comparison.json", "coefficients.csv", "comparison.tex") | _map_figure_outputs("comparison")
    ),
    landscapes=frozendict(_map_direct_outputs("landscape.json", "runs.csv") | _map_figure_outputs("landscape")),
)
# Matches only fitline's own files, so that a user's rules can write to the same directories.
RESULT_FILE_PATTERN = "|".join(
    [
        r"datasets/[^/]+\.csv",
        re.escape(DATA_PAGE),
        re.escape(WORD_FILE),
        *(
            f"{section}/[^/]+/(?:{'|'.join(map(re.escape, [*RULE_OUTPUTS_BY_FILE[section], _DETAILS_PAGE]))})"
            for section in RULE_OUTPUTS_BY_FILE
        ),
    ]
)


def get_rule_output_path(name: str, datasets: Collection[str]) -> Path:
    """Return the rule output that is or contains the file `name`, which is relative to results/."""
    if name in (*TOP_LEVEL_FILES, WORD_FILE) or name.endswith(f"/{_DETAILS_PAGE}"):
        return BUILT_PAGES_DIRECTORY
    section, item, *file_parts = name.split("/")
    if file_parts:
        return BUILD_DIRECTORY / section / item / RULE_OUTPUTS_BY_FILE[section][file_parts[0]]
    dataset_name = item.removesuffix(".clean.csv")
    return (
        BUILD_DIRECTORY / section / (dataset_name if dataset_name in datasets else item.removesuffix(".csv")) / "tables"
    )


def is_configured_result(names_by_section: Mapping[str, Collection[str]], name: str) -> bool:
    """Return whether the result file `name` belongs to an item that is listed in `names_by_section`."""
    if name == WORD_FILE:
        return "docx" in names_by_section["formats"]
    if name == DATA_PAGE:
        return bool(names_by_section["datasets"])
    section, item, *file_parts = name.split("/")
    item = item if file_parts else get_rule_output_path(name, names_by_section["datasets"]).parent.name
    return item in names_by_section[section]


def get_built_file_path(name: str, rule_output: Path) -> Path:
    """Return the path of the result file `name`, given the `rule_output` that is or contains the file."""
    if rule_output.parts[-2:] == BUILT_PAGES_DIRECTORY.parts[-2:]:
        return rule_output / name
    return rule_output if rule_output.name == Path(name).name else rule_output / Path(name).name


def read_published_names(results_directory: Path = RESULTS_DIRECTORY) -> list[str]:
    """Return the result file names in the manifest, except any that escape `results_directory`.

    A missing or invalid manifest gives an empty list.
    """
    try:
        manifest = json.loads((results_directory / MANIFEST.name).read_bytes())
    except FileNotFoundError, ValueError:
        return []
    names = [name for name in manifest if name in TOP_LEVEL_FILES or re.fullmatch(RESULT_FILE_PATTERN, name)]
    return [name for name in names if is_inside_results(name, results_directory)]


def is_inside_results(name: str, results_directory: Path = RESULTS_DIRECTORY) -> bool:
    """Return whether the relative path `name` has no `..` and no symbolic link among its parent directories."""
    parts = name.split("/")
    return ".." not in parts and not any(
        results_directory.joinpath(*parts[:depth]).is_symlink() for depth in range(1, len(parts))
    )


def reject_result_file_as_input(path: Path, display_name: str, results_directory: Path = RESULTS_DIRECTORY) -> None:
    """Raise ConfigError if the data file `path` is one that a build may overwrite."""
    name = os.path.relpath(path.resolve(), results_directory.resolve())
    if name in TOP_LEVEL_FILES or re.fullmatch(RESULT_FILE_PATTERN, name):
        raise ConfigError(f"{display_name} lies in {RESULTS_DIRECTORY}/, where a build may overwrite it. Move it out.")
