// Each row of weights is unpacked once, for all the rows of a tile of the product.
#pragma once

#include <packed/weights.h>

#include <algorithm>
#include <type_traits>

#include "problem.h"

namespace qgemm::on_cpu {

template <class Weight, int kGroup, int kRows, int kColumns, int kDepth, class Count>
void tile_at(const Problem& p, size_t top, size_t left, Count columns) {
  const int rows = std::min<size_t>(kRows, p.m - top);
  float sums[kRows][kColumns];
  for (int i = 0; i < rows; ++i) std::fill_n(sums[i], int{columns}, 0.0f);
  for (size_t start = 0; start < p.k; start += kDepth) {
    const int depth = std::min<size_t>(kDepth, p.k - start);
    const float* scales = p.scales + group_of(start, kGroup) * p.n + left;
    for (int d = 0; d < depth; ++d) {
      float weights[kColumns];
      for (int j = 0; j < columns; ++j) {
        weights[j] = scales[j] * Weight::at(p.b, (start + d) * p.n + left + j);
      }
      for (int i = 0; i < rows; ++i) {
        const float a = p.a[(top + i) * p.k + start + d];
        for (int j = 0; j < columns; ++j) sums[i][j] += a * weights[j];
      }
    }
  }
  for (int i = 0; i < rows; ++i) std::copy_n(sums[i], int{columns}, p.c + (top + i) * p.n + left);
}

template <class Weight, int kGroup, int kRows, int kColumns, int kDepth>
void gemm(const Problem& p) {
  for (size_t top = 0; top < p.m; top += kRows) {
    // A whole tile's width is a constant. The last tile does no work past the edge.
    size_t left = 0;
    for (; left + kColumns <= p.n; left += kColumns) {
      tile_at<Weight, kGroup, kRows, kColumns, kDepth>(p, top, left,
                                                       std::integral_constant<int, kColumns>{});
    }
    if (left < p.n) {
      tile_at<Weight, kGroup, kRows, kColumns, kDepth>(p, top, left, int(p.n % kColumns));
    }
  }
}

}  // namespace qgemm::on_cpu
