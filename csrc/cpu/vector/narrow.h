// The kernel for few rows, which is bound by memory. Lanes run along the head dim, and up to four
// heads of one query go together. They see the same keys, so no masked key enters their sums.

inline constexpr int kMaxBundleRows = 4;

template <int Rows>
__attribute__((noinline)) void bundle_dots(const float* queries, const float* keys, int count,
                                           int dim, float* dots, Prefetcher& prefetcher) {
  constexpr int kKeys = kLanes / Rows;
  const int64_t stride = row_stride(dim);
  for (int key = 0; key < count; key += kKeys, keys += kKeys * stride) {
    prefetcher.fetch(kKeys);
    Floats sums[kLanes] = {};
    for (int d = 0; d < dim; d += kLanes) {
      KC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats query = load(queries + row * stride + d);
        KC_UNROLL
        for (int k = 0; k < kKeys; ++k)
          sums[row * kKeys + k] += query * load(keys + k * stride + d);
      }
    }
    float totals[kLanes];
    store(totals, sum_each(sums));
    KC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      memcpy(dots + row * kTileKeys + key, totals + row * kKeys, kKeys * sizeof(float));
    }
  }
}

// Turns a row's dots into weights, and returns what its earlier sums shrink by.
inline float row_softmax(const Scoring scoring, float slope, int position, KeyRange keys,
                         float* dots, float& row_max, float& row_sum) {
  const int count = keys.end - keys.begin;
  Floats new_max = splat(row_max);
  for (int index = 0; index < count; index += kLanes) {
    const Ints key = lane_numbers(EachLane{}) + (keys.begin + index);
    Floats scores = scoring(load(dots + index), splat(slope), position - key);
    scores = key < keys.end ? scores : splat(-kInfinity);
    store(dots + index, scores);
    new_max = max(new_max, scores);
  }
  new_max = across_lanes<max>(new_max);
  const Floats offset = exp_offset(new_max);
  Floats sum = {};
  for (int index = 0; index < count; index += kLanes) {
    const Floats weights = exp(load(dots + index) - offset);
    store(dots + index, weights);
    sum += weights;
  }
  const float shrink = exp(row_max - offset)[0];
  row_max = new_max[0];
  row_sum = row_sum * shrink + across_lanes<add>(sum)[0];
  return shrink;
}

// Adds the weighted values to dims `d` and later, Vectors at a time and then in narrower strips.
template <int Rows, int Vectors = 8 / Rows>
__attribute__((noinline)) void bundle_values(const float* weights, const float* shrink,
                                             const float* values, int count, int d, int dim,
                                             float* totals, Prefetcher& prefetcher) {
  const int stride = row_stride(dim);
  const int fetch = ceil_div(count * Vectors * kLanes, dim);
  for (; d + (Vectors - 1) * kLanes < dim; d += Vectors * kLanes) {
    prefetcher.fetch(fetch);
    Floats sums[Rows][Vectors] = {};
    const float* value = values + d;
    for (int key = 0; key < count; ++key, value += stride) {
      KC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats part = load(value + v * kLanes);
        KC_UNROLL
        for (int row = 0; row < Rows; ++row) sums[row][v] += weights[row * kTileKeys + key] * part;
      }
    }
    KC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      KC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* total = totals + row * stride + d + v * kLanes;
        store(total, load(total) * shrink[row] + sums[row][v]);
      }
    }
  }
  if constexpr (Vectors > 1) {
    if (d < dim) {
      bundle_values<Rows, Vectors / 2>(weights, shrink, values, count, d, dim, totals, prefetcher);
    }
  }
}

struct NarrowStep {
  const AttentionParams& p;
  const Task& task;
  const Workspace& workspace;
  const Partial& result;
  KeyRange tile;
  Prefetcher next_keys, next_values;
};

// Attends `count` heads of one query, from the task's row `first`, Rows at a time.
template <int Rows = kMaxBundleRows>
void attend_heads(NarrowStep& step, int first, int count) {
  const AttentionParams& p = step.p;
  const Sequence& s = step.task.sequence;
  const int stride_qk = row_stride(p.head_dim_qk), stride_v = row_stride(p.head_dim_v);
  for (; count >= Rows; first += Rows, count -= Rows) {
    const Row row = task_row(p, step.task, first);
    const KeyRange keys = intersect(step.tile, s.visible(p, row.query, row.query));
    if (keys.empty()) return;
    const int skipped = keys.begin - step.tile.begin, seen = keys.end - keys.begin;
    alignas(64) float weights[Rows * kTileKeys];
    bundle_dots<Rows>(step.workspace.queries + first * stride_qk,
                      step.workspace.keys + skipped * stride_qk, seen, p.head_dim_qk, weights,
                      step.next_keys);
    const Scoring scoring(p, s, row.kv_head);
    float shrink[Rows];
    for (int i = 0; i < Rows; ++i) {
      shrink[i] = row_softmax(scoring, p.alibi_slopes.at(s.index, row.head + i, 0),
                              s.position(row.query), keys, weights + i * kTileKeys,
                              step.result.max[first + i], step.result.sum[first + i]);
    }
    bundle_values<Rows>(weights, shrink, step.workspace.values + skipped * stride_v, seen, 0,
                        p.head_dim_v, step.result.values + first * stride_v, step.next_values);
  }
  if constexpr (Rows > 1) attend_heads<Rows / 2>(step, first, count);
}

inline void run_narrow(const AttentionParams& p, const Conversions& conversions, const Task& task,
                       const Workspace& workspace, const Partial& result) {
  const int rows = task.total_rows();
  read_queries(p, conversions, task, 0, rows, workspace.queries);
  std::fill_n(result.values, rows * row_stride(p.head_dim_v), 0.0f);
  std::fill_n(result.max, rows, -kInfinity);
  std::fill_n(result.sum, rows, 0.0f);

  Tile tiles[2];
  Tile *tile = &tiles[0], *next = &tiles[1];
  for (tile->locate(p, task, task.keys.begin); !tile->keys.empty(); std::swap(tile, next)) {
    next->locate(p, task, tile->keys.end);
    for (int head = 0; head < task.kv_heads; ++head) {
      read_keys(conversions, *tile, task.first_kv_head + head, workspace.keys);
      tile->v.read(conversions, task.first_kv_head + head, workspace.values);
      const Tile& ahead = head + 1 < task.kv_heads ? *tile : *next;
      const int ahead_head = task.first_kv_head + (head + 1) % task.kv_heads;
      NarrowStep step{p,
                      task,
                      workspace,
                      result,
                      tile->keys,
                      ahead.k.prefetcher(conversions, ahead_head),
                      ahead.v.prefetcher(conversions, ahead_head)};
      for (int row = 0; row < task.rows; row += p.group()) {
        attend_heads(step, head * task.rows + row, p.group());
      }
    }
  }
}
