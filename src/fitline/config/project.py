"""The top-level config model, and the validation of references between its sections."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fitline import limits
from fitline.config.base import Chapter, ConfigSection, ConfigValueError, Notes, OneOrMore, ResultName
from fitline.config.column_names import ALL_COLUMNS_REFERENCED, ReferencedColumns
from fitline.config.dataset import DatasetConfig
from fitline.config.landscape import LandscapeConfig
from fitline.config.regression import RegressionConfig
from fitline.config.summary import SampleSummary
from fitline.errors import format_unknown_name, quote_value

_MAX_SUFFIX_LENGTH = 24  # Of the predictor in an `each_x` regression's name, which is a directory name.


class ComparisonConfig(ConfigSection):
    question: str | None = Field(None, description="Its heading.")
    regressions: list[str] = Field(
        min_length=2, max_length=12, description="The regressions to compare. A bare list means this key."
    )
    keep: OneOrMore[str] | None = Field(None, description="The terms to show, in this order. The default is all.")
    stars: bool = Field(False, description="Marks p below 0.05, 0.01 and 0.001 with one, two and three stars.")
    chapter: Chapter = None
    notes: Notes = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        """Expand a bare list to {regressions: [...]}."""
        return {"regressions": raw} if isinstance(raw, list) else raw


class ProjectConfig(ConfigSection):
    title: str = Field("Regression report", description="The report's title.")
    notes: Notes = None
    figures: OneOrMore[Literal["png", "svg", "pdf"]] = Field(
        ["png"], description="Add `svg` or `pdf` for a copy of each figure."
    )
    formats: OneOrMore[Literal["docx"]] = Field([], description="Add `docx` for the report as a Word file.")
    mirrors: OneOrMore[str] = Field([], description="Directories searched for a download before the network.")
    datasets: dict[ResultName, DatasetConfig] = Field({}, description="The tables, by name.")
    summaries: dict[ResultName, SampleSummary] = Field(
        {}, description="[Tables of a sample](report.md#summaries), by name."
    )
    regressions: dict[ResultName, RegressionConfig] = Field({}, description="The regressions, by name.")
    comparisons: dict[ResultName, ComparisonConfig] = Field({}, description="Regressions side by side, by name.")
    landscapes: dict[ResultName, LandscapeConfig] = Field({}, description="Optimisers on one variable, by name.")

    @cached_property
    def expanded_regressions(self) -> dict[str, RegressionConfig]:
        """The regressions to run, by name, with `each_x` expanded to one for each predictor."""
        return {name: regression for name, _, regression in self._expand_regressions()}

    @cached_property
    def regression_config_keys(self) -> dict[str, str]:
        """The key under `regressions` that defines each expanded regression."""
        return {name: origin for name, origin, _ in self._expand_regressions()}

    @cached_property
    def rankings(self) -> dict[str, list[str]]:
        """The names of the expanded regressions of each regression with `each_x`."""
        members: dict[str, list[str]] = {name: [] for name, spec in self.regressions.items() if spec.each_x}
        for name, origin in self.regression_config_keys.items():
            members.get(origin, []).append(name)
        return members

    @cached_property
    def referenced_columns(self) -> ReferencedColumns:
        """The columns that the config may use.

        All columns count if a dataset with `derive` or `join` is used by no regression, since it is published whole.
        """
        used_datasets = {
            name
            for regression in self.regressions.values()
            for name in (regression.dataset, *regression.auxiliary_datasets.values())
        }
        if any(
            (spec.derive or spec.join) and not spec.aggregate
            for name, spec in self.datasets.items()
            if name not in used_datasets
        ):
            return ALL_COLUMNS_REFERENCED
        return ReferencedColumns.from_sections(
            [*self.datasets.values(), *self.summaries.values(), *self.regressions.values()]
        )

    def get_display_settings(self, dataset: str) -> dict[str, dict[str, str]]:
        """Return the `names` and `units` of `dataset`, including those inherited from its source datasets."""
        return self._display_settings_by_dataset[dataset]

    @cached_property
    def _display_settings_by_dataset(self) -> dict[str, dict[str, dict[str, str]]]:
        settings_by_dataset: dict[str, dict[str, dict[str, str]]] = {}
        for name in self.sort_datasets_topologically():
            spec = self.datasets[name]
            layers = [settings_by_dataset[source] for source in reversed(spec.source_datasets.values())]
            layers.append({"names": spec.names, "units": spec.units})
            settings_by_dataset[name] = _merge_display_settings(layers)
        return settings_by_dataset

    def sort_datasets_topologically(self) -> list[str]:
        """Return the dataset names, each after its source datasets. Raise ConfigValueError for a cycle."""
        try:
            return list(
                TopologicalSorter(
                    {name: spec.source_datasets.values() for name, spec in self.datasets.items()}
                ).static_order()
            )
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise ConfigValueError(
                f"a dataset cannot be made from itself: {' needs '.join(cycle)}.", "datasets", cycle[0]
            ) from None

    @cached_property
    def names_by_section(self) -> dict[str, Collection[str]]:
        """The names for which results are built, by section."""
        return {
            "datasets": self.datasets,
            "summaries": self.summaries,
            "regressions": self.expanded_regressions,
            "rankings": self.rankings,
            "comparisons": self.comparisons,
            "landscapes": self.landscapes,
            "formats": self.formats,
        }

    def get_comparison_display_settings(self, comparison: ComparisonConfig) -> dict[str, dict[str, str]]:
        """Return the merged `names` and `units` of the compared regressions. Earlier regressions take precedence."""
        return _merge_display_settings(
            [
                self.get_display_settings(self.expanded_regressions[member].dataset)
                for member in reversed(comparison.regressions)
            ]
        )

    def _expand_regressions(self) -> Iterable[tuple[str, str, RegressionConfig]]:
        """Yield (name, key under `regressions`, config) for each regression, with `each_x` expanded."""
        for name, regression in self.regressions.items():
            if regression.each_x is None:
                yield name, name, regression
            for x in regression.each_x or []:
                suffix = re.sub(r"\W+", "_", x).strip("_")[:_MAX_SUFFIX_LENGTH]
                question = regression.question and f"{regression.question} ({x})"
                changes = {"x": [x], "each_x": None, "question": question, "notes": None}
                yield f"{name}_{suffix}", name, regression.model_copy(update=changes)

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        """Check the number of regressions, that result names are unique, and that every referenced name exists."""
        if not (self.regressions or self.summaries or self.landscapes):
            raise ConfigValueError("there is nothing to do: add `regressions`.")
        if sum(len(spec.each_x or [0]) for spec in self.regressions.values()) > limits.MAX_REGRESSIONS:
            raise ConfigValueError(f"a project may have at most {limits.MAX_REGRESSIONS:,} regressions.", "regressions")
        _check_unique_names("regressions", ((name, origin) for name, origin, _ in self._expand_regressions()))
        generated_names = [
            (name, name) for name, dataset in self.datasets.items() if dataset.simulate or dataset.league
        ]
        _check_unique_names("datasets", [*((f"{name}.clean", name) for name in self.datasets), *generated_names])
        for section in ("datasets", "summaries", "comparisons", "landscapes"):
            _check_unique_names(section, ((name, name) for name in getattr(self, section)))
        for name, spec in self.datasets.items():
            for key, source in spec.source_datasets.items():
                if source not in self.datasets:
                    raise ConfigValueError(
                        format_unknown_name("dataset", source, self.datasets), "datasets", name, *key
                    )
        self.sort_datasets_topologically()
        for name, regression in self.regressions.items():
            for config_path, dataset in {("dataset",): regression.dataset, **regression.auxiliary_datasets}.items():
                if dataset not in self.datasets:
                    raise ConfigValueError(
                        format_unknown_name("dataset", dataset, self.datasets), "regressions", name, *config_path
                    )
        for name, summary in self.summaries.items():
            if summary.dataset not in self.datasets:
                raise ConfigValueError(
                    format_unknown_name("dataset", summary.dataset, self.datasets), "summaries", name, "dataset"
                )
        for name, comparison in self.comparisons.items():
            for member in comparison.regressions:
                if member not in self.expanded_regressions:
                    raise ConfigValueError(
                        format_unknown_name("regression", member, self.expanded_regressions), "comparisons", name
                    )
            if len(set(comparison.regressions)) < len(comparison.regressions):
                raise ConfigValueError("a regression is listed twice.", "comparisons", name)
        return self


def _merge_display_settings(layers: list[dict[str, dict[str, str]]]) -> dict[str, dict[str, str]]:
    """Merge the `names` and `units` of `layers`. Later layers override earlier ones."""
    return {key: {column: text for layer in layers for column, text in layer[key].items()} for key in layers[-1]}


def _check_unique_names(section: str, names_and_keys: Iterable[tuple[str, str]]) -> None:
    """Raise ConfigValueError at the config key of the first name that repeats another, ignoring case."""
    seen = set()
    for name, key in names_and_keys:
        # Many file systems ignore case, and would map both names to one directory.
        folded = unicodedata.normalize("NFC", name).casefold()
        if folded in seen:
            raise ConfigValueError(f"two results would share the name {quote_value(name)}. Rename one.", section, key)
        seen.add(folded)
