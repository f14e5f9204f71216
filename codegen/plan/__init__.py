"""Stage 3: from points to kernels and units, with their costs and reports."""
