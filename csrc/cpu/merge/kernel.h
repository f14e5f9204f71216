// Merges attention states, a token at a time.
#pragma once

#include "common/merge_row.h"
#include "cpu/attention/token_runs.h"
#include "cpu/common/conversions.h"

#define KC_ISA_SOURCE "cpu/merge/sum_rows.h"
#include "cpu/common/for_each_isa.h"

namespace kernelcut::cpu {

inline constexpr int kMostSummedRows = 256;

template <class T>
void merge_in_vectors(const MergeParams& p, const MergeRow& row, int token, int head) {
  const T* rows[kMostSummedRows];
  float weights[kMostSummedRows];
  int count = 0;
  for (int state = row.first_term(); state < row.end_term(); ++state) {
    rows[count] = row.output_of<T>(state);
    weights[count] = row.weight(state);
    count += !row.is_left_out(weights[count]);
  }
  const auto sum = KC_FOR_ACTIVE_ISA(sum_rows<T>);
  sum(rows, weights, count, p.head_dim, p.merged.out.row<T>(0, token, head));
}

inline void merge_in_packets(const MergeParams& p, const MergeRow& row) {
  int d = 0;
  for (; p.wide_packets && d + kLongPacket <= p.head_dim; d += kLongPacket) {
    row.merge_packet<kLongPacket>(d);
  }
  for (; d < p.head_dim; ++d) row.merge_packet<1>(d);
}

template <class Config>
void merge(const MergeParams& p, LaunchContext& context) {
  const int64_t elements = int64_t{p.heads} * p.head_dim * (p.states + 1);
  const bool in_vectors =
      p.merged_type == p.input_type && p.head_dim % 8 == 0 && p.states <= kMostSummedRows;
  const auto merge_row = p.input_type == DType::kBF16   ? merge_in_vectors<BF16>
                         : p.input_type == DType::kFP16 ? merge_in_vectors<FP16>
                                                        : merge_in_vectors<FP32>;
  for_each_token(p.tokens, elements, context, [&](int token) {
    for (int head = 0; head < p.heads; ++head) {
      const MergeRow row(p, p.states, token, head);
      in_vectors ? merge_row(p, row, token, head) : merge_in_packets(p, row);
      row.store_lse();
    }
  });
}

}  // namespace kernelcut::cpu
