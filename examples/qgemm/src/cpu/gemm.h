// Each row of weights is unpacked once, for all the rows of a tile of the product.
#pragma once

#include <packed/weights.h>

#include <algorithm>

#include "problem.h"

namespace qgemm::on_cpu {

template <class Weight, int kGroup, int kRows, int kColumns, int kDepth>
void tile_at(const Problem& p, size_t top, size_t left) {
  const int rows = std::min<size_t>(kRows, p.m - top);
  const int columns = std::min<size_t>(kColumns, p.n - left);
  float sums[kRows][kColumns] = {};
  for (size_t start = 0; start < p.k; start += kDepth) {
    const int depth = std::min<size_t>(kDepth, p.k - start);
    const float* scales = p.scales + group_of(start, kGroup) * p.n + left;
    for (int d = 0; d < depth; ++d) {
      float weights[kColumns] = {};
      for (int j = 0; j < columns; ++j) {
        weights[j] = scales[j] * Weight::at(p.b, (start + d) * p.n + left + j);
      }
      for (int i = 0; i < rows; ++i) {
        const float a = p.a[(top + i) * p.k + start + d];
        for (int j = 0; j < kColumns; ++j) sums[i][j] += a * weights[j];
      }
    }
  }
  for (int i = 0; i < rows; ++i) std::copy_n(sums[i], columns, p.c + (top + i) * p.n + left);
}

template <class Weight, int kGroup, int kRows, int kColumns, int kDepth>
void gemm(const Problem& p) {
  for (size_t top = 0; top < p.m; top += kRows) {
    for (size_t left = 0; left < p.n; left += kColumns) {
      tile_at<Weight, kGroup, kRows, kColumns, kDepth>(p, top, left);
    }
  }
}

}  // namespace qgemm::on_cpu
