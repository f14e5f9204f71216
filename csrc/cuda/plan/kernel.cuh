// Plans a step in one block, with its notes in shared memory if they fit.
#pragma once

#include "common/plan/make_plan.h"
#include "cuda/common/lanes.cuh"
#include "cuda/common/runtime.h"

namespace kernelcut::cuda {

struct WholeBlock {
  using Lanes = WarpLanes;
  static constexpr int kThreads = 1024;

  KC_DEVICE static int thread() { return threadIdx.x; }
  KC_DEVICE static void wait() { __syncthreads(); }
  KC_DEVICE static bool any(bool condition) { return __syncthreads_or(condition); }
  KC_DEVICE static void add(int& total, int value) { atomicAdd(&total, value); }
  KC_DEVICE static void raise(int& most, int value) { atomicMax(&most, value); }
};

template <class Config>
__global__ void __launch_bounds__(WholeBlock::kThreads)
    plan_kernel(const __grid_constant__ PlanParams p, void* scratch) {
  extern __shared__ __align__(16) char notes[];
  planning::Planner<WholeBlock>(p, scratch ? scratch : notes).run();
}

template <class Config>
void plan(const PlanParams& p, LaunchContext& context) {
  constexpr int kSharedBytes = 96 << 10;
  static_assert(kSharedBytes <= Config::kMostSharedBytes);
  static Kernel kernel(plan_kernel<Config>, WholeBlock::kThreads, kSharedBytes);
  const size_t bytes = p.batch * planning::kNoteBytes;
  void* const scratch = bytes > kSharedBytes ? context.scratch(bytes) : nullptr;
  kernel.launch(context, 1, Start::kInOrder, p, scratch);
}

}  // namespace kernelcut::cuda
