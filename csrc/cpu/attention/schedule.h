// Cuts a call into tasks.
#pragma once

#include <vector>

#include "cpu/attention/task.h"

namespace kernelcut::cpu {

// Rows whose keys are shared among `splits` tasks.
struct Block {
  Task whole;
  int splits;

  Task split(int index) const;
};

struct Schedule {
  std::vector<Block> blocks;  // those with the longest tasks first
  int threads;
};

Schedule make_schedule(const AttentionParams&, const Routines&, int threads, KeySplitting);

}  // namespace kernelcut::cpu
