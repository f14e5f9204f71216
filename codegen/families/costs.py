"""What every build takes, as benchmarks/build_cost.py measures it."""

from .. import Cost

# pip, CMake, the binding and the table.
BASE = Cost(10, 300, 0.2)

# A backend's shared sources and runtime, and CMake's checks of its compiler.
BACKENDS = {
    "cpu": Cost(8.5, 130, 0.13),
    "cuda": Cost(2.5, 190, 0.63),
    "sycl": Cost(2.8, 160, 0.01),
}
