// Makes a row of activations ready for a product: a norm or a gate, and for int8 a rotation and rounding.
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

// One step of the Hadamard transform, between lanes that are `d` apart.
#define SWAP(x, d)                                                                                                    \
  __builtin_shufflevector(x, x, 0 ^ d, 1 ^ d, 2 ^ d, 3 ^ d, 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d, 8 ^ d, 9 ^ d, 10 ^ d, 11 ^ d, \
                          12 ^ d, 13 ^ d, 14 ^ d, 15 ^ d)
#define BUTTERFLY(x, d) multiply_add(x, (LANE & d) != 0 ? (Floats) - 1 : (Floats)1, SWAP(x, d))

// Multiplies each `block` of values by the signs, and then by a Hadamard matrix. That spreads a few huge channels,
// which would otherwise set the row's scale and round the rest to nothing. The weights have the inverse built in.
static void rotate(float *values, int64_t width, int64_t block, const float *signs) {
  float repeated[LANES];
  for (int i = 0; i < LANES; i++) repeated[i] = signs[i & (block - 1)];
  for (int64_t i = 0; i < width; i += LANES) {
    Floats x = load(values + i) * load(block < LANES ? repeated : signs + (i & (block - 1)));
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

static void quantize(Input *input, int64_t width, int64_t block) {
  // Magnitudes are compared as integers, where a NaN is the largest. So it reaches the scale, and then the logits.
  Ints peaks = BITS_AS(Ints, (Floats)1e-20f), total = 0;
  for (int64_t i = 0; i < width; i += LANES)
    peaks = __builtin_elementwise_max(peaks, BITS_AS(Ints, load(input->values + i)) & INT32_MAX);
  float peak = BITS_AS(float, __builtin_reduce_max(peaks)), step = INT8_MAX / peak;
  for (int64_t i = 0; i < width; i += LANES) {
    Bytes bytes = CONVERT(BITS_AS(Ints, load(input->values + i) * step + ROUNDER), Bytes);
    Ints whole = CONVERT(bytes, Ints);
    int32_t __attribute__((ext_vector_type(4))) four = whole.lo.lo + whole.lo.hi + whole.hi.lo + whole.hi.hi;
    Block *out = input->blocks + i / LANES;
    *(Bytes *)out->quads = bytes;
    out->offsets[0] = (uint16_t)(-WEIGHT_OFFSET * (four.x + four.y));
    out->offsets[1] = (uint16_t)(-WEIGHT_OFFSET * (four.z + four.w));
    total += whole;
  }
  input->offset = -WEIGHT_OFFSET * __builtin_reduce_add(total);
  input->scale = peak / INT8_MAX / __builtin_sqrtf((float)block);
}

static void prepare(const Model *model, const Matrix *matrix, const float *x, const float *gain, const float *up,
                    Input *input) {
  int64_t width = matrix->inputs, block = min(width & -width, ROTATION);
  if (gain) normalize(x, gain, width, model->epsilon, input->values);
  for (int64_t i = 0; !gain && i < width; i += LANES) {
    Floats value = load_first(x + i, width - i);
    store(input->values + i, up ? value / (1 + exponential(-value)) * load_first(up + i, width - i) : value);
  }
  if (matrix->type != INT8) {
    for (int64_t i = 0; i < width; i += LANES) store(input->banded + i * input->band, load(input->values + i));
    return;
  }
  rotate(input->values, width, block, model->signs.data);
  quantize(input, width, block);
}
