"""Analyses of a fitted model: effects, robustness, diagnostics, predictions, comparisons and summaries."""
