// The partial results of row blocks that were split, and the kernel that combines them.
#pragma once

#include "cuda/common/output.cuh"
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

  KC_DEVICE PartialRows& of(const Segment& segment) { return segment.part ? continued : started; }
};

// A lane's part of one row, over some of its keys. A warp can hold a whole row.
struct RowPiece {
  static constexpr int kVectors = 4;
  float max = -kInfinity, sum = 0.0f;
  float values[4 * kVectors] = {};

  // The vectors lie `stride` apart.
  KC_DEVICE void load(const PartialRows& partial, int row, int first_vector, int stride) {
    const float2 stats = partial.max_and_sum[row];
    max = stats.x, sum = stats.y;
    const float4* own = reinterpret_cast<const float4*>(partial.values[row]) + first_vector;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float4 vector = own[v * stride];
      memcpy(values + 4 * v, &vector, sizeof(vector));
    }
  }

  KC_DEVICE void merge(const RowPiece& other) {
    const float top = fmaxf(max, other.max), base = finite_base(top);
    const float a = exp2_fast(max - base), b = exp2_fast(other.max - base);
    max = top, sum = a * sum + b * other.sum;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) values[i] = a * values[i] + b * other.values[i];
  }

  KC_DEVICE RowPiece of_lane_across(int bit) const {
    RowPiece other = *this;
    const auto exchange = [bit](float& x) { x = __shfl_xor_sync(kAllLanes, x, bit); };
    exchange(other.max), exchange(other.sum);
#pragma unroll
    for (float& value : other.values) exchange(value);
    return other;
  }
};

inline constexpr int kCombineThreads = 256, kCombineSlices = 3;

// A row block in n parts was taken over n - 1 times, and kCombineSlices blocks here answer for each
// time. They divide its output among them, so a warp reads about the same however large n is.
template <class O>
__global__ void __launch_bounds__(kCombineThreads, kCombineSlices)
    combine_kernel(const __grid_constant__ KernelParams p, const BlockScratch* scratch) {
  constexpr int kWarps = kCombineSlices * kCombineThreads / 32;
  static_assert(32 * 4 * RowPiece::kVectors == kLatentDims);
  wait_previous_kernel();
  release_next_kernel();
  const int block = blockIdx.x / kCombineSlices;
  const Segment segment = scratch[block].taken_over;
  const uint32_t columns = scratch[block].columns, parts = segment.parts;
  const uint32_t first_block = block - segment.part * columns;
  // Overlapping sequences can overflow the schedule, which must not lead outside the scratch.
  const uint64_t last_block = first_block + uint64_t{parts - 1} * columns;
  if (parts == 0 || last_block >= gridDim.x / kCombineSlices) return;
  scratch += first_block;

  const int rows = min(kRows, segment.group.rows(p) - segment.first_row);
  const int warps = (parts - 1) * kWarps;
  const int warp =
      (segment.part - 1) * kWarps + threadIdx.x / 32 * kCombineSlices + blockIdx.x % kCombineSlices;
  // With many parts, `depth` warps share a row, and as many lanes of each divide the parts.
  const int depth_bits = clamp_to(min(30 - __clz(parts), __clz(rows) - __clz(warps)), 0, 5);
  const int depth = 1 << depth_bits, width = 32 >> depth_bits;
  const int own_part = lane_index() >> (5 - depth_bits);

#pragma unroll 1
  for (int job = warp; job < rows * depth; job += warps) {
    const int row = job >> depth_bits;
    const int vector =
        (job & (depth - 1)) * width * RowPiece::kVectors + (lane_index() & (width - 1));
    RowPiece piece;
#pragma unroll 1
    for (int part = own_part; part < parts; part += 2 * depth) {
      RowPiece first, second;
      first.load(part ? scratch[part * columns].continued : scratch->started, row, vector, width);
      // Past the end, a part is read again and given no weight, which keeps the loads together.
      second.load(scratch[min(part + depth, parts - 1) * columns].continued, row, vector, width);
      if (part + depth >= parts) second.max = -kInfinity;
      piece.merge(first), piece.merge(second);
    }
#pragma unroll 1
    for (int bit = width; bit < 32; bit *= 2) piece.merge(piece.of_lane_across(bit));
    if (own_part) continue;

    const int out_row = segment.first_row + row;
    const float factor = finish_row(p, segment.group, out_row, piece.max, piece.sum, vector == 0);
    uint2* out = reinterpret_cast<uint2*>(segment.group.row_of<O>(p, p.out, out_row)) + vector;
#pragma unroll
    for (int v = 0; v < RowPiece::kVectors; ++v) {
      const float* x = piece.values + 4 * v;
      out[v * width] = {pack<O>(factor * x[0], factor * x[1]),
                        pack<O>(factor * x[2], factor * x[3])};
    }
  }
}

}  // namespace kernelcut::mla
