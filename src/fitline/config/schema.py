"""Generate the JSON Schema and the Markdown key reference from the config models."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from fitline.config.base import ConfigSection
from fitline.config.dataset import Aggregate, DatasetConfig, Join, League, Longer, Seasons, Simulate
from fitline.config.descent import DescentPlan
from fitline.config.landscape import LandscapeConfig
from fitline.config.project import ComparisonConfig, ProjectConfig
from fitline.config.questions import ErrorKeys, Explain, Validate
from fitline.config.regression import RegressionConfig
from fitline.config.specification import Penalty
from fitline.config.summary import SampleSummary

_SECTIONS: frozendict[str, type[ConfigSection]] = frozendict(
    {
        "Top level": ProjectConfig,
        "`datasets.NAME`": DatasetConfig,
        "`datasets.NAME.league`": League,
        "`datasets.NAME.league.seasons`": Seasons,
        "`datasets.NAME.simulate`": Simulate,
        "`datasets.NAME.join`": Join,
        "`datasets.NAME.aggregate`": Aggregate,
        "`datasets.NAME.longer`": Longer,
        "`summaries.NAME`": SampleSummary,
        "`regressions.NAME`": RegressionConfig,
        "`regressions.NAME.descent`": DescentPlan,
        "`regressions.NAME.errors`": ErrorKeys,
        "`regressions.NAME.penalty`": Penalty,
        "`regressions.NAME.validate`": Validate,
        "`regressions.NAME.explain`": Explain,
        "`comparisons.NAME`": ComparisonConfig,
        "`landscapes.NAME`": LandscapeConfig,
    }
)
_KEYS_LISTED_FIRST = (
    "path",
    "url",
    "sha256",
    "simulate",
    "league",
    "parent",
    "dataset",
    "x",
    "each_x",
    "y",
    "formula",
    "question",
)


class _SchemaGenerator(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> dict[str, Any]:
        """Return the schema of a string field, which also accepts a number."""
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def generate_json_schema() -> str:
    """Return the JSON Schema of config.yaml as text, including the shorthand forms."""
    schema = ProjectConfig.model_json_schema(schema_generator=_SchemaGenerator)
    comparison = schema["$defs"]["ComparisonConfig"]
    schema["$defs"]["ComparisonConfig"] = {"anyOf": [comparison, comparison["properties"]["regressions"]]}
    schema["$defs"]["Longer"] = {"anyOf": [schema["$defs"]["Longer"], {"const": True}]}
    return json.dumps({"$schema": _SchemaGenerator.schema_dialect, **schema}, indent=1) + "\n"


def generate_key_reference() -> str:
    """Return the Markdown tables of docs/config.md, one for each config section."""
    return "\n".join(line for title, model in _SECTIONS.items() for line in _generate_section_table(title, model))


def _generate_section_table(title: str, model: type[ConfigSection]) -> Iterator[str]:
    """Yield the lines of a Markdown heading and a table of the keys of `model`."""
    yield from (f"## {title}", "", "| Key | Default | Meaning |", "| --- | --- | --- |")
    ranks = {name: rank for rank, name in enumerate(_KEYS_LISTED_FIRST)}
    for name, field in sorted(model.model_fields.items(), key=lambda item: ranks.get(item[0], len(ranks))):
        if field.is_required():
            default = "required"
        elif field.default in (None, [], {}) or isinstance(field.default, ConfigSection):
            default = ""
        else:
            default = f"`{json.dumps(field.default)}`"
        yield f"| `{field.alias or name}` | {default.replace(chr(34), '')} | {field.description} |"
    yield ""
