"""Iteratively reweighted least squares (IRLS): reweight, project and solve until convergence."""

import operator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fitline.errors import DataError
from fitline.models.estimation.fitted import FittedModel, make_working_rows
from fitline.models.estimation.projection import Projection
from fitline.models.estimation.solvers import Solver
from fitline.models.families import Family
from fitline.numerics.batches import BatchStream, DesignBatch, choose_subsample_stride, concatenate_batches
from fitline.numerics.least_squares import Solution, VarianceSource
from fitline.numerics.sufficient_statistics import QRFactor, SufficientStatistics, compute_sufficient_statistics

_MAX_ITERATIONS = 100
_STEP_TOLERANCE = 1e-9  # A step's length is the RMS change in the linear predictor, under the working weights.
_NEAR_CONVERGENCE_STEP = 3e-7  # Below this length, a step that fails to shrink is rounding error.
_LOSS_TOLERANCE = 1e-10  # A step may increase the loss by this fraction.
_FINAL_LOSS_TOLERANCE = 1e-6  # Applies near convergence, where a full step is safe.
_MIN_DIVERGING_CHANGE = 0.5  # A separated row's linear predictor grows by about 1 in every iteration.
# Bounds the change in any row's linear predictor. The row's weight lags by the square, and HC3 magnifies that error.
_MAX_CONVERGED_CHANGE = 1e-6
_MIN_SEPARATED_CHANGE = 1e-3  # A row counts as separated if a diverging step changes it by more.
_ADVERSE_CHANGE_TOLERANCE = 1e-12  # An adverse change below this fraction of the largest change counts as zero.
# Applies once the loss is stationary. A single outlier also diverges for a while, but worsens the fit of other rows.
_FINAL_ADVERSE_CHANGE_TOLERANCE = 1e-7
# A column is reported if its part in a diverging step exceeds this fraction of the largest part.
_MIN_SEPARATING_SHARE = 0.05


class SeparationError(DataError):
    """The `columns` predict y perfectly in some observations, so the likelihood has no finite maximum."""

    def __init__(self, columns: list[int], observation_count: int) -> None:
        super().__init__("the terms predict y perfectly in some rows (separation).")
        self.columns = columns
        self.rows = observation_count


class _ReferenceLosses(NamedTuple):
    """The weighted loss totals that are the same in every iteration."""

    saturated: float
    constant: float
    at_zero: float  # with every coefficient zero


@dataclass(frozen=True)
class _IterationSums:
    """The result of one pass over the rows: the working QR factor, the loss, and the effect of the last step."""

    factor: QRFactor
    loss: float
    max_change: float  # in the linear predictor of any row
    max_adverse_change: float  # in a direction that can increase the row's loss
    changed_observation_count: int

    def __add__(self, other: _IterationSums) -> _IterationSums:
        return _IterationSums(
            self.factor + other.factor,
            self.loss + other.loss,
            max(self.max_change, other.max_change),
            max(self.max_adverse_change, other.max_adverse_change),
            self.changed_observation_count + other.changed_observation_count,
        )


@dataclass(frozen=True)
class _ConvergenceState:
    """The outcome of the last accepted iteration, with which the next iteration is compared."""

    loss: float
    step_length: float = np.inf
    was_stationary: bool = False

    def is_loss_acceptable(self, new_loss: float) -> bool:
        """Return whether `new_loss` is finite and exceeds the previous loss by no more than rounding error."""
        tolerance = _LOSS_TOLERANCE if self.step_length > _NEAR_CONVERGENCE_STEP else _FINAL_LOSS_TOLERANCE
        return bool(np.isfinite(new_loss) and new_loss <= self.loss + tolerance * abs(self.loss))

    def is_step_negligible(self, new_step_length: float) -> bool:
        """Return whether the new step is below the tolerance, or is small and has stopped shrinking."""
        return new_step_length < _STEP_TOLERANCE or self.step_length <= new_step_length < _NEAR_CONVERGENCE_STEP

    def has_converged(self, is_stationary: bool, max_predictor_change: float) -> bool:
        """Return whether two consecutive steps were negligible, or this one was and the last changed no row much."""
        return is_stationary and (self.was_stationary or max_predictor_change < _MAX_CONVERGED_CHANGE)


def _halve_step(point: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `point` moved back by half of the `step` that led to it, and the halved step."""
    half_step = step / 2
    return point - half_step, half_step


@dataclass(frozen=True)
class IRLS:
    """The fitting loop of a generalized linear model.

    A `point` is the coefficients of the centered columns, followed by the effect of each absorbed level. A `step` is
    the difference between two points.
    """

    family: Family
    projection: Projection
    solver: Solver
    sufficient_statistics: SufficientStatistics  # under the prior weights
    kept_columns: np.ndarray  # the linearly independent columns, which do not depend on the weights
    batches: BatchStream

    @property
    def _column_count(self) -> int:
        return len(self.sufficient_statistics.centering.x)

    @property
    def _mean_y(self) -> float:
        return float(self.sufficient_statistics.cross_products.means[-1])

    def fit_model(self) -> FittedModel:
        """Iterate to convergence and return the fitted model.

        Raise SeparationError if the coefficients diverge, and DataError if the iteration fails to converge.
        """
        losses, subsample = self._compute_reference_losses()
        point, state = self._initialize_iteration(losses, subsample)
        step = point
        for _ in range(_MAX_ITERATIONS):
            projection, sums = self._reweight_and_project(point, step)
            if not state.is_loss_acceptable(sums.loss):
                point, step = _halve_step(point, step)
                continue
            solution, next_step, step_length = self._solve_newton_step(projection, sums.factor, point)
            is_stationary = state.is_step_negligible(step_length)
            self._check_separation(sums, step, is_loss_stationary=state.was_stationary and is_stationary)
            if not np.isfinite(step_length):
                break
            step = next_step
            point = point + step
            if state.has_converged(is_stationary, sums.max_change):
                return self._build_fitted_model(projection, solution, point, losses, sums.loss)
            state = _ConvergenceState(sums.loss, step_length, is_stationary)
        raise DataError(
            "Newton's method did not converge. Look for extreme values, or for terms that predict y almost perfectly."
        )

    def _initialize_iteration(
        self, losses: _ReferenceLosses, subsample: DesignBatch | None
    ) -> tuple[np.ndarray, _ConvergenceState]:
        """Return the starting point, from a fit to `subsample` if possible, and the state that judges its loss."""
        warm_start = self._fit_subsample(subsample) if subsample else None
        if warm_start is None:
            return self._compute_initial_point(), _ConvergenceState(loss=np.inf)
        # A warm start can fit a row outside the subsample very badly. Bounding the loss subjects it to step halving.
        return warm_start, _ConvergenceState(loss=2 * losses.at_zero - losses.saturated)

    def _check_separation(self, sums: _IterationSums, step: np.ndarray, is_loss_stationary: bool) -> None:
        """Raise SeparationError if `step` changed some linear predictors greatly and worsened the fit of no row."""
        tolerance = _FINAL_ADVERSE_CHANGE_TOLERANCE if is_loss_stationary else _ADVERSE_CHANGE_TOLERANCE
        if sums.max_change > _MIN_DIVERGING_CHANGE and sums.max_adverse_change < tolerance * sums.max_change:
            raise SeparationError(self._find_separating_columns(step), sums.changed_observation_count)

    def _compute_reference_losses(self) -> tuple[_ReferenceLosses, DesignBatch | None]:
        """Return the reference losses, and a subsample of the rows if a warm start would save time."""
        stride = (
            None
            if self.projection.roles
            else choose_subsample_stride(self.sufficient_statistics.factor.observation_count, self._column_count)
        )

        def sum_batch_losses(rows: DesignBatch) -> tuple[list[float], DesignBatch | None]:
            losses = (
                self.family.compute_saturated_loss(rows.y),
                self.family.compute_loss_constant(rows.y, rows.denominator),
                self.family.compute_loss(rows.y, rows.add_offset(np.zeros(len(rows)))),
            )
            return [rows.apply_weights(loss).sum() for loss in losses], rows.subsample_observations(
                stride
            ) if stride else None

        sums, subsamples = zip(*self.batches.evaluate_batches("reweighting", sum_batch_losses), strict=True)
        return _ReferenceLosses(*np.sum(sums, axis=0).tolist()), concatenate_batches(subsamples) if stride else None

    def _fit_subsample(self, subsample: DesignBatch) -> np.ndarray | None:
        """Return the centered coefficients of a fit to `subsample`, or None if it fails or keeps other columns."""
        batches = BatchStream.from_batches(subsample)
        statistics = compute_sufficient_statistics(batches, self.sufficient_statistics.centering)
        if np.ptp(subsample.y) and np.array_equal(self.solver.solve(statistics, 0.0).kept_columns, self.kept_columns):
            with suppress(DataError):
                solution = replace(self, sufficient_statistics=statistics, batches=batches).fit_model().solution
                return solution.expand_to_all_columns(solution.centered_coefficients)
        return None

    def _compute_initial_point(self) -> np.ndarray:
        """Return the point after one iteration whose working weights are computed from y itself."""
        level_count = len(self.projection.compute_level_effects(np.zeros(self._column_count)))
        origin = np.zeros(self._column_count + level_count)
        projection, sums = self._reweight_and_project(origin, None)
        return self._solve_newton_step(projection, sums.factor, origin)[1]

    def _reweight_and_project(self, point: np.ndarray, step: np.ndarray | None) -> tuple[Projection, _IterationSums]:
        """Return the projection refitted under the working weights at `point`, and the sums of the projected rows.

        `step` is the step that led to `point`. If it is None, the weights are computed from y itself.
        """
        centering = self.sufficient_statistics.centering

        def compute_linear_predictors(rows: DesignBatch, *points: np.ndarray) -> list[np.ndarray]:
            centered = rows.columns.center_columns(centering.x)
            parts = (np.split(vector, [self._column_count]) for vector in points)
            return [centered @ slopes + self.projection.sum_row_effects(rows, effects) for slopes, effects in parts]

        @np.errstate(all="ignore")
        def reweight_rows(rows: DesignBatch, linear_predictor: np.ndarray | None = None) -> DesignBatch:
            linear_predictor = (
                rows.add_offset(compute_linear_predictors(rows, point)[0])
                if linear_predictor is None
                else linear_predictor
            )
            if step is not None:
                return make_working_rows(
                    self.family, rows, linear_predictor, rows.y - self.family.inverse_link(linear_predictor)
                )
            mean = self.family.compute_initial_mean(rows.y, self._mean_y)
            initial_predictor = self.family.link(mean)
            working = make_working_rows(self.family, rows, initial_predictor, rows.y - mean)
            return replace(working, y=working.y + (initial_predictor - linear_predictor))

        projection = self.projection.refit_with_weights(self.batches.map_batches(reweight_rows), centering)

        @np.errstate(all="ignore")
        def sum_batch(rows: DesignBatch) -> _IterationSums:
            linear_predictor, change = compute_linear_predictors(rows, point, point if step is None else step)
            linear_predictor = rows.add_offset(linear_predictor)
            factor = QRFactor.from_matrix(
                centering.center_and_weight(projection.transform(reweight_rows(rows, linear_predictor))),
                rows.observation_count,
            )
            loss = float(rows.apply_weights(self.family.compute_loss(rows.y, linear_predictor)).sum())
            return _IterationSums(factor, loss, *self._measure_predictor_change(rows, linear_predictor, change))

        return projection, reduce(operator.add, self.batches.evaluate_batches("reweighting", sum_batch))

    def _measure_predictor_change(
        self, rows: DesignBatch, linear_predictor: np.ndarray, change: np.ndarray
    ) -> tuple[float, float, int]:
        """Return the largest absolute `change`, the largest adverse one, and the number of observations changed.

        A change is not adverse if it is towards a bound that the row's y is on, since that always lowers the loss.
        """
        change = change / (1 + np.abs(linear_predictor) / _MAX_ITERATIONS)  # Rounding error grows with the predictor.
        low, high = self.family.bounds
        max_adverse_change = max((change * (rows.y < high)).max(), -(change * (rows.y > low)).min())
        distances = np.abs(change)
        return (
            float(distances.max()),
            float(max_adverse_change),
            int(rows.apply_frequencies(distances > _MIN_SEPARATED_CHANGE).sum()),
        )

    def _solve_newton_step(
        self, projection: Projection, factor: QRFactor, point: np.ndarray
    ) -> tuple[Solution, np.ndarray, float]:
        """Return the weighted least-squares solution, the step from `point` to it, and the length of that step."""
        coefficients = point[: self._column_count]
        statistics = replace(self.sufficient_statistics, factor=factor.add_fitted_values(coefficients))
        solution = projection.add_absorbed_statistics(
            self.solver.solve(statistics, projection.numerical_error, self.kept_columns)
        )
        change = solution.expand_to_all_columns(solution.centered_coefficients) - coefficients
        squares = np.sum((factor.r[:, :-1] @ change) ** 2) + solution.absorbed_squares
        with np.errstate(all="ignore"):
            typical_weight = self.family.compute_fisher_information(self.family.link(np.array([self._mean_y])))[0]
        step_length = float(
            np.sqrt(squares / (self.sufficient_statistics.cross_products.total_weight * typical_weight))
        )
        return solution, np.append(change, projection.compute_level_effects(change)), step_length

    def _find_separating_columns(self, step: np.ndarray) -> list[int]:
        """Return the indices of the columns that contribute materially to the diverging `step`."""
        contributions = (
            np.abs(step[: self._column_count]) * self.sufficient_statistics.cross_products.standard_deviations[:-1]
        )
        return np.flatnonzero(
            contributions > max(_MIN_SEPARATING_SHARE * contributions.max(), _MIN_SEPARATED_CHANGE)
        ).tolist()

    def _build_fitted_model(
        self, projection: Projection, solution: Solution, point: np.ndarray, losses: _ReferenceLosses, loss: float
    ) -> FittedModel:
        """Return the model at the converged `point`, with the deviance in place of the residual sum of squares."""
        coefficients, level_effects = np.split(point, [self._column_count])
        deviance = 2 * max(loss - losses.saturated, 0.0)
        null_deviance = 2 * (losses.at_zero - losses.saturated)
        if self.sufficient_statistics.centering.intercept:
            null_deviance = deviance if self._column_count == 1 else self._compute_null_deviance(losses.saturated)
        solution = replace(
            solution,
            residual_squares=deviance,
            explained_squares=max(null_deviance - deviance, 0.0),
            absorbed_squares=0.0,
            rounding_squares=0.0,
            variance=VarianceSource.KNOWN,
        )
        log_likelihood = -(loss + losses.constant)
        return FittedModel(
            self.family, projection.replace_level_effects(level_effects, coefficients), solution, log_likelihood
        )

    def _compute_null_deviance(self, saturated_loss: float) -> float:
        """Return the deviance of the intercept-only model, which fits the mean of y unless there is an offset."""
        rows = self.batches.get_first_batch()
        if rows is None or rows.offset is None:
            mean = np.array([self._mean_y])
            loss = self.sufficient_statistics.cross_products.total_weight * float(
                self.family.compute_loss(mean, self.family.link(mean))[0]
            )
            return 2 * (loss - saturated_loss)
        batches = self.batches.map_batches(partial(DesignBatch.select_columns, columns=[0]))
        null_model = IRLS(
            self.family,
            Projection(),
            self.solver,
            self.sufficient_statistics.select_columns([0]),
            self.kept_columns[:1],
            batches,
        )
        return null_model.fit_model().solution.residual_squares
