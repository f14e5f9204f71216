"""A folder for each op, with its API, reference, verify calls and workloads."""

# Threads that enter `families` through different modules of it would deadlock in their imports.
import kernelcut.codegen.families  # noqa: F401
