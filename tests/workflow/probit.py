"""The probit family: a binary response whose probability is the normal CDF of the linear predictor.

test_new_family.py adds this file to a copy of fitline, as models/probit.py.
"""

import numpy as np
lazy from scipy import special

from fitline.models.families import Binomial


class Probit(Binomial):
    def link(self, mean: np.ndarray) -> np.ndarray:
        return special.ndtri(mean)

    def inverse_link(self, linear: np.ndarray) -> np.ndarray:
        return special.ndtr(linear)

    def inverse_link_derivative(self, linear: np.ndarray) -> np.ndarray:
        return np.exp(_compute_normal_log_density(linear))

    def compute_score_factor(self, linear: np.ndarray) -> np.ndarray:
        """Return the inverse link's derivative over the variance, in log space since both underflow in the tails."""
        return np.exp(_compute_normal_log_density(linear) - special.log_ndtr(linear) - special.log_ndtr(-linear))

    def compute_loss(self, y: np.ndarray, linear: np.ndarray) -> np.ndarray:
        return -y * special.log_ndtr(linear) - (1 - y) * special.log_ndtr(-linear)


def _compute_normal_log_density(linear: np.ndarray) -> np.ndarray:
    return -(linear**2 + np.log(2 * np.pi)) / 2
