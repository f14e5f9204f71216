#include <nanobind/ndarray.h>

#include "rmsnorm_tables.h"

using namespace rmsnorm;
using Array = nanobind::ndarray<nanobind::c_contig>;

const char* run(bool gpu, int dtype, int fp8, int width, Array x, Array w, Array out,
                size_t stream) {
  if (w.dtype() != x.dtype() || w.size() != width || out.nbytes() != x.size() ||
      w.device_type() != x.device_type() || out.device_type() != x.device_type()) {
    throw nanobind::value_error("weight must be like a row of x, and out a byte for each of x");
  }
  const NormTable::Point point{NormTable::Dtype(dtype), NormTable::Fp8(fp8), width};
  const auto* kernel = NormTable::find(gpu ? Implementation::kCuda : Implementation::kCpu, point);
  if (kernel) kernel->launch({x.data(), w.data(), out.data(), x.size() / width, width, stream});
  return kernel ? kernel->name : nullptr;
}

NB_MODULE(_C, module) {
  const auto any = nanobind::arg();  // but writes to a converted copy of `out` would be lost
  module.def("run", run, any, any, any, any, any, any, nanobind::arg().noconvert(), any);
  module.def("manifest_json", manifest_json);
}
