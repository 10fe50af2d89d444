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
  uintptr_t ahead;  // where to prefetch for the first half
  int64_t pace;     // bytes to prefetch in each half for every two inputs
  float *out;
  bool add;
} FloatSweep;

// Each output is one sum over the inputs in their order, so its bits do not depend on the shape of the sweep.
INLINE void float_sweep(const int rows, const Type type, const FloatSweep *sweep) {
  const int64_t pair_bytes = 2 * LANES * size_of(type), half_bytes = sweep->parts->panel_bytes / 2;
  const uint8_t *weights = sweep->weights;
  const float *x = sweep->inputs->banded;
  uintptr_t ahead = sweep->ahead;
  Floats sums[FLOAT_SWEEP_ROWS][FLOAT_HALVES] = {0};
  for (int64_t block = 0; block < sweep->parts->blocks; block++, x += (sweep->inputs->band - 1) * LANES) {
#pragma clang loop unroll(disable)
    for (int i = 0; i < LANES; i += 2, x += 2, weights += pair_bytes, ahead += sweep->pace)
      UNROLLED_FOR (int second = 0; second < 2; second++) {
        Floats values[FLOAT_HALVES];
        UNROLLED_FOR (int half = 0; half < FLOAT_HALVES; half++) {
          if (second * LINE < pair_bytes) __builtin_prefetch((const void *)(ahead + half * half_bytes + second * LINE));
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

// The sweeps share the prefetching as those of int8 do.
INLINE void float_panel(const Type type, const Packed *parts, int64_t panel, const Input *inputs, int64_t rows,
                        float *out, bool add) {
  int64_t half_bytes = parts->panel_bytes / 2, sweeps = divide_up(rows, inputs->band);
  for (int half = 0; half < 2; half += FLOAT_HALVES)
    for (int64_t number = 0; number < sweeps; number++) {
      int64_t first = number * inputs->band, count = min(rows - first, inputs->band);
      FloatSweep sweep = {.parts = parts,
                          .weights = parts->weights + (2 * panel + half) * half_bytes,
                          .inputs = inputs + first,
                          .column = panel * PANEL + half * LANES,
                          .pace = divide_up(2 * LANES * size_of(type), sweeps),
                          .out = out + first * parts->panels * PANEL,
                          .add = add};
      int64_t share = FLOAT_HALVES * half_bytes + half_bytes * number / sweeps;
      sweep.ahead = (uintptr_t)sweep.weights + (sweeps == 1 ? 2 * PREFETCH_BYTES / FLOAT_HALVES : share);
      prefetch_ending(parts, panel, sweep.out, count);
      WITH_COUNT(float_sweep, count, FLOAT_SWEEP_ROWS, type, &sweep)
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
