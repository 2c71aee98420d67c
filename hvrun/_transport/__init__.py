"""Moves arrays among a fixed set of ranks that all make the same calls in the same order."""
