"""The GLM families, each with its link, variance and deviance."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from scipy import special

from fitline.config.families import FAMILY_TRAITS, FamilyTraits
from fitline.results.checks import Assumption

_MAX_LOG_MEAN = 600  # Keeps sums of the mean from overflowing.


@dataclass(frozen=True)
class Family(FamilyTraits, ABC):
    """A response distribution and its link. Every method is elementwise, on arrays of shape (rows,).

    Methods take the linear predictor rather than the mean, to preserve precision in the tails. With `exposure` or
    `trials`, y is a rate or a proportion, and its denominator is part of its weight.
    """

    assumptions: ClassVar[frozenset[Assumption]] = frozenset(Assumption) - {
        Assumption.CURVATURE,
        Assumption.SPREAD,
        Assumption.NORMALITY,
    }

    @abstractmethod
    def link(self, mean: np.ndarray) -> np.ndarray:
        """Return the linear predictor that corresponds to `mean`."""

    @abstractmethod
    def inverse_link(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the mean that corresponds to `linear_predictor`."""

    @abstractmethod
    def inverse_link_derivative(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the derivative of the mean with respect to the linear predictor."""

    def compute_score_factor(self, linear_predictor: np.ndarray) -> np.ndarray | float:
        """Return the derivative of the inverse link divided by the variance, which is 1 for a canonical link."""
        return 1.0

    @abstractmethod
    def compute_loss(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the negative log-likelihood without the term that depends on y alone. The result is linear in y."""

    @abstractmethod
    def compute_saturated_loss(self, y: np.ndarray) -> np.ndarray:
        """Return the loss of the saturated model, whose mean equals y."""

    @abstractmethod
    def compute_loss_constant(self, y: np.ndarray, denominator: np.ndarray | None) -> np.ndarray:
        """Return the term of the negative log-likelihood that `compute_loss` omits."""

    def compute_initial_mean(self, y: np.ndarray, mean_y: float) -> np.ndarray:
        """Return the starting mean for IRLS: near y, and strictly inside the family's bounds."""
        return (4 * y + mean_y) / 5

    @abstractmethod
    def adjust_response(self, y: np.ndarray, mean: np.ndarray, other_mean: np.ndarray) -> np.ndarray:
        """Return y moved from `mean` to `other_mean`, for a figure that holds the other terms constant."""

    def compute_fisher_information(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the Fisher information about the linear predictor: the squared derivative over the variance."""
        return self.inverse_link_derivative(linear_predictor) * self.compute_score_factor(linear_predictor)

    def compute_deviance(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the unit deviance of each row."""
        return 2 * np.maximum(self.compute_loss(y, linear_predictor) - self.compute_saturated_loss(y), 0)


class Gaussian(Family):
    assumptions = frozenset(Assumption) - {Assumption.CALIBRATION, Assumption.DISPERSION}

    def link(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def inverse_link(self, linear_predictor: np.ndarray) -> np.ndarray:
        return linear_predictor

    def inverse_link_derivative(self, linear_predictor: np.ndarray) -> np.ndarray:
        return np.ones_like(linear_predictor)

    def compute_loss(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        return linear_predictor * (linear_predictor / 2 - y)

    def compute_saturated_loss(self, y: np.ndarray) -> np.ndarray:
        return -y * y / 2

    def compute_loss_constant(self, y: np.ndarray, denominator: np.ndarray | None) -> np.ndarray:
        return (y * y + math.log(2 * math.pi)) / 2

    def adjust_response(self, y: np.ndarray, mean: np.ndarray, other_mean: np.ndarray) -> np.ndarray:
        return other_mean + (y - mean)


class Binomial(Family):
    """The parts of the binomial family that do not depend on the link."""

    def compute_saturated_loss(self, y: np.ndarray) -> np.ndarray:
        return special.entr(y) + special.entr(1 - y)

    def compute_loss_constant(self, y: np.ndarray, denominator: np.ndarray | None) -> np.ndarray:
        if denominator is None:
            return np.zeros_like(y)
        successes = y * denominator
        return (np.log1p(denominator) + special.betaln(successes + 1, denominator - successes + 1)) / denominator

    def compute_initial_mean(self, y: np.ndarray, mean_y: float) -> np.ndarray:
        """Return y shrunk towards 0.5, so that rare successes get no more weight than failures."""
        return (y + 0.5) / 2

    def adjust_response(self, y: np.ndarray, mean: np.ndarray, other_mean: np.ndarray) -> np.ndarray:
        """Return y unchanged, since a binary outcome cannot be shifted."""
        return y


class Logit(Binomial):
    def link(self, mean: np.ndarray) -> np.ndarray:
        return special.logit(mean)

    def inverse_link(self, linear_predictor: np.ndarray) -> np.ndarray:
        return special.expit(linear_predictor)

    def inverse_link_derivative(self, linear_predictor: np.ndarray) -> np.ndarray:
        odds = np.exp(-np.abs(linear_predictor))
        return odds / (1 + odds) ** 2

    def compute_loss(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        return np.log1p(np.exp(-np.abs(linear_predictor))) + (np.maximum(linear_predictor, 0) - y * linear_predictor)


class Poisson(Family):
    def link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean)

    def inverse_link(self, linear_predictor: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(linear_predictor, _MAX_LOG_MEAN))

    def inverse_link_derivative(self, linear_predictor: np.ndarray) -> np.ndarray:
        return self.inverse_link(linear_predictor)

    def compute_loss(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        return self.inverse_link(linear_predictor) - y * linear_predictor

    def compute_saturated_loss(self, y: np.ndarray) -> np.ndarray:
        return y + special.entr(y)

    def compute_loss_constant(self, y: np.ndarray, denominator: np.ndarray | None) -> np.ndarray:
        if denominator is None:
            return special.gammaln(y + 1)
        return special.gammaln(y * denominator + 1) / denominator - y * np.log(denominator)

    def adjust_response(self, y: np.ndarray, mean: np.ndarray, other_mean: np.ndarray) -> np.ndarray:
        return other_mean * np.divide(y, mean, out=np.zeros(len(y)), where=mean > 0)


FAMILIES: frozendict[str, type[Family]] = frozendict(linear=Gaussian, logit=Logit, poisson=Poisson)


def make_family(name: str) -> Family:
    """Return the family registered as `name`, with its configured traits."""
    return FAMILIES[name](**vars(FAMILY_TRAITS[name]))
