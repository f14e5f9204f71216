// Python numbers as arguments, with errors that name them.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <utility>

#include "binding/errors.h"

namespace kernelcut {

template <class Error = TypeError>
[[noreturn]] void reject_scalar(const char* name, const char* wanted, pybind11::handle object) {
  PyErr_Clear();
  fail<Error>(name, " must be ", wanted, "; got ", std::string(pybind11::repr(object)));
}

// Saturates, since every integer here is a count or a bound.
inline int64_t integer_of(const char* name, pybind11::handle object) {
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred()) reject_scalar(name, "an integer", object);
  return value;
}

inline int64_t count_of(const char* name, pybind11::handle object) {
  const int64_t value = integer_of(name, object);
  if (value < 0) reject_scalar<ValueError>(name, "at least 0", object);
  return value;
}

inline double number_of(const char* name, pybind11::handle object) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred()) reject_scalar(name, "a number", object);
  return value;
}

// A string or a tuple here is a slip in positional arguments, and must not pass for true.
inline bool flag_of(const char* name, pybind11::handle object) {
  pybind11::detail::make_caster<bool> caster;
  if (!caster.load(object, true)) reject_scalar(name, "True or False", object);
  return static_cast<bool>(caster);
}

inline bool is_base2(const char* name, pybind11::handle base) {
  if (PyUnicode_Check(base.ptr())) {
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "e") == 0) return false;
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "2") == 0) return true;
  }
  reject_scalar<ValueError>(name, "'e' or '2'", base);
}

inline std::pair<int64_t, int64_t> pair_of(const char* name, pybind11::handle object) {
  PyObject* items = object.ptr();
  if (!(PyTuple_Check(items) || PyList_Check(items)) || PySequence_Fast_GET_SIZE(items) != 2) {
    reject_scalar(name, "a tuple or list of two integers", object);
  }
  const pybind11::sequence pair = pybind11::reinterpret_borrow<pybind11::sequence>(object);
  return {integer_of(name, pair[0]), integer_of(name, pair[1])};
}

}  // namespace kernelcut
