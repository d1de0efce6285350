"""A lag, a join and an aggregate, as someone who knows Polars would write them."""

from pathlib import Path

import numpy as np
import polars as pl

panel = pl.scan_csv("panel.csv")
last = panel.select("worker", year=pl.col("year") + 1, last="x1")
firms = (
    panel.join(pl.scan_csv("firms.csv"), on="firm", how="left", validate="m:1")
    .join(last, on=["worker", "year"], how="left", validate="1:1")
    .group_by("firm")
    .agg(pl.col("y", "last", "size").mean())
    .drop_nulls()
    .collect()
)
x = np.column_stack([np.ones(firms.height), firms["last"], firms["size"]])
Path("results/prepared").mkdir(parents=True)
pl.DataFrame({"estimate": np.linalg.lstsq(x, firms["y"].to_numpy())[0]}).write_csv("results/prepared/coefficients.csv")
