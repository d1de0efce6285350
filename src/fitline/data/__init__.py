"""From files, downloads and DataFrames to a typed, columnar `Table`."""
