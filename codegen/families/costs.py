"""What every build takes, as measured with g++ 12 and nvcc 13.0 on x86-64 with a cold cache."""

from ..cost import Cost

# pip, CMake, the binding and the table.
BASE = Cost(23, 380, 0.3)

# A backend's shared sources and runtime, and CMake's checks of its compiler.
BACKENDS = {
    "cpu": Cost(6, 130, 0.11),
    "cuda": Cost(6, 190, 0.63),
    "sycl": Cost(2.8, 160, 0.01),
}
