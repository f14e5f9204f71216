#include <nanobind/ndarray.h>

#include "rmsnorm_tables.h"

namespace rmsnorm {
namespace {

using Array = nanobind::ndarray<nanobind::c_contig>;

void check_arrays(const Array& x, const Array& weight, const Array& out, size_t width) {
  const bool on_one_device =
      weight.device_type() == x.device_type() && out.device_type() == x.device_type();
  const bool weight_fits = weight.dtype() == x.dtype() && weight.size() == width;
  if (!on_one_device || !weight_fits || out.nbytes() != x.size()) {
    throw nanobind::value_error("weight must be like a row of x, and out a byte for each of x");
  }
}

// `dtype`, `fp8` and `width` are a point, as Family.encode gives it. Returns the name of the kernel
// that ran, or null if none is built.
const char* run(bool on_gpu, int dtype, int fp8, int width, Array x, Array weight, Array out,
                size_t stream) {
  check_arrays(x, weight, out, width);
  const Implementation implementation = on_gpu ? Implementation::kCuda : Implementation::kCpu;
  const NormTable::Point point{NormTable::Dtype(dtype), NormTable::Fp8(fp8), width};
  const NormTable::Kernel* kernel = NormTable::find(implementation, point);
  if (!kernel) return nullptr;

  const size_t rows = x.size() / width;
  kernel->launch({x.data(), weight.data(), out.data(), rows, width, stream});
  return kernel->name;
}

}  // namespace
}  // namespace rmsnorm

NB_MODULE(_C, module) {
  using namespace nanobind::literals;
  // Writes to a converted copy of `out` would be lost.
  module.def("run", rmsnorm::run, "on_gpu"_a, "dtype"_a, "fp8"_a, "width"_a, "x"_a, "weight"_a,
             "out"_a.noconvert(), "stream"_a);
  module.def("manifest_json", rmsnorm::manifest_json);
}
