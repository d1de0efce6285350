"""Estimate the effects of the focus predictors, over all rows and within groups."""
