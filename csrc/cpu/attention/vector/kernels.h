// The fp32 kernels, in the order in which they depend on each other.

// clang-format off
#include "cpu/common/vector/simd.h"
#include "cpu/common/vector/lanes.h"
#include "cpu/attention/vector/softmax.h"
#include "cpu/attention/vector/wide.h"
#include "cpu/attention/vector/narrow.h"
// clang-format on
