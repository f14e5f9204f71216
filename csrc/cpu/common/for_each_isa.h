// Compiles the header named by KC_ISA_SOURCE once for each instruction set, each copy in its own
// namespace, so that no file needs compiler flags of its own. The headers of cpu/vector/ are
// written for this: they have no include guard, and their includer supplies what they depend on.

#include <utility>

#include "common/dtypes.h"
#include "cpu/common/isa.h"

#define KC_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define KC_UNROLL KC_PRAGMA(GCC unroll 16)
#ifdef __clang__
#define KC_PUSH_TARGET(features) \
  KC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KC_POP_TARGET KC_PRAGMA(clang attribute pop)
#else
#define KC_PUSH_TARGET(features) KC_PRAGMA(GCC push_options) KC_PRAGMA(GCC target(features))
#define KC_POP_TARGET KC_PRAGMA(GCC pop_options)
#endif

namespace kernelcut::cpu::baseline {
#define KC_LANES 4
#include KC_ISA_SOURCE
#undef KC_LANES
}  // namespace kernelcut::cpu::baseline

#ifdef __x86_64__
KC_PUSH_TARGET("avx2,fma,f16c")
namespace kernelcut::cpu::avx2 {
#define KC_LANES 8
#include KC_ISA_SOURCE
#undef KC_LANES
}  // namespace kernelcut::cpu::avx2
KC_POP_TARGET

KC_PUSH_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
namespace kernelcut::cpu::avx512 {
#define KC_LANES 16
#include KC_ISA_SOURCE
#undef KC_LANES
}  // namespace kernelcut::cpu::avx512
KC_POP_TARGET
#endif

#undef KC_ISA_SOURCE
