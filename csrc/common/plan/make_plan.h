// Chooses which common prefixes are worth reading once, and writes the plan.
#pragma once

#include "common/plan/prefix_tree.h"

namespace kernelcut::planning {

// A place in the tree's order. It also stands for the prefix that it has in common with the place
// before it, which all the places in `span` have.
struct Place {
  int sequence;
  int common;  // the prefix's keys
  int spared;  // keys that it need not read: those before its window, or in a run with that place
  int levels;  // the chosen prefixes that it has
  KeyRange span;
  int gain;                   // of choosing the prefix, in keys
  int chosen_in;              // a round, from 1; or 0
  int queries, first_member;  // no queries if it is in no run
};

// Scratch memory for each sequence.
inline constexpr size_t kNoteBytes = sizeof(Fork) + sizeof(Branch) + sizeof(Place);

template <class Crew>
class Planner {
 public:
  KC_INLINE Planner(const PlanParams& p, void* notes)
      : p_(p),
        forks_(static_cast<Fork*>(notes)),
        branches_(reinterpret_cast<Branch*>(forks_ + p.batch)),
        places_(reinterpret_cast<Place*>(branches_ + p.batch)) {}

  KC_INLINE void run() const {
    const PrefixTree<Crew> tree(p_, branches_, forks_);
    const bool has_prefixes = tree.grow();
    if (Crew::thread() == 0) *p_.plan.header = {PlanHeader::kMagic, p_.batch, p_.page_size};
    in_parallel<Crew>(p_.batch, [&](int i) { write_unshared(i); });
    if (!has_prefixes) return;

    tree.order();
    in_parallel<Crew>(p_.batch, [&](int i) { take_place(i); });
    in_parallel<Crew>(p_.batch, [&](int at) { places_[at].span = span_of(at); });
    KC_ROLLED
    for (int round = 1; round <= 2 * kPlanLevels && choose(round); ++round) {
      in_parallel<Crew>(p_.batch, [&](int at) { join_chosen(at, round); });
    }
    if (!pays()) return;
    in_parallel<Crew>(p_.batch, [&](int at) { write_members(at); });
    in_parallel<Crew>(p_.batch, [&](int at) { write_run(at); });
  }

 private:
  // A member leaves one more partial result, which costs about as much as reading so many keys.
  static constexpr int kLeastGainOfMember = 48;
  static constexpr int kLeastSavedShare = 32;  // a batch must save 1 key in so many
  static constexpr int kMostSpeedUp = 6;       // beyond which a run is bound by its products

  KC_INLINE void write_unshared(int i) const {
    const Branch& own = branches_[i];
    const int32_t* row = p_.block_table + i * p_.table_stride;
    const bool in_table = own.keys <= int64_t{p_.table_width} * p_.page_size;
    const uint32_t mark = page_mark(row, in_table ? own.keys : 0, p_.page_size);
    p_.plan.sequences[i] = {0, 0, 0, 0, own.first_token, own.queries, own.keys, mark};
  }

  KC_INLINE int first_seen(int i) const {
    const Branch& own = branches_[i];
    return own.pages ? greater(0, own.keys - own.queries - p_.window_left) : 0;
  }

  KC_INLINE void take_place(int i) const {
    const Branch& own = branches_[i];
    const int unseen = greater(first_seen(i), first_seen(own.parent < 0 ? i : own.parent));
    places_[own.place] = {i, own.depth * p_.page_size / kRunStep * kRunStep, unseen};
  }

  // Empty unless this is the first place to stand for its prefix.
  KC_INLINE KeyRange span_of(int at) const {
    const int common = places_[at].common;
    if (common == 0) return {};
    KeyRange span = {at - 1, at + 1};
    while (places_[span.begin].common > common) --span.begin;
    if (places_[span.begin].common == common) return {};
    while (span.end < p_.batch && places_[span.end].common >= common) ++span.end;
    return span;
  }

  KC_INLINE int gain_of(const Place& prefix) const {
    if (prefix.span.empty()) return 0;
    int64_t gain = 0;
    int levels = places_[prefix.span.begin].levels;
    for (int at = prefix.span.begin + 1; at < prefix.span.end; ++at) {
      gain += greater(0, prefix.common - places_[at].spared);
      levels = greater(levels, places_[at].levels);
    }
    if (levels == kPlanLevels || gain < kLeastGainOfMember * prefix.span.size()) return 0;
    return gain < kUnbounded ? gain : kUnbounded;
  }

  // Takes each prefix that gains more than any that it overlaps. Returns whether there was one.
  KC_INLINE bool choose(int round) const {
    in_parallel<Crew>(p_.batch, [&](int at) { places_[at].gain = gain_of(places_[at]); });
    bool found = false;
    KC_ROLLED
    for (int at = Crew::thread(); at < p_.batch; at += Crew::kThreads) {
      const Place own = places_[at];
      if (own.gain == 0) continue;
      bool beaten = false;
      for (int other = 0; other < p_.batch; ++other) {
        const Place& rival = places_[other];
        beaten |= !intersect(rival.span, own.span).empty() & (rival.gain + (other < at) > own.gain);
      }
      if (!beaten) places_[at].chosen_in = round, found = true;
    }
    return Crew::any(found);
  }

  KC_INLINE void join_chosen(int at, int round) const {
    int winner = -1;
    for (int other = 0; other < p_.batch; ++other) {
      const Place& prefix = places_[other];
      winner = (prefix.chosen_in == round) & prefix.span.contains(at) ? other : winner;
    }
    if (winner < 0) return;
    Place& own = places_[at];
    ++own.levels, own.queries = branches_[own.sequence].queries;
    if (at > places_[winner].span.begin) own.spared = greater(own.spared, places_[winner].common);
  }

  KC_INLINE bool pays() const {
    using Lanes = typename Crew::Lanes;
    int read = 0, saved = 0;  // in steps of a run, which an int can count
    KC_ROLLED
    for (int at = Lanes::index(); at < p_.batch; at += Lanes::kWidth) {
      const Place& own = places_[at];
      const Branch& branch = branches_[own.sequence];
      const int unseen = first_seen(own.sequence);
      if (branch.pages) read += (branch.keys - unseen) / kRunStep;
      if (own.levels) saved += greater(0, lesser(own.spared, own.common) - unseen) / kRunStep;
    }
    saved = Lanes::sum(saved);
    return saved > greater(p_.least_saved_keys / kRunStep, Lanes::sum(read) / kLeastSavedShare);
  }

  KC_INLINE void write_members(int at) const {
    Place& own = places_[at];
    if (own.levels == 0) return;
    int first_member = 0, first_own_key = 0, sharers = 1;
    for (int other = 0; other < p_.batch; ++other) {
      const Place& prefix = places_[other];
      first_member += other < at ? prefix.queries : 0;
      if ((prefix.chosen_in > 0) & prefix.span.contains(at) & (prefix.common > first_own_key)) {
        first_own_key = prefix.common, sharers = prefix.span.size();
      }
    }
    own.first_member = first_member;
    PlannedSequence& planned = p_.plan.sequences[own.sequence];
    const int seen = greater(0, first_own_key - first_seen(own.sequence));
    planned.first_own_key = first_own_key, planned.levels = own.levels;
    planned.first_member = first_member;
    planned.spared_keys = seen - seen / lesser(sharers, kMostSpeedUp);

    const int first_token = branches_[own.sequence].first_token;
    for (int query = 0; query < own.queries; ++query) {
      p_.plan.members[first_member + query] = {first_token + query, own.sequence};
    }
    PlanHeader& header = *p_.plan.header;
    Crew::add(header.members, own.queries);
    Crew::raise(header.most_queries, own.queries);
    Crew::raise(header.end_token, first_token + own.queries);
  }

  KC_INLINE void write_run(int at) const {
    const Place own = places_[at];
    if (!own.chosen_in) return;
    const Place &first = places_[own.span.begin], &last = places_[own.span.end - 1];
    SharedRun run = {first.sequence,     0,
                     own.common,         0,
                     first.first_member, last.first_member + last.queries - first.first_member,
                     kUnbounded};
    int index = 0;
    for (int other = 0; other < p_.batch; ++other) {
      const Place& prefix = places_[other];
      index += (prefix.chosen_in > 0) & (other < at);
      if ((prefix.chosen_in > 0) & prefix.span.contains(at) & (prefix.common < own.common)) {
        ++run.level, run.begin = greater(run.begin, prefix.common);
      }
    }
    for (int member = own.span.begin; member < own.span.end; ++member) {
      const Branch& branch = branches_[places_[member].sequence];
      run.first_position = lesser(run.first_position, branch.keys - branch.queries);
    }
    p_.plan.runs[index] = run;
    Crew::add(p_.plan.header->runs, 1);
  }

  const PlanParams& p_;
  Fork* forks_;
  Branch* branches_;
  Place* places_;
};

}  // namespace kernelcut::planning
