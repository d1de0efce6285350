"""Normalize result files to text, and compare two such texts within rounding."""

import json
import math
import re
import zipfile

import numpy as np
from PIL import Image

# Rounding decides these values, so they differ between processors.
UNSTABLE_KEYS = {"iterations", "largest_gap_term", "libraries", "fitline"}
NUMBER = re.compile(r"([-−]?\d+(?:\.\d+)?(?:e[-+−]?\d+)?)")
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-7
THUMBNAIL_SIZE = (24, 12)
GRAY_LEVEL_TOLERANCE = 1


def read_snapshot(results_directory):
    """Return the normalized text of each result file, by its relative path."""
    paths = sorted(path for path in results_directory.rglob("*") if path.is_file())
    return {path.relative_to(results_directory).as_posix(): normalize_file(path) for path in paths}


def normalize_file(path):
    if path.suffix == ".png":
        with Image.open(path) as image:
            thumbnail = np.asarray(image.convert("L").resize(THUMBNAIL_SIZE, Image.Resampling.BOX))
        return "".join(" ".join(map(str, row)) + "\n" for row in thumbnail)
    if path.suffix == ".docx":
        with zipfile.ZipFile(path) as archive:
            text = re.sub("<[^>]*>", "", archive.read("word/document.xml").decode().replace("</w:p>", "\n"))
    elif path.name == ".files.json":
        text = "\n".join(json.loads(path.read_bytes()))
    elif path.suffix == ".json":
        text = json.dumps(json.loads(path.read_bytes(), object_hook=mask_unstable_keys), sort_keys=True, indent=0)
    else:
        text = re.sub(r'base64,[^"]*', "", path.read_text("utf-8"))
    if path.name == "summary.csv":
        text = re.sub(r"(?<=converged,)\d+", "N", text)
    text = re.sub(r"[\d,]+ steps?\b|(?<=[Bb]uilt by fitline )[\d.]+", "N", text)
    return re.sub(r"\d\.\d{10,}", lambda match: f"{float(match[0]):.9f}", text).rstrip("\n") + "\n"


def mask_unstable_keys(values):
    return {key: None if key in UNSTABLE_KEYS else value for key, value in values.items()}


def find_first_difference(actual, expected, absolute_tolerance=ABSOLUTE_TOLERANCE):
    """Return a description of the first line that differs by more than rounding, or None."""
    actual_lines = actual.splitlines()
    expected_lines = expected.splitlines()
    for number, (actual_line, expected_line) in enumerate(zip(actual_lines, expected_lines, strict=False), 1):
        if not are_lines_close(actual_line, expected_line, absolute_tolerance):
            return f"line {number}: {actual_line!r}, expected {expected_line!r}"
    if len(actual_lines) != len(expected_lines):
        return f"{len(actual_lines)} lines, expected {len(expected_lines)}"
    return None


def are_lines_close(actual, expected, absolute_tolerance):
    actual_parts = NUMBER.split(actual)
    expected_parts = NUMBER.split(expected)
    if actual_parts[::2] != expected_parts[::2]:
        return False
    numbers = ([float(part.replace("−", "-")) for part in parts[1::2]] for parts in (actual_parts, expected_parts))
    return all(
        math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE, abs_tol=absolute_tolerance)
        for first, second in zip(*numbers, strict=True)
    )
