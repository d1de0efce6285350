"""A new family is one file and three entries: probit.py is added to a copy of fitline, which then builds a project."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from support.paths import ROOT
from support.projects import Project
from support.tables import make_sample_frame

pytestmark = pytest.mark.xdist_group("new_family")

FORMULA = "yes ~ x + z"
FRAME = make_sample_frame(300)[["x", "z"]]
FRAME["yes"] = 1 * ((FRAME.x - 5) / 3 - FRAME.z / 2 > np.random.default_rng(1).normal(size=300))
# A GLM's errors come from the expected information, as fitline's do. Those of sm.Probit come from the observed one.
EXPECTED = smf.glm(FORMULA, FRAME, family=sm.families.Binomial(sm.families.links.Probit())).fit(tol=1e-14)


def copy_with_probit(directory):
    for name in ("src/fitline", "workflow", "profiles"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "Snakefile", directory)
    families = directory / "src/fitline/models/families.py"
    shutil.copy(Path(__file__).with_name("probit.py"), families.parent)
    import_line = "from fitline.models.probit import Probit\n"
    entry = rf"{import_line}\g<0>probit=Probit, "
    source, match_count = re.subn(r"(?m)^FAMILIES\b.*= frozendict\(", entry, families.read_text("utf-8"))
    assert match_count == 1
    families.write_text(source, "utf-8")
    traits = directory / "src/fitline/config/families.py"
    words = 'mean_words="the probability of {}", link_words="normal score of {}"'
    entry = f"probit=FamilyTraits({words}, is_probability=True, bounds=(0.0, 1.0)),"
    traits.write_text(traits.read_text("utf-8").replace("= frozendict(", f"= frozendict({entry}"), "utf-8")
    statsmodels_families = directory / "src/fitline/verification/statsmodels_families.py"
    entry = "make_statsmodels_family.register(Probit, lambda _: families.Binomial(families.links.Probit()))\n"
    statsmodels_families.write_text(statsmodels_families.read_text("utf-8") + import_line + entry, "utf-8")
    return directory


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    regression = {
        "dataset": "d",
        "formula": FORMULA,
        "family": "probit",
        "errors": "classical",
        "focus": "x",
        "predict": [{"x": 7, "z": 1}],
        "validate": {"folds": 3},
    }
    project = Project(tmp_path_factory.mktemp("project"))
    project.environment["PYTHONPATH"] = str(copy_with_probit(tmp_path_factory.mktemp("copy")) / "src")
    project.write("d.csv", FRAME.to_csv(index=False))
    project.configure(regressions={"r": regression})
    project.run()
    return project


def test_the_coefficients_and_their_errors_are_those_of_statsmodels(built_project):
    actual = built_project.read_table("r")
    np.testing.assert_allclose(actual.estimate, EXPECTED.params, rtol=1e-6)
    np.testing.assert_allclose(actual.std_error, EXPECTED.bse, rtol=1e-6)


def test_the_average_effect_is_the_change_in_the_probits_probability(built_project):
    before = EXPECTED.model.exog
    after = before + np.array([0, 1, 0])
    change = np.mean(EXPECTED.predict(FRAME.assign(x=FRAME.x + 1)) - EXPECTED.predict(FRAME))
    gradient = (
        stats.norm.pdf(after @ EXPECTED.params) @ after - stats.norm.pdf(before @ EXPECTED.params) @ before
    ) / 300
    actual = built_project.read_table("r", "effects")
    assert actual.estimate[0] == pytest.approx(change)
    assert actual.std_error[0] == pytest.approx(np.sqrt(gradient @ EXPECTED.cov_params() @ gradient))


def test_a_prediction_and_its_interval_are_those_of_statsmodels(built_project):
    expected = EXPECTED.get_prediction(pd.DataFrame({"x": [7], "z": [1]})).summary_frame()
    actual = built_project.read_table("r", "predictions")
    np.testing.assert_allclose(
        actual[["prediction", "ci_low", "ci_high"]], expected[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-6
    )


def test_the_cross_check_passes_against_statsmodels_and_descent(built_project):
    check = built_project.read_model_json("r")["check"]
    assert check["passed"]
    assert {item["against"] for item in check["agreements"]} >= {"statsmodels", "descent"}


def test_the_report_uses_probit_terms_and_no_logit_terms(built_project):
    assert "normal score of yes =" in (built_project.results / "regressions/r/details.md").read_text("utf-8")
    assert "percentage points in the probability of yes" in built_project.report
    for name, content in built_project.read_result_files().items():
        if name.endswith((".md", ".html", ".csv", ".tex", ".txt")):
            words = re.sub(r"base64,[\w+/=]+", "", content.decode())  # an embedded figure can spell anything
            assert not re.findall(r"(?i)odds|logit|logistic", words), name
