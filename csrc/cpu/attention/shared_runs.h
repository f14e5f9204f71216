// What the members of a plan have gathered from the keys that they share.
#pragma once

#include "common/plan/sharing.h"
#include "cpu/attention/task.h"

namespace kernelcut::cpu {

// Whether the call has runs whose rows can be packed together: they see all of a run, with one
// scale.
bool packs_shared_runs(const AttentionParams&);

// The call as its runs see it.
AttentionParams without_masks(const AttentionParams&);

class SharedResults {
 public:
  SharedResults(const AttentionParams& p, LaunchContext& context)
      : p_(p),
        all_(rows(p), static_cast<float*>(context.scratch(Partial::floats(p, rows(p)) * 4))) {}

  // Of a task's rows for its KV head `index`, on a level. Its first query is that `member`.
  Partial of(const Task& task, int index, int level, int member) const {
    return all_.from(p_,
                     member_row(p_, level, task.first_kv_head + index, member) + task.first_row);
  }

 private:
  static int rows(const AttentionParams& p) { return member_row(p, kPlanLevels, 0, 0); }

  const AttentionParams& p_;
  Partial all_;
};

}  // namespace kernelcut::cpu
