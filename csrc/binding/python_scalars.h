// Python numbers as arguments, with errors that name them.
#pragma once

#include <string>
#include <utility>

#include "binding/errors.h"
#include "binding/module.h"

namespace kernelcut {

inline std::string text_of(py::handle object) { return py::str(object); }

template <class Error = TypeError>
[[noreturn]] void reject_scalar(const char* name, const char* wanted, py::handle object) {
  PyErr_Clear();
  fail<Error>(name, " must be ", wanted, "; got ", text_of(py::repr(object)));
}

// Saturates, since every integer here is a count or a bound.
inline int64_t integer_of(const char* name, py::handle object) {
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred()) reject_scalar(name, "an integer", object);
  return value;
}

inline int64_t count_of(const char* name, py::handle object) {
  const int64_t value = integer_of(name, object);
  if (value < 0) reject_scalar<ValueError>(name, "at least 0", object);
  return value;
}

inline double number_of(const char* name, py::handle object) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred()) reject_scalar(name, "a number", object);
  return value;
}

// A string or a tuple here is a slip in positional arguments, and must not pass for true.
inline bool flag_of(const char* name, py::handle object) {
  const PyNumberMethods* number = Py_TYPE(object.ptr())->tp_as_number;
  const int truth = number && number->nb_bool ? number->nb_bool(object.ptr()) : -1;
  if (truth < 0) reject_scalar(name, "True or False", object);
  return truth;
}

inline bool is_base2(const char* name, py::handle base) {
  if (PyUnicode_Check(base.ptr())) {
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "e") == 0) return false;
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "2") == 0) return true;
  }
  reject_scalar<ValueError>(name, "'e' or '2'", base);
}

inline std::pair<int64_t, int64_t> pair_of(const char* name, py::handle object) {
  PyObject* items = object.ptr();
  if (!(PyTuple_Check(items) || PyList_Check(items)) || PySequence_Fast_GET_SIZE(items) != 2) {
    reject_scalar(name, "a tuple or list of two integers", object);
  }
  return {integer_of(name, object[py::int_(0)]), integer_of(name, object[py::int_(1)])};
}

}  // namespace kernelcut
