"""The inputs of the report: each step's result, or the reason why it has none."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from fitline.config.project import ProjectConfig
from fitline.errors import prefix_config_path
from fitline.reporting.document import Block, FileLink, Image
from fitline.reporting.figures.canvas import Caption
from fitline.reporting.notes import parse_note_markdown, substitute_references
from fitline.results.comparisons import Comparison, Ranking
from fitline.results.dataset import DatasetProfile
from fitline.results.landscape import LandscapeRecord
from fitline.results.regression import RegressionRecord
from fitline.results.sample import SampleSummaryRecord

# If entries of two sections share a name, a note's reference resolves to the later section.
_REFERENCEABLE_SECTIONS = ("datasets", "landscapes", "comparisons", "rankings", "regressions")
MIN_DISCLOSED_COUNT = 3  # The mean and SD of fewer values determine those values.


@dataclass(frozen=True)
class MissingOutput:
    """The reason why a step has no result."""

    reason: str
    failed: bool  # False if the step was not run because an optional dataset was unavailable.

    @property
    def status(self) -> str:
        return "failed" if self.failed else "not run"


@dataclass(frozen=True)
class StepOutput[T]:
    """A step's result, with its output directory and the captions of its figures."""

    result: T
    directory: str  # relative to the results directory
    # by figure group, a key of `FIGURES` for a regression
    captions: dict[str, list[Caption]] = field(default_factory=dict)
    statsmodels_summary: str = ""

    def make_file_link(self, file_name: str, text: str = "CSV") -> FileLink:
        """Return a link labeled `text` to `file_name` in the output directory."""
        return FileLink(text, f"{self.directory}/{file_name}")

    def get_images(self, figure_group: str) -> list[Image]:
        """Return an image block for each figure in `figure_group`."""
        captions = self.captions.get(figure_group, [])
        return [Image(f"{self.directory}/{caption.name}.png", caption.alt, caption.text) for caption in captions]


@dataclass(frozen=True)
class ReportContents:
    """The project's config and the output of every step, by config entry name."""

    project: ProjectConfig
    datasets: dict[str, StepOutput[DatasetProfile] | MissingOutput]
    regressions: dict[str, StepOutput[RegressionRecord] | MissingOutput]
    rankings: dict[str, StepOutput[Ranking] | MissingOutput]
    comparisons: dict[str, StepOutput[Comparison] | MissingOutput]
    landscapes: dict[str, StepOutput[LandscapeRecord] | MissingOutput]
    summaries: dict[str, StepOutput[SampleSummaryRecord] | MissingOutput]

    def parse_notes(self, section: str = "", name: str = "") -> list[Block]:
        """Return the author's notes on the entry `name` of `section` as blocks, with references filled in.

        Without `section`, return the project's notes.
        """
        config_section = "regressions" if section == "rankings" else section
        text = (getattr(self.project, config_section)[name] if section else self.project).notes
        if not text:
            return []
        sections = (getattr(self, key) for key in _REFERENCEABLE_SECTIONS)
        results = {key: getattr(output, "result", None) for outputs in sections for key, output in outputs.items()}
        own_result = getattr(self, section)[name].result if section else None
        with prefix_config_path(*filter(None, (config_section, name)), "notes"):
            return parse_note_markdown(substitute_references(text, own_result, results))

    def get_record(self, name: str) -> RegressionRecord | None:
        """Return the record of the regression `name`, or None if it has no result."""
        regression = self.regressions[name]
        return regression.result if isinstance(regression, StepOutput) else None


def hide_local_paths(notes: Iterable[str], profile: DatasetProfile) -> list[str]:
    """Return `notes` with the path of each of the dataset's files replaced by its public form."""
    local_paths = sorted((path for path in profile.checksums if get_public_path(path) != path), key=len, reverse=True)
    public_notes = list(notes)
    for path in local_paths:
        public_notes = [note.replace(path, get_public_path(path)) for note in public_notes]
    return public_notes


def get_public_path(path: str) -> str:
    """Return `path` if it stays inside the project directory, and otherwise only its file name."""
    parsed = PurePath(path)
    is_outside_project = parsed.is_absolute() or ".." in parsed.parts or path.startswith("~")
    return parsed.name if is_outside_project else path
