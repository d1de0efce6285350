"""Time fitline and the reference scripts in peers/, as whole processes that start without results.

python scripts/benchmark/run.py                       # the table in docs/performance.md
python scripts/benchmark/run.py studies growth tenfold api    # the rest of that page
"""

import argparse
import json
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import workloads
from growth import benchmark_growth, benchmark_studies
from in_process import benchmark_api, benchmark_descent
from measure import (
    BIN_DIRECTORY,
    FITLINE_COMMANDS,
    Measurement,
    measure_peak_megabytes,
    measure_process,
    remove_build_outputs,
)

REFERENCE_DIRECTORY = Path(__file__).resolve().parent / "peers"
LARGE_REGRESSIONS = {"large": {"dataset": "large", "formula": "y ~ .", "errors": "HC3"}}


def read_coefficient_tables(directory: Path) -> dict[str, pd.DataFrame]:
    """Return each coefficients.csv under `directory`/results by regression, with diagnostics from any model.json."""
    tables = {}
    for path in (directory / "results").rglob("coefficients.csv"):
        table = tables[path.parent.name] = pd.read_csv(path)
        if (model := path.with_name("model.json")).exists():
            for key in ("max_cooks_distance", "loo_rmse"):
                table[key] = np.float64(json.loads(model.read_bytes())[key])  # null becomes NaN
    return tables


def check_agreement(
    fitline_tables: dict[str, pd.DataFrame],
    reference_tables: dict[str, pd.DataFrame],
    reference_name: str,
    absolute_tolerance: float,
) -> None:
    """Assert that the reference script's coefficient tables equal fitline's, within the tolerances."""
    assert fitline_tables.keys() == reference_tables.keys(), reference_name
    for name, table in reference_tables.items():
        # With dependent columns, statsmodels splits the estimate, whereas R and fitline omit one.
        columns = (
            ["descent_estimate"]
            if fitline_tables[name].estimate.isna().any()
            else table.columns.intersection(fitline_tables[name].columns).drop(["term", "estimable"], errors="ignore")
        )
        np.testing.assert_allclose(
            table[columns],
            fitline_tables[name][columns],
            rtol=1e-7,
            atol=absolute_tolerance,
            err_msg=f"{reference_name}: {name}",
        )


def print_median_times(title: str, runs: dict[str, list[Measurement]], baseline: str) -> None:
    """Print the median time of each entry of `runs`, and its ratio to that of the entry `baseline`."""
    medians = {name: statistics.median(run.seconds for run in measurements) for name, measurements in runs.items()}
    print(f"\n{title}")
    for name, measurements in runs.items():
        times = f"{medians[name]:7.2f} s  {medians[name] / medians[baseline]:5.2f} x {baseline}"
        print(f"  {name:38}{times}  (median of {len(measurements)})", flush=True)


def compare_timings(
    title: str,
    directory: Path,
    reference_commands: dict[str, list[str | Path]],
    repeat_count: int,
    absolute_tolerance: float = 1e-10,
) -> None:
    """Time fitline and each reference command in `directory`, check that their results agree, and print the times."""
    if not shutil.which("Rscript"):
        print("R is not installed, so its scripts are skipped.")
        reference_commands = {name: command for name, command in reference_commands.items() if command[0] != "Rscript"}
    runs: dict[str, list[Measurement]] = {name: [] for name in FITLINE_COMMANDS | reference_commands}
    fitline_tables: dict[str, pd.DataFrame] = {}
    for _ in range(repeat_count):
        for name, command in (FITLINE_COMMANDS | reference_commands).items():
            # A command this slow is run once, since its variance cannot change the comparison.
            if not runs[name] or runs[name][0].seconds < 30:
                remove_build_outputs(directory)
                runs[name].append(measure_process(command, directory))
                fitline_tables = fitline_tables or read_coefficient_tables(directory)
                check_agreement(fitline_tables, read_coefficient_tables(directory), name, absolute_tolerance)
    print_median_times(f"{title} ({measure_peak_megabytes(directory):.0f} MB)", runs, "fitline run")


def compare_small_jobs(
    title: str, directory: Path, jobs: list[workloads.Job], repeat_count: int, as_workflow: bool
) -> None:
    """Time `jobs` against the Python and R scripts and, if `as_workflow`, a conventional Snakemake workflow."""
    workloads.write_jobs(directory, jobs)
    reference_commands: dict[str, list[str | Path]] = {
        "Python": [sys.executable, REFERENCE_DIRECTORY / "small.py", "jobs.csv"],
        "R": ["Rscript", REFERENCE_DIRECTORY / "small.R", "jobs.csv"],
    }
    if as_workflow:  # That workflow starts Python for each job, so it is too slow for many jobs.
        reference_commands["Snakemake with script:"] = [
            BIN_DIRECTORY / "snakemake",
            "--snakefile",
            REFERENCE_DIRECTORY / "small.smk",
            "--cores",
            "all",
        ]
    compare_timings(title, directory, reference_commands, repeat_count)


def benchmark_lessons(directory: Path, repeat_count: int) -> None:
    """Time the example project's four regressions against the reference scripts."""
    compare_small_jobs(
        "Three football regressions at a million steps, and log(Salary) on Hits",
        directory,
        workloads.make_lesson_jobs(),
        repeat_count,
        as_workflow=True,
    )


def benchmark_pairs(directory: Path, repeat_count: int) -> None:
    """Time 100 simple regressions against the reference scripts."""
    compare_small_jobs(
        "100 pairs of the baseball columns",
        directory,
        workloads.make_pair_jobs(directory, 100),
        repeat_count,
        as_workflow=False,
    )


def benchmark_large_table(directory: Path, repeat_count: int) -> None:
    workloads.write_table(directory / "large.csv", 5_000_000, 20)
    workloads.write_config(directory, {"large": {"path": "large.csv"}}, LARGE_REGRESSIONS)
    reference_commands = {
        "Python": [sys.executable, REFERENCE_DIRECTORY / "large.py", "large.csv"],
        "R": ["Rscript", REFERENCE_DIRECTORY / "large.R", "large.csv"],
        "fixest, with HC1 alone": ["Rscript", REFERENCE_DIRECTORY / "models.R", "linear", "large.csv"],
    }
    compare_timings("5 million rows x 20 predictors", directory, reference_commands, repeat_count)


def compare_model_with_r(
    title: str, directory: Path, model: str, repeat_count: int, absolute_tolerance: float, **regression: object
) -> None:
    """Time `regression` on the file `model`.csv against the same `model` in peers/models.R."""
    workloads.write_config(
        directory, {"large": {"path": f"{model}.csv"}}, {"large": {"dataset": "large", **regression}}
    )
    compare_timings(
        title,
        directory,
        {"R": ["Rscript", REFERENCE_DIRECTORY / "models.R", model, f"{model}.csv"]},
        repeat_count,
        absolute_tolerance,
    )


def benchmark_panel(directory: Path, repeat_count: int) -> None:
    workloads.write_panel(directory, 600_000, 5)
    model = {
        "formula": "y ~ x1 + x2 + x3 + x4 + x5",
        "absorb": ["worker", "firm", "year"],
        "errors": {"cluster": "firm"},
    }
    # fixest stops iterating at 1e-6.
    compare_model_with_r("6 million rows, with three effects absorbed", directory, "panel", repeat_count, 1e-8, **model)


def benchmark_event_study(directory: Path, repeat_count: int) -> None:
    """Time two event studies. fixest skips the larger, whose dense interaction matrix would take 6.7 GB."""
    dataset = {"path": "event.csv", "entity": "entity", "time": "year"}
    model = {"dataset": "large", "x": "x1", "y": "y", "event": "adopted", "errors": {"cluster": "entity"}}
    workloads.write_config(directory, {"large": dataset}, {"large": model})
    fixest: dict[str, list[str | Path]] = {"R": ["Rscript", REFERENCE_DIRECTORY / "models.R", "event", "event.csv"]}
    for entities, periods, reference_commands in ((100_000, 10, fixest), (33_334, 30, {})):
        workloads.write_adoption(directory / "event.csv", entities, periods)
        compare_timings(
            f"An event study of {entities:,} entities, {periods} cohorts and periods",
            directory,
            reference_commands,
            repeat_count,
            1e-8,
        )


def benchmark_logit(directory: Path, repeat_count: int) -> None:
    table = workloads.make_random_table(3_000_000, 15)
    table.with_columns(y=(table["y"] > 0).cast(int)).write_csv(directory / "logit.csv", float_precision=5)
    compare_model_with_r(
        "A logit, 3 million rows x 15", directory, "logit", repeat_count, 1e-6, formula="y ~ .", family="logit"
    )


def benchmark_poisson(directory: Path, repeat_count: int) -> None:
    workloads.write_counts(directory / "poisson.csv", 3_000_000)
    model = {"formula": "y ~ x1 + x2 + x3", "absorb": ["shop", "week"], "errors": {"cluster": "shop"}}
    title = "Poisson, 3 million rows, with two effects absorbed"
    compare_model_with_r(title, directory, "poisson", repeat_count, 1e-7, family="poisson", **model)


def benchmark_instruments(directory: Path, repeat_count: int) -> None:
    table = workloads.make_random_table(5_000_000, 6).rename({"x6": "z"})
    table.with_columns(x1=pl.col("x1") + pl.col("z")).write_csv(directory / "instruments.csv", float_precision=5)
    model = {"formula": "y ~ x1 + x2 + x3 + x4 + x5", "instruments": {"x1": "z"}, "errors": "HC1"}
    compare_model_with_r("Two stages, 5 million rows x 5", directory, "instruments", repeat_count, 1e-8, **model)


def benchmark_spline(directory: Path, repeat_count: int) -> None:
    table = workloads.make_random_table(5_000_000, 5)
    table.with_columns(y=pl.col("y") + pl.col("x1").sin()).write_csv(directory / "spline.csv", float_precision=5)
    model = {"formula": "y ~ spline(x1, 6) + x2 + x3 + x4 + x5", "errors": "HC1"}
    compare_model_with_r("A spline and four lines, 5 million rows", directory, "spline", repeat_count, 1e-8, **model)


def benchmark_lasso(directory: Path, repeat_count: int) -> None:
    workloads.write_table(directory / "lasso.csv", 1_000_000, 100)
    # Each program selects its own penalty strength, on its own folds and grid.
    compare_model_with_r(
        "A lasso, a million rows x 100", directory, "lasso", repeat_count, 1e-2, formula="y ~ .", penalty="lasso"
    )


def benchmark_table_shapes(directory: Path, repeat_count: int) -> None:
    """Time fitline alone on tables with unused columns, many files, or categories with many levels."""
    print("\nOrdinary shapes")
    time_regression("a small build", directory, repeat_count, "epl.csv", x="wins", y="points")
    workloads.write_log(directory / "log.csv", 2_000_000)
    time_regression(
        "2 million rows, with an unused id, timestamp and note",
        directory,
        repeat_count,
        "log.csv",
        formula="y ~ x1 + x2 + x3",
    )
    workloads.write_survey(directory / "survey.csv", 200_000)
    time_regression(
        "200,000 rows, with 250 unused columns", directory, repeat_count, "survey.csv", formula="y ~ x1 + x2 + x3"
    )
    for number in range(2000):
        workloads.write_table(directory / f"part{number}.csv", 50, 3, seed=number)
    time_regression(
        "a glob of 2,000 files of 50 rows", directory, repeat_count, "part*.csv", formula="y ~ x1 + x2 + x3"
    )
    for number, day in enumerate(pd.date_range("2015-01-01", periods=2000).strftime("%d/%m/%Y")):
        table = workloads.make_random_table(50, 3, number, shop=5).with_columns(day=pl.lit(day))
        table.write_csv(directory / f"part{number}.csv", float_precision=5)
    time_regression(
        "the same, with a date and a category", directory, repeat_count, "part*.csv", formula="y ~ x1 + x2 + x3"
    )
    workloads.write_table(directory / "levels.csv", 1_000_000, 1, level=500)
    time_regression(
        "a category of 500 levels, a million rows", directory, repeat_count, "levels.csv", formula="y ~ x1 + level"
    )
    time_regression("the same, absorbed", directory, repeat_count, "levels.csv", formula="y ~ x1", absorb=["level"])
    workloads.write_table(directory / "crossed.csv", 1_000_000, 1, a=50, b=50)
    time_regression(
        "two categories of 50 levels, a million rows", directory, repeat_count, "crossed.csv", formula="y ~ a + b"
    )
    time_regression(
        "the same, crossed: 2,500 coefficients", directory, repeat_count, "crossed.csv", formula="y ~ a * b"
    )


def benchmark_preparation(directory: Path, repeat_count: int) -> None:
    """Time a lag, a join and an aggregate against a Polars script."""
    workloads.write_panel(directory, 500_000, 3)
    steps = {
        "entity": "worker",
        "time": "year",
        "join": {"dataset": "firms", "by": "firm"},
        "derive": {"last": "lag(x1)"},
        "aggregate": {"by": "firm", "columns": {name: f"mean({name})" for name in ("y", "last", "size")}},
    }
    datasets = {"panel": {"path": "panel.csv", **steps}, "firms": {"path": "firms.csv"}}
    workloads.write_config(directory, datasets, {"prepared": {"dataset": "panel", "x": ["last", "size"], "y": "y"}})
    compare_timings(
        "A lag, a join and an aggregate on 5 million rows",
        directory,
        {"Polars": [sys.executable, REFERENCE_DIRECTORY / "prepare.py"]},
        repeat_count,
    )
    time_regression(
        "fitline's start-up: one small regression", directory, repeat_count, "epl.csv", x="wins", y="points"
    )


def benchmark_groups(directory: Path, repeat_count: int) -> None:
    """Time a regression on a million rows, pooled and fitted separately in 1,000 groups."""
    print("\n1,000 groups on a million rows")
    workloads.write_table(directory / "tall.csv", 1_000_000, 5, group=1000)
    terms = {"x": [f"x{index}" for index in range(1, 6)], "y": "y"}
    time_regression("pooled", directory, repeat_count, "tall.csv", **terms)
    time_regression("with `by`", directory, repeat_count, "tall.csv", **terms, by="group")


def benchmark_incremental_builds(directory: Path, repeat_count: int) -> None:
    """Time a build in which nothing changed, and one in which a regression is added to 100 others."""
    empty_directory, single_directory = directory / "empty", directory / "alone"
    for project_directory in (empty_directory, single_directory):
        project_directory.mkdir()
    (empty_directory / "Snakefile").write_text('rule all:\n    input: "Snakefile"\n')
    shutil.copy(directory / "baseball.csv", single_directory)
    jobs = workloads.make_pair_jobs(directory, 100 + repeat_count)
    unchanged: dict[str, list[Measurement]] = {}
    added: dict[str, list[Measurement]] = {"that one alone": [], "added to 100": []}
    workloads.write_jobs(directory, jobs[:100])
    measure_process(FITLINE_COMMANDS["fitline run"], directory)
    for extra in jobs[100:]:
        remove_build_outputs(single_directory)
        workloads.write_jobs(single_directory, [extra])
        added["that one alone"].append(measure_process(FITLINE_COMMANDS["fitline run"], single_directory))
        workloads.write_jobs(directory, [*jobs[:100], extra])
        added["added to 100"].append(measure_process(FITLINE_COMMANDS["fitline run"], directory))
        unchanged.setdefault("an empty workflow", []).append(
            measure_process([BIN_DIRECTORY / "snakemake", "--cores", "all"], empty_directory)
        )
        for name, command in FITLINE_COMMANDS.items():
            for size, project_directory in (("1 regression", single_directory), ("101", directory)):
                unchanged.setdefault(f"{name}, {size}", []).append(measure_process(command, project_directory))
    print_median_times("Nothing changed", unchanged, "an empty workflow")
    print_median_times("One regression added", added, "that one alone")


def benchmark_watch(directory: Path, repeat_count: int) -> None:
    """Time the rebuild under `--watch` after one regression is edited, among 4 and among 100."""
    print("\nFrom saving an edit of one regression to the new page, with --watch")
    for count in (4, 100):
        *jobs, _ = all_jobs = workloads.make_pair_jobs(directory, count + 1)
        remove_build_outputs(directory)
        workloads.write_jobs(directory, jobs)
        seconds = []
        with subprocess.Popen(
            [*FITLINE_COMMANDS["fitline run"], "--watch"], cwd=directory, stderr=subprocess.PIPE
        ) as process:
            assert process.stderr
            builds = (line for line in process.stderr if line.startswith(b"Watching"))
            next(builds)
            for edit in range(repeat_count):
                workloads.write_jobs(directory, [all_jobs[-1 - edit] | {"name": jobs[0]["name"]}, *jobs[1:]])
                start_time = time.perf_counter()
                next(builds)
                seconds.append(time.perf_counter() - start_time)
            process.send_signal(signal.SIGINT)
        print(f"  among {count:<4}{statistics.median(seconds):7.2f} s  (median of {repeat_count})", flush=True)


def time_regression(title: str, directory: Path, repeat_count: int, path: str, **regression: object) -> None:
    """Print the median time and the peak memory of `fitline run` for one `regression` on the data at `path`."""
    workloads.write_config(directory, {"large": {"path": path}}, {"large": {"dataset": "large", **regression}})
    runs: list[Measurement] = []
    while len(runs) < repeat_count and not (runs and runs[0].seconds > 30):
        remove_build_outputs(directory)
        runs.append(measure_process(FITLINE_COMMANDS["fitline run"], directory))
    seconds = statistics.median(run.seconds for run in runs)
    print(
        f"  {title:62}{seconds:7.1f} s {measure_peak_megabytes(directory):6.0f} MB  (median of {len(runs)})", flush=True
    )


def benchmark_tenfold_table(directory: Path, repeat_count: int) -> None:
    """Time a regression on 50 million rows. This needs 18 GB of free disk space."""
    workloads.write_table(directory / "large.csv", 50_000_000, 20)
    time_regression(
        "50 million rows x 20 predictors", directory, repeat_count, "large.csv", **LARGE_REGRESSIONS["large"]
    )


CASES: dict[str, Callable[[Path, int], None]] = {
    "descent": benchmark_descent,
    "lessons": benchmark_lessons,
    "pairs": benchmark_pairs,
    "large": benchmark_large_table,
    "panel": benchmark_panel,
    "event": benchmark_event_study,
    "logit": benchmark_logit,
    "poisson": benchmark_poisson,
    "spline": benchmark_spline,
    "lasso": benchmark_lasso,
    "instruments": benchmark_instruments,
    "shapes": benchmark_table_shapes,
    "preparation": benchmark_preparation,
    "groups": benchmark_groups,
    "incremental": benchmark_incremental_builds,
    "watching": benchmark_watch,
    "studies": benchmark_studies,
    "growth": benchmark_growth,
    "tenfold": benchmark_tenfold_table,
    "api": benchmark_api,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES)[:-4], help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for case in [CASES[name] for name in arguments.cases]:
        with tempfile.TemporaryDirectory(prefix="fitline-benchmark-") as temporary_directory:
            workloads.copy_example_tables(Path(temporary_directory))
            case(Path(temporary_directory), arguments.repeats)
