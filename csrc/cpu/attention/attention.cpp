// Runs a call's tasks, and turns their partial softmaxes into its output.
#include "cpu/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "common/softmax.h"
#include "cpu/attention/row_masks.h"
#include "cpu/attention/schedule.h"
#include "cpu/attention/shared_runs.h"
#include "cpu/common/threads.h"

namespace kernelcut::cpu {
namespace {

// What a softmax with this maximum is multiplied by, to stand under a larger one.
float rescaling(float max, float new_max) { return max == new_max ? 1 : std::exp(max - new_max); }

// One copy, so that all its callers round alike.
__attribute__((noinline)) void merge(const AttentionParams& p, int rows, const Partial& from,
                                     const Partial& into) {
  const int stride = row_stride(p.head_dim_v);
  for (int row = 0; row < rows; ++row) {
    const float max = std::max(into.max[row], from.max[row]);
    const float kept = rescaling(into.max[row], max), added = rescaling(from.max[row], max);
    into.max[row] = max;
    into.sum[row] = kept * into.sum[row] + added * from.sum[row];
    for (int index = row * stride; index < row * stride + p.head_dim_v; ++index) {
      into.values[index] = kept * into.values[index] + added * from.values[index];
    }
  }
}

struct NaturalMath {
  static constexpr float kPerNat = 1;
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
  static float reciprocal(float x) { return 1 / x; }
};

void write_rows(const AttentionParams& p, const Routines& routines, const Task& task,
                const Partial& partial) {
  const Sequence& s = task.sequence;
  for (int index = 0; index < task.total_rows(); ++index) {
    const Row row = task_row(p, task, index);
    const RowEnd end =
        end_row<NaturalMath>(p, s, row.head, row.kv_head, partial.max[index], partial.sum[index]);
    routines.write_out(partial.values + index * row_stride(p.head_dim_v), end.factor, p.head_dim_v,
                       p.out.data, row_offset(p.out, row));
    if (p.lse) p.lse[int64_t{row.head} * p.total_q + row.token] = end.lse;
  }
}

// Gives the bits that it would if each segment were a split.
void run_segments(const AttentionParams& p, const Routines& routines, const Task& task,
                  const Workspace& workspace, const Partial& result, const Partial& spare) {
  const KeySpans spans = spans_of(p, task, 0, task.rows);
  for (int index = 0; index < segment_count(task); ++index) {
    const Task part = segment(task, index);
    if (index && spans.next(part.keys.begin) >= part.keys.end) continue;  // it would add zeros
    run_task(p, routines, part, workspace, index ? spare : result);
    if (index) merge(p, task.total_rows(), spare, result);
  }
}

void keep_run(const AttentionParams& p, const Task& task, const Partial& partial,
              const SharedResults& shared) {
  for (int head = 0; head < task.kv_heads; ++head) {
    const Partial from = partial.from(p, head * task.rows);
    const Partial to = shared.of(task, head, task.run->level, task.run->first_member);
    std::copy_n(from.values, task.rows * row_stride(p.head_dim_v), to.values);
    std::copy_n(from.max, task.rows, to.max);
    std::copy_n(from.sum, task.rows, to.sum);
  }
}

void add_runs(const AttentionParams& p, const Task& task, const SharedResults& shared,
              const Partial& partial) {
  const PlannedSequence own = planned(p, task.sequence);
  for (int head = 0; head < task.kv_heads; ++head) {
    for (int level = 0; level < own.levels; ++level) {
      merge(p, task.rows, shared.of(task, head, level, own.first_member),
            partial.from(p, head * task.rows));
    }
  }
}

struct Job {
  size_t block;
  int split;
  size_t partials;  // where the block's splits keep their results, in floats of scratch
};

// Runs the tasks of one walk. The rows of shared runs are kept in `shared`, and any others
// finished.
void run_walk(const AttentionParams& p, LaunchContext& context, const Routines& routines,
              KeySplitting splitting, Walk walk, const SharedResults* shared) {
  const Schedule schedule = make_schedule(p, routines, context.threads, splitting, walk);
  if (schedule.blocks.empty()) return;

  const size_t worker_floats =
      Workspace::floats(p) + (is_invariant(p) ? 2 : 1) * Partial::floats(p, kMaxTaskRows);
  size_t floats = schedule.threads * worker_floats;
  std::vector<Job> jobs;
  for (size_t index = 0; index < schedule.blocks.size(); ++index) {
    const Block& block = schedule.blocks[index];
    for (int split = 0; split < block.splits; ++split) jobs.push_back({index, split, floats});
    if (block.splits > 1) floats += block.splits * Partial::floats(p, block.whole.total_rows());
  }
  float* const scratch = static_cast<float*>(context.scratch(floats * sizeof(float)));
  std::vector<std::atomic<int>> finished_splits(schedule.blocks.size());

  parallel_for(jobs.size(), schedule.threads, [&](size_t index, int worker) {
    const Job& job = jobs[index];
    const Block& block = schedule.blocks[job.block];
    const int rows = block.whole.total_rows();
    float* const own = scratch + worker * worker_floats;
    float* const partials = block.splits > 1 ? scratch + job.partials : own + Workspace::floats(p);
    const auto partial = [&](int split) {
      return Partial(rows, partials + split * Partial::floats(p, rows));
    };
    if (is_invariant(p) && block.splits == 1) {
      run_segments(p, routines, block.whole, Workspace(p, own), partial(0), partial(1));
    } else {
      run_task(p, routines, block.split(job.split), Workspace(p, own), partial(job.split));
    }
    // Whichever split ends last merges them all, in an order that timing does not change.
    if (++finished_splits[job.block] < block.splits) return;
    for (int split = 1; split < block.splits; ++split) merge(p, rows, partial(split), partial(0));
    if (walk == Walk::kSharedRuns) return keep_run(p, block.whole, partial(0), *shared);
    if (shared) add_runs(p, block.whole, *shared, partial(0));
    write_rows(p, routines, block.whole, partial(0));
  });
}

}  // namespace

void attend(const AttentionParams& p, LaunchContext& context, const Routines& routines,
            KeySplitting splitting) {
  if (!packs_shared_runs(p)) {
    return run_walk(p, context, routines, splitting, Walk::kWholeSequences, nullptr);
  }
  const SharedResults shared(p, context);
  run_walk(without_masks(p), context, routines, splitting, Walk::kSharedRuns, &shared);
  run_walk(p, context, routines, splitting, Walk::kOwnKeys, &shared);
}

}  // namespace kernelcut::cpu
