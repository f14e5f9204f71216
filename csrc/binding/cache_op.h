// Runs an op of the cache family.
#pragma once

#include "binding/dispatch.h"

namespace kernelcut {

inline py::object run_cache_op(py::handle router, const Tensor& leader, CacheParams op,
                               bool has_work) {
  const auto* kernel = route<CacheTable>(router, leader, {CacheTable::Op::kCache});
  if (!kernel) return use_reference();
  {
    Launches launches(leader);
    if (has_work) launches.run(*kernel, op);
  }
  return py::none();
}

}  // namespace kernelcut
