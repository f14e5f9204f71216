// The indexer's logits. A work-group takes a few rows by a span of keys, and a work-item one key.
#pragma once

#include <algorithm>

#include "common/indexer_params.h"
#include "sycl/common/packets.h"

namespace kernelcut::xpu::indexer {

template <int kDim>
class SpanScorer {
 public:
  static constexpr int kSubGroups = 4, kKeys = kSubGroups * kLanes;
  static constexpr int kRows = 16;   // that share the widening of the keys
  static constexpr int kHeads = 32;  // of a row, in local memory at a time

  struct Memory {
    float keys[kDim][kKeys];
    float queries[kHeads][kDim];
  };

  KC_INLINE SpanScorer(const IndexerParams& p, const WorkItem& me, Memory& memory, Interval span)
      : p_(p), me_(me), memory_(memory), span_(span), key_(span.start + me.index()) {}

  // The whole work-group calls this.
  KC_INLINE void write(Interval rows) {
    const float scale = p_.scored(rows).holds(key_) ? load_key(rows.start) : 0.0f;
    for (int row = rows.start; row < rows.end; ++row) {
      const Interval scored = p_.scored(row);
      if (scored.within(span_).size()) {
        const float sum = sum_heads(row);
        if (scored.holds(key_)) p_.logits_of(row, scored.start)[key_] = sum * scale;
      }
      if (p_.logits.clean && span_.holds(key_) && !scored.holds(key_)) {
        p_.logits_of(row, 0)[key_] = -kInfinity;
      }
    }
  }

 private:
  static constexpr int kHeadsAtOnce = 4;

  KC_INLINE static bool is_aligned(const E4M3* row) {
    return reinterpret_cast<uintptr_t>(row) % kPacketWidth == 0;
  }

  // Returns its scale. Pages are clamped, because a GPU cannot report a bad one without a sync.
  KC_INLINE float load_key(int row) {
    const uint32_t entry = p_.k.paged ? p_.pages_of(row)[key_ / p_.k.page_size] : 0;
    const int page = p_.k.paged ? sycl::min(entry, static_cast<uint32_t>(p_.k.pages - 1)) : 0;
    const int slot = key_ % p_.k.page_size;
    const E4M3* key = p_.k.key(page, slot);
    read_part<1>(key, is_aligned(key), kDim, 0,
                 [&](int d, E4M3 x) { memory_.keys[d][me_.index()] = to_float(x); });
    float scale;
    memcpy(&scale, p_.k.scale(page, slot), sizeof(scale));
    return scale;
  }

  KC_INLINE void load_heads(int row, int first) {
    constexpr int kParts = kKeys / kHeads;
    const int place = me_.index() / kParts;
    if (first + place >= p_.q.heads) return;
    const E4M3* query = p_.query(row, first + place);
    read_part<kParts>(query, is_aligned(query), kDim, me_.index() % kParts,
                      [&](int d, E4M3 x) { memory_.queries[place][d] = to_float(x); });
  }

  // The sum of weight * relu(query . key).
  KC_INLINE float sum_heads(int row) {
    float sum = 0.0f;
    for (int first = 0; first < p_.q.heads; first += kHeads) {
      load_heads(row, first);
      me_.sync_group();
      const int heads = sycl::min(p_.q.heads - first, kHeads);
      for (int head = 0; head < heads; head += kHeadsAtOnce) {
        float dots[kHeadsAtOnce] = {};
        KC_NO_UNROLL
        for (int d = 0; d < kDim; ++d) {
          const float element = memory_.keys[d][me_.index()];
          KC_UNROLL
          for (int i = 0; i < kHeadsAtOnce; ++i) dots[i] += memory_.queries[head + i][d] * element;
        }
        KC_UNROLL
        for (int i = 0; i < kHeadsAtOnce; ++i) {
          if (head + i < heads)
            sum += p_.weight(row, first + head + i) * (dots[i] < 0 ? 0 : dots[i]);
        }
      }
      me_.sync_group();
    }
    return sum;
  }

  const IndexerParams& p_;
  const WorkItem& me_;
  Memory& memory_;
  Interval span_;
  int key_;
};

template <int kDim>
void write_logits(const IndexerParams& p, LaunchContext& context) {
  using Scorer = SpanScorer<kDim>;
  const RowGroups groups(p.rows, Scorer::kRows);
  const int reach = std::max(p.rows.keys, p.logits.columns);
  with_queue(context, [&](sycl::queue& queue) {
    // Enough work-groups to fill the device. Each takes every so many of its rows' spans.
    const int to_fill = 4 * busy_sub_groups(queue) / Scorer::kSubGroups / groups.count() + 1;
    const int spans = std::min((reach + Scorer::kKeys - 1) / Scorer::kKeys, to_fill);
    queue.parallel_for(grid(sycl::range<3>(1, groups.count(), spans), Scorer::kSubGroups),
                       [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
                         const WorkItem me{item};
                         auto& memory = me.local_memory<typename Scorer::Memory>();
                         const Interval rows = groups[me.group(1)];
                         const Interval keys = p.logits.clean ? Interval{0, reach} : p.scored(rows);
                         for (int first = keys.start + me.group(2) * Scorer::kKeys;
                              first < keys.end; first += spans * Scorer::kKeys) {
                           const Interval span =
                               Interval{first, first + Scorer::kKeys}.within(keys);
                           Scorer(p, me, memory, span).write(rows);
                         }
                       });
  });
}

}  // namespace kernelcut::xpu::indexer
