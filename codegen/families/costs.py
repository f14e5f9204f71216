"""What every build takes, as benchmarks/build_cost.py measures it."""

from ..cost import Cost

# pip, CMake, the binding and the table.
BASE = Cost(14, 425, 0.3)

# A backend's shared sources and runtime, and CMake's checks of its compiler.
BACKENDS = {
    "cpu": Cost(5.7, 130, 0.11),
    "cuda": Cost(2.5, 190, 0.63),
    "sycl": Cost(2.8, 160, 0.01),
}
