"""The published result records, tidy tables and plot data. This package fits no models."""
