// Elements whose type is known only at run time, for the kernels that are compiled once for all
// types. They are read as floats and written from floats, a packet at a time.
#pragma once

#include "common/dtypes.h"
#include "common/rounding.h"
#include "common/views.h"

namespace kernelcut {

// The elements of a wide packet. Rows whose length or address does not suit it go one at a time.
inline constexpr int kPacketWidth = 8;

// No access is wider than 16 bytes.
KC_INLINE constexpr int packet_alignment(int element_bytes) {
  return element_bytes == 1 ? kPacketWidth : 16;
}

template <class T, int kWidth>
struct alignas(kWidth < kPacketWidth ? sizeof(T) : packet_alignment(sizeof(T))) Packet {
  T at[kWidth];
};

// An element of a TensorView.
struct Place {
  int page, token, head, column;
};

template <class T, int kWidth>
KC_INLINE Packet<T, kWidth>& packet_at(const TensorView& view, Place place) {
  return *reinterpret_cast<Packet<T, kWidth>*>(view.row<T>(place.page, place.token, place.head) +
                                               place.column);
}

template <class T, int kWidth>
KC_INLINE Packet<float, kWidth> widened(Packet<T, kWidth> packet) {
  Packet<float, kWidth> floats;
  for (int i = 0; i < kWidth; ++i) floats.at[i] = to_float(packet.at[i]);
  return floats;
}

template <class T, int kWidth>
KC_INLINE Packet<T, kWidth> rounded(const Packet<float, kWidth>& floats) {
  Packet<T, kWidth> packet;
  for (int i = 0; i < kWidth; ++i) packet.at[i] = from_float(T{}, floats.at[i]);
  return packet;
}

// `type` is not FP8.
template <int kWidth>
KC_INLINE Packet<float, kWidth> load_floats(const TensorView& view, DType type, Place place) {
  if (type == DType::kBF16) return widened(packet_at<BF16, kWidth>(view, place));
  if (type == DType::kFP16) return widened(packet_at<FP16, kWidth>(view, place));
  return widened(packet_at<FP32, kWidth>(view, place));
}

// `scale` divides the values on their way to FP8, and only then.
template <int kWidth>
KC_INLINE void store_floats(const TensorView& view, DType type, Place place,
                            Packet<float, kWidth> floats, float scale) {
  if (type == DType::kBF16) {
    packet_at<BF16, kWidth>(view, place) = rounded<BF16>(floats);
  } else if (type == DType::kFP16) {
    packet_at<FP16, kWidth>(view, place) = rounded<FP16>(floats);
  } else if (type == DType::kFP32) {
    packet_at<FP32, kWidth>(view, place) = rounded<FP32>(floats);
  } else {
    for (float& value : floats.at) value /= scale;
    if (type == DType::kE4M3) {
      packet_at<E4M3, kWidth>(view, place) = rounded<E4M3>(floats);
    } else {
      packet_at<E5M2, kWidth>(view, place) = rounded<E5M2>(floats);
    }
  }
}

}  // namespace kernelcut
