// The plan of a step, and the arguments of the call that makes it.
//
// A plan says which sequences begin with the same pages. Each run of shared keys is then read once
// for all its members' rows, and a sequence reads only the keys after its runs for itself. A plan
// holds no layer's shape, so one serves every layer, and it stays right while sequences grow.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/inline.h"
#include "common/launch.h"

namespace kernelcut {

inline constexpr int kPlanLevels = 3;  // the most runs that one sequence is in
inline constexpr int kRunStep = 64;    // runs end at its multiples, and so between any tiles
inline constexpr int kMostPlannedSequences = 8192;  // planning takes their number squared

// A sequence with more queries, or more rows for a KV head, has enough work for its own reads.
inline constexpr int kMostSharingQueries = 8, kMostSharingRows = 32;

KC_INLINE constexpr int sharing_queries(int group) {
  const int fitting = kMostSharingRows / group;
  return fitting < kMostSharingQueries ? fitting : kMostSharingQueries;
}

struct PlanHeader {
  static constexpr int32_t kMagic = 0x6e6c706b;

  int32_t magic, batch, page_size;
  int32_t runs, members;
  int32_t most_queries, end_token;  // of the members
  int32_t unused;
};

struct PlannedSequence {
  int32_t first_own_key, levels;  // both 0 if it is in no run
  int32_t first_member;
  int32_t spared_keys;  // about how many keys' time the runs save it
  int32_t first_token, queries, keys;
  uint32_t page_mark;  // by which a check knows its row of the table again
};

KC_INLINE uint32_t page_mark(const int32_t* row, int keys, int page_size) {
  return keys > 0 ? uint32_t(row[0]) * 0x9e3779b1u + uint32_t(row[(keys - 1) / page_size]) : 0;
}

// Its members are neighbours, and those of a run within it are some of them.
struct SharedRun {
  int32_t leader;      // a sequence whose row of the table has the pages
  int32_t begin, end;  // keys, which come before every member's position
  int32_t level;       // how many runs come before it
  int32_t first_member, members;
  int32_t first_position;  // of the members, the lowest
  int32_t unused;
};

// One query of a sequence that is in a run.
struct Member {
  int32_t token, sequence;
};

// The parts of a plan's tensor.
struct StepPlan {
  PlanHeader* header;  // null for no plan
  PlannedSequence* sequences;
  SharedRun* runs;
  Member* members;

  static constexpr size_t bytes(int batch) {
    return sizeof(PlanHeader) + size_t(batch) * (sizeof(PlannedSequence) + sizeof(SharedRun) +
                                                 kMostSharingQueries * sizeof(Member));
  }

  static StepPlan at(void* data, int batch) {
    auto* const header = static_cast<PlanHeader*>(data);
    auto* const sequences = reinterpret_cast<PlannedSequence*>(header + 1);
    auto* const runs = reinterpret_cast<SharedRun*>(sequences + batch);
    return {header, sequences, runs, reinterpret_cast<Member*>(runs + batch)};
  }
};

// codegen/families/plan/arguments.py gives Python these sizes.
static_assert(StepPlan::bytes(0) == 8 * 4 && StepPlan::bytes(1) == (8 + 32) * 4);

struct PlanParams {
  StepPlan plan;
  const int32_t* cu_seqlens_q;  // or null, and each sequence has `queries`
  const int32_t* seqused_k;
  const int32_t* block_table;
  int64_t table_stride;
  int table_width, page_size, batch, queries;

  int most_queries;      // of a sequence that may share; 0 if none may
  int window_left;       // keys that lie further back are not worth sharing
  int least_saved_keys;  // below which the batch is left alone
};

}  // namespace kernelcut
