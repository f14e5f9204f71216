// A borrowed view of one tensor argument, and the checks that every op makes on such views.
#pragma once

#include <dlpack.h>

#include <cstdint>
#include <iosfwd>

#include "binding/errors.h"

namespace kernelcut {

inline bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

inline bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

struct Tensor {
  const char* name = nullptr;
  void* object = nullptr;  // the Python tensor, or null for an argument that was left out
  DLTensor view{};

  explicit operator bool() const { return object != nullptr; }

  void* data() const { return static_cast<char*>(view.data) + view.byte_offset; }
  int dims() const { return view.ndim; }
  bool on_cpu() const { return view.device.device_type == kDLCPU; }

  // Dimensions count from the end when negative.
  int64_t size(int dim) const { return view.shape[dim < 0 ? dim + dims() : dim]; }

  // The stride of a dimension with one element is arbitrary in torch, and 0 here.
  int64_t stride(int dim) const {
    return size(dim) > 1 ? view.strides[dim < 0 ? dim + dims() : dim] : 0;
  }

  bool is_contiguous() const {
    int64_t step = 1;
    for (int dim = dims() - 1; dim >= 0; step *= size(dim--)) {
      if (view.strides[dim] != step) return false;
    }
    return true;
  }

  bool empty() const {
    for (int dim = 0; dim < dims(); ++dim) {
      if (size(dim) == 0) return true;
    }
    return false;
  }
};

// Prints a tensor's dtype, shape, strides and device. The caller holds the GIL.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

template <class Error = ValueError, class... Parts>
[[noreturn]] __attribute__((always_inline)) inline void reject(const Tensor& tensor,
                                                               const Parts&... wanted) {
  fail_with<Error>({tensor.name, " must ", wanted..., "; got ", tensor});
}

inline void require_given(const Tensor& tensor) {
  if (!tensor) fail<TypeError>(tensor.name, " must be a torch.Tensor; got None");
}

inline void require_same_device(const Tensor& tensor, const Tensor& leader) {
  if (!(tensor.view.device == leader.view.device)) {
    reject(tensor, "be on the device of ", leader.name, " (", leader, ")");
  }
}

inline void require_dense_rows(const Tensor& tensor) {
  if (tensor.size(-1) > 1 && tensor.stride(-1) != 1 && !tensor.empty()) {
    reject(tensor, "have a stride of 1 in its last dimension");
  }
}

}  // namespace kernelcut
