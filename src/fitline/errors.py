"""The exceptions that a user can act on, and helpers that format their messages. Any other exception is a bug."""

import difflib
import errno
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

ConfigPath = tuple[str | int, ...]
_ADVICE_BY_ERRNO = frozendict(
    dict.fromkeys((errno.ENOSPC, errno.EDQUOT), " Free some space, and run again.")
    | dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), " Check the permissions.")
)
_MAX_COMPARED_LENGTH = 100  # An unknown name is truncated to this for fuzzy matching.
_MIN_SIMILARITY = 0.55  # The difflib ratio that a suggested name must reach.
_MAX_LISTED_NAMES = 25  # Valid names are listed if none is a close match.


class FitlineError(Exception):
    """A user-facing error, with the config path of the key that it concerns."""

    def __init__(self, message: str, config_path: ConfigPath = ()) -> None:
        super().__init__(message)
        self.message = message
        self.config_path = config_path

    def __str__(self) -> str:
        return f"{format_config_path(self.config_path)}: {self.message}" if self.config_path else self.message


class ConfigError(FitlineError):
    """The config is invalid, or references something that does not exist."""


class DataError(FitlineError):
    """The data cannot be read, or does not support the requested analysis."""


class AmbiguousDataError(DataError):
    """The data has several interpretations. Each of `answers` is a line of dataset YAML that selects one."""

    def __init__(self, message: str, *answers: str) -> None:
        super().__init__(message)
        self.answers = [answer.strip("`") for answer in answers]  # Callers may pass them in backticks.


class FileUnavailableError(FitlineError):
    """A file is missing or cannot be downloaded. The run continues only for an `optional` dataset."""


class FileChangedError(FitlineError):
    """A file changed while it was being read."""


def make_sheet_choice_error(message: str, sheet_names: Iterable[str]) -> AmbiguousDataError:
    """Return an AmbiguousDataError that offers a `sheet:` setting for each of `sheet_names`."""
    return AmbiguousDataError(message, *(f"sheet: {json.dumps(name, ensure_ascii=False)}" for name in sheet_names))


def describe_os_error(error: OSError, fallback_path: object) -> str:
    """Return a message with advice for `error`.

    `fallback_path` is named if the error has no file name, as for a failed write.
    """
    advice = _ADVICE_BY_ERRNO.get(error.errno or 0, "")
    return f"cannot use {error.filename or fallback_path}: {error.strerror or error}.{advice}"


@contextmanager
def prefix_config_path(*config_path: str | int) -> Iterator[None]:
    """Prepend `config_path` to the config path of any FitlineError raised in the block."""
    try:
        yield
    except FitlineError as error:
        error.config_path = (*config_path, *error.config_path)
        raise


def format_config_path(config_path: ConfigPath) -> str:
    """Return `config_path` in the form `datasets.sales.join[0].by`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in config_path).lstrip(".")


def truncate_text(text: str, max_length: int = 60) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character with a space, so that data cannot send control codes to the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def quote_value(value: object) -> str:
    """Return `value` as truncated, quoted text for an error message."""
    return repr(truncate_text(str(value)))


def format_list(names: Iterable[object], max_items: int = 12) -> str:
    """Join the first `max_items` of `names` with commas, and append "and N more" for the rest."""
    names = list(names)
    listed_text = ", ".join(truncate_text(str(name)) for name in names[:max_items])
    return listed_text if len(names) <= max_items else f"{listed_text} and {len(names) - max_items:,} more"


def find_closest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the most similar of `valid_names`, ignoring case, or None if none is similar enough."""
    by_lower_case = {option.lower(): option for option in valid_names}
    query = str(name)[:_MAX_COMPARED_LENGTH].lower()
    matches = difflib.get_close_matches(query, by_lower_case, n=1, cutoff=_MIN_SIMILARITY)
    return by_lower_case[matches[0]] if matches else None


def format_unknown_name(noun: str, name: object, valid_names: Iterable[str]) -> str:
    """Return the message "unknown `noun` `name`", with the closest valid name or else a list of them."""
    valid_names = list(valid_names)
    if option := find_closest_name(name, valid_names):
        return f"unknown {noun} {quote_value(name)}. Did you mean {quote_value(option)}?"
    return f"unknown {noun} {quote_value(name)}. There are: {format_list(valid_names, _MAX_LISTED_NAMES) or 'none'}."


def collapse_duplicate_labels(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels`, with "(N times)" appended to each that repeats."""
    return [label if count == 1 else f"{label} ({count} times)" for label, count in Counter(labels).items()]


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with the singular or plural noun, as in "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or f'{noun}s'}"
