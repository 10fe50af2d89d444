// Drives the kernels without Python, so that they can run under an emulator or a sanitizer.
//
// `driver INSTRUCTION_SET` builds small random models, checks that a token's logits are the same bits however it is
// reached, checks that bad sizes are refused, and prints the logits. Each buffer is a malloc of its exact size.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum { CONTEXT = 75, SLOTS = 3, SLOT_PAGES = 4, LAYERS = 2, SIDE = 16 };

typedef struct {
  Type type;
  int hidden, inner, heads, kv_heads, head_size, vocab, window, head_norms;
  int weight_range;  // With 63, AVX2's 16-bit sums could overflow in every block. With 32, in none. For int4, of steps.
  Mixer first_mixer;
  bool is_gemma;  // It has the norms after its branches, side inputs, a cap, and a last layer that borrows its KV.
} Case;

#define LLAMA ATTENTION, false
static const Case CASES[] = {
    {INT8, 128, 256, 2, 2, 64, 70, 0, 0, 32, LLAMA},
    {INT8, 72, 50, 6, 2, 16, 33, 9, 1, 63, LLAMA},
    {INT8, 33, 100, 3, 1, 48, 5, 40, 0, 42, LLAMA},
    {FLOAT32, 40, 24, 2, 1, 32, 17, 0, 1, 0, LLAMA},
    {BFLOAT16, 24, 33, 9, 1, 16, 40, 5, 0, 0, LLAMA},
    {FLOAT16, 16, 16, 1, 1, 128, 8, 0, 0, 0, LLAMA},
    {INT4, 128, 256, 2, 2, 64, 70, 0, 0, 15, LLAMA},
    {INT4, 72, 33, 6, 2, 48, 33, 9, 1, 15, LLAMA},
    {FLOAT32, 40, 24, 2, 1, 32, 17, 7, 1, 0, ATTENTION, true},
    {FLOAT32, 40, 24, 3, 3, 16, 17, 0, 1, 0, CONVOLUTION, false},
    {BFLOAT16, 33, 24, 4, 2, 32, 17, 0, 1, 0, DELTA_RULE, false},
};

static const char *instruction_set;
static uint64_t state = 1;
static void *owned[512];
static int owned_count;

static int below(int limit) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (int)(state >> 33) % limit;
}

static Buffer allocate(int64_t bytes) {
  void *data = NULL;
  EXPECT(!posix_memalign(&data, 64, bytes) && owned_count < LENGTH(owned));
  return (Buffer){owned[owned_count++] = data, bytes};
}

static Buffer floats(int64_t count, float middle, float spread) {
  Buffer buffer = allocate(4 * count);
  for (int64_t i = 0; i < count; i++) ((float *)buffer.data)[i] = middle + spread * (float)(below(2001) - 1000) / 1000;
  return buffer;
}

static Buffer integers(int count, int range) {
  Buffer buffer = allocate(count);
  for (int i = 0; i < count; i++) ((int8_t *)buffer.data)[i] = (int8_t)(below(2 * range + 1) - range);
  return buffer;
}

// A model's matrices take both layouts at random.
static Matrix matrix(const Case *shape, int inputs, int outputs) {
  Matrix made = {shape->type, inputs, outputs, .one_stream = below(2)};
  made.packed = allocate(ss_packed_bytes(&made));
  int count = inputs * outputs, range = shape->weight_range, steps = (inputs + GROUP - 1) / GROUP * outputs;
  Stored stored = {.bias = floats(outputs * below(2), 0, 0.1f)};
  if (shape->type == INT8) stored.weights = integers(count, range);
  if (shape->type == INT4) stored.weights = integers(steps * GROUP / 2, 128), stored.steps = integers(steps, range);
  if (shape->type == FLOAT32) stored.weights = floats(count, 0, 0.3f);
  if (shape->type == BFLOAT16 || shape->type == FLOAT16) {
    uint16_t *halves = (stored.weights = allocate(2 * count)).data;
    for (int i = 0; i < count; i++) {
      int sign = below(2) << 15;
      halves[i] = (uint16_t)(sign | (shape->type == BFLOAT16 ? 0x3d00 + below(0x180) : below(0x3800)));
    }
  }
  if (range) {
    stored.scales = floats(outputs, 0.005f, 0.001f);
    stored.balance = floats(inputs * below(2), 1, 0.5f);
  }
  EXPECT(!ss_pack(&made, &stored));
  return made;
}

// These are NaNs, so reading what was never written shows.
static Buffer unwritten(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  memset(buffer.data, 0xff, bytes);
  return buffer;
}

static int64_t round_up(int64_t width) { return (width + PANEL - 1) / PANEL * PANEL; }

// Attention after the delta rule is Qwen3.5's, with a gate and half a rope.
static void add_attention(const Case *c, Layer *layer, const Layer *lender) {
  layer->is_gated = c->first_mixer == DELTA_RULE, layer->borrows_kv = lender != NULL;
  int heads = (int)(1 + layer->is_gated) * c->heads + 2 * c->kv_heads * !lender;
  layer->qkv = matrix(c, c->hidden, heads * c->head_size);
  layer->query_norm = floats(c->head_norms * c->head_size, 1, 0.2f);
  layer->key_norm = floats(c->head_norms * c->head_size, 1, 0.2f);
  layer->value_norm = floats(c->is_gemma * c->head_size, 1, 0);
  layer->kv = lender ? lender->kv : unwritten(SLOTS * SLOT_PAGES * c->kv_heads * 2 * PAGE * c->head_size * 2);
  layer->window = c->window, layer->rotated = c->head_size >> layer->is_gated;
  layer->rope = floats(CONTEXT * layer->rotated, 0, 1);
}

static void add_recurrence(const Case *c, Layer *layer) {
  bool is_delta = layer->mixer == DELTA_RULE;
  layer->value_size += 16 * is_delta, layer->conv_width = 3 + is_delta;
  int mixed = c->heads * (int)layer->value_size, keys = is_delta * 2 * c->kv_heads * c->head_size;
  layer->qkv = matrix(c, c->hidden, is_delta ? keys + 2 * mixed : 3 * mixed);
  if (is_delta) layer->rates = matrix(c, c->hidden, 2 * c->heads);
  layer->conv = floats(layer->conv_width * (keys + mixed), 0, 0.7f);
  layer->conv_bias = floats(!is_delta * mixed, 0, 0.1f);
  layer->decay = floats(is_delta * c->heads, 0.3f, 0.2f), layer->step_bias = floats(is_delta * c->heads, 0, 2);
  layer->value_norm = floats(is_delta * layer->value_size, 1, 0.2f);
  int64_t notes = (layer->conv_width - 1 + MAX_TENTATIVE) * (round_up(layer->qkv.outputs) + PANEL * is_delta);
  layer->states = unwritten(SLOTS * 4 * (is_delta * mixed * c->head_size + notes));
}

static Model build(const Case *c) {
  int side = c->is_gemma * SIDE;
  Model model = {c->hidden,
                 c->vocab,
                 side,
                 c->is_gemma ? GELU_TANH : SILU,
                 CONTEXT,
                 SLOTS * SLOT_PAGES,
                 SLOTS,
                 .epsilon = 1e-5,
                 .logit_cap = 3 * c->is_gemma,
                 .layers = allocate(LAYERS * sizeof(Layer))};
  for (Layer *first = model.layers.data, *layer = first; layer < first + LAYERS; layer++) {
    *layer = (Layer){layer == first ? c->first_mixer : ATTENTION,
                     c->heads,
                     c->kv_heads,
                     c->head_size,
                     c->head_size,
                     .query_scale = 0.15,
                     .residual_scale = c->is_gemma ? 0.8 : 1};
    layer->mixer ? add_recurrence(c, layer) : add_attention(c, layer, c->is_gemma && layer > first ? first : NULL);
    layer->output = matrix(c, c->heads * (int)layer->value_size, c->hidden);
    layer->gate_up = matrix(c, c->hidden, 2 * c->inner);
    layer->down = matrix(c, c->inner, c->hidden);
    layer->attention_norm = floats(c->hidden, 1, 0.2f);
    layer->mlp_norm = floats(c->hidden, 1, 0.2f);
    if (!side) continue;
    layer->side_gate = matrix(c, c->hidden, side), layer->side_down = matrix(c, side, c->hidden);
    layer->attention_post_norm = layer->mlp_post_norm = layer->side_post_norm = floats(c->hidden, 1, 0.2f);
  }
  model.head = matrix(c, c->hidden, c->vocab);
  if (side) model.side = matrix(c, c->hidden, LAYERS * side);
  model.norm = floats(c->hidden, 1, 0.2f), model.side_norm = floats(side, 1, 0.2f);
  model.signs = floats(ROTATION, 1, 0);
  for (int i = 0; i < ROTATION; i++) ((float *)model.signs.data)[i] *= (float)(2 * below(2) - 1);
  if (c->first_mixer == DELTA_RULE) model.tap = unwritten(SLOTS * SLOT_PAGES * PAGE * c->hidden * 4);
  return model;
}

static int32_t PAGES[SLOTS][SLOT_PAGES] = {{7, 2, 11, 0}, {1, 9, 4, 6}, {10, 3, 8, 5}};

static int64_t absorbed[SLOTS];

// Its recurrent state absorbs the entries before `settled`.
static Segment segment(int slot, int start, int tokens, int logit_rows, int settled) {
  int64_t before = start ? absorbed[slot] : 0;
  absorbed[slot] = settled > before ? settled : before;
  return (Segment){start, tokens, logit_rows, slot, before, absorbed[slot], .pages = {PAGES[slot], sizeof PAGES[slot]}};
}

static int64_t padded(const Model *model) { return round_up(model->vocab); }

// The first `width` floats of each token's row. The caller frees them.
static Buffer rows_of(const Model *model, const float *table, const int *tokens, int64_t rows, int64_t width) {
  Buffer buffer = {malloc(4 * rows * width), 4 * rows * width};
  for (int64_t i = 0; width && i < rows; i++)
    memcpy((float *)buffer.data + i * width, table + tokens[i] * model->hidden, 4 * width);
  return buffer;
}

// `tokens` are rows of `table`. The caller frees the logits.
static float *run(const Model *model, const float *table, Segment *segments, int count, const int *tokens,
                  int threads) {
  int64_t rows = 0, wanted = 0;
  for (int i = 0; i < count; i++) rows += segments[i].tokens, wanted += segments[i].logit_rows;
  Batch batch = {{segments, count * sizeof *segments},
                 rows_of(model, table, tokens, rows, model->hidden),
                 rows_of(model, table, tokens, rows, model->side.outputs),
                 .logits = {malloc(wanted * padded(model) * 4), wanted * padded(model) * 4}};
  const char *complaint = ss_forward(model, &batch, instruction_set, threads);
  if (complaint) fprintf(stderr, "%s\n", complaint), exit(1);
  free(batch.embeddings.data), free(batch.side_embeddings.data);
  return batch.logits.data;
}

// The sequence is tokens 0, 1, 2 and so on. Slot 1 gets it as trees with wrong branches, and slot 2 as chunks beside
// them.
static void check_invariance(const Model *model, const float *table, const float *alone) {
  int64_t width = padded(model), bytes = 4 * model->vocab;
  for (int tree_at = 0, chunk_at = 0; tree_at < CONTEXT;) {
    int32_t parents[40], path[40];
    int tokens[80] = {tree_at}, depths[40], nodes = 0, accepted = 0;
    for (int tries = below(30); tries > 0; tries--) {
      int is_right = below(3) == 0,
          parent = is_right ? (accepted ? path[accepted - 1] - tree_at - 1 : -1) : below(nodes + 1) - 1;
      int depth = parent < 0 ? 1 : depths[parent] + 1;
      if (tree_at + depth >= CONTEXT) continue;
      parents[nodes] = parent, depths[nodes] = depth, tokens[++nodes] = is_right ? tree_at + depth : CONTEXT;
      if (is_right) path[accepted++] = tree_at + nodes;
    }
    int chunk = 1 + below(37), wanted;
    if (chunk_at + chunk > CONTEXT) chunk_at = below(chunk_at < CONTEXT - chunk ? chunk_at + 1 : CONTEXT - chunk + 1);
    if (chunk_at < absorbed[2] && ((const Layer *)model->layers.data)->mixer) chunk_at = 0;
    for (int i = 0; i < chunk; i++) tokens[1 + nodes + i] = chunk_at + i;
    Segment both[] = {segment(1, tree_at, 1 + nodes, 1 + nodes, tree_at + 1),
                      segment(2, chunk_at, chunk, wanted = below(chunk + 1), chunk_at + chunk - below(20))};
    both[0].parents = (Buffer){parents, 4 * nodes};
    float *logits = run(model, table, both, 2, tokens, 1 + below(5));
    for (int i = 0; i <= accepted; i++)
      EXPECT(!memcmp(logits + (i ? path[i - 1] - tree_at : 0) * width, alone + (tree_at + i) * width, bytes));
    for (int i = 0; i < wanted; i++)
      EXPECT(!memcmp(logits + (1 + nodes + i) * width, alone + (chunk_at + chunk - wanted + i) * width, bytes));
    free(logits);
    Segment kept = segment(1, tree_at + 1, 0, 0, 0);
    EXPECT(!accepted || !ss_keep(model, &kept, &(Buffer){path, 4 * accepted}));
    tree_at += 1 + accepted, chunk_at += chunk;
  }
}

// Every size in the arguments is changed in turn. The call must then be refused, or else stay within its buffers.
static void check_refusals(Model *model, const float *table) {
  int32_t parents[] = {-1, 0, -1}, path[] = {31, 33}, pages[] = {3, 5};
  Segment one = {30, 4, 2, 0, 30, 31, {parents, sizeof parents}, {pages, sizeof pages}};
  Buffer entries = {path, sizeof path};
  Batch batch = {{&one, sizeof one},
                 {(void *)table, 16 * model->hidden},
                 {(void *)table, 16 * model->side.outputs},
                 .logits = allocate(8 * padded(model)),
                 .final_states = allocate(8 * model->hidden)};
  Layer *first = model->layers.data, *last = first + LAYERS - 1;
#define FORWARD ss_forward(model, &batch, instruction_set, 2)
#define OF_MATRIX(m) &(m).inputs, &(m).outputs, &(m).packed.bytes
  // clang-format off
  int64_t *sizes[] = {
      &model->hidden, &model->vocab, &model->side_size, &model->positions, &model->pages, &model->layers.bytes,
      &model->norm.bytes, &model->side_norm.bytes, &model->signs.bytes, &model->tap.bytes, &model->side.outputs,
      &one.tokens, &one.logit_rows, &one.parents.bytes, &one.pages.bytes,
      &batch.segments.bytes, &batch.embeddings.bytes, &batch.side_embeddings.bytes, &batch.first_inputs.bytes,
      &batch.logits.bytes, &batch.final_states.bytes,
      &last->heads, &last->kv_heads, &last->head_size, &last->value_size, &last->rotated, &last->is_gated,
      &last->borrows_kv, &last->rope.bytes, &last->kv.bytes, &last->tap.bytes,
      &last->attention_norm.bytes, &last->mlp_norm.bytes, &last->query_norm.bytes, &last->key_norm.bytes,
      &last->value_norm.bytes, &last->attention_post_norm.bytes, &last->mlp_post_norm.bytes,
      &last->side_post_norm.bytes, &last->side_gate.outputs, &last->side_down.outputs, &first->rates.outputs,
      OF_MATRIX(model->head), OF_MATRIX(last->qkv), OF_MATRIX(last->output), OF_MATRIX(last->gate_up),
      OF_MATRIX(last->down),
      // The rest are read only by a recurrent layer.
      &model->slots, &first->heads, &first->value_size, &first->conv_width, &first->conv.bytes,
      &first->conv_bias.bytes, &first->decay.bytes, &first->step_bias.bytes, &first->states.bytes};
  // clang-format on
  EXPECT(!FORWARD);
  for (int i = 0; i < LENGTH(sizes) && (first->mixer || sizes[i] != &model->slots); i++) {
    int64_t right = *sizes[i], wrong[] = {right - 1, right + 1, -1, INT64_MAX, INT64_MIN};
    for (int j = 0; j < LENGTH(wrong); j++) {
      *sizes[i] = wrong[j];
      if (!FORWARD) fprintf(stderr, "size %d may be %lld\n", i, (long long)wrong[j]), exit(1);
    }
    *sizes[i] = right;
  }
#define REFUSED(place, value, call)  \
  do {                               \
    __typeof__(place) right = place; \
    place = value;                   \
    EXPECT(call);                    \
    place = right;                   \
  } while (0)
  REFUSED(one.start, -1, FORWARD);
  REFUSED(one.start, 61, FORWARD);
  REFUSED(one.start, INT64_MAX, FORWARD);
  REFUSED(pages[1], SLOTS * SLOT_PAGES, FORWARD);
  REFUSED(pages[0], -1, FORWARD);
  REFUSED(parents[1], 1, FORWARD);
  REFUSED(parents[0], -2, FORWARD);
  REFUSED(one.start, 73, FORWARD);
  REFUSED(last->mixer, DELTA_RULE + 1, FORWARD);
  REFUSED(model->activation, SIGMOID, FORWARD);
  REFUSED(model->is_head, 2, FORWARD);
  if (first->mixer) {
    REFUSED(one.slot, SLOTS, FORWARD);
    REFUSED(one.absorbed, -1, FORWARD);
    REFUSED(one.absorbed, 31, FORWARD);
    REFUSED(one.settled, 29, FORWARD);
    REFUSED(one.settled, 32, FORWARD);
    REFUSED(one.absorbed, 31, ss_keep(model, &one, &entries));
    REFUSED(one.slot, -1, ss_keep(model, &one, &entries));
  }
  REFUSED(model->head.type, INT4 + 1, FORWARD);
  REFUSED(model->head.one_stream, 2, FORWARD);
  last->down.observed = allocate(4 * 4 * last->down.inputs);
  EXPECT(!FORWARD);
  REFUSED(last->down.observed.bytes, 3 * 4 * last->down.inputs, FORWARD);
  last->down.observed.bytes = 0;
  REFUSED(model->head.observed, model->norm, FORWARD);
  REFUSED(model->norm.data, NULL, FORWARD);
  REFUSED(last->window, -1, FORWARD);
  REFUSED(instruction_set, "another", FORWARD);
  EXPECT(ss_forward(model, &batch, instruction_set, 0));
  EXPECT(!ss_keep(model, &one, &entries));
  REFUSED(path[1], 64, ss_keep(model, &one, &entries));
  REFUSED(path[1], 31, ss_keep(model, &one, &entries));
  REFUSED(path[0], 29, ss_keep(model, &one, &entries));
  REFUSED(one.start, -1, ss_keep(model, &one, &entries));
}

// A head's first layer is given its input, its entry 0 is never read, and its `fc` is a product by itself.
static void check_as_head(Model *model, const float *table) {
  Layer *first = model->layers.data;
  if (first->mixer || model->side_size) return;
  for (int i = 0; i < LAYERS; i++) memset(first[i].kv.data, 0xff, first[i].kv.bytes);
  model->is_head = 1, first->attention_norm.bytes = 0;
  Segment one = segment(0, 1, 3, 1, 0);
  Buffer rows = {(void *)table, 12 * model->hidden}, product = allocate(12 * padded(model));
  Batch batch = {{&one, sizeof one}, rows, .first_inputs = rows, .logits = allocate(4 * padded(model))};
  EXPECT(!FORWARD && *(float *)batch.logits.data == *(float *)batch.logits.data);
  REFUSED(one.start, 0, FORWARD);
  REFUSED(batch.first_inputs.bytes, 0, FORWARD);
#define MULTIPLY ss_multiply(model, &model->head, &rows, &product, instruction_set, 2)
  EXPECT(!MULTIPLY);
  REFUSED(rows.bytes, rows.bytes - 4, MULTIPLY);
  REFUSED(product.bytes, product.bytes - 4, MULTIPLY);
  REFUSED(model->signs.bytes, 0, MULTIPLY);
}

static void check_packing(void) {
  int8_t weight = 63, step = -15;
  Matrix single = {INT8, 1, 1, .one_stream = 0};
  single.packed = allocate(ss_packed_bytes(&single));
  Buffer none = {0}, two = floats(2, 1, 0);
  Stored stored = {{&weight, 1}, .scales = floats(1, 1, 0)};
#define PACK ss_pack(&single, &stored)
  EXPECT(!PACK);
  REFUSED(weight, 64, PACK);
  REFUSED(single.outputs, 2, PACK);
  REFUSED(single.packed.bytes, 64, PACK);
  REFUSED(stored.scales, none, PACK);
  REFUSED(stored.bias, two, PACK);
  REFUSED(stored.balance, two, PACK);
  REFUSED(stored.steps, stored.weights, PACK);
  single.type = INT4, single.packed = allocate(ss_packed_bytes(&single));
  stored.weights = integers(GROUP / 2, 128), stored.steps = (Buffer){&step, 1};
  EXPECT(!PACK);
  REFUSED(step, -16, PACK);
  REFUSED(step, 16, PACK);
  REFUSED(stored.steps, none, PACK);
  REFUSED(stored.weights.bytes, 1, PACK);
}

int main(int count, char **arguments) {
  for (int i = 0; count == 1 && ss_instruction_set(i); i++) puts(ss_instruction_set(i));
  instruction_set = arguments[1];
  for (const Case *shape = CASES; count > 1 && shape < CASES + LENGTH(CASES); shape++) {
    Model model = build(shape);
    float *table = floats((CONTEXT + 1) * model.hidden, 0, 1).data,
          *alone = allocate(CONTEXT * padded(&model) * 4).data;
    for (int token = 0; token < CONTEXT; token++) {
      Segment one = segment(0, token, 1, 1, token + 1);
      float *logits = run(&model, table, &one, 1, &token, 1);
      memcpy(alone + token * padded(&model), logits, padded(&model) * 4);
      for (int i = 0; i < model.vocab; i++) printf("%.9g%c", logits[i], i + 1 < model.vocab ? ' ' : '\n');
      free(logits);
    }
    check_invariance(&model, table, alone);
    check_refusals(&model, table);
    check_as_head(&model, table);
    check_packing();
    while (owned_count) free(owned[--owned_count]);
  }
  return 0;
}
