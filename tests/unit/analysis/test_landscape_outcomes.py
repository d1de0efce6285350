import pytest

from fitline.analysis.landscape import explore_landscape
from fitline.config.landscape import LandscapeConfig


def run_optimizers(function, **settings):
    return explore_landscape(
        LandscapeConfig.model_validate({"function": function, "range": [-3, 3], "iterations": 2000} | settings)
    )[0].runs


def test_every_method_finds_the_local_minimum_near_its_start():
    actual = run_optimizers(
        "(x^2 - 1)^2 + 0.3 * x", starts=[-1.1, 1.1], rates=0.01, methods=["fixed", "line_search", "momentum", "newton"]
    )
    assert [run.outcome for run in actual] == ["best_optimum", "lesser_optimum"] * 4
    assert all(abs(4 * run.x * (run.x**2 - 1) + 0.3) < 1e-5 for run in actual)


@pytest.mark.parametrize(
    ("function", "start", "rate", "outcome"),
    [
        ("x^2", 1, 2, "not_settled"),
        ("x^3", 0, 0.1, "flat"),
        ("-x^2", 0, 0.1, "flat"),
        ("sqrt(x)", 1, 3, "not_settled"),
        ("7", 1, 1, "flat"),
    ],
)
def test_degenerate_functions_get_the_correct_outcome(function, start, rate, outcome):
    assert run_optimizers(function, starts=start, rates=rate)[0].outcome == outcome
