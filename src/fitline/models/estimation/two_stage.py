"""Two-stage least squares, computed as least squares on projected rows.

Each endogenous column is replaced by its first-stage fit, and its residual times its coefficient is added to the
offset. The coefficients, residuals and scores are then those of 2SLS, under any covariance estimator.

The augmented columns are the model's columns, then the instruments, then y, all centered. A `combination` is a vector
of weights on the augmented columns.
"""

from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np

from fitline.errors import DataError, format_list
from fitline.models.covariance.base import CLASSICAL, ClassicalCovariance, CovarianceEstimator
from fitline.models.covariance.selection import CovarianceSelector, SelectedCovariance
from fitline.models.covariance.uncertainty import AndersonRubin, CovarianceEstimate, compute_row_space_basis
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator, FitWithData
from fitline.models.estimation.fitted import FittedModel
from fitline.models.estimation.projection import Projection
from fitline.numerics.batches import BatchStream, Centering, DesignBatch
from fitline.numerics.least_squares import Solution, solve_least_squares
from fitline.numerics.matrix import Matrix
from fitline.numerics.sufficient_statistics import (
    CrossProducts,
    QRFactor,
    SufficientStatistics,
    compute_sufficient_statistics,
)
from fitline.results.checks import Assumption
from fitline.results.estimates import FTest

# Lee, McCrary, Moreira and Porter (2022): below this F the t test with one instrument can exceed its nominal size.
_STRONG_INSTRUMENT_F = 104.7


@dataclass(frozen=True)
class TwoStageFit:
    """The first-stage regressions, and the second-stage coefficients of the endogenous columns."""

    augmented_statistics: SufficientStatistics
    model_column_count: int
    regressors: list[int]  # of the first stage: the exogenous columns, and then the instruments
    # (augmented columns without y, endogenous): maps a row to its first-stage residuals
    residual_weights: np.ndarray
    coefficients: np.ndarray  # (endogenous,)


@dataclass(frozen=True)
class FirstStageProjection(Projection):
    """The projection that replaces each endogenous column with its first-stage fitted values."""

    inner_projection: Projection  # applied first, to the instruments too
    endogenous_columns: list[int]
    stages: TwoStageFit | None = None
    pass_count = 3
    assumptions = frozenset({Assumption.SPREAD, Assumption.INDEPENDENCE})

    @property
    def fitted_stages(self) -> TwoStageFit:
        """The result of `fit`, which must have been called."""
        assert self.stages
        return self.stages

    def fit(self, batches: BatchStream, centering: Centering) -> Self:
        augmented_batches = batches.map_batches(append_instruments)
        first_batch = augmented_batches.get_first_batch()
        assert first_batch is not None
        column_count = len(centering.x)
        augmented_centering = replace(
            centering, x=np.append(centering.x, Centering.from_batch(first_batch, centering.intercept).x[column_count:])
        )
        inner = self.inner_projection.fit(augmented_batches, augmented_centering)
        inner, augmented = inner.zero_absorbed_columns(
            compute_sufficient_statistics(augmented_batches.map_batches(inner.transform), augmented_centering)
        )
        regressors = np.setdiff1d(np.arange(len(augmented_centering.x)), self.endogenous_columns).tolist()
        residuals = np.eye(len(augmented.factor.r))[:, self.endogenous_columns]
        for residual in residuals.T:
            stage = regress_combination(augmented, inner, regressors, residual)
            residual[regressors] = -stage.expand_to_all_columns(stage.centered_coefficients)
        fitted_factor = augmented.factor.r.copy()
        fitted_factor[:, self.endogenous_columns] -= augmented.factor.r @ residuals
        second_stage = solve_least_squares(
            QRFactor.from_matrix(
                Matrix(fitted_factor[:, [*range(column_count), -1]]), augmented.factor.observation_count
            ),
            centering,
        )
        coefficients = second_stage.expand_to_all_columns(second_stage.centered_coefficients)[self.endogenous_columns]
        return replace(
            self,
            inner_projection=inner,
            stages=TwoStageFit(augmented, column_count, regressors, residuals[:-1], coefficients),
        )

    def project_augmented_rows(self, rows: DesignBatch) -> DesignBatch:
        """Return `rows` with the instruments appended, as zeros if absent, and the inner projection applied."""
        if rows.instruments is None:
            rows = replace(
                rows,
                instruments=np.zeros((len(rows), len(self.fitted_stages.residual_weights) - rows.columns.column_count)),
            )
        return self.inner_projection.transform(append_instruments(rows))

    def transform(self, rows: DesignBatch) -> DesignBatch:
        """Return `rows` with first-stage fits in the endogenous columns.

        Rows without instruments, which are rows to predict, get only the inner projection.
        """
        stages = self.fitted_stages
        column_count = rows.columns.column_count
        augmented = self.project_augmented_rows(rows)
        x = augmented.x[:, :column_count]
        if rows.instruments is None:
            return replace(augmented, columns=Matrix(x), instruments=None)
        residuals = augmented.columns.center_columns(stages.augmented_statistics.centering.x) @ stages.residual_weights
        x[:, self.endogenous_columns] -= residuals
        offset = augmented.add_offset(residuals @ stages.coefficients)
        return replace(augmented, columns=Matrix(x), offset=offset, instruments=augmented.x[:, column_count:])

    @property
    def _model_column_indices(self) -> list[int]:
        """The indices of the model's columns and of y among the augmented columns."""
        return [*range(self.fitted_stages.model_column_count), -1]

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def roles(self) -> list[str]:
        return self.inner_projection.roles

    @property
    def numerical_error(self) -> np.ndarray | float:
        return np.broadcast_to(
            self.inner_projection.numerical_error, len(self.fitted_stages.augmented_statistics.factor.r)
        )[self._model_column_indices]

    def add_absorbed_statistics(self, solution: Solution) -> Solution:
        return self.inner_projection.add_absorbed_statistics(solution)

    def has_identified_effects(self, rows: DesignBatch) -> np.ndarray:
        return self.inner_projection.has_identified_effects(rows)

    def compute_leverage(self, rows: DesignBatch) -> np.ndarray | float:
        return self.inner_projection.compute_leverage(rows)

    def compute_original_standard_deviations(self, cross_products: CrossProducts) -> np.ndarray:
        return self.inner_projection.compute_original_standard_deviations(
            self.fitted_stages.augmented_statistics.cross_products
        )[self._model_column_indices]


def append_instruments(rows: DesignBatch) -> DesignBatch:
    """Return `rows` with the instruments as additional design columns."""
    assert rows.instruments is not None
    columns = np.empty((len(rows), rows.columns.column_count + rows.instruments.shape[1]), order="F")
    return replace(rows, columns=Matrix(np.concatenate([rows.x, rows.instruments], axis=1, out=columns)))


def regress_combination(
    augmented: SufficientStatistics, inner: Projection, regressors: list[int], combination: np.ndarray
) -> Solution:
    """Regress a `combination` of the augmented columns on `regressors`, using only their QR factor."""
    r = augmented.factor.r
    factor = QRFactor.from_matrix(
        Matrix(np.column_stack([r[:, regressors], r @ combination])), augmented.factor.observation_count
    )
    noise = np.broadcast_to(inner.numerical_error, len(r))
    centering = Centering(augmented.centering.x[regressors], 0.0, augmented.centering.intercept)
    return inner.add_absorbed_statistics(
        solve_least_squares(factor, centering, np.append(noise[regressors], noise @ np.abs(combination)))
    )


@dataclass(frozen=True)
class InstrumentRegressions:
    """Regressions on the instruments under the fit's own covariance, for the first-stage and exclusion tests."""

    fit_with_data: FitWithData
    covariance_estimator: CovarianceEstimator

    @property
    def projection(self) -> FirstStageProjection:
        assert isinstance(self.fit_with_data.fitted_model.projection, FirstStageProjection)
        return self.fit_with_data.fitted_model.projection

    @property
    def unit_combinations(self) -> np.ndarray:
        """The identity matrix, whose row i is the combination that selects augmented column i."""
        return np.eye(len(self.projection.fitted_stages.augmented_statistics.factor.r))

    @property
    def residual_combination(self) -> np.ndarray:
        """The combination of the augmented columns that equals the fit's residual."""
        solution = self.fit_with_data.fitted_model.solution
        return (
            self.unit_combinations[-1] - solution.centered_coefficients @ self.unit_combinations[solution.kept_columns]
        )

    def regress_on_instruments(self, combination: np.ndarray) -> Solution:
        """Return the regression of `combination` on the exogenous columns and the instruments."""
        stages = self.projection.fitted_stages
        return regress_combination(
            stages.augmented_statistics, self.projection.inner_projection, stages.regressors, combination
        )

    def get_instrument_loadings(self, solution: Solution) -> np.ndarray:
        """Return loadings (instruments, rank) that span what the instruments add to the exogenous columns."""
        stages = self.projection.fitted_stages
        return np.eye(solution.rank)[
            solution.kept_columns >= stages.model_column_count - len(self.projection.endogenous_columns)
        ]

    def estimate_covariances(self, combinations: list[np.ndarray]) -> list[CovarianceEstimate]:
        """Regress each of `combinations` on the instruments, and return their covariance estimates from one pass."""
        stages = self.projection.fitted_stages
        solutions = list(map(self.regress_on_instruments, combinations))
        choice = CovarianceSelector.from_estimator(self.covariance_estimator)

        def compute_batch_sums(rows: DesignBatch) -> list[list[Any]]:
            augmented = self.projection.project_augmented_rows(rows)
            centered = augmented.columns.center_columns(
                stages.augmented_statistics.centering.x,
                augmented.subtract_offset(augmented.y - stages.augmented_statistics.centering.y),
            )
            regressors = replace(augmented.select_columns(stages.regressors), offset=None)
            scores = (
                FittedModel(self.fit_with_data.fitted_model.family, Projection(), solution).compute_scores(
                    replace(regressors, y=centered @ item)
                )
                for solution, item in zip(solutions, combinations, strict=True)
            )
            return [
                choice.compute_batch_sums(replace(item, projection=self.projection.inner_projection)) for item in scores
            ]

        totals: list[list[Any]] = [[None, 0.0] for _ in solutions]
        if not isinstance(self.covariance_estimator, ClassicalCovariance):
            for by_regression in self.fit_with_data.batches.evaluate_batches(
                "testing the instruments", compute_batch_sums
            ):
                totals = list(map(choice.merge_sums, totals, by_regression, strict=True))
        return [choice.select_covariance(total, item).estimate for total, item in zip(totals, solutions, strict=True)]

    def compute_instrument_f_test(self, regression: CovarianceEstimate) -> FTest | None:
        """Return the joint test that the instruments' coefficients in `regression` are zero."""
        return regression.compute_wald_test(self.get_instrument_loadings(regression.solution).T)

    def compute_first_stage_coefficients(self) -> np.ndarray:
        """Return the first stages' coefficients of the orthonormal instruments, of shape (instruments, endogenous)."""
        stages = map(self.regress_on_instruments, self.unit_combinations[self.projection.endogenous_columns])
        return np.column_stack(
            [self.get_instrument_loadings(stage) @ stage.orthonormal_coefficients for stage in stages]
        )

    def compute_overidentification_test(self) -> FTest | None:
        """Return the test that the residuals are uncorrelated with the surplus instruments, or None without any."""
        coefficients = self.compute_first_stage_coefficients()
        surplus_directions = np.linalg.svd(coefficients)[0][:, coefficients.shape[1] :]
        if not surplus_directions.size:
            return None
        (regression,) = self.estimate_covariances([self.residual_combination])
        return regression.compute_wald_test(
            compute_row_space_basis(surplus_directions.T @ self.get_instrument_loadings(regression.solution))
        )

    def compute_conditional_f_values(self) -> list[float]:
        """Return Sanderson and Windmeijer's first-stage F of each endogenous column, conditional on the others."""
        coefficients = self.compute_first_stage_coefficients()
        instrument_count, endogenous_count = coefficients.shape
        columns = self.unit_combinations[self.projection.endogenous_columns]
        combinations = []
        for index, column in enumerate(columns):
            shares = np.linalg.lstsq(np.delete(coefficients, index, axis=1), coefficients[:, index])[0]
            combinations.append(column - shares @ np.delete(columns, index, axis=0))
        tests = filter(None, map(self.compute_instrument_f_test, self.estimate_covariances(combinations)))
        return [test.f_value * instrument_count / (instrument_count - endogenous_count + 1) for test in tests]


def _add_anderson_rubin_interval(selected: SelectedCovariance, fit_with_data: FitWithData) -> SelectedCovariance:
    """Return `selected` with the Anderson-Rubin interval if the only endogenous column is weakly instrumented."""
    instrument_regressions = InstrumentRegressions(fit_with_data, selected.estimator)
    projection = instrument_regressions.projection
    solution = fit_with_data.fitted_model.solution
    if len(projection.endogenous_columns) > 1 or solution.is_perfect_fit:
        return selected
    if projection.endogenous_columns[0] not in solution.kept_columns:
        return selected
    loading = solution.r_inverse[solution.kept_columns == projection.endogenous_columns[0]][0]
    unit = float(np.linalg.norm(loading) * solution.sigma)
    column = instrument_regressions.unit_combinations[projection.endogenous_columns[0]] * unit
    regressions = instrument_regressions.estimate_covariances(
        [instrument_regressions.residual_combination, column + instrument_regressions.residual_combination, column]
    )
    first_stage = instrument_regressions.compute_instrument_f_test(regressions[-1])
    if first_stage is None or first_stage.f_value > _STRONG_INSTRUMENT_F:
        return selected
    basis = instrument_regressions.get_instrument_loadings(regressions[0].solution)
    residual_covariance, sum_covariance, column_covariance = (
        regression.compute_covariance(basis) for regression in regressions
    )
    hotelling_df = first_stage.residual_df + (len(basis) - 1) * bool(regressions[0].df_correction)
    anderson_rubin = AndersonRubin(
        loading=loading,
        unit=unit,
        coefficients=np.array(
            [basis @ regression.solution.orthonormal_coefficients for regression in regressions[::2]]
        ),
        covariances=np.array(
            [residual_covariance, sum_covariance - residual_covariance - column_covariance, column_covariance]
        ),
        residual_df=first_stage.residual_df,
        wald_to_f_factor=first_stage.residual_df / hotelling_df / len(basis),
    )
    return replace(selected, estimate=replace(selected.estimate, anderson_rubin=anderson_rubin))


def _require_enough_instruments(instrument_regressions: InstrumentRegressions, design: Design) -> None:
    """Raise DataError if there are fewer independent instruments than endogenous columns."""
    usable_count, required_count = instrument_regressions.compute_first_stage_coefficients().shape
    if usable_count < required_count:
        terms = format_list([design.coding.column_names[column] for column in design.endogenous_columns], 6)
        redundant_count = len(design.model.instruments.columns) - usable_count
        explanation = (
            f" ({redundant_count} more add{'s' * (redundant_count == 1)} "
            "nothing to the other terms or the absorbed effects)"
            if redundant_count
            else ""
        )
        raise DataError(
            f"too few instruments: {terms} need{'s' * (required_count == 1)} at least {required_count}, and there "
            f"{'is' if usable_count == 1 else 'are'} {usable_count}{explanation}. "
            "A power or an interaction of an instrumented column "
            "needs its own, such as `z:group`.",
            ("instruments",),
        )


class TwoStageLeastSquares(Estimator):
    """The instrumental-variables (2SLS) estimator."""

    name = "instruments"

    @override
    @classmethod
    def from_design(cls, design: Design) -> Self:
        glm = Estimator.from_design(design)
        return cls(glm.family, FirstStageProjection(glm.projection, design.endogenous_columns), glm.solver)

    @override
    def check_identification(self, fit_with_data: FitWithData, design: Design) -> None:
        _require_enough_instruments(InstrumentRegressions(fit_with_data, CLASSICAL), design)

    @override
    def get_column_standard_deviations(self, fitted: FittedModel, cross_products: CrossProducts) -> np.ndarray:
        """Return the observed columns' standard deviations, since `cross_products` holds the first-stage fits."""
        return fitted.projection.compute_original_standard_deviations(cross_products)

    @override
    def adjust_inference(self, selected: SelectedCovariance, fit_with_data: FitWithData) -> SelectedCovariance:
        return _add_anderson_rubin_interval(selected, fit_with_data)
