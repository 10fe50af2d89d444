// One pass of a decoder. The tokens of all its segments are the rows of each product, so every weight is read once.
// Only a mixer reads other rows, and each sum has a fixed order, so a token's logits do not depend on the others.
#include "pass.h"

static const float *gain_of(Buffer norm) { return norm.bytes ? norm.data : NULL; }
static int64_t side_width(const Model *model) { return model->side.outputs; }

static void from_residual(Pass *pass, const Matrix *matrix, Buffer norm, float *out) {
  run_linear((Linear){pass, matrix, {pass->residual, .gain = gain_of(norm)}, stride(pass->model->hidden), .out = out});
}

// The last product of a branch. Most models add its result as it is, which the product itself can do.
static void to_residual(Linear linear, Buffer norm, double scale) {
  const Pass *pass = linear.pass;
  int64_t hidden = pass->model->hidden;
  linear.add = !norm.bytes && scale == 1, linear.out = linear.add ? pass->residual : pass->branch;
  run_linear(linear);
  for (int64_t at = 0; !linear.add && at < pass->count * stride(hidden); at += stride(hidden))
    pass->kernels->add_branch(pass->residual + at, pass->branch + at, gain_of(norm), hidden, pass->model->epsilon,
                              (float)scale);
}

static void move_row(float *rows, int64_t width, int64_t from, int64_t to) {
  memmove(rows + to * width, rows + from * width, width * sizeof(float));
}

// Once nothing more is to be stored, only the rows that want logits matter.
static void drop_unwanted_rows(Pass *pass, int64_t qkv_width) {
  int64_t kept = 0;
  for (int64_t row = 0; row < pass->count; row++) {
    const Segment *segment = pass->rows[row].segment;
    if (pass->rows[row].entry < segment->start + segment->tokens - segment->logit_rows) continue;
    if (kept < row) {
      move_row(pass->residual, stride(pass->model->hidden), row, kept);
      move_row(pass->side, side_width(pass->model), row, kept);
      move_row(pass->qkv, stride(qkv_width), row, kept);
    }
    pass->rows[kept++] = pass->rows[row];
  }
  pass->count = kept;
}

static void keep_for_head(const Pass *pass, Buffer tap) {
  int64_t hidden = pass->model->hidden;
  for (int64_t row = 0; tap.bytes && row < pass->count; row++)
    memcpy((float *)tap.data + place_of(pass->rows[row].segment, pass->rows[row].entry) * hidden,
           pass->residual + row * stride(hidden), hidden * sizeof(float));
}

static void run_mixer(Pass *pass, const Batch *batch, bool is_last_to_store) {
  const Layer *layer = pass->layer;
  if (layer->attention_norm.bytes)
    from_residual(pass, &layer->qkv, layer->attention_norm, pass->qkv);
  else
    run_linear((Linear){pass, &layer->qkv, {.x = batch->first_inputs.data}, layer->qkv.inputs, .out = pass->qkv});
  if (layer->rates.outputs) from_residual(pass, &layer->rates, layer->attention_norm, pass->inner);
  layer->mixer == ATTENTION ? store_keys(pass) : recur_rows(pass);
  if (layer->mixer == ATTENTION && is_last_to_store) drop_unwanted_rows(pass, layer->qkv.outputs);
  if (!pass->count) return;
  if (layer->mixer == ATTENTION) attend_rows(pass);
  Linear output = {pass, &layer->output, {.x = pass->mixed}, .x_stride = stride(layer->output.inputs)};
  if (layer->is_gated) {
    output.in = (Operand){pass->qkv + layer->qkv.outputs - layer->output.inputs, NULL, pass->mixed, SIGMOID};
    output.up_stride = output.x_stride, output.x_stride = stride(layer->qkv.outputs);
  }
  to_residual(output, layer->attention_post_norm, 1);
}

static void run_mlp(Pass *pass, int64_t index) {
  const Model *model = pass->model;
  const Layer *layer = pass->layer;
  int64_t apart = stride(layer->gate_up.outputs);
  from_residual(pass, &layer->gate_up, layer->mlp_norm, pass->inner);
  Operand gated = {pass->inner, NULL, pass->inner + layer->down.inputs, (Activation)model->activation};
  to_residual((Linear){pass, &layer->down, gated, apart, .up_stride = apart}, layer->mlp_post_norm,
              model->side_size ? 1 : layer->residual_scale);
  if (!model->side_size) return;
  from_residual(pass, &layer->side_gate, (Buffer){0}, pass->inner);
  gated.up = pass->side + index * model->side_size;
  to_residual((Linear){pass, &layer->side_down, gated, stride(model->side_size), .up_stride = side_width(model)},
              layer->side_post_norm, layer->residual_scale);
}

// Gemma 4 divides this product by the root of the hidden size, which changes only the epsilon of the norm after it.
static void make_side_inputs(Pass *pass, const Batch *batch) {
  const Model *model = pass->model;
  memcpy(pass->side, batch->side_embeddings.data, batch->side_embeddings.bytes);
  from_residual(pass, &model->side, (Buffer){0}, pass->inner);
  for (int64_t row = 0, width = side_width(model); row < pass->count; row++)
    for (int64_t at = 0; at < width; at += model->side_size)
      pass->kernels->add_branch(pass->side + row * width + at, pass->inner + row * stride(width) + at,
                                model->side_norm.data, model->side_size, model->epsilon * (double)model->hidden,
                                0.70710678f);
}

static void run_layers(Pass *pass, const Batch *batch) {
  const Model *model = pass->model;
  const Layer *layers = model->layers.data;
  int64_t count = COUNT(model->layers, Layer), last_to_store = model->tap.bytes ? count : count - 1;
  while (0 < last_to_store && last_to_store < count && layers[last_to_store].borrows_kv &&
         !layers[last_to_store].tap.bytes)
    last_to_store--;
  if (model->side_size) make_side_inputs(pass, batch);
  for (int64_t i = 0; i < count; i++) {
    keep_for_head(pass, (pass->layer = layers + i)->tap);
    run_mixer(pass, batch, i >= last_to_store);
    if (!pass->count) return;
    run_mlp(pass, i);
  }
  keep_for_head(pass, model->tap);
  drop_unwanted_rows(pass, 0);
  if (!pass->count) return;
  for (int64_t row = 0, hidden = model->hidden; batch->final_states.bytes && row < pass->count; row++)
    memcpy((float *)batch->final_states.data + row * hidden, pass->residual + row * stride(hidden), 4 * hidden);
  from_residual(pass, &model->head, model->norm, batch->logits.data);
  if (model->logit_cap) pass->kernels->cap_logits(batch->logits.data, COUNT(batch->logits, float), model->logit_cap);
}

static int64_t position_of(const Segment *segment, int64_t entry) {
  int64_t depth = 0;
  for (; entry >= tree_start(segment); entry = parent_of(segment, entry)) depth++;
  return entry + depth;
}

static void lay_out_rows(Pass *pass, const Batch *batch) {
  int64_t row = 0, hidden = pass->model->hidden;
  for (int64_t i = 0; i < COUNT(batch->segments, Segment); i++) {
    const Segment *segment = (const Segment *)batch->segments.data + i;
    for (int64_t entry = segment->start; entry < segment->start + segment->tokens; entry++, row++) {
      pass->rows[row] = (Row){segment, entry, position_of(segment, entry)};
      float *x = memset(pass->residual + row * stride(hidden), 0, stride(hidden) * sizeof(float));
      memcpy(x, (const float *)batch->embeddings.data + row * hidden, hidden * sizeof(float));
    }
  }
}

const char *ss_forward(const Model *model, const Batch *batch, const char *instruction_set, int64_t threads) {
  const char *complaint = check_forward(model, batch);
  if (complaint) return complaint;
  const Segment *segments = batch->segments.data, *end = segments + COUNT(batch->segments, Segment);
  Pass pass = {model, .count = COUNT(batch->embeddings, float) / model->hidden};
  int64_t rows = pass.count, qkv = 0, mixed = 0, inner = side_width(model), widest = model->hidden, shared = 0;
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++) {
    const Layer *layer = (const Layer *)model->layers.data + i;
    qkv = max(qkv, layer->qkv.outputs), mixed = max(mixed, layer->output.inputs);
    inner = max(inner, max(layer->gate_up.outputs, layer->rates.outputs));
    widest = max(max(widest, layer->qkv.inputs), max(layer->down.inputs, max(mixed, model->side_size)));
    shared = max(shared, layer->heads / layer->kv_heads);
    for (const Segment *segment = segments; segment < end; segment++) {
      int64_t attention = MAX_QUERIES * (round_up(segment->start + segment->tokens, PAGE) + 2 * HEAD_ROOM);
      pass.room_floats = max(pass.room_floats, layer->mixer == ATTENTION ? attention : recurrence_room(layer, segment));
    }
  }
  if ((complaint = begin_pass(&pass, instruction_set, threads, widest))) return complaint;
  pass.rows = take(&pass, rows, sizeof(Row));
  pass.groups = take(&pass, rows * shared, sizeof(Group));
  pass.runs = take(&pass, end - segments, sizeof(Run));
  pass.residual = take(&pass, rows * stride(model->hidden), sizeof(float));
  pass.branch = take(&pass, rows * stride(model->hidden), sizeof(float));
  pass.side = take(&pass, rows * side_width(model), sizeof(float));
  pass.qkv = take(&pass, rows * stride(qkv), sizeof(float));
  pass.mixed = take(&pass, rows * stride(mixed), sizeof(float));
  pass.inner = take(&pass, rows * stride(inner), sizeof(float));
  pass.room = take(&pass, pass.team.workers * pass.room_floats, sizeof(float));
  if (!pass.failed) {
    lay_out_rows(&pass, batch);
    run_layers(&pass, batch);
  }
  return end_pass(&pass);
}
