// Decode: attention for sequences with few queries, which is bound by reading K and V.
//
// Each warp streams its keys through a pipeline of its own, with no block-wide barrier. When a KV
// head has more than 16 packed rows, a team of warps takes turns to load and all read every tile.
// With kSharesGpu, the kernel runs beside the prefill kernel of a mixed batch.
#pragma once

#include "cuda/common/key_loads.cuh"
#include "cuda/common/l2.cuh"
#include "cuda/common/runtime.h"
#include "cuda/common/warp_products.cuh"
#include "cuda/decode/partials.cuh"
#include "cuda/decode/staged_scales.cuh"

namespace kernelcut::cuda {

template <class Config>
struct DecodeWarp {
  using Products = WarpProducts<Config, typename Config::KV>;
  using KeyTile = typename Products::KeyTile;
  using ValueTile = typename Products::ValueTile;
  using Queries = typename Products::Queries;

  static constexpr int kKeys = Config::kBlockKeys, kStages = Config::kStages;
  using Scales = StagedScales<kKeys>;
  using RowSoftmax = Softmax<typename Products::Wide, kKeys, Config, Scales>;

  static constexpr bool kMayScaleTokens = RowSoftmax::kMayScaleTokens;
  static constexpr int kScalesAt = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr int kStageBytes = kScalesAt + kMayScaleTokens * Scales::kBytes;
  static constexpr int kQueriesAt = kStages * Config::kWarps * kStageBytes;
  static constexpr int kSharedBytes = kQueriesAt + Config::kWarps * sizeof(Queries);
  static_assert(kSharedBytes <= Config::kMostSharedBytes);

  int team, member, leader;  // the team's size, this warp's place in it, and its first warp
  char* shared;
  int purging;  // loads that are yet to come

  KC_DEVICE uint32_t buffer(int stage, int of_member) const {
    return shared_address(shared) + (stage * Config::kWarps + leader + of_member) * kStageBytes;
  }

  KC_DEVICE void sync_team() const {
    if (team > 1) barrier_sync(leader / 2, 32 * team);
    __syncwarp();
  }

  KC_DEVICE void attend(const KernelParams& p, const Segment& segment,
                        WarpScratch<Config::kHeadDimV>* scratch) {
    const HeadGroup& group = segment.group;
    const int first_row = segment.first_row, first_key = segment.first_tile * kKeys;
    const int end_key = first_key + segment.tiles * kKeys;
    const KeyRange used = group.used_keys<Config>(p);
    const KeyRange keys = {max(used.begin, first_key), min(used.end, end_key)};
    const bool has_rows = first_row < group.rows(p);

    KeyRun<kKeys, Config> run(p, group, first_key + member * kKeys, keys);
    const auto load_next = [&](int stage) {
      if (run.first_key() < end_key) {
        const KeyRun<kKeys, Config> next(p, group, run.first_key() + team * kKeys, keys);
        const uint32_t target = buffer(stage, member);
        const uint64_t policy = purging-- > 0 ? evict_normal() : evict_first();
        run.template copy<KeyTile, Reuse::kNone>(p, group, keys, p.k, p.head_dim_qk, target,
                                                 policy);
        run.template copy<ValueTile, Reuse::kNone>(p, group, keys, p.v, p.head_dim_v,
                                                   target + KeyTile::kBytes, policy);
        if (kMayScaleTokens && p.has_token_scales()) {
          Scales::copy(p, group.kv_head, run.lane_place(p, group), keys.contains(run.lane_key()),
                       target + kScalesAt);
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
    Queries* queries = reinterpret_cast<Queries*>(shared + kQueriesAt) + leader + member;
    RowSoftmax softmax(p, group, first_row, queries->keep(rows));
    typename Products::Output output[1];

#pragma unroll 1
    for (int key = first_key, stage = 0; key < end_key;
         stage = stage + 1 == kStages ? 0 : stage + 1) {
      wait_copies<kStages - 1>();
      sync_team();
#pragma unroll 1
      for (int i = 0; i < team && key < end_key; ++i, key += kKeys) {
        if (!has_rows) continue;
        typename Products::Scores s[1];
        typename Products::Weights weights[1];
        if (kMayScaleTokens && p.has_token_scales())
          softmax.token_scales().read(p, buffer(stage, i) + kScalesAt);
        Products::score(s, queries, buffer(stage, i));
        softmax.weigh_for(output[0].values, p, group, first_row, key, s[0], weights[0]);
        Products::accumulate(output, weights, buffer(stage, i) + KeyTile::kBytes);
      }
      sync_team();
      load_next(stage);
    }

    if (!has_rows) return;
    auto* const own = scratch + DecodeWorkers<Config>::index();
    Partial<Config::kHeadDimV>* partial = nullptr;
    if (segment.is_spread()) {
      partial = fixed_partials(scratch, gridDim.x * Config::kWarps) + segment.first_slot +
                segment.part * segment.slot_stride;
    } else if (segment.tiles_before || segment.tiles_after) {
      partial = segment.tiles_before && segment.parts == 1 ? &own->continued : &own->started;
    }
    store_rows<Config>(p, group, first_row, keys, output[0], softmax, partial);
    if (Config::kGeneral && __builtin_expect(segment.parts > 1 && !segment.is_spread(), 0)) {
      fold_part<Config>(p, group, first_row, own->started, own->continued, !segment.tiles_before,
                        !segment.tiles_after);
    }
  }
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    decode_kernel(const __grid_constant__ KernelParams p, WarpScratch<Config::kHeadDimV>* scratch) {
  extern __shared__ __align__(128) char shared[];
  // The prefill kernel of this call has waited for the inputs, and writes other rows.
  const bool beside_prefill = DecodeSchedule<Config>::beside_prefill(p);
  prefetch_metadata(p);
  if (!beside_prefill) wait_previous_kernel();
  release_next_kernel();

  const DecodeSchedule<Config, Config::kGeneral> schedule(p);
  const int member = schedule.member(), leader = schedule.warp % Config::kWarps - member;
  const int purging = purging_loads(p, DecodeWarp<Config>::kStageBytes * Config::kWarps);
  const bool is_long = schedule.loads() >= 3 * purging;
  DecodeWarp<Config> worker = {schedule.team, member, leader, shared,
                               uniform(is_long ? purging : 0)};
  schedule.for_each_segment(p, [&](const Segment& segment) { worker.attend(p, segment, scratch); });
  // Else the combine kernel does it, while it waits.
  if (Config::kGeneral && !scratch)
    clear_padding(p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  // Whatever waits for this kernel must find the prefill finished too.
  if (beside_prefill && blockIdx.x == 0) wait_previous_kernel();
}

template <class Config>
void decode(const AttentionParams& call, LaunchContext& context) {
  if constexpr (!Config::kGeneral) {
    // Fixed parts are left to the general form too, which keeps the plain one short.
    if (call.general || call.num_splits == 1) return decode<General<Config>>(call, context);
  }
  constexpr int kThreads = 32 * Config::kWarps;
  static Kernel attend(decode_kernel<Config>, kThreads, DecodeWarp<Config>::kSharedBytes);
  static Kernel combine(combine_kernel<Config, Config::kGeneral>, kThreads, 0);

  const KernelParams p = KernelParams::of<Config>(call);
  const int blocks = attend.resident_blocks(context);
  const int warps = blocks * Config::kWarps;
  const int64_t fixed = p.num_splits == 1 ? most_fixed_partials(p, warps) : 0;
  const bool splits = p.num_splits != 1 || fixed > 0;
  const size_t bytes = sizeof(Partial<Config::kHeadDimV>) * (2 * warps + fixed);
  void* scratch = splits ? context.scratch(bytes) : nullptr;
  attend.launch(context, blocks, Start::kEarly, p, scratch);
  if (splits) combine.launch(context, blocks, Start::kEarly, p, scratch);
}

}  // namespace kernelcut::cuda
