// Writes and gathers the packets of a cache that holds its own descales. A backend shares them out.
#pragma once

#include "common/scaled_cache_params.h"

namespace kernelcut {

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
KC_INLINE Packet<float, kWidth> new_values(const ScaledWriteParams& p, int token, int column) {
  const bool is_rope = column >= p.cache.layout.fp8_dims;
  const TensorView& source = is_rope ? p.rope : p.values;
  if (is_rope) column -= p.cache.layout.fp8_dims;
  if (!source.data) return {};
  Packet<float, kWidth> values;
  for (int i = 0; i < kWidth; ++i) {
    values.at[i] = load_floats<1>(source, p.type, {0, token, 0, column + i}).at[0];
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

// `largest` is that of the packet's group, and at least the layout's least_maximum.
template <int kWidth>
KC_INLINE void write_packet(const ScaledWriteParams& p, int64_t slot, int column,
                            Packet<float, kWidth> values, float largest) {
  const RowLayout layout = p.cache.layout;
  const StoredRow row = p.cache.row({int(slot) / p.page_size, int(slot) % p.page_size});
  char* const to = row.element(layout, column);
  if (column >= layout.fp8_dims) return store_words(to, rounded<BF16>(values));

  constexpr uint32_t kMantissa = (1 << 23) - 1;
  uint32_t descale = bits_of(largest / kLargestE4M3);
  if (p.powers_of_two) descale = (descale + kMantissa) & ~kMantissa;
  for (float& value : values.at) value /= float_from_bits(descale);
  store_words(to, rounded<E4M3>(values));
  if (!layout.starts_group(column)) return;
  const int group = layout.group_of(column);
  if (!layout.exponents) return store_words(row.descales + 4 * group, Packet<uint32_t, 1>{descale});
  row.descales[group] = descale >> 23;
  if (column + layout.group_dims < layout.fp8_dims) return;
  KC_ROLLED
  for (int spare = group + 1; spare % 4; ++spare) row.descales[spare] = 0;
}

// For a backend that gives one worker a whole group, from `first` on.
template <int kWidth>
KC_INLINE void write_group(const ScaledWriteParams& p, int token, int64_t slot, int first) {
  const int end = clamp_to(first + p.cache.layout.group_dims, 0, p.cache.layout.dims());
  float largest = p.cache.layout.least_maximum;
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

KC_INLINE GatheredKey gathered_key(const ScaledGatherParams& g, int row) {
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
KC_INLINE KeyPlace gathered_place(const ScaledGatherParams& p, const GatheredKey& key) {
  if (key.sequence < 0 || key.position < 0 || key.position >= kUnbounded) return {-1, 0};
  const int entry = int(key.position) / p.cache.page_size;
  if (entry >= p.table_width) return {-1, 0};
  const int page = p.block_table[key.sequence * p.table_stride + entry];
  return {page >= 0 && page < p.cache.pages ? page : -1, int(key.position) % p.cache.page_size};
}

// The row's packets `worker`, `worker + workers` and so on.
template <int kWidth>
KC_INLINE void gather_row(const ScaledGatherParams& p, int index, int worker, int workers) {
  const RowLayout layout = p.cache.layout;
  const GatheredKey key = gathered_key(p, index);
  const KeyPlace at = gathered_place(p, key);
  if (at.page < 0) return;
  const StoredRow row = p.cache.row(at);
  char* const out = p.out.row<char>(key.out_page, key.out_row, 0);
  for (int column = worker * kWidth; column < p.dims; column += workers * kWidth) {
    if (column >= layout.fp8_dims) {
      store_words(out + 2 * column, load_words<BF16, kWidth>(row.element(layout, column)));
      continue;
    }
    const auto stored = load_words<E4M3, kWidth>(row.element(layout, column));
    const int group = layout.group_of(column);
    const float descale = row.descale(layout, group);
    if (p.descales.data) {
      store_words(out + column, stored);
      if (!layout.starts_group(column)) continue;
      store_words(p.descales.row<char>(key.out_page, key.out_row, 0) + 4 * group,
                  Packet<float, 1>{descale});
    } else {
      Packet<float, kWidth> values = widened(stored);
      for (float& value : values.at) value *= descale;
      store_words(out + 2 * column, rounded<BF16>(values));
    }
  }
}

}  // namespace kernelcut
