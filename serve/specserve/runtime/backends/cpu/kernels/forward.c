// One pass of a Llama-like decoder. The tokens of all its segments are the rows of each product, so every weight is
// read once. No step mixes rows, and each sum has a fixed order, so a token's logits do not depend on the others.
#include <stdlib.h>

#include "internal.h"

enum {
  PART_BYTES = 2 << 20,  // A thread takes at least this much of a matrix at a time, so that prefetching pays.
  PARTS_PER_THREAD = 8,
  SMALL_STORE = 16,  // With fewer heads than this to store, sharing the work takes longer than doing it.
};

typedef struct {
  int64_t first, count;  // A query's number is its row times the heads in a group, plus its head in the group.
} Group;

typedef struct {
  const Model *model;
  const Kernels *kernels;
  Team team;
  const Layer *layer;
  int64_t count, group_count, query_room, spare_bytes;
  Row *rows;
  Group *groups;
  Input *inputs;
  float *residual, *qkv, *attended, *gate_up, *attention_room, *values, *banded;
  Block *blocks;
  uint8_t *spare;  // `spare_bytes` for each worker
} Pass;

typedef struct {
  Pass *pass;
  const Matrix *matrix;
  const float *in, *gain;
  bool gated;  // The input has a gate and then its `up` half.
  float *out;
  bool add;
} Linear;

// The floats from one row of activations to the next.
static int64_t stride(int64_t width) { return round_up(width, PANEL); }
static int64_t qkv_stride(const Model *model) {
  return stride((model->heads + 2 * model->kv_heads) * model->head_size);
}

// The bands are equally tall, because a sweep of very few rows would wait for each of its sums.
static int64_t band_of(int64_t rows, int64_t most) { return divide_up(rows, divide_up(rows, most)); }

static void prepare_rows(void *context, int64_t first, int64_t last, int worker) {
  const Linear *linear = context;
  const Pass *pass = linear->pass;
  const Matrix *matrix = linear->matrix;
  int64_t width = matrix->inputs;
  int64_t band =
      band_of(pass->count, is_integer(matrix->type) ? pass->kernels->integer_band : pass->kernels->float_band);
  (void)worker;
  for (int64_t row = first; row < last; row++) {
    Input *input = pass->inputs + row;
    int64_t block = row / band * band * stride(width) / LANES + row % band;
    input->band = band, input->banded = pass->banded + block * LANES, input->blocks = pass->blocks + block;
    float *observed = matrix->observed.bytes ? (float *)matrix->observed.data + row * width : NULL;
    const float *x = linear->in + row * stride(linear->gated ? 2 * width : width);
    const float *up = linear->gated ? x + width : NULL;
    pass->kernels->prepare(pass->model, matrix, x, linear->gain, up, input, observed);
  }
}

static void multiply_panels(void *context, int64_t first, int64_t last, int worker) {
  const Linear *linear = context;
  const Pass *pass = linear->pass;
  uint8_t *spare = pass->spare + worker * pass->spare_bytes;
  pass->kernels->multiply(linear->matrix, pass->inputs, pass->count, first, last, linear->out, linear->add, spare);
}

static void run_linear(Linear linear) {
  const Team *team = &linear.pass->team;
  in_parallel(team, prepare_rows, &linear, linear.pass->count, team->threads);
  int64_t each = max(1, min(PARTS_PER_THREAD, linear.matrix->packed.bytes / PART_BYTES / team->threads));
  in_parallel(team, multiply_panels, &linear, divide_up(linear.matrix->outputs, PANEL), each * team->threads);
}

static void store_heads(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  (void)worker;
  for (int64_t head = first; head < last; head++)
    for (int64_t row = 0; row < pass->count; row++) {
      float *qkv = pass->qkv + row * qkv_stride(pass->model);
      pass->kernels->store_kv(pass->model, pass->layer, pass->rows + row, head, qkv);
    }
}

static void attend_groups(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  const Model *model = pass->model;
  int64_t shared = model->heads / model->kv_heads, size = model->head_size;
  float *room = pass->attention_room + worker * MAX_QUERIES * pass->query_room;
  for (int64_t job = first; job < last; job++) {
    int64_t head = job / pass->group_count;
    Group group = pass->groups[job % pass->group_count];
    Query queries[MAX_QUERIES];
    for (int64_t i = 0; i < group.count; i++) {
      int64_t row = (group.first + i) / shared, column = (head * shared + (group.first + i) % shared) * size;
      queries[i] = (Query){pass->rows + row, pass->qkv + row * qkv_stride(model) + column,
                           pass->attended + row * stride(model->heads * size) + column};
    }
    pass->kernels->attend(model, pass->layer, head, queries, (int)group.count, room);
  }
}

// Queries of one segment and KV head read the same keys and values, so they are computed several at a time.
static void group_queries(Pass *pass) {
  int64_t shared = pass->model->heads / pass->model->kv_heads;
  pass->group_count = 0;
  for (int64_t first = 0, last = 0; first < pass->count; first = last) {
    while (last < pass->count && pass->rows[last].segment == pass->rows[first].segment) last++;
    int64_t band = band_of((last - first) * shared, pass->kernels->float_band);
    for (int64_t query = first * shared; query < last * shared; query += band)
      pass->groups[pass->group_count++] = (Group){query, min(band, last * shared - query)};
  }
}

// Once the last layer has stored its keys and values, only the rows that want logits matter.
static void drop_unwanted_rows(Pass *pass) {
  int64_t kept = 0, hidden = stride(pass->model->hidden), qkv = qkv_stride(pass->model);
  for (int64_t row = 0; row < pass->count; row++) {
    const Segment *segment = pass->rows[row].segment;
    if (pass->rows[row].entry < segment->start + segment->tokens - segment->logit_rows) continue;
    memmove(pass->residual + kept * hidden, pass->residual + row * hidden, hidden * sizeof(float));
    memmove(pass->qkv + kept * qkv, pass->qkv + row * qkv, qkv * sizeof(float));
    pass->rows[kept++] = pass->rows[row];
  }
  pass->count = kept;
  group_queries(pass);
}

static void run_layers(Pass *pass, float *logits) {
  const Model *model = pass->model;
  const Layer *layers = model->layers.data, *last = layers + COUNT(model->layers, Layer) - 1;
  const Team *team = &pass->team;
  float *x = pass->residual;
  group_queries(pass);
  for (const Layer *layer = layers; layer <= last; layer++) {
    pass->layer = layer;
    run_linear((Linear){pass, &layer->qkv, .in = x, .gain = layer->attention_norm.data, .out = pass->qkv});
    bool is_small = pass->count * model->kv_heads < SMALL_STORE;
    in_parallel(team, store_heads, pass, model->kv_heads, is_small ? 1 : team->threads);
    if (layer == last) drop_unwanted_rows(pass);
    if (!pass->count) return;
    in_parallel(team, attend_groups, pass, model->kv_heads * pass->group_count, PARTS_PER_THREAD * team->threads);
    run_linear((Linear){pass, &layer->output, .in = pass->attended, .out = x, .add = true});
    run_linear((Linear){pass, &layer->gate_up, .in = x, .gain = layer->mlp_norm.data, .out = pass->gate_up});
    run_linear((Linear){pass, &layer->down, .in = pass->gate_up, .gated = true, .out = x, .add = true});
  }
  run_linear((Linear){pass, &model->head, .in = x, .gain = model->norm.data, .out = logits});
}

static int64_t position_of(const Segment *segment, int64_t entry) {
  int64_t first = tree_start(segment), position = min(entry, first - 1);
  for (int64_t node = entry - first; node >= 0; node = ((const int32_t *)segment->parents.data)[node]) position++;
  return position;
}

static void lay_out_rows(Pass *pass, const Buffer *segments, const float *embeddings, int64_t widest) {
  int64_t row = 0, hidden = pass->model->hidden;
  for (int64_t i = 0; i < COUNT(*segments, Segment); i++) {
    const Segment *segment = (const Segment *)segments->data + i;
    for (int64_t entry = segment->start; entry < segment->start + segment->tokens; entry++, row++) {
      pass->rows[row] = (Row){segment, entry, position_of(segment, entry)};
      pass->inputs[row] = (Input){.values = pass->values + row * widest};
      float *x = memset(pass->residual + row * stride(hidden), 0, stride(hidden) * sizeof(float));
      memcpy(x, embeddings + row * hidden, hidden * sizeof(float));
    }
  }
}

// The pass's working memory. Each array starts on a cache line.
typedef struct {
  void *taken[16];
  int count;
  bool failed;
} Scratch;

static void *take(Scratch *scratch, int64_t count, int64_t size) {
  void *memory = scratch->taken[scratch->count++] = malloc(count * size + 63);
  scratch->failed |= !memory;
  return (void *)round_up((intptr_t)memory, 64);
}

const char *ss_forward(const Model *model, const Buffer *segments, const Buffer *embeddings, const Buffer *logits,
                       const char *instruction_set, int64_t threads) {
  const char *complaint = check_forward(model, segments, embeddings, logits);
  if (complaint) return complaint;
  Pass pass = {.model = model, .kernels = kernels_named(instruction_set)};
  if (!pass.kernels) return "this processor lacks the instruction set";
  if (threads < 1 || threads > MAX_THREADS) return "a pass takes 1 to 256 threads";
  for (int64_t i = 0; i < COUNT(*segments, Segment); i++) {
    const Segment *segment = (const Segment *)segments->data + i;
    pass.count += segment->tokens;
    pass.query_room = max(pass.query_room, round_up(segment->start + segment->tokens, PAGE) + 2 * HEAD_ROOM);
  }
  pass.team = take_team((int)threads);
  // The padding keeps rows from lying a power of two apart, where they would compete for the same cache sets.
  int64_t rows = pass.count, attended = model->heads * model->head_size;
  int64_t widest = stride(max(max(model->hidden, model->inner), attended)) + 4 * LANES;
  Scratch scratch = {0};
  pass.rows = take(&scratch, rows, sizeof(Row));
  pass.groups = take(&scratch, rows * (model->heads / model->kv_heads), sizeof(Group));
  pass.inputs = take(&scratch, rows, sizeof(Input));
  pass.values = take(&scratch, rows * widest, sizeof(float));
  pass.banded = take(&scratch, (rows + pass.kernels->float_band) * widest, sizeof(float));
  pass.blocks = take(&scratch, (rows + pass.kernels->integer_band) * widest / LANES, sizeof(Block));
  pass.spare_bytes = widest * PANEL;
  pass.spare = take(&scratch, pass.team.workers, pass.spare_bytes);
  pass.residual = take(&scratch, rows * stride(model->hidden), sizeof(float));
  pass.qkv = take(&scratch, rows * qkv_stride(model), sizeof(float));
  pass.attended = take(&scratch, rows * stride(attended), sizeof(float));
  pass.gate_up = take(&scratch, rows * stride(2 * model->inner), sizeof(float));
  pass.attention_room = take(&scratch, pass.team.workers * MAX_QUERIES * pass.query_room, sizeof(float));
  if (!scratch.failed) {
    lay_out_rows(&pass, segments, embeddings->data, widest);
    run_layers(&pass, logits->data);
  }
  release_team(&pass.team);
  while (scratch.count) free(scratch.taken[--scratch.count]);
  return scratch.failed ? "there is not enough memory for the pass" : NULL;
}
