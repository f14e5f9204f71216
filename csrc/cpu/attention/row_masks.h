// The masks of a task's rows. They are scalar code, so one copy serves every instruction set.
#pragma once

#include "common/mask.h"
#include "cpu/attention/task.h"

#define KC_OUT_OF_LINE inline __attribute__((noinline))

namespace kernelcut::cpu {

KC_OUT_OF_LINE KeySpans spans_of(const AttentionParams& p, const Task& task, int first, int rows) {
  return {p, task.sequence, task_row(p, task, first).query,
          task_row(p, task, first + rows - 1).query};
}

KC_OUT_OF_LINE KeyRange plain_keys(const AttentionParams& p, const Sequence& s, const Row& row) {
  return RowMask(p, s, row.query, row.head).plain_keys();
}

// Gives bias[key * stride + row], where both count from their first.
KC_OUT_OF_LINE void fill_row_biases(const AttentionParams& p, const Task& task, int first, int rows,
                                    KeyRange keys, float* bias, int stride) {
  for (int index = 0, last_query = -1; index < rows; ++index) {
    const Row row = task_row(p, task, first + index);
    if (row.query == last_query && !p.masks.differ_by_head()) {
      for (int i = 0; i < keys.size(); ++i) bias[i * stride + index] = bias[i * stride + index - 1];
      continue;
    }
    const RowMask mask(p, task.sequence, last_query = row.query, row.head);
    for (int i = 0; i < keys.size(); ++i) bias[i * stride + index] = mask.bias(keys.begin + i);
  }
}

}  // namespace kernelcut::cpu
