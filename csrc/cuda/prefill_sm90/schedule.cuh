// The work items of the persistent prefill kernel, as its warps are told of them.
#pragma once

#include "cuda/prefill_plan/queue.cuh"

namespace kernelcut::sm90 {

using namespace cuda;

// What the plan needs to know of the kernel.
template <class Config>
struct Shape : Config {
  static constexpr int kRowStep = 64, kRows = kRowStep * Config::kConsumers;
};

using TileRange = KeyRange;

struct Work : Item {
  TileRange boxed;  // the tiles, in the order taken, that come by TMA
};

template <class Config>
KC_DEVICE Work work_of(const KernelParams& p, const QueuedSequence& entry, int number,
                       bool has_tma) {
  constexpr int kKeys = Config::kBlockKeys;
  const Item item = item_of<Shape<Config>>(p, entry, number);
  // TMA fetches whole boxes, so a tile that reaches past the keys in use is gathered by rows.
  const KeyRange in_use = item.group.used_keys<Config>(p);
  return {item,
          {!in_use.covers(item.last_key_tile, kKeys),
           has_tma ? item.tiles - !in_use.covers(item.keys(kKeys).begin, kKeys) : 0}};
}

// Looks an item up, searching on from `rank`, where the last one was found. Called by a whole warp.
// Past the last item, it has no tiles.
template <class Config>
KC_DEVICE Work find_work(const KernelParams& p, Queue* queue, int number, bool has_tma, int& rank) {
  const QueuedSequence* entries = queue->entries();
  const int sequences = queue->sequences;
  for (int skipped = 32; skipped == 32; rank += skipped) {
    const int probe = rank + fresh_lane_index();
    skipped =
        __popc(__ballot_sync(kAllLanes, probe < sequences && entries[probe].end_item <= number));
  }
  if (rank >= sequences) return {};
  return work_of<Config>(p, entries[rank], number, has_tma);
}

}  // namespace kernelcut::sm90
