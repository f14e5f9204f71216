// Finds a tile's K and V rows in any layout, widens them, and fetches them ahead of their use.
#pragma once

#include <algorithm>

#include "cpu/task.h"

namespace kernelcut::cpu {

KC_INLINE KeyRange intersect(KeyRange a, KeyRange b) {
  const int begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Asks for rows a few at a time from inside the arithmetic, so that memory is never idle.
class Prefetcher {
 public:
  Prefetcher(const char* data, const int64_t* rows, int count, int dim, int element_bytes)
      : data_(data),
        row_(rows),
        end_(rows + count),
        element_bytes_(element_bytes),
        row_bytes_(dim * element_bytes) {}

  KC_INLINE void fetch(int count) {
    for (; count > 0 && row_ != end_; --count) {
      const char* start = data_ + *row_++ * element_bytes_;
      for (int byte = 0; byte < row_bytes_; byte += 64) __builtin_prefetch(start + byte, 0, 2);
      __builtin_prefetch(start + row_bytes_ - 1, 0, 2);
    }
  }

 private:
  const char* data_;
  const int64_t *row_, *end_;
  int element_bytes_, row_bytes_;
};

// The rows of one tile in K or in V.
struct TileRows {
  const TensorView* tensor;
  int dim, count;
  int64_t offsets[kTileKeys];  // of KV head 0

  void read(const Conversions& c, int kv_head, float* to) const {
    c.read_kv(head_data(c, kv_head), offsets, count, dim, to, row_stride(dim));
  }
  Prefetcher prefetcher(const Conversions& c, int kv_head) const {
    return {head_data(c, kv_head), offsets, count, dim, c.kv_element_bytes};
  }

 private:
  const char* head_data(const Conversions& c, int kv_head) const {
    return static_cast<const char*>(tensor->data) +
           kv_head * tensor->head_stride * c.kv_element_bytes;
  }
};

struct Tile {
  KeyRange keys;
  TileRows k, v;

  // Moves to the task's keys from `first` to the end of their tile: none, after the last.
  void locate(const AttentionParams& p, const Task& task, int first) {
    keys = intersect(task.keys, {first, (first / kTileKeys + 1) * kTileKeys});
    k.tensor = &p.k, k.dim = p.head_dim_qk;
    v.tensor = &p.v, v.dim = p.head_dim_v;
    k.count = v.count = keys.end - keys.begin;
    const Sequence& s = task.sequence;
    for (int index = 0; index < k.count;) {
      const int key = keys.begin + index;
      const int page = p.block_table ? table_page(p, s, key / p.page_size) : own_page(p, s);
      int token = p.block_table ? key % p.page_size : s.k_start + key;
      for (; index < k.count && token < p.page_size; ++index, ++token) {
        k.offsets[index] = page * p.k.page_stride + token * p.k.token_stride;
        v.offsets[index] = page * p.v.page_stride + token * p.v.token_stride;
      }
    }
  }
};

// Widens `count` of a task's rows of q, from row `first`.
inline void read_queries(const AttentionParams& p, const Conversions& conversions, const Task& task,
                         int first, int count, float* to) {
  int64_t offsets[kMaxTaskRows];
  for (int index = 0; index < count; ++index) {
    offsets[index] = row_offset(p.q, task.sequence, task_row(p, task, first + index));
  }
  conversions.read_q(p.q.data, offsets, count, p.head_dim_qk, to, row_stride(p.head_dim_qk));
}

// Widens a tile's keys. Stale memory after them could hold subnormals, which are slow to multiply.
inline void read_keys(const Conversions& conversions, const Tile& tile, int kv_head, float* to) {
  tile.k.read(conversions, kv_head, to);
  const int stride = row_stride(tile.k.dim);
  if (tile.k.count < kTileKeys) {
    std::fill_n(to + tile.k.count * stride, Workspace::kSlackKeys * stride, 0.0f);
  }
}

}  // namespace kernelcut::cpu
