"""The benchmarks of latent attention, sparse and dense."""
