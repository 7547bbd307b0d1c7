"""Checks and timings for a machine with a GPU."""
