"""The small jobs as an analyst would script them: python small.py jobs.csv

Each job gets OLS from statsmodels, a NumPy descent loop, three figures and a part of the report.
"""

import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import statsmodels.api as sm

matplotlib.use("Agg")
import matplotlib.pyplot as plt


def descend(x, y, rate, steps):
    """Return gradient descent's coefficients and cost history. If `rate` is NaN, standardize x and run to
    convergence.
    """
    mean, scale = (0.0, 1.0) if rate > 0 else (x.mean(), x.std())
    design = np.column_stack([np.ones(len(x)), (x - mean) / scale])
    scaled = design.T * ((rate if rate > 0 else 1.0) / len(x))
    theta, costs = np.zeros(2), []
    for step in range(steps):
        error = design @ theta - y
        change = scaled @ error
        theta -= change
        if step & (step + 1) == 0:
            costs.append((step + 1, error @ error / (2 * len(x))))
        if not rate > 0 and np.abs(change).max() < 1e-10:
            break
    return np.array([theta[0] - theta[1] * mean / scale, theta[1] / scale]), np.array(costs)


def run_job(job, data):
    """Fit one row of jobs.csv, and write its coefficients, figures and report section to results/."""
    x, y = data[job.x].to_numpy(float), data[job.y].to_numpy(float)
    y = np.log(y) if job.log_y else y
    model = sm.OLS(y, np.column_stack([np.ones(len(x)), x])).fit()
    theta, costs = descend(x, y, job.rate, job.steps)
    directory = Path("results", job.name)
    directory.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"estimate": model.params, "classical_std_error": model.bse, "descent_estimate": theta}).to_csv(
        directory / "coefficients.csv"
    )

    figure, (main, top, bottom) = plt.subplots(1, 3, figsize=(8.4, 4.55), dpi=200)
    x_range = np.array([x.min(), x.max()])
    main.plot(
        x,
        y,
        ".",
        x_range,
        model.params[0] + model.params[1] * x_range,
        "-",
        x_range,
        theta[0] + theta[1] * x_range,
        "--",
    )
    main.set(xlabel=job.x, ylabel=job.y)
    top.hist(x)
    bottom.hist(y)
    figure.savefig(directory / "fit.png")
    influence = model.get_influence()
    figure, (shape, normal, leverage) = plt.subplots(1, 3, figsize=(8.4, 3.15), dpi=200)
    shape.plot(model.fittedvalues, model.resid, ".")
    sm.qqplot(influence.resid_studentized_internal, line="45", ax=normal)
    leverage.plot(influence.hat_matrix_diag, influence.resid_studentized_internal, ".")
    figure.savefig(directory / "diagnostics.png")
    figure, cost = plt.subplots(figsize=(8.4, 3.45), dpi=200)
    cost.semilogx(*costs.T)
    cost.set(xlabel="step", ylabel="cost")
    figure.savefig(directory / "descent.png")
    plt.close("all")
    (directory / "section.md").write_text(f"## {job.name}\n\n```\n{model.summary()}\n```\n\n![]({job.name}/fit.png)\n")


if __name__ == "__main__":
    in_workflow = "snakemake" in globals()
    jobs = pd.read_csv("jobs.csv" if in_workflow else sys.argv[1])
    if in_workflow:
        jobs = jobs[jobs.name == globals()["snakemake"].wildcards.name]
    tables = {file: pd.read_csv(file) for file in jobs.file.unique()}
    for job in jobs.itertuples():
        run_job(job, tables[job.file])
    if not in_workflow:
        Path("results/report.md").write_text(
            "\n".join(Path("results", name, "section.md").read_text() for name in jobs.name)
        )
