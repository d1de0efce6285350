"""Read football matches from a table, validate them, and group them by division and season."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from difflib import get_close_matches
from typing import Any

import polars as pl

from fitline.config.column_names import make_column_key
from fitline.data.store import ROW_NUMBER_KEY
from fitline.data.table import Column, Table, format_column_value
from fitline.errors import DataError, quote_value

# The site's main leagues use the first name of each, and its extra leagues the last.
_REQUIRED_COLUMNS = frozendict(
    {
        "date": ("Date",),
        "home": ("HomeTeam", "HT", "Home"),
        "away": ("AwayTeam", "AT", "Away"),
        "home_goals": ("FTHG", "HG"),
        "away_goals": ("FTAG", "AG"),
    }
)
_OPTIONAL_COLUMNS = frozendict({"division": ("Div", "League"), "season": ("Season",), "country": ("Country",)})
MATCH_KEYS = {make_column_key(name) for names in (_REQUIRED_COLUMNS | _OPTIONAL_COLUMNS).values() for name in names}
# Divisions in which each team hosts each other once. Elsewhere a pair may meet again, in a play-off.
ROUND_ROBIN_DIVISIONS = re.compile(r"|E[0-3C]|[DIF][12]|SP[12]|[NPT]1")
POINTS_PER_WIN = 3
_MAX_SEASON_LENGTH = timedelta(days=400)  # 2019-20 ran into August
_JULY = 7  # The earliest starting month of a season that spans two years.
_AUGUST = 8  # A season that starts before July and ends after August follows the calendar year.
_MIN_MEDIAN_GAMES = 20  # Earlier in a season, play-off teams cannot be told from regular teams by their game count.
_MAX_PLAY_OFF_GAMES = 4  # Two rounds of two legs.
_MISSPELLING_SIMILARITY = 0.85  # The difflib ratio from which a rare team name counts as a misspelling.


@dataclass(frozen=True)
class Match:
    file_name: str
    location: str
    day: date
    home: str
    away: str
    goals: tuple[int, int] | None  # None for a fixture that is still to be played, or void


@dataclass(frozen=True, order=True)
class Season:
    year: int
    name: str
    division: str


def iterate_row_values(
    table: Table, names_by_role: Mapping[str, tuple[str, ...]]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each row's file name, its location for messages, and its values by role. A missing value is None.

    `names_by_role` lists the alternative column names of each role. The first non-missing value is used.
    """
    columns: dict[str, list[Column]] = {
        role: [column.require_usable() for name in column_names if (column := table.find_column(name))]
        for role, column_names in names_by_role.items()
    }
    for role, candidates in columns.items():
        if not candidates and role not in _OPTIONAL_COLUMNS:
            raise DataError(f"{table.blocks[0].first_file} has no column {names_by_role[role][0]}.")
    for block in table.blocks:
        batch = table.load_block(block, (column for candidates in columns.values() for column in candidates))
        cells = {key: pl.Series(values, nan_to_null=True).to_list() for key, values in batch.items()}
        for index, row_number in enumerate(cells[ROW_NUMBER_KEY]):
            values = {
                role: next(
                    (cells[column.key][index] for column in candidates if cells[column.key][index] is not None), None
                )
                for role, candidates in columns.items()
            }
            origin = block.locate_row(row_number)
            yield origin.file, str(origin), values


def require_nonnegative_integer(value: Any, location: str, expected_description: str) -> int:
    """Return `value` as an int, or raise a DataError that says it is not `expected_description`."""
    if not isinstance(value, float) or value < 0 or not value.is_integer():
        raise DataError(
            f"{location}: {quote_value(format_column_value(value, 'number'))} is not {expected_description}."
        )
    return int(value)


def group_matches_by_season(table: Table) -> dict[Season, list[Match]]:
    """Return the matches of `table` by division and season, without those of lower-division play-off teams.

    Raise DataError for an invalid row or a duplicate fixture.
    """
    groups: dict[tuple[str, str, str], list[Match]] = defaultdict(list)
    for file_name, location, row in iterate_row_values(table, _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS):
        if not isinstance(row["date"], float) or not row["home"] or not row["away"] or row["home"] == row["away"]:
            raise DataError(f"{location}: a match needs a date and two different teams.")
        goals = None
        if (row["home_goals"], row["away_goals"]) != (None, None):
            home, away = (
                require_nonnegative_integer(row[side], location, "a score") for side in ("home_goals", "away_goals")
            )
            goals = home, away
        day = date(1970, 1, 1) + timedelta(days=row["date"])
        division = " ".join(
            filter(None, (format_column_value(row[part], "number") for part in ("country", "division")))
        )
        group = file_name, division, format_column_value(row["season"], "number")
        groups[group].append(Match(file_name, location, day, str(row["home"]), str(row["away"]), goals))
    seasons: dict[Season, list[Match]] = defaultdict(list)
    for (file_name, division, season_label), matches in groups.items():
        first_day = min(match.day for match in matches)
        last_day = max(match.day for match in matches)
        if not season_label and last_day - first_day > _MAX_SEASON_LENGTH:
            raise DataError(
                f"{file_name} runs from {first_day} to {last_day}. Give one file a season, or a Season column."
            )
        is_calendar_year = first_day.year == last_day.year and first_day.month < _JULY and last_day.month > _AUGUST
        if label_match := re.fullmatch(r"(\d{4})(\D.*)?", season_label):
            year = int(label_match[1])
            is_calendar_year = not label_match[2]
        else:
            year = first_day.year if is_calendar_year or first_day.month >= _JULY else first_day.year - 1
        name = str(year) if is_calendar_year else f"{year}-{(year + 1) % 100:02}"
        seasons[Season(year, name, division)] += matches
    for season, matches in seasons.items():
        _reject_duplicate_fixtures(
            matches,
            once_each=count_home_meetings(matches) == 1 and bool(ROUND_ROBIN_DIVISIONS.fullmatch(season.division)),
        )
    return {season: _drop_play_off_teams(matches) for season, matches in seasons.items()}


def count_games_by_team(matches: list[Match]) -> Counter[str]:
    return Counter(team for match in matches for team in (match.home, match.away))


def _drop_play_off_teams(matches: list[Match]) -> list[Match]:
    """Return `matches` without those of lower-division teams, which appear only in end-of-season play-offs.

    Raise DataError if a team with few games plays earlier or resembles another team's name, as a misspelling would.
    """
    game_counts = count_games_by_team(matches)
    if sorted(game_counts.values())[len(game_counts) // 2] < _MIN_MEDIAN_GAMES:
        return matches
    play_off_teams = {team for team, game_count in game_counts.items() if game_count <= _MAX_PLAY_OFF_GAMES}
    late_season_start = sorted(match.day for match in matches)[len(matches) * 9 // 10]
    for match in matches:
        for team in play_off_teams & {match.home, match.away}:
            if match.day < late_season_start or get_close_matches(
                team, game_counts.keys() - play_off_teams, cutoff=_MISSPELLING_SIMILARITY
            ):
                raise DataError(
                    f"{match.location}: {quote_value(team)} has only {game_counts[team]} of the season's matches. "
                    "Spell it as in the other rows, or list the row under `skip_rows`."
                )
    return [match for match in matches if not play_off_teams & {match.home, match.away}]


def count_home_meetings(matches: list[Match]) -> int:
    """Return how often a team usually hosts each other team: once in most leagues, twice in some small ones."""
    return Counter(Counter((match.home, match.away) for match in matches).values()).most_common(1)[0][0]


def _reject_duplicate_fixtures(matches: list[Match], once_each: bool) -> None:
    """Raise DataError if a home and away pairing repeats on one day, or at any time if `once_each`."""
    first_matches: dict[tuple[str, str, date | None], Match] = {}
    for match in matches:
        earlier = first_matches.setdefault((match.home, match.away, None if once_each else match.day), match)
        if earlier is not match:
            raise DataError(
                f"{match.location}: duplicate fixture {match.home} v {match.away}, also at {earlier.location}."
            )
