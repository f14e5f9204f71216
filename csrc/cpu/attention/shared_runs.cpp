#include "cpu/attention/shared_runs.h"

#include <initializer_list>

namespace kernelcut::cpu {

bool packs_shared_runs(const AttentionParams& p) {
  if (!run_count(p) || p.masks.by_key || p.alibi_slopes.data) return false;
  const int first = p.plan.members[0].sequence;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = load_sequence(p, index);
    if (!planned(p, s).levels) continue;
    if (s.visible(p, s.q_len - 1, s.q_len - 1).begin > 0) return false;
    for (const HeadScalars* descale : {&p.q_descale, &p.k_descale, &p.v_descale}) {
      for (int head = 0; descale->batch_stride && head < p.kv_heads; ++head) {
        if (descale->at(index, head, 1) != descale->at(first, head, 1)) return false;
      }
    }
  }
  return true;
}

AttentionParams without_masks(const AttentionParams& call) {
  AttentionParams p = call;
  p.window_left = p.window_right = p.masks.window_left = p.masks.window_right = kUnbounded;
  return p;
}

}  // namespace kernelcut::cpu
