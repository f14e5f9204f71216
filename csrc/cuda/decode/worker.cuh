// A warp of the decode kernel, which takes 16 rows through a piece of their keys.
//
// Each warp streams its keys through a pipeline of its own, with no block-wide barrier. When a KV
// head has more than 16 packed rows, a team of warps takes turns to load and all read every tile.
#pragma once

#include "cuda/common/key_loads.cuh"
#include "cuda/common/l2.cuh"
#include "cuda/decode/splits.cuh"
#include "cuda/decode/staged_scales.cuh"
#include "cuda/decode/warpgroup_step.cuh"

namespace kernelcut::cuda {

template <class Config>
class DecodeWarp {
  static constexpr int kKeys = Config::kBlockKeys, kStages = Config::kStages;
  static constexpr int kWarps = Config::kWarps;
  // The warps' tiles of a stage are then rows of one, and else they follow one another.
  static constexpr bool kUsesWgmma = Config::kUsesWgmma && Config::kSharesKeys && !Config::kGeneral;

  using Products = WarpProducts<Config, typename Config::KV, kKeys*(kUsesWgmma ? kWarps : 1)>;
  using KeyTile = typename Products::KeyTile;
  using ValueTile = typename Products::ValueTile;
  using Queries = typename Products::Queries;
  using Scales = StagedScales<kKeys>;
  using RowSoftmax = Softmax<typename Products::Wide, kKeys, Config, Scales>;

  static constexpr bool kMayScaleTokens = RowSoftmax::kMayScaleTokens;
  static constexpr int kValuesAt = KeyTile::kBytes * (kUsesWgmma ? kWarps : 1);
  static constexpr int kScalesAt = KeyTile::kBytes + ValueTile::kBytes;

 public:
  static constexpr int kStageBytes = kWarps * (kScalesAt + kMayScaleTokens * Scales::kBytes);
  static constexpr int kSharedBytes = kStages * kStageBytes + kWarps * sizeof(Queries);

  // `place` counts within the block.
  KC_DEVICE DecodeWarp(char* shared, int place) : shared_(shared), place_(place) {}

  // Each group of warps that there can be has a barrier of its own.
  KC_DEVICE void sync(int warps) const {
    if (warps > 1) barrier_sync((kWarps + place_) >> (__ffs(warps) - 1), 32 * warps);
    __syncwarp();
  }

  KC_DEVICE void purge_if_long(const KernelParams& p, int loads) {
    const int purging = purging_loads(p, kStageBytes);
    purging_ = uniform(loads >= 3 * purging ? purging : 0);
  }

  // Its rows start at `first_row`. find_target() says where among the splits they go, if anywhere.
  template <class FindTarget>
  KC_DEVICE void attend(const KernelParams& p, const Piece& piece, const HeadGroup& group,
                        int first_row, const Splits<Config::kHeadDimV>& splits,
                        FindTarget find_target) {
    const int team = piece.team, member = place_ & (team - 1);
    const int first_key = piece.first_tile * kKeys, end_key = first_key + piece.tiles * kKeys;
    const KeyRange used = group.used_keys<Config>(p);
    const KeyRange keys = {max(used.begin, first_key), min(used.end, end_key)};
    const bool has_rows = first_row < group.rows(p);
    const bool in_warpgroup =
        kUsesWgmma && team >= 4 && first_row - member % 4 * 16 < group.rows(p);

    KeyRun<kKeys, Config> run(p, group, first_key + member * kKeys, keys);
    const auto load_next = [&](int stage) {
      if (run.first_key() < end_key) {
        const KeyRun<kKeys, Config> next(p, group, run.first_key() + team * kKeys, keys);
        const uint32_t tile = buffer(stage, place_);
        const uint64_t policy = purging_-- > 0 ? evict_normal() : evict_first();
        run.template copy<KeyTile, Reuse::kNone>(p, group, keys, p.k, p.head_dim_qk, tile, policy);
        run.template copy<ValueTile, Reuse::kNone>(p, group, keys, p.v, p.head_dim_v,
                                                   tile + kValuesAt, policy);
        if (kMayScaleTokens && p.has_token_scales()) {
          Scales::copy(p, group.kv_head, run.lane_place(p, group), keys.contains(run.lane_key()),
                       tile + kScalesAt);
        }
        run = next;
      }
      commit_copies();
    };

    // The queries are asked for first, and looked at only once the keys are on their way.
    typename Queries::Rows rows;
    Queries::fetch(rows, p, group, first_row);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) load_next(stage);
    const int target = find_target();
    Queries* queries = reinterpret_cast<Queries*>(shared_ + kStages * kStageBytes) + place_;
    RowSoftmax softmax(p, group, first_row, queries->keep(rows));
    typename Products::Output output[1];

#pragma unroll 1
    for (int key = first_key, stage = 0; key < end_key;
         stage = stage + 1 == kStages ? 0 : stage + 1) {
      wait_copies<kStages - 1>();
      if constexpr (kUsesWgmma) {
        if (team >= 4) sm90::fence_async_proxy();
      }
      sync(team);
#pragma unroll 1
      for (int i = 0; i < team && key < end_key; ++i, key += kKeys) {
        const uint32_t tile = buffer(stage, place_ - member + i);
        if constexpr (kUsesWgmma) {
          constexpr int kTiles = kWarpgroupKeys / kKeys;
          // The first keys set the maximum, which takes the way below.
          if (in_warpgroup && i % kTiles == 0 && key > first_key &&
              key + kWarpgroupKeys <= end_key &&
              (try_as_warpgroup<Config, Products>(*queries, tile, tile + kValuesAt, key, softmax,
                                                  output[0]) ||
               !has_rows)) {
            i += kTiles - 1, key += kWarpgroupKeys - kKeys;
            continue;
          }
        }
        if (!has_rows) continue;
        typename Products::Scores s[1];
        typename Products::Weights weights[1];
        if (kMayScaleTokens && p.has_token_scales())
          softmax.token_scales().read(p, tile + kScalesAt);
        Products::score(s, queries, tile);
        softmax.weigh_for(output[0].values, p, group, first_row, key, s[0], weights[0]);
        Products::accumulate(output, weights, tile + kValuesAt);
      }
      sync(team);
      load_next(stage);
    }
    if (has_rows)
      store_rows<Config>(p, group, first_row, keys, output[0], softmax, splits.at(target));
  }

 private:
  KC_DEVICE uint32_t buffer(int stage, int place) const {
    constexpr int kStride = kUsesWgmma ? kKeys * 128 : kStageBytes / kWarps;
    return shared_address(shared_) + stage * kStageBytes + place * kStride;
  }

  char* shared_;
  int place_;
  int purging_ = 0;  // loads that are yet to come
};

}  // namespace kernelcut::cuda
