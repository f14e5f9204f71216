// Checks the values of a call's lengths, block table and indices, which the host must read for it.
#include <algorithm>
#include <vector>

#include "binding/attention_arguments.h"
#include "binding/dispatch.h"
#include "common/mask.h"
#include "common/sparse.h"

namespace kernelcut {
namespace {

void check_offsets(const char* name, const int32_t* offsets, int batch, int tokens) {
  for (int i = 0; i <= batch; ++i) {
    const int lowest = i ? offsets[i - 1] : 0;
    if (offsets[i] < lowest || offsets[i] > tokens) {
      fail(name, " must never fall, and stay between 0 and the ", tokens, " tokens given; got ",
           name, "[", i, "] = ", offsets[i], " where at least ", lowest, " is needed");
    }
  }
}

int page_at(const AttentionParams& p, const Sequence& s, int slot) {
  return static_cast<int32_t>(raw_table_entry(p, s, slot));
}

bool lacks_page(const AttentionParams& p, const Sequence& s, int slot) {
  return raw_table_entry(p, s, slot) >= static_cast<uint32_t>(p.pages);
}

[[noreturn]] void reject_page(const AttentionParams& p, const Sequence& s, int slot) {
  fail("block_table must name one of the ", p.pages, " pages of k wherever it is used; got ",
       "block_table[", s.index, ", ", slot, "] = ", page_at(p, s, slot));
}

// `lacking` is in order.
void check_row(const AttentionParams& p, const Sequence& s, const RowMask& row,
               const std::vector<int>& lacking) {
  for (int range = 0; range < kMaxKeyRanges; ++range) {
    const KeyRange near = row.keys(range);
    auto slot = std::lower_bound(lacking.begin(), lacking.end(), near.begin / p.page_size);
    for (; slot != lacking.end() && *slot * p.page_size < near.end; ++slot) {
      const KeyRange keys = intersect(near, {*slot * p.page_size, (*slot + 1) * p.page_size});
      for (int key = keys.begin; key < keys.end; ++key) {
        if (row.bias(key) != -kInfinity) reject_page(p, s, *slot);
      }
    }
  }
}

// Only pages that some query sees must exist: engines free those that fall out of a window.
void check_pages(const AttentionParams& p, const Sequence& s) {
  if (s.q_len == 0) return;
  const KeyRange keys = s.used_keys(p);
  if (keys.empty()) return;
  std::vector<int> lacking;
  for (int slot = keys.begin / p.page_size, last = (keys.end - 1) / p.page_size; slot <= last;
       ++slot) {
    if (lacks_page(p, s, slot)) lacking.push_back(slot);
  }
  for (int query = 0; !lacking.empty() && query < s.q_len; ++query) {
    for (int head = 0; head < (p.masks.dense.head_stride ? p.heads : 1); ++head) {
      check_row(p, s, RowMask(p, s, query, head), lacking);
    }
  }
}

void check_against_masks(const AttentionParams& p, const Sequence& s) {
  const Masks& m = p.masks;
  if (m.dense.queries > 1 && s.q_len > m.dense.queries) {
    fail("attn_mask must have a row for each of the ", s.q_len, " queries of sequence ", s.index,
         ", or one for all; got ", m.dense.queries);
  }
  if (!m.all_keys || s.q_len == 0) return;
  const int all = m.all_keys[s.index];
  if (m.key_from(all) != s.k_len) {
    fail("cp_tot_seqused_k must count the keys of all ranks; got cp_tot_seqused_k[", s.index,
         "] = ", all, ", which leaves rank ", m.rank, " of ", m.world, " with ", m.key_from(all),
         " keys, but it has ", s.k_len);
  }
}

void check_lengths(const AttentionArguments& a, const AttentionParams& p) {
  for (int i = 0; p.masks.all_keys && i < p.batch; ++i) {
    if (p.masks.all_keys[i] >= 0 && p.masks.all_keys[i] < kUnbounded) continue;
    fail("cp_tot_seqused_k must be at least 0 and below ", kUnbounded, "; got cp_tot_seqused_k[", i,
         "] = ", p.masks.all_keys[i]);
  }
  check_offsets("cu_seqlens_q", p.cu_seqlens_q, p.batch, p.total_q);
  if (p.cu_seqlens_k) return check_offsets("cu_seqlens_k", p.cu_seqlens_k, p.batch, p.page_size);
  for (int i = 0; i < p.batch; ++i) {
    if (p.seqused_k[i] < 0 || p.seqused_k[i] > p.key_capacity) {
      fail("seqused_k must be between 0 and the ", p.key_capacity, " keys that ",
           a.block_table ? "a row of block_table reaches" : "k holds for a sequence",
           "; got seqused_k[", i, "] = ", p.seqused_k[i]);
    }
  }
}

void check_index_values(const Tensor& indices, AttentionParams p) {
  p.indices.data = static_cast<const int32_t*>(indices.data());
  p.indices.stride = indices.stride(0);
  const bool by_head = indices.dims() == 3;
  p.indices.head_stride = by_head ? indices.stride(1) : 0;
  for (int token = 0; token < p.total_q; ++token) {
    const Sequence s = sequence_of_token(p, token);
    for (int head = 0; s.q_len && head < (by_head ? indices.size(1) : 1); ++head) {
      for (int column = 0; column < p.indices.count; ++column) {
        const int index = key_index(p, token, head, column);
        if (index == -1) continue;
        if (names_key(s, index)) {
          const int slot = p.block_table ? index / p.page_size : -1;
          if (slot >= 0 && lacks_page(p, s, slot)) reject_page(p, s, slot);
          continue;
        }
        fail("indices must be -1, or name one of the ", s.k_len,
             p.cu_seqlens_q ? " keys of the token's sequence" : " slots of k", "; got indices[",
             token, ", ", by_head ? std::to_string(head) + ", " : "", column, "] = ", index);
      }
    }
  }
}

}  // namespace

void check_metadata(const AttentionArguments& a, AttentionParams p) {
  HostCopies on_host;
  const auto readable = [&](const Tensor& tensor) {
    return tensor ? static_cast<const int32_t*>(on_host(tensor).data()) : nullptr;
  };
  p.cu_seqlens_q = readable(a.cu_seqlens_q);
  p.cu_seqlens_k = readable(a.cu_seqlens_k);
  p.seqused_k = readable(a.seqused_k);
  if (p.block_table) {
    const Tensor table = on_host(a.block_table);
    p.block_table = static_cast<const int32_t*>(table.data());
    p.table_stride = table.stride(0);
  }

  p.masks.all_keys = readable(a.cp_tot_seqused_k);
  if (a.dynamic_causal) {
    const Tensor flags = on_host(a.dynamic_causal);
    p.masks.causal_flags = static_cast<const char*>(flags.data());
    p.masks.causal_stride = flags.stride(0) * (flags.view.dtype.bits / 8);
  }
  if (p.masks.range_count && p.total_q) {
    const Tensor ranges = on_host(a.key_ranges);
    p.masks.ranges = static_cast<const int32_t*>(ranges.data());
    p.masks.ranges_token_stride = ranges.stride(0), p.masks.ranges_stride = ranges.stride(1);
  }

  p.masks.slopes = {};  // they hide no key
  if (p.block_table && p.masks.dense.width) read_dense_mask(on_host(a.attn_mask), p.masks.dense);

  if (a.cu_seqlens_q) check_lengths(a, p);
  for (int i = 0; a.cu_seqlens_q && !a.indices && i < p.batch; ++i) {
    const Sequence s = load_sequence(p, i);
    check_against_masks(p, s);
    if (p.block_table) check_pages(p, s);
  }
  check_plan(a, p);
  if (a.indices) check_index_values(on_host(a.indices), p);
}

}  // namespace kernelcut
