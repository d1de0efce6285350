"""Simulate how often each fit criterion ranks a numeric and a categorical predictor correctly, for docs/methods.md."""

import numpy as np
from scipy import stats

TRIAL_COUNT = 1000
# Each is (row count, level count, true variance share of the numeric predictor, that of the categorical one).
SCENARIOS = (
    (100, 10, 0.05, 0),
    (100, 50, 0.05, 0),
    (100, 98, 0.1, 0),
    (200, 10, 0.2, 0.1),
    (200, 10, 0.02, 0.15),
    (200, 100, 0.01, 0.35),
)


def compute_fit_criteria(residuals: np.ndarray, y: np.ndarray, parameter_count: int) -> np.ndarray:
    """Return R², adjusted R², the reductions in AIC and BIC from the null model, and the chance-adjusted R²."""
    n = len(y)
    df = n - 1 - parameter_count
    unexplained_share = residuals.var() / y.var()
    likelihood_ratio = -n * np.log(unexplained_share)
    chance_adjusted_r2 = 1 - unexplained_share * (1 + parameter_count * stats.f.isf(0.05, parameter_count, df) / df)
    adjusted_r2 = 1 - unexplained_share * (n - 1) / df
    return np.array(
        [
            1 - unexplained_share,
            adjusted_r2,
            likelihood_ratio - 2 * parameter_count,
            likelihood_ratio - np.log(n) * parameter_count,
            chance_adjusted_r2,
        ]
    )


def run_trial(
    rng: np.random.Generator, row_count: int, level_count: int, numeric_share: float, categorical_share: float
) -> np.ndarray:
    """Simulate one table, and return for each criterion whether it prefers the predictor with the larger share."""
    codes = np.arange(row_count) % level_count
    x, noise = rng.normal(size=(2, row_count))
    effects = stats.zscore(rng.normal(size=level_count))
    y = (
        numeric_share**0.5 * x
        + categorical_share**0.5 * effects[codes]
        + (1 - numeric_share - categorical_share) ** 0.5 * noise
    )
    numeric_criteria = compute_fit_criteria(y - np.polyval(np.polyfit(x, y, 1), x), y, 1)
    categorical_criteria = compute_fit_criteria(
        y - (np.bincount(codes, y) / np.bincount(codes))[codes], y, level_count - 1
    )
    return (numeric_criteria > categorical_criteria) == (numeric_share > categorical_share)


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Rows | Levels | Slope's true share | Category's | R² | Adjusted R² | AIC | BIC | Net share |")
    print("| --: " * 9 + "|")
    for row_count, level_count, numeric_share, categorical_share in SCENARIOS:
        success_rates = np.mean(
            [run_trial(rng, row_count, level_count, numeric_share, categorical_share) for _ in range(TRIAL_COUNT)],
            axis=0,
        )
        print(
            f"| {row_count} | {level_count} | "
            + " | ".join(f"{share:.0%}" for share in (numeric_share, categorical_share, *success_rates))
            + " |"
        )


if __name__ == "__main__":
    main()
