// Writes one token's K and V to its slot. A backend shares out the tokens and their packets.
#pragma once

#include "common/cache_write_params.h"

namespace kernelcut {

template <class T, int kWidth>
KC_INLINE void copy_packet(const CacheWrite& write, Place from, Place to) {
  packet_at<T, kWidth>(write.cache, to) = packet_at<T, kWidth>(write.source, from);
}

template <int kWidth>
KC_INLINE void cache_packet(const CacheWriteParams& p, const CacheWrite& write, Place from,
                            Place to) {
  if (p.source_type != p.cache_type) {
    store_floats(write.cache, p.cache_type, to,
                 load_floats<kWidth>(write.source, p.source_type, from),
                 write.scale.at(from.token, from.head, 1));
  } else if (bytes_of(p.cache_type) == 2) {
    copy_packet<uint16_t, kWidth>(write, from, to);
  } else if (bytes_of(p.cache_type) == 1) {
    copy_packet<uint8_t, kWidth>(write, from, to);
  } else {
    copy_packet<uint32_t, kWidth>(write, from, to);
  }
}

// Writes the token's packets `worker`, `worker + workers` and so on. kWidth is kPacketWidth if
// p.wide_packets, else 1. A slot outside the cache is left out: a GPU cannot report it.
template <int kWidth>
KC_INLINE void cache_token(const CacheWriteParams& p, int token, int worker, int workers) {
  const int64_t slot = p.slot(token);
  if (!p.holds(slot)) return;
  const int page = slot / p.page_size, position = slot % p.page_size;
  const uint32_t in_key = p.k.head_dim / kWidth, in_head = in_key + p.v.head_dim / kWidth;
  for (uint32_t packet = worker; packet < in_head * p.heads; packet += workers) {
    const int head = packet / in_head;
    const bool is_key = packet % in_head < in_key;
    const int column = (packet % in_head - (is_key ? 0 : in_key)) * kWidth;
    cache_packet<kWidth>(p, is_key ? p.k : p.v, {0, token, head, column},
                         {page, position, head, column});
  }
}

}  // namespace kernelcut
