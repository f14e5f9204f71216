// What every RMSNorm kernel takes.
#pragma once

#include <cstddef>

namespace rmsnorm {

enum class Fp8 { e4m3, e5m2 };

inline constexpr float kEpsilon = 1e-6f;

struct Params {
  const void* x;       // [rows, width]
  const void* weight;  // [width]
  void* out;           // [rows, width], a byte each
  size_t rows;
  int width;      // at most the kernel's own
  size_t stream;  // of the current CUDA device
};

}  // namespace rmsnorm
