// Plans a step on the calling thread.
#pragma once

#include "common/plan/make_plan.h"

namespace kernelcut::cpu {

struct OneThread {
  using Lanes = OneLane;
  static constexpr int kThreads = 1;

  static int thread() { return 0; }
  static void wait() {}
  static bool any(bool condition) { return condition; }
  static void add(int& total, int value) { total += value; }
  static void raise(int& most, int value) { most = greater(most, value); }
};

template <class Config>
void plan(const PlanParams& p, LaunchContext& context) {
  planning::Planner<OneThread>(p, context.scratch(p.batch * planning::kNoteBytes)).run();
}

}  // namespace kernelcut::cpu
