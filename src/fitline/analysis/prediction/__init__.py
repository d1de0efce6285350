"""Predictions for individual rows, and out-of-sample validation."""
