"""The report section on optimizer runs over a function of one variable."""

from collections.abc import Iterator, Sequence

from fitline.config.descent import METHOD_NAMES
from fitline.config.landscape import LandscapeConfig
from fitline.errors import format_count
from fitline.reporting.contents import StepOutput
from fitline.reporting.document import AuthorOnly, Block, ItemList, Paragraph, Table, Verbatim
from fitline.reporting.text.numbers import format_number, format_series
from fitline.results.landscape import OUTCOME_NAMES, LandscapeRecord, OptimizerRun

_OUTCOME_PHRASES = frozendict(
    best_optimum="reached the best optimum",
    lesser_optimum="reached a lesser one",
    flat="stuck on a flat",
    not_settled="did not settle",
)
_OUTCOME_EXPLANATIONS = frozendict(
    lesser_optimum="A gradient knows only the ground nearby, so a run ends at the optimum that its start leads to. "
    "Trying several starts is the remedy.",
    flat="Where the function is nearly level, the step is below the tolerance, and the run stops "
    "as if it had arrived. A small step is no proof of an optimum.",
    not_settled="Too large a rate overshoots again and again, and too small a one runs out of steps. "
    "A line search or Newton's method chooses the length of each step for itself.",
)


def describe_landscape_runs(exploration: LandscapeRecord) -> str:
    """Return sentences that count the runs by outcome, with the settings that distinguish each outcome."""
    runs = exploration.runs
    clauses = []
    for outcome, phrase in _OUTCOME_PHRASES.items():
        if matching_runs := [run for run in runs if run.outcome == outcome]:
            shared_settings = set.intersection(*map(_describe_run_settings, matching_runs)) - set.intersection(
                *map(_describe_run_settings, runs)
            )
            settings_note = f" ({', '.join(sorted(shared_settings, reverse=True))})" if shared_settings else ""
            clauses.append(f"{len(matching_runs)} {phrase}{settings_note}")
    text = f"Of {format_count(len(runs), 'run')}, {format_series(clauses)}."
    if all(run.outcome != "not_settled" for run in runs):
        text += f" Each stopped within {format_count(max(run.steps for run in runs), 'step')}."
    return text


def _describe_run_settings(run: OptimizerRun) -> set[str]:
    """Return phrases for the run's starting point, method and any learning rate."""
    settings = {f"from {format_number(run.start)}", f"by {METHOD_NAMES[run.method]}"}
    if run.rate:
        settings.add(f"at rate {format_number(run.rate)}")
    return settings


def make_landscape_section(output: StepOutput[LandscapeRecord], notes: Sequence[Block]) -> Iterator[Block]:
    """Yield the answer, the author's `notes` and the figure of the runs."""
    yield Paragraph(describe_landscape_runs(output.result))
    yield from notes
    yield from output.get_images("landscape")


def make_landscape_details(spec: LandscapeConfig, output: StepOutput[LandscapeRecord]) -> Iterator[Block]:
    """Yield the function, its optima, a table of the runs and an explanation of each unsuccessful outcome."""
    exploration = output.result
    yield Verbatim(f"{spec.goal} f(x) = {spec.function}", wrap=True)
    optima = [
        f"{format_number(optimum.value)} at x = {format_number(round(optimum.x, 8), 5)}"
        for optimum in exploration.optima
    ]
    optimum_noun = "peak" if spec.goal == "maximise" else "dip"
    opening = (
        f"Between {format_number(spec.span[0])} and {format_number(spec.span[1])} "
        f"the function has {format_count(len(optima), optimum_noun)}"
    )
    yield Paragraph(
        f"{opening}{': ' if optima else ''}{format_series(optima)}. "
        "A run stops when its next step would be shorter than "
        f"{format_number(spec.tolerance)}, or after {format_count(spec.iterations, 'step')}."
    )
    rows = [
        [
            METHOD_NAMES[run.method],
            OUTCOME_NAMES[run.outcome] + (" (ran away)" if run.ran_away else ""),
            *(format_number(value) for value in (run.start, run.rate)),
            f"{run.steps:,}",
            format_number(run.x, 5),
            format_number(run.value),
        ]
        for run in exploration.runs
    ]
    yield Table(["Method", "Outcome", "Start", "Rate", "Steps", "Last x", "f(x)"], rows, "ll")
    yield Paragraph(AuthorOnly([output.make_file_link("runs.csv")]))
    outcomes = {run.outcome for run in exploration.runs}
    if explanations := [explanation for outcome, explanation in _OUTCOME_EXPLANATIONS.items() if outcome in outcomes]:
        yield ItemList(explanations)
