#include "cpu/attention/task.h"

#include <algorithm>
#include <numeric>

#include "common/softmax.h"
#include "cpu/attention/row_masks.h"
#include "cpu/attention/tile.h"

#define KC_ISA_SOURCE "cpu/attention/vector/kernels.h"
#include "cpu/common/for_each_isa.h"

namespace kernelcut::cpu {

bool is_wide(const AttentionParams& p, const Routines& routines, const Sequence& s) {
  if (!routines.bundles || p.value_form == ValueForm::kScored || p.rows != RowFormat::kPlain)
    return true;
  // Each bundle of an invariant call transposes the keys, and a third would cost more than a panel.
  if (is_invariant(p)) return int64_t{s.q_len} * ceil_div(p.group(), kMaxBundleRows) > 2;
  return int64_t{s.q_len} * p.group() >= KC_FOR_ACTIVE_ISA(kMinWideRows);
}

void run_task(const AttentionParams& p, const Routines& routines, const Task& task,
              const Workspace& workspace, const Partial& result) {
  const auto kernel = is_wide(p, routines, task.sequence) ? KC_FOR_ACTIVE_ISA(run_wide)
                                                          : KC_FOR_ACTIVE_ISA(run_narrow);
  kernel(p, routines, task, workspace, result);
}

}  // namespace kernelcut::cpu
