import numpy as np
import pandas as pd
import statsmodels.api as sm

from fitline import fit


def make_adoption_panel(
    cohorts=((2003, 8), (2005, 6), (2006, 7), (None, 10)), years=range(2000, 2009), seed=0, effect=1.0, drift=0
):
    """Return a panel with a (date, entity count) in `cohorts` each. The effect grows with time and with the date."""
    random = np.random.default_rng(seed)
    dates = np.array([date for date, size in cohorts for _ in range(size)], float)
    frame = pd.DataFrame([(unit, year) for unit in range(len(dates)) for year in years], columns=["unit", "year"])
    frame["adopted"] = dates[frame.unit]
    frame["x"] = random.normal(size=len(frame))
    frame["w"] = random.integers(1, 4, len(frame))
    frame["region"] = frame.unit % 7
    since = frame.year - frame.adopted
    frame["treated"] = (since >= 0).astype(int)
    truth = effect * (1 + since / 2 + (frame.adopted - 2003) / 4).where(since >= 0, 0) + drift * since.fillna(0)
    effects = random.normal(size=len(dates))[frame.unit] + np.sin(frame.year)
    return frame.assign(y=truth + effects + frame.x / 2 + random.normal(size=len(frame)))


def fit_event_study(frame, **options):
    return fit(frame, **{"entity": "unit", "time": "year", "y": "y", "event": "adopted", **options})


def fit_explicit_interactions(frame, x=(), weights=None, **errors):
    """Return the Sun-Abraham estimates and standard errors from statsmodels: by event time, and then their mean."""
    since = (frame.year - frame.adopted).fillna(-1)
    weights = np.ones(len(frame)) if weights is None else frame[weights].to_numpy(float)
    cells = pd.DataFrame({"cohort": frame.adopted, "since": since})[since != -1].drop_duplicates()
    interactions = np.column_stack([(frame.adopted == cohort) & (since == time) for cohort, time in cells.to_numpy()])
    effects = [pd.get_dummies(frame.unit), pd.get_dummies(frame.year, drop_first=True)]
    columns = np.hstack([interactions, frame[list(x)], *effects]).astype(float)
    results = sm.WLS(frame.y.to_numpy(), columns, weights).fit(**errors)
    chosen = [*(cells.since == time for time in np.unique(cells.since)), cells.since >= 0]
    means = np.array(chosen) * (weights @ interactions)
    means /= means.sum(axis=1, keepdims=True)
    covariance = results.cov_params()[: len(cells), : len(cells)]
    return means @ results.params[: len(cells)], np.sqrt(np.diag(means @ covariance @ means.T))
