// The CPU kernels compute in fp32 and are compiled once. A unit adds only what touches its dtypes.
#pragma once

#include "cpu/attention/bundle.h"

namespace kernelcut::cpu {

// Widens rows to row_stride(dim) floats apart, and pads each with zeros to whole vectors.
using RowReader = void (*)(RowList from, float* to);

// Rounds `dim` floats, each times `factor`, into the row that starts at element `row` of `data`.
using RowWriter = void (*)(const float* from, float factor, int dim, void* data, int64_t row);

struct Routines {
  RowReader read_q, read_kv;
  RowWriter write_out;
  int kv_element_bytes;
  const BundleProducts* bundles = nullptr;  // a BundleTable; without one, all rows go in panels
};

// Prefill splits keys only where threads would idle. Decode also does so when num_splits asks.
enum class KeySplitting { kWhenIdle, kAllowed };

void attend(const AttentionParams&, LaunchContext&, const Routines&, KeySplitting);

}  // namespace kernelcut::cpu
