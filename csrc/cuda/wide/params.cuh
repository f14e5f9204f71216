// The parameters of the wide kernels, which see every form of call as two terms of a score.
#pragma once

#include "common/latent.h"
#include "cuda/common/params.cuh"

namespace kernelcut::wide {

using namespace cuda;

inline constexpr int kMainDims = kLatentDims, kRestDims = kRopeDims;

// A config's twin for a cache whose rows hold their own descales.
template <class Config, RowFormat kFormat, bool kExponents = layout_of(kFormat).exponents>
struct OverRows : Config {};

// BF16 holds these exactly once they are descaled.
template <class Config, RowFormat kFormat>
struct OverRows<Config, kFormat, true> : Config {
  using KV = BF16;
  static constexpr int kBlockKeys = 16, kSlots = 2;
};

template <class Config>
inline constexpr RowFormat kRowsOf = RowFormat::kPlain;
template <class Config, RowFormat kFormat, bool kExponents>
inline constexpr RowFormat kRowsOf<OverRows<Config, kFormat, kExponents>> = kFormat;

template <class Config>
inline constexpr bool kExponentRows = layout_of(kRowsOf<Config>).exponents;
template <class Config>
inline constexpr bool kScaledRows = kRowsOf<Config> != RowFormat::kPlain && !kExponentRows<Config>;

// The type of the rest of a key.
template <class Config>
using RestElement = std::conditional_t<kScaledRows<Config>, BF16, typename Config::KV>;

// Each term has a descale of its own, so scores are scaled before the softmax sees them, and the
// base holds no scale.
struct Params : KernelParams {
  ScoreTerms terms;
  bool latent;  // terms.k_main is V
  float score_scale;
  HeadScalars query_descale;

  template <class Config>
  static Params of(const AttentionParams& call) {
    using Q = typename Config::Q;
    using KV = typename Config::KV;
    const bool latent =
        call.value_form == ValueForm::kScored ||
        (call.value_form == ValueForm::kInKeys && call.head_dim_qk - call.head_dim_v <= kRestDims);
    const int leading = call.head_dim_qk < kMainDims ? call.head_dim_qk : kMainDims;
    Params p = {KernelParams::of<Config>(call),
                latent ? latent_terms<Q, KV>(call) : cut_terms<Q, KV>(call, leading), latent,
                call.softmax_scale, call.q_descale};
    p.softmax_scale = 1.0f;
    p.q_descale = p.k_descale = {};
    return p;
  }

  // What a term's dot products are multiplied by.
  template <class Form>
  KC_DEVICE float term_scale(const HeadGroup& group, int row,
                             const HeadScalars& key_descale) const {
    const int sequence = group.owner<Form>(*this, row).sequence.index;
    return score_scale * query_descale.at(sequence, group.kv_head, 1.0f) *
           key_descale.at(sequence, group.kv_head, 1.0f);
  }
};

}  // namespace kernelcut::wide
