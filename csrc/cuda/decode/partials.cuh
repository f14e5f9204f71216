// The partial results of sequences that decode has split, and the kernel that combines them.
#pragma once

#include "cuda/common/output.cuh"
#include "cuda/decode/schedule.cuh"

namespace kernelcut::cuda {

template <int kDims>
struct alignas(128) Partial {
  float values[16][kDims];
  float2 max_and_sum[16];
};

// For the sequence that a warp's range starts, and the one that it takes over.
template <int kDims>
struct WarpScratch {
  Partial<kDims> started, continued;
};

template <class Config, class Accumulator, class Softmax, int kDims>
KC_DEVICE void store_partial(const KernelParams& p, const HeadGroup& group, int first_row,
                             KeyRange keys, const Accumulator& accumulator, Softmax& softmax,
                             Partial<kDims>& partial) {
  const int lane = fresh_lane_index(), first_dim = HeadPart<Config>::first_dim();
  softmax.reduce_sums();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lane / 4 + 8 * r;
    if (first_row + row >= group.rows(p)) continue;
    if (lane % 4 == 0 && first_dim == 0)
      partial.max_and_sum[row] = {softmax.max[r], softmax.sum[r]};
    float* values = &partial.values[row][first_dim + Accumulator::pair_dim(0, lane)];
#pragma unroll
    for (int pair = 0; pair < Accumulator::kPairs; ++pair) {
      *reinterpret_cast<float2*>(values + Accumulator::pair_dim(pair, 0)) =
          accumulator.pair(pair, r);
    }
  }
  if (__builtin_expect(!is_poisoned(accumulator.values), 1)) return;
  repair_rows<Config>(
      p, group, first_row, keys, softmax.max, softmax.sum,
      [&](int row, int dim, float value) { partial.values[row - first_row][dim] = value; });
}

// Four dims of one row, over some of its keys.
struct SoftmaxState {
  float max = -kInfinity, sum = 0.0f;
  float4 values = {};

  KC_DEVICE void merge(const SoftmaxState& other) {
    const float top = fmaxf(max, other.max), base = finite_base(top);
    const float a = exp2_fast(max - base), b = exp2_fast(other.max - base);
    max = top;
    sum = a * sum + b * other.sum;
    values = {a * values.x + b * other.values.x, a * values.y + b * other.values.y,
              a * values.z + b * other.values.z, a * values.w + b * other.values.w};
  }

  KC_DEVICE SoftmaxState of_lane_across(int bit) const {
    const auto across = [bit](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
    return {across(max),
            across(sum),
            {across(values.x), across(values.y), across(values.z), across(values.w)}};
  }
};

// A sequence cut in n parts is taken over by n - 1 warps, which divide its output among them. So
// each reads about the same few values, however long the sequence.
template <class Config>
KC_DEVICE void combine_share(const KernelParams& p, const DecodeSchedule<Config>& schedule,
                             const Segment& segment,
                             const WarpScratch<Config::kHeadDimV>* scratch) {
  using O = typename Config::O;
  constexpr int kVectors = Config::kHeadDimV / 4, kBatch = 5;
  const int own_part = schedule.ranges_holding(segment.tiles_before);
  const int parts = own_part + 1 + schedule.ranges_holding(segment.tiles_after);
  // Counted in Partials. The first part is a `started`, and the others are `continued`.
  const auto* partials = &scratch[schedule.warp - own_part * schedule.warps_per_range()].started;
  const int stride = 2 * schedule.warps_per_range();

  const int vectors = min(16, segment.group.rows(p) - segment.first_row) * kVectors;
  using Workers = DecodeWorkers<Config>;
  const int share = ceil_div(vectors, (parts - 1) * Workers::kCombiners);
  const int begin = ((own_part - 1) * Workers::kCombiners + Workers::combiner()) * share;
  const int end = min(vectors, begin + share);
  // 2^width_bits lanes lie along the output, and the others divide the parts.
  const int width_bits = min(5, 32 - __clz(share - 1)), depth = 32 >> width_bits;

#pragma unroll 1
  for (int first = begin; first < end; first += 1 << width_bits) {
    const int wanted = first + (lane_index() & ((1 << width_bits) - 1));
    const int vector = min(wanted, end - 1), row = vector / kVectors, dim = vector % kVectors * 4;
    O* out = segment.group.row_of<O>(p, p.out, segment.first_row + row) + dim;
    wait_previous_kernel();
    SoftmaxState state;
#pragma unroll 1
    for (int part = lane_index() >> width_bits; part < parts;) {
      SoftmaxState loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, part += depth) {
        const int clamped = min(part, parts - 1);
        const auto& partial = partials[clamped * stride + (clamped > 0)];
        const float2 stats = partial.max_and_sum[row];
        const float4 values = *reinterpret_cast<const float4*>(&partial.values[row][dim]);
        if (part < parts) loaded[i] = {stats.x, stats.y, values};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.merge(loaded[i]);
    }
#pragma unroll 1
    for (int bit = 1 << width_bits; bit < 32; bit *= 2) state.merge(state.of_lane_across(bit));

    if (lane_index() >> width_bits || wanted >= end || dim >= p.head_dim_v) continue;
    const float factor =
        finish_row(p, segment.group, segment.first_row + row, state.max, state.sum, dim == 0);
    const float4 v = state.values;
    *reinterpret_cast<uint2*>(out) = {pack<O>(factor * v.x, factor * v.y),
                                      pack<O>(factor * v.z, factor * v.w)};
  }
}

// Has decode's grid and works out decode's schedule, on sm90 while decode is still running.
template <class Config>
__global__ void __maxnreg__(64) combine_kernel(const __grid_constant__ KernelParams p,
                                               const WarpScratch<Config::kHeadDimV>* scratch) {
  const DecodeSchedule<Config> schedule(p);
  Segment taken_over = {};
  schedule.for_each_segment(p, [&](const Segment& segment) {
    if (segment.tiles_before > 0) taken_over = segment;
  });
  if (taken_over.first_row < taken_over.group.rows(p)) {
    combine_share(p, schedule, taken_over, scratch);
  }
  // Whatever follows on the stream must find decode finished, even if nothing was split.
  if (schedule.warp == 0) wait_previous_kernel();
}

}  // namespace kernelcut::cuda
