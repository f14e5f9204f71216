#include "cpu/attention/schedule.h"

#include <algorithm>
#include <cmath>

#include "common/plan/schedule.h"
#include "common/sparse.h"

namespace kernelcut::cpu {
namespace {

// Work counts pairs of a row and a key. Reading a key costs about as much as this many rows.
constexpr int kRowsPerKeyRead = 4;
// Less work than this is done sooner than another thread is woken.
constexpr double kMinTaskWork = 2048;
// Several tasks a thread, so that all finish together.
constexpr int kTasksPerThread = 4;
constexpr int kMinSplitKeys = 4 * kTileKeys;
// Many rows leave large partial results, so they are cut before their keys get shorter than this.
constexpr int kMinWideSplitKeys = 32 * kTileKeys;

double work(int kv_heads, int64_t rows, KeyRange keys) {
  return static_cast<double>(kv_heads) * (rows + kRowsPerKeyRead) * (keys.end - keys.begin + 1);
}

double work(const Task& task) { return work(task.kv_heads, task.rows, task.keys); }

int tile_count(KeyRange keys) { return ceil_div(keys.end, kTileKeys) - keys.begin / kTileKeys; }

int split_count(const AttentionParams& p, const Task& task, double task_work) {
  if (is_invariant(p)) {
    // A prompt has rows enough for the threads, and its segments' results would fill the memory.
    const bool few_rows = int64_t{task.sequence.q_len} * p.group() <= kMaxTaskRows;
    return few_rows && work(task) > task_work ? segment_count(task) : 1;
  }
  if (p.num_splits > 1) return clamp_to(tile_count(task.keys), 1, p.num_splits);
  const double most = (task.keys.end - task.keys.begin) / kMinSplitKeys;
  return std::max(1.0, std::min(most, std::ceil(work(task) / task_work)));
}

// How many of `limit` pieces, each of `piece_work`, go into one task.
int pieces_per_task(double piece_work, double task_work, int limit) {
  return std::clamp<double>(task_work / piece_work, 1, limit);
}

// Some KV heads of a sequence, which see the same keys.
struct HeadRun {
  Sequence sequence;
  int first_head, end_head;
  KeyRange keys;
  const SharedRun* shared;
};

void add_blocks(const AttentionParams& p, const HeadRun& run, bool wide, double task_work,
                KeySplitting splitting, std::vector<Block>& blocks) {
  const Sequence& s = run.sequence;
  const int64_t rows = int64_t{s.q_len} * p.group();
  const KeyRange keys = run.keys;
  const bool may_split = splitting == KeySplitting::kAllowed || p.num_splits <= 1;
  int task_heads = 1, task_rows = kRowGranule;
  if (wide) {
    // Rows that stay together widen their keys once.
    const bool cuts_keys = p.num_splits == 0 && keys.size() >= 2 * kMinWideSplitKeys;
    task_rows *=
        pieces_per_task(work(1, kRowGranule, cuts_keys ? KeyRange{0, kMinWideSplitKeys} : keys),
                        task_work, kMaxTaskRows / kRowGranule);
  } else {
    // A token's heads are usually neighbours in memory, so cut the keys before the heads.
    const bool cuts_keys = may_split && p.num_splits == 0 && keys.end - keys.begin > kMinSplitKeys;
    task_heads = pieces_per_task(work(1, rows, cuts_keys ? KeyRange{0, kMinSplitKeys} : keys),
                                 task_work, kMaxTaskRows / rows);
  }
  for (int head = run.first_head; head < run.end_head; head += task_heads) {
    for (int64_t row = 0; row < rows; row += task_rows) {
      const int count = std::min<int64_t>(task_rows, rows - row);
      const KeyRange seen = s.visible(p, row / p.group(), (row + count - 1) / p.group());
      const Task task{s,         head,  std::min(task_heads, run.end_head - head),
                      row,       count, intersect(seen, keys),
                      run.shared};
      const int splits = may_split ? split_count(p, task, task_work) : 1;
      blocks.push_back({task, splits, is_invariant(p) && splits > 1});
    }
  }
}

// Its keys are only the indices that are not skipped, so that no tile has holes.
Sequence sparse_token(const AttentionParams& p, int token, int kv_head) {
  const Sequence owner = sequence_of_token(p, token);
  Sequence s = token_as_sequence(p, token);
  for (int column = 0; column < p.indices.count; ++column) {
    s.k_len -= !names_key(owner, key_index(p, token, kv_head, column));
  }
  return s;
}

std::vector<HeadRun> head_runs(const AttentionParams& p, Walk walk) {
  std::vector<HeadRun> runs;
  if (walk == Walk::kSharedRuns) {
    for (const SharedRun* run = p.plan.runs; run != p.plan.runs + run_count(p); ++run) {
      runs.push_back({as_sequence(*run), 0, p.kv_heads, keys_of(p, *run), run});
    }
    return runs;
  }
  const bool sparse = p.indices.data;
  const int run_heads = p.indices.head_stride ? 1 : p.kv_heads;
  for (int index = 0; index < (sparse ? p.total_q : p.batch); ++index) {
    for (int head = 0; head < p.kv_heads; head += run_heads) {
      const Sequence s = sparse ? sparse_token(p, index, head) : load_sequence(p, index);
      if (!s.served_by(p)) continue;
      runs.push_back({s, head, head + run_heads, own_keys(p, s, walk == Walk::kOwnKeys)});
    }
  }
  return runs;
}

}  // namespace

int segment_count(const Task& task) {
  return std::max(1, ceil_div(task.keys.end, kSegmentKeys) - task.keys.begin / kSegmentKeys);
}

Task segment(const Task& whole, int index) {
  const int begin = (whole.keys.begin / kSegmentKeys + index) * kSegmentKeys;
  Task task = whole;
  task.keys = intersect(whole.keys, {begin, begin + kSegmentKeys});
  return task;
}

Task Block::split(int index) const {
  if (by_segment) return segment(whole, index);
  const int64_t tiles = tile_count(whole.keys);
  const auto boundary = [&](int split) {
    const int tile = whole.keys.begin / kTileKeys + tiles * split / splits;
    return clamp_to(tile * kTileKeys, whole.keys.begin, whole.keys.end);
  };
  Task task = whole;
  task.keys = {boundary(index), boundary(index + 1)};
  return task;
}

Schedule make_schedule(const AttentionParams& p, const Routines& routines, int threads,
                       KeySplitting splitting, Walk walk) {
  const std::vector<HeadRun> runs = head_runs(p, walk);
  double total_work = 0;
  for (const HeadRun& run : runs) {
    total_work +=
        work(run.end_head - run.first_head, int64_t{run.sequence.q_len} * p.group(), run.keys);
  }
  // All threads or one: OpenMP ends the threads that a smaller team leaves out.
  Schedule schedule{{}, total_work < 2 * kMinTaskWork ? 1 : std::max(threads, 1)};
  const double task_work = schedule.threads == 1
                               ? total_work
                               : std::max(kMinTaskWork, total_work / (threads * kTasksPerThread));
  for (const HeadRun& run : runs) {
    add_blocks(p, run, is_wide(p, routines, run.sequence), task_work, splitting, schedule.blocks);
  }
  std::sort(schedule.blocks.begin(), schedule.blocks.end(), [](const Block& a, const Block& b) {
    return work(a.whole) * b.splits > work(b.whole) * a.splits;
  });
  return schedule;
}

}  // namespace kernelcut::cpu
