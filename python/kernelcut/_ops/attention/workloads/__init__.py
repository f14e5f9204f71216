"""The benchmarks of dense attention."""
