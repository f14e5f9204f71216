// One thread's piece of a call, and the memory in which it is computed.
#pragma once

#include "common/sequence.h"
#include "cpu/attention/attention.h"

namespace kernelcut::cpu {

// A task's rows start at a multiple of this, which is whole panels in every instruction set.
inline constexpr int kRowGranule = 48;
inline constexpr int kMaxTaskRows = 4 * kRowGranule;

// Whether a row's bits must follow from its own query and keys alone. Both kernels then add in one
// order: dim after dim, key after key in a tile, tile after tile in a segment, and then segments.
KC_INLINE bool is_invariant(const AttentionParams& p) { return p.num_splits == 1; }
inline constexpr int kSegmentKeys = 64 * kTileKeys;

// A row is one query of one query head. The rows of a KV head are numbered query by query, so
// that the heads that share its keys lie together.
struct Task {
  Sequence sequence;
  int first_kv_head, kv_heads;
  int64_t first_row;
  int rows;  // of each KV head
  KeyRange keys;
  const SharedRun* run = nullptr;  // if `sequence` stands for one

  int total_rows() const { return kv_heads * rows; }
};

struct Row {
  int query, head, kv_head, token;
};

KC_INLINE Row task_row(const AttentionParams& p, const Task& task, int index) {
  const int kv_head = task.first_kv_head + index / task.rows;
  const int64_t row = task.first_row + index % task.rows;
  const int query = row / p.group(), place = task.sequence.q_start + query;
  return {query, kv_head * p.group() + static_cast<int>(row % p.group()), kv_head,
          task.run ? p.plan.members[place].token : place};
}

// The element at which a row starts in q or out.
KC_INLINE int64_t row_offset(const TensorView& tensor, const Row& row) {
  return row.token * tensor.token_stride + row.head * tensor.head_stride;
}

// The softmax of a task's rows over its keys, not yet normalised.
struct Partial {
  float* values;  // [rows, row_stride(head_dim_v)]: the sum of exp(score - max) * v
  float* max;
  float* sum;  // of exp(score - max)

  // Room for the rows that fill up the last vector too.
  static size_t floats(const AttentionParams& p, int rows) {
    return padded(rows) * (row_stride(p.head_dim_v) + 2);
  }
  Partial(int rows, float* memory)
      : values(memory + 2 * padded(rows)), max(memory), sum(memory + padded(rows)) {}

  // Its rows from one on.
  Partial from(const AttentionParams& p, int64_t row) const {
    Partial rest = *this;
    rest.values += row * row_stride(p.head_dim_v), rest.max += row, rest.sum += row;
    return rest;
  }

 private:
  static size_t padded(int rows) { return ceil_div(rows, 16) * 16; }
};

// A worker's buffers. The narrow kernel has no use for `transposed`.
struct Workspace {
  float* queries;     // [kMaxTaskRows, row_stride(score_dims)]
  float* transposed;  // [kMaxTaskRows, row_stride(head_dim_v)]
  float* keys;        // [kTileKeys + kSlackKeys, row_stride(score_dims)]
  float* values;      // [kTileKeys, row_stride(head_dim_v)]

  // Products run over whole blocks of keys, and the scores of the excess are never used.
  static constexpr int kSlackKeys = 8;

  static size_t floats(const AttentionParams& p) {
    return (kMaxTaskRows + kTileKeys + kSlackKeys) * row_stride(p.score_dims()) +
           (kMaxTaskRows + kTileKeys) * row_stride(p.head_dim_v);
  }
  Workspace(const AttentionParams& p, float* memory)
      : queries(memory),
        transposed(queries + kMaxTaskRows * row_stride(p.score_dims())),
        keys(transposed + kMaxTaskRows * row_stride(p.head_dim_v)),
        values(keys + (kTileKeys + kSlackKeys) * row_stride(p.score_dims())) {}
};

// Whether a sequence goes to the wide kernel. Its batch-mates have no say in this, and the
// narrow kernel has no q_v.
bool is_wide(const AttentionParams&, const Routines&, const Sequence&);

void run_task(const AttentionParams&, const Routines&, const Task&, const Workspace&,
              const Partial& result);

}  // namespace kernelcut::cpu
