// Decode: a block's keys are split among work-groups, and a second kernel combines their states.
#pragma once

#include <algorithm>

#include "sycl/attention/attend.h"

namespace kernelcut::xpu {

// The states of every split of every row, in scratch memory.
template <class Config>
class Partials {
 public:
  Partials(const AttentionParams& p, LaunchContext& context, int device_sub_groups)
      : by_sequence_(int64_t{p.batch} * p.max_queries < p.total_q) {
    const int64_t rows = int64_t{by_sequence_ ? p.batch * p.max_queries : p.total_q} * p.heads;
    const int64_t bytes = rows * sizeof(State);
    splits_ = std::clamp<int64_t>(kMostBytes / bytes, 1, wanted_splits(p, device_sub_groups));
    if (splits_ > 1) states_ = static_cast<State*>(context.scratch(splits_ * bytes));
  }

  KC_INLINE int splits() const { return splits_; }

  // An equal share of whole tiles. It may be empty.
  KC_INLINE KeyRange share(KeyRange keys, int split) const {
    const int first = keys.begin / kKeys;
    const int64_t tiles = ceil_div(keys.end, kKeys) - first;
    const auto start = [&](int index) {
      return clamp_to((first + tiles * index / splits_) * kKeys, keys.begin, keys.end);
    };
    return {start(split), start(split + 1)};
  }

  KC_INLINE void store(const AttentionParams& p, const Block<Config>& block, const WorkItem& me,
                       const RowStates<Config>& rows) const {
    rows.for_each(p, block, me, [&](int r, Row row) {
      State& state = splits_of(p, block.sequence, row)[me.group(kSplitAxis)];
      if (me.lane() == 0) state.max = rows.max[r], state.sum = rows.sum[r];
      KC_UNROLL
      for (int c = 0; c < kColumns; ++c) state.values[c][me.lane()] = rows.values[r][c];
    });
  }

  KC_INLINE RowStates<Config> combined(const AttentionParams& p, const Block<Config>& block,
                                       const WorkItem& me) const {
    RowStates<Config> rows;
    rows.for_each(p, block, me, [&](int r, Row row) {
      const State* states = splits_of(p, block.sequence, row);
      for (const State* state = states; state < states + splits_; ++state) {
        const float weight = Math::exp(state->max - rows.raise(r, state->max));
        rows.sum[r] += weight * state->sum;
        KC_UNROLL
        for (int c = 0; c < kColumns; ++c)
          rows.values[r][c] += weight * state->values[c][me.lane()];
      }
    });
    return rows;
  }

 private:
  static constexpr int kKeys = Config::kBlockKeys, kColumns = RowStates<Config>::kColumns;
  static constexpr int kFewestKeys = 256;  // below this, a split saves less than combining costs
  static constexpr int64_t kMostBytes = 64 << 20;

  struct alignas(64) State {
    float values[kColumns][kLanes];
    float max, sum;
  };

  // From the tensors' sizes, because a GPU's lengths are never read back.
  static int64_t wanted_splits(const AttentionParams& p, int device_sub_groups) {
    if (p.num_splits) return p.num_splits;
    const int64_t capacity = int64_t{p.page_size} * (p.block_table ? p.table_width : 1);
    const int64_t unsplit = int64_t{p.batch} * p.kv_heads * Config::kSubGroups;
    const int64_t to_fill = (device_sub_groups + unsplit - 1) / unsplit;
    return std::clamp<int64_t>(capacity / kFewestKeys, 1, to_fill);
  }

  KC_INLINE State* splits_of(const AttentionParams& p, const Sequence& s, Row row) const {
    const int64_t token = (by_sequence_ ? s.index * p.max_queries : s.q_start) + row.query;
    return states_ + (token * p.heads + row.head) * splits_;
  }

  bool by_sequence_;  // leaves out the rows of a mixed batch's long sequences
  int splits_;
  State* states_ = nullptr;
};

template <class Config>
void decode(const AttentionParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    const Partials<Config> partials(p, context, busy_sub_groups(queue));
    queue.submit([&](sycl::handler& handler) {
      const sycl::local_accessor<Tiles<Config>> tiles(1, handler);
      handler.parallel_for(
          Block<Config>::grid_for(p, partials.splits()), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
            const WorkItem me{item};
            const Block<Config> block(p, me);
            if (block.rows == 0) return;
            const KeyRange keys = partials.share(block.keys(p), me.group(kSplitAxis));
            const RowStates<Config> rows = TileWalk(p, block, me, tiles[0]).over(keys);
            if (partials.splits() == 1) return rows.write_out(p, block, me);
            partials.store(p, block, me, rows);
          });
    });
    if (partials.splits() == 1) return;
    queue.parallel_for(Block<Config>::grid_for(p, 1), [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
      const WorkItem me{item};
      const Block<Config> block(p, me);
      partials.combined(p, block, me).write_out(p, block, me);
    });
  });
}

}  // namespace kernelcut::xpu
