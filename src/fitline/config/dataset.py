"""Config models of the `datasets` section."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from fitline import limits
from fitline.config.base import ConditionExpression, ConfigSection, ConfigValueError, DeriveExpression, Notes, OneOrMore
from fitline.errors import quote_value

Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


ALL_COLUMNS_WILDCARD = "*"
MissingValueSetting = Annotated[
    Annotated[OneOrMore[str], Tag("<list>")] | Annotated[dict[str, OneOrMore[str]], Tag("<keys>")],
    Discriminator(lambda raw: "<keys>" if isinstance(raw, dict) else "<list>"),
]
JoinKey = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[dict[str, str], Field(min_length=1), Tag("<keys>")],
    Discriminator(lambda raw: "<keys>" if isinstance(raw, dict) else "<text>"),
]


def redact_url(url: str) -> str:
    """Return `url` without its user, password, query and fragment, any of which may be a credential."""
    address = re.split(r"[?#]", url)[0]
    # A password may contain a slash or an @. In a URL with no password, an @ after a slash is part of the path.
    return re.sub(r"(?<=://)(?=[^/]*[@]|[^/:]*:\D).*@", "", address, count=1)


def _has_valid_authority(url: str) -> bool:
    """Return whether the authority of `url` has the form [userinfo@]host[:port]."""
    authority = re.split(r"[/?#]", url.partition("://")[2])[0]
    return bool(re.fullmatch(r"([^/]*@)?([^:@]+|\[.*\])(:\d*)?", authority))


class Seasons(ConfigSection):
    first: int = Field(alias="from", ge=1850, le=2200, description="The year in which the first season starts.")
    last: int = Field(alias="to", ge=1850, le=2200, description="The year in which the last season starts.")

    @model_validator(mode="after")
    def _validate_year_order(self) -> Self:
        if self.last < self.first:
            raise ConfigValueError(f"`to` is before `from`: got {self.last} and {self.first}.")
        return self


class League(ConfigSection):
    deductions: str | None = Field(None, description="A table of `year`, `team` and `points` deducted.")
    seasons: Seasons | None = Field(None, description="Fills `{season}` in the `url`: 2013 becomes `1314`.")
    incomplete: Literal["drop", "keep"] = Field(
        "drop", description="Whether to `drop` or `keep` an unfinished season, which is then marked in `season`."
    )


class Simulate(ConfigSection):
    rows: int = Field(ge=1, description="The number of rows.")
    intercept: float = Field(0, description="The true intercept.")
    slopes: OneOrMore[float] = Field(min_length=1, description="The true slopes.")
    predictors: int | None = Field(
        None, ge=1, le=limits.MAX_COEFFICIENTS, description="The number of predictors; those past `slopes` get 0."
    )
    noise: float = Field(1, ge=0, description="The SD of the normal noise.")
    seed: Seed = Field(0, description="The random seed.")

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.predictors is not None and self.predictors < len(self.slopes):
            raise ConfigValueError(
                f"there are more `slopes` than `predictors`: got {len(self.slopes)} and {self.predictors}."
            )
        if self.rows * (len(self.true_slopes) + 1) > limits.MAX_SIMULATED_VALUES:
            raise ConfigValueError(f"a simulated table may have at most {limits.MAX_SIMULATED_VALUES:,} cells.", "rows")
        return self

    @property
    def true_slopes(self) -> dict[str, float]:
        """The slopes by column name: `x` for one predictor, otherwise `x1`, `x2` and so on."""
        slopes = self.slopes + [0.0] * ((self.predictors or 0) - len(self.slopes))
        return {"x" if len(slopes) == 1 else f"x{number}": slope for number, slope in enumerate(slopes, 1)}


class ReadOptions(ConfigSection):
    """The dataset keys that apply to any source, whether a file or a DataFrame."""

    filter: ConditionExpression | None = Field(None, description="Keeps the rows where this condition is true.")
    keep_blocs: bool = Field(False, description="Keeps World and regions among the countries.")
    label: OneOrMore[str] = Field(
        [], description="The columns that [identify a row](report.md#what-a-page-discloses) in the report."
    )
    longer: Longer | None = Field(None, description="Stacks columns that are named for periods into rows.")
    join: OneOrMore[Join] = Field([], max_length=50, description="Adds the columns of other datasets.")
    derive: dict[str, DeriveExpression] = Field(
        {}, max_length=limits.MAX_DERIVED_COLUMNS, description="New columns, in order."
    )
    aggregate: Aggregate | None = Field(None, description="Aggregates each group to one row.")
    entity: OneOrMore[str] = Field([], description="The columns that identify the units of a panel.")
    time: str | None = Field(None, description="The dates or numbers that order the rows.")
    names: dict[str, str] = Field({}, description="Display names, by column.")
    units: dict[str, str] = Field({}, description="Units, by column.")
    missing: MissingValueSetting | None = Field(
        None, description="The [codes for missing values](files.md#missing-values), as a list or by column."
    )
    types: dict[str, Literal["number", "text", "date"]] = Field(
        {}, description="`number`, `text` or `date`, by column."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark: `.` or `,`.")
    dates: Literal["day-first", "month-first", "year-first"] | None = Field(
        None, description="For dates such as 01/02/2024: `day-first`, `month-first` or `year-first`."
    )

    @property
    def global_missing_values(self) -> list[str] | None:
        """The missing-value codes configured for all columns, or None."""
        return self.missing.get(ALL_COLUMNS_WILDCARD) if isinstance(self.missing, dict) else self.missing

    @property
    def missing_values_by_column(self) -> dict[str, list[str]]:
        """The missing-value codes configured for individual columns."""
        by_column = self.missing if isinstance(self.missing, dict) else {}
        return {name: values for name, values in by_column.items() if name != ALL_COLUMNS_WILDCARD}


# The keys that the `clean` rule reads.
PREPARING_KEYS = ("longer", "join", "derive", "filter", "keep_blocs", "aggregate", "label", "entity", "time")
DISPLAY_KEYS = ("names", "units", "credit", "notes")


class DatasetConfig(ReadOptions):
    parent: str | None = Field(None, alias="from", description="Instead of `path`: another dataset to start from.")
    path: str | None = Field(None, min_length=1, description="A file, or a glob such as `data/*.csv`.")
    url: str | None = Field(None, description="An http or https address to download.")
    sha256: Sha256 | dict[int, Sha256] | None = Field(
        None, description="The checksum of the `url`; with a league's `seasons`, one for each year."
    )
    simulate: Simulate | None = Field(None, description="Simulates `y` and `x`, or `x1`, `x2` and so on.")
    league: League | None = Field(None, description="Turns football-data.co.uk match files into standings.")
    optional: bool = Field(False, description="If the file is unavailable, its regressions are not run.")
    credit: str | None = Field(None, description="Who to credit in the report.")
    notes: Notes = None
    sheet: str | None = Field(
        None, description="A workbook's sheet, a file in a zip, or the number of a web page's table."
    )
    columns: list[str] | None = Field(None, min_length=1, description="Names for a file with no header.")
    header_row: int | None = Field(None, ge=1, le=1000, description="The header's row, counted from 1.")
    skip_rows: OneOrMore[int] = Field([], description="Rows of the file that are not data, such as units.")
    footer: int | None = Field(
        None, ge=0, le=1_000_000, description="The number of trailing rows that are not data; 0 if there are none."
    )
    ragged: bool = Field(False, description="Allows short rows, whose trailing values are missing.")
    separator: str | None = Field(None, description="One character, `tab`, or a space for any whitespace.")
    encoding: str | None = Field(None, description="The text's encoding, such as `cp1252`.")

    @property
    def read_options(self) -> ReadOptions:
        """The keys of this dataset that do not depend on its source."""
        return ReadOptions.model_construct(**{key: getattr(self, key) for key in ReadOptions.model_fields})

    @property
    def true_model(self) -> Simulate | None:
        """The simulation, if its true coefficients still hold for the rows."""
        return None if self.aggregate else self.simulate

    @property
    def source_datasets(self) -> dict[tuple[str | int, ...], str]:
        """The names of the parent and joined datasets, by the config path that references each."""
        joined: dict[tuple[str | int, ...], str] = {
            ("join", index, "dataset"): join.dataset for index, join in enumerate(self.join)
        }
        return {("from",): self.parent, **joined} if self.parent else joined

    @property
    def redacted_settings(self) -> dict[str, Any]:
        """The explicitly set keys, with credentials removed from `url`."""
        if self.url is None:
            return self.dump_set_keys()
        redacted_url = redact_url(self.url)
        if "{season}" in self.url and "{season}" not in redacted_url:
            redacted_url += "?{season}"
        return self.dump_set_keys() | {"url": redacted_url}

    @field_validator("separator", mode="before")
    @classmethod
    def _normalize_separator(cls, raw: object) -> object:
        """Convert the word `tab` to a tab, and require a single punctuation or whitespace character."""
        separator = "\t" if raw in ("tab", "\\t") else raw
        if separator is not None and not re.fullmatch(r"[\t -!#-/:-@^|~]", str(separator)):
            raise ConfigValueError(
                'give one punctuation mark in quotes, a space, or the word tab, as in separator: ";".'
            )
        return separator

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str | None) -> str | None:
        """Return Python's canonical name for the encoding, or raise ConfigValueError if it is unknown."""
        try:
            "a".encode(name or "utf-8")
        except LookupError, ValueError:
            raise ConfigValueError("Python knows no such encoding. Examples: cp1250, cp1251, shift_jis, gbk.") from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        """Require exactly one data source, and check the keys that depend on the source."""
        self.require_exactly_one("path", "url", "simulate", "parent")
        file_keys = self.model_fields_set - {"parent", *PREPARING_KEYS, *DISPLAY_KEYS}
        if self.parent and file_keys:
            raise ConfigValueError(
                f"this is about reading a file, so it belongs on {quote_value(self.parent)}.", min(file_keys)
            )
        seasons = self.league.seasons if self.league else None
        if self.league and self.simulate:
            raise ConfigValueError("a league is built from match files, not from a simulation.", "league")
        if self.path is not None and "\0" in self.path:
            raise ConfigValueError("a path cannot contain a NUL.", "path")
        if self.url is None:
            if self.sha256 is not None or seasons:
                raise ConfigValueError("`sha256` and `seasons` go with a `url`.")
        elif not self.url.lower().startswith(("http://", "https://")):
            raise ConfigValueError("the address must start with http:// or https://. Give a file as `path`.", "url")
        elif not _has_valid_authority(self.url):
            raise ConfigValueError(
                "the host cannot be read. In a password, write / as %2F, ? as %3F and # as %23.", "url"
            )
        elif bool(seasons) != ("{season}" in self.url):
            raise ConfigValueError("`{season}` in the url and `league.seasons` go together.", "url")
        elif seasons and isinstance(self.sha256, str):
            raise ConfigValueError("give one checksum for each year, as in {2013: ...}.", "sha256")
        elif not seasons and not isinstance(self.sha256, str) and (self.sha256 or not self.league):
            raise ConfigValueError("a `url` needs its `sha256`. `sha256sum FILE` prints it.", "url")
        return self


class Join(ConfigSection):
    dataset: str = Field(description="The dataset whose columns are added.")
    by: OneOrMore[JoinKey] = Field(
        min_length=1, description="The columns to match. Where the names differ, write `{left: right}`."
    )

    @property
    def column_pairs(self) -> list[tuple[str, str]]:
        """The join keys as (column of this dataset, column of the joined dataset)."""
        return [pair for key in self.by for pair in ([(key, key)] if isinstance(key, str) else key.items())]


class Aggregate(ConfigSection):
    by: OneOrMore[str] = Field(min_length=1, description="The columns to group by.")
    columns: dict[str, DeriveExpression] = Field(
        min_length=1, max_length=limits.MAX_DERIVED_COLUMNS, description="The new columns, such as `seasons: count()`."
    )


class Longer(ConfigSection):
    columns: list[str] | None = Field(
        None, min_length=1, description="The columns to stack. The default is those named for a period."
    )
    names_to: str | None = Field(
        None,
        min_length=1,
        description="The new column of their names: `year`, or `period` if they name shorter periods.",
    )
    values_to: str = Field("value", min_length=1, description="The new column that holds their values.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        """Expand `longer: true` to a section with default values."""
        return {} if raw is True else raw
