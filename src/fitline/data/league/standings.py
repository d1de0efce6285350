"""Compute standings from football-data.co.uk match results, with one row per team and season."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import polars as pl

from fitline.data.league.matches import (
    POINTS_PER_WIN,
    ROUND_ROBIN_DIVISIONS,
    Match,
    Season,
    count_games_by_team,
    count_home_meetings,
    group_matches_by_season,
    iterate_row_values,
    require_nonnegative_integer,
)
from fitline.data.table import Table
from fitline.errors import DataError, format_unknown_name

_SCOTTISH_ROUNDS = frozendict({10: 36, 12: 38})  # By team count. These teams meet more than twice.
_SHORTENED_ROUNDS = frozendict({("SC1", 2020): 27, ("SC2", 2020): 22, ("SC3", 2020): 22})  # Due to COVID-19.
_MAX_VOID_FRACTION = 0.01  # A larger fraction of matches without a score is a round that is still to be played.
_MAX_SEASONS_IN_ERROR = 3

Deductions = dict[tuple[int, str], tuple[int, str]]  # The points and their source row, by year and team.
# Divisions that break ties by goal difference and then goals scored. The default if a file names no division.
_GOAL_TIE_BREAK_DIVISIONS = re.compile(r"|E[0-3C]|SC[0-3]|[DF][12]|N1|(Denmark|Finland|Ireland|Japan|Norway|Sweden) .*")
_THREE_POINTS_SINCE = frozendict({"": 1981, "E": 1981, "SC": 1994, "I": 1994, "F": 1994})  # By country code.
_SCOTTISH_SPLIT = 12, 38  # Teams and games. The last five games are played within the top and bottom halves.
_DEFAULT_THREE_POINTS_YEAR = 1995
_GOALS_FIRST_YEARS = range(1992, 1999)  # England's lower divisions ranked goals before goal difference.
_FRENCH_HEAD_TO_HEAD_SINCE = 2017  # From this year, head-to-head results rank before goals scored.
_FRENCH_AWAY_GOALS_UNTIL = 2024  # Later, only head-to-head points and goal difference count.


@dataclass(frozen=True)
class Standings:
    frame: pl.DataFrame
    alerts: list[str]  # Warnings about incomplete seasons, void matches and unknown ranks.
    excluded_row_count: int


def compute_standings(matches: Table, deductions: Table | None, keep_incomplete: bool) -> Standings:
    """Return the ranked table of each season, after point `deductions`.

    Incomplete seasons get an alert, and are excluded unless `keep_incomplete`. Raise DataError if no season remains.
    """
    deducted_points = _read_deductions(deductions) if deductions else {}
    seasons = group_matches_by_season(matches)
    _check_deductions(deducted_points, seasons)
    has_multiple_divisions = len({season.division for season in seasons}) > 1
    rows = []
    incomplete_alerts = []
    void_matches = []
    excluded_row_count = 0
    for season, fixtures in sorted(seasons.items()):
        season_name = season.name
        incompleteness = _describe_incompleteness(season, seasons)
        table = rank_teams(
            _compute_season_table(season.year, fixtures, deducted_points), fixtures, season, not incompleteness
        )
        if incompleteness:
            treatment = "kept, as `incomplete: keep` asks" if keep_incomplete else "left out"
            division = f"{season.division} " if has_multiple_divisions else ""
            incomplete_alerts.append(
                f"Season {division}{season_name} is incomplete, with {incompleteness}. It is {treatment}."
            )
            season_name += " (incomplete)"
            if not keep_incomplete:
                excluded_row_count += len(table)
                continue
        void_matches += _find_void_matches(fixtures)
        division_field = {"division": season.division} if has_multiple_divisions else {}
        rows += [{"season": season_name, "year": season.year, **row, **division_field} for row in table]
    if not rows:
        raise DataError(
            " ".join(
                [
                    *incomplete_alerts[:_MAX_SEASONS_IN_ERROR],
                    "No season remains. `incomplete: keep` keeps such seasons.",
                ]
            )
        )
    frame = pl.DataFrame(rows, schema_overrides={"rank": pl.Int64})
    alerts = incomplete_alerts + [
        f"{match.location}: {match.home} v {match.away} has no score, "
        "so it counts for neither team. If it was awarded, "
        "write the score in."
        for match in void_matches
    ]
    if unranked_count := frame["rank"].null_count():
        alerts.append(
            f"`rank` is left blank for {unranked_count:,} of the {frame.height:,} rows, "
            "where it depends on a play-off or a rule that fitline does not know."
        )
    return Standings(frame, alerts, excluded_row_count)


def find_complete_years(seasons: dict[Season, list[Match]]) -> set[int]:
    """Return the starting years in which the season of every division is complete."""
    return {season.year for season in seasons} - {
        season.year for season in seasons if _describe_incompleteness(season, seasons)
    }


def _read_deductions(table: Table) -> Deductions:
    """Return the total points deducted, and the location of the last such row, by starting year and team."""
    deducted_points: Deductions = {}
    for _, location, row in iterate_row_values(table, {"year": ("year",), "team": ("team",), "points": ("points",)}):
        key = require_nonnegative_integer(row["year"], location, "the year in which a season starts"), str(row["team"])
        points = require_nonnegative_integer(row["points"], location, "a number of points to take away")
        deducted_points[key] = deducted_points.get(key, (0, ""))[0] + points, location
    return deducted_points


def _check_deductions(deducted_points: Deductions, seasons: dict[Season, list[Match]]) -> None:
    """Raise DataError if a deduction names a team that did not play in that year. Years without matches are ignored."""
    for (year, team), (_, location) in deducted_points.items():
        teams = sorted(
            count_games_by_team(
                [match for season, matches in seasons.items() if season.year == year for match in matches]
            )
        )
        if teams and team not in teams:
            raise DataError(f"{location}: in {year}, {format_unknown_name('team', team, teams)}")


def _find_void_matches(matches: list[Match]) -> list[Match]:
    """Return the past matches without a score (abandoned or never played), or none if over 1% lack a score."""
    unscored = [match for match in matches if not match.goals]
    if len(unscored) > _MAX_VOID_FRACTION * len(matches):
        return []
    last_scored_day = max(match.day for match in matches if match.goals)
    return [match for match in unscored if match.day <= last_scored_day]


def _describe_incompleteness(season: Season, seasons: dict[Season, list[Match]]) -> str | None:
    """Return a phrase such as "24 of 30 matches among 6 teams" if `season` is incomplete, or else None."""
    matches = seasons[season]
    played = [match for match in matches if match.goals] + _find_void_matches(matches)
    game_counts = count_games_by_team(played)
    team_count = len(count_games_by_team(matches))
    matches_by_year = {other.year: fixtures for other, fixtures in seasons.items() if other.division == season.division}
    later_seasons = [fixtures for year, fixtures in matches_by_year.items() if year > season.year]
    previous_matches = matches_by_year.get(season.year - 1, [])
    if any(fixtures[0].file_name == matches[0].file_name for fixtures in later_seasons):
        usual_match_count = len(previous_matches or later_seasons[0])
        return (
            None
            if 2 * len(played) > usual_match_count
            else f"{len(played)} of about {usual_match_count} matches among {team_count} teams"
        )
    # Play-offs add games for some teams, so the minimum game count gives the season's length.
    round_count = (
        min(count_games_by_team(previous_matches).values())
        if len(count_games_by_team(previous_matches)) == team_count
        else 0
    )
    if season.division.startswith("SC"):
        round_count = _SHORTENED_ROUNDS.get((season.division, season.year)) or _SCOTTISH_ROUNDS.get(
            team_count, round_count
        )
    pair_count = team_count * (team_count - 1)
    have_all_pairs_met = len({(match.home, match.away) for match in played}) == pair_count
    has_ended = (
        min(game_counts.values(), default=0) >= round_count
        if round_count
        else len(set(game_counts.values())) == 1 or bool(later_seasons)
    )
    may_skip_pairs = round_count and not ROUND_ROBIN_DIVISIONS.fullmatch(season.division)
    if len(played) == len(matches) and has_ended and (have_all_pairs_met or may_skip_pairs):
        return None
    expected_match_count = max(
        team_count * round_count // 2, pair_count * (1 if round_count else count_home_meetings(matches)), len(matches)
    )
    if expected_match_count <= len(played):
        return f"{len(played)} matches, unevenly shared among {team_count} teams"
    return f"{len(played)} of {expected_match_count} matches among {team_count} teams"


def _compute_season_table(year: int, matches: list[Match], deducted_points: Deductions) -> list[dict[str, Any]]:
    """Return one unranked row per team, with its results, goals, and points after deductions."""
    scores: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for match in matches:
        if match.goals:
            scores[match.home].append(match.goals)
            scores[match.away].append(match.goals[::-1])
    rows: list[dict[str, Any]] = []
    for team, games in sorted(scores.items()):
        wins = sum(scored > conceded for scored, conceded in games)
        draws = sum(scored == conceded for scored, conceded in games)
        goals_for, goals_against = map(sum, zip(*games, strict=True))
        rows.append(
            {
                "team": team,
                "played": len(games),
                "wins": wins,
                "draws": draws,
                "losses": len(games) - wins - draws,
                "goals_for": goals_for,
                "goals_against": goals_against,
                "goal_difference": goals_for - goals_against,
                "points": POINTS_PER_WIN * wins + draws - deducted_points.get((year, team), (0, ""))[0],
            }
        )
    return rows


def rank_teams(
    rows: list[dict[str, Any]], matches: list[Match], season: Season, is_finished: bool
) -> list[dict[str, Any]]:
    """Return `rows` from best to worst, each with a `rank`.

    The rank is None if it depends on a play-off or an unknown rule.
    """
    is_top_half = _find_scottish_top_half(rows, matches) if season.division == "SC0" else None
    pairings = Counter(frozenset((match.home, match.away)) for match in matches if match.goals)
    is_round_robin = len(set(pairings.values())) == 1 and len(pairings) == math.comb(len(rows), 2)

    def get_ranking_key(row: dict[str, Any], criterion_count: int | None = None) -> tuple[Any, ...]:
        """Return a team's sort key: its half of a split league, and the first `criterion_count` criteria, or all."""
        tie_breaks = _compute_french_tie_breaks(row, rows, matches, season)
        ranking_values = row["points"], row["goal_difference"], (*tie_breaks, row["goals_for"])
        return not is_top_half or is_top_half[row["team"]], *ranking_values[:criterion_count]

    known_criterion_count = _count_known_criteria(season)
    tie_counts = Counter(get_ranking_key(row, known_criterion_count) for row in rows)
    # Unequal meeting counts imply play-offs, groups or a split, unless it is too early in the season for those.
    is_ranked_by_points = (
        bool(is_top_half) or is_round_robin or (not is_finished and max(pairings.values(), default=0) <= 2)
    )
    return [
        row
        | {
            "rank": rank
            if is_ranked_by_points and tie_counts[get_ranking_key(row, known_criterion_count)] == 1
            else None
        }
        for rank, row in enumerate(sorted(rows, key=get_ranking_key, reverse=True), 1)
    ]


def _count_known_criteria(season: Season) -> int:
    """Return how many of points, goal difference and goals scored, in that order, are known to rank this season."""
    country = season.division.rstrip("0123")
    has_two_championships = season.division.startswith("Mexico")
    if has_two_championships or season.year < _THREE_POINTS_SINCE.get(country, _DEFAULT_THREE_POINTS_YEAR):
        return 0
    goals_came_first = season.division in ("E1", "E2", "E3") and season.year in _GOALS_FIRST_YEARS
    return 3 if _GOAL_TIE_BREAK_DIVISIONS.fullmatch(season.division) and not goals_came_first else 1


def _compute_french_tie_breaks(
    row: dict[str, Any], rows: list[dict[str, Any]], matches: list[Match], season: Season
) -> tuple[int, ...]:
    """Return the team's head-to-head points, goal difference, goals and away goals against tied teams.

    Only the criteria in force in `season` are included: none outside France or before 2017, and two after 2024.
    """
    if season.division not in ("F1", "F2") or season.year < _FRENCH_HEAD_TO_HEAD_SINCE:
        return ()
    get_points_and_difference = itemgetter("points", "goal_difference")
    tied_teams = {other["team"] for other in rows if get_points_and_difference(other) == get_points_and_difference(row)}
    home_scores = [
        match.goals for match in matches if match.goals and match.home == row["team"] and match.away in tied_teams
    ]
    away_scores = [
        match.goals[::-1] for match in matches if match.goals and match.away == row["team"] and match.home in tied_teams
    ]
    games = home_scores + away_scores
    points = sum(POINTS_PER_WIN * (scored > conceded) + (scored == conceded) for scored, conceded in games)
    goal_difference = sum(scored - conceded for scored, conceded in games)
    if season.year > _FRENCH_AWAY_GOALS_UNTIL:
        return points, goal_difference
    return points, goal_difference, sum(scored for scored, _ in games), sum(scored for scored, _ in away_scores)


def _find_scottish_top_half(rows: list[dict[str, Any]], matches: list[Match]) -> dict[str, bool] | None:
    """Return whether each team is in the top half of the Scottish split, or None if no split is identifiable.

    The top half ranks above the bottom half regardless of points.
    """
    if {(len(rows), row["played"]) for row in rows} != {_SCOTTISH_SPLIT}:
        return None
    leader = max(rows, key=lambda row: row["points"])["team"]
    leaders_matches = (match for match in matches if leader in (match.home, match.away))
    last_five = sorted(leaders_matches, key=lambda match: match.day)[-5:]
    top_teams = {team for match in last_five for team in (match.home, match.away)}
    if 2 * len(top_teams) != len(rows):
        return None
    return {row["team"]: row["team"] in top_teams for row in rows}
