// Keeps a NaN or an infinity in V away from the rows that do not see it.
//
// A tensor core multiplies every value of a tile by every row's weight, and zero times NaN is NaN.
// Rather than slow the main loops, a warp whose result is not finite works its rows out again, key
// by key.
#pragma once

#include "cuda/softmax.cuh"

namespace kernelcut::cuda {

// Such a value spoils its column in all 16 rows, so half of them are enough to look at.
template <int kCount>
KC_DEVICE bool is_poisoned(const float (&values)[kCount]) {
  float totals[4] = {values[0], values[1], values[4], values[5]};
#pragma unroll
  for (int i = 4; i < kCount / 2; ++i) totals[i % 4] += values[i / 2 * 4 + i % 2];
  return __any_sync(kAllLanes, !isfinite((totals[0] + totals[1]) + (totals[2] + totals[3])));
}

// Calls store(row, dim, value) with each row's weighted mean of V over `keys`, times its `gain`.
// Rows whose gain is not finite are NaN in their own right, and are left.
template <class Config, class Store>
KC_DEVICE void repair_rows(const KernelParams& p, const HeadGroup& group, int first_row,
                           KeyRange keys, const float (&max_logit)[2], const float (&gain)[2],
                           Store store) {
  using KV = typename Config::KV;
  constexpr int kDimsPerLane = Config::kHeadDimV / 32;
  const int lane = fresh_lane_index();
  __syncwarp();  // orders these stores after the ones that they replace
#pragma unroll 1
  for (int i = 0; i < min(16, group.rows(p) - first_row); ++i) {
    const auto of_row = [i](const float (&x)[2]) {
      return __shfl_sync(kAllLanes, i < 8 ? x[0] : x[1], i % 8 * 4);
    };
    const float base = finite_base(of_row(max_logit)), row_gain = of_row(gain);
    if (!isfinite(row_gain)) continue;
    const int row = first_row + i;
    const auto* q = group.row_of<const typename Config::Q>(p, p.q, row);
    const float scale = logit_scale(p, group), slope = alibi_slope(p, group, row);
    const int position = group.sequence.position(group.query(p, row));
    const KeyRange seen = group.visible(p, row, 1);

    float sum = 0.0f, values[kDimsPerLane] = {};
#pragma unroll 1
    for (int key = max(seen.begin, keys.begin); key < min(seen.end, keys.end); ++key) {
      const KeyPlace place = group.place(p, key, group.table_entry(p, key));
      const KV* k = group.key_row<KV>(p.k, place);
      const KV* v = group.key_row<KV>(p.v, place);
      float logit = 0.0f;
#pragma unroll 1
      for (int dim = lane; dim < p.head_dim_qk; dim += 32) {
        logit += to_float(q[dim]) * to_float(k[dim]);
      }
      logit = scale * sum_over_lanes(logit);
      if (p.softcap != 0.0f) logit = soft_cap(p, logit);
      const float weight = exp2_fast(logit - slope * abs(position - key) - base);
      sum += weight;
      bool all_nan = true;
#pragma unroll
      for (int j = 0; j < kDimsPerLane; ++j) {
        values[j] += weight * to_float(v[min(32 * j + lane, p.head_dim_v - 1)]);
        all_nan &= isnan(values[j]);
      }
      if (__all_sync(kAllLanes, all_nan)) break;
    }

    const float factor = sum == 0.0f ? 0.0f : row_gain * reciprocal_fast(sum);
#pragma unroll
    for (int j = 0; j < kDimsPerLane; ++j) {
      if (32 * j + lane < p.head_dim_v) store(row, 32 * j + lane, factor * values[j]);
    }
  }
}

}  // namespace kernelcut::cuda
