// Writes and gathers the packets of a cache that holds its own descales. A backend shares them out.
#pragma once

#include "common/scaled_cache_params.h"

namespace kernelcut {

inline constexpr int kLeastGroupDims = 32;
inline constexpr float kLargestE4M3 = 448.0f;

// A packet in memory that is aligned to 4 bytes.
template <class T, int kWidth>
struct __attribute__((may_alias)) Words {
  uint32_t at[sizeof(T) * kWidth / 4];
};

template <class T, int kWidth>
KC_INLINE Packet<T, kWidth> load_words(const void* from) {
  const auto words = *static_cast<const Words<T, kWidth>*>(from);
  Packet<T, kWidth> packet;
  memcpy(&packet, &words, sizeof(words));
  return packet;
}

template <class T, int kWidth>
KC_INLINE void store_words(void* to, const Packet<T, kWidth>& packet) {
  Words<T, kWidth> words;
  memcpy(&words, &packet, sizeof(words));
  *static_cast<Words<T, kWidth>*>(to) = words;
}

template <int kWidth>
KC_INLINE Packet<float, kWidth> new_values(const ScaledCacheParams& p, int token, int column) {
  const bool is_rope = column >= p.cache.fp8_dims;
  const TensorView& source = is_rope ? p.write.rope : p.write.values;
  if (is_rope) column -= p.cache.fp8_dims;
  Packet<float, kWidth> values;
  for (int i = 0; i < kWidth; ++i) {
    values.at[i] = load_floats<1>(source, p.write.type, {0, token, 0, column + i}).at[0];
  }
  return values;
}

// A NaN does not count.
template <int kWidth>
KC_INLINE float largest_magnitude(const Packet<float, kWidth>& values, float largest) {
  for (const float value : values.at) {
    const float magnitude = __builtin_fabsf(value);
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

// `largest` is that of the packet's group, and at least the write's least_maximum.
template <int kWidth>
KC_INLINE void write_packet(const ScaledCacheParams& p, int64_t slot, int column,
                            Packet<float, kWidth> values, float largest) {
  const ScaledPages& cache = p.cache;
  const KeyPlace at = {int(slot) / cache.page_size, int(slot) % cache.page_size};
  if (column >= cache.fp8_dims)
    return store_words(cache.element(at, column), rounded<BF16>(values));

  constexpr uint32_t kMantissa = (1 << 23) - 1;
  uint32_t descale = bits_of(largest / kLargestE4M3);
  if (p.write.powers_of_two) descale = (descale + kMantissa) & ~kMantissa;
  for (float& value : values.at) value /= float_from_bits(descale);
  store_words(cache.element(at, column), rounded<E4M3>(values));
  if (column % cache.group_dims) return;
  char* const stored = cache.descale(at, column);
  if (!cache.exponents) return store_words(stored, Packet<uint32_t, 1>{descale});
  stored[0] = descale >> 23;
  if (column + cache.group_dims == cache.fp8_dims) stored[1] = 0;  // the spare byte
}

// For a backend that gives one worker a whole group, from `first` on.
template <int kWidth>
KC_INLINE void write_group(const ScaledCacheParams& p, int token, int64_t slot, int first) {
  const int end = clamp_to(first + p.cache.group_dims, 0, p.cache.dims());
  float largest = p.write.least_maximum;
  for (int column = first; column < end; column += kWidth) {
    largest = largest_magnitude(new_values<kWidth>(p, token, column), largest);
  }
  for (int column = first; column < end; column += kWidth) {
    write_packet(p, slot, column, new_values<kWidth>(p, token, column), largest);
  }
}

// What one row of a gather asks for.
struct GatheredKey {
  int sequence;  // -1 for a row that is left alone
  int64_t position;
  int out_page, out_row;
};

KC_INLINE GatheredKey gathered_key(const ScaledGather& g, int row) {
  if (!g.offsets.data) {
    const int sequence = row / g.width, index = row % g.width, length = g.lengths.at(sequence);
    const int count = g.counts.at(sequence, length);
    return {index < count ? sequence : -1, int64_t{length} - count + index, sequence, index};
  }
  int low = 0;
  for (int high = g.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (g.offsets.at(middle) <= row ? low : high) = middle;
  }
  const int64_t index = int64_t{row} - g.offsets.at(low);
  const bool is_used = index >= 0 && !(g.has_last_offset && row >= g.offsets.at(g.batch));
  return {is_used ? low : -1, index + g.first_keys.at(low), 0, row};
}

// Its page is -1 if there is no such key, which a GPU cannot report.
KC_INLINE KeyPlace gathered_place(const ScaledCacheParams& p, const GatheredKey& key) {
  const ScaledGather& g = p.gather;
  if (key.sequence < 0 || key.position < 0 || key.position >= kUnbounded) return {-1, 0};
  const int entry = int(key.position) / p.cache.page_size;
  if (entry >= g.table_width) return {-1, 0};
  const int page = g.block_table[key.sequence * g.table_stride + entry];
  return {page >= 0 && page < p.cache.pages ? page : -1, int(key.position) % p.cache.page_size};
}

// The row's packets `worker`, `worker + workers` and so on.
template <int kWidth>
KC_INLINE void gather_row(const ScaledCacheParams& p, int row, int worker, int workers) {
  const ScaledPages& cache = p.cache;
  const GatheredKey key = gathered_key(p.gather, row);
  const KeyPlace at = gathered_place(p, key);
  if (at.page < 0) return;
  char* const out = p.gather.out.row<char>(key.out_page, key.out_row, 0);
  for (int column = worker * kWidth; column < cache.dims(); column += workers * kWidth) {
    if (column >= cache.fp8_dims) {
      store_words(out + 2 * column, load_words<BF16, kWidth>(cache.element(at, column)));
      continue;
    }
    const auto stored = load_words<E4M3, kWidth>(cache.element(at, column));
    const char* const descale_at = cache.descale(at, column);
    const uint32_t descale = cache.exponents ? uint32_t{uint8_t(*descale_at)} << 23
                                             : load_words<uint32_t, 1>(descale_at).at[0];
    if (p.gather.descales.data) {
      char* const descales = p.gather.descales.row<char>(key.out_page, key.out_row, 0);
      store_words(out + column, stored);
      if (column % cache.group_dims) continue;
      store_words(descales + column / cache.group_dims * 4, Packet<uint32_t, 1>{descale});
    } else {
      Packet<float, kWidth> values = widened(stored);
      for (float& value : values.at) value *= float_from_bits(descale);
      store_words(out + 2 * column, rounded<BF16>(values));
    }
  }
}

}  // namespace kernelcut
