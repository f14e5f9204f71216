// Vectors of KC_LANES lanes, in the vector extensions that GCC and Clang share.

inline constexpr int kLanes = KC_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
KC_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof(vector));
  return vector;
}

// Unlike memcpy, this tells the compiler that only floats change.
KC_INLINE void store(float* to, Floats vector) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

KC_INLINE Floats splat(float value) { return value - Floats{}; }

// Keeps the compiler from fusing a product into the sum that follows it.
KC_INLINE Floats rounded(Floats x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#else
  asm("" : "+w"(x));
#endif
  return x;
}

// sum + a * b, always rounded alike. A compiler fuses such a product in some places and not others.
KC_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if KC_LANES == 4
  return sum + a * b;
#else
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}
