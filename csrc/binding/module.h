// How a file adds its functions to kernelcut._C.
#pragma once

#include <vector>

#include "binding/errors.h"
#include "binding/python.h"

namespace kernelcut {

// A static one of these adds a function, which takes py::Handles and returns a py::Object.
class Export {
 public:
  template <auto kFunction>
  static Export of(const char* name) {
    const auto function = reinterpret_cast<void (*)()>(entry<kFunction>);
    all().push_back({name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr});
    return {};
  }

  static std::vector<PyMethodDef>& all();

 private:
  template <auto kFunction>
  static PyObject* entry(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    constexpr size_t kCount = arity(kFunction);
    try {
      if (count != kCount) fail<TypeError>("expected ", kCount, " arguments; got ", count);
      return apply(kFunction, arguments, std::make_index_sequence<kCount>()).release();
    } catch (const std::exception& error) {
      raise_in_python(error);
      return nullptr;
    }
  }

  template <class... Parameters>
  static constexpr size_t arity(py::Object (*)(Parameters...)) {
    return sizeof...(Parameters);
  }

  template <class Function, size_t... kAt>
  static py::Object apply(Function function, PyObject* const* arguments,
                          std::index_sequence<kAt...>) {
    return function(arguments[kAt]...);
  }

  static void raise_in_python(const std::exception& error);
};

}  // namespace kernelcut
