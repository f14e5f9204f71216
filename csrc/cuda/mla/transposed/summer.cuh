// The two warpgroups that sum V under the scorer's weights. A warp has 64 dims and all the rows.
#pragma once

#include "common/rounding.h"
#include "cuda/mla/transposed/shared_memory.cuh"

namespace kernelcut::mla::transposed {

template <class Shape>
class Summer {
 public:
  KC_DEVICE Summer(const Shared<Shape>& shared, int warp) : shared_(shared), warp_(warp) {}

  KC_DEVICE void run() {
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
      }
      step == Step::kStoreOutput ? store<typename Shape::O>() : store<FP32>();
      end_step();
    }
  }

 private:
  using KV = typename Shape::KV;
  using Fragment = typename Shape::Fragment;
  using Latent = typename Shape::Keys::Latent;
  static constexpr int kWarpDims = 64, kParts = kWarpDims / kWarpRows;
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

  // Two parts' values are widened while the two before them are multiplied.
  KC_DEVICE void add_tile() {
    using Product = Wgmma<typename Shape::Weight, Shape::kRows, false>;
    const uint32_t keys = shared_.keys.tile(keys_at_);
    const Operand<typename Shared<Shape>::Weights::Tile> weights(
        uniform(shared_.weights.tile(in_)));
    const uint32_t descales = Shape::kScaled ? relative_descales(keys) : 0;
    uint32_t stored[sizeof(KV)][4];
    load(stored, keys, 0, 0);
#pragma unroll
    for (Fragment& part : sums_) pin(part);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int step = i / 2, part = i % 2 * 2;
      uint4 values[2];
      to_operands(values, stored, descales, step);
      if (i + 1 < 2 * kSteps) load(stored, keys, (i + 1) / 2, 2 - part);
      pin(values);
      begin_products();
      Product::run(sums_[part], values[0], weights.columns(step), true);
      Product::run(sums_[part + 1], values[1], weights.columns(step), true);
      commit_products();
      wait_products<1>();
    }
    shared_.keys.empty(keys_at_).arrive();
    keys_at_.advance();
    wait_products<0>();
#pragma unroll
    for (Fragment& part : sums_) pin(part);
  }

  // A warp's dims share a descale for each key. They are counted in a unit that follows the
  // largest so far, and keeps its product with any FP8 value within FP16. Lane i gets those of
  // keys 2i and 2i + 1.
  KC_DEVICE uint32_t relative_descales(uint32_t keys) {
    const int group = warp_ * kWarpDims / ScaledRow::kGroupDims;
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

  // 16 keys of two parts.
  KC_DEVICE void load(uint32_t (&stored)[sizeof(KV)][4], uint32_t keys, int step, int part) const {
    const int lane = lane_index(), byte = warp_ * kWarpDims * sizeof(KV);
    const int key = kIsFp8<KV> ? lane % 16 : lane / 16 * 8 + lane % 8;
    const int chunk = byte / 16 + (kIsFp8<KV> ? lane / 16 : lane / 8 % 2);
    const uint32_t first = keys + byte / 128 * Latent::kBlockBytes + Latent::offset(key, chunk);
#pragma unroll
    for (int i = 0; i < sizeof(KV); ++i) {
      load_matrices_transposed(stored[i], (first ^ (part + i) * 16 * sizeof(KV)) + step * 16 * 128);
    }
  }

  // FP8 values are transposed in pairs, so a lane's two lines are neighbouring dims.
  KC_DEVICE static void to_operands(uint4 (&values)[2], const uint32_t (&stored)[sizeof(KV)][4],
                                    uint32_t descales, int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kIsFp8<KV>) {
        const auto eight_keys = [&](int half) {
          uint2 two = widen<FP16, KV>(__byte_perm(stored[0][2 * i + half], 0, 0x3120));
          if constexpr (Shape::kScaled) {
            const uint32_t own =
                __shfl_sync(kAllLanes, descales, 8 * step + 4 * half + lane_index() % 4);
            asm("mul.rn.f16x2 %0, %0, %2; mul.rn.f16x2 %1, %1, %2;"
                : "+r"(two.x), "+r"(two.y)
                : "r"(own));
          }
          return two;
        };
        const uint2 early = eight_keys(0), late = eight_keys(1);
        values[i] = {early.x, early.y, late.x, late.y};
      } else {
        values[i] = {stored[i][0], stored[i][1], stored[i][2], stored[i][3]};
      }
    }
  }

  template <class T>
  KC_DEVICE void store() const {
    const int lane = fresh_lane_index();
    const int first_dim = warp_ * kWarpDims + lane / 4 * (kIsFp8<KV> ? 2 : 1);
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
  KC_DEVICE static void store_lines(T* target, float upper, float lower) {
    if constexpr (!kIsFp8<KV>) {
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
  float unit_;
};

}  // namespace kernelcut::mla::transposed
