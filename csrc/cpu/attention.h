// The CPU kernels compute in fp32 and are compiled once. A unit adds only its dtypes' conversions.
#pragma once

#include "common/attention_params.h"

namespace kernelcut::cpu {

// Widens `count` rows of `dim` elements, row i starting at element rows[i] of `data`, and pads
// each with zeros to whole vectors.
using RowReader = void (*)(const void* data, const int64_t* rows, int count, int dim, float* to,
                           int to_stride);

// Rounds `dim` floats, each times `factor`, into the row that starts at element `row` of `data`.
using RowWriter = void (*)(const float* from, float factor, int dim, void* data, int64_t row);

struct Conversions {
  RowReader read_q, read_kv;
  RowWriter write_out;
  int kv_element_bytes;
};

enum class KeySplitting { kNever, kAllowed };

void attend(const AttentionParams&, LaunchContext&, const Conversions&, KeySplitting);

}  // namespace kernelcut::cpu
