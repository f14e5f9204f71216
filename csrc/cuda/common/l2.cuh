// What a kernel that starts from a cold L2, and reads its keys once, can do about it.
#pragma once

#include "cuda/common/params.cuh"

namespace kernelcut::cuda {

// Keys that are read once stream quickest if L2 gives them up first. But the lines that the kernel
// before has left dirty then trickle out all through a long call, and each stalls the reads. So
// such a call starts with plain loads that push them out at once: this many of `bytes` in each
// block.
KC_DEVICE int purging_loads(const KernelParams& p, int bytes) {
  constexpr float kPurges = 1.92f;  // of all of L2, since age alone does not evict a line
  return kPurges / bytes * p.l2_bytes * reciprocal_fast(gridDim.x);
}

// The lengths say where to look in the block table, so the two would miss L2 one after the other.
// This reads no data, so it may come before wait_previous_kernel().
KC_DEVICE void prefetch_metadata(const AttentionParams& p) {
  const int sequence = blockIdx.x, slot = 32 * threadIdx.x;
  if (sequence >= p.batch) return;
  if (p.block_table && slot < p.table_width)
    prefetch_to_l2(p.block_table + sequence * p.table_stride + slot);
  if (threadIdx.x > 0) return;
  prefetch_to_l2(p.cu_seqlens_q + sequence);
  prefetch_to_l2((p.cu_seqlens_k ? p.cu_seqlens_k : p.seqused_k) + sequence);
}

}  // namespace kernelcut::cuda
