// A warpgroup that computes 64 rows of each work item.
//
// The tensor cores stay busy through the softmax in two ways: one tile's softmax runs while the
// tile before is multiplied by V, and the warpgroups take turns to start their products.
#pragma once

#include "cuda/output.cuh"
#include "cuda/sm90/shared_memory.cuh"

namespace kernelcut::sm90 {

template <class Config>
class Consumer {
 public:
  KC_DEVICE Consumer(const KernelParams& p, SharedMemory<Config> shared)
      : p_(p), shared_(shared), warp_(warp_index() - 4) {}

  KC_DEVICE void run() {
    if (warp_ / 4 == Config::kConsumers - 1) pass_turn();
    for (uint32_t item = 0;; ++item) {
      shared_.queries.wait_full(item);
      const int tiles = uniform(shared_.work(item).tiles);
      if (tiles == 0) return;
      attend(item, tiles);
    }
  }

 private:
  using Shared = SharedMemory<Config>;
  using Q = typename Config::Q;
  using Weight = typename Shared::ValueTile::Element;
  static constexpr int kKeys = Config::kBlockKeys;
  static constexpr int kQuerySteps = Shared::QueryTile::kChunks / 2;
  using Queries = uint4[Config::kQueryInRegisters ? kQuerySteps : 1];
  using Scores = float[kKeys / 2];
  using Weights = uint4[kKeys / 16];
  using Output = Accumulator<Config::kHeadDimV, false>;

  KC_DEVICE void attend(uint32_t item, int tiles) {
    const Work& work = shared_.work(item);
    const int first_row = work.first_row + 16 * warp_;
    int key = uniform(work.last_key_tile);
    Queries queries;
    Scores s;
    Weights weights;
    float correction[2];

    if constexpr (Config::kQueryInRegisters) read_queries(queries, item);
    // What cp.async wrote needs a fence before wgmma reads it, and the fence is slow.
    const TileRange& boxed = work.boxed;
    shared_.keys.wait_full(step_);
    if (!Config::kQueryInRegisters || !boxed.contains(0)) fence_async_proxy();
    start_scores(s, queries, step_);
    Softmax softmax(p_, work.group, first_row);
    Output output;
    wait_products<0>();
    release_scored(s, step_, item, tiles == 1);
    softmax.weigh(p_, work.group, first_row, key, s, correction);
    pack(weights, s);

#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile, ++step_) {
      key -= kKeys;
      shared_.keys.wait_full(step_ + 1);
      shared_.values.wait_full(step_);
      if (!boxed.covers(tile - 1, 2)) fence_async_proxy();
      wait_turn();
      start_scores(s, queries, step_ + 1);
      start_values(output, weights, step_);
      pass_turn();
      wait_products<1>();
      release_scored(s, step_ + 1, item, tile == tiles - 1);
      const bool raised = softmax.weigh(p_, work.group, first_row, key, s, correction);
      pin(s);
      // The branch also keeps ptxas from moving the wait for V's product ahead of the exponents.
      if (!Config::kLateWait) finish_values(output, step_);
      if (raised) {
        wait_products<0>();
        pin(output.values);
        scale_rows(output.values, correction);
      }
      if (Config::kLateWait) finish_values(output, step_);
      pack(weights, s);
    }

    shared_.values.wait_full(step_);
    if (!boxed.contains(tiles - 1)) fence_async_proxy();
    start_values(output, weights, step_);
    finish_values(output, step_++);
    const uint32_t suspects = store_output<Config>(p_, work.group, first_row, output, softmax);
    repair_output<Config>(p_, work.group, first_row, suspects, softmax);
  }

  KC_DEVICE void read_queries(Queries& queries, uint32_t item) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int i = 0; i < kQuerySteps; ++i) {
      uint32_t r[4];
      load_matrices(r, shared_.queries.tile(item) + pair_offset<typename Shared::QueryTile>(
                                                        16 * warp_ + lane % 16, lane / 16, i));
      queries[i] = {r[0], r[1], r[2], r[3]};
    }
    pin(queries);
    shared_.queries.empty(item).arrive();
  }

  KC_DEVICE void start_scores(Scores& s, Queries& queries, uint32_t step) const {
    const Operand<typename Shared::QueryTile> q(shared_.queries.tile(0) + warp_ / 4 * 64 * 128);
    const Operand<typename Shared::KeyTile> k(shared_.keys.tile(step));
    begin_products();
#pragma unroll
    for (int i = 0; i < kQuerySteps; ++i) {
      if constexpr (Config::kQueryInRegisters) {
        Wgmma<Q, kKeys, false>::run(s, queries[i], k.columns(i), i > 0);
      } else {
        Wgmma<Q, kKeys, false>::run(s, q.columns(i), k.columns(i), i > 0);
      }
    }
    commit_products();
  }

  KC_DEVICE void release_scored(Scores& s, uint32_t step, uint32_t item, bool last) const {
    pin(s);
    shared_.keys.empty(step).arrive();
    if (!Config::kQueryInRegisters && last) shared_.queries.empty(item).arrive();
  }

  KC_DEVICE static void pack(Weights& weights, const Scores& s) {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) weights[i] = pack_weights<Weight>(s, i);
    pin(weights);
  }

  KC_DEVICE void start_values(Output& output, Weights& weights, uint32_t step) const {
    const Operand<typename Shared::ValueTile> v(shared_.values.tile(step));
    pin(output.values);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      Wgmma<Weight, Config::kHeadDimV, true>::run(output.values, weights[i], v.rows(i), true);
    }
    commit_products();
  }

  KC_DEVICE void finish_values(Output& output, uint32_t step) const {
    wait_products<0>();
    pin(output.values);
    shared_.values.empty(step).arrive();
  }

  KC_DEVICE void wait_turn() const {
    if (Config::kTurns) barrier_sync(kFirstTurnBarrier + warp_ / 4, 256);
  }

  KC_DEVICE void pass_turn() const {
    const int next = warp_ / 4 + 1 == Config::kConsumers ? 0 : warp_ / 4 + 1;
    if (Config::kTurns) barrier_arrive(kFirstTurnBarrier + next, 256);
  }

  const KernelParams& p_;
  SharedMemory<Config> shared_;
  int warp_;           // among the consumers' warps
  uint32_t step_ = 0;  // key tiles so far, over all items
};

}  // namespace kernelcut::sm90
