// One thread takes every row.
#pragma once

#include "params.h"

#define SOFTMAX_DEVICE

namespace softmax {

using Half = _Float16;

struct Alone {
  static constexpr int kSize = 1;
  int rank() const { return 0; }
  float max(float value) const { return value; }
  float sum(float value) const { return value; }
};

template <class Row, int kWidth>
void launch(const Params& p) {
  float kept[kWidth];
  for (size_t row = 0; row < p.rows; ++row) Row::run(p, row, kept, Alone{});
}

}  // namespace softmax
