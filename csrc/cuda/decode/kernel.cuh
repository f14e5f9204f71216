// Decode: attention for sequences with few queries, which is bound by reading K and V.
//
// With kSharesGpu, it runs beside the prefill kernel of a mixed batch.
#pragma once

#include "common/plan/short_schedule.h"
#include "cuda/common/mixed_batch.cuh"
#include "cuda/decode/combine.cuh"
#include "cuda/decode/worker.cuh"

namespace kernelcut::cuda {

// A worker is a warp.
template <class Config>
struct DecodeShape : SequenceEntries<Config> {
  static constexpr int kWorkerRows = 16, kMostTeam = Config::kWarps, kRowColumns = 4;
  static constexpr int kLeastPart = 1, kMostSlack = kUnbounded;
};

// What a warp puts aside in shared memory while it attends, which takes all its registers.
struct Agenda {
  Progress balanced;
  ShortSchedule short_one;
  Piece piece;
};

// Waits for the `ways` warps of a short schedule's job, and for what they have written.
template <class Config>
KC_DEVICE void meet(const DecodeWarp<Config>& warp, int ways) {
  if constexpr (Config::kMostClusterBlocks > 1) {
    if (ways > Config::kWarps) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
  }
  warp.sync(ways);
}

template <class Config>
KC_DEVICE void finish_among_warps(const KernelParams& p, const Splits<Config::kHeadDimV>& splits,
                                  const Piece& piece, const HeadGroup& group, int worker,
                                  int ways) {
  const int rows = min(16, group.rows(p) - piece.first_row), first = worker - piece.part;
  merge_in_batches<Config, 1, 4>(p, group, {piece.first_row, rows, piece.parts, piece.part, ways},
                                 [&](int part, int row) -> auto& {
                                   return splits.rows[splits.slots.started(first + part) + row];
                                 });
}

// `ways` is that of a short schedule, or 0.
template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    decode_kernel(const __grid_constant__ KernelParams p,
                  const __grid_constant__ Splits<Config::kHeadDimV> splits, int ways) {
  using Shape = DecodeShape<Config>;
  if (Config::kSharesKeys && !Config::kGeneral) ways = 0;  // this form is never given any
  extern __shared__ __align__(1024) char stages[];
  // The prefill kernel of this call has waited for the inputs, and writes other rows.
  const bool beside_prefill = Config::kSharesGpu && shares_gpu(p);
  prefetch_metadata(p);
  if (threadIdx.x == 0) MissedPage::clear();
  __syncthreads();
  if (!beside_prefill) wait_previous_kernel();
  release_next_kernel();

  // Warps four apart share a scheduler. Neighbours are swapped among the later four, so that the
  // first warps of two teams, which may be the only ones with rows, do not.
  const int place = warp_index() ^ warp_index() / 4, worker = blockIdx.x * Config::kWarps + place;
  int blocks = gridDim.x;
  if (__builtin_expect(beside_prefill, 0)) {
    blocks = max(1, decode_blocks(decode_share(p, sizeof(typename Config::KV)), blocks));
  }
  const int workers = uniform(blocks) * Config::kWarps;
  DecodeWarp<Config> warp(stages, place);
  Agenda& agenda = reinterpret_cast<Agenda*>(stages + DecodeWarp<Config>::kSharedBytes)[place];
  Progress progress(worker, workers, Config::kSharesKeys ? run_count(p) : 0,
                    blockIdx.x / 8 % 2 == 0);
  ShortSchedule short_one = {worker, workers, ways};
  splits.begin(worker);

#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    Schedule<Shape, WarpLanes, KernelParams> balanced(p, progress);
    Piece piece;
    if (!(ways ? short_one.next<Shape>(p, piece) : balanced.next(piece))) break;
    const HeadGroup group = Shape::group_of(p, piece);
    const int first_row = piece.first_row + 16 * (place & (piece.team - 1));
    if (is_first) warp.purge_if_long(p, balanced.loads());
    if (!is_first && ways > 1) meet(warp, ways);  // the last job's parts have been read
    __syncwarp();
    if (lane_index() == 0) agenda = {balanced, short_one, piece};
    if (piece.tiles) {
      warp.attend(p, piece, group, first_row, splits, [&] {
        if (ways) return piece.parts > 1 ? splits.slots.started(worker) : Slots::kNone;
        return splits.template place<16>(p, piece, group, first_row, worker, balanced.has_runs(),
                                         true);
      });
    }
    __syncwarp();
    if (ways && agenda.piece.parts > 1) {
      meet(warp, ways);
      finish_among_warps<Config>(p, splits, agenda.piece, group, worker, ways);
    }
    progress = agenda.balanced, short_one = agenda.short_one;
  }
  if (__builtin_expect(has_padding(p), 0)) {
    clear_padding(p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  }
  // Whatever waits for this kernel must find the prefill finished too.
  if (beside_prefill && blockIdx.x == 0) wait_previous_kernel();
}

template <class Form>
Kernel& decode_form() {
  constexpr int kSharedBytes = DecodeWarp<Form>::kSharedBytes + Form::kWarps * sizeof(Agenda);
  static_assert(kSharedBytes <= Form::kMostSharedBytes);
  static Kernel kernel(decode_kernel<Form>, 32 * Form::kWarps, kSharedBytes);
  return kernel;
}

template <class Config>
void decode(const AttentionParams& call, LaunchContext& context) {
  constexpr int kWarps = Config::kWarps;
  KernelParams p = KernelParams::of<Config>(call);
  Kernel* kernel = p.general ? &decode_form<General<Config>>() : &decode_form<Unplanned<Config>>();
  const int ways = short_ways<DecodeShape<Config>>(p, kernel->resident_blocks(context) * kWarps,
                                                   kWarps * Config::kMostClusterBlocks);
  if (ways) p.plan = {};  // so few keys are not worth one
  if (p.plan.header && !p.general) kernel = &decode_form<Config>();

  int blocks = kernel->resident_blocks(context);
  if (ways) blocks = lesser(blocks, ceil_div(p.batch * p.kv_heads * ways, kWarps));
  Splits<Config::kHeadDimV> splits = {};
  if (ways != 1 && p.num_splits != 1) splits = splits.of(p, context, blocks * kWarps, 16);
  kernel->launch_in_clusters(context, blocks, ceil_div(ways, kWarps), Start::kEarly, p, splits,
                             ways);
  if (!ways) combine<Config, 1>(p, context, splits);
}

}  // namespace kernelcut::cuda
