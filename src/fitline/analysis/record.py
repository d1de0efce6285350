"""Assemble an analysis into its published `RegressionRecord`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fitline.analysis.analysis import Analysis, AnalysisOptions
from fitline.analysis.diagnostics import compute_vif_by_term, run_diagnostics
from fitline.analysis.effects.effect import estimate_effects_by_group
from fitline.analysis.effects.hypotheses import run_hypothesis_tests
from fitline.analysis.estimators import analyze_estimator
from fitline.analysis.prediction.explanation import decompose_difference
from fitline.analysis.prediction.new_rows import PredictionNote
from fitline.analysis.prediction.validation import compute_roc_auc
from fitline.analysis.scales import get_log_base, is_probability, match_log_transform, select_rate_unit
from fitline.analysis.staggered_adoption import detect_staggered_adoption
from fitline.config.specification import Role
from fitline.data.table import Table
from fitline.errors import ConfigError, format_unknown_name
from fitline.models.covariance.uncertainty import to_finite_or_none
from fitline.models.design.design import Design
from fitline.models.design.selection import format_missing_reason
from fitline.models.fit import RegressionResult, compute_goodness_of_fit
from fitline.models.residuals import MAX_EXTREME_RESIDUALS, MAX_INFLUENTIAL_ROWS, TopRows
from fitline.results.checks import Agreement, Assumption, VarianceInflation
from fitline.results.effects import Predictions
from fitline.results.estimates import Estimate, FTest
from fitline.results.regression import (
    AnswersPart,
    Category,
    Coefficient,
    CoefficientsPart,
    CovariancePart,
    DiagnosticsPart,
    EstimatorPart,
    InfluentialRow,
    Likelihood,
    RegressionRecord,
    ResponsePart,
    RowsPart,
    TermsPart,
    VerificationPart,
    WeightingPart,
)
from fitline.verification.convergence import compare_descent_with_direct_fit

_MAX_DISPLAYED_PREDICTIONS = 20
_ROWS_PER_EXTREME_RESIDUAL = 4  # At most a quarter of the rows are listed as extreme on each side.


def build_regression_record(
    analysis: Analysis,
    options: AnalysisOptions,
    predictions: Iterable[pl.DataFrame] | None,
    prediction_table: Table | None,
) -> RegressionRecord:
    """Return the published record. `predictions` is an iterable, so that its frames can be saved as they are read."""
    fit = analysis.fit
    design = analysis.design
    inflation = compute_vif_by_term(fit.solution, design.coding)
    answers, estimator_part, effect_agreements = _answer_questions(analysis, options, predictions, prediction_table)
    parts = (
        compute_goodness_of_fit(fit, has_likelihood=not design.model.weighting.sampling),
        _describe_response(fit, design),
        _describe_weighting(design),
        _describe_terms(design),
        _describe_rows(design),
        _describe_covariance(fit, design),
        _describe_coefficients(analysis, inflation),
        estimator_part,
        answers,
        _describe_diagnostics(analysis, inflation),
        _describe_verification(analysis, effect_agreements),
    )
    return RegressionRecord(**{key: value for part in parts for key, value in vars(part).items()})


def _answer_questions(
    analysis: Analysis,
    options: AnalysisOptions,
    predictions: Iterable[pl.DataFrame] | None,
    prediction_table: Table | None,
) -> tuple[AnswersPart, EstimatorPart, list[Agreement]]:
    """Return the answers, the estimator's own results, and the cross-check of the effects in focus."""
    fit = analysis.fit
    design = analysis.design
    randomized_column = _resolve_randomized_column(options.randomised, design) if options.randomised else None
    focus = options.focus or ([randomized_column] if randomized_column else [])
    estimator_analysis = analyze_estimator(fit, design, focus)
    answers = AnswersPart(
        effects=estimator_analysis.effects,
        effects_in_all=estimator_analysis.effect_count,
        focus_was_named=estimator_analysis.is_focus_named,
        randomised=randomized_column,
        tests=run_hypothesis_tests(fit, design, options.tests),
        groups=estimate_effects_by_group(fit, design, focus) if Role.GROUP in design.model.roles else None,
        staggered=detect_staggered_adoption(design, estimator_analysis.effects[0]),
        validation=analysis.validation_result.scores if analysis.validation_result else None,
        predictions=None if predictions is None else _summarize_predictions(predictions, prediction_table),
        explanation=decompose_difference(fit, design, options.explain) if options.explain else None,
    )
    estimator_part = EstimatorPart(
        estimator=fit.estimator.name,
        likelihood=None if fit.fitted_model.family.is_linear else _compute_likelihood_statistics(fit),
        penalty=estimator_analysis.penalty,
        two_stages=estimator_analysis.two_stages,
        event=estimator_analysis.event,
    )
    return answers, estimator_part, estimator_analysis.agreements


def _describe_response(fit: RegressionResult, design: Design) -> ResponsePart:
    response = design.model.response
    log_transform = match_log_transform(response.tree)
    return ResponsePart(
        family=design.spec.family_name,
        response=response.source,
        logged_response=log_transform.argument.source if log_transform and not log_transform.plus_one else None,
        log_base=get_log_base(response.tree),
        positive_response=bool(fit.residual_sums.sample.y.min() > 0),
        binary_response=is_probability(fit, design),
        rate_unit=select_rate_unit(fit, design),
    )


def _describe_weighting(design: Design) -> WeightingPart:
    sources = {role: expression.source for role, expression in design.model.weighting.by_role.items()}
    return WeightingPart(
        weights=sources.get("precision"),
        frequency=sources.get("frequency"),
        sampling_weights=sources.get("sampling"),
        trials=sources.get("trials"),
        exposure=sources.get("exposure"),
        offset=sources.get("offset"),
    )


def _describe_terms(design: Design) -> TermsPart:
    model = design.model
    coding = design.coding
    with_reference = {
        variable
        for term in coding.terms
        for variable, first_level in zip(term.variables, term.first_levels, strict=True)
        if first_level
    }
    return TermsPart(
        terms=[[model.variables[variable].name for variable in term] for term in model.terms],
        term_starts=[term.columns.start for term in coding.terms],
        columns_used=[column.name for column in model.value_columns],
        dated_columns=[column.name for column in model.predictor_columns if column.dtype == "date"],
        categories=[
            Category(
                coding.variable_names[variable],
                len(levels.names),
                levels.names[0] if variable in with_reference else None,
            )
            for variable, levels in coding.levels.items()
        ],
        knots={coding.variable_names[variable]: spline.knots for variable, spline in coding.splines.items()},
        absorbed={
            expression.source: design.sample_statistics.group_counts[role]
            for role, expression in model.absorbed.items()
        },
        levels_set_aside={
            model.roles[role].source: len(levels) for role, levels in design.sample_statistics.excluded_levels.items()
        },
    )


def _describe_rows(design: Design) -> RowsPart:
    dropped = design.sample_statistics.dropped_counts
    return RowsPart(
        table_rows=design.sample_statistics.row_count,
        rows_dropped=sum(dropped.values()),
        rows_dropped_by_reason=dropped,
        gaps={
            column.name: count
            for column in design.model.required_columns
            if (count := dropped.get(format_missing_reason(column)))
        },
        rows_fingerprint=design.sample_statistics.fingerprint,
        label=[column.name for column in design.table.public_label_columns],
    )


def _describe_covariance(fit: RegressionResult, design: Design) -> CovariancePart:
    model = design.model
    cluster_counts = map(design.sample_statistics.group_counts.get, (Role.CLUSTER, Role.SECOND_CLUSTER))
    return CovariancePart(
        errors=fit.covariance_estimator.name,
        errors_reason=fit.selected_covariance.reason,
        entity=model.roles[Role.ENTITY].source if Role.ENTITY in model.roles else None,
        time=model.time.name if model.time and design.sample_statistics.periods else None,
        clusters=min(filter(None, cluster_counts), default=None),
        lag=fit.covariance_estimator.lag,
    )


def _describe_coefficients(analysis: Analysis, inflation: Mapping[str, VarianceInflation]) -> CoefficientsPart:
    fit = analysis.fit
    names = analysis.design.coding.column_names
    return CoefficientsPart(
        coefficients=_build_coefficient_table(analysis, inflation),
        joint_tests=_run_joint_tests(analysis),
        dependent_terms={
            names[aliased]: [names[column] for column in kept] for aliased, kept in fit.alias_dependencies.items()
        },
        zero_terms=[
            names[column]
            for column in fit.alias_dependencies
            if not fit.residual_sums.sample.select_columns([column]).x.any()
        ],
        true_coefficients=analysis.true_coefficients,
    )


def _describe_diagnostics(analysis: Analysis, inflation: dict[str, VarianceInflation]) -> DiagnosticsPart:
    sums = analysis.fit.residual_sums
    diagnostics = run_diagnostics(analysis.fit, analysis.design)
    return DiagnosticsPart(
        diagnostics=diagnostics,
        breusch_pagan_p=diagnostics[Assumption.SPREAD].p_value if Assumption.SPREAD in diagnostics else None,
        max_cooks_distance=diagnostics[Assumption.INFLUENCE].statistic if Assumption.INFLUENCE in diagnostics else None,
        inflation=inflation,
        influential=_describe_top_rows(analysis, sums.influential_rows, MAX_INFLUENTIAL_ROWS),
        furthest=_describe_extreme_residuals(analysis),
        rows_of_leverage_one=sums.unit_leverage_count,
        first_of_leverage_one=analysis.design.get_row_labels(np.array(sums.first_unit_leverage_positions, dtype=int)),
    )


def _describe_verification(analysis: Analysis, effect_agreements: list[Agreement]) -> VerificationPart:
    assess_convergence = partial(
        compare_descent_with_direct_fit, analysis.fit, column_names=analysis.design.coding.column_names
    )
    return VerificationPart(
        descent=assess_convergence(analysis.descents.main),
        standardised_descent=assess_convergence(analysis.descents.self_tuned),
        compared_descents=list(map(assess_convergence, analysis.descents.compared)),
        check=analysis.cross_check.check.add_agreements(effect_agreements),
    )


def _compute_likelihood_statistics(fit: RegressionResult) -> Likelihood:
    """Return the deviance and the null deviance, plus the log loss and AUC for a probability model."""
    deviance = fit.solution.residual_squares
    null_deviance = deviance + fit.solution.explained_squares
    if not fit.fitted_model.family.is_probability:
        return Likelihood(deviance, null_deviance, None, None)
    scores = fit.fitted_model.compute_scores(fit.residual_sums.sample)
    weights = scores.rows.sqrt_weights**2
    # The saturated model's loss is zero for a binary response, but not for a proportion of several trials.
    saturated_loss = np.average(fit.fitted_model.family.compute_saturated_loss(scores.rows.y), weights=weights)
    log_loss = deviance / 2 / fit.cross_products.total_weight + float(saturated_loss)
    return Likelihood(
        deviance, null_deviance, log_loss, compute_roc_auc(scores.rows.y, scores.linear_predictor, weights)
    )


def _build_coefficient_table(analysis: Analysis, inflation: Mapping[str, VarianceInflation]) -> list[Coefficient]:
    """Return one row per design column: its estimate, standardized coefficient, VIF and cross-check values."""
    fit = analysis.fit
    descent = analysis.descents.main
    solution = fit.solution
    standard_deviations = fit.cross_products.standard_deviations
    classical = fit.classical_result.estimates
    kept_indices = {column: index for index, column in enumerate(solution.kept_columns.tolist())}
    vifs = {
        column: inflation[term.name].generalised
        for term in analysis.design.coding.terms
        if term.name in inflation
        for column in term.columns
    }
    rows = []
    for column, (name, estimate) in enumerate(zip(analysis.design.coding.column_names, fit.estimates, strict=True)):
        index = kept_indices.get(column)
        standardized = None
        vif = None
        reference_values = {}
        if index is not None:
            reference_coefficients = analysis.cross_check.coefficients.items()
            reference_values = {library: float(values[index]) for library, values in reference_coefficients}
            if (
                column >= solution.centering.intercept
                and standard_deviations[-1]
                and not solution.is_y_constant
                and fit.fitted_model.family.is_linear
                and fit.estimator.capabilities.has_r_squared
            ):
                standardized = float(
                    solution.coefficients[index] * standard_deviations[column] / standard_deviations[-1]
                )
            vif = vifs.get(column)
        descent_estimate = None if descent.diverged else to_finite_or_none(descent.coefficients[column])
        if column == 0 and analysis.design.model.absorbed:
            estimate = Estimate()
            descent_estimate = None
            reference_values = {}
        rows.append(
            Coefficient(
                **vars(estimate),
                term=name,
                classical_std_error=None if estimate.estimate is None else classical[column].std_error,
                estimable=column not in fit.unidentified_columns and estimate.estimate is not None,
                descent_estimate=descent_estimate,
                standardised=standardized,
                vif=vif,
                peers=reference_values,
            )
        )
    return rows


def _run_joint_tests(analysis: Analysis) -> dict[str, FTest]:
    """Return, by term name, the joint test of each estimable categorical or spline term."""
    coding = analysis.design.coding
    fit = analysis.fit
    tests = {
        term.name: fit.covariance_estimate.compute_joint_test(
            fit.solution.loadings[np.isin(fit.solution.kept_columns, term.columns)]
        )
        for term in coding.terms
        if any(variable in coding.levels or variable in coding.splines for variable in term.variables)
        and not fit.unidentified_columns.intersection(np.intersect1d(term.columns, fit.solution.kept_columns).tolist())
    }
    return {name: test for name, test in tests.items() if test}


def _describe_extreme_residuals(analysis: Analysis) -> list[InfluentialRow]:
    """Return the labeled rows with the largest positive and negative residuals, or none if they are uninformative."""
    if (
        not analysis.design.table.public_label_columns
        or analysis.fit.solution.is_perfect_fit
        or (is_probability(analysis.fit, analysis.design) and not analysis.design.model.weighting.trials)
        or not analysis.fit.solution.residual_df
    ):
        return []
    sums = analysis.fit.residual_sums
    max_count = min(MAX_EXTREME_RESIDUALS, analysis.design.sample_statistics.row_count // _ROWS_PER_EXTREME_RESIDUAL)
    return [
        row
        for rows in (sums.top_positive_residuals, sums.top_negative_residuals)
        if max_count
        for row in _describe_top_rows(analysis, rows, max_count)
    ]


def _describe_top_rows(analysis: Analysis, top_rows: TopRows, max_count: int) -> list[InfluentialRow]:
    """Return the label, fit and influence statistics of the first `max_count` of `top_rows`."""
    scores = analysis.fit.fitted_model.compute_scores(top_rows.rows.select_rows(slice(max_count)))
    columns = (scores.rows.y, scores.fitted_values, scores.leverage, scores.studentized_residual, scores.cooks_distance)
    rows = zip(
        analysis.design.get_row_labels(top_rows.positions[:max_count]),
        *(column.tolist() for column in columns),
        strict=True,
    )
    return [
        InfluentialRow(label, y, fitted, leverage, to_finite_or_none(studentized), to_finite_or_none(cooks_distance))
        for label, y, fitted, leverage, studentized, cooks_distance in rows
    ]


def _summarize_predictions(frames: Iterable[pl.DataFrame], table: Table | None) -> Predictions:
    """Consume the prediction `frames`, count their rows by status, and keep the first rows for display."""
    displayed_rows: list[dict[str, Any]] = []
    row_count = extrapolated_count = not_estimable_count = incomplete_count = 0
    for frame in frames:
        displayed_rows += frame.head(_MAX_DISPLAYED_PREDICTIONS - len(displayed_rows)).to_dicts()
        row_count += frame.height
        extrapolated_count += int(frame["extrapolation"].sum())
        not_estimable_count += int((frame["note"] == PredictionNote.NOT_ESTIMABLE).sum())
        incomplete_count += int((frame["note"] == PredictionNote.INCOMPLETE).sum())
    inputs = frame.columns[: frame.columns.index("prediction")]
    public_inputs = inputs
    if table:
        label_names = {column.name for column in table.public_label_columns}
        public_inputs = [name for name in inputs if name in label_names]
    return Predictions(
        row_count, extrapolated_count, not_estimable_count, incomplete_count, inputs, public_inputs, displayed_rows
    )


def _resolve_randomized_column(name: str, design: Design) -> str:
    """Return the table's spelling of the predictor `name`, or raise ConfigError if the model has no such predictor."""
    columns = design.model.predictor_columns
    column = design.table.find_column(name)
    if column is None or column not in columns:
        raise ConfigError(
            format_unknown_name("predictor", name, [predictor.name for predictor in columns]), ("randomised",)
        )
    return column.name
