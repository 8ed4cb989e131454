"""Trials of the proxy at and past its limits."""
