// The queue of work of the persistent prefill kernel.
//
// A work item is a block of one KV head's packed rows. Items are numbered costliest first, and a
// block of the grid takes the next one whenever it is free: sequences with more keys go first, and
// within one the late rows, for as many heads at a time as have their K and V in L2.
#pragma once

#include "cuda/common/mixed_batch.cuh"

namespace kernelcut::sm90 {

using namespace cuda;

struct QueuedSequence {
  Sequence sequence;
  int first_item, end_item, heads_at_a_time;
};

struct Queue {
  int blocks;  // of the grid, that take part; each starts with the item of its own number
  int sequences;
  int padding[30];  // the counter's line is not one to cache
  int next_item;
  int more_padding[31];

  KC_INLINE QueuedSequence* entries() { return reinterpret_cast<QueuedSequence*>(this + 1); }
  static size_t bytes(int batch) { return sizeof(Queue) + batch * sizeof(QueuedSequence); }
};

using TileRange = KeyRange;

struct Work {
  HeadGroup group;
  int first_row;
  int last_key_tile;  // the first key of the last tile, which is taken first
  int tiles;          // 0 when the queue is empty
  TileRange boxed;    // the tiles, in the order taken, that come by TMA
};

inline constexpr int kQueueThreads = 256;

template <class Config>
__global__ void __launch_bounds__(kQueueThreads)
    fill_queue(const __grid_constant__ KernelParams p, Queue* queue, int blocks) {
  constexpr int kElementBytes = sizeof(typename Config::KV);
  constexpr float kL2Bytes = 20 << 20;  // each half of L2 keeps its own copy of what it reads
  __shared__ int bucket_ends[32];
  if (threadIdx.x < 32) bucket_ends[threadIdx.x] = 0;
  __syncthreads();
  wait_previous_kernel();
  release_next_kernel();

  // A counting sort by keys seen, with two buckets to an octave from 64 keys up.
  const auto for_each_sequence = [&](auto visit) {
    for (int index = threadIdx.x; index < p.batch; index += kQueueThreads) {
      const Sequence s = load_sequence(p, index);
      if (!s.served_by(p)) continue;
      const KeyRange last = s.visible(p, s.q_len - 1, s.q_len - 1);
      const float keys = last.end - last.begin;
      const int bucket = 31 - clamp_to((__float_as_int(keys) >> 22) - 2 * (127 + 6), 0, 31);
      visit(s, keys, atomicAdd(&bucket_ends[bucket], 1));
    }
  };
  for_each_sequence([](const Sequence&, float, int) {});
  __syncthreads();
  if (threadIdx.x < 32) {
    const int count = bucket_ends[threadIdx.x];
    bucket_ends[threadIdx.x] = inclusive_sum(count) - count;
  }
  __syncthreads();
  QueuedSequence* entries = queue->entries();
  for_each_sequence([&](const Sequence& s, float keys, int rank) {
    const float head_bytes = (keys + 1.0f) * (p.head_dim_qk + p.head_dim_v) * kElementBytes;
    const int rounds = ceil_div(p.kv_heads, max(1, int(__fdividef(kL2Bytes, head_bytes))));
    entries[rank].sequence = s;
    entries[rank].heads_at_a_time = ceil_div(p.kv_heads, rounds);
  });
  __syncthreads();

  const int sequences = bucket_ends[31];
  if (threadIdx.x < 32) {
    int passed = 0;
    for (int rank = threadIdx.x; rank - lane_index() < sequences; rank += 32) {
      const int rows = rank < sequences ? entries[rank].sequence.q_len * p.by_group.value() : 0;
      const int items = ceil_div(rows, 64 * Config::kConsumers) * p.kv_heads;
      const int end = passed + inclusive_sum(items);
      if (rank < sequences) entries[rank].first_item = end - items, entries[rank].end_item = end;
      passed = __shfl_sync(kAllLanes, end, 31);
    }
  } else if (threadIdx.x < 64) {
    if (shares_gpu(p)) blocks -= decode_blocks(decode_share(p, kElementBytes), blocks);
    if (lane_index() > 0) return;
    queue->blocks = queue->next_item = blocks;
    queue->sequences = sequences;
  }
}

// Looks an item up, searching on from `rank`, where the last one was found. Called by a whole warp.
template <class Config>
KC_DEVICE Work find_work(const KernelParams& p, Queue* queue, int item, bool has_tma, int& rank) {
  constexpr int kRows = 64 * Config::kConsumers, kKeys = Config::kBlockKeys;
  const QueuedSequence* entries = queue->entries();
  const int sequences = queue->sequences;
  for (int skipped = 32; skipped == 32; rank += skipped) {
    const int probe = rank + fresh_lane_index();
    skipped =
        __popc(__ballot_sync(kAllLanes, probe < sequences && entries[probe].end_item <= item));
  }
  if (rank >= sequences) return {};

  const QueuedSequence& entry = entries[rank];
  const uint32_t row_blocks = ceil_div(entry.sequence.q_len * p.by_group.value(), kRows);
  const uint32_t local = item - entry.first_item;
  const int first_head = local / (entry.heads_at_a_time * row_blocks) * entry.heads_at_a_time;
  const uint32_t heads = min(entry.heads_at_a_time, p.kv_heads - first_head);
  const uint32_t index = local - first_head * row_blocks;

  const HeadGroup group = {entry.sequence, first_head + int(index % heads)};
  const int first_row = (row_blocks - 1 - index / heads) * kRows;
  const KeyRange keys = group.visible(p, first_row, kRows);
  const int tiles = key_tiles<kKeys>(keys);
  const int first_key = keys.begin / kKeys * kKeys, last_key = first_key + (tiles - 1) * kKeys;
  // TMA fetches whole boxes, so a tile that reaches past the keys in use is gathered by rows.
  const KeyRange in_use = group.sequence.used_keys(p);
  return {
      group,
      first_row,
      last_key,
      tiles,
      {!in_use.covers(last_key, kKeys), has_tma ? tiles - !in_use.covers(first_key, kKeys) : 0}};
}

}  // namespace kernelcut::sm90
