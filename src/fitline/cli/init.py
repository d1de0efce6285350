"""`fitline init`: write a starter project, or a config for the user's data file.

Existing files are never overwritten.
"""

import json
import os
import re
import shlex
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import polars as pl

from fitline.cli.predictors import LabelReason, choose_predictors
from fitline.config.dataset import DatasetConfig
from fitline.config.load import read_yaml, validate_section
from fitline.config.schema import generate_json_schema
from fitline.config.specification import Specification
from fitline.data.parsing.column_statistics import DEFAULT_MISSING_TOKENS
from fitline.data.read import read_files
from fitline.data.sources.files import SourceFile
from fitline.data.store import Store
from fitline.data.table import Column, Table
from fitline.errors import AmbiguousDataError, ConfigError, DataError, FitlineError, escape_unprintable, quote_value
from fitline.exit_codes import ExitCode
from fitline.models.design.design import make_design
from fitline.pipeline.datasets import prepare_table

_SCHEMA_FILE_NAME = "config.schema.json"
_CONFIG_HEADER = f"""\
# yaml-language-server: $schema={_SCHEMA_FILE_NAME}
# `fitline run` builds results/report.html from this file. `fitline check` lists the columns.
"""
_STARTER_CONFIG = f"""{_CONFIG_HEADER}title: My first regressions

datasets:
  example:
    # For your own table, replace the next line with:  path: my_file.csv
    simulate: {{rows: 200, intercept: 10, slopes: [2, -1], noise: 2, seed: 1}}

regressions:
  one_predictor:
    question: Does y rise with x1?
    dataset: example
    x: x1
    y: y
    predict: [{{x1: 0}}, {{x1: 1.5}}]
  two_predictors:
    question: Does x2 matter as well?
    dataset: example
    x: [x1, x2]
    y: y
    focus: x2
    validate: {{folds: 10}}

comparisons:
  one_or_two: [one_predictor, two_predictors]
"""
_MAX_FOCUS_PREDICTORS = 5
_MAX_LISTED_REASONS = 10  # Applies to the error that no column can be a predictor.
_MAX_TRIED_AMBIGUITIES = 3  # Each ambiguity costs another read of the file.
_COMMENT_WIDTH = 110
_MAX_NAME_LENGTH = 30  # Applies to the names of the dataset and the regression.
_DISTANT_PATH_PREFIX = "../../../"  # A relative path with this prefix is replaced by the absolute path.


def init_project(project_directory: Path, data_file: Path | None, y: str | None) -> int:
    """Write config.yaml, its schema and .gitignore, and return the exit code.

    With `data_file` and `y`, the config regresses `y` on that file's columns. Otherwise it uses simulated data.
    """
    if (data_file is None) != (y is None):
        raise ConfigError("--data and --y go together.")
    config_file = project_directory / "config.yaml"
    if os.path.lexists(config_file):
        raise ConfigError(f"{config_file} already exists, and was left as it is.")
    text, questions = (
        _generate_config(data_file, y, project_directory) if data_file and y is not None else (_STARTER_CONFIG, [])
    )
    project_directory.mkdir(parents=True, exist_ok=True)
    files = {
        config_file.name: text,
        _SCHEMA_FILE_NAME: generate_json_schema(),
        ".gitignore": ".fitline/\n.snakemake/\ndata/downloads/\n",
    }
    for name, content in files.items():
        if not os.path.lexists(project_directory / name):
            (project_directory / name).write_text(content, "utf-8")
    for question in questions:
        print(f"Question: {escape_unprintable(question.message)}")
    next_step = "Answer in it, where it says OPEN. Then build" if questions else "Build"
    print(f"Wrote {config_file}. {next_step} the report with: fitline run {shlex.quote(str(project_directory))}")
    return ExitCode.SUCCESS


@dataclass
class _ConfigDraft:
    """The settings inferred from a data file. `predictors` is empty if the file cannot be read."""

    y: str
    predictors: list[str] = field(default_factory=list)
    exclusion_reasons: dict[str, str] = field(default_factory=dict)  # by column
    label: str | None = None
    family: Literal["logit"] | None = None
    na_level_columns: list[str] = field(default_factory=list)  # columns with NA among text
    questions: list[AmbiguousDataError] = field(default_factory=list)


def _generate_config(data_file: Path, y: str, project_directory: Path) -> tuple[str, list[AmbiguousDataError]]:
    """Return the text of a config for `data_file`, and the ambiguities that the user must resolve in it."""
    if not data_file.is_file():
        raise ConfigError(f"there is no file {data_file}. --data must be the path of an existing file.")
    path = os.path.relpath(data_file.resolve(), project_directory.resolve())
    path = str(data_file.resolve()) if path.startswith(_DISTANT_PATH_PREFIX) else path
    draft = _draft_config(data_file, y, {}, _MAX_TRIED_AMBIGUITIES)
    lines = [_CONFIG_HEADER + f"title: {_format_yaml_string(f'{draft.y} in {data_file.stem}')}", ""]
    lines += [
        *_generate_dataset_lines(draft, _slugify(data_file.stem), path),
        "",
        *_generate_regression_lines(draft, _slugify(data_file.stem)),
    ]
    return "\n".join(lines) + "\n", draft.questions


def _draft_config(data_file: Path, y: str, settings: dict[str, Any], remaining_depth: int) -> _ConfigDraft:
    """Infer a draft from `data_file`, retrying with each suggested answer when the data is ambiguous.

    Retries nest up to `remaining_depth` levels. They only discover the columns: the config assumes none of the
    answers.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="fitline-") as cache_directory:
            return _infer_draft(data_file, y, settings, Store(Path(cache_directory)))
    except AmbiguousDataError as question:
        for answer in question.answers if remaining_depth else []:
            with suppress(FitlineError):
                trial_settings = settings | read_yaml(answer.encode(), "the answer")[0]
                draft = _draft_config(data_file, y, trial_settings, remaining_depth - 1)
                return replace(draft, questions=[question, *draft.questions])
        return _ConfigDraft(y, questions=[question])


def _infer_draft(data_file: Path, y: str, settings: dict[str, Any], store: Store) -> _ConfigDraft:
    """Read `data_file` with the dataset `settings`, and choose the predictors, label and family for `y`."""

    def read_table(**overrides: Any) -> Table:
        dataset = validate_section(DatasetConfig, {"path": data_file.name} | settings | overrides)
        return prepare_table(
            [read_files([SourceFile(data_file, data_file.name)], dataset, store)], dataset.read_options, store
        )

    table = read_table()
    # NA in a text column may be a missing value or a level. Keeping it as a level drops no rows.
    ambiguous_na_columns = [
        column.name
        for column in table.columns
        if column.problem and set(DEFAULT_MISSING_TOKENS) & set(column.levels or [])
    ]
    if ambiguous_na_columns:
        table = read_table(missing={name: [] for name in ambiguous_na_columns} | settings.get("missing", {}))
    response = table.get_column(y)
    predictors, reasons = choose_predictors(table, response)
    if not predictors:
        predictors = [column.name for column in table.columns if column.problem and column is not response]
    if not predictors:
        reasons_text = "; ".join(f"{name} ({reason})" for name, reason in list(reasons.items())[:_MAX_LISTED_REASONS])
        raise DataError(
            f"no column can be a predictor of {quote_value(response.name)}: {reasons_text or 'there is no other'}."
        )
    reasons = {name: reason for name, reason in reasons.items() if name not in predictors}
    labels = [table.get_column(name) for name, reason in reasons.items() if isinstance(reason, LabelReason)]
    labels.sort(key=lambda column: column.dtype != "text")
    draft = _ConfigDraft(
        response.name,
        predictors,
        reasons,
        label=labels[0].name if labels else None,
        family="logit" if _is_binary(table, response) else None,
        na_level_columns=[name for name in ambiguous_na_columns if not table.get_column(name).problem],
        questions=[
            AmbiguousDataError(column.problem)
            for column in (response, *map(table.get_column, predictors))
            if column.problem
        ],
    )
    if not draft.questions:
        try:
            make_design(Specification(x=predictors, y=response.name, family=draft.family), table)
        except ConfigError as error:
            raise DataError(error.message) from None  # the user has written no config yet
    return draft


def _generate_dataset_lines(draft: _ConfigDraft, name: str, path: str) -> Iterator[str]:
    """Yield the YAML lines of the `datasets` section, with unresolved ambiguities as comments."""
    yield from ("datasets:", f"  {name}:", f"    path: {_format_yaml_string(path)}")
    for question in draft.questions:
        yield from (
            f"    # {line}" for line in textwrap.wrap(f"OPEN: {escape_unprintable(question.message)}", _COMMENT_WIDTH)
        )
        if question.answers:
            yield "    # Take the # off one of these, and adapt it. It replaces any line above with the same key."
            yield from (f"    # {escape_unprintable(answer)}" for answer in question.answers)
    # An answer that sets `missing` includes these columns, and YAML allows each key only once.
    has_missing_value_question = any(
        answer.startswith("missing:") for question in draft.questions for answer in question.answers
    )
    if draft.na_level_columns and not has_missing_value_question:
        yield "    missing:  # In these columns, NA and the like are kept as a level. For a missing value, write [NA]."
        yield from (f"      {_format_yaml_string(column)}: []" for column in draft.na_level_columns)
    if draft.label:
        label = _format_yaml_string(draft.label)
        yield f"    # label: {label}  # shows these values in the report, to identify notable rows"
    yield f"    # names: {{{_format_yaml_string(draft.y)}: a name for the report}}"
    yield f"    # units: {{{_format_yaml_string(draft.y)}: its unit}}"


def _generate_regression_lines(draft: _ConfigDraft, dataset: str) -> Iterator[str]:
    """Yield the YAML lines of the `regressions` section, with excluded columns as comments."""
    focus_on_all = len(draft.predictors) <= _MAX_FOCUS_PREDICTORS
    question = f"What goes with {draft.y}?" if focus_on_all else f"Does {draft.y} go with {draft.predictors[0]}?"
    yield from ("regressions:", f"  {_slugify(draft.y)}:", f"    question: {_format_yaml_string(question)}")
    yield from (f"    dataset: {_format_yaml_string(dataset)}", f"    y: {_format_yaml_string(draft.y)}")
    if not draft.predictors:
        yield "    x: [a_column]  # OPEN: once the file can be read, `fitline check` lists its columns"
        return
    yield "    x: &predictors" if focus_on_all else "    x:"
    yield from (f"      - {_format_yaml_string(name)}" for name in draft.predictors)
    yield from (
        f"      # - {_format_yaml_string(name)}  (left out: {' '.join(reason.split())})"
        for name, reason in draft.exclusion_reasons.items()
    )
    if draft.family:
        yield f"    family: {draft.family}  # since y has two values"
    focus = "*predictors" if focus_on_all else _format_yaml_string(draft.predictors[0])
    yield f"    focus: {focus}  # what the answer is about"
    yield "    # validate: {folds: 10}  # test the fit on rows that it has not seen"


def _slugify(text: str) -> str:
    """Return `text` as a short lowercase identifier, or "data" if no character remains."""
    return re.sub(r"\W+", "_", text).strip("_").lower()[:_MAX_NAME_LENGTH] or "data"


def _is_binary(table: Table, column: Column) -> bool:
    """Return whether `column` has exactly two distinct non-missing values."""
    return pl.Series(table.load_column(column), nan_to_null=True).drop_nulls().n_unique() == 2


def _format_yaml_string(text: str) -> str:
    """Return `text` as a YAML scalar, quoted only if necessary."""
    is_plain = re.fullmatch(r"[^\W\d][\w./ -]*(?<! )", text) and text.lower() not in ("true", "false", "null")
    return text if is_plain else json.dumps(text, ensure_ascii=False)
