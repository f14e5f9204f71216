// The two warpgroups that sum V under the scorer's weights. A warp has 64 dims and all the rows.
#pragma once

#include "common/rounding.h"
#include "cuda/common/exponent_rows.cuh"
#include "cuda/mla/transposed/shared_memory.cuh"

namespace kernelcut::mla::transposed {

template <class Shape>
class Summer {
 public:
  KC_DEVICE Summer(const Shared<Shape>& shared, int warp) : shared_(shared), warp_(warp) {}

  KC_DEVICE void run() {
    hold_values();
    for (Step step = next_step(); step != Step::kStop; step = next_step()) {
      for_each_sum([](float& sum) { sum = 0.0f; });
      unit_ = kLeastUnit;
#pragma unroll 1
      for (; step <= Step::kShrinkAndAdd; step = next_step()) {
        if (__builtin_expect(step == Step::kShrinkAndAdd, 0)) {
          with_row_values(message().factors, [&](int i, float factor) {
#pragma unroll
            for (Fragment& part : sums_) part[i] *= factor;
          });
        }
        add_tile();
        end_step();
        hold_values();
      }
      step == Step::kStoreOutput ? store<typename Shape::O>() : store<FP32>();
      end_step();
    }
  }

 private:
  using KV = typename Shape::KV;
  using Fragment = typename Shape::Fragment;
  using Latent = typename Shape::Keys::Latent;
  static constexpr int kWarpDims = 64, kParts = kWarpDims / kWarpRows, kProducts = kSteps * kParts;
  static constexpr float kLeastUnit = 0x1p-120f;

  KC_DEVICE const auto& message() const { return shared_.control.messages[in_.stage]; }

  KC_DEVICE Step next_step() const {
    shared_.weights.wait_full(in_);
    return Step(uniform(int(message().step)));
  }

  KC_DEVICE void end_step() {
    shared_.weights.empty(in_).arrive();
    in_.advance();
  }

  template <class Visit>
  KC_DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kParts * Shape::kElements; ++i) {
      visit(sums_[i / Shape::kElements][i % Shape::kElements]);
    }
  }

  // The last warp's dims are the rope, if that is a part of V.
  KC_DEVICE bool has_fp8() const {
    return kIsFp8<KV> && (!Shape::kExponents || warp_ * kWarpDims < Shape::kMainDims);
  }

  KC_DEVICE void release_keys() {
    shared_.keys.empty(keys_at_).arrive();
    keys_at_.advance();
  }

  KC_DEVICE void hold_values() {
    if constexpr (Shape::kHoldsValues) {
      shared_.scored(keys_at_).wait(keys_at_.parity);
      const uint32_t block = shared_.keys.tile(keys_at_) + warp_ * Latent::kBlockBytes;
#pragma unroll
      for (int n = 0; n < kProducts; ++n) held_[n] = load_part(block, n);
      pin(held_);
      release_keys();
    }
  }

  // Product n takes 16 keys, from 16 * (n / kParts) on, and the dims of part n % kParts. A batch of
  // them is widened while the one before it is multiplied.
  KC_DEVICE void add_tile() {
    using Product = Wgmma<typename Shape::Weight, Shape::kRows, false>;
    constexpr int kBatch = Shape::kHoldsValues ? kProducts : Shape::kRows < 64 ? 8 : 1;
    const uint32_t keys = shared_.keys.tile(keys_at_);
    const Operand<typename Shared<Shape>::Weights::Tile> weights(
        uniform(shared_.weights.tile(in_)));
    fence_async_proxy();  // for the scorer's weights
    const uint32_t descales = descales_of_pair(keys);
    uint32_t stored[4];
    if constexpr (kIsFp8<KV>) load_two_parts(stored, keys, 0);
#pragma unroll
    for (Fragment& part : sums_) pin(part);
#pragma unroll
    for (int first = 0; first < kProducts; first += kBatch) {
      uint4 values[kBatch];
#pragma unroll
      for (int n = first; n < first + kBatch; ++n) {
        if constexpr (kIsFp8<KV>) {
          values[n - first] = widen_part(stored + n % 2 * 2, descales, n / kParts);
          if (n % 2 && n + 1 < kProducts) load_two_parts(stored, keys, n + 1);
          if (!has_fp8()) values[n - first] = load_part(keys + Shape::Keys::kRopeAt, n);
        } else {
          values[n - first] = held_[n];
        }
      }
      pin(values);
      begin_products();
#pragma unroll
      for (int n = first; n < first + kBatch; ++n) {
        Product::run(sums_[n % kParts], values[n - first], weights.columns(n / kParts), true);
      }
      commit_products();
      wait_products<1>();
    }
    if constexpr (!Shape::kHoldsValues) release_keys();
    wait_products<0>();
#pragma unroll
    for (Fragment& part : sums_) pin(part);
  }

  // A warp's dims share a descale for each key. Lane i gets those of keys 2i and 2i + 1.
  KC_DEVICE uint32_t descales_of_pair(uint32_t keys) {
    if constexpr (Shape::kScaled) return relative_descales(keys);
    if constexpr (!Shape::kExponents) return 0;
    const uint2 words =
        shared_value<uint2>(Shape::Keys::descale(keys, warp_ / 4, 2 * lane_index()));
    return (__byte_perm(words.x, words.y, 0x0400 + 0x0101 * (warp_ % 4)) & 0x00ff00ffu) << 7;
  }

  // They are counted in a unit that follows the largest so far, and that keeps its product with any
  // FP8 value within FP16.
  KC_DEVICE uint32_t relative_descales(uint32_t keys) {
    const int group = warp_ * kWarpDims / kScaledGroupDims;
    const float2 own = shared_value<float2>(Shape::Keys::descale(keys, group, 2 * lane_index()));
    const uint32_t top =
        __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(fabsf(own.x), fabsf(own.y))));
    const float needed = 0x1p-6f * __uint_as_float(top & 0x7f800000u);
    if (__builtin_expect(needed > unit_, 0)) {
      const float factor = unit_ * reciprocal_fast(needed);
      for_each_sum([&](float& sum) { sum *= factor; });
      unit_ = needed;
    }
    const float inverse = reciprocal_fast(unit_);
    return pack<FP16>(own.x * inverse, own.y * inverse);
  }

  KC_DEVICE void load_two_parts(uint32_t (&stored)[4], uint32_t keys, int n) const {
    const int lane = lane_index();
    const uint32_t first = keys + warp_ / 2 * Latent::kBlockBytes +
                           Latent::offset(lane % 16, warp_ % 2 * 4 + lane / 16);
    load_matrices_transposed(stored, (first ^ n % kParts * 16) + n / kParts * 16 * 128);
  }

  // FP8 values are transposed in pairs, so a lane's two lines are neighbouring dims.
  KC_DEVICE static uint4 widen_part(const uint32_t* stored, uint32_t descales, int step) {
    const auto eight_keys = [&](int half) {
      const uint32_t four = __byte_perm(stored[half], 0, 0x3120);
      uint2 two = widen<FP16, KV>(four);
      if constexpr (Shape::kScaled || Shape::kExponents) {
        uint32_t own;  // as __shfl_sync(), but shared by the parts of a step
        asm("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;"
            : "=r"(own)
            : "r"(descales), "r"(8 * step + 4 * half + lane_index() % 4));
        if constexpr (Shape::kExponents) return descaled(four, own);
        asm("mul.rn.f16x2 %0, %0, %2; mul.rn.f16x2 %1, %1, %2;"
            : "+r"(two.x), "+r"(two.y)
            : "r"(own));
      }
      return two;
    };
    const uint2 early = eight_keys(0), late = eight_keys(1);
    return {early.x, early.y, late.x, late.y};
  }

  // From a block of 64 16-bit dims.
  KC_DEVICE static uint4 load_part(uint32_t block, int n) {
    const int lane = lane_index();
    const uint32_t first = block + Latent::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    uint32_t words[4];
    load_matrices_transposed(words, (first ^ n % kParts * 32) + n / kParts * 16 * 128);
    return {words[0], words[1], words[2], words[3]};
  }

  template <class T>
  KC_DEVICE void store() const {
    const int lane = fresh_lane_index();
    const int first_dim = warp_ * kWarpDims + lane / 4 * (has_fp8() ? 2 : 1);
#pragma unroll
    for (int i = 0; i < Shape::kElements; ++i) {
      if (is_lower(i)) continue;
      const int row = row_offset(i) + 2 * (lane % 4);
      T* const target = reinterpret_cast<T*>(message().targets[row]);
      const float factor = message().factors[row] * (Shape::kScaled ? unit_ : 1.0f);
      __builtin_assume(__isGlobal(target));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float upper = factor * sums_[part][i], lower = factor * sums_[part][i + 2];
        if (target) store_lines(target + first_dim + kWarpRows * part, upper, lower);
      }
    }
  }

  template <class T>
  KC_DEVICE void store_lines(T* target, float upper, float lower) const {
    if (!has_fp8()) {
      target[0] = from_float(T{}, upper), target[8] = from_float(T{}, lower);
    } else if constexpr (std::is_same_v<T, FP32>) {
      *reinterpret_cast<float2*>(target) = {upper, lower};
    } else {
      *reinterpret_cast<uint32_t*>(target) = pack<T>(upper, lower);
    }
  }

  const Shared<Shape>& shared_;
  int warp_;
  typename Shared<Shape>::Weights::At in_;
  typename Shared<Shape>::Keys::At keys_at_;
  Fragment sums_[kParts];
  uint4 held_[Shape::kHoldsValues ? kProducts : 1];
  float unit_;
};

}  // namespace kernelcut::mla::transposed
