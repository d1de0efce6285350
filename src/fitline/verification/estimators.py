"""The estimator-specific parts of the cross-check, and their registry."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar, override

import numpy as np
from scipy import stats
lazy from statsmodels.regression.linear_model import WLS

from fitline.config.specification import Role
from fitline.models.covariance.base import CLASSICAL
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.design.design import Design
from fitline.models.design.timing import COHORT_PERIOD_ROLE
from fitline.models.estimation.estimator import FitWithData
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.two_stage import FirstStageProjection, InstrumentRegressions
from fitline.models.fit import RegressionResult, add_covariance_estimate
from fitline.models.residuals import compute_sample_size
from fitline.numerics.batches import BatchStream, Centering, DesignBatch, concatenate_batches
from fitline.numerics.least_squares import EPS, Solution
from fitline.numerics.matrix import Matrix
from fitline.results.checks import Agreement, Quantity, ReferenceSource
from fitline.results.estimates import Estimate
from fitline.results.regression import SAMPLE_SEED
from fitline.verification.agreement import ROUNDING_SAFETY_FACTOR, compute_min_tolerance, make_agreement
from fitline.verification.expressions import evaluate_term
from fitline.verification.rebuild import evaluate_weighting_role
from fitline.verification.reference_fits import ReferenceDesign, StatsmodelsFit
from fitline.verification.statsmodels_comparison import verify_with_statsmodels

_MAX_REFIT_COHORTS = 4  # Includes the controls. Each cohort adds one dummy per period.
_MAX_ENTITIES_PER_COHORT = 15  # statsmodels fits this many quickly.
_MAX_REFIT_ROWS = 3000  # Keeps the refit quick in a long panel.
_EFFECT_TOLERANCE = 1e-9  # Relative to the summed terms: ε for each of a few million rows.
_ENDPOINT_TOLERANCE = 1e-5  # Relative to the critical value, at an endpoint of the interval.


class EstimatorVerifier:
    """The default verifier, for an estimator that the general checks cover."""

    needs_projected_rows: ClassVar[bool] = False  # statsmodels cannot repeat the fit from the columns and dummies.
    summary_note: ClassVar[str | None] = None  # printed above the summary of statsmodels

    def verify(self, fit: RegressionResult, design: Design, was_fully_replicated: bool) -> Iterable[Agreement]:
        """Return the additional comparisons. `was_fully_replicated` is whether statsmodels fitted this model."""
        return []


class _TwoStageVerifier(EstimatorVerifier):
    needs_projected_rows = True
    summary_note = "This is the second stage. Its residuals are those of the columns as given, as they must be."

    @override
    def verify(self, fit: RegressionResult, design: Design, was_fully_replicated: bool) -> Iterable[Agreement]:
        return verify_two_stage_fit(fit)


class _EventStudyVerifier(EstimatorVerifier):
    @override
    def verify(self, fit: RegressionResult, design: Design, was_fully_replicated: bool) -> Iterable[Agreement]:
        return [] if was_fully_replicated else verify_event_study_on_subsample(fit, design)


VERIFIERS: dict[str, EstimatorVerifier] = {"instruments": _TwoStageVerifier(), "event": _EventStudyVerifier()}


def get_verifier(fit: RegressionResult) -> EstimatorVerifier:
    """Return the verifier registered for the estimator of `fit`, or the default one."""
    return VERIFIERS.get(fit.estimator.name, EstimatorVerifier())


def verify_event_study_on_subsample(fit: RegressionResult, design: Design) -> list[Agreement]:
    """Refit the event study on a subsample of entities, and compare it with explicit interactions in statsmodels.

    This check is for tables that are too large for dummy variables.
    """
    sample = fit.residual_sums.sample
    cohorts = np.unique(sample.roles[Role.COHORT])
    sampled_cohorts = np.unique(cohorts[np.linspace(len(cohorts) - 1, 0, _MAX_REFIT_COHORTS, dtype=int)])
    cohort_entities = (
        np.unique(sample.roles[Role.ENTITY][sample.roles[Role.COHORT] == cohort]) for cohort in sampled_cohorts
    )
    entities = np.concatenate([codes[:_MAX_ENTITIES_PER_COHORT] for codes in cohort_entities])
    batches = design.batches.map_batches(
        lambda rows: rows.filter_rows(np.isin(rows.roles[Role.ENTITY], entities)).drop_frequency_weights()
    )
    rows = concatenate_batches(list(batches.evaluate_batches("sampling entities", lambda rows: rows)))
    # The limit ensures that the refit's own sample contains all the rows.
    row_count = min(len(rows), _MAX_REFIT_ROWS, compute_sample_size(design.coding.column_count))
    rows = rows.select_rows(np.sort(np.random.default_rng(SAMPLE_SEED).permutation(len(rows))[:row_count]))
    selector, recoded_rows = CovarianceSelector.from_estimator(fit.covariance_estimator).restrict_to_rows(rows)
    # The projection needs the original cell codes.
    rows = replace(recoded_rows, roles={**recoded_rows.roles, COHORT_PERIOD_ROLE: rows.roles[COHORT_PERIOD_ROLE]})
    fit_with_data = fit.estimator.refit(BatchStream.from_batches(rows), Centering.from_batch(rows, intercept=True))
    refit = add_covariance_estimate(
        fit_with_data, CovarianceSelector.from_estimator(CLASSICAL) if selector.has_one_cluster else selector
    )
    return verify_with_statsmodels(refit, []).agreements


def verify_mean_treatment_effect(fit: RegressionResult, design: Design, actual: Estimate) -> list[Agreement]:
    """Compare `actual` with the weighted mean of the treated rows' event-time coefficients, reading the table again."""
    if actual.estimate is None:
        return []
    columns = design.coding.terms[0].columns
    event_times = np.array(design.coding.levels[0].values[1:])
    shares = np.zeros(design.coding.column_count)
    for batch in design.iter_fitted_values(design.model.columns):
        row_event_times = evaluate_term(design.model.variables[0].expression.tree, design.table, batch)
        weights = np.prod(
            [evaluate_weighting_role(design, role, batch) for role in ("precision", "sampling", "frequency")], axis=0
        )
        shares[columns] += np.bincount(
            np.searchsorted(event_times, row_event_times), weights * (row_event_times >= 0), len(columns)
        )
    shares = shares[fit.solution.kept_columns] / shares.sum()
    terms = shares * fit.solution.coefficients
    agreements = [
        make_agreement(
            ReferenceSource.TABLE,
            Quantity.EFFECT,
            terms.sum() - actual.estimate,
            np.abs(terms).sum(),
            _EFFECT_TOLERANCE,
        )
    ]
    if actual.std_error:
        difference = (
            fit.covariance_estimate.compute_standard_errors(shares[None] @ fit.solution.loadings)[0] - actual.std_error
        )
        classical_error = fit.solution.sigma * np.linalg.norm(shares @ fit.solution.loadings)
        # A robust variance far below the classical one is a small difference of large terms.
        scale = max(actual.std_error, classical_error**2 / actual.std_error)
        agreements.append(
            make_agreement(ReferenceSource.TABLE, Quantity.EFFECT_ERROR, difference, scale, _EFFECT_TOLERANCE)
        )
    return agreements


def verify_two_stage_fit(fit: RegressionResult) -> Iterator[Agreement]:
    """Yield comparisons of a 2SLS fit with two explicit WLS stages in statsmodels.

    Fixed effects are projected out first, and have their own check.
    """
    regressions = InstrumentRegressions(
        FitWithData(fit.estimator, BatchStream([]), fit.sufficient_statistics, fit.fitted_model),
        fit.covariance_estimator,
    )
    projection = regressions.projection
    column_count = projection.fitted_stages.model_column_count
    augmented_rows = projection.project_augmented_rows(fit.residual_sums.sample)
    augmented_rows = replace(
        augmented_rows, y=augmented_rows.subtract_offset(augmented_rows.y - fit.solution.centering.y), offset=None
    )
    scaled_x = (augmented_rows.x - projection.fitted_stages.augmented_statistics.centering.x) / _compute_column_scales(
        projection
    )
    first_stage = regressions.regress_on_instruments(regressions.residual_combination)
    regressors = scaled_x[:, projection.fitted_stages.regressors][:, first_stage.kept_columns]
    is_full_sample = len(augmented_rows) == fit.solution.observation_count
    solution = fit.solution
    actual_coefficients = (
        solution.expand_to_all_columns(solution.centered_coefficients)
        * _compute_column_scales(projection)[:column_count]
    )
    if not is_full_sample:
        rows = replace(
            augmented_rows, columns=Matrix(scaled_x[:, :column_count]), instruments=scaled_x[:, column_count:]
        )
        estimator = replace(fit.estimator, projection=FirstStageProjection(Projection(), projection.endogenous_columns))
        solution = estimator.refit(
            BatchStream.from_batches(rows), Centering(np.zeros(column_count), 0.0, solution.centering.intercept)
        ).fitted_model.solution
        actual_coefficients = solution.expand_to_all_columns(solution.centered_coefficients)
    weights = augmented_rows.sqrt_weights**2
    second_stage_x = scaled_x[:, :column_count].copy()
    for column in projection.endogenous_columns:
        second_stage_x[:, column] = WLS(scaled_x[:, column], regressors, weights).fit().fittedvalues
    reference_fit = WLS(augmented_rows.y, second_stage_x[:, solution.kept_columns], weights).fit()
    magnitude = np.abs(reference_fit.params).max() + np.sqrt(np.average(augmented_rows.y**2, weights=weights))
    tolerance = max(compute_min_tolerance(fit), ROUNDING_SAFETY_FACTOR * EPS * reference_fit.condition_number**2)
    yield make_agreement(
        ReferenceSource.STATSMODELS,
        Quantity.TWO_STAGES,
        reference_fit.params - actual_coefficients[solution.kept_columns],
        magnitude,
        tolerance,
    )
    if (
        is_full_sample
        and fit.covariance_estimate.anderson_rubin
        and len(fit.covariance_estimate.anderson_rubin.coefficients.T) == 1
        and not projection.roles
    ):
        yield from _verify_anderson_rubin_endpoints(
            fit, projection.endogenous_columns[0], augmented_rows, regressors, first_stage
        )


def _compute_column_scales(projection: FirstStageProjection) -> np.ndarray:
    """Return the root mean square of each centered regressor and instrument, with 1 in place of 0."""
    cross_products = projection.fitted_stages.augmented_statistics.cross_products
    scales = np.sqrt(np.diag(cross_products.products)[:-1] / cross_products.total_weight)
    return np.where(scales > 0, scales, 1)


def _verify_anderson_rubin_endpoints(
    fit: RegressionResult, column: int, augmented_rows: DesignBatch, x: np.ndarray, first_stage: Solution
) -> Iterator[Agreement]:
    """Yield a check of each endpoint of the Anderson-Rubin interval of the endogenous `column`.

    When y - endpoint * column is regressed on the first-stage regressors `x`, the t-value of the single instrument
    must equal its critical value.
    """
    estimate = fit.estimates[column]
    for endpoint in [] if estimate.ci_low is None else [estimate.ci_low, estimate.ci_high]:
        residual_rows = replace(
            augmented_rows,
            y=augmented_rows.y - endpoint * (augmented_rows.x[:, column] - fit.solution.centering.x[column]),
        )
        columns = ReferenceDesign.from_original(residual_rows, x, first_stage.centering.intercept)
        reference_fit = StatsmodelsFit(
            columns, fit.covariance_estimator, first_stage, fit.residual_sums.unit_leverage_count
        )
        critical_t = stats.t.ppf(0.975, reference_fit.dfs[-1])
        difference = abs(reference_fit.coefficients[-1]) / reference_fit.standard_errors[-1] - critical_t
        yield make_agreement(
            ReferenceSource.STATSMODELS, Quantity.WEAK_INTERVAL, difference, critical_t, _ENDPOINT_TOLERANCE
        )
