"""The report section that ranks the predictors of an `each_x` regression."""

from collections.abc import Iterator, Mapping, Sequence

from fitline.reporting.contents import StepOutput
from fitline.reporting.document import AuthorOnly, Block, Paragraph
from fitline.reporting.sections.tables import make_table_from_columns
from fitline.reporting.text.effects import EffectFormatter
from fitline.reporting.text.numbers import format_fixed, format_number, format_p_value, format_percent, format_series
from fitline.reporting.text.robustness import format_fragility_warning
from fitline.results.comparisons import Ranking, RankingEntry
from fitline.results.naming import DisplayNames
from fitline.results.outcome import format_response_name
from fitline.results.regression import RegressionRecord

_MAX_TABLE_ROWS = 20


def describe_ranking(
    ranking: Ranking, records: Mapping[str, RegressionRecord], display_names: DisplayNames, brief: bool = False
) -> str:
    """Return the answer of a ranking: the leading predictors, their significance and any differences in sample."""
    best = ranking.entries[0]
    record = records[best.regression]
    y_name = format_response_name(record, display_names)
    if record.absorbed:
        y_name += f" within {format_series([display_names.get_display_name(column) for column in record.absorbed])}"
    significant_names = [
        display_names.get_display_name(entry.predictor) for entry in ranking.entries if entry.is_significant
    ]
    negative_opening = f"None of the {ranking.tried} predictors"
    if not significant_names and not record.perfect and record.capabilities.has_standard_errors:
        return f"{negative_opening} goes clearly with {y_name}, once the number tried is allowed for."
    if _exceeds_chance(best):
        effect = record.focus_effects[0]
        sentences = [_describe_top_predictors(ranking, y_name, display_names)]
        if not (brief and best.is_significant):
            sentences.append(_describe_significant_predictors(best, significant_names, record))
        if not brief:
            sentences.append(EffectFormatter(effect, record, display_names).describe())
        sentences.append(format_fragility_warning(effect.robustness, display_names))
    else:
        sample_qualifier = " with at least half the rows" if any(map(_exceeds_chance, ranking.entries)) else ""
        opening = (
            f"{negative_opening}{sample_qualifier} accounts for more {ranking.measure} in {y_name} than chance could."
        )
        sentences = [opening, _describe_significant_predictors(best, significant_names, record)]
    return " ".join(filter(None, [*sentences, _describe_sample_differences(ranking)]))


def _exceeds_chance(entry: RankingEntry) -> bool:
    """Return whether the predictor's chance-adjusted R² is positive."""
    return (entry.net_share or 0) > 0


def _describe_top_predictors(ranking: Ranking, y_name: str, display_names: DisplayNames) -> str:
    """Return a sentence on the best predictor, and on the runner-up if both were compared on the same rows."""
    best, *rest = ranking.entries
    text = (
        f"Of {ranking.tried} predictors, "
        f"{display_names.get_display_name(best.predictor)} accounts for the most {ranking.measure} "
    )
    text += f"in {y_name}, {format_percent(best.net_share or 0)} net of chance"
    if rest and (rest[0].tier, rest[0].compared_n) == (best.tier, best.compared_n) and _exceeds_chance(rest[0]):
        text += (
            f", ahead of {display_names.get_display_name(rest[0].predictor)} "
            f"with {format_percent(rest[0].net_share or 0)}"
        )
    return text + "."


def _describe_significant_predictors(best: RankingEntry, significant_names: list[str], record: RegressionRecord) -> str:
    """Return a sentence on the predictors that are significant after Holm's correction, or "" if none is."""
    if not record.capabilities.has_standard_errors:
        return "Penalised fits have no p-values, so the number tried is not allowed for."
    if not significant_names:
        return ""
    subject = (
        f"{len(significant_names):,}"
        if best.is_significant and len(significant_names) > 1
        else f"only {format_series(significant_names)}"
    )
    return f"Allowing for the number tried, {subject} {'is' if len(significant_names) == 1 else 'are'} clear."


def _describe_sample_differences(ranking: Ranking) -> str:
    """Return sentences on how missing values give the predictors different samples, or "" if they do not."""
    best = ranking.entries[0]
    row_counts = [entry.n for entry in ranking.entries]
    if min(row_counts) == max(row_counts) == best.compared_n:
        return ""
    row_count_range = (
        f"{min(row_counts):,} to {max(row_counts):,}"
        if min(row_counts) < max(row_counts)
        else f"different sets of {max(row_counts):,}"
    )
    text = f"Gaps leave them {row_count_range} rows"
    compared_count = sum(entry.tier == best.tier for entry in ranking.entries)
    if compared_count > 1:
        compared_phrase = "all" if compared_count == len(row_counts) else f"the first {compared_count:,}"
        text += f", so {compared_phrase} are compared on the {best.compared_n:,} that they share"
    return text + (". Those with under half the rows come last." if 2 * min(row_counts) < max(row_counts) else ".")


def _get_r_squared(record: RegressionRecord) -> float | None:
    """Return the within R² for a linear model with absorbed effects, and otherwise the overall R²."""
    return record.within_r_squared if record.absorbed and not record.likelihood else record.r_squared


def _scale_to_rate_unit(estimate: float | None, record: RegressionRecord) -> float | None:
    """Return `estimate` multiplied by the unit of exposure in which the report states rates."""
    return estimate and estimate * record.rate_unit


def make_ranking_section(
    output: StepOutput[Ranking],
    records: Mapping[str, RegressionRecord],
    display_names: DisplayNames,
    notes: Sequence[Block],
) -> Iterator[Block]:
    """Yield the answer, the author's `notes`, the bar chart and the table of leading predictors."""
    entries = output.result.entries
    yield Paragraph(describe_ranking(output.result, records, display_names))
    yield from notes
    yield from output.get_images("ranking")
    shown_entries = entries[:_MAX_TABLE_ROWS]
    record = records[entries[0].regression]
    fit_name = "Deviance explained" if record.likelihood else "Within R²" if record.absorbed else "R²"
    columns = {
        "Predictor": [display_names.get_display_name(entry.predictor) for entry in shown_entries],
        "Net share": [format_fixed(entry.net_share, 3) for entry in shown_entries],
        fit_name: [format_fixed(_get_r_squared(records[entry.regression]), 3) for entry in shown_entries],
        "Estimate": [
            format_number(_scale_to_rate_unit(entry.size.estimate, records[entry.regression]), 3)
            for entry in shown_entries
        ],
    }
    method_note = (
        f"Each is fitted alone. Its net share is the {output.result.measure} that it accounts for, less what a "
    )
    method_note += "meaningless predictor with as many parameters would reach one time in twenty."
    if record.capabilities.has_standard_errors:
        columns["Adjusted p"] = [format_p_value(entry.holm_p_value).replace(" ", "") for entry in shown_entries]
        method_note += " The p-values are adjusted by Holm's method."
    if _describe_sample_differences(output.result):
        columns["Rows"] = [f"{entry.n:,}" for entry in shown_entries]
        columns["Compared on"] = [f"{entry.compared_n:,}" for entry in shown_entries]
    yield make_table_from_columns(columns)
    truncation_note = (
        f" These are the first {len(shown_entries)} of {len(entries):,}." if len(shown_entries) < len(entries) else ""
    )
    yield Paragraph([f"{method_note}{truncation_note}", AuthorOnly([" ", output.make_file_link("ranking.csv")])])
