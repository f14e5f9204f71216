"""Stage 1: what a library states about its kernels, and the checks of it."""
