// The recurrent mixers: LFM2's gated short convolution, and Qwen3.5's gated delta rule.
//
// A state cannot be taken back, so it absorbs only the settled entries. Each later one is computed on a copy of its
// parent's state, and its inputs are kept as a note. The next pass absorbs those that were accepted from their notes.
// An entry so goes through the same steps on every path, and gives the bits of plain decoding.
#pragma once

// The rows of `qkv` that an entry's convolution reads, from the oldest on.
typedef struct {
  const float *rows[MAX_CONV_WIDTH];
} Window;

INLINE Window window_of(const Layer *layer, const Run *run, int64_t entry) {
  Window window;
  for (int64_t i = layer->conv_width - 1; i >= 0; i--, entry = parent_of(run->segment, entry))
    window.rows[i] = run_from(layer, run, entry).qkv;
  return window;
}

INLINE Floats convolve(const Layer *layer, const Window *window, int64_t channel) {
  int64_t channels = COUNT(layer->conv, float) / layer->conv_width;
  Floats sum = layer->conv_bias.bytes ? load((const float *)layer->conv_bias.data + channel) : (Floats)0;
  for (int64_t i = 0; i < layer->conv_width; i++) {
    Floats x = load(window->rows[i] + channel);
    if (layer->mixer == CONVOLUTION) x *= load(window->rows[i] + 2 * channels + channel);
    sum = multiply_add(x, load((const float *)layer->conv.data + i * channels + channel), sum);
  }
  return sum;
}

static void short_convolution(const Layer *layer, const Run *run, int64_t head) {
  for (int64_t entry = run->segment->start; entry < run->segment->start + run->segment->tokens; entry++) {
    Window window = window_of(layer, run, entry);
    Run own = run_from(layer, run, entry);
    for (int64_t i = head * layer->value_size; i < (head + 1) * layer->value_size; i += LANES)
      store(own.out + i, convolve(layer, &window, i) * load(own.qkv + layer->output.inputs + i));
  }
}

// log(1 + e^x). The system's logarithm would differ between machines, so it is 2 atanh(u / (2 + u)) as a series.
INLINE Floats softplus(Floats x) {
  Floats u = exponential(at_most(x, 0) - at_least(x, 0)), z = u / (2 + u), series = 0;
  UNROLLED_FOR (int odd = 13; odd > 0; odd -= 2) series = series * (z * z) + 1.0f / (float)odd;
  return at_least(x, 0) + 2 * z * series;
}

// Writes `size` channels after the convolution and its activation. With a `length`, they are scaled to that.
static void convolve_head(const Layer *layer, const Window *window, int64_t first, int64_t size, float length,
                          float *out) {
  Floats squares = 0;
  for (int64_t i = 0; i < size; i += LANES) {
    Floats x = activate(SILU, convolve(layer, window, first + i));
    squares = multiply_add(x, x, squares);
    store(out + i, x);
  }
  float scale = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int64_t i = 0; length && i < size; i += LANES) store(out + i, load(out + i) * scale);
}

static void prepare_entry(const Layer *layer, const Run *run, int64_t entry, int64_t head, float *out) {
  int64_t size = layer->head_size, keys = layer->kv_heads * size, own = head / (layer->heads / layer->kv_heads) * size;
  Window window = window_of(layer, run, entry);
  convolve_head(layer, &window, own, size, (float)layer->query_scale, out);
  convolve_head(layer, &window, keys + own, size, 1, out + size);
  convolve_head(layer, &window, 2 * keys + head * layer->value_size, layer->value_size, 0, out + 2 * size);
  const float *rates = run_from(layer, run, entry).rates + head;
  Floats step = softplus(rates[layer->heads] + ((const float *)layer->step_bias.data)[head]);
  out += 2 * size + layer->value_size;
  out[0] = exponential(-((const float *)layer->decay.data)[head] * step).x;
  out[1] = activate(SIGMOID, rates[0]).x;
}

// One entry's step, for LANES columns of a head's matrix. The states may be the same. Four sums hide their latency.
INLINE Floats delta_step(const float *from, float *to, const float *query, int64_t size, Floats value, float decay,
                         float strength) {
  const float *key = query + size;
  Floats recalled[4] = {0}, read[4] = {0};
  for (int64_t i = 0; i < size; i += 4)
    UNROLLED_FOR (int j = 0; j < 4; j++)
      recalled[j] = multiply_add(load(from + (i + j) * LANES), key[i + j], recalled[j]);
  Floats delta = (value - ((recalled[0] + recalled[1]) + (recalled[2] + recalled[3])) * decay) * strength;
  for (int64_t i = 0; i < size; i += 4)
    UNROLLED_FOR (int j = 0; j < 4; j++) {
      Floats row = multiply_add(delta, key[i + j], load(from + (i + j) * LANES) * decay);
      store(to + (i + j) * LANES, row);
      read[j] = multiply_add(row, query[i + j], read[j]);
    }
  return (read[0] + read[1]) + (read[2] + read[3]);
}

// A matrix's columns do not affect one another. It is stored in strips of LANES, and each strip goes through all the
// entries while it is in the nearest cache.
static void delta_rule(const Model *model, const Layer *layer, const Run *run, int64_t head, float *room) {
  const Segment *segment = run->segment;
  const int64_t size = layer->head_size, width = layer->value_size, each = prepared_floats(layer), strip = size * LANES;
  const int64_t first = segment->absorbed, settled = segment->settled, end = segment->start + segment->tokens;
  float *copies = room + (end - first) * each;
  for (int64_t entry = first; entry < end; entry++)
    prepare_entry(layer, run, entry, head, room + (entry - first) * each);
  for (int64_t column = 0; column < width; column += LANES) {
    float *state = state_of(layer, segment) + (head * width + column) * size;
    for (int64_t entry = first; entry < end; entry++) {
      int64_t parent = parent_of(segment, entry);
      const float *query = room + (entry - first) * each, *value = query + 2 * size;
      Floats read = delta_step(parent < settled ? state : copies + (parent - settled) * strip,
                               entry < settled ? state : copies + (entry - settled) * strip, query, size,
                               load(value + column), value[width], value[width + 1]);
      if (entry >= segment->start) store(run_from(layer, run, entry).out + head * width + column, read);
    }
  }
  for (int64_t entry = segment->start; entry < end; entry++) {
    Run own = run_from(layer, run, entry);
    const float *gate = own.qkv + layer->qkv.outputs - (layer->heads - head) * width;
    float *out = own.out + head * width;
    normalize(out, layer->value_norm.data, width, model->epsilon, out);
    for (int64_t i = 0; i < width; i += LANES) store(out + i, load(out + i) * activate(SILU, load(gate + i)));
  }
}

static void recur(const Model *model, const Layer *layer, const Run *run, int64_t head, float *room) {
  layer->mixer == CONVOLUTION ? short_convolution(layer, run, head) : delta_rule(model, layer, run, head, room);
}
