// Where SYCL kernels run, and how their failures come back.
#pragma once

#include <functional>

// Half the compile time of <sycl/sycl.hpp>.
#include <sycl/detail/core.hpp>

#include "common/launch.h"

namespace kernelcut::xpu {

// Calls `submit` with an in-order queue. For XPU tensors that is the framework's, and nothing is
// waited for. For CPU tensors it is one on the CPU device, and the kernels have ended on return.
// SYCL's errors, asynchronous ones included, are thrown as std::runtime_error.
void with_queue(const LaunchContext& context, const std::function<void(sycl::queue&)>& submit);

// The sub-groups that keep the queue's device busy.
int busy_sub_groups(const sycl::queue& queue);

struct MatrixEngine {
  int lanes;  // the sub-group size of its product
  bool emulated;
};

// The CPU device emulates one of 16 lanes, or of KERNELCUT_EMULATED_LANES=8. Throws for a GPU that
// has none.
MatrixEngine matrix_engine(const sycl::queue& queue);

}  // namespace kernelcut::xpu
