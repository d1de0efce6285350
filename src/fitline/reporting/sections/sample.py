"""The report section with the descriptive statistics of a sample ("Table 1")."""

import math
from collections.abc import Iterator, Sequence

import polars as pl

from fitline.errors import format_count
from fitline.reporting.contents import MIN_DISCLOSED_COUNT, StepOutput
from fitline.reporting.document import AuthorOnly, Block, Paragraph, Table, parse_code_spans
from fitline.reporting.text.numbers import MISSING_TEXT, format_fixed, format_number, format_percent, format_series
from fitline.results.dataset import format_date
from fitline.results.naming import DisplayNames
from fitline.results.sample import Characteristic, LevelFrequency, NumericStatistics, SampleSummaryRecord, SummaryRow

_OVERALL_HEADER = "Overall"
_LABEL_HEADERS = ("Characteristic", "Level or statistic")
_SMD_HEADER = "SMD"
_STATISTIC_LABELS = frozendict(symmetric="mean (SD)", skewed="median [quartiles]", date="median [quartiles]")
# Significant digits of the overall SD or IQR, which set the decimals of the whole table row.
_DISPERSION_DIGITS = 3
_MAX_DECIMALS = 6  # Values that need more are formatted by significant digits.


def describe_sample_size(sample: SampleSummaryRecord, display_names: DisplayNames) -> str:
    """Return sentences on the sample's size and groups and, for two groups, their balance."""
    opening = f"The sample has {format_count(sample.sizes[-1], 'observation')}"
    if sample.entities:
        opening = (
            f"The sample follows {format_count(sample.entities, 'entity', 'entities')} over {sample.sizes[-1]:,} rows"
        )
    if len(sample.groups) != 2:
        return f"{opening}, in {format_count(len(sample.groups), 'group')}." if sample.groups else f"{opening}."
    first, second = _format_group_labels(sample, display_names)
    sizes = f"{opening}: {sample.sizes[0]:,} with {first} and {sample.sizes[1]:,} with {second}."
    return " ".join([sizes, *_describe_balance(sample, display_names)])


def _describe_balance(sample: SampleSummaryRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield sentences on the largest standardized mean difference, and on characteristics that have none."""
    differences = [
        (display_names.get_display_name(characteristic.name), line.standardised_difference)
        for characteristic in sample.characteristics
        for line in characteristic.lines
    ]
    if magnitudes := [(abs(difference), name) for name, difference in differences if difference is not None]:
        difference, name = max(magnitudes)
        yield f"The largest standardised difference between the two is {difference:.2f}, in {name}."
    if undefined_names := list(dict.fromkeys(name for name, difference in differences if difference is None)):
        yield (
            f"None can be given for {format_series(undefined_names)}, "
            "for lack of values or of spread within the groups."
        )


def make_sample_section(
    output: StepOutput[SampleSummaryRecord], display_names: DisplayNames, notes: Sequence[Block]
) -> Iterator[Block]:
    """Yield the answer, the author's `notes`, the table of descriptive statistics and its footnotes."""
    sample = output.result
    yield Paragraph(describe_sample_size(sample, display_names))
    yield from notes
    yield make_sample_table(sample, display_names)
    file_links = AuthorOnly(
        [" ", output.make_file_link("summary.csv"), ", ", output.make_file_link("summary.tex", "LaTeX"), "."]
    )
    yield Paragraph([*parse_code_spans(" ".join(_make_footnotes(sample, display_names))), file_links])


def _make_footnotes(sample: SampleSummaryRecord, display_names: DisplayNames) -> Iterator[str]:
    """Yield the sentences below the table of descriptive statistics."""
    yield "Percentages are of those with a value. A skewed number has its median, and any other its mean."
    value_counts = (
        count for characteristic in sample.characteristics for count in _count_values(sample, characteristic)
    )
    if any(0 < value_count < MIN_DISCLOSED_COUNT for value_count in value_counts):
        yield f"Statistics of fewer than {MIN_DISCLOSED_COUNT} values are withheld, since they would disclose them."
    if sample.weighted:
        yield "Counts are of the sample, and all other figures are weighted."
    if len(sample.groups) == 2:
        first, second = _format_group_labels(sample, display_names)
        yield f"SMD is the mean or share with {second} less that with {first}, in standard deviations."
    if sample.dropped:
        reasons = [f"{rows:,} {reason}" for reason, rows in sample.dropped.items()]
        yield f"Left out: {format_series(reasons, len(reasons))}."


def _format_group_labels(sample: SampleSummaryRecord, display_names: DisplayNames) -> list[str]:
    """Return "column = value" for each group of the sample."""
    return [f"{display_names.get_display_name(sample.by or '')} = {group}" for group in sample.groups]


def make_sample_table(sample: SampleSummaryRecord, display_names: DisplayNames, repeat_names: bool = False) -> Table:
    """Return the table of descriptive statistics by group.

    `repeat_names` puts the characteristic's name on each of its rows, for machine-readable output.
    """
    uses_bare_group_names = sample.by_is_text and not {_OVERALL_HEADER, _SMD_HEADER, *_LABEL_HEADERS} & set(
        sample.groups
    )
    header = [
        *_LABEL_HEADERS,
        *(sample.groups if uses_bare_group_names else _format_group_labels(sample, display_names)),
        _OVERALL_HEADER,
        _SMD_HEADER,
    ]
    rows = [["Observations", "n", *(f"{size:,}" for size in sample.sizes), ""]]
    for characteristic in sample.characteristics:
        lines = [
            _format_line_cells(line, characteristic, _count_values(sample, characteristic))
            for line in characteristic.lines
        ]
        if any(characteristic.gaps):
            lines.append(["missing, n", *(f"{missing_count:,}" for missing_count in characteristic.gaps), ""])
        name = display_names.format_with_unit(characteristic.name)
        rows += [[name if repeat_names or not index else "", *line] for index, line in enumerate(lines)]
    column_slice = slice(None if len(sample.groups) == 2 else -1)
    return Table(header[column_slice], [row[column_slice] for row in rows], "ll")


def make_sample_frame(sample: SampleSummaryRecord, display_names: DisplayNames) -> pl.DataFrame:
    """Return the formatted table of descriptive statistics as a data frame of strings."""
    table = make_sample_table(sample, display_names, repeat_names=True)
    return pl.DataFrame(table.rows, schema=list(table.header), orient="row")


def _count_values(sample: SampleSummaryRecord, characteristic: Characteristic) -> list[int]:
    """Return the number of non-missing values in each group, and last in all rows."""
    return [size - missing_count for size, missing_count in zip(sample.sizes, characteristic.gaps, strict=True)]


def _format_line_cells(line: SummaryRow, characteristic: Characteristic, value_counts: list[int]) -> list[str]:
    """Return a table row's label, its statistic per group and overall, and its SMD.

    Statistics of too few values are withheld.
    """
    label = _STATISTIC_LABELS.get(characteristic.kind) or f"{line.level}, n (%)"
    statistics = (
        _format_statistic(statistic if value_count >= MIN_DISCLOSED_COUNT else None, line, characteristic)
        for statistic, value_count in zip(line.figures, value_counts, strict=True)
    )
    return [label, *statistics, format_fixed(line.standardised_difference, 2)]


def _format_statistic(
    statistic: NumericStatistics | LevelFrequency | None, line: SummaryRow, characteristic: Characteristic
) -> str:
    """Return "count (percent)", "mean (SD)" or "median [Q1 to Q3]", or a dash for None."""
    if statistic is None:
        return MISSING_TEXT
    if isinstance(statistic, LevelFrequency):
        return f"{statistic.count:,} ({format_percent(statistic.share) if statistic.count else '0%'})"
    overall = line.figures[-1]
    assert isinstance(overall, NumericStatistics)
    if characteristic.kind == "symmetric":
        return (
            f"{_format_to_dispersion(statistic.mean, overall.sd)} ({_format_to_dispersion(statistic.sd, overall.sd)})"
        )
    dispersion = overall.quartiles[-1] - overall.quartiles[0] or overall.sd
    low, median, high = (
        format_date(math.floor(value)) if characteristic.kind == "date" else _format_to_dispersion(value, dispersion)
        for value in statistic.quartiles
    )
    return f"{median} [{low} to {high}]"


def _format_to_dispersion(value: float | None, dispersion: float | None) -> str:
    """Format `value` with the decimals that show `dispersion`, an SD or IQR, to three significant digits."""
    if not dispersion:
        return format_number(value)
    decimals = _DISPERSION_DIGITS - 1 - math.floor(math.log10(dispersion))
    return (
        format_fixed(value, max(decimals, 0), min_grouped_digits=5)
        if decimals <= _MAX_DECIMALS
        else format_number(value)
    )
