// Decode for wide heads, and sparse attention. Both use the schedule and the combine kernel of
// cuda/decode/, with a block where those have a warp.
#pragma once

#include "common/padding.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/partials.cuh"
#include "cuda/wide/block.cuh"

namespace kernelcut::wide {

// What the schedule sees: one worker in each block, and the GPU to itself.
template <class Config>
struct Scheduled : Config {
  static constexpr int kWarps = 1, kSharesGpu = false;
};

}  // namespace kernelcut::wide

namespace kernelcut::cuda {

template <class Config>
struct DecodeWorkers<wide::Scheduled<Config>> {
  KC_DEVICE static int index() { return blockIdx.x; }

  static constexpr int kCombiners = 8;
  KC_DEVICE static int combiner() { return warp_index(); }

  KC_DEVICE static int sequences(const KernelParams& p) {
    return Config::kSparse ? p.total_q : p.batch;
  }
  KC_DEVICE static Sequence sequence(const KernelParams& p, int i) {
    return Config::kSparse ? token_as_sequence(p, i) : load_sequence(p, i);
  }
};

}  // namespace kernelcut::cuda

namespace kernelcut::wide {

using Scratch = WarpScratch<kMainDims>;

template <class Config>
KC_DEVICE void attend_segment(const Params& p, const Segment& segment, Scratch* scratch) {
  static_assert(Block<Config>::kRows == 16, "the schedule gives a worker 16 rows");
  constexpr int kKeys = Config::kBlockKeys;
  const HeadGroup& group = segment.group;
  const int first_key = segment.first_tile * kKeys;
  const KeyRange used = group.used_keys<Config>(p);
  const KeyRange keys = {max(used.begin, first_key),
                         min(used.end, first_key + segment.tiles * kKeys)};
  const auto finish = [&](int first_row, const auto& output, auto& softmax) {
    if (segment.tiles_before == 0 && segment.tiles_after == 0) {
      store_output<Slice<Config>>(p, group, first_row, output, softmax);
    } else {
      Scratch& own = scratch[blockIdx.x];
      store_partial<Slice<Config>>(p, group, first_row, keys, output, softmax,
                                   segment.tiles_before ? own.continued : own.started);
    }
  };
  Block<Config>::attend(p, group, segment.first_row, keys, first_key, segment.tiles, finish);
  __syncthreads();  // the next segment refills the ring
}

template <class Config>
__global__ void __launch_bounds__(Block<Config>::kThreads, 1)
    decode_kernel(const __grid_constant__ Params p, Scratch* scratch) {
  wait_previous_kernel();
  release_next_kernel();
  DecodeSchedule<Scheduled<Config>>(p).for_each_segment(
      p, [&](const Segment& segment) { attend_segment<Config>(p, segment, scratch); });
  clear_padding(p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

template <class Config>
void decode(const AttentionParams& call, LaunchContext& context);

template <class Config, int kAt = 0>
void decode_over_rows(const AttentionParams& call, LaunchContext& context) {
  if constexpr (kAt < std::extent_v<decltype(kRowFormats)>) {
    constexpr RowFormat kFormat = kRowFormats[kAt];
    if (call.rows == kFormat) return decode<OverRows<Config, kFormat>>(call, context);
    decode_over_rows<Config, kAt + 1>(call, context);
  }
}

template <class Config>
void decode(const AttentionParams& call, LaunchContext& context) {
  if constexpr (!Config::kGeneral && !Config::kSparse) {
    if (call.general) return decode<General<Config>>(call, context);
  }
  if constexpr (Config::kSparse && kRowsOf<Config> == RowFormat::kPlain &&
                kMeetScaledRows<typename Config::Q, typename Config::KV>) {
    if (call.rows != RowFormat::kPlain) return decode_over_rows<Config>(call, context);
  }
  using Shape = Block<Config>;
  constexpr int kCombineThreads = 32 * DecodeWorkers<Scheduled<Config>>::kCombiners;
  static Kernel attend(decode_kernel<Config>, Shape::kThreads, Shape::kSharedBytes);
  static Kernel combine(combine_kernel<Scheduled<Config>>, kCombineThreads, 0);

  const Params p = Params::of<Config>(call);
  const int blocks = attend.resident_blocks(context);
  const bool splits = p.num_splits != 1;
  void* scratch = splits ? context.scratch(sizeof(Scratch) * blocks) : nullptr;
  attend.launch(context, blocks, Start::kEarly, p, scratch);
  if (splits)
    combine.launch(context, blocks, Start::kEarly, static_cast<const KernelParams&>(p), scratch);
}

}  // namespace kernelcut::wide
