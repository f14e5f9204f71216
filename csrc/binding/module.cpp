// kernelcut._C. Each op adds itself from its own file.
#include <pybind11/pybind11.h>

#include <cstring>
#include <string_view>

#include "binding/dispatch.h"

namespace py = pybind11;

namespace kernelcut {
namespace {

py::list last_kernels() {
  py::list names;
  for (const char* name : Trace::last().kernels) names.append(name);
  return names;
}

// The address of the kernel that a router has chosen for a point, which it gets as its bytes.
uintptr_t find_kernel(int family, int implementation, std::string_view bytes, const char* variant) {
  const void* kernel = nullptr;
  for_each_table([&](auto table) {
    using Table = decltype(table);
    typename Table::Point point;
    if (Table::kFamily != family || bytes.size() != sizeof(point)) return;
    std::memcpy(&point, bytes.data(), sizeof(point));
    kernel = Table::find(Implementation(implementation), point, variant);
  });
  if (!kernel) {
    throw std::runtime_error("the extension was built from other declarations: build it again");
  }
  return reinterpret_cast<uintptr_t>(kernel);
}

void translate_type_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace kernelcut

PYBIND11_MODULE(_C, module) {
  using namespace kernelcut;
  py::register_local_exception_translator(translate_type_error);
  for (Registration::Bind* bind : Registration::all()) bind(module);
  module.def("find_kernel", find_kernel);
  module.def("last_kernels", last_kernels);
  module.def("last_scratch_bytes", [] { return Trace::last().scratch_bytes; });
  module.def("manifest_json", manifest_json);
}
