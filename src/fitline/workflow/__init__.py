"""The Snakemake adapter: settings, serialization, workers and publishing."""
