// 64-bit Arm with the dot product, which adds four products of signed bytes to each 32-bit sum.
#include "internal.h"

#ifdef __aarch64__
#include <arm_neon.h>
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 4, FLOAT_SWEEP_ROWS = 6, FLOAT_HALVES = 1, SWEEP_ROWS = 3 };
#include "sweep.h"

// All the sums stay in registers: 24 of the 32, for three rows. With its offset a weight still fits a signed byte.
INLINE void sweep_rows(const int rows, const Sweep *sweep, int32_t out[][PANEL]) {
  int32x4_t sums[SWEEP_ROWS][PANEL / 4];
  UNROLLED_FOR (int row = 0; row < rows; row++)
    UNROLLED_FOR (int i = 0; i < PANEL / 4; i++) sums[row][i] = vdupq_n_s32(sweep->inputs[row].offset);
  for (int64_t block = 0; block < sweep->blocks; block++)
    for (int quad = 0; quad < 4; quad++) {
      const int8x16_t *lines[] = {line_of(sweep, block, quad, 0), line_of(sweep, block, quad, 1)};
      UNROLLED_FOR (int row = 0; row < rows; row++) {
        int8x16_t bytes = vreinterpretq_s8_s32(vdupq_n_s32(sweep->x[row * sweep->stride + block].quads[quad]));
        UNROLLED_FOR (int i = 0; i < PANEL / 4; i++) sums[row][i] = vdotq_s32(sums[row][i], lines[i / 4][i % 4], bytes);
      }
    }
  UNROLLED_FOR (int row = 0; row < rows; row++) memcpy(out[row], sums[row], sizeof sums[row]);
}

static void int8_sums(const Sweep *sweep, int rows, int32_t sums[][PANEL]) {
  WITH_COUNT(sweep_rows, rows, SWEEP_ROWS, sweep, sums)
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels neon_kernels = KERNELS("neon-dotprod");
#endif
