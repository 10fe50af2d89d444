// Drives the kernels without Python, so that they can run under an emulator or a sanitizer.
//
// `driver INSTRUCTION_SET` builds small random models, checks that a token's logits are the same bits however it is
// reached, checks that bad sizes are refused, and prints the logits. Each buffer is a malloc of its exact size.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum { CONTEXT = 75, SLOTS = 3, SLOT_PAGES = 4, LAYERS = 2 };

typedef struct {
  Type type;
  int hidden, inner, heads, kv_heads, head_size, vocab, window, head_norms;
  int weight_range;  // With 63, AVX2's 16-bit sums could overflow in every block. With 32, in none. For int4, of steps.
} Case;

static const Case CASES[] = {
    {INT8, 128, 256, 2, 2, 64, 70, 0, 0, 32},  {INT8, 72, 50, 6, 2, 16, 33, 9, 1, 63},
    {INT8, 33, 100, 3, 1, 48, 5, 40, 0, 42},   {FLOAT32, 40, 24, 2, 1, 32, 17, 0, 1, 0},
    {BFLOAT16, 24, 33, 9, 1, 16, 40, 5, 0, 0}, {FLOAT16, 16, 16, 1, 1, 128, 8, 0, 0, 0},
    {INT4, 128, 256, 2, 2, 64, 70, 0, 0, 15},  {INT4, 72, 33, 6, 2, 48, 33, 9, 1, 15},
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

static Model build(const Case *c) {
  Model model = {c->hidden,    c->inner, c->heads, c->kv_heads,
                 c->head_size, c->vocab, 1e-5,     .layers = allocate(LAYERS * sizeof(Layer))};
  for (Layer *layer = model.layers.data; layer < (Layer *)model.layers.data + LAYERS; layer++) {
    layer->qkv = matrix(c, c->hidden, (c->heads + 2 * c->kv_heads) * c->head_size);
    layer->output = matrix(c, c->heads * c->head_size, c->hidden);
    layer->gate_up = matrix(c, c->hidden, 2 * c->inner);
    layer->down = matrix(c, c->inner, c->hidden);
    layer->attention_norm = floats(c->hidden, 1, 0.2f);
    layer->mlp_norm = floats(c->hidden, 1, 0.2f);
    layer->query_norm = floats(c->head_norms * c->head_size, 1, 0.2f);
    layer->key_norm = floats(c->head_norms * c->head_size, 1, 0.2f);
    layer->kv = allocate(SLOTS * SLOT_PAGES * c->kv_heads * 2 * PAGE * c->head_size * 2);
    memset(layer->kv.data, 0xff, layer->kv.bytes);  // These are NaNs, so reading an unwritten entry shows.
    layer->window = c->window;
  }
  model.head = matrix(c, c->hidden, c->vocab);
  model.norm = floats(c->hidden, 1, 0.2f);
  model.rope = floats(CONTEXT * c->head_size, 0, 1);
  model.signs = floats(ROTATION, 1, 0);
  for (int i = 0; i < ROTATION; i++) ((float *)model.signs.data)[i] *= (float)(2 * below(2) - 1);
  return model;
}

static int32_t PAGES[SLOTS][SLOT_PAGES] = {{7, 2, 11, 0}, {1, 9, 4, 6}, {10, 3, 8, 5}};

static Segment segment(int slot, int start, int tokens, int logit_rows) {
  return (Segment){start, tokens, logit_rows, .pages = {PAGES[slot], sizeof PAGES[slot]}};
}

static int64_t padded(const Model *model) { return (model->vocab + PANEL - 1) / PANEL * PANEL; }

// `tokens` are rows of `table`. The caller frees the logits.
static float *run(const Model *model, const float *table, Segment *segments, int count, const int *tokens,
                  int threads) {
  int64_t rows = 0, wanted = 0, width = 4 * model->hidden;
  for (int i = 0; i < count; i++) rows += segments[i].tokens, wanted += segments[i].logit_rows;
  Buffer described = {segments, count * sizeof *segments}, embeddings = {malloc(rows * width), rows * width};
  Buffer logits = {malloc(wanted * padded(model) * 4), wanted * padded(model) * 4};
  for (int64_t i = 0; i < rows; i++)
    memcpy((char *)embeddings.data + i * width, table + tokens[i] * model->hidden, width);
  const char *complaint = ss_forward(model, &described, &embeddings, &logits, instruction_set, threads);
  if (complaint) fprintf(stderr, "%s\n", complaint), exit(1);
  free(embeddings.data);
  return logits.data;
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
    for (int i = 0; i < chunk; i++) tokens[1 + nodes + i] = chunk_at + i;
    Segment both[] = {segment(1, tree_at, 1 + nodes, 1 + nodes),
                      segment(2, chunk_at, chunk, wanted = below(chunk + 1))};
    both[0].parents = (Buffer){parents, 4 * nodes};
    float *logits = run(model, table, both, 2, tokens, 1 + below(5));
    for (int i = 0; i <= accepted; i++)
      EXPECT(!memcmp(logits + (i ? path[i - 1] - tree_at : 0) * width, alone + (tree_at + i) * width, bytes));
    for (int i = 0; i < wanted; i++)
      EXPECT(!memcmp(logits + (1 + nodes + i) * width, alone + (chunk_at + chunk - wanted + i) * width, bytes));
    free(logits);
    Segment kept = segment(1, tree_at + 1, 0, 0);
    EXPECT(!accepted || !ss_keep(model, &kept, &(Buffer){path, 4 * accepted}));
    tree_at += 1 + accepted, chunk_at += chunk;
  }
}

// Every size in the arguments is changed in turn. The call must then be refused, or else stay within its buffers.
static void check_refusals(Model *model, const float *table) {
  int32_t parents[] = {-1, 0, -1}, path[] = {31, 33}, pages[] = {3, 5};
  Segment one = {30, 4, 2, {parents, sizeof parents}, {pages, sizeof pages}};
  Buffer segments = {&one, sizeof one}, embeddings = {(void *)table, 16 * model->hidden}, entries = {path, sizeof path};
  Buffer logits = allocate(8 * padded(model));
  Layer *last = (Layer *)model->layers.data + LAYERS - 1;
#define FORWARD ss_forward(model, &segments, &embeddings, &logits, instruction_set, 2)
#define OF_MATRIX(m) &(m).inputs, &(m).outputs, &(m).packed.bytes
  int64_t *sizes[] = {&model->hidden,
                      &model->inner,
                      &model->heads,
                      &model->kv_heads,
                      &model->head_size,
                      &model->vocab,
                      &model->layers.bytes,
                      &model->norm.bytes,
                      &model->rope.bytes,
                      &model->signs.bytes,
                      &one.tokens,
                      &one.logit_rows,
                      &one.parents.bytes,
                      &one.pages.bytes,
                      &segments.bytes,
                      &embeddings.bytes,
                      &logits.bytes,
                      &last->attention_norm.bytes,
                      &last->mlp_norm.bytes,
                      &last->query_norm.bytes,
                      &last->key_norm.bytes,
                      &last->kv.bytes,
                      OF_MATRIX(model->head),
                      OF_MATRIX(last->qkv),
                      OF_MATRIX(last->output),
                      OF_MATRIX(last->gate_up),
                      OF_MATRIX(last->down)};
  EXPECT(!FORWARD);
  for (int i = 0; i < LENGTH(sizes); i++) {
    int64_t right = *sizes[i], wrong[] = {right - 1, right + 1, -1, INT64_MAX, INT64_MIN};
    for (int j = 0; j < LENGTH(wrong); j++) {
      *sizes[i] = wrong[j];
      EXPECT(FORWARD);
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
  REFUSED(model->rope.bytes, 32 * 4 * model->head_size, FORWARD);
  REFUSED(model->head.type, INT4 + 1, FORWARD);
  REFUSED(model->head.one_stream, 2, FORWARD);
  last->down.observed = allocate(4 * 4 * model->inner);
  EXPECT(!FORWARD);
  REFUSED(last->down.observed.bytes, 3 * 4 * model->inner, FORWARD);
  REFUSED(model->head.observed, model->norm, FORWARD);
  REFUSED(model->norm.data, NULL, FORWARD);
  REFUSED(last->window, -1, FORWARD);
  REFUSED(instruction_set, "another", FORWARD);
  EXPECT(ss_forward(model, &segments, &embeddings, &logits, instruction_set, 0));
  EXPECT(!ss_keep(model, &one, &entries));
  REFUSED(path[1], 64, ss_keep(model, &one, &entries));
  REFUSED(path[1], 31, ss_keep(model, &one, &entries));
  REFUSED(path[0], 29, ss_keep(model, &one, &entries));
  REFUSED(one.start, -1, ss_keep(model, &one, &entries));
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
      Segment one = segment(0, token, 1, 1);
      float *logits = run(&model, table, &one, 1, &token, 1);
      memcpy(alone + token * padded(&model), logits, padded(&model) * 4);
      for (int i = 0; i < model.vocab; i++) printf("%.9g%c", logits[i], i + 1 < model.vocab ? ' ' : '\n');
      free(logits);
    }
    check_invariance(&model, table, alone);
    check_refusals(&model, table);
    check_packing();
    while (owned_count) free(owned[--owned_count]);
  }
  return 0;
}
