// Divides the work evenly among a fixed grid of blocks, on the device, from the real lengths.
//
// A few neighbouring blocks, the columns, take different row blocks of one sequence at the same
// time, so that its keys come from memory once. That is a job. All jobs are laid end to end and cut
// into equal ranges, one for each set of columns. Only a job that crosses a cut is split.
#pragma once

#include "cuda/mla/params.cuh"

namespace kernelcut::mla {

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
  int columns;

  // Every warp that needs it works this out for itself, which is quicker than a barrier.
  KC_DEVICE explicit Schedule(const Params& p) {
    int64_t row_blocks = 0, tiles = 0;
    uint32_t divisors = ~0u;  // bit n: n divides every sequence's row blocks
#pragma unroll 1
    for (int base = 0; base < batch(p); base += 32) {
      const Work work = work_of(p, base + lane_index());
      row_blocks += work.row_blocks;
      tiles += int64_t{work.row_blocks} * work.tiles;
#pragma unroll
      for (int n = 2; n <= kMaxColumns; ++n) divisors &= ~((work.row_blocks % n != 0) << n);
    }
    divisors = __reduce_and_sync(kAllLanes, divisors);
    columns = 31 - __clz(divisors & ((2 << min(kMaxColumns, gridDim.x)) - 1));
    row_blocks = total(row_blocks), tiles = total(tiles);

    int blocks = gridDim.x / columns * columns;
    if (p.num_splits) blocks = min(int64_t{blocks}, max(row_blocks, int64_t{1}) * p.num_splits);
    span_ = max(int64_t{kMinSpan}, share(tiles + kStartUp * row_blocks, blocks));
    if (row_blocks > blocks) return;

    // A block for each part of a job spares most partial results, and is worth a few idle blocks.
    const int even = max(int64_t{kMinPart}, share(tiles, blocks));
#pragma unroll 1
    for (int slack = 0; slack <= kMaxSlack; slack += kMaxSlack / 2) {
      const int longest = p.num_splits == 1 ? kUnbounded : even + slack;
      if (!parts_fit(p, longest, blocks)) continue;
      longest_part_ = longest, span_ = 1;
      return;
    }
  }

  template <class Visit>
  KC_DEVICE void for_each_assignment(const Params& p, Visit visit) const {
    // Positions count from the start of this block's range.
    int64_t passed = -span_ * (blockIdx.x / columns);
#pragma unroll 1
    for (int base = 0; base < batch(p) && passed < span_; base += 32) {
      const Work own = work_of(p, base + fresh_lane_index());
      const int64_t length = int64_t{own.row_blocks / columns} * (start_up() + steps(own));
      const int64_t stop = passed + running_total(length), start = stop - length;
      passed = __shfl_sync(kAllLanes, stop, 31);
      uint32_t lanes = __ballot_sync(kAllLanes, length > 0 && start < span_ && stop > 0);
#pragma unroll 1
      for (; lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit_jobs(p, work_of(p, base + lane), __shfl_sync(kAllLanes, start, lane), visit);
      }
    }
  }

 private:
  static constexpr int kMaxColumns = 4;
  // All in tiles.
  static constexpr int kStartUp = 2;  // loading a job's queries and storing its results
  static constexpr int kMinPart = 2, kMinSpan = kStartUp + kMinPart;
  static constexpr int kMaxSlack = 4;  // about what two partial results cost a block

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
      return {s, ceil_div(rows, kRows), keys.begin / kKeys, key_tiles<kKeys>(keys)};
    }
  }

  KC_DEVICE static int64_t running_total(int64_t value) {
    return (int64_t{inclusive_sum(value >> 24)} << 24) + inclusive_sum(value & 0xffffff);
  }

  KC_DEVICE static int64_t total(int64_t value) {
    return __shfl_sync(kAllLanes, running_total(value), 31);
  }

  KC_DEVICE static int64_t share(uint64_t amount, uint32_t takers) {
    return (amount + takers - 1) / takers;
  }

  KC_DEVICE static int pieces(uint32_t amount, uint32_t size) { return (amount + size - 1) / size; }

  KC_DEVICE static bool parts_fit(const Params& p, int longest, int blocks) {
    int parts = 0;
#pragma unroll 1
    for (int base = 0; base < batch(p); base += 32) {
      const Work work = work_of(p, base + lane_index());
      parts += work.row_blocks * pieces(work.tiles, longest);
    }
    return __reduce_add_sync(kAllLanes, parts) <= blocks;
  }

  // The line is measured in steps: tiles, or whole parts if each block gets one.
  KC_DEVICE int start_up() const { return longest_part_ == 1 ? kStartUp : 0; }
  KC_DEVICE int steps(const Work& work) const { return pieces(work.tiles, longest_part_); }

  template <class Visit>
  KC_DEVICE void visit_jobs(const Params& p, const Work& work, int64_t start, Visit visit) const {
    const int count = steps(work), length = start_up() + count;
    int job = start < 0 ? uint64_t(-start) / length : 0;
#pragma unroll 1
    for (; job * columns < work.row_blocks; ++job) {
      const int64_t first = start + int64_t{job} * length + start_up();
      if (first >= span_) return;
      const int before = max(int64_t{0}, -first);
      const bool split = p.num_splits != 1;
      if (before && !split) continue;
      const int after = split ? max(int64_t{0}, first + count - span_) : 0;
      const int span = min(span_, int64_t{kUnbounded}), part = pieces(before, span);
      const int step = pieces(work.tiles, count);
      visit(Assignment{work.sequence, job * columns + int(blockIdx.x % columns),
                       work.first_tile + before * step,
                       work.first_tile + min(work.tiles, (count - after) * step), part,
                       part + 1 + pieces(after, span)});
    }
  }

  int64_t span_;
  int longest_part_ = 1;
};

}  // namespace kernelcut::mla
