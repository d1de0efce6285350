"""Sentences generated from results. They describe associations, and none is specific to a dataset."""
