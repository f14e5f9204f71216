// Conversions between each dtype and fp32. The few x86 instructions that the vector extensions
// cannot express are written as assembly, because <immintrin.h> would triple a unit's build time.

#include "cpu/common/vector/simd.h"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

#if KC_LANES == 4

KC_INLINE Words load_words(const BF16* from) {
  return __builtin_convertvector(load<Halves>(from), Words);
}

KC_INLINE Halves load_signed_bytes(const void* bytes) {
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

KC_INLINE Halves load_signed_bytes(const void* bytes) {
  Halves halves;
  asm("vpmovsxbw %1, %0" : "=v"(halves) : "m"(*static_cast<const uint8_t (*)[kLanes]>(bytes)));
  return halves;
}

KC_INLINE Floats widen_fp16(Halves halves) {
  Floats x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
  return x;
}

KC_INLINE Halves round_to_fp16(Floats x) {
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  return halves;
}

#endif

KC_INLINE Floats widen(const FP32* from) { return load(from); }
KC_INLINE Floats widen(const BF16* from) { return Floats(load_words(from) << 16); }
KC_INLINE Floats widen(const FP16* from) { return widen_fp16(load<Halves>(from)); }
KC_INLINE Floats widen(const E5M2* from) { return widen_fp16(load_signed_bytes(from) << 8); }

KC_INLINE Floats widen(const INT8* from) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(__builtin_convertvector(Shorts(load_signed_bytes(from)), Ints),
                                 Floats);
}

KC_INLINE Floats widen(const E4M3* from) {
  const Halves bits = load_signed_bytes(from) << 7;
  // Bit 14, the top of fp16's exponent, now holds a copy of the sign. It must be set for NaN alone,
  // which is all ones below it, and so the only value whose increment flips it.
  return widen_fp16(bits ^ ((bits + 0x80) & 0x4000)) * 256.0f;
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
KC_INLINE Floats widen_tail(const T* from) {
  T padded[kLanes] = {};
  memcpy(padded, from, kTailElements * sizeof(T));
  return widen(padded);
}

template <class T>
void read_rows(RowList rows, float* to) {
  for (int row = 0; row < rows.count; ++row, to += row_stride(rows.dim)) {
    const T* from = static_cast<const T*>(rows.data) + rows.offsets[row];
    int d = 0;
    for (; d + kLanes <= rows.dim; d += kLanes) store(to + d, widen(from + d));
    if (kTailElements && d < rows.dim) store(to + d, widen_tail(from + d));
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
