// Divides decode work evenly among the warps of a fixed grid, on the device, from the real lengths.
//
// The key tiles of all sequences are laid end to end and cut into equal ranges. A range is walked
// once for each column: a KV head and a block of its packed rows. Neighbouring warps take the
// columns of one range, so a page is read whole and at one time. Only sequences that cross a cut
// leave partial results, at most two for a warp.
#pragma once

#include "cuda/common/mixed_batch.cuh"
#include "cuda/decode/fixed_parts.cuh"

namespace kernelcut::cuda {

// What one range holds of one sequence, for one warp.
struct Segment {
  HeadGroup group;
  int first_row;
  int first_tile, tiles;          // counted from key 0
  int tiles_before, tiles_after;  // of the sequence, in other segments

  // For a fixed part. Those of a spread sequence go to the Partials first_slot + part *
  // slot_stride.
  int part, parts, first_slot, slot_stride;

  KC_DEVICE bool is_spread() const { return slot_stride > 0; }
};

// Out of line, since the schedule asks in three places.
template <int kKeys>
__device__ __noinline__ KeyAxis axis_of_sequence(const KernelParams& p, Sequence s) {
  return KeyAxis::of(p, s, 0, s.q_len - 1, kKeys);
}

// Who takes the ranges, and what is cut into them. A kernel may specialise this.
template <class Config>
struct DecodeWorkers {
  // Warps four apart share a scheduler. Neighbours are swapped among the later four, so that the
  // first warps of two teams, which may be the only ones with rows, do not.
  KC_DEVICE static int index() {
    const int warp = warp_index();
    return blockIdx.x * Config::kWarps + (warp ^ warp / 4);
  }

  // The warps of the combine kernel that stand for one worker.
  static constexpr int kCombiners = 1;
  KC_DEVICE static constexpr int combiner() { return 0; }

  KC_DEVICE static int sequences(const KernelParams& p) { return p.batch; }
  KC_DEVICE static Sequence sequence(const KernelParams& p, int i) { return load_sequence(p, i); }
};

// Under num_splits=1, sequences are cut into fixed parts with kFixedParts, and else not at all.
template <class Config, bool kFixedParts = false>
class DecodeSchedule {
  using Workers = DecodeWorkers<Config>;

 public:
  int warp;      // in the grid
  int team = 1;  // warps that share their loads, each for 16 rows

  // Every warp works this out for itself, which is quicker than a barrier.
  KC_DEVICE explicit DecodeSchedule(const KernelParams& p) : warp(Workers::index()) {
    int blocks = gridDim.x;
    if (beside_prefill(p)) {
      blocks = max(1, decode_blocks(decode_share(p, sizeof(typename Config::KV)), blocks));
    }
    teams_ = uniform(blocks) * Config::kWarps;

    int units = 0, sequences = 0, queries = 1;
#pragma unroll 1
    for (int base = 0; base < Workers::sequences(p); base += 32) {
      const Sequence s = lane_sequence(p, base);
      units += cost(p, s);
      sequences += s.q_len > 0;
      queries = max(queries, s.q_len);
    }
    units = __reduce_add_sync(kAllLanes, units);
    sequences = __reduce_add_sync(kAllLanes, sequences);
    row_blocks_ = ceil_div(__reduce_max_sync(kAllLanes, queries) * p.by_group.value(), 16);

    int pieces = sequences;
    if (kFixedParts && p.num_splits == 1) {
      row_warps_ = p.kv_heads * row_blocks_;
      const float spread_share = __fdividef(1.001f * kSpreadShares * row_warps_, teams_);
      spread_tiles_ = spread_share * units;
      if (spread_share * sequences < 1.0f) {
        pieces =
            clamp_to(units / (kMinFixedPartKeys / kKeys), sequences, sequences * kMostFixedParts);
      }
    }

    // Few pieces leave warps idle, and those can at least keep more loads in flight.
    while (team < Config::kWarps &&
           (row_blocks_ > 1 || (p.num_splits == 1 && 2 * pieces * p.kv_heads <= teams_))) {
      team *= 2, teams_ /= 2;
      row_blocks_ = ceil_div(row_blocks_, 2);
    }
    columns_ = p.kv_heads * row_blocks_;
    ranges_ = max(1u, uint32_t(teams_) / columns_);
    if (p.num_splits > 1) ranges_ = clamp_to(min(p.num_splits, ranges_) * sequences, 1, ranges_);
    // A spread sequence's parts need ranges of their own.
    if (p.num_splits == 1 && !kFixedParts) ranges_ = clamp_to(sequences, 1, ranges_);
    span_ = max(kMinSpan * team, int(uint32_t(units + ranges_ - 1) / ranges_));
  }

  KC_DEVICE static bool beside_prefill(const KernelParams& p) {
    return Config::kSharesGpu && shares_gpu(p);
  }

  // About how many tiles a warp loads.
  KC_DEVICE int loads() const { return span_ >> (__ffs(team) - 1); }

  KC_DEVICE int member() const { return warp & (team - 1); }

  // A split sequence's segments are this many warps apart.
  KC_DEVICE int warps_per_range() const { return columns_ * team; }

  KC_DEVICE int ranges_holding(int tiles) const { return uint32_t(tiles + span_ - 1) / span_; }

  // Calls visit(segment) for each segment that this warp's team has rows in.
  template <class Visit>
  KC_DEVICE void for_each_segment(const KernelParams& p, Visit visit) const {
    const int first_job = warp >> (__ffs(team) - 1);
    if (first_job >= teams_) return;
    // A team gets a second job only if there is one range, so nothing is split then.
    for (int job = first_job; job < ranges_ * columns_; job += teams_) {
      const int range = uint32_t(job) / columns_, column = job - range * columns_;
      const int kv_head = row_blocks_ == 1 ? column : uint32_t(column) / row_blocks_;
      const int team_row = (column - kv_head * row_blocks_) * team * 16;
      walk(p, range * span_, kv_head, team_row, visit);
    }
  }

 private:
  static constexpr int kKeys = Config::kBlockKeys;
  static constexpr int kStartUp = 2;  // filling the pipeline for a sequence, in tiles
  static constexpr int kMinSpan = 3;  // below this, splitting saves less than combining costs

  // With no queries if it does not exist, or is another kernel's.
  KC_DEVICE static Sequence lane_sequence(const KernelParams& p, int base) {
    const int index = base + fresh_lane_index();
    Sequence s = Workers::sequence(p, min(index, Workers::sequences(p) - 1));
    if (index >= Workers::sequences(p) || !s.served_by(p)) s.q_len = 0;
    return s;
  }

  // All of a sequence's rows walk the same keys.
  KC_DEVICE static HeadGroup walk_of(const KernelParams& p, const Sequence& s, int kv_head) {
    if constexpr (Config::kGeneral) return {s, kv_head, axis_of_sequence<kKeys>(p, s)};
    return {s, kv_head};
  }

  KC_DEVICE static int cost(const KernelParams& p, const Sequence& s) {
    return s.q_len > 0 ? kStartUp + key_tiles<kKeys>(walk_of(p, s, 0).template used_keys<Config>(p))
                       : 0;
  }

  template <class Visit>
  KC_DEVICE void walk(const KernelParams& p, int begin, int kv_head, int team_row,
                      Visit visit) const {
    const int end = begin + span_;
    const bool split = p.num_splits != 1, fixed = kFixedParts && !split;
    int passed = 0, spread_passed = 0;
    for (int base = 0; base < Workers::sequences(p) && passed < end; base += 32) {
      const Sequence own = lane_sequence(p, base);
      const int units = cost(p, own);
      const int own_stop = passed + inclusive_sum(units), own_start = own_stop - units + kStartUp;
      passed = __shfl_sync(kAllLanes, own_stop, 31);
      const bool own_spread = fixed && units > spread_tiles_;
      const uint32_t spread = kFixedParts ? __ballot_sync(kAllLanes, own_spread) : 0;
      const bool inside = own_start < end &&
                          (split || own_spread ? own_stop : own_start + 1) > begin &&
                          team_row < own.q_len * p.by_group.value();
      for (uint32_t lanes = __ballot_sync(kAllLanes, inside); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const Sequence s = Workers::sequence(p, base + lane);
        const HeadGroup group = walk_of(p, s, kv_head);
        const KeyRange keys = group.used_keys<Config>(p);
        const int start = __shfl_sync(kAllLanes, own_start, lane), tiles = key_tiles<kKeys>(keys);
        Segment segment = {group, team_row + 16 * member()};
        segment.parts = fixed ? fixed_part_count<kKeys>(tiles) : 1;
        if (segment.parts > 1 && spread >> lane & 1) {
          const int rank = spread_passed + __popc(spread << 1 << (31 - lane));
          segment.slot_stride = row_warps_;
          segment.first_slot =
              rank * kMostFixedParts * row_warps_ + segment.first_row / 16 * p.kv_heads + kv_head;
        }
#pragma unroll 1
        for (; segment.part < segment.parts; ++segment.part) {
          int before = max(0, begin - start), after = split ? max(0, start + tiles - end) : 0;
          if (fixed) {
            before = uint32_t(tiles * segment.part) / segment.parts;
            after = tiles - uint32_t(tiles * (segment.part + 1)) / segment.parts;
            const int at = start + (segment.is_spread() ? before : 0);
            if (at < begin || at >= end) continue;
          }
          segment.first_tile = keys.begin / kKeys + before;
          segment.tiles = tiles - before - after;
          segment.tiles_before = before, segment.tiles_after = after;
          visit(segment);
        }
      }
      spread_passed += __popc(spread);
    }
  }

  int teams_;       // that take part
  int row_blocks_;  // teams for one KV head
  int columns_, ranges_, span_;
  int row_warps_ = 0, spread_tiles_ = 0;  // for fixed parts
};

}  // namespace kernelcut::cuda
