"""Select the figures of a regression and compute their data."""

from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from fitline.analysis.analysis import Analysis
from fitline.analysis.effects.averages import compute_mean_design_rows, find_free_columns, find_terms_with_variables
from fitline.analysis.effects.counterfactuals import Predictors, Subject, format_predictor_value
from fitline.analysis.effects.population import Population
from fitline.analysis.plots.plot_data import PlotData
from fitline.data.table import Column
from fitline.models.fit import RegressionResult
from fitline.numerics.descent import DescentResult
from fitline.results.effects import Shape
from fitline.results.plots import (
    Curves,
    DescentPlots,
    DescentTrace,
    DiagnosticPlots,
    FocusView,
    LevelMeans,
    PlotAxis,
    PlottedRows,
    RegressionPlots,
    Scatter,
)
from fitline.results.regression import RegressionRecord
from fitline.verification.convergence import compute_descent_distances

_MAX_LEVEL_COUNT = 40  # More levels do not fit on one axis.
_MAX_TERM_COUNT = 50  # In a larger model, the first predictor is not the default focus of fit.png.
_MIN_RELATIVE_EXCESS_COST = 1e-16  # A smaller excess cost is rounding error.
_CURVATURE_TOLERANCE = 1e-13  # A direction with less than this fraction of the largest curvature is flat.
_GRID_POINT_COUNT = 40
_POINTS_PER_SPLINE_SEGMENT = 20  # Enough for a smooth curve.
_MAX_FOCUS_LEVELS = 30
_MAX_LINES = 7
_MAX_AVERAGED_ROWS = 2000
_TERCILE_MEDIANS = (1 / 6, 1 / 2, 5 / 6)  # As quantile levels.


def make_regression_plots(analysis: Analysis, record: RegressionRecord) -> RegressionPlots:
    """Compute the data of every figure that applies to this regression."""
    data = PlotData(analysis, record)
    model = analysis.design.model
    sums = analysis.fit.residual_sums
    validated = analysis.validation_result
    has_added_variables = (
        len(model.input_columns) > 1 and record.capabilities.has_standard_errors and not record.likelihood
    )
    return RegressionPlots(
        record=record,
        rows=PlottedRows(
            data.observed,
            data.fitted,
            data.row_scores.residual,
            data.highlight_labels,
            len(sums.sample),
            len(sums.influential_rows.rows),
        ),
        input_count=len(model.input_columns),
        fit=_make_fit_view(data),
        diagnostics=_make_diagnostic_plots(data) if record.diagnostics and not record.perfect else None,
        validation=Scatter(validated.predicted * record.rate_unit, validated.actual * record.rate_unit)
        if validated
        else None,
        added_variables=data.compute_added_variable_plots() if has_added_variables else {},
        comparable_coefficients=data.compute_scaled_coefficients() if len(model.variables) > 1 else None,
        penalty_path=analysis.fit.estimator.solver.get_penalty_path(),
        descent=make_descent_plots(analysis),
    )


def _make_fit_view(data: PlotData) -> Curves | LevelMeans | FocusView | None:
    """Return the first view that suits the model: the raw rows with the fit, or else adjusted rows."""
    record = data.record
    compares_shares = record.binary_response and record.focus_effects[0].shape in (Shape.SWITCH, Shape.LEVEL)
    if data.can_plot_unadjusted_rows and not compares_shares:
        if curves := data.compute_curves():
            return curves
        level_means = data.compute_level_means()
        if level_means and len(level_means.levels) <= _MAX_LEVEL_COUNT:
            return level_means
    has_focus = len(record.terms) <= _MAX_TERM_COUNT or record.focus_was_named
    return make_focus_view(data) if has_focus and record.capabilities.supports_prediction else None


def _make_diagnostic_plots(data: PlotData) -> DiagnosticPlots:
    residuals, residual_trend = data.compute_residual_plot()
    distribution = data.compute_calibration_plot() if data.record.likelihood else data.compute_qq_plot()
    return DiagnosticPlots(residuals, residual_trend, distribution, data.compute_leverage_plot())


def compute_excess_costs(fit: RegressionResult, descent: DescentResult, self_tuned: DescentResult) -> np.ndarray:
    """Return the cost minus its minimum at each recorded iteration, in units of y and floored at rounding error.

    Without a closed-form solution, the minimum is the final cost of the `self_tuned` run.
    """
    if descent.costs is not None:
        assert self_tuned.costs is not None
        min_cost = self_tuned.costs[-1] * (2 if descent.settings.loss == "mse" else 1)
        return np.maximum(
            np.nan_to_num(descent.costs - min_cost, nan=np.inf),
            _MIN_RELATIVE_EXCESS_COST * abs(min_cost) or _MIN_RELATIVE_EXCESS_COST,
        )
    floor = (
        _MIN_RELATIVE_EXCESS_COST * fit.cross_products.products[-1, -1] / fit.cross_products.total_weight
        or _MIN_RELATIVE_EXCESS_COST
    )
    with np.errstate(over="ignore"):
        return np.maximum(
            compute_descent_distances(fit, descent, fit.cross_products) ** 2
            / (1 if descent.settings.loss == "mse" else 2),
            floor,
        )


def compute_cost_contours(fit: RegressionResult, descent: DescentResult) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the contours, with shape (contours, points, 2), of a two-coefficient cost function.

    Coordinates are those in which gradient descent ran.
    """
    start = descent.trajectory.points[0]
    minimum = np.linalg.lstsq(
        descent.initial_hessian, descent.initial_hessian @ start - descent.initial_gradient, rcond=_CURVATURE_TOLERANCE
    )[0]
    if descent.settings.learning_rate is not None and fit.solution.rank == 2:
        minimum = fit.solution.coefficients
    curvatures, eigenvectors = np.linalg.eigh(descent.initial_hessian)
    angles = np.linspace(0, 2 * np.pi, 121)
    unit_contour = np.column_stack([np.cos(angles), np.sin(angles)]) / np.sqrt(
        np.maximum(curvatures, _CURVATURE_TOLERANCE * curvatures[-1])
    )
    radius = np.sqrt(abs((start - minimum) @ descent.initial_hessian @ (start - minimum))) or 1.0
    radii = radius * np.array([1.25, 1, 0.75, 0.5, 0.25, 0.1, 0.03])
    return minimum, minimum + radii[:, None, None] * (unit_contour @ eigenvectors.T)


def make_descent_plots(analysis: Analysis) -> DescentPlots:
    """Return the convergence trace of each gradient descent run, with contours for a two-coefficient model."""
    fit = analysis.fit
    descents = analysis.descents
    has_contours = (
        descents.main.costs is None
        and analysis.design.coding.column_count == 2
        and bool(fit.solution.centering.intercept)
        and (descents.main.settings.learning_rate is not None or fit.solution.rank == 2)
    )

    def make_trace(descent: DescentResult, with_contours: bool = False) -> DescentTrace:
        return DescentTrace(
            method=descent.settings.method,
            learning_rate=descent.settings.learning_rate,
            has_stable_rate=bool(descent.max_stable_rate),
            follows_a_sample=descent.is_warm_started,
            diverged=descent.diverged,
            iterations=descent.trajectory.iterations,
            excess_costs=compute_excess_costs(fit, descent, descents.self_tuned),
            points=descent.trajectory.points,
            contours=compute_cost_contours(fit, descent) if with_contours else None,
        )

    main = make_trace(descents.main, has_contours)
    self_tuned = make_trace(descents.self_tuned, has_contours)
    return DescentPlots(main, self_tuned, list(map(make_trace, descents.compared)), fit.solution.rank)


@dataclass(frozen=True)
class SubjectAxis(PlotAxis):
    """A plot axis with the predictor that it shows."""

    subject: Subject
    row_values: np.ndarray  # The predictor's value in each plotted row.


def make_focus_view(data: PlotData) -> FocusView | None:
    """Return the fit and the adjusted rows along the focus predictor, with one line per value of any moderator.

    Return None if the effect cannot be plotted.
    """
    fit = data.analysis.fit
    design = data.analysis.design
    effect = data.record.focus_effects[0]
    if effect.shape in (Shape.CONSTANT, Shape.ENTANGLED, Shape.APART):
        return None
    predictors = Predictors(fit, design)
    subjects = [design.table.get_column(subject) if isinstance(subject, str) else subject for subject in effect.moved]
    if effect.shape is Shape.INTERACTION:
        # An interaction's contrast may omit a squared term that the curve needs.
        subjects = [
            predictors.get_subjects(subject)[0] if isinstance(subject, int) else subject for subject in subjects
        ]
    running_variable = next((design.table.get_column(held.name) for held in effect.at if held.is_meeting), None)
    if len(subjects) == 1:
        subjects += [running_variable] if running_variable else _find_moderators(predictors, subjects[0])
    axes = [_make_axis(data, predictors, subject) for subject in subjects[:2]]
    if effect.shape is Shape.INTERACTION or running_variable:
        axes.sort(key=lambda axis: -len(axis.values))
    x_axis = axes[0]
    group_axis = _discretize_axis(axes[1]) if len(axes) > 1 else None
    if x_axis.levels and len(x_axis.levels) > _MAX_FOCUS_LEVELS:
        return None
    group_settings = (
        [predictors.make_assignment(group_axis.subject, value) for value in group_axis.values.tolist()]
        if group_axis
        else [{}]
    )
    settings = [
        predictors.make_assignment(x_axis.subject, value) | fixed
        for fixed in group_settings
        for value in x_axis.values.tolist()
    ]
    terms = find_terms_with_variables(design, predictors.get_affected_variables(settings[0]))
    sample_positions = fit.residual_sums.sample_positions
    rows = compute_mean_design_rows(
        Population(
            design, sample_positions[:: len(sample_positions) // _MAX_AVERAGED_ROWS + 1], uses_frequency_weights=False
        ),
        terms,
        settings,
    )
    held_columns = np.setdiff1d(
        np.arange(design.coding.column_count), [column for term in terms for column in term.columns]
    )
    rows[:, held_columns] = (fit.cross_products.means[:-1] + fit.solution.centering.x)[held_columns]
    sample = fit.residual_sums.sample
    offset = None if sample.offset is None else np.full(len(rows), np.average(sample.offset, weights=sample.weights))
    predicted = data.predict_bands(rows, np.nan, offset)
    if not np.isfinite(predicted["prediction"]).all():
        return None
    bands = [
        {name: values.reshape(len(group_settings), -1)[group] for name, values in predicted.items()}
        for group in range(len(group_settings))
    ]
    groups = (
        np.abs(group_axis.row_values[:, None] - group_axis.values).argmin(axis=1)
        if group_axis
        else np.zeros(len(x_axis.row_values), int)
    )
    lines = np.array([np.interp(x_axis.row_values, x_axis.values, band["prediction"]) for band in bands])
    y = fit.fitted_model.family.adjust_response(data.observed, data.fitted, lines[groups, np.arange(len(groups))])
    if group_axis and not x_axis.levels:
        bands = [
            _mask_outside_range(band, x_axis.values, x_axis.row_values[groups == group])
            for group, band in enumerate(bands)
        ]
    return FocusView(x_axis, group_axis, groups, data.make_scatter(x_axis.row_values, y), bands)


def _find_moderators(predictors: Predictors, subject: Subject) -> list[Subject]:
    """Return the predictors on which the effect of `subject` depends, through an interaction or a derived product."""
    counterfactual = predictors.make_counterfactual(subject)
    terms = find_terms_with_variables(predictors.design, counterfactual.variables)
    interacting = (
        variable_index
        for term in terms
        for variable_index in term.variables
        if variable_index not in counterfactual.variables
    )
    moderators = [moderator for variable_index in interacting for moderator in predictors.get_subjects(variable_index)]
    free_columns = find_free_columns(predictors.design, terms, counterfactual.start[1])
    for index, variable in enumerate(predictors.variables):
        if index not in counterfactual.variables and variable.expression.columns[0] in free_columns:
            moderators += predictors.get_subjects(index)
    return [moderator for moderator in moderators if moderator != subject]


def _mask_outside_range(band: dict[str, np.ndarray], grid: np.ndarray, row_values: np.ndarray) -> dict[str, np.ndarray]:
    """Set `band` to NaN where `grid` is more than one grid step outside the range of `row_values`."""
    step = grid[1] - grid[0]
    is_in_range = (row_values.min(initial=np.inf) - step < grid) & (grid < row_values.max(initial=-np.inf) + step)
    return {name: np.where(is_in_range, values, np.nan) for name, values in band.items()}


def _make_axis(data: PlotData, predictors: Predictors, subject: Subject) -> SubjectAxis:
    """Return the axis for `subject`: its levels, 0 and 1, or a regular grid over its range."""
    if isinstance(subject, Column):
        name = subject.name
        dtype = subject.dtype
        row_values = data.evaluate_on_rows(itemgetter(subject.key), subject)
    else:
        expression = predictors.variables[subject].expression
        name = expression.source
        dtype = expression.dtype
        row_values = data.get_variable_values(subject)
        if levels := predictors.design.coding.levels.get(subject):
            return SubjectAxis(name, False, np.arange(len(levels.names)), levels.names, subject, row_values)
    if np.isin(row_values, (0, 1)).all():
        return SubjectAxis(name, False, np.array([0.0, 1.0]), ["0", "1"], subject, row_values)
    point_count = max(
        [
            _GRID_POINT_COUNT,
            *(_POINTS_PER_SPLINE_SEGMENT * spline.df for spline in predictors.design.coding.splines.values()),
        ]
    )
    return SubjectAxis(
        name, dtype == "date", np.linspace(row_values.min(), row_values.max(), point_count), None, subject, row_values
    )


def _discretize_axis(axis: SubjectAxis) -> SubjectAxis | None:
    """Return `axis` with one value per line: its levels, or low, middle and high values.

    Return None for too many levels.
    """
    if axis.levels:
        return axis if len(axis.levels) <= _MAX_LINES else None
    values = np.unique(np.quantile(axis.row_values, _TERCILE_MEDIANS, method="inverted_cdf"))
    names = [
        f"near {format_predictor_value(value, 'date') if axis.dated else f'{value:.4g}'}" for value in values.tolist()
    ]
    return replace(axis, values=values, levels=names)
