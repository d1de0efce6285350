"""Rows and values that are not observations: totals, regional aggregates and sentinel values."""
