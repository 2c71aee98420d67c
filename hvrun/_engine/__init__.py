"""Horovod's semantics on NumPy arrays, written once for every framework."""
