// Conversions between each dtype and fp32. The few x86 instructions that the vector extensions
// cannot express are written as assembly, because <immintrin.h> would triple a unit's build time.

#include "cpu/vector/simd.h"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

#if KC_LANES == 4

KC_INLINE Words load_words(const BF16* from) {
  return __builtin_convertvector(load<Halves>(from), Words);
}

KC_INLINE Halves load_halves(const void* bytes) {
  return __builtin_convertvector(load<Bytes>(bytes), Halves);
}

KC_INLINE Floats widen_fp16(Halves halves) {
  const Words bits = __builtin_convertvector(halves, Words);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + 0x38000000 + ((magnitude >= 0x7c00) & 0x38000000);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

KC_INLINE Halves round_to_fp16(Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  // Adding 0.5 leaves a multiple of 2^-24, the spacing of subnormals, in the low bits.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words bits = magnitude < 0x38800000 ? subnormal : normal;
  bits = magnitude >= 0x47800000 ? 0x7c00 | (Words(x != x) & 0x200) : bits;
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Halves);
}

#else

KC_INLINE Words load_words(const BF16* from) {
  Words words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const BF16(*)[kLanes]>(from)));
  return words;
}

KC_INLINE Halves load_halves(const void* bytes) {
  Halves halves;
  asm("vpmovzxbw %1, %0" : "=x"(halves) : "m"(*static_cast<const uint8_t (*)[kLanes]>(bytes)));
  return halves;
}

KC_INLINE Floats widen_fp16(Halves halves) {
  Floats x;
  asm("vcvtph2ps %1, %0" : "=x"(x) : "x"(halves));
  return x;
}

KC_INLINE Halves round_to_fp16(Floats x) {
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(x));
  return halves;
}

#endif

KC_INLINE Floats widen(const FP32* from) { return load(from); }
KC_INLINE Floats widen(const BF16* from) { return Floats(load_words(from) << 16); }
KC_INLINE Floats widen(const FP16* from) { return widen_fp16(load<Halves>(from)); }
KC_INLINE Floats widen(const E5M2* from) { return widen_fp16(load_halves(from) << 8); }

KC_INLINE Floats widen(const E4M3* from) {
  const Halves bits = load_halves(from) << 7;
  // Adding bit 14 to itself moves the sign up. Only NaN, all ones, carries into the place it left.
  const Halves nan = ((bits & 0x3f80) + 0x80) & 0x4000;
  return widen_fp16((bits + (bits & 0x4000)) | nan) * 256.0f;
}

KC_INLINE Floats round_to(FP32, Floats x) { return x; }
KC_INLINE Halves round_to(FP16, Floats x) { return round_to_fp16(x); }

KC_INLINE Halves round_to(BF16, Floats x) {
  const Words nearest_even = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves);
}

// Head dims are multiples of 8, so only 16 lanes can leave a part of a vector over.
inline constexpr int kTailElements = 8 % kLanes;

template <class T>
void read_rows(const void* data, const int64_t* rows, int count, int dim, float* to,
               int to_stride) {
  for (int row = 0; row < count; ++row, to += to_stride) {
    const T* from = static_cast<const T*>(data) + rows[row];
    int d = 0;
    KC_PRAGMA(GCC unroll 4)
    for (; d + kLanes <= dim; d += kLanes) store(to + d, widen(from + d));
    if (kTailElements && d < dim) {
      T tail[kLanes] = {};
      memcpy(tail, from + d, kTailElements * sizeof(T));
      store(to + d, widen(tail));
    }
  }
}

template <class T>
void write_row(const float* from, float factor, int dim, void* data, int64_t row) {
  T* to = static_cast<T*>(data) + row;
  for (int d = 0; d < dim; d += kLanes) {
    const auto rounded = round_to(T{}, load(from + d) * factor);
    if (kTailElements && d + kLanes > dim) {
      memcpy(to + d, &rounded, kTailElements * sizeof(T));
    } else {
      memcpy(to + d, &rounded, sizeof(rounded));
    }
  }
}
