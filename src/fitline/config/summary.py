"""Config models of the `summaries` section: descriptive statistics, as in the "Table 1" of a paper."""

from pydantic import Field

from fitline import limits
from fitline.config.base import Chapter, ConditionExpression, ConfigSection, Notes, OneOrMore


class SummaryOptions(ConfigSection):
    """The keys that determine the statistics of a summary."""

    columns: OneOrMore[str] = Field(
        min_length=1,
        max_length=limits.MAX_SUMMARY_COLUMNS,
        description="Columns or expressions. `C()` makes a category.",
    )
    by: str | None = Field(None, description="The grouping column. Each group gets a column of the table.")
    filter: ConditionExpression | None = Field(None, description="Keeps the rows where this condition is true.")
    frequency: str | None = Field(None, description="Frequency weights: the number of observations in each row.")
    sampling_weights: str | None = Field(None, description="Survey weights, on any scale.")


class SampleSummary(SummaryOptions):
    dataset: str = Field(description="The dataset's name.")
    question: str | None = Field(None, description="Its heading.")
    chapter: Chapter = None
    notes: Notes = None

    @property
    def options(self) -> SummaryOptions:
        """The keys that determine the statistics, without the dataset and the presentation keys."""
        return SummaryOptions(**self.dump_set_keys(exclude={"dataset", "question", "chapter", "notes"}))
