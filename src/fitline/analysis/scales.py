"""The scale on which the response is reported: logarithm, probability or rate."""

import math
from dataclasses import dataclass

import numpy as np

from fitline.config.formula.syntax import Node
from fitline.models.design.design import Design
from fitline.models.fit import RegressionResult

_LOG_BASES = frozendict(log=math.e, log2=2.0, log10=10.0, log1p=math.e)
_RATE_UNITS = (1, 1000, 100_000, 10**6, 10**8, 10**9, 10**12)


@dataclass(frozen=True)
class LogTransform:
    """A logarithm in a formula. `plus_one` is true for `log1p`."""

    argument: Node
    base: float
    plus_one: bool

    def invert_values(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` from the log scale to the original scale."""
        with np.errstate(over="ignore"):
            return (np.expm1 if self.plus_one else np.exp)(values * math.log(self.base))


def match_log_transform(node: Node) -> LogTransform | None:
    """Return the logarithm that `node` applies, ignoring any `I()`, or None if `node` is not a logarithm."""
    if node.is_call("I"):
        return match_log_transform(node.args[0])
    return (
        LogTransform(node.args[0], _LOG_BASES[node.value], node.value == "log1p") if node.is_call(*_LOG_BASES) else None
    )


def get_log_base(node: Node) -> float | None:
    """Return the base if `node` is a logarithm other than `log1p`, so that a difference is a percentage change."""
    log_transform = match_log_transform(node)
    return log_transform.base if log_transform and not log_transform.plus_one else None


def is_probability(fit: RegressionResult, design: Design) -> bool:
    """Return whether the mean of y is a probability: by its family, or in a linear probability model."""
    family = fit.fitted_model.family
    if not family.is_linear:
        return family.is_probability
    is_condition = design.model.response.dtype == "truth" or design.sample_statistics.response_range == (0, 1)
    return is_condition and bool(np.isin(fit.residual_sums.sample.y, (0, 1)).all())


def select_rate_unit(fit: RegressionResult, design: Design) -> int:
    """Return the smallest conventional exposure, such as 1,000, with a mean of at least one event, or 1 without
    exposure.
    """
    if not design.model.weighting.exposure:
        return 1
    return next((unit for unit in _RATE_UNITS if unit * fit.cross_products.means[-1] >= 1), _RATE_UNITS[-1])
