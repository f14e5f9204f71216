// Divides the work of a decode evenly among a fixed number of workers, from the real lengths.
//
// A job is a block of one KV head's rows, over the tiles of a sequence or of a shared run. Jobs are
// laid end to end on a line, which is cut into equal ranges, so only one that crosses a cut is
// split. Neighbouring workers, the columns, walk one range for different heads and rows. A page is
// thus read whole and at one time.
//
// A `Shape` says what a kernel's workers are:
//   kWorkerRows   the rows that one takes
//   kMostTeam     how many of them may share their loads, for a taller block of rows
//   kBlockKeys    the keys of a tile
//   kLeastPart    the tiles below which a split saves less than it costs
//   kMostSlack    the tiles that a worker may take above its share, to keep jobs apart
//   kRowColumns   about the most blocks of one head's rows that are worth keeping in step
//   kSharesKeys   whether it takes a plan
//   entries(p), and entry(p, index, has_runs), which gives the Stretch of a sequence.
#pragma once

#include "common/plan/sharing.h"
#include "common/quotients.h"

namespace kernelcut {

// Some rows of each KV head, and the keys that they walk.
struct Stretch {
  int rows;  // 0 for a sequence that is another kernel's
  KeyRange keys;
};

// The runs with few rows have a line of their own, since a line has one size of team.
enum Line : int { kOwnKeys, kShortRuns, kTallRuns, kLines };

// What a range holds of one job.
struct Piece {
  int line, entry;  // a sequence, or a run
  int kv_head, first_row;
  int first_tile, tiles;
  int part, parts;
  int team, stride;  // the workers that share its loads, and those from one part to the next
};

// An empty range gets one tile, wholly masked, so that rows without keys need no path of their own.
template <int kKeys>
KC_INLINE int key_tiles(KeyRange keys) {
  return greater(1, ceil_div(keys.end, kKeys) - keys.begin / kKeys);
}

// With no queries if it is another kernel's.
KC_INLINE Sequence served_sequence(const AttentionParams& p, int index) {
  Sequence s = load_sequence(p, index);
  if (!s.served_by(p)) s.q_len = 0;
  return s;
}

// The keys that a sequence reads for itself.
KC_INLINE KeyRange own_keys(const AttentionParams& p, const Sequence& s, bool has_runs) {
  return intersect(s.used_keys(p), {has_runs ? planned(p, s).first_own_key : 0, kUnbounded});
}

// How far a worker has come. A kernel that is short of registers can put this aside.
class Progress {
 public:
  Progress() = default;

  // Workers may begin with different lines, so that products overlap with other workers' loads.
  KC_INLINE Progress(int worker, int workers, int runs, bool runs_first = false)
      : worker_(worker),
        workers_(workers),
        runs_(runs),
        line_(runs && runs_first ? kOwnKeys : kLines - 1),
        lines_left_(runs ? kLines : 1) {}

 protected:
  int worker_, workers_, runs_;
  int line_, lines_left_;
  int team_bits_ = 0, row_columns_ = 1, heads_in_turn_ = 1, column_ = 0;
  // A line is measured in steps: tiles, or whole parts if each has a range.
  int span_ = 0, longest_step_ = 1, start_up_ = 0;
  // Places count from the start of this worker's range: of an entry, and the end of the last job.
  int entry_ = 0, passed_ = 0, done_ = 0;
};

// Every worker works this out for itself, which is quicker than a barrier. All of `Lanes` call each
// method together.
template <class Shape, class Lanes, class Params>
class Schedule : public Progress {
 public:
  KC_INLINE Schedule(const Params& p, const Progress& progress) : Progress(progress), p_(p) {}
  KC_INLINE Schedule(const Params& p, int worker, int workers)
      : Schedule(p, {worker, workers, Shape::kSharesKeys ? run_count(p) : 0}) {}

  KC_INLINE bool has_runs() const { return Shape::kSharesKeys && runs_ > 0; }

  // About how many tiles a worker loads on the line of the last piece.
  KC_INLINE int loads() const { return span_ * longest_step_ >> team_bits_; }

  KC_INLINE bool next(Piece& piece) {
    KC_ROLLED
    for (;;) {
      const bool is_new_line = !has_more();
      if (is_new_line) {
        if (lines_left_-- == 0) return false;
        line_ = !Shape::kSharesKeys || line_ == kLines - 1 ? kOwnKeys : line_ + 1;
        entry_ = 0;
      }
      // Most batches have no more entries than lanes, and these are then read once.
      const Entry own = lane_entry(entry_);
      if (is_new_line) cut_line(own);
      if (has_more() && advance(own, piece)) return true;
    }
  }

 private:
  static constexpr int kKeys = Shape::kBlockKeys,
                       kBlockRows = Shape::kWorkerRows * Shape::kMostTeam;
  static constexpr int kStartUp = 2;  // filling the pipeline and storing the results, in tiles
  static constexpr int kMostShortRows = 32;

  struct Entry {
    int rows, first_tile, tiles;

    KC_INLINE int row_blocks() const { return uint32_t(rows + kBlockRows - 1) / kBlockRows; }
  };

  KC_INLINE bool on_own_keys() const { return !Shape::kSharesKeys || line_ == kOwnKeys; }
  KC_INLINE int entries() const { return on_own_keys() ? Shape::entries(p_) : runs_; }

  // With no rows if it does not exist, or is not of this line.
  KC_INLINE Entry lane_entry(int base) const {
    const int wanted = base + Lanes::index(), index = lesser(wanted, entries() - 1);
    if (on_own_keys()) {
      const Stretch own = Shape::entry(p_, index, has_runs());
      return {wanted == index ? own.rows : 0, own.keys.begin / kKeys, key_tiles<kKeys>(own.keys)};
    }
    const SharedRun run = p_.plan.runs[index];
    const int rows = run.members * p_.group();
    const bool is_tall = Shape::kMostTeam == 1 || rows > kMostShortRows;
    const int first_tile = lesser(keys_of(p_, run).begin, run.end - 1) / kKeys;
    return {wanted == index && is_tall == (line_ == kTallRuns) ? rows : 0, first_tile,
            run.end / kKeys - first_tile};
  }

  // `own` is the first.
  template <class Visit>
  KC_INLINE void for_each_entry(Entry own, Visit visit) const {
    KC_ROLLED
    for (int base = Lanes::kWidth;; base += Lanes::kWidth) {
      visit(own);
      if (__builtin_expect(base >= entries(), 1)) return;
      own = lane_entry(base);
    }
  }

  // For each column.
  KC_INLINE int jobs_in(uint32_t row_blocks) const {
    if (__builtin_expect(row_columns_ > 1, 0)) row_blocks /= row_columns_;
    return row_blocks * heads_in_turn_;
  }

  KC_INLINE bool has_more() const { return done_ + start_up_ < span_ && entry_ < entries(); }

  KC_INLINE void cut_line(const Entry& first) {
    int blocks = 0, tiles = 0, most_rows = 0, fewest_rows = kUnbounded;
    uint32_t counts = Shape::kRowColumns;
    for_each_entry(first, [&](const Entry& own) {
      blocks += own.row_blocks(), tiles += own.row_blocks() * own.tiles, counts |= own.row_blocks();
      most_rows = greater(most_rows, own.rows);
      fewest_rows = own.rows ? lesser(fewest_rows, own.rows) : fewest_rows;
    });
    blocks = Lanes::sum(blocks), tiles = Lanes::sum(tiles), most_rows = Lanes::greatest(most_rows);
    span_ = 0;
    if (blocks == 0) return;

    // Without splits, few jobs leave workers idle, and those can at least keep loads in flight.
    team_bits_ = 0;
    KC_ROLLED
    while (1 << team_bits_ < Shape::kMostTeam &&
           (Shape::kWorkerRows << team_bits_ < most_rows ||
            (p_.num_splits == 1 && 2 * blocks * p_.kv_heads <= workers_ >> team_bits_))) {
      ++team_bits_;
    }
    // The columns must divide every entry's jobs, and should leave few teams over.
    const int teams = workers_ >> team_bits_, team = worker_ >> team_bits_;
    row_columns_ = heads_in_turn_ = 1;
    if (const int most = Entry{most_rows}.row_blocks(); most > 1) {
      counts = Lanes::any_bits(counts);
      const bool are_alike = Entry{Lanes::least(fewest_rows)}.row_blocks() == most;
      row_columns_ = are_alike && most < 2 * Shape::kRowColumns ? most : counts & -counts;
    }
    int ranges = small_quotient(teams, columns());
    if (__builtin_expect(8 * ranges * columns() < 7 * teams, 0)) {
      heads_in_turn_ = p_.kv_heads;
      if (row_columns_ > teams) row_columns_ = 1;
      ranges = small_quotient(teams, row_columns_);
    }
    const int range = small_quotient(team, columns()), jobs = jobs_in(blocks);
    if (range >= ranges) return;
    if (p_.num_splits)
      ranges = lesser(ranges, lesser(p_.num_splits, ranges) * lesser(jobs, ranges));
    choose_span(first, jobs, jobs_in(tiles), ranges);
    column_ = team - range * columns();
    done_ = 0, passed_ = -span_ * range;
  }

  KC_INLINE int columns() const { return row_columns_ * (heads_in_turn_ == 1 ? p_.kv_heads : 1); }

  KC_INLINE void choose_span(const Entry& first, int jobs, int tiles, int ranges) {
    longest_step_ = 1, start_up_ = kStartUp;
    span_ = greater(kStartUp + Shape::kLeastPart, enough_pieces(tiles + kStartUp * jobs, ranges));
    if (jobs > ranges) return;

    // A range for each part of a job spares most partial results, and keeps like sequences at the
    // same place in their keys, where L2 serves any that they share. That is worth a little slack.
    const int even = greater(Shape::kLeastPart, enough_pieces(tiles, ranges));
    const int longest =
        p_.num_splits == 1 ? kUnbounded : even + lesser(even / 16, Shape::kMostSlack);
    int parts = 0;
    for_each_entry(first, [&](const Entry& own) {
      parts += own.row_blocks() * enough_pieces(own.tiles, longest);
    });
    if (jobs_in(Lanes::sum(parts)) <= ranges) longest_step_ = longest, start_up_ = 0, span_ = 1;
  }

  // Passes the lanes' entries, or takes the next job among them. Returns whether that is a piece.
  KC_INLINE bool advance(const Entry& own, Piece& piece) {
    const int own_steps = span_ == 1 ? enough_pieces(own.tiles, longest_step_) : own.tiles;
    const int length = jobs_in(own.row_blocks()) * (start_up_ + own_steps);
    const int stop = passed_ + Lanes::running_sum(length), lane = Lanes::first(stop > done_);
    entry_ += lane;
    passed_ = Lanes::of_lane(lane == Lanes::kWidth ? stop : stop - length,
                             lesser(lane, Lanes::kWidth - 1));
    if (lane == Lanes::kWidth) return false;

    const Entry entry = {Lanes::of_lane(own.rows, lane), Lanes::of_lane(own.first_tile, lane),
                         Lanes::of_lane(own.tiles, lane)};
    const int steps = Lanes::of_lane(own_steps, lane), job_length = start_up_ + steps;
    int job = 0;
    if (__builtin_expect(done_ - passed_ >= job_length, 0)) {
      job = uint32_t(done_ - passed_) / job_length;
    }
    const int first = passed_ + job * job_length + start_up_;
    done_ = first + steps;
    // Without splits, a job falls to the range in which it starts.
    if (first >= span_ || (first < 0 && p_.num_splits == 1)) return false;

    const uint32_t blocks = entry.row_blocks(), unit = job * columns() + column_;
    const int kv_head = __builtin_expect(blocks == 1, 1) ? unit : unit / blocks;
    piece = {line_, entry_, kv_head, int(unit - kv_head * blocks) * kBlockRows};
    piece.team = 1 << team_bits_, piece.stride = columns() << team_bits_;
    take_steps(entry, steps, greater(0, -first), piece);
    return true;
  }

  // `before` is the job's steps in earlier ranges.
  KC_INLINE void take_steps(const Entry& entry, int steps, int before, Piece& piece) const {
    const int after = p_.num_splits == 1 ? 0 : greater(0, done_ - span_);
    int begin = before, end = entry.tiles - after;
    if (span_ == 1) {
      // Rounded below one, it would leave the first part no tile.
      const float rough = rough_ratio(entry.tiles, steps), step = rough > 1.0f ? rough : 1.0f;
      begin = step * before, end = after ? int(step * (before + 1)) : entry.tiles;
      piece.part = before, piece.parts = steps;
    } else {
      piece.part = pieces(before, span_), piece.parts = piece.part + 1 + pieces(after, span_);
    }
    piece.first_tile = entry.first_tile + begin, piece.tiles = end - begin;
  }

  const Params& p_;
};

}  // namespace kernelcut
