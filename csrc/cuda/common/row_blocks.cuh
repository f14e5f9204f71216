// A grid with one block for each run of kRows packed rows, sized without reading the lengths.
#pragma once

#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

template <int kRows>
class RowBlocks {
 public:
  static int64_t grid(const AttentionParams& p) {
    return int64_t{first_block(p.batch, p.total_q, p.group())} * p.kv_heads;
  }

  // Calls visit(group, first_row), unless this block has no rows.
  template <class Visit>
  KC_DEVICE static void visit_own(const KernelParams& p, Visit visit) {
    const int index = gridDim.x - 1 - blockIdx.x;  // late rows see the most keys, so they go first
    const int block = index / p.kv_heads;
    const HeadGroup group = {sequence_of_block(p, block), index % p.kv_heads};
    const Sequence& s = group.sequence;
    const int first_row = (block - first_block(s.index, s.q_start, p.by_group.value())) * kRows;
    if (!s.served_by(p) || first_row < 0 || first_row >= group.rows(p)) return;
    visit(group, first_row);
  }

 private:
  // Numbering row blocks from here leaves every sequence room for its own, with no prefix sum.
  KC_INLINE static int first_block(int sequence, int q_start, int group) {
    return int64_t{q_start} * group / kRows + sequence;
  }

  KC_DEVICE static Sequence sequence_of_block(const KernelParams& p, int block) {
    int low = 0;
    for (int count = p.batch; count > 1;) {
      const int stride = ceil_div(count, 32), probe = low + lane_index() * stride;
      const bool before = probe < low + count &&
                          first_block(probe, p.cu_seqlens_q[probe], p.by_group.value()) <= block;
      const int skipped = stride * max(0, __popc(__ballot_sync(kAllLanes, before)) - 1);
      low += skipped;
      count = min(stride, count - skipped);
    }
    return load_sequence(p, low);
  }
};

}  // namespace kernelcut::cuda
