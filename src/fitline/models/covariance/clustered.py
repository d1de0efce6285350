"""One-way and two-way cluster-robust covariance estimators, with the small-sample factors of fixest."""

import numpy as np

from fitline import limits
from fitline.config.questions import ErrorsSetting, get_cluster_columns
from fitline.config.specification import Role
from fitline.errors import DataError
from fitline.models.covariance.base import CovarianceEstimator, GroupSums, check_row_scores_limit
from fitline.models.covariance.uncertainty import CovarianceEstimate
from fitline.models.estimation.fitted import Scores
from fitline.numerics.batches import DesignBatch
from fitline.numerics.least_squares import Solution

_CLUSTER_ROLES = (Role.CLUSTER, Role.SECOND_CLUSTER)
_CLUSTER_CODE_BITS = 32


class ClusterCovariance(CovarianceEstimator):
    """One-way cluster-robust (CR1) standard errors."""

    name = "cluster"

    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        return len(get_cluster_columns(errors)) == 1

    def check_design(self, coefficient_count: int, row_count: int) -> None:
        if self.group_counts[Role.CLUSTER] < 2:
            raise DataError(f"`errors.cluster` requires at least 2 clusters, got {self.group_counts[Role.CLUSTER]}.")
        if self.group_counts[Role.CLUSTER] * coefficient_count > limits.MAX_GROUP_ELEMENTS:
            raise DataError(
                f"clusters times coefficients may be at most {limits.MAX_GROUP_ELEMENTS:,}. "
                f"Got {self.group_counts[Role.CLUSTER]:,} clusters and {coefficient_count:,} coefficients."
            )

    def compute_batch_sums(self, scores: Scores) -> GroupSums:
        return GroupSums.from_scores(scores, scores.rows.roles[Role.CLUSTER])

    def merge_sums(self, total: np.ndarray | None, part: GroupSums) -> np.ndarray:
        return part.add_to_total(total, self.group_counts[Role.CLUSTER])

    def estimate_covariance(self, total: np.ndarray, solution: Solution) -> CovarianceEstimate:
        sums = total[:, :-1]
        cluster_count = int(np.count_nonzero(total[:, -1]))  # A refit can omit clusters.
        scale = (
            cluster_count
            / max(cluster_count - 1, 1)
            * (solution.observation_count - 1)
            / self.get_residual_df(solution)
        )
        return CovarianceEstimate(solution, sums.T @ sums * scale, cluster_count - 1)

    def get_residual_df(self, solution: Solution) -> int:
        """Return the residual degrees of freedom. As in fixest, absorbed levels nested in clusters use none."""
        return max(solution.residual_df + solution.nested_df, 1)


class TwoWayClusterCovariance(CovarianceEstimator):
    """Two-way cluster-robust standard errors: the two one-way covariances minus that of their intersection."""

    name = "cluster"

    @staticmethod
    def matches_setting(errors: ErrorsSetting) -> bool:
        return len(get_cluster_columns(errors)) == 2

    def check_design(self, coefficient_count: int, row_count: int) -> None:
        min_cluster_count = min(self.group_counts[role] for role in _CLUSTER_ROLES)
        if min_cluster_count < 2:
            raise DataError(
                f"`errors.cluster` requires at least 2 clusters in each dimension, got {min_cluster_count}."
            )
        check_row_scores_limit(coefficient_count, row_count)

    def compute_batch_sums(self, scores: Scores) -> list[GroupSums]:
        return [GroupSums.from_scores(scores, _encode_cluster_pairs(scores.rows))]

    def estimate_covariance(self, total: list[GroupSums], solution: Solution) -> CovarianceEstimate:
        pairs = GroupSums.merge_parts(total)
        first = pairs.aggregate_groups(lambda pair: pair >> _CLUSTER_CODE_BITS).sums[:, :-1]
        second = pairs.aggregate_groups(lambda pair: pair % 2**_CLUSTER_CODE_BITS).sums[:, :-1]
        intersection = pairs.sums[:, :-1]
        min_cluster_count = min(len(first), len(second))
        scale = (
            min_cluster_count
            / max(min_cluster_count - 1, 1)
            * (solution.observation_count - 1)
            / self.get_residual_df(solution)
        )
        return CovarianceEstimate(
            solution,
            (first.T @ first + second.T @ second - intersection.T @ intersection) * scale,
            min_cluster_count - 1,
        )

    def get_residual_df(self, solution: Solution) -> int:
        return max(solution.residual_df + solution.nested_df, 1)


def _encode_cluster_pairs(rows: DesignBatch) -> np.ndarray:
    """Return one int64 per row, with the first cluster code in the high bits and the second in the low bits."""
    return (rows.roles[Role.CLUSTER].astype(np.int64) << _CLUSTER_CODE_BITS) + rows.roles[Role.SECOND_CLUSTER]
