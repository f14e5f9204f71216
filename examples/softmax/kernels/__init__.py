"""Installed as softmax.kernels, so that kernels can be added to an install."""
