"""Every predictor that is a function of an instrumented column is endogenous."""

import numpy as np
import pandas as pd
import pytest

from fitline import FitlineError, fit


@pytest.fixture(scope="module")
def frame():
    voucher, ability, noise, size = np.random.default_rng(0).normal(size=(4, 400))
    hours = 8 + voucher + ability
    female = np.arange(400) % 2
    columns = {"voucher": voucher, "hours": hours, "female": female, "size": size, "period": np.arange(400)}
    return pd.DataFrame(columns).assign(score=hours + 2 * ability + noise)


def fit_instrumented(frame, x, instruments, **options):
    return fit(frame, x=x, y="score", instruments=instruments, **options).coefficients.estimate


@pytest.mark.parametrize(
    ("derive", "term", "instrument"),
    [
        ({"extra": "hours^2"}, "I(hours^2)", "I(voucher^2)"),
        ({"extra": "hours * female"}, "I(hours * female)", "voucher:female"),
        ({"half": "hours / 2", "extra": "half * size"}, "I(hours / 2 * size)", "voucher:size"),
    ],
)
def test_a_derived_column_gives_the_result_of_the_same_term(frame, derive, term, instrument):
    instruments = {"hours": ["voucher", instrument]}
    actual = fit_instrumented(frame, ["hours", "extra"], instruments, derive=derive)
    np.testing.assert_allclose(actual, fit_instrumented(frame, ["hours", term], instruments))


def test_the_source_of_an_instrumented_logarithm_is_endogenous(frame):
    with pytest.raises(FitlineError, match="too few instruments"):
        fit_instrumented(frame, ["logged", "hours"], {"logged": ["voucher"]}, derive={"logged": "log(hours)"})


@pytest.mark.parametrize("expression", ["hours ** 2", "hours ** 3 / 100", "hours * female"])
def test_precomputed_product_must_be_declared_endogenous(frame, expression):
    frame = frame.assign(extra=frame.eval(expression).round(3))
    with pytest.raises(FitlineError, match="'extra' equals hours × .* endogenous too"):
        fit_instrumented(frame, ["hours", "female", "extra"], {"hours": ["voucher"]})


def test_an_instrument_cannot_be_derived_from_what_it_instruments(frame):
    with pytest.raises(FitlineError, match="'square' is made from 'hours'"):
        fit_instrumented(frame, "hours", {"hours": ["square"]}, derive={"square": "hours^2"})


def test_a_lag_and_one_of_several_sources_stay_exogenous(frame):
    derive = {"total": "hours + size", "previous": "lag(total)"}
    x = ["total", "size", "previous"]
    actual = fit_instrumented(frame, x, {"total": ["voucher"]}, derive=derive, time="period")
    precomputed = frame.assign(total=frame.eval("hours + size"), previous=frame.eval("hours + size").shift())
    np.testing.assert_allclose(actual, fit_instrumented(precomputed, x, {"total": ["voucher"]}))
