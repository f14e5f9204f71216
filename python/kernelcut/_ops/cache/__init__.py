"""Writes to a paged cache."""
