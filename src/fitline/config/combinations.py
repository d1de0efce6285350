"""The rules that reject incompatible combinations of a regression's keys."""

from collections.abc import Callable
from typing import NamedTuple

from fitline.config.base import ConfigValueError
lazy from fitline.config.regression import ModelConfig  # a circular import


class IncompatibilityRule(NamedTuple):
    """An error at `key`, with the message `reason`, for each model for which `applies` is truthy."""

    key: str
    applies: Callable[[ModelConfig], object]
    reason: str


def _make_event_rule(
    key: str, reason: str, is_set: Callable[[ModelConfig], object] | None = None
) -> IncompatibilityRule:
    """Return a rule that rejects `key` together with `event`.

    `is_set` replaces the default test that `key` is truthy.
    """
    return IncompatibilityRule(
        key, lambda model: model.event and (is_set(model) if is_set else getattr(model, key, None)), reason
    )


def _make_each_x_rule(key: str) -> IncompatibilityRule:
    """Return a rule that rejects `key` together with `each_x`."""
    reason = f"`each_x` ranks its predictors. For `{key}`, give one its own regression."
    return IncompatibilityRule(key, lambda model: getattr(model, "each_x", None) and getattr(model, key), reason)


_NO_PREDICTIONS = "an event study estimates effects, and makes no predictions."
INCOMPATIBILITY_RULES = (
    _make_event_rule("absorb", "`event` absorbs the entity and the time itself. Put any further category in `x`."),
    _make_event_rule("family", "`event` is for linear models.", lambda model: not model.family_traits.is_linear),
    _make_event_rule("penalty", "a penalty would bias the effects of `event`."),
    _make_event_rule("each_x", "an event study has one question. Put its controls in `x`."),
    _make_event_rule("focus", "an event study is about its event. The other terms are in the table of coefficients."),
    _make_event_rule("randomised", "an event study is about its event."),
    _make_event_rule("instruments", "an event study takes no instruments."),
    _make_event_rule("by", "give each group its own event study, with a `filter`."),
    _make_event_rule("predict", _NO_PREDICTIONS),
    _make_event_rule("explain", _NO_PREDICTIONS),
    _make_event_rule("validate", _NO_PREDICTIONS, lambda model: model.validation),
    _make_event_rule(
        "reference",
        "the reference of `event` is the period before treatment. To allow for anticipation, derive an earlier date.",
        lambda model: str(model.event).casefold() in map(str.casefold, model.reference),
    ),
    _make_event_rule(
        "errors",
        "with `event` the leverages are unknown. Leave `errors` out, or use HC1 or `{cluster: COLUMN}`.",
        lambda model: model.errors in ("HC2", "HC3"),
    ),
    IncompatibilityRule(
        "trials",
        lambda model: model.trials and not model.family_traits.is_probability,
        "successes out of trials need `family: logit`.",
    ),
    IncompatibilityRule(
        "exposure",
        lambda model: model.exposure and not model.family_traits.is_count,
        "a count over an exposure needs `family: poisson`.",
    ),
    IncompatibilityRule(
        "exposure",
        lambda model: model.exposure and model.exposure.startswith("log("),
        "give the exposure itself, without log().",
    ),
    IncompatibilityRule(
        "weights",
        lambda model: model.weights and model.sampling_weights,
        "give `weights` or `sampling_weights`, not both.",
    ),
    IncompatibilityRule(
        "weights",
        lambda model: model.weights and not model.family_traits.is_linear and model.errors == "auto",
        "what do these weights mean? The errors depend on it. If a row stands for that many observations, rename "
        "the key `frequency`. If they are a survey's, rename it `sampling_weights`. If y is a count out of that "
        "many, or over that long, rename it `trials` or `exposure`.",
    ),
    IncompatibilityRule(
        "errors",
        lambda model: model.sampling_weights and model.errors == "classical",
        "classical errors are wrong under sampling weights. Leave `errors` out, or use HC0 to HC3 or clusters.",
    ),
    IncompatibilityRule(
        "penalty", lambda model: model.penalty and not model.family_traits.is_linear, "a penalty is for linear models."
    ),
    IncompatibilityRule(
        "penalty",
        lambda model: model.penalty and model.absorb,
        "absorbed effects cannot be penalised. Make them terms, with C().",
    ),
    IncompatibilityRule(
        "instruments",
        lambda model: model.instruments and (model.penalty or not model.family_traits.is_linear),
        "two-stage least squares is linear, and takes no `family` or `penalty`. For a yes or no, make y a condition.",
    ),
    IncompatibilityRule(
        "tests",
        lambda model: model.penalty and model.tests,
        "penalised coefficients are biased on purpose, so they have no test.",
    ),
    IncompatibilityRule(
        "errors",
        lambda model: model.penalty and model.errors != "auto",
        "penalised coefficients have no standard errors.",
    ),
    IncompatibilityRule(
        "descent",
        lambda model: model.penalty and model.penalty.lasso and model.descent.methods != {"fixed"},
        "the lasso's cost has corners, so its descent is proximal, and takes no `method`.",
    ),
    IncompatibilityRule(
        "errors",
        lambda model: len(model.absorb) > 1 and model.errors in ("HC2", "HC3"),
        "with several absorbed effects the leverages are unknown. Use HC1, or `{cluster: COLUMN}`.",
    ),
    IncompatibilityRule(
        "explain",
        lambda model: model.explain and (model.absorb or not model.family_traits.is_linear),
        "here a change in y is not a sum of changes in the terms.",
    ),
    IncompatibilityRule(
        "check",
        lambda model: "sklearn" in model.check and not model.capabilities.is_ordinary_least_squares,
        "scikit-learn checks only plain linear models.",
    ),
    IncompatibilityRule(
        "intercept",
        lambda model: (model.absorb or model.event or model.penalty) and not model.has_intercept,
        "a model with `absorb`, `event` or `penalty` keeps its constant term.",
    ),
    *map(_make_each_x_rule, ("focus", "randomised", "tests", "by", "instruments")),
)


def validate_key_combinations(model: ModelConfig) -> None:
    """Raise ConfigValueError for the first incompatibility rule that applies to `model`."""
    for rule in INCOMPATIBILITY_RULES:
        if rule.applies(model):
            raise ConfigValueError(rule.reason, rule.key)
