// 64-bit Arm with the dot product, which adds four products of signed bytes to each 32-bit sum.
#include "internal.h"

#ifdef __aarch64__
#include <arm_neon.h>
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 6, FLOAT_HALVES = 1, SWEEP_ROWS = 3 };
enum { INT4_OFFSET = 0, FUSED_SWEEPS = 1, SHORT_SUMS = false };
#include "sweep.h"

// All the sums stay in registers: 24 of the 32, for three rows. With its offset a weight still fits a signed byte.
INLINE void sweep_rows(const int rows, const Packing packing, const Sweep *sweep, int32_t out[][PANEL]) {
  int32x4_t sums[SWEEP_ROWS][PANEL / 4];
  UNROLLED_FOR (int row = 0; row < rows; row++)
    UNROLLED_FOR (int i = 0; i < PANEL / 4; i++) sums[row][i] = vdupq_n_s32(sweep->inputs[row].offset);
  const Block *x = sweep->inputs->blocks;
  for (int64_t index = 0; index < sweep->blocks / blocks_in(packing); index++) {
    Slice slice = slice_at(packing, sweep, index);
    UNROLLED_FOR (int block = 0; block < blocks_in(packing); block++, x += sweep->inputs->band)
      for (int quad = 0; quad < 4; quad++)
        UNROLLED_FOR (int half = 0; half < 2; half++) {
          int8x16x4_t weights = BITS_AS(int8x16x4_t, line_of(packing, sweep, &slice, block, quad, half));
          UNROLLED_FOR (int row = 0; row < rows; row++) {
            int8x16_t bytes = vreinterpretq_s8_s32(vdupq_n_s32(x[row].quads[quad]));
            UNROLLED_FOR (int i = 0; i < 4; i++)
              sums[row][4 * half + i] = vdotq_s32(sums[row][4 * half + i], weights.val[i], bytes);
          }
        }
  }
  UNROLLED_FOR (int row = 0; row < rows; row++) memcpy(out[row], sums[row], sizeof sums[row]);
}

static void integer_sums(const Sweep *restrict sweep, int rows, int32_t sums[restrict][PANEL]) {
  WITH_ROWS_AND_PACKING(sweep_rows, rows, sweep, sums)
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels neon_kernels = KERNELS("neon-dotprod");
#endif
