"""Covariance estimators for serial correlation: Newey-West, and equal-weighted cosine (Lazarus et al., 2018)."""

import numpy as np
from scipy import fft, ndimage

from fitline.config.questions import ErrorsSetting, get_newey_west_lag
from fitline.config.specification import Role
from fitline.errors import DataError
from fitline.models.covariance.base import (
    CovarianceCriteria,
    CovarianceEstimator,
    Dispersion,
    GroupSums,
    check_row_scores_limit,
)
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.design.design import Design
from fitline.models.design.periods import MAX_PERIOD_COUNT, PERIOD_ROLE
from fitline.models.estimation.fitted import Scores
from fitline.numerics.batches import DesignBatch
from fitline.numerics.least_squares import Solution
from fitline.results.regression import CovarianceReason

MIN_EWC_PERIODS = 12  # Fewer periods would leave only one cosine.
_AUTOCORRELATION_Z_THRESHOLD = 1.28  # Independent rows exceed this one time in ten.
_COSINE_COUNT_FACTOR = 0.4  # Multiplies T^⅔, as the authors recommend.
type _PeriodTotals = tuple[np.ndarray, np.ndarray]  # by period: the sums of the scores, and of the residuals


class EWCCovariance(CovarianceEstimator):
    """Equal-weighted cosine (EWC) standard errors, which are robust to serial correlation."""

    name = "serial"

    def compute_batch_sums(self, scores: Scores) -> tuple[GroupSums, np.ndarray]:
        periods = scores.rows.roles[PERIOD_ROLE]
        residuals = scores.rows.apply_frequencies(scores.weighted_residual)
        return GroupSums.from_scores(scores, periods), np.bincount(periods, residuals, self.group_counts[PERIOD_ROLE])

    def merge_sums(self, total: _PeriodTotals | None, part: tuple[GroupSums, np.ndarray]) -> _PeriodTotals:
        sums, residuals = total or (None, 0.0)
        return part[0].add_to_total(sums, self.group_counts[PERIOD_ROLE]), residuals + part[1]

    def estimate_covariance(self, total: _PeriodTotals, solution: Solution) -> CovarianceEstimate:
        sums = total[0][total[0][:, -1] > 0, :-1]
        cosine_count = _compute_cosine_count(len(sums))
        cosine_coefficients = fft.dct(sums, norm="ortho", axis=0)[1 : cosine_count + 1]
        return CovarianceEstimate(
            solution, cosine_coefficients.T @ cosine_coefficients * (len(sums) / cosine_count), cosine_count
        )

    @classmethod
    def make_candidate(cls, design: Design) -> CovarianceEstimator | None:
        period_count = len(design.sample_statistics.periods or ())
        return cls("auto", {PERIOD_ROLE: period_count}) if period_count >= MIN_EWC_PERIODS else None

    def get_reason(
        self, total: _PeriodTotals, evidence: CovarianceCriteria, dispersion: Dispersion, solution: Solution
    ) -> CovarianceReason | None:
        """Return SERIAL for a long series or an autocorrelated short one, and otherwise None.

        A short series needs evidence, because few cosines widen the interval.
        """
        residuals = total[1][total[0][:, -1] > 0]
        is_long = len(residuals) >= MAX_PERIOD_COUNT
        return (
            CovarianceReason.SERIAL
            if is_long or (len(residuals) >= MIN_EWC_PERIODS and is_autocorrelated(residuals))
            else None
        )


def _compute_cosine_count(period_count: int) -> int:
    return max(int(_COSINE_COUNT_FACTOR * period_count ** (2 / 3)), 1)


def is_autocorrelated(residuals: np.ndarray) -> bool:
    """Return whether the lag-1 autocorrelation of `residuals` is significantly positive, at the 10% level."""
    return bool(
        residuals[1:] @ residuals[:-1] * len(residuals) ** 0.5 > _AUTOCORRELATION_Z_THRESHOLD * residuals @ residuals
    )


class NeweyWestCovariance(CovarianceEstimator):
    """Newey-West (HAC) standard errors with the Bartlett kernel, within each entity of a panel."""

    name = "Newey-West"

    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        return get_newey_west_lag(errors) is not None

    @property
    def lag(self) -> int:
        """The configured maximum lag, or by default Newey and West's 4(T/100)^(2/9)."""
        configured_lag = get_newey_west_lag(self.errors)
        return (
            configured_lag
            if isinstance(configured_lag, int)
            else int(4 * (self.group_counts[Role.TIME] / 100) ** (2 / 9))
        )

    @property
    def _panel_df(self) -> int | None:
        """The period count minus 1 for a panel, as in fixest, or None for a single series."""
        return self.group_counts[Role.TIME] - 1 if self.group_counts.get(Role.ENTITY, 1) > 1 else None

    def check_design(self, coefficient_count: int, row_count: int) -> None:
        if self.lag >= self.group_counts[Role.TIME]:
            raise DataError(
                f"a lag of {self.lag} needs more than the {self.group_counts[Role.TIME]} periods that there are."
            )
        check_row_scores_limit(coefficient_count, row_count)

    def _compute_time_indices(self, rows: DesignBatch) -> np.ndarray:
        """Return each row's index on a single time axis, on which different entities are more than `lag` apart."""
        stride = np.int64(self.group_counts[Role.TIME] + self.lag)
        return rows.roles[Role.TIME] + rows.roles.get(Role.ENTITY, 0) * stride

    def compute_batch_sums(self, scores: Scores) -> list[GroupSums]:
        return [GroupSums.from_scores(scores, self._compute_time_indices(scores.rows))]

    def estimate_covariance(self, total: list[GroupSums], solution: Solution) -> CovarianceEstimate:
        periods = GroupSums.merge_parts(total)
        distances = np.diff(periods.group_codes, prepend=periods.group_codes[0])
        indices = np.minimum(distances, self.lag + 1).cumsum()
        kernel = 1 - np.abs(np.arange(-self.lag, self.lag + 1)) / (self.lag + 1)
        sums = periods.sums[:, :-1]
        series = np.zeros(indices[-1] + 1)
        covariance_rows = []
        for column in sums.T:
            series[indices] = column
            covariance_rows.append(ndimage.convolve1d(series, kernel, mode="constant")[indices] @ sums)
        covariance = np.array(covariance_rows) * (solution.observation_count / self.get_residual_df(solution))
        return CovarianceEstimate(solution, covariance, self._panel_df or solution.inference_df)
