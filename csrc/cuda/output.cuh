// From accumulators to `out` and the LSE.
#pragma once

#include "cuda/repair.cuh"

namespace kernelcut::cuda {

// Adds the row's sink, writes its LSE if asked to, and returns what to multiply its values by.
KC_DEVICE float finish_row(const KernelParams& p, const HeadGroup& group, int row, float max,
                           float sum, bool write_lse) {
  const int head = group.head(p, row);
  const float sink = kLog2E * p.sinks.at(group.sequence.index, head, -kInfinity);
  const float base = finite_base(fmaxf(max, sink));
  const float kept = exp2_fast(max - base);
  const float total = sum * kept + exp2_fast(sink - base);
  if (write_lse && p.lse) {
    p.lse[int64_t{head} * p.total_q + group.token(p, row)] =
        (base + __log2f(total)) * (p.lse_base2 ? 1.0f : kLn2);
  }
  const float descale = p.v_descale.at(group.sequence.index, group.kv_head, 1.0f);
  return total == 0.0f ? 0.0f : __fdividef(kept, total) * descale;
}

// A warp's weighted sums of V for 16 rows. When mma.sync reads FP8 values they are interleaved:
// one 8-column tile holds the even dims of 16, and the next the odd ones.
template <int kDims, bool kInterleaved>
struct Accumulator {
  static constexpr int kPairs = kDims / 8;  // of adjacent dims, for each thread and row
  float values[kDims / 2] = {};

  KC_DEVICE static int pair_dim(int pair, int lane) {
    const int t = lane % 4;
    return kInterleaved ? pair / 2 * 16 + 4 * t + pair % 2 * 2 : 8 * pair + 2 * t;
  }

  KC_DEVICE float2 pair(int index, int r) const {
    const int i = (kInterleaved ? index / 2 * 8 + index % 2 : 4 * index) + 2 * r;
    return {values[i], values[i + (kInterleaved ? 4 : 1)]};
  }

  // Every lane calls this; those with a null `row` store nothing.
  template <class O>
  KC_DEVICE void store_row(O* row, int r, float factor, int dims, int lane) const {
#pragma unroll
    for (int first = 0; first < kPairs; first += 4) {
      uint32_t x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = pair(first + i, r);
        x[i] = pack<O>(factor * two.x, factor * two.y);
      }
      if constexpr (kInterleaved) {
        const int dim = pair_dim(first, lane);
        if (row && dim < dims) *reinterpret_cast<uint2*>(row + dim) = {x[0], x[1]};
        if (row && dim + 16 < dims) *reinterpret_cast<uint2*>(row + dim + 16) = {x[2], x[3]};
      } else {
        // A transpose among the row's four lanes gives each of them 16 adjacent bytes.
        exchange(x[0], x[1], 1, lane), exchange(x[2], x[3], 1, lane);
        exchange(x[0], x[2], 2, lane), exchange(x[1], x[3], 2, lane);
        const int dim = 8 * (first + lane % 4);
        if (row && dim < dims) *reinterpret_cast<uint4*>(row + dim) = {x[0], x[1], x[2], x[3]};
      }
    }
  }

 private:
  KC_DEVICE static void exchange(uint32_t& low, uint32_t& high, int bit, int lane) {
    const bool upper = lane & bit;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  }
};

// Writes a warp's 16 rows once they have seen all their keys. Returns the rows to pass to
// repair_output, which is a call of its own so that the accumulators can be dead by then.
template <class Config, class Accumulator>
KC_DEVICE uint32_t store_output(const KernelParams& p, const HeadGroup& group, int first_row,
                                const Accumulator& accumulator, Softmax& softmax) {
  const int lane = fresh_lane_index();
  softmax.reduce_sums();
  const uint32_t suspects = suspect_rows(accumulator.values, softmax);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (first_row + 8 * r >= group.rows(p)) break;
    const int row = first_row + lane / 4 + 8 * r;
    auto* out = group.row_of<typename Config::O>(p, p.out, row);
    const bool write_lse = out && lane % 4 == 0;
    const float factor = finish_row(p, group, row, softmax.max[r], softmax.sum[r], write_lse);
    accumulator.store_row(out, r, factor, p.head_dim_v, lane);
  }
  return suspects;
}

template <class Config>
KC_DEVICE void repair_output(const KernelParams& p, const HeadGroup& group, int first_row,
                             uint32_t suspects, const Softmax& softmax) {
  using O = typename Config::O;
  if (__builtin_expect(suspects == 0, 1)) return;
  float gain[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + fresh_lane_index() / 4 + 8 * r;
    gain[r] = softmax.sum[r] * finish_row(p, group, row, softmax.max[r], softmax.sum[r], false);
  }
  repair_rows<Config>(p, group, first_row, suspects, {0, kUnbounded}, softmax, gain,
                      [&](int row, int dim, float value) {
                        group.row_of<O>(p, p.out, row)[dim].bits = pack<O>(value, 0.0f);
                      });
}

}  // namespace kernelcut::cuda
