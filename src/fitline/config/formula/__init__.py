"""Parse and expand the expressions and formulas of a config. User text is never evaluated as Python."""
