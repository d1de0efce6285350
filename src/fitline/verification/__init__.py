"""Every independent recomputation: by statsmodels, by the normal equations, and from the table's own values."""
