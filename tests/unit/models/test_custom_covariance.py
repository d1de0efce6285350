"""A new covariance estimator needs only its class, a registry entry, and its recomputation for the cross-check."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.sandwich_covariance import S_hac_simple
from support.tables import make_sample_frame

from fitline import fit
from fitline.models.covariance import selection
from fitline.models.covariance.base import CovarianceEstimator
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.verification.covariance import RecomputedCovariance, collect_scores, recompute_covariance


class OneLagCovariance(CovarianceEstimator):
    """Newey-West covariance with one lag, which needs the rows on both sides of a batch boundary."""

    name = "neighbours"

    @staticmethod
    def matches_setting(errors):
        return True

    def compute_batch_sums(self, scores):
        row_scores = scores.orthonormal_columns.scale_rows(scores.weighted_residual).to_dense()
        lagged = row_scores[1:].T @ row_scores[:-1]
        return row_scores.T @ row_scores + (lagged + lagged.T) / 2, row_scores[0], row_scores[-1]

    def merge_sums(self, total, part):
        if total is None:
            return part
        boundary_product = np.outer(total[2], part[1])
        return total[0] + part[0] + (boundary_product + boundary_product.T) / 2, total[1], part[2]

    def estimate_covariance(self, total, solution):
        return CovarianceEstimate(solution, total[0], solution.residual_df)


@recompute_covariance.register(OneLagCovariance)
def recompute_one_lag_covariance(estimator, batches, variance, solution):
    scores, _ = collect_scores(batches)
    return RecomputedCovariance(S_hac_simple(scores, 1))


def test_new_covariance_estimator_applies_to_coefficients_effects_predictions_and_cross_check(monkeypatch):
    monkeypatch.setattr(selection, "COVARIANCES", [OneLagCovariance])
    monkeypatch.setattr("fitline.models.design.design.BATCH_ELEMENT_COUNT", 16)
    reference_fit = smf.ols("y ~ x + z", make_sample_frame()).fit(cov_type="HAC", cov_kwds={"maxlags": 1}, use_t=True)
    result = fit(make_sample_frame(), formula="y ~ x + z", errors="HC0", predict=[{"x": 0, "z": 0}])
    np.testing.assert_allclose(result.coefficients.std_error, reference_fit.bse)
    assert result.details.effects[0].size.ci_low == pytest.approx(reference_fit.conf_int()[0]["x"])
    assert result.predictions.ci_low[0] == pytest.approx(reference_fit.conf_int()[0]["Intercept"])
