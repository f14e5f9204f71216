// The kernel for many rows. Each row has a lane, so K and V are used as they lie, one element
// broadcast at a time, and the softmax never crosses lanes.

inline constexpr int kMinWideRows = 2 * kLanes;

// A product keeps kBlock x kPanelVectors sums in registers: 12 of 16, or 24 of AVX-512's 32.
inline constexpr int kPanelVectors = 3;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
inline constexpr int kBlock = kLanes == 16 ? 8 : 4;
static_assert(kRowGranule % kPanelRows == 0 && kBlock <= Workspace::kSlackKeys);

struct Panel {
  Floats max[kPanelVectors], sum[kPanelVectors], slope[kPanelVectors];
  Ints position[kPanelVectors], begin[kPanelVectors], end[kPanelVectors];
  int first_row, rows;
  KeyRange seen_by_any, seen_by_all;  // the latter with no bias
  float* queries;                     // [score_dims, kPanelRows]
  float* values;                      // [head_dim_v, kPanelRows]
};

// sums[i] += a[i] * b, where the a[i] lie `stride` apart.
template <int Vectors>
KC_INLINE void add_outer_product(Floats (&sums)[kBlock][Vectors], const float* a, int64_t stride,
                                 const float* b) {
  KC_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    KC_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[i][v] += a[i * stride] * load(b + v * kLanes);
  }
}

template <int Vectors>
__attribute__((noinline)) void panel_dots(const Panel& panel, const float* keys, int count, int dim,
                                          float* dots, Prefetcher& prefetcher) {
  const int stride = row_stride(dim);
  for (int key = 0; key < count; key += kBlock) {
    prefetcher.fetch_row();
    Floats sums[kBlock][Vectors] = {};
    const float *a = keys + key * stride, *b = panel.queries;
    KC_PRAGMA(GCC unroll 2)
    for (const float* end = a + dim; a != end; ++a, b += kPanelRows) {
      add_outer_product(sums, a, stride, b);
    }
    KC_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      KC_UNROLL
      for (int v = 0; v < Vectors; ++v)
        store(dots + (key + i) * kPanelRows + v * kLanes, sums[i][v]);
    }
  }
}

// Turns one vector of rows' dots into weights, and returns what their earlier sums shrink by.
inline Floats panel_softmax(Panel& panel, int v, const Scoring scoring, KeyRange keys,
                            const float* bias, float* dots) {
  const Floats old_max = panel.max[v];
  Floats new_max = old_max;
  float* at = dots;
  for (int key = keys.begin; key < keys.end; ++key, at += kPanelRows) {
    Floats scores = scoring(load(at), panel.slope[v], panel.position[v] - key);
    if (bias) {
      const Floats added = load(bias + (at - dots));
      scores = added == -kInfinity ? added : scores + added;
    }
    store(at, scores);
    new_max = max(new_max, scores);
  }
  const Floats offset = finite_base(new_max);
  Floats sum = {};
  for (float* score = dots; score != at; score += kPanelRows) {
    const Floats weights = exp(load(score) - offset);
    store(score, weights);
    sum += weights;
  }
  const Floats shrink = exp(old_max - offset);
  panel.max[v] = new_max;
  panel.sum[v] = add_product(sum, panel.sum[v], shrink);
  return shrink;
}

// A weight of 0 would still pass a NaN in V on, so Masked skips the rows that do not see a key.
template <int Vectors, bool Masked>
__attribute__((noinline)) void panel_values(const Panel& panel, const float* weights,
                                            const float* bias, const Floats* shrink,
                                            const float* values, int stride, KeyRange keys, int dim,
                                            Prefetcher& prefetcher) {
  for (int d = 0; d < dim; d += kBlock) {
    prefetcher.fetch_row();
    Floats sums[kBlock][Vectors] = {};
    const float *a = values + d, *b = weights;
    KC_PRAGMA(GCC unroll 2)
    for (int key = keys.begin; key < keys.end; ++key, a += stride, b += kPanelRows) {
      if constexpr (Masked) {
        KC_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Ints seen = load(bias + (b - weights) + v * kLanes) != -kInfinity;
          KC_UNROLL
          for (int i = 0; i < kBlock; ++i) {
            sums[i][v] += Floats(Ints(splat(a[i])) & seen) * load(b + v * kLanes);
          }
        }
      } else {
        add_outer_product(sums, a, 1, b);
      }
    }
    float* const totals = panel.values + d * kPanelRows;
    KC_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      KC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* total = totals + i * kPanelRows + v * kLanes;
        store(total, load(total) * shrink[v] + sums[i][v]);
      }
    }
  }
}

// Gives what each row adds to each key's score, laid out as the dots are.
inline void fill_bias(const AttentionParams& p, const Task& task, const Panel& panel, KeyRange keys,
                      float* bias) {
  for (int key = keys.begin; key < keys.end; ++key) {
    for (int v = 0; v * kLanes < panel.rows; ++v) {
      const Ints seen = (panel.begin[v] <= key) & (key < panel.end[v]);
      store(bias + (key - keys.begin) * kPanelRows + v * kLanes,
            seen ? Floats{} : splat(-kInfinity));
    }
  }
  if (p.masks.by_key) fill_row_biases(p, task, panel.first_row, panel.rows, keys, bias, kPanelRows);
}

struct WideStep {
  const AttentionParams& p;
  const Task& task;
  const Workspace& workspace;
  Scoring scoring;
  KeyRange tile;
  Prefetcher next_keys, next_values;
};

template <int Vectors = kPanelVectors>
void attend_panel(WideStep& step, Panel& panel, KeyRange keys) {
  if constexpr (Vectors > 1) {
    if (panel.rows <= (Vectors - 1) * kLanes) return attend_panel<Vectors - 1>(step, panel, keys);
  }
  const int dim_qk = step.p.score_dims(), dim_v = step.p.head_dim_v;
  const int skipped = keys.begin - step.tile.begin, count = keys.end - keys.begin;
  alignas(64) float weights[kTileKeys * kPanelRows];
  panel_dots<Vectors>(panel, step.workspace.keys + skipped * row_stride(dim_qk), count, dim_qk,
                      weights, step.next_keys);
  const bool masked = !panel.seen_by_all.covers(keys.begin, count);
  alignas(64) float bias[kTileKeys * kPanelRows];
  if (masked) fill_bias(step.p, step.task, panel, keys, bias);
  Floats shrink[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    shrink[v] = panel_softmax(panel, v, step.scoring, keys, masked ? bias + v * kLanes : nullptr,
                              weights + v * kLanes);
  }
  // V that is a part of K has been widened with it.
  const bool apart = step.p.value_form == ValueForm::kApart;
  const float* values = apart ? step.workspace.values : step.workspace.keys;
  const int stride = row_stride(apart ? dim_v : dim_qk);
  (masked ? panel_values<Vectors, true>
          : panel_values<Vectors, false>)(panel, weights, bias, shrink, values + skipped * stride,
                                          stride, keys, dim_v, step.next_values);
}

inline void start_panel(const AttentionParams& p, const Routines& routines, const Task& task,
                        const Workspace& workspace, int first, Panel& panel) {
  const Sequence& s = task.sequence;
  panel.first_row = first;
  panel.rows = std::min(kPanelRows, task.rows - first);
  panel.seen_by_any = spans_of(p, task, first, panel.rows).whole();
  panel.seen_by_all = panel.seen_by_any;
  const int lanes = ceil_div(panel.rows, kLanes) * kLanes;
  for (int index = 0; index < lanes; ++index) {
    const Row row = task_row(p, task, first + std::min(index, panel.rows - 1));
    const KeyRange seen = s.visible(p, row.query, row.query);
    const int v = index / kLanes, lane = index % kLanes;
    panel.max[v][lane] = -kInfinity;
    panel.sum[v][lane] = 0;
    panel.slope[v][lane] = p.alibi_slopes.at(s.index, row.head, 0);
    panel.position[v][lane] = s.position(row.query);
    panel.begin[v][lane] = seen.begin;
    panel.end[v][lane] = seen.end;
    panel.seen_by_all = intersect(panel.seen_by_all, p.masks.by_key ? plain_keys(p, s, row) : seen);
  }
  const int stride = row_stride(p.score_dims());
  panel.queries = workspace.queries + first * stride;
  panel.values = workspace.transposed + first * row_stride(p.head_dim_v);
  for (int lane = 0; lane < lanes; lane += kLanes) {
    for (int d = 0; d < row_stride(p.head_dim_v); ++d) {
      store(panel.values + d * kPanelRows + lane, Floats{});
    }
  }
  read_queries(p, routines, task, first, panel.rows, workspace.keys);
  std::fill(workspace.keys + panel.rows * stride, workspace.keys + lanes * stride, 0.0f);
  transpose(workspace.keys, stride, panel.rows, p.score_dims(), panel.queries, kPanelRows);
}

inline void finish_panel(const AttentionParams& p, const Panel& panel, int first,
                         const Partial& result) {
  const int stride = row_stride(p.head_dim_v);
  transpose(panel.values, kPanelRows, p.head_dim_v, panel.rows, result.values + first * stride,
            stride);
  memcpy(result.max + first, panel.max, panel.rows * sizeof(float));
  memcpy(result.sum + first, panel.sum, panel.rows * sizeof(float));
}

inline void run_wide(const AttentionParams& p, const Routines& routines, const Task& task,
                     const Workspace& workspace, const Partial& result) {
  const int kv_head = task.first_kv_head, count = ceil_div(task.rows, kPanelRows);
  Panel panels[kMaxTaskRows / kPanelRows];
  for (int i = 0; i < count; ++i) {
    start_panel(p, routines, task, workspace, i * kPanelRows, panels[i]);
  }
  const int stride = row_stride(p.score_dims());
  AttentionParams scoring = p;
  if (p.value_form == ValueForm::kScored) scoring.k_descale = {};  // it is in the queries
  const KeySpans spans = spans_of(p, task, 0, task.rows);
  Tile tile;
  for (tile.locate(p, task, spans, task.keys.begin); !tile.keys.empty();) {
    const KeyRange keys = tile.keys;
    tile.read_scored(p, routines, kv_head, workspace.keys);
    // Stale memory after the keys could hold subnormals, which are slow to multiply.
    std::fill_n(workspace.keys + tile.k.count * stride, kBlock * stride, 0.0f);
    if (p.value_form == ValueForm::kApart) tile.read_values(p, routines, kv_head, workspace.values);
    tile.locate(p, task, spans, keys.end);
    WideStep step{p,
                  task,
                  workspace,
                  Scoring(scoring, task.sequence, kv_head),
                  keys,
                  tile.k.prefetcher(routines, kv_head),
                  tile.v.prefetcher(routines, kv_head)};
    for (Panel* panel = panels; panel != panels + count; ++panel) {
      // Only the keys on either side of those that every row sees pay for a mask. That cuts a
      // row's sums where the other rows say, so an invariant call keeps its tiles whole.
      const KeyRange any = intersect(keys, panel->seen_by_any);
      const KeyRange all = intersect(keys, panel->seen_by_all);
      const bool whole = all.empty() || is_invariant(p);
      const int first = whole ? any.end : all.begin, last = whole ? any.end : all.end;
      const KeyRange parts[] = {{any.begin, first}, {first, last}, {last, any.end}};
      for (const KeyRange& part : parts) {
        if (!part.empty()) attend_panel(step, *panel, part);
      }
    }
  }
  for (int i = 0; i < count; ++i) finish_panel(p, panels[i], i * kPanelRows, result);
}
