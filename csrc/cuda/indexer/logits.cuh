// The indexer's logits. A block keeps a few rows' queries in shared memory, a head to a column,
// and its warps stream keys past them. A key is then a row of the product, so the sum over heads
// stays within four lanes, and a key outside a range can spoil no other's logit.
#pragma once

#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/indexer/key_stream.cuh"

namespace kernelcut::cuda::indexer {

// One product takes this many columns.
inline constexpr int kPassColumns = 64;

// Fewer heads than kPaddedHeads are padded with zeros. Paged keys are read once, for few rows, so
// they get the deep ring. Contiguous keys are read for every group of rows, so those are large.
template <class Config, template <int, int> class ProductsOf, int kPaddedHeads, bool kIsPaged>
struct LogitsShape {
  static constexpr int kHeadDim = Config::kHeadDim, kHeads = kPaddedHeads;
  static constexpr int kWarps = Config::kWarps, kMostSharedBytes = Config::kMostSharedBytes;
  static constexpr bool kPaged = kIsPaged;
  static constexpr int kRows = kPaged ? 4 : Config::kColumns / kHeads;
  static constexpr int kStages = kPaged ? Config::kPagedStages : 1;
  using Products = ProductsOf<kHeadDim, kRows * kHeads>;
};

// Lives in shared memory.
template <class Shape>
class LogitsBlock {
 public:
  KC_DEVICE void run(const LogitsParams& p) {
    schedule_.for_each_piece(p, p.groups, [&](Interval rows, Interval keys) {
      if constexpr (Shape::kPaged) {
        if (__builtin_expect(p.whole_runs, 1)) return score<RunStream<Shape>>(p, rows, keys);
      }
      score<KeyStream<Shape>>(p, rows, keys);
    });
  }

 private:
  using Products = typename Shape::Products;
  using Dots = typename Products::Dots;
  static constexpr int kHeads = Shape::kHeads, kThreads = 32 * Shape::kWarps;
  static constexpr int kPassRows = kPassColumns / kHeads;

  static constexpr int kStepKeys = Schedule<Shape::kWarps>::kStepKeys;

  // This lane's, for one pass.
  struct Weights {
    float4 fours[kPassColumns / 16];
  };

  struct alignas(16) Output {
    float* logits;
    Interval range;
  };

  template <class Stream>
  KC_DEVICE void score(const LogitsParams& p, Interval rows, Interval keys) {
    const int warp = warp_index(), row_count = uniform(rows.size());
    __syncthreads();  // the last piece is done with its queries
    stage_queries(p, rows);
    commit_copies();
    Stream stream(p, rows.start, {keys.start + warp * kWarpKeys, keys.end}, rings_[warp]);
    stage_weights_and_outputs(p, rows);
    wait_copies<Shape::kStages>();
    Products::publish_queries();
    __syncthreads();

    if constexpr (std::is_same_v<Stream, RunStream<Shape>>) {
      if (row_count <= kPassRows) return score_few_rows<1>(stream, keys);
      if (2 * kPassRows == Shape::kRows || row_count <= 2 * kPassRows) {
        return score_few_rows<2>(stream, keys);
      }
    }
    score_many_rows(stream, keys, row_count);
  }

  KC_DEVICE static int own_key(int first) {
    return first + warp_index() * kWarpKeys + lane_index() / 4;
  }

  // Their weights stay in registers, and a warp fetches keys while it would wait for a product.
  template <int kPasses>
  KC_DEVICE void score_few_rows(RunStream<Shape>& stream, Interval keys) const {
    Weights weights[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) weights[i] = weights_of(i * kPassRows);
    constexpr int kSums = 2 * kPasses * kPassRows;
    const Output output = outputs_[first_sum<kSums>() / 2];
    int key = own_key(keys.start);
    for (int first = keys.start; first < keys.end; first += kStepKeys, key += kStepKeys) {
      const auto fragments = stream.take();
      const Products products(fragments);
      float sums[kSums] = {};
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        Dots dots;
        products.start(dots, shared_address(queries_), i * kPassColumns);
        if (i == 0) stream.refill();
        products.finish(dots);
        add_heads(sums + 2 * i * kPassRows, dots, weights[i]);
      }
      store_logits(sums, output, key, fragments.scales);
    }
  }

  template <class Stream>
  KC_DEVICE void score_many_rows(Stream& stream, Interval keys, int row_count) const {
    int key = own_key(keys.start);
    for (int first = keys.start; first < keys.end; first += kStepKeys, key += kStepKeys) {
      const auto fragments = stream.take();
      stream.refill();
      const Products products(fragments);
#pragma unroll 1
      for (int row = 0; row < row_count; row += 4) {
        float sums[2 * 4] = {};
#pragma unroll
        for (int i = 0; i < 4; i += kPassRows) {
          if (i > 0 && row + i >= row_count) continue;
          Dots dots;
          products.start(dots, shared_address(queries_), (row + i) * kHeads);
          const Weights weights = weights_of(row + i);
          products.finish(dots);
          add_heads(sums + 2 * i, dots, weights);
        }
        store_logits(sums, outputs_[row + lane_index() % 4], key, fragments.scales);
      }
    }
  }

  // The first of kCount sums that falls to this lane once its four lanes have added them up.
  template <int kCount>
  KC_DEVICE static int first_sum() {
    return lane_index() % 4 * kCount / 4;
  }

  // sums[2 * i + half] is this lane's share of row i and key `key + 8 * half`.
  template <int kCount>
  KC_DEVICE void store_logits(float (&sums)[kCount], Output output, int key,
                              const float (&scales)[2]) const {
    fold_lanes<2, kCount / 2>(sums);
    fold_lanes<1, kCount / 4>(sums);
#pragma unroll
    for (int i = 0; i < (kCount + 3) / 4; ++i) {
      const int half = (first_sum<kCount>() + i) % 2, own = key + 8 * half;
      const float logit = sums[i] * (half ? scales[1] : scales[0]);
      __builtin_assume(__isGlobal(output.logits));
      if (output.range.holds(own)) output.logits[own] = logit;
    }
  }

  KC_DEVICE void stage_queries(const IndexerParams& p, Interval rows) {
    constexpr int kChunks = Shape::kHeadDim / 16;
    const int padded_rows = (rows.size() + kPassRows - 1) / kPassRows * kPassRows;
#pragma unroll 1
    for (int i = threadIdx.x; i < padded_rows * kHeads * kChunks; i += kThreads) {
      const int column = i / kChunks, row = rows.start + column / kHeads, head = column % kHeads;
      Products::stage_query(shared_address(queries_), column, i % kChunks,
                            p.query(row, head) + i % kChunks * 16,
                            row < rows.end && head < p.q.heads);
    }
  }

  KC_DEVICE void stage_weights_and_outputs(const IndexerParams& p, Interval rows) {
    for (int column = threadIdx.x; column < Shape::kRows * kHeads; column += kThreads) {
      const int row = rows.start + column / kHeads, head = column % kHeads;
      // A lane's four columns out of each 16 become neighbours. add_heads() doubles the products.
      weights_[column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2] =
          row < rows.end && head < p.q.heads ? 0.5f * p.weight(row, head) : 0;
    }
    if (threadIdx.x < Shape::kRows) {
      const int row = rows.start + threadIdx.x;
      const Interval range = row < rows.end ? p.scored(row) : Interval{0, 0};
      outputs_[threadIdx.x] = {p.logits_of(row, range.start), range};
    }
  }

  KC_DEVICE Weights weights_of(int row) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kPassColumns / 16; ++i) {
      weights.fours[i] =
          reinterpret_cast<const float4*>(weights_ + row * kHeads)[4 * i + lane_index() % 4];
    }
    return weights;
  }

  // Adds this lane's heads of one pass to the sums of its rows and keys.
  KC_DEVICE static void add_heads(float* sums, const Dots& dots, const Weights& weights) {
#pragma unroll
    for (int i = 0; i < kPassColumns / 2; ++i) {
      const float4& four = weights.fours[i / 8];
      const float weight = i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
      // Twice the ReLU. Unlike a maximum, this runs at full rate and keeps a NaN.
      sums[2 * i / kHeads * 2 + i / 2 % 2] += weight * (dots[i] + fabsf(dots[i]));
    }
  }

  // Lanes kBit apart split 2 * kKept sums between them, and add up what they keep. If there is only
  // one, both keep it.
  template <int kBit, int kKept>
  KC_DEVICE static void fold_lanes(float* sums) {
    const bool upper = lane_index() & kBit;
#pragma unroll
    for (int i = 0; i < (kKept ? kKept : 1); ++i) {
      const float low = sums[i], high = sums[i + kKept];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kBit);
    }
  }

  char queries_[Products::Queries::kBytes];  // first, for the alignment that its swizzle needs
  typename KeyRing<Shape>::Memory rings_[Shape::kWarps];
  alignas(16) float weights_[Shape::kRows * kHeads];
  Output outputs_[Shape::kRows];
  Schedule<Shape::kWarps> schedule_;
};

// Writes no column that holds a logit, so it needs no order with the blocks that write those.
KC_DEVICE void clean_logits(const IndexerParams& p) {
  constexpr int kSpan = 2048;
  const int spans = (p.logits.columns + kSpan - 1) / kSpan, warps = blockDim.x / 32;
  const int row_count = p.rows.served.size();
  for (int64_t item = blockIdx.x * warps + warp_index(); item < int64_t{row_count} * spans;
       item += gridDim.x * warps) {
    const int row = p.rows.served.start + item % row_count, first = item / row_count * kSpan;
    const Interval span = Interval{first, first + kSpan}.within({0, p.logits.columns});
    const Interval kept = p.rows.range(row).within(span);
    float* const logits = p.logits_of(row, 0);
    for (int i = span.start + lane_index(); i < kept.start; i += 32) logits[i] = -kInfinity;
    for (int i = kept.end + lane_index(); i < span.end; i += 32) logits[i] = -kInfinity;
  }
}

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps, 1)
    logits_kernel(const __grid_constant__ LogitsParams p) {
  extern __shared__ __align__(1024) char memory[];
  wait_previous_kernel();
  release_next_kernel();
  reinterpret_cast<LogitsBlock<Shape>*>(memory)->run(p);
  if (p.logits.clean) clean_logits(p);
}

template <class Shape>
void launch_logits(const IndexerParams& call, LaunchContext& context) {
  static_assert(sizeof(LogitsBlock<Shape>) <= Shape::kMostSharedBytes);
  static Kernel kernel(logits_kernel<Shape>, 32 * Shape::kWarps, sizeof(LogitsBlock<Shape>));
  const LogitsParams p(call, Shape::kRows);
  const int64_t most_steps = p.logits.columns / Schedule<Shape::kWarps>::kStepKeys + 1;
  const int64_t blocks =
      std::min<int64_t>(kernel.resident_blocks(context), p.groups.count() * most_steps);
  kernel.launch(context, blocks, Start::kEarly, p);
}

template <class Config, template <int, int> class Products>
void write_logits(const IndexerParams& p, LaunchContext& context) {
  const auto with_heads = [&](auto heads) {
    if (p.k.paged) return launch_logits<LogitsShape<Config, Products, heads, true>>(p, context);
    launch_logits<LogitsShape<Config, Products, heads, false>>(p, context);
  };
  if (p.q.heads <= 32) return with_heads(std::integral_constant<int, 32>());
  with_heads(std::integral_constant<int, kMaxIndexHeads>());
}

}  // namespace kernelcut::cuda::indexer
