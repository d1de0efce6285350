"""Loading, validation and documentation of config.yaml."""
