// Plain C, for any processor.
#include "internal.h"

#ifdef __aarch64__
enum { MODERN_FLOATS = true };
#else
enum { MODERN_FLOATS = false };
#endif
enum { FLOAT_ROWS = 2, FLOAT_HALVES = 1, SWEEP_ROWS = 16 };
enum { INT4_OFFSET = 0, FUSED_SWEEPS = 0, SHORT_SUMS = false };
#include "sweep.h"

// Its weights are always bytes.
static void integer_sums(const Sweep *sweep, int rows, int32_t sums[][PANEL]) {
  for (int row = 0; row < rows; row++)
    for (int n = 0; n < PANEL; n++) sums[row][n] = sweep->inputs[row].offset;
  for (int64_t block = 0; block < sweep->blocks; block++) {
    int16_t weights[PANEL][LANES];  // Compilers know how to vectorize a dot product of 16-bit arrays.
    for (int quad = 0; quad < 4; quad++)
      for (int half = 0; half < 2; half++) {
        const int8_t *line = stored_line(sweep, block, quad, half, true);
        for (int i = 0; i < LINE; i++) weights[half * LANES + i / 4][4 * quad + i % 4] = line[i];
      }
    for (int row = 0; row < rows; row++) {
      const int8_t *x = (const int8_t *)blocks_at(sweep, block)[row].quads;
      for (int n = 0; n < PANEL; n++) {
        int32_t sum = 0;
        for (int i = 0; i < LANES; i++) sum += weights[n][i] * x[i];
        sums[row][n] += sum;
      }
    }
  }
}

#include "kernels.h"
const Kernels portable_kernels = KERNELS("portable");
