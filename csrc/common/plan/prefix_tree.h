// Finds exactly how far the rows of a block table agree, and orders them as a tree of prefixes.
//
// A `Crew` is the threads that work on it together: kThreads of them, in groups of `Lanes`.
#pragma once

#include "common/lanes.h"
#include "common/sequence.h"

namespace kernelcut::planning {

// Calls visit(i) for each i below `count`, and waits for the whole crew.
template <class Crew, class Visit>
KC_INLINE void in_parallel(int count, Visit visit) {
  KC_ROLLED
  for (int i = Crew::thread(); i < count; i += Crew::kThreads) visit(i);
  Crew::wait();
}

// A sequence. It begins as its parent does, and no earlier sequence agrees with it for longer.
struct Branch {
  static constexpr int kNone = -1;

  int first_token, queries, keys;
  int pages;          // whole ones before its first query, if it may share
  int parent, depth;  // and the pages that they have in common
  int leader;         // the parent that the next round gives it
  int size, offset;   // of its subtree, and from its parent's place to its own
  int place;          // in an order where sequences with a common prefix are neighbours
};

// Sequences that are at the same fork agree for a page more.
struct alignas(16) Fork {
  int parent, depth, page, is_open;

  KC_INLINE bool meets(const Fork& other) const {
    return other.is_open & (parent == other.parent) & (depth == other.depth) & (page == other.page);
  }
};

template <class Crew>
class PrefixTree {
  using Lanes = typename Crew::Lanes;

 public:
  KC_INLINE PrefixTree(const PlanParams& p, Branch* branches, Fork* forks)
      : p_(p), branches_(branches), forks_(forks) {}

  // Returns whether any two sequences begin alike.
  KC_INLINE bool grow() const {
    in_parallel<Crew>(p_.batch, [&](int i) { plant(i); });
    int rounds = 0;
    KC_ROLLED
    for (; rounds < kMostRounds && find_leaders(); ++rounds) follow_leaders();
    return rounds > 0;
  }

  // A sequence comes before its subtree, and its children by falling depth. So each has as many
  // pages in common with the one before it as with its parent.
  KC_INLINE void order() const {
    in_parallel<Crew>(p_.batch, [&](int i) {
      for (int above = branches_[i].parent; above >= 0; above = branches_[above].parent) {
        Crew::add(branches_[above].size, 1);
      }
    });
    in_parallel<Crew>(p_.batch, [&](int i) {
      const int parent = branches_[i].parent, depth = branches_[i].depth;
      int offset = parent >= 0;
      for (int j = 0; j < p_.batch; ++j) {
        const Branch& other = branches_[j];
        offset += other.size * ((other.parent == parent) & (other.depth + (j < i) > depth));
      }
      branches_[i].offset = offset;
    });
    in_parallel<Crew>(p_.batch, [&](int i) {
      int place = 0;
      for (int above = i; above >= 0; above = branches_[above].parent) {
        place += branches_[above].offset;
      }
      branches_[i].place = place;
    });
  }

 private:
  // Each round passes one fork. What lies beyond more forks than this is left unshared.
  static constexpr int kMostRounds = 32;

  KC_INLINE const int32_t* row(int i) const { return p_.block_table + i * p_.table_stride; }

  KC_INLINE void plant(int i) const {
    const int first_page = p_.table_width ? row(i)[0] : 0;
    const int first_token = p_.cu_seqlens_q ? p_.cu_seqlens_q[i] : i * p_.queries;
    const int end_token = p_.cu_seqlens_q ? p_.cu_seqlens_q[i + 1] : first_token + p_.queries;
    const int queries = first_token >= 0 && end_token >= first_token ? end_token - first_token : 0;
    const int keys = p_.seqused_k[i];
    const bool in_table = keys < kUnbounded && keys <= int64_t{p_.table_width} * p_.page_size;
    const bool may_share =
        in_table && queries > 0 && queries <= p_.most_queries && keys >= queries + kRunStep;
    const int pages = may_share ? (keys - queries) / p_.page_size : 0;
    branches_[i] = {first_token, queries, keys, pages, Branch::kNone, 0, Branch::kNone, 1};
    forks_[i] = {Branch::kNone, 0, first_page, pages > 0};
  }

  // Each sequence gets the first one that is at its fork.
  KC_INLINE bool find_leaders() const {
    bool found = false;
    KC_ROLLED
    for (int i = Crew::thread(); i < p_.batch; i += Crew::kThreads) {
      const Fork own = forks_[i];
      int leader = Branch::kNone;
      for (int j = own.is_open ? i - 1 : -1; j >= 0; --j)
        leader = own.meets(forks_[j]) ? j : leader;
      branches_[i].leader = leader;
      found |= leader != Branch::kNone;
    }
    return Crew::any(found);
  }

  KC_INLINE void follow_leaders() const {
    KC_ROLLED
    for (int i = Crew::thread() / Lanes::kWidth; i < p_.batch;
         i += Crew::kThreads / Lanes::kWidth) {
      Branch& own = branches_[i];
      const int leader = own.leader;
      const int depth = leader == Branch::kNone ? own.pages : common_pages(i, leader);
      if (Lanes::index() > 0) continue;
      if (leader != Branch::kNone) own.parent = leader, own.depth = depth;
      forks_[i] = {leader, depth, depth < own.pages ? row(i)[depth] : 0, depth < own.pages};
    }
    Crew::wait();
  }

  KC_INLINE int common_pages(int i, int leader) const {
    constexpr int kLoads = 8;  // that a lane has in flight from each row
    const int end = lesser(branches_[i].pages, branches_[leader].pages);
    int differs = end;
    KC_ROLLED
    for (int base = branches_[i].depth; base < differs; base += kLoads * Lanes::kWidth) {
      for (int load = 0; load < kLoads; ++load) {
        const int slot = lesser(base + load * Lanes::kWidth + Lanes::index(), end - 1);
        differs = lesser(differs, row(i)[slot] == row(leader)[slot] ? end : slot);
      }
      differs = Lanes::least(differs);
    }
    return differs;
  }

  const PlanParams& p_;
  Branch* branches_;
  Fork* forks_;
};

}  // namespace kernelcut::planning
