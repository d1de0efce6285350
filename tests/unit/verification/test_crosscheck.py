import pkgutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.tables import make_sample_frame

from fitline import FitlineError, fit
from fitline.config.formula.arithmetic import FUNCTIONS
from fitline.config.formula.syntax import DATE_FUNCTIONS
from fitline.models import residuals
from fitline.models.covariance.robust import HCCovariance
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.estimation import solvers
from fitline.numerics import least_squares

OPTIONS = {"x": ["x", "z"], "y": "y", "errors": "HC1", "check": ["statsmodels", "sklearn"]}
PERTURBATION = 1 + 1e-7


@pytest.mark.parametrize(
    ("field", "expected_message"),
    [
        ("coefficients", "coefficients against statsmodels.*coefficients against scikit-learn"),
        ("centered_coefficients", "fitted values against statsmodels.*descent"),
        ("explained_squares", "R² against statsmodels"),
        ("r_inverse", "standard errors against statsmodels"),
    ],
)
def test_error_in_seventh_digit_fails_check(monkeypatch, field, expected_message):
    refine = solvers.refine_solution
    monkeypatch.setattr(
        solvers,
        "refine_solution",
        lambda *args: replace(original := refine(*args), **{field: getattr(original, field) * PERTURBATION}),
    )
    with pytest.raises(FitlineError, match=expected_message):
        fit(make_sample_frame(), **OPTIONS)


def test_wrong_degrees_of_freedom_fail_the_check(monkeypatch):
    finish = HCCovariance.estimate_covariance
    monkeypatch.setattr(HCCovariance, "estimate_covariance", lambda *args: replace(finish(*args), df=60))
    with pytest.raises(FitlineError, match="p-values against statsmodels"):
        fit(make_sample_frame(), **OPTIONS)


def test_dropping_an_independent_column_fails_check(monkeypatch):
    monkeypatch.setattr(least_squares, "_find_independent_columns", lambda *_: np.array([0, 1]))
    with pytest.raises(FitlineError, match="dependent columns"):
        fit(make_sample_frame(), **OPTIONS)


def test_descent_checks_all_rows_when_reference_libraries_get_a_sample(monkeypatch):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 30)
    assert fit(make_sample_frame(), **OPTIONS).details.check.sample_rows == 30
    refine = solvers.refine_solution

    def refine_with_fault_on_all_rows(solution, batches):
        original = refine(solution, batches)
        return (
            replace(original, centered_coefficients=original.centered_coefficients * PERTURBATION)
            if original.observation_count == 60
            else original
        )

    monkeypatch.setattr(solvers, "refine_solution", refine_with_fault_on_all_rows)
    with pytest.raises(FitlineError, match="against descent"):
        fit(make_sample_frame(), **OPTIONS)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("formula", ["y ~ time * h", "y ~ year + I(year^2) + I(year^3)", "y ~ x + near", "y ~ x + one"])
def test_correct_fit_passes_despite_poor_scaling(formula, seed):
    frame = make_sample_frame(seed=seed).assign(
        time=lambda f: 1.7e12 + 1e7 * f.x, year=np.arange(1960, 2020), one=np.arange(60) == 7
    )
    check = fit(
        frame.assign(x=frame.x * 1000, near=frame.x * 1000 + frame.z), formula=formula, errors="HC3"
    ).details.check
    assert {"standard errors", "p-values", "intervals"} <= {item.quantity for item in check.agreements if item.passed}


def perturb_value(value):
    return value * PERTURBATION


def swap_two_columns(x):
    return x[:, [0, 1, 3, 2]] if x.shape[1] == 4 else x


# Each entry: the owner and name to patch, the corrupting function, and the expected failure message.
FAULTS = {
    "an expression": ("config.formula.arithmetic.FUNCTIONS", "log", perturb_value, "design matrix"),
    "the choice of rows": (
        "models.design.selection.RowSelection",
        "select_row_indices",
        lambda rows: rows[1:],
        "rows used",
    ),
    "the coding": ("models.design.coding.Coding", "build_dense_matrix", swap_two_columns, "design matrix"),
    "the clusters": ("models.design.design", "encode_levels", lambda codes: np.maximum(codes, 1), "design matrix"),
    "the factor": (
        "numerics.sufficient_statistics.QRFactor",
        "from_matrix",
        lambda f: replace(f, r=f.r * PERTURBATION),
        "standard errors",
    ),
    "the cross-products": (
        "numerics.sufficient_statistics.CrossProducts",
        "from_matrix",
        lambda m: replace(m, products=m.products + 1e-3),
        "descent",
    ),
    "descent": (
        "models.estimation.gradient_descent",
        "make_squared_error_objective",
        lambda q: replace(q, linear=q.linear * PERTURBATION),
        "descent",
    ),
    "the scores": (
        "models.covariance.clustered.ClusterCovariance",
        "compute_batch_sums",
        lambda part: replace(part, sums=part.sums * PERTURBATION),
        "standard errors",
    ),
}


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("stage", FAULTS)
def test_a_fault_in_any_stage_fails_the_check(monkeypatch, stage, sampled):
    path, name, corrupt, expected_message = FAULTS[stage]
    options = {"formula": "y ~ log(x) + g", "weights": "w", "errors": {"cluster": "site"}, "filter": "h != 'z'"}
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 40 if sampled else 100)
    assert fit(make_sample_frame(), **options).details.check.passed
    owner = pkgutil.resolve_name(f"fitline.{path}")
    original = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    patch = monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr
    patch(owner, name, lambda *args: corrupt(original(*args)))
    with pytest.raises(FitlineError, match=expected_message):
        fit(make_sample_frame(), **options)


@pytest.mark.parametrize("errors", ["classical", "HC0", "HC1", "HC2", "HC3", {"cluster": "site"}], ids=str)
def test_errors_that_are_wrong_only_on_all_rows_fail_the_check(monkeypatch, errors):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 30)
    assert fit(make_sample_frame(), x=["x", "z"], y="y", errors=errors).details.check.passed
    original = CovarianceEstimate.compute_standard_errors
    monkeypatch.setattr(
        CovarianceEstimate,
        "compute_standard_errors",
        lambda self, rows: original(self, rows) * PERTURBATION ** (self.solution.observation_count > 30),
    )
    with pytest.raises(FitlineError, match="standard errors against the normal equations"):
        fit(make_sample_frame(), x=["x", "z"], y="y", errors=errors)


@pytest.mark.parametrize("errors", ["classical", "HC1", "HC3", {"cluster": "site"}, {"cluster": "rare"}], ids=str)
@pytest.mark.parametrize("formula", ["y ~ x + rare", "y ~ rare", "y ~ x * rare", "y ~ 0 + I(x * (rare == 'b'))"])
def test_rare_level_in_sample_causes_no_false_failure(monkeypatch, formula, errors):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 40)
    for seed in range(6):
        rare = np.random.default_rng(seed).permutation(np.repeat(["a", "b", "c", "d"], [3, 4, 9, 184]))
        check = fit(make_sample_frame(200, seed).assign(rare=rare), formula=formula, errors=errors).details.check
        assert check.sample_rows and any(item.against == "the normal equations" for item in check.agreements)


@pytest.mark.parametrize("function", [*FUNCTIONS, *DATE_FUNCTIONS])
def test_the_design_is_rebuilt_for_every_function(function):
    frame = (
        make_sample_frame().assign(x=pd.date_range("2020-01-01", periods=60, freq="20D"))
        if function in DATE_FUNCTIONS
        else make_sample_frame()
    )
    agreements = fit(frame, x=f"{function}(x)", y="y").details.check.agreements
    assert [item.difference for item in agreements if item.quantity == "design matrix"] == [0]


@pytest.mark.parametrize("options", [{"y": "rare"}, {"y": "y", "errors": {"cluster": "rare"}}], ids=["y", "cluster"])
def test_constant_y_or_cluster_in_sample_causes_no_false_failure(monkeypatch, options):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 20)
    for row in range(4):
        assert fit(
            make_sample_frame(400).assign(rare=np.arange(400) // 2 == row), x=["x", "g"], **options
        ).details.check.passed


def test_a_wrong_t_value_or_f_fails_the_check(monkeypatch):
    estimates, test_along = CovarianceEstimate.make_estimates, CovarianceEstimate.compute_wald_test
    monkeypatch.setattr(
        CovarianceEstimate, "compute_wald_test", lambda self, rows: test_along(replace(self, covariance=None), rows)
    )
    monkeypatch.setattr(
        CovarianceEstimate,
        "make_estimates",
        lambda *args: [replace(estimate, t_value=estimate.t_value * PERTURBATION) for estimate in estimates(*args)],
    )
    with pytest.raises(FitlineError, match="t values against statsmodels.*F against statsmodels"):
        fit(make_sample_frame(), **OPTIONS)


@pytest.mark.parametrize(
    ("path", "name", "corrupt", "expected_message"),
    [
        ("models.design.coding.Coding", "build_dense_matrix", swap_two_columns, "rare columns"),
        ("numerics.least_squares", "_find_independent_columns", lambda kept: kept[kept != 3], "dependent columns"),
    ],
)
def test_fault_in_unsampled_level_fails_check(monkeypatch, path, name, corrupt, expected_message):
    monkeypatch.setattr(residuals, "compute_sample_size", lambda _: 20)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=900), "y": rng.normal(size=900), "g": ["b", "c", *"a" * 898]})
    assert fit(frame, x=["x", "g"], y="y").details.check.passed
    owner = pkgutil.resolve_name(f"fitline.{path}")
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: corrupt(original(*args)))
    with pytest.raises(FitlineError, match=expected_message):
        fit(frame, x=["x", "g"], y="y")
