// The indexer's logits on the CPU, in jobs of a few rows by a span of keys.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/common/conversions.h"
#include "cpu/common/threads.h"
#include "cpu/indexer/workspace.h"

#define KC_ISA_SOURCE "cpu/indexer/products.h"
#include "cpu/common/for_each_isa.h"

namespace kernelcut::cpu::indexer {

template <int kDim>
void score_span(const IndexerParams& p, Interval rows, Interval span, Workspace<kDim>& w) {
  const auto widen_row = KC_FOR_ACTIVE_ISA(widen_index_row<kDim>);
  const auto sum_heads = KC_FOR_ACTIVE_ISA(sum_heads<kDim>);
  for (int key = span.start; key < span.end; ++key) {
    const int page = p.k.paged ? p.pages_of(rows.start)[key / p.k.page_size] : 0;
    const int slot = key % p.k.page_size;
    widen_row(p.k.key(page, slot), w.keys[key - span.start]);
    memcpy(&w.scales[key - span.start], p.k.scale(page, slot), sizeof(float));
  }
  for (int row = rows.start; row < rows.end; ++row) {
    const Interval range = p.scored(row), keys = range.within(span);
    if (!keys.size()) continue;
    for (int head = 0; head < p.q.heads; ++head) {
      widen_row(p.query(row, head), w.query[head]);
      w.weights[head] = p.weight(row, head);
    }
    sum_heads(w, p.q.heads, {keys.start - span.start, keys.end - span.start});
    float* const logits = p.logits_of(row, range.start);
    for (int key = keys.start; key < keys.end; ++key) {
      logits[key] = w.sums[key - span.start] * w.scales[key - span.start];
    }
  }
}

inline void clean_span(const IndexerParams& p, Interval rows, Interval span) {
  for (int row = rows.start; row < rows.end; ++row) {
    const Interval kept = p.rows.range(row).within(span);
    float* const logits = p.logits_of(row, 0);
    std::fill(logits + span.start, logits + kept.start, -kInfinity);
    std::fill(logits + kept.end, logits + span.end, -kInfinity);
  }
}

template <int kDim>
void write_logits(const IndexerParams& p, LaunchContext& context) {
  const RowGroups groups(p.rows, kJobRows);
  const int reach = std::max(p.rows.keys, p.logits.columns);
  const size_t spans = (reach + kJobKeys - 1) / kJobKeys, jobs = groups.count() * spans;
  std::vector<Workspace<kDim>> workspaces(std::min<size_t>(context.threads, jobs));
  parallel_for(jobs, workspaces.size(), [&](size_t job, int worker) {
    const Interval rows = groups[job / spans];
    const int first = job % spans * kJobKeys;
    const Interval span = Interval{first, first + kJobKeys}.within({0, reach});
    score_span(p, rows, p.scored(rows).within(span), workspaces[worker]);
    if (p.logits.clean) clean_span(p, rows, span);
  });
}

}  // namespace kernelcut::cpu::indexer
