"""Covariance estimators, standard errors and tests."""
