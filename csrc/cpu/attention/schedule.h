// Cuts a call into tasks.
#pragma once

#include <vector>

#include "cpu/attention/task.h"

namespace kernelcut::cpu {

// Rows whose keys are shared among `splits` tasks.
struct Block {
  Task whole;
  int splits;
  bool by_segment;  // each split is one segment

  Task split(int index) const;
};

// The segments that a task's keys touch, and at least one. They start at multiples of their size.
int segment_count(const Task&);
Task segment(const Task&, int index);

struct Schedule {
  std::vector<Block> blocks;  // those with the longest tasks first
  int threads;
};

// What the tasks walk: sequences, the keys that their plan leaves to them, or its shared runs.
enum class Walk { kWholeSequences, kOwnKeys, kSharedRuns };

Schedule make_schedule(const AttentionParams&, const Routines&, int threads, KeySplitting, Walk);

}  // namespace kernelcut::cpu
