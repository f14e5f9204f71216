// Divides the work evenly among a fixed grid of blocks, on the device, from the real lengths.
//
// Up to four neighbouring blocks, the columns, take different row blocks of one sequence at the
// same time, so that its keys come from memory once. That is a job. All jobs are laid end to end on
// a line, which is cut into equal ranges. Only a job that crosses a cut is split.
#pragma once

#include "cuda/mla/params.cuh"

namespace kernelcut::mla {

inline constexpr int kStartUp = 2;  // loading a job's queries and storing its results, in tiles

// What a range holds of one row block.
struct Assignment {
  Sequence sequence;  // unused in a sparse call, where row blocks count through all tokens
  int row_block;
  int first_tile, end_tile;
  int part, parts;
};

template <bool kSparse>
class Schedule {
 public:
  // Every warp that needs it works this out for itself, which is quicker than a barrier.
  KC_DEVICE explicit Schedule(const Params& p) {
    uint32_t row_blocks = 0, tiles = 0, counts = gridDim.x < kMaxColumns ? 1 : kMaxColumns;
#pragma unroll 1
    for (int base = 0; base < batch(p); base += 32) {
      const Work work = work_of(p, base + lane_index());
      row_blocks += work.row_blocks, tiles += work.row_blocks * work.tiles;
      counts |= work.row_blocks;
    }
    // The columns divide every sequence's row blocks, so that none is ever idle.
    column_bits_ = __ffs(__reduce_or_sync(kAllLanes, counts)) - 1;
    const uint32_t jobs = __reduce_add_sync(kAllLanes, row_blocks) >> column_bits_;
    tiles = __reduce_add_sync(kAllLanes, tiles) >> column_bits_;

    uint32_t ranges = gridDim.x >> column_bits_;
    if (p.num_splits) ranges = clamp_to(min(p.num_splits, ranges) * min(jobs, ranges), 1, ranges);
    span_ = max(kStartUp + kMinPart, pieces(tiles + kStartUp * jobs, ranges));
    if (jobs > ranges) return;

    // A range for each part of a job spares most partial results, which is worth a little slack.
    const int even = max(kMinPart, pieces(tiles, ranges));
    const int longest = p.num_splits == 1 ? kUnbounded : even + min(even / 16, kMaxSlack);
    uint32_t parts = 0;
#pragma unroll 1
    for (int base = 0; base < batch(p); base += 32) {
      const Work work = work_of(p, base + lane_index());
      parts += work.row_blocks * pieces(work.tiles, longest);
    }
    if (__reduce_add_sync(kAllLanes, parts) <= ranges * columns())
      longest_step_ = longest, span_ = 1;
  }

  KC_DEVICE int columns() const { return 1 << column_bits_; }

  template <class Visit>
  KC_DEVICE void for_each_assignment(const Params& p, Visit visit) const {
    // Positions count from the start of this block's range.
    int passed = -span_ * (blockIdx.x >> column_bits_);
#pragma unroll 1
    for (int base = 0; base < batch(p) && passed < span_; base += 32) {
      const Work own = work_of(p, base + fresh_lane_index());
      const int steps = pieces(own.tiles, longest_step_);
      const int length = (own.row_blocks >> column_bits_) * (start_up() + steps);
      const int stop = passed + inclusive_sum(length), start = stop - length;
      passed = __shfl_sync(kAllLanes, stop, 31);
      uint32_t lanes = __ballot_sync(kAllLanes, length > 0 && start < span_ && stop > 0);
#pragma unroll 1
      for (; lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit_jobs(p, work_of(p, base + lane), __shfl_sync(kAllLanes, start, lane),
                   __shfl_sync(kAllLanes, steps, lane), visit);
      }
    }
  }

 private:
  static constexpr int kMaxColumns = 4;
  static constexpr int kMinPart = 2;   // in tiles: below this, combining costs more than it saves
  static constexpr int kMaxSlack = 4;  // in tiles: about what two partial results cost a block

  struct Work {
    Sequence sequence;
    int row_blocks;  // 0 if the sequence does not exist, or is another kernel's
    int first_tile, tiles;
  };

  KC_DEVICE static int batch(const Params& p) { return kSparse ? 1 : p.batch; }

  KC_DEVICE static Work work_of(const Params& p, int index) {
    if constexpr (kSparse) {
      const int row_blocks = index == 0 ? p.total_q * ceil_div(p.heads, kRows) : 0;
      return {{}, row_blocks, 0, key_tiles<kKeys>({0, p.indices.count})};
    } else {
      const Sequence s = load_sequence(p, min(index, p.batch - 1));
      const KeyRange keys = s.used_keys(p);
      const int rows = index < p.batch && s.served_by(p) ? s.q_len * p.heads : 0;
      return {s, pieces(rows, kRows), keys.begin / kKeys, key_tiles<kKeys>(keys)};
    }
  }

  // ceil_div without a sign, which takes half the instructions.
  KC_DEVICE static int pieces(uint32_t amount, uint32_t size) { return (amount + size - 1) / size; }

  // The line is measured in steps: tiles, or whole parts if each has a range.
  KC_DEVICE int start_up() const { return longest_step_ == 1 ? kStartUp : 0; }

  template <class Visit>
  KC_DEVICE void visit_jobs(const Params& p, const Work& work, int start, int steps,
                            Visit visit) const {
    const uint32_t length = start_up() + steps, jobs = work.row_blocks >> column_bits_;
    const bool split = p.num_splits != 1;
#pragma unroll 1
    for (uint32_t job = max(0, -start) / length; job < jobs; ++job) {
      const int first = start + job * length + start_up();
      if (first >= span_) return;
      const int before = max(0, -first), after = split ? max(0, first + steps - span_) : 0;
      if (before && !split) continue;
      const int step = pieces(work.tiles, steps), part = pieces(before, span_);
      visit(Assignment{work.sequence, int(job * columns() + (blockIdx.x & (columns() - 1))),
                       work.first_tile + before * step,
                       work.first_tile + min(work.tiles, (steps - after) * step), part,
                       part + 1 + pieces(after, span_)});
    }
  }

  int column_bits_, span_, longest_step_ = 1;
};

}  // namespace kernelcut::mla
