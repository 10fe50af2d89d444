// What is done to a row between two products: norms and gates, and for integers a rotation and rounding.
#pragma once

static void normalize(const float *x, const float *gain, int64_t width, double epsilon, float *out) {
  Floats squares = 0;
  for (int64_t i = 0; i < width; i += LANES) {
    Floats value = load_first(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  float scale = 1 / __builtin_sqrtf(sum_of(squares) / (float)width + (float)epsilon);
  for (int64_t i = 0; i < width; i += LANES)
    store(out + i, load_first(x + i, width - i) * scale * load_first(gain + i, width - i));
}

// All three are a factor times a sigmoid, since 1 + tanh(y) is twice the sigmoid of 2y.
INLINE Floats activate(Activation activation, Floats x) {
  Floats inner = activation == GELU_TANH ? 1.5957691216f * (x + 0.044715f * x * x * x) : x;
  return (activation == SIGMOID ? (Floats)1 : x) / (1 + exponential(-inner));
}

static void add_branch(float *x, float *branch, const float *gain, int64_t width, double epsilon, float scale) {
  if (gain) normalize(branch, gain, width, epsilon, branch);
  for (int64_t i = 0; i < width; i += LANES) store(x + i, (load(x + i) + load(branch + i)) * scale);
}

static void cap_logits(float *logits, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += LANES)
    store(logits + i, (2 * activate(SIGMOID, load(logits + i) * (2 / cap)) - 1) * cap);
}

// One step of the Hadamard transform, between lanes that are `d` apart.
#define SWAP(x, d)                                                                                                    \
  __builtin_shufflevector(x, x, 0 ^ d, 1 ^ d, 2 ^ d, 3 ^ d, 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d, 8 ^ d, 9 ^ d, 10 ^ d, 11 ^ d, \
                          12 ^ d, 13 ^ d, 14 ^ d, 15 ^ d)
#define BUTTERFLY(x, d) multiply_add(x, (LANE & d) != 0 ? (Floats) - 1 : (Floats)1, SWAP(x, d))

// Multiplies each `block` of values by the balance and the signs, and then by a Hadamard matrix. That spreads a few
// huge channels, which would otherwise set the row's scale and round the rest to nothing. The weights have the inverse.
static void rotate(float *values, int64_t width, int64_t block, const float *balance, const float *signs) {
  float repeated[LANES];
  for (int i = 0; i < LANES; i++) repeated[i] = signs[i & (block - 1)];
  for (int64_t i = 0; i < width; i += LANES) {
    Floats x = load(values + i) * load(balance + i) * load(block < LANES ? repeated : signs + (i & (block - 1)));
    if (block > 1) x = BUTTERFLY(x, 1);
    if (block > 2) x = BUTTERFLY(x, 2);
    if (block > 4) x = BUTTERFLY(x, 4);
    if (block > 8) x = BUTTERFLY(x, 8);
    store(values + i, x);
  }
  for (int64_t apart = LANES; apart < block; apart *= 2)
    for (int64_t start = 0; start < width; start += 2 * apart)
      for (int64_t i = start; i < start + apart; i += LANES) {
        Floats a = load(values + i), b = load(values + i + apart);
        store(values + i, a + b);
        store(values + i + apart, a - b);
      }
}

static void quantize(Input *input, int64_t width, int64_t block, bool int4) {
  // Magnitudes are compared as integers, where a NaN is the largest. So it reaches the scale, and then the logits.
  Ints peaks = BITS_AS(Ints, (Floats)1e-20f), total = 0;
  for (int64_t i = 0; i < width; i += LANES)
    peaks = __builtin_elementwise_max(peaks, BITS_AS(Ints, load(input->values + i)) & INT32_MAX);
  float peak = BITS_AS(float, __builtin_reduce_max(peaks)), step = INT8_MAX / peak;
  int32_t __attribute__((ext_vector_type(4))) four = 0, offset = int4 ? -LEVEL_OFFSET : -WEIGHT_OFFSET;
  Block *out = input->blocks;
  for (int64_t i = 0; i < round_up(width, int4 ? GROUP : LANES); i += LANES, out += input->band) {
    Bytes bytes = i < width ? CONVERT(BITS_AS(Ints, load(input->values + i) * step + ROUNDER), Bytes) : (Bytes)0;
    Ints whole = CONVERT(bytes, Ints);
    *(Bytes *)out->quads = bytes;
    total += whole;
    if (!SHORT_SUMS) continue;
    if (!int4 || i % GROUP == 0) four = 0;
    four += offset * (whole.lo.lo + whole.lo.hi + whole.hi.lo + whole.hi.hi);
    out->offsets[0] = (uint16_t)(four.x + four.y);
    out->offsets[1] = (uint16_t)(four.z + four.w);
  }
  input->offset = -(int4 ? (int)INT4_OFFSET : WEIGHT_OFFSET) * __builtin_reduce_add(total);
  input->scale = peak / INT8_MAX / __builtin_sqrtf((float)block);
}

static void prepare(const Model *model, const Matrix *matrix, Operand operand, Input *input, float *observed) {
  const float *x = operand.x, *gain = operand.gain, *up = operand.up;
  int64_t width = matrix->inputs, block = min(width & -width, ROTATION);
  const float *balance = parts_of(matrix).balance;
  for (int64_t i = 0; is_integer(matrix->type) && i < width; i += LANES) __builtin_prefetch(balance + i);
  if (gain) normalize(x, gain, width, model->epsilon, input->values);
  for (int64_t i = 0; !gain && i < width; i += LANES) {
    Floats value = load_first(x + i, width - i);
    store(input->values + i, up ? activate(operand.activation, value) * load_first(up + i, width - i) : value);
  }
  if (observed) memcpy(observed, input->values, width * sizeof(float));
  if (!is_integer(matrix->type)) {
    for (int64_t i = 0; i < width; i += LANES) store(input->banded + i * input->band, load(input->values + i));
    return;
  }
  rotate(input->values, width, block, balance, model->signs.data);
  quantize(input, width, block, matrix->type == INT4);
}
