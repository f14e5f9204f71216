"""Kernels that are compiled after the install, each into a library of its own in a user's cache."""
