"""The machine-readable overviews of a project: summary.csv and provenance.json."""

import json
from collections.abc import Mapping
from typing import Any

import polars as pl

from fitline.reporting.contents import MissingOutput, ReportContents, StepOutput
from fitline.results.regression import SAMPLE_SEED
from fitline.results.tables import build_frame_from_dicts, build_model_row


def make_summary_table(contents: ReportContents) -> pl.DataFrame:
    """Return the table for summary.csv: a row per regression, with its status and fit statistics."""
    rows = []
    for name, output in contents.regressions.items():
        if isinstance(output, MissingOutput):
            status = output.status
        elif output.result.check.passed:
            status = "fitted"
        else:
            status = "failed"
        dataset = contents.project.expanded_regressions[name].dataset
        rows.append(
            {"regression": name, "dataset": dataset, "status": status, **build_model_row(contents.get_record(name))}
        )
    return build_frame_from_dicts(
        rows or [dict.fromkeys(["regression", "dataset", "status", *build_model_row(None)])]
    ).head(len(rows))


def format_provenance(contents: ReportContents, software: Mapping[str, Any]) -> str:
    """Return the text of provenance.json: `software` versions, input checksums, seeds and the resolved config."""
    project = contents.project
    datasets = contents.datasets.items()
    fits = {
        name: spec.model_dump(mode="json", exclude_none=True) for name, spec in project.expanded_regressions.items()
    }
    validations = {name: spec.validation for name, spec in project.expanded_regressions.items() if spec.validation}
    document = {
        **software,
        "inputs": {name: output.result.checksums for name, output in datasets if isinstance(output, StepOutput)},
        "seeds": {
            "sample": SAMPLE_SEED,
            "simulations": {name: spec.simulate.seed for name, spec in project.datasets.items() if spec.simulate},
            "folds": {name: validation.seed for name, validation in validations.items() if validation.folds},
        },
        "config": project.model_dump(mode="json", exclude_none=True) | {"regressions": fits},
    }
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"
