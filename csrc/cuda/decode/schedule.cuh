// Divides decode work evenly among the warps of a fixed grid, on the device, from the real lengths.
//
// The key tiles of all sequences are laid end to end and cut into equal ranges. A range is walked
// once for each column: a KV head and a block of its packed rows. Neighbouring warps take the
// columns of one range, so a page is read whole and at one time. Only sequences that cross a cut
// leave partial results, at most two for a warp.
#pragma once

#include "cuda/params.cuh"

namespace kernelcut::cuda {

// What one range holds of one sequence.
struct Segment {
  Sequence sequence;
  int first_tile, tiles;  // counted from key 0
  int part, parts;        // among the sequence's segments
};

template <int kKeys, int kWarps>
class DecodeSchedule {
 public:
  int team;        // warps that share their loads, each for 16 rows
  int row_blocks;  // teams for one KV head
  int columns, ranges;

  // Every warp works this out for itself, which is quicker than a barrier.
  KC_DEVICE DecodeSchedule(const KernelParams& p, int warps) {
    int units = 0, sequences = 0, queries = 1;
#pragma unroll 2
    for (int index = lane_index(); index < p.batch; index += 32) {
      const Sequence s = load_sequence(p, index);
      if (!s.served_by(p)) continue;
      units += cost(p, s);
      sequences += 1;
      queries = max(queries, s.q_len);
    }
    units = __reduce_add_sync(kAllLanes, units);
    sequences = __reduce_add_sync(kAllLanes, sequences);
    const int rows = __reduce_max_sync(kAllLanes, queries) * p.by_group.value();

    // Unsplit sequences leave warps idle, and those can at least keep more loads in flight.
    const int spare = p.num_splits == 1 ? warps / max(1, sequences * p.kv_heads) : 0;
    team = 1;
    row_blocks = ceil_div(rows, 16);
    while (team < kWarps && (row_blocks > 1 || 2 * team <= spare)) {
      team *= 2, warps /= 2;
      row_blocks = ceil_div(row_blocks, 2);
    }
    columns = p.kv_heads * row_blocks;
    ranges = max(1, warps / columns);
    if (p.num_splits) ranges = clamp_to(min(p.num_splits, ranges) * sequences, 1, ranges);
    span_ = max(kMinSpan * team, ceil_div(units, ranges));
    ranges = ceil_div(units, span_);
  }

  // Calls visit(segment) for each segment of a range. Called by a whole warp.
  template <class Visit>
  KC_DEVICE void for_each_segment(const KernelParams& p, int range, Visit visit) const {
    const int begin = range * span_, end = begin + span_;
    const bool split = p.num_splits != 1;
    int passed = 0;
    for (int base = 0; base < p.batch && passed < end; base += 32) {
      const Sequence own = load_sequence(p, min(base + lane_index(), p.batch - 1));
      const int units = base + lane_index() < p.batch && own.served_by(p) ? cost(p, own) : 0;
      const int own_end = passed + inclusive_sum(units);
      const int own_begin = own_end - units + kStartUp;
      passed = __shfl_sync(kAllLanes, own_end, 31);
      const bool inside = units && own_begin < end && (split ? own_end : own_begin + 1) > begin;
      for (uint32_t lanes = __ballot_sync(kAllLanes, inside); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const Sequence s = load_sequence(p, base + lane);
        const int start = __shfl_sync(kAllLanes, own_begin, lane);
        const KeyRange keys = s.used_keys(p);
        Segment segment = {s, keys.begin / kKeys, key_tiles<kKeys>(keys), 0, 1};
        if (split) {
          const int stop = start + segment.tiles, first_range = start / span_;
          segment.first_tile += max(start, begin) - start;
          segment.tiles = min(stop, end) - max(start, begin);
          segment.part = range - first_range;
          segment.parts = (stop - 1) / span_ - first_range + 1;
        }
        visit(segment);
      }
    }
  }

 private:
  static constexpr int kStartUp = 2;  // filling the pipeline for a sequence, in tiles
  static constexpr int kMinSpan = 3;  // below this, splitting saves less than combining costs

  KC_DEVICE static int cost(const KernelParams& p, const Sequence& s) {
    return kStartUp + key_tiles<kKeys>(s.used_keys(p));
  }

  int span_;
};

}  // namespace kernelcut::cuda
