// Everything that the kernels assume of their arguments. After these checks, no value can take them out of bounds.
#include "internal.h"

#define REQUIRE(condition, complaint) \
  if (!(condition)) return complaint
#define CHECK(call) \
  for (const char *complaint = (call); complaint;) return complaint

// With these limits, no sum overflows 32 bits and no size overflows 64.
enum { MAX_INPUTS = 1 << 17, MAX_OUTPUTS = 1 << 22, MAX_ENTRIES = 1 << 24, ALIGNMENT = 64 };

static bool within(int64_t value, int64_t least, int64_t most) { return least <= value && value <= most; }

static bool is_array(Buffer buffer, int64_t item_bytes, int64_t alignment) {
  return buffer.bytes == 0 ||
         (buffer.bytes > 0 && buffer.bytes % item_bytes == 0 && buffer.data && (uintptr_t)buffer.data % alignment == 0);
}

static bool holds_floats(Buffer buffer, int64_t count) { return is_array(buffer, 4, 4) && buffer.bytes == 4 * count; }
static bool may_hold_floats(Buffer buffer, int64_t count) { return !buffer.bytes || holds_floats(buffer, count); }

const char *check_matrix(const Matrix *matrix) {
  REQUIRE(within(matrix->type, INT8, INT4), "a matrix has an unknown type");
  REQUIRE(within(matrix->one_stream, 0, 1), "a matrix has an unknown layout");
  REQUIRE(within(matrix->inputs, 1, MAX_INPUTS), "a matrix must have 1 to 131,072 inputs");
  REQUIRE(within(matrix->outputs, 1, MAX_OUTPUTS), "a matrix must have 1 to 4,194,304 outputs");
  return NULL;
}

static const char *check_packed(const Matrix *matrix, int64_t inputs, int64_t outputs) {
  CHECK(check_matrix(matrix));
  REQUIRE(matrix->inputs == inputs && matrix->outputs == outputs, "a matrix does not have the model's sizes");
  REQUIRE(is_array(matrix->packed, 1, ALIGNMENT) && matrix->packed.bytes == ss_packed_bytes(matrix),
          "a packed matrix has the wrong size or alignment");
  return NULL;
}

static bool holds_bytes(Buffer buffer, int64_t count) { return is_array(buffer, 1, 1) && buffer.bytes == count; }

const char *check_pack(const Matrix *matrix, const Stored *stored) {
  CHECK(check_packed(matrix, matrix->inputs, matrix->outputs));
  bool integers = is_integer(matrix->type);
  int64_t steps = matrix->type == INT4 ? divide_up(matrix->inputs, GROUP) * matrix->outputs : 0;
  REQUIRE(holds_bytes(stored->weights,
                      steps ? steps * GROUP / 2 : matrix->inputs * matrix->outputs * size_of(matrix->type)),
          "a matrix has the wrong number of weights");
  REQUIRE(holds_bytes(stored->steps, steps), "a matrix has the wrong number of steps");
  REQUIRE(holds_floats(stored->scales, integers ? matrix->outputs : 0), "a matrix has the wrong number of scales");
  REQUIRE(may_hold_floats(stored->balance, integers ? matrix->inputs : 0), "a balance has the wrong size");
  REQUIRE(may_hold_floats(stored->bias, matrix->outputs), "a bias has the wrong size");
  return NULL;
}

static const char *check_observed(const Matrix *matrix, int64_t rows) {
  REQUIRE(may_hold_floats(matrix->observed, rows * matrix->inputs),
          "the room for a matrix's inputs has the wrong size");
  return NULL;
}

static int64_t page_bytes(const Model *model) { return model->kv_heads * 2 * PAGE * model->head_size * 2; }

static const char *check_layer(const Model *model, const Layer *layer, const Layer *first) {
  int64_t size = model->head_size;
  CHECK(check_packed(&layer->qkv, model->hidden, (model->heads + 2 * model->kv_heads) * size));
  CHECK(check_packed(&layer->output, model->heads * size, model->hidden));
  CHECK(check_packed(&layer->gate_up, model->hidden, 2 * model->inner));
  CHECK(check_packed(&layer->down, model->inner, model->hidden));
  REQUIRE(holds_floats(layer->attention_norm, model->hidden) && holds_floats(layer->mlp_norm, model->hidden) &&
              may_hold_floats(layer->query_norm, size) && may_hold_floats(layer->key_norm, size),
          "a norm has the wrong size");
  REQUIRE(is_array(layer->kv, page_bytes(model), 2) && layer->kv.bytes == first->kv.bytes,
          "a layer's KV cache has the wrong size");
  REQUIRE(layer->window >= 0, "a sliding window is negative");
  return NULL;
}

static const char *check_model(const Model *model) {
  REQUIRE(within(model->head_size, LANES, MAX_HEAD_SIZE) && model->head_size % LANES == 0,
          "the head size must be a multiple of 16, up to 1,024");
  REQUIRE(within(model->heads, 1, MAX_INPUTS) && within(model->kv_heads, 1, model->heads) &&
              model->heads % model->kv_heads == 0,
          "the number of heads must be a multiple of the number of KV heads");
  REQUIRE(within(model->inner, 1, MAX_INPUTS), "the intermediate size must be 1 to 131,072");
  REQUIRE(model->epsilon >= 0 && model->epsilon <= 1, "the norms' epsilon must be 0 to 1");
  CHECK(check_packed(&model->head, model->hidden, model->vocab));
  REQUIRE(holds_floats(model->norm, model->hidden), "a norm has the wrong size");
  REQUIRE(holds_floats(model->signs, ROTATION), "the rotation has the wrong size");
  REQUIRE(is_array(model->rope, 4 * model->head_size, 4), "the rotary table has the wrong size");
  REQUIRE(is_array(model->layers, sizeof(Layer), 8) && model->layers.bytes, "the model has no layers");
  const Layer *layers = model->layers.data;
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++) CHECK(check_layer(model, layers + i, layers));
  return NULL;
}

static const char *check_pages(const Model *model, const Segment *segment, int64_t end) {
  int64_t pages = divide_up(end, PAGE), last = ((const Layer *)model->layers.data)->kv.bytes / page_bytes(model) - 1;
  REQUIRE(is_array(segment->pages, 4, 4) && COUNT(segment->pages, int32_t) >= pages, "a segment has too few pages");
  for (int64_t i = 0; i < pages; i++)
    REQUIRE(within(((const int32_t *)segment->pages.data)[i], 0, last), "a page is outside the KV cache");
  return NULL;
}

static const char *check_segment(const Model *model, const Segment *segment) {
  REQUIRE(within(segment->start, 0, MAX_ENTRIES) && within(segment->tokens, 1, MAX_ENTRIES - segment->start),
          "a segment must have tokens, and end within 16,777,216 entries");
  REQUIRE(within(segment->logit_rows, 0, segment->tokens), "a segment wants more rows of logits than it has tokens");
  int64_t end = segment->start + segment->tokens;
  CHECK(check_pages(model, segment, end));
  int64_t nodes = COUNT(segment->parents, int32_t);
  REQUIRE(is_array(segment->parents, 4, 4) && nodes <= min(end, MAX_NODES), "a tree has too many nodes");
  const int32_t *parents = segment->parents.data;
  int64_t depths[MAX_NODES], depth = 0;
  for (int64_t i = 0; i < nodes; i++) {
    REQUIRE(within(parents[i], -1, i - 1), "a node does not follow its parent");
    depths[i] = parents[i] < 0 ? 1 : depths[parents[i]] + 1;
    depth = max(depth, depths[i]);
  }
  REQUIRE(end - nodes + depth <= COUNT(model->rope, float) / model->head_size, "a token is beyond the longest context");
  return NULL;
}

const char *check_forward(const Model *model, const Buffer *segments, const Buffer *embeddings, const Buffer *logits) {
  CHECK(check_model(model));
  REQUIRE(is_array(*segments, sizeof(Segment), 8) && segments->bytes, "a pass has no segments");
  int64_t rows = 0, logit_rows = 0;
  for (int64_t i = 0; i < COUNT(*segments, Segment); i++) {
    const Segment *segment = (const Segment *)segments->data + i;
    CHECK(check_segment(model, segment));
    rows += segment->tokens;
    logit_rows += segment->logit_rows;
    REQUIRE(rows <= MAX_ENTRIES, "a pass has too many tokens");
  }
  REQUIRE(holds_floats(*embeddings, rows * model->hidden), "the embeddings have the wrong size");
  REQUIRE(holds_floats(*logits, logit_rows * round_up(model->vocab, PANEL)), "the logits have the wrong size");
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++) {
    const Layer *layer = (const Layer *)model->layers.data + i;
    const Matrix *matrices[] = {&layer->qkv, &layer->output, &layer->gate_up, &layer->down};
    for (int j = 0; j < 4; j++) CHECK(check_observed(matrices[j], rows));
  }
  return check_observed(&model->head, rows);
}

const char *check_keep(const Model *model, const Segment *segment, const Buffer *entries) {
  CHECK(check_model(model));
  REQUIRE(is_array(*entries, 4, 4) && entries->bytes, "a path has no entries");
  const int32_t *path = entries->data;
  int64_t count = COUNT(*entries, int32_t);
  REQUIRE(segment->start >= 0, "a path starts before the first entry");
  for (int64_t i = 0; i < count; i++)
    REQUIRE(path[i] >= (i ? path[i - 1] + INT64_C(1) : segment->start), "a path's entries do not ascend");
  return check_pages(model, segment, path[count - 1] + INT64_C(1));
}
