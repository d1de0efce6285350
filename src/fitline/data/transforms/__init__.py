"""The steps that prepare a table: levels, `longer`, `join`, `derive` and `aggregate`."""
