// The sub-group matrix product, C += A B, of cl_intel_subgroup_matrix_multiply_accumulate.
//
// A is 8 x 16 and B is 16 x N, of 16-bit floats, and C is 8 x N, of fp32. N is the sub-group's
// size: 8 on Alchemist, and 16 on the other GPUs. Lane n holds column n of B, two elements to an
// int with the earlier one low, and column n of C. Of each row of A it holds 16 / N neighbours.
#pragma once

#include <type_traits>

#include "sycl/common/packets.h"

// Machine code for one GPU has only the product of that GPU. SPIR-V has both, and the emulations.
#if !defined(__SYCL_DEVICE_ONLY__)
#define KC_HAS_ENGINE(lanes, emulated) false
#elif __SYCL_TARGET_INTEL_GPU_ACM_G10__ || __SYCL_TARGET_INTEL_GPU_ACM_G11__ || \
    __SYCL_TARGET_INTEL_GPU_ACM_G12__
#define KC_HAS_ENGINE(lanes, emulated) (lanes == 8 && !emulated)
#elif __SYCL_TARGET_INTEL_GPU_PVC__ || __SYCL_TARGET_INTEL_GPU_BMG_G21__ || \
    __SYCL_TARGET_INTEL_GPU_LNL_M__
#define KC_HAS_ENGINE(lanes, emulated) (lanes == 16 && !emulated)
#else
#define KC_HAS_ENGINE(lanes, emulated) true
#endif

namespace kernelcut::xmx {

using xpu::Vector;
using xpu::WorkItem;

inline constexpr int kHeight = 8, kDepth = 16;  // of A

using FragmentB = Vector<int, kDepth / 2>;
using FragmentC = Vector<float, kHeight>;

// A in local memory.
struct alignas(64) Slab {
  uint16_t at[kHeight][kDepth];
};

}  // namespace kernelcut::xmx

// The GPU's compiler knows these, so the device link's warning that they are undefined is harmless.
#define KC_DECLARE_PRODUCT(name, Element)       \
  SYCL_EXTERNAL kernelcut::xmx::FragmentC name( \
      kernelcut::xpu::Vector<Element, 8>, kernelcut::xmx::FragmentB, kernelcut::xmx::FragmentC)
KC_DECLARE_PRODUCT(intel_sub_group_bf16_bf16_matrix_mad_k16, int);
KC_DECLARE_PRODUCT(intel_sub_group_bf16_bf16_matrix_mad_k16, short);
KC_DECLARE_PRODUCT(intel_sub_group_f16_f16_matrix_mad_k16, int);
KC_DECLARE_PRODUCT(intel_sub_group_f16_f16_matrix_mad_k16, short);

namespace kernelcut::xmx {

template <int kSubGroupSize, bool kIsEmulated>
struct Engine {
  static constexpr int kLanes = kSubGroupSize;
  static constexpr bool kEmulated = kIsEmulated;

  using Share = std::conditional_t<kLanes == 8, int, short>;  // a lane's, of a row of A
  using FragmentA = Vector<Share, kHeight>;

  // The whole sub-group calls this. T is FP16 or BF16.
  template <class T>
  KC_INLINE static FragmentC multiply(const Slab& slab, FragmentB b, FragmentC c,
                                      const WorkItem& me) {
    const FragmentA a = load(slab);
    if constexpr (kEmulated) {
      return emulated<T>(a, b, c, me);
    } else if constexpr (std::is_same_v<T, BF16>) {
      return intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c);
    } else {
      return intel_sub_group_f16_f16_matrix_mad_k16(a, b, c);
    }
  }

 private:
  // A block read deals out each run of kLanes elements to the lanes, which is A's layout.
  KC_INLINE static FragmentA load(const Slab& slab) {
#ifdef __SYCL_DEVICE_ONLY__
    using Bits = std::make_unsigned_t<Share>;
    const auto* from = (const __attribute__((opencl_local)) Bits*)slab.at;
    return __builtin_bit_cast(FragmentA, __spirv_SubgroupBlockReadINTEL<Vector<Bits, 8>>(from));
#else
    return {};
#endif
  }

  // It knows only what each lane holds, as the instruction does.
  template <class T>
  KC_INLINE static FragmentC emulated(FragmentA a, FragmentB b, FragmentC c, const WorkItem& me) {
    constexpr int kPerLane = kDepth / kLanes;
    const auto half = [](uint32_t pair, int which) {
      return to_float(T{static_cast<uint16_t>(pair >> 16 * which)});
    };
    KC_NO_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      const float right = half(b[k / 2], k % 2);
      KC_UNROLL
      for (int m = 0; m < kHeight; ++m) {
        const int share = sycl::group_broadcast(me.item.get_sub_group(), int{a[m]}, k / kPerLane);
        c[m] = sycl::fma(half(share, k % kPerLane), right, c[m]);
      }
    }
    return c;
  }
};

// A float as a T, which is exact for FP8's values. Ties may go either way.
template <class T>
KC_INLINE uint32_t nearest_bits(float value) {
  if constexpr (std::is_same_v<T, BF16>) return (bits_of(value) + 0x8000) >> 16;
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

// The same for an output, where a tie goes to the even one and a NaN stays one.
template <class T>
KC_INLINE T rounded(float value) {
  if constexpr (std::is_same_v<T, BF16>) return from_float(T{}, value);
  return {static_cast<uint16_t>(nearest_bits<T>(value))};
}

}  // namespace kernelcut::xmx
