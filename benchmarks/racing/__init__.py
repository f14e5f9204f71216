"""vLLM engines with seeded weights, for serving.py and invariance.py."""
