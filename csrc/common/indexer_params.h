// The validated arguments of one indexer call, as every backend receives them.
#pragma once

#include <cstdint>

#include "common/dtypes.h"
#include "common/launch.h"

namespace kernelcut {

inline constexpr int kMaxIndexHeads = 64;

struct Interval {
  int start, end;

  KC_INLINE int size() const { return end - start; }
  KC_INLINE bool holds(int index) const { return start <= index && index < end; }

  // The part inside `bounds`. An empty result lies inside them too.
  KC_INLINE Interval within(Interval bounds) const {
    const int first = bounds.nearest(start);
    return {first, Interval{first, bounds.end}.nearest(end)};
  }

 private:
  KC_INLINE int nearest(int index) const {
    return index < start ? start : index > end ? end : index;
  }
};

// Which keys each query row sees. Contiguous keys count as one sequence that has every row.
struct IndexerRows {
  Interval served;  // by this launch: whole sequences, or a part of the only one
  int per_sequence;

  const int32_t* starts;  // by row; null for 0
  const int32_t* ends;    // by sequence and row; null for `keys`
  int64_t start_stride, end_sequence_stride, end_row_stride;
  bool causal;  // an end is that of the sequence's last row, and each earlier row sees a key less

  int keys;     // no range reaches further
  int longest;  // no range is longer

  // As the caller gave it.
  KC_INLINE Interval stated(int row) const {
    const int sequence = row / per_sequence, index = row % per_sequence;
    return {starts ? starts[row * start_stride] : 0,
            ends ? ends[sequence * end_sequence_stride + index * end_row_stride] : keys};
  }

  // Within bounds whatever the metadata says.
  KC_INLINE Interval range(int row) const {
    Interval range = stated(row);
    if (causal && range.end > 0) range.end -= per_sequence - 1 - row % per_sequence;
    range = range.within({0, keys});
    return range.size() > longest ? Interval{range.start, range.start + longest} : range;
  }
};

// Cuts the served rows into groups that share a sequence, and so their keys.
class RowGroups {
 public:
  RowGroups(const IndexerRows& rows, int most_rows)
      : first_(rows.served.start),
        most_rows_(most_rows),
        run_(rows.served.size() < rows.per_sequence ? rows.served.size() : rows.per_sequence),
        per_run_((run_ + most_rows - 1) / most_rows),
        count_(rows.served.size() / run_ * per_run_) {}

  KC_INLINE int count() const { return count_; }

  KC_INLINE Interval operator[](int group) const {
    const int run = first_ + group / per_run_ * run_, first = run + group % per_run_ * most_rows_;
    return Interval{first, first + most_rows_}.within({run, run + run_});
  }

 private:
  int first_, most_rows_, run_, per_run_, count_;
};

struct IndexerQueries {
  const E4M3* data;
  int64_t sequence_stride, row_stride, head_stride;
  const float* weights;
  int64_t weight_row_stride, weight_head_stride;
  int heads;
};

// Strides count bytes. Contiguous keys are one page, without a table.
struct IndexerKeys {
  const E4M3* data;
  const char* scales;
  int64_t page_stride, key_stride, scale_stride;
  const int32_t* block_table;
  int64_t table_stride;
  int pages, page_size;
  bool paged;

  KC_INLINE const E4M3* key(int page, int slot) const {
    return data + page * page_stride + slot * key_stride;
  }

  KC_INLINE const char* scale(int page, int slot) const {
    return scales + page * page_stride + slot * scale_stride;
  }
};

// Its first row is the first served one.
struct IndexerLogits {
  float* data;
  int64_t row_stride, column_stride;  // the latter is 1 where logits are written
  int columns;
  bool from_start;  // column 0 holds a row's first key, and not key 0
  bool clean;       // -inf goes outside each row's range; never with from_start
};

struct IndexerParams {
  enum class Task { kLogits, kTopK, kBoth };

  Task task;
  IndexerRows rows;
  IndexerQueries q;
  IndexerKeys k;
  IndexerLogits logits;  // with kBoth, the launcher's own

  int32_t* indices;
  int64_t index_stride;
  int top_k;  // 0 with kLogits

  KC_INLINE const E4M3* query(int row, int head) const {
    return q.data + row / rows.per_sequence * q.sequence_stride +
           row % rows.per_sequence * q.row_stride + head * q.head_stride;
  }

  KC_INLINE float weight(int row, int head) const {
    return q.weights[row * q.weight_row_stride + head * q.weight_head_stride];
  }

  KC_INLINE const int32_t* pages_of(int row) const {
    return k.block_table + row / rows.per_sequence * k.table_stride;
  }

  // The keys whose logits are needed: none where the top k are all of them.
  KC_INLINE Interval scored(int row) const {
    const Interval range = rows.range(row);
    return range.size() > top_k ? range : Interval{0, 0};
  }

  // The least interval that holds the scored keys of all these rows.
  KC_INLINE Interval scored(Interval group) const {
    Interval hull = {rows.keys, 0};
    for (int row = group.start; row < group.end; ++row) {
      const Interval range = scored(row);
      if (range.size() && range.start < hull.start) hull.start = range.start;
      if (range.end > hull.end) hull.end = range.end;
    }
    return hull.end ? hull : Interval{0, 0};
  }

  // Where the logit of key 0 is, or would be, for a row whose range begins at `start`.
  KC_INLINE float* logits_of(int row, int start) const {
    return logits.data + (row - rows.served.start) * logits.row_stride -
           (logits.from_start ? start : 0);
  }
};

// Orders scores as torch.topk does: -0 equals 0, and any NaN is above infinity.
KC_INLINE uint32_t score_rank(float score) {
  score += 0.0f;  // -0 becomes 0; on a GPU, every NaN becomes the greatest one
#ifndef __CUDA_ARCH__
  if (score != score) return ~0u;
#endif
  int32_t bits;
  memcpy(&bits, &score, sizeof(bits));
  return bits ^ (bits >> 31 | 0x80000000u);
}

}  // namespace kernelcut
