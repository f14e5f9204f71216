// The validated arguments of one append to a KV cache, as every backend receives them. An append
// finds each new token's slot from the lengths, and applies the rotary embedding on the way.
#pragma once

#include "common/elements.h"

namespace kernelcut {

// The queries, the new keys or the new values.
struct AppendedRows {
  TensorView source;  // [batch, tokens_each, heads, head_dim], or 3-D with offsets
  TensorView target;  // a cache, or for the queries [tokens, heads, head_dim]
  DType source_type, target_type;
  HeadScalars scale;       // [batch, heads]; absent unless the write quantises
  const int32_t* offsets;  // [batch + 1], or null when each sequence has tokens_each
  int tokens, tokens_each, heads, head_dim;
  int pairs;  // how many pairs of leading dims the rotary embedding turns

  KC_INLINE int64_t tokens_of(int sequence) const {
    return offsets ? int64_t{offsets[sequence + 1]} - offsets[sequence] : tokens_each;
  }
};

struct RotaryTables {
  TensorView cos, sin;  // a token is a position, and a column is a pair
  DType cos_type, sin_type;
  const int32_t* starts;  // [batch]: the position of each sequence's first new token
  int positions;
  bool interleaved;       // a pair is dims 2i and 2i + 1, and not dims i and i + pairs
  bool queries_in_order;  // else all of a sequence's queries sit at its start
};

struct AppendParams {
  enum Operand { kQueries, kKeys, kValues, kOperands };

  AppendedRows rows[kOperands];  // one that is left out has no tokens
  RotaryTables rotary;

  const int32_t* lengths;      // [batch], without the new tokens
  const int32_t* block_table;  // null when sequence i owns page i
  int64_t table_stride, capacity;
  int batch, pages, page_size;
  bool wide_packets;  // every row is made of aligned packets of kPacketWidth

  // What the attention call that follows needs. Either may be null.
  int32_t* seqused_k;     // [batch]
  int32_t* cu_seqlens_q;  // [batch + 1], for sequences of queries_each
  int queries_each;

  // One for each token of each operand, and a last one for the lengths.
  KC_INLINE int jobs() const {
    return rows[kQueries].tokens + rows[kKeys].tokens + rows[kValues].tokens + 1;
  }
};

}  // namespace kernelcut
