import re

import numpy as np
import pandas as pd
import pytest
import yaml
from support.tables import read_table

from fitline.errors import DataError

RNG = np.random.default_rng(3)
FRAME = pd.DataFrame(
    {
        "place": np.repeat(["Nord", "Süd", "Ost"], [5, 9, 6]),
        "staff": RNG.integers(5, 60, 20),
        "sales": RNG.uniform(10, 500, 20).round(2),
        "rate": RNG.uniform(0, 1, 20).round(3),
    }
)


def make_row(label, values):
    return pd.DataFrame([{"place": label, **values}])


def make_total_row(label, rows):
    return make_row(
        label, {"staff": rows.staff.sum(), "sales": rows.sales.sum().round(2), "rate": rows.rate.mean().round(3)}
    )


GROUPS = [group for _, group in FRAME.groupby("place", sort=False)]
STATISTICS = FRAME.describe().round(2).T
CERTAIN_LAYOUTS = {
    "subtotals": [part for group in GROUPS for part in (group, make_total_row("小计", group))],
    "subtotals and a total": [
        *(part for group in GROUPS for part in (group, make_total_row("Zwischensumme", group))),
        make_total_row("Gesamt", FRAME),
    ],
    "subtotals first": [part for group in GROUPS for part in (make_total_row("Razem", group), group)],
    "a total": [FRAME, make_total_row("Total", FRAME).drop(columns="rate")],
    "statistics": [FRAME, *(make_row(name, STATISTICS[name]) for name in ("min", "max", "mean", "std"))],
}
AMBIGUOUS_LAYOUTS = {
    "subtotals with no label": [part for group in GROUPS for part in (group, make_total_row(None, group))],
    "foreign statistics": [FRAME, make_row("Średnia", STATISTICS["mean"]), make_row("Odchylenie", STATISTICS["std"])],
    "a foreign total": [FRAME, make_total_row("Yhteensä", FRAME)],
    "a total first": [make_total_row("World", FRAME), FRAME],
    "a total in the middle": [FRAME[:7], make_total_row("World", FRAME), FRAME[7:]],
    "a total of rounded figures": [FRAME.round(), make_total_row("Polska", FRAME).round()],
    "subtotals at the end": [FRAME, *(make_total_row(f"Regione {group.place.iloc[0]}", group) for group in GROUPS)],
    "a total for each year": [
        FRAME.assign(place=np.repeat(list("ABCD"), 5)),
        *(make_total_row("Alle", FRAME[year::5]) for year in range(5)),
    ],
}


@pytest.fixture
def read_frames(tmp_path):
    def read_frames(*parts, **settings):
        pd.concat(parts).to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path, "t.csv", **settings)

    return read_frames


@pytest.mark.parametrize("layout", CERTAIN_LAYOUTS)
def test_certain_summary_rows_are_dropped_and_counted(read_frames, layout):
    actual, summary_count = read_frames(*CERTAIN_LAYOUTS[layout]), sum(map(len, CERTAIN_LAYOUTS[layout])) - 20
    assert (actual.row_count, actual.dropped_counts) == (20, {"summing up other rows": summary_count})
    assert read_frames(*CERTAIN_LAYOUTS[layout], footer=0).row_count == 20 + summary_count


@pytest.mark.parametrize("layout", AMBIGUOUS_LAYOUTS)
def test_error_for_ambiguous_summary_rows_suggests_a_setting_that_drops_them(read_frames, layout):
    with pytest.raises(DataError, match="t.csv, row (2|7|9|22) holds the sums") as error_info:
        read_frames(*AMBIGUOUS_LAYOUTS[layout])
    assert (
        read_frames(
            *AMBIGUOUS_LAYOUTS[layout], **yaml.safe_load(re.search("`(.*?)`", str(error_info.value))[1])
        ).row_count
        == 20
    )


def test_summary_label_does_not_change_the_dtype_of_a_numeric_column(read_frames):
    actual = read_frames(FRAME.assign(place=range(2000, 2020)), make_row("Mean", STATISTICS["mean"]))
    assert actual.get_column("place").require_usable().dtype == "number"


def make_frame_without_summaries(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([5, 8, 12, 30, 100]))
    common_factor = rng.normal(size=row_count)
    generators = [
        lambda: rng.poisson(rng.choice([0.3, 1, 4]), row_count),
        lambda: rng.integers(1, 6, row_count),
        lambda: np.arange(1, row_count + 1),
        lambda: rng.integers(-9, 10, row_count),
        lambda: (50 + 10 * common_factor + rng.normal(size=row_count)).round(rng.integers(3)),
        lambda: rng.lognormal(3, 1.5, row_count).round(rng.integers(3)),
        lambda: np.sort(rng.lognormal(3, 1.5, row_count).round())[::-1],
    ]
    columns = {f"x{index}": generators[rng.integers(len(generators))]() for index in range(rng.integers(2, 9))}
    return pd.DataFrame({"name": ["Min", *(f"n{index}" for index in range(row_count - 2)), "Max"], **columns})


def test_random_tables_give_no_false_positives(read_frames):
    for seed in range(150):
        frame = make_frame_without_summaries(seed)
        assert read_frames(frame).row_count == len(frame), seed


def test_balanced_design_is_not_detected_as_a_total(read_frames):
    doses = pd.DataFrame({"dose": [12.5, 25.1, 50.3, 99.7, 210.9], "hours": [101, 203, 407, 811, 1601]})
    arms = [doses.assign(arm=arm) for arm in [*["control"] * 4, *"ABCD"]]
    assert read_frames(*arms).row_count == 40


def test_treatment_arm_that_sums_other_arms_is_not_silently_dropped(read_frames):
    doses = np.random.default_rng(0).uniform(10, 50, (15, 2)).round(1)
    x = np.column_stack([doses, doses.sum(axis=1)]).ravel().round(1)
    arms = pd.DataFrame({"arm": ["A", "B", "A+B"] * 15, "x": x, "cost": 3 * x})
    with pytest.raises(DataError, match=r"row 4 holds the sums of the rows above it \('A\+B'\)"):
        read_frames(arms)
    assert read_frames(arms, footer=0).row_count == 45


def test_repeated_pattern_is_not_detected_as_subtotals(read_frames):
    assert read_frames(pd.DataFrame({"visit": [1, 2, 3] * 40, "dose": [10, 20, 30] * 40})).row_count == 120
