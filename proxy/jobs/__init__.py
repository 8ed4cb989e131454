"""Scheduled jobs: their slots and their runs."""
