// The kernel for few rows, which is bound by memory. Lanes run along the head dim, and up to four
// heads of one query go together. They see the same keys, so no masked key enters their sums.

// A bundle's dots over widened keys, summed dim after dim as the wide kernel sums them.
inline void dots_in_order(const float* queries, int rows, RowList keys, float* dots,
                          Prefetcher& prefetcher) {
  const float* query[kMaxBundleRows];
  for (int row = 0; row < kMaxBundleRows; ++row) {
    query[row] = queries + std::min(row, rows - 1) * row_stride(keys.dim);
  }
  for (int first = 0; first < keys.count; first += kLanes) {
    const float* key[kLanes];
    KC_PRAGMA(GCC unroll 1)
    for (int i = 0; i < kLanes; ++i) {
      prefetcher.fetch_row();
      key[i] =
          static_cast<const float*>(keys.data) + keys.offsets[std::min(first + i, keys.count - 1)];
    }
    Floats sums[kMaxBundleRows] = {};
    for (int d = 0; d < keys.dim; d += kLanes) {
      Floats block[kLanes];
      KC_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(key[i] + d);
      transpose(block);
      KC_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        KC_UNROLL
        for (int row = 0; row < kMaxBundleRows; ++row) sums[row] += query[row][d + i] * block[i];
      }
    }
    KC_UNROLL
    for (int row = 0; row < kMaxBundleRows; ++row) store(dots + row * kTileKeys + first, sums[row]);
  }
}

// Turns a row's dots into weights, and returns what its earlier sums shrink by.
inline float row_softmax(const Scoring scoring, float slope, int position, KeyRange keys,
                         const float* bias, bool in_order, float* dots, float& row_max,
                         float& row_sum) {
  const int count = keys.end - keys.begin;
  Floats new_max = splat(row_max);
  for (int index = 0; index < count; index += kLanes) {
    const Ints key = lane_numbers(EachLane{}) + (keys.begin + index);
    Floats scores = scoring(load(dots + index), splat(slope), position - key);
    if (bias) scores += load(bias + index);
    scores = key < keys.end ? scores : splat(-kInfinity);
    store(dots + index, scores);
    new_max = max(new_max, scores);
  }
  new_max = across_lanes<max>(new_max);
  const Floats offset = finite_base(new_max);
  Floats sum = {};
  for (int index = 0; index < count; index += kLanes) {
    const Floats weights = exp(load(dots + index) - offset);
    store(dots + index, weights);
    sum += weights;
  }
  sum = in_order ? splat(std::accumulate(dots, dots + count, 0.0f)) : across_lanes<add>(sum);
  const Floats shrink = exp(row_max - offset);
  row_max = new_max[0];
  row_sum = add_product(sum, splat(row_sum), shrink)[0];
  return shrink[0];
}

struct NarrowStep {
  const AttentionParams& p;
  const Routines& routines;
  const Task& task;
  const float* queries;
  const Partial& result;
  KeyRange tile;
  RowList k, v;  // of one KV head
  Prefetcher next_keys, next_values;
};

// Closes up the keys of a tile that one row's `bias` does not hide.
struct SeenKeys {
  int64_t k_offsets[kTileKeys], v_offsets[kTileKeys];
  alignas(64) float bias[kTileKeys];

  void keep(RowList& k, RowList& v) {
    int count = 0;
    for (int index = 0; index < k.count; ++index) {
      k_offsets[count] = k.offsets[index], v_offsets[count] = v.offsets[index];
      bias[count] = bias[index];
      count += bias[count] != -kInfinity;
    }
    k.offsets = k_offsets, v.offsets = v_offsets;
    k.count = v.count = count;
  }
};

// Attends `rows` heads of one query, from the task's row `first`.
inline void attend_bundle(NarrowStep& step, int first, int rows) {
  const AttentionParams& p = step.p;
  const Sequence& s = step.task.sequence;
  const Row row = task_row(p, step.task, first);
  KeyRange keys = intersect(step.tile, s.visible(p, row.query, row.query));
  if (keys.empty()) return;
  const int skipped = keys.begin - step.tile.begin, seen = keys.end - keys.begin;
  RowList k = {step.k.data, step.k.offsets + skipped, seen, step.k.dim};
  RowList v = {step.v.data, step.v.offsets + skipped, seen, step.v.dim};
  SeenKeys kept;
  if (p.masks.by_key) {
    fill_row_biases(p, step.task, first, 1, keys, kept.bias, 1);
    kept.keep(k, v);
    keys.end = keys.begin + k.count;
    if (keys.empty()) return;
  }
  const BundleProducts& products = step.routines.bundles[rows / 2];
  alignas(64) float weights[kMaxBundleRows * kTileKeys];
  const float* queries = step.queries + first * row_stride(p.head_dim_qk);
  if (is_invariant(p)) {
    dots_in_order(queries, rows, k, weights, step.next_keys);
  } else {
    products.dots(queries, k, weights, step.next_keys);
  }
  const Scoring scoring(p, s, row.kv_head);
  float shrink[kMaxBundleRows];
  for (int i = 0; i < rows; ++i) {
    shrink[i] = row_softmax(scoring, p.alibi_slopes.at(s.index, row.head + i, 0),
                            s.position(row.query), keys, p.masks.by_key ? kept.bias : nullptr,
                            is_invariant(p), weights + i * kTileKeys, step.result.max[first + i],
                            step.result.sum[first + i]);
  }
  products.values(weights, shrink, v, step.result.values + first * row_stride(p.head_dim_v),
                  step.next_values);
}

inline void attend_query(NarrowStep& step, int first) {
  const int most = step.p.masks.differ_by_head() ? 1 : kMaxBundleRows;
  for (int rows = most, left = step.p.group(); left > 0; rows /= 2) {
    for (; left >= rows; first += rows, left -= rows) attend_bundle(step, first, rows);
  }
}

// Shorter rows of fp32 still gain from a prefetch when they come from memory.
inline constexpr int kMinStreamedDims = 128;

inline void run_narrow(const AttentionParams& p, const Routines& routines, const Task& task,
                       const Workspace& workspace, const Partial& result) {
  const int rows = task.total_rows();
  read_queries(p, routines, task, 0, rows, workspace.queries);
  std::fill_n(result.values, rows * row_stride(p.head_dim_v), 0.0f);
  std::fill_n(result.max, rows, -kInfinity);
  std::fill_n(result.sum, rows, 0.0f);

  const KeySpans spans = spans_of(p, task, 0, task.rows);
  const WidenedRows widened_k(workspace.keys, p.head_dim_qk),
      widened_v(workspace.values, p.head_dim_v);
  // With so little arithmetic to a cache line, the processor's own loads run far enough ahead.
  const bool streams = task.rows == 1 && routines.kv_element_bytes == sizeof(float) &&
                       p.head_dim_qk >= kMinStreamedDims && !is_invariant(p);
  Tile tiles[2];
  Tile *tile = &tiles[0], *next = &tiles[1];
  for (tile->locate(p, task, spans, task.keys.begin); !tile->keys.empty(); std::swap(tile, next)) {
    next->locate(p, task, spans, tile->keys.end);
    for (int head = 0; head < task.kv_heads; ++head) {
      const Tile& ahead = head + 1 < task.kv_heads ? *tile : *next;
      const int ahead_head = task.first_kv_head + (head + 1) % task.kv_heads;
      const int kv_head = task.first_kv_head + head;
      NarrowStep step{p,
                      routines,
                      task,
                      workspace.queries,
                      result,
                      tile->keys,
                      tile->k.list(routines, kv_head, 0, tile->k.count),
                      tile->v.list(routines, kv_head, 0, tile->v.count),
                      ahead.k.prefetcher(routines, ahead_head),
                      ahead.v.prefetcher(routines, ahead_head)};
      if (streams) step.next_keys.cancel(), step.next_values.cancel();
      if (p.descales_rows() || is_invariant(p)) {
        tile->read_scored(p, routines, kv_head, workspace.keys);
        step.k = widened_k.list();
      }
      if (p.descales_rows()) {
        tile->read_values(p, routines, kv_head, workspace.values);
        step.v = widened_v.list();
      }
      for (int row = 0; row < task.rows; row += p.group()) {
        attend_query(step, head * task.rows + row);
      }
    }
  }
}
