"""From a table and a model to batches of a design matrix."""
