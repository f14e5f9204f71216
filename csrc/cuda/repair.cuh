// Keeps a NaN or an infinity in V away from the rows that do not see it.
//
// A tensor core multiplies every value of a tile by every row's weight, and zero times NaN is NaN.
// Rather than slow the main loops, rows that come out non-finite are worked out again, key by key.
#pragma once

#include "cuda/softmax.cuh"

namespace kernelcut::cuda {

// Bit 4i + r is set if row i + 8r has finite weights and yet a non-finite output.
template <int kCount>
KC_DEVICE uint32_t suspect_rows(const float (&values)[kCount], const Softmax& softmax) {
  float total[2] = {0.0f, 0.0f};
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[row_of_element(i)] += values[i];
  uint32_t rows = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    uint32_t lanes = __ballot_sync(kAllLanes, !isfinite(total[r]) && isfinite(softmax.sum[r]));
    lanes |= lanes >> 1;
    rows |= ((lanes | lanes >> 2) & 0x11111111u) << r;
  }
  return rows;
}

// Calls store(row, dim, value) with each suspect row's weighted mean of V over `keys`, times that
// row's `gain`.
template <class Config, class Store>
KC_DEVICE void repair_rows(const KernelParams& p, const HeadGroup& group, int first_row,
                           uint32_t suspects, KeyRange keys, const Softmax& softmax,
                           const float (&gain)[2], Store store) {
  using KV = typename Config::KV;
  constexpr int kDimsPerLane = Config::kHeadDimV / 32;
  for (; __builtin_expect(suspects != 0, 0); suspects &= suspects - 1) {
    __syncwarp();  // orders these stores after the ones that they replace
    const int lane = fresh_lane_index(), bit = __ffs(suspects) - 1, r = bit % 4;
    const int row = first_row + bit / 4 + 8 * r;
    const auto* q = group.row_of<const typename Config::Q>(p, p.q, row);
    if (!q) continue;
    const float base =
        finite_base(__shfl_sync(kAllLanes, r ? softmax.max[1] : softmax.max[0], bit));
    const Scoring scoring(p, group);
    const float slope = Scoring::slope(p, group, row);
    const int position = group.sequence.position(group.query(p, row));
    const KeyRange seen = group.visible(p, row, 1);

    float sum = 0.0f, values[kDimsPerLane] = {};
#pragma unroll 1
    for (int key = max(seen.begin, keys.begin); key < min(seen.end, keys.end); ++key) {
      const int page = group.key_page(p, key, seen);
      const KV* k = group.key_row<KV>(p, p.k, page, key);
      const KV* v = group.key_row<KV>(p, p.v, page, key);
      float logit[1] = {0.0f};
#pragma unroll 1
      for (int dim = lane; dim < p.head_dim_qk; dim += 32) {
        logit[0] += to_float(q[dim]) * to_float(k[dim]);
      }
      logit[0] = sum_over_lanes(logit[0]);
      scoring.scale_and_cap(p, logit);
      const float weight = exp2_fast(logit[0] - slope * abs(position - key) - base);
      sum += weight;
      bool all_nan = true;
#pragma unroll
      for (int i = 0; i < kDimsPerLane; ++i) {
        const int dim = min(32 * i + lane, p.head_dim_v - 1);
        values[i] += weight * to_float(v[dim]);
        all_nan &= isnan(values[i]);
      }
      if (__all_sync(kAllLanes, all_nan)) break;
    }

    const float row_gain = __shfl_sync(kAllLanes, r ? gain[1] : gain[0], bit);
    const float factor = sum == 0.0f ? 0.0f : __fdividef(row_gain, sum);
#pragma unroll
    for (int i = 0; i < kDimsPerLane; ++i) {
      const int dim = 32 * i + lane;
      if (dim < p.head_dim_v) store(row, dim, factor * values[i]);
    }
  }
}

}  // namespace kernelcut::cuda
