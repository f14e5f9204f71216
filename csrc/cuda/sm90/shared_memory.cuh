// What the producer and the consumers of the prefill kernel share.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/tile.cuh"

namespace kernelcut::sm90 {

struct TensorMaps {
  CUtensorMap k, v;
  int box_keys;  // 0 if TMA cannot fetch this call's keys
};

// A ring of buffers. Uses are counted from 0 on both sides.
template <class Tile, int kStages>
struct Ring {
  uint32_t tiles, barriers;

  KC_DEVICE uint32_t tile(uint32_t use) const { return tiles + use % kStages * Tile::kBytes; }
  KC_DEVICE Barrier full(uint32_t use) const { return {barriers + use % kStages * 16}; }
  KC_DEVICE Barrier empty(uint32_t use) const { return {barriers + use % kStages * 16 + 8}; }
  KC_DEVICE void wait_full(uint32_t use) const { full(use).wait(use / kStages % 2); }
  KC_DEVICE void wait_empty(uint32_t use) const { empty(use).wait((use / kStages + 1) % 2); }

  KC_DEVICE void init(int producer_warps, int consumer_warps) const {
    for (int stage = 0; stage < kStages; ++stage) {
      full(stage).init(producer_warps);
      empty(stage).init(consumer_warps);
    }
  }
};

// Keys meet the queries in the queries' type, so FP8 queries use the FP8 tensor cores. FP8 values
// are always widened: those cores would round the weights to 3 bits of mantissa, and their short
// accumulator stops growing over a long sequence.
template <class Config>
struct SharedMemory {
  static constexpr int kRows = 64 * Config::kConsumers, kStages = Config::kStages;
  using QueryTile = Tile<typename Config::Q, kRows, Config::kHeadDimQK>;
  using KeyTile = Tile<typename Config::Q, Config::kBlockKeys, Config::kHeadDimQK>;
  using ValueTile = Tile<Widened<typename Config::KV>, Config::kBlockKeys, Config::kHeadDimV>;

  // The producer is at most two items ahead of the slowest consumer.
  static constexpr int kWorkSlots = 4;
  static constexpr int kKeysAt = QueryTile::kBytes;
  static constexpr int kValuesAt = kKeysAt + kStages * KeyTile::kBytes;
  static constexpr int kBarriersAt = kValuesAt + kStages * ValueTile::kBytes;
  static constexpr int kWorkAt = kBarriersAt + 16 * (1 + 2 * kStages);
  static constexpr int kBytes = kWorkAt + kWorkSlots * sizeof(Work);
  static_assert(kBytes <= 227 * 1024);

  Ring<QueryTile, 1> queries;
  Ring<KeyTile, kStages> keys;
  Ring<ValueTile, kStages> values;
  Work* works;

  KC_DEVICE explicit SharedMemory(char* memory) {
    const uint32_t base = shared_address(memory), barriers = base + kBarriersAt;
    queries = {base, barriers};
    keys = {base + kKeysAt, barriers + 16};
    values = {base + kValuesAt, barriers + 16 * (1 + kStages)};
    works = reinterpret_cast<Work*>(memory + kWorkAt);
  }

  // An item's Work is published along with its queries.
  KC_DEVICE Work& work(uint32_t item) const { return works[item % kWorkSlots]; }
};

// Named barriers; 0 is __syncthreads().
inline constexpr int kProducerBarrier = 1, kFirstTurnBarrier = 2;

}  // namespace kernelcut::sm90
