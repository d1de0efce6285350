"""One in-memory function for each stage. The Snakemake rules, the Python API and `fitline check` all call these."""
