// What the warps of the latent attention kernel share.
#pragma once

#include "cuda/mla/params.cuh"
#include "cuda/prefill_sm90/shared_memory.cuh"

namespace kernelcut::mla {

using namespace sm90;

// The queries and two tiles of keys fill shared memory. Each half of a tile has a ring of its own,
// so that it is loaded again as soon as its one consumer is done with it.
template <class T>
struct Shared {
  using Queries = Ring<Tile<T, kRows, kLatentDims + kRopeDims>, 1>;
  using Left = Ring<Tile<T, kKeys, kHalfDims + kRopeDims>, 2>;  // the rope comes last
  using Right = Ring<Tile<T, kKeys, kHalfDims>, 2>;
  using At = typename Left::At;
  static constexpr int kBlockBytes = Left::Tile::kBlockBytes, kHalfBytes = Right::Tile::kBytes;

  // A tile's softmax on its way from the leader to the follower, thread by thread.
  struct Handover {
    uint4 weights[kSteps][128];
    float4 max_and_sum[128];
  };

  struct Control {
    Handover handover;
    uint64_t barriers[(Queries::kBarrierBytes + Left::kBarrierBytes + Right::kBarrierBytes) / 8];
    uint16_t present[2][kKeys / kWarpRows];  // for each stage, a bit for each key that was named
    Segment segments[2];                     // announced with their queries; no tiles ends the work
    Progress progress[4];                    // of each producing warp, while it loads
  };

  static constexpr int kControlAt = Queries::kTileBytes + Left::kTileBytes + Right::kTileBytes;
  static constexpr int kBytes = kControlAt + sizeof(Control);

  Queries queries;
  Left left;
  Right right;
  Control& control;

  KC_DEVICE explicit Shared(char* memory)
      : control(*reinterpret_cast<Control*>(memory + kControlAt)) {
    queries = {shared_address(memory), shared_address(control.barriers)};
    left = {queries.tiles + Queries::kTileBytes, queries.barriers + Queries::kBarrierBytes};
    right = {left.tiles + Left::kTileBytes, left.barriers + Left::kBarrierBytes};
  }

  KC_DEVICE uint64_t present(At at) const {
    return *reinterpret_cast<const uint64_t*>(control.present[at.stage]);
  }

  KC_DEVICE void init() const {
    queries.init(4, 8);
    left.init(4, 4);
    right.init(4, 4);
    fence_async_proxy();
  }
};

// Named barriers; 0 is __syncthreads().
enum NamedBarrier { kHandoverFull = 1, kHandoverEmpty, kScoringWarps };

}  // namespace kernelcut::mla
