"""Attention over the keys that each token names."""
