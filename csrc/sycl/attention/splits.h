// When the blocks are too few to fill the device, each one's keys are split among work-groups. They
// leave their states in scratch memory, and a second kernel combines those.
#pragma once

#include <algorithm>

#include "common/softmax.h"
#include "sycl/attention/block.h"
#include "sycl/common/packets.h"

namespace kernelcut::xpu {

// The tiles that a work-group walks: those of `range` that hold a key of `spans`. They start at
// multiples of their size, so a row's bits do not depend on the rest of the batch.
template <int kKeys>
struct KeyTiles {
  KeySpans spans;
  KeyRange range;

  // Calls visit(first key) for each.
  template <class Visit>
  KC_INLINE void for_each(Visit visit) const {
    for (int key = range.begin; (key = spans.next(key)) < range.end; key += kKeys) {
      key = key / kKeys * kKeys;
      visit(key);
    }
  }
};

class Splits {
 public:
  // `unsplit` sub-groups would have work without splits.
  Splits(const AttentionParams& p, LaunchContext& context, const sycl::queue& queue,
         int64_t unsplit)
      : by_sequence_(!p.indices.data && int64_t{p.batch} * p.max_queries < p.total_q),
        stride_(kHeader + p.head_dim_v) {
    const int64_t rows = int64_t{by_sequence_ ? p.batch * p.max_queries : p.total_q} * p.heads;
    const int64_t bytes = rows * stride_ * sizeof(float);
    count_ = std::clamp<int64_t>(kMostBytes / bytes, 1, wanted(p, queue, unsplit));
    if (count_ > 1) states_ = static_cast<float*>(context.scratch(count_ * bytes));
  }

  KC_INLINE int count() const { return count_; }

  // This work-group's equal share of whole tiles. It may be empty.
  template <int kKeys>
  KC_INLINE KeyTiles<kKeys> share(const KeySpans& spans, const WorkItem& me) const {
    const KeyRange keys = spans.whole();
    const int first = keys.begin / kKeys, split = me.group(kSplitAxis);
    const int64_t tiles = ceil_div(keys.end, kKeys) - first;
    const auto start = [&](int index) {
      return clamp_to((first + tiles * index / count_) * kKeys, keys.begin, keys.end);
    };
    return {spans, {start(split), start(split + 1)}};
  }

  // Where a row's weighted sum of V goes: to `out` times `factor`, or as it is to `state`.
  template <class O>
  struct Target {
    O* out;
    float factor;
    float* state;

    KC_INLINE void put(int d, float value) const {
      if (state) {
        state[d] = value;
      } else {
        out[d] = from_float(O{}, value * factor);
      }
    }

    // To what was put. It is exact only for an infinity or a NaN.
    KC_INLINE void add(int d, float value) const {
      if (state) {
        state[d] += value;
      } else {
        out[d] = from_float(O{}, to_float(out[d]) + value * factor);
      }
    }
  };

  // Ends this work-group's part of a row. Of the work-items that share the row, one `leads`.
  template <class O, class Block>
  KC_INLINE Target<O> end(const AttentionParams& p, const Block& block, const WorkItem& me, Row row,
                          float max, float sum, bool leads) const {
    if (count_ == 1) return end_whole<O>(p, block.sequence, row, max, sum, leads);
    float* const state = states_of(p, block.sequence, row) + me.group(kSplitAxis) * stride_;
    if (leads) state[kMax] = max, state[kSum] = sum;
    return {nullptr, 1.0f, state + kHeader};
  }

  // A sub-group takes a row. All the units of one output type share this kernel.
  template <class O>
  void combine(const AttentionParams& p, sycl::queue& queue) const {
    if (count_ == 1) return;
    constexpr int kSubGroups = 4;
    const int64_t rows = int64_t{p.total_q} * p.heads;
    queue.parallel_for(grid(sycl::range<3>(1, 1, (rows - 1) / kSubGroups + 1), kSubGroups),
                       [p, rows, splits = *this](sycl::nd_item<3> item) KC_SUB_GROUPS {
                         const WorkItem me{item};
                         const int64_t row = me.group(2) * kSubGroups + me.sub_group();
                         if (row >= rows) return;
                         splits.combine_row<O>(p, row / p.heads, row % p.heads, me.lane());
                       });
  }

 private:
  static constexpr int kFewestKeys = 256;  // below this, a split saves less than combining costs
  static constexpr int64_t kMostBytes = 64 << 20;
  // A state is these floats, and then the sum of exp(score - max) * v.
  enum { kMax, kSum, kHeader = kPacketWidth };

  // From the tensors' sizes, because a GPU's lengths are never read back.
  static int64_t wanted(const AttentionParams& p, const sycl::queue& queue, int64_t unsplit) {
    if (p.num_splits) return p.num_splits;
    const int64_t capacity = p.indices.data
                                 ? p.indices.count
                                 : int64_t{p.page_size} * (p.block_table ? p.table_width : 1);
    const int64_t to_fill = (busy_sub_groups(queue) + unsplit - 1) / unsplit;
    return std::clamp<int64_t>(capacity / kFewestKeys, 1, to_fill);
  }

  template <class O>
  KC_INLINE static Target<O> end_whole(const AttentionParams& p, const Sequence& s, Row row,
                                       float max, float sum, bool leads) {
    const int token = s.q_start + row.query;
    const RowEnd end = end_row<Math>(p, s, row.head, row.head / p.group(), max, sum);
    if (p.lse && leads) p.lse[int64_t{row.head} * p.total_q + token] = end.lse;
    return {p.out.row<O>(0, token, row.head), end.factor, nullptr};
  }

  KC_INLINE float* states_of(const AttentionParams& p, const Sequence& s, Row row) const {
    const int64_t token = (by_sequence_ ? s.index * p.max_queries : s.q_start) + row.query;
    return states_ + (token * p.heads + row.head) * count_ * stride_;
  }

  template <class O>
  KC_INLINE void combine_row(const AttentionParams& p, int token, int head, int lane) const {
    const Sequence s = sequence_of_token(p, token);
    if (!s.served_by(p)) return;
    const Row row{token - s.q_start, head};
    const float* const first = states_of(p, s, row);
    const float* const last = first + int64_t{count_} * stride_;
    float max = -kInfinity, sum = 0.0f;
    for (const float* state = first; state < last; state += stride_) {
      max = sycl::fmax(max, state[kMax]);
    }
    const auto weight = [&](const float* state) {
      return Math::exp(state[kMax] - finite_base(max));
    };
    for (const float* state = first; state < last; state += stride_) {
      sum += weight(state) * state[kSum];
    }
    const Target<O> target = end_whole<O>(p, s, row, max, sum, lane == 0);
    for (int d = lane; d < p.head_dim_v; d += kLanes) {
      float value = 0.0f;
      for (const float* state = first; state < last; state += stride_) {
        value += weight(state) * state[kHeader + d];
      }
      target.put(d, value);
    }
  }

  bool by_sequence_;  // leaves out the rows of a mixed batch's long sequences
  int stride_, count_;
  float* states_ = nullptr;
};

// Launches a kernel on every split of every block, and then combines the splits.
template <class Kernel>
void attend_in_splits(const AttentionParams& p, LaunchContext& context, sycl::queue& queue) {
  using Block = typename Kernel::Block;
  const Splits splits(p, context, queue, Block::busy_count(p) * p.kv_heads * Kernel::kSubGroups);
  const sycl::range<3> groups(splits.count(), Block::count(p), p.kv_heads);
  queue.parallel_for(grid(groups, Kernel::kSubGroups, Kernel::kLanes), Kernel{p, splits});
  splits.combine<typename Kernel::O>(p, queue);
}

}  // namespace kernelcut::xpu
