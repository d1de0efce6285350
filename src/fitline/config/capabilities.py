"""Flags for what each estimator supports. Other packages read these instead of testing for an estimator."""

from dataclasses import dataclass, replace
from functools import cache

from fitline.config.families import FamilyTraits


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The features of an estimator. The defaults are those of ordinary least squares."""

    has_standard_errors: bool = True  # and so intervals, tests and a verdict
    has_likelihood: bool = True  # and so AIC and BIC
    has_r_squared: bool = True  # and standardized coefficients: the fit minimizes the residuals of the given columns
    has_exact_leverage: bool = True  # The leverages give each row's leave-one-out residual.
    is_ordinary_least_squares: bool = True  # One sum over the rows gives the fit, of all columns or of a subset.
    is_sparse_or_shrunk: bool = False  # A coefficient may be exactly zero, and there may be more columns than rows.
    supports_prediction: bool = True
    supports_dropping_terms: bool = True  # A refit without the other predictors is a valid model.
    supports_added_controls: bool = True  # So is a refit with one more fixed effect.
    has_influence_by_entity: bool = False  # Most of the weight lies on one row of each entity.
    descent_needs_direct_fit: bool = False  # The fixed effects depend on the final IRLS weights.

    @cache  # noqa: B019 (there is one instance for each estimator)
    def restrict(self, family: FamilyTraits, fixed_effect_count: int) -> Capabilities:
        """Return the capabilities that remain with this family and this number of absorbed factors."""
        return replace(
            self,
            has_exact_leverage=self.has_exact_leverage and fixed_effect_count <= 1,
            is_ordinary_least_squares=self.is_ordinary_least_squares and family.is_linear and not fixed_effect_count,
            descent_needs_direct_fit=bool(fixed_effect_count) and not family.is_linear,
        )
