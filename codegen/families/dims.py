"""Sizes that the declarations, the API and the kernels share."""

HEAD_DIM_STEP = 8

# A row of MLA's cache.
LATENT_DIMS, ROPE_DIMS = 512, 64
FEW_ROWS = 16  # of an MLA sequence, for which Hopper has a kernel of its own
