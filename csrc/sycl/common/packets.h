// Reads of global memory, a packet of elements at a time.
#pragma once

#include "common/elements.h"
#include "sycl/common/work_item.h"

namespace kernelcut::xpu {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount), may_alias));

// Only CPU tensors may have rows that a vector load cannot read.
template <class T>
KC_INLINE bool has_aligned_rows(const TensorView& tensor) {
  const int64_t strides = tensor.page_stride | tensor.token_stride | tensor.head_stride;
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(tensor.data) | strides * sizeof(T);
  return offsets % (kPacketWidth * sizeof(T)) == 0;
}

// kPacketWidth elements of one or two bytes each.
template <class T>
struct PackedElements {
  using Bits = decltype(T::bits);
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T), kBits = 8 * sizeof(T);
  using Words = Vector<uint32_t, kPacketWidth / kPerWord>;

  Words words = 0;

  KC_INLINE static PackedElements load(const T* from, bool aligned) {
    if (aligned) return {*reinterpret_cast<const Words*>(from)};
    PackedElements packet;
    KC_NO_UNROLL
    for (int i = 0; i < kPacketWidth; ++i) {
      packet.words[i / kPerWord] |= uint32_t{from[i].bits} << i % kPerWord * kBits;
    }
    return packet;
  }

  KC_INLINE T operator[](int i) const {
    return {static_cast<Bits>(words[i / kPerWord] >> i % kPerWord * kBits)};
  }
};

// Calls put(d, element) for each element of one of kParts parts of a row.
template <int kParts, class T, class Put>
KC_INLINE void read_part(const T* row, bool aligned, int dims, int part, Put put) {
  const int packets = dims / kPacketWidth;
  const int begin = packets * part / kParts * kPacketWidth;
  const int end = packets * (part + 1) / kParts * kPacketWidth;
  if (!aligned) {
    KC_NO_UNROLL
    for (int d = begin; d < end; ++d) put(d, row[d]);
    return;
  }
  KC_NO_UNROLL
  for (int d = begin; d < end; d += kPacketWidth) {
    const auto packet = PackedElements<T>::load(row + d, true);
    KC_UNROLL
    for (int i = 0; i < kPacketWidth; ++i) put(d + i, packet[i]);
  }
}

}  // namespace kernelcut::xpu
