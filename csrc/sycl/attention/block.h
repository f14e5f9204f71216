// Which rows a work-group serves. A row is one query of one head. The rows of a sequence that share
// a KV head are packed query by query, and cut into blocks that share their reads of K and V.
#pragma once

#include "common/sequence.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

// The dimensions of an attention grid.
enum GridAxis { kSplitAxis, kBlockAxis, kHeadAxis };

struct Row {
  int query, head;
};

template <class Config>
struct Block {
  static constexpr int kRows = Config::kSubGroups * Config::kSubGroupRows;

  Sequence sequence;
  int kv_head;
  int first_query, first_member;  // of row 0; the member is its head's place in the group
  int rows;                       // 0 if this work-group has nothing to do

  // The host knows no lengths, so each sequence gets room for a partial block.
  static sycl::nd_range<3> grid_for(const AttentionParams& p, int splits) {
    const size_t blocks = int64_t{p.total_q} * p.group() / kRows + p.batch;
    return grid(sycl::range<3>(splits, blocks, p.kv_heads), Config::kSubGroups);
  }

  KC_INLINE Block(const AttentionParams& p, const WorkItem& me) : kv_head(me.group(kHeadAxis)) {
    // Backwards, because a causal sequence's last blocks take longest.
    const int64_t index = me.groups(kBlockAxis) - 1 - me.group(kBlockAxis);
    int low = 0;
    for (int high = p.batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool reached = first_block(p, middle) <= index;
      low = reached ? middle : low;
      high = reached ? high : middle;
    }
    sequence = load_sequence(p, low);
    const int64_t first_row = (index - first_block(p, low)) * kRows;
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

  // The keys that any of the rows sees.
  KC_INLINE KeyRange keys(const AttentionParams& p) const {
    return sequence.visible(p, first_query, row(p, rows - 1).query);
  }

 private:
  KC_INLINE static int64_t first_block(const AttentionParams& p, int sequence) {
    return int64_t{clamp_to(p.cu_seqlens_q[sequence], 0, p.total_q)} * p.group() / kRows + sequence;
  }
};

}  // namespace kernelcut::xpu
