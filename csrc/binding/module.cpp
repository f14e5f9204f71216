// kernelcut._C. Each op adds itself from its own file.
#include <pybind11/pybind11.h>

#include "binding/dispatch.h"

namespace py = pybind11;

namespace kernelcut {
namespace {

py::list last_kernels() {
  py::list names;
  for (const char* name : Trace::last().kernels) names.append(name);
  return names;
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
  module.def("last_kernels", last_kernels);
  module.def("last_scratch_bytes", [] { return Trace::last().scratch_bytes; });
  module.def("manifest_json", manifest_json);
}
