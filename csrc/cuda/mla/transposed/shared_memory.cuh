// The shape of the transposed kernel's work, and what its warps share.
#pragma once

#include <algorithm>

#include "cuda/mla/shared_memory.cuh"

namespace kernelcut::mla::transposed {

inline constexpr int kScaledGroupDims = layout_of(RowFormat::kScaled).group_dims;
inline constexpr int kExponentGroupDims = layout_of(RowFormat::kExponent).group_dims;

template <class Config, int kBlockRows, RowFormat kRowFormat>
struct Shape {
  using Q = typename Config::Q;
  using KV = typename Config::KV;
  using O = typename Config::O;
  static constexpr int kRows = kBlockRows, kMostSharedBytes = Config::kMostSharedBytes;
  static constexpr bool kSparse = Config::kSparse, kSharesKeys = Config::kSharesKeys;
  static constexpr bool kGeneral = false;
  static constexpr bool kScaled = kRowFormat == RowFormat::kScaled;
  static constexpr bool kExponents = kRowFormat == RowFormat::kExponent;
  KC_INLINE static constexpr RowLayout layout() { return layout_of(kRowFormat); }
  static constexpr bool kWidensKeys = sizeof(Q) != sizeof(KV);
  // Only two tiles of 16-bit keys fit, so the summers take V into registers during its softmax.
  static constexpr bool kHoldsValues = !kIsFp8<KV>;
  static constexpr int kMainDims = kExponents ? layout_of(kRowFormat).fp8_dims : kLatentDims;
  using Rope = std::conditional_t<kScaled || kExponents, BF16, KV>;
  using Weight = std::conditional_t<kExponents, BF16, Widened<KV>>;  // and what FP8 widens to

  // A thread's part of 64 keys or dims by all the rows. Element i is in line lane / 4, or eight
  // further on if is_lower(i), of its warp's 16.
  static constexpr int kElements = kRows / 2;
  using Fragment = float[kElements];

  struct Keys {
    using Latent = Tile<KV, kKeys, kLatentDims>;
    using Rest = Tile<Rope, kKeys, kRopeDims>;
    static constexpr int kDescaleWords =
        kScaled || kExponents ? layout_of(kRowFormat).descale_bytes() / 4 : 0;
    static constexpr int kRopeAt = Latent::kBytes, kDescalesAt = kRopeAt + Rest::kBytes;
    static constexpr int kBytes = kDescalesAt + (kDescaleWords ? 1024 : 0);

    KC_DEVICE static uint32_t descale(uint32_t tile, int word, int key) {
      return tile + kDescalesAt + (word * kKeys + key) * 4;
    }
  };
};

KC_DEVICE constexpr int is_lower(int element) { return element / 2 % 2; }

// The block's row that an element of a Fragment belongs to, less 2 * (lane % 4).
KC_DEVICE constexpr int row_offset(int element) { return element / 4 * 8 + element % 2; }

// What the scorer tells the summers with each slot of the ring of weights.
enum class Step : int { kAdd, kShrinkAndAdd, kStoreOutput, kStorePartial, kStop };

template <class Shape>
struct Shared {
  static constexpr int kRows = Shape::kRows;
  static constexpr int kQueryStages = kRows < 64 ? 2 : 1;
  using Queries = Ring<Tile<typename Shape::Q, kRows, Shape::kMainDims + kRopeDims>, kQueryStages>;
  using Weights = Ring<Tile<typename Shape::Weight, kRows, kKeys>, 2>;
  static constexpr int kControlBytes = 4608, kMostStages = 4;
  static constexpr int kRoom =
      Shape::kMostSharedBytes - kControlBytes - Queries::kTileBytes - Weights::kTileBytes;
  static constexpr int kStages = std::min(kMostStages, kRoom / Shape::Keys::kBytes);
  using Keys = Ring<typename Shape::Keys, kStages>;

  struct alignas(16) Message {
    char* targets[kRows];  // of a store; null for the rows past the end
    float factors[kRows];  // by which the sums shrink, or are stored
    Step step;
  };

  // The scorer's own.
  struct alignas(16) RowStates {
    float unit[kRows];  // turns a product into a logit
    float max[kRows];   // may trail the true one
    float of_warps[4][kRows];
    KeyRange seen[kRows];
  };

  struct Control {
    Message messages[2];
    RowStates rows;
    uint64_t barriers[(Queries::kBarrierBytes + Weights::kBarrierBytes + Keys::kBarrierBytes) / 8];
    uint64_t scored[kStages];
    uint16_t present[kStages][kKeys / kWarpRows];  // a bit for each key that was named
    Segment segments[2 * kQueryStages];  // announced with their queries; no tiles ends the work
    Progress progress[4];                // of each producing warp, while it loads
  };

  static constexpr int kControlAt = Queries::kTileBytes + Weights::kTileBytes + Keys::kTileBytes;
  static constexpr int kBytes = kControlAt + sizeof(Control);
  static_assert(sizeof(Control) <= kControlBytes && kStages >= 2);

  Queries queries;
  Weights weights;
  Keys keys;
  Control& control;

  KC_DEVICE explicit Shared(char* memory)
      : control(*reinterpret_cast<Control*>(memory + kControlAt)) {
    queries = {shared_address(memory), shared_address(control.barriers)};
    weights = {queries.tiles + Queries::kTileBytes, queries.barriers + Queries::kBarrierBytes};
    keys = {weights.tiles + Weights::kTileBytes, weights.barriers + Weights::kBarrierBytes};
  }

  // Summers that hold values read them after this. Sooner, they would slow the scorer's products.
  KC_DEVICE Barrier scored(typename Keys::At at) const {
    return {shared_address(&control.scored[at.stage])};
  }

  KC_DEVICE void init() const {
    queries.init(4, 4);
    weights.init(4, 8);
    keys.init(4, 8);
    for (uint32_t stage = 0; stage < kStages; ++stage) scored({stage}).init(4);
  }
};

// Calls visit(i, value) for each element of a Fragment, with its row's value in `by_row`.
template <int kRows, class Visit>
KC_DEVICE void with_row_values(const float (&by_row)[kRows], Visit visit) {
  const float2* own = reinterpret_cast<const float2*>(by_row) + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kRows / 2; i += 4) {
    const float2 two = own[i];
    visit(i, two.x), visit(i + 1, two.y), visit(i + 2, two.x), visit(i + 3, two.y);
  }
}

template <class T>
KC_DEVICE T shared_value(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

}  // namespace kernelcut::mla::transposed
