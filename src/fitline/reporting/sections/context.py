"""The inputs of one regression's report section."""

from collections.abc import Sequence
from dataclasses import dataclass

from fitline.config.regression import RegressionConfig
from fitline.reporting.contents import StepOutput
from fitline.reporting.document import Block
from fitline.reporting.text.answers import MAX_SMALL_MODEL_TERMS, get_headline_effects
from fitline.reporting.text.estimators import make_estimator_report
from fitline.reporting.text.numbers import format_series
from fitline.results.naming import DisplayNames
from fitline.results.regression import RegressionRecord


@dataclass(frozen=True)
class RegressionContext:
    """A regression's config, output, display names and author's notes."""

    name: str
    spec: RegressionConfig
    output: StepOutput[RegressionRecord]
    display_names: DisplayNames
    notes: Sequence[Block] = ()

    @property
    def anchor(self) -> str:
        return f"regression-{self.name}"

    @property
    def title(self) -> str:
        """The configured question, or else "y on terms"."""
        terms = [self.display_names.get_display_name(":".join(term)) for term in self.output.result.terms]
        return (
            self.spec.question
            or f"{self.display_names.get_display_name(self.output.result.response)} on {format_series(terms, 4)}"
        )

    @property
    def leading_figure(self) -> str:
        """The figure group that illustrates the headline, and so appears in the main section."""
        record = self.output.result
        if "groups" in self.output.captions:
            return "groups"
        has_headline = record.focus_was_named or bool(get_headline_effects(record))
        estimator_figure = make_estimator_report(record).get_leading_figure(has_headline)
        if estimator_figure and estimator_figure in self.output.captions:
            return estimator_figure
        if record.focus_was_named:
            return "fit"
        if record.compared_descents:
            return "compared descents"
        return "validation" if record.validation and len(record.terms) > MAX_SMALL_MODEL_TERMS else "fit"

    @property
    def shows_robustness(self) -> bool:
        """Whether the sensitivity figure is in the main section, which requires an adverse finding and no groups."""
        analyses = (effect.robustness for effect in get_headline_effects(self.output.result))
        return not self.output.result.groups and any(
            robustness and robustness.decisive_finding for robustness in analyses
        )
