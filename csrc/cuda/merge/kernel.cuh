// Merges attention states. A row, which is one token's head, goes to a few lanes of one warp.
#pragma once

#include "common/merge_row.h"
#include "cuda/common/convert.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kMergeThreads = 256;
inline constexpr int kLanePackets = 2;  // of each state; fewer do not repay the row's arithmetic

struct MergeLane {
  int token, head, index;

  KC_DEVICE MergeLane(const MergeParams& p, int log2_lanes) {
    const uint64_t row = (uint64_t{blockIdx.x} * kMergeThreads + threadIdx.x) >> log2_lanes;
    token = row / static_cast<uint32_t>(p.heads);
    head = row % static_cast<uint32_t>(p.heads);
    index = threadIdx.x & ((1 << log2_lanes) - 1);
  }
};

// Serves every call, one load at a time.
template <class Config, int kWidth>
__global__ void __launch_bounds__(kMergeThreads)
    general_merge_kernel(const __grid_constant__ MergeParams p, int log2_lanes) {
  const MergeLane lane(p, log2_lanes);
  if (lane.token >= p.tokens) return;
  const MergeRow row(p, p.states, lane.token, lane.head);
  for (int column = lane.index * kWidth; column < p.head_dim; column += kWidth << log2_lanes) {
    row.merge_packet<kWidth>(column);
  }
  __syncwarp();
  if (lane.index == 0) row.store_lse();
}

// A lane's packets of one state. They stay whole words until they are added, or the compiler would
// unpack each as it is loaded, and wait for it there.
template <class T>
struct LanePackets {
  static constexpr int kWidth = sizeof(uint4) / sizeof(T);
  using Sum = Packet<float, kWidth>;

  uint4 words[kLanePackets];

  KC_DEVICE void load(const T* row, const int* columns, bool wanted) {
#pragma unroll
    for (int j = 0; j < kLanePackets; ++j) {
      words[j] = wanted ? *reinterpret_cast<const uint4*>(row + columns[j]) : uint4{};
    }
  }

  KC_DEVICE void add_to(Sum* sums, float weight) const {
    if (weight == 0) return;
#pragma unroll
    for (int j = 0; j < kLanePackets; ++j) {
      Packet<T, kWidth> packet;
      memcpy(&packet, &words[j], sizeof(packet));
      add_scaled(sums[j], weight, widened(packet));
    }
  }

  static KC_DEVICE uint4 packed(const Sum& sum) {
    const float* x = sum.at;
    if constexpr (std::is_same_v<T, FP32>) {
      return {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])};
    } else {
      return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
    }
  }
};

// Serves aligned rows that one warp holds, merged to their own type. It asks for two states at
// once, and for the first two before it needs the LSEs. kStates is 0 for any number from 2 up.
template <class Config, class T, int kStates>
__global__ void __launch_bounds__(kMergeThreads)
    streaming_merge_kernel(const __grid_constant__ MergeParams p, int log2_lanes) {
  using Packets = LanePackets<T>;
  const MergeLane lane(p, log2_lanes);
  if (lane.token >= p.tokens) return;
  const int states = kStates ? kStates : p.states;
  const auto column = [&](int j) { return (lane.index + (j << log2_lanes)) * Packets::kWidth; };
  int columns[kLanePackets];
#pragma unroll
  for (int j = 0; j < kLanePackets; ++j) {
    // A lane past the row's end repeats the last packet, and does not store it.
    columns[j] = min(column(j), p.head_dim - Packets::kWidth);
  }
  const T* first = p.first.out.row<const T>(0, lane.token, lane.head);
  const T* rest = p.rest.out.row<const T>(0, lane.token, lane.head);
  Packets even, odd;
  even.load(first, columns, lane.token < p.tokens_with_first);
  odd.load(rest, columns, true);

  const MergeRow row(p, states, lane.token, lane.head);
  typename Packets::Sum sums[kLanePackets] = {};
  for (int state = 0;; state += 2) {
    const float weights[] = {row.weight(state), state + 1 < states ? row.weight(state + 1) : 0};
    even.add_to(sums, weights[0]);
    odd.add_to(sums, weights[1]);
    if (state + 2 >= states) break;
    even.load(rest += p.rest.out.page_stride, columns, true);
    odd.load(rest += p.rest.out.page_stride, columns, state + 3 < states);
  }
  T* out = p.merged.out.row<T>(0, lane.token, lane.head);
#pragma unroll
  for (int j = 0; j < kLanePackets; ++j) {
    if (column(j) >= p.head_dim) continue;
    *reinterpret_cast<uint4*>(out + columns[j]) = Packets::packed(sums[j]);
  }
  __syncwarp();
  if (lane.index == 0) row.store_lse();
}

inline void launch_merge(Kernel& kernel, int width, const MergeParams& p, LaunchContext& context) {
  int log2_lanes = 0;
  while (log2_lanes < 5 && (kLanePackets * width << log2_lanes) < p.head_dim) ++log2_lanes;
  const int64_t blocks = ((int64_t{p.tokens} * p.heads << log2_lanes) - 1) / kMergeThreads + 1;
  kernel.launch(context, blocks, Start::kInOrder, p, log2_lanes);
}

template <class Config, class T>
void stream_merge(const MergeParams& p, LaunchContext& context) {
  static Kernel pair(streaming_merge_kernel<Config, T, 2>, kMergeThreads, 0);
  static Kernel stack(streaming_merge_kernel<Config, T, 0>, kMergeThreads, 0);
  launch_merge(p.states == 2 ? pair : stack, LanePackets<T>::kWidth, p, context);
}

template <class Config>
void merge(const MergeParams& p, LaunchContext& context) {
  static Kernel wide(general_merge_kernel<Config, kPacketWidth>, kMergeThreads, 0);
  static Kernel narrow(general_merge_kernel<Config, 1>, kMergeThreads, 0);
  if (!p.wide_packets) return launch_merge(narrow, 1, p, context);
  const int most_in_warp = 32 * kLanePackets * sizeof(uint4) / bytes_of(p.input_type);
  if (p.states >= 2 && p.sole_term < 0 && p.head_dim <= most_in_warp) {
    if (p.merged_type == DType::kFP16) return stream_merge<Config, FP16>(p, context);
    if (p.merged_type == DType::kBF16) return stream_merge<Config, BF16>(p, context);
    if (p.merged_type == DType::kFP32) return stream_merge<Config, FP32>(p, context);
  }
  launch_merge(wide, kPacketWidth, p, context);
}

}  // namespace kernelcut::cuda
