"""Starts the ranks of a job, watches them, and brings back their output and result."""
