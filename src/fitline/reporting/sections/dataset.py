"""The description of a dataset: its source, its cleaning and the columns used."""

from collections.abc import Iterator
from dataclasses import replace

from fitline.config.dataset import DatasetConfig, redact_url
from fitline.errors import format_count
from fitline.reporting.contents import MIN_DISCLOSED_COUNT, get_public_path, hide_local_paths
from fitline.reporting.document import Block, Code, Collapsible, Paragraph, Span, Table, parse_code_spans
from fitline.reporting.text.numbers import MISSING_TEXT, format_number, format_series
from fitline.results.dataset import ColumnProfile, DatasetProfile, format_date
from fitline.results.naming import DisplayNames

_MAX_NOTES = 20
_MAX_EXPANDED_COLUMNS = 25
_MAX_EQUATION_TERMS = 8  # in a simulation's equation


def describe_dataset(spec: DatasetConfig, profile: DatasetProfile) -> list[Span]:
    """Return the text that follows a dataset's name: its row count and its credit or origin."""
    source = (spec.credit or "").strip().rstrip(".")
    if not source and spec.simulate:
        source = "simulated"
    elif not source and spec.parent:
        source = f"from {spec.parent}"
    return [f": {format_count(profile.rows, 'row')}. " + (f"{source[0].upper()}{source[1:]}." if source else "")]


def make_dataset_details(spec: DatasetConfig, profile: DatasetProfile, display_names: DisplayNames) -> Iterator[Block]:
    """Yield the dataset's source, dropped rows, processing steps and a table of column statistics."""
    credit = [f" Credit: {spec.credit.strip()}"] if spec.credit else []
    yield Paragraph([*_describe_source(spec, profile), *credit])
    dropped = [f"{rows:,} {reason}" for reason, rows in profile.dropped.items()]
    cleaning = f"Left out: {format_series(dropped)}." if dropped else "Cleaning left out none."
    notes = hide_local_paths([*profile.notes, *profile.alerts][:_MAX_NOTES], profile)
    yield Paragraph(parse_code_spans(" ".join([f"{format_count(profile.rows_read, 'row')} in all.", cleaning, *notes])))
    if profile.stages:
        stages = [[stage.name, f"{stage.rows_in:,}", f"{stage.rows_out:,}"] for stage in profile.stages]
        yield Table(["Step", "Rows in", "Rows out"], stages)
    columns = (
        column if profile.rows - column.gaps >= MIN_DISCLOSED_COUNT else replace(column, mean=None, sd=None)
        for column in profile.columns
    )
    rows = [[display_names.format_with_unit(column.name), *describe_column(column)] for column in columns]
    table = Table(["Column used", "Type", "Gaps", "Mean", "SD"], rows, "ll")
    if rows:
        yield Collapsible(f"The {len(rows):,} columns used", [table]) if len(rows) > _MAX_EXPANDED_COLUMNS else table


def _describe_source(spec: DatasetConfig, profile: DatasetProfile) -> list[Span]:
    """Return a sentence on the dataset's origin: a simulation's equation, a parent dataset, a path or a URL."""
    if simulation := spec.simulate:
        terms = [f"{format_number(slope)} × {name}" for name, slope in simulation.true_slopes.items() if slope]
        zero_slope_count = len(simulation.true_slopes) - len(terms)
        shown_terms = [*terms[:_MAX_EQUATION_TERMS], "…"] if len(terms) > _MAX_EQUATION_TERMS else terms
        equation = " + ".join([format_number(simulation.intercept), *shown_terms]).replace("+ −", "− ")
        zero_slope_note = (
            f" A further {format_count(zero_slope_count, 'predictor')} play no part in y." if zero_slope_count else ""
        )
        return [
            f"Simulated with seed {simulation.seed}: y = {equation} "
            f"+ normal noise of SD {format_number(simulation.noise)}.{zero_slope_note}"
        ]
    if spec.parent:
        return ["Made from ", Code(spec.parent), "."]
    file_count_note = f" ({format_count(len(profile.checksums), 'file')})" if len(profile.checksums) > 1 else ""
    opening = "Standings built from the matches in " if spec.league else "Source: "
    return [
        opening,
        Code(get_public_path(spec.path) if spec.path else redact_url(spec.url or "")),
        f"{file_count_note}.",
    ]


def describe_column(column: ColumnProfile) -> list[str]:
    """Return the column's type, missing count, mean and SD as text.

    The minimum and maximum are omitted, since they disclose individual values.
    """
    dtype: str = "true or false" if column.kind == "truth" else column.kind
    if column.levels:
        dtype = f"text, {format_count(column.levels, 'value')}"
    if column.kind == "date" and column.mean is not None:
        mean = format_date(round(column.mean))
        return [dtype, f"{column.gaps:,}", mean, f"{format_number(column.sd, 3)} days" if column.sd else MISSING_TEXT]
    return [dtype, f"{column.gaps:,}", format_number(column.mean), format_number(column.sd)]
