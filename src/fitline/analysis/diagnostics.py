"""Tests of the model's assumptions, and variance inflation factors.

A concern requires both significance and a large effect size, so large tables are not flagged for trivial departures.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special, stats
from scipy.linalg import lapack

from fitline.models.covariance.base import Dispersion
from fitline.models.covariance.uncertainty import compute_f_test
from fitline.models.design.coding import Coding
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult
from fitline.numerics.least_squares import EPS, Solution, VarianceSource
from fitline.numerics.matrix import Matrix
from fitline.results.checks import HIGH_VIF, Assumption, Diagnostic, Tails, VarianceInflation

DIAGNOSTIC_SIGNIFICANCE_LEVEL = 0.01
# Effect-size thresholds for a concern. docs/methods.md lists them.
_MIN_EXPLAINED_SHARE = 0.01  # R² of the auxiliary regression in the RESET and Breusch-Pagan tests.
_SKEWNESS_THRESHOLD = 0.5  # The threshold for excess kurtosis is twice this value.
_AUTOCORRELATION_THRESHOLD = 0.2
_AUTOCORRELATION_Z_THRESHOLD = 3
_MAX_REVERSAL_RATIO = 0.4  # Reverse steps per forward step, in a table sorted within groups of four or more.
_MIN_REVERSAL_SIZE_RATIO = 2  # Mean reverse step divided by mean forward step.
_COOKS_DISTANCE_THRESHOLD = 0.5
_MISCALIBRATION_THRESHOLD = 0.01  # χ² per row.
_MAX_SHAPIRO_ROWS = 5000  # SciPy's p-value is inaccurate for more rows.
_MIN_NORMALITY_RESIDUAL_DF = 3
_CALIBRATION_BIN_COUNT = 10
_MIN_CALIBRATION_BINS = 5
_RESET_RANK_TOLERANCE = 1e-9  # Relative to the sum of squares of the RESET terms.
_RANK_TOLERANCE = 1e-11  # Relative to the largest eigenvalue of the scaled cross-products.
_ZERO_VARIANCE_TOLERANCE = 1e-12  # Relative to the mean square.
_MAX_EXPONENT = 700  # exp() overflows a float slightly above this value.


def _compute_design_effect(fit: RegressionResult, design: Design) -> float:
    """Return Kish's design effect: the inflation of a statistic that treats sampling weights as precision weights."""
    if not design.model.weighting.sampling:
        return 1.0
    rows = fit.residual_sums.sample
    weights = rows.sqrt_weights**2 if rows.denominator is None else rows.sqrt_weights**2 / rows.denominator
    return float(np.mean(weights**2) / np.mean(weights) ** 2)


def _run_reset_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Run Ramsey's RESET test for nonlinearity, or return None if the test is undefined."""
    rank = fit.solution.rank
    design_products, power_products, (residual_products,) = np.split(fit.residual_sums.curvature_products, [rank, -1])
    eigenvalues, eigenvectors = np.linalg.eigh(power_products - design_products.T @ design_products)
    is_independent = eigenvalues > _RESET_RANK_TOLERANCE * np.trace(power_products)
    df = fit.solution.residual_df - int(is_independent.sum())
    if not is_independent.any() or df < 1 or rank == fit.solution.centering.intercept:
        return None
    explained_share = min(
        float(
            np.sum((residual_products @ eigenvectors[:, is_independent]) ** 2 / eigenvalues[is_independent])
            / fit.residual_sums.power_sums[1]
        ),
        1 - EPS,
    )
    test = compute_f_test(
        explained_share / (1 - explained_share) * df / is_independent.sum() / _compute_design_effect(fit, design),
        is_independent.sum(),
        df,
    )
    return Diagnostic(
        "RESET",
        test.f_value,
        test.p_value,
        explained_share,
        test.p_value < DIAGNOSTIC_SIGNIFICANCE_LEVEL and explained_share > _MIN_EXPLAINED_SHARE,
    )


def _run_breusch_pagan_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Test for heteroskedasticity with Koenker's studentized Breusch-Pagan test, which is lmtest's default."""
    n = fit.solution.observation_count
    products = fit.residual_sums.heteroskedasticity_products
    mean_correction = fit.residual_sums.power_sums[1] ** 2 / n
    total_squares = fit.residual_sums.power_sums[3] - mean_correction
    if products.shape[1] == 1:
        explained_squares = np.sum(products**2)
        column_count = len(products)
    else:
        scales = np.sqrt(np.diag(products))
        scaled = products[:, -1] / scales
        coefficients, _, rank, _ = np.linalg.lstsq(
            products[:, :-1] / np.outer(scales, scales), scaled, rcond=_RANK_TOLERANCE
        )
        explained_squares = coefficients @ scaled
        column_count = int(rank)
    if column_count < 2 or total_squares <= _ZERO_VARIANCE_TOLERANCE * mean_correction:
        return None
    explained_share = max(float((explained_squares - mean_correction) / total_squares), 0.0)
    p_value = float(special.chdtrc(column_count - 1, n * explained_share))
    adjusted_share = explained_share - (column_count - 1) / n
    return Diagnostic(
        "Breusch-Pagan",
        n * explained_share,
        p_value,
        explained_share,
        p_value < DIAGNOSTIC_SIGNIFICANCE_LEVEL and adjusted_share > _MIN_EXPLAINED_SHARE,
    )


def _run_normality_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Test the residuals for normality: Shapiro-Wilk for small tables, Jarque-Bera otherwise."""
    n = fit.solution.observation_count
    m1, m2, m3, m4 = (fit.residual_sums.power_sums / n).tolist()
    variance = m2 - m1**2
    if fit.solution.residual_df < _MIN_NORMALITY_RESIDUAL_DF or variance < _ZERO_VARIANCE_TOLERANCE * m2:
        return None
    skewness = (m3 - 3 * m1 * m2 + 2 * m1**3) / variance**1.5
    excess_kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2 - 3
    if n == len(fit.residual_sums.sample) <= _MAX_SHAPIRO_ROWS:
        name = "Shapiro-Wilk"
        residuals = fit.fitted_model.compute_scores(fit.residual_sums.sample).weighted_residual / fit.solution.sigma
        statistic, p_value = map(float, stats.shapiro(residuals))
    else:
        name = "Jarque-Bera"
        statistic = n / 6 * (skewness**2 + excess_kurtosis**2 / 4)
        p_value = float(special.chdtrc(2, statistic))
    effect_size = max(abs(skewness), abs(excess_kurtosis) / 2)
    pattern = Tails.HEAVY if excess_kurtosis > 0 else Tails.LIGHT
    if abs(skewness) > _SKEWNESS_THRESHOLD:
        pattern = Tails.LONG_UPPER if skewness > 0 else Tails.LONG_LOWER
    return Diagnostic(
        name,
        statistic,
        p_value,
        effect_size,
        p_value < DIAGNOSTIC_SIGNIFICANCE_LEVEL and effect_size > _SKEWNESS_THRESHOLD,
        pattern,
    )


def _run_durbin_watson_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Test the residuals for serial correlation, unless there is no time column and the rows are sorted by y."""
    if not design.model.time and _is_sorted(fit.residual_sums.sample.y):
        return None
    statistic = fit.residual_sums.successive_difference_squares / float(fit.residual_sums.power_sums[1])
    correlation = 1 - statistic / 2
    is_concern = abs(correlation) > max(
        _AUTOCORRELATION_THRESHOLD, _AUTOCORRELATION_Z_THRESHOLD / fit.solution.residual_df**0.5
    )
    return Diagnostic("Durbin-Watson", statistic, None, correlation, is_concern)


def _is_sorted(y: np.ndarray) -> bool:
    """Return whether `y` appears to be sorted, overall or within groups.

    In sorted groups, most steps have one sign and a few large reversals undo them, unlike in a trend.
    """
    steps = np.diff(y)
    reverse_steps, forward_steps = sorted([steps[steps > 0], -steps[steps < 0]], key=len)
    return len(reverse_steps) <= _MAX_REVERSAL_RATIO * len(forward_steps) and (
        not len(reverse_steps) or reverse_steps.mean() > _MIN_REVERSAL_SIZE_RATIO * forward_steps.mean()
    )


def _check_cooks_distance(fit: RegressionResult, design: Design) -> Diagnostic | None:
    if not len(fit.residual_sums.influential_rows.values):
        return None
    largest = float(fit.residual_sums.influential_rows.values[0])
    return Diagnostic("Largest Cook's distance", largest, None, largest, largest > _COOKS_DISTANCE_THRESHOLD)


def _check_collinearity(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Report the largest per-column variance inflation factor, or return None for fewer than two terms."""
    terms = compute_vif_by_term(fit.solution, design.coding)
    if len(terms) < 2:
        return None
    largest = max(term.per_column for term in terms.values())
    return Diagnostic("Largest VIF", largest, None, largest, largest > HIGH_VIF)


def compute_calibration_bins(fit: RegressionResult) -> np.ndarray:
    """Return weighted sums within deciles of the fitted value, with shape (4, bins).

    The rows are the total weight and the sums of the fitted values, of y and of the variance.
    """
    family = fit.fitted_model.family
    scores = fit.fitted_model.compute_scores(fit.residual_sums.sample)
    rows = scores.rows
    edges = np.unique(
        np.quantile(
            scores.linear_predictor, np.arange(1, _CALIBRATION_BIN_COUNT) / _CALIBRATION_BIN_COUNT, method="lower"
        )
    )
    bins = np.searchsorted(edges, scores.linear_predictor)
    variances = family.inverse_link_derivative(scores.linear_predictor) / family.compute_score_factor(
        scores.linear_predictor
    )
    summands = (np.ones(len(rows)), scores.fitted_values, rows.y, variances)
    sums = np.array([np.bincount(bins, rows.apply_weights(values)) for values in summands])
    return sums[:, sums[0] > 0]


def _run_hosmer_lemeshow_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Test calibration across deciles of the fitted value, or return None if there are too few bins."""
    bins = compute_calibration_bins(fit)
    _, fitted, observed, variances = bins[:, bins[-1] > 0]  # A bin with zero variance cannot be tested.
    if len(fitted) < _MIN_CALIBRATION_BINS:
        return None
    # Divide by any overdispersion, which would otherwise look like miscalibration.
    dispersion = _run_dispersion_test(fit, design)
    overdispersion = max(dispersion.statistic, 1.0) if dispersion else 1.0
    statistic = float(
        np.sum((observed - fitted) ** 2 / variances) / overdispersion / _compute_design_effect(fit, design)
    )
    p_value = float(special.chdtrc(len(fitted) - 2, statistic))
    effect_size = statistic / len(fit.residual_sums.sample)
    return Diagnostic(
        "Hosmer-Lemeshow",
        statistic,
        p_value,
        effect_size,
        p_value < DIAGNOSTIC_SIGNIFICANCE_LEVEL and effect_size > _MISCALIBRATION_THRESHOLD,
    )


def _run_dispersion_test(fit: RegressionResult, design: Design) -> Diagnostic | None:
    """Test a count model for overdispersion with Pearson's χ². Return None for other models."""
    if not design.model.weighting.has_count_response(fit.fitted_model.family):
        return None
    dispersion = Dispersion(float(fit.residual_sums.power_sums[1]), fit.solution.residual_df)
    ratio = dispersion.ratio
    return Diagnostic("Pearson dispersion", ratio, dispersion.p_value, ratio, dispersion.is_overdispersed)


DIAGNOSTICS: frozendict[Assumption, Callable[[RegressionResult, Design], Diagnostic | None]] = frozendict(
    {
        Assumption.CURVATURE: _run_reset_test,
        Assumption.SPREAD: _run_breusch_pagan_test,
        Assumption.NORMALITY: _run_normality_test,
        Assumption.INDEPENDENCE: _run_durbin_watson_test,
        Assumption.INFLUENCE: _check_cooks_distance,
        Assumption.COLLINEARITY: _check_collinearity,
        Assumption.CALIBRATION: _run_hosmer_lemeshow_test,
        Assumption.DISPERSION: _run_dispersion_test,
    }
)


def run_diagnostics(fit: RegressionResult, design: Design) -> dict[Assumption, Diagnostic]:
    """Run every diagnostic that applies to this fit."""
    if fit.solution.is_perfect_fit or not fit.solution.residual_df or not fit.residual_sums.power_sums[1]:
        return {}
    testable = fit.estimator.testable_assumptions - design.model.weighting.untestable_assumptions
    results = {assumption: DIAGNOSTICS[assumption](fit, design) for assumption in Assumption if assumption in testable}
    return {assumption: result for assumption, result in results.items() if result}


def compute_vif_by_term(solution: Solution, coding: Coding) -> dict[str, VarianceInflation]:
    """Return each term's generalized variance inflation factor, or nothing if there is no intercept to center on."""
    by_term = {}
    r_factor = None
    for term in coding.terms if coding.intercept and solution.variance is not VarianceSource.PENALIZED else []:
        columns = np.arange(*np.searchsorted(solution.kept_columns, [term.columns.start, term.columns.stop]))
        if len(columns) == 1:
            by_term[term.name] = VarianceInflation(
                float(solution.variance_inflation_factors[columns[0]]),
                float(solution.variance_inflation_factors[columns[0]]),
            )
        elif len(columns):
            r_factor = lapack.dtrtri(solution.r_inverse)[0] if r_factor is None else r_factor
            # GVIF = det(the term's centered cross-products) · det(the term's block of their inverse).
            # The other terms jointly have the same GVIF, and may have far fewer columns.
            smaller_block = min(columns, np.delete(np.arange(solution.rank), [0, *columns]), key=len)
            log_gvif = _compute_gram_log_determinant(r_factor[1:, smaller_block]) + _compute_gram_log_determinant(
                solution.r_inverse[smaller_block].T
            )
            by_term[term.name] = VarianceInflation(
                math.exp(min(log_gvif, _MAX_EXPONENT)), math.exp(log_gvif / len(columns))
            )
    return by_term


def _compute_gram_log_determinant(columns: np.ndarray) -> float:
    """Return log det(XᵀX) for the matrix X of `columns`."""
    return 2 * float(np.log(np.abs(np.diag(Matrix(columns).compute_r_factor()))).sum())
