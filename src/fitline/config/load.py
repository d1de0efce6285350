"""Load config files into a validated project, and report the first error with its file and line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fitline import limits
from fitline.config.base import ConfigSection, ConfigValueError
from fitline.config.project import ProjectConfig
from fitline.errors import ConfigError, ConfigPath, FitlineError, format_unknown_name, quote_value

_MESSAGES_BY_ERROR_TYPE = frozendict(
    missing="this key is missing.",
    model_type="expected keys and values here, as in `key: value`.",
    dict_type="expected keys and values here, as in `key: value`.",
    string_type="expected text here.",
    too_short="this needs more entries.",
)
# pydantic adds the member of a union that it tried to the path.
_UNION_MEMBER = re.compile(r"<\w+>|\[key\]|bool|int|constrained-(str|float)|literal\[.*|dict\[.*")
_KEYWORD_SCALARS = frozendict({"": None, "~": None, "null": None, "true": True, "false": False})
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]{3})*)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,3})?")
_MAX_FLOAT_LENGTH = 39  # A longer scalar is text, since a checksum can look like 123e456.
_CHARACTERS_PER_VALUE = 50  # Long text counts as several values towards limits.MAX_CONFIG_VALUES.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class LoadedConfig:
    """A validated project, with the source location of each key."""

    project: ProjectConfig
    project_directory: Path  # The base of the project's relative paths.
    key_locations: dict[ConfigPath, str]  # "file:line" of each config path

    def format_error(self, error: FitlineError) -> str:
        """Return the message of `error`, prefixed with the file and line of its config key."""
        return _format_error_with_location(error, self.key_locations)


def load_config(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> LoadedConfig:
    """Read, merge and validate `files`.

    Later files override earlier ones and `overrides` is applied last, as in Snakemake.
    """
    merged: dict[str, Any] = {}
    key_locations: dict[ConfigPath, str] = {(): "the config"}
    for file in files:
        display_path = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
        document, lines = read_yaml(_read_config_bytes(file), display_path)
        if not isinstance(document, dict):
            raise ConfigError(f"{display_path}: expected the sections `datasets:` and `regressions:`.")
        merged = _merge_recursively(merged, document)
        key_locations |= {(): display_path} | {
            config_path: f"{display_path}:{line}" for config_path, line in lines.items()
        }
    try:
        project = validate_section(ProjectConfig, _merge_recursively(merged, overrides or {}))
    except ConfigError as error:
        raise ConfigError(_format_error_with_location(error, key_locations)) from None
    return LoadedConfig(project, files[0].absolute().parent if files else Path.cwd(), key_locations)


def validate_section[S: ConfigSection](model: type[S], raw_values: Mapping[str, Any]) -> S:
    """Return `raw_values` as an instance of `model`, or raise ConfigError for the first validation error."""
    try:
        return model.model_validate(raw_values)
    except ValidationError as failure:
        error = failure.errors()[0]
    config_path = tuple(key for key in error["loc"] if not _UNION_MEMBER.fullmatch(str(key)))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ConfigValueError):
        raise ConfigError(str(cause), (*config_path, *cause.config_path))
    if error["type"] == "literal_error":
        raise ConfigError(
            format_unknown_name("value", error["input"], re.findall("'(.*?)'", error["msg"])), config_path
        )
    if "sha256" in config_path:
        raise ConfigError("a checksum is 64 hexadecimal digits. `sha256sum FILE` prints it.", config_path)
    if error["loc"][-1:] == ("bool",):
        raise ConfigError("expected a number or text here.", config_path)
    default_message = re.sub("^(Input|String|List|Tuple) should", "this should", error["msg"]) + "."
    raise ConfigError(_MESSAGES_BY_ERROR_TYPE.get(error["type"], default_message), config_path)


def _read_config_bytes(file: Path) -> bytes:
    """Return the content of `file`, or raise ConfigError if the file is unreadable or too large."""
    try:
        with file.open("rb") as stream:
            content = stream.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}. `fitline init DIR` writes one.") from None
    if len(content) > limits.MAX_CONFIG_BYTES:
        raise ConfigError(f"{file} is larger than the limit of {limits.MAX_CONFIG_BYTES:,} bytes.")
    return content


def _merge_recursively(base: Mapping[str, Any], extension: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `extension`. Nested mappings are merged, and other values replaced."""
    merged = dict(base)
    for key, value in extension.items():
        are_both_mappings = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge_recursively(merged[key], value) if are_both_mappings else value
    return merged


def _format_error_with_location(error: FitlineError, key_locations: dict[ConfigPath, str]) -> str:
    """Prefix `error` with the "file:line" of the longest known prefix of its config path."""
    prefixes = (error.config_path[:length] for length in range(len(error.config_path), -1, -1))
    return f"{next(key_locations[prefix] for prefix in prefixes if prefix in key_locations)}: {error}"


def read_yaml(content: bytes, file_name: str) -> tuple[Any, dict[ConfigPath, int]]:
    """Parse YAML `content`, and return the document and the line number of each config path."""
    try:
        builder = _DocumentBuilder(yaml.parse(content, Loader=_LOADER), file_name)
        return builder.build_document(), builder.lines
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context_line = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context} from line {context_line})" if context_line != line else ""
        raise ConfigError(
            f"{file_name}:{line}: not valid YAML: {error.problem}{context}. Indent with spaces, close each "
            "bracket, and quote text that holds ': ' or starts with a symbol."
        ) from None
    except yaml.YAMLError:
        raise ConfigError(f"{file_name}: not valid text. Save it as UTF-8.") from None


class _DocumentBuilder:
    """Builds plain Python data from YAML parser events, with limits on size and depth."""

    def __init__(self, events: Iterator[Any], file_name: str) -> None:
        self.events = events
        self.file_name = file_name
        self.lines: dict[ConfigPath, int] = {}
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.value_count = 0

    def make_error(self, event: Any, message: str) -> ConfigError:
        """Return a ConfigError whose `message` is prefixed with the file and line of `event`."""
        return ConfigError(f"{self.file_name}:{_get_line_number(event)}: {message}")

    def build_document(self) -> Any:
        """Return the only document of the stream, or None if the stream is empty."""
        documents: list[Any] = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                if documents:
                    raise self.make_error(event, "a second document starts here. Remove the ---.")
                documents.append(self.build_value(next(self.events), ()))
        return documents[0] if documents else None

    def build_value(self, event: Any, config_path: ConfigPath) -> Any:
        """Return the scalar, list, mapping or alias target that starts at `event`."""
        if len(config_path) > limits.MAX_CONFIG_DEPTH:
            raise self.make_error(event, f"the config nests more than {limits.MAX_CONFIG_DEPTH} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.make_error(event, f"*{event.anchor} has no anchor. Quote text that starts with *.")
            value, value_count = self.anchors[event.anchor]
            self.count_values(event, value_count)
            return value
        if event.tag is not None:
            raise self.make_error(event, "YAML tags are not allowed. Quote text that starts with !.")
        initial_count = self.value_count
        self.count_values(event, 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _parse_plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [
                self.build_value(item, (*config_path, index)) for index, item in enumerate(self.iter_child_events())
            ]
        else:
            value = self.build_mapping(config_path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.value_count - initial_count
        return value

    def count_values(self, event: Any, added_count: int) -> None:
        """Add to the count of values, and raise ConfigError if the count exceeds the limit."""
        self.value_count += added_count
        if self.value_count > limits.MAX_CONFIG_VALUES:
            raise self.make_error(event, f"the config expands to more than {limits.MAX_CONFIG_VALUES:,} values.")

    def iter_child_events(self) -> Iterator[Any]:
        """Yield the first event of each child of the current collection. The caller consumes each child."""
        event = next(self.events)
        while not isinstance(event, yaml.CollectionEndEvent):
            yield event
            event = next(self.events)

    def build_mapping(self, config_path: ConfigPath) -> dict[str, Any]:
        """Return the current mapping with its `<<` merge keys applied. Duplicate keys are an error."""
        entries: dict[str, Any] = {}
        for event in self.iter_child_events():
            if not isinstance(event, yaml.ScalarEvent):
                raise self.make_error(event, "a key must be plain text. Quote text that starts with {.")
            key = event.value
            if key in entries:
                first_line = self.lines[(*config_path, key)]
                raise self.make_error(event, f"duplicate key {quote_value(key)}, first given on line {first_line}.")
            self.lines[(*config_path, key)] = _get_line_number(event)
            entries[key] = self.build_value(next(self.events), (*config_path, key))
            if key == "<<" and not all(isinstance(base, dict) for base in _ensure_list(entries[key])):
                raise self.make_error(event, "<< merges keys, so it needs an alias of a section.")
        bases = _ensure_list(entries.pop("<<", []))
        return {key: value for source in [*reversed(bases), entries] for key, value in source.items()}


def _get_line_number(event: Any) -> int:
    return event.start_mark.line + 1


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_plain_scalar(text: str) -> Any:
    """Convert an unquoted scalar to None, a boolean or a number, or return it unchanged."""
    if text.lower() in _KEYWORD_SCALARS:
        return _KEYWORD_SCALARS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) <= _MAX_FLOAT_LENGTH and _FLOAT.fullmatch(text) else text
