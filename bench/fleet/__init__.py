"""A week of scheduled jobs on a fake clock, with Tidegate and with the SDK alone."""
