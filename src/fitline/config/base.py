"""The base class, error type and field types shared by all config models."""

import re
from datetime import date
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fitline.config.formula.arithmetic import validate_expression_tree
from fitline.config.formula.syntax import parse_expression
from fitline.errors import ConfigPath, FitlineError, format_unknown_name, quote_value

_MAX_NAME_BYTES = 150  # Names become directory names.


class ConfigValueError(ValueError):
    """A validation error. `config_path` is appended to the location that pydantic reports."""

    def __init__(self, message: str, *config_path: str | int) -> None:
        super().__init__(message)
        self.config_path: ConfigPath = config_path


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw: Any) -> Any:
        """Raise ConfigValueError for an unknown key, and suggest the closest valid key."""
        if isinstance(raw, dict):
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in raw:
                if key not in valid_keys:
                    if key == "cluster" and "errors" in valid_keys:
                        raise ConfigValueError("unknown key 'cluster'. Write errors: {cluster: COLUMN}.", key)
                    raise ConfigValueError(format_unknown_name("key", key, valid_keys), str(key))
        return raw

    def require_exactly_one(self, *keys: str) -> None:
        """Raise ConfigValueError unless exactly one of the fields `keys` is not None."""
        names = {key: type(self).model_fields[key].alias or key for key in keys}
        set_keys = [name for key, name in names.items() if getattr(self, key) is not None]
        if len(set_keys) != 1:
            conflict = f", not {' and '.join(set_keys)}" if set_keys else ""
            raise ConfigValueError(f"give exactly one of {', '.join(names.values())}{conflict}.")

    def dump_set_keys(self, exclude: set[str] | None = None) -> dict[str, Any]:
        """Return the explicitly set keys, as JSON-compatible data that validates to an equal section."""
        return self.model_dump(mode="json", exclude_unset=True, exclude=exclude)


def _validate_name(name: str) -> str:
    """Return `name` if it is safe as a directory name, so that no result is written outside results/."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise ConfigValueError(
            f"{quote_value(name)} cannot be a name: use letters, digits, _ and -, up to {_MAX_NAME_BYTES} bytes."
        )
    return name


def _validate_expression(text: str, allow_derive_functions: bool = False) -> str:
    """Return `text` if it parses and calls only allowed functions. `preparing` also allows those of `derive`."""
    try:
        validate_expression_tree(parse_expression(text), allow_derive_functions)
    except FitlineError as error:
        raise ConfigValueError(error.message) from None
    return text


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _ItemOrListSchema:
    """An annotation that makes the JSON Schema of a list also accept a single item."""

    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, handler: Any) -> dict[str, Any]:
        many = handler(schema)
        return {"anyOf": [many["items"], many]}


ResultName = Annotated[str, AfterValidator(_validate_name)]
ConditionExpression = Annotated[str, AfterValidator(_validate_expression)]
DeriveExpression = Annotated[str, AfterValidator(lambda text: _validate_expression(text, allow_derive_functions=True))]
type OneOrMore[T] = Annotated[list[T], BeforeValidator(_ensure_list), _ItemOrListSchema]
Notes = Annotated[str | None, Field(max_length=100_000, description="Your own [prose](report.md#notes), in Markdown.")]
# The API may be given a date, which the config holds as text.
ScalarValue = Annotated[
    bool | int | float | str, BeforeValidator(lambda value: value.isoformat() if isinstance(value, date) else value)
]

Chapter = Annotated[str | None, Field(description="Its chapter on the first page; by default, its dataset.")]
