"""The benchmarks' inputs: generated tables, fitline configs, and job lists for the reference scripts."""

import shutil
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import yaml

from fitline.config.load import load_config
from fitline.data.sources.download import download_dataset_files
from fitline.errors import FitlineError

ROOT = Path(__file__).resolve().parents[2]
Job = dict[str, Any]


def copy_example_tables(directory: Path) -> None:
    """Write the example project's tables to `directory`, as epl.csv and baseball.csv."""
    pd.read_csv(ROOT / "data/epl_standings.csv").query("played == 38 and year <= 2013").to_csv(
        directory / "epl.csv", index=False
    )
    project = load_config([ROOT / "config.yaml"]).project
    try:
        (baseball,) = download_dataset_files(project.datasets["baseball"], ROOT, project.mirrors, lambda *_: None)
    except FitlineError as error:
        raise SystemExit(f"The benchmark needs the baseball table: {error}") from None
    shutil.copy(baseball.path, directory / "baseball.csv")


def make_job(file: str, x: str, y: str, rate: float | None = None, log_y: bool = False) -> Job:
    """Return a row of jobs.csv: a simple regression of `y` on `x` in `file`, with the learning rate `rate`."""
    return {"name": f"{y}_on_{x}", "file": file, "x": x, "y": y, "log_y": int(log_y), "rate": rate, "steps": 1_000_000}


def make_lesson_jobs() -> list[Job]:
    """Return the example project's three football regressions and its baseball regression."""
    football = [("wins", "points"), ("played", "rank"), ("goals_for", "points")]
    return [
        *(make_job("epl.csv", x, y, 1e-4) for x, y in football),
        make_job("baseball.csv", "Hits", "Salary", log_y=True),
    ]


def make_pair_jobs(directory: Path, count: int) -> list[Job]:
    """Return `count` regressions on pairs of the numeric baseball columns. After 156, the pairs repeat."""
    pairs = list(permutations(pd.read_csv(directory / "baseball.csv").columns[:13], 2))
    return [make_job("baseball.csv", *pairs[index % len(pairs)]) | {"name": f"pair{index}"} for index in range(count)]


def write_jobs(directory: Path, jobs: list[Job]) -> None:
    """Write `jobs` as jobs.csv for the reference scripts, and as an equivalent config.yaml."""
    pd.DataFrame(jobs).to_csv(directory / "jobs.csv", index=False)
    regressions = {
        job["name"]: {"dataset": job["file"], "x": job["x"], "y": f"log({job['y']})" if job["log_y"] else job["y"]}
        | ({"descent": {"learning_rate": job["rate"], "iterations": job["steps"]}} if job["rate"] else {})
        for job in jobs
    }
    write_config(directory, {job["file"]: {"path": job["file"]} for job in jobs}, regressions)


def write_config(directory: Path, datasets: Job, regressions: Job) -> None:
    (directory / "config.yaml").write_text(
        yaml.safe_dump({"datasets": datasets, "regressions": regressions}, sort_keys=False)
    )


def make_random_table(row_count: int, predictor_count: int, seed: int = 0, **level_counts: int) -> pl.DataFrame:
    """Return normal x1, x2, ..., a linear y, and a text column with that many levels for each of `level_counts`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, predictor_count))
    y = x @ np.linspace(-1, 1, predictor_count) + rng.normal(size=row_count)
    numbers = pl.DataFrame({"y": y} | {f"x{index + 1}": x[:, index] for index in range(predictor_count)})
    return numbers.with_columns(
        ("k" + pl.Series(rng.integers(count, size=row_count)).cast(pl.String)).alias(name)
        for name, count in level_counts.items()
    )


def write_table(path: Path, row_count: int, predictor_count: int, seed: int = 0, **level_counts: int) -> None:
    """Write a table from `make_random_table` to the CSV file `path`, in chunks of 500,000 rows."""
    with path.open("wb") as stream:
        for start in range(0, row_count, 500_000):
            part = make_random_table(min(500_000, row_count - start), predictor_count, seed + start, **level_counts)
            part.write_csv(stream, include_header=not start, float_precision=5)


def write_log(path: Path, row_count: int) -> None:
    """Write a CSV file like a database export, with an id, a timestamp and a note that differ in every row."""
    rng = np.random.default_rng(0)
    make_random_table(row_count, 3).with_columns(
        id="c" + pl.Series(rng.integers(10**12, size=row_count)).cast(pl.String),
        seen=pl.from_epoch(pl.Series(1_600_000_000 + rng.integers(10**8, size=row_count))),
        note="called back, see ticket " + pl.int_range(row_count).cast(pl.String),
    ).write_csv(path, float_precision=5, datetime_format="%Y-%m-%d %H:%M:%S")


def write_survey(path: Path, row_count: int) -> None:
    """Write a CSV file with 250 extra columns of Likert answers, counts, addresses, dates and prices."""
    rng = np.random.default_rng(0)
    column_templates = {
        "answer": (100, pl.Series(["Agree", "Disagree", "Neutral", "Strongly agree", "Strongly disagree", None])),
        "count": (100, pl.Series(range(1000))),
        "address": (30, pl.Series([f"Mill Lane {number}, Leeds" for number in range(6000)])),
        "day": (10, pl.Series(pd.date_range("2010-01-01", periods=3650).strftime("%d/%m/%Y").tolist())),
        "price": (10, pl.Series([f"${number}" for number in range(100_000)])),
    }
    columns = {
        f"{prefix}{number}": values[rng.integers(len(values), size=row_count)]
        for prefix, (count, values) in column_templates.items()
        for number in range(count)
    }
    make_random_table(row_count, 3).with_columns(**columns).write_csv(path, float_precision=5)


def write_adoption(path: Path, entity_count: int, period_count: int) -> None:
    """Write a staggered-adoption panel as CSV, with an effect that grows over time.

    There is a cohort for each period but the first, and one that is never treated.
    """
    rng = np.random.default_rng(0)
    entity, period = np.divmod(np.arange(entity_count * period_count), period_count)
    adopted = rng.integers(1, period_count + 1, entity_count)[entity]
    table = make_random_table(len(entity), 1).with_columns(entity=entity, year=1990 + period)
    table.with_columns(
        y=pl.col("y") + rng.normal(size=entity_count)[entity] + np.maximum(period - adopted + 1, 0) / 10,
        adopted=pl.Series(1990 + adopted).replace(1990 + period_count, None),
    ).write_csv(path, float_precision=5)


def write_counts(path: Path, row_count: int, shop_count: int = 20_000, week_count: int = 200) -> None:
    """Write a CSV file of Poisson counts with shop and week effects."""
    rng = np.random.default_rng(0)
    shop = rng.integers(shop_count, size=row_count)
    week = rng.integers(week_count, size=row_count)
    effects = rng.normal(size=shop_count)[shop] / 2 + rng.normal(size=week_count)[week] / 4
    table = make_random_table(row_count, 3).with_columns(x1=pl.col("x1") + effects, shop=shop, week=week)
    mean = np.exp(effects + 0.3 * table["x1"].to_numpy() - 0.2 * table["x2"].to_numpy())
    table.with_columns(y=rng.poisson(mean)).write_csv(path, float_precision=5)


def write_panel(
    directory: Path, worker_count: int, predictor_count: int, firm_count: int = 10_000, region_count: int = 50
) -> None:
    """Write panel.csv, with ten years per worker, and firms.csv.

    A worker changes firm with probability 0.1 per year, nearly always within a region.
    """
    rng, row_count, firms_per_region = np.random.default_rng(0), 10 * worker_count, firm_count // region_count
    changes_firm = rng.random((worker_count, 10)) < 0.1
    changes_firm[:, 0] = True
    changes_region = changes_firm & (rng.random(changes_firm.shape) < 0.02)
    changes_region[:, 0] = True

    def redraw_at_events(events: np.ndarray, choice_count: int) -> np.ndarray:
        """Return, flattened, a random integer per element that is redrawn where `events` is true and repeated
        otherwise.
        """
        return rng.integers(choice_count, size=events.sum())[np.cumsum(events.ravel()) - 1]

    firm, worker = (
        redraw_at_events(changes_region, region_count) * firms_per_region
        + redraw_at_events(changes_firm, firms_per_region),
        np.arange(row_count) // 10,
    )
    effects = rng.normal(size=worker_count)[worker] + rng.normal(size=firm_count)[firm]
    table = make_random_table(row_count, predictor_count).with_columns(
        worker=worker, firm=firm, year=2000 + np.arange(row_count) % 10
    )
    table.with_columns(y=pl.col("y") + effects, x1=pl.col("x1") + effects / 2).write_csv(
        directory / "panel.csv", float_precision=5
    )
    pl.DataFrame({"firm": np.arange(firm_count), "size": rng.normal(size=firm_count)}).write_csv(
        directory / "firms.csv"
    )
