// Where the parts of split jobs leave their rows, as indices into one array of partial results.
//
// A worker has a slot for the job that it starts and leaves unfinished, and on each line one for
// the job that it continues. The rows of a plan's members are never finished by one worker, so they
// start in rows of their own, which say where the later parts are.
#pragma once

#include "common/plan/schedule.h"

namespace kernelcut {

// The parts of some rows after the first: part i starts at row `second + (i - 1) * stride`.
struct LaterParts {
  int parts, second, stride;  // `parts` counts the first too

  KC_INLINE int row(int part) const { return second + (part - 1) * stride; }
};

class Slots {
 public:
  static constexpr int kNone = -1;

  Slots() = default;
  Slots(const AttentionParams& p, int workers, int worker_rows)
      : workers_(workers), worker_rows_(worker_rows), lines_(p.plan.header ? kLines : 1) {}

  int64_t rows(const AttentionParams& p) const { return slot(1 + lines_, 0) + member_rows(p); }

  KC_INLINE int started(int worker) const { return slot(0, worker); }

  // For the worker that has the piece.
  KC_INLINE LaterParts later_parts(const Piece& piece, int worker) const {
    return {piece.parts, slot(1 + piece.line, worker + (1 - piece.part) * piece.stride),
            piece.stride * worker_rows_};
  }

  KC_INLINE int of_member(const AttentionParams& p, int level, int kv_head, int member) const {
    return slot(1 + lines_, 0) + member_row(p, level, kv_head, member);
  }

  // Where a worker leaves its rows of a piece, or kNone if it is to finish them. `home` is the
  // of_member() of those rows, or kNone.
  KC_INLINE int target(const Piece& piece, int worker, int home) const {
    if (piece.part > 0) return slot(1 + piece.line, worker);
    return home == kNone && piece.parts > 1 ? started(worker) : home;
  }

  // The of_member() of a piece's rows from `first_row` on, in a launch that has runs.
  KC_INLINE int home(const AttentionParams& p, const Piece& piece, int first_row) const {
    if (piece.line != kOwnKeys) {
      const SharedRun& run = p.plan.runs[piece.entry];
      return of_member(p, run.level, piece.kv_head, run.first_member) + first_row;
    }
    const PlannedSequence own = planned(p, load_sequence(p, piece.entry));
    return own.levels ? of_member(p, own.levels, piece.kv_head, own.first_member) + first_row
                      : kNone;
  }

 private:
  KC_INLINE int slot(int kind, int worker) const {
    return (kind * workers_ + worker) * worker_rows_;
  }

  int workers_, worker_rows_, lines_;
};

}  // namespace kernelcut
