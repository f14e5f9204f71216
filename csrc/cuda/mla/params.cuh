// The shape of the latent attention kernel's work, and its arguments.
#pragma once

#include <cuda.h>

#include "common/latent.h"
#include "cuda/decode/splits.cuh"

namespace kernelcut::mla {

using namespace cuda;

inline constexpr int kHalfDims = kLatentDims / 2;  // of the output, for each consumer
inline constexpr int kRows = 64, kKeys = 64;       // of a row block, and of a tile
inline constexpr int kWarpRows = 16;               // of either, for each warp of a warpgroup
inline constexpr int kSteps = kKeys / 16;          // of a tile's product with V

// Both forms of a call as one: the main term is the latent part, and the rest is the rope.
struct Params : KernelParams {
  ScoreTerms terms;
  Splits<kLatentDims> splits;
  bool has_maps;
  CUtensorMap latent_map, rope_map;  // in boxes of kWarpRows keys
};

inline constexpr float kHeadroom = 15.0f;  // by which a maximum may trail: FP16 holds 2^15

// By the row's own logits alone, so that its neighbours have no say in its bits.
KC_DEVICE float trailing_max(float max, float top) { return top - max > kHeadroom ? top : max; }

// logit = latent * (the latent part's product + rope * the rope's product)
struct ScoreScales {
  float latent, rope;
};

KC_DEVICE ScoreScales score_scales(const Params& p, const Sequence& s) {
  const float rope = p.terms.rest_descale.at(s.index, 0, 1.0f);
  float latent = p.terms.main_descale.at(s.index, 0, 1.0f);
  if (latent == 0.0f) latent = 0x1p-60f;  // as good as zero, and a divisor
  return {kLog2E * p.softmax_scale * p.q_descale.at(s.index, 0, 1.0f) * latent,
          rope == latent ? 1.0f : __fdividef(rope, latent)};
}

// A row block's run of tiles. In a sparse call the sequence is one token, whose keys are the
// columns of its indices.
struct Segment {
  HeadGroup group;
  int first_row;
  int first_key, tiles;
  int target;  // where its rows' partial results go, or Slots::kNone if it finishes them

  KC_DEVICE KeyRange keys() const { return {first_key, first_key + tiles * kKeys}; }

  KC_DEVICE PartialRow<kLatentDims>& partial(const Params& p, int row) const {
    return p.splits.rows[target + row % kRows];
  }
};

// A worker is a block. In a sparse call, the row blocks of all tokens are one entry.
template <class Config>
struct ScheduleShape {
  static constexpr int kWorkerRows = kRows, kBlockKeys = kKeys, kMostTeam = 1, kRowColumns = 4;
  static constexpr int kLeastPart = 2, kMostSlack = 4, kSharesKeys = Config::kSharesKeys;

  KC_DEVICE static int entries(const Params& p) { return Config::kSparse ? 1 : p.batch; }

  KC_DEVICE static Stretch entry(const Params& p, int index, bool has_runs) {
    if (Config::kSparse)
      return {p.total_q * ceil_div(p.heads, kRows) * kRows, {0, p.indices.count}};
    const Sequence s = served_sequence(p, index);
    return {s.q_len * p.heads, own_keys(p, s, has_runs)};
  }
};

}  // namespace kernelcut::mla
