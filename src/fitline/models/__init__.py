"""From a `Table` to a fitted model: the design matrix, families, estimation and covariance."""
