// What every SYCL kernel is made of: sub-groups of 16, and fp32 arithmetic.
#pragma once

#include "common/dtypes.h"
#include "sycl/common/runtime.h"

#include <sycl/builtins.hpp>
#include <sycl/ext/oneapi/group_local_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/sub_group.hpp>

#define KC_UNROLL _Pragma("unroll")
#define KC_NO_UNROLL _Pragma("nounroll")
#define KC_SUB_GROUPS [[sycl::reqd_sub_group_size(kernelcut::xpu::kLanes)]]

namespace kernelcut::xpu {

// The one sub-group size that Intel's CPU device and all its GPUs have.
inline constexpr int kLanes = 16;

// Intel GPUs promise a work-group no more local memory.
inline constexpr int kLocalBytes = 64 << 10;

struct Math {
  static constexpr float kPerNat = 1.0f;

  KC_INLINE static float exp(float x) { return sycl::exp(x); }
  KC_INLINE static float log(float x) { return sycl::log(x); }
  KC_INLINE static float tanh(float x) { return sycl::tanh(x); }
  KC_INLINE static float abs(float x) { return sycl::fabs(x); }
  KC_INLINE static float reciprocal(float x) { return 1.0f / x; }
};

struct WorkItem {
  sycl::nd_item<3> item;

  KC_INLINE int index() const { return item.get_local_id(2); }  // in its work-group
  KC_INLINE int items() const { return item.get_local_range(2); }
  KC_INLINE int lane() const { return item.get_sub_group().get_local_linear_id(); }
  KC_INLINE int sub_group() const { return item.get_sub_group().get_group_linear_id(); }
  KC_INLINE int64_t group(int dimension) const { return item.get_group(dimension); }
  KC_INLINE int64_t groups(int dimension) const { return item.get_group_range(dimension); }

  // Uninitialised, and the work-group's own. A kernel asks once.
  template <class Memory>
  KC_INLINE Memory& local_memory() const {
    static_assert(sizeof(Memory) < kLocalBytes);
    return *sycl::ext::oneapi::group_local_memory_for_overwrite<Memory>(item.get_group());
  }

  KC_INLINE void sync_group() const { sycl::group_barrier(item.get_group()); }
  KC_INLINE void sync_lanes() const { sycl::group_barrier(item.get_sub_group()); }

  KC_INLINE bool in_all_lanes(bool x) const { return sycl::all_of_group(item.get_sub_group(), x); }
  KC_INLINE bool in_any_lane(bool x) const { return sycl::any_of_group(item.get_sub_group(), x); }
  KC_INLINE bool in_any_item(bool x) const { return sycl::any_of_group(item.get_group(), x); }

  KC_INLINE float max_over_lanes(float x) const {
    return sycl::reduce_over_group(item.get_sub_group(), x, sycl::maximum<float>());
  }
  KC_INLINE float sum_over_lanes(float x) const {
    return sycl::reduce_over_group(item.get_sub_group(), x, sycl::plus<float>());
  }
};

// A grid of work-groups of `sub_groups` sub-groups each.
inline sycl::nd_range<3> grid(sycl::range<3> groups, int sub_groups, int lanes = kLanes) {
  const sycl::range<3> group(1, 1, sub_groups * lanes);
  return {groups * group, group};
}

}  // namespace kernelcut::xpu
