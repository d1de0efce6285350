"""Where a dataset comes from: files on disk, downloads, or a simulation."""
