"""The stages from a table to the two independent fits: design, ols and descent."""

from collections.abc import Iterable

from fitline.config.descent import DescentPlan
from fitline.config.questions import ErrorsSetting
from fitline.errors import DataError, format_count, format_list
from fitline.models.covariance.selection import make_covariance_selector
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator, FitWithData
from fitline.models.estimation.gradient_descent import DescentResults, run_descents
from fitline.models.estimation.irls import SeparationError
from fitline.models.estimation.registry import make_estimator
from fitline.models.fit import RegressionResult, add_covariance_estimate
from fitline.numerics.sufficient_statistics import CrossProducts, SufficientStatistics, merge_sufficient_statistics


def compute_design_statistics(
    design: Design, partitions: Iterable[SufficientStatistics] | None = None
) -> tuple[Estimator, SufficientStatistics]:
    """Return the estimator, and the sufficient statistics from which both fits start.

    The statistics come from one pass over the rows, or else from merging those of `partitions`.
    """
    estimator = make_estimator(design)
    if partitions is not None:
        return estimator, merge_sufficient_statistics(partitions)
    return estimator.compute_sufficient_statistics(design.batches, design.centering)


def fit_by_descent(
    estimator: Estimator,
    design: Design,
    cross_products: CrossProducts,
    plan: DescentPlan,
    direct_fit: RegressionResult | None,
) -> DescentResults:
    """Return the runs of gradient descent.

    Pass `direct_fit` only where the fixed effects depend on its weights. Descent takes only those effects from it.
    """
    return run_descents(direct_fit.converged_estimator if direct_fit else estimator, design, cross_products, plan)


def fit_design(
    estimator: Estimator, design: Design, errors: ErrorsSetting, statistics: SufficientStatistics
) -> RegressionResult:
    """Fit `design` directly from `statistics`, with the standard errors that `errors` selects.

    Raise DataError if the data have perfect separation or the model is not identified.
    """
    selector = make_covariance_selector(errors, design)
    try:
        fitted = estimator.fit(statistics, design.batches)
    except SeparationError as error:
        terms = (
            format_list([design.coding.column_names[column] for column in error.columns], 6)
            or "the constant or absorbed terms"
        )
        raise DataError(
            f"separation: {terms} can predict {design.model.response.source} without fail in "
            f"{format_count(error.rows, 'row')}, "
            "so the best coefficient is infinite. Drop the term, merge its rare levels (the reference too), "
            "or `filter` those rows out.",
            ("family",),
        ) from None
    fit_with_data = FitWithData(estimator, design.batches, statistics, fitted)
    estimator.check_identification(fit_with_data, design)
    return add_covariance_estimate(fit_with_data, selector)
