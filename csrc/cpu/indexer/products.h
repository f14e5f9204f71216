// The indexer's sums over heads, with a head to a lane. Compiled by for_each_isa.h.

#include "cpu/common/vector/lanes.h"

template <int kDim>
void widen_index_row(const E4M3* from, float* to) {
  for (int d = 0; d < kDim; d += kLanes) store(to + d, widen(from + d));
}

// Adds weight * relu(query . key) to totals[key], for two vectors of heads and kKeys keys.
template <int kDim, int kKeys>
KC_INLINE void add_heads(const float* queries, const float* weights, const float* keys,
                         Floats* totals) {
  Floats dots[kKeys][2] = {};
  for (int d = 0; d < kDim; ++d, queries += kMaxIndexHeads) {
    const Floats low = load(queries), high = load(queries + kLanes);
    KC_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      dots[key][0] += low * keys[key * kDim + d];
      dots[key][1] += high * keys[key * kDim + d];
    }
  }
  KC_UNROLL
  for (int key = 0; key < kKeys; ++key) {
    totals[key] += load(weights) * max(dots[key][0], Floats{}) +
                   load(weights + kLanes) * max(dots[key][1], Floats{});
  }
}

// Fills w.sums, for the whole vectors that hold `keys`, from w.query and w.keys.
template <int kDim>
void sum_heads(indexer::Workspace<kDim>& w, int heads, Interval keys) {
  constexpr int kKeys = kLanes == 16 ? 8 : 4;  // their dot products take half the registers
  transpose(w.query[0], kDim, kMaxIndexHeads, kDim, w.query_by_dim[0], kMaxIndexHeads);
  for (int first = keys.start / kLanes * kLanes; first < keys.end; first += kLanes) {
    Floats totals[kLanes] = {};
    for (int key = 0; key < kLanes; key += kKeys) {
      for (int head = 0; head < heads; head += 2 * kLanes) {
        add_heads<kDim, kKeys>(w.query_by_dim[0] + head, w.weights + head, w.keys[first + key],
                               totals + key);
      }
    }
    store(w.sums + first, sum_each(totals));
  }
}
