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

// A matrix that a model lacks is given as one with no outputs.
static const char *check_used(const Matrix *matrix, int64_t inputs, int64_t outputs, int64_t rows) {
  if (!outputs && !matrix->outputs) return NULL;
  CHECK(check_packed(matrix, inputs, outputs));
  REQUIRE(may_hold_floats(matrix->observed, rows * inputs), "the room for a matrix's inputs has the wrong size");
  return NULL;
}

static bool is_vectors(int64_t size) { return within(size, LANES, MAX_HEAD_SIZE) && size % LANES == 0; }

static const char *check_attention(const Model *model, const Layer *layer) {
  REQUIRE(within(layer->rotated, 0, layer->head_size) && layer->rotated % 2 == 0 &&
              holds_floats(layer->rope, model->positions * layer->rotated),
          "the rotary table does not match the head size");
  int64_t page_bytes = layer->kv_heads * 2 * PAGE * layer->head_size * 2;
  REQUIRE(is_array(layer->kv, page_bytes, 2) && layer->kv.bytes / page_bytes == model->pages,
          "a layer's KV cache has the wrong size");
  REQUIRE(layer->window >= 0, "a sliding window is negative");
  REQUIRE(layer->value_size == layer->head_size, "a layer's keys and values differ in size");
  return NULL;
}

static const char *check_recurrence(const Model *model, const Layer *layer) {
  bool is_delta = layer->mixer == DELTA_RULE;
  int64_t channels = layer->output.inputs + is_delta * 2 * layer->kv_heads * layer->head_size;
  REQUIRE(within(layer->conv_width, 1, MAX_CONV_WIDTH), "a convolution must read 1 to 8 tokens");
  REQUIRE(holds_floats(layer->conv, layer->conv_width * channels) && may_hold_floats(layer->conv_bias, channels),
          "a convolution has the wrong size");
  REQUIRE(holds_floats(layer->decay, is_delta * layer->heads) &&
              holds_floats(layer->step_bias, is_delta * layer->heads) && (layer->value_norm.bytes || !is_delta),
          "the delta rule's tensors have the wrong size");
  REQUIRE(!layer->is_gated && !layer->borrows_kv, "a recurrent layer has a part of attention");
  REQUIRE(is_array(layer->states, 4 * state_floats(layer), 4) &&
              COUNT(layer->states, float) / state_floats(layer) == model->slots,
          "a layer's recurrent states have the wrong size");
  return NULL;
}

static const char *check_layer(const Model *model, const Layer *layer, int64_t rows) {
  REQUIRE(
      within(layer->mixer, ATTENTION, DELTA_RULE) && within(layer->is_gated, 0, 1) && within(layer->borrows_kv, 0, 1),
      "a layer is of an unknown kind");
  REQUIRE(is_vectors(layer->head_size) && is_vectors(layer->value_size),
          "the head size must be a multiple of 16, up to 1,024");
  REQUIRE(within(layer->heads, 1, MAX_INPUTS) && within(layer->kv_heads, 1, layer->heads) &&
              layer->heads % layer->kv_heads == 0,
          "the number of heads must be a multiple of the number of KV heads");
  int64_t hidden = model->hidden, size = layer->head_size, side = model->side_size, inner = layer->down.inputs;
  int64_t mixed = layer->heads * layer->value_size, keys = layer->kv_heads * size;
  int64_t outputs[] = {(1 + layer->is_gated) * mixed + 2 * keys * !layer->borrows_kv, 3 * mixed, 2 * (keys + mixed)};
  bool is_given = layer == model->layers.data && !layer->attention_norm.bytes;
  CHECK(check_used(&layer->qkv, is_given ? layer->qkv.inputs : hidden, outputs[layer->mixer], rows));
  CHECK(check_used(&layer->rates, hidden, layer->mixer == DELTA_RULE ? 2 * layer->heads : 0, rows));
  CHECK(check_used(&layer->output, mixed, hidden, rows));
  CHECK(check_used(&layer->down, inner, hidden, rows));
  CHECK(check_used(&layer->gate_up, hidden, 2 * inner, rows));
  CHECK(check_used(&layer->side_gate, hidden, side, rows));
  CHECK(check_used(&layer->side_down, side, side ? hidden : 0, rows));
  REQUIRE((is_given || holds_floats(layer->attention_norm, hidden)) && holds_floats(layer->mlp_norm, hidden) &&
              may_hold_floats(layer->attention_post_norm, hidden) && may_hold_floats(layer->mlp_post_norm, hidden) &&
              may_hold_floats(layer->side_post_norm, hidden) && may_hold_floats(layer->query_norm, size) &&
              may_hold_floats(layer->key_norm, size) && may_hold_floats(layer->value_norm, layer->value_size),
          "a norm has the wrong size");
  REQUIRE(may_hold_floats(layer->tap, model->pages * PAGE * hidden), "the room for hidden states has the wrong size");
  return layer->mixer == ATTENTION ? check_attention(model, layer) : check_recurrence(model, layer);
}

static const char *check_rounding(const Model *model) {
  REQUIRE(model->epsilon >= 0 && model->epsilon <= 1, "the norms' epsilon must be 0 to 1");
  REQUIRE(holds_floats(model->signs, ROTATION), "the rotation has the wrong size");
  return NULL;
}

static const char *check_model(const Model *model, int64_t rows) {
  CHECK(check_rounding(model));
  REQUIRE(is_array(model->layers, sizeof(Layer), 8) && model->layers.bytes, "the model has no layers");
  REQUIRE(within(model->positions, 1, MAX_ENTRIES) && within(model->pages, 1, INT32_MAX) && model->slots > 0,
          "the model has no room for a sequence");
  REQUIRE(within(model->activation, SILU, GELU_TANH) && model->logit_cap >= 0 && within(model->is_head, 0, 1),
          "the model is of an unknown kind");
  REQUIRE(!model->side_size || is_vectors(model->side_size), "a side input must be a multiple of 16, up to 1,024");
  REQUIRE(model->vocab > 0, "the model has no vocabulary");
  CHECK(check_used(&model->head, model->hidden, model->vocab, rows));
  CHECK(check_used(&model->side, model->hidden, COUNT(model->layers, Layer) * model->side_size, rows));
  REQUIRE(holds_floats(model->norm, model->hidden) && holds_floats(model->side_norm, model->side_size),
          "a norm has the wrong size");
  REQUIRE(may_hold_floats(model->tap, model->pages * PAGE * model->hidden),
          "the room for hidden states has the wrong size");
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++)
    CHECK(check_layer(model, (const Layer *)model->layers.data + i, rows));
  return NULL;
}

static bool is_recurrent(const Model *model) {
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++)
    if (((const Layer *)model->layers.data)[i].mixer != ATTENTION) return true;
  return false;
}

// The entries up to `end` must have pages, and those from the absorbed ones up to `noted` must have notes.
static const char *check_room(const Model *model, const Segment *segment, int64_t end, int64_t noted) {
  int64_t pages = divide_up(end, PAGE);
  REQUIRE(is_array(segment->pages, 4, 4) && COUNT(segment->pages, int32_t) >= pages, "a segment has too few pages");
  for (int64_t i = 0; i < pages; i++)
    REQUIRE(within(((const int32_t *)segment->pages.data)[i], 0, model->pages - 1), "a page is outside the KV cache");
  if (!is_recurrent(model)) return NULL;
  REQUIRE(within(segment->slot, 0, model->slots - 1), "a slot has no recurrent state");
  REQUIRE(within(segment->absorbed, max(0, noted - MAX_TENTATIVE), segment->start),
          "a segment does not go on from its recurrent state");
  return NULL;
}

static const char *check_segment(const Model *model, const Segment *segment) {
  REQUIRE(
      within(segment->start, model->is_head, MAX_ENTRIES) && within(segment->tokens, 1, MAX_ENTRIES - segment->start),
      "a segment must have tokens, and end within 16,777,216 entries");
  REQUIRE(within(segment->logit_rows, 0, segment->tokens), "a segment wants more rows of logits than it has tokens");
  int64_t end = segment->start + segment->tokens;
  CHECK(check_room(model, segment, end, segment->start));
  int64_t nodes = COUNT(segment->parents, int32_t);
  REQUIRE(is_array(segment->parents, 4, 4) && nodes <= min(end - model->is_head, MAX_NODES),
          "a tree has too many nodes");
  const int32_t *parents = segment->parents.data;
  int64_t depths[MAX_NODES], depth = 0;
  for (int64_t i = 0; i < nodes; i++) {
    REQUIRE(within(parents[i], -1, i - 1), "a node does not follow its parent");
    depths[i] = parents[i] < 0 ? 1 : depths[parents[i]] + 1;
    depth = max(depth, depths[i]);
  }
  REQUIRE(end - nodes + depth <= model->positions, "a token is beyond the longest context");
  REQUIRE(!is_recurrent(model) || within(segment->settled, max(segment->absorbed, end - MAX_TENTATIVE), end - nodes),
          "a segment has too many tentative entries, or would absorb a node of its tree");
  return NULL;
}

const char *check_forward(const Model *model, const Batch *batch) {
  REQUIRE(is_array(batch->segments, sizeof(Segment), 8) && batch->segments.bytes, "a pass has no segments");
  const Segment *segments = batch->segments.data, *end = segments + COUNT(batch->segments, Segment);
  int64_t rows = 0, wanted = 0;
  for (const Segment *segment = segments; segment < end; segment++) {
    REQUIRE(within(segment->tokens, 1, MAX_ENTRIES - rows), "each segment must have tokens, and all up to 16,777,216");
    rows += segment->tokens;
  }
  CHECK(check_model(model, rows));
  for (const Segment *segment = segments; segment < end; segment++) {
    CHECK(check_segment(model, segment));
    wanted += segment->logit_rows;
  }
  const Layer *first = model->layers.data;
  REQUIRE(holds_floats(batch->embeddings, rows * model->hidden) &&
              holds_floats(batch->side_embeddings, rows * model->side.outputs) &&
              holds_floats(batch->first_inputs, first->attention_norm.bytes ? 0 : rows * first->qkv.inputs),
          "the embeddings have the wrong size");
  REQUIRE(holds_floats(batch->logits, wanted * stride(model->vocab)) &&
              may_hold_floats(batch->final_states, wanted * model->hidden),
          "the logits have the wrong size");
  return NULL;
}

const char *check_multiply(const Model *model, const Matrix *matrix, const Buffer *in, const Buffer *out) {
  CHECK(check_rounding(model));
  CHECK(check_matrix(matrix));
  int64_t rows = COUNT(*in, float) / matrix->inputs;
  REQUIRE(within(rows, 1, MAX_ENTRIES) && holds_floats(*in, rows * matrix->inputs) &&
              holds_floats(*out, rows * stride(matrix->outputs)),
          "a product's rows have the wrong size");
  return check_used(matrix, matrix->inputs, matrix->outputs, rows);
}

const char *check_keep(const Model *model, const Segment *segment, const Buffer *entries) {
  CHECK(check_model(model, 0));
  REQUIRE(is_array(*entries, 4, 4) && entries->bytes, "a path has no entries");
  const int32_t *path = entries->data;
  int64_t count = COUNT(*entries, int32_t);
  REQUIRE(segment->start >= 0, "a path starts before the first entry");
  for (int64_t i = 0; i < count; i++)
    REQUIRE(path[i] >= (i ? path[i - 1] + INT64_C(1) : segment->start), "a path's entries do not ascend");
  return check_room(model, segment, path[count - 1] + INT64_C(1), path[count - 1] + INT64_C(1));
}
