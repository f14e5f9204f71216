// How a block's producer finds its segments, and tells the consumers of each.
#pragma once

#include "common/padding.h"
#include "cuda/common/tile.cuh"
#include "cuda/mla/keys.cuh"
#include "cuda/mla/partials.cuh"

namespace kernelcut::mla {

// Calls visit(keys, reuse) for each segment of this block. One warp passes the block's scratch,
// where the combine kernel learns what was split.
template <bool kSparse, class Visit>
KC_DEVICE void for_each_own_segment(const Params& p, BlockScratch* scratch, Visit visit) {
  const Schedule<kSparse> schedule(p);
  const bool records = scratch && lane_index() == 0;
  if (records) scratch->columns = schedule.columns(), scratch->taken_over.parts = 0;
  schedule.for_each_assignment(p, [&](const Assignment& assignment) {
    if constexpr (kSparse) {
#pragma unroll 1
      for (int ahead = 0; ahead < 2; ++ahead) {
        prefetch_row_block(p, assignment.row_block + ahead * schedule.columns());
      }
    }
    const SegmentKeys<kSparse> keys = keys_of<kSparse>(p, assignment);
    if (keys.segment.group.sequence.q_len == 0) return;
    if (records && assignment.part > 0) scratch->taken_over = keys.segment;
    const bool one_job = keys.segment.group.rows(p) <= kRows * schedule.columns();
    visit(keys, one_job ? Reuse::kNone : Reuse::kLikely);
  });
}

// A consumer may still read a segment while the next queries of its stage arrive.
template <class Shared>
KC_DEVICE Segment& segment_at(const Shared& shared, typename Shared::Queries::At at) {
  return shared.control.segments[2 * at.stage + at.parity];
}

// The consumers see it once its queries have come.
template <class Shared>
KC_DEVICE void announce_segment(const Shared& shared, typename Shared::Queries::At at,
                                const Segment& segment) {
  shared.queries.wait_empty(at);
  if (threadIdx.x == 0) segment_at(shared, at) = segment;
}

template <class Shared>
KC_DEVICE void end_segments(const Shared& shared, typename Shared::Queries::At at) {
  announce_segment(shared, at, {});
  shared.queries.full(at).arrive();
  commit_copies();
  wait_copies<0>();  // a thread must outlive its copies
}

// For the last warpgroup, which is idle at first. The rare case stays out of the way of hot code.
KC_DEVICE void clear_any_padding(const Params& p) {
  const bool padded = p.cu_seqlens_q && (p.cu_seqlens_q[0] || p.cu_seqlens_q[p.batch] != p.total_q);
  if (__builtin_expect(!padded, 1)) return;
  clear_padding(p, blockIdx.x * 128 + threadIdx.x % 128, gridDim.x * 128);
}

// Calls visit(segment, tiles, at) for each segment that the producer announces.
template <class Shared, class Visit>
KC_DEVICE void for_each_segment(const Shared& shared, Visit visit) {
  for (typename Shared::Queries::At at;; at.advance()) {
    shared.queries.wait_full(at);
    const Segment& segment = segment_at(shared, at);
    const int tiles = uniform(segment.tiles);
    if (tiles == 0) return;
    visit(segment, tiles, at);
  }
}

}  // namespace kernelcut::mla
