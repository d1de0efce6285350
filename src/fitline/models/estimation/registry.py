"""The estimators, by the name that the config gives them."""

from fitline.models.design.design import Design
from fitline.models.estimation.estimator import Estimator
from fitline.models.estimation.event_study import EventStudyEstimator
from fitline.models.estimation.penalized import PenalizedLeastSquares
from fitline.models.estimation.two_stage import TwoStageLeastSquares

ESTIMATORS = {
    estimator.name: estimator
    for estimator in (Estimator, TwoStageLeastSquares, EventStudyEstimator, PenalizedLeastSquares)
}


def make_estimator(design: Design) -> Estimator:
    """Return the unfitted estimator that `design.spec` selects."""
    return ESTIMATORS[design.spec.estimator_name].from_design(design)
