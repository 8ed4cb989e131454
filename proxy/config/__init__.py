"""The YAML file, read into frozen, typed objects."""
