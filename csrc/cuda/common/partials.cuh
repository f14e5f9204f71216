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
KC_DEVICE void write_partial(const KernelParams& p, const HeadGroup& group, int first_row,
                             const Accumulator& accumulator, Softmax& softmax,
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
}

template <class Config, class Accumulator, class Softmax, int kDims>
KC_DEVICE void store_partial(const KernelParams& p, const HeadGroup& group, int first_row,
                             KeyRange keys, const Accumulator& accumulator, Softmax& softmax,
                             Partial<kDims>& partial) {
  write_partial<Config>(p, group, first_row, accumulator, softmax, partial);
  if (__builtin_expect(!is_poisoned(accumulator.values), 1)) return;
  repair_rows<Config>(
      p, group, first_row, keys, softmax.max, softmax.sum,
      [&](int row, int dim, float value) { partial.values[row - first_row][dim] = value; });
}

struct NothingInFlight {
  KC_DEVICE void operator()() const {}
};

// store_partial() if there is a `partial`, and else store_output(), with one copy of the long code
// that repairs. await() ends a product that may still be adding to the accumulator.
template <class Config, class Accumulator, class Softmax, int kDims, class Await = NothingInFlight,
          class Transpose = ShuffleTranspose>
KC_DEVICE void store_rows(const KernelParams& p, const HeadGroup& group, int first_row,
                          KeyRange keys, const Accumulator& accumulator, Softmax& softmax,
                          Partial<kDims>* partial, Await await = {}, Transpose transpose = {}) {
  using O = typename Config::O;
  float factor[2] = {1.0f, 1.0f};
  if (partial) {
    await();
    write_partial<Config>(p, group, first_row, accumulator, softmax, *partial);
  } else {
    const FinishedRows<Config> rows(p, group, first_row, softmax);
    await();
    rows.store(p, accumulator, transpose);
    factor[0] = rows.factor(0), factor[1] = rows.factor(1);
  }
  if (__builtin_expect(!is_poisoned(accumulator.values), 1)) return;
  const float gain[2] = {softmax.sum[0] * factor[0], softmax.sum[1] * factor[1]};
  repair_rows<Config>(p, group, first_row, keys, softmax.max, gain,
                      [&](int row, int dim, float value) {
                        if (partial) {
                          partial->values[row - first_row][dim] = value;
                        } else {
                          group.row_of<O>(p, p.out, row)[dim].bits = pack<O>(value, 0.0f);
                        }
                      });
}

// kWidth vectors of one row, over some of its keys. A vector is four dims, and those of one state
// lie evenly spaced along the row.
template <int kDims, int kWidth = 1>
struct SoftmaxState {
  static constexpr int kDimStep = kDims / kWidth;

  float max = -kInfinity, sum = 0.0f;
  float4 values[kWidth] = {};

  KC_DEVICE static SoftmaxState of(const Partial<kDims>& partial, int row, int dim) {
    const float2 stats = partial.max_and_sum[row];
    SoftmaxState state = {stats.x, stats.y};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      state.values[i] = *reinterpret_cast<const float4*>(&partial.values[row][dim + i * kDimStep]);
    }
    return state;
  }

  // The roundings are spelt out, so that every kernel gets the same bits.
  KC_DEVICE void merge(const SoftmaxState& other) {
    const float top = fmaxf(max, other.max), base = finite_base(top);
    const float a = exp2_fast(max - base), b = exp2_fast(other.max - base);
    const auto mix = [a, b](float own, float its) { return fmaf(a, own, __fmul_rn(b, its)); };
    max = top;
    sum = mix(sum, other.sum);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float4 own = values[i], its = other.values[i];
      values[i] = {mix(own.x, its.x), mix(own.y, its.y), mix(own.z, its.z), mix(own.w, its.w)};
    }
  }

  // Writes to its row of the output, once all keys are merged.
  template <class O>
  KC_DEVICE void finish(const KernelParams& p, const HeadGroup& group, int row, int dim,
                        O* out) const {
    const float factor = finish_row(p, group, row, max, sum, dim == 0);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, dim += kDimStep) {
      const float4 v = values[i];
      if (dim >= p.head_dim_v) return;
      *reinterpret_cast<uint2*>(out + dim) = {pack<O>(factor * v.x, factor * v.y),
                                              pack<O>(factor * v.z, factor * v.w)};
    }
  }

  KC_DEVICE SoftmaxState of_lane_across(int bit) const {
    const auto across = [bit](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
    SoftmaxState state = {across(max), across(sum)};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float4 v = values[i];
      state.values[i] = {across(v.x), across(v.y), across(v.z), across(v.w)};
    }
    return state;
  }
};

// Some rows whose keys were split, and which of the warps that merge them this one is.
struct MergeShare {
  int first_row, rows, parts;
  int worker, workers;
};

KC_DEVICE void touch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A lane has kWidth vectors of kBatch parts in flight.
template <class Config, int kWidth, int kBatch, class PartialOf>
KC_DEVICE void merge_in_batches(const KernelParams& p, const HeadGroup& group, MergeShare share,
                                PartialOf partial_of) {
  using State = SoftmaxState<Config::kHeadDimV, kWidth>;
  constexpr int kRowStates = State::kDimStep / 4;
  const int states = share.rows * kRowStates, each = ceil_div(states, share.workers);
  const int begin = share.worker * each, end = min(states, begin + each);
  // 2^width_bits lanes lie along the output, and the others divide the parts. Under num_splits=1
  // they are merged in order.
  const int width_bits = p.num_splits == 1 ? 5 : min(5, 32 - __clz(each - 1));
  const int depth = 32 >> width_bits;

#pragma unroll 1
  for (int first = begin; first < end; first += 1 << width_bits) {
    const int wanted = first + (lane_index() & ((1 << width_bits) - 1));
    const int index = min(wanted, end - 1), row = index / kRowStates, dim = index % kRowStates * 4;
    auto* const out = group.row_of<typename Config::O>(p, p.out, share.first_row + row);
    wait_previous_kernel();
    if (kWidth == 1 && p.num_splits == 1) {
      // Brings the parts into L1 side by side, since they must be merged one after another.
      const auto& own = partial_of(min(lane_index(), share.parts - 1), first / kRowStates);
#pragma unroll 1
      for (int ahead = first; ahead < min(end, first + 32); ++ahead) {
        touch(&own.max_and_sum[ahead / kRowStates]);
        touch(&own.values[ahead / kRowStates][ahead % kRowStates * 4]);
      }
    }
    State state;
#pragma unroll 1
    for (int part = lane_index() >> width_bits; part < share.parts;) {
      State loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, part += depth) {
        // Loaded in any case, so that no branch stands between the loads.
        const State own = State::of(partial_of(min(part, share.parts - 1), row), row % 16, dim);
        if (part < share.parts) loaded[i] = own;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.merge(loaded[i]);
    }
#pragma unroll 1
    for (int bit = 1 << width_bits; bit < 32; bit *= 2) state.merge(state.of_lane_across(bit));

    if (lane_index() >> width_bits || wanted >= end) continue;
    state.finish(p, group, share.first_row + row, dim, out);
  }
}

// A warp finishes its share of some rows. partial_of(part, row) is the Partial that holds a row,
// counted from the first. It waits for the kernel that writes them.
template <class Config, int kWidest = 4, class PartialOf>
KC_DEVICE void merge_parts(const KernelParams& p, const HeadGroup& group, MergeShare share,
                           PartialOf partial_of) {
  // Each round of loads costs the latency of L2, and few parts mean many vectors for each warp.
  if (share.rows * (Config::kHeadDimV / 4) > 32 * share.workers) {
    merge_in_batches<Config, kWidest, kWidest == 4 ? 2 : 3>(p, group, share, partial_of);
  } else {
    merge_in_batches<Config, 1, 5>(p, group, share, partial_of);
  }
}

}  // namespace kernelcut::cuda
