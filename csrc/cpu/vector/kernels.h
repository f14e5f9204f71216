// The fp32 kernels, in the order in which they depend on each other.

// clang-format off
#include "cpu/vector/simd.h"
#include "cpu/vector/lanes.h"
#include "cpu/vector/softmax.h"
#include "cpu/vector/wide.h"
#include "cpu/vector/narrow.h"
// clang-format on
