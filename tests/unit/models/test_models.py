"""Fixed effects, logit, Poisson, penalties and HAC and two-way errors, compared with statsmodels and scikit-learn."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from sklearn.linear_model import Lasso, Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold
from support.sections import fit_and_render_pages, render_pages
from support.tables import make_sample_frame

from fitline import FitlineError, fit


def make_frame(row_count=300, seed=0):
    rng, frame = np.random.default_rng(seed), make_sample_frame(row_count, seed)
    entity_ids, linear = np.arange(row_count) // 6, (frame.x - 5) / 3 - frame.z / 2 + (frame.g == "b")
    return frame.assign(
        who=entity_ids,
        t=np.arange(row_count) % 6,
        half=entity_ids % 2,
        firm=rng.integers(12, size=row_count),
        y=frame.y + 3 * rng.normal(size=row_count)[entity_ids],
        yes=1 * (rng.random(row_count) < special.expit(linear)),
        n=rng.poisson(np.exp(linear / 2)),
    )


FRAME = make_frame()
# Still several batches, but 20 levels of `who`: the robustness analysis refits without each level.
SMALL_FRAME = FRAME[:120]
FAMILIES = {"logit": ("yes", sm.families.Binomial), "poisson": ("n", sm.families.Poisson)}
MODELS = {
    "absorbed": {"y": "y", "absorb": ["who", "firm"]},
    "logit": {"y": "yes", "family": "logit"},
    "poisson": {"y": "n", "family": "poisson"},
    "absorbed poisson": {"y": "n", "family": "poisson", "absorb": ["who", "firm"]},
    "absorbed logit": {"y": "yes", "family": "logit", "absorb": "half"},
    "ridge": {"y": "y", "penalty": "ridge"},
    "lasso": {"y": "y", "penalty": "lasso"},
}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 900)


def fit_reference_glm(formula, frame, family, weights=None, **errors):
    return smf.glm(formula, frame, family=FAMILIES[family][1](), var_weights=weights).fit(tol=1e-13, **errors)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_agrees_with_statsmodels(seed):
    rng = np.random.default_rng(seed)
    frame = make_frame(int(rng.integers(150, 400)), seed)
    terms = rng.choice(["x + z", "x * z", "x + I(z**2) + z", "np.log(x) + z + z:x"])
    weights, errors = [None, "w"][seed % 2], rng.choice(["classical", "HC0", "cluster"])
    options = {"weights": weights, "errors": {"cluster": "site"} if errors == "cluster" else str(errors)}
    covariance_options = {
        "cov_type": errors.replace("classical", "nonrobust"),
        "cov_kwds": {"groups": frame.site} if errors == "cluster" else None,
    }
    if seed % 4 < 2:
        absorb = [["who"], ["who", "t"], ["firm", "who", "h"]][seed % 3]
        dummies = pd.get_dummies(frame[absorb].astype(str), drop_first=True, dtype=float)
        x = smf.ols(f"y ~ {terms}", frame).data.orig_exog
        reference_fit = sm.WLS(frame.y, x.join(dummies), frame.w if weights else 1).fit(**covariance_options)
        result = fit(frame, formula="y ~ " + terms.replace("np.", ""), absorb=absorb, **options)
        assert (
            result.details.r_squared == pytest.approx(reference_fit.rsquared)
            and result.details.residual_df == reference_fit.df_resid
        )
        np.testing.assert_allclose(result.observations.fitted, reference_fit.fittedvalues)
    else:
        family = ["logit", "poisson"][seed // 4 % 2]
        formula = f"{FAMILIES[family][0]} ~ {terms}"
        reference_fit = fit_reference_glm(formula, frame, family, frame.w if weights else None, **covariance_options)
        result = fit(frame, formula=formula.replace("np.", ""), family=family, **options)
        assert result.details.likelihood.deviance == pytest.approx(reference_fit.deviance)
        np.testing.assert_allclose(result.observations.deviance_residual, reference_fit.resid_deviance, atol=1e-7)
    actual = result.coefficients.set_index(result.coefficients.term.str.replace("log", "np.log"))
    names = {name.replace(" ", ""): name for name in reference_fit.params.index}
    reference_terms = [names[name] for name in actual.index]
    np.testing.assert_allclose(
        [actual.estimate, actual.std_error],
        [reference_fit.params[reference_terms], reference_fit.bse[reference_terms]],
        rtol=1e-6,
    )
    assert result.details.descent.status == "converged"


@pytest.mark.parametrize("model", MODELS)
def test_every_feature_works_with_every_model(model):
    options = {
        "x": ["x", "z", "g", "x:z"],
        "sampling_weights": "w",
        "focus": ["x", "g"],
        "by": "h",
        "validate": {"folds": 3},
    }
    options |= {
        "predict": [{"x": 3, "z": 0, "g": "a", "who": 0, "half": 0, "firm": int(FRAME.firm[0])}],
        **MODELS[model],
    }
    options |= {} if "penalty" in options else {"tests": "x = 0"}
    result = fit(SMALL_FRAME, **options)
    text = "".join(render_pages(result, **options))
    assert not re.search(r"\b(nan|inf|None)\b", text) and result.details.descent.status == "converged"
    assert result.effects.estimate.notna().all() and result.groups.estimate.notna().all()
    assert result.predictions.prediction[0] == pytest.approx(result.predictions.descent_prediction[0], rel=1e-6)
    assert result.coefficients.p_value.isna().all() == ("penalty" in options) == result.robustness.empty
    for figure in result.figures.values():
        figure.canvas.draw()


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_the_cross_check_of_every_model_can_fail(monkeypatch, model, sampled):
    if sampled:
        monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 150)
    estimator = type(fit(SMALL_FRAME, x=["x", "z"], **MODELS[model])._analysis.fit.estimator)
    original_fit = estimator.fit

    def fit_with_fault(*arguments):
        fitted = original_fit(*arguments)
        solution = replace(
            fitted.solution,
            centered_coefficients=fitted.solution.centered_coefficients * 1.0001,
            coefficients=fitted.solution.coefficients * 1.0001,
        )
        return replace(fitted, solution=solution)

    monkeypatch.setattr(estimator, "fit", fit_with_fault)
    with pytest.raises(FitlineError, match="cross-check FAILED"):
        fit(FRAME, x=["x", "z"], **MODELS[model])


@pytest.mark.parametrize("explicit_work_limit", [1e9, 0])
def test_disconnected_and_nested_effects_count_their_degrees_of_freedom(monkeypatch, explicit_work_limit):
    monkeypatch.setattr("fitline.numerics.projection._MAX_EXPLICIT_SYSTEM_OPERATIONS", explicit_work_limit)
    frame = FRAME.assign(firm=FRAME.firm % 4 + 4 * (FRAME.who // 17), region=FRAME.who // 10)
    for absorb in (["who", "firm"], ["who", "region"], ["t", "firm", "who", "region"]):
        rank = np.linalg.matrix_rank(pd.get_dummies(frame[absorb].astype(str), dtype=float))
        assert fit(frame, x="x", y="y", absorb=absorb).details.residual_df == 300 - 1 - rank
    points = [{"x": 1, "who": 0, "firm": firm} for firm in (0, 11, 99)]
    predicted = fit(frame, x="x", y="y", absorb=["who", "firm"], predict=points).predictions.prediction
    assert predicted.notna().tolist() == [True, False, False]


@pytest.mark.parametrize("terms", [["fixed"], ["fixed", "x"], ["age", "x"]])
def test_predictor_collinear_with_fixed_effects_has_no_estimate(terms):
    frame = FRAME.assign(fixed=np.sqrt(FRAME.who), age=np.sqrt(FRAME.who) + FRAME.firm / 7)
    result = fit(frame, x=terms, y="y", absorb=["who", "firm"])
    assert "tied exactly to the absorbed who and the absorbed firm" in result.answer
    assert result.coefficients.estimate.isna().tolist() == [True, False][: len(terms)]


def test_absorbed_predictions_and_folds_are_those_of_dummies():
    reference_fit = smf.ols("y ~ x + C(firm) + C(t)", FRAME).fit()
    result = fit(FRAME, x="x", y="y", absorb=["firm", "t"], predict=FRAME[:5], validate={"folds": 4})
    np.testing.assert_allclose(result.predictions.prediction, reference_fit.fittedvalues[:5])
    dummies = fit(FRAME, formula="y ~ x + C(firm) + C(t)", validate={"folds": 4}).details
    assert result.details.validation.test_rmse == pytest.approx(dummies.validation.test_rmse)
    assert result.details.aic == pytest.approx(dummies.aic)
    assert result.details.within_r_squared == pytest.approx(
        1 - reference_fit.ssr / smf.ols("y ~ C(firm) + C(t)", FRAME).fit().ssr
    )


def test_a_solver_that_has_not_converged_fails_the_run(monkeypatch):
    monkeypatch.setattr("fitline.numerics.projection.MAX_CG_ITERATIONS", 2)
    with pytest.raises(FitlineError, match="were not solved"):
        fit(FRAME, x="x", y="y", absorb=["who", "firm"])
    monkeypatch.setattr("fitline.numerics.projection.MAX_CG_ITERATIONS", 1000)
    monkeypatch.setattr("fitline.numerics.projection.PROJECTION_TOLERANCE", 1e-4)
    monkeypatch.setattr("fitline.verification.crosscheck._MAX_REFERENCE_COST", 0)
    with pytest.raises(FitlineError, match="FAILED on residuals within each absorbed level"):
        fit(FRAME, x="x", y="y", absorb=["who", "firm"])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_effect_is_in_probabilities_or_counts(family):
    formula = f"{FAMILIES[family][0]} ~ x * z + h"
    reference_fit = fit_reference_glm(formula, FRAME, family)

    def compute_effect(params):
        means = (
            reference_fit.model.predict(params, smf.ols(formula, rows).exog).mean()
            for rows in (FRAME.assign(x=FRAME.x + 1), FRAME)
        )
        return np.subtract(*means)

    gradient = sm.tools.numdiff.approx_fprime(reference_fit.params.to_numpy(), compute_effect, centered=True).ravel()
    result = fit(FRAME, formula=formula, family=family, focus="x", errors="classical", predict=FRAME[:3])
    assert result.effects.estimate[0] == pytest.approx(compute_effect(reference_fit.params.to_numpy()))
    assert result.effects.std_error[0] == pytest.approx(
        np.sqrt(gradient @ reference_fit.cov_params() @ gradient), rel=1e-6
    )
    np.testing.assert_allclose(
        result.predictions[["ci_low", "ci_high"]], reference_fit.get_prediction(FRAME[:3]).conf_int(), rtol=1e-6
    )
    assert result.details.aic == pytest.approx(reference_fit.aic)
    assert ("percentage points in the probability of yes" if family == "logit" else "in expected n") in result.answer


def test_logit_accepts_any_binary_response_and_reports_classification_scores():
    baseline = fit(FRAME, x="x", y="yes", family="logit", validate={"holdout": "site > 6"})
    for column, y in ((FRAME.yes + 1, "v"), (FRAME.yes.map({0: "No", 1: "Yes"}), "v"), (FRAME.yes * 5, "v > 2")):
        other = fit(FRAME.assign(v=column), x="x", y=y, family="logit", validate={"holdout": "site > 6"})
        pd.testing.assert_frame_equal(other.coefficients, baseline.coefficients)
    tested, scores = FRAME[FRAME.site > 6], baseline.details.validation
    predicted = fit_reference_glm("yes ~ x", FRAME[FRAME.site <= 6], "logit").predict(tested)
    assert (scores.test_log_loss, scores.test_auc) == pytest.approx(
        (log_loss(tested.yes, predicted), roc_auc_score(tested.yes, predicted))
    )
    assert "Odds ratio" in fit_and_render_pages(FRAME, x="x", y="yes", family="logit")[0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"yes": FRAME.x > 4}, MODELS["logit"], "separation: x can predict yes without fail"),
        (
            {"yes": FRAME.yes * (FRAME.g != "c")},
            MODELS["logit"],
            r"separation: g\[c\] can predict yes without fail in 100 rows",
        ),
        ({"n": FRAME.n * (FRAME.g != "c")}, MODELS["poisson"], r"separation: g\[c\] .* 100 rows"),
        ({}, {"y": "n", "family": "logit"}, "needs a y of two values"),
        ({}, {"y": "w - 2", "family": "poisson"}, "cannot be negative"),
        (
            {},
            {"y": "yes", "predict": {"x": -50, "g": "a"}},
            "`family: logit` or, to accept such values, `family: linear`",
        ),
        ({}, MODELS["lasso"] | {"tests": "x = 1"}, "no test"),
        ({}, MODELS["ridge"] | {"errors": "HC3"}, "no standard errors"),
        (
            {},
            MODELS["logit"] | {"absorb": "who"},
            "there are 6 observations for each of the .* too large, by about 20%",
        ),
        ({}, {"y": "y", "penalty": "laso"}, "Did you mean 'lasso'"),
        ({}, {"y": "y", "errors": "newey_west"}, "run along the dataset's `time`"),
    ],
)
def test_invalid_model_raises_descriptive_error(changes, options, message):
    with pytest.raises(FitlineError, match=message):
        fit(FRAME.assign(**changes), x=["x", "g"], **options)


def test_a_strong_predictor_is_not_taken_for_separation():
    frame = FRAME.assign(yes=(FRAME.x + FRAME.z / 20 > 5) ^ FRAME.index.isin((FRAME.x - 5).abs().nsmallest(4).index))
    assert fit(frame, x="x", y="yes", family="logit").coefficients.estimate[1] == pytest.approx(
        fit_reference_glm("I(1 * yes) ~ x", frame, "logit").params["x"]
    )


def test_an_overdispersed_count_gets_a_robust_interval():
    result = fit(FRAME.assign(n=FRAME.n * 7), x="x", y="n", family="poisson")
    assert result.effects.errors[0] == "HC3" and result.details.diagnostics["dispersion"].concern


WIDE = pd.DataFrame(np.random.default_rng(1).normal(size=(80, 120)) * np.arange(1, 121)).add_prefix("x")
WIDE = WIDE.assign(y=WIDE.x0 - WIDE.x1 + np.random.default_rng(2).normal(size=80), w=np.resize([1, 2.0], 80))


@pytest.mark.parametrize("column_count", [10, 120])
@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_penalized_fit_matches_sklearn(penalty, column_count):
    x, weights = WIDE.iloc[:, :column_count], WIDE.w
    standard_deviations = np.sqrt(np.cov(x.T, aweights=weights, ddof=0).diagonal())
    reference_fit = Ridge(0.1 * weights.sum()) if penalty == "ridge" else Lasso(0.1, tol=1e-14, max_iter=10**6)
    reference_fit.fit(x / standard_deviations, WIDE.y, weights)
    result = fit(WIDE, x=list(x), y="y", weights="w", penalty={penalty: 0.1})
    np.testing.assert_allclose(
        result.coefficients.estimate, [reference_fit.intercept_, *reference_fit.coef_ / standard_deviations], atol=1e-9
    )
    assert result.details.descent.status == "converged"


def test_penalty_strength_is_selected_within_each_training_fold():
    model = {"x": list(WIDE.columns[:40]), "y": "y", "penalty": "lasso"}
    result, errors = fit(WIDE, **model, validate={"folds": 4}), []
    for train, test in KFold(4, shuffle=True, random_state=0).split(WIDE):
        errors += list(
            fit(WIDE.iloc[train], **model, predict=WIDE.iloc[test]).predictions.prediction
            - WIDE.y.iloc[test].to_numpy()
        )
    assert result.details.validation.test_l2 == pytest.approx(np.linalg.norm(errors))
    assert result.details.loo_rmse is None and "led by x1" in result.answer and "penalty" in result.figures


def test_duplicate_and_constant_columns_do_not_change_lasso_fit():
    baseline = fit(FRAME, x=["x", "z"], y="y", penalty={"lasso": 0.2})
    extended = fit(
        FRAME.assign(again=FRAME.x * 3, flat=0.1), x=["x", "again", "flat", "z"], y="y", penalty={"lasso": 0.2}
    )
    np.testing.assert_allclose(extended.observations.fitted, baseline.observations.fitted)


@pytest.mark.parametrize("sampled", [False, True])
def test_newey_west_runs_along_time_and_within_entity_in_any_order_of_rows(monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 100)
    model, shuffled = smf.ols("y ~ x", FRAME), FRAME.assign(day=FRAME.index).sample(frac=1, random_state=0)
    series = model.fit(cov_type="HAC", cov_kwds={"maxlags": 5, "use_correction": True})
    np.testing.assert_allclose(
        fit(shuffled, x="x", y="y", time="day", errors="newey_west").coefficients.std_error, series.bse
    )
    panel = model.fit(cov_type="hac-panel", cov_kwds={"maxlags": 2, "groups": FRAME.who})
    result = fit(shuffled, x="x", y="y", time="t", entity="who", errors={"newey_west": 2})
    np.testing.assert_allclose(result.coefficients.std_error, panel.bse)


@pytest.mark.parametrize("sampled", [False, True])
def test_two_way_cluster_errors_match_statsmodels(monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr("fitline.models.residuals.compute_sample_size", lambda width: 100)
    groups = FRAME[["who", "firm"]].to_numpy()
    reference_fit = smf.ols("y ~ x", FRAME).fit(
        cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False}
    )
    result = fit(FRAME, x="x", y="y", errors={"cluster": ["who", "firm"]})
    np.testing.assert_allclose(result.coefficients.std_error, reference_fit.bse * np.sqrt(12 / 11 * 299 / 298))
    assert "With only 12 clusters" in fit_and_render_pages(FRAME, x="x", y="y", errors={"cluster": ["who", "firm"]})[0]


@pytest.mark.parametrize("outlier", [1e3, 1e5, 1e7, 1e9])
def test_one_outlier_causes_neither_separation_nor_a_failed_check(outlier):
    frame = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6, outlier], "yes": [0, 1, 0, 0, 1, 1, 1]})
    slope = fit(frame, x="x", y="yes", family="logit").coefficients.estimate[1]
    assert slope == pytest.approx(fit_reference_glm("yes ~ x", frame[:6], "logit").params["x"], rel=1e-5)


@pytest.mark.parametrize("skew", [3, 5])
def test_a_skewed_predictor_passes_the_check(monkeypatch, skew):
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 10**6)
    rng = np.random.default_rng(1)
    x = np.exp(skew * rng.normal(size=2000))
    frame = pd.DataFrame({"x": x, "yes": rng.random(2000) < special.expit(x - 1)})
    assert fit(frame, x="x", y="yes", family="logit").coefficients.estimate[1] == pytest.approx(1, abs=0.3)


def test_y_without_residual_variation_is_reported():
    for frame in (FRAME.assign(y=FRAME.who), FRAME.assign(who=FRAME.index)):
        assert "leave no variation in y" in fit(frame, x="x", y="y", absorb="who").answer
    groups = fit(FRAME.assign(n=FRAME.n.where(FRAME.g != "a", 0)), x="x", y="n", family="poisson", by="g").groups
    assert groups.estimate.isna().tolist() == [True, False, False]


def test_normalized_sampling_weights_do_not_inflate_standard_errors():
    shares, baseline = (
        fit(FRAME.assign(w=w), x="x", y="yes", family="logit", sampling_weights="w").effects for w in (1 / 300, 1)
    )
    assert shares.std_error[0] == pytest.approx(baseline.std_error[0], rel=0.1)


@pytest.mark.parametrize("ids", [lambda who: who, lambda who: who**2 + 0.5, lambda who: "w" + who.astype(str)])
def test_held_out_rows_get_their_fixed_effect_for_any_id_dtype(ids):
    frame, is_held_out = FRAME.assign(who=ids(FRAME.who)), (FRAME.t == 0) & (FRAME.who > 20) | (FRAME.who == 30)
    result = fit(
        frame.assign(held=is_held_out),
        x="x",
        y="y",
        absorb="who",
        errors={"cluster": "who"},
        validate={"holdout": "held"},
    )
    scorable_rows = frame[is_held_out & (FRAME.who != 30)]
    errors = scorable_rows.y - smf.ols("y ~ x + C(who)", frame[~is_held_out]).fit().predict(scorable_rows)
    assert result.details.validation.test_rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result.details.validation.unscored_rows == 6


def test_zero_count_with_zero_mean_does_not_change_the_fit():
    with_outlier = pd.concat([FRAME, FRAME[:1].assign(x=-20_000, n=0)])
    actual, expected = (fit(rows, x="x", y="n", family="poisson").coefficients for rows in (with_outlier, FRAME))
    np.testing.assert_allclose(actual[["estimate", "std_error"]], expected[["estimate", "std_error"]], rtol=1e-8)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_nearly_separated_logit_passes_the_check(seed):
    x, z = np.random.default_rng(seed).normal(size=(2, 1500))
    yes = (x > 0) ^ (np.abs(x) <= np.sort(np.abs(x))[2])
    assert fit(pd.DataFrame({"x": x, "z": z, "yes": yes}), x=["x", "z"], y="yes", family="logit").details.check.passed


def test_singleton_level_is_not_most_influential_in_lasso():
    result = fit(FRAME.assign(g=FRAME.g.where(FRAME.index > 0, "lone")), x=["x", "g"], y="y", penalty={"lasso": 0.002})
    assert result.details.rows_of_leverage_one == 1
    assert result.details.influential[0].cooks_distance < 1
