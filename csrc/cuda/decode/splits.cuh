// The memory in which a decode's workers leave what they cannot finish, for the combine kernel.
#pragma once

#include "common/plan/slots.h"
#include "common/sparse.h"
#include "cuda/common/lanes.cuh"
#include "cuda/common/partials.cuh"

namespace kernelcut::cuda {

// A decode's form for calls with no plan. Its shorter code starts sooner.
template <class Config>
struct Unplanned : Config {
  static constexpr int kSharesKeys = false;
};

// Some rows of a sequence that a worker continued. It has one at most, and else no parts.
struct alignas(16) Takeover {
  LaterParts later;
  int part, first;  // the worker's own part, and the row where the first one starts
  int kv_head, first_row, rows;
  Sequence sequence;
};

template <int kDims>
struct Splits {
  PartialRow<kDims>* rows;  // null if nothing may be split
  Takeover* takeovers;
  Slots slots;
  int workers;

  static Splits of(const AttentionParams& p, LaunchContext& context, int workers, int worker_rows) {
    const Slots slots(p, workers, worker_rows);
    const int64_t count = slots.rows(p);
    auto* const rows = static_cast<PartialRow<kDims>*>(
        context.scratch(count * sizeof(PartialRow<kDims>) + workers * sizeof(Takeover)));
    return {rows, reinterpret_cast<Takeover*>(rows + count), slots, workers};
  }

  KC_DEVICE Partial<kDims>* at(int row) const {
    return row == Slots::kNone ? nullptr : reinterpret_cast<Partial<kDims>*>(rows + row);
  }

  // By the warp that will record a worker's pieces.
  KC_DEVICE void begin(int worker) const {
    if (takeovers && lane_index() == 0) takeovers[worker].later.parts = 0;
  }

  // Where a worker leaves up to kRows of a piece's rows, or Slots::kNone if it is to finish them.
  // One of its warps `records` how the combine kernel finds them.
  template <int kRows>
  KC_DEVICE int place(const KernelParams& p, const Piece& piece, const HeadGroup& group,
                      int first_row, int worker, bool has_runs, bool records) const {
    const int home = has_runs ? slots.home(p, piece, first_row) : Slots::kNone;
    const int target = slots.target(piece, worker, home);
    if (target == Slots::kNone || !records) return target;

    const int count = min(kRows, group.rows(p) - first_row), lane = fresh_lane_index();
    const LaterParts later = slots.later_parts(piece, worker);
    if (target == home) {
#pragma unroll 1
      for (int row = lane; row < count; row += 32) {
        rows[home + row].later = {later.parts, later.second + row, later.stride};
      }
    } else if (home == Slots::kNone && piece.part > 0 && count > 0 && lane == 0) {
      const int first = slots.started(worker - piece.part * piece.stride);
      takeovers[worker] = {later,     piece.part, first,         group.kv_head,
                           first_row, count,      group.sequence};
    }
    return target;
  }
};

// The rows and keys of a piece that is a shared run.
KC_DEVICE HeadGroup group_of_run(const KernelParams& p, const Piece& piece) {
  return {as_sequence(p.plan.runs[piece.entry]), piece.kv_head, {{0, kUnbounded}}, true};
}

// Out of line, since a schedule asks in several places.
template <int kKeys>
__device__ __noinline__ KeyAxis axis_of_sequence(const KernelParams& p, Sequence s) {
  return KeyAxis::of(p, s, 0, s.q_len - 1, kKeys);
}

// A schedule's entries, for the kernels whose rows of one sequence all walk the same keys.
template <class Config>
struct SequenceEntries : Config {
  KC_DEVICE static int entries(const KernelParams& p) {
    return Config::kSparse ? p.total_q : p.batch;
  }

  KC_DEVICE static Stretch entry(const KernelParams& p, int index, bool has_runs) {
    const HeadGroup group = group_of(p, index, 0);
    return {group.rows(p), group.template walked<Config>(own_keys(p, group.sequence, has_runs))};
  }

  KC_DEVICE static HeadGroup group_of(const KernelParams& p, const Piece& piece) {
    if (Config::kSharesKeys && piece.line != kOwnKeys) return group_of_run(p, piece);
    return group_of(p, piece.entry, piece.kv_head);
  }

 private:
  KC_DEVICE static HeadGroup group_of(const KernelParams& p, int index, int kv_head) {
    const Sequence s = Config::kSparse ? token_as_sequence(p, index) : served_sequence(p, index);
    if constexpr (Config::kGeneral) return {s, kv_head, axis_of_sequence<Config::kBlockKeys>(p, s)};
    return {s, kv_head};
  }
};

}  // namespace kernelcut::cuda
