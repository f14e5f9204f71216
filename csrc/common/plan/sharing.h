// How an attention call reads its plan. Any launch may ignore a plan, and is then only slower.
#pragma once

#include "common/lanes.h"
#include "common/sequence.h"

namespace kernelcut {

// The most members that a launch keeps partial results for.
KC_INLINE int member_capacity(const AttentionParams& p) {
  return p.plan.header ? lesser(p.total_q, p.batch * sharing_queries(p.group())) : 0;
}

// The runs of a launch that takes sequences of up to `most_queries`. A tensor that is no plan of
// such a batch has none.
KC_INLINE int run_count(const AttentionParams& p, int most_queries) {
  if (!p.plan.header) return 0;
  const PlanHeader plan = *p.plan.header;
  const bool fits = (plan.magic == PlanHeader::kMagic) & (plan.batch == p.batch) &
                    (plan.page_size == p.page_size) & (plan.end_token <= p.total_q) &
                    (plan.members <= member_capacity(p)) & (plan.most_queries <= most_queries);
  return fits ? plan.runs : 0;
}

KC_INLINE int run_count(const AttentionParams& p) {
  return run_count(p, p.min_queries == 1 ? p.max_queries : 0);
}

// For a launch that has runs. A sequence that has moved or shrunk since is left to itself.
KC_INLINE PlannedSequence planned(const AttentionParams& p, const Sequence& s) {
  const PlannedSequence own = p.plan.sequences[s.index];
  const bool holds =
      (own.first_token == s.q_start) & (own.queries == s.q_len) & (own.keys <= s.k_len);
  return holds ? own : PlannedSequence{};
}

// A run as a sequence whose queries are its members, and whose q_start counts members. Each of them
// sees all of the run that a window leaves to any.
KC_INLINE Sequence as_sequence(const SharedRun& run) {
  return {run.leader, run.first_member, run.members, 0, run.first_position + run.members};
}

// What is left of a run under the call's window. It is empty only at the run's end.
KC_INLINE KeyRange keys_of(const AttentionParams& p, const SharedRun& run) {
  return {clamp_to(run.first_position - p.window_left, run.begin, run.end), run.end};
}

// Where the rows of a member and a KV head keep a partial result: one for each level of its runs,
// and then one for its own keys. Those of neighbouring members follow.
KC_INLINE int member_row(const AttentionParams& p, int level, int kv_head, int member) {
  return ((level * p.kv_heads + kv_head) * member_capacity(p) + member) * p.group();
}

KC_INLINE int64_t member_rows(const AttentionParams& p) {
  return int64_t{kPlanLevels + 1} * p.heads * member_capacity(p);
}

}  // namespace kernelcut
