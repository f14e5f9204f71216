// Decode: attention for sequences with few queries, which is bound by reading K and V.
//
// Each warp streams its keys through a pipeline of its own, with no block-wide barrier. When a KV
// head has more than 16 packed rows, a team of warps takes turns to load and all read every tile.
#pragma once

#include "cuda/decode/partials.cuh"
#include "cuda/decode/schedule.cuh"
#include "cuda/mixed_batch.cuh"
#include "cuda/runtime.h"
#include "cuda/warp_products.cuh"

namespace kernelcut::cuda {

template <class Config>
struct DecodeWarp {
  using KV = typename Config::KV;
  using Products = WarpProducts<Config>;
  using KeyTile = typename Products::KeyTile;
  using ValueTile = typename Products::ValueTile;
  using Schedule = DecodeSchedule<Config::kBlockKeys, Config::kWarps>;

  static constexpr int kKeys = Config::kBlockKeys, kStages = Config::kStages;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr int kQueriesAt = kStages * Config::kWarps * kStageBytes;
  static constexpr int kSharedBytes =
      kQueriesAt + Config::kWarps * sizeof(typename Products::Queries);
  static_assert(kSharedBytes <= (Config::kHopper ? 227 : 99) * 1024);

  int team, member, leader;  // the team's size, this warp's place in it, and its first warp
  char* shared;

  KC_DEVICE uint32_t buffer(int stage, int of_member) const {
    return shared_address(shared) + (stage * Config::kWarps + leader + of_member) * kStageBytes;
  }

  KC_DEVICE void sync_team() const {
    if (team == 1) {
      __syncwarp();
    } else {
      barrier_sync(leader / 2, 32 * team);
    }
  }

  KC_DEVICE void attend(const KernelParams& p, const Segment& segment, int kv_head, int first_row,
                        WarpScratch<Config::kHeadDimV>& scratch) const {
    const HeadGroup group = {segment.sequence, kv_head};
    const KeyRange all = group.sequence.used_keys(p);
    const int first_key = segment.first_tile * kKeys;
    const KeyRange keys = {max(all.begin, first_key),
                           min(all.end, first_key + segment.tiles * kKeys)};
    const bool has_rows = first_row < group.rows(p);

    int lane_key = first_key + member * kKeys + lane_index() % kKeys;
    int page = group.key_page(p, lane_key, keys);
    auto* queries =
        reinterpret_cast<typename Products::Queries*>(shared + kQueriesAt) + leader + member;
    queries->load(p, group, first_row);
    Softmax softmax(p, group, first_row);
    typename Products::Output output[1];

    // The first kStages rounds only load.
    int stage = 0;
#pragma unroll 1
    for (int tile = -kStages * team; tile < segment.tiles; tile += team) {
      if (tile >= 0) {
        wait_copies<kStages - 1>();
        sync_team();
        const int ready = has_rows ? min(team, segment.tiles - tile) : 0;
#pragma unroll 1
        for (int i = 0; i < ready; ++i) {
          float s[1][Products::kScores], correction[2];
          Products::score(s, queries, buffer(stage, i));
          if (softmax.weigh(p, group, first_row, first_key + (tile + i) * kKeys, s[0],
                            correction)) {
            scale_rows(output[0].values, correction);
          }
          Products::accumulate(output, s, buffer(stage, i) + KeyTile::kBytes);
        }
        sync_team();
      }
      if (tile + kStages * team + member < segment.tiles) {
        const KV* k = group.key_row<KV>(p, p.k, page, lane_key);
        const KV* v = group.key_row<KV>(p, p.v, page, lane_key);
        lane_key += team * kKeys;
        page = group.key_page(p, lane_key, keys);
        const uint32_t target = buffer(stage, member);
        constexpr Reuse kReuse = Config::kStream ? Reuse::kNone : Reuse::kLikely;
        gather_rows<KeyTile, kKeys, kReuse>(target, 0, k, p.head_dim_qk, p.narrow_kv);
        gather_rows<ValueTile, kKeys, kReuse>(target + KeyTile::kBytes, 0, v, p.head_dim_v,
                                              p.narrow_kv);
      }
      commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }

    if (!has_rows) return;
    if (segment.parts == 1) {
      const uint32_t suspects = store_output<Config>(p, group, first_row, output[0], softmax);
      repair_output<Config>(p, group, first_row, suspects, softmax);
    } else {
      store_partial<Config>(p, group, first_row, keys, output[0], softmax,
                            segment.part ? scratch.continued : scratch.started);
    }
  }
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    decode_kernel(const __grid_constant__ KernelParams p, WarpScratch<Config::kHeadDimV>* scratch) {
  extern __shared__ __align__(128) char shared[];
  // The prefill kernel of this call has waited for the inputs, and writes other rows.
  const bool beside_prefill = Config::kHopper && shares_gpu(p);
  if (!beside_prefill) wait_previous_kernel();
  release_next_kernel();

  int blocks = gridDim.x;
  if (beside_prefill) {
    blocks = max(1, decode_blocks(decode_share(p, sizeof(typename Config::KV)), blocks));
  }
  const int warp = blockIdx.x * Config::kWarps + warp_index(), warps = blocks * Config::kWarps;
  scratch += warp;
  if (lane_index() == 0) scratch->handover = {};
  if (warp >= warps) return;

  const typename DecodeWarp<Config>::Schedule schedule(p, warps);
  const int team = schedule.team, team_bits = __ffs(team) - 1, member = warp & (team - 1);
  const DecodeWarp<Config> worker = {team, member, warp % Config::kWarps - member, shared};
  // A team gets a second job only if there is one range, so nothing is split then.
  for (int job = warp >> team_bits; job < schedule.ranges * schedule.columns;
       job += warps >> team_bits) {
    const int column = job % schedule.columns, kv_head = column / schedule.row_blocks;
    const int team_row = column % schedule.row_blocks * team * 16;
    const int first_row = team_row + 16 * member;
    schedule.for_each_segment(p, job / schedule.columns, [&](const Segment& segment) {
      const HeadGroup group = {segment.sequence, kv_head};
      if (team_row >= group.rows(p)) return;
      if (segment.part > 0 && first_row < group.rows(p) && lane_index() == 0) {
        scratch->handover = {group, first_row, segment.part, segment.parts,
                             schedule.columns * team};
      }
      worker.attend(p, segment, kv_head, first_row, *scratch);
    });
  }
  // Whatever waits for this kernel must find the prefill finished too.
  if (beside_prefill && warp == 0) wait_previous_kernel();
}

template <class Config>
void decode(const AttentionParams& call, LaunchContext& context) {
  using Scratch = WarpScratch<Config::kHeadDimV>;
  constexpr int kThreads = 32 * Config::kWarps;
  static Kernel attend(decode_kernel<Config>, kThreads, DecodeWarp<Config>::kSharedBytes);
  static Kernel combine(combine_kernel<Config>, kThreads, 0);

  const KernelParams p = KernelParams::of<Config>(call);
  const int blocks = attend.resident_blocks(context);
  void* scratch = context.scratch(sizeof(Scratch) * blocks * Config::kWarps);
  const Start start = Config::kHopper ? Start::kEarly : Start::kInOrder;
  attend.launch(context, blocks, start, p, scratch);
  if (p.num_splits != 1) combine.launch(context, blocks, start, p, scratch);
}

}  // namespace kernelcut::cuda
