// Schedules a decode whose keys the host knows to be few, so that it needs one launch.
//
// Each pair of a sequence and a KV head goes to `ways` neighbouring workers, which divide its keys
// and merge their parts among themselves. Nothing is balanced, so no other lengths are read.
#pragma once

#include "common/plan/schedule.h"

namespace kernelcut {

// The ways of a short schedule, which are a power of two up to `most_ways`; or 0 if the call should
// be balanced. Times are in those of a tile.
template <class Shape>
int short_ways(const AttentionParams& p, int workers, int most_ways) {
  constexpr int kKeys = Shape::kBlockKeys;
  constexpr int kStartUp = 2, kBalancing = 6;  // the latter with its second kernel
  constexpr int kMostTiles = 32;  // of a worker: real lengths may differ by all of them
  const int64_t jobs = int64_t{p.batch} * p.kv_heads;
  const bool has_few_rows = int64_t{p.total_q} * p.group() <= int64_t{p.batch} * Shape::kWorkerRows;
  if (p.num_splits || !has_few_rows || p.max_queries < kUnbounded) return 0;
  if (jobs >= kSmall / 2 || p.key_capacity / kKeys >= kSmall / 2) return 0;

  const int tiles = key_tiles<kKeys>({0, lesser(p.key_capacity, p.window_left + kKeys)});
  int ways = 1;
  for (; ways < most_ways; ways *= 2) {
    // Workers of several blocks need a cluster. Not every multiprocessor can be in a large one.
    const bool is_large = ways > Shape::kMostTeam;
    if (2 * ways * jobs > (is_large ? workers - workers / 8 : workers)) break;
    if (2 * ways > tiles) break;
  }
  const int each = pieces(tiles, ways);
  const int64_t time = (jobs * ways + workers - 1) / workers * (each + kStartUp);
  const int64_t balanced = jobs * (tiles + kStartUp) / workers;
  const int64_t least = Shape::kLeastPart + kStartUp;
  return each <= kMostTiles && time <= (balanced > least ? balanced : least) + kBalancing ? ways
                                                                                          : 0;
}

// How far a worker has come. The workers of a job get pieces together, and one that gets no tiles
// only helps to merge.
struct ShortSchedule {
  int worker, workers, ways, first_row = 0;

  template <class Shape, class Params>
  KC_INLINE bool next(const Params& p, Piece& piece) {
    constexpr int kKeys = Shape::kBlockKeys;
    KC_ROLLED
    for (;; worker += workers, first_row = 0) {
      const int job = small_quotient(worker, ways), entry = small_quotient(job, p.kv_heads);
      if (entry >= Shape::entries(p)) return false;
      const Stretch own = Shape::entry(p, entry, false);
      if (first_row >= own.rows) continue;
      const int tiles = key_tiles<kKeys>(own.keys), step = small_pieces(tiles, ways);
      const int part = worker & (ways - 1);
      piece = {kOwnKeys,
               entry,
               job - entry * p.kv_heads,
               first_row,
               own.keys.begin / kKeys + part * step,
               clamp_to(tiles - part * step, 0, step),
               part,
               small_pieces(tiles, step),
               1,
               1};
      first_row += Shape::kWorkerRows;
      return true;
    }
  }
};

}  // namespace kernelcut
