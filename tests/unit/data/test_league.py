import subprocess
import sys
from datetime import date, timedelta
from itertools import combinations, permutations

import pandas as pd
import pytest
from support.paths import DATA, ROOT, needs_shared
from support.tables import format_columns, read_table

from fitline.errors import DataError

HEADER = "Div,Date,HomeTeam,AwayTeam,FTHG,FTAG\n"
MATCHES = [
    "D1,01/09/20,A,B,2,0\n",
    "D1,02/09/20,B,A,1,1\n",
    "D1,03/10/20,A,C,0,1\n",
    "D1,04/01/21,C,A,0,3\n",
    "D1,05/02/21,B,C,2,2\n",
    "D1,06/05/21,C,B,1,0\n",
]


@pytest.fixture
def read_standings(tmp_path):
    """Return a function that writes match and deduction files, and reads them as standings."""

    def read_standings(matches=MATCHES, deductions="2020,A,0", **settings):
        (tmp_path / "m1.csv").write_text(HEADER + "".join(matches))
        (tmp_path / "deductions.csv").write_text(f"year,team,points\n{deductions}\n")
        return read_table(tmp_path, "m*.csv", league={"deductions": "deductions.csv", **settings})

    return read_standings


def test_standings_rank_by_points_and_then_goal_difference(read_standings):
    rows = [",".join(row) for row in zip(*format_columns(read_standings()).values(), strict=True)]
    assert rows == [
        "2020-21,2020,A,4,2,1,1,6,2,4,7,1",
        "2020-21,2020,C,4,2,1,1,4,5,-1,7,2",
        "2020-21,2020,B,4,0,2,2,3,6,-3,2,3",
    ]


def test_deduction_lowers_points_and_rank(read_standings):
    assert format_columns(read_standings(deductions="2020,A,1"), "team", "points") == {
        "team": ["C", "A", "B"],
        "points": ["7", "6", "2"],
    }


def test_a_duplicate_fixture_and_an_unknown_team_are_errors(read_standings):
    with pytest.raises(DataError, match="row 8: duplicate fixture A v B, also at m1.csv, row 2"):
        read_standings([*MATCHES, "D1,07/05/21,A,B,0,0\n"])
    with pytest.raises(DataError, match="deductions.csv, row 2: in 2020, unknown team 'Z'"):
        read_standings(deductions="2020,Z,3")


def test_teams_may_meet_four_times(read_standings):
    matches = [
        f"S,{day + 1:02}/{month}/20,{home},{away},1,0\n"
        for month in (9, 10)
        for day, (home, away) in enumerate(permutations("ABC", 2))
    ]
    assert format_columns(read_standings(matches))["played"] == ["8"] * 3


def test_incomplete_season_is_excluded_or_labeled(read_standings, tmp_path):
    (tmp_path / "m2.csv").write_text(HEADER + "D1,20/08/21,A,B,1,0\nD1,21/08/21,B,C,,\n")
    table = read_standings()
    assert set(format_columns(table)["season"]) == {"2020-21"}
    assert "2021-22 is incomplete, with 1 of 6 matches" in table.alerts[0]
    assert table.dropped_counts == {"in an incomplete season": 2}
    assert set(format_columns(read_standings(incomplete="keep"))["season"]) == {"2020-21", "2021-22 (incomplete)"}


@needs_shared
def test_the_committed_standings_equal_a_rebuild_and_the_reference(tmp_path):
    script = [sys.executable, ROOT / "scripts/refresh_standings.py", "--mirror", DATA / "epl", "--into", tmp_path]
    subprocess.run([*script, "--url", "http://127.0.0.1:0/season-{season}.csv"], check=True, capture_output=True)
    assert (tmp_path / "data/epl_standings.csv").read_bytes() == (ROOT / "data/epl_standings.csv").read_bytes()
    reference = pd.read_csv(DATA / "epl-1995-2014.csv")
    actual = pd.read_csv(ROOT / "data/epl_standings.csv").query("1995 <= year <= 2013")
    pd.testing.assert_frame_equal(actual[reference.columns].reset_index(drop=True), reference)


@needs_shared
def test_raw_football_data_files_match_the_committed_standings():
    actual = format_columns(read_table(DATA, "epl-raw/*.csv", league={}))
    expected = format_columns(
        read_table(ROOT, "data/epl_standings.csv", filter="year in [1995, 2001, 2002, 2003, 2004, 2014]")
    )
    # The site spells one club differently in one season.
    actual["team"] = [team.replace("Middlesboro", "Middlesbrough") for team in actual["team"]]
    assert actual == expected


def test_a_tie_is_left_unranked_where_the_league_breaks_it_head_to_head(read_standings):
    table = read_standings([match.replace("D1,", "I1,") for match in MATCHES])
    assert format_columns(table)["rank"] == ["", "", "3"] and "left blank for 2 of the 3 rows" in table.alerts[0]


def generate_match_lines(fixtures, start_year, is_home_win):
    """Yield a CSV line (date, home, away and scores) for each fixture, on consecutive days."""
    for day_offset, (home, away) in enumerate(fixtures):
        day = date(start_year, 7, 20) + timedelta(days=day_offset)
        yield f"{day:%d/%m/%Y},T{home},T{away},{'1,0' if is_home_win(home, away, day_offset) else '0,1'}"


def test_scotlands_bottom_half_stays_below_the_top(read_standings):
    before = [*permutations(range(12), 2), *combinations(range(12), 2)]
    after = [*combinations(range(6), 2), *combinations(range(6, 12), 2)]
    matches = [
        f"SC0,{match}\n" for match in generate_match_lines([*before, *after], 2020, lambda home, away, _: home < away)
    ]
    actual = format_columns(read_standings(matches, "2020,T0,0"))
    assert actual["team"] == [f"T{number}" for number in range(12)] and actual["rank"][5:7] == ["6", "7"]
    assert int(actual["points"][6]) > int(actual["points"][5]) and set(actual["played"]) == {"38"}
    with pytest.raises(DataError, match="132 of 228 matches"):
        read_standings(matches[:132], "2020,T0,0")


def test_extra_league_file_is_split_into_seasons_with_play_offs(tmp_path):
    regular = list(permutations(range(12), 2))
    seasons = {2019: [*regular, (0, 1), (1, 0), (2, 3)], 2020: [*regular, (11, 99), (99, 11)], 2021: regular[:40]}
    lines = [
        f"Austria,Bundesliga ,{year}/{year + 1},{match}\n"
        for year, fixtures in seasons.items()
        for match in generate_match_lines(fixtures, year, lambda home, away, _: home < away)
    ]
    (tmp_path / "AUT.csv").write_text("Country,League,Season,Date,Home,Away,HG,AG\n" + "".join(lines))
    table = read_table(tmp_path, "AUT.csv", league={})
    actual = format_columns(table)
    assert actual["season"] == ["2019-20"] * 12 + ["2020-21"] * 12 and "2021-22 is incomplete" in table.alerts[0]
    assert actual["rank"] == [""] * 12 + [str(rank) for rank in range(1, 13)]


@pytest.mark.parametrize(
    ("division", "year", "ranks"),
    [("E1", 1998, ["", "", "3"]), ("E1", 1999, ["1", "2", "3"]), ("E0", 1993, ["1", "2", "3"]), ("D1", 1994, [""] * 3)],
)
def test_ranks_follow_the_rules_of_each_season(read_standings, division, year, ranks):
    redated_matches = [match.replace("/20,", f"/{year},").replace("/21,", f"/{year + 1},") for match in MATCHES]
    assert format_columns(read_standings([match.replace("D1", division) for match in redated_matches]))["rank"] == ranks


def test_an_unfinished_season_has_no_ranks_once_it_may_have_split(read_standings):
    fixtures = [*permutations(range(12), 2), *combinations(range(12), 2), (0, 1)]
    matches = [f"SC0,{match}\n" for match in generate_match_lines(fixtures, 2020, lambda home, away, _: home < away)]
    assert set(format_columns(read_standings(matches, "2020,T0,0", incomplete="keep"))["rank"]) == {""}


def test_short_season_is_incomplete_and_misspelled_team_raises(tmp_path):
    def read_seasons(*all_fixtures):
        lines = [
            f"Switzerland,Super League,{year}/{year + 1},{match}\n"
            for year, fixtures in enumerate(all_fixtures, 2019)
            for match in generate_match_lines(fixtures, year, lambda home, away, _: home < away)
        ]
        (tmp_path / "SWZ.csv").write_text("Country,League,Season,Date,Home,Away,HG,AG\n" + "".join(lines))
        return read_table(tmp_path, "SWZ.csv", league={})

    full_season = [*permutations(range(10), 2)] * 2
    assert "135 of 180 matches" in read_seasons(full_season, [*full_season[:90], *combinations(range(10), 2)]).alerts[0]
    assert "2020-21 is incomplete" in read_seasons(full_season, full_season[:40], full_season).alerts[0]
    with pytest.raises(DataError, match="row 2: 'T77' has only 1 of"):
        read_seasons([(77, 1), *full_season[1:]])


def test_season_longer_than_a_truncated_one_is_still_incomplete(tmp_path):
    fixtures = [(home, (home + step) % 6) for step in range(1, 6) for home in range(6)]
    for year, match_count in ((2018, 30), (2019, 18), (2020, 24)):
        matches = (
            f"F1,{match}\n"
            for match in generate_match_lines(fixtures[:match_count], year, lambda home, away, _: home < away)
        )
        (tmp_path / f"{year}.csv").write_text(HEADER + "".join(matches))
    table = read_table(tmp_path, "*.csv", league={})
    assert set(format_columns(table)["season"]) == {"2018-19"} and "24 of 30 matches" in table.alerts[1]


@pytest.mark.parametrize(("year", "order"), [(2016, "BAC"), (2017, "ABC"), (2023, "ABC"), (2025, "BAC")])
def test_french_tie_break_depends_on_the_season(read_standings, year, order):
    # Tied on points and goal difference, A has more head-to-head away goals, and B more goals overall.
    scores = ["B,A,2,3", "A,B,0,1", "A,C,1,0", "C,A,0,1", "B,C,4,3", "C,B,0,1"]
    matches = [f"F1,{day:02}/09/{year},{score}\n" for day, score in enumerate(scores, 1)]
    table = read_standings(matches, f"{year},A,0")
    assert format_columns(table, "team", "rank") == {"team": list(order), "rank": ["1", "2", "3"]}


def test_extra_trailing_cells_are_ignored_but_a_shifted_score_raises(read_standings):
    assert format_columns(read_standings([MATCHES[0].replace("\n", ",,1.95,2.1\n"), *MATCHES[1:]])) == format_columns(
        read_standings()
    )
    with pytest.raises(DataError, match="row 2"):
        read_standings([MATCHES[0].replace(",B,", ",B, FC,"), *MATCHES[1:]])


def test_a_void_match_leaves_its_season_complete(read_standings):
    matches = [
        f"G1,{match}\n"
        for match in generate_match_lines(permutations(range(12), 2), 2014, lambda home, away, _: home < away)
    ]
    table = read_standings([matches[0].replace("1,0\n", ",\n"), *matches[1:]], "2014,T0,0")
    assert sorted(format_columns(table)["played"]) == ["21"] * 2 + ["22"] * 10
    assert "m1.csv, row 2: T0 v T1 has no score" in table.alerts[0]
    with pytest.raises(DataError, match="131 of 132 matches"):
        read_standings([*matches[:-1], matches[-1].replace("0,1\n", ",\n")], "2014,T0,0")


def test_scotlands_shortened_season_is_complete(read_standings):
    fixtures = [*permutations(range(10), 2), *combinations(range(10), 2)]
    matches = [f"SC1,{match}\n" for match in generate_match_lines(fixtures, 2020, lambda home, away, _: home < away)]
    assert set(format_columns(read_standings(matches, "2020,T0,0"))["played"]) == {"27"}
