"""The report's text, tables, figures and pages.

This package depends only on `results` and `config`, and fits no model.
"""
