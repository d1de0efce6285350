"""Cached league files are fetched again until their season is complete."""

from itertools import permutations

import pandas as pd

FIXTURES = list(permutations("ABCD", 2))


def format_season(year, match_count=12):
    rows = [
        f"E0,{day:02}/09/{year},{home},{away},{day % 4},{day % 3}\n"
        for day, (home, away) in enumerate(FIXTURES[:match_count], 1)
    ]
    return ("Div,Date,HomeTeam,AwayTeam,FTHG,FTAG\n" + "".join(rows)).encode()


def configure_league(project, server):
    league = {"seasons": {"from": 2020, "to": 2021}, "incomplete": "keep"}
    project.configure(
        datasets={"d": {"url": server.make_url("{season}/E0.csv?key=SECRET"), "league": league}},
        regressions={"r": {"dataset": "d", "x": "goals_for", "y": "points"}},
    )
    server.replies = [format_season(2020), format_season(2021, 7)]


def count_matches(project):
    return pd.read_csv(project.results / "datasets/d.csv").query("year == 2021").played.sum() // 2


def test_an_unfinished_season_is_refreshed_and_rebuilt_only_when_it_changes(project, server):
    configure_league(project, server)
    project.run()
    project.run("-n")
    assert len(server.requests) == 2
    assert project.run_and_list_jobs() == set()

    server.replies = [503]
    output = project.run()
    assert "using the cached 2122/E0.csv" in output and "Nothing to be done" in output and "SECRET" not in output
    assert project.run("--forceall").count("using the cached") == 1
    server.replies = [format_season(2021, 6)]
    assert "fewer results (6) than the cached file (7)" in project.run()
    assert count_matches(project) == 7

    server.replies = [format_season(2021)]
    assert "identical" in project.run_fitline("verify", ".")
    project.run()
    assert count_matches(project) == 12
    assert [path for path, _ in server.requests].count("/2021/E0.csv?key=SECRET") == 1
    assert len(list((project.directory / "data/downloads").iterdir())) == 2
    server.requests.clear()
    project.run("--forcerun", "download")
    assert server.requests == []
