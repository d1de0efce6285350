"""Convert result records to the tidy tables that are published as CSV files."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from fitline.results.comparisons import Ranking
from fitline.results.effects import JointHypothesisTest, LinearHypothesisTest
from fitline.results.regression import RegressionRecord

_COEFFICIENT_COLUMNS = (
    *("estimate", "std_error", "t_value", "p_value", "ci_low", "ci_high"),
    *("descent_estimate", "standardised", "vif"),
)
_MODEL_COLUMNS = ("n", "rows_dropped", "rank", "r_squared", "adj_r_squared", "sigma", "aic", "bic", "loo_rmse")
_MAX_EXACT_INTEGER = 1e15  # A float represents every smaller integer exactly.


def build_coefficient_table(record: RegressionRecord) -> pl.DataFrame:
    """Return coefficients.csv: one row per coefficient, with odds or rate ratios if the family has them."""
    rows = record.reported_coefficients
    numbers = [pl.Series(name, [getattr(row, name) for row in rows], pl.Float64) for name in _COEFFICIENT_COLUMNS]
    estimable = pl.Series("estimable", [row.estimable for row in rows])
    classical = pl.Series("classical_std_error", [row.classical_std_error for row in rows], pl.Float64)
    table = pl.DataFrame([pl.Series("term", [row.term for row in rows]), *numbers, estimable, classical])
    if not record.family_traits.ratio_name:
        return table
    ratios = [(row.ratio.estimate, row.ratio.ci_low, row.ratio.ci_high) for row in rows]
    return table.hstack(_build_typed_frame("ratio ratio_low ratio_high", ratios))


def _build_typed_frame(column_names: str, rows: Iterable[tuple[object, ...]]) -> pl.DataFrame:
    """Return `rows` under the space-separated `column_names`, with dtypes fixed by name even if `rows` is empty."""
    dtypes = dict.fromkeys(
        ("focus", "from", "to", "errors", "verdict", "test", "variant", "regression", "predictor"), pl.String
    ) | {"n": pl.Int64, "df": pl.Int64, "period": pl.Int64}
    return pl.DataFrame(list(rows), {name: dtypes.get(name, pl.Float64) for name in column_names.split()}, orient="row")


def build_effect_table(record: RegressionRecord) -> pl.DataFrame:
    """Return effects.csv: one row per contrast of each effect in focus."""
    rows = [
        (
            effect.name,
            contrast.before,
            contrast.after,
            estimate.estimate,
            estimate.std_error,
            estimate.ci_low,
            estimate.ci_high,
            estimate.p_value,
            contrast.errors,
            verdict,
        )
        for effect in record.focus_effects
        for contrast in effect.contrasts
        for estimate, verdict in [(contrast.size, effect.get_contrast_verdict(contrast))]
    ]
    table = _build_typed_frame("focus from to estimate std_error ci_low ci_high p_value errors verdict", rows)
    numbers = table.select(pl.col("from", "to").cast(pl.Float64, strict=False))
    is_numeric = not any(effect.levels for effect in record.focus_effects) and not any(numbers.null_count().row(0))
    return table.with_columns(numbers) if is_numeric else table


def build_event_table(record: RegressionRecord) -> pl.DataFrame:
    """Return event.csv: one row per period of the event study."""
    periods = record.event.periods if record.event else []
    rows = [
        (row.period, estimate.estimate, estimate.std_error, estimate.ci_low, estimate.ci_high, estimate.p_value)
        for row in periods
        for estimate in [row.size]
    ]
    return _build_typed_frame("period estimate std_error ci_low ci_high p_value", rows)


def build_hypothesis_table(record: RegressionRecord) -> pl.DataFrame:
    """Return tests.csv: one row per hypothesis in `tests`."""
    return _build_typed_frame("test estimate std_error statistic p_value df", map(_build_hypothesis_row, record.tests))


def _build_hypothesis_row(hypothesis: LinearHypothesisTest | JointHypothesisTest) -> tuple[object, ...]:
    """Return a row of tests.csv. The statistic is t for a single hypothesis, and F for a joint one."""
    if isinstance(hypothesis, LinearHypothesisTest):
        difference = hypothesis.gap
        return (
            hypothesis.test,
            difference.estimate,
            difference.std_error,
            difference.t_value,
            difference.p_value,
            None if difference.t_value is None else 1,
        )
    result = (
        (hypothesis.result.f_value, hypothesis.result.p_value, hypothesis.result.df)
        if hypothesis.result
        else (None, None, None)
    )
    return hypothesis.test, None, None, *result


def build_robustness_table(record: RegressionRecord) -> pl.DataFrame:
    """Return robustness.csv: the reported fit and each refit, for each effect in focus."""
    rows = [
        (effect.name, variant.name, variant.size.estimate, variant.size.ci_low, variant.size.ci_high, variant.n)
        for effect in record.focus_effects
        if effect.robustness
        for variant in (effect.robustness.reported, *effect.robustness.findings)
    ]
    return _build_typed_frame("focus variant estimate ci_low ci_high n", rows)


def build_group_table(record: RegressionRecord) -> pl.DataFrame:
    """Return groups.csv: one row per group of `by` and contrast."""
    pooled = build_effect_table(record)
    groups = record.groups
    rows = [
        (estimate.estimate, estimate.std_error, estimate.ci_low, estimate.ci_high, estimate.p_value, errors, fit.n)
        for fit in (groups.fits if groups else [])
        for estimate, errors in zip(fit.sizes, fit.errors, strict=True)
    ]
    table = _build_typed_frame("estimate std_error ci_low ci_high p_value errors n", rows)
    if not groups:
        return table
    names = pl.Series([fit.name for fit in groups.fits])
    if groups.places and not groups.dated:
        names = names.cast(
            pl.Int64
            if all(value.is_integer() and abs(value) < _MAX_EXACT_INTEGER for value in groups.places)
            else pl.Float64
        )
    group_indices, effect_indices = np.divmod(np.arange(table.height), pooled.height)
    group_column_name = f"{groups.by} (group)" if groups.by in (*pooled.columns, "n") else groups.by
    return pl.concat(
        [names[group_indices].to_frame(group_column_name), pooled.select("focus", "from", "to")[effect_indices], table],
        how="horizontal",
    )


def build_ranking_table(ranking: Ranking) -> pl.DataFrame:
    """Return ranking.csv: one row per predictor of `each_x`."""
    entries = ranking.entries
    rows = [
        (
            entry.regression,
            entry.predictor,
            entry.r_squared,
            estimate.estimate,
            estimate.ci_low,
            estimate.ci_high,
            entry.p_value,
            entry.holm_p_value,
            entry.n,
        )
        for entry in entries
        for estimate in [entry.size]
    ]
    return _build_typed_frame(
        "regression predictor r_squared estimate ci_low ci_high p_value holm_p_value n", rows
    ).with_columns(
        net_share=pl.Series([entry.net_share for entry in entries], dtype=pl.Float64),
        compared_n=pl.Series([entry.compared_n for entry in entries]),
        tier=pl.Series([entry.tier for entry in entries]),
    )


def build_answer_tables(record: RegressionRecord) -> dict[str, pl.DataFrame]:
    """Return the effect, event, test, robustness and group tables, by file name."""
    builders = {
        "effects.csv": build_effect_table,
        "event.csv": build_event_table,
        "tests.csv": build_hypothesis_table,
        "robustness.csv": build_robustness_table,
        "groups.csv": build_group_table,
    }
    return {name: build_table(record) for name, build_table in builders.items()}


def build_model_row(record: RegressionRecord | None) -> dict[str, object]:
    """Return a regression's row of summary.csv. If `record` is None, every value is None."""
    if record is None:
        other_columns = ("test_rmse", "descent_status", "descent_iterations", "check_passed", "concerns", "verdict")
        return dict.fromkeys(("y", "x", *_MODEL_COLUMNS, *other_columns))
    return {
        "y": record.response,
        "x": " + ".join(":".join(term) for term in record.terms),
        **{name: getattr(record, name) for name in _MODEL_COLUMNS},
        "test_rmse": record.validation.test_rmse if record.validation else None,
        "descent_status": record.descent.status,
        "descent_iterations": record.descent.iterations,
        "check_passed": record.check.passed,
        "concerns": " ".join(name for name, result in record.diagnostics.items() if result.concern) or None,
        "verdict": record.verdict,
    }


def build_comparison_table(models: Mapping[str, RegressionRecord]) -> pl.DataFrame:
    """Stack the coefficient tables of `models`, with a leading `regression` column."""
    tables = [
        build_coefficient_table(model).select(pl.lit(name).alias("regression"), pl.all())
        for name, model in models.items()
    ]
    return pl.concat(tables, how="diagonal")


def build_frame_from_dicts(rows: Iterable[Mapping[str, object]]) -> pl.DataFrame:
    """Return a DataFrame of `rows`, with dtypes inferred from all rows."""
    return pl.DataFrame(list(rows), infer_schema_length=None)
