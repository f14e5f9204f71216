// The arithmetic of scores and of the online softmax that all backends share.
//
// `Math` is a backend's own functions: exp, log and reciprocal in the base that it keeps its logits
// in, with kPerNat as the logarithm of e in that base; or abs and tanh, for its vectors.
#pragma once

#include "common/sequence.h"

namespace kernelcut {

// What to subtract from logits: a row that has seen no key must not compute -inf minus -inf.
template <class Floats>
KC_INLINE Floats finite_base(Floats max) {
  return max == -kInfinity ? Floats{} : max;
}

// What a dot product of stored values is multiplied by.
KC_INLINE float score_scale(const AttentionParams& p, const Sequence& s, int kv_head) {
  return p.softmax_scale * p.q_descale.at(s.index, kv_head, 1.0f) *
         p.k_descale.at(s.index, kv_head, 1.0f);
}

// Turns one KV head's dot products into scores in base e: scale, soft cap, then ALiBi.
template <class Math>
struct ScoreRule {
  float scale, softcap;
  bool alibi;

  KC_INLINE ScoreRule(const AttentionParams& p, const Sequence& s, int kv_head)
      : scale(score_scale(p, s, kv_head) / (p.softcap ? p.softcap : 1.0f)),
        softcap(p.softcap),
        alibi(p.alibi_slopes.data) {}

  template <class Floats>
  KC_INLINE Floats operator()(Floats dots, Floats slope, Floats distance) const {
    Floats scores = dots * scale;
    if (softcap) scores = softcap * Math::tanh(scores);
    // The distance takes the sign, because Intel's OpenCL CPU runtime loses a negated value that
    // is kept across a barrier, as -slope would be.
    if (alibi) scores += slope * -Math::abs(distance);
    return scores;
  }
};

KC_INLINE float below_infinity(float x) { return x == kInfinity ? kLargestFloat : x; }

struct RowEnd {
  float factor;  // turns the row's weighted sum of V into its output
  float lse;     // in the base that the caller asked for
};

// Ends a row that has seen all its keys. Its sink is added here, and so only once.
template <class Math>
KC_INLINE RowEnd end_row(const AttentionParams& p, const Sequence& s, int head, int kv_head,
                         float max, float sum) {
  const float given = p.sinks.at(s.index, head, -kInfinity);
  const float sink = below_infinity(Math::kPerNat * given);
  const float base = finite_base(sink > max ? sink : max);
  const float kept = Math::exp(max - base);
  const float total = sum * kept + Math::exp(sink - base);
  const float descale = p.v_descale.at(s.index, kv_head, 1.0f);
  const float lse =
      (base + Math::log(total)) * (p.lse_base2 ? kLog2E / Math::kPerNat : 1 / Math::kPerNat);
  // An LSE of +inf would mark the row as empty to a merge.
  return {total == 0.0f ? 0.0f : kept * Math::reciprocal(total) * descale,
          below_infinity(sink == kLargestFloat && !p.lse_base2 ? given : lse)};
}

}  // namespace kernelcut
