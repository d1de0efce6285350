import numpy as np
import pandas as pd
import pytest

from fitline import FitlineError, summary
from fitline.analysis.summaries import ObservedValues, compute_measures

COLUMNS = ["age", "cost", "sex", "ill", "C(stage)", "seen"]


def make_trial_frame(row_count=120):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "arm": rng.choice(["drug", "placebo"], row_count),
            "age": rng.normal(50, 12, row_count),
            "cost": rng.lognormal(5, 1, row_count),
            "sex": rng.choice(["f", "m"], row_count),
            "ill": rng.integers(0, 2, row_count),
            "stage": rng.integers(1, 4, row_count),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
            "w": rng.integers(1, 5, row_count),
        }
    )


def make_summary_table(frame, **options):
    table = summary(frame, **{"columns": COLUMNS, "by": "arm", **options})
    return table.set_index(["Characteristic", "Level or statistic"]).sort_index()


def test_statistics_match_pandas():
    frame = make_trial_frame()
    frame.loc[:6, "age"] = np.nan
    table = make_summary_table(frame)
    drug, placebo = (group for _, group in frame.groupby("arm"))
    low, median, high = frame.cost.quantile([0.25, 0.5, 0.75])
    difference = (placebo.age.mean() - drug.age.mean()) / np.sqrt((placebo.age.var() + drug.age.var()) / 2)
    assert table.drug["age", "mean (SD)"] == f"{drug.age.mean():.1f} ({drug.age.std():.1f})"
    assert table.SMD["age", "mean (SD)"] == f"{difference:.2f}".replace("-", "−")
    assert table.Overall["age", "missing, n"] == "7"
    assert table.Overall["cost", "median [quartiles]"] == f"{median:.0f} [{low:.0f} to {high:.0f}]"
    assert table.drug["sex", "m, n (%)"] == f"{(drug.sex == 'm').sum()} ({(drug.sex == 'm').mean():.0%})"
    assert table.Overall["ill", "1, n (%)"] == f"{frame.ill.sum()} ({frame.ill.mean():.0%})"
    assert table.Overall["seen", "median [quartiles]"].startswith(f"{frame.seen.median():%Y-%m-%d}")
    assert len(table.loc["stage"]) == 3


def test_a_frequency_repeats_its_row():
    frame = make_trial_frame()
    assert make_summary_table(frame, frequency="w").equals(make_summary_table(frame.loc[frame.index.repeat(frame.w)]))


@pytest.mark.parametrize("row_count", [1, 2, 5, 8])
def test_equal_weights_give_the_usual_quartiles(row_count):
    values = np.random.default_rng(row_count).normal(size=row_count)
    statistics = compute_measures(ObservedValues(values, np.ones(row_count, int), np.full(row_count, 0.1)))
    assert statistics.quartiles == pytest.approx(np.quantile(values, [0.25, 0.5, 0.75]))


def test_sampling_weights_weight_all_but_the_counts():
    frame = make_trial_frame()
    table = make_summary_table(frame, sampling_weights="w")
    assert table.equals(make_summary_table(frame, sampling_weights="w * 1024"))
    assert table.Overall["age", "mean (SD)"].startswith(f"{np.average(frame.age, weights=frame.w):.1f}")
    assert table.Overall["ill", "1, n (%)"] == f"{frame.ill.sum()} ({np.average(frame.ill, weights=frame.w):.0%})"


def test_group_without_values_has_no_statistics():
    frame = make_trial_frame()
    frame.loc[frame.arm == "drug", ["age", "sex"]] = np.nan
    table = make_summary_table(frame)
    assert table.drug["age", "mean (SD)"] == table.SMD["sex", "f, n (%)"] == "–"


def test_a_group_may_be_called_overall():
    assert list(make_summary_table(make_trial_frame().replace("drug", "Overall"))) == [
        "arm = Overall",
        "arm = placebo",
        "Overall",
        "SMD",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "agee"}, "age"),
        ({"by": "age"}, "120 different values"),
        ({"filter": "age > 500"}, "no row is left"),
        ({"columns": "coded"}, "may mean missing"),
    ],
)
def test_invalid_config_raises_descriptive_error(options, message):
    frame = make_trial_frame()
    with pytest.raises(FitlineError, match=message):
        make_summary_table(frame.assign(coded=frame.age.where(frame.index > 3, -999)), **options)
