"""A toy estimator, least squares on a capped response, is added to a copy of fitline that then builds a report."""

import shutil

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support.paths import ROOT
from support.projects import Project
from support.tables import make_sample_frame

pytestmark = pytest.mark.xdist_group("new_estimator")

FRAME = make_sample_frame(200)[["y", "x", "z"]]
CAP = float(FRAME.y.quantile(0.8))
EXPECTED = smf.ols("y ~ x + z", FRAME.assign(y=FRAME.y.clip(upper=CAP))).fit()

CONFIG_KEY = "    cap: float | None = None\n"
CAPABILITIES = "cap=Capabilities(is_ordinary_least_squares=False, has_likelihood=False, supports_prediction=False),"
APPENDED_SOURCES = {
    "models/estimation/registry.py": """
from dataclasses import dataclass, replace
import numpy as np
from fitline.models.estimation.projection import Projection

@dataclass(frozen=True)
class Capping(Projection):
    cap: float
    is_identity = False

    def transform(self, rows):
        return replace(rows, offset=rows.add_offset(np.fmax(rows.y - self.cap, 0)))

class CappedLeastSquares(Estimator):
    name = "cap"

    @classmethod
    def from_design(cls, design):
        glm = Estimator.from_design(design)
        return cls(glm.family, Capping(design.spec.cap), glm.solver)

ESTIMATORS["cap"] = CappedLeastSquares
""",
    "verification/estimators.py": """
class CapVerifier(EstimatorVerifier):
    needs_projected_rows = True
    summary_note = "The response is capped."

VERIFIERS["cap"] = CapVerifier()
""",
    "analysis/estimators.py": """
def analyze_capped_fit(fit, design, focus):
    return analyze_glm(fit, design, focus or ["z"])

ANALYZERS["cap"] = analyze_capped_fit
""",
    "reporting/text/estimators.py": """
class CapReport(EstimatorReport):
    model_name = "capped"

    def describe_assumptions(self, display_names):
        return [f"Large values of {display_names.get_display_name(self.record.response)} were capped."]

REPORTS["cap"] = CapReport
""",
}


def copy_with_toy_estimator(directory):
    for name in ("src/fitline", "workflow", "profiles"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "Snakefile", directory)
    package = directory / "src/fitline"
    for name, source in APPENDED_SOURCES.items():
        (package / name).write_text((package / name).read_text("utf-8") + source, "utf-8")
    specification = package / "config/specification.py"
    source = specification.read_text("utf-8").replace("    formula: str", CONFIG_KEY + "    formula: str")
    specification.write_text(source.replace("glm=Capabilities(),", "glm=Capabilities()," + CAPABILITIES), "utf-8")
    return directory


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.environment["PYTHONPATH"] = str(copy_with_toy_estimator(tmp_path_factory.mktemp("copy")) / "src")
    project.write("d.csv", FRAME.to_csv(index=False))
    project.configure(regressions={"r": {"dataset": "d", "formula": "y ~ x + z", "cap": CAP, "errors": "classical"}})
    project.run()
    return project


def test_toy_estimator_matches_statsmodels_on_the_capped_response(built_project):
    actual = built_project.read_table("r")
    np.testing.assert_allclose(actual.estimate, EXPECTED.params)
    np.testing.assert_allclose(actual.std_error, EXPECTED.bse)


def test_toy_estimator_passes_the_cross_check(built_project):
    check = built_project.read_model_json("r")["check"]
    assert check["passed"]
    assert {item["against"] for item in check["agreements"]} >= {"statsmodels", "descent"}
    assert b"The response is capped." in built_project.read_result_files()["regressions/r/statsmodels.txt"]


def test_report_uses_the_analysis_text_and_capabilities_of_the_toy_estimator(built_project):
    assert list(built_project.read_table("r", "effects").focus) == ["z"]
    assert "Large values of y were capped." in built_project.report
    assert built_project.read_model_json("r")["aic"] is None
    assert "Does it predict?" not in (built_project.results / "regressions/r/details.md").read_text("utf-8")
