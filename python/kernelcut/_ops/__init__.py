"""A folder for each op, with its API, reference, verify calls and workloads."""
