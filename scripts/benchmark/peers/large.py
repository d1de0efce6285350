"""Coefficients, HC3, Cook's distance and leave-one-out error of y on all other columns: python large.py FILE"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

data = pd.read_csv(sys.argv[1])
y = data.pop("y").to_numpy()
model = sm.OLS(y, sm.add_constant(data.to_numpy())).fit()
influence = model.get_influence()
leverage = influence.hat_matrix_diag
# statsmodels' own HC3 works the leverage out again, and is slower.
weighted = model.model.pinv_wexog * (model.resid / (1 - leverage))
Path("results/large").mkdir(parents=True)
pd.DataFrame(
    {
        "estimate": model.params,
        "std_error": np.sqrt(np.einsum("ij,ij->i", weighted, weighted)),
        "max_cooks_distance": np.max(influence.resid_studentized_internal**2 * leverage / (1 - leverage))
        / len(model.params),
        "loo_rmse": np.sqrt(np.mean(influence.resid_press**2)),
    }
).to_csv("results/large/coefficients.csv")
