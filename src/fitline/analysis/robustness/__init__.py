"""Sensitivity analyses: whether an effect is stable when rows, groups or terms are excluded."""
