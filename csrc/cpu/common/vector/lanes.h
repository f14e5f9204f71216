// Operations across the lanes of vectors.

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
KC_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

// Lanes of a, then of b, by number.
template <int... Lane>
KC_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

// Swaps a's odd runs of Run lanes with b's even ones: one stage of a transposition.
template <int Run, int... Lane>
KC_INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, Lane...>) {
  const Floats even = shuffle<(Lane & Run ? kLanes + Lane - Run : Lane)...>(a, b);
  b = shuffle<(Lane & Run ? kLanes + Lane : Lane + Run)...>(a, b);
  a = even;
}

template <int Run = kLanes / 2>
KC_INLINE void transpose(Floats (&rows)[kLanes]) {
  KC_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (!(row & Run)) exchange<Run>(rows[row], rows[row | Run], EachLane{});
  }
  if constexpr (Run > 1) transpose<Run / 2>(rows);
}

// Transposes a matrix whose sides are padded to whole vectors.
inline void transpose(const float* from, int from_stride, int rows, int columns, float* to,
                      int to_stride) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Floats block[kLanes];
      KC_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(from + (row + i) * from_stride + column);
      transpose(block);
      KC_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_stride + row, block[i]);
    }
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int Run = kLanes / 2>
KC_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
  KC_UNROLL
  for (int i = 0; i < Run; ++i) {
    exchange<Run>(vectors[i], vectors[i + Run], EachLane{});
    vectors[i] += vectors[i + Run];
  }
  if constexpr (Run > 1) return sum_each<Run / 2>(vectors);
  return vectors[0];
}

// Ignores a NaN in b.
KC_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }
KC_INLINE Floats add(Floats a, Floats b) { return a + b; }

// Every lane of the result combines all the lanes of x.
template <Floats (*Combine)(Floats, Floats), int Run = kLanes / 2>
KC_INLINE Floats across_lanes(Floats x) {
  Floats other = x;
  exchange<Run>(x, other, EachLane{});
  x = Combine(x, other);
  if constexpr (Run > 1) return across_lanes<Combine, Run / 2>(x);
  return x;
}
