// Attention over the paged KV cache.
//
// A tree's node attends to the entries before the tree and then to its ancestors, wherever those lie. Its scores are
// put in the order of their positions before anything is summed. Plain decoding has that order too, and so the same
// bits.
#pragma once

static const float LARGEST_HALF = 65504;
static const float NEGLIGIBLE = -60;  // A score this far below the peak counts as 0, which avoids slow subnormals.

static void rotate_head(const Model *model, float *restrict x, Buffer norm, const float *restrict rope, float scale) {
  int64_t half = model->head_size / 2;
  if (norm.bytes) normalize(x, norm.data, model->head_size, model->epsilon, x);
  for (int64_t i = 0; i < half; i++) {
    float a = x[i], b = x[i + half], cosine = rope[i], sine = rope[i + half];
    x[i] = (a * cosine - b * sine) * scale;
    x[i + half] = (b * cosine + a * sine) * scale;
  }
}

INLINE Shorts as_halves(const float *x) {
  return BITS_AS(Shorts, CONVERT(at_most(at_least(load(x), -LARGEST_HALF), LARGEST_HALF), Halves));
}

static void store_kv(const Model *model, const Layer *layer, const Row *row, int64_t head, float *qkv) {
  int64_t size = model->head_size, shared = model->heads / model->kv_heads;
  const float *rope = (const float *)model->rope.data + row->position * size;
  float *key = qkv + (model->heads + head) * size, *value = key + model->kv_heads * size;
  for (int64_t query = head * shared; query < (head + 1) * shared; query++)
    rotate_head(model, qkv + query * size, layer->query_norm, rope, 1 / __builtin_sqrtf((float)size));
  rotate_head(model, key, layer->key_norm, rope, 1);
  uint16_t *page = page_of(model, layer, row->segment, head, row->entry);
  uint16_t *keys = page + key_offset(size, row->entry), *values = page + value_offset(size, row->entry);
  for (int64_t i = 0; i < size; i += LANES) {
    Shorts halves = as_halves(key + i);
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) keys[(i + lane) * LANES] = halves[lane];
    *(Shorts *)(values + i) = as_halves(value + i);
  }
}

// What a group of queries shares.
typedef struct {
  const Model *model;
  const Layer *layer;
  const Segment *segment;
  int64_t head;
  int64_t first, end;  // the entries that any of them attends to
  const float *queries[FLOAT_ROWS];
  float *scores[FLOAT_ROWS], *outputs[FLOAT_ROWS];
} Attention;

INLINE const uint16_t *page_at(const Attention *group, int64_t entry) {
  return page_of(group->model, group->layer, group->segment, group->head, min(entry, group->end - 1));
}

// For each of `rows` rows, adds x[row][i] times the float16 vector at `from + i * step`, for i from `first` to `last`.
// It also prefetches from `ahead` on, at the same pace.
INLINE void accumulate(const int rows, Floats *sums, const float *const *x, int64_t first, int64_t last,
                       const uint16_t *from, int64_t step, uintptr_t ahead) {
  for (int64_t i = first; i < last; i++, from += step, ahead += LANES * sizeof *from) {
    __builtin_prefetch((const void *)ahead);
    Floats values = load_as(FLOAT16, from);
    UNROLLED_FOR (int row = 0; row < rows; row++) sums[row] = multiply_add(values, x[row][i], sums[row]);
  }
}

INLINE void score_keys(const int rows, const Attention *group) {
  int64_t size = group->model->head_size;
  for (int64_t entry = group->first / LANES * LANES; entry < group->end; entry += LANES) {
    Floats sums[FLOAT_ROWS] = {0};
    const uint16_t *keys = page_at(group, entry) + key_offset(size, entry);
    const uint16_t *next = page_at(group, entry + PAGE) + key_offset(size, entry);
    accumulate(rows, sums, group->queries, 0, size, keys, LANES, (uintptr_t)next);
    UNROLLED_FOR (int row = 0; row < rows; row++) store(group->scores[row] + entry, sums[row]);
  }
}

// Adds the values of the entries from `first` to `end`, with the weights at those same places in `weights`.
INLINE void add_values(const int rows, const Attention *group, float *const *outputs, float *const *weights,
                       int64_t first, int64_t end) {
  int64_t size = group->model->head_size;
  for (int64_t entry = first, last; entry < end; entry = last) {
    last = min(end, entry / PAGE * PAGE + PAGE);
    const uint16_t *values = page_at(group, entry) + value_offset(size, entry);
    const uint16_t *next = page_at(group, last) + value_offset(size, 0);
    for (int64_t i = 0; i < size; i += LANES) {
      Floats sums[FLOAT_ROWS];
      UNROLLED_FOR (int row = 0; row < rows; row++) sums[row] = load(outputs[row] + i);
      accumulate(rows, sums, (const float *const *)weights, entry, last, values + i, size,
                 (uintptr_t)(next + i * PAGE));
      UNROLLED_FOR (int row = 0; row < rows; row++) store(outputs[row] + i, sums[row]);
    }
  }
}

// Turns the scores from `first` to `end` into weights, and those from `lowest` to `first` into 0. Returns their sum.
static float softmax(float *scores, int64_t lowest, int64_t first, int64_t end) {
  lowest = lowest / LANES * LANES;
  for (int64_t i = lowest; i < first; i++) scores[i] = -__builtin_inff();
  store(scores + end, -__builtin_inff());
  Floats peaks = -__builtin_inff(), total = 0;
  for (int64_t i = lowest; i < end; i += LANES) peaks = at_least(peaks, load(scores + i));
  float peak = __builtin_reduce_max(peaks);
  for (int64_t i = lowest; i < end; i += LANES) {
    Floats below = load(scores + i) - peak, weight = below < NEGLIGIBLE ? (Floats)0 : exponential(below);
    store(scores + i, weight);
    total += weight;
  }
  return sum_of(total);
}

INLINE int64_t window_start(const Layer *layer, const Row *row) {
  return layer->window ? max(0, row->position + 1 - layer->window) : 0;
}

// Writes the entry at each position of the row's path through the tree. Returns how many of its first positions,
// those before the tree included, are at their own entries.
static int64_t trace_path(const Row *row, int32_t *path) {
  int64_t first = tree_start(row->segment), in_place = row->position + 1;
  const int32_t *parents = row->segment->parents.data;
  for (int64_t node = row->entry - first, depth = row->position - first; node >= 0; node = parents[node], depth--) {
    path[depth] = (int32_t)(first + node);
    if (node != depth) in_place = first + depth;
  }
  return in_place;
}

static void attend(const Model *model, const Layer *layer, int64_t head, const Query *queries, int count, float *scores,
                   int64_t room) {
  const Segment *segment = queries[0].row->segment;
  Attention group = {model, layer, segment, head, .first = INT64_MAX, .end = queries[count - 1].row->entry + 1};
  int32_t paths[FLOAT_ROWS][MAX_NODES];
  int64_t in_place[FLOAT_ROWS], common = INT64_MAX, tree = tree_start(segment);
  float totals[FLOAT_ROWS];
  for (int i = 0; i < count; i++) {
    group.queries[i] = queries[i].query;
    group.scores[i] = scores + i * room;
    group.outputs[i] = memset(queries[i].output, 0, model->head_size * sizeof(float));
    group.first = min(group.first, window_start(layer, queries[i].row));
    in_place[i] = trace_path(queries[i].row, paths[i]);
    common = min(common, in_place[i]);
  }
  WITH_COUNT(score_keys, count, FLOAT_ROWS, &group)
  for (int i = 0; i < count; i++) {
    const Row *row = queries[i].row;
    for (int64_t at = max(in_place[i], group.first); at <= row->position; at++)
      group.scores[i][at] = group.scores[i][paths[i][at - tree]];
    totals[i] = softmax(group.scores[i], group.first, window_start(layer, row), row->position + 1);
  }
  WITH_COUNT(add_values, count, FLOAT_ROWS, &group, group.outputs, group.scores, group.first, common)
  for (int i = 0; i < count; i++) {
    float *output = group.outputs[i], *weights = group.scores[i];
    for (int64_t at = max(common, group.first); at <= queries[i].row->position; at++) {
      int64_t entry = at < in_place[i] ? at : paths[i][at - tree];
      const uint16_t *value = page_at(&group, entry) + value_offset(model->head_size, entry);
      for (int64_t d = 0; d < model->head_size; d += LANES)
        store(output + d, multiply_add(load_as(FLOAT16, value + d), weights[at], load(output + d)));
    }
    for (int64_t d = 0; d < model->head_size; d += LANES) store(output + d, load(output + d) / totals[i]);
  }
}
