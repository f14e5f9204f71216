// Finds the rows of q, and those of a tile of K and V in any layout.
#pragma once

#include <algorithm>

#include "common/latent.h"
#include "common/mask.h"
#include "common/nvfp4.h"
#include "common/sparse.h"
#include "cpu/attention/task.h"

namespace kernelcut::cpu {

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

// A tile's rows once they are widened to a buffer.
class WidenedRows {
 public:
  WidenedRows(const float* buffer, int dim) : buffer_(buffer), dim_(dim) {
    for (int index = 0; index < kTileKeys; ++index) offsets_[index] = index * row_stride(dim);
  }
  RowList list() const { return {buffer_, offsets_, kTileKeys, dim_}; }

 private:
  const float* buffer_;
  int dim_;
  int64_t offsets_[kTileKeys];
};

// Descales the FP8 dims of a row, which have been widened, and appends its rope.
template <int kAt = 0>
inline void finish_row(const AttentionParams& p, KeyPlace at, int kv_head, float* to) {
  constexpr RowLayout kLayout = layout_of(kRowFormats[kAt]);
  if constexpr (kAt + 1 < std::extent_v<decltype(kRowFormats)>) {
    if (p.rows != kRowFormats[kAt]) return finish_row<kAt + 1>(p, at, kv_head, to);
  }
  const StoredRow row = stored_row(p, kLayout, at, kv_head);
  for (int group = 0; group < kLayout.groups(); ++group) {
    const float descale = row.descale(kLayout, group);
    for (int d = 0; d < kLayout.group_dims; ++d) *to++ *= descale;
  }
  const auto* rope = reinterpret_cast<const BF16*>(row.start + kLayout.rope_at());
  for (int d = 0; d < kLayout.rope_dims; ++d) to[d] = to_float(rope[d]);
}

inline void widen_nvfp4(Nvfp4Row row, int dim, float* to) {
  static constexpr float kValues[] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
  for (int block = 0; block < dim / kNvfp4Block; ++block) {
    const float scale = to_float(row.scales[block]);
    for (int pair = 0; pair < kNvfp4Block / 2; ++pair, ++row.values) {
      *to++ = scale * kValues[row.values->bits & 15];
      *to++ = scale * kValues[row.values->bits >> 4];
    }
  }
}

struct Tile {
  KeyRange keys;
  TileRows k, v;

  // Moves to the task's keys from the first that `spans` cover, at `from` or later, to the end of
  // their tile: none, after the last.
  void locate(const AttentionParams& p, const Task& task, const KeySpans& spans, int from) {
    const int first = spans.next(from);
    keys = intersect(task.keys, {first, (first / kTileKeys + 1) * kTileKeys});
    k.tensor = &p.k, k.dim = p.head_dim_qk;
    v.tensor = &p.v, v.dim = p.head_dim_v;
    k.count = v.count = keys.end - keys.begin;
    if (p.indices.data) return locate_indexed(p, task.sequence.q_start, task.first_kv_head);
    const Sequence& s = task.sequence;
    for (int index = 0; index < k.count;) {
      const int key = keys.begin + index;
      const int page = p.block_table ? table_page(p, s, key / p.page_size) : own_page(p, s);
      int token = p.block_table ? key % p.page_size : s.k_start + key;
      for (; index < k.count && token < p.page_size; ++index, ++token) place(index, {page, token});
    }
  }

  // Widens the rows that scores are made from: with q_v, each is V's row and then K's.
  void read_scored(const AttentionParams& p, const Routines& routines, int kv_head,
                   float* to) const {
    if (p.rows != RowFormat::kPlain) return read_descaled(p, routines, kv_head, to);
    if (p.value_form != ValueForm::kScored) return read(p, routines, k, p.k_scales, kv_head, to);
    for (int index = 0; index < k.count; ++index, to += row_stride(p.score_dims())) {
      routines.read_kv(v.list(routines, kv_head, index, 1), to);
      routines.read_kv(k.list(routines, kv_head, index, 1), to + v.dim);
    }
  }

  void read_values(const AttentionParams& p, const Routines& routines, int kv_head,
                   float* to) const {
    read(p, routines, v, p.v_scales, kv_head, to);
  }

 private:
  __attribute__((noinline)) void read(const AttentionParams& p, const Routines& routines,
                                      const TileRows& rows, const TokenScalars& scales, int kv_head,
                                      float* to) const {
    if (!p.nvfp4) rows.read(routines, kv_head, to);
    if (!p.descales_rows()) return;
    for (int index = 0; index < rows.count; ++index, to += row_stride(rows.dim)) {
      const KeyPlace at = places_[index];
      if (p.nvfp4)
        widen_nvfp4({*rows.tensor, p.page_size * p.kv_heads, rows.dim, at.page, at.slot, kv_head},
                    rows.dim, to);
      if (!scales.of_page.data) continue;
      const float scale = scales.at(at.page, at.slot, kv_head);
      for (int d = 0; d < rows.dim; ++d) to[d] *= scale;
    }
  }

  void read_descaled(const AttentionParams& p, const Routines& routines, int kv_head,
                     float* to) const {
    for (int index = 0; index < v.count; ++index, to += row_stride(p.score_dims())) {
      routines.read_kv(v.list(routines, kv_head, index, 1), to);
      finish_row(p, places_[index], kv_head, to);
    }
  }

  void place(int index, KeyPlace at) {
    places_[index] = at;
    k.offsets[index] = at.page * k.tensor->page_stride + at.slot * k.tensor->token_stride;
    v.offsets[index] = at.page * v.tensor->page_stride + at.slot * v.tensor->token_stride;
  }

  // A tile only moves forward, so it goes on from the column at which it stopped.
  void locate_indexed(const AttentionParams& p, int token, int kv_head) {
    const Sequence owner = sequence_of_token(p, token);
    for (; named_ < keys.end && column_ < p.indices.count; ++column_) {
      const int index = key_index(p, token, kv_head, column_);
      if (!names_key(owner, index)) continue;
      if (const int row = named_ - keys.begin; row >= 0) {
        place(row, indexed_place(p, owner, index));
      }
      ++named_;
    }
  }

  int column_ = 0, named_ = 0;  // how many keys the columns before column_ name
  KeyPlace places_[kTileKeys];
};

// Widens one term of a row's query, times the descale of the keys that it meets.
inline void read_term(const Routines& routines, const TensorView& q, int dims,
                      const HeadScalars& key_descale, const Sequence& s, const Row& row,
                      float* to) {
  const int64_t offset = row_offset(q, row);
  routines.read_q({q.data, &offset, 1, dims}, to);
  const float descale = key_descale.at(s.index, row.kv_head, 1);
  for (int d = 0; d < dims; ++d) to[d] *= descale;
}

// Widens `count` of a task's rows of q, from row `first`, to match Tile::read_scored().
inline void read_queries(const AttentionParams& p, const Routines& routines, const Task& task,
                         int first, int count, float* to) {
  if (p.value_form == ValueForm::kScored) {
    for (int index = 0; index < count; ++index, to += row_stride(p.score_dims())) {
      const Row row = task_row(p, task, first + index);
      read_term(routines, p.q_v, p.head_dim_v, p.v_descale, task.sequence, row, to);
      read_term(routines, p.q, p.head_dim_qk, p.k_descale, task.sequence, row, to + p.head_dim_v);
    }
    return;
  }
  int64_t offsets[kMaxTaskRows];
  for (int index = 0; index < count; ++index) {
    offsets[index] = row_offset(p.q, task_row(p, task, first + index));
  }
  routines.read_q({p.q.data, offsets, count, p.head_dim_qk}, to);
}

}  // namespace kernelcut::cpu
