// How a file adds its functions to kernelcut._C.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <vector>

namespace kernelcut {

namespace py = pybind11;

// A static one of these adds a function. pybind11 compiles a wrapper for each new signature, so
// ops take py::handles and return a py::object.
class Export {
 public:
  template <class Function>
  Export(const char* name, Function* function) {
    all().push_back([=](py::module_& module) { module.def(name, function); });
  }

  static std::vector<std::function<void(py::module_&)>>& all();
};

}  // namespace kernelcut
