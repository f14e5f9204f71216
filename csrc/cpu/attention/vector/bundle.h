// The products of cpu/attention/bundle.h, with lanes along the head dim.

#include "cpu/common/vector/lanes.h"

template <int Rows, bool Tail, class T>
KC_INLINE void add_dots(Floats (&sums)[kLanes], const float* queries, int64_t stride,
                        const T* const (&keys)[kLanes / Rows], int64_t d) {
  KC_UNROLL
  for (int k = 0; k < kLanes / Rows; ++k) {
    const Floats key = Tail ? widen_tail(keys[k] + d) : widen(keys[k] + d);
    KC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row * (kLanes / Rows) + k] += key * load(queries + row * stride + d);
    }
  }
}

template <class T, int Rows>
void bundle_dots(const float* queries, RowList keys, float* dots, Prefetcher& prefetcher) {
  constexpr int kKeys = kLanes / Rows;
  const int stride = row_stride(keys.dim);
  for (int first = 0; first < keys.count; first += kKeys) {
    const T* rows[kKeys];
    KC_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      const int key = first + k < keys.count ? first + k : first;
      rows[k] = static_cast<const T*>(keys.data) + keys.offsets[key];
    }
    KC_PRAGMA(GCC unroll 1)
    for (int k = 0; k < kKeys; ++k) prefetcher.fetch_row();
    Floats sums[kLanes] = {};
    int64_t d = 0;
    for (; d + kLanes <= keys.dim; d += kLanes)
      add_dots<Rows, false>(sums, queries, stride, rows, d);
    if constexpr (kTailElements > 0) {
      if (d < keys.dim) add_dots<Rows, true>(sums, queries, stride, rows, d);
    }
    float totals[kLanes];
    store(totals, sum_each(sums));
    KC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      memcpy(dots + row * kTileKeys + first, totals + row * kKeys, kKeys * sizeof(float));
    }
  }
}

// Sums the Vectors vectors of dims that start at `d`.
template <class T, int Rows, int Vectors>
KC_INLINE void add_strip(const float* weights, const float* shrink, RowList values, int d,
                         float* totals, Prefetcher& prefetcher) {
  const bool tail = kTailElements && Vectors == 1 && d + kLanes > values.dim;
  // Each strip asks for its share of a tile's rows.
  const int keys_per_fetch = values.dim > Vectors * kLanes ? values.dim / (Vectors * kLanes) : 1;
  Floats sums[Rows][Vectors] = {};
  for (int key = 0, next_fetch = 0; key < values.count; ++key) {
    if (key == next_fetch) {
      prefetcher.fetch_row();
      next_fetch += keys_per_fetch;
    }
    const T* from = static_cast<const T*>(values.data) + d + values.offsets[key];
    KC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats value = tail ? widen_tail(from) : widen(from + v * kLanes);
      KC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[row][v] = add_product(sums[row][v], splat(weights[row * kTileKeys + key]), value);
      }
    }
  }
  KC_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* total = totals + row * row_stride(values.dim) + d + v * kLanes;
      store(total, load(total) * shrink[row] + sums[row][v]);
    }
  }
}

template <class T, int Rows>
void bundle_values(const float* weights, const float* shrink, RowList values, float* totals,
                   Prefetcher& prefetcher) {
  constexpr int kVectors = Rows == 4 && kLanes < 16 ? 2 : 4;
  int d = 0;
  for (; d + kVectors * kLanes <= values.dim; d += kVectors * kLanes) {
    add_strip<T, Rows, kVectors>(weights, shrink, values, d, totals, prefetcher);
  }
  if constexpr (kVectors * kLanes > 8) {
    for (; d < values.dim; d += kLanes) {
      add_strip<T, Rows, 1>(weights, shrink, values, d, totals, prefetcher);
    }
  }
}

template <class T>
inline constexpr BundleTable kBundles = {{bundle_dots<T, 1>, bundle_values<T, 1>},
                                         {bundle_dots<T, 2>, bundle_values<T, 2>},
                                         {bundle_dots<T, 4>, bundle_values<T, 4>}};
