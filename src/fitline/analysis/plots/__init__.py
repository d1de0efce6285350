"""Compute the data that the figures display."""
