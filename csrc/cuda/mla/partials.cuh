// The partial results of row blocks that were split, and the kernel that combines them.
#pragma once

#include "cuda/decode/partials.cuh"
#include "cuda/mla/params.cuh"

namespace kernelcut::mla {

struct alignas(128) PartialRows {
  float values[kRows][kLatentDims];
  float2 max_and_sum[kRows];
};

// A block's range can end in a split job that it started, and begin with one that it continues.
struct BlockScratch {
  PartialRows started, continued;
  Segment taken_over;  // the continued one, or no parts
  int columns;         // how far apart the blocks of a row block's parts are
};

inline constexpr int kCombineThreads = 256, kCombineSlices = 4;

// A row block in n parts was taken over n - 1 times, and kCombineSlices blocks here answer for each
// time. They divide its output among them, so a warp reads about the same however large n is.
template <class O>
__global__ void __launch_bounds__(kCombineThreads, kCombineSlices)
    combine_kernel(const __grid_constant__ KernelParams p, const BlockScratch* scratch) {
  constexpr int kVectors = kLatentDims / 4, kWarps = kCombineSlices * kCombineThreads / 32;
  constexpr int kBatch = 4;
  wait_previous_kernel();
  release_next_kernel();
  scratch += blockIdx.x / kCombineSlices;
  const Segment segment = scratch->taken_over;
  const int columns = scratch->columns, parts = segment.parts;
  if (parts == 0) return;
  scratch -= segment.part * columns;

  const int vectors = min(kRows, segment.group.rows(p) - segment.first_row) * kVectors;
  const int warps = (parts - 1) * kWarps;
  const int warp = (segment.part - 1) * kWarps +
                   (blockIdx.x % kCombineSlices * kCombineThreads + threadIdx.x) / 32;
  // `width` lanes lie along the output, and the others divide the parts.
  int width = 32;
  while (width > 2 && width / 2 * warps >= vectors) width /= 2;
  const int own_part = lane_index() / width, depth = 32 / width;

#pragma unroll 1
  for (int first = warp * width; first < vectors; first += warps * width) {
    const int vector = first + lane_index() % width;
    const int row = vector / kVectors, dim = vector % kVectors * 4;
    SoftmaxState state;
#pragma unroll 1
    for (int part = own_part; part < parts; part += kBatch * depth) {
      SoftmaxState loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = part + i * depth;
        if (index >= parts) continue;
        const PartialRows& partial = index ? scratch[index * columns].continued : scratch->started;
        const float2 stats = partial.max_and_sum[row];
        loaded[i] = {stats.x, stats.y, *reinterpret_cast<const float4*>(&partial.values[row][dim])};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.merge(loaded[i]);
    }
#pragma unroll 1
    for (int bit = width; bit < 32; bit *= 2) state.merge(state.of_lane_across(bit));
    if (own_part) continue;

    const int out_row = segment.first_row + row;
    const float factor = finish_row(p, segment.group, out_row, state.max, state.sum, dim == 0);
    const float4 v = state.values;
    *reinterpret_cast<uint2*>(segment.group.row_of<O>(p, p.out, out_row) + dim) = {
        pack<O>(factor * v.x, factor * v.y), pack<O>(factor * v.z, factor * v.w)};
  }
}

}  // namespace kernelcut::mla
