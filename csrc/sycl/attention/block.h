// Which rows a work-group serves. A row is one query of one head. The rows of a sequence that share
// a KV head are packed query by query, and cut into blocks that share their reads of K and V.
#pragma once

#include "common/mask.h"
#include "common/padding.h"
#include "common/sparse.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

// The dimensions of an attention grid.
enum GridAxis { kSplitAxis, kBlockAxis, kHeadAxis };

struct Row {
  int query, head;
};

// In a sparse call each token is a sequence, whose keys are the columns of its indices.
template <int kBlockRows, bool kSparse = false>
struct Block {
  static constexpr int kRows = kBlockRows;
  static constexpr bool kIsSparse = kSparse;

  Sequence sequence;
  int kv_head;
  int first_query, first_member;  // of row 0; the member is its head's place in the group
  int rows;                       // 0 if this work-group has nothing to do

  // For each KV head. The host knows no lengths, so each sequence gets room for a partial block.
  static int64_t count(const AttentionParams& p) {
    if (kSparse) return int64_t{p.total_q} * ceil_div(p.group(), kRows);
    return int64_t{p.total_q} * p.group() / kRows + p.batch;
  }

  // About how many of them have rows that this launch serves.
  static int64_t busy_count(const AttentionParams& p) {
    if (kSparse) return count(p);
    const int64_t queries = std::min<int64_t>(p.total_q, int64_t{p.batch} * p.max_queries);
    return std::max<int64_t>(p.batch, queries * p.group() / kRows);
  }

  KC_INLINE Block(const AttentionParams& p, const WorkItem& me) : kv_head(me.group(kHeadAxis)) {
    // Backwards, because a causal sequence's last blocks take longest.
    const int64_t index = me.groups(kBlockAxis) - 1 - me.group(kBlockAxis);
    const int64_t first_row = find_sequence(p, index) * kRows;
    const int64_t left = int64_t{sequence.q_len} * p.group() - first_row;
    rows = first_row < 0 || left < 0 || !sequence.served_by(p) ? 0 : left < kRows ? left : kRows;
    first_query = first_row / p.group();
    first_member = first_row % p.group();
  }

  // Rows past the end stand in for the last one.
  KC_INLINE Row row(const AttentionParams& p, int index) const {
    const int member = first_member + (index < rows ? index : rows - 1);
    return {first_query + member / p.group(), kv_head * p.group() + member % p.group()};
  }

  KC_INLINE int token(Row row) const { return sequence.q_start + row.query; }

  // Covers the keys that any of the rows sees.
  KC_INLINE KeySpans keys(const AttentionParams& p) const {
    return {p, sequence, first_query, row(p, rows - 1).query};
  }

 private:
  // Returns the block's place in its sequence.
  KC_INLINE int64_t find_sequence(const AttentionParams& p, int64_t index) {
    if constexpr (kSparse) {
      const int per_token = ceil_div(p.group(), kRows);
      sequence = token_as_sequence(p, index / per_token);
      return index % per_token;
    }
    int low = 0;
    for (int high = p.batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool reached = first_block(p, middle) <= index;
      low = reached ? middle : low;
      high = reached ? high : middle;
    }
    sequence = load_sequence(p, low);
    return index - first_block(p, low);
  }

  KC_INLINE static int64_t first_block(const AttentionParams& p, int sequence) {
    return int64_t{clamp_to(p.cu_seqlens_q[sequence], 0, p.total_q)} * p.group() / kRows + sequence;
  }
};

// Every work-item of an attention grid calls this, and those of its first blocks share the work.
KC_INLINE void clear_padding(const AttentionParams& p, const WorkItem& me) {
  const int items = me.items();
  const int blocks = sycl::min(me.groups(kBlockAxis), int64_t{1024});
  if (me.group(kSplitAxis) || me.group(kHeadAxis) || me.group(kBlockAxis) >= blocks) return;
  clear_padding(p, me.group(kBlockAxis) * items + me.index(), blocks * items);
}

}  // namespace kernelcut::xpu
