"""Ridge and lasso coefficients from cross-products, for standardised columns."""

import warnings

import numpy as np
lazy from sklearn.linear_model import lars_path_gram  # slow to load, and only the lasso needs it

_MAX_SWEEPS = 10_000
# Both tolerances are relative to the largest absolute product of a column with y.
_CONVERGENCE_TOLERANCE = 1e-13  # Coordinate descent stops after a sweep with no larger change.
_ZERO_TOLERANCE = 1e-12  # A coefficient that is no larger is set to zero.
_MAX_KNOTS_PER_COLUMN = 20  # a column may enter and leave the path several times
_EXTRA_KNOTS = 50  # Leaves enough iterations for a model with few columns.


def compute_ridge_path(gram: np.ndarray, xy_products: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Return ridge coefficients of shape (strengths, columns). `gram` is XᵀX / n and `xy_products` is Xᵀy / n."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return (xy_products @ eigenvectors / (np.maximum(eigenvalues, 0) + strengths[:, None])) @ eigenvectors.T


def compute_lasso_path(gram: np.ndarray, xy_products: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Return lasso coefficients of shape (strengths, columns), for the same arguments as `compute_ridge_path`.

    The path is linear between the strengths at which a column enters or leaves the model.
    """
    max_strength = np.abs(xy_products).max(initial=0)
    if max_strength <= strengths.min():
        return np.zeros((len(strengths), len(xy_products)))
    # LARS uses absolute tolerances, so the largest strength is scaled to 1. It warns when it skips a duplicate column.
    with warnings.catch_warnings(action="ignore"):
        knots, _, path = lars_path_gram(
            xy_products / max_strength,
            gram,
            n_samples=1,
            method="lasso",
            alpha_min=strengths.min() / max_strength,
            max_iter=_MAX_KNOTS_PER_COLUMN * len(gram) + _EXTRA_KNOTS,
        )
    return (
        np.column_stack([np.interp(-strengths / max_strength, -knots, knot_values) for knot_values in path])
        * max_strength
    )


def refine_lasso_coefficients(
    gram: np.ndarray, xy_products: np.ndarray, strength: float, start: np.ndarray
) -> np.ndarray:
    """Return lasso coefficients by coordinate descent from `start`, in case ties stopped the LARS path early.

    An exact `start` takes one sweep.
    """
    coefficients = start.copy()
    scale = np.abs(xy_products).max(initial=0)
    for _ in range(_MAX_SWEEPS):
        residual_products = xy_products - gram @ coefficients
        max_change = 0.0
        for column in np.flatnonzero((coefficients != 0) | (np.abs(residual_products) > strength)).tolist():
            unpenalized = coefficients[column] + residual_products[column]
            change = np.sign(unpenalized) * max(abs(unpenalized) - strength, 0.0) - coefficients[column]
            coefficients[column] += change
            residual_products -= gram[column] * change
            max_change = max(max_change, abs(change))
        if max_change <= _CONVERGENCE_TOLERANCE * scale:
            break
    return np.where(np.abs(coefficients) > _ZERO_TOLERANCE * scale, coefficients, 0.0)
