// What every kernel takes. Each array is [rows, width].
#pragma once

#include <cstddef>

namespace softmax {

struct Params {
  const void* input;     // x going forward, and y going backward
  const void* gradient;  // of y
  void* output;
  size_t rows;
  int width;    // at most the kernel's own
  bool causal;  // the rows are the last ones of a square, and each sees up to its diagonal
  void* stream;
};

}  // namespace softmax
