"""The cross-check of the reported effect and its standard error."""

import pytest
from support.tables import make_sample_frame

from fitline import FitlineError, fit
from fitline.analysis.effects.estimands import Estimands
from fitline.data.transforms.recipes import DerivationRecipes
from fitline.results.checks import Quantity

FRAME = make_sample_frame(300).assign(count=lambda f: (f.y // 5).astype(int), times=lambda f: f.index % 3 + 1)
MODELS = [
    {"formula": "y ~ x"},
    {"formula": "y ~ x * g + z", "focus": "g", "sampling_weights": "w"},
    {"formula": "y ~ x * h * z", "focus": "x:h", "frequency": "times", "errors": {"cluster": "site"}},
    {"formula": "count ~ x + z", "family": "poisson", "exposure": "w", "absorb": "site"},
    {"formula": "I(w > 2) ~ x * z", "family": "logit", "focus": {"x": {"at": {"z": 1}}}},
]


@pytest.mark.parametrize("max_checked_elements", [10**6, 0])
@pytest.mark.parametrize("options", MODELS)
@pytest.mark.parametrize(
    ("fault", "quantity"), [((1.00001, 1), Quantity.EFFECT), ((1, 1.00001), Quantity.EFFECT_ERROR)]
)
def test_a_fault_in_the_estimate_or_its_error_fails_the_run(
    monkeypatch, options, fault, quantity, max_checked_elements
):
    monkeypatch.setattr("fitline.analysis.effects.effect._MAX_VERIFIED_ELEMENTS", max_checked_elements)
    monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 200)
    assert quantity in [item.quantity for item in fit(FRAME, **options).details.check.agreements]
    original = Estimands.compute_values_and_loadings

    def compute_faulty_estimands(*arguments, **keywords):
        return tuple(part * factor for part, factor in zip(original(*arguments, **keywords), fault, strict=True))

    monkeypatch.setattr(Estimands, "compute_values_and_loadings", compute_faulty_estimands)
    with pytest.raises(FitlineError, match=f"FAILED on {quantity} against the cleaned table\\."):
        fit(FRAME, **options)


def test_stale_derived_column_fails_the_run(monkeypatch):
    monkeypatch.setattr(DerivationRecipes, "find_affected_recipes", lambda *_: [])
    with pytest.raises(FitlineError, match=f"FAILED on {Quantity.EFFECT}"):
        fit(FRAME, derive={"lx": "log(x)"}, x=["x", "lx"], y="y", focus={"x": {"from": 2, "to": 4}})


@pytest.mark.parametrize(
    "expression",
    [
        "cut(x, 3)",
        'cut(x + z / 9, [-Inf, 4, Inf], labels = ["low", "high"])',
        'ifelse(x > 4, "big", ifelse(g in ["a"], "odd", NA))',
        "coalesce(ifelse(z > 0, x, NA), mean(x, by = [g, h]))",
        "max(x - median(x), 0) + min(x, w) * round(x / 3, 1) - floor(x)",
        "scale(x, by = site)^2 * count(by = g)",
        'not (x > 3 and (h == "p" or is.na(z)))',
    ],
)
def test_every_derive_function_is_recomputed_identically(expression):
    result = fit(FRAME, derive={"made": expression}, x=["x", "made"], y="y", focus={"x": {"from": 4.5, "to": 8}})
    assert Quantity.EFFECT in [item.quantity for item in result.details.check.agreements]
