"""Assembly of the report: notices of failures, the list of answers, a section per question, and the datasets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fitline.config.regression import RegressionConfig
from fitline.errors import prefix_config_path
from fitline.reporting.contents import MissingOutput, ReportContents, StepOutput, hide_local_paths
from fitline.reporting.document import (
    AnchorLink,
    Block,
    Code,
    Details,
    FileLink,
    Heading,
    ItemList,
    Notice,
    Paragraph,
    Strong,
    Table,
    Text,
    flatten_spans,
    parse_code_spans,
)
from fitline.reporting.sections.comparison import describe_comparison, make_comparison_details, make_comparison_section
from fitline.reporting.sections.context import RegressionContext
from fitline.reporting.sections.dataset import describe_dataset, make_dataset_details
from fitline.reporting.sections.landscape import describe_landscape_runs, make_landscape_details, make_landscape_section
from fitline.reporting.sections.ranking import describe_ranking, make_ranking_section
from fitline.reporting.sections.regression import make_regression_section
from fitline.reporting.sections.sample import describe_sample_size, make_sample_section
from fitline.reporting.text.answers import format_brief_answer
from fitline.reporting.text.descent import STATUS_NAMES
from fitline.reporting.text.numbers import MISSING_TEXT, format_fixed, format_number, format_series
from fitline.results.comparisons import Comparison, Ranking
from fitline.results.landscape import LandscapeRecord
from fitline.results.layout import DATA_PAGE
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord
from fitline.results.sample import SampleSummaryRecord
from fitline.version import VERSION

type _Section = tuple[Text, Sequence[Block]]  # (brief answer, blocks below the heading)


@dataclass(frozen=True)
class _QuestionHeading:
    """A question's config entry name, chapter, title and link anchor."""

    name: str
    chapter: str
    title: str
    anchor: str


@dataclass(frozen=True)
class _Question(_QuestionHeading):
    """A question's heading with its section, or with the reason why it has no result."""

    outcome: _Section | MissingOutput


def compose_report(contents: ReportContents) -> Iterator[Block]:
    """Yield the blocks of the whole report in order, with the questions grouped by chapter."""
    chapters: dict[str, list[_Question]] = defaultdict(list)
    for question in _collect_questions(contents):
        chapters[question.chapter].append(question)
    questions = [question for chapter in chapters.values() for question in chapter]
    yield Heading(1, contents.project.title)
    yield from _make_opening_notices(contents, questions)
    if len(questions) > 1:
        yield from _make_answers_section(chapters)
        if contents.project.notes:
            yield Heading(2, "Background", "background")
    yield from contents.parse_notes()
    for question in questions:
        yield Heading(2, question.title, question.anchor)
        yield from (
            [_make_missing_output_notice(question.outcome)]
            if isinstance(question.outcome, MissingOutput)
            else question.outcome[1]
        )
    yield from _make_data_section(contents)
    yield Paragraph(" ".join([*_describe_report_conventions(contents), f"Built by fitline {VERSION}."]))


def _describe_report_conventions(contents: ReportContents) -> Iterator[str]:
    """Yield the closing sentences on causal interpretation and on "CI", if there is any regression."""
    specs = contents.project.regressions.values()
    if not specs:
        return
    if not any(spec.randomised for spec in specs):
        yield "These are associations, not evidence of cause."
    elif not all(spec.randomised and not spec.focus for spec in specs):
        yield "Except for a treatment that was randomised, these are associations, not evidence of cause."
    yield "CI means confidence interval."


def _collect_questions(contents: ReportContents) -> Iterator[_Question]:
    """Yield a question for each entry of the config's sections, in the order of the report."""
    project = contents.project
    for name, summary in project.summaries.items():
        heading = _QuestionHeading(
            name, summary.chapter or summary.dataset, summary.question or f"Sample: {name}", f"summary-{name}"
        )
        yield _make_question(heading, contents, contents.summaries[name], _compose_summary)
    for name, regression in project.regressions.items():
        heading = _QuestionHeading(
            name, _get_chapter(regression), _get_regression_title(contents, name), f"regression-{name}"
        )
        if regression.each_x:
            yield _make_question(heading, contents, contents.rankings[name], _compose_ranking)
        else:
            yield _make_question(heading, contents, contents.regressions[name], _compose_regression)
    for name, comparison in project.comparisons.items():
        chapter = comparison.chapter or _get_chapter(project.expanded_regressions[comparison.regressions[0]])
        heading = _QuestionHeading(name, chapter, comparison.question or f"Comparison: {name}", f"comparison-{name}")
        yield _make_question(heading, contents, contents.comparisons[name], _compose_comparison)
    for name, landscape in project.landscapes.items():
        heading = _QuestionHeading(
            name, landscape.chapter or "Landscapes", landscape.question or f"Landscape: {name}", f"landscape-{name}"
        )
        yield _make_question(heading, contents, contents.landscapes[name], _compose_landscape)


def _make_question[T](
    heading: _QuestionHeading,
    contents: ReportContents,
    output: StepOutput[T] | MissingOutput,
    compose_section: Callable[[_QuestionHeading, ReportContents, StepOutput[T]], _Section],
) -> _Question:
    """Return the question with the section that `compose_section` builds, or with a missing output's reason."""
    outcome = output if isinstance(output, MissingOutput) else compose_section(heading, contents, output)
    return _Question(**vars(heading), outcome=outcome)


def _get_chapter(spec: RegressionConfig) -> str:
    """Return the regression's configured chapter, which defaults to the name of its dataset."""
    return spec.chapter or spec.dataset


def _get_display_names(contents: ReportContents, dataset: str) -> DisplayNames:
    return DisplayNames(**contents.project.get_display_settings(dataset))


def _get_regression_title(contents: ReportContents, name: str) -> str:
    """Return the configured question of the regression `name`, or else a default title."""
    spec = contents.project.regressions[name]
    display_names = _get_display_names(contents, spec.dataset)
    if spec.each_x:
        return spec.question or f"What goes with {display_names.get_display_name(str(spec.y))}?"
    output = contents.regressions[name]
    if isinstance(output, MissingOutput):
        return spec.question or name
    return RegressionContext(name, spec, output, display_names).title


def _get_records(contents: ReportContents, names: Sequence[str]) -> dict[str, RegressionRecord]:
    """Return the record of each regression in `names`, omitting those that have no result."""
    return {name: record for name in names if (record := contents.get_record(name))}


def _make_details(heading: _QuestionHeading, directory: str, blocks: Iterator[Block]) -> Details:
    """Return `blocks` as the question's details page in `directory`, which links back to its section."""
    return Details(heading.title, f"{directory}/details.md", heading.anchor, list(blocks))


def _compose_summary(
    heading: _QuestionHeading, contents: ReportContents, output: StepOutput[SampleSummaryRecord]
) -> _Section:
    """Return the brief answer and the blocks of a descriptive-statistics section."""
    display_names = _get_display_names(contents, contents.project.summaries[heading.name].dataset)
    blocks = list(make_sample_section(output, display_names, contents.parse_notes("summaries", heading.name)))
    return describe_sample_size(output.result, display_names), blocks


def _compose_regression(
    heading: _QuestionHeading, contents: ReportContents, output: StepOutput[RegressionRecord]
) -> _Section:
    """Return the brief answer and the blocks of a regression's section."""
    spec = contents.project.regressions[heading.name]
    display_names = _get_display_names(contents, spec.dataset)
    subject = RegressionContext(
        heading.name, spec, output, display_names, contents.parse_notes("regressions", heading.name)
    )
    return format_brief_answer(output.result, display_names), list(make_regression_section(subject))


def _compose_ranking(heading: _QuestionHeading, contents: ReportContents, output: StepOutput[Ranking]) -> _Section:
    """Return the brief answer and the blocks of an `each_x` ranking.

    Each predictor's own section goes on its details page.
    """
    project = contents.project
    display_names = _get_display_names(contents, project.regressions[heading.name].dataset)
    members = project.rankings[heading.name]
    records = _get_records(contents, members)
    blocks = list(make_ranking_section(output, records, display_names, contents.parse_notes("rankings", heading.name)))
    ranked_members = [entry.regression for entry in output.result.entries]
    for member in dict.fromkeys([*ranked_members, *members]):
        spec = project.expanded_regressions[member]
        member_output = contents.regressions[member]
        if isinstance(member_output, MissingOutput):
            blocks.append(Notice([Code(member), " ", *flatten_spans(_make_missing_output_notice(member_output).text)]))
            continue
        *main_blocks, details = make_regression_section(RegressionContext(member, spec, member_output, display_names))
        assert isinstance(details, Details)
        label = display_names.get_display_name("".join(spec.x or []))
        blocks.append(
            replace(details, parent_anchor=heading.anchor, blocks=[*main_blocks, *details.blocks], label=label)
        )
    return describe_ranking(output.result, records, display_names, brief=True), blocks


def _compose_comparison(
    heading: _QuestionHeading, contents: ReportContents, output: StepOutput[Comparison]
) -> _Section:
    """Return the brief answer and the blocks of a model comparison, with its details page."""
    spec = contents.project.comparisons[heading.name]
    records = _get_records(contents, spec.regressions)
    display_names = DisplayNames(**contents.project.get_comparison_display_settings(spec))
    details = _make_details(heading, output.directory, make_comparison_details(output, records))
    notes = contents.parse_notes("comparisons", heading.name)
    with prefix_config_path("comparisons", heading.name):
        blocks = [*make_comparison_section(spec, output, records, display_names, notes), details]
    return describe_comparison(output.result, records, display_names, brief=True), blocks


def _compose_landscape(
    heading: _QuestionHeading, contents: ReportContents, output: StepOutput[LandscapeRecord]
) -> _Section:
    """Return the brief answer and the blocks of an optimization landscape, with its details page."""
    details = _make_details(
        heading, output.directory, make_landscape_details(contents.project.landscapes[heading.name], output)
    )
    blocks = [*make_landscape_section(output, contents.parse_notes("landscapes", heading.name)), details]
    return describe_landscape_runs(output.result), blocks


def _make_missing_output_notice(missing_output: MissingOutput) -> Notice:
    """Return a notice that a step failed or was not run, with the reason."""
    return Notice([Strong(f"{missing_output.status.capitalize()}."), " ", *parse_code_spans(missing_output.reason)])


def _make_opening_notices(contents: ReportContents, questions: list[_Question]) -> Iterator[Block]:
    """Yield notices of missing results (grouped by reason), failed cross-checks and dataset alerts."""
    names_by_reason: dict[MissingOutput, list[str]] = defaultdict(list)
    for question in questions:
        if isinstance(question.outcome, MissingOutput):
            names_by_reason[question.outcome].append(question.name)
    for name, output in contents.regressions.items():
        if isinstance(output, MissingOutput) and isinstance(
            contents.rankings.get(contents.project.regression_config_keys[name]), StepOutput
        ):
            names_by_reason[output].append(name)
    for missing_output, names in names_by_reason.items():
        yield Notice(
            [
                Strong(f"{missing_output.status.capitalize()}: {format_series(names, 20)}."),
                " ",
                *parse_code_spans(missing_output.reason),
            ]
        )
    failed_names = [
        name for name in contents.regressions if (record := contents.get_record(name)) and not record.check.passed
    ]
    if failed_names:
        yield Notice(
            [
                Strong(f"The cross-check failed for {format_series(failed_names, 20)}."),
                " The evidence is in each section.",
            ]
        )
    for name, dataset in contents.datasets.items():
        if isinstance(dataset, StepOutput) and dataset.result.alerts:
            alerts = hide_local_paths(dataset.result.alerts, dataset.result)
            yield Notice([Strong(f"Dataset {name}."), " ", *parse_code_spans(" ".join(alerts))])


def _make_answers_section(chapters: dict[str, list[_Question]]) -> Iterator[Block]:
    """Yield the "Answers" section: a list of brief answers for each chapter."""
    yield Heading(2, "Answers", "answers")
    for chapter, questions in chapters.items():
        if len(chapters) > 1:
            yield Heading(3, chapter)
        yield ItemList(list(map(_make_answer_item, questions)))


def _make_answer_item(question: _Question) -> Text:
    """Return a link to the question's section, followed by its brief answer or its failure status."""
    outcome = question.outcome
    text = f"{outcome.status.capitalize()}." if isinstance(outcome, MissingOutput) else outcome[0]
    return [
        AnchorLink(question.title, question.anchor),
        " " if question.title.endswith(("?", ".")) else ". ",
        *flatten_spans(text),
    ]


def _make_regression_overview(contents: ReportContents) -> Iterator[Block]:
    """Yield the "All regressions" table, with each one's cross-check, convergence and fit statistics."""

    def format_result_cells(output: StepOutput[RegressionRecord] | MissingOutput) -> list[Text]:
        if isinstance(output, MissingOutput):
            return [output.status, *[MISSING_TEXT] * 4]
        record = output.result
        return [
            "passed" if record.check.passed else Strong("FAILED"),
            STATUS_NAMES[record.descent.status],
            f"{record.n:,}",
            format_fixed(record.r_squared, 3) + ("" if record.r_squared_centred else " (uncentred)"),
            format_number(record.loo_rmse, 3),
        ]

    if contents.regressions:
        yield Heading(3, "All regressions")
        rows = [
            [name, contents.project.expanded_regressions[name].dataset, *format_result_cells(output)]
            for name, output in contents.regressions.items()
        ]
        header = ["Regression", "Dataset", "Cross-check", "Descent", "Rows", "R²", "Leave-one-out RMSE"]
        yield Table(header, rows, "llll")
        yield Paragraph(FileLink("CSV", "summary.csv"))


def _make_data_section(contents: ReportContents) -> Iterator[Block]:
    """Yield the "Data" section: a line per dataset, and a details page that ends with the overview of regressions."""
    if not contents.datasets:
        return
    yield Heading(2, "Data", "data")
    details: list[Block] = []
    for name, output in contents.datasets.items():
        spec = contents.project.datasets[name]
        if isinstance(output, MissingOutput):
            yield Notice([Code(name), " ", *flatten_spans(_make_missing_output_notice(output).text)])
            continue
        yield Paragraph(
            [
                output.make_file_link(f"{name}.clean.csv", name) if output.directory else Code(name),
                *describe_dataset(spec, output.result),
            ]
        )
        yield from contents.parse_notes("datasets", name)
        details += [
            Heading(3, name),
            *make_dataset_details(spec, output.result, DisplayNames(**contents.project.get_display_settings(name))),
        ]
    yield Details("Data", DATA_PAGE, "data", [*details, *_make_regression_overview(contents)])
