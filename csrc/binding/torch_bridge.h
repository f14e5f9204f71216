// torch's tensors, through DLPack's C exchange API and no torch header.
#pragma once

#include <array>
#include <initializer_list>

#include "binding/python_scalars.h"
#include "binding/tensor.h"
#include "kernelcut_tables.h"

namespace kernelcut {

inline py::handle handle_of(const Tensor& tensor) { return static_cast<PyObject*>(tensor.object); }

// Every member needs the GIL.
class Torch {
 public:
  // Imports torch on first use.
  static const Torch& get();

  // Raises GradientError for a tensor that needs a gradient while grad mode is on.
  Tensor borrow(const char* name, py::handle object) const;
  Tensor borrow_optional(const char* name, py::handle object) const {
    return object.is_none() ? Tensor{name} : borrow(name, object);
  }

  // Whether its memory holds the opposites of its values, which DLPack does not say.
  bool is_negated(const Tensor& tensor) const;

  // Tells autograd, which refuses to use a tensor that has changed since it was saved.
  void mark_written(const Tensor& tensor) const;

  DType dtype_of(const Tensor& tensor) const;

  py::object new_empty(const Tensor& like, std::initializer_list<int64_t> shape, DType dtype) const;
  // For a dtype of torch's that no kernel is declared for.
  py::object new_empty(py::handle like, py::handle sizes, py::handle dtype) const;

  int threads() const;
  void* current_stream(DLDevice device) const;

 private:
  Torch();

  const DLPackExchangeAPI* api_;
  py::object tensor_type_, is_neg_, empty_like_, is_grad_enabled_, get_num_threads_,
      increment_version_;
  py::object requires_grad_name_, new_empty_name_, dtype_keyword_;
  std::array<py::object, kDTypeCount> torch_dtypes_;
  std::array<DLDataType, kDTypeCount> dlpack_dtypes_;
};

}  // namespace kernelcut
