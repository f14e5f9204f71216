"""Stage 5: the backends and their compilers, and the build systems that run them."""
