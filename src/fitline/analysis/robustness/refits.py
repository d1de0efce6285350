"""Re-estimate one effect without some rows, groups or terms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fitline.analysis.effects.estimands import ALL_COLUMNS, ColumnSelection, Estimands
from fitline.config.specification import Role
from fitline.data.table import format_column_value
from fitline.models.covariance.base import CovarianceEstimator
from fitline.models.covariance.selection import CovarianceSelector
from fitline.models.design.coding import CodedTerm
from fitline.models.design.design import Design
from fitline.models.estimation.estimator import FitWithData
from fitline.models.estimation.fitted import FittedModel
from fitline.models.estimation.irls import SeparationError
from fitline.models.fit import RegressionResult, estimate_refit_covariance
from fitline.numerics.batches import BatchStream, DesignBatch
from fitline.results.estimates import Estimate
from fitline.results.robustness import Variant

# Matrix elements that the refits of one effect may process, unless the verdict depends on a refit.
_REFIT_ELEMENT_BUDGET = 2 * 10**7
_REFIT_OVERHEAD_ELEMENTS = 2 * 10**5  # The fixed cost of a refit, in matrix elements.
_WIDE_MODEL_RANK = 100  # From this rank, factorization costs more than reading the rows.
_MIN_GROUP_COUNT = 3  # Excluding one of only two groups would change the question.


@dataclass(frozen=True)
class Refitter:
    """Re-estimates one estimand on subsets of the rows or columns."""

    fit: RegressionResult
    design: Design
    estimand: Estimands  # Holds exactly one estimand.

    @property
    def refit_budget(self) -> int:
        """The number of refits whose total cost is small, which is 0 for a large table."""
        rank = self.fit.solution.rank
        element_count = (
            self.fit.estimator.pass_count
            * self.design.sample_statistics.row_count
            * rank
            * (1 + rank / _WIDE_MODEL_RANK)
        )
        return int(
            _REFIT_ELEMENT_BUDGET
            / (
                element_count
                + self.fit.covariance_estimator.estimate_cost(rank) / _WIDE_MODEL_RANK
                + _REFIT_OVERHEAD_ELEMENTS
            )
        )

    def refit_row_subset(self, name: str, filter_batch: Callable[[DesignBatch], DesignBatch]) -> Variant:
        """Return the estimate on the rows that `filter_batch` keeps, as a variant called `name`."""
        batches = self.design.batches.map_batches(filter_batch)
        try:
            refit = self.fit.estimator.refit(batches, self.fit.solution.centering)
        except SeparationError:
            return Variant(name, Estimate(), _count_observations(batches), separated=True)
        observation_count = _count_observations(batches, refit)
        if _count_parameters(refit.fitted_model) == _count_parameters(self.fit.fitted_model):
            return Variant(
                name, self._estimate_effect(refit, ALL_COLUMNS, self.fit.covariance_estimator), observation_count
            )
        # A level was removed, so its rows left the average. Compare with the full fit over the same rows.
        estimate = self._estimate_effect(
            refit, ALL_COLUMNS, self.fit.covariance_estimator, restrict_to=refit.fitted_model
        )
        if estimate.estimate is None:
            return Variant(name, estimate, observation_count)
        benchmark = self.estimand.compute_values_and_loadings(
            self.fit.fitted_model, ALL_COLUMNS, restrict_to=refit.fitted_model
        )[0][0]
        return Variant(name, estimate, observation_count, benchmark=float(benchmark))

    def refit_column_subset(self, name: str, columns: list[int]) -> Variant | None:
        """Return the estimate with only the design `columns`, or None if that refit is unsupported or too expensive.

        Ordinary least squares needs only the QR factor. On a large table the interval is omitted, since it takes a
        pass.
        """
        capabilities = self.fit.estimator.capabilities
        if not capabilities.supports_dropping_terms or not (
            self.refit_budget or capabilities.is_ordinary_least_squares
        ):
            return None
        try:
            refit = self.fit.estimator.refit_columns(self.fit.sufficient_statistics, self.design.batches, columns)
        except SeparationError:
            return Variant(name, Estimate(), self.fit.solution.observation_count, separated=True)
        return Variant(
            name,
            self._estimate_effect(refit, columns, self.fit.covariance_estimator if self.refit_budget else None),
            self.fit.solution.observation_count,
        )

    def _estimate_effect(
        self,
        refit: FitWithData,
        columns: ColumnSelection,
        covariance: CovarianceEstimator | None,
        restrict_to: FittedModel | None = None,
    ) -> Estimate:
        """Evaluate the estimand in `refit`, without a standard error if `covariance` is None.

        The result is empty if the estimand is not estimable.
        """
        if not self.estimand.is_estimable(refit.fitted_model, columns)[0]:
            return Estimate()
        if covariance is None:
            return Estimate(
                float(self.estimand.compute_values_and_loadings(refit.fitted_model, columns, restrict_to)[0][0])
            )
        covariance_estimate = estimate_refit_covariance(refit, CovarianceSelector.from_estimator(covariance)).estimate
        return self.estimand.compute_estimates(refit.fitted_model, covariance_estimate, columns, restrict_to)[0]


def _count_parameters(fitted: FittedModel) -> int:
    """Return the number of estimated parameters, including absorbed ones."""
    return fitted.solution.rank + fitted.solution.extra_df


def _count_observations(batches: BatchStream, refit: FitWithData | None = None) -> int:
    """Return the number of observations in `batches`, including those that the refit itself drops.

    Otherwise a variant would appear to exclude more observations than it names.
    """
    if refit and refit.batches is batches:
        return refit.fitted_model.solution.observation_count
    return sum(batches.evaluate_batches("counting", lambda rows: rows.observation_count))


@dataclass(frozen=True)
class Grouping:
    """A partition of the rows, for leave-one-group-out refits."""

    name: str
    group_count: int
    get_level_name: Callable[[int], str]
    get_codes: Callable[[DesignBatch], np.ndarray]
    is_clustering: bool = False
    is_anonymous: bool = False  # The levels may be individuals, and the config's `label` does not name them.

    def exclude_group(self, code: int, rows: DesignBatch) -> DesignBatch:
        return rows.filter_rows(self.get_codes(rows) != code)


def find_grouping(design: Design, changed_variables: frozenset[int]) -> Grouping | None:
    """Choose the groups to exclude in turn: clusters, entities, `validate` or `by` groups, or else the first
    categorical control.
    """
    for role in (Role.CLUSTER, Role.ENTITY, Role.FOLD_GROUP, Role.GROUP):
        if design.sample_statistics.group_counts.get(role, 0) >= _MIN_GROUP_COUNT:
            return _make_role_grouping(design, role)
    coding = design.coding
    interacting = {variable for term in coding.terms if len(term.variables) > 1 for variable in term.variables}
    for term in coding.terms:
        levels = coding.levels.get(term.variables[0])
        if (
            levels
            and len(levels.names) >= _MIN_GROUP_COUNT
            and term.variables[0] not in changed_variables | interacting
        ):
            return _make_category_grouping(design, term)
    return None


def _make_role_grouping(design: Design, role: Role) -> Grouping:
    expression = design.model.roles[role]
    groups = design.sample_statistics.groups[role]
    return Grouping(
        expression.source,
        len(groups),
        lambda code: format_column_value(groups[code], expression.dtype),
        lambda rows: rows.roles[role],
        role in (Role.CLUSTER, Role.ENTITY),
        role is not Role.GROUP
        and not all(column in design.table.public_label_columns for column in expression.columns),
    )


def _make_category_grouping(design: Design, term: CodedTerm) -> Grouping:
    """Return a grouping by the levels of `term`, decoded from its indicator columns."""
    (variable,) = term.variables
    codes = np.zeros(design.coding.column_count)
    codes[term.columns] = np.arange(len(term.columns)) + term.first_levels[0]
    source = design.model.variables[variable].expression.source
    names = design.coding.levels[variable].names
    return Grouping(source, len(names), names.__getitem__, lambda rows: (rows.columns @ codes).astype(int))
