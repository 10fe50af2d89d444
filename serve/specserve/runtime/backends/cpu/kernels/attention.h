// Attention over the paged KV cache.
//
// A tree's node attends to the entries before the tree and then to its ancestors, wherever those lie. Its scores are
// put in the order of their positions before anything is summed. Plain decoding has that order too, and so the same
// bits.
#pragma once

enum { PAGES_AHEAD = 2 };  // how far on it prefetches
static const float LARGEST_HALF = 65504;
static const float NEGLIGIBLE = -60;  // A score this far below the peak counts as 0, which avoids slow subnormals.

static void rotate_head(const Model *model, const Layer *layer, const Row *row, float *restrict x, Buffer norm,
                        float scale) {
  int64_t half = layer->rotated / 2;
  if (norm.bytes) normalize(x, norm.data, layer->head_size, model->epsilon, x);
  const float *restrict rope = half ? (const float *)layer->rope.data + row->position * 2 * half : NULL;
  for (int64_t i = 0; i < half; i++) {
    float a = x[i], b = x[i + half], cosine = rope[i], sine = rope[i + half];
    x[i] = (a * cosine - b * sine) * scale;
    x[i + half] = (b * cosine + a * sine) * scale;
  }
  for (int64_t i = 2 * half; i < layer->head_size; i++) x[i] *= scale;
}

INLINE Shorts as_halves(const float *x) {
  return BITS_AS(Shorts, CONVERT(at_most(at_least(load(x), -LARGEST_HALF), LARGEST_HALF), Halves));
}

static void store_kv(const Model *model, const Layer *layer, const Row *row, int64_t head, float *qkv) {
  int64_t size = layer->head_size, shared = layer->heads / layer->kv_heads;
  for (int64_t query = head * shared; query < (head + 1) * shared; query++)
    rotate_head(model, layer, row, qkv + query * size, layer->query_norm, (float)layer->query_scale);
  if (layer->borrows_kv) return;
  float *key = qkv + (layer->heads + head) * size, *value = key + layer->kv_heads * size;
  rotate_head(model, layer, row, key, layer->key_norm, 1);
  if (layer->value_norm.bytes) normalize(value, layer->value_norm.data, size, model->epsilon, value);
  uint16_t *page = page_of(layer, row->segment, head, row->entry);
  uint16_t *keys = page + key_offset(size, row->entry), *values = page + value_offset(size, row->entry);
  for (int64_t i = 0; i < size; i += LANES) {
    Shorts halves = as_halves(key + i);
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) keys[(i + lane) * LANES] = halves[lane];
    *(Shorts *)(values + i) = as_halves(value + i);
  }
}

// What a group of queries shares.
typedef struct {
  const Layer *layer;
  const Segment *segment;
  int64_t head;
  int64_t first, end;    // the entries that any of them attends to
  const float *queries;  // [rows][HEAD_ROOM]
  float *outputs;        // the same
  float *scores;         // [pages][rows][PAGE], so that the rows of a tile are a constant distance apart
  int rows;
} Attention;

INLINE const uint16_t *page_at(const Attention *group, int64_t entry) {
  return page_of(group->layer, group->segment, group->head, min(entry, group->end - 1));
}

INLINE float *score_at(const Attention *group, int row, uint64_t entry) {
  return group->scores + (entry / PAGE * group->rows + row) * PAGE + entry % PAGE;
}

// For each row and each of `width` vectors, adds x[row * apart + i] times the float16 vector at
// `from + i * step + vector * across`, for each i below `count`. It also prefetches from `ahead` on, at the same pace.
INLINE void accumulate(const int rows, const int width, Floats sums[][FLOAT_HALVES], const float *x, const int apart,
                       int64_t count, const uint16_t *from, int64_t step, int64_t across, uintptr_t ahead) {
#pragma clang loop unroll(disable)
  for (const float *end = x + count; x != end; x++, from += step, ahead += width * LANES * sizeof *from) {
    __builtin_prefetch((const void *)ahead, 0, 2);
    Floats values[FLOAT_HALVES];
    UNROLLED_FOR (int v = 0; v < width; v++) values[v] = load_as(FLOAT16, from + v * across);
    UNROLLED_FOR (int row = 0; row < rows; row++)
      UNROLLED_FOR (int v = 0; v < width; v++) sums[row][v] = multiply_add(values[v], x[row * apart], sums[row][v]);
  }
}

INLINE void score_keys(const int rows, const Attention *group) {
  const int64_t size = group->layer->head_size, keys_at_once = FLOAT_HALVES * LANES;
  for (int64_t entry = group->first / keys_at_once * keys_at_once; entry < group->end; entry += keys_at_once) {
    Floats sums[FLOAT_ROWS][FLOAT_HALVES] = {0};
    const uint16_t *keys = page_at(group, entry) + key_offset(size, entry);
    // After the last keys, it prefetches the first values.
    int64_t later = entry + PAGES_AHEAD * PAGE, beyond = later - round_up(group->end, PAGE);
    const uint16_t *next = beyond < 0 ? page_at(group, later) : page_at(group, group->first + beyond) + PAGE * size;
    accumulate(rows, FLOAT_HALVES, sums, group->queries, HEAD_ROOM, size, keys, LANES, LANES * size,
               (uintptr_t)(next + key_offset(size, entry)));
    float *scores = score_at(group, 0, entry);
    UNROLLED_FOR (int row = 0; row < rows; row++)
      UNROLLED_FOR (int v = 0; v < FLOAT_HALVES; v++) store(scores + row * PAGE + v * LANES, sums[row][v]);
  }
}

// Adds `width` vectors, from channel `i` on, of the values of some entries of one page.
INLINE void add_tile(const int rows, const int width, const Attention *group, int64_t entry, int64_t count, int64_t i) {
  int64_t size = group->layer->head_size;
  const uint16_t *values = page_at(group, entry) + value_offset(size, entry) + i;
  const uint16_t *next = page_at(group, entry + PAGES_AHEAD * PAGE) + value_offset(size, 0) + i * PAGE;
  Floats sums[FLOAT_ROWS][FLOAT_HALVES];
  UNROLLED_FOR (int row = 0; row < rows; row++)
    UNROLLED_FOR (int v = 0; v < width; v++) sums[row][v] = load(group->outputs + row * HEAD_ROOM + i + v * LANES);
  accumulate(rows, width, sums, score_at(group, 0, entry), PAGE, count, values, size, LANES, (uintptr_t)next);
  UNROLLED_FOR (int row = 0; row < rows; row++)
    UNROLLED_FOR (int v = 0; v < width; v++) store(group->outputs + row * HEAD_ROOM + i + v * LANES, sums[row][v]);
}

// Adds the values of the entries before `end`, with the scores at those same places as their weights.
INLINE void add_values(const int rows, const Attention *group, int64_t end) {
  int64_t size = group->layer->head_size;
  for (int64_t entry = group->first, last; entry < end; entry = last) {
    last = min(end, entry / PAGE * PAGE + PAGE);
    int64_t i = 0;
    for (; i + FLOAT_HALVES * LANES <= size; i += FLOAT_HALVES * LANES)
      add_tile(rows, FLOAT_HALVES, group, entry, last - entry, i);
    if (FLOAT_HALVES > 1 && i < size) add_tile(rows, 1, group, entry, last - entry, i);
  }
}

// Turns a row's scores from `first` to `end` into weights, and its group's earlier ones into 0. Returns their sum.
static float softmax(const Attention *restrict group, int row, int64_t first, int64_t end) {
  int64_t lowest = group->first / LANES * LANES;
  for (int64_t i = lowest; i < first; i++) *score_at(group, row, i) = -__builtin_inff();
  for (int64_t i = end; i % LANES; i++) *score_at(group, row, i) = -__builtin_inff();
  Floats peaks = -__builtin_inff(), total = 0;
  for (int64_t i = lowest; i < end; i += LANES) peaks = at_least(peaks, load(score_at(group, row, i)));
  float peak = __builtin_reduce_max(peaks);
  for (int64_t i = lowest; i < end; i += LANES) {
    float *scores = score_at(group, row, i);
    Floats below = load(scores) - peak, weight = below < NEGLIGIBLE ? (Floats)0 : exponential(below);
    store(scores, weight);
    total += weight;
  }
  return sum_of(total);
}

INLINE int64_t window_start(const Model *model, const Layer *layer, const Row *row) {
  // As in training, a head's window stays where it was at the first step of a draft.
  int64_t end = model->is_head ? min(row->position + 1, tree_start(row->segment)) : row->position + 1;
  return max(model->is_head, layer->window ? end - layer->window : 0);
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

static void attend(const Model *model, const Layer *layer, int64_t head, const Query *queries, int count, float *room) {
  const Segment *segment = queries[0].row->segment;
  float (*copies)[HEAD_ROOM] = (void *)room, (*outputs)[HEAD_ROOM] = copies + count;
  Attention group = {layer, segment, head, .first = INT64_MAX, .end = queries[count - 1].row->entry + 1};
  group.rows = count, group.queries = *copies, group.outputs = *outputs, group.scores = outputs[count];
  int32_t paths[FLOAT_ROWS][MAX_NODES];
  int64_t in_place[FLOAT_ROWS], common = INT64_MAX, tree = tree_start(segment), size = layer->head_size;
  float totals[FLOAT_ROWS];
  for (int i = 0; i < count; i++) {
    memcpy(copies[i], queries[i].query, size * sizeof(float));
    memset(outputs[i], 0, size * sizeof(float));
    group.first = min(group.first, window_start(model, layer, queries[i].row));
    in_place[i] = trace_path(queries[i].row, paths[i]);
    common = min(common, in_place[i]);
  }
  WITH_COUNT(score_keys, count, FLOAT_ROWS, &group)
  for (int i = 0; i < count; i++) {
    const Row *row = queries[i].row;
    for (int64_t at = max(in_place[i], group.first); at <= row->position; at++)
      *score_at(&group, i, at) = *score_at(&group, i, paths[i][at - tree]);
    totals[i] = softmax(&group, i, window_start(model, layer, row), row->position + 1);
  }
  WITH_COUNT(add_values, count, FLOAT_ROWS, &group, common)
  for (int i = 0; i < count; i++) {
    float *output = outputs[i];
    for (int64_t at = max(common, group.first); at <= queries[i].row->position; at++) {
      int64_t entry = at < in_place[i] ? at : paths[i][at - tree];
      const uint16_t *value = page_at(&group, entry) + value_offset(size, entry);
      float weight = *score_at(&group, i, at);
      for (int64_t d = 0; d < size; d += LANES)
        store(output + d, multiply_add(load_as(FLOAT16, value + d), weight, load(output + d)));
    }
    for (int64_t d = 0; d < size; d += LANES) store(queries[i].output + d, load(output + d) / totals[i]);
  }
}
