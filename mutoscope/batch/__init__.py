"""Prompt files, and runs of them that resume."""
