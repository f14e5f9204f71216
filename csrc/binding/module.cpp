// kernelcut._C. Each op adds itself from its own file.
#include "binding/module.h"

#include <cstring>

#include "binding/dispatch.h"
#include "binding/python_scalars.h"

namespace kernelcut {
namespace {

py::object last_kernels() {
  py::list names;
  for (const char* name : Trace::last().kernels) names.append(py::str(name));
  return std::move(names);
}

py::object last_scratch_bytes() { return py::int_(Trace::last().scratch_bytes); }

py::object manifest() { return py::str(manifest_json()); }

// The address of the kernel that a router has chosen for a point, which it gets as its bytes.
py::object find_kernel(py::handle family, py::handle implementation, py::handle point_bytes,
                       py::handle variant) {
  const std::string bytes = py::bytes(py::reinterpret_borrow<py::object>(point_bytes));
  const void* kernel = nullptr;
  for_each_table([&](auto table) {
    using Table = decltype(table);
    typename Table::Point point;
    if (Table::kFamily != integer_of("family", family) || bytes.size() != sizeof(point)) return;
    std::memcpy(&point, bytes.data(), sizeof(point));
    kernel = Table::find(Implementation(integer_of("implementation", implementation)), point,
                         text_of(variant).c_str());
  });
  if (!kernel) {
    throw std::runtime_error("the extension was built from other declarations: build it again");
  }
  return py::int_(reinterpret_cast<uintptr_t>(kernel));
}

const Export exports[] = {
    {"find_kernel", find_kernel},
    {"last_kernels", last_kernels},
    {"last_scratch_bytes", last_scratch_bytes},
    {"manifest_json", manifest},
};

}  // namespace

std::vector<std::function<void(py::module_&)>>& Export::all() {
  static std::vector<std::function<void(py::module_&)>> definitions;
  return definitions;
}

}  // namespace kernelcut

PYBIND11_MODULE(_C, module) {
  for (const auto& define : kernelcut::Export::all()) define(module);
}
