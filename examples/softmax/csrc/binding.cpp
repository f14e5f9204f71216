// The whole dispatch is require(). pybind11 turns its rule into ValueError, and its miss into
// RuntimeError.
#include <pybind11/pybind11.h>

#include "softmax_tables.h"

namespace softmax {
namespace {

// `arch` is a compute capability such as 86, or 0 for the CPU.
Implementation implementation_for(int arch) {
  if (arch == 0) return Implementation::kCpu;
  return arch < 80 ? Implementation::kSm75 : Implementation::kSm80;
}

void* address(uintptr_t number) { return reinterpret_cast<void*>(number); }

const char* forward(int arch, bool half, size_t rows, int width, bool log, bool causal, uintptr_t x,
                    uintptr_t y, uintptr_t stream) {
  using Table = ForwardTable;
  const auto dtype = half ? Table::Dtype::kFloat16 : Table::Dtype::kFloat32;
  const Table::Kernel& kernel =
      Table::require(implementation_for(arch), {Table::Op::kForward, dtype, width, log, causal});
  kernel.launch({address(x), nullptr, address(y), rows, width, causal, address(stream)});
  return kernel.name;
}

const char* backward(int arch, bool half, size_t rows, int width, bool log, uintptr_t y,
                     uintptr_t dy, uintptr_t dx, uintptr_t stream) {
  using Table = BackwardTable;
  const auto dtype = half ? Table::Dtype::kFloat16 : Table::Dtype::kFloat32;
  const Table::Kernel& kernel =
      Table::require(implementation_for(arch), {Table::Op::kBackward, dtype, width, log});
  kernel.launch({address(y), address(dy), address(dx), rows, width, false, address(stream)});
  return kernel.name;
}

}  // namespace
}  // namespace softmax

PYBIND11_MODULE(_C, module) {
  module.def("forward", softmax::forward);
  module.def("backward", softmax::backward);
  module.def("manifest_json", softmax::manifest_json);
}
