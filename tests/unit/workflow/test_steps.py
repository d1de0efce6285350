"""Tests of the step functions, called in sequence without Snakemake."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.tables import make_sample_frame

from fitline.errors import FitlineError
from fitline.workflow.execution import get_step_function
from fitline.workflow.serialization import load_record


def test_steps_produce_coefficients_and_figures_from_a_csv_file(tmp_path):
    def run_step(step, *files, **params):
        get_step_function(step)(**{name: tmp_path / name for name in files}, **params)

    for name in ("typed", "table", "figures", "tables"):
        (tmp_path / name).mkdir()
    make_sample_frame().to_csv(tmp_path / "d.csv", index=False)
    spec, ingested_table = {"formula": "y ~ x + g", "roles": {"cluster": "site"}}, tmp_path / "typed"
    run_step(
        "ingest",
        download_records=[],
        table=ingested_table,
        dataset={"path": "d.csv"},
        base_directory=tmp_path,
        files=["d.csv"],
        referenced_columns={},
    )
    run_step("clean", "table", parts=[ingested_table], sources=[], parent=None, steps={"filter": "w > 1"})
    run_step(
        "describe",
        "table",
        "dataset_profile",
        "tables",
        parts=[ingested_table],
        name="d",
        names={},
        units={},
        specifications=[spec],
        summaries=[],
        explain_columns=[],
    )
    run_step("design", "table", "design", "estimator", "qr_factor", "cross_products", survey=[], parts=[], spec=spec)
    run_step("ols", "table", "design", "estimator", "qr_factor", "cross_products", "fit", errors={"cluster": "site"})
    (tmp_path / "qr_factor").unlink()
    run_step("descent", "table", "design", "estimator", "cross_products", "descents", direct_fit=[], descent={})
    fit_files = "table", "design", "fit", "descents", "crosscheck"
    run_step("crosscheck", *fit_files, "statsmodels_summary", check=["statsmodels"])
    unset_options = dict.fromkeys(["predict", "explain", "validate", "simulate", "family"])
    run_step(
        "interpret",
        *fit_files,
        "record",
        "coefficients",
        "tables",
        "plot_inputs",
        other_tables=[],
        focus=[],
        randomised=None,
        tests=[],
        observations=False,
        **unset_options,
    )
    run_step(
        "plot", *fit_files, "record", "plot_inputs", "figures", "latex", names={"x": "width"}, units={}, formats=["png"]
    )

    cleaned = pd.read_csv(tmp_path / "tables/d.clean.csv")
    assert list(cleaned.columns) == ["x", "g", "site", "w", "y"] and len(cleaned) == (make_sample_frame().w > 1).sum()
    expected = smf.ols("y ~ x + g", cleaned).fit(cov_type="cluster", cov_kwds={"groups": cleaned.site})
    actual = pd.read_csv(tmp_path / "coefficients").iloc[[0, 2, 3, 1]]
    np.testing.assert_allclose(
        [actual.estimate, actual.descent_estimate, actual.std_error], [expected.params, expected.params, expected.bse]
    )
    assert (tmp_path / "figures/fit.png").exists() and "width" in (tmp_path / "latex").read_text()


def test_an_untrusted_record_cannot_run_code(tmp_path):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created_by_payload"),)

    (tmp_path / "record").write_bytes(pickle.dumps([MaliciousPayload()]))
    with pytest.raises(FitlineError, match="not one that fitline wrote"):
        load_record(list, tmp_path / "record")
    assert not (tmp_path / "created_by_payload").exists()
