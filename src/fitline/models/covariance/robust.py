"""Heteroskedasticity-robust covariance estimators, HC0 to HC3."""

import numpy as np

from fitline.config.questions import ErrorsSetting
from fitline.models.covariance.base import CovarianceCriteria, CovarianceEstimator, Dispersion
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.estimation.fitted import Scores
from fitline.numerics.least_squares import Solution
from fitline.results.regression import CovarianceReason

# Each squared residual is divided by this power of 1 − leverage.
_LEVERAGE_EXPONENTS = frozendict(HC0=0, HC1=0, HC2=1, HC3=2)
# Robust over classical. Above this, a classical interval's coverage is below 92.5%.
_MAX_STANDARD_ERROR_RATIO = 1.1
_MIN_COUNT_RESIDUAL_DF = 30  # With fewer, a sandwich estimator would waste the information in large counts.


class HCCovariance(CovarianceEstimator):
    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        return isinstance(errors, str) and errors in _LEVERAGE_EXPONENTS

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator | None:
        # HC3 would treat an absorbed level of few rows as a row of high leverage.
        return HC1 if design.model.absorbed else HC3

    def get_reason(
        self, total: np.ndarray, evidence: CovarianceCriteria, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        if evidence.has_sampling_weights:
            return CovarianceReason.SAMPLING
        if evidence.is_count and dispersion.is_overdispersed:
            return CovarianceReason.DISPERSION
        if evidence.is_count and solution.residual_df < _MIN_COUNT_RESIDUAL_DF:
            return None
        return (
            CovarianceReason.UNEVEN
            if self.compute_standard_error_ratio(total, solution, evidence.compared_columns) > _MAX_STANDARD_ERROR_RATIO
            else None
        )

    def compute_batch_sums(self, scores: Scores) -> np.ndarray:
        residual = scores.weighted_residual
        if power := _LEVERAGE_EXPONENTS[self.name]:
            one_minus_leverage = scores.one_minus_leverage
            # At leverage 1 this is 0/0, and the row gets the pooled variance.
            residual = np.where(
                np.isnan(one_minus_leverage), scores.solution.sigma, residual / np.sqrt(one_minus_leverage) ** power
            )
        if scores.rows.frequency is not None:
            residual = residual * np.sqrt(scores.rows.frequency)
        return scores.orthonormal_columns.scale_rows(residual).compute_gram_matrix()

    def estimate_covariance(self, total: np.ndarray, solution: Solution) -> CovarianceEstimate:
        scale = solution.observation_count / self.get_residual_df(solution) if self.name == "HC1" else 1
        return CovarianceEstimate(solution, total * scale, solution.inference_df)

    def compute_standard_error_ratio(self, total: np.ndarray, solution: Solution, columns: list[int]) -> float:
        """Return the largest ratio of robust to classical standard error among `columns`.

        The ratio is relative to its expected value under homoskedasticity.
        """
        loadings = solution.loadings[np.isin(solution.kept_columns, columns)]
        ratios = (
            self.estimate_covariance(total, solution).compute_standard_errors(loadings)
            / np.linalg.norm(loadings, axis=1)
            / solution.sigma
        )
        homoskedastic_variance_ratio = (
            solution.observation_count / self.get_residual_df(solution) if self.name == "HC3" else 1
        )
        return float(np.fmax.reduce(ratios, initial=0) / homoskedastic_variance_ratio**0.5)


HC1 = HCCovariance("HC1", {})
HC3 = HCCovariance("HC3", {})
