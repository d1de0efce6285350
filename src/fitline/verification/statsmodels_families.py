"""The counterpart of each family in statsmodels."""

from functools import singledispatch
from typing import Any

lazy from statsmodels.genmod import families

from fitline.models.families import Family, Gaussian, Logit, Poisson


@singledispatch
def make_statsmodels_family(family: Family) -> Any:
    """Return the statsmodels GLM family that corresponds to `family`."""
    raise NotImplementedError(f"{type(family).__name__} has no counterpart in statsmodels.")


@make_statsmodels_family.register
def _make_statsmodels_family_gaussian(family: Gaussian) -> Any:
    return families.Gaussian()


@make_statsmodels_family.register
def _make_statsmodels_family_logit(family: Logit) -> Any:
    return families.Binomial()


@make_statsmodels_family.register
def _make_statsmodels_family_poisson(family: Poisson) -> Any:
    return families.Poisson()
