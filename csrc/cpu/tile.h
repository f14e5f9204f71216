// Finds the rows of q, and those of a tile of K and V in any layout.
#pragma once

#include <algorithm>

#include "cpu/task.h"

namespace kernelcut::cpu {

KC_INLINE KeyRange intersect(KeyRange a, KeyRange b) {
  const int begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// The rows of one tile in K or in V.
struct TileRows {
  const TensorView* tensor;
  int dim, count;
  int64_t offsets[kTileKeys];  // of KV head 0

  RowList list(const Routines& routines, int kv_head, int skipped, int taken) const {
    return {head_data(routines, kv_head), offsets + skipped, taken, dim};
  }
  void read(const Routines& routines, int kv_head, float* to) const {
    routines.read_kv(list(routines, kv_head, 0, count), to);
  }
  Prefetcher prefetcher(const Routines& routines, int kv_head) const {
    return {head_data(routines, kv_head), offsets, count, dim, routines.kv_element_bytes};
  }

 private:
  const char* head_data(const Routines& routines, int kv_head) const {
    return static_cast<const char*>(tensor->data) +
           kv_head * tensor->head_stride * routines.kv_element_bytes;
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
inline void read_queries(const AttentionParams& p, const Routines& routines, const Task& task,
                         int first, int count, float* to) {
  int64_t offsets[kMaxTaskRows];
  for (int index = 0; index < count; ++index) {
    offsets[index] = row_offset(p.q, task.sequence, task_row(p, task, first + index));
  }
  routines.read_q({p.q.data, offsets, count, p.head_dim_qk}, to);
}

}  // namespace kernelcut::cpu
