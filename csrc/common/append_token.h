// One job of an append. A backend shares out the jobs, and the packets of each.
#pragma once

#include "common/append_params.h"

// Every build compiles this unit, and inlining these functions would double its time.
#ifdef __CUDACC__
#define KC_OUTLINE __host__ __device__ __noinline__
#else
#define KC_OUTLINE __attribute__((noinline))
#endif

namespace kernelcut {

template <int kWidth>
KC_OUTLINE Packet<float, kWidth> load_any_floats(const TensorView& view, DType type, Place place) {
  if (type == DType::kE4M3) return widened(packet_at<E4M3, kWidth>(view, place));
  if (type == DType::kE5M2) return widened(packet_at<E5M2, kWidth>(view, place));
  return load_floats<kWidth>(view, type, place);
}

// `own`, which was read at `from`, turned by the angles of `position`.
template <int kWidth>
KC_INLINE Packet<float, kWidth> turned(Packet<float, kWidth> own, const AppendedRows& rows,
                                       Place from, const RotaryTables& rotary, int position) {
  const int column = from.column;
  const bool in_first_half = column < rows.pairs;
  const int pair = rotary.interleaved ? column / 2 : column - (in_first_half ? 0 : rows.pairs);
  const Place angles{0, position, 0, pair / kWidth * kWidth};
  const auto cos = load_any_floats<kWidth>(rotary.cos, rotary.cos_type, angles);
  const auto sin = load_any_floats<kWidth>(rotary.sin, rotary.sin_type, angles);
  if (rotary.interleaved) {
    from.column = (column ^ 1) / kWidth * kWidth;
  } else {
    from.column = in_first_half ? column + rows.pairs : pair;
  }
  const auto partners = load_any_floats<kWidth>(rows.source, rows.source_type, from);

  for (int i = 0; i < kWidth; ++i) {
    float c = cos.at[i], s = sin.at[i], partner = partners.at[i];
    bool leads_pair = in_first_half;
    if (rotary.interleaved) {
      // Such a packet takes half a packet of angles. Constant indices keep them in registers.
      const bool upper = pair != angles.column;
      c = upper ? cos.at[(kWidth + i) / 2] : cos.at[i / 2];
      s = upper ? sin.at[(kWidth + i) / 2] : sin.at[i / 2];
      partner = partners.at[(i ^ 1) % kWidth];
      leads_pair = (column + i) % 2 == 0;
    }
    own.at[i] = own.at[i] * c + (leads_pair ? -partner : partner) * s;
  }
  return own;
}

// `from.page` is the sequence.
template <int kWidth>
KC_OUTLINE void convert_packet(const AppendedRows& rows, Place from, Place to,
                               const RotaryTables& rotary, int position) {
  auto floats = load_any_floats<kWidth>(rows.source, rows.source_type, from);
  if (from.column < 2 * rows.pairs) floats = turned(floats, rows, from, rotary, position);
  store_floats(rows.target, rows.target_type, to, floats, rows.scale.at(from.page, from.head, 1));
}

// The last sequence that starts at or before `token`.
KC_INLINE int sequence_holding(const int32_t* offsets, int batch, int token) {
  int first = 0;
  for (int past = batch; past - first > 1;) {
    const int middle = (first + past) / 2;
    (offsets[middle] <= token ? first : past) = middle;
  }
  return first;
}

// False when the cache has no such slot. The token is then left out: a GPU cannot report it.
KC_INLINE bool find_slot(const AppendParams& p, int sequence, int64_t position, Place& slot) {
  if (position < 0 || position >= p.capacity) return false;
  const int entry = static_cast<int>(position) / p.page_size;
  slot.page = p.block_table ? p.block_table[sequence * p.table_stride + entry] : sequence;
  slot.token = static_cast<int>(position) - entry * p.page_size;
  return slot.page >= 0 && slot.page < p.pages;
}

KC_INLINE int64_t within(int64_t value, int64_t most) {
  return value < 0 ? 0 : value > most ? most : value;
}

template <int kWidth>
KC_INLINE void append_token(const AppendParams& p, int operand, int token, int worker,
                            int workers) {
  const AppendedRows& rows = p.rows[operand];
  const bool is_query = operand == AppendParams::kQueries;
  const int sequence =
      rows.offsets ? sequence_holding(rows.offsets, p.batch, token) : token / rows.tokens_each;
  const int64_t first = rows.offsets ? rows.offsets[sequence] : sequence * rows.tokens_each;
  const int64_t place = token - first;
  if (place < 0 || place >= rows.tokens_of(sequence)) return;

  Place from{sequence, rows.offsets ? token : static_cast<int>(place), 0, 0}, to{0, token, 0, 0};
  if (!is_query && !find_slot(p, sequence, p.lengths[sequence] + place, to)) return;
  const int64_t step = is_query && !p.rotary.queries_in_order ? 0 : place;
  const int position =
      rows.pairs ? within(p.rotary.starts[sequence] + step, p.rotary.positions - 1) : 0;

  const uint32_t in_head = rows.head_dim / kWidth;
  for (uint32_t packet = worker; packet < in_head * rows.heads; packet += workers) {
    from.head = to.head = packet / in_head;
    from.column = to.column = packet % in_head * kWidth;
    const bool is_copy = from.column >= 2 * rows.pairs && rows.source_type == rows.target_type;
    if (is_copy && bytes_of(rows.source_type) == 2) {
      packet_at<uint16_t, kWidth>(rows.target, to) = packet_at<uint16_t, kWidth>(rows.source, from);
    } else if (is_copy && bytes_of(rows.source_type) == 1) {
      packet_at<uint8_t, kWidth>(rows.target, to) = packet_at<uint8_t, kWidth>(rows.source, from);
    } else if (is_copy) {
      packet_at<uint32_t, kWidth>(rows.target, to) = packet_at<uint32_t, kWidth>(rows.source, from);
    } else {
      convert_packet<kWidth>(rows, from, to, p.rotary, position);
    }
  }
}

KC_INLINE void write_lengths(const AppendParams& p, int worker, int workers) {
  for (int sequence = worker; sequence <= p.batch; sequence += workers) {
    if (p.cu_seqlens_q) p.cu_seqlens_q[sequence] = sequence * p.queries_each;
    if (p.seqused_k && sequence < p.batch) {
      const int64_t added = p.rows[AppendParams::kKeys].tokens_of(sequence);
      const auto fit = [&](const int32_t* starts, int room) {
        return starts[sequence] >= 0 && starts[sequence] + added <= room;
      };
      const bool is_turned = p.rows[AppendParams::kKeys].pairs;
      const bool fits =
          fit(p.lengths, p.capacity) && (!is_turned || fit(p.rotary.starts, p.rotary.positions));
      // Attention gives NaN for a length past the cache, so that a lost token cannot go unseen.
      p.seqused_k[sequence] = fits ? p.lengths[sequence] + added : p.capacity + 1;
    }
  }
}

// kWidth is kPacketWidth if p.wide_packets, else 1.
template <int kWidth>
KC_INLINE void append_job(const AppendParams& p, int job, int worker, int workers) {
  int operand = 0;
  while (operand < AppendParams::kOperands && job >= p.rows[operand].tokens) {
    job -= p.rows[operand++].tokens;
  }
  if (operand == AppendParams::kOperands) return write_lengths(p, worker, workers);
  append_token<kWidth>(p, operand, job, worker, workers);
}

}  // namespace kernelcut
