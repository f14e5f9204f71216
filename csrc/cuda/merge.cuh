// Merges attention states. A row, which is one token's head, goes to a few lanes of one warp.
#pragma once

#include "common/merge_row.h"
#include "cuda/runtime.h"

namespace kernelcut::cuda {

inline constexpr int kMergeThreads = 256;

struct MergeLane {
  int token, head, index;

  __device__ __forceinline__ MergeLane(const MergeParams& p, int log2_lanes) {
    const uint64_t row = (uint64_t{blockIdx.x} * kMergeThreads + threadIdx.x) >> log2_lanes;
    token = row / static_cast<uint32_t>(p.heads);
    head = row % static_cast<uint32_t>(p.heads);
    index = threadIdx.x & ((1 << log2_lanes) - 1);
  }
};

template <class Config, int kWidth>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ MergeParams p, int log2_lanes) {
  const MergeLane lane(p, log2_lanes);
  if (lane.token >= p.tokens) return;
  const MergeRow row(p, p.states, lane.token, lane.head);
  for (int column = lane.index * kWidth; column < p.head_dim; column += kWidth << log2_lanes) {
    row.merge_packet<kWidth>(column);
  }
  __syncwarp();
  if (lane.index == 0) row.store_lse();
}

inline constexpr int kPairPackets = 2;  // of each state, for each lane

// The usual merge, of two 16-bit states. It asks for both outputs before it needs their LSEs, so
// that a lane waits for memory once.
template <class Config, class T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_pair_kernel(const __grid_constant__ MergeParams p, int log2_lanes) {
  const MergeLane lane(p, log2_lanes);
  if (lane.token >= p.tokens) return;
  const bool with_first = lane.token < p.tokens_with_first;
  Place places[kPairPackets];
  Packet<T, kPacketWidth> first[kPairPackets] = {}, second[kPairPackets] = {};
#pragma unroll
  for (int j = 0; j < kPairPackets; ++j) {
    places[j] = {0, lane.token, lane.head, (lane.index + (j << log2_lanes)) * kPacketWidth};
    if (places[j].column >= p.head_dim) continue;
    if (with_first) first[j] = packet_at<T, kPacketWidth>(p.first.out, places[j]);
    second[j] = packet_at<T, kPacketWidth>(p.rest.out, places[j]);
  }
  const MergeRow row(p, 2, lane.token, lane.head);
  const float weights[] = {row.weight(0), row.weight(1)};
#pragma unroll
  for (int j = 0; j < kPairPackets; ++j) {
    if (places[j].column >= p.head_dim) continue;
    Packet<float, kPacketWidth> sum = {};
    if (weights[0] != 0) add_scaled(sum, weights[0], widened(first[j]));
    if (weights[1] != 0) add_scaled(sum, weights[1], widened(second[j]));
    row.store_packet(places[j].column, sum);
  }
  __syncwarp();
  if (lane.index == 0) row.store_lse();
}

template <class Config>
void merge(const MergeParams& p, LaunchContext& context) {
  static Kernel fp16_pair(merge_pair_kernel<Config, FP16>, kMergeThreads, 0);
  static Kernel bf16_pair(merge_pair_kernel<Config, BF16>, kMergeThreads, 0);
  static Kernel wide(merge_kernel<Config, kPacketWidth>, kMergeThreads, 0);
  static Kernel narrow(merge_kernel<Config, 1>, kMergeThreads, 0);

  const int packets = p.wide_packets ? p.head_dim / kPacketWidth : p.head_dim;
  int log2_lanes = 0;
  while (log2_lanes < 5 && kPairPackets << log2_lanes < packets) ++log2_lanes;
  Kernel* kernel = p.wide_packets ? &wide : &narrow;
  if (p.wide_packets && p.states == 2 && p.sole_term < 0 && kPairPackets << log2_lanes >= packets) {
    if (p.input_type == ElementType::kFP16) kernel = &fp16_pair;
    if (p.input_type == ElementType::kBF16) kernel = &bf16_pair;
  }
  const int64_t threads = int64_t{p.tokens} * p.heads << log2_lanes;
  kernel->launch(context, (threads - 1) / kMergeThreads + 1, Start::kInOrder, p, log2_lanes);
}

}  // namespace kernelcut::cuda
