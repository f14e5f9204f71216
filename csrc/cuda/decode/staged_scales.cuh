// The descales of a tile's keys, which come to shared memory together with the tile. Decode keeps
// the memory's queues full, so a load that started any later would be waited for.
#pragma once

#include "cuda/common/token_scales.cuh"

namespace kernelcut::cuda {

template <int kKeys>
class StagedScales : public LaneScales<kKeys> {
 public:
  static_assert(kKeys <= 32);
  // For K and for V: the aligned word that holds the descale, and the bit at which it starts.
  static constexpr int kKeyBytes = 16, kBytes = kKeys * kKeyBytes;

  // Each lane names one key. Those that are not `used` get zeros.
  KC_DEVICE static void copy(const KernelParams& p, int kv_head, KeyPlace at, bool used,
                             uint32_t target) {
    if (lane_index() >= kKeys) return;
    const auto one = [&](const TokenScalars& scales, uint32_t to) {
      if (!scales.of_page.data) return;
      const int size = scales.of_page.format == HeadScalars::Format::kFP32 ? 4 : 2;
      const char* source = static_cast<const char*>(scales.of_page.data) +
                           size * scales.index(at.page, at.slot, kv_head);
      const int skipped = reinterpret_cast<uintptr_t>(source) % 4;
      copy_first_bytes<4>(to, source - skipped, used ? skipped + size : 0);
      store_shared(to + 4, 8 * skipped);
    };
    const uint32_t own = target + lane_index() * kKeyBytes;
    one(p.k_scales, own), one(p.v_scales, own + 8);
  }

  KC_DEVICE void read(const KernelParams& p, uint32_t source) {
    const uint4 own = load_shared<uint4>(source + lane_index() % kKeys * kKeyBytes);
    this->k_[0] = p.k_scales.of_page.data ? p.k_scales.value(own.x >> own.y) : 1.0f;
    this->v_[0] = p.v_scales.of_page.data ? p.v_scales.value(own.z >> own.w) : 1.0f;
  }

  // The kernel has called read() already.
  KC_DEVICE void load(const KernelParams&, const HeadGroup&, int) {}
};

}  // namespace kernelcut::cuda
