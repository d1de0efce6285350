"""`fitline verify`: rebuild the project in a temporary directory, and compare with the saved results."""

import csv
import filecmp
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from fitline.data.sources.files import NO_REFRESH_VARIABLE
from fitline.errors import FitlineError, escape_unprintable, format_list, truncate_text
from fitline.exit_codes import ExitCode
from fitline.results.layout import RESULTS_DIRECTORY, read_published_names

# These limits keep the output within one screen, and stop one long table from filling it.
_MAX_OUTPUT_LINES = 20
_MAX_LINES_PER_FILE = 4
_MAX_LISTED_FILES = 3
_MAX_DETAIL_LENGTH = 200  # Long enough for two checksums.
# Processors and releases agree to 1e-8 even in the p-values of an iterated fit, and no report shows seven digits.
_RELATIVE_TOLERANCE = 1e-7
# Relative to a value's scale. Values that should be zero, such as the residual of a singleton, are below this.
_NOISE_TOLERANCE = 1e-12
# Keys that depend on rounding: numerical diagnostics, and the order of tied rows.
_IGNORED_KEYS = frozenset(
    {
        "agreements",
        "distance",
        "largest_gap",
        "largest_gap_term",
        "iterations",
        "descent_iterations",
        "learning_rate",
        "influential",
    }
)
_SOFTWARE_KEYS = ("fitline", "libraries")  # in provenance.json
_DECIMAL = re.compile(r"([-−]?\d[\d,]*\.\d+)(?![\de])")  # not 2.9e−34, which may be noise
type KeyPath = tuple[str | int, ...]


def verify_project(project_directory: Path) -> int:
    """Rebuild the project, print how the saved results differ, and return the exit code."""
    saved = project_directory / RESULTS_DIRECTORY
    if not (saved / "report.md").exists():
        raise FitlineError(f"there is no report in {saved} to verify. `fitline run {project_directory}` builds it.")
    with tempfile.TemporaryDirectory(prefix="fitline-") as temporary_directory:
        command = [
            sys.executable,
            "-P",
            "-m",
            "fitline",
            "run",
            str(project_directory.absolute()),
            "--directory",
            temporary_directory,
        ]
        if sys.stderr.isatty():
            print("Rebuilding in a temporary directory.", file=sys.stderr)
        environment = os.environ | {NO_REFRESH_VARIABLE: "true"}
        rebuild = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        rebuilt = Path(temporary_directory, RESULTS_DIRECTORY)
        if rebuild.returncode:
            print(f"The rebuild failed:\n{rebuild.stderr}", end="")
        if not (rebuilt / "report.md").exists():
            return rebuild.returncode
        return compare_results(saved, rebuilt) or rebuild.returncode


def compare_results(saved: Path, rebuilt: Path) -> ExitCode:
    """Compare the results directories `saved` and `rebuilt`, print the outcome, and return FAILED if they differ."""
    names = sorted({*read_published_names(saved), *read_published_names(rebuilt)})
    _, mismatched_files, unpaired_files = filecmp.cmpfiles(saved, rebuilt, names, shallow=False)
    if not mismatched_files and not unpaired_files:
        print(f"The results are identical to a rebuild, in all {len(names):,} files.")
        return ExitCode.SUCCESS
    differences = sorted(
        _find_differences(saved, rebuilt, mismatched_files, unpaired_files),
        key=lambda difference: -difference.relative_difference,
    )
    if not differences:
        print("The results are equal within rounding to a rebuild. Figures and wording were not compared.")
        return ExitCode.SUCCESS
    print("The results are different from a rebuild. The largest differences come first:")
    print(*map(escape_unprintable, _format_differences(differences)), sep="\n")
    return ExitCode.FAILED


def _find_differences(
    saved: Path, rebuilt: Path, mismatched_files: list[str], unpaired_files: list[str]
) -> Iterator[Difference]:
    """Yield the differences beyond rounding between the directories `saved` and `rebuilt`.

    `mismatched_files` differ in their bytes, and `unpaired_files` exist in only one directory.
    """
    saved_versions = _read_software_versions(saved)
    rebuilt_versions = _read_software_versions(rebuilt)
    same_release = saved_versions["fitline"] == rebuilt_versions["fitline"]
    # A later release may make more files. A regression that is new shows in summary.csv.
    saved_names = set(read_published_names(saved))
    required_files = [name for name in unpaired_files if same_release or name in saved_names]
    if missing_from_saved := [name for name in required_files if not (saved / name).is_file()]:
        yield Difference(format_list(missing_from_saved, _MAX_LISTED_FILES), "missing from the saved results")
    if missing_from_rebuild := [name for name in required_files if (saved / name).is_file()]:
        yield Difference(format_list(missing_from_rebuild, _MAX_LISTED_FILES), "not made by the rebuild")
    # With identical values and software, pages and figures must be identical too.
    must_be_identical = saved_versions == rebuilt_versions and not any(map(_is_csv_or_json, mismatched_files))
    for name in mismatched_files:
        if _is_csv_or_json(name):
            yield from _compare_value_files(name, saved / name, rebuilt / name, same_release)
            continue
        shows_estimates = name == "report.md" or name.endswith(".tex")
        printed = list(_compare_printed_numbers(name, saved / name, rebuilt / name)) if shows_estimates else []
        yield from printed
        if must_be_identical and not printed:
            yield Difference(name, "differs")


def _is_csv_or_json(name: str) -> bool:
    return name.endswith((".csv", ".json"))


def _format_differences(differences: list[Difference]) -> Iterator[str]:
    """Yield one output line per difference up to the limits, and then the number omitted."""
    line_counts: Counter[str] = Counter()
    for difference in differences:
        if line_counts[difference.file] < _MAX_LINES_PER_FILE and line_counts.total() < _MAX_OUTPUT_LINES:
            line_counts[difference.file] += 1
            percentage = (
                f" ({100 * difference.relative_difference:.3g}%)"
                if math.isfinite(difference.relative_difference)
                else ""
            )
            yield f"  {difference.file}: {truncate_text(difference.detail, _MAX_DETAIL_LENGTH)}{percentage}"
    if omitted_count := len(differences) - line_counts.total():
        yield f"  and {omitted_count:,} more"


@dataclass(frozen=True)
class Difference:
    file: str
    detail: str
    relative_difference: float = math.inf  # infinite for a non-numeric difference


def _compare_value_files(name: str, saved: Path, rebuilt: Path, same_release: bool) -> Iterator[Difference]:
    """Yield the values of a CSV or JSON file that differ beyond the tolerance.

    Unless `same_release`, added or removed columns and keys are ignored. Added or removed rows always count.
    """
    try:
        saved_values = _read_comparable_values(name, saved)
        rebuilt_values = _read_comparable_values(name, rebuilt)
    except ValueError, csv.Error:
        yield Difference(name, "cannot be read")
        return
    saved_magnitudes = _compute_column_magnitudes(saved_values)
    rebuilt_magnitudes = _compute_column_magnitudes(rebuilt_values)
    for key_path in saved_values | rebuilt_values:
        column = _get_column_path(key_path)
        if key_path in saved_values and key_path in rebuilt_values:
            relative_difference = _compute_relative_difference(
                saved_values[key_path],
                rebuilt_values[key_path],
                _NOISE_TOLERANCE * _estimate_value_scale(key_path, rebuilt_values, rebuilt_magnitudes),
            )
        else:
            relative_difference = (
                math.inf if same_release or (column in saved_magnitudes and column in rebuilt_magnitudes) else 0
            )
        if relative_difference > _RELATIVE_TOLERANCE:
            location = f"row {key_path[0]}, {key_path[1]}" if saved.suffix == ".csv" else ".".join(map(str, key_path))
            values = f"saved {saved_values.get(key_path, 'nothing')}, rebuilt {rebuilt_values.get(key_path, 'nothing')}"
            yield Difference(name, f"{location}: {values}", relative_difference)


def _compare_printed_numbers(name: str, saved: Path, rebuilt: Path) -> Iterator[Difference]:
    """Yield the decimals that differ by more than their last digit, in otherwise identical lines of two text files."""
    saved_numbers = _read_printed_numbers(saved)
    rebuilt_numbers = _read_printed_numbers(rebuilt)
    for wording in saved_numbers:
        if len(saved_numbers[wording]) != len(rebuilt_numbers.get(wording, ())):
            continue
        for (line, saved_value), (_, rebuilt_value) in zip(
            saved_numbers[wording], rebuilt_numbers[wording], strict=True
        ):
            last_digit = 10 ** max(int(number.as_tuple().exponent) for number in (saved_value, rebuilt_value))
            if relative_difference := _compute_relative_difference(
                float(saved_value), float(rebuilt_value), 1.5 * last_digit
            ):
                yield Difference(
                    name, f"line {line}: saved {saved_value}, rebuilt {rebuilt_value}", relative_difference
                )


def _read_software_versions(results_directory: Path) -> dict[str, Any]:
    """Return the fitline and library versions in provenance.json, or None for each if unreadable."""
    try:
        provenance = json.loads((results_directory / "provenance.json").read_bytes())
        return {key: provenance[key] for key in _SOFTWARE_KEYS}
    except OSError, ValueError, LookupError, TypeError:
        return dict.fromkeys(_SOFTWARE_KEYS)


def _compute_relative_difference(saved_value: Any, rebuilt_value: Any, absolute_tolerance: float) -> float:
    """Return the relative difference: 0 if equal or within `absolute_tolerance`, and inf for unequal non-numbers."""
    if saved_value == rebuilt_value:
        return 0
    if not (_is_finite_number(saved_value) and _is_finite_number(rebuilt_value)):
        return math.inf
    absolute_difference = abs(saved_value - rebuilt_value)
    return (
        absolute_difference / max(abs(saved_value), abs(rebuilt_value))
        if absolute_difference > absolute_tolerance
        else 0
    )


def _estimate_value_scale(
    key_path: KeyPath, values: dict[KeyPath, Any], column_magnitudes: dict[KeyPath, float]
) -> float:
    """Return the magnitude that determines the rounding error of the value at `key_path`.

    The scale is at least 1, for unitless statistics, and at least that of the fitted values, for residuals. A
    standard error beside the value caps the scale.
    """
    column = _get_column_path(key_path)
    scale = max(1, column_magnitudes[column], column_magnitudes.get((*column[:-1], "fitted"), 0))
    # Each coefficient has its own unit, so a tiny slope is not necessarily rounding error.
    standard_error = values.get((*key_path[:-1], "std_error"))
    return (
        min(scale, standard_error * _RELATIVE_TOLERANCE / _NOISE_TOLERANCE)
        if _is_finite_number(standard_error) and standard_error
        else scale
    )


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _get_column_path(key_path: KeyPath) -> KeyPath:
    """Return `key_path` without its row numbers and list indices."""
    return tuple(key for key in key_path if isinstance(key, str))


def _compute_column_magnitudes(values: dict[KeyPath, Any]) -> dict[KeyPath, float]:
    """Return the largest absolute number in each column of `values`, by column path."""
    largest: dict[KeyPath, float] = {}
    for key_path, value in values.items():
        column = _get_column_path(key_path)
        largest[column] = max(largest.get(column, 0), abs(value) if _is_finite_number(value) else 0)
    return largest


def _read_comparable_values(name: str, path: Path) -> dict[KeyPath, Any]:
    """Return the scalars of a CSV or JSON file by key path, without software versions and rounding-dependent keys."""
    leaves = _iter_json_leaves(json.loads(path.read_bytes()), ()) if path.suffix == ".json" else _iter_csv_values(path)
    if name == "provenance.json":
        return {key_path: value for key_path, value in leaves if set(key_path[:1]).isdisjoint(_SOFTWARE_KEYS)}
    if name.startswith("datasets/"):  # User columns are compared even if they have the name of an ignored key.
        return dict(leaves)
    return {key_path: value for key_path, value in leaves if _IGNORED_KEYS.isdisjoint(key_path)}


def _iter_json_leaves(value: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield (key path, scalar) for each leaf of the JSON `value`, which is located at `key_path`."""
    if not isinstance(value, dict | list):
        yield key_path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _iter_json_leaves(child, (*key_path, key))


def _iter_csv_values(path: Path) -> Iterator[tuple[KeyPath, Any]]:
    """Yield ((row number, column name), value) for each field of a CSV file. The header is row 1."""
    with path.open(encoding="utf-8", newline="") as stream:
        for row_number, row in enumerate(csv.DictReader(stream, restkey="(no name)"), 2):
            yield from (((row_number, column), _parse_csv_value(cell)) for column, cell in row.items())


def _parse_csv_value(cell: Any) -> Any:
    """Return `cell` as a float if it is a finite number, otherwise unchanged."""
    try:
        number = float(cell)
    except ValueError, TypeError:
        return cell
    return number if math.isfinite(number) else cell


def _read_printed_numbers(path: Path) -> dict[tuple[str, ...], list[tuple[int, Decimal]]]:
    """Return (line number, value) for each decimal in a text file, grouped by the surrounding text of its line."""
    numbers = defaultdict(list)
    for line_number, text in enumerate(path.read_text("utf-8", "replace").splitlines(), 1):
        pieces = _DECIMAL.split(text)
        for number in pieces[1::2]:
            numbers[tuple(pieces[::2])].append((line_number, Decimal(number.replace(",", "").replace("−", "-"))))
    return numbers
