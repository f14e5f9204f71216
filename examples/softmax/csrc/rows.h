// The arithmetic of one row. A Team is the threads that share it, and `kept` has room for it.
#pragma once

#include <cmath>

#include "params.h"

namespace softmax {

template <class T, bool kLog, bool kCausal>
struct Forward {
  template <class Team>
  SOFTMAX_DEVICE static void run(const Params& p, size_t row, float* kept, Team team) {
    const T* x = static_cast<const T*>(p.input) + row * p.width;
    T* y = static_cast<T*>(p.output) + row * p.width;
    const int seen = kCausal && p.causal ? p.width - int(p.rows - 1 - row) : p.width;

    float most = -INFINITY, sum = 0;
    for (int i = team.rank(); i < seen; i += Team::kSize) most = fmaxf(most, kept[i] = float(x[i]));
    most = team.max(most);
    for (int i = team.rank(); i < seen; i += Team::kSize) sum += expf(kept[i] - most);
    const float shift = most + logf(team.sum(sum));
    for (int i = team.rank(); i < p.width; i += Team::kSize) {
      const float logarithm = i < seen ? kept[i] - shift : -INFINITY;
      y[i] = T(kLog ? logarithm : expf(logarithm));
    }
  }
};

template <class T, bool kLog>
struct Backward {
  template <class Team>
  SOFTMAX_DEVICE static void run(const Params& p, size_t row, float* kept, Team team) {
    const T* y = static_cast<const T*>(p.input) + row * p.width;
    const T* dy = static_cast<const T*>(p.gradient) + row * p.width;
    T* dx = static_cast<T*>(p.output) + row * p.width;

    // `kept` gets the gradient of log y, which is 0 where y was masked.
    float sum = 0;
    for (int i = team.rank(); i < p.width; i += Team::kSize) {
      const float weight = kLog ? float(y[i]) > -INFINITY : float(y[i]);
      sum += kept[i] = weight * float(dy[i]);
    }
    sum = team.sum(sum);
    for (int i = team.rank(); i < p.width; i += Team::kSize) {
      dx[i] = T(kept[i] - sum * (kLog ? expf(float(y[i])) : float(y[i])));
    }
  }
};

}  // namespace softmax
