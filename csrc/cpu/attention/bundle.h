// The two products of a bundle: a few heads of one query, over the keys that it sees in a tile.
// They read K and V in place, so a decode unit compiles them for its own dtype.
#pragma once

#include "common/sequence.h"
#include "cpu/common/prefetcher.h"

namespace kernelcut::cpu {

// Key tiles start at multiples of their size, so a row's sums do not depend on its task's extent.
inline constexpr int kTileKeys = 64;

// Floats between buffered rows: whole vectors, and an odd number of cache lines, so that a column
// spreads over all the sets of the cache.
KC_INLINE int row_stride(int dim) { return (ceil_div(dim, 16) | 1) * 16; }

// `count` rows of `dim` elements. Row i starts at element offsets[i] of `data`.
struct RowList {
  const void* data;
  const int64_t* offsets;
  int count, dim;
};

struct BundleProducts {
  // dots[row * kTileKeys + key] = queries[row] . keys[key]
  void (*dots)(const float* queries, RowList keys, float* dots, Prefetcher&);
  // totals[row] = totals[row] * shrink[row] + weights[row] . values
  void (*values)(const float* weights, const float* shrink, RowList values, float* totals,
                 Prefetcher&);
};

inline constexpr int kMaxBundleRows = 4;

// For bundles of 1, 2 and 4 rows, at index rows / 2.
using BundleTable = BundleProducts[3];

}  // namespace kernelcut::cpu
