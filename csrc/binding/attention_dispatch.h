// Which kernels one attention call launches, and for which of its sequences.
#pragma once

#include <array>
#include <optional>

#include "attention_tables.h"
#include "common/attention_params.h"

namespace kernelcut {

// The most queries of a sequence that goes to `decode`.
inline constexpr int kMaxDecodeQueries = 8;

struct KernelKey {
  Implementation implementation;
  DType q, kv, o;
};

inline Op required_op(int64_t max_seqlen_q) {
  return max_seqlen_q <= kMaxDecodeQueries ? Op::kDecode : Op::kPrefill;
}

class LaunchPlan {
 public:
  struct Launch {
    const KernelEntry* kernel;
    int min_queries, max_queries;
  };

  // Nothing when the kernel of required_op() is not built.
  static std::optional<LaunchPlan> find(const KernelKey& key, const AttentionParams& p,
                                        int64_t max_seqlen_q) {
    const auto kernel = [&](Op op) {
      return find_kernel(op, key.implementation, key.q, key.kv, key.o, p.head_dim_qk, p.head_dim_v);
    };
    const Op op = required_op(max_seqlen_q);
    const KernelEntry* required = kernel(op);
    if (!required) return std::nullopt;

    LaunchPlan plan;
    if (p.total_q == 0 || p.batch == 0) return plan;
    const KernelEntry* decode =
        op == Op::kPrefill && needs_decode(p, max_seqlen_q) ? kernel(Op::kDecode) : nullptr;
    plan.launches_[plan.count_++] = {required, decode ? kMaxDecodeQueries + 1 : 1, kUnbounded};
    if (decode) plan.launches_[plan.count_++] = {decode, 1, kMaxDecodeQueries};
    return plan;
  }

  const Launch* begin() const { return launches_.data(); }
  const Launch* end() const { return begin() + count_; }

  void run(AttentionParams p, LaunchContext& context) const {
    for (const Launch& launch : *this) {
      p.min_queries = launch.min_queries;
      p.max_queries = launch.max_queries;
      launch.kernel->launch(p, context);
    }
  }

 private:
  // Padding rows can hide a short sequence from this count. That costs only speed, except under
  // batch invariance, where a short sequence must always meet the same kernel.
  static bool needs_decode(const AttentionParams& p, int64_t max_seqlen_q) {
    const int64_t longest = max_seqlen_q < p.total_q ? max_seqlen_q : p.total_q;
    return p.num_splits == 1 || p.total_q - (p.batch - 1) * longest <= kMaxDecodeQueries;
  }

  std::array<Launch, 2> launches_{};
  int count_ = 0;
};

}  // namespace kernelcut
