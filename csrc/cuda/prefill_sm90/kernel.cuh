// Prefill on Hopper: a persistent kernel whose warpgroups produce, widen and consume tiles.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/prefill_sm90/consumer.cuh"
#include "cuda/prefill_sm90/producer.cuh"
#include "cuda/prefill_sm90/widener.cuh"

namespace kernelcut::sm90 {

template <class Config>
struct Warpgroups {
  static constexpr int kHelpers = 1 + SharedMemory<Config>::kWidensValues;
  static constexpr int kThreads = 128 * (kHelpers + Config::kConsumers);
  // The helpers keep a few registers each, and the consumers share the rest.
  static constexpr int kRegistersAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kHelperRegisters = Config::kConsumers == 2 ? 40 : kHelpers == 1 ? 32 : 24;
  static constexpr int kConsumerRegisters =
      kRegistersAtLaunch +
      kHelpers * (kRegistersAtLaunch - kHelperRegisters) / Config::kConsumers / 8 * 8;
};

template <class Config>
__global__ void __launch_bounds__(Warpgroups<Config>::kThreads, 1)
    prefill_kernel(const __grid_constant__ KernelParams p, const __grid_constant__ TensorMaps maps,
                   Queue* queue) {
  using Groups = Warpgroups<Config>;
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared(memory);
  if (threadIdx.x == 0) shared.init(Groups::kThreads / 32);
  __syncthreads();
  wait_previous_kernel();
  release_next_kernel();
  if (blockIdx.x >= queue->blocks) return;

  const int warp = warp_index();
  if (warp >= 4 * Groups::kHelpers) {
    take_registers<Groups::kConsumerRegisters>();
    Consumer<Config>(p, shared, warp - 4 * Groups::kHelpers).run();
  } else {
    give_up_registers<Groups::kHelperRegisters>();
    if (warp < 4) {
      Producer<Config>(p, maps, shared).run(warp, queue);
    } else if constexpr (Groups::kHelpers > 1) {
      run_widener(shared, warp - 4);
    }
  }
}

template <class Config>
TensorMaps tensor_maps(const KernelParams& p) {
  constexpr int kBytes = sizeof(typename Config::KV);
  TensorMaps maps = {};
  const int keys = box_keys(p, Config::kBlockKeys);
  if (keys && !p.narrow_kv && encode_tensor_map(maps.k, p, p.k, kBytes, p.head_dim_qk, keys) &&
      encode_tensor_map(maps.v, p, p.v, kBytes, p.head_dim_v, keys)) {
    maps.box_keys = keys;
  }
  return maps;
}

template <class Config>
void prefill(const AttentionParams& call, LaunchContext& context) {
  static Kernel fill(fill_queue<Config>, kQueueThreads, 0);
  static Kernel attend(prefill_kernel<Config>, Warpgroups<Config>::kThreads,
                       SharedMemory<Config>::kBytes);

  const KernelParams p = KernelParams::of<Config>(call);
  const int blocks = attend.resident_blocks(context);
  void* queue = context.scratch(Queue::bytes(p.batch));
  fill.launch(context, 1, Start::kEarly, p, queue, blocks);
  attend.launch(context, blocks, Start::kEarly, p, tensor_maps<Config>(p), queue);
}

}  // namespace kernelcut::sm90
