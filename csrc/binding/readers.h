// How each kind of argument in codegen/families/arguments.py is read. An argument that a call
// leaves out reads as its kind's default.
#pragma once

#include <array>
#include <optional>

#include "binding/python_scalars.h"
#include "binding/torch_bridge.h"

namespace kernelcut {

struct Window {
  int64_t left = -1, right = -1;
};

// Engines hand over FP8 caches as bytes, which stand for quantised values too.
inline bool is_quantised(const Tensor& tensor) { return tensor.view.dtype.bits == 8; }

namespace read {

struct Name {
  Name(const char* name) : text(name), interned(PyUnicode_InternFromString(name)) {}

  const char* text;
  PyObject* interned;
};

struct Given {
  const char* name;
  py::handle value;  // null if it is left out
  py::handle dict;   // that holds it

  bool is_none() const { return !value || value.is_none(); }
};

// Keys are literals of Python source, and so interned. In the list's order, each is found at once.
template <size_t kCount>
std::array<Given, kCount> by_name(py::handle dict, const Name (&names)[kCount]) {
  std::array<Given, kCount> given;
  for (size_t i = 0; i < kCount; ++i) given[i] = {names[i].text, {}, dict};
  PyObject *key, *value;
  size_t at = 0;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value);) {
    for (size_t tried = 1; names[at].interned != key; ++tried, at = (at + 1) % kCount) {
      if (tried == kCount) fail<TypeError>("unknown argument ", text_of(key));
    }
    given[at].value = value;
  }
  return given;
}

inline Tensor as_stored(Given given) {
  return Torch::get().borrow(given.name, given.value ? given.value : py::handle(Py_None));
}

inline Tensor tensor(Given given) {
  const Tensor stored = as_stored(given);
  if (!Torch::get().is_negated(stored)) return stored;
  const py::object resolved = given.value.attr("resolve_neg")();
  given.dict[given.name] = resolved;  // which keeps it alive
  return Torch::get().borrow(given.name, resolved);
}

inline Tensor optional_tensor(Given given) {
  return given.is_none() ? Tensor{given.name} : tensor(given);
}

inline Tensor written(Given given) {
  const Tensor result = as_stored(given);
  Torch::get().mark_written(result);
  return result;
}

inline Tensor optional_written(Given given) {
  return given.is_none() ? Tensor{given.name} : written(given);
}

inline bool flag(Given given) { return given.value && flag_of(given.name, given.value); }

inline int64_t integer(Given given) {
  return given.value ? integer_of(given.name, given.value) : 0;
}

inline int64_t count(Given given) { return given.value ? count_of(given.name, given.value) : 0; }

inline std::optional<int64_t> optional_count(Given given) {
  return given.is_none() ? std::nullopt : std::optional(count(given));
}

inline std::optional<double> optional_number(Given given) {
  return given.is_none() ? std::nullopt : std::optional(number_of(given.name, given.value));
}

inline Window window(Given given) {
  if (given.is_none()) return {};
  const auto [left, right] = pair_of(given.name, given.value);
  return {left, right};
}

inline bool is_base2(Given given) {
  return given.value && kernelcut::is_base2(given.name, given.value);
}

}  // namespace read
}  // namespace kernelcut
