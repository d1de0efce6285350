"""The gradient descent fit and its objectives. It uses no factorization, so it can verify the direct fit."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
from scipy import sparse

from fitline.config.descent import DescentPlan, DescentRun
from fitline.errors import ConfigError, format_unknown_name
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator
from fitline.models.families import Family
from fitline.numerics.batches import BatchStream, Centering, DesignBatch, choose_subsample_stride, concatenate_batches
from fitline.numerics.descent import Coordinates, DescentResult, DescentSettings, run_descent
from fitline.numerics.doubling import QuadraticObjective
from fitline.numerics.optimizers import Objective, StopReason
from fitline.numerics.sufficient_statistics import CrossProducts

_WARM_START_SETTINGS = DescentSettings("adaptive", iterations=500, tolerance=1e-8)
# Relative to the largest curvature. Along a flatter axis, the sample is separated or its columns are dependent.
_MIN_CURVATURE_RATIO = 1e-6
_LOSS_CACHE_SIZE = 1000  # Optimizers request the value and the gradient at a point separately.
# The cost of a step that passes over the rows, in the units of limits.LOOPED_WORK.
_COST_PER_ELEMENT = 6
_EXTRA_ELEMENTS_PER_ROW = 4  # Accounts for evaluating the family's functions.
_COST_PER_PASS = 5_000_000


def make_standardized_coordinates(
    family: Family, cross_products: CrossProducts, centering: Centering, projected_batches: BatchStream
) -> Coordinates:
    """Return the standardized coordinates of a self-tuning run, with the origin near the intercept-only fit."""
    if family.is_linear:
        return Coordinates.from_standardized_columns(cross_products, centering)
    linear_predictor = family.link(cross_products.means[-1:])
    rows = projected_batches.get_first_batch()
    assert rows is not None
    offset = 0.0 if rows.offset is None else np.average(rows.offset, weights=rows.row_weights)
    return Coordinates.from_scaled_columns(
        cross_products,
        centering,
        1.0,
        float(linear_predictor[0] - offset),
        family.compute_fisher_information(linear_predictor)[0] ** 0.5,
    )


def warm_start_coordinates(
    loss: TotalLoss, observation_count: int, total_weight: float, coordinates: Coordinates
) -> Coordinates:
    """Return coordinates that start at the optimum of a subsample and whiten the full loss's curvature there.

    This saves steps on a large table, where each step is a pass over the rows. Return `coordinates` unchanged for a
    small table or a linear family, or if the subsample's fit is unusable.
    """
    stride = choose_subsample_stride(observation_count, len(coordinates.origin))
    if stride is None or loss.family.is_linear:
        return coordinates
    sample = concatenate_batches(
        list(loss.batches.evaluate_batches("descending", lambda rows: rows.subsample_observations(stride)))
    )
    sample_weight = sample.apply_weights(np.ones(len(sample))).sum()
    sample_loss = MeanLoss(
        TotalLoss(loss.family, BatchStream.from_batches(sample), loss.centering), coordinates, 1 / sample_weight
    )
    run = run_descent(lambda _: sample_loss, coordinates, _WARM_START_SETTINGS, {})
    if run.trajectory.stop_reason is not StopReason.TOLERANCE:
        return coordinates
    recentered = replace(coordinates, origin=run.centered_trajectory[-1], is_warm_started=True)
    full_loss = MeanLoss(loss, recentered, 1 / total_weight)
    origin = np.zeros(len(coordinates.origin))
    if not full_loss.compute_value(origin) < sample_loss.compute_value(origin):
        return coordinates  # The subsample lacks an outlier.
    curvatures, eigenvectors = np.linalg.eigh(full_loss.compute_hessian(origin))
    if curvatures[0] <= _MIN_CURVATURE_RATIO * curvatures[-1]:
        return coordinates
    return replace(recentered, basis=coordinates.basis @ eigenvectors / np.sqrt(curvatures))


def make_objective(
    estimator: Estimator, cross_products: CrossProducts, loss: TotalLoss, loss_name: str, coordinates: Coordinates
) -> Objective:
    """Return the function that descent minimizes in `coordinates`, including any penalty."""
    factor = (2 if loss_name == "mse" else 1) / coordinates.y_scale**2
    if not estimator.family.is_linear:
        return MeanLoss(loss, coordinates, factor / cross_products.total_weight)
    return estimator.solver.add_penalty(
        make_squared_error_objective(cross_products, coordinates, factor), cross_products, coordinates, factor
    )


def make_squared_error_objective(
    cross_products: CrossProducts, coordinates: Coordinates, factor: float
) -> QuadraticObjective:
    """Return `factor` times half the weighted mean squared error, computed from the cross-products alone."""
    basis = sparse.csr_array(coordinates.basis)
    products = cross_products.products * (factor / cross_products.total_weight)
    residual = np.append(-coordinates.origin, 1.0)
    residual_products = products @ residual
    hessian = basis.T @ products[:-1, :-1] @ basis
    return QuadraticObjective(
        (hessian + hessian.T) / 2, residual_products[:-1] @ basis, float(residual @ residual_products) / 2
    )


class TotalLoss:
    """The negative log-likelihood as a function of the centered coefficients. Results are cached by point."""

    def __init__(self, family: Family, batches: BatchStream, centering: Centering) -> None:
        self.family = family
        self.batches = batches
        self.centering = centering
        self.get_gradient_and_value = lru_cache(_LOSS_CACHE_SIZE)(self._compute_gradient_and_value)
        self.get_hessian = lru_cache(1)(self._compute_hessian)

    def _compute_gradient_and_value(self, centered_coefficients: tuple[float, ...]) -> np.ndarray:
        """Return the gradient of the loss with its value appended, of shape (columns + 1,)."""

        @np.errstate(all="ignore")
        def sum_batch(rows: DesignBatch) -> np.ndarray:
            x = rows.columns.center_columns(self.centering.x)
            linear_predictor = rows.add_offset(x @ np.array(centered_coefficients))
            derivatives = (self.family.inverse_link(linear_predictor) - rows.y) * self.family.compute_score_factor(
                linear_predictor
            )
            return np.append(
                x.compute_weighted_sums(rows.apply_weights(derivatives)),
                rows.apply_weights(self.family.compute_loss(rows.y, linear_predictor)).sum(),
            )

        return sum(self.batches.evaluate_batches("descending", sum_batch), np.zeros(len(centered_coefficients) + 1))

    def _compute_hessian(self, centered_coefficients: tuple[float, ...]) -> np.ndarray:
        """Return the expected Hessian of the loss, of shape (columns, columns)."""

        def sum_batch(rows: DesignBatch) -> np.ndarray:
            x = rows.columns.center_columns(self.centering.x)
            information = self.family.compute_fisher_information(rows.add_offset(x @ np.array(centered_coefficients)))
            return x.scale_rows(np.sqrt(rows.apply_weights(information))).compute_gram_matrix()

        return sum(self.batches.evaluate_batches("descending", sum_batch), np.zeros((len(centered_coefficients),) * 2))


@dataclass(frozen=True)
class MeanLoss:
    """The objective `factor` times `loss`, as a function of a point in `coordinates`."""

    loss: TotalLoss
    coordinates: Coordinates
    factor: float
    scale: float = 1.0

    def _to_centered_coefficients(self, point: np.ndarray) -> tuple[float, ...]:
        """Return the centered coefficients at `point`, as a tuple that can be a cache key."""
        return tuple((self.coordinates.basis @ point + self.coordinates.origin).tolist())

    def compute_value(self, point: np.ndarray) -> float:
        return float(self.loss.get_gradient_and_value(self._to_centered_coefficients(point))[-1] * self.factor)

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        return (
            self.loss.get_gradient_and_value(self._to_centered_coefficients(point))[:-1]
            * self.factor
            @ self.coordinates.basis
        )

    def compute_hessian(self, point: np.ndarray) -> np.ndarray:
        basis = self.coordinates.basis
        return basis.T @ self.loss.get_hessian(self._to_centered_coefficients(point)) @ basis * self.factor


@dataclass(frozen=True)
class DescentResults:
    """The configured run, the run with default settings, and the runs under `descent.compare`."""

    main: DescentResult
    self_tuned: DescentResult  # with the default settings, regardless of the config
    compared: list[DescentResult]


def run_descents(
    estimator: Estimator, design: Design, cross_products: CrossProducts, plan: DescentPlan
) -> DescentResults:
    """Run every descent in `plan`, and one with default settings, on the projected rows of `design`."""
    projected_batches = design.batches.map_batches(estimator.projection.transform)
    coordinates = make_standardized_coordinates(estimator.family, cross_products, design.centering, projected_batches)
    loss = TotalLoss(estimator.family, projected_batches, design.centering)
    coordinates = warm_start_coordinates(
        loss, design.sample_statistics.observation_count, cross_products.total_weight, coordinates
    )
    step_cost = 0
    if not estimator.family.is_linear:
        step_cost = (
            _COST_PER_ELEMENT
            * design.sample_statistics.row_count
            * (design.coding.column_count + _EXTRA_ELEMENTS_PER_ROW)
            + _COST_PER_PASS
        )

    def run_with_config(run_config: DescentRun, is_configured: bool = True) -> DescentResult:
        objective_factory = partial(make_objective, estimator, cross_products, loss, run_config.loss)
        return run_descent(
            objective_factory,
            coordinates,
            _resolve_settings(estimator, run_config),
            resolve_starting_values(run_config, design),
            step_cost,
            is_configured,
        )

    main = run_with_config(plan, is_configured=bool(plan.model_dump(exclude_defaults=True)))
    is_default = main.settings == _resolve_settings(estimator, DescentRun()) and not plan.start
    inherited = plan.model_dump(include={"loss", "start", "iterations", "tolerance"})
    # Not validated again, since `run_descent` caps inherited `iterations` that exceed the limit of a run's method.
    compared = [run_with_config(other.model_copy(update=inherited | other.dump_set_keys())) for other in plan.compare]
    return DescentResults(main, main if is_default else run_with_config(DescentRun(), is_configured=False), compared)


def _resolve_settings(estimator: Estimator, run: DescentRun) -> DescentSettings:
    """Return the settings of `run`, with the method replaced where the solver or the family requires another."""
    method = estimator.solver.descent_method or run.method
    if method == "fixed" and run.learning_rate is None and not estimator.family.is_linear:
        method = "adaptive"  # Each step is a pass over the rows, so steps must be few.
    return DescentSettings(method, run.learning_rate, run.iterations, run.tolerance, run.loss)


def resolve_starting_values(run: DescentRun, design: Design) -> dict[int, float]:
    """Return `run.start` keyed by design column index. Raise ConfigError if it names an unknown term."""
    positions = {name.casefold(): position for position, name in enumerate(design.coding.column_names)}
    for name in run.start:
        if name.casefold() not in positions:
            raise ConfigError(format_unknown_name("term", name, design.coding.column_names), ("descent", "start"))
    return {positions[name.casefold()]: value for name, value in run.start.items()}
