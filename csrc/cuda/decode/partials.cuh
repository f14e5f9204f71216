// The partial results of sequences that decode has split, and the kernel that combines them.
#pragma once

#include "cuda/output.cuh"

namespace kernelcut::cuda {

// What a decode warp leaves about the sequence that it took over from the range before.
struct alignas(16) Handover {
  HeadGroup group;
  int first_row;
  int part, parts;  // parts is 0 if there is no such sequence
  int warp_stride;  // from one part's warp to the next's
};

template <int kDims>
struct alignas(128) Partial {
  float values[16][kDims];
  float2 max_and_sum[16];
};

template <int kDims>
struct alignas(128) WarpScratch {
  Partial<kDims> started, continued;
  Handover handover;
};

template <class Config, class Accumulator>
KC_DEVICE void store_partial(const KernelParams& p, const HeadGroup& group, int first_row,
                             KeyRange keys, const Accumulator& accumulator, Softmax& softmax,
                             Partial<Config::kHeadDimV>& partial) {
  const int lane = fresh_lane_index();
  softmax.reduce_sums();
  const uint32_t suspects = suspect_rows(accumulator.values, softmax);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lane / 4 + 8 * r;
    if (first_row + row >= group.rows(p)) continue;
    if (lane % 4 == 0) partial.max_and_sum[row] = {softmax.max[r], softmax.sum[r]};
#pragma unroll
    for (int pair = 0; pair < Accumulator::kPairs; ++pair) {
      *reinterpret_cast<float2*>(&partial.values[row][Accumulator::pair_dim(pair, lane)]) =
          accumulator.pair(pair, r);
    }
  }
  repair_rows<Config>(
      p, group, first_row, suspects, keys, softmax, softmax.sum,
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

// A sequence cut in n parts has n - 1 handovers, and their warps divide its output among them. So
// each reads about the same few values, however long the sequence.
template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps)
    combine_kernel(const __grid_constant__ KernelParams p,
                   const WarpScratch<Config::kHeadDimV>* scratch) {
  using O = typename Config::O;
  constexpr int kVectors = Config::kHeadDimV / 4, kBatch = 5;
  scratch += blockIdx.x * Config::kWarps + warp_index();
  wait_previous_kernel();
  const Handover h = scratch->handover;
  if (h.parts == 0) return;
  scratch -= h.part * h.warp_stride;

  const int vectors = min(16, h.group.rows(p) - h.first_row) * kVectors;
  const int share = ceil_div(vectors, h.parts - 1);
  const int begin = (h.part - 1) * share, end = min(vectors, begin + share);
  // 2^width_bits lanes lie along the output, and the others divide the parts.
  const int width_bits = min(5, 32 - __clz(share - 1)), depth = 32 >> width_bits;

#pragma unroll 1
  for (int first = begin; first < end; first += 1 << width_bits) {
    const int wanted = first + (lane_index() & ((1 << width_bits) - 1));
    const int vector = min(wanted, end - 1), row = vector / kVectors, dim = vector % kVectors * 4;
    SoftmaxState state;
#pragma unroll 1
    for (int part = lane_index() >> width_bits; part < h.parts;) {
      SoftmaxState loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, part += depth) {
        if (part >= h.parts) continue;
        const auto& partial = part ? scratch[part * h.warp_stride].continued : scratch->started;
        const float2 stats = partial.max_and_sum[row];
        loaded[i] = {stats.x, stats.y, *reinterpret_cast<const float4*>(&partial.values[row][dim])};
      }
#pragma unroll
      for (const SoftmaxState& other : loaded) state.merge(other);
    }
#pragma unroll 1
    for (int bit = 1 << width_bits; bit < 32; bit *= 2) state.merge(state.of_lane_across(bit));

    if (lane_index() >> width_bits || wanted >= end || dim >= p.head_dim_v) continue;
    const float factor = finish_row(p, h.group, h.first_row + row, state.max, state.sum, dim == 0);
    const float4 v = state.values;
    *reinterpret_cast<uint2*>(h.group.row_of<O>(p, p.out, h.first_row + row) + dim) = {
        pack<O>(factor * v.x, factor * v.y), pack<O>(factor * v.z, factor * v.w)};
  }
}

}  // namespace kernelcut::cuda
