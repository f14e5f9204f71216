// A weighted sum of rows, whose length is a multiple of 8. `to` may be one of them.

template <class T>
void sum_rows(const T* const* rows, const float* weights, int count, int dim, T* to) {
  for (int d = 0; d < dim; d += kLanes) {
    const bool tail = kTailElements && d + kLanes > dim;
    Floats sum = {};
    KC_PRAGMA(GCC unroll 1)
    for (int i = 0; i < count; ++i) {
      sum += weights[i] * (tail ? widen_tail(rows[i] + d) : widen(rows[i] + d));
    }
    const auto result = round_to(T{}, sum);
    if (tail) {
      memcpy(to + d, &result, kTailElements * sizeof(T));
    } else {
      memcpy(to + d, &result, sizeof(result));
    }
  }
}
