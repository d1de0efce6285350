"""Compare regressions by goodness of fit and by tests of nested models."""

from collections.abc import Callable, Mapping
from itertools import combinations

import numpy as np

from fitline.config.formula.syntax import Node, parse_expression
from fitline.errors import ConfigError
from fitline.models.covariance.uncertainty import compute_f_test
from fitline.models.fit import RegressionResult
from fitline.results.comparisons import Comparison, NestedTest
from fitline.results.estimates import NORMAL_DF, FTest
from fitline.results.regression import INTERCEPT, RegressionRecord


def compare_models(
    models: Mapping[str, RegressionRecord], datasets: Mapping[str, str], load_fit: Callable[[str], RegressionResult]
) -> Comparison:
    """Select the best model by each criterion, and test nested pairs.

    `datasets` maps each model's name to its dataset's name.
    """
    bases = {name: _make_comparison_basis(model, datasets[name]) for name, model in models.items()}
    first_basis = next(iter(bases.values()))
    mismatches = [key for key in first_basis if len({basis[key] for basis in bases.values()}) > 1]
    best = {} if mismatches else _select_best_models(models)
    return Comparison(list(models), mismatches, best, _run_nested_tests(models, bases, load_fit))


def _make_comparison_basis(model: RegressionRecord, dataset_name: str) -> dict[str, object]:
    """Return the properties that must be equal for two models to be comparable."""
    weight_sources = model.weights, model.frequency, model.sampling_weights, model.trials, model.exposure
    return {
        "rows": (dataset_name, model.rows_fingerprint),
        "response": _canonicalize_variable(model.response),
        "weights": tuple(_canonicalize_variable(source or "1") for source in weight_sources),
        "family": model.family,
    }


def _select_best_models(models: Mapping[str, RegressionRecord]) -> dict[str, str]:
    """Return the name of the best model by each criterion that all of the models have."""
    best = {}
    for criterion in ["aic", "bic", "loo_rmse"]:
        values = {name: getattr(model, criterion) for name, model in models.items()}
        is_incomplete = criterion == "loo_rmse" and any(model.rows_of_leverage_one for model in models.values())
        if None not in values.values() and not is_incomplete:
            best[criterion] = min(values, key=values.__getitem__)
    validations = [model.validation for model in models.values() if model.validation]
    has_same_test_rows = (
        len(validations) == len(models)
        and len({(scores.test_rows, f"{scores.baseline_rmse:.9g}") for scores in validations}) == 1
    )
    if has_same_test_rows:
        best["test_rmse"] = min(zip((scores.test_rmse for scores in validations), models, strict=True))[1]
    return best


def _run_nested_tests(
    models: Mapping[str, RegressionRecord],
    bases: Mapping[str, dict[str, object]],
    load_fit: Callable[[str], RegressionResult],
) -> list[NestedTest]:
    """Test each pair of comparable models in which the larger contains every term of the smaller."""
    nested_tests = []
    for restricted_name, full_name in combinations(sorted(models, key=lambda name: models[name].rank), 2):
        restricted = models[restricted_name]
        full = models[full_name]
        is_comparable = (
            bases[restricted_name] == bases[full_name]
            and (restricted.absorbed, restricted.offset) == (full.absorbed, full.offset)
            and restricted.capabilities.has_standard_errors
            and full.capabilities.has_standard_errors
        )
        if (
            is_comparable
            and full.rank > restricted.rank
            and not full.perfect
            and _get_canonical_terms(restricted) <= _get_canonical_terms(full)
        ):
            test = NestedTest(
                restricted_name,
                full_name,
                _run_classical_test(restricted, full),
                *_run_wald_test(restricted, full, load_fit(full_name)),
            )
            if test.test or test.p_value is not None:
                nested_tests.append(test)
    return nested_tests


def _run_classical_test(restricted: RegressionRecord, full: RegressionRecord) -> FTest | None:
    """Return the F test of nested models, or the likelihood-ratio test if the variance is known.

    Return None under sampling weights.
    """
    if full.sampling_weights:
        return None
    added_df = full.rank - restricted.rank
    reduction_per_df = (restricted.residual_squares - full.residual_squares) / added_df
    if full.likelihood:
        return compute_f_test(reduction_per_df, added_df, NORMAL_DF)
    return compute_f_test(reduction_per_df / (full.residual_squares / full.residual_df), added_df, full.residual_df)


def _run_wald_test(
    restricted: RegressionRecord, full: RegressionRecord, fit: RegressionResult
) -> tuple[list[str], float | None]:
    """Return the terms that `full` adds, and the p-value of their joint Wald test under the covariance of `fit`."""
    restricted_terms = _get_canonical_terms(restricted)
    term_columns = zip(full.terms, full.term_columns, strict=True)
    added_terms = {
        ":".join(term): columns
        for term, columns in term_columns
        if frozenset(map(_canonicalize_variable, term)) not in restricted_terms
    }
    if full.r_squared_centred and not restricted.r_squared_centred:
        added_terms[INTERCEPT] = range(1)
    columns = np.isin(fit.solution.kept_columns, [column for span in added_terms.values() for column in span])
    # If the models code a category differently, the added columns do not match the difference in rank.
    test = (
        fit.covariance_estimate.compute_joint_test(fit.solution.loadings[columns])
        if columns.sum() == full.rank - restricted.rank
        else None
    )
    return list(added_terms), test.p_value if test else None


def _canonicalize_variable(text: str) -> Node | str:
    """Return a value that is equal for two spellings of one variable, such as `I(x^2)` and `x ^ 2`."""
    try:
        tree = parse_expression(text.casefold())
    except ConfigError:
        return text.casefold()
    tree = tree.args[0] if tree.is_call("i") else tree
    if tree.is_call("factor", "as.factor", "c") or tree.kind == "list":
        return Node("call", "C", tree.args)
    return tree.value if tree.kind == "name" else tree


def _get_canonical_terms(model: RegressionRecord) -> set[frozenset[Node | str]]:
    """Return the model's terms as sets of canonical variables. The intercept is the empty set."""
    terms = [*model.terms, []] if model.r_squared_centred else model.terms
    return {frozenset(map(_canonicalize_variable, term)) for term in terms}
