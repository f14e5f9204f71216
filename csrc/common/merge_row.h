// The arithmetic of merging one token's head. A backend shares out the rows and their columns.
#pragma once

#include <math.h>

#include "common/merge_params.h"

namespace kernelcut {

template <int kWidth>
KC_INLINE void add_scaled(Packet<float, kWidth>& sum, float weight, Packet<float, kWidth> term) {
  for (int i = 0; i < kWidth; ++i) sum.at[i] += weight * term.at[i];
}

class MergeRow {
 public:
  // `states` is p.states, which a kernel may know at compile time.
  KC_INLINE MergeRow(const MergeParams& p, int states, int token, int head)
      : p_(p), states_(states), token_(token), head_(head) {
    for (int state = 0; state < states; ++state) {
      const float own = lse(state);
      peak_ = own > peak_ || own != own ? own : peak_;
    }
    for (int state = 0; state < states; ++state) total_ += mass(state);
    inverse_total_ = 1 / (total_ == 0 ? 1 : total_);
  }

  // A state's share of the merged output. The output of a state with none may hold anything.
  KC_INLINE float weight(int state) const { return mass(state) * inverse_total_; }

  // The states whose terms the result may hold.
  KC_INLINE int first_term() const { return p_.sole_term < 0 ? 0 : p_.sole_term; }
  KC_INLINE int end_term() const { return p_.sole_term < 0 ? states_ : p_.sole_term + 1; }
  KC_INLINE static bool is_left_out(float share) { return share == 0; }

  template <class T>
  KC_INLINE const T* output_of(int state) const {
    return stack(state).out.row<const T>(place(state, 0).page, token_, head_);
  }

  template <int kWidth>
  KC_INLINE void merge_packet(int column) const {
    Packet<float, kWidth> sum = {};
    for (int state = first_term(); state < end_term(); ++state) {
      const float share = weight(state);
      if (is_left_out(share)) continue;
      add_scaled(sum, share,
                 load_floats<kWidth>(stack(state).out, p_.input_type, place(state, column)));
    }
    store_floats(p_.merged.out, p_.merged_type, place(0, column), sum,
                 p_.merged_scale ? *p_.merged_scale : 1);
  }

  // Comes after all else that anyone does for this row, since it may overwrite an input's LSE.
  KC_INLINE void store_lse() const {
    if (!p_.merged.lse.data) return;
    *p_.merged.lse.row<float>(0, token_, head_) = peak_ + log2f(total_) * (p_.lse_base2 ? 1 : kLn2);
  }

 private:
  KC_INLINE const StateStack& stack(int state) const { return state ? p_.rest : p_.first; }

  KC_INLINE Place place(int state, int column) const {
    return {state ? state - 1 : 0, token_, head_, column};
  }

  // Minus infinity for an empty state, however its producer marked it.
  KC_INLINE float lse(int state) const {
    const float given = *stack(state).lse.row<const float>(place(state, 0).page, token_, head_);
    const bool empty = given == kInfinity || (given != given && p_.sole_term >= 0) ||
                       (state == 0 && token_ >= p_.tokens_with_first);
    return empty ? -kInfinity : given;
  }

  // The difference is taken in the caller's base, so that the greatest state's mass is exactly 1.
  KC_INLINE float mass(int state) const {
    const float gap = lse(state) - (peak_ == -kInfinity ? 0 : peak_);
    return exp2f(gap * (p_.lse_base2 ? 1 : kLog2E));
  }

  const MergeParams& p_;
  int states_, token_, head_;
  float peak_ = -kInfinity, total_ = 0, inverse_total_;
};

}  // namespace kernelcut
