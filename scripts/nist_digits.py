"""Print the accuracy table of docs/methods.md: python scripts/nist_digits.py DIRECTORY

DIRECTORY holds NIST's linear sets as data/nist/NAME.csv, and their certified values in expected/nist.json.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from numpy.typing import ArrayLike

import fitline


def format_correct_digits(actual: ArrayLike, certified: ArrayLike) -> str:
    """Format NIST's log relative error of the worst value, using the absolute error where `certified` is zero."""
    error = np.abs(np.subtract(actual, certified)) / np.where(np.equal(certified, 0), 1, np.abs(certified))
    return f"{np.floor(-10 * np.log10(np.clip(error.max(), 1e-15, 1))) / 10:z.1f}"


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    print("| Set | Coefficients | Standard errors | statsmodels' coefficients | statsmodels' errors |")
    print("| --- | --: | --: | --: | --: |")
    for name, case in json.loads((directory / "expected/nist.json").read_bytes()).items():
        frame = pd.read_csv(directory / f"data/nist/{name}.csv").astype(float)
        fitline_table = fitline.fit(frame, x=case["x"], y="y", intercept=case["intercept"]).coefficients
        columns = [frame[column] ** int(power or 1) for column, _, power in (term.partition("^") for term in case["x"])]
        with warnings.catch_warnings(action="ignore"):
            statsmodels_fit = sm.OLS(
                frame.y, np.column_stack([np.ones(len(frame))] * case["intercept"] + columns)
            ).fit()
        cells = [
            format_correct_digits(actual, case[key])
            for pair in (
                (fitline_table.estimate, fitline_table.classical_std_error),
                (statsmodels_fit.params, statsmodels_fit.bse),
            )
            for actual, key in zip(pair, ("estimate", "std_error"), strict=True)
        ]
        print(f"| {name.capitalize()} | {' | '.join(cells)} |")
