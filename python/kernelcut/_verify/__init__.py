"""Proves that an install's kernels are reachable and right."""
