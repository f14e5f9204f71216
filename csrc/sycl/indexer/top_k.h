// Exact top-k. A work-group finds a row's k-th rank a byte at a time, and then writes the indices
// in order. Ties go to the lowest indices.
#pragma once

#include "common/indexer_params.h"
#include "sycl/common/work_item.h"

#include <sycl/atomic_ref.hpp>

namespace kernelcut::xpu::indexer {

class RowSelector {
 public:
  static constexpr int kDigitBits = 8, kItems = 1 << kDigitBits;  // a work-item for each digit

  struct Memory {
    int counts[kItems];
    int digit, wanted;
  };

  KC_INLINE RowSelector(const IndexerParams& p, const WorkItem& me, Memory& memory, int row)
      : p_(p), me_(me), memory_(memory), row_(row), range_(p.rows.range(row)) {}

  // The whole work-group calls this.
  KC_INLINE void write() {
    int32_t* const indices = p_.indices + row_ * p_.index_stride;
    if (range_.size() > p_.top_k) return write_above(find_cut(), indices);
    for (int i = me_.index(); i < p_.top_k; i += kItems) indices[i] = i < range_.size() ? i : -1;
  }

 private:
  using Counter = sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                                   sycl::access::address_space::local_space>;

  struct Cut {
    uint32_t rank;
    int ties;  // how many scores of that very rank are taken
  };

  KC_INLINE uint32_t rank_at(int i) const {
    const float* const logits = p_.logits_of(row_, range_.start);
    return score_rank(logits[(range_.start + i) * p_.logits.column_stride]);
  }

  KC_INLINE int sum_before(int count) const {
    return sycl::exclusive_scan_over_group(me_.item.get_group(), count, sycl::plus<int>());
  }

  KC_INLINE Cut find_cut() {
    Cut cut{0, p_.top_k};
    const int own_digit = kItems - 1 - me_.index();  // so that a scan runs from the greatest
    uint32_t known = 0;
    KC_NO_UNROLL
    for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      memory_.counts[own_digit] = 0;
      me_.sync_group();
      for (int i = me_.index(); i < range_.size(); i += kItems) {
        const uint32_t rank = rank_at(i);
        if ((rank & known) == cut.rank) ++Counter(memory_.counts[(rank >> shift) % kItems]);
      }
      me_.sync_group();
      const int count = memory_.counts[own_digit], above = sum_before(count);
      if (above < cut.ties && cut.ties <= above + count) {
        memory_.digit = own_digit, memory_.wanted = cut.ties - above;
      }
      me_.sync_group();
      cut = {cut.rank | static_cast<uint32_t>(memory_.digit) << shift, memory_.wanted};
      known = ~0u << shift;
    }
    return cut;
  }

  // A work-item takes a run of scores, so two scans place every index.
  KC_INLINE void write_above(Cut cut, int32_t* indices) const {
    const int length = (range_.size() + kItems - 1) / kItems, first = me_.index() * length;
    const Interval run = Interval{first, first + length}.within({0, range_.size()});
    int above = 0, ties = 0;
    for (int i = run.start; i < run.end; ++i) {
      const uint32_t rank = rank_at(i);
      above += rank > cut.rank, ties += rank == cut.rank;
    }
    ties = sum_before(ties);
    int at = sum_before(above) + sycl::min(ties, cut.ties);
    for (int i = run.start; i < run.end && at < p_.top_k; ++i) {
      const uint32_t rank = rank_at(i);
      if (rank > cut.rank || (rank == cut.rank && ties++ < cut.ties)) indices[at++] = i;
    }
  }

  const IndexerParams& p_;
  const WorkItem& me_;
  Memory& memory_;
  int row_;
  Interval range_;
};

inline void select_top_k(const IndexerParams& p, LaunchContext& context) {
  with_queue(context, [&](sycl::queue& queue) {
    queue.parallel_for(
        grid(sycl::range<3>(1, 1, p.rows.served.size()), RowSelector::kItems / kLanes),
        [=](sycl::nd_item<3> item) KC_SUB_GROUPS {
          const WorkItem me{item};
          auto& memory = me.local_memory<RowSelector::Memory>();
          RowSelector(p, me, memory, p.rows.served.start + me.group(2)).write();
        });
  });
}

}  // namespace kernelcut::xpu::indexer
