// Matrix products, one panel of outputs at a time.
#pragma once

enum { PREFETCH_BYTES = 4096 };

INLINE void finish(const Packed *parts, int64_t column, Floats product, float *out, bool add) {
  Floats value = product + load(parts->bias + column);
  store(out + column, add ? load(out + column) + value : value);
}

// What is needed after a sweep would otherwise be waited for, with nothing else to do.
INLINE void prefetch_ending(const Packed *parts, int64_t panel, const float *out, int64_t rows) {
  __builtin_prefetch(parts->wide + (panel + 1) * parts->blocks);
  for (int64_t column = panel * PANEL; column < (panel + 1) * PANEL; column += LANES) {
    __builtin_prefetch(parts->scales + column);
    __builtin_prefetch(parts->bias + column);
    for (int64_t row = 0; row < rows; row++) __builtin_prefetch(out + row * parts->panels * PANEL + column, 1);
  }
}

// The rows go in sweeps over the panel. Only the first sweep has to wait for memory, so each of them prefetches
// its share of the next panel. A single sweep prefetches just ahead of itself.
static void int8_panel(const Packed *parts, int64_t panel, const Input *inputs, int64_t rows, float *out, bool add) {
  int64_t sweeps = divide_up(rows, SWEEP_ROWS);
  for (int64_t number = 0; number < sweeps; number++) {
    int64_t first = rows * number / sweeps, count = rows * (number + 1) / sweeps - first;
    int32_t sums[SWEEP_ROWS][PANEL] __attribute__((aligned(64)));
    Sweep sweep = {.weights = parts->weights + panel * parts->panel_bytes,
                   .wide = parts->wide + panel * parts->blocks,
                   .blocks = parts->blocks,
                   .plane_bytes = parts->plane_bytes,
                   .inputs = inputs + first,
                   .x = inputs[first].blocks,
                   .stride = count > 1 ? inputs[1].blocks - inputs[0].blocks : 0,
                   .pace = divide_up(LINE, sweeps)};
    sweep.ahead = (uintptr_t)sweep.weights +
                  (sweeps == 1 ? PREFETCH_BYTES / PLANES : parts->panel_bytes * (sweeps + number) / sweeps);
    prefetch_ending(parts, panel, out + first * parts->panels * PANEL, count);
    int8_sums(&sweep, (int)count, sums);
    for (int64_t row = 0; row < count; row++)
      for (int64_t half = 0; half < PANEL; half += LANES) {
        int64_t column = panel * PANEL + half;
        Floats sum = CONVERT(*(const Ints *)(sums[row] + half), Floats);
        Floats product = sum * inputs[first + row].scale * load(parts->scales + column);
        finish(parts, column, product, out + (first + row) * parts->panels * PANEL, add);
      }
  }
}

INLINE void float_rows(const int rows, const Type type, const Packed *parts, int64_t column, const Input *inputs,
                       float *out, bool add) {
  const uint8_t *weights = parts->weights + column / LANES * parts->panel_bytes / 2;
  const float *x[FLOAT_ROWS];
  Floats sums[FLOAT_ROWS] = {0};
  UNROLLED_FOR (int row = 0; row < rows; row++) x[row] = inputs[row].values;
  accumulate(rows, type, sums, x, 0, parts->blocks * LANES, weights, LANES, (uintptr_t)weights + PREFETCH_BYTES);
  UNROLLED_FOR (int row = 0; row < rows; row++)
    finish(parts, column, sums[row], out + row * parts->panels * PANEL, add);
}

INLINE void float_panel(const Type type, const Packed *parts, int64_t panel, const Input *inputs, int64_t rows,
                        float *out, bool add) {
  for (int64_t column = panel * PANEL; column < (panel + 1) * PANEL; column += LANES)
    for (int64_t row = 0; row < rows; row += FLOAT_ROWS) {
      float *to = out + row * parts->panels * PANEL;
      WITH_COUNT(float_rows, min(rows - row, FLOAT_ROWS), FLOAT_ROWS, type, parts, column, inputs + row, to, add)
    }
}

static void multiply(const Matrix *matrix, const Input *inputs, int64_t rows, int64_t first, int64_t last, float *out,
                     bool add) {
  Packed parts = parts_of(matrix);
  for (int64_t panel = first; panel < last; panel++) {
    if (matrix->type == INT8) int8_panel(&parts, panel, inputs, rows, out, add);
    if (matrix->type == FLOAT32) float_panel(FLOAT32, &parts, panel, inputs, rows, out, add);
    if (matrix->type == BFLOAT16) float_panel(BFLOAT16, &parts, panel, inputs, rows, out, add);
    if (matrix->type == FLOAT16) float_panel(FLOAT16, &parts, panel, inputs, rows, out, add);
  }
}
