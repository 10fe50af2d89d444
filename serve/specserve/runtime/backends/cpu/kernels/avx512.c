// x86-64 with AVX-512 and VNNI, whose one instruction adds four products of bytes to each 32-bit sum.
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), \
                             apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 8, FLOAT_SWEEP_ROWS = 12, FLOAT_HALVES = 2, SWEEP_ROWS = 12 };
#include "sweep.h"

// All the sums stay in registers: 24 of the 32, for twelve rows.
INLINE void sweep_rows(const int rows, const Sweep *sweep, int32_t out[][PANEL]) {
  __m512i sums[SWEEP_ROWS][2];
  UNROLLED_FOR (int row = 0; row < rows; row++)
    sums[row][0] = sums[row][1] = _mm512_set1_epi32(sweep->inputs[row].offset);
  for (int64_t block = 0; block < sweep->blocks; block++) {
    // If this were unrolled, the compiler would load all of a block's inputs first, and run out of registers.
#pragma clang loop unroll(disable)
    for (int quad = 0; quad < 4; quad++) {
      const __m512i *left = line_of(sweep, block, quad, 0), *right = line_of(sweep, block, quad, 1);
      UNROLLED_FOR (int row = 0; row < rows; row++) {
        __m512i bytes = _mm512_set1_epi32(sweep->x[row * sweep->stride + block].quads[quad]);
        sums[row][0] = _mm512_dpbusd_epi32(sums[row][0], *left, bytes);
        sums[row][1] = _mm512_dpbusd_epi32(sums[row][1], *right, bytes);
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < rows; row++) memcpy(out[row], sums[row], sizeof sums[row]);
}

static void int8_sums(const Sweep *sweep, int rows, int32_t sums[][PANEL]) {
  WITH_COUNT(sweep_rows, rows, SWEEP_ROWS, sweep, sums)
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels avx512_kernels = KERNELS("avx512-vnni");
#endif
