"""Combines attention over disjoint sets of keys into attention over all of them."""
