"""What every op shares at run time: routing, devices, switches, recording and the manifest."""

# Threads that enter `families` through different modules of it would deadlock in their imports.
import kernelcut.codegen.families  # noqa: F401
