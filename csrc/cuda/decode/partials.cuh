// The partial results of sequences that decode has split, and the kernel that combines them.
#pragma once

#include "cuda/common/partials.cuh"
#include "cuda/decode/schedule.cuh"

namespace kernelcut::cuda {

// For the sequence that a warp's range starts, and the one that it takes over.
template <int kDims>
struct WarpScratch {
  Partial<kDims> started, continued;
};

// The Partials of spread sequences follow the warps' own.
template <class Scratch>
KC_DEVICE auto* fixed_partials(Scratch* scratch, int warps) {
  return &scratch[warps].started;
}

// A sequence cut in n parts is taken over by n - 1 warps, which divide its output among them. So
// each reads about the same few values, however long the sequence.
template <class Config, class Schedule>
KC_DEVICE void combine_share(const KernelParams& p, const Schedule& schedule,
                             const Segment& segment,
                             const WarpScratch<Config::kHeadDimV>* scratch) {
  int own_part = schedule.ranges_holding(segment.tiles_before);
  int parts = own_part + 1 + schedule.ranges_holding(segment.tiles_after);
  // Counted in Partials. The first part is a `started`, and the others are `continued`.
  const auto* partials = &scratch[schedule.warp - own_part * schedule.warps_per_range()].started;
  int stride = 2 * schedule.warps_per_range(), later = 1;
  if (segment.is_spread()) {
    own_part = segment.part, parts = segment.parts;
    partials = fixed_partials(scratch, gridDim.x * Config::kWarps) + segment.first_slot;
    stride = segment.slot_stride, later = 0;
  }

  using Workers = DecodeWorkers<Config>;
  const MergeShare share = {segment.first_row, min(16, segment.group.rows(p) - segment.first_row),
                            parts, (own_part - 1) * Workers::kCombiners + Workers::combiner(),
                            (parts - 1) * Workers::kCombiners};
  merge_parts<Config>(p, segment.group, share, [&](int part, int) -> auto& {
    return partials[part * stride + (part ? later : 0)];
  });
}

// Has decode's grid and works out decode's schedule, on sm90 while decode is still running.
template <class Config, bool kFixedParts = false>
__global__ void __maxnreg__(64) combine_kernel(const __grid_constant__ KernelParams p,
                                               const WarpScratch<Config::kHeadDimV>* scratch) {
  release_next_kernel();
  clear_padding(p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  const DecodeSchedule<Config, kFixedParts> schedule(p);
  schedule.for_each_segment(p, [&](const Segment& segment) {
    const bool taken_over = segment.tiles_before > 0 && (segment.parts == 1 || segment.is_spread());
    if (taken_over && segment.first_row < segment.group.rows(p)) {
      combine_share<Config>(p, schedule, segment, scratch);
    }
  });
  // Whatever follows on the stream must find decode finished, even if nothing was split.
  if (schedule.warp == 0) wait_previous_kernel();
}

}  // namespace kernelcut::cuda
