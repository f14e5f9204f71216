// What 16 rows have gathered from a part of their keys, and how such parts are merged.
#pragma once

#include "common/padding.h"
#include "cuda/common/output.cuh"

namespace kernelcut::cuda {

// The most keys that a sequence can have, also when a graph is replayed with other lengths.
inline int64_t key_capacity(const AttentionParams& p) {
  return int64_t{p.page_size} * (p.block_table ? p.table_width : 1);
}

template <int kDims>
struct alignas(128) Partial {
  float values[16][kDims];
  float2 max_and_sum[16];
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

  template <int kDims>
  KC_DEVICE static SoftmaxState of(const Partial<kDims>& partial, int row, int dim) {
    const float2 stats = partial.max_and_sum[row];
    return {stats.x, stats.y, *reinterpret_cast<const float4*>(&partial.values[row][dim])};
  }

  // The roundings are spelt out, so that every kernel gets the same bits.
  KC_DEVICE void merge(const SoftmaxState& other) {
    const float top = fmaxf(max, other.max), base = finite_base(top);
    const float a = exp2_fast(max - base), b = exp2_fast(other.max - base);
    const auto mix = [a, b](float own, float its) { return fmaf(a, own, __fmul_rn(b, its)); };
    max = top;
    sum = mix(sum, other.sum);
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
  }

  // Writes the output, once all keys are merged.
  template <class Config>
  KC_DEVICE void finish(const KernelParams& p, const HeadGroup& group, int row, int dim) const {
    using O = typename Config::O;
    if (dim >= p.head_dim_v) return;
    const float factor = finish_row(p, group, row, max, sum, dim == 0);
    *reinterpret_cast<uint2*>(group.row_of<O>(p, p.out, row) + dim) = {
        pack<O>(factor * values.x, factor * values.y),
        pack<O>(factor * values.z, factor * values.w)};
  }

  KC_DEVICE SoftmaxState of_lane_across(int bit) const {
    const auto across = [bit](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
    return {across(max),
            across(sum),
            {across(values.x), across(values.y), across(values.z), across(values.w)}};
  }
};

// A warp finishes vectors `begin` to `end` of the rows from first_row on, where a vector is four
// dims. partial_of(part, row) is the Partial that holds a row, counted from first_row. It waits for
// the kernel that writes them.
template <class Config, class PartialOf>
KC_DEVICE void merge_parts(const KernelParams& p, const HeadGroup& group, int first_row, int begin,
                           int end, int parts, PartialOf partial_of) {
  constexpr int kVectors = Config::kHeadDimV / 4, kBatch = 5;
  // 2^width_bits lanes lie along the output, and the others divide the parts. Under num_splits=1
  // they are merged in order.
  const int width_bits = p.num_splits == 1 ? 5 : min(5, 32 - __clz(end - begin - 1));
  const int depth = 32 >> width_bits;

#pragma unroll 1
  for (int first = begin; first < end; first += 1 << width_bits) {
    const int wanted = first + (lane_index() & ((1 << width_bits) - 1));
    const int vector = min(wanted, end - 1), row = vector / kVectors, dim = vector % kVectors * 4;
    wait_previous_kernel();
    SoftmaxState state;
#pragma unroll 1
    for (int part = lane_index() >> width_bits; part < parts;) {
      SoftmaxState loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, part += depth) {
        const auto state = SoftmaxState::of(partial_of(min(part, parts - 1), row), row % 16, dim);
        if (part < parts) loaded[i] = state;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.merge(loaded[i]);
    }
#pragma unroll 1
    for (int bit = 1 << width_bits; bit < 32; bit *= 2) state.merge(state.of_lane_across(bit));

    if (lane_index() >> width_bits || wanted >= end) continue;
    state.finish<Config>(p, group, first_row + row, dim);
  }
}

}  // namespace kernelcut::cuda
