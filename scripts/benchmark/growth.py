"""Time each feature at a typical size and at ten times that, through the command, `snakemake` and the API."""

import gzip
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import yaml
from measure import FITLINE_COMMANDS, measure_peak_megabytes, measure_process, remove_build_outputs
from workloads import Job, make_random_table

import fitline

TERMS = {"x": ["x1", "x2", "x3"], "y": "y"}
Writer = Callable[[pl.DataFrame, Path], object]


@dataclass(frozen=True)
class Case:
    title: str
    make_table: Callable[[], pl.DataFrame]
    regression: Job = field(default_factory=lambda: TERMS)
    dataset: Job = field(default_factory=dict)
    write: Writer | None = None  # Set if the case needs files, which excludes the API.
    project: Job = field(default_factory=dict)


def to_pandas(table: pl.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({column.name: column.to_numpy() for column in table})


def write_csv_file(table: pl.DataFrame, path: Path) -> None:
    table.write_csv(path, float_precision=5)


def write_csv_shards(table: pl.DataFrame, path: Path) -> None:
    """Write `table` as CSV files of 50 rows, named `path` followed by a number."""
    for number, part in enumerate(table.iter_slices(50)):
        write_csv_file(part, path.with_name(f"{path.name}{number}"))


FORMATS: dict[str, Writer] = {
    "gzip": lambda table, path: path.write_bytes(gzip.compress(table.write_csv(float_precision=5).encode(), 1)),
    "Parquet": lambda table, path: table.write_parquet(path),
    "Stata": lambda table, path: to_pandas(table).to_stata(path, write_index=False),
    "decimal commas": lambda table, path: table.write_csv(path, separator=";", decimal_comma=True, float_precision=5),
    "spaces": lambda table, path: table.write_csv(path, separator=" ", float_precision=5),
    "UTF-16": lambda table, path: path.write_text(table.write_csv(float_precision=5), "utf-16"),
}


def generate_feature_cases(scale: int) -> Iterator[Case]:
    """Yield a case for each table shape, model feature and file format, with sizes multiplied by `scale`."""
    row_count = 100_000 * scale

    def make_tall_factory(**level_counts: int) -> Callable[[], pl.DataFrame]:
        return lambda: make_random_table(row_count, 3, **level_counts)

    def make_panel() -> pl.DataFrame:
        row_index = pl.int_range(row_count)
        key_columns = {
            "who": "w" + (row_index // 20 * 7).cast(pl.String),
            "year": 2000 + row_index % 20,
            "step": row_index,
        }
        return make_tall_factory(firm=row_count // 200)().with_columns(
            **key_columns, yes=(pl.col("y") > 0).cast(int), count=pl.col("y").abs().floor()
        )

    def make_wide_factory(row_count: int, predictor_count: int) -> Callable[[], pl.DataFrame]:
        return lambda: make_random_table(row_count, predictor_count)

    all_predictors, row_id = {"formula": "y ~ ."}, pl.int_range(pl.len()).cast(pl.String)
    yield Case(f"{100 * scale:,} predictors, 20,000 rows", make_wide_factory(20_000, 100 * scale), all_predictors)
    yield Case(f"{500 * scale:,} unused columns, 2,000 rows", make_wide_factory(2000, 500 * scale))
    texts = {
        f"t{number}": f"answer {number} is " + (pl.int_range(pl.len()) % 7).cast(pl.String)
        for number in range(100 * scale)
    }
    yield Case(
        f"{100 * scale:,} unused text columns, 5,000 rows", lambda: make_wide_factory(5000, 3)().with_columns(**texts)
    )
    note = row_id + ' said, "well"\n' + "and so on, " * 400
    yield Case(f"{5000 * scale:,} notes of 4 kB", lambda: make_wide_factory(5000 * scale, 3)().with_columns(note=note))
    yield Case(
        f"{100 * scale:,} levels", lambda: make_random_table(200_000, 1, g=100 * scale), {"formula": "y ~ x1 + g"}
    )
    yield Case(
        f"a slope for each of 200 levels, {row_count:,} rows", make_tall_factory(g=200), {"formula": "y ~ x1 * g"}
    )
    yield Case(
        f"two categories of 100 levels, {row_count:,} rows",
        make_tall_factory(g=100, h=100),
        {"formula": "y ~ x1 + g + h"},
    )
    yield Case(f"{500 * scale:,} groups of `by`", make_tall_factory(g=500 * scale), TERMS | {"by": "g"})
    panel_keys = {"entity": "who", "time": "year"}
    for title, regression, dataset in [
        ("clusters", {"errors": {"cluster": "who"}}, {}),
        ("two-way clusters", {"errors": {"cluster": ["who", "firm"]}}, {}),
        ("Newey-West", {"errors": {"newey_west": 10}}, {"time": "step"}),
        ("absorbed text ids", {"absorb": ["who", "firm"]}, panel_keys),
        (
            "weights, a curve and tests",
            {"x": ["x1", "I(x1^2)", "x2", "x3"], "weights": "year", "tests": ["x2 = x3"]},
            {},
        ),
        ("10 folds", {"validate": {"folds": 10}}, {}),
        (
            "a logit with 20 levels in focus",
            {"x": ["x1", "C(year)"], "y": "yes", "family": "logit", "focus": "year"},
            {},
        ),
        ("Poisson, with 5 folds", {"y": "count", "family": "poisson", "validate": {"folds": 5}}, {}),
        ("ridge", {"penalty": "ridge"}, {}),
        (
            "lags and group means",
            {"x": ["last", "above"]},
            panel_keys | {"derive": {"last": "lag(x1)", "above": "x2 - mean(x2, by = firm)"}},
        ),
    ]:
        yield Case(f"{title}, {row_count:,} rows", make_panel, TERMS | regression, dataset)
    outputs = TERMS | {"predict": "t", "observations": True}
    yield Case(
        f"predictions and observations, {row_count:,} rows",
        make_panel,
        outputs,
        {"label": ["who", "year"]},
        write_csv_file,
    )
    years = {f"x{number + 1}": str(1900 + number) for number in range(100)}
    yield Case(
        f"`longer`, {row_count:,} cells",
        lambda: make_wide_factory(row_count // 100, 100)().rename(years).with_columns(name="n" + row_id),
        {"x": "year", "y": "value"},
        {"longer": True},
    )
    for name, write in FORMATS.items():
        yield Case(f"{name}, {row_count:,} rows", make_tall_factory(g=5), write=write)
    yield Case(
        f"a workbook, {10_000 * scale:,} rows",
        make_wide_factory(10_000 * scale, 10),
        write=lambda table, path: to_pandas(table).to_excel(path.with_suffix(".xlsx"), index=False),
    )
    yield Case(f"{500 * scale:,} files", make_wide_factory(25_000 * scale, 3), write=write_csv_shards)
    names = [f"x{number + 1}" for number in range(10 * scale)]
    yield Case(
        f"`each_x` of {len(names)}",
        make_wide_factory(1000, len(names)),
        {"each_x": names, "y": "y"},
        write=write_csv_file,
    )
    nested = {f"m{count}": {"dataset": "t", "x": names[:count], "y": "y"} for count in range(1, scale + 3)}
    compared = {"regressions": nested, "comparisons": {"all": {"regressions": list(nested)}}}
    yield Case(
        f"a comparison of {len(nested)}", make_wide_factory(1000, len(names)), write=write_csv_file, project=compared
    )
    starts = np.linspace(-3, 3, 3 * scale).round(2).tolist()
    landscape = {"function": "x^4 - 3 * x^2 + x", "range": [-3, 3], "starts": starts, "rates": [0.001, 0.01, 0.05]}
    yield Case(
        f"a landscape of {3 * len(starts)} runs",
        make_wide_factory(100, 3),
        write=write_csv_file,
        project={"landscapes": {"l": landscape}},
    )


def generate_study_cases(row_count: int) -> Iterator[Case]:
    """Yield cases of study designs and report formats, sized by `row_count`."""

    def make_unbalanced_clusters() -> pl.DataFrame:
        return make_random_table(row_count, 8).with_columns(
            state=(pl.int_range(row_count) ** 0.5 * 12 / row_count**0.5).floor()
        )

    def make_confounded_table() -> pl.DataFrame:
        table = make_random_table(row_count, 3, **{f"g{number}": 2 + number % 9 for number in range(40)})
        level = pl.col("g8").str.slice(1).cast(int)
        return table.with_columns(x1=pl.col("x1") + level, y=pl.col("y") + 3 * level)

    def make_weak_instrument_table() -> pl.DataFrame:
        return make_random_table(row_count, 13, firm=row_count // 100).with_columns(
            x1=pl.col("x1") + pl.col("x4") / 100
        )

    def make_adoption_panel() -> pl.DataFrame:
        who = pl.int_range(row_count) // 25
        adopted = pl.when(who % 8 > 0).then(2003 + 2 * (who % 8))
        table = make_random_table(row_count, 3).with_columns(
            who=who, year=2000 + pl.int_range(row_count) % 25, adopted=adopted
        )
        return table.sample(fraction=0.8, seed=0, shuffle=True)

    eight_predictors = {"x": [f"x{number}" for number in range(1, 9)], "y": "y"}
    yield Case(
        f"12 uneven clusters, {row_count:,} rows", make_unbalanced_clusters, eight_predictors, {"entity": "state"}
    )
    yield Case(f"a confounder among 40 categories, {row_count:,} rows", make_confounded_table)
    instruments = {"instruments": {"x1": [f"x{number}" for number in range(4, 14)]}, "absorb": "firm"}
    yield Case(f"10 weak instruments, absorbed, {row_count:,} rows", make_weak_instrument_table, TERMS | instruments)
    panel_keys = {"entity": "who", "time": "year"}
    yield Case(
        f"an unbalanced event study, {row_count:,} rows", make_adoption_panel, TERMS | {"event": "adopted"}, panel_keys
    )
    summary = {"dataset": "t", "columns": ["y", "x1", "x2", "x3", *(f"g{number}" for number in range(1, 27))]}
    summaries = {"regressions": {}, "summaries": {"s": summary | {"by": "g0"}}}
    yield Case(
        f"a summary of 30 columns, {row_count:,} rows", make_confounded_table, write=write_csv_file, project=summaries
    )
    tables = {f"m{number}": {"dataset": "t", **eight_predictors} for number in range(row_count // 20_000)}
    word_project = {"regressions": tables, "formats": "docx"}
    yield Case(
        f"Word, of {len(tables)} regressions",
        lambda: make_random_table(500, 8),
        write=write_csv_file,
        project=word_project,
    )


def write_case_project(case: Case, directory: Path) -> pl.DataFrame:
    """Recreate `directory` with the data and config of `case`, and return the table."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (case.write or write_csv_file)(table := case.make_table(), directory / "t")
    config = {
        "datasets": {"t": {"path": "t*", **case.dataset}},
        "regressions": {"r": {"dataset": "t", **case.regression}},
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config | case.project))
    return table


def measure_case(case: Case, directory: Path) -> str:
    """Return a line with the seconds that `case` takes by the command, Snakemake and the API, and its peak memory."""
    table, measurements = write_case_project(case, directory), []
    for command in FITLINE_COMMANDS.values():
        remove_build_outputs(directory)
        measurements.append(measure_process(command, directory))
    api_seconds = "-"
    if case.write is None:
        frame, start_time = to_pandas(table), time.perf_counter()
        fitline.fit(frame, **case.regression, **case.dataset)
        api_seconds = f"{time.perf_counter() - start_time:.1f}"
    megabytes = measure_peak_megabytes(directory)
    return f"{measurements[0].seconds:6.1f} {measurements[1].seconds:6.1f} {api_seconds:>6} {megabytes:6.0f} MB"


def benchmark_growth(directory: Path, _: int) -> None:
    _print_timings(generate_feature_cases(1), generate_feature_cases(10), directory)


def benchmark_studies(directory: Path, _: int) -> None:
    _print_timings(generate_study_cases(100_000), generate_study_cases(1_000_000), directory)


def _print_timings(small: Iterator[Case], large: Iterator[Case], directory: Path) -> None:
    """Measure each case of `small` and its counterpart in `large`, and print them side by side."""
    print("\nSeconds by the command, snakemake and the API: at a tenth of the size, and then at the size")
    for small_case, large_case in zip(small, large, strict=True):
        print(
            f"  {large_case.title:54}{measure_case(small_case, directory / 'case')} |"
            f"{measure_case(large_case, directory / 'case')}",
            flush=True,
        )
