// From dot products to softmax weights.

KC_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// e^x = power * (1 + fraction), for x from -87 to 0.
struct Exponential {
  Floats power, fraction;
};

KC_INLINE Exponential split_exp(Floats x) {
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats shifted = x * kLog2E + kRounder;
  const Floats r = x - (shifted - kRounder) * kLn2;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  return {Floats(Words(shifted) << 23), series * r};
}

// For x <= 0. Keeps NaN, and gives exactly 0 for -inf and 1 for 0.
KC_INLINE Floats exp(Floats x) {
  const Exponential e = split_exp(x);
  return x < -87.0f ? Floats{} : e.power * e.fraction + e.power;
}

// Through e^x - 1, which keeps the precision of the small arguments that a large cap makes.
KC_INLINE Floats tanh(Floats x) {
  const Exponential e = split_exp(max(-2.0f * abs(x), splat(-40)));
  const Floats expm1 = e.power * e.fraction + (e.power - 1.0f);
  return Floats(Words(abs(expm1 / (expm1 + 2.0f))) | (Words(x) & 0x80000000));
}

// The shared rule's operator, and finite_base() below, are written again for vectors: a function
// from outside this instruction set can neither inline these nor return them.
struct Scoring : ScoreRule<void> {
  using ScoreRule::ScoreRule;

  // Each step is rounded, so that a score has the same bits in both kernels and under any mask.
  KC_INLINE Floats operator()(Floats dots, Floats slope, Ints distance) const {
    Floats scores = rounded(dots * scale);
    if (softcap) scores = rounded(softcap * tanh(scores));
    if (alibi) scores -= rounded(slope * abs(__builtin_convertvector(distance, Floats)));
    return scores;
  }
};

KC_INLINE Floats finite_base(Floats max) { return max == -kInfinity ? Floats{} : max; }
