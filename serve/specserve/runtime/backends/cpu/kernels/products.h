// Matrix products, one panel of outputs at a time.
#pragma once

enum { PREFETCH_BYTES = 4096 };

INLINE void finish(const Packed *parts, int64_t column, Floats product, float *out, bool add) {
  Floats value = product + load(parts->bias + column);
  store(out + column, add ? load(out + column) + value : value);
}

// What is needed after a sweep would otherwise be waited for, with nothing else to do.
INLINE void prefetch_ending(const Packed *parts, int64_t panel, const float *out, int64_t rows) {
  if (!parts->steps) __builtin_prefetch(parts->wide + (panel + 1) * parts->blocks);
  for (int64_t column = panel * PANEL; column < (panel + 1) * PANEL; column += LANES) {
    __builtin_prefetch(parts->scales + column);
    __builtin_prefetch(parts->bias + column);
    for (int64_t row = 0; row < rows; row++) __builtin_prefetch(out + row * parts->panels * PANEL + column, 1);
  }
}

// Writes a panel as bytes, and turns the sweep to those.
INLINE void unpack_panel(const Packing packing, Sweep *restrict sweep, Line *restrict spare) {
  Line *to = spare;
  for (int64_t index = 0; index < sweep->blocks / blocks_in(packing); index++) {
    Slice slice = slice_at(packing, sweep, index);
    UNROLLED_FOR (int block = 0; block < blocks_in(packing); block++)
      UNROLLED_FOR (int plane = 0; plane < PLANES; plane++)
        *to++ = line_of(packing, sweep, &slice, block, plane / 2, plane % 2);
  }
  sweep->weights = (uint8_t *)spare, sweep->packing = BYTES;
  sweep->slice_bytes = PLANES * LINE, sweep->plane_bytes = LINE;
}

// The rows go in sweeps over the panel. Only the first sweep has to wait for memory, so each of them prefetches its
// share of the next panel. A single sweep prefetches just ahead of itself. It reads `slices` from `planes` at once.
INLINE Ahead ahead_of(const Packed *parts, const uint8_t *weights, int64_t slices, int planes, int64_t number,
                      int64_t sweeps, int64_t bytes) {
  int64_t streams = parts->one_stream ? 1 : planes, pace = divide_up(bytes, slices * sweeps);
  int64_t lead = sweeps == 1 ? PREFETCH_BYTES / streams : bytes * (sweeps + number) / sweeps;
  return (Ahead){(uintptr_t)weights + lead, pace, parts->one_stream ? pace / planes : parts->plane_bytes};
}

INLINE void plan_prefetching(Sweep *sweep, const Packed *parts, int64_t panel, int64_t number, int64_t sweeps) {
  const uint8_t *weights = parts->weights + panel * parts->panel_bytes;
  int64_t slices = parts->blocks / blocks_in(sweep->packing);
  int lines = sweep->packing == SEVEN_BITS ? PLANES - 1 : PLANES;
  sweep->ahead = ahead_of(parts, weights, slices, lines, number, sweeps, parts->panel_bytes);
  sweep->steps_ahead = (Ahead){(uintptr_t)sweep->steps + parts->steps_bytes, PANEL, 0};
  if (!parts->one_stream || sweep->packing != NIBBLES) return;
  // The steps lie in the same stream, so their prefetch is a ninth in it, and its lead must reach over them.
  sweep->ahead.apart = sweep->ahead.pace / (PLANES + 1);
  if (sweeps == 1) sweep->ahead.start += weights - (const uint8_t *)sweep->steps;
  sweep->steps_ahead = (Ahead){sweep->ahead.start + PLANES * sweep->ahead.apart, sweep->ahead.pace, 0};
}

static void integer_panel(const Packed *parts, int64_t panel, const Input *inputs, int64_t rows, float *out, bool add,
                          uint8_t *spare) {
  int64_t sweeps = divide_up(rows, inputs->band);
  Sweep sweep = {.weights = parts->weights + panel * parts->panel_bytes,
                 .wide = parts->steps ? NULL : parts->wide + panel * parts->blocks,
                 .steps = parts->steps ? parts->steps + panel * parts->steps_bytes : NULL,
                 .packing = parts->packing,
                 .blocks = parts->blocks,
                 .slice_bytes = parts->slice_bytes,
                 .plane_bytes = parts->plane_bytes};
  sweep.ahead.start = sweep.steps_ahead.start =
      (uintptr_t)sweep.weights;  // Unpacking leaves prefetching to the sweeps.
  if (sweeps > FUSED_SWEEPS && sweep.packing == SEVEN_BITS) unpack_panel(SEVEN_BITS, &sweep, (Line *)spare);
  if (sweeps > FUSED_SWEEPS && sweep.packing == NIBBLES && !SHORT_SUMS) unpack_panel(NIBBLES, &sweep, (Line *)spare);
  for (int64_t number = 0; number < sweeps; number++) {
    int64_t first = number * inputs->band, count = min(rows - first, inputs->band);
    int32_t sums[SWEEP_ROWS][PANEL] __attribute__((aligned(64)));
    sweep.inputs = inputs + first;
    plan_prefetching(&sweep, parts, panel, number, sweeps);
    prefetch_ending(parts, panel, out + first * parts->panels * PANEL, count);
    integer_sums(&sweep, (int)count, sums);
    for (int64_t row = 0; row < count; row++)
      for (int64_t half = 0; half < PANEL; half += LANES) {
        int64_t column = panel * PANEL + half;
        Floats sum = CONVERT(*(const Ints *)(sums[row] + half), Floats);
        Floats product = sum * inputs[first + row].scale * load(parts->scales + column);
        finish(parts, column, product, out + (first + row) * parts->panels * PANEL, add);
      }
  }
}

// The weights of the first or the second of two inputs, for half of a panel.
INLINE Floats load_weights(const Type type, const uint8_t *pair, const int second) {
  if (type != BFLOAT16) return load_as(type, pair + second * LANES * size_of(type));
  Bits both = *(const Bits *)pair;
  return BITS_AS(Floats, second ? both & 0xffff0000 : both << 16);
}

// FLOAT_HALVES of a panel's two halves, times the rows of one band.
typedef struct {
  const Packed *parts;
  const uint8_t *weights;
  const Input *inputs;
  int64_t column;
  Ahead ahead;
  float *out;
  bool add;
} FloatSweep;

// Each output is one sum over the inputs in their order, so its bits do not depend on the shape of the sweep.
INLINE void float_sweep(const int rows, const Type type, const FloatSweep *sweep) {
  const int64_t pair_bytes = 2 * LANES * size_of(type), half_bytes = sweep->parts->plane_bytes;
  const uint8_t *weights = sweep->weights;
  const float *x = sweep->inputs->banded;
  const int64_t slice_bytes = sweep->parts->slice_bytes, pace = sweep->ahead.pace, apart = sweep->ahead.apart;
  uintptr_t ahead = sweep->ahead.start;
  Floats sums[FLOAT_ROWS][FLOAT_HALVES] = {0};
  for (int64_t block = 0; block < sweep->parts->blocks; block++, x += (sweep->inputs->band - 1) * LANES) {
#pragma clang loop unroll(disable)
    for (int i = 0; i < LANES; i += 2, x += 2, weights += slice_bytes, ahead += pace)
      UNROLLED_FOR (int second = 0; second < 2; second++) {
        Floats values[FLOAT_HALVES];
        UNROLLED_FOR (int half = 0; half < FLOAT_HALVES; half++) {
          if (second * LINE < pair_bytes) __builtin_prefetch((const void *)(ahead + half * apart + second * LINE));
          values[half] = load_weights(type, weights + half * half_bytes, second);
        }
        UNROLLED_FOR (int row = 0; row < rows; row++)
          UNROLLED_FOR (int half = 0; half < FLOAT_HALVES; half++)
            sums[row][half] = multiply_add(values[half], x[row * LANES + second], sums[row][half]);
        // Otherwise the compiler starts on the next input too soon, and runs out of registers.
        __asm__ volatile("" ::: "memory");
      }
  }
  UNROLLED_FOR (int row = 0; row < rows; row++)
    UNROLLED_FOR (int half = 0; half < FLOAT_HALVES; half++) {
      float *out = sweep->out + row * sweep->parts->panels * PANEL;
      finish(sweep->parts, sweep->column + half * LANES, sums[row][half], out, sweep->add);
    }
}

INLINE void float_panel(const Type type, const Packed *parts, int64_t panel, const Input *inputs, int64_t rows,
                        float *out, bool add) {
  int64_t sweeps = divide_up(rows, inputs->band);
  for (int half = 0; half < 2; half += FLOAT_HALVES)
    for (int64_t number = 0; number < sweeps; number++) {
      int64_t first = number * inputs->band, count = min(rows - first, inputs->band);
      FloatSweep sweep = {.parts = parts,
                          .weights = parts->weights + panel * parts->panel_bytes + half * parts->plane_bytes,
                          .inputs = inputs + first,
                          .column = panel * PANEL + half * LANES,
                          .out = out + first * parts->panels * PANEL,
                          .add = add};
      int64_t bytes = parts->one_stream ? parts->panel_bytes : parts->plane_bytes;
      sweep.ahead = ahead_of(parts, sweep.weights, parts->slices, FLOAT_HALVES, number, sweeps, bytes);
      if (sweeps == 1) sweep.ahead.start += PREFETCH_BYTES / FLOAT_HALVES;  // Floats go by faster than integers.
      if (sweeps > 1 && !parts->one_stream) sweep.ahead.start += (FLOAT_HALVES - 1) * bytes;  // past its other plane
      prefetch_ending(parts, panel, sweep.out, count);
      WITH_COUNT(float_sweep, count, FLOAT_ROWS, type, &sweep)
    }
}

static void multiply(const Matrix *matrix, const Input *inputs, int64_t rows, int64_t first, int64_t last, float *out,
                     bool add, uint8_t *spare) {
  Packed parts = parts_of(matrix);
  for (int64_t panel = first; panel < last; panel++) {
    if (is_integer(matrix->type)) integer_panel(&parts, panel, inputs, rows, out, add, spare);
    if (matrix->type == FLOAT32) float_panel(FLOAT32, &parts, panel, inputs, rows, out, add);
    if (matrix->type == BFLOAT16) float_panel(BFLOAT16, &parts, panel, inputs, rows, out, add);
    if (matrix->type == FLOAT16) float_panel(FLOAT16, &parts, panel, inputs, rows, out, add);
  }
}
